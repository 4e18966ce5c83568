//! Why the command failed.

use std::fmt::Display;

pub struct Failure {
    pub status: i32,
    pub message: String,
}

impl Failure {
    pub fn job(message: impl Display) -> Self {
        Self { status: 1, message: message.to_string() }
    }

    pub fn usage(message: impl Display) -> Self {
        Self { status: 2, message: message.to_string() }
    }
}
