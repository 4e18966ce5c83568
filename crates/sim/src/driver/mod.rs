//! The simulated CUDA, NCCL, NVML and sysfs, call for call.
//!
//! Handles are plain numbers, and errors are the real libraries' codes.

#![allow(missing_docs)]

mod aliases;
mod arithmetic;
mod capture;
mod checksum;
mod checksum_kernel;
mod codes;
mod contexts;
mod convert;
mod copies;
mod effects;
mod entry;
mod graphs;
mod handles;
mod hosts;
mod kernels;
mod memory;
mod modules;
mod nccl;
mod nccl_launch;
pub(crate) mod nvml;
mod pointers;
mod pools;
mod rank;
mod rank_kernel;
mod recordings;
mod reduce;
mod remote;
mod resources;
mod state;
mod streams;
mod sysfs;
mod traffic;
mod virtual_memory;
mod waiting;
mod wire;

pub use arithmetic::Reduce;
pub use capture::CaptureFacts;
pub use checksum_kernel::Checksums;
pub use codes::Status;
pub use convert::Convert;
pub use copies::Rectangle;
pub use entry::Driver;
pub use kernels::{CopyKernel, StridedCopy};
pub use pointers::{PointerFacts, PointerKind};
pub use rank_kernel::RankProgram;
pub use recordings::CaptureMode;
pub use streams::StreamFacts;
