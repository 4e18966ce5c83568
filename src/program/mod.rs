//! Pure: a plan's paths become steps over numbered streams, events and ring slots.
//!
//! A program holds no address and no handle, so it can be cached, printed and checked without a
//! GPU. It describes one chunk's steps, which are repeated for every chunk.

#[cfg(all(test, feature = "sim"))]
mod check;
#[cfg(all(test, feature = "sim"))]
mod check_collective;
mod chunking;
mod compile;
mod compile_collective;
mod print;
mod steps;

pub(crate) use chunking::{Chunking, MOST_SLOTS};
pub(crate) use steps::{Moves, Pipeline, Program, Stage, Step};
