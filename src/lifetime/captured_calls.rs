//! The calls that were captured on one stream of a caller's graph: what they touch, and what can make a launch of them bad.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use super::allocation::Allocation;
use super::half_written::Footprints;
use super::ledgers::LedgerPool;
use super::pages::Page;
use super::runtime::Runtime;
use super::uses::Access;
use super::watch_list::WatchList;
use crate::device::{
    Carrier, Carriers, Comparisons, Device, FailureCount, Fence, LaunchComparisons, Launches,
    Reservation,
};
use crate::driver::{Capture, ContextScope, StreamHandle, Wait};
use crate::error::{Error, Result};
use crate::sync::{LockRank, Mutex};

static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);

/// What a captured call does to an allocation. A call in place has a use of each kind.
#[derive(Clone)]
pub(crate) struct CapturedUse {
    pub allocation: Arc<Allocation>,
    pub footprints: Footprints,
    pub access: Access,
}

/// What a launch runs.
#[derive(Clone, Copy)]
pub(crate) enum Captured<'a> {
    Copies,
    /// A rank's kernel, which `watches` if it has a [watch list](super::watch_list).
    Rank {
        carrier: &'a Carrier,
        watches: bool,
    },
    /// We cannot tell which bytes a caller's kernels read, and which they write. So they neither mark any nor mend any.
    CallersKernels,
}

pub(super) struct CapturedCall {
    /// A later call has a higher number.
    pub number: u64,
    /// The reads come first.
    pub uses: Vec<CapturedUse>,
}

#[derive(Default)]
struct State {
    calls: Vec<Arc<CapturedCall>>,
    /// Of the launches since the last [review](super::launch_review).
    comparisons: Arc<LaunchComparisons>,
    /// The unconfirmed writes of plain calls to the calls' memory.
    suppliers: Vec<Fence>,
    /// Of started receives into that memory. One that has failed stays until it is over, and has been reviewed.
    reservations: Vec<Arc<Reservation>>,
    /// Why a plain call has left some of that memory half written since the last review.
    failed_call: Option<Error>,
    /// A rank's kernels fail for good, and that is news only once. From then on, the counts that tell of launches since the last review.
    later_give_ups: Option<Vec<FailureCount>>,
    /// Whether some of that memory may be half written.
    is_in_doubt: bool,
}

/// The graph keeps its calls alive.
pub(crate) struct CapturedCalls {
    /// The capture's id, which the graph's other streams share.
    pub(super) capture: u64,
    /// The id of some capture in its [family](super::launch_review). It changes only under the lock of the list of graphs.
    pub(super) family: AtomicU64,
    pub launches: Launches,
    state: Mutex<State>,
    /// Its first slot counts the differences that the launches find.
    count_page: OnceLock<Arc<Page>>,
    /// One for each rank that needs one. It is a long lock.
    pub(super) watch_lists: parking_lot::Mutex<Vec<WatchList>>,
}

/// What has happened since the last review.
pub(super) struct News {
    /// A difference that a launch's own comparison has found.
    pub own_failure: Option<Error>,
    /// Any other reason for which a launch may have been bad.
    pub other_failure: Option<Error>,
    /// Whether there has been a launch, and all of the latest one's comparisons have agreed. `None` if it makes none.
    pub has_agreed: Option<bool>,
    /// Whether a kernel of a rank that had failed before has given up.
    pub has_given_up_again: bool,
}

impl CapturedCalls {
    pub(super) fn calls(&self) -> Vec<Arc<CapturedCall>> {
        self.state.lock().calls.clone()
    }

    /// The host's address of the count that its checked jobs raise. `gpu` is in use anyway.
    pub fn failure_count(
        &self,
        scope: &ContextScope,
        pool: &Arc<LedgerPool>,
        gpu: usize,
    ) -> Result<u64> {
        if let Some(page) = self.count_page.get() {
            return Ok(page.address);
        }
        let page = Arc::new(pool.lend_page(scope, gpu)?);
        let page = self.count_page.get_or_init(|| page);
        let memory: Weak<Page> = Arc::downgrade(page);
        // SAFETY: a page is aligned host memory, and keeps its slab.
        let count = unsafe { FailureCount::new(page.address, memory) };
        _ = self.state.lock().comparisons.count.set(count);
        Ok(page.address)
    }

