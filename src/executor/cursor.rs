//! Runs through a program's steps, and queues each. This is the one place where they become waits
//! and records.

use std::ops::Range;
use std::time::Duration;

use smallvec::SmallVec;

use super::checksums::JobChecksums;
use super::chunk::Chunk;
use super::cpu_reduce::CpuThreads;
use super::job::{Job, TraceEvent};
use super::ordering::EarlierUsers;
use super::pipeline::BoundPipeline;
use crate::device::{Carrier, Fence, Queue, SlowStreams, Stopwatch};
use crate::driver::ContextScope;
use crate::error::{Error, Result};
use crate::lifetime::{Access, Allocation, Runtime};
use crate::plan::path::Buffer;
use crate::program::{Stage, Step};
use crate::route::Priority;

const OPERATION: &str = "a copy";

/// Queues one job's steps, and holds the streams and rings for them meanwhile.
pub(crate) struct Cursor<'a> {
    pub(super) scope: &'a ContextScope<'a>,
    pub(super) job: &'a Job<'a>,
    pub(super) runtime: &'a Runtime,
    threads: &'a CpuThreads,
    priority: Priority,
    pub(super) earlier_users: EarlierUsers,
    pub(super) pipelines: SmallVec<[BoundPipeline<'a>; 1]>,
    pub(super) checksums: Option<JobChecksums<'a>>,
    /// The pipeline and the stage on whose stream the job's fence is recorded.
    joining_stage: Option<(usize, usize)>,
    /// True while work is queued that no fence covers.
    is_unguarded: bool,
    failure: Option<Error>,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(
        scope: &'a ContextScope<'a>,
        runtime: &'a Runtime,
        threads: &'a CpuThreads,
        job: &'a Job<'a>,
        priority: Priority,
    ) -> Self {
        Self {
            scope,
            job,
            runtime,
            threads,
            priority,
            earlier_users: EarlierUsers::default(),
            pipelines: SmallVec::new(),
            checksums: None,
            joining_stage: None,
            is_unguarded: false,
            failure: None,
        }
    }

    pub(super) fn queues(&self) -> impl Iterator<Item = &Queue<'a>> {
        self.pipelines
            .iter()
            .flat_map(|bound| bound.queues.iter().flatten())
            .chain(self.checksums.iter().flat_map(JobChecksums::queues))
    }

    /// Waits for other copies' work on its rings and streams, so that a probe times only its own.
    pub fn wait_for_other_work(&self, timeout: Duration) -> Result<()> {
        for ring in self
            .pipelines
            .iter()
            .flat_map(|bound| &bound.channels.rings)
        {
            let ring = ring.memory();
            ring.wait_for_users(self.scope, 0..ring.bytes, Access::Write, timeout)?;
        }
        for queue in self.queues().filter(|queue| queue.has_other_work) {
            let fence = queue.last_fence(self.scope, [queue], &[], SlowStreams::default())?;
            fence.wait(self.scope, "another copy on the same stream", timeout)?;
        }
        Ok(())
    }

    /// Queues every step, and notes the job's uses. With no fence, it is over already.
    #[inline]
    pub fn run(&mut self) -> Result<Option<Fence>> {
        self.begin()?;
        while self.queue_round()? {}
        self.finish()
    }

    /// As [`Cursor::run`], and waits. It says how long the job took by the clock of its first GPU.
    pub fn run_and_time(&mut self) -> Result<Duration> {
        const HAS_A_STREAM: &str = "a job has a GPU at one end";
        let stopwatch = Stopwatch::start(self.scope, self.queues().next().expect(HAS_A_STREAM))?;
        let Some(fence) = self.run()? else {
            return Ok(Duration::ZERO);
        };
        let queue = self.queues().next().expect(HAS_A_STREAM);
        stopwatch.stop(self.scope, queue, &fence, self.job.timeout)
    }

    /// Queues the steps into a capture that all of its streams have joined. Nothing runs yet, so
    /// nothing is noted or guarded.
    pub(super) fn capture(&mut self) -> Result<Option<Fence>> {
        if let Some(checksums) = &mut self.checksums {
            checksums.insists = true;
        }
        let begun = self.begin();
        self.is_unguarded = false;
        begun?;
        while self.queue_round()? {}
        Ok(self.join(false)?.map(|(_, last)| last))
    }

    /// To be called once [`Cursor::queue_round`] has nothing left.
    #[inline]
    pub(super) fn finish(&mut self) -> Result<Option<Fence>> {
        let fences = self
            .join(true)
            .inspect_err(|error| self.note_failure(error))?;
        self.is_unguarded = false;
        let Some((copies, fence)) = fences else {
            return Ok(None);
        };
        self.checksums
            .iter()
            .for_each(|checksums| checksums.ledger.finish(Some(&fence)));
        let buffers = self.job.buffers();
        buffers.note_use(self.scope, &fence);
        for bound in &self.pipelines {
            match self.job.window {
                None => bound.note_rings_used(self.scope, copies.as_ref().unwrap_or(&fence)),
                Some(_) => bound.note_slots_used(self.scope, &fence),
            }
        }
        if self.job.makes_streams_wait {
            buffers.hold_streams(self.scope, &fence, self.job.timeout)?;
        }
        Ok(Some(fence))
    }

    /// In place of [`Cursor::finish`], once the host has seen all of the work end. Nothing need wait for it.
    pub(super) fn finish_on_host(&mut self) {
        self.is_unguarded = false;
        self.job.buffers().note_writes(None);
    }

    pub(super) fn note_failure(&mut self, error: &Error) {
        self.failure = Some(error.clone());
    }

    #[inline]
    pub(super) fn begin(&mut self) -> Result<()> {
        self.is_unguarded = true;
        // The joining stage's stream must wait for all the others. The last pipeline suffers least from
        // that, since its ring keeps filling meanwhile.
        let mut pipelines = self.pipelines.iter().enumerate().rev();
        self.joining_stage =
            pipelines.find_map(|(index, bound)| Some((index, bound.last_stages().last()?)));
        // A stream that has been idle starts counting towards its next yield afresh. Later windows
        // skip this, since each follows the one before it at once.
        if self.priority == Priority::Bulk
            && self
                .job
                .window
                .is_none_or(|window| window.previous.is_none())
        {
            let now = self.runtime.driver.now();
            for queue in self
                .pipelines
                .iter()
                .flat_map(|bound| bound.queues.iter().flatten())
            {
                queue.stream().note_time(self.scope, now);
            }
        }
        self.sum_inputs(true)
            .inspect_err(|error| self.note_failure(error))
    }

    /// Queues one chunk for each stage of one pipeline. Returns `false` if none was left.
    #[inline]
    pub(super) fn queue_round(&mut self) -> Result<bool> {
        let Some(index) = self.furthest_behind() else {
            return Ok(false);
        };
        let BoundPipeline {
            pipeline,
            chunking,
            round,
            ..
        } = self.pipelines[index];
        for (number, stage) in pipeline.stages.iter().enumerate() {
            if let Some(chunk) = chunking.chunk_in_round(stage, round) {
                self.queue_stage(index, number, stage, chunk)
                    .inspect_err(|error| self.note_failure(error))?;
            }
        }
        self.pipelines[index].round += 1;
        if (index, round) == (0, (chunking.rounds - 1) / 2) {
            self.sum_inputs(false)
                .inspect_err(|error| self.note_failure(error))?;
        }
        Ok(true)
    }

    /// The pipeline to queue a round of next, so that all of them stay fed.
    fn furthest_behind(&self) -> Option<usize> {
        let mut behind: Option<(usize, &BoundPipeline)> = None;
        for (index, bound) in self.pipelines.iter().enumerate() {
            let is_further = |other: &BoundPipeline| {
                bound.round * other.chunking.rounds < other.round * bound.chunking.rounds
            };
            if bound.round < bound.chunking.rounds
                && behind.is_none_or(|(_, other)| is_further(other))
            {
                behind = Some((index, bound));
            }
        }
        behind.map(|(index, _)| index)
    }

    pub(super) fn queue_stage(
        &mut self,
        index: usize,
        number: usize,
        stage: &Stage,
        chunk: usize,
    ) -> Result<()> {
        for step in &stage.steps {
            let bound = &self.pipelines[index];
            let queue = bound.queue_of(number);
            match *step {
                Step::WaitForEarlierUsers => {
                    self.wait_for_earlier_users(bound, queue, stage, chunk)?
                }
                Step::WaitForChunk { stage } => self.wait(queue, bound.event(stage, chunk))?,
                Step::WaitForSlot { stage } => {
                    if let Some(previous) = bound.chunking.previous_in_slot(chunk) {
                        self.wait(queue, bound.event(stage, previous))?;
                    }
                }
                // The host has waited for it.
                Step::WaitForTurn { .. } => {}
                Step::Yield {
                    every,
                    seconds_per_byte,
                } => {
                    let seconds = bound.chunking.bytes_of(chunk).len() as f64 * seconds_per_byte;
                    let queue = queue.expect("only a stream yields");
                    queue.yield_if_due(
                        self.scope,
                        (seconds * 1e9) as u64,
                        every,
                        self.job.may_wait,
                    )?;
                }
                Step::Run(operation) => {
                    self.run_operation(bound, queue, operation, chunk)?;
                    queue.map_or(Ok(()), |queue| queue.end_yield(self.scope))?;
                }
                Step::ReduceOnCpu => self.reduce_on_cpu(bound, chunk)?,
                Step::Record => self.record(index, number, stage, chunk)?,
            }
        }
        self.follow(index, number, chunk)
    }

    /// Makes a stream wait, or without one waits on the CPU. The CPU's own steps have no fence.
    #[inline]
    fn wait(&self, queue: Option<&Queue>, fence: Option<&Fence>) -> Result<()> {
        match (queue, fence) {
            (Some(queue), Some(fence)) => queue.wait_for(self.scope, fence),
            (None, Some(fence)) => {
                fence.wait_unless_cancelled(self.scope, OPERATION, self.job.timeout)
            }
            (_, None) => Ok(()),
        }
    }

    fn wait_for_earlier_users(
        &self,
        bound: &BoundPipeline<'a>,
        queue: Option<&Queue>,
        stage: &Stage,
        chunk: usize,
    ) -> Result<()> {
        if chunk > 0 {
            return Ok(());
        } else if queue.is_some() {
            for fence in self.earlier_users.of(&stage.buffers) {
                self.wait(queue, Some(fence))?;
            }
        }
        // A window waits slot by slot instead, so that it overlaps the end of the one before it.
        if stage.is_first && self.job.window.is_none() {
            for ring in bound.channels.rings.iter().map(|ring| ring.memory()) {
                self.wait_for_ring(queue, ring, 0..ring.bytes)?;
            }
        }
        Ok(())
    }

    fn wait_for_ring(
        &self,
        queue: Option<&Queue>,
        ring: &Allocation,
        bytes: Range<usize>,
    ) -> Result<()> {
        let Some(queue) = queue else {
            return ring.wait_for_users(self.scope, bytes, Access::Write, self.job.timeout);
        };
        for fence in ring
            .uses
            .conflicting_fences(&ring.footprint_of(bytes), Access::Write)
        {
            queue.wait_for(self.scope, &fence)?;
        }
        Ok(())
    }

    /// Tells the job's tracer when `work` begins and ends, if there is one.
    #[inline]
    fn traced<'m>(
        &self,
        trace_event: impl Fn(bool) -> TraceEvent<'m>,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(tracer) = self.job.tracer else {
            return work();
        };
        tracer(trace_event(true))?;
        work()?;
        tracer(trace_event(false))
    }

    pub(super) fn chunk<'c>(
        &'c self,
        bound: &'c BoundPipeline<'a>,
        number: usize,
    ) -> Chunk<'c, 'a> {
        Chunk {
            scope: self.scope,
            runtime: self.runtime,
            threads: self.threads,
            job: self.job,
            bound,
            number,
            checksums: self.checksums.as_ref(),
        }
    }

    /// A window waits for each slot's earlier users as it first comes to the slot.
    #[inline]
    fn begin_writing(
        &self,
        bound: &BoundPipeline<'a>,
        queue: Option<&Queue>,
        to: Buffer,
        chunk: usize,
    ) -> Result<()> {
        match to {
            Buffer::Channel(channel)
                if self.job.window.is_some() && chunk < bound.chunking.slots =>
            {
                let slot = bound.chunking.whole_slot_of(chunk);
                let (ring, slot) = bound.channels.locate(channel, slot);
                self.wait_for_ring(queue, ring, slot)?;
            }
            Buffer::Output(output) => {
                self.job.note_writing();
                self.wait(
                    queue,
                    self.sum_of_input_under(output).filter(|_| chunk == 0),
                )?;
            }
            _ => {}
        }
        Ok(())
    }

    #[inline]
    pub(super) fn run_operation(
        &self,
        bound: &BoundPipeline<'a>,
        queue: Option<&Queue>,
        number: usize,
        chunk: usize,
    ) -> Result<()> {
        let schedule = &bound.pipeline.schedule;
        let operation = &schedule.operations[number];
        self.begin_writing(bound, queue, operation.to, chunk)?;
        let work = self.chunk(bound, chunk);
        let bytes = work.bytes_in(operation).len();
        if bytes == 0 {
            return Ok(());
        }
        let trace_event = |is_start| TraceEvent {
            name: schedule.describe(operation),
            pipeline: bound.index,
            number,
            chunk,
            bytes,
            queue,
            is_start,
        };
        self.traced(trace_event, || work.run(queue, number))
    }

    fn reduce_on_cpu(&self, bound: &BoundPipeline<'a>, chunk: usize) -> Result<()> {
        let operations = bound.pipeline.schedule.operations.iter();
        for operation in operations.filter(|operation| operation.stream.is_none()) {
            self.begin_writing(bound, None, operation.to, chunk)?;
        }
        let work = self.chunk(bound, chunk);
        let trace_event = |is_start| TraceEvent {
            name: "the CPU reduces".into(),
            pipeline: bound.index,
            number: usize::MAX,
            chunk,
            bytes: bound.chunking.bytes_of(chunk).len(),
            queue: None,
            is_start,
        };
        self.traced(trace_event, || work.reduce_on_cpu())
    }

    fn record(&mut self, index: usize, number: usize, stage: &Stage, chunk: usize) -> Result<()> {
        let bound = &mut self.pipelines[index];
        let is_joined = stage.is_last
            && chunk + 1 == bound.chunking.chunks
            && self.joining_stage != Some((index, number));
        let frees_a_slot_for_the_next_window = self.job.window.is_some() && stage.frees_a_slot;
        if !(bound.chunking.is_awaited(stage, chunk)
            || is_joined
            || frees_a_slot_for_the_next_window)
        {
            return Ok(());
        }
        let event = bound.event_index(number, chunk);
        let queue = stage
            .stream
            .and_then(|stream| bound.queues[stream].as_ref());
        let queue = queue.expect("only a stream records");
        match &mut bound.events[event] {
            // A wait that is queued already still refers to the earlier record, so this is safe.
            Some(fence) => queue.record_again(self.scope, fence)?,
            unused => *unused = Some(queue.fence(self.scope, &self.earlier_users.carriers)?),
        }
        Ok(())
    }

    pub(super) fn is_joining(&self, queue: &Queue) -> bool {
        (self.joining_queue()).is_some_and(|joining| std::ptr::eq(joining, queue))
    }

    fn joining_queue(&self) -> Option<&Queue<'a>> {
        let (pipeline, stage) = self.joining_stage?;
        self.pipelines[pipeline].queue_of(stage)
    }

    /// Gives the stream that has been made to come after every pipeline. `None` if the CPU has waited for them.
    fn join_pipelines(&self) -> Result<Option<&Queue<'a>>> {
        let Some(joining_stage) = self.joining_stage else {
            return Ok(None);
        };
        let queue = self.joining_queue();
        for (index, bound) in self.pipelines.iter().enumerate() {
            for stage in bound
                .last_stages()
                .filter(|&stage| (index, stage) != joining_stage)
            {
                self.wait(queue, bound.event(stage, bound.chunking.chunks - 1))?;
            }
        }
        Ok(queue)
    }

    /// Records the one fence that stands for the whole job. Before it comes one for the copies alone, if checksums
    /// follow those. Only a job that `runs_now` counts a comparison: a captured one makes one at each launch.
    fn join(&mut self, runs_now: bool) -> Result<Option<(Option<Fence>, Fence)>> {
        let mut carriers = std::mem::take(&mut self.earlier_users.carriers);
        let (mut last, mut copies) = (self.join_pipelines()?, None);
        if let Some(checksums) = &self.checksums {
            copies = last.map(|queue| queue.fence(self.scope, &[])).transpose()?;
            last = Some(self.compare(checksums, copies.as_slice())?);
            let comparison = checksums
                .blame
                .filter(|_| runs_now)
                .map(|blame| checksums.ledger.next_comparison(blame));
            carriers.extend(comparison.map(Carrier::of_own_comparison));
        }
        let Some(queue) = last else { return Ok(None) };
        if let Some(previous) = self.job.window.and_then(|window| window.previous) {
            previous.pass_on_carriers(&mut carriers);
            queue.wait_for(self.scope, previous)?;
        }
        let mut slow_streams = self.earlier_users.slow_streams;
        if self.priority == Priority::Bulk {
            slow_streams |= SlowStreams::bulk_stream(queue.stream());
        }
        let mut fence = queue.last_fence(self.scope, self.queues(), &carriers, slow_streams)?;
        fence.include(copies.clone());
        Ok(Some((copies, fence)))
    }

    /// A job that fails halfway, or that a caller's reader panics out of, has work on its streams
    /// that no fence covers. Nothing that those may touch is freed or reused before they finish.
    #[cold]
    fn guard_after_failure(&mut self) {
        let cause = self.failure.take().unwrap_or_else(|| {
            Error::invalid("a callback panicked during an earlier copy of this memory")
        });
        let buffers = self.job.buffers();
        let communicators = self
            .pipelines
            .iter()
            .flat_map(|bound| bound.communicators.iter().flatten());
        let nccl_queue = |gpu| {
            self.runtime
                .device(gpu)
                .and_then(|device| device.nccl_queue(self.scope))
        };
        let nccl_queues = Vec::from_iter(
            communicators
                .flat_map(|each| each.gpus())
                .flat_map(nccl_queue),
        );
        for queue in self.queues().chain(&nccl_queues) {
            let Some(fence) =
                buffers.guard_after_failure(self.scope, queue, &cause, self.job.timeout)
            else {
                continue;
            };
            for ring in self
                .pipelines
                .iter()
                .flat_map(|bound| &bound.channels.rings)
            {
                let ring = ring.memory();
                ring.uses
                    .add_unordered(ring.footprint(), Access::Write, &fence);
            }
            self.checksums
                .iter()
                .for_each(|checksums| checksums.ledger.guard_until(&fence));
        }
    }
}

impl Drop for Cursor<'_> {
    fn drop(&mut self) {
        if self.is_unguarded {
            self.guard_after_failure();
        }
    }
}
