//! Keeps an operation from reading what a failed one has half written, and notes what its own
//! failure leaves so.

use std::cell::Cell;
use std::sync::Arc;

use smallvec::SmallVec;

use super::buffers::{BufferUse, Buffers};
use crate::device::{Carrier, Carriers, Fence};
use crate::driver::ContextScope;
use crate::error::{Error, Result};
use crate::lifetime::{Access, Allocation, CapturedUse, Fences, Footprints};

fn is_in_doubt(allocation: &Allocation) -> bool {
    !allocation.half_written.is_empty() || !allocation.graph_uses.is_empty()
}

type BufferUses<'a> = SmallVec<[BufferUse<'a>; 1]>;

#[inline]
fn by_allocation(mut uses: BufferUses<'_>) -> impl Iterator<Item = (&Arc<Allocation>, Footprints)> {
    uses.sort_by_key(|used| used.allocation.id);
    let alike = uses.chunk_by(|a, b| a.allocation.id == b.allocation.id);
    let joined = alike.map(|alike| {
        let footprints = alike.iter().map(|used| used.footprint.clone());
        (alike[0].allocation, Footprints::new(footprints.collect()))
    });
    SmallVec::<[_; 1]>::from_iter(joined).into_iter()
}

/// Notes a call's destinations as half written if a callback of the caller's panics out of it.
struct Unwinding<'a, 'b> {
    buffers: &'b Buffers<'a>,
    has_written: &'b Cell<bool>,
}

impl Drop for Unwinding<'_, '_> {
    fn drop(&mut self) {
        if self.has_written.get() {
            self.buffers
                .note_half_written(&Error::invalid("a callback panicked during the copy"));
        }
    }
}

