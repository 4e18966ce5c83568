//! Moves data between GPUs.

mod driver;
mod error;
pub mod placement;
mod plan;
mod topology;

pub use error::{Error, Result};
#[cfg(feature = "sim")]
pub use gpuferry_sim as sim;
pub use topology::{Gpu, GpuUuid, Link, PciAddress, PcieLink, Topology};
