//! Keeps calls that may wait for a kernel away from NCCL's launches.
//!
//! NCCL launches a group's kernels one GPU after another, and the first spins until the last has
//! started. An allocation, a free, a module load or the like in between can wait for that first
//! kernel while it holds a driver lock that the last launch needs.

use std::time::Duration;

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

/// There is one for the whole process, since the driver's locks are the whole process's.
#[derive(Default)]
pub(crate) struct LaunchGate(RwLock<()>);

impl LaunchGate {
    pub const fn new() -> Self {
        Self(RwLock::new(()))
    }

    /// To be held while a group with ranks on several GPUs is launched. One launch runs at a time,
    /// which also gives every GPU the same order of communicators. `None` after `timeout`.
    pub fn for_launch(&self, timeout: Duration) -> Option<RwLockWriteGuard<'_, ()>> {
        self.0.try_write_for(timeout)
    }

    /// To be held across a call that may wait for running kernels. It does not queue behind a
    /// waiting launch, so one slow call holds up no other. `None` after `timeout`.
    pub fn for_blocking_call(&self, timeout: Duration) -> Option<RwLockReadGuard<'_, ()>> {
        self.0.try_read_recursive_for(timeout)
    }
}
