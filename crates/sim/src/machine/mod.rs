//! A machine's description: presets, readers and the machine file.

mod assumptions;
mod catalog;
mod cpu_list;
mod defaults;
mod description;
pub(crate) mod error;
mod file;
mod hints;
mod import;
mod level_names;
mod limits;
mod load;
pub(crate) mod model;
mod model_table;
mod presets;
pub(crate) mod wiring;

pub use description::Machine;
pub use error::MachineError;
pub use hints::{Hints, PeerAccess};
