//! Work that can fail after its call has returned. If no receipt tells of such a failure, the next
//! call or `synchronize` does.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use super::completion::Completion;
use crate::device::{Comparisons, RankStatus, Reservation, cancellation};
use crate::driver::ContextScope;
use crate::error::{Error, Result};
use crate::route::Route;
use crate::sync::{LockRank, Mutex};

#[derive(Default)]
struct WatchedWork {
    /// A group's started message has none until the group's thread is done with it.
    completion: OnceLock<Completion>,
    /// A started receive's, which can fail sooner than that.
    reservation: Option<Arc<Reservation>>,
    route: Option<Route>,
    is_reported: AtomicBool,
}

/// Held by whatever can tell the caller how some work has ended. Work with none left is *abandoned*.
#[derive(Clone)]
pub(crate) struct Reporter {
    work: Arc<WatchedWork>,
    _alive: Arc<()>,
}

/// Held by a group's thread while it works on a started message.
pub(crate) struct Posting(Arc<WatchedWork>);

struct Watched {
    work: Arc<WatchedWork>,
    reporters: Weak<()>,
}

/// What tells of its failures through words in host memory. A graph's launch has no receipt, and asking the driver about each
/// call of a rank's would cost more than the call.
#[derive(Default)]
struct Receiptless {
    /// Those that run as kernels.
    ranks: Vec<Weak<RankStatus>>,
    /// For each checked job in a caller's graph, the launches that have not been reported.
    launches: Vec<Arc<Comparisons>>,
}

pub(crate) struct Unreported {
    entries: Mutex<VecDeque<Watched>>,
    receiptless: Mutex<Receiptless>,
    has_receiptless: AtomicBool,
    /// So that a call takes no lock while all work is of the kind that cannot fail late.
    is_empty: AtomicBool,
    /// Whether some entry can fail and raise no alarm. Otherwise any one entry speaks for all, however many are in flight.
    may_fail_quietly: AtomicBool,
}

impl Reporter {
    /// To be called when the caller is given an error, which may be only a wait that ran out.
    /// Nobody may be listening to a call that was cancelled, so its error does not count.
    pub fn note_error_given(&self) {
        if self.work.failure().is_some() && cancellation::check().is_ok() {
            self.work.is_reported.store(true, Ordering::Release);
        }
    }
}

impl Posting {
    pub fn fail(&self, error: &Error) {
        _ = self
            .0
            .completion
            .set(Completion::Failed(Box::new(error.clone())));
    }
}

/// A message that has been queued has a receipt, which answers for it from then on.
impl Drop for Posting {
    fn drop(&mut self) {
        _ = self.0.completion.set(Completion::Over);
    }
}

impl WatchedWork {
    fn failure(&self) -> Option<Error> {
        match self.completion.get() {
            Some(completion) => Some(completion.failure()?.on_route(self.route)),
            None => self.reservation.as_ref()?.failure().cloned(),
        }
    }

    fn fails_only_after_an_alarm(&self) -> bool {
        (self.completion.get()).is_some_and(Completion::fails_only_after_an_alarm)
    }

    /// Whether nothing more can be learned, or reported.
    fn is_settled(&self) -> bool {
        self.is_reported.load(Ordering::Acquire)
            || self
                .completion
                .get()
                .is_some_and(|completion| !completion.is_unconfirmed())
    }

    fn refresh(&self, scope: &ContextScope) {
        if let Some(completion) = self.completion.get() {
            completion.refresh(scope);
        }
    }
}

impl Watched {
    fn is_abandoned(&self) -> bool {
        self.reporters.strong_count() == 0
    }
}

impl Unreported {
    pub(super) fn new() -> Self {
        Self {
            entries: Mutex::new(LockRank::Unreported, VecDeque::new()),
            receiptless: Mutex::new(LockRank::Unreported, Receiptless::default()),
            has_receiptless: AtomicBool::new(false),
            is_empty: AtomicBool::new(true),
            may_fail_quietly: AtomicBool::new(false),
        }
    }

