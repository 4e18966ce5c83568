//! Takes a validated copy to its program, and queues that: at once, a window at a time, or into a graph.

mod background;
mod background_copy;
mod batch;
mod completion;
mod copy;
mod fill;
mod graphs;
mod host;
mod options;
mod own_ranks;
mod owned_job;
mod progress;
mod run;
mod runners;
mod start;
mod unreported;
mod waker;

pub(crate) use batch::Jobs;
pub(crate) use completion::Completion;
pub(crate) use copy::Engine;
pub(crate) use fill::fill_pinned;
pub(crate) use graphs::Recorded;
pub(crate) use host::Io;
pub(crate) use options::Options;
pub(crate) use unreported::Reporter;
pub(crate) use waker::Waiter;
