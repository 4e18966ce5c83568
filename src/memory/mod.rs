//! Buffers, views of them, the rings that copies pass through, and who is using what.

mod allocation;
mod blocks;
mod buffer;
mod interop;
pub(crate) mod pattern;
mod pinning;
mod region;
mod ring;
mod stream;
mod view;

pub(crate) use allocation::Allocation;
pub use blocks::BlockMap;
pub(crate) use blocks::{Layout, Span};
pub use buffer::{DeviceBuffer, PinnedBuffer};
pub(crate) use region::sealed::Within;
pub use region::{Destination, Source};
pub(crate) use region::{Lender, Region};
pub(crate) use ring::{Ring, RingPool};
pub(crate) use stream::CallerStream;
pub use stream::{AsStream, Stream};
pub use view::{View, ViewMut};
