//! The few driver calls that stand for CUDA's runtime, whose current device NCCL's callers set.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::LazyLock;

use libloading::Library;

use crate::failure::{Failure, Result, UNHANDLED_CUDA_ERROR};

static DRIVER: LazyLock<std::result::Result<Library, libloading::Error>> =
    // SAFETY: the driver's initialisers ask nothing of the caller.
    LazyLock::new(|| unsafe { Library::new("libcuda.so.1") });

fn failure(message: impl std::fmt::Display) -> Failure {
    Failure::new(UNHANDLED_CUDA_ERROR, message)
}

/// Calls the driver.
macro_rules! call {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        let name = stringify!($name);
        let missing = || failure(format!("cannot load {name}; install the NVIDIA driver, or give the container a GPU"));
        let driver = DRIVER.as_ref().map_err(|_| missing())?;
        // SAFETY: the signature is cuda.h's, and each pointer is to a local of the size that the call writes.
        let code = unsafe {
            let function = driver.get::<unsafe extern "C" fn($($type),*) -> c_int>(name);
            function.map_err(|_| missing())?($($argument),*)
        };
        match code {
            0 => Ok(()),
            _ => Err(failure(format!("{name} failed with CUDA error {code}; check the arguments, and run `gpuferry doctor`"))),
        }
    }};
}

/// `None` if the thread has no context. The runtime's device is then 0.
pub fn current_gpu() -> Result<Option<usize>> {
    let mut device = 0;
    let outcome = call!(cuCtxGetDevice(&mut device => *mut c_int));
    Ok(outcome.ok().map(|()| device as usize))
}

/// As in the runtime, the GPU's primary context then lasts as long as the process.
pub fn set_gpu(gpu: usize) -> Result {
    let mut context = std::ptr::null_mut();
    call!(cuInit(0 => c_uint))?;
    call!(cuDevicePrimaryCtxRetain(&mut context => *mut *mut c_void, gpu as c_int => c_int))?;
    call!(cuCtxSetCurrent(context => *mut c_void))
}

/// On the current GPU.
pub fn allocate(bytes: usize) -> Result<u64> {
    let mut address = 0;
    call!(cuMemAlloc_v2(&mut address => *mut u64, bytes => usize)).map(|()| address)
}

/// # Safety
/// Nothing uses the memory afterwards.
pub unsafe fn free(address: u64) -> Result {
    call!(cuMemFree_v2(address => u64))
}
