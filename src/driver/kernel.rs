//! The kernels, as the driver needs them. Their source is in `kernels/`.

pub(crate) use super::kernel_arguments::{
    BlockArguments, ConvertArguments, DIMENSIONS, MOST_INPUTS, MOVES_A_LAUNCH, PIECES_A_LAUNCH,
    PieceArguments, ReduceArguments, SEGMENT_BYTES, StridedArguments, Summed,
};
pub(crate) use super::kernel_launch::{Launch, NO_WORK};
use super::{Driver, KernelHandle, Status};
use crate::reduce::Operator;

const CHECKSUM_PTX: &str = concat!(
    include_str!(concat!(env!("OUT_DIR"), "/checksum.ptx")),
    "\0"
);
const CONVERT_PTX: &str = concat!(include_str!(concat!(env!("OUT_DIR"), "/convert.ptx")), "\0");
const COPY_PTX: &str = concat!(include_str!(concat!(env!("OUT_DIR"), "/copy.ptx")), "\0");
const RANK_PTX: &str = concat!(include_str!(concat!(env!("OUT_DIR"), "/rank.ptx")), "\0");
const REDUCE_PTX: &str = concat!(include_str!(concat!(env!("OUT_DIR"), "/reduce.ptx")), "\0");
/// One thread block copies a piece, so longer ones are cut up.
pub(crate) const LONGEST_PIECE: usize = 32 << 10;

/// The copy kernels, as one context has loaded them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernels {
    pub blocks: KernelHandle,
    pub pieces: KernelHandle,
    pub strided: KernelHandle,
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

pub(crate) fn load_rank_kernel(driver: &dyn Driver) -> Status<KernelHandle> {
    driver.find_kernel(driver.load_module(RANK_PTX)?, c"gpuferry_rank")
}

pub(crate) fn load_checksum_kernel(driver: &dyn Driver) -> Status<KernelHandle> {
    driver.find_kernel(driver.load_module(CHECKSUM_PTX)?, c"gpuferry_checksum")
}

pub(crate) fn load_convert_kernel(driver: &dyn Driver) -> Status<KernelHandle> {
    driver.find_kernel(driver.load_module(CONVERT_PTX)?, c"gpuferry_convert")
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
            summed_inputs: Default::default(),
            summed_result: Summed::default(),
        }
    }
}
