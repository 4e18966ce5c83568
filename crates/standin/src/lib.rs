//! One shared library that answers as `libcuda.so.1`, `libnccl.so.2` and `libnvidia-ml.so.1`, and
//! forwards to a simulated machine. Under three names it is still loaded once, so they share it.
//!
//! `gpuferry standin` puts it in front of any program. [`StandIn`] does so for gpuferry's own tests,
//! with a model that is stricter than CUDA. [`inside`] is the program's view of it.

mod cuda;
mod harness;
pub mod inside;
mod nccl;
mod nvml;
mod setup;

use std::ffi::{c_char, c_int};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use gpuferry_sim::Simulator;
use gpuferry_sim::raw::{Driver, Status};
pub use harness::StandIn;

static SIMULATOR: LazyLock<Simulator> = LazyLock::new(setup::start);

static DOES_NOTHING: AtomicBool = AtomicBool::new(false);
static CALLS: AtomicU64 = AtomicU64::new(0);
static EVENTS_CREATED: AtomicU64 = AtomicU64::new(0);

fn driver() -> &'static Driver {
    SIMULATOR.driver()
}

fn does_nothing() -> bool {
    DOES_NOTHING.load(Ordering::Relaxed)
}

/// Defines C functions that return a code. Each body may use `?` on a [`Status`].
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        /// # Safety
        /// As the vendor's header says of the function of this name.
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::redundant_closure_call, clippy::macro_metavars_in_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            // Not an atomic addition: this is only read by one thread's benchmark, which it would slow.
            $crate::CALLS.store($crate::CALLS.load(std::sync::atomic::Ordering::Relaxed) + 1, std::sync::atomic::Ordering::Relaxed);
            // SAFETY: the caller's pointers are as the header demands.
            let outcome: gpuferry_sim::raw::Status = (|| unsafe { $body; Ok(()) })();
            outcome.err().unwrap_or(0)
        }
    )*};
}
use exports;

/// # Safety
/// `out` has room for `len` bytes.
unsafe fn write_text(text: &str, out: *mut c_char, len: usize) -> Status {
    let kept = text.len().min(len.checked_sub(1).ok_or(1)?);
    // SAFETY: `kept` and the terminator fit.
    unsafe {
        out.cast::<u8>().copy_from_nonoverlapping(text.as_ptr(), kept);
        out.add(kept).write(0);
    }
    Ok(())
}

exports! {
    fn gpuferry_standin_do_nothing(nothing: c_int) {
        DOES_NOTHING.store(nothing != 0, Ordering::Relaxed)
    }
    fn gpuferry_standin_inject(fault: *const c_char) {
        SIMULATOR.inject(std::ffi::CStr::from_ptr(fault).to_string_lossy().parse().map_err(|_| 1)?)
    }
    fn gpuferry_standin_repair() { SIMULATOR.repair() }
    fn gpuferry_standin_since_last_finish(nanoseconds: *mut u64) { *nanoseconds = driver().since_last_finish().as_nanos() as u64 }
    fn gpuferry_standin_counts(out: *mut [u64; 4]) {
        let usage = SIMULATOR.usage();
        *out = [CALLS.load(Ordering::Relaxed), EVENTS_CREATED.load(Ordering::Relaxed), usage.nvlink_bytes, usage.device_bytes]
    }
    fn gpuferry_standin_hazards(out: *mut c_char, len: usize) {
        write_text(&SIMULATOR.hazards().iter().map(|hazard| format!("{hazard}\n")).collect::<String>(), out, len)?
    }
}
