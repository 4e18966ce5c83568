//! Takes a validated copy to its program, and queues that: at once, or a window at a time.

mod background;
mod background_copy;
mod completion;
mod copy;
mod cpu_copy;
mod fill;
mod host;
mod options;
mod waker;
mod windows;

pub(crate) use completion::Completion;
pub(crate) use copy::Engine;
pub(crate) use host::Host;
pub(crate) use options::Options;
pub(crate) use waker::Waiter;
