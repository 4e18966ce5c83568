//! Loads programs, and finds the streams and rings that they run on.

use std::sync::{Arc, Once};
use std::time::Duration;

use super::channels::{BoundRing, Channels};
use super::checksums::{Checked, Suspects};
use super::cpu_reduce::CpuThreads;
use super::cursor::Cursor;
use super::job::Job;
use super::pipeline::BoundPipeline;
use crate::device::{
    Carrier, Communicator, Context, Fence, Queue, SLOWEST_SETUP, SlowStreams, StreamPurpose,
    cancellation, with_deadline,
};
use crate::driver::ContextScope;
use crate::error::{Error, Result};
use crate::lifetime::{GraphRingList, LedgerPool, RingPool, RingPurpose, Runtime};
use crate::plan::Checking;
use crate::plan::path::{Location, MOST_SLOTS, Method, Path, Role};
use crate::plan::schedule::StreamName;
use crate::program::{Pipeline, Program, RingDemand, Step};
use crate::route::Priority;

/// A stream's events in one copy: one for each slot, and a few for its buffers and its receipt.
const EVENTS_A_STREAM: usize = 2 * MOST_SLOTS + 4;

/// A job holds its rings while it is queued, so one call takes no more than this many at once.
pub(crate) const MOST_JOBS_AT_ONCE: usize = 8;

/// A program, with the communicators that it needs. Its kernels are loaded.
pub(crate) struct Executable {
    pub program: Program,
    /// For each pipeline, and each of its paths.
    pub(super) communicators: Vec<Vec<Option<Arc<Communicator>>>>,
    /// See [`Executor::add_checksums`].
    pub checked: Option<Checked>,
}

impl Executable {
    /// A path whose communicator has failed, and why.
    #[inline]
    pub fn failure(&self) -> Option<(&Path, &Error)> {
        for (pipeline, communicators) in self.program.pipelines.iter().zip(&self.communicators) {
            for (path, communicator) in pipeline.schedule.paths.iter().zip(communicators) {
                if let Some(error) = communicator.as_ref().and_then(|each| each.failure()) {
                    return Some((path, error));
                }
            }
        }
        None
    }
}

pub(crate) struct Executor {
    pub rings: RingPool,
    pub(super) graph_rings: GraphRingList,
    pub(super) cpu_threads: CpuThreads,
    pub checking: Checking,
    pub ledgers: Arc<LedgerPool>,
    pub suspects: Arc<Suspects>,
    pub(super) says_it_cannot_check: Once,
    pub runtime: Arc<Runtime>,
}

/// Mixes `more` into a key.
fn mix(key: u64, more: u64) -> u64 {
    (key ^ more)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(29)
}

/// Each cursor in turn queues a round: one chunk for each stage. It leaves the list as it finishes.
fn run_in_rotation(cursors: &mut Vec<Cursor>, fences: &mut Vec<Fence>) -> Result<()> {
    for cursor in cursors.iter_mut() {
        cursor.begin()?;
    }
    let mut index = 0;
    while !cursors.is_empty() {
        index %= cursors.len();
        if cursors[index].queue_round()? {
            index += 1;
        } else {
            fences.extend(cursors.remove(index).finish()?);
        }
    }
    Ok(())
}

impl Executor {
    pub fn new(
        runtime: Arc<Runtime>,
        pinned_limit: usize,
        cpu_threads: CpuThreads,
        checking: Checking,
    ) -> Self {
        Self {
            cpu_threads,
            checking,
            ledgers: LedgerPool::new(runtime.clone()),
            suspects: Suspects::new(),
            says_it_cannot_check: Once::new(),
            rings: RingPool::new(runtime.clone(), pinned_limit),
            graph_rings: GraphRingList::new(),
            runtime,
        }
    }

