//! Gives each pair of members a link: by IPC where that passes its probe, or else through the host.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytemuck::{Pod, Zeroable};

use super::{SMALLEST_SLOT, Setup, SetupProgress, code_of, is_a_slot, link_of};
use crate::driver::shared_memory;
use crate::error::{Error, Result};
use crate::lifetime::{Allocation, Charge};
use crate::peers::blame::broke_protocol;
use crate::peers::links::Links;
use crate::peers::outbox::{OutboxLink, SlotBytes, transport_of};
use crate::plan::collective::RankLink;
use crate::route::Transport;

/// An outbox, which comes with its descriptor unless there is none for this receiver.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    /// See [`code_of`].
    link: u64,
    receivers: u64,
    receiver: u64,
}

impl Offer {
    fn new(link: RankLink, receivers: usize, receiver: usize) -> Self {
        Self {
            link: code_of(Some(link)).into(),
            receivers: receivers as u64,
            receiver: receiver as u64,
        }
    }

    /// For an offer of ours, or one that has been [checked](Setup::checked).
    fn link(self, outbox: Arc<Allocation>, bytes: usize) -> OutboxLink {
        OutboxLink {
            kind: link_of(self.link as u8).expect("the offer is of a link"),
            outbox,
            bytes,
            receivers: self.receivers as usize,
            receiver: self.receiver as usize,
        }
    }
}

