//! What is known of each path. A path is probed before it carries a caller's bytes, and a request
//! whose paths have all passed is compiled once and cached.

mod access;
mod cache;
mod collapse;
mod inspect;
mod inspect_collective;
mod members;
mod prepare;
mod probe;
mod probe_layouts;
mod rival;
mod state;
mod verdicts;

pub(crate) use access::PairGuard;
pub(crate) use cache::Prepared;
pub(crate) use collapse::{Load, TimedCopy};
pub(crate) use probe::SMALLEST_TIMED;
pub(crate) use probe_layouts::TINY;
pub(crate) use rival::ROUNDS;
pub(crate) use state::Router;
