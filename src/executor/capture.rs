//! Runs programs into a graph: a caller's that is being captured, or a recording of our own.

use std::sync::Arc;
use std::time::Duration;

use super::bind::{Executable, Executor};
use super::buffers::Buffers;
use super::channels::{BoundRing, Channels};
use super::cursor::Cursor;
use super::job::Job;
use super::pipeline::BoundPipeline;
use crate::device::{
    Blame, Carrier, Comparisons, Device, Fence, Graph, Queue, SlowStreams, StreamPurpose,
};
use crate::driver::{Capture, ContextScope, StreamHandle};
use crate::error::{Error, Result};
use crate::lifetime::{Access, Captured, CapturedUse, GraphRing, GraphRings, Ledger, Sharers};
use crate::plan::path::Role;
use crate::program::RingDemand;
use crate::route::Priority;

/// The caller's streams of one call that are in a capture.
pub(crate) struct CapturedStreams<'a> {
    pub(super) capture: Capture,
    /// At least one.
    pub(super) streams: Vec<(&'a Arc<Device>, StreamHandle)>,
}

/// Jobs as a graph of our own, with the rings that it passes through.
pub(crate) struct Recording {
    graph: Graph,
    rings: Vec<Arc<GraphRing>>,
    /// Each launch makes one comparison in each.
    ledgers: Vec<(Arc<Ledger>, Blame)>,
    /// Recordings with the same key keep to one stream, and share their rings.
    purpose: StreamPurpose,
}

impl Recording {
    /// After a launch that may or may not have been made, or whose verdict was lost, its comparisons can no longer be told apart.
    pub fn has_lost_count(&self) -> bool {
        self.ledgers
            .iter()
            .any(|(ledger, _)| ledger.has_lost_count())
    }
}

fn ledger_of(cursor: &Cursor) -> Option<(Arc<Ledger>, Blame)> {
    let checksums = cursor.checksums.as_ref()?;
    Some((checksums.ledger.clone(), checksums.blame?.clone()))
}

/// The capture streams of one call, each with the last job that took it. The least recently taken come first.
#[derive(Default)]
struct Branches<'a>(Vec<(Role, usize, Queue<'a>)>);

impl<'a> Branches<'a> {
    /// Each branch takes a hardware queue, so jobs share branches beyond a few of each role.
    fn take(
        &mut self,
        (device, role): (&'a Device, Role),
        job: usize,
        create: impl FnOnce() -> Result<Queue<'a>>,
    ) -> Result<Queue<'a>> {
        let most = if role == Role::ToPeer { 4 } else { 2 };
        let is_alike =
            |branch: &(Role, usize, Queue)| (branch.2.device.gpu, branch.0) == (device.gpu, role);
        let is_full = self.0.iter().filter(|branch| is_alike(branch)).count() >= most;
        let oldest = self
            .0
            .iter()
            .position(|branch| is_full && is_alike(branch) && branch.1 != job);
        let queue = match oldest {
            Some(index) => self.0.remove(index).2,
            None => create()?,
        };
        self.0.push((role, job, queue.share()));
        Ok(queue)
    }
}

/// Jobs that take the same paths, and wait for the same streams of the caller's, have the same key.
fn key_of(jobs: &[(&Executable, Job)]) -> u64 {
    let (mut key, mut slow_streams) = (0_u64, SlowStreams::default());
    for (executable, job) in jobs {
        for pipeline in &executable.program.pipelines {
            key = key.wrapping_add(pipeline.key);
        }
        for (_, device, stream) in job.buffers().callers_streams() {
            slow_streams |= SlowStreams::callers_stream(device.gpu, stream);
        }
    }
    key.wrapping_add(slow_streams.0)
}

impl CapturedStreams<'_> {
    /// The capture, with the stream whose launches stand for the call.
    pub(super) fn origin(&self) -> (Capture, &Arc<Device>, StreamHandle) {
        (self.capture, self.streams[0].0, self.streams[0].1)
    }

    pub fn gpu(&self) -> usize {
        self.streams[0].0.gpu
    }
}