    fn add(&self, work: WatchedWork) -> Reporter {
        let work = Arc::new(work);
        let alive = Arc::new(());
        let mut entries = self.entries.lock();
        if !work.fails_only_after_an_alarm() {
            self.may_fail_quietly.store(true, Ordering::Release);
        }
        entries.push_back(Watched {
            work: work.clone(),
            reporters: Arc::downgrade(&alive),
        });
        self.is_empty.store(false, Ordering::Release);
        Reporter {
            work,
            _alive: alive,
        }
    }

    /// `None` for work that cannot fail late, or only with [its ranks](Unreported::watch_rank).
    #[inline]
    pub fn watch(&self, route: Option<Route>, completion: &Completion) -> Option<Reporter> {
        (completion.is_unconfirmed() && !completion.is_carried_only_by_kernels()).then(|| {
            self.add(WatchedWork {
                completion: completion.clone().into(),
                route,
                ..WatchedWork::default()
            })
        })
    }

    /// For a message that a group's thread has yet to queue.
    pub fn watch_message(&self, reservation: Option<Arc<Reservation>>) -> (Reporter, Posting) {
        let reporter = self.add(WatchedWork {
            reservation,
            ..WatchedWork::default()
        });
        let posting = Posting(reporter.work.clone());
        (reporter, posting)
    }

    /// A failure of its kernels is then reported once, unless the caller [has been given it](Unreported::note_given).
    pub fn watch_rank(&self, status: &Arc<RankStatus>) {
        let (mut watched, status) = (self.receiptless.lock(), Arc::downgrade(status));
        if !watched.ranks.iter().any(|known| known.ptr_eq(&status)) {
            watched.ranks.push(status);
        }
        self.has_receiptless.store(true, Ordering::Release);
    }

    /// The same for each bad launch of a caller's graph. Those that are noticed together are reported as one.
    pub fn watch_launches(&self, jobs: Vec<Arc<Comparisons>>) {
        let mut watched = self.receiptless.lock();
        for launches in jobs {
            if watched.launches.len().is_power_of_two() {
                watched
                    .launches
                    .retain(|earlier| !earlier.have_all_agreed());
            }
            watched.launches.push(launches);
            self.has_receiptless.store(true, Ordering::Release);
        }
    }

    /// Reports, once, a failure of a rank's kernels or of a graph's launch that `is_wanted`.
    #[inline]
    pub fn report_receiptless(&self, is_wanted: impl Fn(&Error) -> bool) -> Result<()> {
        if !self.has_receiptless.load(Ordering::Acquire) {
            return Ok(());
        }
        let (mut first, mut watched) = (None, self.receiptless.lock());
        let mut reports = |failure: Option<&Error>| {
            let failure = failure.filter(|failure| is_wanted(failure));
            failure.is_some_and(|failure| {
                first
                    .get_or_insert(failure.clone())
                    .has_same_origin(failure)
            })
        };
        (watched.ranks).retain(|status| {
            status
                .upgrade()
                .is_some_and(|status| !reports(status.failure()))
        });
        let has_alarm = watched.launches.first().is_some_and(|any| any.has_alarm());
        for launches in watched.launches.iter_mut().take_while(|_| has_alarm) {
            if let Some(latest) = launches.latest_bad()
                && reports(launches.failure())
            {
                *launches = launches.after(latest);
            }
        }
        first.map_or(Ok(()), |cause| {
            Err(Error::Unreported {
                cause: Arc::new(cause),
            })
        })
    }

    /// Reports a failure of abandoned work. Any other failure is left to its receipt, since the
    /// caller of this may be a thread that has nothing to do with it.
    #[inline]
    pub fn report_abandoned(&self, scope: &ContextScope) -> Result<()> {
        self.report_receiptless(|_| true)?;
        if self.is_empty.load(Ordering::Acquire) {
            return Ok(());
        }
        self.refresh_oldest(scope);
        let is_calm = |entry: &Watched| entry.work.fails_only_after_an_alarm();
        if !self.may_fail_quietly.load(Ordering::Acquire)
            && self.entries.lock().front().is_some_and(is_calm)
        {
            return Ok(());
        }
        self.report(Watched::is_abandoned)
    }

