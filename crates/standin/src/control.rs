//! The stand-in's own functions, which a test calls through [`crate::inside`].

use std::ffi::{c_char, c_int};
use std::sync::atomic::Ordering;

use crate::export::{CALLS, DOES_NOTHING, EVENTS_CREATED, SIMULATOR, driver, exports, write_text};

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
