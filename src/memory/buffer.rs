//! Typed, owned buffers.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;

use super::kernels;
use super::region::{Borrower, Region, sealed};
use super::stream::{AsStream, CallerStream};
use super::view::{View, ViewMut};
use crate::error::Result;
use crate::lifetime::{Access, Allocation};

/// Memory on a GPU, from [`Ferry::alloc`](crate::Ferry::alloc) or
/// [`Ferry::adopt`](crate::Ferry::adopt).
///
/// It can be dropped at any time: the memory is kept until every copy that uses it is over.
///
/// ```
/// # use gpuferry::{*, sim::*};
/// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
/// let buffer = ferry.alloc::<f32>(1, 3)?;
/// assert_eq!((buffer.gpu(), buffer.len(), buffer.is_empty()), (1, 3, false));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct DeviceBuffer<T> {
    allocation: Arc<Allocation>,
    len: usize,
    element: PhantomData<T>,
}

/// Pinned host memory, which GPUs copy to and from at full speed, from
/// [`Ferry::alloc_pinned`](crate::Ferry::alloc_pinned), [`Ferry::pin`](crate::Ferry::pin) or
/// [`Ferry::adopt_pinned`](crate::Ferry::adopt_pinned).
///
/// It can be dropped at any time: the memory is kept until every copy that uses it is over.
///
/// ```
/// # use gpuferry::{*, sim::*};
/// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
/// let (mut pinned, mut on_gpu) = (ferry.alloc_pinned::<u32>(0, 4)?, ferry.alloc(0, 4)?);
/// pinned.as_mut_slice()?[0] = 7;
/// ferry.copy(&pinned, &mut on_gpu)?;
/// ferry.copy(&on_gpu.view(..2)?, &mut pinned.view_mut(2..)?)?;
/// assert_eq!(pinned.as_slice()?, [7, 0, 7, 0]); // waits for the copy
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct PinnedBuffer<T> {
    allocation: Arc<Allocation>,
    len: usize,
    element: PhantomData<T>,
}

macro_rules! common_to_buffers {
    ($($buffer:ident),*) => {$(
        impl<T: Pod> $buffer<T> {
            pub(crate) fn new(allocation: Allocation, len: usize) -> Self {
                debug_assert_eq!(allocation.bytes, len * size_of::<T>());
                Self { allocation: Arc::new(allocation), len, element: PhantomData }
            }

            pub(crate) fn region(&self) -> Region<'_> {
                Region::of(&self.allocation)
            }

            fn whole(&self) -> View<'_, T> {
                View::whole(&self.allocation, self.len)
            }

            /// How many elements it has.
            pub fn len(&self) -> usize {
                self.len
            }

            /// Whether it has none.
            pub fn is_empty(&self) -> bool {
                self.len == 0
            }

            /// A range of its elements, to copy from.
            ///
            /// # Errors
            /// [`Error::OutOfRange`](crate::Error::OutOfRange) unless the range lies within it.
            pub fn view(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
                self.whole().view(range)
            }

            /// A range of its elements, to copy to.
            ///
            /// # Errors
            /// [`Error::OutOfRange`](crate::Error::OutOfRange) unless the range lies within it.
            pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
                self.view(range).map(ViewMut::exclusive)
            }

            /// The elements before `middle`, and the rest, to copy from.
            ///
            /// # Errors
            /// [`Error::OutOfRange`](crate::Error::OutOfRange) if `middle` is past its end.
            pub fn split_at(&self, middle: usize) -> Result<(View<'_, T>, View<'_, T>)> {
                self.whole().split_at(middle)
            }

            /// The elements before `middle`, and the rest, to copy to.
            ///
            /// # Errors
            /// [`Error::OutOfRange`](crate::Error::OutOfRange) if `middle` is past its end.
            pub fn split_at_mut(&mut self, middle: usize) -> Result<(ViewMut<'_, T>, ViewMut<'_, T>)> {
                self.split_at(middle).map(|(before, after)| (ViewMut::exclusive(before), ViewMut::exclusive(after)))
            }
        }

        impl<T: Pod> sealed::Source<T> for $buffer<T> {
            fn is_tracked(_: sealed::Within) -> bool {
                true
            }

            fn element_count(&self, _: sealed::Within) -> usize {
                self.len
            }

            fn lend<'a>(&'a self, borrower: &Borrower<'a>) -> Result<Region<'a>> {
                self.whole().region(borrower)
            }
        }

        impl<T: Pod> sealed::Destination<T> for $buffer<T> {
            fn lend_mut<'a>(&'a mut self, borrower: &Borrower<'a>) -> Result<Region<'a>> {
                self.whole().region(borrower)
            }
        }

        impl<T: Pod> fmt::Debug for $buffer<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($buffer)).field(&self.whole()).finish()
            }
        }
    )*};
}
common_to_buffers!(DeviceBuffer, PinnedBuffer);

impl<T: Pod> DeviceBuffer<T> {
    /// The ordinal of its GPU.
    pub fn gpu(&self) -> usize {
        self.allocation.device.gpu
    }

