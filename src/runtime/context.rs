//! A GPU's primary context, and the streams and events that are kept for reuse in it.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use super::fence::FenceState;
use super::queue::Channel;
use crate::driver::{
    Binding, Code, ContextHandle, Driver, KernelHandle, Patience, Status, StreamHandle,
};
use crate::error::{Error, Result};

pub(crate) struct Context {
    pub driver: Arc<dyn Driver>,
    pub gpu: usize,
    pub handle: ContextHandle,
    /// The deadline of every wait that is not given another.
    pub(super) timeout: Duration,
    /// The device memory that we hold here.
    pub allocated: AtomicUsize,
    /// A wait here has timed out, so shutting down should not wait long again.
    pub(super) has_hung: AtomicBool,
    pub(super) spare_fences: Mutex<Vec<Arc<FenceState>>>,
    /// Every stream that we have made here. They last as long as the context.
    pub(super) streams: Mutex<Vec<StreamHandle>>,
    pub(super) spare_channels: Mutex<Vec<Channel>>,
    nccl_channel: OnceLock<Channel>,
    kernel: OnceLock<KernelHandle>,
}

impl Context {
    pub(super) fn retain(
        driver: Arc<dyn Driver>,
        gpu: usize,
        timeout: Duration,
    ) -> Result<Arc<Self>> {
        let handle =
            driver.retain_primary(gpu).map_err(Error::cuda(Some(gpu), "creating a context"))?;
        Ok(Arc::new(Self {
            driver,
            gpu,
            handle,
            timeout,
            allocated: AtomicUsize::new(0),
            has_hung: AtomicBool::new(false),
            spare_fences: Mutex::default(),
            streams: Mutex::default(),
            spare_channels: Mutex::default(),
            nccl_channel: OnceLock::new(),
            kernel: OnceLock::new(),
        }))
    }

    /// Calls the driver with this context current.
    pub fn call<T>(
        &self,
        binding: &Binding,
        operation: &'static str,
        call: impl FnOnce(&dyn Driver) -> Status<T>,
    ) -> Result<T> {
        binding.bind(self.handle).and_then(call).map_err(Error::cuda(Some(self.gpu), operation))
    }

    /// As [`Context::call`], for a call that may wait for running kernels: one that allocates,
    /// frees, pins, fills, loads a module, makes a stream or changes peer access.
    pub fn blocking_call<T>(
        &self,
        binding: &Binding,
        operation: &'static str,
        call: impl FnOnce(&dyn Driver) -> Status<T>,
    ) -> Result<T> {
        let Some(_no_launch) = self.driver.launch_gate().for_blocking_call(self.timeout) else {
            return Err(Error::Timeout {
                gpu: Some(self.gpu),
                operation: "another thread's NCCL launch",
                after: self.timeout,
            });
        };
        self.call(binding, operation, call)
    }

    pub(super) fn create_stream(&self, binding: &Binding) -> Result<StreamHandle> {
        let stream =
            self.blocking_call(binding, "creating a stream", |driver| driver.create_stream())?;
        self.streams.lock().push(stream);
        Ok(stream)
    }

    /// All of this process's NCCL copies on a GPU share a stream: communicators that run side by
    /// side on one GPU can deadlock.
    pub fn nccl_stream(&self, binding: &Binding) -> Result<StreamHandle> {
        Ok(self.nccl_channel(binding)?.stream)
    }

    /// The same, with room for one message: a wait, the launch and a record.
    pub fn nccl_stream_with_room(&self, binding: &Binding) -> Result<StreamHandle> {
        self.nccl_channel(binding)?.admit(binding, self, 3, self.timeout)
    }

    fn nccl_channel(&self, binding: &Binding) -> Result<&Channel> {
        once(&self.nccl_channel, || Channel::new(binding, self))
    }

    pub fn kernel(&self, binding: &Binding) -> Result<KernelHandle> {
        once(&self.kernel, || {
            self.blocking_call(binding, "loading the copy kernel", |driver| driver.load_kernel())
        })
        .copied()
    }

    /// Whether all of our streams here have finished their work, within the patience given.
    pub fn is_idle(&self, binding: &Binding, patience: Patience) -> Result<bool> {
        let (streams, started) = (self.streams.lock().clone(), self.driver.now());
        for stream in streams {
            let left = match patience {
                Patience::Wait(timeout) => {
                    Patience::Wait(timeout.saturating_sub(self.driver.now() - started))
                }
                other => other,
            };
            if !self.call(binding, "waiting for its streams", |driver| {
                driver.stream_is_idle(stream, left)
            })? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Refuses a caller's stream that is being captured, before any call can break the capture.
    pub fn check_not_capturing(&self, binding: &Binding, stream: StreamHandle) -> Result<()> {
        // The legacy stream gives an error while any stream that it synchronises with is captured.
        let ask = |driver: &dyn Driver| {
            driver
                .is_capturing(stream)
                .or_else(|code| (code == Code::CAPTURE_IMPLICIT).then_some(true).ok_or(code))
        };
        match self.call(binding, "asking whether a stream is captured", ask)? {
            true => Err(Error::Capturing { gpu: self.gpu }),
            false => Ok(()),
        }
    }

    /// The error for a wait here that has run out.
    pub fn timed_out(&self, operation: &'static str, after: Duration) -> Error {
        self.has_hung.store(true, Ordering::Relaxed);
        Error::Timeout { gpu: Some(self.gpu), operation, after }
    }
}

fn once<T>(slot: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match slot.get() {
        Some(made) => Ok(made),
        None => make().map(|made| slot.get_or_init(|| made)),
    }
}

/// The runtime leaks a context that is still busy, so none of this waits on the GPU.
impl Drop for Context {
    fn drop(&mut self) {
        let binding = Binding::new(&*self.driver);
        _ = binding.bind(self.handle);
        let fences = self.spare_fences.get_mut().iter().filter_map(|fence| fence.event);
        let channels = self.spare_channels.get_mut().iter().chain(self.nccl_channel.get());
        for event in fences.chain(channels.map(|channel| channel.checkpoint)) {
            _ = self.driver.destroy_event(event);
        }
        for &stream in self.streams.get_mut().iter() {
            _ = self.driver.destroy_stream(stream);
        }
        drop(binding);
        _ = self.driver.release_primary(self.gpu);
    }
}
