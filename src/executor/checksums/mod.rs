//! Sums a job's bytes at both ends of every crossing between GPUs, off the bytes' way, and has the GPUs compare the sums.
//!
//! ```text
//! source's GPU        sum the input, publish ───────────────────────────────┐
//! the copy            chunk ── chunk ── chunk ── chunk ──┬── chunk ──┐      │
//! destination's GPU                                      └ sum those ┴──────┴ sum the rest, compare, spoil if they differ
//! ```
//!
//! The job's fence follows the comparison. So does every later user of its buffers, who finds the right bytes or all ones.

mod alone;
mod comparison;
mod launches;
mod of_a_job;
mod on_the_way;
mod setup;
mod sums;

pub(super) use of_a_job::JobChecksums;
pub(super) use on_the_way::SummedChunk;
pub(crate) use setup::{Checked, Suspects};
