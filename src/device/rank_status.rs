//! The host's side of the words by which the ranks' kernels report a failure, and are told to give up.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{OnceLock, Weak};
use std::time::Duration;

use super::failure_word::FailureCount;
use crate::driver::rank_program::{
    Cause, Failure, abort_offset, awaited_offset, failure_offset, give_ups_offset,
};
use crate::error::Error;

/// Puts a kernel's failure into words. It is also given the cause of the host's own abort, if there was one.
pub(crate) type Explain = Box<dyn Fn(Failure, Option<&Error>) -> Error + Send + Sync>;

pub(crate) struct RankStatus {
    /// The words' address on the host, for as long as they are mapped.
    address: parking_lot::RwLock<Option<u64>>,
    /// The ranks that it speaks for: one member of a group, or all of an instance's own.
    own: Range<usize>,
    ranks: usize,
    /// For each of its own ranks, of its kernels' giving up.
    pub give_ups: Vec<FailureCount>,
    /// How much longer than for a copy the host waits for these kernels.
    pub patience: Duration,
    explain: Explain,
    abort_cause: OnceLock<Error>,
    failure: OnceLock<Error>,
}

impl RankStatus {
    /// # Safety
    /// The status of so many ranks is mapped at `address` until [`RankStatus::detach`], and for as long as `memory` lasts.
    pub unsafe fn new(
        (address, memory): (u64, Weak<dyn Send + Sync>),
        (own, ranks): (Range<usize>, usize),
        patience: Duration,
        explain: Explain,
    ) -> Self {
        // SAFETY: the caller's promise covers these words.
        let count = |rank| unsafe {
            FailureCount::new(address + give_ups_offset(rank) as u64, memory.clone())
        };
        Self {
            address: Some(address).into(),
            give_ups: own.clone().map(count).collect(),
            own,
            ranks,
            patience,
            explain,
            abort_cause: OnceLock::new(),
            failure: OnceLock::new(),
        }
    }

    /// From now on it tells only of a failure that has happened already.
    pub fn detach(&self) {
        self.failure();
        *self.address.write() = None;
    }

    fn with_word<R>(&self, offset: usize, access: impl FnOnce(&AtomicU32) -> R) -> Option<R> {
        let address = self.address.read();
        let word = std::ptr::with_exposed_provenance_mut((*address)? as usize + offset);
        // SAFETY: the word is aligned, and stays mapped while the lock is held. Anyone may change an atomic.
        Some(access(unsafe { AtomicU32::from_ptr(word) }))
    }

    fn load(&self, offset: usize) -> u32 {
        self.with_word(offset, |word| word.load(Ordering::Acquire))
            .unwrap_or(0)
    }

    /// Follows the kernels' waits from `rank` to one that is waiting for nobody.
    fn find_late_rank(&self, rank: usize, finder: usize) -> usize {
        let awaited = |&rank: &usize| {
            let next = (self.load(awaited_offset(rank)) as usize).checked_sub(1)?;
            (next < self.ranks && next != finder).then_some(next)
        };
        std::iter::successors(Some(rank), awaited)
            .take(self.ranks)
            .last()
            .unwrap_or(rank)
    }

    fn failure_of(&self, rank: usize) -> Option<Failure> {
        let mut failure = Failure::from_word(self.load(failure_offset(rank)))?;
        // Any rank can write any word.
        (failure.peer, failure.finder) = (failure.peer % self.ranks, failure.finder % self.ranks);
        Some(failure)
    }

    /// What any rank's kernel has found wrong with a call or its bytes. Ours may not have got to that call yet.
    pub fn finding(&self) -> Option<Error> {
        let mut failures = (0..self.ranks).filter_map(|rank| self.failure_of(rank));
        let found = failures
            .find(|failure| matches!(failure.cause, Cause::Mismatched | Cause::Corrupted))?;
        Some((self.explain)(found, None).origin().clone())
    }

    /// Why a kernel of its ranks has given up, if one has. All later ones then do.
    pub fn failure(&self) -> Option<&Error> {
        if let Some(known) = self.failure.get() {
            return Some(known);
        }
        let mut failure = self.own.clone().find_map(|rank| self.failure_of(rank))?;
        if failure.cause == Cause::Late {
            failure.peer = self.find_late_rank(failure.peer, failure.finder);
        }
        let error = (self.explain)(failure, self.abort_cause.get());
        Some(self.failure.get_or_init(|| error))
    }

    pub fn check(&self) -> Result<(), Error> {
        self.failure().cloned().map_or(Ok(()), Err)
    }

    /// Makes its ranks' kernels give up whenever they would wait for `rank`.
    pub fn stop_waiting_for(&self, rank: usize) {
        for own in self.own.clone() {
            self.with_word(abort_offset(own), |word| {
                word.fetch_or(1 << rank, Ordering::Release)
            });
        }
    }

    /// The same for every rank.
    pub fn abort(&self, cause: &Error) {
        self.abort_cause.get_or_init(|| cause.clone());
        (0..self.ranks).for_each(|rank| self.stop_waiting_for(rank));
    }

    /// Also counts as a failure at once: for a kernel that cannot be launched, or that is taken for hung.
    pub fn give_up(&self, cause: &Error) {
        self.abort(cause);
        let word = Failure::word_of_an_abort(self.own.start);
        self.with_word(failure_offset(self.own.start), |failure| {
            failure.compare_exchange(0, word, Ordering::Release, Ordering::Relaxed)
        });
    }
}
