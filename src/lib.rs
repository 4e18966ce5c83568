//! Moves data between GPUs.

mod api;
pub mod diagnostics;
mod driver;
mod error;
mod exec;
mod memory;
pub mod placement;
mod plan;
mod runtime;
mod topology;

pub use api::{Builder, Ferry, Group, Receipt, StartError, Stats, Ticket, Transfer};
pub use cudarc;
pub use error::{Error, Result};
#[cfg(feature = "sim")]
pub use gpuferry_sim as sim;
pub use memory::{
    AsStream, BlockMap, Destination, DeviceBuffer, PinnedBuffer, Source, Stream, View, ViewMut,
};
pub use plan::{Place, Plan, Profile, Rejection, Route};
pub use topology::{Gpu, GpuUuid, Link, PciAddress, PcieLink, Topology};
