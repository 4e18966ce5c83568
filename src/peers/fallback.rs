//! The way round a peer link that goes bad after its group has formed.
//!
//! Only the two ends of a bad message learn of it, so the members cannot set anything up then. Small outboxes in host memory are
//! therefore made beforehand. A member that distrusts a link says so in its headers, and a call falls back if any of its headers does.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::lane::Lane;
use super::links::Links;
use super::mesh::Mesh;
use super::outbox::OutboxLink;
use super::programs::Programs;
use crate::plan::collective::RankTable;
use crate::route::Transport;

pub(super) struct Fallback {
    /// All through the host. `None` if the group has no peer link, or checks nothing.
    links: Option<Links>,
    /// `None` unless those links join every two members.
    programs: Option<Mutex<Programs>>,
    /// By rank: whether wrong bytes have passed between it and this member, where there is another way.
    is_distrusted: Vec<AtomicBool>,
}

impl Fallback {
    pub fn new(links: Option<Links>, size: usize, pcie_rate: f64) -> Self {
        let programs = links.as_ref().and_then(|all| {
            let links = all.whole_table(size)?;
            Some(Programs::new(
                RankTable { links, pcie_rate },
                all.slot_bytes,
            ))
        });
        Self {
            links,
            programs: programs.map(Mutex::new),
            is_distrusted: (0..size).map(|_| AtomicBool::new(false)).collect(),
        }
    }

    pub fn distrusts(&self, rank: usize) -> bool {
        self.is_distrusted[rank].load(Ordering::Relaxed)
    }

    pub fn distrusts_any(&self) -> bool {
        (0..self.is_distrusted.len()).any(|rank| self.distrusts(rank))
    }

    pub fn for_collectives(&self) -> Option<(&Links, &Mutex<Programs>)> {
        self.links.as_ref().zip(self.programs.as_ref())
    }
}

impl Mesh {
    fn link_through_the_host(&self, rank: usize, lane: Lane) -> Option<&OutboxLink> {
        let all = [&self.links].into_iter().chain(&self.fallback.links);
        all.filter_map(|links| links.with(rank, lane))
            .find(|link| link.transport() == Transport::SharedMemory)
    }

    /// The link for a message of so many bytes to `rank`, or from it. `None` if NCCL carries the message.
    pub(super) fn link_for_message(
        &self,
        (rank, lane): (usize, Lane),
        bytes: usize,
        falls_back: bool,
    ) -> Option<&OutboxLink> {
        let fallback = falls_back.then(|| self.link_through_the_host(rank, lane));
        (fallback.flatten()).or_else(|| self.links.for_message(rank, lane, bytes))
    }

    /// Notes that bytes have changed between a sender and a receiver, in a message of so many `bytes` or else in a collective.
    /// It says whether this member is one of the two, and has another way for them.
    pub(super) fn distrust(&self, [from, to]: [usize; 2], bytes: Option<usize>) -> bool {
        let (rank, lane) = match self.rank {
            own if own == from => (to, Lane::Send),
            own if own == to => (from, Lane::Recv),
            _ => return false,
        };
        let usual = match bytes {
            Some(bytes) => self.links.for_message(rank, lane, bytes),
            None => self.links.with(rank, lane),
        };
        let has_another_way = self.link_through_the_host(rank, lane).is_some()
            && usual.is_none_or(|link| link.transport() == Transport::Ipc);
        if has_another_way && !self.fallback.is_distrusted[rank].swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "the link from rank {from} to rank {to} has delivered wrong bytes, so blocking calls go through the host; form a new group for full-sized outboxes there"
            );
        }
        has_another_way
    }
}
