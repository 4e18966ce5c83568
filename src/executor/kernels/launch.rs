//! Puts a rank's kernel on a stream or in a graph, in order with the other users of its buffers.

use std::sync::Arc;
use std::time::Duration;

use super::program::BoundCall;
use super::rank::KernelRank;
use super::staged::Staging;
use crate::device::{Carriers, Fence, Queue, SlowStreams};
use crate::driver::kernel::Launch;
use crate::driver::rank_program::RankProgram;
use crate::driver::{ContextScope, Driver, StreamHandle, Wait};
use crate::error::Result;
use crate::executor::bind::Executor;
use crate::executor::buffers::Buffers;
use crate::executor::capture::CapturedStreams;
use crate::executor::ordering::EarlierUsers;
use crate::lifetime::Captured;
use crate::route::Priority;

/// A launch, and the waits and the records round it.
pub(super) const OPERATIONS_A_CALL: u64 = 4;

/// The stream that a call is launched on.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub stream: StreamHandle,
    /// If the stream is ours. A caller's may have the handle of one that has been destroyed.
    pub id: Option<u64>,
}

impl From<&Queue<'_>> for Target {
    fn from(queue: &Queue) -> Self {
        Self {
            stream: queue.stream().handle,
            id: Some(queue.stream().id),
        }
    }
}

impl KernelRank {
    /// The kernel has a deadline of its own, so a full stream does not block for ever.
    pub(super) fn launch(
        &self,
        scope: &ContextScope,
        stream: StreamHandle,
        program: &RankProgram,
        blocks: u32,
    ) -> Result<()> {
        let kernel = self.device.rank_kernel(scope)?;
        self.device
            .call(scope, "launching a rank's kernel", |driver| {
                driver.launch_kernel(kernel, Launch::Rank(program, blocks), stream)
            })
    }

    /// For a call that is not staged. With a `watch_list` comes whether this is the first look at it.
    fn launch_whole(
        &self,
        scope: &ContextScope,
        stream: StreamHandle,
        call: &BoundCall,
        watch_list: Option<(u64, bool)>,
    ) -> Result<()> {
        match (&call.conversion, watch_list) {
            (Some((arguments, _)), _) => {
                self.device
                    .launch_on(scope, stream, Launch::Convert(arguments))
            }
            (None, Some((watch_list, is_first_look))) => {
                let program = RankProgram {
                    watch_list,
                    is_first_look: is_first_look.into(),
                    ..call.program
                };
                self.launch(scope, stream, &program, call.blocks())
            }
            (None, None) => self.launch(scope, stream, &call.program, call.blocks()),
        }
    }

