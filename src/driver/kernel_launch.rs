//! One launch of a kernel: its arguments, and how many thread blocks it takes.

use super::checksum_arguments::{CHECKSUM_THREADS, ChecksumArguments};
use super::kernel_arguments::{
    BlockArguments, ConvertArguments, MOVES_A_LAUNCH, PieceArguments, ReduceArguments,
    SEGMENT_BYTES, StridedArguments,
};
use super::rank_program::{RANK_THREADS, RankProgram};

const THREADS: u32 = 256;
/// Enough to fill the largest GPU. The strided, reduce and convert kernels' threads loop over what is left.
const MOST_THREAD_BLOCKS: u64 = 1024;

#[derive(Clone, Copy)]
pub(crate) enum Launch<'a> {
    Blocks(&'a BlockArguments),
    Pieces(&'a PieceArguments),
    Strided(&'a StridedArguments),
    Reduce(&'a ReduceArguments),
    Checksum(&'a ChecksumArguments),
    Convert(&'a ConvertArguments),
    /// With its number of blocks.
    Rank(&'a RankProgram, u32),
}

impl Launch<'_> {
    /// Of each block.
    pub fn threads(self) -> u32 {
        match self {
            Self::Rank(..) => RANK_THREADS,
            Self::Checksum(_) => CHECKSUM_THREADS,
            _ => THREADS,
        }
    }

    pub fn thread_blocks(self) -> u32 {
        match self {
            Self::Rank(_, blocks) => blocks,
            Self::Checksum(arguments) => arguments.thread_blocks(),
            Self::Blocks(arguments) => arguments.count as u32,
            Self::Pieces(arguments) => arguments.count as u32,
            Self::Reduce(arguments) => {
                let threads = arguments.bytes.div_ceil(16);
                threads.div_ceil(THREADS.into()).min(MOST_THREAD_BLOCKS) as u32
            }
            Self::Convert(arguments) => {
                let blocks = arguments.row_elements.div_ceil(THREADS.into());
                blocks.min(MOST_THREAD_BLOCKS) as u32
            }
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
