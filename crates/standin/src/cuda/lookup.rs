//! `cuGetProcAddress`, through which NVIDIA's own bindings find every function.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null_mut;

use gpuferry_sim::raw::Status;

use super::{NOT_SUPPORTED, require};
use crate::export::exports;

const FOUND: c_int = 0;
const SYMBOL_NOT_FOUND: c_int = 1;
const NOT_FOUND: i32 = 500;

/// The CUDA version from which a name means its `_v2`, for each name that the stand-in has in any
/// form. A caller must never be handed a function of another signature.
fn second_version_since(name: &str) -> Option<c_int> {
    Some(match name {
        "cuDeviceTotalMem" | "cuMemGetInfo" | "cuMemGetAddressRange" => 3020,
        "cuMemAlloc" | "cuMemFree" | "cuMemAllocHost" | "cuMemHostGetDevicePointer" => 3020,
        "cuMemcpyHtoD" | "cuMemcpyDtoH" | "cuMemcpyDtoD" => 3020,
        "cuMemcpyHtoDAsync" | "cuMemcpyDtoHAsync" | "cuMemcpyDtoDAsync" => 3020,
        "cuMemsetD8" | "cuMemsetD16" | "cuMemsetD32" | "cuMemcpy2D" | "cuMemcpy2DAsync" => 3020,
        "cuCtxDestroy" | "cuCtxPushCurrent" | "cuCtxPopCurrent" => 4000,
        "cuStreamDestroy" | "cuEventDestroy" => 4000,
        "cuMemHostRegister" => 6050,
        "cuStreamBeginCapture" => 10_010,
        "cuDevicePrimaryCtxRelease" => 11_000,
        "cuStreamGetCaptureInfo" => 11_030,
        "cuDeviceGetUuid" => 11_040,
        "cuGetProcAddress" => 12_000,
        "cuStreamGetCtx" => 12_050,
        "cuEventElapsedTime" => 12_080,
        "cuCtxGetDevice" | "cuCtxSynchronize" | "cuMemcpyBatchAsync" => 13_000,
        _ => return None,
    })
}

/// Stands for every function that is not modelled. A C caller cleans up its own arguments, so
/// their number does not matter.
extern "C" fn not_supported() -> c_int {
    NOT_SUPPORTED
}

/// Looks in this library, whatever name it was loaded under.
fn exported(symbol: &CStr) -> *mut c_void {
    // SAFETY: all zeros is a valid `Dl_info`, the library that is opened is this one, and closing
    // it only undoes that.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(not_supported as *const c_void, &mut info);
        let this = libc::dlopen(info.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if this.is_null() {
            return null_mut();
        }
        let function = libc::dlsym(this, symbol.as_ptr());
        libc::dlclose(this);
        function
    }
}

/// `None` for what cannot be one of the driver's names.
fn find(name: &CStr, version: c_int) -> Option<*mut c_void> {
    let name = name.to_str().ok()?;
    if !name
        .strip_prefix("cu")?
        .starts_with(|letter: char| letter.is_ascii_uppercase())
    {
        return None;
    }
    let is_second = second_version_since(name).is_some_and(|since| version >= since);
    let symbol = CString::new(if name == "cuStreamGetCaptureInfo" && version >= 12_030 {
        format!("{name}_v3")
    } else if is_second {
        format!("{name}_v2")
    } else {
        name.into()
    })
    .ok()?;
    let function = exported(&symbol);
    Some(if function.is_null() {
        not_supported as *mut c_void
    } else {
        function
    })
}

/// # Safety
/// `name` is null or terminated, and `out` is null or may be written.
unsafe fn write_address(
    name: *const c_char,
    out: *mut *mut c_void,
    version: c_int,
) -> Status<bool> {
    require(!name.is_null() && !out.is_null())?;
    // SAFETY: as the caller promises.
    unsafe {
        let function = find(CStr::from_ptr(name), version);
        *out = function.unwrap_or(null_mut());
        Ok(function.is_some())
    }
}

// The flag for per-thread default streams is ignored, so the null stream is always the legacy one.
exports! {
    fn cuGetProcAddress(name: *const c_char, out: *mut *mut c_void, version: c_int, _flags: u64) {
        if !write_address(name, out, version)? {
            return Err(NOT_FOUND);
        }
    }
    fn cuGetProcAddress_v2(name: *const c_char, out: *mut *mut c_void, version: c_int, _flags: u64, status: *mut c_int) {
        let is_found = write_address(name, out, version)?;
        if !status.is_null() {
            *status = if is_found { FOUND } else { SYMBOL_NOT_FOUND }
        }
    }
}
