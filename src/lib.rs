//! Moves data between GPUs by the fastest route that it has seen deliver the right bytes.
//!
//! ```
//! use gpuferry::Ferry;
//! use gpuferry::sim::{Machine, Simulator};
//!
//! // On real GPUs this is `Ferry::new()?`.
//! let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dual-socket-8x3090")?))?;
//! let numbers: Vec<u32> = (0..1 << 20).collect();
//! let (mut src, mut dst) = (ferry.alloc(7, numbers.len())?, ferry.alloc(0, numbers.len())?);
//! ferry.upload(&numbers, &mut src)?;
//! let receipt = ferry.copy(&src, &mut dst)?; // returns once the work is queued
//! assert_eq!(receipt.route(), Some(gpuferry::Route::Staged));
//! assert_eq!(ferry.to_vec(&dst)?, numbers); // ordered after the copy
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | copy between gpuferry's buffers, or cudarc's slices and views | [`Ferry::copy`] |
//! | overlap a copy with kernels, or await it | [`Ferry::start`] |
//! | cancel a copy | [`Transfer::cancel`] |
//! | let a copy overtake others, or give way | [`Ferry::with_priority`] |
//! | set up ahead of time for a server's load | [`Ferry::prepare`], [`Ferry::with_concurrency`] |
//! | order copies with streams of your own | [`Ferry::with_stream`], [`Ferry::adopt_stream`] |
//! | copy memory that something else allocated | [`Ferry::adopt`], [`Ferry::adopt_pinned`], [`Ferry::pin`] |
//! | move many scattered blocks, or a strided view | [`Ferry::copy_blocks`], [`Ferry::copy_strided`] |
//! | move many buffers as one operation | [`Batch`], [`Ferry::copy_many`], [`Ferry::alloc_many_from`] |
//! | copy inside a CUDA graph | [`Ferry::with_stream`], [`Ferry::replay_batch`] |
//! | send one buffer to many GPUs | [`Ferry::broadcast`], [`Ferry::broadcast_from_host`] |
//! | all-reduce, all-gather and the like | [`Ferry::all_reduce`], [`Collective`] |
//! | read from, or write to, the host | [`Ferry::upload`], [`Ferry::download`], [`Ferry::upload_from`] |
//! | see or choose the route | [`Ferry::plan`], [`Ferry::with_route`], [`Ferry::with_via`] |
//! | send to another process or host, or all-reduce with it | [`Ferry::join_group`], [`Group`] |
//! | answer NCCL's C API | [`Group::run_raw`], [`nccl`] |
//! | give each process its GPU and cores | [`placement`] |
//! | check and measure a machine | [`diagnostics`] |
//! | test with no GPU, or with a broken one | `sim` |
//!
//! It runs on Linux, with a driver for CUDA 12.0 or later. CUDA, NCCL and NVML are loaded at run
//! time, so building needs none of them, and only CUDA is needed to run.
//!
//! # Features
//!
//! All but `cudarc-nccl` are on by default.
//!
//! - `cuda-auto` lets cudarc build with no toolkit. Without it, turn on one of cudarc's `cuda-*`
//!   version features; any version will do.
//! - `cudarc-nccl` turns on cudarc's `nccl` feature, and adds `Group::from_comm`, which forms a group
//!   of the ranks of a `Comm` of your own. Beside cudarc's `dynamic-linking`, that links libnccl.
//! - `nccl` allows the `nccl` route, and [`Group`]s that span hosts. It links nothing.
//! - `sim` adds the simulator.

mod api;
mod checksum;
mod device;
pub mod diagnostics;
mod driver;
mod engine;
mod error;
mod excerpt;
mod executor;
mod layout;
mod lifetime;
mod memory;
pub mod nccl;
mod pattern;
mod peers;
pub mod placement;
mod plan;
mod program;
mod reduce;
mod route;
mod router;
mod sync;
mod topology;

pub use api::{
    Batch, BufferKey, Builder, Canceller, Collective, Conversion, Factor, Ferry, Float8, Group,
    Incoming, IncomingFromAny, RawCall, RawOperation, Receipt, StartError, Stats, Ticket, Transfer,
    Watchdog,
};
pub use error::{Error, Result};
#[cfg(feature = "sim")]
pub use gpuferry_sim as sim;
pub use layout::{BlockMap, StridedMap};
pub use memory::{
    AsStream, Destination, DeviceBuffer, PinnedBuffer, Source, Stream, View, ViewMut,
};
pub use plan::{Plan, Profile};
pub use reduce::{Reducible, Reduction};
pub use route::{Place, Priority, Rejection, Route, Runner, Transport};
pub use topology::{Gpu, GpuUuid, Link, PciAddress, PcieLink, Topology};
pub use {bytemuck, cudarc, half};

/// Compiles the manual's snippets, and runs those that need no GPU.
#[cfg(all(doctest, feature = "sim"))]
mod manual {
    macro_rules! pages {
        ($($name:ident $path:literal)*) => {$(
            #[doc = include_str!($path)]
            mod $name {}
        )*};
    }
    pages! {
        readme "../README.md"
        batches "../docs/batches.md"
        collectives "../docs/collectives.md"
        groups "../docs/groups.md"
        guide "../docs/guide.md"
        machines "../docs/machines.md"
        ownership "../docs/ownership.md"
        processes "../docs/processes.md"
        routes "../docs/routes.md"
        servers "../docs/servers.md"
        simulator "../docs/simulator.md"
    }
}
