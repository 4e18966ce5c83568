//! How a C function is defined, and what all of them share.

use std::ffi::c_char;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use gpuferry_sim::Simulator;
use gpuferry_sim::raw::{Driver, Status};

pub(crate) static SIMULATOR: LazyLock<Simulator> = LazyLock::new(crate::setup::start);

pub(crate) static DOES_NOTHING: AtomicBool = AtomicBool::new(false);
pub(crate) static CALLS: AtomicU64 = AtomicU64::new(0);
pub(crate) static EVENTS_CREATED: AtomicU64 = AtomicU64::new(0);

pub(crate) fn driver() -> &'static Driver {
    SIMULATOR.driver()
}

pub(crate) fn does_nothing() -> bool {
    DOES_NOTHING.load(Ordering::Relaxed)
}

/// Concurrent calls may go uncounted. An atomic addition would slow the benchmark that reads this.
pub(crate) fn count_call() {
    CALLS.store(CALLS.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
}

/// Defines C functions that return a code. Each body may use `?` on a [`Status`].
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        /// # Safety
        /// As the vendor's header says of the function of this name.
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::redundant_closure_call, clippy::macro_metavars_in_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            $crate::export::count_call();
            // SAFETY: the caller's pointers are as the header demands.
            let outcome: gpuferry_sim::raw::Status = (|| unsafe { $body; Ok(()) })();
            outcome.err().unwrap_or(0)
        }
    )*};
}
pub(crate) use exports;

/// # Safety
/// `out` has room for `len` bytes.
pub(crate) unsafe fn write_text(text: &str, out: *mut c_char, len: usize) -> Status {
    let kept = text.len().min(len.checked_sub(1).ok_or(1)?);
    // SAFETY: `kept` and the terminator fit.
    unsafe {
        out.cast::<u8>()
            .copy_from_nonoverlapping(text.as_ptr(), kept);
        out.add(kept).write(0);
    }
    Ok(())
}
