//! Keeps an operation from reading what a failed one has half written, and notes what its own
//! failure leaves so.

use std::cell::Cell;
use std::sync::Arc;

use smallvec::SmallVec;

use super::buffers::{BufferUse, Buffers};
use crate::device::{Carrier, Carriers, Comparisons, Fence};
use crate::driver::ContextScope;
use crate::error::{Error, Result};
use crate::lifetime::{Access, Allocation, Fences, Written};

fn is_in_doubt(allocation: &Allocation) -> bool {
    !allocation.half_written.is_empty()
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
    /// Visits the reads of allocations that have half-written or unconfirmed bytes, up to the first error.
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
    pub fn check_readable(&self) -> Result<Fences> {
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

    /// The same, and adds to `carriers` all whose failure would make the bytes that are read wrong.
    #[inline]
    pub(super) fn find_carriers_of_reads(&self, carriers: &mut Carriers) -> Result<()> {
        self.for_each_read_of(is_in_doubt, |used| {
            used.allocation
                .half_written
                .pass_on_launches(&used.footprint, carriers)
        });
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

    /// The same for an operation of `carrier`'s, which itself fails once that carrier's earlier work has.
    pub fn wait_unless_carried_by(&self, scope: &ContextScope, carrier: &Carrier) -> Result<()> {
        match self
            .check_readable()?
            .iter()
            .all(|fence| fence.is_carried_only_by(|own| own.is_same(carrier)))
        {
            true => Ok(()),
            false => self.wait_until_readable(scope),
        }
    }

    /// Visits each allocation that is wanted and written to, with all that is written to it.
    #[inline]
    fn for_each_written(
        &self,
        is_wanted: impl Fn(&Allocation) -> bool,
        mut visit: impl FnMut(&Allocation, Written),
    ) {
        let mut writes = SmallVec::<[BufferUse; 1]>::new();
        self.for_each_use_of(is_wanted, |used| {
            if used.access == Access::Write {
                writes.push(used);
            }
        });
        writes.sort_by_key(|used| used.allocation.id);
        for alike in writes.chunk_by(|a, b| a.allocation.id == b.allocation.id) {
            let footprints = alike.iter().map(|used| used.footprint.clone());
            visit(alike[0].allocation, Written::new(footprints.collect()));
        }
    }

    /// Notes that all of the operation's writes are queued, and that `fence` ends them. With none, they are over.
    #[inline]
    pub(super) fn note_writes(&self, fence: Option<&Fence>) {
        let unconfirmed = fence.filter(|fence| fence.is_unconfirmed());
        self.for_each_written(
            |allocation| unconfirmed.is_some() || is_in_doubt(allocation),
            |allocation, written| allocation.half_written.note_writes(written, unconfirmed),
        );
    }

    /// The same for writes that each launch of a caller's graph makes.
    pub(super) fn note_captured_writes(&self, launches: &Arc<Comparisons>) {
        self.for_each_written(
            |_| true,
            |allocation, written| allocation.half_written.note_captured(written, launches),
        );
    }

    /// Makes every destination unreadable until it is overwritten.
    #[cold]
    pub fn note_half_written(&self, cause: &Error) {
        self.for_each_use(|used| {
            if used.access == Access::Write {
                used.allocation
                    .half_written
                    .note_failure(&used.footprint, cause);
            }
        });
    }

    /// Runs the whole of one call on these buffers. If that fails once it `has_written`, nobody can
    /// tell which bytes have arrived, so all of its destinations count as half written.
    #[inline]
    pub fn run_call<T>(
        &self,
        has_written: &Cell<bool>,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.check_readable()?;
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
