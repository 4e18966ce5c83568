//! Drives a cursor through one rank's stages of a schedule among ranks.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::bind::{Executor, stream_purpose};
use super::channels::Channels;
use super::collective_buffers::Extent;
use super::cursor::Cursor;
use super::job::Job;
use super::pipeline::BoundPipeline;
use crate::device::{Carrier, Communicator, Fence, OwnedStream};
use crate::driver::{ContextScope, Message, Wait};
use crate::error::{Error, Result};
use crate::lifetime::Ledger;
use crate::plan::path::Location;
use crate::plan::schedule::StreamName;
use crate::program::{Chunking, Crossings, OwnStage, Pipeline, RankStages, Step};
use crate::route::Priority;

/// How the ranks of one call tell each other how many chunks their stages have finished.
pub(crate) trait Counters {
    /// An error if the count has gone back from `known`, or is past `most`.
    fn read(&self, rank: usize, counter: usize, known: usize, most: usize) -> Result<usize>;
    fn publish(&self, rank: usize, counter: usize, chunks: usize);
}

/// A pipeline among ranks, with the chunks and the memory that all of them have worked out for one call.
pub(crate) struct RankBinding<'a> {
    pub pipeline: &'a Pipeline,
    pub priority: Priority,
    pub extents: Vec<Extent>,
    pub channels: Channels<'a>,
    pub chunking: Chunking,
    /// If the rank is to publish its tallies, in this ledger.
    pub checksums: Option<(&'a Crossings, Arc<Ledger>)>,
}

/// Queues each chunk of a rank's stages once what it needs is ready, so no stream ever waits for
/// another process.
pub(crate) struct RankRun<'a> {
    cursor: Cursor<'a>,
    stages: &'a RankStages,
    /// For each stage of the pipeline, how many chunks have been queued here, and are known to be over.
    queued: Vec<usize>,
    finished: Vec<usize>,
    /// For each stream, the stages of its unfinished chunks. Only the oldest need be asked about.
    in_flight: Vec<(StreamName, VecDeque<&'a OwnStage>)>,
    has_summed_inputs: bool,
    /// The end of its last sums, once those have been queued.
    summed: Option<Fence>,
}

