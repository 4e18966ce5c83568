//! Which graphs a started receive [reserves](Reservation) its memory against.

use std::sync::Arc;

use super::captured_calls::{CapturedCalls, CapturedUse};
use super::runtime::Runtime;
use super::uses::Access;
use crate::device::Reservation;
use crate::driver::ContextScope;
use crate::error::{Error, Result};

/// Ends its reservation when it is dropped, which waits for the launches that came before the receive.
pub(crate) struct Reserved {
    pub reservation: Arc<Reservation>,
    uses: Vec<CapturedUse>,
    runtime: Arc<Runtime>,
}

impl Reserved {
    /// For a message that will never arrive.
    pub fn note_failure(&self, cause: &Error) {
        self.runtime.note_lost_message(&self.uses, cause);
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        self.reservation.end(&self.runtime.scope());
        self.runtime.reopen_watch_lists();
    }
}

impl CapturedUse {
    fn conflicts_with(&self, other: &Self) -> bool {
        self.allocation.id == other.allocation.id
            && (self.access == Access::Write || other.access == Access::Write)
            && self.footprints.meet(&other.footprints)
    }

    /// We cannot tell which part of a buffer a caller's kernels use, so they conflict only with a write of all of it.
    fn graphs_in_conflict(&self) -> Vec<Arc<CapturedCalls>> {
        let allocation = &self.allocation;
        let mut graphs =
            allocation.graphs_in_conflict(&self.footprints.bounds().into(), self.access);
        if graphs.is_empty()
            || self.access == Access::Write
                && self.footprints.include(&allocation.footprint().bounds)
        {
            return graphs;
        }
        graphs.retain(|graph| {
            let calls = graph.calls();
            (calls.iter().flat_map(|call| &call.uses)).any(|theirs| self.conflicts_with(theirs))
        });
        graphs
    }
}

/// The owner of memory that has a stream orders launches with that, so a graph without events is left out.
fn graphs_in_conflict(uses: &[CapturedUse]) -> Vec<Arc<CapturedCalls>> {
    let all = uses.iter().flat_map(CapturedUse::graphs_in_conflict);
    each_once(all.filter(|calls| calls.launches.has_events()))
}

fn each_once<T>(items: impl Iterator<Item = Arc<T>>) -> Vec<Arc<T>> {
    let mut all = Vec::from_iter(items);
    all.sort_by_key(Arc::as_ptr);
    all.dedup_by(|a, b| Arc::ptr_eq(a, b));
    all
}

impl Runtime {
    /// Whether a caller's graph has any of this instance's calls.
    pub fn has_graphs(&self) -> bool {
        !self.graphs.all().is_empty()
    }

    /// Makes a failure of every later launch that would race with these `uses`. `None` if none can. It does not wait for any launch.
    pub fn reserve(
        self: &Arc<Self>,
        scope: &ContextScope,
        uses: Vec<CapturedUse>,
    ) -> Result<Option<Reserved>> {
        let graphs = graphs_in_conflict(&uses);
        if graphs.is_empty() {
            return Ok(None);
        }
        let starts = graphs.iter().map(|calls| calls.launches.now(scope));
        let starts = (starts.collect::<Result<_>>())
            .inspect_err(|error| self.note_lost_message(&uses, error))?;
        let reservation = Arc::new(Reservation::new(starts, self.timeout));
        (graphs.iter()).for_each(|calls| calls.add_reservation(&reservation));
        self.update_watch_lists(&graphs, None);
        Ok(Some(Reserved {
            reservation,
            uses,
            runtime: self.clone(),
        }))
    }

    /// The caller may launch a graph before they hear of it. So the destinations count as half written, even if they are untouched.
    fn note_lost_message(&self, uses: &[CapturedUse], cause: &Error) {
        for used in uses.iter().filter(|used| used.access == Access::Write) {
            (used.allocation.half_written).note_launch(&used.footprints, Some(cause));
        }
        let graphs = graphs_in_conflict(uses);
        graphs
            .iter()
            .for_each(|calls| calls.note_failed_call(cause));
        self.update_watch_lists(&graphs, None);
    }
}

/// Those that have not succeeded.
pub(super) fn reservations_of(family: &[Arc<CapturedCalls>]) -> Vec<Arc<Reservation>> {
    each_once(family.iter().flat_map(|calls| calls.reservations()))
}
