//! How a pipeline repeats over a copy of a given size.

use std::ops::Range;

use super::steps::{Lag, Pipeline, Program, Stage};
use crate::plan::path::FEWEST_SLOTS;

/// The most chunks that a pipeline has under way, and so the most slots that a ring is cut into.
pub(crate) const MOST_SLOTS: usize = 8;

/// One pipeline's bytes, cut into chunks. They are queued in rounds: in each, every stage takes
/// one chunk.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Chunking {
    start: usize,
    end: usize,
    pub chunk_bytes: usize,
    pub chunks: usize,
    pub rounds: usize,
    pub slots: usize,
    /// The slot that chunk 0 takes.
    pub first_slot: usize,
}

impl Program {
    /// Cuts `bytes` among the pipelines, at multiples of `unit`. It leaves out those that get none.
    pub fn split(
        &self,
        bytes: Range<usize>,
        unit: usize,
    ) -> impl Iterator<Item = (usize, Range<usize>)> {
        let mut start = bytes.start;
        let mut fraction = 0.0;
        self.pipelines
            .iter()
            .enumerate()
            .filter_map(move |(index, pipeline)| {
                fraction += pipeline.fraction;
                let mut end = bytes.end;
                if index + 1 < self.pipelines.len() {
                    let before = (bytes.len() as f64 * fraction) as usize / unit * unit;
                    end = (bytes.start + before).clamp(start, bytes.end);
                }
                let part = start..end;
                start = end;
                (!part.is_empty()).then_some((index, part))
            })
    }
}

impl Stage {
    fn lag(&self, slots: usize) -> usize {
        match self.lag {
            Lag::Rounds(rounds) => rounds,
            Lag::AllOtherSlots => slots - 1,
        }
    }
}

impl Chunking {
    /// `bytes` is not empty. `room` is the size of the pipeline's smallest ring, which may be less
    /// than was planned for.
    pub fn new(pipeline: &Pipeline, bytes: Range<usize>, room: Option<usize>, unit: usize) -> Self {
        let len = bytes.len();
        let room = room.map(|room| room.min(pipeline.ring_limit));
        let mut chunk_bytes = pipeline.chunk_bytes.min(len);
        if let Some(room) = room
            && len.next_multiple_of(chunk_bytes) > room
        {
            chunk_bytes = chunk_bytes.min(room / FEWEST_SLOTS);
        }
        if unit < chunk_bytes && chunk_bytes < len {
            chunk_bytes -= chunk_bytes % unit;
        }
        let chunks = if chunk_bytes == len {
            1
        } else {
            len.div_ceil(chunk_bytes)
        };
        let slots = room.map_or(1, |room| (room / chunk_bytes).min(MOST_SLOTS));
        Self::of(pipeline, bytes, chunk_bytes, chunks, slots)
    }

    /// For a collective whose longest part has `part_bytes`, and whose subrings have up to so many slots.
    pub fn of_subrings(
        pipeline: &Pipeline,
        part_bytes: usize,
        chunk_bytes: usize,
        slots: usize,
    ) -> Self {
        let chunks = part_bytes.div_ceil(chunk_bytes);
        Self::of(
            pipeline,
            0..part_bytes,
            chunk_bytes,
            chunks,
            slots.min(chunks),
        )
    }

    #[inline]
    fn of(
        pipeline: &Pipeline,
        bytes: Range<usize>,
        chunk_bytes: usize,
        chunks: usize,
        slots: usize,
    ) -> Self {
        let lag = pipeline
            .stages
            .iter()
            .map(|stage| stage.lag(slots))
            .max()
            .unwrap_or(0);
        Self {
            start: bytes.start,
            end: bytes.end,
            chunk_bytes,
            chunks,
            rounds: chunks + lag,
            slots,
            first_slot: 0,
        }
    }

    /// The chunk that a stage takes in a round, if any.
    pub fn chunk_in_round(&self, stage: &Stage, round: usize) -> Option<usize> {
        let chunk = round.checked_sub(stage.lag(self.slots))?;
        (chunk < self.chunks).then_some(chunk)
    }

    /// The part of the whole copy that is in this chunk.
    pub fn bytes_of(&self, chunk: usize) -> Range<usize> {
        let start = self.start + chunk * self.chunk_bytes;
        start..self.end.min(start + self.chunk_bytes)
    }

    pub fn slot_of(&self, chunk: usize) -> usize {
        let place = self.first_slot + chunk;
        // Division is slow, and there is usually a power of two of them.
        if self.slots.is_power_of_two() {
            place & (self.slots - 1)
        } else {
            place % self.slots
        }
    }

    /// Where this chunk's slot lies in each ring. The last chunk may not fill it.
    pub fn whole_slot_of(&self, chunk: usize) -> Range<usize> {
        let start = self.slot_of(chunk) * self.chunk_bytes;
        start..start + self.chunk_bytes
    }

    /// The chunk that was in this one's slot before it.
    pub fn previous_in_slot(&self, chunk: usize) -> Option<usize> {
        chunk.checked_sub(self.slots)
    }

    /// Whether a later step of the pipeline waits for this stage's event of this chunk.
    pub fn is_awaited(&self, stage: &Stage, chunk: usize) -> bool {
        stage.is_awaited || (stage.frees_a_slot && chunk + self.slots < self.chunks)
    }
}
