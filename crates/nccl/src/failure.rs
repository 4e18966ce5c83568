//! NCCL's result codes, and the last error's message.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::fmt::Display;
use std::sync::atomic::Ordering;

use gpuferry::Error;
use parking_lot::Mutex;

use crate::communicator::Handle;
use crate::export::with_its_twin;
use crate::nvidia;
use crate::settings::DISTRUSTS_PEER_LINKS;

// cudarc reads a result as an enum that ends at 7, so no later code is ever given.
pub const SUCCESS: c_int = 0;
pub const UNHANDLED_CUDA_ERROR: c_int = 1;
pub const SYSTEM_ERROR: c_int = 2;
pub const INTERNAL_ERROR: c_int = 3;
pub const INVALID_ARGUMENT: c_int = 4;
pub const INVALID_USAGE: c_int = 5;
pub const REMOTE_ERROR: c_int = 6;
pub const IN_PROGRESS: c_int = 7;

pub type Result<T = ()> = std::result::Result<T, Failure>;

/// For the whole process, as in NCCL. It is empty if the latest error was NVIDIA's.
static LAST_ERROR: Mutex<String> = Mutex::new(String::new());

/// Any result but success.
#[derive(Clone)]
pub struct Failure {
    pub code: c_int,
    /// `None` for a result of NVIDIA's, and for work that is still in progress.
    pub message: Option<String>,
}

impl Failure {
    pub fn new(code: c_int, message: impl Display) -> Self {
        let message = Some(message.to_string());
        Self { code, message }
    }

    pub fn argument(message: impl Display) -> Self {
        Self::new(INVALID_ARGUMENT, message)
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new(INVALID_USAGE, message)
    }

    /// Passes a code on as it is.
    pub fn unless_success(code: c_int) -> Result {
        match code {
            SUCCESS => Ok(()),
            _ => Err(Self {
                code,
                message: None,
            }),
        }
    }

    /// Makes it the last error. It is logged too, since many clients never ask for that.
    pub fn report(&self, function: &str) {
        if self.code == IN_PROGRESS {
            return;
        }
        let text = (self.message.as_ref()).map(|message| format!("{function}: {message}"));
        let text = text.unwrap_or_default();
        // A watchdog meets the same failure at every poll.
        if std::mem::replace(&mut *LAST_ERROR.lock(), text.clone()) != text && !text.is_empty() {
            crate::settings::start_logging();
            tracing::error!("{text}");
        }
    }
}

fn code_of(error: &Error) -> c_int {
    match error {
        Error::GroupEnded { cause, .. } | Error::Unreported { cause, .. } => match code_of(cause) {
            INVALID_ARGUMENT => INVALID_USAGE,
            code => code,
        },
        _ if error.rank().is_some() => REMOTE_ERROR,
        Error::Invalid { .. }
        | Error::LengthMismatch { .. }
        | Error::Overlap { .. }
        | Error::UnknownGpu { .. } => INVALID_ARGUMENT,
        Error::Capturing { .. } | Error::CallCancelled { .. } => INVALID_USAGE,
        Error::Cuda { .. } | Error::NoDriver { .. } | Error::OutOfMemory { .. } => {
            UNHANDLED_CUDA_ERROR
        }
        _ => SYSTEM_ERROR,
    }
}

fn is_of_wrong_bytes(error: &Error) -> bool {
    match error {
        Error::GroupEnded { cause, .. } | Error::Unreported { cause, .. } => {
            is_of_wrong_bytes(cause)
        }
        _ => matches!(error, Error::Corrupted { .. }),
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        DISTRUSTS_PEER_LINKS.fetch_or(is_of_wrong_bytes(&error), Ordering::Relaxed);
        Self::new(code_of(&error), error)
    }
}

with_its_twin! {
    fn ncclGetErrorString(code: c_int) -> *const c_char {
        let text = match code {
            SUCCESS => c"no error",
            UNHANDLED_CUDA_ERROR => c"a CUDA call has failed",
            SYSTEM_ERROR => c"the system or a link has failed",
            INTERNAL_ERROR => c"internal error",
            INVALID_ARGUMENT => c"invalid argument",
            INVALID_USAGE => c"invalid usage",
            REMOTE_ERROR => c"another rank has died, left or failed",
            IN_PROGRESS => c"the operation is in progress",
            8 => c"the operation has timed out",
            _ => c"unknown result code",
        };
        text.as_ptr()
    }
}

thread_local! {
    /// What this thread was last given, which no other thread's error may overwrite.
    static GIVEN: RefCell<CString> = RefCell::default();
}

with_its_twin! {
    fn ncclGetLastError(_unused: Handle) -> *const c_char {
        let text = LAST_ERROR.lock().replace('\0', "");
        if text.is_empty() && nvidia::serves_a_communicator() {
            let theirs = nvidia::function!(ncclGetLastError(Handle) -> *const c_char);
            return theirs.map_or(c"".as_ptr(), |theirs| theirs(Handle::NULL));
        }
        let keep = |given: &RefCell<CString>| {
            let mut given = given.borrow_mut();
            if given.as_bytes() != text.as_bytes() {
                *given = CString::new(text).unwrap_or_default();
            }
            given.as_ptr()
        };
        GIVEN.try_with(keep).unwrap_or(c"".as_ptr())
    }
}
