//! Buffers, views of them, and memory and streams that are somebody else's.

mod buffer;
mod interop;
mod kernels;
mod raw;
mod region;
mod stream;
mod view;

pub use buffer::{DeviceBuffer, PinnedBuffer};
pub(crate) use interop::fenced_through;
pub(crate) use region::sealed::{self, Within};
pub(crate) use region::{Borrower, Region};
pub use region::{Destination, Source};
pub(crate) use stream::CallerStream;
pub use stream::{AsStream, Stream};
pub use view::{View, ViewMut};