    /// The same, after asking the driver about all abandoned work.
    pub fn report_all_abandoned(&self, scope: &ContextScope) -> Result<()> {
        self.refresh_and_report(scope, Watched::is_abandoned)
    }

    /// Reports a failure of any work, also if a receipt for it is still held.
    pub fn report_all(&self, scope: &ContextScope) -> Result<()> {
        self.refresh_and_report(scope, |_| true)
    }

    fn refresh_and_report(
        &self,
        scope: &ContextScope,
        is_wanted: fn(&Watched) -> bool,
    ) -> Result<()> {
        for work in self.select(is_wanted) {
            work.refresh(scope);
        }
        self.report(is_wanted)?;
        self.report_receiptless(|_| true)
    }

    /// To be called with an error that the caller is given, and that tells of earlier work: a read
    /// of what that wrote, or the end of its group. The same failure is then not reported again.
    pub fn note_given(&self, error: &Error) {
        if cancellation::check().is_ok() {
            self.note_given_by_a_receipt(error);
            let is_same = |failure: Error| failure.has_same_origin(error);
            _ = self
                .report(|entry| entry.is_abandoned() && entry.work.failure().is_some_and(is_same));
        }
    }

    /// The same for an error that a receipt has given.
    pub fn note_given_by_a_receipt(&self, error: &Error) {
        if cancellation::check().is_ok() {
            _ = self.report_receiptless(|failure| failure.has_same_origin(error));
        }
    }

    /// Waits until every abandoned message has been queued, or has failed. Each has a deadline of its
    /// own. One whose transfer is still held is not waited for, since its peer may be waiting for this thread.
    pub(super) fn wait_for_abandoned_messages(&self) {
        for work in self.select(Watched::is_abandoned) {
            work.completion.wait();
        }
    }

    fn select(&self, is_wanted: impl Fn(&Watched) -> bool) -> Vec<Arc<WatchedWork>> {
        let entries = self.entries.lock();
        let wanted = entries.iter().filter(|entry| is_wanted(entry));
        wanted.map(|entry| entry.work.clone()).collect()
    }

    /// Asks the driver about one entry after another, up to the first that is not over. That one goes
    /// to the back, so that a hung copy keeps no other from being asked about.
    fn refresh_oldest(&self, scope: &ContextScope) {
        while !self.is_empty.load(Ordering::Acquire) {
            let mut entries = self.entries.lock();
            while entries.front().is_some_and(|entry| entry.work.is_settled()) {
                entries.pop_front();
            }
            let Some(oldest) = entries.front().map(|entry| entry.work.clone()) else {
                return;
            };
            drop(entries);
            oldest.refresh(scope);
            if !oldest.is_settled() {
                let mut entries = self.entries.lock();
                let count = entries.len().min(1);
                return entries.rotate_left(count);
            }
        }
    }

    /// One error stands for all the failures that have its cause. Any other waits for the next call.
    fn report(&self, may_report: impl Fn(&Watched) -> bool) -> Result<()> {
        let mut first = None;
        let mut entries = self.entries.lock();
        entries.retain(|entry| {
            if entry.work.is_settled() {
                return false;
            }
            let Some(failure) = may_report(entry).then(|| entry.work.failure()).flatten() else {
                return true;
            };
            !first
                .get_or_insert(failure.clone())
                .has_same_origin(&failure)
        });
        self.is_empty.store(entries.is_empty(), Ordering::Release);
        self.may_fail_quietly
            .fetch_and(!entries.is_empty(), Ordering::Release);
        first.map_or(Ok(()), |cause| {
            Err(Error::Unreported {
                cause: Arc::new(cause),
            })
        })
    }
}

/// No call is left to report to.
impl Drop for Unreported {
    fn drop(&mut self) {
        while let Err(error) = self
            .report(|_| true)
            .and_then(|()| self.report_receiptless(|_| true))
        {
            tracing::error!(%error);
        }
    }
}
