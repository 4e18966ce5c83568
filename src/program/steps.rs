//! What a program is made of.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use crate::plan::collective::Schedule;
use crate::plan::path::{Buffer, Path, Role};
use crate::route::Priority;

/// Pipelines that run side by side, each on its own part of the bytes.
pub(crate) struct Program {
    pub pipelines: Vec<Pipeline>,
    pub priority: Priority,
}

/// The steps that take a chunk along a path, or through a collective.
pub(crate) struct Pipeline {
    pub moves: Moves,
    /// A hash of the path, or of a collective's GPUs, and of the priority. Pipelines with the same
    /// key reuse streams and rings.
    pub key: u64,
    /// One bit for each of its GPUs, modulo 64.
    pub gpu_bits: u64,
    /// Of the copy's bytes.
    pub fraction: f64,
    pub chunk_bytes: usize,
    /// The most of each ring to use.
    pub ring_limit: usize,
    /// At least one.
    pub streams: Vec<StreamUse>,
    pub stages: Vec<Stage>,
}

/// What the numbers in [`Step::Move`] stand for.
pub(crate) enum Moves {
    /// Each has the stage of its own number.
    Hops(Path),
    Operations(Arc<Schedule>),
}

#[derive(Clone, Copy)]
pub(crate) struct StreamUse {
    pub gpu: usize,
    pub role: Role,
    /// Tells it from the pipeline's other streams on that GPU.
    pub key: u64,
}

/// Steps that run in order, once for each chunk.
pub(crate) struct Stage {
    /// An index into the pipeline's streams. `None` if the CPU runs it.
    pub stream: Option<usize>,
    pub lag: Lag,
    /// The caller's buffers that it touches, and for a path the ring that it fills.
    pub buffers: SmallVec<[Buffer; 2]>,
    /// No other stage comes after it, so the pipeline is over when all such stages are.
    pub is_last: bool,
    /// Whether another stage waits for its event: to carry its chunk on, or to fill a slot that it has read.
    pub is_awaited: bool,
    pub frees_a_slot: bool,
    pub steps: Vec<Step>,
}

/// How many rounds after the first stage a stage takes the same chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lag {
    Rounds(usize),
    /// The CPU empties a ring as late as it can, so that the GPU has the other slots to fill.
    AllOtherSlots,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    /// Waits for other copies and kernels that use the stage's buffers.
    WaitForEarlierUsers,
    /// Waits until this stage is done with the chunk.
    WaitForChunk { stage: usize },
    /// Waits until this stage has read the earlier chunk that is in the slot.
    WaitForSlot { stage: usize },
    /// Launches an empty kernel, if the chunk would otherwise keep the stream copying for longer
    /// than `every`. A copy engine stays with a stream while that has copies ready, and this lets
    /// it serve an urgent stream.
    Yield {
        every: Duration,
        seconds_per_byte: f64,
    },
    /// Makes this hop, or runs this operation.
    Move(usize),
    /// Runs all of a collective's operations that are the CPU's, at once.
    ReduceOnCpu,
    /// Records the event that later steps wait for. A last stage's is needed only for a slot that
    /// is used again, or for the last chunk.
    Record,
}

impl Pipeline {
    /// `None` for a collective.
    #[inline]
    pub fn path(&self) -> Option<&Path> {
        match &self.moves {
            Moves::Hops(path) => Some(path),
            Moves::Operations(_) => None,
        }
    }

    /// All whose hops it takes.
    #[inline]
    pub fn paths(&self) -> &[Path] {
        match &self.moves {
            Moves::Hops(path) => std::slice::from_ref(path),
            Moves::Operations(schedule) => &schedule.paths,
        }
    }
}
