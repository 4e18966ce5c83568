//! Binds a program's numbers to real streams, rings and buffers, and queues its steps.

mod cursor;
mod job;
mod moves;
mod ordering;
mod submitter;

pub(crate) use cursor::Cursor;
pub(crate) use job::{Job, Moment, Tracer, Window};
pub(crate) use ordering::Buffers;
pub(crate) use submitter::{Executable, Submitter};