    pub fn load(&self, scope: &ContextScope, program: Program) -> Result<Executable> {
        let mut communicators = Vec::new();
        for pipeline in &program.pipelines {
            let mut of_paths = Vec::new();
            for path in &pipeline.schedule.paths {
                of_paths.push(self.communicator(scope, path)?);
                for hop in &path.hops {
                    if path.scatter_method.is_a_kernel() {
                        let device = self.runtime.device(hop.by)?;
                        self.runtime.as_setup(|| device.kernels(scope))?;
                    } else if hop.method == Method::Reduce {
                        let device = self.runtime.device(hop.by)?;
                        self.runtime.as_setup(|| device.reduce_kernel(scope))?;
                    }
                }
            }
            communicators.push(of_paths);
            for stage in &pipeline.stages {
                let yields = stage
                    .steps
                    .iter()
                    .any(|step| matches!(step, Step::Yield { .. }));
                if let Some(stream) = stage.stream.filter(|_| yields)
                    && let gpu = pipeline.streams[stream].gpu
                    && let Err(error) = self.load_kernel(gpu)
                {
                    tracing::warn!(%error, "urgent copies on GPU {gpu} will wait for whole bulk copies");
                }
            }
        }
        Ok(Executable {
            program,
            communicators,
            checked: None,
        })
    }

    pub(super) fn load_kernel(&self, gpu: usize) -> Result<()> {
        if self.runtime.device(gpu)?.loaded_kernels().is_some() {
            return Ok(());
        }
        self.load_with_deadline(gpu, "loading the copy kernel", |context, scope| {
            context.kernels(scope).map(drop)
        })
    }

    /// For a kernel that no probe has loaded. Loading may wait for all of the GPU's work.
    pub(super) fn load_with_deadline(
        &self,
        gpu: usize,
        operation: &'static str,
        load: fn(&Context, &ContextScope) -> Result<()>,
    ) -> Result<()> {
        let context = self.runtime.device(gpu)?.context.clone();
        let load = move || load(&context, &ContextScope::new(&*context.driver));
        let deadline = self.runtime.timeout.max(SLOWEST_SETUP);
        self.runtime.as_setup(|| {
            with_deadline(&self.runtime.driver, Some(gpu), operation, deadline, load)
        })?
    }

    fn communicator(&self, scope: &ContextScope, path: &Path) -> Result<Option<Arc<Communicator>>> {
        for hop in &path.hops {
            if let Method::Nccl(bridge) = hop.method {
                let ranks = [path.gpu_at(hop.from), path.gpu_at(hop.to), bridge];
                let mut gpus: Vec<usize> = ranks.into_iter().flatten().collect();
                gpus.sort_unstable();
                gpus.dedup();
                return self.runtime.communicator(scope, &gpus).map(Some);
            }
        }
        Ok(None)
    }

