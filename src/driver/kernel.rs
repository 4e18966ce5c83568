//! The block-copy kernel, as the driver needs it. `kernels/copy_blocks.cu` is its source.

use std::ffi::CStr;

pub(crate) const PTX: &str =
    concat!(include_str!(concat!(env!("OUT_DIR"), "/copy_blocks.ptx")), "\0");
pub(crate) const NAME: &CStr = c"gpuferry_copy_blocks";
pub(crate) const THREADS: u32 = 256;

/// As many as fit in the 4 KiB that every driver allows for a kernel's arguments. Passing the
/// list that way leaves no table to upload or keep alive.
pub(crate) const MOVES_A_LAUNCH: usize = 504;

/// The kernel's one argument.
#[repr(C)]
pub(crate) struct KernelArguments {
    pub dst: u64,
    pub src: u64,
    pub block_bytes: u64,
    pub count: u64,
    /// The source's block number, then the destination's.
    pub moves: [[u32; 2]; MOVES_A_LAUNCH],
}

const _: () = assert!(size_of::<KernelArguments>() <= 4096);
