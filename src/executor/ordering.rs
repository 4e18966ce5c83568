//! Orders one operation after the earlier users of its buffers, and the later ones after it.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::buffers::Buffers;
use crate::device::{Carriers, Fence, Queue, SlowStreams};
use crate::driver::{ContextScope, StreamHandle, Wait};
use crate::error::{Error, Result};
use crate::lifetime::{Access, CapturedCalls};
use crate::plan::path::Buffer;
use crate::route::Priority;

/// With more earlier users than this, as in a batch, it pays to look for those that others imply.
const FEW_FENCES: usize = 8;

/// What must pass before an operation touches its buffers.
#[derive(Default)]
pub(crate) struct EarlierUsers {
    /// Each with the buffer that it uses, or `None` if it may use any.
    fences: SmallVec<[(Option<Buffer>, Fence); 4]>,
    /// Those that carried bytes which the operation reads.
    pub carriers: Carriers,
    pub slow_streams: SlowStreams,
}

impl EarlierUsers {
    /// Those that a stage must wait for, which touches these buffers.
    pub(super) fn of(&self, buffers: &[Buffer]) -> impl Iterator<Item = &Fence> {
        let applies =
            |used: Option<Buffer>| used.map_or(!buffers.is_empty(), |used| buffers.contains(&used));
        self.fences
            .iter()
            .filter(move |(used, _)| applies(*used))
            .map(|(_, fence)| fence)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Fence> {
        self.fences.iter().map(|(_, fence)| fence)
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

impl Buffers<'_> {
    /// The callers' graphs that must be ordered with those of the operation's uses that are wanted.
    #[inline]
    pub(super) fn graphs_in_conflict(
        &self,
        is_wanted: impl Fn(Access) -> bool,
    ) -> Vec<Arc<CapturedCalls>> {
        let mut found = Vec::new();
        self.for_each_use_of(
            |allocation| !allocation.graph_uses.is_empty(),
            |used| {
                if is_wanted(used.access) {
                    let graph_uses = &used.allocation.graph_uses;
                    graph_uses.find_conflicts(&used.footprint.bounds, used.access, &mut found);
                }
            },
        );
        found
    }

    /// Whether the launches of a caller's graph must wait for the operation.
    pub fn are_used_by_a_graph(&self) -> bool {
        (self.graphs_in_conflict(|_| true).iter()).any(|calls| calls.launches.has_events())
    }

    /// Queues nothing but events, so an error here leaves no trace.
    #[inline]
    pub fn find_earlier_users(
        &self,
        scope: &ContextScope,
        priority: Priority,
        users: &mut EarlierUsers,
    ) -> Result<()> {
        for named in self.streams {
            named.check_not_capturing(scope)?;
        }
        self.find_earlier_users_beside(scope, priority, None, users)
    }

    /// The same for an operation that runs on a caller's stream, with that stream's GPU. No stream is being captured.
    #[inline]
    pub(super) fn find_earlier_users_beside(
        &self,
        scope: &ContextScope,
        priority: Priority,
        own: Option<(usize, StreamHandle)>,
        users: &mut EarlierUsers,
    ) -> Result<()> {
        self.find_carriers_of_reads(scope, &mut users.carriers)?;
        self.for_each_tracked(|used| {
            let uses = &used.allocation.uses;
            uses.conflicts(&used.footprint, used.access, |fence| {
                users.add(Some(used.buffer), fence.clone());
            });
        });
        for calls in self.graphs_in_conflict(|_| true) {
            if let Some(fence) = calls.launches.fence(scope)? {
                users.add(None, fence);
            }
        }
        let tracked = users.fences.len();
        if self.has_callers_streams() {
            for (buffer, device, stream) in self.callers_streams_beside(own) {
                let fence = device.record(scope, stream)?;
                users.slow_streams |= fence.slow_streams();
                users.add(buffer, fence);
            }
        }
        for (_, fence) in &users.fences[..tracked] {
            // A quarantined buffer is refused.
            fence.event()?;
            // A fence that nobody has looked at may have passed long ago, and then blocks nothing.
            let slow_streams = users.slow_streams | fence.slow_streams().inherited(priority);
            if slow_streams != users.slow_streams && !fence.has_passed(scope, Wait::Never)? {
                users.slow_streams = slow_streams;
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

    /// Notes that `fence` ends the operation, for our own later copies, for frees and for callers' graphs.
    #[inline]
    pub fn note_use(&self, scope: &ContextScope, fence: &Fence) {
        self.note_writes(Some(fence));
        self.for_each_tracked(|used| {
            let uses = &used.allocation.uses;
            if used.is_exact {
                uses.add(scope, used.footprint, used.access, fence);
            } else {
                uses.add_bounds(scope, used.footprint, used.access, fence);
            }
        });
        self.hold_launches(scope, fence);
    }

    #[inline]
    fn hold_launches(&self, scope: &ContextScope, fence: &Fence) {
        for calls in self.graphs_in_conflict(|_| true) {
            calls.launches.order_after(scope, fence);
        }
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
        self.hold_streams_for_all(scope, std::slice::from_ref(fence), timeout)
    }

    /// The same for several fences. A failure for one leaves none of the others out.
    #[inline]
    pub fn hold_streams_for_all(
        &self,
        scope: &ContextScope,
        fences: &[Fence],
        timeout: Duration,
    ) -> Result<()> {
        self.hold_streams_beside(scope, None, fences, timeout)
    }

    /// The same for fences that are on one of those streams, which need not wait for itself.
    #[inline]
    pub(super) fn hold_streams_beside(
        &self,
        scope: &ContextScope,
        own: Option<(usize, StreamHandle)>,
        fences: &[Fence],
        timeout: Duration,
    ) -> Result<()> {
        if fences.is_empty() || !self.has_callers_streams() {
            return Ok(());
        }
        let (streams, mut outcome) = (self.callers_streams_beside(own), Ok(()));
        for fence in fences {
            let ordered = (streams.iter())
                .try_for_each(|&(_, device, stream)| fence.order_before(scope, device, stream));
            if let Err(error) = ordered {
                _ = fence.wait(scope, "a copy", timeout);
                outcome = outcome.and(Err(error));
            }
        }
        outcome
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
        self.guard_until(scope, &fence, timeout);
        Some(fence)
    }

    /// The same for the work before a fence.
    pub(super) fn guard_until(&self, scope: &ContextScope, fence: &Fence, timeout: Duration) {
        self.for_each_tracked(|used| {
            used.allocation
                .uses
                .add_unordered(used.footprint, used.access, fence)
        });
        self.hold_launches(scope, fence);
        _ = self.hold_streams(scope, fence, timeout);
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
            for fence in users.all() {
                queue.wait_for(scope, fence)?;
            }
            self.note_writing();
            work()?;
            queue.last_fence(scope, [queue], &users.carriers, users.slow_streams)
        };
        let queued = queue_all();
        match &queued {
            Ok(fence) => self.note_use(scope, fence),
            Err(error) => _ = self.guard_after_failure(scope, queue, error, queue.device.timeout),
        }
        queued
    }
}
