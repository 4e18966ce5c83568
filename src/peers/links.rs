//! What carries a member's bytes to each other member, and theirs to it.

use super::lane::Lane;
use super::outbox::{OutboxLink, SlotBytes};
use crate::error::{Error, Result};
use crate::lifetime::Charge;
use crate::plan::collective::RankLink;
use crate::plan::path::Location;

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

    /// The link for a message of so many bytes to `rank`, or from it. `None` if NCCL carries the message.
    pub fn for_message(&self, rank: usize, lane: Lane, bytes: usize) -> Option<&OutboxLink> {
        let peer = self.ranks.binary_search(&rank).ok()?;
        let links = if lane == Lane::Send {
            &self.to
        } else {
            &self.from
        };
        let is_quicker = (bytes as u64) < self.nccl_from_bytes[peer][lane as usize];
        links[peer].as_ref().filter(|_| is_quicker)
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
