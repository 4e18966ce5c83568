//! A GPU's primary context.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::driver::kernel::{
    Kernels, Launch, load_checksum_kernel, load_convert_kernel, load_rank_kernel,
    load_reduce_kernel,
};
use crate::driver::{
    Capture, Code, ContextHandle, ContextScope, Driver, KernelHandle, Status, StreamHandle,
};
use crate::error::{Error, Result};
use crate::sync::assert_no_lock_is_held;

const ASKING_ABOUT_CAPTURE: &str = "asking whether a stream is captured";

/// Whatever is made in the context holds this, so the context is released last.
pub(crate) struct Context {
    pub driver: Arc<dyn Driver>,
    pub gpu: usize,
    pub handle: ContextHandle,
    /// The deadline of every wait that is not given another.
    pub timeout: Duration,
    /// How many waits have run out on any GPU of the instance, since work that hangs may span them.
    pub(super) timeouts: Arc<AtomicU64>,
    kernels: OnceLock<Kernels>,
    reduce_kernel: OnceLock<KernelHandle>,
    rank_kernel: OnceLock<KernelHandle>,
    checksum_kernel: OnceLock<KernelHandle>,
    convert_kernel: OnceLock<KernelHandle>,
}

impl Context {
    pub(super) fn retain(
        driver: Arc<dyn Driver>,
        gpu: usize,
        timeout: Duration,
        timeouts: Arc<AtomicU64>,
    ) -> Result<Self> {
        let handle = driver
            .retain_primary(gpu)
            .map_err(Error::cuda(Some(gpu), "creating a context"))?;
        Ok(Self {
            driver,
            gpu,
            handle,
            timeout,
            timeouts,
            kernels: OnceLock::new(),
            reduce_kernel: OnceLock::new(),
            rank_kernel: OnceLock::new(),
            checksum_kernel: OnceLock::new(),
            convert_kernel: OnceLock::new(),
        })
    }

    /// Calls the driver with this context current.
    #[inline]
    pub fn call<T>(
        &self,
        scope: &ContextScope,
        operation: &'static str,
        call: impl FnOnce(&dyn Driver) -> Status<T>,
    ) -> Result<T> {
        assert_no_lock_is_held();
        scope
            .bind(self.handle)
            .and_then(call)
            .map_err(Error::cuda(Some(self.gpu), operation))
    }

    /// As [`Context::call`], for a query of a stream or an event. It breaks no capture that those
    /// are not in.
    #[inline]
    pub fn query<T>(
        &self,
        scope: &ContextScope,
        operation: &'static str,
        call: impl FnOnce(&dyn Driver) -> Status<T>,
    ) -> Result<T> {
        scope.relax_capture_mode();
        self.call(scope, operation, call)
    }

    /// As [`Context::call`], for a call that may wait for running kernels: one that allocates,
    /// frees, pins, fills, loads a module, makes a stream or changes peer access.
    pub fn blocking_call<T>(
        &self,
        scope: &ContextScope,
        operation: &'static str,
        call: impl FnOnce(&dyn Driver) -> Status<T>,
    ) -> Result<T> {
        let Some(_no_launch) = self.driver.launch_gate().for_blocking_call(self.timeout) else {
            return Err(Error::timeout(
                Some(self.gpu),
                "another thread's NCCL launch",
                self.timeout,
            ));
        };
        scope.relax_capture_mode();
        self.call(scope, operation, call)
    }

    pub fn make_current(&self, scope: &ContextScope) -> Result<()> {
        self.call(scope, "switching context", |_| Ok(()))
    }

