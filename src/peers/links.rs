//! What carries a member's bytes to each other member, and theirs to it.

use super::lane::Lane;
use super::outbox::{OutboxLink, SlotBytes};
use crate::error::{Error, Result};
use crate::lifetime::Charge;
use crate::plan::collective::RankLink;
use crate::plan::path::Location;
use crate::route::Transport;

/// In place of the size from which NCCL carries messages.
pub(super) const NEVER: u64 = u64::MAX;

/// What the members on this host have agreed on. NCCL alone reaches the others.
pub(super) struct Links {
    /// The other members here, rising. The next three lists are in the same order.
    pub ranks: Vec<usize>,
    pub to: Vec<Option<OutboxLink>>,
    pub from: Vec<Option<OutboxLink>>,
    /// The size from which messages to a member go by NCCL; and then those from it.
    pub nccl_from_bytes: Vec<[u64; 2]>,
    /// Each member's link to each other member. `None` unless every pair has one.
    pub table: Option<Vec<Vec<RankLink>>>,
    pub slot_bytes: SlotBytes,
    /// The NUMA node of each member here, this one too.
    pub nodes: Vec<Option<u32>>,
    /// How many of them share this member's `Ferry`, and so its pinned limit. The count includes this member.
    pub sharers: usize,
    /// Whether two of them are on one GPU.
    pub has_a_shared_gpu: bool,
    /// See [`should_take_turns`](crate::plan::kernels::should_take_turns).
    pub takes_turns: bool,
    /// Counts this member's outboxes in host memory against its pinned limit.
    pub charges: Vec<Charge>,
    /// Why the last link that failed could not be made.
    pub failure: Option<Error>,
}

impl Links {
    /// With no link yet.
    pub fn new(
        ranks: Vec<usize>,
        nodes: Vec<Option<u32>>,
        sharers: usize,
        slot_bytes: SlotBytes,
    ) -> Self {
        Self {
            to: vec![None; ranks.len()],
            from: vec![None; ranks.len()],
            nccl_from_bytes: vec![[NEVER; 2]; ranks.len()],
            ranks,
            table: None,
            slot_bytes,
            nodes,
            sharers,
            has_a_shared_gpu: false,
            takes_turns: false,
            charges: Vec::new(),
            failure: None,
        }
    }

    /// The table, if it joins all the members of a group of `size`.
    pub fn whole_table(&self, size: usize) -> Option<Vec<Vec<RankLink>>> {
        self.table.clone().filter(|table| table.len() == size)
    }

    pub fn has_peer_links(&self) -> bool {
        let mut all = self.to.iter().chain(&self.from).flatten();
        all.any(|link| link.transport() == Transport::Ipc)
    }

    /// Keeps the reason for which a link is missing, and passes on an error that ends CUDA.
    pub fn unless_failed<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.is_fatal() => Err(error),
            Err(error) => {
                tracing::info!(%error, "a link to another process cannot be used");
                self.failure = Some(error);
                Ok(None)
            }
        }
    }

    pub fn wants_nccl(&self) -> bool {
        self.nccl_from_bytes
            .as_flattened()
            .iter()
            .any(|&bytes| bytes != NEVER)
    }

    pub fn do_without_nccl(&mut self) {
        self.nccl_from_bytes.fill([NEVER; 2]);
    }

    /// A member here for which some size of message has no transport, in one direction or the other.
    pub fn unreachable_rank(&self) -> Option<usize> {
        let peer = (0..self.ranks.len()).find(|&peer| {
            let [to, from] = self.nccl_from_bytes[peer];
            (self.to[peer].is_none() && to > 0) || (self.from[peer].is_none() && from > 0)
        });
        peer.map(|peer| self.ranks[peer])
    }

    /// The link to `rank`, or from it.
    pub fn with(&self, rank: usize, lane: Lane) -> Option<&OutboxLink> {
        let links = if lane == Lane::Send {
            &self.to
        } else {
            &self.from
        };
        links[self.ranks.binary_search(&rank).ok()?].as_ref()
    }

    /// The same for a message of so many bytes. `None` if NCCL carries the message.
    pub fn for_message(&self, rank: usize, lane: Lane, bytes: usize) -> Option<&OutboxLink> {
        let peer = self.ranks.binary_search(&rank).ok()?;
        let is_quicker = (bytes as u64) < self.nccl_from_bytes[peer][lane as usize];
        self.with(rank, lane).filter(|_| is_quicker)
    }

    /// Our mapping of one of a sender's outboxes, if we fill it or read it.
    pub fn outbox(&self, sender: usize, at: Location) -> Option<&OutboxLink> {
        let links = match self.ranks.binary_search(&sender) {
            Ok(peer) => &self.from[peer..=peer],
            Err(_) => &self.to[..],
        };
        let is_there = |link: &&OutboxLink| match link.kind {
            RankLink::Host(outbox) => at == Location::Host(Some(outbox)),
            _ => at == Location::Gpu(sender),
        };
        links.iter().flatten().find(is_there)
    }
}