    /// See [`Pipeline::ring_demands`].
    #[inline]
    pub(super) fn ring_demands<'p>(
        &self,
        pipeline: &'p Pipeline,
        part_bytes: usize,
    ) -> impl Iterator<Item = RingDemand<'p>> + use<'p> {
        let (slot_bytes, host_rings) = match pipeline.channels[..] {
            [] => (0, 0),
            _ => (self.rings.slot_bytes(), self.rings.most_for_a_collective()),
        };
        pipeline.ring_demands(part_bytes, slot_bytes, host_rings)
    }

    /// What ring `index` of a demand is wanted for.
    fn ring_purpose(
        &self,
        priority: Priority,
        pipeline: &Pipeline,
        RingDemand {
            location, bytes, ..
        }: RingDemand,
        index: usize,
        slow_streams: SlowStreams,
    ) -> RingPurpose {
        RingPurpose {
            location,
            gpu: pipeline.streams[0].gpu,
            // A probe has a full-size ring already, for checking its bytes, so a small one would be waste.
            is_small: priority == Priority::Urgent
                && bytes <= self.rings.small_ring_bytes()
                && slow_streams.0 & SlowStreams::PROBE.0 == 0,
            key: mix(mix(pipeline.key, slow_streams.0), index as u64),
            gpus: pipeline.gpu_bits,
        }
    }

    /// A host ring that is not for any one copy.
    pub fn staging_purpose(&self, gpu: usize, node: Option<u32>) -> RingPurpose {
        RingPurpose {
            location: Location::Host(node),
            gpu,
            is_small: false,
            key: u64::MAX,
            gpus: 1 << (gpu % 64),
        }
    }

    /// Makes the rings, streams and events for so many `copies` of `bytes` at once.
    pub fn reserve(
        &self,
        scope: &ContextScope,
        executable: &Executable,
        bytes: usize,
        copies: usize,
    ) -> Result<()> {
        let program = &executable.program;
        let mut rings = Vec::new();
        let mut stream_gpus = Vec::new();
        for (index, part) in program.split(0..bytes.max(1), 1) {
            let pipeline = &program.pipelines[index];
            let part_bytes = part.len().div_ceil(pipeline.schedule.parts_a_buffer());
            for demand in self.ring_demands(pipeline, part_bytes) {
                let purpose = |index| {
                    self.ring_purpose(
                        program.priority,
                        pipeline,
                        demand,
                        index,
                        SlowStreams::default(),
                    )
                };
                rings.extend((0..demand.rings).map(purpose));
            }
            if pipeline.schedule.reduces_on_the_cpu() {
                self.cpu_threads.start()?;
            }
            stream_gpus.extend(pipeline.streams.iter().map(|stream| stream.gpu));
            // NCCL's events are on both GPUs.
            stream_gpus.extend(
                executable.communicators[index]
                    .iter()
                    .flatten()
                    .flat_map(|each| each.gpus()),
            );
        }
        if let Some(checked) = &executable.checked {
            stream_gpus.extend(checked.crossings.gpus().into_iter().flatten());
            self.ledgers
                .reserve(scope, checked.crossings.gpus(), copies)?;
        }
        for &purpose in &rings {
            let alike = rings.iter().filter(|other| {
                (other.location, other.is_small) == (purpose.location, purpose.is_small)
            });
            self.rings
                .reserve(scope, purpose, alike.count().saturating_mul(copies))?;
        }
        for &gpu in &stream_gpus {
            let streams = stream_gpus
                .iter()
                .filter(|&&other| other == gpu)
                .count()
                .saturating_mul(copies);
            let device = self.runtime.device(gpu)?;
            self.runtime
                .as_setup(|| device.reserve(scope, program.priority, streams, EVENTS_A_STREAM))?;
        }
        Ok(())
    }

    /// One that is still to be bound.
    #[inline]
    pub fn cursor<'a>(
        &'a self,
        scope: &'a ContextScope<'a>,
        job: &'a Job<'a>,
        priority: Priority,
    ) -> Cursor<'a> {
        Cursor::new(scope, &self.runtime, &self.cpu_threads, job, priority)
    }

    /// Queues jobs that do not conflict, a round of each in turn, so that none waits for the host to
    /// queue another. `fences` gets those of the jobs that are queued whole, also after an error.
    pub fn submit_all(
        &self,
        scope: &ContextScope,
        mut jobs: &[(&Executable, Job)],
        fences: &mut Vec<Fence>,
    ) -> Result<()> {
        while !jobs.is_empty() {
            let mut cursors: Vec<Cursor> = Vec::new();
            while let Some(((executable, job), rest)) = jobs.split_first()
                && cursors.len() < MOST_JOBS_AT_ONCE
            {
                let mut cursor = self.cursor(scope, job, executable.program.priority);
                // The ring that it would wait for may be one that this thread holds.
                match self.bind(
                    &mut cursor,
                    executable,
                    SlowStreams::default(),
                    cursors.is_empty(),
                ) {
                    Err(error) if error.is_retryable() && !cursors.is_empty() => break,
                    bound => bound?,
                }
                cursors.push(cursor);
                jobs = rest;
            }
            if let Err(error) = run_in_rotation(&mut cursors, fences) {
                for cursor in &mut cursors {
                    cursor.note_failure(&error);
                }
                return Err(error);
            }
        }
        Ok(())
    }

    /// Finds what the job must wait for, and the streams and rings for it. Nothing that touches
    /// memory is queued yet, so an error here leaves no trace. Unless it `may_wait`, having no free ring is a timeout.
    #[inline]
    pub fn bind<'a>(
        &'a self,
        cursor: &mut Cursor<'a>,
        executable: &'a Executable,
        extra: SlowStreams,
        may_wait: bool,
    ) -> Result<()> {
        cancellation::check()?;
        let Cursor { scope, job, .. } = *cursor;
        let Program {
            pipelines,
            priority,
        } = &executable.program;
        let users = &mut cursor.earlier_users;
        job.buffers().find_earlier_users(scope, *priority, users)?;
        users.slow_streams |= extra;
        if let Some(window) = job.window {
            for fence in window.after {
                users.add(None, fence.clone());
            }
            users.slow_streams = window.slow_streams;
        }

        let slow_streams = users.slow_streams;
        let timeout = if may_wait {
            self.runtime.timeout
        } else {
            Duration::ZERO
        };
        for (index, bytes) in executable.program.split(job.bytes(), job.moves.unit()) {
            let (pipeline, communicators) = (&pipelines[index], &executable.communicators[index]);
            let carriers = communicators.iter().flatten().cloned().map(Carrier::Nccl);
            cursor.earlier_users.carriers.extend(carriers);
            // Only a ring that is needed is waited for, since two threads that each held some and waited
            // for more could wait for each other.
            let lend = |demand: RingDemand, number, is_needed| {
                let purpose = self.ring_purpose(*priority, pipeline, demand, number, slow_streams);
                let ring = match is_needed {
                    true => Some(self.rings.lend(scope, purpose, timeout)?),
                    false => self.rings.lend_spare(scope, purpose)?,
                };
                Ok(ring.map(BoundRing::Lent))
            };
            let place = |part_bytes| Channels::place(self.ring_demands(pipeline, part_bytes), lend);
            let mut bound =
                BoundPipeline::new((index, pipeline), communicators, job, bytes, place)?;
            for &stream in &pipeline.streams {
                let purpose = stream_purpose(pipeline, stream, *priority, slow_streams);
                let queue = self
                    .runtime
                    .device(stream.gpu)?
                    .shared_queue(scope, purpose)?;
                if !job.may_wait {
                    queue.stream().check_has_room(scope)?;
                }
                bound.queues.push(Some(queue));
            }
            cursor.pipelines.push(bound);
        }
        // A probe compares its bytes themselves.
        let Some(checked) = executable
            .checked
            .as_ref()
            .filter(|_| extra != SlowStreams::PROBE)
        else {
            return Ok(());
        };
        let ledger = self.ledgers.lend(scope, checked.crossings.gpus())?;
        let lease = self.checksum_queues(cursor, *priority);
        cursor.add_checksums((&checked.crossings, Some(checked)), ledger.into(), lease)
    }

    /// See [`Cursor::add_checksums`].
    pub(super) fn checksum_queues<'a>(
        &'a self,
        cursor: &Cursor<'a>,
        priority: Priority,
    ) -> impl FnMut(usize, bool, bool) -> Result<Option<Queue<'a>>> + use<'a> {
        let (scope, may_wait) = (cursor.scope, cursor.job.may_wait);
        let name = StreamName {
            gpu: 0,
            role: Role::Local,
            link: usize::MAX,
        };
        let purpose = stream_purpose(
            cursor.pipelines[0].pipeline,
            name,
            priority,
            cursor.earlier_users.slow_streams,
        );
        move |gpu, receives, is_needed| {
            let device = self.runtime.device(gpu)?;
            let queue = match is_needed {
                true => Some(device.shared_queue(scope, purpose)?),
                false => device.spare_queue(scope, purpose.for_checksums(receives))?,
            };
            if let Some(queue) = queue.as_ref().filter(|_| !may_wait) {
                queue.stream().check_has_room(scope)?;
            }
            Ok(queue)
        }
    }
}

#[inline]
pub(super) fn stream_purpose(
    pipeline: &Pipeline,
    StreamName { role, link, .. }: StreamName,
    priority: Priority,
    slow_streams: SlowStreams,
) -> StreamPurpose {
    StreamPurpose {
        key: mix(
            mix(pipeline.key, slow_streams.0),
            (link as u64) << 8 | role as u64,
        ),
        priority,
        role,
        slow_streams: slow_streams.0,
    }
}
