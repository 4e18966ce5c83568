//! Binds a program's numbers to real streams, rings and buffers, and queues its steps.

mod capture;
mod cursor;
mod job;
mod moves;
mod ordering;
mod parts;
mod scattered;
mod submitter;

pub(crate) use capture::{CapturedStreams, Recording};
pub(crate) use cursor::Cursor;
pub(crate) use job::{Job, Moment, Tracer, Window};
pub(crate) use ordering::Buffers;
pub(crate) use parts::{Part, Parts};
pub(crate) use submitter::{Executable, MOST_JOBS_AT_ONCE, Submitter};
