//! What a program is made of.

use std::time::Duration;

use crate::plan::path::{Hop, Path};
use crate::route::Priority;

/// Pipelines that run side by side, each on its own part of the bytes.
pub(crate) struct Program {
    pub pipelines: Vec<Pipeline>,
    pub priority: Priority,
}

/// One path, and the steps that take a chunk along it.
pub(crate) struct Pipeline {
    pub path: Path,
    /// A hash of the path and the priority. Copies with the same key reuse streams and rings.
    pub key: u64,
    /// One bit for each of the path's GPUs, modulo 64.
    pub gpu_bits: u64,
    /// Of the copy's bytes.
    pub fraction: f64,
    pub chunk_bytes: usize,
    /// The most of each ring to use.
    pub ring_limit: usize,
    /// One for each of the path's hops.
    pub stages: Vec<Stage>,
}

/// The steps of one hop. They run in order, on a stream of the stage's own or on the CPU.
pub(crate) struct Stage {
    pub hop: Hop,
    /// What its stream is for. `None` if the CPU runs it.
    pub role: Option<Role>,
    /// No other stage carries its bytes further, so the copy is over when all such stages are.
    pub is_last: bool,
    pub steps: Vec<Step>,
}

/// Which of a GPU's copy engines a stream keeps busy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    ToHost,
    FromHost,
    ToPeer,
    Local,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    /// Waits for other copies and kernels that use the stage's buffers.
    WaitForEarlierUsers,
    /// Waits until this stage has brought the chunk.
    WaitForChunk {
        stage: usize,
    },
    /// Waits until this stage has read the earlier chunk that is in the slot.
    WaitForSlot {
        stage: usize,
    },
    /// Launches an empty kernel, if the chunk would otherwise keep the stream copying for longer
    /// than `every`. A copy engine stays with a stream while that has copies ready, and this lets
    /// it serve an urgent stream.
    Yield {
        every: Duration,
        seconds_per_byte: f64,
    },
    Move,
    /// Records the event that later steps wait for. A last stage's is needed only for a slot that
    /// is used again, or for the last chunk.
    Record,
}
