//! Takes a thread's calls to their ends: first the headers, then the bytes, and then their checksums.

use std::time::{Duration, Instant};

use super::agreement::Asked;
use super::blame::broke_protocol;
use super::comparing::Comparing;
use super::header::ElementTypes;
use super::lane::Lane;
use super::mesh::Mesh;
use super::nccl_run::NcclRun;
use super::signals::{CallId, Signals};
use crate::device::{Fence, cancellation};
use crate::driver::{ContextScope, SPIN, Wait};
use crate::engine::Options;
use crate::error::Result;
use crate::executor::{Counters, RankRun};
use crate::memory::Borrower;

const OPERATION: &str = "a message to or from another rank";
/// While its own copies run, a member looks for its peers' news after this fraction of the time that
/// it has waited, within these limits.
const INTERVAL_DIVISOR: u32 = 64;
const SHORTEST_INTERVAL: Duration = Duration::from_micros(1);
const LONGEST_INTERVAL: Duration = Duration::from_millis(2);

/// What else may post calls to the same peers while a thread waits in one.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Caller {
    /// The caller's own thread, so only messages that were started earlier.
    Blocked,
    /// The thread for one peer's lane, so anything.
    Free,
}

/// How a call is made.
#[derive(Clone, Copy)]
pub(crate) struct CallContext<'a> {
    pub borrower: &'a Borrower<'a>,
    pub options: &'a Options,
    pub types: ElementTypes,
    pub caller: Caller,
}

/// A message or a collective. It may have asked its peers, be moving bytes, or both in turn.
pub(super) struct Call<'a> {
    pub id: CallId,
    pub asked: Vec<Asked>,
    /// It has at most one of these.
    pub over_links: Option<RankRun<'a>>,
    pub by_nccl: Option<NcclRun<'a>>,
    /// It follows either of those.
    pub comparing: Option<Comparing<'a>>,
    /// Messages that NCCL is given together run at once. So the thread's other message waits this long
    /// for this one, which is about as long as this one would take alone.
    pub worth_waiting: Duration,
    /// Whether it is a bad message that is being sent again. Its peer is sure to answer, whatever else that is blocked in.
    pub is_a_repeat: bool,
}

struct CountersOf<'a>(&'a Signals, CallId);

impl Counters for CountersOf<'_> {
    fn read(&self, rank: usize, counter: usize, known: usize, most: usize) -> Result<usize> {
        let chunks = self.0.read(rank, self.1, counter);
        (known..=most)
            .contains(&chunks)
            .then_some(chunks)
            .ok_or_else(|| broke_protocol(rank))
    }

    fn publish(&self, rank: usize, counter: usize, chunks: usize) {
        self.0.publish(rank, self.1, counter, chunks);
    }
}

impl Call<'_> {
    pub fn new(id: CallId, asked: Vec<Asked>) -> Self {
        Self {
            id,
            asked,
            over_links: None,
            by_nccl: None,
            comparing: None,
            worth_waiting: Duration::ZERO,
            is_a_repeat: false,
        }
    }

    fn is_answered(&self) -> bool {
        self.asked.iter().all(|asked| asked.theirs.is_some())
    }

    fn awaited_ranks(&self) -> impl Iterator<Item = usize> {
        let unanswered = self.asked.iter().filter(|asked| asked.theirs.is_none());
        (unanswered.map(|asked| asked.rank))
            .chain(self.over_links.iter().flat_map(RankRun::awaited_ranks))
            .chain(self.by_nccl.iter().flat_map(NcclRun::awaited_ranks))
            .chain(self.comparing.iter().flat_map(Comparing::awaited_ranks))
    }

    /// It says whether anything has changed. It waits for no other rank, and for the GPU only to sum a message that NCCL has carried.
    fn advance(&mut self, scope: &ContextScope, signals: &Signals) -> Result<bool> {
        let mut has_changed = false;
        if let Some(run) = &mut self.over_links {
            has_changed = run.advance(&CountersOf(signals, self.id))?;
        } else if let Some(run) = &mut self.by_nccl {
            has_changed = run.advance(scope)?;
        }
        if let Some(run) = self.over_links.take_if(|run| run.is_done()) {
            run.finish();
        }
        self.by_nccl.take_if(|run| run.is_done());
        let has_moved_its_bytes = self.has_moved_its_bytes();
        if let Some(comparing) = self.comparing.as_mut().filter(|_| has_moved_its_bytes) {
            has_changed |= comparing.advance(signals)?;
        }
        Ok(has_changed)
    }

    fn has_moved_its_bytes(&self) -> bool {
        self.is_answered() && self.over_links.is_none() && self.by_nccl.is_none()
    }

    fn is_over(&self) -> bool {
        self.has_moved_its_bytes() && self.comparing.as_ref().is_none_or(Comparing::is_done)
    }

    /// Once the call is over, the sender and the receiver between which its bytes have changed.
    pub fn bad_link(&self) -> Option<[usize; 2]> {
        self.comparing
            .as_ref()
            .filter(|_| self.is_over())?
            .bad_link()
    }

    fn in_flight(&self) -> Option<&Fence> {
        let over_links = self.over_links.as_ref().and_then(RankRun::in_flight);
        over_links.or(self.by_nccl.as_ref().and_then(NcclRun::in_flight))
    }
}