impl<'a> Buffers<'a> {
    /// Waits for the work that a captured call on these buffers comes after, and says what the call does to them.
    pub(super) fn uses_in_a_graph(
        &self,
        scope: &ContextScope,
        timeout: Duration,
    ) -> Result<Vec<CapturedUse>> {
        let mut earlier = Vec::new();
        self.for_each_tracked(|used| {
            let uses = &used.allocation.uses;
            earlier.extend(uses.conflicting_fences(&used.footprint, used.access));
        });
        // A capture cannot wait for a fence from outside it, so the host does.
        for fence in earlier {
            fence.wait(
                scope,
                "earlier work on the buffers of a captured copy",
                timeout,
            )?;
        }
        self.wait_for_plain_writes(scope)?;
        Ok(self.as_captured())
    }

    /// `None` if none of their streams is in a capture. Asking harms no capture.
    pub fn captured_streams(&self, scope: &ContextScope) -> Result<Option<CapturedStreams<'a>>> {
        let mut found: Option<Capture> = None;
        let mut streams = Vec::new();
        let mut gpu_outside = None;
        for (_, device, stream) in self.callers_streams() {
            let Some((capture, handle)) = device.capture_to_join(scope, stream)? else {
                gpu_outside = Some(device.gpu);
                continue;
            };
            if found.get_or_insert(capture).id != capture.id {
                return Err(Error::capturing(
                    device.gpu,
                    "another stream of this copy is in a different capture; keep a copy's streams in one",
                ));
            }
            streams.push((device, handle));
        }
        let Some(capture) = found else {
            return Ok(None);
        };
        if let Some(gpu) = gpu_outside {
            return Err(Error::capturing(
                streams[0].0.gpu,
                format!(
                    "a stream on GPU {gpu}, which was named or is a buffer's own, is not, so launches would race with its work; make it join the capture, by having it wait for the captured stream"
                ),
            ));
        }
        Ok(Some(CapturedStreams { capture, streams }))
    }
}

impl Executor {
    /// Adds the jobs to a caller's graph, which then keeps all that they touch alive. `buffers` are
    /// those of all the jobs. It gives the comparisons that the graph's launches will make.
    pub fn add_to_capture(
        &self,
        scope: &ContextScope,
        captured: &CapturedStreams,
        jobs: &[(&Executable, Job)],
        buffers: Buffers,
    ) -> Result<Vec<Arc<Comparisons>>> {
        let uses = buffers.uses_in_a_graph(scope, self.runtime.timeout)?;
        let CapturedStreams {
            capture,
            ref streams,
        } = *captured;
        let (device, stream) = streams[0];
        let sharers = Sharers::Branch((capture.id, device.gpu, stream));
        let mut rings = GraphRings::new(&self.graph_rings, &self.rings, sharers);
        let mut cursors = match self.bind_for_graph(scope, capture, jobs, &mut rings) {
            Err(Error::OutOfPinnedMemory { bytes }) => {
                let reason = format!(
                    "{bytes} more bytes cannot be pinned for its rings; destroy graphs that are no longer launched, or raise `pinned_limit` or the system's limit"
                );
                return Err(Error::capturing(device.gpu, reason));
            }
            cursors => cursors?,
        };
        let ledgers = Vec::from_iter(cursors.iter().filter_map(ledger_of));
        let calls = self.runtime.captured_calls(scope, captured.origin())?;
        let is_first_checked = !ledgers.is_empty() && !calls.has_comparisons();
        for checksums in cursors
            .iter_mut()
            .filter_map(|cursor| cursor.checksums.as_mut())
        {
            checksums.failure_count =
                Some(calls.failure_count(scope, &self.ledgers, device.gpu)?);
        }
        let add_nodes = || fork_and_join(scope, streams, &mut cursors);
        let kept = (rings.into_taken(), ledgers);
        self.runtime.capture_call(
            scope,
            (capture, device, stream),
            uses,
            (kept, Captured::Copies),
            add_nodes,
        )?;
        let launches_of = |cursor: &Cursor| {
            let (ledger, blame) = ledger_of(cursor)?;
            let launches = ledger.finish_capture(&blame);
            calls.add_comparisons(&launches);
            Some(launches)
        };
        let launches = cursors.iter().filter_map(launches_of).collect();
        if is_first_checked {
            self.runtime.update_watch_lists(&[calls], None);
        }
        Ok(launches)
    }

