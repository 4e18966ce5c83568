//! Why a command ends with a status other than zero.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io;

use gpuferry::Error;

pub struct Failure {
    pub status: u8,
    pub message: String,
    /// The command has printed its report, which already tells of it.
    pub is_reported: bool,
    /// A simulated machine would get round it.
    pub has_no_gpu: bool,
}

impl Failure {
    /// The job failed, or does not fit.
    pub fn job(message: impl Display) -> Self {
        Self {
            status: 1,
            message: message.to_string(),
            is_reported: false,
            has_no_gpu: false,
        }
    }

    /// Bad arguments, or a bad file.
    pub fn usage(message: impl Display) -> Self {
        Self {
            status: 2,
            ..Self::job(message)
        }
    }

    pub fn cannot_run(program: &OsStr, error: &io::Error) -> Self {
        Self::job(format_args!(
            "cannot run {program:?}: {error}; check its name, its permissions and PATH"
        ))
    }

    /// For the end of a command that has printed its report.
    pub fn unless(is_well: bool, message: impl Display) -> Result<(), Self> {
        if is_well {
            Ok(())
        } else {
            Err(Self {
                is_reported: true,
                ..Self::job(message)
            })
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::UnknownGpu { .. } | Error::Invalid { .. } | Error::BadProfile { .. } => {
                Self::usage(error)
            }
            Error::NoDriver { .. } => Self {
                has_no_gpu: true,
                ..Self::job(error)
            },
            _ => Self::job(error),
        }
    }
}
