//! Where a copy's bytes lie in its buffers.

mod blocks;
mod footprint;
mod spans;

pub use blocks::BlockMap;
pub(crate) use blocks::Side;
pub(crate) use footprint::Footprint;
pub(crate) use spans::{Layout, Span};
