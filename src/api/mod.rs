//! The handle that callers hold, and what its calls return. Input is validated here, once.

mod batch;
mod buffers;
mod builder;
mod collective;
mod copies;
mod ferry;
mod group;
mod host;
mod pinning;
mod receipt;
mod transfer;

pub use batch::{Batch, BufferKey};
pub use builder::Builder;
pub use collective::Collective;
pub use ferry::{Ferry, Stats};
pub(crate) use group::check_rank;
pub use group::{
    Canceller, Conversion, Factor, Float8, Group, Incoming, IncomingFromAny, RawCall, RawOperation,
    Ticket, Watchdog,
};
pub use receipt::Receipt;
pub use transfer::{StartError, Transfer};
