//! Makes the outboxes of the members on one host, maps them in each other, and probes every link.
//!
//! Every member goes through the same rounds, whatever it finds.

mod collapse;
mod kernels;
mod outboxes;
mod probe;

use std::hash::{BuildHasher, RandomState};
use std::os::fd::AsFd;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::blame::broke_protocol;
use super::links::{Links, NEVER};
use super::outbox::{OutboxLink, SlotBytes};
use super::sockets::{Connection, Rounds};
use crate::driver::ContextScope;
use crate::driver::kernel::MOST_INPUTS;
use crate::driver::shared_memory::{self, SharedMemory};
use crate::engine::{Engine, Options};
use crate::error::{Error, Result};
use crate::plan::Checking;
use crate::plan::collective::RankLink;
use crate::plan::kernels::should_take_turns;
use crate::plan::request::End;
use crate::route::{Route, Transport};

/// An outbox is a whole number of pages.
const SMALLEST_SLOT: u64 = 4 << 10;
/// NCCL is weighed against a link for messages of each power of two from the first to the second.
const NCCL_SIZES: std::ops::RangeInclusive<u32> = 20..=30;
/// What a message by NCCL is taken to lose to bidding for its place, and to confirming its end.
const NCCL_HANDSHAKE: Duration = Duration::from_micros(300);
/// Every group with peer links pins a fallback, and hardly any uses it.
const LARGEST_FALLBACK_SLOT: usize = 256 << 10;
/// The shares of the room under the pinned limit that a group's usual outboxes may take, and then its fallback's.
const USUAL_EIGHTHS: usize = 6;
const FALLBACK_EIGHTHS: usize = 1;
const NO_NODE: u64 = u64::MAX;

/// What a member says of itself.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Facts {
    gpu_uuid: [u8; 16],
    node: u64,
    slot_bytes: u64,
    /// The same for members that share a `Ferry`, and so its pinned limit.
    instance: u64,
    /// How many other members it has found here.
    peers: u64,
}

impl Facts {
    fn node(&self) -> Option<u32> {
        (self.node != NO_NODE).then_some(self.node as u32)
    }
}

/// A member's link to each member in turn, if there are few enough for a collective. See [`code_of`].
type LinkCodes = [u8; MOST_INPUTS];

/// A member's entry for itself, which nothing reads.
const TO_ITSELF: RankLink = RankLink::Ipc {
    is_over_pcie: false,
};

fn is_a_slot(bytes: u64) -> bool {
    bytes.is_power_of_two() && bytes >= SMALLEST_SLOT
}

fn code_of(link: Option<RankLink>) -> u8 {
    match link {
        None | Some(RankLink::Nccl) => 0,
        Some(RankLink::Ipc { is_over_pcie }) => 1 + u8::from(is_over_pcie),
        Some(RankLink::Host(outbox)) => 3 + outbox as u8,
    }
}

fn link_of(code: u8) -> Option<RankLink> {
    match code {
        0 => None,
        1 | 2 => Some(RankLink::Ipc {
            is_over_pcie: code == 2,
        }),
        _ => Some(RankLink::Host(u32::from(code - 3))),
    }
}

pub(super) struct Setup<'a> {
    pub engine: &'a Arc<Engine>,
    pub scope: &'a ContextScope<'a>,
    pub connections: &'a [Connection],
    pub rounds: Rounds<'a>,
    pub rank: usize,
    pub gpu: usize,
    /// The one transport that this member may send by, if it has been given one.
    pub forced: Option<Transport>,
}

/// What is known part of the way through.
struct SetupProgress {
    peers: Vec<Facts>,
    links: Links,
    has_met_a_faulty_link: bool,
}

