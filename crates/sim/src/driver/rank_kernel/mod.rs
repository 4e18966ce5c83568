//! gpuferry's rank kernel, which waits for other GPUs' kernels by polling counters in shared memory.
//!
//! The model keeps the kernel's own counters, in the program's memory, so ranks may be in different
//! processes. A launch's blocks go through each round together, which hides none of a round's latency.

mod counters;
mod launch;
mod program;
mod rounds;
mod transfers;
mod watch_list;

pub use program::RankProgram;
pub(super) use rounds::RankKernel;
