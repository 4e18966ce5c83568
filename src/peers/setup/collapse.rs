//! Gives up peer links that are quick one at a time, and collapse when all members read at once.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::{Setup, SetupProgress};
use crate::error::{Error, Result};
use crate::lifetime::Allocation;
use crate::memory::Region;
use crate::peers::links::Links;
use crate::peers::outbox::OutboxLink;
use crate::plan::collective::RankLink;
use crate::plan::knowledge::FEWEST_TO_COLLAPSE;
use crate::plan::path::{Method, Path};
use crate::route::Transport;
use crate::router::{Load, ROUNDS, SMALLEST_TIMED, TimedCopy};

impl Setup<'_> {
    /// To be called while all links are by IPC. A sender that may not use shared memory keeps its links.
    pub(super) fn drop_links_that_collapse(&mut self, progress: &mut SetupProgress) -> Result<()> {
        let own_gpu = self.engine.router.topology.gpu(self.gpu)?.uuid().to_bytes();
        let gpus = progress.peers.iter().map(|peer| peer.gpu_uuid);
        if HashSet::<_>::from_iter(gpus.chain([own_gpu])).len() < FEWEST_TO_COLLAPSE
            || progress.links.slot_bytes.on_gpu < SMALLEST_TIMED
        {
            return Ok(());
        }
        // Each member reads first from the member after it, so that no two read the same one at once.
        let elsewhere: Vec<usize> = (0..self.peer_count())
            .map(|step| (self.position() + step) % self.peer_count())
            .filter(|&peer| progress.peers[peer].gpu_uuid != own_gpu)
            .collect();
        let links = &mut progress.links;
        let may_change = self.may_send_by(Transport::SharedMemory);
        let has_a_choice = may_change && elsewhere.iter().any(|&peer| links.to[peer].is_some());
        if self.rounds.all(!has_a_choice)? {
            return Ok(());
        }
        let has_found_one = self.finds_a_collapse(links, &elsewhere)?;
        if self.rounds.all(!has_found_one)? {
            return Ok(());
        }

        tracing::warn!(
            "the group's peer links collapse when all run at once, so it goes through the host"
        );
        progress.has_met_a_faulty_link = true;
        let peers_may_change = self.rounds.swap_flags(|_| may_change)?;
        for peer in elsewhere {
            links.to[peer].take_if(|_| may_change);
            links.from[peer].take_if(|_| peers_may_change[peer]);
        }
        Ok(())
    }

    /// Whether this member's reads of these peers hang, or lose to its host link, while all members read.
    fn finds_a_collapse(&mut self, links: &mut Links, peers: &[usize]) -> Result<bool> {
        let (router, scope, bytes) = (&self.engine.router, self.scope, links.slot_bytes.on_gpu);
        let read = peers.iter().filter_map(|&peer| links.from[peer].clone());
        let read: Vec<OutboxLink> = read.collect();
        let is_over_pcie = |link: &&OutboxLink| link.kind == RankLink::Ipc { is_over_pcie: true };
        let load = Load {
            on_one_gpu: read.len().max(1),
            over_pcie: read.iter().filter(is_over_pcie).count() * (self.peer_count() + 1),
        };
        let room = bytes * load.on_one_gpu;
        let memory = Allocation::on_gpu(router.runtime(), scope, self.gpu, room);
        let memory = links.unless_failed(memory.map(Arc::new))?;
        let copies = memory.as_ref().map(|memory| reads(&read, memory, bytes));
        let copies = copies.unwrap_or_default();

        let (mut best, mut is_late) = (Duration::MAX, false);
        for _ in 0..ROUNDS {
            let mut met = Ok(());
            let meet = || met = met.clone().and_then(|()| self.rounds.barrier());
            let taken = router.time_at_once(scope, &copies, meet);
            met?;
            let has_hung = matches!(taken, Err(Error::Timeout { .. }));
            if !self.rounds.all(!has_hung)? {
                return Ok(has_hung);
            }
            // A member that cannot time its reads has nothing against them.
            best = best.min(load.time_of_one(links.unless_failed(taken)?.unwrap_or_default()));
            is_late = (copies.first())
                .is_some_and(|copy| router.loses_to_the_hosts_estimate(&copy.dst, best));
            if self.rounds.all(!is_late)? {
                return Ok(false);
            }
        }
        // One member times its host link at a time, so that none is timed with another in its way.
        let mut loses = false;
        for step in 0..=self.peer_count() {
            if is_late && step == self.position() {
                let outcome = router.is_slower_than_the_host(scope, &copies[0].dst, || Ok(best));
                loses = links.unless_failed(outcome)? == Some(true);
            }
            self.rounds.barrier()?;
        }
        Ok(loses)
    }
}

/// Copies of so many `bytes` from the start of each link's outbox, end to end into `memory`.
fn reads<'a>(
    links: &'a [OutboxLink],
    memory: &'a Arc<Allocation>,
    bytes: usize,
) -> Vec<TimedCopy<'a>> {
    let read = |(index, link): (usize, &'a OutboxLink)| {
        let src = Region::of(&link.outbox).part(0..bytes);
        let dst = Region::of(memory).part(index * bytes..(index + 1) * bytes);
        let path = Path::straight(src.end, dst.end, Method::Copy);
        TimedCopy { path, src, dst }
    };
    links.iter().enumerate().map(read).collect()
}
