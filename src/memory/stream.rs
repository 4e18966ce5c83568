//! Streams that a caller can name.

use std::cell::Cell;
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::interop::{fenced_through, shared_device};
use super::region::Borrower;
use crate::device::{Device, Fence, OwnedStream};
use crate::driver::{ContextScope, StreamHandle};
use crate::error::{Error, Result};
use crate::lifetime::Runtime;

/// A CUDA stream, for a program that does not use cudarc's. Clones are the same stream. Unless
/// it was [adopted](crate::Ferry::adopt_stream), it is destroyed once the last is dropped and its work is over.
///
/// Its events are [`Receipt`](crate::Receipt)s: see [`Ferry::record`](crate::Ferry::record).
#[derive(Clone)]
pub struct Stream {
    named: CallerStream,
    runtime: Arc<Runtime>,
}

impl Stream {
    pub(crate) fn new(runtime: &Arc<Runtime>, gpu: usize) -> Result<Self> {
        let owned = OwnedStream::for_caller(&runtime.scope(), runtime.device(gpu)?)?;
        Self::adopt(runtime, gpu, owned.handle().0, Arc::new(owned))
    }

    pub(crate) fn adopt(
        runtime: &Arc<Runtime>,
        gpu: usize,
        handle: u64,
        keep_alive: Arc<dyn Send + Sync>,
    ) -> Result<Self> {
        let named = CallerStream {
            device: runtime.device(gpu)?.clone(),
            handle: fenced_through(handle),
            _keep_alive: keep_alive,
        };
        let runtime = runtime.clone();
        Ok(Self { named, runtime })
    }

    /// The ordinal of its GPU.
    pub fn gpu(&self) -> usize {
        self.named.device.gpu
    }

    /// Its `CUstream`, for launching kernels in the GPU's primary context. It stays its maker's
    /// to destroy.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let stream = ferry.stream(1)?;
    /// assert!(stream.gpu() == 1 && !stream.as_raw().is_null());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn as_raw(&self) -> *mut c_void {
        self.named.handle.0 as *mut c_void
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream")
            .field("gpu", &self.gpu())
            .finish_non_exhaustive()
    }
}

/// A [`Stream`], or cudarc's `Arc<CudaStream>`.
pub trait AsStream: sealed::AsStream {}
impl<S: sealed::AsStream> AsStream for S {}

mod sealed {
    pub trait AsStream {
        fn name(&self, borrower: &super::Borrower) -> super::Result<super::CallerStream>;
    }
}

impl sealed::AsStream for Stream {
    fn name(&self, borrower: &Borrower) -> Result<CallerStream> {
        if !Arc::ptr_eq(&self.runtime, borrower.runtime) {
            return Err(Error::WrongInstance { what: "a stream" });
        }
        Ok(self.named.clone())
    }
}

impl sealed::AsStream for Arc<CudaStream> {
    fn name(&self, borrower: &Borrower) -> Result<CallerStream> {
        Ok(CallerStream {
            device: shared_device(borrower.runtime, self.context())?.clone(),
            handle: fenced_through(self.cu_stream() as u64),
            _keep_alive: self.clone(),
        })
    }
}

/// A stream on which the caller queues work of their own.
#[derive(Clone)]
pub struct CallerStream {
    pub(crate) device: Arc<Device>,
    pub(crate) handle: StreamHandle,
    _keep_alive: Arc<dyn Send + Sync>,
}

impl CallerStream {
    /// Refuses one that is being captured, unless the call can join that.
    pub(crate) fn of(stream: &impl AsStream, borrower: &Borrower) -> Result<Self> {
        let named = stream.name(borrower)?;
        borrower.check_stream(&named.device, named.handle)?;
        Ok(named)
    }

    pub(crate) fn check_not_capturing(&self, scope: &ContextScope) -> Result<()> {
        self.device.check_not_capturing(scope, self.handle)
    }

    pub(crate) fn wait_for(&self, scope: &ContextScope, fence: &Fence) -> Result<()> {
        fence.order_before(scope, &self.device, self.handle)
    }
}

impl Borrower<'_> {
    /// Whether one of these streams, or of the buffers that have been lent, is being captured.
    #[inline]
    pub(crate) fn meets_a_capture(&self, named: &[CallerStream]) -> Result<bool> {
        for stream in named {
            self.check_stream(&stream.device, stream.handle)?;
        }
        Ok(self.has_met_a_capture())
    }

    /// The same for the streams that have been asked about so far.
    pub(crate) fn has_met_a_capture(&self) -> bool {
        self.has_met_a_capture.as_ref().is_some_and(Cell::get)
    }
}
