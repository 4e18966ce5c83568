//! Each kernel's one argument. The kernels' test builds this file too.

use bytemuck::{Pod, Zeroable};

/// As many as fit in the 4 KiB that every driver allows for a kernel's arguments. Passing a list
/// that way leaves no table to upload or keep alive.
pub(crate) const MOVES_A_LAUNCH: usize = 504;
pub(crate) const PIECES_A_LAUNCH: usize = 200;
pub(crate) const DIMENSIONS: usize = 4;
pub(crate) const MOST_INPUTS: usize = 16;
/// The strided kernel cuts longer runs into segments of this many bytes.
pub(crate) const SEGMENT_BYTES: usize = 2048;

#[repr(C)]
pub(crate) struct BlockArguments {
    pub dst: u64,
    pub src: u64,
    pub block_bytes: u64,
    pub count: u64,
    /// The source's block number, then the destination's.
    pub moves: [[u32; 2]; MOVES_A_LAUNCH],
}

#[repr(C)]
pub(crate) struct PieceArguments {
    pub count: u64,
    pub dsts: [u64; PIECES_A_LAUNCH],
    pub srcs: [u64; PIECES_A_LAUNCH],
    pub sizes: [u32; PIECES_A_LAUNCH],
}

/// Runs of contiguous bytes, repeated over dimensions that go from the innermost out.
#[repr(C)]
pub(crate) struct StridedArguments {
    /// The addresses of the first run.
    pub dst: u64,
    pub src: u64,
    /// Which bytes to copy, with the runs laid end to end.
    pub start: u64,
    pub end: u64,
    pub run_bytes: u64,
    pub counts: [u64; DIMENSIONS],
    /// In bytes.
    pub dst_strides: [i64; DIMENSIONS],
    pub src_strides: [i64; DIMENSIONS],
    /// A power of two, up to 32.
    pub threads_a_segment: u64,
}

/// Where the reduce kernel adds the checksum of an input, or of its result.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Summed {
    /// The address of some tallies, and a bit for each that is added to.
    pub row: u64,
    pub peers: u64,
    /// Of the first byte.
    pub position: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ReduceArguments {
    pub dst: u64,
    /// Of each input.
    pub bytes: u64,
    /// A `Number` and a `Reduction`, cast to integers.
    pub number: u32,
    pub reduction: u32,
    pub count: u64,
    pub srcs: [u64; MOST_INPUTS],
    pub summed_inputs: [Summed; MOST_INPUTS],
    pub summed_result: Summed,
}

/// Takes rows of elements that lie apart to rows that lie end to end. Source and destination do not overlap.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ConvertArguments {
    pub dst: u64,
    pub src: u64,
    pub row_elements: u64,
    pub rows: u64,
    /// In bytes.
    pub src_pitch: u64,
    pub factor: u64,
    /// 0 for no factor, 1 if `factor` has the bits of an element of the source, and 2 if it has that element's address.
    pub factor_kind: u32,
    /// A `Number`, or after those E4M3 and E5M2. The two are the same, or an 8-bit float and `f32`.
    pub from: u32,
    pub to: u32,
    pub unused: u32,
}

const _: () = assert!(size_of::<BlockArguments>() <= 4096 && size_of::<PieceArguments>() <= 4096);