impl Setup<'_> {
    fn peer_count(&self) -> usize {
        self.connections.len()
    }

    /// This member's position among all that are here.
    pub fn position(&self) -> usize {
        self.connections
            .partition_point(|other| other.rank < self.rank)
    }

    fn may_send_by(&self, transport: Transport) -> bool {
        match self.forced {
            Some(forced) => forced == transport,
            None => !self.engine.router.is_disabled(transport.route()),
        }
    }

    /// Our ordinal for a peer's GPU, if we can see it.
    fn ordinal_of(&self, peer: &Facts) -> Option<usize> {
        let gpus = self.engine.router.topology.gpus();
        gpus.iter()
            .position(|gpu| gpu.uuid().to_bytes() == peer.gpu_uuid)
    }

    /// Returns the links, and a page of `page_bytes` for each member here, in the order of their ranks.
    pub fn run(&mut self, page_bytes: usize) -> Result<(Links, Vec<SharedMemory>)> {
        let gpu = self.engine.router.topology.gpu(self.gpu)?;
        static INSTANCE_KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let ours = Facts {
            instance: INSTANCE_KEY.hash_one(Arc::as_ptr(self.engine)),
            gpu_uuid: gpu.uuid().to_bytes(),
            node: gpu.numa_node().map_or(NO_NODE, u64::from),
            slot_bytes: self.engine.router.executor.rings.slot_bytes() as u64,
            peers: self.peer_count() as u64,
        };
        let file =
            shared_memory::create(page_bytes).map_err(Error::of_system("making shared memory"))?;
        let own_page = SharedMemory::map(file.as_fd(), page_bytes)
            .map_err(Error::of_system("mapping shared memory"))?;
        let answers = self
            .rounds
            .swap_with_files(|_| (ours, Some(file.as_fd())))?;

        let (mut peers, mut pages) = (Vec::new(), Vec::new());
        for ((facts, file), connection) in answers.into_iter().zip(self.connections) {
            let page = file.and_then(|file| SharedMemory::map(file.as_fd(), page_bytes).ok());
            let is_valid = facts.peers == ours.peers
                && is_a_slot(facts.slot_bytes)
                && (facts.node == NO_NODE || facts.node <= u16::MAX.into());
            pages.push(
                page.filter(|_| is_valid)
                    .ok_or_else(|| broke_protocol(connection.rank))?,
            );
            peers.push(facts);
        }
        let mut all = peers.clone();
        all.insert(self.position(), ours);
        let least_slot = all.iter().map(|facts| facts.slot_bytes).min();
        let links = Links::new(
            self.connections.iter().map(|peer| peer.rank).collect(),
            all.iter().map(Facts::node).collect(),
            (all.iter().filter(|facts| facts.instance == ours.instance)).count(),
            SlotBytes {
                on_gpu: least_slot.unwrap_or(ours.slot_bytes) as usize,
                on_host: ours.slot_bytes as usize,
                has_host_channels: true,
            },
        );
        let mut progress = SetupProgress {
            peers,
            links,
            has_met_a_faulty_link: false,
        };
        if self.peer_count() > 0 {
            self.link_by_ipc(&mut progress)?;
            self.drop_links_that_collapse(&mut progress)?;
            self.link_by_shared_memory(&mut progress.links, USUAL_EIGHTHS)?;
        }
        self.agree_on_table(&mut progress.links)?;
        self.agree_on_nccl(&mut progress)?;
        self.describe_members(&mut progress, &all);
        pages.insert(self.position(), own_page);
        Ok((progress.links, pages))
    }

    /// The links of the group's [`Fallback`](super::fallback::Fallback). They come last, and so take only pinned memory that is left.
    pub fn link_as_a_fallback(&mut self, usual: &Links) -> Result<Option<Links>> {
        let checks = self.engine.router.executor.checking != Checking::Off;
        if self.rounds.all(!checks)? || self.rounds.all(!usual.has_peer_links())? {
            return Ok(None);
        }
        let slot_bytes = SlotBytes {
            on_host: usual.slot_bytes.on_host.min(LARGEST_FALLBACK_SLOT),
            has_host_channels: false,
            ..usual.slot_bytes
        };
        let (ranks, nodes) = (usual.ranks.clone(), usual.nodes.clone());
        let mut links = Links::new(ranks, nodes, usual.sharers, slot_bytes);
        self.link_by_shared_memory(&mut links, FALLBACK_EIGHTHS)?;
        self.agree_on_table(&mut links)?;
        Ok(Some(links))
    }

    /// Notes what the ranks' kernels are planned from, besides the table.
    fn describe_members(
        &self,
        SetupProgress { peers, links, .. }: &mut SetupProgress,
        all: &[Facts],
    ) {
        links.has_a_shared_gpu = (1..all.len()).any(|index| {
            all[..index]
                .iter()
                .any(|other| other.gpu_uuid == all[index].gpu_uuid)
        });
        let needs_turns = |(peer, link): (&Facts, &Option<OutboxLink>)| {
            let kind = link.as_ref().map(|link| link.kind);
            match self.ordinal_of(peer) {
                Some(other) => should_take_turns(
                    &self.engine.router.topology,
                    self.gpu,
                    other,
                    matches!(kind, Some(RankLink::Ipc { .. })),
                ),
                None => kind == Some(RankLink::Ipc { is_over_pcie: true }),
            }
        };
        links.takes_turns = peers.iter().zip(&links.to).any(needs_turns);
    }

    /// Agrees on the table that collectives are planned from.
    fn agree_on_table(&mut self, links: &mut Links) -> Result<()> {
        let mut codes: Vec<u8> = links
            .to
            .iter()
            .map(|link| code_of(link.as_ref().map(|link| link.kind)))
            .collect();
        codes.insert(self.position(), code_of(Some(TO_ITSELF)));
        codes.resize(MOST_INPUTS, code_of(None));
        let ours: LinkCodes = std::array::from_fn(|member| codes[member]);
        let mut all = self.rounds.swap(|_| ours)?;
        for ((theirs, link), connection) in all.iter().zip(&links.from).zip(self.connections) {
            // A peer's word must not send us to an outbox that we have not mapped.
            let to_us = code_of(link.as_ref().map(|link| link.kind));
            if theirs
                .get(self.position())
                .is_some_and(|&code| code != to_us)
            {
                return Err(broke_protocol(connection.rank));
            }
        }
        all.insert(self.position(), ours);
        let decode = |row: &LinkCodes| {
            row.get(..all.len())?
                .iter()
                .map(|&code| link_of(code))
                .collect()
        };
        links.table = all.iter().map(decode).collect();
        Ok(())
    }

    /// Agrees on which messages NCCL would carry sooner.
    fn agree_on_nccl(&mut self, progress: &mut SetupProgress) -> Result<()> {
        let has_met_a_faulty_link = !self.rounds.all(!progress.has_met_a_faulty_link)?;
        let links = &mut progress.links;
        let mut sending = Vec::new();
        for (peer, link) in links.to.iter().enumerate() {
            sending.push(match link {
                // NCCL would take the very link that has failed.
                _ if !self.may_send_by(Transport::Nccl)
                    || (link.is_some() && has_met_a_faulty_link) =>
                {
                    NEVER
                }
                Some(link) => self
                    .size_from_which_nccl_wins(&progress.peers, peer, link.transport())
                    .unwrap_or(NEVER),
                None => 0,
            });
        }
        let receiving = self.rounds.swap(|peer| sending[peer])?;
        links.nccl_from_bytes = sending.into_iter().zip(receiving).map(Into::into).collect();
        Ok(())
    }

    /// By the planner's estimates, or its profile. NCCL can pass bytes through another member's GPU.
    fn size_from_which_nccl_wins(
        &self,
        peers: &[Facts],
        peer: usize,
        transport: Transport,
    ) -> Option<u64> {
        let dst = self
            .ordinal_of(&peers[peer])
            .filter(|&dst| dst != self.gpu)?;
        let mut via: Vec<usize> = peers
            .iter()
            .filter_map(|peer| self.ordinal_of(peer))
            .collect();
        via.sort_unstable();
        via.dedup();
        let predict = |route, bytes| {
            let options = Options {
                route: Some(route),
                via: via.as_slice().into(),
                ..Options::default()
            };
            self.engine.router.predict(&options.request(
                End::plain(self.gpu),
                [End::plain(dst)],
                bytes,
            ))
        };
        let mut from = None;
        for bytes in NCCL_SIZES.rev().map(|power| 1 << power) {
            let times = predict(Route::Nccl, bytes).zip(predict(transport.route(), bytes));
            // A tenth is within the estimates' error, and is not worth the SMs that NCCL takes.
            if times.is_none_or(|(nccl, ours)| nccl + NCCL_HANDSHAKE > ours.mul_f64(0.9)) {
                break;
            }
            from = Some(bytes as u64);
        }
        from
    }
}