    /// Lends its device pointer to `queue_work`, which may queue kernels that read or write it on
    /// `stream`. That work runs after earlier copies, and before later ones and the buffer's free.
    /// The stream's context is current during the call.
    ///
    /// If the stream is being captured, the host waits for the earlier copies, and the graph keeps
    /// the memory alive. Each launch is then ordered with the buffer's copies.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let mut buffer = ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?;
    /// let stream = ferry.stream(0)?;
    /// buffer.use_on(&stream, |pointer| {
    ///     println!("launch a kernel on {:?} with {pointer:#x}", stream.as_raw());
    /// })?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If the stream is another instance's, the driver fails, or some of the buffer is
    /// [half written](crate::Error::HalfWritten).
    pub fn use_on<R>(
        &mut self,
        stream: &impl AsStream,
        queue_work: impl FnOnce(u64) -> R,
    ) -> Result<R> {
        let allocation = &self.allocation;
        let borrower = Borrower::joining_captures(&allocation.runtime);
        let stream = CallerStream::of(stream, &borrower)?;
        // Work may be queued before a panic, and must be noted all the same.
        let queue_work = || {
            stream.device.make_current(&borrower.scope)?;
            let queue_work = AssertUnwindSafe(|| queue_work(allocation.address));
            Ok(borrower.scope.call_out(|| catch_unwind(queue_work)))
        };
        let outcome = kernels::use_on(&borrower, allocation, &stream, queue_work)?;
        Ok(outcome.unwrap_or_else(|panic| resume_unwind(panic)))
    }
}

impl<T: Pod> PinnedBuffer<T> {
    fn check_no_graph_conflicts(&self, access: Access) -> Result<()> {
        let graph_uses = &self.allocation.graph_uses;
        graph_uses.check_host_access(&self.region().range(), access)
    }

    fn wait_for_copies(&self, access: Access) -> Result<NonNull<[T]>> {
        let Allocation {
            runtime,
            address,
            bytes,
            ..
        } = &*self.allocation;
        let scope = runtime.scope();
        self.allocation
            .wait_for_users(&scope, 0..*bytes, access, runtime.timeout)?;
        // A slice that can be written can be read too.
        self.allocation
            .wait_until_readable(&scope, &self.allocation.footprint())?;
        runtime
            .driver
            .host_touches(*address, *bytes, access == Access::Write, 0);
        let first = NonNull::new(*address as *mut T).unwrap_or(NonNull::dangling());
        Ok(NonNull::slice_from_raw_parts(first, self.len))
    }

    /// Its elements, once every copy into it has finished.
    ///
    /// # Errors
    /// If such a copy fails, or does not finish in time; or if one has been captured into a graph
    /// that still exists.
    pub fn as_slice(&self) -> Result<&[T]> {
        self.check_no_graph_conflicts(Access::Read)?;
        // SAFETY: the memory is initialised, aligned (checked when the buffer is made) and ours; any
        // bytes are a valid `T`; no copy is writing it, and none can start while it is borrowed.
        self.wait_for_copies(Access::Read)
            .map(|elements| unsafe { elements.as_ref() })
    }

    /// Its elements, once every copy from or into it has finished.
    ///
    /// # Errors
    /// As [`PinnedBuffer::as_slice`]. After a copy that failed, [`Ferry::fill`](crate::Ferry::fill) makes the
    /// buffer usable again.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.check_no_graph_conflicts(Access::Write)?;
        // SAFETY: no graph uses the memory, and none can begin to while it is borrowed.
        unsafe { self.as_mut_slice_unchecked() }
    }

    /// [`PinnedBuffer::as_mut_slice`] for a buffer that a graph of yours copies from or into.
    /// Nothing keeps that graph from being launched while the slice is in use.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let (mut tokens, stream) = (ferry.alloc_pinned::<u32>(0, 4)?, ferry.stream(0)?);
    /// ferry.record(&stream)?.wait()?; // the stream on which the graph is launched
    /// // SAFETY: the last launch is over, and the next comes after this line.
    /// unsafe { tokens.as_mut_slice_unchecked()?[0] = 7 };
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Safety
    /// No launch of such a graph may run while the slice is in use.
    ///
    /// # Errors
    /// If a copy, or a launch that writes the buffer, has failed or does not finish in time.
    pub unsafe fn as_mut_slice_unchecked(&mut self) -> Result<&mut [T]> {
        // SAFETY: as for `as_slice`; no copy is reading it either; and the caller answers for graphs.
        self.wait_for_copies(Access::Write)
            .map(|mut elements| unsafe { elements.as_mut() })
    }

    /// Its elements, once every copy has finished. A vector that was given to
    /// [`Ferry::pin`](crate::Ferry::pin) is unpinned, which may wait for the GPUs' other work, and
    /// comes back as it is. Any other memory is copied.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let on_gpu = ferry.alloc_from::<u32>(0, &[1, 2, 3])?;
    /// let mut pinned = ferry.pin(0, &mut vec![0; 3])?;
    /// ferry.copy(&on_gpu, &mut pinned)?;
    /// assert_eq!(pinned.into_vec()?, [1, 2, 3]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`PinnedBuffer::as_slice`] and [`PinnedBuffer::as_mut_slice`].
    pub fn into_vec(mut self) -> Result<Vec<T>> {
        self.as_slice()?;
        self.as_mut_slice()?;
        match Arc::get_mut(&mut self.allocation).and_then(Allocation::unregister) {
            Some(elements) => Ok(elements),
            None => Ok(self.as_slice()?.to_vec()),
        }
    }
}
