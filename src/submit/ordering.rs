//! Orders one operation after the earlier users of its buffers, and the later ones after it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::job::Job;
use crate::device::{Blockers, Communicators, Device, Fence, Queue};
use crate::driver::{ContextScope, StreamHandle, Wait};
use crate::error::{Error, Result};
use crate::layout::{Footprint, Layout};
use crate::lifetime::{Access, Allocation};
use crate::memory::{CallerStream, Region};
use crate::plan::path::Buffer;
use crate::plan::request::Side;
use crate::route::Priority;

/// With more earlier users than this, as in a batch, it pays to look for those that others imply.
const FEW_FENCES: usize = 8;
/// So many moves of one operation to one allocation, or from it, are tracked one by one.
const MOST_TOUCHES: usize = 64;

/// What an operation does to an allocation.
#[derive(Clone)]
struct Touch<'a> {
    buffer: Buffer,
    allocation: &'a Arc<Allocation>,
    footprint: Footprint,
    access: Access,
    /// False if the footprint takes in bytes that are not touched.
    is_exact: bool,
}

/// The ends of one operation, and the caller's streams that it is to be ordered with.
#[derive(Clone, Copy)]
pub(crate) struct Buffers<'a> {
    ends: Ends<'a>,
    streams: &'a [CallerStream],
}

#[derive(Clone, Copy)]
enum Ends<'a> {
    /// All of each is touched.
    Whole {
        src: Option<&'a Region<'a>>,
        dsts: &'a [Region<'a>],
    },
    /// Of a job's window, only those bytes are.
    Jobs(&'a [Job<'a>]),
}

/// What must pass before an operation touches its buffers.
#[derive(Default)]
pub(crate) struct EarlierUsers {
    /// Each with the buffer that it uses, or `None` if it may use any.
    fences: SmallVec<[(Option<Buffer>, Fence); 4]>,
    /// Those that carried bytes which the operation reads.
    pub communicators: Communicators,
    pub blockers: Blockers,
}

impl EarlierUsers {
    /// Those that a stage must wait for, which touches these buffers.
    pub(super) fn of(&self, buffers: &[Buffer]) -> impl Iterator<Item = &Fence> {
        let applies = move |used: Option<Buffer>| match used {
            Some(used) => buffers.contains(&used),
            None => buffers
                .iter()
                .any(|buffer| !matches!(buffer, Buffer::Ring(_))),
        };
        self.fences
            .iter()
            .filter(move |(used, _)| applies(*used))
            .map(|(_, fence)| fence)
    }

    /// Adds one that any buffer's stages wait for, unless it is here already.
    pub(super) fn add_for_all(&mut self, fence: Fence) {
        if !self
            .fences
            .iter()
            .any(|(used, other)| used.is_none() && other.is_same(&fence))
        {
            self.fences.retain(|(_, other)| !other.is_same(&fence));
            self.add(None, fence);
        }
    }

    pub(super) fn add(&mut self, buffer: Option<Buffer>, fence: Fence) {
        self.fences.push((buffer, fence));
    }

    /// Drops each fence that a later one on the same stream stands for, since every wait is a call.
    #[cold]
    fn keep_the_latest(&mut self) {
        let implies = |later: &Fence, earlier: &Fence| {
            later.is_same(earlier) || later.follows_on_stream(earlier)
        };
        for (buffer, fence) in std::mem::take(&mut self.fences) {
            // There are few streams, so looking only at the last few keeps this linear.
            let mut recent = self.fences.iter_mut().rev().take(4 * FEW_FENCES);
            match recent.find(|(theirs, other)| {
                *theirs == buffer && (implies(other, &fence) || implies(&fence, other))
            }) {
                Some((_, other)) if implies(&fence, other) => *other = fence,
                Some(_) => {}
                None => self.fences.push((buffer, fence)),
            }
        }
    }

    pub fn into_fences(self) -> Vec<Fence> {
        self.fences.into_iter().map(|(_, fence)| fence).collect()
    }
}

pub(super) type CallersStreams<'a> = SmallVec<[(Option<Buffer>, &'a Arc<Device>, StreamHandle); 2]>;

