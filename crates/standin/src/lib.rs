//! One shared library that answers as `libcuda.so.1`, `libnccl.so.2` and `libnvidia-ml.so.1`, and
//! forwards to a simulated machine. Under three names it is still loaded once, so they share it.
//!
//! `gpuferry standin` puts it in front of any program. [`StandIn`] does so for gpuferry's own tests,
//! with a model that is stricter than CUDA. [`inside`] is the program's view of it.

mod control;
mod cuda;
mod export;
mod harness;
pub mod inside;
mod nccl;
mod nvml;
mod setup;

pub use harness::StandIn;
