//! libcuda's entry points, looked up by name when the library is opened.
//!
//! cudarc's own bindings panic on a missing symbol, pick symbols by the version that they were
//! built for, and return codes as an enum, for which a newer driver's code is undefined behaviour.
//! These are the oldest names that do the job, so one binary runs on every driver from CUDA 12.0.

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::driver::loader::{c_constants, c_functions, c_structs};
use crate::driver::{
    Code, ContextHandle, EventHandle, ExecutableHandle, GraphHandle, KernelHandle, PoolHandle,
    Status, StreamHandle,
};

pub(super) fn check(code: c_int) -> Status {
    if code == 0 { Ok(()) } else { Err(Code(code)) }
}

/// cudarc does not have it as an enum, so it has a test of its own.
pub(super) const HANDLE_FILE_DESCRIPTOR: c_int = 1;

c_constants! {
    COMPUTE_CAPABILITY_MAJOR: c_int = 75 as CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    COMPUTE_CAPABILITY_MINOR: c_int = 76 as CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR;
    MULTIPROCESSOR_COUNT: c_int = 16 as CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
    KERNEL_EXEC_TIMEOUT: c_int = 17 as CUdevice_attribute::CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT;
    STREAM_NON_BLOCKING: c_uint = 1 as CUstream_flags::CU_STREAM_NON_BLOCKING;
    EVENT_DEFAULT: c_uint = 0 as CUevent_flags::CU_EVENT_DEFAULT;
    EVENT_DISABLE_TIMING: c_uint = 2 as CUevent_flags::CU_EVENT_DISABLE_TIMING;
    EVENT_RECORD_EXTERNAL: c_uint = 1 as CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL;
    EVENT_WAIT_EXTERNAL: c_uint = 1 as CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL;

    CAPTURE_STATUS_NONE: c_int = 0 as CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    CAPTURE_STATUS_ACTIVE: c_int = 1 as CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
    USER_OBJECT_NO_DESTRUCTOR_SYNC: c_uint = 1 as CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC;
    USER_OBJECT_MOVE: c_uint = 1 as CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE;
    LOCATION_DEVICE: c_int = 1 as CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    ALLOCATION_PINNED: c_int = 1 as CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    ACCESS_NONE: c_int = 0 as CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_NONE;
    ACCESS_READ_WRITE: c_int = 3 as CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    SOURCE_ACCESS_IN_STREAM_ORDER: c_int = 1 as CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
    HOST_ALLOC_PORTABLE: c_uint = 1 as CU_MEMHOSTALLOC_PORTABLE;
    HOST_ALLOC_DEVICE_MAP: c_uint = 2 as CU_MEMHOSTALLOC_DEVICEMAP;
    HOST_REGISTER_PORTABLE: c_uint = 1 as CU_MEMHOSTREGISTER_PORTABLE;
    HOST_REGISTER_DEVICE_MAP: c_uint = 2 as CU_MEMHOSTREGISTER_DEVICEMAP;
    MEMORY_TYPE_HOST: u64 = 1 as CUmemorytype::CU_MEMORYTYPE_HOST;
    MEMORY_TYPE_UNIFIED: c_int = 4 as CUmemorytype::CU_MEMORYTYPE_UNIFIED;
    MEMORY_TYPE_DEVICE: u64 = 2 as CUmemorytype::CU_MEMORYTYPE_DEVICE;
    POINTER_MEMORY_TYPE: c_int = 2 as CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    POINTER_IS_MANAGED: c_int = 8 as CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_MANAGED;
    POINTER_DEVICE_ORDINAL: c_int = 9 as CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
    POINTER_IS_IPC_CAPABLE: c_int = 10 as CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE;
    POINTER_RANGE_START: c_int = 11 as CUpointer_attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR;
    POINTER_RANGE_SIZE: c_int = 12 as CUpointer_attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE;
    POINTER_POOL: c_int = 17 as CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE;
}

c_structs! {
    #[derive(Clone, Copy, Default)]
    Location as CUmemLocation {
        kind: c_int as type_,
        id: c_int as id,
    }
    Access as CUmemAccessDesc {
        location: Location as location,
        flags: c_int as flags,
    }
    #[derive(Default)]
    AllocationProperties as CUmemAllocationProp {
        kind: c_int as type_,
        handle_types: c_int as requestedHandleTypes,
        location: Location as location,
        windows_only: *mut c_void as win32HandleMetaData,
        flags: [u8; 8] as allocFlags,
    }
    #[derive(Default)]
    CopyAttributes as CUmemcpyAttributes {
        source_access_order: c_int as srcAccessOrder,
        source_hint: Location as srcLocHint,
        destination_hint: Location as dstLocHint,
        flags: c_uint as flags,
    }
    #[derive(Default)]
    Copy2D as CUDA_MEMCPY2D {
        src_x: usize as srcXInBytes,
        src_y: usize as srcY,
        src_type: c_int as srcMemoryType,
        src_host: *const c_void as srcHost,
        src: u64 as srcDevice,
        src_array: *mut c_void as srcArray,
        src_pitch: usize as srcPitch,
        dst_x: usize as dstXInBytes,
        dst_y: usize as dstY,
        dst_type: c_int as dstMemoryType,
        dst_host: *mut c_void as dstHost,
        dst: u64 as dstDevice,
        dst_array: *mut c_void as dstArray,
        dst_pitch: usize as dstPitch,
        width: usize as WidthInBytes,
        height: usize as Height,
    }
}

