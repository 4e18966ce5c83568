//! The block-copy kernel, as the driver needs it. `kernels/copy_blocks.cu` is its source.

use std::ffi::CStr;

pub(crate) use super::kernel_arguments::{KernelArguments, MOVES_A_LAUNCH};

pub(crate) const PTX: &str = concat!(
    include_str!(concat!(env!("OUT_DIR"), "/copy_blocks.ptx")),
    "\0"
);
pub(crate) const NAME: &CStr = c"gpuferry_copy_blocks";
pub(crate) const THREADS: u32 = 256;

/// One block of no bytes: a launch that touches no memory.
pub(crate) static NO_WORK: KernelArguments = KernelArguments {
    dst: 0,
    src: 0,
    block_bytes: 0,
    count: 1,
    moves: [[0; 2]; MOVES_A_LAUNCH],
};
