//! One member's side of all the others: its links to them, and waiting for them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::blame::{has_left, is_late};
use super::fallback::Fallback;
use super::kernels::GroupKernels;
use super::lane::Lane;
use super::links::Links;
use super::nccl_rank::NcclRank;
use super::pages::Pages;
use super::signals::Signals;
use crate::device::cancellation;
use crate::engine::Engine;
use crate::error::{Error, Result};

pub(crate) struct Mesh {
    pub(super) signals: Signals,
    pub(super) links: Links,
    pub(super) fallback: Fallback,
    /// Only if some pair of members needs it.
    pub(super) nccl: Option<NcclRank>,
    /// Or why the host must run every call.
    pub(super) kernels: Result<GroupKernels>,
    /// For each rank and each lane of messages, how many have been started and are not over.
    started: Arc<[[AtomicUsize; 2]]>,
    /// A collective uses all of this member's outboxes, and each message only its receiver's part.
    pub(super) outboxes: parking_lot::RwLock<()>,
    pub rank: usize,
    pub size: usize,
    pub gpu: usize,
    pub(super) engine: Arc<Engine>,
}

/// Counts a started message until it is dropped.
pub(crate) struct StartedMessage {
    counts: Arc<[[AtomicUsize; 2]]>,
    rank: usize,
    lane: Lane,
    pages: Arc<Pages>,
}

impl Drop for StartedMessage {
    fn drop(&mut self) {
        self.counts[self.rank][self.lane as usize].fetch_sub(1, Ordering::SeqCst);
        self.pages.wake();
    }
}

impl Mesh {
    pub(super) fn new(
        engine: &Arc<Engine>,
        gpu: usize,
        signals: Signals,
        (links, fallback): (Links, Fallback),
        (nccl, kernels): (Option<NcclRank>, Result<GroupKernels>),
    ) -> Self {
        let (rank, size) = (signals.pages.rank, signals.pages.size());
        Self {
            started: (0..size).map(|_| Default::default()).collect(),
            signals,
            links,
            fallback,
            nccl,
            kernels,
            outboxes: parking_lot::RwLock::new(()),
            rank,
            size,
            gpu,
            engine: engine.clone(),
        }
    }

    pub(super) fn pages(&self) -> &Arc<Pages> {
        &self.signals.pages
    }

    /// For a call with a rank that has no link.
    pub(super) fn nccl(&self) -> &NcclRank {
        (self.nccl.as_ref()).expect("a group with a rank that has no link has NCCL")
    }

    pub fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.rank).chain(self.rank + 1..self.size)
    }

    pub fn spans_hosts(&self) -> bool {
        self.links.ranks.len() + 1 < self.size
    }

    /// The number of its next collective, which is the same in every member.
    pub fn collectives_made(&self) -> u64 {
        (self
            .signals
            .next_call((self.rank + 1) % self.size, Lane::Collective))
        .number
    }

    pub(super) fn is_a_peer(&self, rank: usize) -> bool {
        rank < self.size && rank != self.rank
    }

    /// To be held from when a message is started until it is over.
    pub fn note_started(&self, rank: usize, lane: Lane) -> Option<StartedMessage> {
        self.started.get(rank)?[lane as usize].fetch_add(1, Ordering::SeqCst);
        Some(StartedMessage {
            counts: self.started.clone(),
            rank,
            lane,
            pages: self.pages().clone(),
        })
    }

    pub(super) fn has_started(&self, rank: usize, lanes: &[Lane]) -> bool {
        let mut counts = lanes.iter().map(|&lane| &self.started[rank][lane as usize]);
        counts.any(|count| count.load(Ordering::SeqCst) > 0)
    }

    /// After wrong bytes in a group with peer links, this instance's later groups do without those.
    pub(super) fn learn_from(&self, failure: &Error) {
        if matches!(failure.origin(), Error::Corrupted { .. }) && self.links.has_peer_links() {
            self.engine.distrusts_ipc.store(true, Ordering::Relaxed);
        }
    }

    /// Waits for the queued calls and the graphs' launches, for at most `longest`, and tells the peers if one has failed.
    pub fn drain_kernels(&self, longest: Duration) {
        let (Ok(GroupKernels { rank, .. }), runtime) = (&self.kernels, self.engine.runtime())
        else {
            return;
        };
        // A panic should not wait for peers.
        let timeout = match std::thread::panicking() {
            true => Duration::ZERO,
            false => longest.min(runtime.timeout + self.engine.peer_timeout),
        };
        rank.drain_within(&runtime.scope(), timeout);
        if let Some(failure) = rank.status.failure() {
            self.pages().give_up(failure.origin());
            self.learn_from(failure);
        }
    }

    /// An error if the group cannot go on, or a rank that we need has left.
    pub(super) fn check_present(&self, needed: impl IntoIterator<Item = usize>) -> Result<()> {
        if let Some(failure) = self.pages().failure() {
            return Err(failure.clone());
        }
        let gone = needed.into_iter().find(|&rank| self.pages().has_left(rank));
        gone.map_or(Ok(()), |rank| Err(has_left(rank)))
    }

    /// One sleep, of up to `longest`, in a wait for these ranks that has lasted for `waited`. See [`Pages::sleep`].
    pub(super) fn wait_for_news(
        &self,
        ranks: &[usize],
        wakeups: u32,
        waited: Duration,
        longest: Duration,
    ) -> Result<()> {
        cancellation::check()?;
        let (pages, timeout) = (self.pages(), self.engine.peer_timeout);
        if (self.engine.runtime().driver).await_signal(pages.wakeups() != wakeups) {
            return Ok(());
        }
        let first = ranks.first().copied().unwrap_or(self.rank);
        let Some(left) = timeout.checked_sub(waited) else {
            let late = ranks.iter().find_map(|&rank| pages.find_late_rank(rank));
            return Err(is_late(late.unwrap_or(first), timeout));
        };
        pages.note_waiting(first);
        pages.sleep(wakeups, waited, left.min(longest));
        Ok(())
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        self.drain_kernels(Duration::MAX);
        self.pages().leave();
    }
}
