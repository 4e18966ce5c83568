//! Keeps an operation from reading what a failed one has half written, and notes what its own
//! failure leaves so.

use std::cell::Cell;

use super::buffers::{BufferUse, Buffers};
use crate::device::{Carrier, Fence};
use crate::driver::ContextScope;
use crate::error::{Error, Result};
use crate::lifetime::{Access, Allocation, Fences};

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
            unconfirmed.extend(used.allocation.half_written.check_read(&used.footprint)?);
            Ok(())
        })?;
        Ok(unconfirmed)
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

    /// Notes that all of the operation's writes are queued, and that `fence` ends them.
    #[inline]
    pub(super) fn note_writes(&self, fence: &Fence) {
        let is_unconfirmed = fence.is_unconfirmed();
        self.for_each_use_of(
            |allocation| is_unconfirmed || is_in_doubt(allocation),
            |used| {
                if used.access == Access::Write {
                    used.allocation
                        .half_written
                        .note_write(&used.footprint, fence);
                }
            },
        );
    }

    /// The same for writes that are over.
    pub(super) fn note_overwritten(&self) {
        self.for_each_use_of(is_in_doubt, |used| {
            if used.access == Access::Write {
                used.allocation
                    .half_written
                    .note_overwritten(&used.footprint);
            }
        });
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