    /// Launches a call after the fences `awaited` and this rank's earlier calls. The fence that it gives has `carriers`.
    /// After an error, `guard` has been given the fences of what may be running.
    pub(super) fn queue_on<'a>(
        &self,
        scope: &ContextScope,
        (target, staging, call): (Target, Option<&Staging>, &BoundCall),
        awaited: impl Iterator<Item = &'a Fence>,
        (carriers, slow_streams): (&Carriers, SlowStreams),
        mut guard: impl FnMut(&Fence),
    ) -> Result<Fence> {
        let (device, stream, mut order) = (&*self.device, target.stream, self.order.lock());
        let queue = || {
            let mut others = awaited.filter(|fence| !fence.is_in(order.sequence));
            others.try_for_each(|fence| fence.order_before(scope, device, stream))?;
            order.begin(scope, device, target)?;
            match staging {
                Some(staging) => self.queue_staged(scope, staging, stream, call)?,
                None => self.launch_whole(scope, stream, call, None)?,
            }
            order.end(scope, stream)?;
            device.record_rank_launch(
                scope,
                stream,
                (order.sequence, order.calls),
                (carriers, slow_streams),
            )
        };
        let queued = queue();
        match &queued {
            Ok(fence) => order.note_queued(fence),
            Err(error) => {
                // The other ranks' kernels may be waiting for this one already.
                self.status.give_up(error);
                for stream in staging
                    .into_iter()
                    .flat_map(|staging| staging.streams())
                    .chain([stream])
                {
                    let fence = device.fence_after_failure(scope, stream, error, device.timeout);
                    fence
                        .inspect(&mut guard)
                        .inspect(|fence| order.note_unordered(fence));
                }
            }
        }
        queued
    }

    /// Queues this rank's part of a call, on a caller's stream if the buffers have one.
    pub fn queue(&self, scope: &ContextScope, buffers: Buffers, call: &BoundCall) -> Result<Fence> {
        let callers = buffers.callers_streams();
        let target = match callers
            .iter()
            .find(|(_, device, _)| device.gpu == self.device.gpu)
        {
            Some(&(.., stream)) => Target { stream, id: None },
            None => {
                let queue = self.stream(scope)?.queue();
                let timeout = self.device.timeout + self.status.patience;
                queue
                    .stream()
                    .make_room(scope, OPERATIONS_A_CALL, timeout)?;
                Target::from(&queue)
            }
        };
        self.queue_with(scope, buffers, (target, self.staging_for(call), call))
    }

    pub(super) fn queue_with(
        &self,
        scope: &ContextScope,
        buffers: Buffers,
        how: (Target, Option<&Staging>, &BoundCall),
    ) -> Result<Fence> {
        let own = Some((self.device.gpu, how.0.stream));
        let mut users = EarlierUsers::default();
        // Its earlier launches have these, and are then not asked about.
        users.slow_streams = SlowStreams::callers_stream(self.device.gpu, how.0.stream);
        buffers.find_earlier_users_beside(scope, Priority::Bulk, own, &mut users)?;
        self.carrier().add_to(&mut users.carriers);
        buffers.note_writing();
        let guard = |fence: &Fence| buffers.guard_until(scope, fence, self.device.timeout);
        let fence = self.queue_on(
            scope,
            how,
            users.all(),
            (&users.carriers, users.slow_streams),
            guard,
        )?;
        buffers.note_use(scope, &fence);
        buffers.hold_streams_beside(
            scope,
            own,
            std::slice::from_ref(&fence),
            self.device.timeout,
        )?;
        Ok(fence)
    }

    /// Adds this rank's part of a call to a caller's graph, which then keeps the rank and the buffers alive.
    ///
    /// It is never staged. The driver may run a graph's branches one after another, in another order in each rank.
    pub fn capture(
        self: &Arc<Self>,
        (executor, scope): (&Executor, &ContextScope),
        captured: &CapturedStreams,
        buffers: Buffers,
        call: &BoundCall,
    ) -> Result<()> {
        let (device, capture) = (&self.device, captured.capture);
        let uses = buffers.uses_in_a_graph(scope, device.timeout)?;
        self.order.lock().prepare_to_capture(scope, device)?;
        let (calls, carrier) = (
            self.runtime.captured_calls(scope, captured.origin())?,
            self.carrier(),
        );
        let watch_list = match call.conversion {
            Some(_) => None,
            None => (self.runtime).watch_list_for(
                scope,
                (&calls, &uses),
                &executor.ledgers,
                (&carrier, device),
            )?,
        };
        let branch;
        let stream = match captured
            .streams
            .iter()
            .find(|(other, _)| other.gpu == device.gpu)
        {
            Some(&(_, stream)) => stream,
            None => {
                branch = device.capture_queue(scope, Some(capture.id))?;
                branch.stream().handle
            }
        };
        let others = || {
            captured
                .streams
                .iter()
                .filter(move |&&(other, theirs)| (other.gpu, theirs) != (device.gpu, stream))
        };
        let add_nodes = || {
            for &(other, theirs) in others() {
                other
                    .record(scope, theirs)?
                    .order_before(scope, device, stream)?;
            }
            let launch =
                |is_first| self.launch_whole(scope, stream, call, watch_list.zip(Some(is_first)));
            let added =
                (self.order.lock()).capture(scope, (device, stream), (capture, watch_list), launch);
            // Also after a failure, since a capture cannot end while a stream of it is not joined back.
            others().try_for_each(|&(other, theirs)| {
                device
                    .record(scope, stream)?
                    .order_before(scope, other, theirs)
            })?;
            added
        };
        self.runtime.capture_call(
            scope,
            captured.origin(),
            uses,
            (
                (self.clone(), call.conversion.clone()),
                Captured::Rank {
                    carrier: &carrier,
                    watches: watch_list.is_some(),
                },
            ),
            add_nodes,
        )
    }

    /// Waits until this rank's calls and its graphs' launches are over, well or badly. Those that outlast `timeout` are aborted.
    pub fn drain_within(&self, scope: &ContextScope, timeout: Duration) {
        const OPERATION: &str = "a rank's queued calls";
        let order = self.order.lock();
        let (in_flight, launches) = (order.in_flight().to_vec(), order.launches());
        drop(order);
        for fence in in_flight.iter().filter(|fence| !fence.is_overdue()) {
            if !fence.has_passed(scope, Wait::For(timeout)).unwrap_or(true) {
                fence.give_up(OPERATION, timeout);
            }
        }
        if let Some(event) = launches.filter(|_| self.status.failure().is_none()) {
            let wait = |driver: &dyn Driver| driver.event_has_passed(event, Wait::For(timeout));
            if !self.device.query(scope, OPERATION, wait).unwrap_or(true) {
                self.status
                    .give_up(&self.device.timed_out(OPERATION, timeout));
            }
        }
    }
}
