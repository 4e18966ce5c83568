//! The driver's objects, owned: contexts, streams, events, graphs and communicators, and the threads that
//! call the driver for us.

mod addresses;
pub(crate) mod cancellation;
mod carrier;
mod communicator;
mod comparisons;
mod context;
mod event;
mod failure_word;
mod fence;
mod gpus;
mod graph;
mod launches;
mod queue;
mod rank_status;
mod reservation;
mod stopwatch;
mod stream;
mod stream_lending;
mod stream_pool;
mod stream_table;
mod threads;

pub(crate) use carrier::{Carrier, Carriers};
pub(crate) use communicator::{Communicator, OLDEST_NCCL};
pub(crate) use comparisons::{
    Blame, Comparisons, LaunchComparisons, LedgerOnHost, LedgerView, bad_links,
};
pub(crate) use context::Context;
pub(crate) use event::Event;
pub(crate) use failure_word::{FailureCount, FailureWord};
pub(crate) use fence::{Fence, SlowStreams};
pub(crate) use gpus::{Gpus, SLOWEST_SETUP};
pub(crate) use graph::Graph;
pub(crate) use launches::{Launches, Moment};
pub(crate) use queue::{Device, OwnedStream, Queue};
pub(crate) use rank_status::{Explain, RankStatus};
pub(crate) use reservation::Reservation;
pub(crate) use stopwatch::{PendingTime, Stopwatch};
pub(crate) use stream::new_stream_id;
pub(crate) use stream_table::{MOST_HUNG_PROBES, StreamPurpose};
pub(crate) use threads::{Worker, spawn, spawn_on_a_timer, with_deadline};
