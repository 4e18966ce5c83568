//! How a pipeline repeats over a copy of a given size.

use std::ops::Range;

use super::steps::{Lag, Pipeline, Program, Stage};
use crate::plan::path::Location;

/// Channels begin at multiples of this, so that a kernel can use its widest accesses.
const CHANNEL_ALIGNMENT: usize = 256;

/// The rings that would hold one location's channels.
#[derive(Clone, Copy)]
pub(crate) struct RingDemand<'a> {
    pub location: Location,
    pub channels: &'a [usize],
    pub rings: usize,
    /// Of each ring.
    pub bytes: usize,
}

/// Rounds down to a multiple of `unit`, or below one `unit` to a power of two, so that no element is cut.
fn round_down(bytes: usize, unit: usize) -> usize {
    if bytes >= unit {
        bytes - bytes % unit
    } else {
        bytes.checked_ilog2().map_or(0, |power| 1 << power)
    }
}

/// The bytes for each of so many `channels`, in so many `rings` of `ring_bytes`.
pub(crate) fn capacity_of_each(channels: usize, rings: usize, ring_bytes: usize) -> usize {
    round_down(ring_bytes / channels.div_ceil(rings), CHANNEL_ALIGNMENT)
}

impl Pipeline {
    /// What parts of up to `part_bytes` should be given. `slot_bytes` sets the size of a ring, and a
    /// schedule may take `host_rings` in all.
    #[inline]
    pub fn ring_demands(
        &self,
        part_bytes: usize,
        slot_bytes: usize,
        host_rings: usize,
    ) -> impl Iterator<Item = RingDemand<'_>> {
        self.channels.iter().map(move |&(location, ref channels)| {
            let chunk_bytes = self.chunk_bytes.min(part_bytes);
            let slots = part_bytes
                .div_ceil(chunk_bytes)
                .min(*self.schedule.slots.end());
            let ring_bytes = location.ring_bytes(slot_bytes);
            let each = (chunk_bytes * slots)
                .next_multiple_of(CHANNEL_ALIGNMENT)
                .min(ring_bytes);
            let is_on_host = |group: &&(Location, _)| matches!(group.0, Location::Host(_));
            let nodes = self.channels.iter().filter(is_on_host).count();
            let most = location.rings_for_a_schedule(host_rings, nodes);
            let rings = channels.len().div_ceil(ring_bytes / each).min(most);
            RingDemand {
                location,
                channels,
                rings,
                bytes: (each * channels.len().div_ceil(rings)).min(ring_bytes),
            }
        })
    }
}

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
                fraction += pipeline.schedule.fraction;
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
    /// `bytes` is not empty. `capacity` is what each channel has, which may be less than was planned for.
    #[inline]
    pub fn new(pipeline: &Pipeline, bytes: Range<usize>, capacity: usize, unit: usize) -> Self {
        Self::with_chunks(pipeline, pipeline.chunk_bytes, bytes, capacity, unit)
    }

    /// The same with chunks of up to `chunk_bytes`, in place of the pipeline's own.
    #[inline]
    pub fn with_chunks(
        pipeline: &Pipeline,
        chunk_bytes: usize,
        bytes: Range<usize>,
        capacity: usize,
        unit: usize,
    ) -> Self {
        let (len, schedule) = (bytes.len(), &*pipeline.schedule);
        let capacity = capacity.min(schedule.channel_limit);
        let mut chunk_bytes = chunk_bytes.min(len);
        let mut chunks = 1;
        if chunk_bytes < len || len > capacity {
            if len.next_multiple_of(chunk_bytes) > capacity {
                chunk_bytes = chunk_bytes.min(capacity / schedule.slots.start());
            }
            chunk_bytes = round_down(chunk_bytes, unit);
            chunks = len.div_ceil(chunk_bytes);
        }
        let slots = (capacity / chunk_bytes).min(*schedule.slots.end());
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

    /// The bytes of all the chunks.
    pub fn bytes(&self) -> Range<usize> {
        self.start..self.end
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

    /// Where this chunk's slot lies in each channel. The last chunk may not fill it.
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
