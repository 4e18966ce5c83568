//! A GPU's primary context.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::driver::{
    Code, ContextHandle, ContextScope, Driver, KernelHandle, Status, StreamHandle,
};
use crate::error::{Error, Result};
use crate::sync::assert_no_lock_is_held;

/// Whatever is made in the context holds this, so the context is released last.
pub(crate) struct Context {
    pub driver: Arc<dyn Driver>,
    pub gpu: usize,
    pub handle: ContextHandle,
    /// The deadline of every wait that is not given another.
    pub timeout: Duration,
    has_timed_out: AtomicBool,
    kernel: OnceLock<KernelHandle>,
}

impl Context {
    pub(super) fn retain(driver: Arc<dyn Driver>, gpu: usize, timeout: Duration) -> Result<Self> {
        let handle = driver
            .retain_primary(gpu)
            .map_err(Error::cuda(Some(gpu), "creating a context"))?;
        Ok(Self {
            driver,
            gpu,
            handle,
            timeout,
            has_timed_out: AtomicBool::new(false),
            kernel: OnceLock::new(),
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
        self.call(scope, operation, call)
    }

    pub fn make_current(&self, scope: &ContextScope) -> Result<()> {
        self.call(scope, "switching context", |_| Ok(()))
    }

    /// The copy kernel, which is loaded when it is first asked for.
    pub fn kernel(&self, scope: &ContextScope) -> Result<KernelHandle> {
        if let Some(kernel) = self.loaded_kernel() {
            return Ok(kernel);
        }
        let kernel = self.blocking_call(scope, "loading the copy kernel", |driver| {
            driver.load_kernel()
        })?;
        Ok(*self.kernel.get_or_init(|| kernel))
    }

    pub fn loaded_kernel(&self) -> Option<KernelHandle> {
        self.kernel.get().copied()
    }

    /// Refuses a caller's stream that is being captured, before any call can break the capture.
    pub fn check_not_capturing(&self, scope: &ContextScope, stream: StreamHandle) -> Result<()> {
        let is_capturing = |driver: &dyn Driver| match driver.is_capturing(stream) {
            // The legacy stream says this while any stream that it synchronises with is captured.
            Err(Code::CAPTURE_IMPLICIT) => Ok(true),
            answer => answer,
        };
        if self.call(scope, "asking whether a stream is captured", is_capturing)? {
            return Err(Error::Capturing { gpu: self.gpu });
        }
        Ok(())
    }

    /// Notes that a wait here has run out, and gives the error for it.
    pub fn timed_out(&self, operation: &'static str, after: Duration) -> Error {
        self.has_timed_out.store(true, Ordering::Relaxed);
        Error::timeout(Some(self.gpu), operation, after)
    }

    pub fn has_timed_out(&self) -> bool {
        self.has_timed_out.load(Ordering::Relaxed)
    }

    /// Calls the driver from a `Drop`, which can report nothing.
    pub(super) fn destroy(&self, call: impl FnOnce(&dyn Driver)) {
        let scope = ContextScope::new(&*self.driver);
        // After a sticky error the switch fails, and destroying still works.
        _ = scope.bind(self.handle);
        call(&*self.driver);
    }
}

/// Shutting down leaks a context that is still busy, so this never waits for the GPU.
impl Drop for Context {
    fn drop(&mut self) {
        _ = self.driver.release_primary(self.gpu);
    }
}
