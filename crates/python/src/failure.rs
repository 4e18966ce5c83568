//! Errors on their way to becoming exceptions. They can be made and passed on without the GIL.

use std::time::Duration;

use gpuferry::Error;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::held::release_due;
use crate::process::is_forked;

pub type Outcome<T> = Result<T, Failure>;

pub const MAY_STILL_LAND: &str = "a copy that hangs cannot be stopped, so if this call has pinned arrays, it may still write or read them later; do not use them again";

pub enum Failure {
    Library(Box<Error>),
    /// A timeout that has left a copy to or from the caller's pinned memory in flight.
    MayStillLand(Box<Error>),
    /// An `ArgumentError`.
    Argument(String),
    /// A `TimedOutError`.
    TimedOut(String),
    /// A plain `Error`.
    Other(String),
    Python(PyErr),
}

impl Failure {
    pub fn argument(message: impl Into<String>) -> Self {
        Self::Argument(message.into())
    }

    pub fn of_type(message: String) -> Self {
        Self::Python(PyTypeError::new_err(message))
    }

    pub fn of_thread(error: std::io::Error) -> Self {
        Self::Other(format!(
            "cannot start a thread ({error}); raise the limit on threads"
        ))
    }

    fn into_exception(self, py: Python) -> PyResult<PyErr> {
        let classes = py.import("gpuferry._errors")?;
        let of_library = |error: &Error, message: String| {
            let exception = classes.call_method1(class_of(error), (message,))?;
            exception.setattr("gpu", error.gpu())?;
            exception.setattr("rank", error.rank())?;
            exception.setattr("route", error.route().map(|route| route.name()))?;
            exception.setattr("is_retryable", error.is_retryable())?;
            exception.setattr("is_fatal", error.is_fatal())?;
            PyResult::Ok(exception)
        };
        let exception = match self {
            Self::Python(error) => return Ok(error),
            Self::Argument(message) => classes.call_method1("ArgumentError", (message,))?,
            Self::TimedOut(message) => classes.call_method1("TimedOutError", (message,))?,
            Self::Other(message) => classes.call_method1("Error", (message,))?,
            Self::Library(error) => of_library(&error, error.to_string())?,
            Self::MayStillLand(error) => of_library(&error, format!("{error}; {MAY_STILL_LAND}"))?,
        };
        Ok(PyErr::from_value(exception))
    }
}

fn class_of(error: &Error) -> &'static str {
    match error {
        Error::NoDriver { .. } => "NoDriverError",
        Error::OutOfMemory { .. } | Error::OutOfPinnedMemory { .. } => "OutOfMemoryError",
        Error::NoRoute { .. } => "NoRouteError",
        Error::Timeout { .. } => "TimedOutError",
        Error::Corrupted { .. } => "CorruptedError",
        Error::GroupEnded { .. } | Error::MemberLost { .. } => "GroupEndedError",
        Error::WaitCancelled { .. } => "CancelledError",
        Error::UnknownGpu { .. }
        | Error::LengthMismatch { .. }
        | Error::OutOfRange { .. }
        | Error::Overlap { .. }
        | Error::WrongInstance { .. }
        | Error::BadProfile { .. }
        | Error::Invalid { .. } => "ArgumentError",
        _ => "Error",
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Library(Box::new(error))
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        Python::attach(|py| {
            // The arrays of a refused call are let go before Python sees the exception.
            if !is_forked() {
                release_due(py);
            }
            failure.into_exception(py).unwrap_or_else(|error| error)
        })
    }
}

/// A forked child has neither CUDA nor the library's threads, and may have their locks held.
pub fn check_not_forked() -> Outcome<()> {
    if is_forked() {
        return Err(Failure::Other(
            "this process was forked from one that had used gpuferry, and CUDA does not survive a fork; use multiprocessing's \"spawn\" start method, or fork before making a Ferry".into(),
        ));
    }
    Ok(())
}

/// An ordinal or a size. A plain `usize` would raise `OverflowError` for a negative one.
#[derive(Clone, Copy)]
pub struct Count(pub usize);

impl FromPyObject<'_, '_> for Count {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match object.extract() {
            Ok(count) => Ok(Self(count)),
            Err(error) if error.is_instance_of::<PyTypeError>(object.py()) => Err(error),
            Err(_) => Err(PyValueError::new_err(
                "this number is negative or too large; ordinals and sizes count from 0",
            )),
        }
    }
}

/// Any time that is too long to hold is as good as for ever.
pub fn duration(seconds: f64) -> Outcome<Duration> {
    if seconds.is_nan() || seconds < 0.0 {
        return Err(Failure::argument(format!(
            "a timeout of {seconds} makes no sense; give seconds, from 0 up"
        )));
    }
    Ok(Duration::from_secs_f64(seconds.min(u32::MAX.into())))
}
