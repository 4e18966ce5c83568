//! Streams that a caller can name.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::interop::{fenced_through, shared_context};
use crate::driver::{Binding, StreamHandle};
use crate::error::{Error, Result};
use crate::runtime::{Context, Fence, Queue, Runtime, Watches};

/// A CUDA stream, for a program that does not use cudarc's. Clones are the same stream.
///
/// Its events are [`Receipt`](crate::Receipt)s: see [`Ferry::record`](crate::Ferry::record).
#[derive(Clone)]
pub struct Stream {
    queue: Arc<Queue>,
    runtime: Arc<Runtime>,
}

impl Stream {
    pub(crate) fn new(runtime: &Arc<Runtime>, gpu: usize) -> Result<Self> {
        Ok(Self {
            queue: Arc::new(Queue::idle(&runtime.binding(), runtime.context(gpu)?)?),
            runtime: runtime.clone(),
        })
    }

    /// The ordinal of its GPU.
    pub fn gpu(&self) -> usize {
        self.queue.context.gpu
    }

    /// Its `CUstream`, for launching kernels in the GPU's primary context. It stays gpuferry's to
    /// destroy.
    pub fn as_raw(&self) -> *mut c_void {
        self.queue.stream().0 as *mut c_void
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("gpu", &self.gpu()).finish_non_exhaustive()
    }
}

/// A [`Stream`], or cudarc's `Arc<CudaStream>`.
pub trait AsStream: sealed::AsStream {}
impl<S: sealed::AsStream> AsStream for S {}

mod sealed {
    pub trait AsStream {
        fn name(&self, lender: &crate::memory::Lender) -> crate::Result<super::CallerStream>;
    }
}

impl sealed::AsStream for Stream {
    fn name(&self, lender: &super::Lender) -> Result<CallerStream> {
        if !Arc::ptr_eq(&self.runtime, lender.runtime) {
            return Err(Error::WrongInstance { what: "a stream" });
        }
        Ok(CallerStream {
            _keep_alive: Some(self.queue.clone()),
            ..CallerStream::raw(&self.queue.context, self.queue.stream())
        })
    }
}

impl sealed::AsStream for Arc<CudaStream> {
    fn name(&self, lender: &super::Lender) -> Result<CallerStream> {
        let context = shared_context(lender.runtime, self.context())?;
        Ok(CallerStream {
            _keep_alive: Some(self.clone()),
            ..CallerStream::raw(context, fenced_through(self.cu_stream() as u64))
        })
    }
}

/// A stream on which the caller queues work of their own.
#[derive(Clone)]
pub struct CallerStream {
    pub(crate) context: Arc<Context>,
    pub(crate) handle: StreamHandle,
    _keep_alive: Option<Arc<dyn Send + Sync>>,
}

impl CallerStream {
    pub(super) fn raw(context: &Arc<Context>, handle: StreamHandle) -> Self {
        Self { context: context.clone(), handle, _keep_alive: None }
    }

    /// Refuses one that is being captured.
    pub(crate) fn of(stream: &impl AsStream, lender: &super::Lender) -> Result<Self> {
        let named = stream.name(lender)?;
        named.context.check_not_capturing(&lender.binding, named.handle).map(|()| named)
    }

    pub(crate) fn fence(&self, binding: &Binding, watches: Watches) -> Result<Fence> {
        Fence::record(binding, &self.context, self.handle, false, watches)
    }

    pub(crate) fn follow(&self, binding: &Binding, fence: &Fence) -> Result<()> {
        fence.order_before(binding, &self.context, self.handle)
    }
}
