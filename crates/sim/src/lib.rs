//! A simulated multi-GPU machine, for testing code that uses `gpuferry` where there is no GPU.
//!
//! A [`Simulator`] moves real bytes, keeps a virtual clock, holds its caller to CUDA's rules, and
//! reports every unordered access, use after free and deadlock as a [`Hazard`]. A [`Fault`] makes
//! it misbehave as real machines do. Its figures are predictions, never measurements.
//!
//! ```
//! use gpuferry_sim::{Fault, Machine, Simulator, Target};
//!
//! let simulator = Simulator::new(&Machine::preset("2x3090-nvlink")?);
//! simulator.inject(Fault::drop(Target::Direct).between(0, 1));
//! // Hand it to `gpuferry::Ferry::simulated`, run the code under test, and then:
//! assert!(simulator.hazards().is_empty());
//! # Ok::<(), gpuferry_sim::MachineError>(())
//! ```

mod driver;
mod fault;
mod machine;
mod model;
mod options;
mod simulator;
mod standin;
mod usage;
mod visible;

pub use fault::{Call, Fault, MemoryKind, ParseFaultError, Part, Target};
pub use machine::{Hints, Machine, MachineError, PeerAccess};
pub use model::hazard::{Hazard, HazardKind};
pub use model::scheduler::Schedule;
pub use options::Options;
pub use simulator::Simulator;
pub use usage::Usage;

/// What `gpuferry` and its stand-in libraries are built on. Not a stable interface.
#[doc(hidden)]
pub mod raw {
    pub use crate::driver::nvml::{NvLinkEnd, NvmlDevice};
    pub use crate::driver::{
        CaptureFacts, CaptureMode, Checksums, Convert, CopyKernel, Driver, PointerFacts,
        PointerKind, RankProgram, Rectangle, Reduce, Status, StreamFacts, StridedCopy,
    };
    pub use crate::machine::model::Model;
    pub use crate::machine::wiring::{Gpu, Level, PciAddress, Pcie, Switch, Wiring};
    pub use crate::model::costs::MULTIPROCESSORS;
    pub use crate::standin::{STANDIN_FILE, STANDIN_NAMES, Variable};
}
