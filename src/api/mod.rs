//! The handle that callers hold, and what its calls return. Input is validated here, once.

mod buffers;
mod builder;
mod copies;
mod ferry;
mod group;
mod host;
mod receipt;
mod transfer;

pub use builder::Builder;
pub use ferry::{Ferry, Stats};
pub use group::{Group, Ticket};
pub use receipt::Receipt;
pub use transfer::{StartError, Transfer};