    /// For a captured job that is checked.
    pub fn add_comparisons(&self, comparisons: &Arc<Comparisons>) {
        self.state.lock().comparisons.add(comparisons);
    }

    pub fn has_comparisons(&self) -> bool {
        !self.state.lock().comparisons.have_all_agreed()
    }

    /// Notes an unconfirmed write to the calls' memory. A launch may read those bytes, even if they are overwritten before the write fails.
    pub fn add_supplier(&self, fence: &Fence) {
        let suppliers = &mut self.state.lock().suppliers;
        if suppliers.len().is_power_of_two() {
            suppliers.retain(|earlier| !fence.fails_whenever(earlier));
        }
        suppliers.push(fence.clone());
    }

    pub(super) fn poll_suppliers(&self, scope: &ContextScope) {
        let suppliers = self.state.lock().suppliers.clone();
        for fence in suppliers.iter().filter(|fence| fence.is_unconfirmed()) {
            _ = fence.check(scope, Wait::Never);
        }
    }

    pub(super) fn add_reservation(&self, reservation: &Arc<Reservation>) {
        let reservations = &mut self.state.lock().reservations;
        reservations.retain(|earlier| !earlier.has_succeeded());
        reservations.push(reservation.clone());
    }

    /// The reservations that are still waiting for their messages, or have failed.
    pub(super) fn reservations(&self) -> Vec<Arc<Reservation>> {
        let state = self.state.lock();
        let open = (state.reservations.iter()).filter(|each| !each.has_succeeded());
        open.cloned().collect()
    }

    pub fn note_failed_call(&self, cause: &Error) {
        self.state.lock().failed_call = Some(cause.clone());
    }

    /// Adds all that could yet make a launch bad.
    pub(super) fn pass_on_carriers(&self, carriers: &mut Carriers) {
        let state = self.state.lock();
        // From then on, reviews follow the launches.
        if state.later_give_ups.is_none() {
            (self.launches.carriers().iter()).for_each(|carrier| carrier.add_to(carriers));
        }
        if !state.comparisons.have_all_agreed() {
            Carrier::Launches(state.comparisons.clone()).add_to(carriers);
        }
        (state.suppliers.iter()).for_each(|fence| fence.pass_on_carriers(carriers));
    }

    /// What a watch list has in place of those of its ranks that are known to have failed.
    pub(super) fn later_give_ups(&self) -> Vec<FailureCount> {
        self.state.lock().later_give_ups.clone().unwrap_or_default()
    }

    /// It does not ask the driver.
    pub(super) fn needs_a_review(&self) -> bool {
        let is_outdated = |list: &WatchList| list.is_bad() || list.has_a_grown_count();
        self.may_have_half_written_bytes() || self.watch_lists.lock().iter().any(is_outdated)
    }

    /// Whether something has failed, or is half written.
    pub(super) fn may_have_half_written_bytes(&self) -> bool {
        let has_failed_kernels = self.launches.failure().is_some();
        let state = self.state.lock();
        state.is_in_doubt
            || state.failed_call.is_some()
            || has_failed_kernels && state.later_give_ups.is_none()
            || state.comparisons.failure().is_some()
            || (state.reservations.iter()).any(|each| each.failure().is_some())
            || (state.suppliers.iter()).any(|fence| fence.failure().is_some())
    }

    /// Begins a review, which ends with [`CapturedCalls::set_in_doubt`].
    pub(super) fn take_news(&self) -> News {
        let (of_kernels, carriers) = (self.launches.failure(), self.launches.carriers());
        let counts = carriers.iter().flat_map(Carrier::failure_counts);
        let now = (of_kernels.is_some()).then(|| counts.map(FailureCount::as_of_now).collect());
        let has_given_up_again = self.later_give_ups().iter().any(FailureCount::has_grown);
        let mut state = self.state.lock();
        state.is_in_doubt = true;
        let mut other_failure = state.failed_call.take();
        state.reservations.retain(|each| {
            let is_over = each.is_over();
            other_failure = other_failure.take().or(each.failure().cloned());
            !is_over
        });
        if std::mem::replace(&mut state.later_give_ups, now).is_none() {
            other_failure = of_kernels.or(other_failure);
        }
        state.suppliers.retain(|fence| {
            let failure = fence.failure();
            other_failure = other_failure.take().or(failure.cloned());
            failure.is_none()
        });
        let (own_failure, has_agreed, later) = state.comparisons.conclude();
        state.comparisons = later;
        News {
            own_failure,
            other_failure,
            has_agreed,
            has_given_up_again,
        }
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.state.lock().is_in_doubt
    }