impl<'a> Buffers<'a> {
    pub fn new(
        src: Option<&'a Region<'a>>,
        dsts: &'a [Region<'a>],
        streams: &'a [CallerStream],
    ) -> Self {
        Self {
            ends: Ends::Whole { src, dsts },
            streams,
        }
    }

    /// At least one, and all with the same streams.
    #[inline]
    pub fn of_jobs(jobs: &'a [Job<'a>]) -> Self {
        Self {
            ends: Ends::Jobs(jobs),
            streams: jobs[0].streams,
        }
    }

    /// Visits each end, with the layout and the gathered bytes that say which of it is touched.
    #[inline]
    fn for_each_region(&self, mut visit: impl FnMut(Buffer, &'a Region<'a>, Layout, Range<usize>)) {
        let mut whole = |buffer, region: &'a Region<'a>| {
            visit(
                buffer,
                region,
                Layout::Contiguous(region.bytes),
                0..region.bytes,
            )
        };
        let jobs = match self.ends {
            Ends::Jobs(jobs) => jobs,
            Ends::Whole { src, dsts } => {
                if let Some(src) = src {
                    whole(Buffer::Source, src);
                }
                for (index, dst) in dsts.iter().enumerate() {
                    whole(Buffer::Destination(index), dst);
                }
                return;
            }
        };
        for operands in jobs.iter().filter_map(|job| job.collective) {
            for (member, input) in operands
                .inputs
                .iter()
                .enumerate()
                .filter(|_| !operands.shape.is_in_place)
            {
                whole(Buffer::Input(member), input);
            }
            for (member, output) in operands.outputs.iter().enumerate() {
                whole(Buffer::Destination(member), output);
            }
        }
        for job in jobs.iter().filter(|job| job.collective.is_none()) {
            for (part, bytes) in job.parts.within(job.bytes()) {
                visit(Buffer::Source, part.src, part.layout, bytes.clone());
                for (index, dst) in part.dsts.iter().enumerate() {
                    visit(Buffer::Destination(index), dst, part.layout, bytes.clone());
                }
            }
        }
    }

    /// Visits each end whose uses we track, with what the operation does to it.
    #[inline]
    fn for_each_touch(&self, mut visit: impl FnMut(Touch<'a>)) {
        self.for_each_region(|buffer, region, layout, bytes| {
            let Some(allocation) = region.allocation else {
                return;
            };
            let (side, access) = match buffer {
                Buffer::Source | Buffer::Input(_) => (Side::Source, Access::Read),
                _ => (Side::Destination, Access::Write),
            };
            visit(Touch {
                buffer,
                allocation,
                footprint: Footprint::new(layout, bytes, side, region.address),
                access,
                is_exact: true,
            });
        });
    }

    /// The same, but very many touches of one allocation become one that spans them all. Otherwise
    /// tracking them would take quadratic time.
    #[inline]
    fn for_each_tracked(&self, mut visit: impl FnMut(Touch<'a>)) {
        let moves = match self.ends {
            Ends::Whole { .. } => 1,
            Ends::Jobs(jobs) => jobs.iter().map(|job| job.parts.count()).sum(),
        };
        if moves <= MOST_TOUCHES {
            return self.for_each_touch(visit);
        }
        let mut touches = Vec::new();
        self.for_each_touch(|touch| touches.push(touch));
        let key = |touch: &Touch| (touch.allocation.id, touch.access == Access::Write);
        touches.sort_by_key(key);
        for alike in touches.chunk_by(|a, b| key(a) == key(b)) {
            if alike.len() <= MOST_TOUCHES {
                alike.iter().cloned().for_each(&mut visit);
                continue;
            }
            let mut bounds = alike[0].footprint.bounds.clone();
            for touch in alike {
                bounds.start = bounds.start.min(touch.footprint.bounds.start);
                bounds.end = bounds.end.max(touch.footprint.bounds.end);
            }
            visit(Touch {
                footprint: bounds.into(),
                is_exact: false,
                ..alike[0]
            });
        }
    }

    /// Those whose uses we track.
    pub fn allocations(&self) -> Vec<(Arc<Allocation>, Access)> {
        let mut allocations = Vec::new();
        self.for_each_tracked(|touch| allocations.push((touch.allocation.clone(), touch.access)));
        allocations
    }

    /// The unfinished work of ours that the operation must come after.
    pub(super) fn conflicting_fences(&self) -> Vec<Fence> {
        let mut fences = Vec::new();
        self.for_each_tracked(|touch| {
            fences.extend(
                touch
                    .allocation
                    .uses
                    .conflicting_fences(&touch.footprint, touch.access),
            )
        });
        fences
    }

    pub(super) fn names(&self, gpu: usize, stream: StreamHandle) -> bool {
        self.streams
            .iter()
            .any(|named| (named.device.gpu, named.handle) == (gpu, stream))
    }

    /// Each of the caller's streams once, whether it is named or is a buffer's own.
    pub(super) fn callers_streams(&self) -> CallersStreams<'a> {
        let mut streams = CallersStreams::new();
        let mut add = |buffer, device: &'a Arc<Device>, stream| match streams
            .iter_mut()
            .find(|known| (known.1.gpu, known.2) == (device.gpu, stream))
        {
            Some(known) => known.0 = known.0.filter(|_| known.0 == buffer),
            None => streams.push((buffer, device, stream)),
        };
        self.for_each_region(|buffer, region, _, _| {
            if let Some((device, stream)) = region.owners_stream {
                add(Some(buffer), device, stream);
            }
        });
        for named in self.streams {
            add(None, &named.device, named.handle);
        }
        streams
    }

    fn has_callers_streams(&self) -> bool {
        let mut has_any = !self.streams.is_empty();
        self.for_each_region(|_, region, _, _| has_any |= region.owners_stream.is_some());
        has_any
    }

    /// Queues nothing but events, so an error here leaves no trace.
    #[inline]
    pub fn find_earlier_users(
        &self,
        scope: &ContextScope,
        priority: Priority,
        users: &mut EarlierUsers,
    ) -> Result<()> {
        self.for_each_tracked(|touch| {
            touch
                .allocation
                .uses
                .conflicts(&touch.footprint, touch.access, |fence, earlier| {
                    if touch.access == Access::Read && earlier == Access::Write {
                        fence.pass_on_communicators(&mut users.communicators);
                    }
                    users.add(Some(touch.buffer), fence.clone());
                });
        });
        let tracked = users.fences.len();
        if self.has_callers_streams() {
            for named in self.streams {
                named.check_not_capturing(scope)?;
            }
            for (buffer, device, stream) in self.callers_streams() {
                let fence = device.record(scope, stream, &[])?;
                users.blockers |= fence.blockers();
                users.add(buffer, fence);
            }
        }
        for (_, fence) in &users.fences[..tracked] {
            // A quarantined buffer is refused.
            fence.event()?;
            // A fence that nobody has looked at may have passed long ago, and then blocks nothing.
            let blockers = users.blockers | fence.blockers().inherited(priority);
            if blockers != users.blockers && !fence.has_passed(scope, Wait::Never)? {
                users.blockers = blockers;
            }
        }
        if tracked > FEW_FENCES {
            users.keep_the_latest();
        }
        Ok(())
    }

    pub fn earlier_users(&self, scope: &ContextScope, priority: Priority) -> Result<EarlierUsers> {
        let mut users = EarlierUsers::default();
        self.find_earlier_users(scope, priority, &mut users)?;
        Ok(users)
    }

    /// Notes that `fence` ends the operation, for our own later copies and for frees.
    #[inline]
    pub fn note_use(&self, scope: &ContextScope, fence: &Fence) {
        self.for_each_tracked(|touch| {
            let uses = &touch.allocation.uses;
            if touch.is_exact {
                uses.add(scope, touch.footprint, touch.access, fence);
            } else {
                uses.add_bounds(scope, touch.footprint, touch.access, fence);
            }
        });
    }

    /// Makes the caller's streams wait for `fence`. Where one cannot be made to, the host waits,
    /// since the caller may be about to free the memory on it.
    #[inline]
    pub fn hold_streams(
        &self,
        scope: &ContextScope,
        fence: &Fence,
        timeout: Duration,
    ) -> Result<()> {
        if !self.has_callers_streams() {
            return Ok(());
        }
        for (_, device, stream) in self.callers_streams() {
            if let Err(error) = fence.order_before(scope, device, stream) {
                _ = fence.wait(scope, "a copy", timeout);
                return Err(error);
            }
        }
        Ok(())
    }

    /// After a failure halfway, keeps the buffers from being freed or reused while `queue` may
    /// still touch them. Returns what stands for its work, if anything must.
    pub fn guard_after_failure(
        &self,
        scope: &ContextScope,
        queue: &Queue,
        cause: &Error,
        timeout: Duration,
    ) -> Option<Fence> {
        let fence = queue.fence_after_failure(scope, cause, timeout)?;
        self.for_each_tracked(|touch| {
            touch
                .allocation
                .uses
                .add_unordered(touch.footprint, touch.access, &fence)
        });
        _ = self.hold_streams(scope, &fence, timeout);
        Some(fence)
    }

    /// Runs an operation that lives on one stream: after `users`, and noted for later ones.
    pub fn run_on(
        &self,
        scope: &ContextScope,
        queue: &Queue,
        users: EarlierUsers,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<Fence> {
        let queue_all = || {
            for (_, fence) in &users.fences {
                queue.wait_for(scope, fence)?;
            }
            work()?;
            queue.last_fence(scope, [queue], &users.communicators, users.blockers)
        };
        let queued = queue_all();
        match &queued {
            Ok(fence) => self.note_use(scope, fence),
            Err(error) => _ = self.guard_after_failure(scope, queue, error, queue.device.timeout),
        }
        queued
    }
}