    /// The graph runs the jobs `runs` times, one run after another.
    pub fn record(
        &self,
        scope: &ContextScope,
        jobs: &[(&Executable, Job)],
        runs: usize,
    ) -> Result<Recording> {
        let first = &jobs[0].0.program.pipelines[0];
        let device = self.runtime.device(first.streams[0].gpu)?;
        let key = key_of(jobs);
        let mut rings = GraphRings::new(&self.graph_rings, &self.rings, Sharers::Recordings(key));
        let pipelines = jobs.iter().flat_map(|job| &job.0.program.pipelines);
        for stream in pipelines.flat_map(|pipeline| &pipeline.streams) {
            (self.runtime.device(stream.gpu)?).complete_shared_streams(scope)?;
        }
        let mut ledgers = Vec::new();
        let graph = Graph::record(scope, device, |capture, stream| {
            for _ in 0..runs {
                rings.start_again();
                let mut cursors = self.bind_for_graph(scope, capture, jobs, &mut rings)?;
                ledgers.extend(cursors.iter().filter_map(ledger_of));
                fork_and_join(scope, &[(device, stream)], &mut cursors)?;
            }
            Ok(())
        });
        ledgers.iter().for_each(|(ledger, _)| ledger.finish(None));
        for device in self.runtime.devices() {
            device.destroy_unused_streams(scope);
        }
        let is_bulk = jobs
            .iter()
            .any(|(executable, _)| executable.program.priority == Priority::Bulk);
        let purpose = StreamPurpose {
            key,
            priority: if is_bulk {
                Priority::Bulk
            } else {
                Priority::Urgent
            },
            role: first.streams[0].role,
            slow_streams: 0,
        };
        Ok(Recording {
            graph: graph?,
            rings: rings.into_taken(),
            ledgers,
            purpose,
        })
    }

    /// Launches a recording, ordered as a copy of its `buffers` is. The caller's streams are still to
    /// be made to wait for it.
    pub fn replay(
        &self,
        scope: &ContextScope,
        recording: &Recording,
        buffers: Buffers,
        extra: SlowStreams,
    ) -> Result<Fence> {
        let priority = recording.purpose.priority;
        let mut users = buffers.earlier_users(scope, priority)?;
        users.slow_streams |= extra;
        let SlowStreams(slow_streams) = users.slow_streams;
        let purpose = StreamPurpose {
            key: recording.purpose.key ^ slow_streams,
            slow_streams,
            ..recording.purpose
        };
        let queue = recording.graph.device.shared_queue(scope, purpose)?;
        if priority == Priority::Bulk {
            users.slow_streams |= SlowStreams::bulk_stream(queue.stream());
        }
        let timeout = self.runtime.timeout;
        let rings = recording.rings.iter().map(|ring| &ring.memory);
        let mut _guard = None;
        if !recording.rings.is_empty() {
            _guard = Some(
                self.graph_rings
                    .lock_launches(recording.purpose.key, timeout)?,
            );
        }
        for ring in rings.clone() {
            for fence in ring
                .uses
                .conflicting_fences(&ring.footprint(), Access::Write)
            {
                users.add(None, fence);
            }
        }
        for (ledger, blame) in &recording.ledgers {
            ledger.begin();
            users
                .carriers
                .push(Carrier::of_own_comparison(ledger.next_comparison(blame)));
        }
        let ledgers = recording.ledgers.iter().map(|(ledger, _)| ledger);
        match buffers.run_on(scope, &queue, users, || {
            recording.graph.launch(scope, &queue, timeout)
        }) {
            Ok(fence) => {
                ledgers.for_each(|ledger| ledger.finish(Some(&fence)));
                for ring in rings {
                    ring.uses
                        .add(scope, ring.footprint(), Access::Write, &fence);
                }
                Ok(fence)
            }
            Err(error) => {
                if let Some(fence) = queue.fence_after_failure(scope, &error, timeout) {
                    ledgers
                        .take(1)
                        .for_each(|ledger| ledger.guard_until(&fence));
                    for ring in rings {
                        ring.uses
                            .add_unordered(ring.footprint(), Access::Write, &fence);
                    }
                }
                Err(error)
            }
        }
    }

