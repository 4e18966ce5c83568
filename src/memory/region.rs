//! What a copy needs to know of each of its ends, whoever owns the memory.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::SyncOnDrop;

use super::{Allocation, CallerStream};
use crate::driver::{Binding, StreamHandle};
use crate::error::{Error, Result};
use crate::plan::request::End;
use crate::runtime::{Context, Runtime};

/// Memory that a copy can read: gpuferry's buffers and views, cudarc's slices and views, and any
/// of those behind a reference or an [`Arc`]. It cannot be implemented outside gpuferry; other memory comes in
/// through [`Ferry::adopt`](crate::Ferry::adopt).
#[diagnostic::on_unimplemented(
    note = "gpuferry copies from its own buffers and views, and from cudarc's slices and views; for a host slice use `upload`"
)]
pub trait Source<T>: sealed::Source<T> {}
#[diagnostic::do_not_recommend]
impl<T, S: sealed::Source<T>> Source<T> for S {}

/// Memory that a copy can write: the buffers, slices and mutable views among the [`Source`]s.
#[diagnostic::on_unimplemented(
    note = "gpuferry copies to its own buffers and mutable views, and to cudarc's; for a host slice use `download`"
)]
pub trait Destination<T>: Source<T> + sealed::Destination<T> {}
#[diagnostic::do_not_recommend]
impl<T, D: sealed::Destination<T>> Destination<T> for D {}

/// Every method takes something that only this crate can make, so none can be called outside it.
pub(crate) mod sealed {
    use super::{Lender, Region, Result};

    pub struct Within;

    pub trait Source<T> {
        /// Whether it keeps its own memory alive when it is dropped with work in flight.
        fn is_tracked(_: Within) -> bool {
            false
        }

        fn element_count(&self, _: Within) -> usize;
        fn lend<'a>(&'a self, lender: &Lender<'a>) -> Result<Region<'a>>;
    }

    pub trait Destination<T>: Source<T> {
        fn lend_mut<'a>(&'a mut self, lender: &Lender<'a>) -> Result<Region<'a>>;
    }
}

macro_rules! read_through {
    ($($pointer:ty),*) => {$(
        impl<T, S: sealed::Source<T>> sealed::Source<T> for $pointer {
            fn is_tracked(within: sealed::Within) -> bool {
                S::is_tracked(within)
            }

            fn element_count(&self, within: sealed::Within) -> usize {
                (**self).element_count(within)
            }

            fn lend<'a>(&'a self, lender: &Lender<'a>) -> Result<Region<'a>> {
                (**self).lend(lender)
            }
        }
    )*};
}
read_through!(Arc<S>, &S, &mut S);

impl<T, D: sealed::Destination<T>> sealed::Destination<T> for &mut D {
    fn lend_mut<'a>(&'a mut self, lender: &Lender<'a>) -> Result<Region<'a>> {
        (**self).lend_mut(lender)
    }
}

/// One call into the library, to which buffers are lent. It must outlive their regions.
pub struct Lender<'a> {
    pub(crate) runtime: &'a Arc<Runtime>,
    pub(crate) binding: Binding<'a>,
    /// cudarc switches contexts as it likes, when its guards are dropped too.
    pub(super) met_cudarc: std::cell::Cell<bool>,
}

impl<'a> Lender<'a> {
    pub(crate) fn new(runtime: &'a Arc<Runtime>) -> Self {
        Self { runtime, binding: runtime.binding(), met_cudarc: false.into() }
    }

    /// Lends part of one of our own allocations, from this instance only.
    pub(super) fn part(
        &self,
        allocation: &'a Allocation,
        bytes: Range<usize>,
    ) -> Result<Region<'a>> {
        if !Arc::ptr_eq(&allocation.runtime, self.runtime) {
            return Err(Error::WrongInstance { what: "a buffer" });
        }
        allocation.home.iter().try_for_each(|home: &CallerStream| {
            home.context.check_not_capturing(&self.binding, home.handle)
        })?;
        Ok(Region::of(allocation).part(bytes))
    }
}

impl Drop for Lender<'_> {
    fn drop(&mut self) {
        if self.met_cudarc.get() {
            self.binding.forget();
        }
    }
}

/// A range of memory, lent for the length of one call.
pub struct Region<'a> {
    pub(crate) address: u64,
    pub(crate) bytes: usize,
    pub(crate) end: End,
    /// Where its uses are tracked, if it is ours.
    pub(crate) allocation: Option<&'a Allocation>,
    /// The stream through which it is ordered, if it is not.
    pub(crate) home: Option<(&'a Arc<Context>, StreamHandle)>,
    /// Tells cudarc of the use, when dropped: after the home stream has been made to wait.
    pub(super) _guard: Option<SyncOnDrop<'a>>,
}

impl<'a> Region<'a> {
    pub(crate) fn of(allocation: &'a Allocation) -> Self {
        let home = allocation.home.as_ref().map(|home| (&home.context, home.handle));
        Self {
            address: allocation.address,
            bytes: allocation.bytes,
            end: allocation.end,
            allocation: Some(allocation),
            home,
            _guard: None,
        }
    }

    /// Ordinary host memory, which only the CPU touches.
    pub(crate) fn pageable(bytes: usize) -> Self {
        Self { address: 0, bytes, end: End::Pageable, allocation: None, home: None, _guard: None }
    }

    /// Some of it, for as long as the whole stays lent.
    pub(crate) fn part(&self, bytes: Range<usize>) -> Self {
        assert!(bytes.start <= bytes.end && bytes.end <= self.bytes);
        Self {
            address: self.address + bytes.start as u64,
            bytes: bytes.len(),
            _guard: None,
            ..*self
        }
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.address..self.address + self.bytes as u64
    }

    /// Lets the CPU at pinned memory. The caller has waited for every copy that conflicts, and if
    /// it writes, has the only loan.
    fn on_host<R>(&self, write: bool, cores: usize, access: impl FnOnce(*mut [u8]) -> R) -> R {
        debug_assert!(matches!(self.end, End::Pinned(_)));
        if let Some(allocation) = self.allocation {
            allocation.runtime.driver.host_touches(self.address, self.bytes, write, cores);
        }
        access(std::ptr::slice_from_raw_parts_mut(self.address as *mut u8, self.bytes))
    }

    /// See [`Region::on_host`].
    pub(crate) fn read_on_host<R>(&self, cores: usize, read: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: pinned memory is initialised, the loan keeps it alive, and no copy is writing it.
        self.on_host(false, cores, |bytes| read(unsafe { &*bytes }))
    }

    /// See [`Region::on_host`].
    pub(crate) fn write_on_host<R>(&self, cores: usize, write: impl FnOnce(&mut [u8]) -> R) -> R {
        // SAFETY: as for reading, and nothing else reads or writes these bytes meanwhile.
        self.on_host(true, cores, |bytes| write(unsafe { &mut *bytes }))
    }
}