    fn load_once<'a, K>(
        &self,
        scope: &ContextScope,
        (loaded, operation): (&'a OnceLock<K>, &'static str),
        load: fn(&dyn Driver) -> Status<K>,
    ) -> Result<&'a K> {
        if let Some(kernel) = loaded.get() {
            return Ok(kernel);
        }
        let kernel = self.blocking_call(scope, operation, load)?;
        Ok(loaded.get_or_init(|| kernel))
    }

    /// The copy kernels. Each kernel is loaded when it is first asked for.
    pub fn kernels(&self, scope: &ContextScope) -> Result<&Kernels> {
        self.load_once(
            scope,
            (&self.kernels, "loading the copy kernel"),
            Kernels::load,
        )
    }

    pub fn reduce_kernel(&self, scope: &ContextScope) -> Result<KernelHandle> {
        self.load_once(
            scope,
            (&self.reduce_kernel, "loading the reduce kernel"),
            load_reduce_kernel,
        )
        .copied()
    }

    pub fn rank_kernel(&self, scope: &ContextScope) -> Result<KernelHandle> {
        self.load_once(
            scope,
            (&self.rank_kernel, "loading the rank kernel"),
            load_rank_kernel,
        )
        .copied()
    }

    pub fn checksum_kernel(&self, scope: &ContextScope) -> Result<KernelHandle> {
        self.load_once(
            scope,
            (&self.checksum_kernel, "loading the checksum kernel"),
            load_checksum_kernel,
        )
        .copied()
    }

    pub fn has_checksum_kernel(&self) -> bool {
        self.checksum_kernel.get().is_some()
    }

    pub fn convert_kernel(&self, scope: &ContextScope) -> Result<KernelHandle> {
        let loaded = (&self.convert_kernel, "loading the convert kernel");
        self.load_once(scope, loaded, load_convert_kernel).copied()
    }

    /// The kernel that takes these arguments.
    pub(super) fn kernel_for(&self, scope: &ContextScope, launch: Launch) -> Result<KernelHandle> {
        Ok(match launch {
            Launch::Blocks(_) => self.kernels(scope)?.blocks,
            Launch::Pieces(_) => self.kernels(scope)?.pieces,
            Launch::Strided(_) => self.kernels(scope)?.strided,
            Launch::Reduce(_) => self.reduce_kernel(scope)?,
            Launch::Checksum(_) => self.checksum_kernel(scope)?,
            Launch::Convert(_) => self.convert_kernel(scope)?,
            Launch::Rank(..) => self.rank_kernel(scope)?,
        })
    }

    /// For a stream that may be a caller's. It blocks while that is full.
    pub fn launch_on(
        &self,
        scope: &ContextScope,
        stream: StreamHandle,
        launch: Launch,
    ) -> Result<()> {
        let kernel = self.kernel_for(scope, launch)?;
        self.call(scope, "launching a kernel", |driver| {
            driver.launch_kernel(kernel, launch, stream)
        })
    }

    pub fn loaded_kernels(&self) -> Option<&Kernels> {
        self.kernels.get()
    }

    /// Whether using the stream would add to a capture, or break one.
    pub fn is_capturing(&self, scope: &ContextScope, stream: StreamHandle) -> Result<bool> {
        self.call(scope, ASKING_ABOUT_CAPTURE, |driver| {
            match driver.is_capturing(stream) {
                // The legacy stream says this while any stream that it synchronises with is captured.
                Err(Code::CAPTURE_IMPLICIT) => Ok(true),
                answer => answer,
            }
        })
    }

    /// Refuses a caller's stream that is being captured, before any call can break the capture.
    pub fn check_not_capturing(&self, scope: &ContextScope, stream: StreamHandle) -> Result<()> {
        if self.is_capturing(scope, stream)? {
            return Err(Error::capturing(
                self.gpu,
                "this call cannot be part of one; make it before or after the capture",
            ));
        }
        Ok(())
    }

    pub(super) fn capture_of(
        &self,
        scope: &ContextScope,
        stream: StreamHandle,
    ) -> Result<Option<Capture>> {
        self.call(scope, ASKING_ABOUT_CAPTURE, |driver| {
            driver.capture_of(stream)
        })
    }

    /// The capture that a caller's stream is in, and the handle by which to add to it. The legacy
    /// stream stands for the per-thread one here, as it does for fences.
    pub fn capture_to_join(
        &self,
        scope: &ContextScope,
        stream: StreamHandle,
    ) -> Result<Option<(Capture, StreamHandle)>> {
        let found = match self.capture_of(scope, stream) {
            Err(error) if error.has_code(Code::CAPTURE_IMPLICIT) => {
                let reason = "the default stream cannot be used meanwhile; keep the copy's buffers on the captured stream";
                let capture = self.capture_of(scope, StreamHandle::PER_THREAD)?;
                Some((
                    capture.ok_or_else(|| Error::capturing(self.gpu, reason))?,
                    StreamHandle::PER_THREAD,
                ))
            }
            answer => answer?.map(|capture| (capture, stream)),
        };
        if found.is_some_and(|(capture, _)| capture.is_broken) {
            return Err(Error::capturing(
                self.gpu,
                "an earlier call has broken the capture; end it, and begin again",
            ));
        }
        Ok(found)
    }

    /// Notes that a wait here has run out, and gives the error for it.
    pub fn timed_out(&self, operation: &'static str, after: Duration) -> Error {
        self.timeouts.fetch_add(1, Ordering::Relaxed);
        Error::timeout(Some(self.gpu), operation, after)
    }

    /// Calls the driver from a `Drop`, which can report nothing.
    pub(super) fn destroy(&self, call: impl FnOnce(&dyn Driver) -> Status) {
        let scope = ContextScope::new(&*self.driver);
        // After a sticky error the switch fails, and destroying still works.
        _ = scope.bind(self.handle);
        _ = call(&*self.driver);
    }
}

/// Shutting down leaks a context that is still busy, so this never waits for the GPU.
impl Drop for Context {
    fn drop(&mut self) {
        _ = self.driver.release_primary(self.gpu);
    }
}