impl Executor {
    /// A cursor that is bound but for its streams.
    fn rank_cursor<'a>(
        &'a self,
        scope: &'a ContextScope<'a>,
        job: &'a Job<'a>,
        binding: RankBinding<'a>,
    ) -> Result<Cursor<'a>> {
        let (pipeline, priority) = ((0, binding.pipeline), binding.priority);
        let mut cursor = self.cursor(scope, job, priority);
        job.buffers()
            .find_earlier_users(scope, priority, &mut cursor.earlier_users)?;
        let bound = BoundPipeline::of(
            pipeline,
            &[],
            binding.extents,
            binding.channels,
            binding.chunking,
        );
        cursor.pipelines.push(bound);
        cursor.note_failure(&Error::invalid(
            "a group ended during an earlier call on this memory",
        ));
        Ok(cursor)
    }

    /// A ledger for the tallies of `rank`, which is on `gpu`. `None` if that cannot sum.
    pub fn ledger_of_a_rank(
        &self,
        scope: &ContextScope,
        crossings: &Crossings,
        (rank, gpu): (usize, usize),
    ) -> Result<Option<Arc<Ledger>>> {
        let gpus = crossings
            .members
            .iter()
            .map(|member| (member.gpu == Some(rank)).then_some(gpu));
        let lend = || self.ledgers.lend(scope, gpus.collect()).map(Arc::new);
        self.load_checksum_kernel(gpu)?.then(lend).transpose()
    }

    /// Binds the `stages` that `rank` runs on `gpu`.
    pub fn begin_rank<'a>(
        &'a self,
        scope: &'a ContextScope<'a>,
        job: &'a Job<'a>,
        mut binding: RankBinding<'a>,
        stages: &'a RankStages,
        (rank, gpu): (usize, usize),
    ) -> Result<RankRun<'a>> {
        let (pipeline, priority) = (binding.pipeline, binding.priority);
        if priority == Priority::Bulk {
            _ = self.load_kernel(gpu);
        }
        let checksums = binding.checksums.take();
        let mut cursor = self.rank_cursor(scope, job, binding)?;
        for &stream in &pipeline.streams {
            let purpose = stream_purpose(
                pipeline,
                stream,
                priority,
                cursor.earlier_users.slow_streams,
            );
            let lease = || self.runtime.device(gpu)?.shared_queue(scope, purpose);
            let queue = (stream.gpu == rank).then(lease).transpose()?;
            cursor.pipelines[0].queues.push(queue);
        }
        if let Some((crossings, ledger)) = checksums {
            let lease = self.checksum_queues(&cursor, priority);
            cursor.add_checksums((crossings, None), ledger, lease)?;
        }
        cursor.begin()?;
        Ok(RankRun {
            has_summed_inputs: false,
            summed: None,
            cursor,
            stages,
            queued: vec![0; pipeline.stages.len()],
            finished: vec![0; pipeline.stages.len()],
            in_flight: Vec::new(),
        })
    }

    /// Queues all that `rank` does in a schedule whose ranks NCCL joins. Every rank posts the messages of
    /// one stage together, and the stages in the same order, so no message waits for one that is behind it.
    pub fn queue_rank_by_nccl<'a>(
        &'a self,
        scope: &'a ContextScope<'a>,
        job: &'a Job<'a>,
        mut binding: RankBinding<'a>,
        rank: usize,
        (communicator, stream): (&Arc<Communicator>, &'a OwnedStream),
    ) -> Result<Fence> {
        let (pipeline, chunking) = (binding.pipeline, binding.chunking);
        let checksums = binding.checksums.take();
        let mut cursor = self.rank_cursor(scope, job, binding)?;
        cursor
            .earlier_users
            .carriers
            .push(Carrier::Nccl(communicator.clone()));
        cursor.pipelines[0].queues.push(Some(stream.queue()));
        if let Some((crossings, ledger)) = checksums {
            cursor.add_checksums((crossings, None), ledger, |_, _, _| Ok(None))?;
        }
        cursor.begin()?;
        let (bound, queue) = (&cursor.pipelines[0], stream.queue());
        for fence in cursor.earlier_users.all() {
            queue.wait_for(scope, fence)?;
        }
        job.note_writing();
        let schedule = &pipeline.schedule;
        let rank_at = |buffer| match schedule.location(buffer) {
            Location::Gpu(rank) => rank,
            Location::Host(_) => unreachable!("NCCL's schedules use no host memory"),
        };
        let stages = (0..chunking.rounds)
            .flat_map(|round| pipeline.stages.iter().map(move |stage| (round, stage)));
        for (round, stage) in stages {
            let Some(number) = chunking.chunk_in_round(stage, round) else {
                continue;
            };
            let (chunk, mut messages) = (cursor.chunk(bound, number), Vec::new());
            for &step in &stage.steps {
                let Step::Run(index) = step else { continue };
                let operation = &schedule.operations[index];
                let (from, to) = (operation.from[0], operation.to);
                let bytes = chunk.bytes_in(operation).len();
                if operation.from.len() > 1 || rank_at(from) == rank_at(to) {
                    if rank_at(to) == rank {
                        cursor.run_operation(bound, Some(&queue), index, number)?;
                    }
                    continue;
                }
                for (sends, own, other) in [(true, from, to), (false, to, from)] {
                    if bytes > 0 && rank_at(own) == rank {
                        messages.push(Message {
                            sends,
                            address: chunk.address(own, operation.part),
                            bytes,
                            peer: rank_at(other),
                            rank: communicator.rank_on(stream.device.gpu).1,
                            stream: stream.handle(),
                        });
                    }
                }
            }
            if !messages.is_empty() {
                queue.stream().make_room(scope, 1, job.timeout)?;
                communicator.post(scope, &messages, job.timeout)?;
            }
        }
        cursor.sum_inputs(false)?;
        Ok(cursor.finish()?.expect("a rank's stages are on a stream"))
    }
}

