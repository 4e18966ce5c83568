//! The block-copy kernel's one argument. The kernel's test builds this file too.

/// As many as fit in the 4 KiB that every driver allows for a kernel's arguments. Passing the
/// list that way leaves no table to upload or keep alive.
pub(crate) const MOVES_A_LAUNCH: usize = 504;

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
