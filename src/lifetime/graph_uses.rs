//! The callers' graphs that use one allocation.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::captured_calls::CapturedCalls;
use super::uses::Access;
use crate::driver::comes_true;
use crate::error::{Error, Result};
use crate::sync::{LockRank, Mutex};

/// The driver lets go of what a graph keeps on a thread of its own, soon after the graph is destroyed.
const LONGEST_RELEASE: Duration = Duration::from_millis(200);

struct GraphUse {
    /// The graph keeps them alive.
    calls: Weak<CapturedCalls>,
    access: Access,
    /// From the first address that the captured calls touch in this way to the last.
    bounds: Range<u64>,
}

pub(crate) struct GraphUses {
    /// So that a copy of memory that no graph uses takes no lock.
    is_empty: AtomicBool,
    uses: Mutex<Vec<GraphUse>>,
}

impl GraphUses {
    pub(super) fn new() -> Self {
        Self {
            is_empty: AtomicBool::new(true),
            uses: Mutex::new(LockRank::Uses, Vec::new()),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.is_empty.load(Ordering::Acquire)
    }

    pub(super) fn add(&self, calls: &Arc<CapturedCalls>, bounds: Range<u64>, access: Access) {
        let calls = Arc::downgrade(calls);
        let mut uses = self.uses.lock();
        uses.retain(|each| each.calls.strong_count() > 0);
        let is_alike = |each: &&mut GraphUse| each.calls.ptr_eq(&calls) && each.access == access;
        match uses.iter_mut().find(is_alike) {
            Some(GraphUse { bounds: known, .. }) => {
                *known = known.start.min(bounds.start)..known.end.max(bounds.end);
            }
            None => uses.push(GraphUse {
                calls,
                access,
                bounds,
            }),
        }
        self.is_empty.store(false, Ordering::Release);
    }

    /// Adds to `found` the graphs that an access to these addresses must be ordered with.
    pub fn find_conflicts(
        &self,
        bounds: &Range<u64>,
        access: Access,
        found: &mut Vec<Arc<CapturedCalls>>,
    ) {
        if self.is_empty() {
            return;
        }
        let mut uses = self.uses.lock();
        uses.retain(|each| each.calls.strong_count() > 0);
        self.is_empty.store(uses.is_empty(), Ordering::Release);
        for each in uses.iter() {
            let conflicts = (access == Access::Write || each.access == Access::Write)
                && each.bounds.start < bounds.end
                && bounds.start < each.bounds.end;
            let is_known = |known| Arc::as_ptr(known) == each.calls.as_ptr();
            if conflicts && !found.iter().any(is_known) {
                found.extend(each.calls.upgrade());
            }
        }
    }

    /// Refuses an access by the CPU that a launch could race with, since a launch cannot wait for that.
    pub fn check_host_access(&self, bounds: &Range<u64>, access: Access) -> Result<()> {
        let is_free = || {
            let mut found = Vec::new();
            self.find_conflicts(bounds, access, &mut found);
            found.is_empty()
        };
        if !comes_true(LONGEST_RELEASE, is_free) {
            return Err(Error::invalid(
                "a graph of yours uses this pinned memory, and could be launched while the slice is in use; destroy the graph and wait for its launches, or use `as_mut_slice_unchecked`",
            ));
        }

        Ok(())
    }
}
