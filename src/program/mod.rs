//! Pure: schedules become steps over numbered streams, events and slots.
//!
//! A program holds no address and no handle, so it can be cached, printed and checked without a
//! GPU. It describes one chunk's steps, which are repeated for every chunk.

#[cfg(all(test, feature = "sim"))]
mod check;
mod chunking;
mod compile;
mod crossings;
mod print;
mod rank_stages;
mod steps;

pub(crate) use chunking::{Chunking, RingDemand, capacity_of_each};
pub(crate) use crossings::{Crossings, Member, SummedOperation, Tally};
pub(crate) use print::print_steps;
pub(crate) use rank_stages::{MOST_COUNTERS, OwnStage, RankStages};
pub(crate) use steps::{Pipeline, Program, Stage, Step};