impl<'a> RankRun<'a> {
    fn bound(&self) -> &BoundPipeline<'a> {
        &self.cursor.pipelines[0]
    }

    fn chunks(&self) -> usize {
        self.bound().chunking.chunks
    }

    /// Notes what has finished, here and in other ranks, and queues all that is then ready. It never
    /// waits, and says whether anything has changed.
    pub fn advance(&mut self, counters: &impl Counters) -> Result<bool> {
        let mut has_changed = self.note_finished_chunks(counters)?;
        for other in &self.stages.others {
            let known = self.finished[other.stage];
            self.finished[other.stage] =
                counters.read(other.rank, other.counter, known, self.chunks())?;
            has_changed |= self.finished[other.stage] > known;
        }
        while let Some(own) = self.next_to_queue() {
            self.queue(own)?;
            has_changed = true;
        }
        let queued = self
            .queue_sums()
            .inspect_err(|error| self.cursor.note_failure(error))?;
        if let Some(summed) = self
            .summed
            .as_ref()
            .filter(|_| self.has_finished_its_chunks())
        {
            summed.check(self.cursor.scope, Wait::For(Duration::ZERO))?;
        }
        Ok(has_changed | queued)
    }

    /// Queues the sums of its inputs the first time, and the last sums once all of its chunks are queued. It says whether it has just queued the last.
    fn queue_sums(&mut self) -> Result<bool> {
        if !std::mem::replace(&mut self.has_summed_inputs, true) {
            self.cursor.sum_inputs(false)?;
        }
        let is_all_queued = self
            .stages
            .own
            .iter()
            .all(|own| self.queued[own.stage] == self.chunks());
        let (cursor, scope) = (&self.cursor, self.cursor.scope);
        let Some(checksums) = cursor
            .checksums
            .as_ref()
            .filter(|_| is_all_queued && self.summed.is_none())
        else {
            return Ok(false);
        };
        let busy = self
            .in_flight
            .iter()
            .filter_map(|(_, stages)| stages.back());
        let copies = Vec::from_iter(
            busy.filter_map(|own| self.bound().event(own.stage, self.chunks() - 1).cloned()),
        );
        let queue = cursor.compare(checksums, &copies)?;
        let fence = queue.last_fence(scope, cursor.queues(), &[], Default::default())?;
        checksums.ledger.finish(Some(&fence));
        self.summed = Some(fence);
        Ok(true)
    }

    fn has_finished_its_chunks(&self) -> bool {
        self.stages
            .own
            .iter()
            .all(|own| self.finished[own.stage] == self.chunks())
    }

    fn unfinished_sums(&self) -> Option<&Fence> {
        self.summed
            .as_ref()
            .filter(|summed| !summed.is_known_to_have_passed())
    }

    /// The ready stage with the earliest chunk. A stream holds only about a round of chunks, or a sum
    /// that peers are waiting for would lie behind many later chunks of the inputs.
    fn next_to_queue(&self) -> Option<&'a OwnStage> {
        let has_room = |own: &OwnStage| {
            let stream = self.stream_of(own);
            let in_flight = self.in_flight.iter().find(|(name, _)| *name == stream);
            let most = own.stages_on_its_stream.max(self.bound().chunking.slots);
            in_flight.is_none_or(|(_, stages)| stages.len() < most)
        };
        let ready = self
            .stages
            .own
            .iter()
            .filter(|own| self.is_ready(own) && has_room(own));
        ready.min_by_key(|own| self.queued[own.stage])
    }

    fn stream_of(&self, own: &OwnStage) -> StreamName {
        let pipeline = self.bound().pipeline;
        pipeline.streams[pipeline.stages[own.stage]
            .stream
            .expect("no rank's CPU has a stage")]
    }

    fn is_ready(&self, own: &OwnStage) -> bool {
        let Chunking { chunks, slots, .. } = self.bound().chunking;
        let chunk = self.queued[own.stage];
        // Each slot has one event, which must have been seen to pass before it is recorded again.
        chunk < chunks.min(self.finished[own.stage] + slots)
            && own.needs.iter().all(|need| {
                let due = (chunk + 1).saturating_add_signed(need.lead.unwrap_or(-(slots as isize)));
                let counts = if need.must_be_over {
                    &self.finished
                } else {
                    &self.queued
                };
                counts[need.stage] >= due.min(chunks)
            })
    }

    fn queue(&mut self, own: &'a OwnStage) -> Result<()> {
        let stage = &self.bound().pipeline.stages[own.stage];
        let queued = self
            .cursor
            .queue_stage(0, own.stage, stage, self.queued[own.stage]);
        queued.inspect_err(|error| self.cursor.note_failure(error))?;
        self.queued[own.stage] += 1;
        let stream = self.stream_of(own);
        match self.in_flight.iter_mut().find(|(name, _)| *name == stream) {
            Some((_, stages)) => stages.push_back(own),
            None => self.in_flight.push((stream, [own].into())),
        }
        Ok(())
    }

    fn oldest_chunk_of(&self, own: &OwnStage) -> &Fence {
        let event = self.bound().event(own.stage, self.finished[own.stage]);
        event.expect("a rank records every chunk")
    }

    fn note_finished_chunks(&mut self, counters: &impl Counters) -> Result<bool> {
        let mut has_any = false;
        for stream in 0..self.in_flight.len() {
            while let Some(&own) = self.in_flight[stream].1.front()
                && self
                    .oldest_chunk_of(own)
                    .check(self.cursor.scope, Wait::For(Duration::ZERO))?
            {
                self.in_flight[stream].1.pop_front();
                self.finished[own.stage] += 1;
                for &rank in &own.listeners {
                    counters.publish(rank, own.counter, self.finished[own.stage]);
                }
                has_any = true;
            }
        }
        Ok(has_any)
    }

    /// The event of a chunk that this rank's GPU has yet to finish, if there is one.
    pub fn in_flight(&self) -> Option<&Fence> {
        let oldest = self.in_flight.iter().find_map(|(_, stages)| stages.front());
        oldest
            .map(|own| self.oldest_chunk_of(own))
            .or(self.unfinished_sums())
    }

    /// The ranks that have yet to finish a stage that this rank waits for.
    pub fn awaited_ranks(&self) -> impl Iterator<Item = usize> {
        let others = self.stages.others.iter();
        others
            .filter(|other| self.finished[other.stage] < self.chunks())
            .map(|other| other.rank)
    }

    /// Whether this rank's chunks are over, and the other ranks have taken those that are theirs.
    pub fn is_done(&self) -> bool {
        self.has_finished_its_chunks()
            && self.unfinished_sums().is_none()
            && self.awaited_ranks().next().is_none()
    }

    /// To be called once it [is done](RankRun::is_done). Dropping it sooner guards what is in flight.
    pub fn finish(mut self) {
        self.cursor.finish_on_host();
    }

    /// Takes the chunks in flight for hung.
    pub fn give_up(&mut self, error: &Error) {
        self.cursor.note_failure(error);
    }
}
