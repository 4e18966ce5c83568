//! The names of CUDA's result codes.

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::LazyLock;

use gpuferry_sim::raw::Status;

use super::{INVALID_VALUE, NOT_SUPPORTED};
use crate::export::exports;

macro_rules! errors {
    ($($code:literal $name:ident,)*) => {
        const ERRORS: &[(c_int, &str)] = &[$(($code, stringify!($name)),)*];
    };
}

errors! {
    1 INVALID_VALUE, 2 OUT_OF_MEMORY, 3 NOT_INITIALIZED, 4 DEINITIALIZED, 5 PROFILER_DISABLED,
    6 PROFILER_NOT_INITIALIZED, 7 PROFILER_ALREADY_STARTED, 8 PROFILER_ALREADY_STOPPED,
    34 STUB_LIBRARY, 36 CALL_REQUIRES_NEWER_DRIVER, 46 DEVICE_UNAVAILABLE,
    47 MULTICAST_RESOURCE_FULL, 100 NO_DEVICE, 101 INVALID_DEVICE, 102 DEVICE_NOT_LICENSED,
    200 INVALID_IMAGE, 201 INVALID_CONTEXT, 202 CONTEXT_ALREADY_CURRENT, 205 MAP_FAILED,
    206 UNMAP_FAILED, 207 ARRAY_IS_MAPPED, 208 ALREADY_MAPPED, 209 NO_BINARY_FOR_GPU,
    210 ALREADY_ACQUIRED, 211 NOT_MAPPED, 212 NOT_MAPPED_AS_ARRAY, 213 NOT_MAPPED_AS_POINTER,
    214 ECC_UNCORRECTABLE, 215 UNSUPPORTED_LIMIT, 216 CONTEXT_ALREADY_IN_USE,
    217 PEER_ACCESS_UNSUPPORTED, 218 INVALID_PTX, 219 INVALID_GRAPHICS_CONTEXT,
    220 NVLINK_UNCORRECTABLE, 221 JIT_COMPILER_NOT_FOUND, 222 UNSUPPORTED_PTX_VERSION,
    223 JIT_COMPILATION_DISABLED, 224 UNSUPPORTED_EXEC_AFFINITY, 225 UNSUPPORTED_DEVSIDE_SYNC,
    226 CONTAINED, 227 INSUFFICIENT_LOADER_VERSION, 300 INVALID_SOURCE, 301 FILE_NOT_FOUND,
    302 SHARED_OBJECT_SYMBOL_NOT_FOUND, 303 SHARED_OBJECT_INIT_FAILED, 304 OPERATING_SYSTEM,
    400 INVALID_HANDLE, 401 ILLEGAL_STATE, 402 LOSSY_QUERY, 500 NOT_FOUND, 600 NOT_READY,
    700 ILLEGAL_ADDRESS, 701 LAUNCH_OUT_OF_RESOURCES, 702 LAUNCH_TIMEOUT,
    703 LAUNCH_INCOMPATIBLE_TEXTURING, 704 PEER_ACCESS_ALREADY_ENABLED, 705 PEER_ACCESS_NOT_ENABLED,
    708 PRIMARY_CONTEXT_ACTIVE, 709 CONTEXT_IS_DESTROYED, 710 ASSERT, 711 TOO_MANY_PEERS,
    712 HOST_MEMORY_ALREADY_REGISTERED, 713 HOST_MEMORY_NOT_REGISTERED, 714 HARDWARE_STACK_ERROR,
    715 ILLEGAL_INSTRUCTION, 716 MISALIGNED_ADDRESS, 717 INVALID_ADDRESS_SPACE, 718 INVALID_PC,
    719 LAUNCH_FAILED, 720 COOPERATIVE_LAUNCH_TOO_LARGE, 721 TENSOR_MEMORY_LEAK, 800 NOT_PERMITTED,
    801 NOT_SUPPORTED, 802 SYSTEM_NOT_READY, 803 SYSTEM_DRIVER_MISMATCH,
    804 COMPAT_NOT_SUPPORTED_ON_DEVICE, 805 MPS_CONNECTION_FAILED, 806 MPS_RPC_FAILURE,
    807 MPS_SERVER_NOT_READY, 808 MPS_MAX_CLIENTS_REACHED, 809 MPS_MAX_CONNECTIONS_REACHED,
    810 MPS_CLIENT_TERMINATED, 811 CDP_NOT_SUPPORTED, 812 CDP_VERSION_MISMATCH,
    900 STREAM_CAPTURE_UNSUPPORTED, 901 STREAM_CAPTURE_INVALIDATED, 902 STREAM_CAPTURE_MERGE,
    903 STREAM_CAPTURE_UNMATCHED, 904 STREAM_CAPTURE_UNJOINED, 905 STREAM_CAPTURE_ISOLATION,
    906 STREAM_CAPTURE_IMPLICIT, 907 CAPTURED_EVENT, 908 STREAM_CAPTURE_WRONG_THREAD, 909 TIMEOUT,
    910 GRAPH_EXEC_UPDATE_FAILURE, 911 EXTERNAL_DEVICE, 912 INVALID_CLUSTER_SIZE,
    913 FUNCTION_NOT_LOADED, 914 INVALID_RESOURCE_TYPE, 915 INVALID_RESOURCE_CONFIGURATION,
    916 KEY_ROTATION, 917 STREAM_DETACHED, 918 GRAPH_RECAPTURE_FAILURE, 919 FABRIC_NOT_READY,
    999 UNKNOWN,
}

struct Wording {
    code: c_int,
    name: CString,
    description: CString,
}

static WORDINGS: LazyLock<Vec<Wording>> = LazyLock::new(|| {
    let text = |text: String| CString::new(text).expect("no name has a zero byte");
    let mut wordings = vec![Wording {
        code: 0,
        name: c"CUDA_SUCCESS".into(),
        description: c"no error".into(),
    }];
    for &(code, name) in ERRORS {
        let description = match code {
            INVALID_VALUE => "invalid argument".into(),
            NOT_SUPPORTED => "operation not supported by gpuferry's stand-in".into(),
            _ => name.to_lowercase().replace('_', " "),
        };
        let name = text(format!("CUDA_ERROR_{name}"));
        wordings.push(Wording {
            code,
            name,
            description: text(description),
        });
    }
    wordings
});

/// # Safety
/// `out` may be written.
unsafe fn write(code: c_int, out: *mut *const c_char, part: fn(&Wording) -> &CStr) -> Status {
    let text = WORDINGS
        .iter()
        .find(|wording| wording.code == code)
        .map(part);
    // SAFETY: as the caller promises.
    unsafe { *out = text.map_or(std::ptr::null(), CStr::as_ptr) };
    text.map(drop).ok_or(INVALID_VALUE)
}

exports! {
    fn cuGetErrorName(code: c_int, out: *mut *const c_char) { write(code, out, |wording| &wording.name)? }
    fn cuGetErrorString(code: c_int, out: *mut *const c_char) { write(code, out, |wording| &wording.description)? }
}
