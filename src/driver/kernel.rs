//! The copy kernels, as the driver needs them. `kernels/copy.cu` is their source.

use std::ffi::CStr;

use super::KernelHandle;
pub(crate) use super::kernel_arguments::{
    BlockArguments, DIMENSIONS, MOVES_A_LAUNCH, PIECES_A_LAUNCH, PieceArguments, SEGMENT_BYTES,
    StridedArguments,
};

pub(crate) const PTX: &str = concat!(include_str!(concat!(env!("OUT_DIR"), "/copy.ptx")), "\0");
pub(crate) const THREADS: u32 = 256;
/// One thread block copies a piece, so longer ones are cut up.
pub(crate) const LONGEST_PIECE: usize = 32 << 10;
/// Enough to fill the largest GPU. The strided kernel's threads loop over what is left.
const MOST_THREAD_BLOCKS: u64 = 1024;

/// The kernels, as one context has loaded them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernels {
    blocks: KernelHandle,
    pieces: KernelHandle,
    strided: KernelHandle,
}

#[derive(Clone, Copy)]
pub(crate) enum Launch<'a> {
    Blocks(&'a BlockArguments),
    Pieces(&'a PieceArguments),
    Strided(&'a StridedArguments),
}

impl Kernels {
    pub fn find<E>(find: impl Fn(&CStr) -> Result<KernelHandle, E>) -> Result<Self, E> {
        Ok(Self {
            blocks: find(c"gpuferry_copy_blocks")?,
            pieces: find(c"gpuferry_copy_pieces")?,
            strided: find(c"gpuferry_copy_strided")?,
        })
    }

    pub fn handle_for(&self, launch: Launch) -> KernelHandle {
        match launch {
            Launch::Blocks(_) => self.blocks,
            Launch::Pieces(_) => self.pieces,
            Launch::Strided(_) => self.strided,
        }
    }
}

impl Launch<'_> {
    pub fn thread_blocks(self) -> u32 {
        match self {
            Self::Blocks(arguments) => arguments.count as u32,
            Self::Pieces(arguments) => arguments.count as u32,
            Self::Strided(arguments) => {
                let segment_bytes = arguments.run_bytes.min(SEGMENT_BYTES as u64);
                let segments = (arguments.end - arguments.start).div_ceil(segment_bytes);
                let threads = segments * arguments.threads_a_segment;
                threads.div_ceil(THREADS.into()).min(MOST_THREAD_BLOCKS) as u32
            }
        }
    }
}

/// One block of no bytes: a launch that touches no memory.
pub(crate) static NO_WORK: Launch = Launch::Blocks(&BlockArguments {
    dst: 0,
    src: 0,
    block_bytes: 0,
    count: 1,
    moves: [[0; 2]; MOVES_A_LAUNCH],
});
