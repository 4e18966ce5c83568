//! What it takes to stand in NCCL's place, as `libgpuferry_nccl.so` does: putting that library in front of a program, and
//! handing ranks over to NVIDIA's. The calls themselves are [`Group::run_raw`](crate::Group::run_raw)'s.

mod handover;
mod preload;

pub use handover::{Handover, Library, choose_library, nvidia_function};
pub use preload::{LIBRARY_FILE, preload};
