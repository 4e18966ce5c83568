//! Switches the thread's current context, and puts the caller's back.

use std::cell::Cell;

use super::{ContextHandle, Driver, Status};

/// Every entry into the library holds one of these for as long as it calls the driver.
pub(crate) struct Binding<'a> {
    driver: &'a dyn Driver,
    callers: Option<ContextHandle>,
    /// `None` when it is not known.
    current: Cell<Option<ContextHandle>>,
}

impl<'a> Binding<'a> {
    pub fn new(driver: &'a dyn Driver) -> Self {
        let callers = driver.current_context().ok();
        Self { driver, callers, current: Cell::new(callers) }
    }

    /// Makes `context` current, and gives the driver to call under it.
    pub fn bind(&self, context: ContextHandle) -> Status<&'a dyn Driver> {
        if self.current.get() != Some(context) {
            self.current.set(None);
            self.driver.set_current_context(context)?;
            self.current.set(Some(context));
        }
        Ok(self.driver)
    }

    /// To be called after anything else has had a chance to switch: cudarc, NCCL, a callback.
    pub fn forget(&self) {
        self.current.set(None);
    }
}

impl Drop for Binding<'_> {
    fn drop(&mut self) {
        if let Some(callers) = self.callers {
            _ = self.bind(callers);
        }
    }
}
