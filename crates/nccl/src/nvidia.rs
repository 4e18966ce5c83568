//! Passes calls on to NVIDIA's library.

use std::sync::atomic::{AtomicBool, Ordering};

static SERVES_A_COMMUNICATOR: AtomicBool = AtomicBool::new(false);

/// Whether a communicator has ever been handed over.
pub fn serves_a_communicator() -> bool {
    SERVES_A_COMMUNICATOR.load(Ordering::Acquire)
}

pub fn note_handover() {
    SERVES_A_COMMUNICATOR.store(true, Ordering::Release);
}

/// NVIDIA's function of this name, which is looked up once. By default it returns an `ncclResult_t`.
macro_rules! function {
    ($name:ident($($type:ty),*)) => {
        $crate::nvidia::function!($name($($type),*) -> std::ffi::c_int)
    };
    ($name:ident($($type:ty),*) -> $result:ty) => {{
        type Function = unsafe extern "C" fn($($type),*) -> $result;
        static FOUND: std::sync::LazyLock<gpuferry::Result<Function>> = std::sync::LazyLock::new(|| {
            let address = gpuferry::nccl::nvidia_function(stringify!($name))?;
            // SAFETY: the signature is that of NCCL's header.
            Ok(unsafe { std::mem::transmute::<*const std::ffi::c_void, Function>(address) })
        });
        FOUND.as_ref().map_err(|error| $crate::failure::Failure::usage(error))
    }};
}

/// Calls NVIDIA's function of this name, as part of this thread's open group. It is unsafe, as that function is.
macro_rules! forward {
    ($name:ident($($argument:ident: $type:ty),*)) => {{
        let function = $crate::nvidia::function!($name($($type),*))?;
        $crate::grouping::open_in_nvidias_library()?;
        $crate::failure::Failure::unless_success(function($($argument),*))
    }};
}

pub(crate) use {forward, function};
