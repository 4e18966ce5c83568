//! Primary contexts, which are the only kind here, and each thread's stack of them.

use std::cell::Cell;
use std::ffi::{c_int, c_uint};

use super::{INVALID_VALUE, require, work};
use crate::export::{does_nothing, driver, exports};

/// What `cuCtxGetApiVersion` says of every context since CUDA 3.2.
const API_VERSION: c_uint = 3020;

thread_local! {
    /// The current context, for while the simulator is not being asked.
    static CURRENT: Cell<u64> = const { Cell::new(0) };
}

exports! {
    fn cuDevicePrimaryCtxRetain(out: *mut u64, device: c_int) { *out = driver().retain_primary(device as usize)? }
    fn cuDevicePrimaryCtxRelease_v2(device: c_int) { driver().release_primary(device as usize)? }
    fn cuDevicePrimaryCtxGetState(device: c_int, flags: *mut c_uint, active: *mut c_int) {
        *active = driver().is_primary_active(device as usize)?.into();
        *flags = 0
    }
    // A program that links cudarc needs it to be there.
    fn cuCtxDestroy_v2(_context: u64) { Err::<(), _>(INVALID_VALUE)? }

    fn cuCtxGetCurrent(out: *mut u64) { *out = if does_nothing() { CURRENT.get() } else { driver().current_context()? } }
    fn cuCtxSetCurrent(context: u64) {
        work(|| driver().set_current_context(context))?;
        CURRENT.set(context)
    }
    fn cuCtxPushCurrent_v2(context: u64) {
        driver().push_context(context)?;
        CURRENT.set(context)
    }
    fn cuCtxPopCurrent_v2(out: *mut u64) {
        let popped = driver().pop_context()?;
        CURRENT.set(driver().current_context()?);
        if !out.is_null() {
            *out = popped
        }
    }

    fn cuCtxGetDevice(out: *mut c_int) { *out = driver().context_gpu(0)? as c_int }
    fn cuCtxGetDevice_v2(out: *mut c_int, context: u64) { *out = driver().context_gpu(context)? as c_int }
    fn cuCtxGetId(context: u64, out: *mut u64) { *out = driver().context_gpu(context)? as u64 + 1 }
    fn cuCtxGetApiVersion(context: u64, out: *mut c_uint) { *out = driver().context_gpu(context).map(|_| API_VERSION)? }
    fn cuCtxSynchronize() { work(|| driver().synchronize(None))? }
    fn cuCtxSynchronize_v2(context: u64) {
        work(|| if context == 0 { driver().synchronize(None) } else { driver().synchronize_context(context) })?
    }

    fn cuCtxEnablePeerAccess(peer: u64, flags: c_uint) {
        require(flags == 0)?;
        driver().enable_peer_access(peer)?
    }
    fn cuCtxDisablePeerAccess(peer: u64) { driver().disable_peer_access(peer)? }
}