impl Location {
    pub fn of_gpu(ordinal: usize) -> Self {
        Self {
            kind: LOCATION_DEVICE,
            id: ordinal as c_int,
        }
    }
}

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
        cuStreamCreateWithPriority(*mut StreamHandle, c_uint, c_int);
        cuStreamDestroy_v2(StreamHandle);
        cuStreamIsCapturing(StreamHandle, *mut c_int);
        cuStreamGetCaptureInfo_v2(StreamHandle, *mut c_int, *mut u64, *mut GraphHandle, *mut *const *mut c_void, *mut usize);
        cuStreamBeginCapture_v2(StreamHandle, c_int);
        cuStreamEndCapture(StreamHandle, *mut GraphHandle);
        cuGraphInstantiateWithFlags(*mut ExecutableHandle, GraphHandle, u64);
        cuGraphLaunch(ExecutableHandle, StreamHandle);
        cuGraphDestroy(GraphHandle);
        cuGraphExecDestroy(ExecutableHandle);
        cuUserObjectCreate(*mut *mut c_void, *mut c_void, Option<unsafe extern "C" fn(*mut c_void)>, c_uint, c_uint);
        cuUserObjectRelease(*mut c_void, c_uint);
        cuGraphRetainUserObject(GraphHandle, *mut c_void, c_uint, c_uint);
        cuStreamQuery(StreamHandle);
        cuStreamWaitEvent(StreamHandle, EventHandle, c_uint);
        cuEventCreate(*mut EventHandle, c_uint);
        cuEventDestroy_v2(EventHandle);
        cuEventRecord(EventHandle, StreamHandle);
        cuEventRecordWithFlags(EventHandle, StreamHandle, c_uint);
        cuEventQuery(EventHandle);
        cuEventElapsedTime(*mut f32, EventHandle, EventHandle);
        cuMemAlloc_v2(*mut u64, usize);
        cuMemFree_v2(u64);
        cuMemAllocFromPoolAsync(*mut u64, usize, PoolHandle, StreamHandle);
        cuMemPoolGetAccess(*mut c_int, PoolHandle, *mut Location);
        cuMemPoolSetAccess(PoolHandle, *const Access, usize);
        cuMemCreate(*mut u64, usize, *const AllocationProperties, u64);
        cuMemRelease(u64);
        cuMemExportToShareableHandle(*mut c_void, u64, c_int, u64);
        cuMemImportFromShareableHandle(*mut u64, *mut c_void, c_int);
        cuMemAddressReserve(*mut u64, usize, usize, u64, u64);
        cuMemAddressFree(u64, usize);
        cuMemMap(u64, usize, usize, u64, u64);
        cuMemUnmap(u64, usize);
        cuMemSetAccess(u64, usize, *const Access, usize);
        cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
        cuMemFreeHost(*mut c_void);
        cuMemHostRegister_v2(*mut c_void, usize, c_uint);
        cuMemHostUnregister(*mut c_void);
        cuMemHostGetDevicePointer_v2(*mut u64, *mut c_void, c_uint);
        cuPointerGetAttributes(c_uint, *mut c_int, *mut *mut c_void, u64);
        cuMemcpyAsync(u64, u64, usize, StreamHandle);
        cuMemcpy2DAsync_v2(*const Copy2D, StreamHandle);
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

#[test]
fn the_capture_modes_are_cudarcs() {
    use cudarc::driver::sys::CUstreamCaptureMode::*;

    use crate::driver::CaptureMode;
    assert_eq!(
        CaptureMode::GLOBAL.0,
        CU_STREAM_CAPTURE_MODE_GLOBAL as c_int
    );
    assert_eq!(
        CaptureMode::RELAXED.0,
        CU_STREAM_CAPTURE_MODE_RELAXED as c_int
    );
}

#[test]
fn the_kind_of_handle_is_cudarcs() {
    let theirs =
        cudarc::driver::sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    assert_eq!(HANDLE_FILE_DESCRIPTOR, theirs.0 as c_int);
}

/// Calls the driver.
macro_rules! call {
    ($cuda:ident.$name:ident($($argument:expr),*)) => {
        // SAFETY: the signature is cuda.h's. Pointer arguments are to locals of the size that the
        // call reads or writes; handles and addresses are kept alive by the layers above the seam.
        check(unsafe { ($cuda.api.$name)($($argument),*) })
    };
}

/// Calls the driver for the value that it writes through its first argument.
macro_rules! ask {
    ($cuda:ident.$name:ident($($argument:expr),*)) => {{
        let mut answer = Default::default();
        call!($cuda.$name(&mut answer $(, $argument)*)).map(|()| answer)
    }};
}

pub(super) use {ask, call};
