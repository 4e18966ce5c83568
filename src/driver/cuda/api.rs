//! libcuda's entry points, looked up by name when the library is opened.
//!
//! cudarc's own bindings panic on a missing symbol, pick symbols by the version that they were
//! built for, and return codes as an enum, for which a newer driver's code is undefined behaviour.
//! These are the oldest names that do the job, so one binary runs on every driver from CUDA 12.0.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libloading::Library;

use crate::driver::{ContextHandle, EventHandle, KernelHandle, PoolHandle, StreamHandle};

/// `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Location {
    pub kind: c_int,
    pub id: c_int,
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct Access {
    pub location: Location,
    pub flags: c_int,
}

/// `CUmemcpyAttributes`.
#[repr(C)]
#[derive(Default)]
pub(super) struct CopyAttributes {
    pub source_access_order: c_int,
    pub source_hint: Location,
    pub destination_hint: Location,
    pub flags: c_uint,
}

/// Declares a struct of C functions that return an `int`, and how to fill it from a library.
macro_rules! c_functions {
    ($api:ident { $($name:ident($($argument:ty),*);)* } optional { $($maybe:ident($($maybe_argument:ty),*) $(-> $result:ty)?;)* }) => {
        #[allow(non_snake_case)]
        pub(super) struct $api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> std::ffi::c_int,)*
            $(pub $maybe: Option<unsafe extern "C" fn($($maybe_argument),*) $(-> $result)?>,)*
        }

        impl $api {
            /// The error names a function that is missing. On success the library stays loaded
            /// for good, since a GPU library's threads outlive any handle to it.
            ///
            /// # Safety
            /// The library's functions of these names have these signatures.
            pub(super) unsafe fn resolve(library: Library) -> Result<Self, &'static str> {
                // SAFETY: the caller vouches for the signatures, and the library is never closed.
                let api = unsafe {
                    Self {
                        $($name: *library.get(stringify!($name)).map_err(|_| stringify!($name))?,)*
                        $($maybe: library.get(stringify!($maybe)).ok().map(|symbol| *symbol),)*
                    }
                };
                std::mem::forget(library);
                Ok(api)
            }
        }
    };
}
pub(in crate::driver) use c_functions;

c_functions! {
    Api {
        cuInit(c_uint);
        cuDriverGetVersion(*mut c_int);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGet(*mut c_int, c_int);
        cuDeviceGetName(*mut c_char, c_int, c_int);
        cuDeviceGetUuid_v2(*mut [u8; 16], c_int);
        cuDeviceGetPCIBusId(*mut c_char, c_int, c_int);
        cuDeviceTotalMem_v2(*mut usize, c_int);
        cuDeviceGetAttribute(*mut c_int, c_int, c_int);
        cuDeviceCanAccessPeer(*mut c_int, c_int, c_int);
        cuDeviceGetDefaultMemPool(*mut PoolHandle, c_int);
        cuDevicePrimaryCtxRetain(*mut ContextHandle, c_int);
        cuDevicePrimaryCtxRelease_v2(c_int);
        cuCtxGetCurrent(*mut ContextHandle);
        cuCtxSetCurrent(ContextHandle);
        cuCtxEnablePeerAccess(ContextHandle, c_uint);
        cuCtxDisablePeerAccess(ContextHandle);
        cuThreadExchangeStreamCaptureMode(*mut c_int);
        cuStreamCreate(*mut StreamHandle, c_uint);
        cuStreamDestroy_v2(StreamHandle);
        cuStreamIsCapturing(StreamHandle, *mut c_int);
        cuStreamQuery(StreamHandle);
        cuStreamWaitEvent(StreamHandle, EventHandle, c_uint);
        cuEventCreate(*mut EventHandle, c_uint);
        cuEventDestroy_v2(EventHandle);
        cuEventRecord(EventHandle, StreamHandle);
        cuEventQuery(EventHandle);
        cuEventElapsedTime(*mut f32, EventHandle, EventHandle);
        cuMemAlloc_v2(*mut u64, usize);
        cuMemFree_v2(u64);
        cuMemAllocFromPoolAsync(*mut u64, usize, PoolHandle, StreamHandle);
        cuMemPoolGetAccess(*mut c_int, PoolHandle, *mut Location);
        cuMemPoolSetAccess(PoolHandle, *const Access, usize);
        cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
        cuMemFreeHost(*mut c_void);
        cuMemHostRegister_v2(*mut c_void, usize, c_uint);
        cuMemHostUnregister(*mut c_void);
        cuMemHostGetDevicePointer_v2(*mut u64, *mut c_void, c_uint);
        cuPointerGetAttributes(c_uint, *mut c_int, *mut *mut c_void, u64);
        cuMemcpyAsync(u64, u64, usize, StreamHandle);
        cuMemcpyPeerAsync(u64, ContextHandle, u64, ContextHandle, usize, StreamHandle);
        cuMemsetD8Async(u64, u8, usize, StreamHandle);
        cuMemsetD32Async(u64, c_uint, usize, StreamHandle);
        cuModuleLoadData(*mut *mut c_void, *const c_void);
        cuModuleGetFunction(*mut KernelHandle, *mut c_void, *const c_char);
        cuLaunchKernel(KernelHandle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, StreamHandle, *mut *mut c_void, *mut *mut c_void);
    }
    optional {
        // From CUDA 12.8, with an argument for the index of a failure; from 13.0 also without.
        cuMemcpyBatchAsync(*mut u64, *mut u64, *mut usize, usize, *mut CopyAttributes, *mut usize, usize, *mut usize, StreamHandle) -> c_int;
        cuMemcpyBatchAsync_v2(*mut u64, *mut u64, *mut usize, usize, *mut CopyAttributes, *mut usize, usize, StreamHandle) -> c_int;
    }
}
