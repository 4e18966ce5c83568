//! A pipeline, with real streams, rings and events in place of its numbers.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;

use super::channels::{BoundRing, Channels};
use super::collective_buffers::{Extent, longest};
use super::job::Job;
use crate::device::{Communicator, Fence, Queue};
use crate::driver::ContextScope;
use crate::error::Result;
use crate::lifetime::Access;
use crate::plan::path::{Buffer, MOST_SLOTS};
use crate::program::{Chunking, Pipeline};

pub(crate) struct BoundPipeline<'a> {
    pub(super) index: usize,
    pub pipeline: &'a Pipeline,
    /// For each of its paths.
    pub(super) communicators: &'a [Option<Arc<Communicator>>],
    /// For each part of a collective. A copy has none.
    pub(super) extents: Vec<Extent>,
    pub(super) channels: Channels<'a>,
    /// For each of its streams. Another rank's stream has none.
    pub(super) queues: SmallVec<[Option<Queue<'a>>; 3]>,
    /// For each stage and slot, the event of the latest chunk.
    pub(super) events: SmallVec<[Option<Fence>; 3 * MOST_SLOTS]>,
    pub chunking: Chunking,
    /// How many rounds have been queued.
    pub(super) round: usize,
}

impl<'a> BoundPipeline<'a> {
    /// For these `bytes` of the job. `place` is given the length of the longest part, and finds the
    /// channels. The streams are still to be added.
    #[inline]
    pub(super) fn new(
        (index, pipeline): (usize, &'a Pipeline),
        communicators: &'a [Option<Arc<Communicator>>],
        job: &Job,
        mut bytes: Range<usize>,
        place: impl FnOnce(usize) -> Result<Channels<'a>>,
    ) -> Result<Self> {
        let mut extents = Vec::new();
        if let Some(operands) = job.collective {
            extents = operands.extents_for(bytes, pipeline.schedule.parts);
            bytes = 0..longest(&extents);
        }
        // Every window of a job takes the same rings, however short the last one is.
        let channels = place(match job.window {
            Some(_) => job.total_bytes(),
            None => bytes.len(),
        })?;
        let mut chunking = Chunking::new(pipeline, bytes, channels.capacity, job.moves.unit());
        // A window goes on from the slot where the one before it stopped.
        if let (Some(_), Some(BoundRing::Lent(ring))) = (job.window, channels.rings.first()) {
            chunking.first_slot = ring.next_slot.load(Ordering::Relaxed);
        }
        Ok(Self::of(
            (index, pipeline),
            communicators,
            extents,
            channels,
            chunking,
        ))
    }

    #[inline]
    pub(super) fn of(
        (index, pipeline): (usize, &'a Pipeline),
        communicators: &'a [Option<Arc<Communicator>>],
        extents: Vec<Extent>,
        channels: Channels<'a>,
        chunking: Chunking,
    ) -> Self {
        let mut events = SmallVec::new();
        for _ in 0..pipeline.stages.len() * chunking.slots {
            events.push(None);
        }
        Self {
            index,
            pipeline,
            communicators,
            extents,
            channels,
            queues: SmallVec::new(),
            events,
            chunking,
            round: 0,
        }
    }

    /// `None` for a stage of the CPU's, or of another rank's.
    #[inline]
    pub(super) fn queue_of(&self, stage: usize) -> Option<&Queue<'a>> {
        self.queues[self.pipeline.stages[stage].stream?].as_ref()
    }

    pub(super) fn event_index(&self, stage: usize, chunk: usize) -> usize {
        stage * self.chunking.slots + self.chunking.slot_of(chunk)
    }

    pub(super) fn event(&self, stage: usize, chunk: usize) -> Option<&Fence> {
        self.events[self.event_index(stage, chunk)].as_ref()
    }

    /// The stages that run on a stream here, and end the pipeline.
    pub(super) fn last_stages(&self) -> impl Iterator<Item = usize> {
        let is_last =
            |&stage: &usize| self.pipeline.stages[stage].is_last && self.queue_of(stage).is_some();
        (0..self.pipeline.stages.len()).filter(is_last)
    }

    /// Notes that `fence` ends a whole job's use of the rings.
    pub(super) fn note_rings_used(&self, scope: &ContextScope, fence: &Fence) {
        for ring in self.channels.rings.iter().map(BoundRing::memory) {
            ring.uses.add(scope, ring.footprint(), Access::Write, fence);
        }
    }

    /// The same for a window. The window has waited only for the slots that it filled, so it must not
    /// hide the other slots' uses. The next window waits for each slot's readers, and so overlaps the
    /// end of this one.
    pub(super) fn note_slots_used(&self, scope: &ContextScope, fence: &Fence) {
        let Chunking { chunks, slots, .. } = self.chunking;
        for operation in &self.pipeline.schedule.operations {
            let Buffer::Channel(channel) = operation.to else {
                continue;
            };
            for chunk in chunks.saturating_sub(slots)..chunks {
                let (ring, slot) = self
                    .channels
                    .locate(channel, self.chunking.whole_slot_of(chunk));
                for (index, &reader) in self.pipeline.readers[channel].iter().enumerate() {
                    let emptied = self.event(reader, chunk).unwrap_or(fence);
                    let slot = ring.footprint_of(slot.clone());
                    match index {
                        0 => ring.uses.add(scope, slot, Access::Write, emptied),
                        _ => ring.uses.add_unordered(slot, Access::Write, emptied),
                    }
                }
            }
        }
        for ring in &self.channels.rings {
            // A use of no bytes makes nothing wait. If the window times out, that use marks the ring as hung.
            let memory = ring.memory();
            memory
                .uses
                .add(scope, memory.footprint_of(0..0), Access::Write, fence);
            if let BoundRing::Lent(ring) = ring {
                ring.next_slot
                    .store(self.chunking.slot_of(chunks), Ordering::Relaxed);
            }
        }
    }
}