    pub(super) fn set_in_doubt(&self, is_in_doubt: bool) {
        self.state.lock().is_in_doubt = is_in_doubt;
    }
}

/// Reviews a graph's last launches once the driver has let go of it.
struct LastReview(Arc<CapturedCalls>, Arc<Runtime>);

impl Drop for LastReview {
    fn drop(&mut self) {
        let Self(calls, runtime) = self;
        let graph = std::slice::from_ref(calls);
        if let Err(error) = runtime.review_launches(&runtime.scope(), graph) {
            runtime.assume_bad_launch(calls, &error);
        }
    }
}

impl Runtime {
    /// The calls that have been captured so far on `stream`, which is in this capture.
    pub fn captured_calls(
        self: &Arc<Self>,
        scope: &ContextScope,
        (capture, device, stream): (Capture, &Arc<Device>, StreamHandle),
    ) -> Result<Arc<CapturedCalls>> {
        let branch = (capture.id, device.gpu, stream);
        if let Some(known) = self.graphs.of_branch(branch) {
            return Ok(known);
        }
        let calls = Arc::new(CapturedCalls {
            capture: capture.id,
            family: capture.id.into(),
            launches: Launches::new(device, stream),
            state: Mutex::new(LockRank::Uses, State::default()),
            count_page: OnceLock::new(),
            watch_lists: parking_lot::Mutex::default(),
        });
        let review = LastReview(calls.clone(), self.clone());
        self.graphs.keep(scope, device, capture, review)?;
        self.graphs.add(branch, &calls);
        Ok(calls)
    }

    /// Runs `add_nodes`, which adds one call to the capture that `stream` is in. The graph then keeps
    /// the call's memory alive, and its launches are ordered with our other work on that memory.
    pub fn capture_call<R>(
        self: &Arc<Self>,
        scope: &ContextScope,
        origin @ (capture, device, stream): (Capture, &Arc<Device>, StreamHandle),
        uses: Vec<CapturedUse>,
        (also_kept, captured): (impl Send + 'static, Captured),
        add_nodes: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let calls = self.captured_calls(scope, origin)?;
        let memory = Vec::from_iter(uses.iter().map(|used| used.allocation.clone()));
        // The runtime is kept for its contexts and kernels.
        (self.graphs).keep(scope, device, capture, (memory, also_kept, self.clone()))?;
        let mut related = vec![calls.clone()];
        for used in &uses {
            let graph_uses = &used.allocation.graph_uses;
            graph_uses.find_conflicts(&used.footprints.bounds(), used.access, &mut related);
        }
        // An earlier failure has nothing to do with a graph that is not yet made.
        self.review_launches(scope, &related[1..])?;
        // Memory that has a stream of its owner's is ordered through that, as cudarc's slices are.
        // A list stops being bad, and lets go of a word, only once the launches so far have read it.
        let watches = matches!(captured, Captured::Rank { watches: true, .. });
        let needs_events =
            watches || (uses.iter()).any(|used| used.allocation.owners_stream.is_none());
        if needs_events {
            calls.launches.capture_start(scope, stream)?;
        }
        let has_a_new_rank = match captured {
            Captured::Rank { carrier, .. } => calls.launches.add_carrier(carrier),
            _ => false,
        };
        for used in &uses {
            (used.allocation.graph_uses).add(&calls, used.footprints.bounds(), used.access);
        }
        if !matches!(captured, Captured::CallersKernels) {
            calls.state.lock().calls.push(Arc::new(CapturedCall {
                number: NEXT_NUMBER.fetch_add(1, Ordering::Relaxed),
                uses: uses.clone(),
            }));
        }
        self.relate(scope, &related, &uses)?;
        if has_a_new_rank {
            self.update_watch_lists(&related[..1], None);
        }
        // A call that fails halfway has added some nodes too.
        let added = add_nodes();
        let ended = needs_events.then(|| calls.launches.capture_end(scope, stream));
        added.and_then(|result| ended.transpose().map(|_| result))
    }
}
