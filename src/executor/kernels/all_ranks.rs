//! Launches every rank of a collective from one thread.
//!
//! No kernel starts before all earlier users of all the buffers are over. The kernels go on the stream that NCCL's
//! do. A copy could put a wait for one of them in front of another on a shared stream, and a further stream would share a
//! hardware queue.
//!
//! They are never captured. A caller launches a graph without the gate, so it could come between two ranks of another call.

use super::launch::{OPERATIONS_A_CALL, Target};
use super::program::BoundCall;
use super::rank::KernelRank;
use crate::device::{Fence, Queue, StreamPurpose};
use crate::driver::ContextScope;
use crate::error::{Error, Result};
use crate::executor::buffers::Buffers;
use crate::lifetime::Charge;
use crate::plan::path::Role;
use crate::route::Priority;

/// They share one status.
pub(crate) struct AllRanks {
    pub ranks: Vec<KernelRank>,
    /// Counts their channels in host memory against the pinned limit.
    pub _charge: Charge,
}

impl AllRanks {
    /// Whether a wait for work on one of their streams has run out, and that work is still not over.
    pub fn are_behind_hung_work(&self, scope: &ContextScope) -> bool {
        let is_hung = |queue: Queue| queue.stream().is_hung(scope);
        (self.ranks.iter()).any(|rank| rank.device.nccl_queue(scope).is_ok_and(is_hung))
    }

    /// `calls` has one for each rank. The caller's streams are still to be made to wait for the fence.
    pub fn queue(
        &self,
        scope: &ContextScope,
        buffers: Buffers,
        calls: &[BoundCall],
    ) -> Result<Fence> {
        let (first, mut queues) = (&self.ranks[0], Vec::<Queue>::new());
        for rank in &self.ranks {
            let queue = rank.device.nccl_queue(scope)?;
            queue
                .stream()
                .make_room(scope, OPERATIONS_A_CALL, rank.device.timeout)?;
            queues.push(queue);
        }
        let mut users = buffers.earlier_users(scope, Priority::Bulk)?;
        first.carrier().add_to(&mut users.carriers);
        // What waits for other GPUs is kept off the kernels' streams, which a hang would then block for good.
        let purpose = StreamPurpose {
            key: first.order.lock().sequence,
            priority: Priority::Urgent,
            role: Role::Local,
            slow_streams: users.slow_streams.0,
        };
        let hub = first.device.shared_queue(scope, purpose)?;
        let mut earlier = users
            .all()
            .filter(|fence| !fence.is_known_to_have_passed())
            .peekable();
        let has_to_wait = earlier.peek().is_some();
        earlier.try_for_each(|fence| hub.wait_for(scope, fence))?;
        let start = has_to_wait.then(|| hub.fence(scope, &[])).transpose()?;

        let timeout = first.device.timeout;
        let gate = scope.driver().launch_gate().for_launch(timeout);
        let gate = gate.ok_or(Error::timeout(
            Some(first.device.gpu),
            "another thread's call that waits for kernels",
            timeout,
        ))?;
        buffers.note_writing();
        let (mut launched, mut after_a_failure) = (Vec::new(), Vec::new());
        let outcome =
            self.ranks
                .iter()
                .zip(&queues)
                .zip(calls)
                .try_for_each(|((rank, queue), call)| {
                    let how = (Target::from(queue), None, call);
                    let guard = |fence: &Fence| after_a_failure.push(fence.clone());
                    launched.push(rank.queue_on(
                        scope,
                        how,
                        start.iter(),
                        (&users.carriers, users.slow_streams),
                        guard,
                    )?);
                    Ok(())
                });
        drop(gate);

        let joined = outcome.and_then(|()| {
            launched
                .iter()
                .try_for_each(|fence| hub.wait_for(scope, fence))?;
            let queues = queues.iter().chain([&hub]);
            hub.last_fence(scope, queues, &users.carriers, users.slow_streams)
        });
        match &joined {
            Ok(fence) => buffers.note_use(scope, fence),
            Err(_) => launched
                .iter()
                .chain(&after_a_failure)
                .for_each(|fence| buffers.guard_until(scope, fence, timeout)),
        }
        joined
    }
}

/// A rank that is dropped aborts its kernels, and nothing could tell of that afterwards.
impl Drop for AllRanks {
    fn drop(&mut self) {
        let sound = (self.ranks.iter()).take_while(|rank| rank.status.failure().is_none());
        sound.for_each(|rank| rank.drain_within(&rank.runtime.scope(), rank.device.timeout));
    }
}
