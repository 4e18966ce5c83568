//! The built library, through NCCL's C API, on the stand-in. `.ci/nccl` has the tests that need NVIDIA's header or PyTorch.

mod bad_input;
mod collectives;
mod communicators;
mod cudarc_comm;
mod graphs;
mod handover;
mod messages;
#[allow(missing_docs)]
#[path = "../../../../tests/support/reductions.rs"]
pub mod reductions;
mod support;
