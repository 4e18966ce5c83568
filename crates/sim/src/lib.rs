//! A simulated multi-GPU machine.

mod machine;

pub use machine::{Hints, Machine, MachineError, PeerAccess};

/// What `gpuferry` and its stand-in libraries are built on. Not a stable interface.
#[doc(hidden)]
pub mod raw {
    pub use crate::machine::model::Model;
    pub use crate::machine::wiring::{Gpu, Level, PciAddress, Pcie, Switch, Wiring};
}
