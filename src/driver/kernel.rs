//! The kernels, as the driver needs them. Their source is in `kernels/`.

pub(crate) use super::kernel_arguments::{
    BlockArguments, DIMENSIONS, MOST_INPUTS, MOVES_A_LAUNCH, PIECES_A_LAUNCH, PieceArguments,
    ReduceArguments, SEGMENT_BYTES, StridedArguments,
};
use super::{Driver, KernelHandle, Status};
use crate::reduce::Operator;

const COPY_PTX: &str = concat!(include_str!(concat!(env!("OUT_DIR"), "/copy.ptx")), "\0");
const REDUCE_PTX: &str = concat!(include_str!(concat!(env!("OUT_DIR"), "/reduce.ptx")), "\0");
pub(crate) const THREADS: u32 = 256;
/// One thread block copies a piece, so longer ones are cut up.
pub(crate) const LONGEST_PIECE: usize = 32 << 10;
/// Enough to fill the largest GPU. The strided and reduce kernels' threads loop over what is left.
const MOST_THREAD_BLOCKS: u64 = 1024;

/// The copy kernels, as one context has loaded them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernels {
    pub blocks: KernelHandle,
    pub pieces: KernelHandle,
    pub strided: KernelHandle,
}

#[derive(Clone, Copy)]
pub(crate) enum Launch<'a> {
    Blocks(&'a BlockArguments),
    Pieces(&'a PieceArguments),
    Strided(&'a StridedArguments),
    Reduce(&'a ReduceArguments),
}

impl Kernels {
    pub fn load(driver: &dyn Driver) -> Status<Self> {
        let module = driver.load_module(COPY_PTX)?;
        Ok(Self {
            blocks: driver.find_kernel(module, c"gpuferry_copy_blocks")?,
            pieces: driver.find_kernel(module, c"gpuferry_copy_pieces")?,
            strided: driver.find_kernel(module, c"gpuferry_copy_strided")?,
        })
    }
}

/// It has a module of its own, so that a program that only copies does not wait for it to be compiled.
pub(crate) fn load_reduce_kernel(driver: &dyn Driver) -> Status<KernelHandle> {
    driver.find_kernel(driver.load_module(REDUCE_PTX)?, c"gpuferry_reduce")
}

impl Launch<'_> {
    pub fn thread_blocks(self) -> u32 {
        match self {
            Self::Blocks(arguments) => arguments.count as u32,
            Self::Pieces(arguments) => arguments.count as u32,
            Self::Reduce(arguments) => {
                let threads = arguments.bytes.div_ceil(16);
                threads.div_ceil(THREADS.into()).min(MOST_THREAD_BLOCKS) as u32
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

impl ReduceArguments {
    /// There are from 1 to [`MOST_INPUTS`] inputs.
    pub fn new(operator: Operator, inputs: &[u64], dst: u64, bytes: usize) -> Self {
        let mut srcs = [0; MOST_INPUTS];
        srcs[..inputs.len()].copy_from_slice(inputs);
        Self {
            dst,
            bytes: bytes as u64,
            number: operator.number as u32,
            reduction: operator.reduction as u32,
            count: inputs.len() as u64,
            srcs,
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