/// How much longer it is worth waiting for a call to get its place in NCCL's order.
fn patience(calls: &[Call], waited: Duration) -> Duration {
    let unplaced = (calls.iter()).filter(|call| {
        !call.is_answered() || call.by_nccl.as_ref().is_some_and(NcclRun::is_bidding)
    });
    let longest = unplaced.map(|call| call.worth_waiting).max();
    longest.unwrap_or_default().saturating_sub(waited)
}

/// Gives `queue` the indices of the calls that are next in NCCL's order, and says whether there were any.
fn queue_next_by_nccl(
    scope: &ContextScope,
    calls: &mut [Call],
    queue: &mut impl FnMut(&[usize]) -> Result<Fence>,
) -> Result<bool> {
    let runs = || {
        (calls.iter().enumerate()).filter_map(|(index, call)| Some((index, call.by_nccl.as_ref()?)))
    };
    let Some((first, run)) = runs().find(|(_, run)| run.can_be_queued()) else {
        return Ok(false);
    };
    run.probe(scope)?;
    let second = runs().find(|(_, run)| run.follows(1) && !run.needs_a_probe());
    let next = Vec::from_iter([first].into_iter().chain(second.map(|(index, _)| index)));
    let fence = queue(&next)?;
    for index in next {
        calls[index]
            .by_nccl
            .iter_mut()
            .for_each(|run| run.note_queued(&fence));
    }
    Ok(true)
}

impl Mesh {
    /// Runs up to two calls side by side. Once all of a call's peers have answered, `begin` is given it with
    /// its index, and may give it bytes to move. A call that ends with a [bad link](Call::bad_link) is given to `begin`
    /// once more, which may put a new one in its place. An error leaves the members out of step.
    pub(super) fn finish_calls<'a>(
        &self,
        context: CallContext,
        calls: &mut [Call<'a>],
        mut begin: impl FnMut(usize, &mut Call<'a>) -> Result<()>,
        mut queue_by_nccl: impl FnMut(&[usize]) -> Result<Fence>,
    ) -> Result<()> {
        let (scope, driver) = (&context.borrower.scope, context.borrower.scope.driver());
        let awaited_ranks =
            |calls: &[Call]| Vec::from_iter(calls.iter().flat_map(Call::awaited_ranks));
        // A simulated GPU has a clock of its own, and another process keeps real time.
        let mut since = (Instant::now(), driver.now());
        loop {
            cancellation::check()?;
            let wakeups = self.pages().wakeups();
            // Both are read first, since a peer may finish its part and then leave.
            let can_go_on = self.check_present([]);
            let gone = Vec::from_iter(self.others().filter(|&rank| self.pages().has_left(rank)));
            let mut has_progressed = false;
            for (index, call) in calls.iter_mut().enumerate() {
                let mut is_newly_answered = false;
                for asked in &mut call.asked {
                    is_newly_answered |= asked.poll(&self.signals)?;
                }
                if is_newly_answered && call.is_answered() {
                    begin(index, call)?;
                }
                let has_advanced = call.advance(scope, &self.signals)?;
                if has_advanced && call.bad_link().is_some() {
                    begin(index, call)?;
                }
                has_progressed |= is_newly_answered | has_advanced;
            }
            if calls.iter().all(Call::is_over) {
                self.pages().note_wait_over();
                return Ok(());
            }
            let waited = since.0.elapsed();
            let patience = patience(calls, waited);
            if has_progressed
                || patience.is_zero() && queue_next_by_nccl(scope, calls, &mut queue_by_nccl)?
            {
                since = (Instant::now(), driver.now());
                continue;
            }
            can_go_on?;
            self.check_present(
                (awaited_ranks(calls).into_iter()).filter(|rank| gone.contains(rank)),
            )?;
            if let Some(call) = calls.iter_mut().find(|call| call.in_flight().is_some()) {
                self.wait_for_gpu(scope, call, driver.now().saturating_sub(since.1))?;
                continue;
            } else if waited >= SPIN && context.caller == Caller::Blocked {
                self.break_deadlocks(calls)?;
            }
            let longest = if patience.is_zero() {
                Duration::MAX
            } else {
                patience
            };
            self.wait_for_news(&awaited_ranks(calls), wakeups, waited, longest)?;
        }
    }

    /// One short wait for this member's own GPU, which has been waited for so long already.
    fn wait_for_gpu(&self, scope: &ContextScope, call: &mut Call, waited: Duration) -> Result<()> {
        let timeout = self.engine.runtime().timeout;
        let more = (waited / INTERVAL_DIVISOR).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
        if let Some(fence) = call.in_flight()
            && !fence.check(scope, Wait::Resume { waited, more })?
            && waited > timeout
        {
            let error = fence.give_up(OPERATION, timeout);
            call.over_links
                .iter_mut()
                .for_each(|run| run.give_up(&error));
            return Err(error);
        }
        Ok(())
    }

    fn break_deadlocks(&self, calls: &mut [Call]) -> Result<()> {
        let mut seen = Vec::new();
        let first_tries = calls.iter_mut().filter(|call| !call.is_a_repeat);
        for asked in first_tries.flat_map(|call| &mut call.asked) {
            let may_post_more = self.has_started(asked.rank, &[Lane::Send, Lane::Recv]);
            if asked.theirs.is_none() && !may_post_more && !seen.contains(&asked.rank) {
                seen.push(asked.rank);
                asked.break_deadlock(&self.signals)?;
            }
        }
        Ok(())
    }
}
