//! Schedules for ranks that run as kernels, which write to their peers and never read them.
//!
//! Every rank builds the whole schedule from the same table. As in a schedule among ranks, "GPU n" of a
//! shape is rank n. An operation takes chunk `c` in round `c + lag`, and what it writes to a channel is read one
//! round later.

mod algorithms;
mod cut;
mod estimate;
mod schedule;
mod table;

pub(crate) use algorithms::KernelAlgorithm;
pub(crate) use cut::{BYTES_A_BLOCK, Cut};
pub(crate) use estimate::should_take_turns;
pub(crate) use schedule::{KernelOperation, KernelSchedule, Place};
pub(crate) use table::{Channel, ChannelTable};
