//! What a program that runs on the stand-in can ask of it.

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;
use std::time::Duration;

/// Totals since the program started, and what it holds.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Counts {
    /// Calls into the stand-in. Exact only while one thread makes them.
    pub calls: u64,
    /// Events created.
    pub events_created: u64,
    /// Bytes queued to cross an NVLink.
    pub nvlink_bytes: u64,
    /// Device memory allocated now.
    pub device_bytes: u64,
}

/// A function of the loaded copy, and not of the one that is linked into this program.
///
/// # Safety
/// `F` is its type.
unsafe fn loaded<F: Copy>(name: &str) -> F {
    // SAFETY: the library has no initialisers, and is never closed.
    unsafe {
        let library = std::mem::ManuallyDrop::new(
            libloading::Library::new("libcuda.so.1").expect("the stand-in is installed"),
        );
        *library.get(name).expect("libcuda is the stand-in")
    }
}

/// The simulator's hazards so far, a line each.
pub fn hazards() -> String {
    let mut text = vec![0u8; 1 << 16];
    // SAFETY: that is its type, and the buffer is as long as it is told.
    unsafe {
        loaded::<unsafe extern "C" fn(*mut c_char, usize) -> c_int>("gpuferry_standin_hazards")(
            text.as_mut_ptr().cast(),
            text.len(),
        )
    };
    CStr::from_bytes_until_nul(&text)
        .expect("it is terminated")
        .to_string_lossy()
        .into_owned()
}

/// Adds a fault, as `--fault` spells it.
///
/// # Panics
/// If it is misspelled.
pub fn inject(fault: &str) {
    let text = std::ffi::CString::new(fault).expect("it has no zero byte");
    // SAFETY: that is its type, and the text is terminated.
    let code = unsafe {
        loaded::<unsafe extern "C" fn(*const c_char) -> c_int>("gpuferry_standin_inject")(
            text.as_ptr(),
        )
    };
    assert_eq!(code, 0, "{fault} is not a fault");
}

/// Removes every fault, and lets hung work go on.
pub fn repair() {
    // SAFETY: that is its type.
    unsafe { loaded::<unsafe extern "C" fn() -> c_int>("gpuferry_standin_repair")() };
}

/// How long ago queued work last finished. It means something only with a real clock.
pub fn since_last_finish() -> Duration {
    // Looked up once, since the lookup would count as lateness.
    static ASK: OnceLock<unsafe extern "C" fn(*mut u64) -> c_int> = OnceLock::new();
    let mut nanoseconds = 0;
    // SAFETY: that is its type, and it writes one number.
    unsafe { ASK.get_or_init(|| loaded("gpuferry_standin_since_last_finish"))(&mut nanoseconds) };
    Duration::from_nanos(nanoseconds)
}

/// The counts so far.
pub fn counts() -> Counts {
    let mut counts = Counts {
        calls: 0,
        events_created: 0,
        nvlink_bytes: 0,
        device_bytes: 0,
    };
    // SAFETY: that is its type, with the four numbers named.
    unsafe {
        loaded::<unsafe extern "C" fn(*mut Counts) -> c_int>("gpuferry_standin_counts")(&mut counts)
    };
    counts
}

/// From now on the calls that queue or query work return at once, so that only the caller's own
/// time is left to measure. Set everything up first: probes need real bytes.
pub fn do_nothing(nothing: bool) {
    // SAFETY: that is its type.
    unsafe {
        loaded::<unsafe extern "C" fn(c_int) -> c_int>("gpuferry_standin_do_nothing")(
            nothing.into(),
        )
    };
}
