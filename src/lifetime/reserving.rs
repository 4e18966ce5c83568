//! Makes and ends a started receive's [`Reservation`], in the graphs whose launches would race with it.

use std::sync::Arc;

use super::captured_calls::{CapturedCalls, CapturedUse};
use super::runtime::Runtime;
use super::uses::Access;
use super::watching::has_a_list;
use crate::device::{Moment, Reservation};
use crate::driver::ContextScope;
use crate::error::{Error, Result};

/// The receive's own handle. If it is dropped before its [end](Reserved::end), the message counts as lost.
pub(crate) struct Reserved {
    pub reservation: Arc<Reservation>,
    uses: Vec<CapturedUse>,
    runtime: Arc<Runtime>,
}

impl Reserved {
    /// Gives the `message`'s outcome, or an error if a launch has come before it. To learn that, it waits for the launches from before the receive.
    pub fn end<T>(&self, message: Result<T>) -> Result<T> {
        let outcome = message.as_ref().map(drop).map_err(Error::clone);
        if let Err(cause) = &outcome {
            // The caller may launch a graph before they hear of it, so even bytes that are untouched are marked.
            for used in self.uses.iter().filter(|used| used.access == Access::Write) {
                (used.allocation.half_written).note_launch(&used.footprints, Some(cause));
            }
        }
        self.reservation.end(&self.runtime.scope(), outcome);
        self.runtime.reopen_watch_lists();
        message.and_then(|made| self.reservation.failure().cloned().map_or(Ok(made), Err))
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        if !self.reservation.is_over() {
            _ = self.end::<()>(Err(Error::CallCancelled {}));
        }
    }
}

impl CapturedUse {
    /// We cannot tell which part of a buffer a caller's kernels use, so those race only with a write of all of it.
    fn racing_graphs(&self) -> Vec<Arc<CapturedCalls>> {
        let (allocation, is_a_write) = (&self.allocation, self.access == Access::Write);
        let mut graphs =
            allocation.graphs_in_conflict(&self.footprints.bounds().into(), self.access);
        // Without events, the memory has a stream of its owner's, who orders launches by that.
        graphs.retain(|calls| calls.launches.has_events());
        if graphs.is_empty() {
            return graphs;
        }
        let addresses = self.footprints.addresses();
        if is_a_write
            && addresses
                .gaps(&allocation.footprint().bounds)
                .next()
                .is_none()
        {
            return graphs;
        }
        let races = |theirs: &CapturedUse| {
            theirs.allocation.id == allocation.id
                && (is_a_write || theirs.access == Access::Write)
                && theirs.footprints.meet(&addresses)
        };
        graphs.retain(|graph| graph.calls().iter().flat_map(|call| &call.uses).any(races));
        graphs
    }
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
    /// After an error, the message counts as lost.
    pub fn reserve(
        self: &Arc<Self>,
        scope: &ContextScope,
        uses: Vec<CapturedUse>,
    ) -> Result<Option<Reserved>> {
        let graphs = each_once(uses.iter().flat_map(CapturedUse::racing_graphs));
        if graphs.is_empty() {
            return Ok(None);
        }
        let now = |calls: &Arc<CapturedCalls>| {
            let is_reserved = (calls.reservations().iter()).any(|earlier| !earlier.is_over());
            calls.launches.now(scope, is_reserved)
        };
        match graphs.iter().map(now).collect() {
            Ok(starts) => Ok(Some(self.add_reservation(&graphs, starts, uses))),
            Err(error) => self
                .add_reservation(&graphs, Vec::new(), uses)
                .end(Err(error)),
        }
    }

    fn add_reservation(
        self: &Arc<Self>,
        graphs: &[Arc<CapturedCalls>],
        starts: Vec<Arc<Moment>>,
        uses: Vec<CapturedUse>,
    ) -> Reserved {
        let is_watched =
            (graphs.iter()).all(|calls| has_a_list(&self.graphs.of_capture(calls.capture)));
        let reservation = Arc::new(Reservation::new(starts, is_watched, self.timeout));
        (graphs.iter()).for_each(|calls| calls.add_reservation(&reservation));
        self.update_watch_lists(graphs, None);
        Reserved {
            reservation,
            uses,
            runtime: self.clone(),
        }
    }
}

/// All [of theirs](CapturedCalls::reservations), each once.
pub(super) fn reservations_of(family: &[Arc<CapturedCalls>]) -> Vec<Arc<Reservation>> {
    each_once(family.iter().flat_map(|calls| calls.reservations()))
}