impl<'a> Buffers<'a> {
    /// Visits the reads of allocations that have half-written or unconfirmed bytes, or that a graph uses, up to the first error.
    #[inline]
    fn try_each_read_in_doubt(
        &self,
        mut visit: impl FnMut(BufferUse<'a>) -> Result<()>,
    ) -> Result<()> {
        let mut outcome = Ok(());
        self.for_each_read_of(is_in_doubt, |used| {
            if outcome.is_ok() {
                outcome = visit(used);
            }
        });
        outcome
    }

    /// Refuses to read half-written bytes. Otherwise it gives the unconfirmed writes that are read.
    #[inline]
    fn check_readable(&self) -> Result<Fences> {
        let mut unconfirmed = Fences::new();
        self.try_each_read_in_doubt(|used| {
            for fence in used.allocation.check_read(&used.footprint)? {
                if !unconfirmed.iter().any(|known| known.is_same(&fence)) {
                    unconfirmed.push(fence);
                }
            }
            Ok(())
        })?;
        Ok(unconfirmed)
    }

    /// Reviews the callers' graphs that use the buffers, and adds all whose failure would make their launches write wrong bytes
    /// for the operation to read.
    #[inline]
    fn find_carriers_of_launches(
        &self,
        scope: &ContextScope,
        carriers: &mut Carriers,
    ) -> Result<()> {
        let (mut runtime, mut writers) = (None, Vec::new());
        let is_wanted = |allocation: &Allocation| !allocation.graph_uses.is_empty();
        self.for_each_use_of(is_wanted, |used| runtime = Some(&used.allocation.runtime));
        let Some(runtime) = runtime else {
            return Ok(());
        };
        runtime.review_launches(scope, &self.graphs_in_conflict(|_| true))?;
        self.for_each_read_of(is_wanted, |used| {
            let graph_uses = &used.allocation.graph_uses;
            graph_uses.find_conflicts(&used.footprint.bounds, Access::Read, &mut writers);
        });
        runtime.pass_on_launches(&writers, carriers);
        // Another thread's review may have taken a failure from those carriers meanwhile, and be about to mark its bytes.
        runtime.review_launches(scope, &writers)
    }

    /// As [`Buffers::check_readable`], and adds to `carriers` all whose failure would make the bytes that are read wrong.
    #[inline]
    pub(super) fn find_carriers_of_reads(
        &self,
        scope: &ContextScope,
        carriers: &mut Carriers,
    ) -> Result<()> {
        self.find_carriers_of_launches(scope, carriers)?;
        self.check_readable()?
            .iter()
            .for_each(|fence| fence.pass_on_carriers(carriers));
        Ok(())
    }

    /// The same for an operation whose fence cannot pass a later failure on, so it waits to know.
    pub fn wait_until_readable(&self, scope: &ContextScope) -> Result<()> {
        self.try_each_read_in_doubt(|used| {
            used.allocation.wait_until_readable(scope, &used.footprint)
        })
    }

    /// The same, except that it leaves out what callers' graphs write.
    pub fn wait_for_plain_writes(&self, scope: &ContextScope) -> Result<()> {
        self.try_each_read_in_doubt(|used| {
            used.allocation
                .wait_for_plain_writes(scope, &used.footprint)
        })
    }

    /// As [`Buffers::wait_until_readable`] for an operation of `carrier`'s, which itself fails once that carrier's earlier work has.
    pub fn wait_unless_carried_by(&self, scope: &ContextScope, carrier: &Carrier) -> Result<()> {
        let mut carriers = Carriers::new();
        self.find_carriers_of_reads(scope, &mut carriers)?;
        match carriers.iter().all(|own| own.is_same(carrier)) {
            true => Ok(()),
            false => self.wait_until_readable(scope),
        }
    }

    /// For each allocation that is wanted and written to, all that is written to it.
    #[inline]
    fn writes_to(
        &self,
        is_wanted: impl Fn(&Allocation) -> bool,
    ) -> impl Iterator<Item = (&'a Arc<Allocation>, Footprints)> {
        let mut writes = BufferUses::new();
        self.for_each_use_of(is_wanted, |used| {
            if used.access == Access::Write {
                writes.push(used);
            }
        });
        by_allocation(writes)
    }

    /// All that the operation does, as a captured call.
    pub fn as_captured(&self) -> Vec<CapturedUse> {
        let mut reads = BufferUses::new();
        self.for_each_read_of(|_| true, |used| reads.push(used));
        let with = |access| {
            move |(allocation, footprints): (&Arc<Allocation>, _)| CapturedUse {
                allocation: allocation.clone(),
                footprints,
                access,
            }
        };
        let writes = self.writes_to(|_| true).map(with(Access::Write));
        by_allocation(reads)
            .map(with(Access::Read))
            .chain(writes)
            .collect()
    }

    /// Notes that all of the operation's writes are queued, and that `fence` ends them. With none, they are over.
    #[inline]
    pub(super) fn note_writes(&self, fence: Option<&Fence>) {
        let unconfirmed = fence.filter(|fence| fence.is_unconfirmed());
        let is_wanted =
            |allocation: &Allocation| unconfirmed.is_some() || !allocation.half_written.is_empty();
        let mut runtime = None;
        for (allocation, written) in self.writes_to(is_wanted) {
            allocation.half_written.note_writes(written, unconfirmed);
            runtime =
                runtime.or((!allocation.graph_uses.is_empty()).then_some(&allocation.runtime));
        }
        if let Some(runtime) = runtime {
            let graphs = self.graphs_in_conflict(|access| access == Access::Write);
            if let Some(fence) = unconfirmed {
                graphs.iter().for_each(|calls| calls.add_supplier(fence));
            }
            runtime.update_watch_lists(&graphs, unconfirmed);
        }
    }

    /// Makes every destination unreadable until it is overwritten.
    #[cold]
    pub fn note_half_written(&self, cause: &Error) {
        let mut runtime = None;
        self.for_each_use(|used| {
            if used.access == Access::Write {
                runtime = Some(&used.allocation.runtime);
                used.allocation
                    .half_written
                    .note_failure(&used.footprint, cause);
            }
        });
        let graphs = self.graphs_in_conflict(|access| access == Access::Write);
        graphs
            .iter()
            .for_each(|calls| calls.note_failed_call(cause));
        runtime.inspect(|runtime| runtime.update_watch_lists(&graphs, None));
    }

    /// Runs the whole of one call on these buffers. If that fails once it `has_written`, nobody can
    /// tell which bytes have arrived, so all of its destinations count as half written.
    #[inline]
    pub fn run_call<T>(
        &self,
        has_written: &Cell<bool>,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        // The call may be captured, and then need not mind what a launch has left: its own graph may mend that.
        self.try_each_read_in_doubt(|used| {
            used.allocation
                .half_written
                .check_read(&used.footprint)
                .map(drop)
        })?;
        let unwinding = Unwinding {
            buffers: self,
            has_written,
        };
        let outcome = call();
        std::mem::forget(unwinding);
        outcome.map_err(|error| {
            if !has_written.get() {
                return error;
            }
            self.note_half_written(&error);
            // A call in place has lost its inputs, so the same call cannot succeed.
            if error.is_retryable() && self.has_work_in_place() {
                return Error::half_written(error);
            }
            error
        })
    }
}