    /// Finds streams and rings for the jobs. It adds nothing to the graph, so an error harms nothing.
    fn bind_for_graph<'a>(
        &'a self,
        scope: &'a ContextScope<'a>,
        capture: Capture,
        jobs: &'a [(&'a Executable, Job<'a>)],
        rings: &mut GraphRings,
    ) -> Result<Vec<Cursor<'a>>> {
        let (mut cursors, mut branches) = (Vec::new(), Branches::default());
        let pinned_demand = |(executable, job): &(&Executable, Job)| {
            let mut pipelines = executable.program.pipelines.iter();
            match pipelines.any(|pipeline| pipeline.schedule.host_nodes() > 0) {
                true => job.total_bytes().min(self.rings.host_ring_bytes()),
                false => 0,
            }
        };
        rings.wanted_later = jobs.iter().map(pinned_demand).sum();
        for (number, each @ (executable, job)) in jobs.iter().enumerate() {
            rings.wanted_later -= pinned_demand(each);
            let program = &executable.program;
            let mut cursor = self.cursor(scope, job, program.priority);
            for (index, bytes) in program.split(job.bytes(), job.moves.unit()) {
                let (pipeline, communicators) =
                    (&program.pipelines[index], &executable.communicators[index]);
                let take = |demand: RingDemand, _, is_needed| {
                    let place = (demand.location, pipeline.streams[0].gpu);
                    let ring = rings.take(scope, place, demand.bytes, is_needed)?;
                    Ok(ring.map(BoundRing::Owned))
                };
                let place =
                    |part_bytes| Channels::place(self.ring_demands(pipeline, part_bytes), take);
                let mut bound =
                    BoundPipeline::new((index, pipeline), communicators, job, bytes, place)?;
                for stream in &pipeline.streams {
                    let device = self.runtime.device(stream.gpu)?;
                    let create = || device.capture_queue(scope, Some(capture.id));
                    let queue = branches.take((device, stream.role), number, create)?;
                    bound.queues.push(Some(queue));
                }
                cursor.pipelines.push(bound);
            }
            if let Some(checked) = &executable.checked {
                let ledger = self.ledgers.lend(scope, checked.crossings.gpus())?;
                let lease = |gpu, _, is_needed: bool| {
                    let device = self.runtime.device(gpu)?;
                    // The driver may give a branch a hardware queue that hung work blocks.
                    if !is_needed && device.hung_probes(scope) > 0 {
                        return Ok(None);
                    }
                    let create = || device.capture_queue(scope, Some(capture.id));
                    branches
                        .take((device, Role::Local), number, create)
                        .map(Some)
                };
                cursor.add_checksums((&checked.crossings, Some(checked)), ledger.into(), lease)?;
            }
            cursors.push(cursor);
        }
        Ok(cursors)
    }
}

/// Puts the cursors' steps in the graph, after what `origins` have captured so far, and before what
/// they capture next.
fn fork_and_join(
    scope: &ContextScope,
    origins: &[(&Arc<Device>, StreamHandle)],
    cursors: &mut [Cursor],
) -> Result<()> {
    let join = |end: &Fence| {
        for &(device, stream) in origins {
            end.order_before(scope, device, stream)?;
        }
        Ok(())
    };
    let mut forks = Vec::new();
    for &(device, stream) in origins {
        forks.push(device.record(scope, stream)?);
    }
    let mut ends = Vec::new();
    let mut outcome = Ok(());
    for cursor in cursors {
        if let Err(error) = fork(scope, &forks, cursor.queues()) {
            outcome = Err(error);
            break;
        }
        match cursor.capture() {
            Ok(end) => ends.extend(end),
            Err(error) => {
                // A capture cannot end while a stream of it is not joined back.
                ends.extend(
                    cursor
                        .queues()
                        .filter_map(|queue| queue.fence(scope, &[]).ok()),
                );
                outcome = Err(error);
                break;
            }
        }
    }
    for end in &ends {
        outcome = outcome.and(join(end));
    }
    outcome
}

fn fork<'q, 'd: 'q>(
    scope: &ContextScope,
    forks: &[Fence],
    queues: impl Iterator<Item = &'q Queue<'d>>,
) -> Result<()> {
    for queue in queues {
        for fence in forks {
            queue.wait_for(scope, fence)?;
        }
    }
    Ok(())
}