impl Setup<'_> {
    /// Whether `reader` may be able to read the memory of `owner`. Where we cannot see one of them,
    /// only trying will tell.
    fn may_reach(&self, reader: Option<usize>, owner: Option<usize>) -> bool {
        let topology = &self.engine.router.topology;
        let is_disabled = self.forced.is_none() && !self.may_send_by(Transport::Ipc);
        !is_disabled
            && !self.engine.distrusts_ipc.load(Ordering::Relaxed)
            && reader.zip(owner).is_none_or(|(reader, owner)| {
                reader == owner || topology.peer_access(reader, owner)
            })
    }

    /// Maps shared host memory, which counts against this member's pinned limit.
    pub(super) fn pin_shared(
        &self,
        file: &OwnedFd,
        bytes: usize,
        node: Option<u32>,
    ) -> Result<(Allocation, Charge)> {
        let charge = self.engine.router.executor.rings.charge_pinned(bytes)?;
        let memory = Allocation::shared_on_host(
            self.engine.runtime(),
            self.scope,
            self.gpu,
            file.as_fd(),
            bytes,
            node,
        )?;
        Ok((memory, charge))
    }

    pub(super) fn link_by_ipc(&mut self, progress: &mut SetupProgress) -> Result<()> {
        let runtime = self.engine.runtime();
        let (peers, topology) = (self.peer_count(), &self.engine.router.topology);
        let outbox_bytes = progress.links.slot_bytes.gpu_outbox_bytes(peers + 1);
        let bytes = outbox_bytes + progress.links.slot_bytes.gpu_channels_bytes(peers + 1);
        let is_over_pcie = topology.gpus()[self.gpu].nvswitch_links() == 0
            && (0..topology.gpus().len())
                .all(|other| topology.direct_nvlinks(self.gpu, other) == 0);
        let offer_to = |peer| Offer::new(RankLink::Ipc { is_over_pcie }, peers, peer);
        let is_offered: Vec<bool> = progress
            .peers
            .iter()
            .map(|peer| {
                self.may_send_by(Transport::Ipc)
                    && self.may_reach(self.ordinal_of(peer), Some(self.gpu))
            })
            .collect();
        let seed = fastrand::u64(..);
        let mut exported = None;
        if is_offered.contains(&true) {
            let outcome = Allocation::exported(runtime, self.scope, self.gpu, bytes).and_then(
                |(outbox, file)| {
                    let outbox = Arc::new(outbox);
                    self.write_pattern(&outbox, seed)?;
                    Ok((outbox, file))
                },
            );
            exported = progress.links.unless_failed(outcome)?;
        }
        let offers = self.rounds.swap_with_files(|peer| {
            let file = exported.as_ref().filter(|_| is_offered[peer]);
            (offer_to(peer), file.map(|(_, file)| file.as_fd()))
        })?;

        let seeds = self.rounds.swap(|_| seed)?;

        // One member probes at a time, so that none is timed with another in its way.
        for step in 0..=peers {
            for (peer, (offer, file)) in offers
                .iter()
                .enumerate()
                .filter(|_| step == self.position())
            {
                let owner = self.ordinal_of(&progress.peers[peer]);
                let Some(file) = file
                    .as_ref()
                    .filter(|_| self.may_reach(Some(self.gpu), owner))
                else {
                    continue;
                };
                let offer = self.checked(peer, *offer, Transport::Ipc)?;
                let outcome = Allocation::imported(runtime, self.scope, self.gpu, file.as_fd(), bytes).and_then(|outbox| {
                    let link = offer.link(Arc::new(outbox), outbox_bytes);
                    self.probe(peer, &link, seeds[peer]).inspect_err(|error| {
                        tracing::warn!(%error, "the peer link from rank {} is not used", self.connections[peer].rank);
                        progress.has_met_a_faulty_link = true;
                    })?;
                    Ok(link)
                });
                progress.links.from[peer] = progress.links.unless_failed(outcome)?;
            }
            self.rounds.barrier()?;
        }
        let have_passed = self
            .rounds
            .swap_flags(|peer| progress.links.from[peer].is_some())?;
        for peer in 0..self.peer_count() {
            let ours = exported.as_ref().filter(|_| is_offered[peer]);
            let has_theirs_failed = offers[peer].1.is_some() && progress.links.from[peer].is_none();
            // Kernels need a link in both directions or in neither, so one that fails either way is not used at all.
            if has_theirs_failed || (ours.is_some() && !have_passed[peer]) {
                progress.links.from[peer] = None;
            } else {
                progress.links.to[peer] =
                    ours.map(|(outbox, _)| offer_to(peer).link(outbox.clone(), outbox_bytes));
            }
        }
        Ok(())
    }

    /// The largest slots with which every member's outboxes fit its room. This member has an outbox for each of `by_node`.
    fn agree_on_host_slots(
        &mut self,
        links: &Links,
        room: usize,
        by_node: &[&[usize]],
    ) -> Result<SlotBytes> {
        let members = self.peer_count() + 1;
        let pinned = |slots: SlotBytes| {
            by_node.iter().map(move |receivers| {
                slots.host_outbox_bytes(receivers.len())
                    + slots.host_channels_bytes(receivers.len(), members)
            })
        };
        let mut slots = links.slot_bytes;
        while pinned(slots).sum::<usize>() > room && slots.on_host as u64 > SMALLEST_SLOT {
            slots.on_host /= 2;
        }
        let theirs = self.rounds.swap(|_| slots.on_host as u64)?;
        for (bytes, connection) in theirs.into_iter().zip(self.connections) {
            if !is_a_slot(bytes) {
                return Err(broke_protocol(connection.rank));
            }
            slots.on_host = slots.on_host.min(bytes as usize);
        }
        Ok(slots)
    }

    /// A sender has an outbox on the NUMA node of each receiver that is left, as `staged` has its ring. The outboxes
    /// take up to so many `eighths` of the room under the pinned limit, and leave the rest for later groups and graphs.
    pub(super) fn link_by_shared_memory(
        &mut self,
        links: &mut Links,
        eighths: usize,
    ) -> Result<()> {
        let room =
            self.engine.router.executor.rings.room_for_charges() / 8 * eighths / links.sharers;
        let (runtime, mut nodes) = (self.engine.runtime(), links.nodes.clone());
        let own_node = nodes.remove(self.position());
        let mut left: Vec<usize> = (0..self.peer_count())
            .filter(|&peer| links.to[peer].is_none() && self.may_send_by(Transport::SharedMemory))
            .collect();
        left.sort_by_key(|&peer| nodes[peer]);
        let is_on_one_node = |&a: &usize, &b: &usize| nodes[a] == nodes[b];
        let by_node: Vec<&[usize]> = left.chunk_by(is_on_one_node).collect();
        let slot_bytes = self.agree_on_host_slots(links, room, &by_node)?;
        links.slot_bytes = slot_bytes;
        let members = self.peer_count() + 1;
        let outbox_bytes = |offer: &Offer| slot_bytes.host_outbox_bytes(offer.receivers as usize);
        let bytes_of = |offer: &Offer| {
            outbox_bytes(offer) + slot_bytes.host_channels_bytes(offer.receivers as usize, members)
        };
        let mut files: Vec<(OwnedFd, &[usize])> = Vec::new();
        let mut offered = vec![(Offer::zeroed(), None); self.peer_count()];
        for &receivers in &by_node {
            let link = RankLink::Host(files.len() as u32);
            for (receiver, &peer) in receivers.iter().enumerate() {
                offered[peer] = (
                    Offer::new(link, receivers.len(), receiver),
                    Some(files.len()),
                );
            }
            let file = shared_memory::create(bytes_of(&offered[receivers[0]].0));
            files.push((
                file.map_err(Error::of_system("making shared memory"))?,
                receivers,
            ));
        }
        let offers = self.rounds.swap_with_files(|peer| {
            (
                offered[peer].0,
                offered[peer].1.map(|index| files[index].0.as_fd()),
            )
        })?;

        // Registering the same pages from two processes at once can fail, so each outbox is taken by one
        // receiver at a time. They come before its sender, since they can touch it from the right node.
        let mut mapped = vec![None; self.peer_count()];
        for step in 0..self.peer_count() {
            let peer = (self.position() + step) % self.peer_count();
            if let (offer, Some(file)) = &offers[peer] {
                let offer = self.checked(peer, *offer, Transport::SharedMemory)?;
                let outbox = Allocation::shared_on_host(
                    runtime,
                    self.scope,
                    self.gpu,
                    file.as_fd(),
                    bytes_of(&offer),
                    own_node,
                );
                let outbox = links.unless_failed(outbox)?;
                mapped[peer] =
                    outbox.map(|outbox| offer.link(Arc::new(outbox), outbox_bytes(&offer)));
            }
            self.rounds.barrier()?;
        }
        let seed = fastrand::u64(..);
        let mut outboxes = Vec::new();
        for (file, receivers) in &files {
            let (bytes, node) = (bytes_of(&offered[receivers[0]].0), nodes[receivers[0]]);
            let mut pin = || {
                let (outbox, charge) = self.pin_shared(file, bytes, node)?;
                let outbox = Arc::new(outbox);
                self.write_pattern(&outbox, seed)?;
                links.charges.push(charge);
                Ok(outbox)
            };
            let outcome = pin();
            outboxes.push(links.unless_failed(outcome)?);
        }
        let outbox_for = |peer: usize| outboxes[offered[peer].1?].clone();

        let patterns = self
            .rounds
            .swap(|peer| [u64::from(outbox_for(peer).is_some()), seed])?;
        for (peer, [is_written, seed]) in patterns.into_iter().enumerate() {
            if let Some(link) = mapped[peer].take().filter(|_| is_written != 0) {
                let outcome = self.probe(peer, &link, seed).map(|()| link);
                links.from[peer] = links.unless_failed(outcome)?;
            }
        }
        let have_passed = self.rounds.swap_flags(|peer| links.from[peer].is_some())?;
        for &peer in left.iter().filter(|&&peer| have_passed[peer]) {
            let offer = offered[peer].0;
            links.to[peer] =
                outbox_for(peer).map(|outbox| offer.link(outbox, outbox_bytes(&offer)));
        }
        Ok(())
    }

    fn checked(&self, peer: usize, offer: Offer, transport: Transport) -> Result<Offer> {
        let link = u8::try_from(offer.link).ok().and_then(link_of);
        if link.map(transport_of) != Some(transport)
            || offer.receivers > self.peer_count() as u64
            || offer.receiver >= offer.receivers
        {
            return Err(broke_protocol(self.connections[peer].rank));
        }
        Ok(offer)
    }
}
