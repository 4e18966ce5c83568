//! Real candle on the stand-in, which `.ci/candle` sets up. It needs four GPUs.
//!
//! The stand-in fails the run on any race or use after free. candle's kernels do nothing there, so
//! the tests use only those of its calls that copy.

mod collectives;
mod gradients;
mod moves;
mod ordering;
mod support;
