//! What we hold on one GPU, and queuing work on its streams.

use std::cell::{Cell, OnceCell};
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use super::carrier::Carrier;
use super::context::Context;
use super::event::Event;
use super::fence::{EventPool, Fence, SlowStreams};
use super::stream::SharedStream;
use super::stream_pool::StreamPool;
use super::stream_table::{Lease, MOST_TWINS, StreamPurpose};
use crate::driver::kernel::{Launch, NO_WORK};
use crate::driver::{ContextScope, Driver, EventHandle, Status, StreamHandle, Wait};
use crate::error::{Error, Result};
use crate::route::Priority;
use crate::sync::{LockRank, Mutex};

/// A GPU's context, which it dereferences to, with the streams and events made in it.
pub(crate) struct Device {
    pub context: Arc<Context>,
    streams: StreamPool,
    events: Arc<EventPool>,
    /// How many streams have been asked for ahead of time, for urgent copies and for bulk ones.
    reserved: [AtomicUsize; 2],
    /// Whether an urgent copy through this GPU has been prepared or made.
    pub expects_urgent_copies: AtomicBool,
    /// The GPUs with which this one has had peer access. A free here waits for their work too.
    peers: Mutex<Vec<usize>>,
    /// The latest launch of each rank's kernels. It may be on a caller's stream, which cannot be asked.
    rank_launches: Mutex<Vec<Fence>>,
}

impl Deref for Device {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.context
    }
}

impl Device {
    pub(super) fn new(context: Context) -> Self {
        let context = Arc::new(context);
        Self {
            streams: StreamPool::new(context.clone()),
            events: EventPool::new(context.clone()),
            reserved: Default::default(),
            expects_urgent_copies: AtomicBool::new(false),
            peers: Mutex::new(LockRank::Leaf, Vec::new()),
            rank_launches: Mutex::new(LockRank::Uses, Vec::new()),
            context,
        }
    }

    /// One of the streams that all copies share.
    #[inline]
    pub fn shared_queue(&self, scope: &ContextScope, purpose: StreamPurpose) -> Result<Queue<'_>> {
        let (lease, has_other_work) = self.streams.lease(scope, purpose)?;
        Ok(Queue {
            purpose: Some(purpose),
            has_other_work,
            ..Queue::new(self, lease)
        })
    }

    /// To be called before streams or graphs that last are made beside the shared streams. The driver deals streams to its hardware queues in turn, so
    /// two shared ones might otherwise get the same, and a job's checksums would then take turns with its copies.
    pub fn complete_shared_streams(&self, scope: &ContextScope) -> Result<()> {
        self.streams.reserve(scope, usize::MAX)
    }

    /// The same, unless it would have other work on it.
    pub fn spare_queue(
        &self,
        scope: &ContextScope,
        purpose: StreamPurpose,
    ) -> Result<Option<Queue<'_>>> {
        let lease = self.streams.lease_unshared(scope, purpose)?;
        Ok(lease.map(|lease| Queue::new(self, lease)))
    }

    pub fn nccl_queue(&self, scope: &ContextScope) -> Result<Queue<'_>> {
        Ok(self.queue_on(self.streams.nccl(scope)?))
    }

    /// See [`StreamPool::for_capture`].
    pub fn capture_queue(&self, scope: &ContextScope, id: Option<u64>) -> Result<Queue<'_>> {
        Ok(self.queue_on(&self.streams.for_capture(scope, id)?))
    }

    fn queue_on(&self, stream: &Arc<SharedStream>) -> Queue<'_> {
        Queue::new(self, Lease::outside_table(stream.clone()))
    }

    /// See [`StreamPool::destroy_unused`].
    pub fn destroy_unused_streams(&self, scope: &ContextScope) {
        self.streams.destroy_unused(scope);
    }

    /// Creates so many shared streams for copies of one priority, besides those for the other, and
    /// so many events.
    pub fn reserve(
        &self,
        scope: &ContextScope,
        priority: Priority,
        streams: usize,
        events: usize,
    ) -> Result<()> {
        let is_bulk = priority == Priority::Bulk;
        let twins = if is_bulk { streams.min(MOST_TWINS) } else { 0 };
        self.reserved[usize::from(is_bulk)]
            .fetch_max(streams.saturating_add(twins), Ordering::Relaxed);
        let counts = self
            .reserved
            .iter()
            .map(|count| count.load(Ordering::Relaxed));
        let total = counts.fold(0, usize::saturating_add);
        self.streams.reserve(scope, total)?;
        self.events.reserve(scope, events.saturating_mul(total))
    }

    /// Marks where a caller's stream has got to.
    pub fn record(&self, scope: &ContextScope, stream: StreamHandle) -> Result<Fence> {
        self.events.record(scope, stream, None)
    }

    /// The same after a launch of a rank's kernel, which then counts as work on our streams. See [`Fence::place_in`].
    pub fn record_rank_launch(
        &self,
        scope: &ContextScope,
        stream: StreamHandle,
        (sequence, count): (u64, u64),
        (carriers, slow_streams): (&[Carrier], SlowStreams),
    ) -> Result<Fence> {
        let mut fence = self.record(scope, stream)?;
        fence.describe([], carriers, slow_streams);
        fence.place_in(sequence, count);
        let mut launches = self.rank_launches.lock();
        launches.retain(|other| !other.is_in(sequence) && !other.is_known_to_have_passed());
        launches.push(fence.clone());
        Ok(fence)
    }

    fn rank_launches(&self) -> Vec<Fence> {
        self.rank_launches.lock().clone()
    }

    /// See [`EventPool::after_failure`].
    pub fn fence_after_failure(
        &self,
        scope: &ContextScope,
        stream: StreamHandle,
        cause: &Error,
        timeout: Duration,
    ) -> Option<Fence> {
        self.events.after_failure(scope, stream, cause, timeout)
    }

    pub fn note_peer(&self, gpu: usize) {
        let mut peers = self.peers.lock();
        if !peers.contains(&gpu) {
            peers.push(gpu);
        }
    }

    pub fn peers(&self) -> Vec<usize> {
        self.peers.lock().clone()
    }

    /// Whether our streams here finish their work within `timeout`, or have now if it is `None`.
    /// Those that a caller has are left out.
    pub fn is_idle(&self, scope: &ContextScope, timeout: Option<Duration>) -> bool {
        let started = self.driver.now();
        let wait = || match timeout {
            Some(timeout) => Wait::For(timeout.saturating_sub(self.driver.now() - started)),
            None => Wait::Never,
        };
        (self.rank_launches().iter()).all(|fence| fence.has_passed(scope, wait()).unwrap_or(false))
            && (self.streams.without_callers().iter())
                .all(|stream| stream.is_idle(scope, wait()).unwrap_or(false))
    }

    /// Whether any work but a probe is on the streams that copies share.
    pub fn has_copies(&self, scope: &ContextScope) -> bool {
        let (shared, _) = self.streams.without_probes();
        !shared.iter().all(|stream| stream.is_idle_now(scope))
    }

    /// How many streams here hang on probes.
    pub fn hung_probes(&self, scope: &ContextScope) -> usize {
        self.streams.set_aside_hung_streams(scope)
    }

    /// Whether a wait for some work here has run out, and that work is still not over.
    pub fn is_hung(&self, scope: &ContextScope) -> bool {
        let streams = self.streams.without_callers();
        streams.iter().any(|stream| stream.is_hung(scope))
    }

    /// Waits for the work that is on our streams now, whatever other threads add meanwhile. Those that
    /// a caller has are left out.
    pub fn synchronize(&self, scope: &ContextScope, timeout: Duration) -> Result<()> {
        const OPERATION: &str = "waiting for its streams";
        for fence in self.rank_launches() {
            let timeout = fence.with_patience(timeout);
            // A failed launch is over, and is reported as any other late failure is.
            if !fence.is_overdue() && !fence.has_passed(scope, Wait::For(timeout))? {
                return Err(fence.give_up(OPERATION, timeout));
            }
        }
        let started = self.driver.now();
        let left = || timeout.saturating_sub(self.driver.now() - started);
        let mut fences = Vec::new();
        let (shared, others) = self.streams.without_probes();
        for stream in &shared {
            let queue = self.queue_on(stream);
            fences.push(queue.last_fence(scope, [&queue], &[], SlowStreams::default())?);
        }
        for fence in fences {
            if !fence.check_for(scope, left())? {
                return Err(fence.give_up(OPERATION, timeout));
            }
        }
        // A hung stream may be full, and a record would then block.
        for stream in others {
            if !stream.has_caller.load(Ordering::Acquire)
                && !stream.is_idle(scope, Wait::For(left()))?
            {
                stream.is_overdue.store(true, Ordering::Relaxed);
                return Err(self.timed_out(OPERATION, timeout));
            }
        }
        self.streams.destroy_unused(scope);
        Ok(())
    }
}

/// A stream of ours, for the length of one operation.
pub(crate) struct Queue<'a> {
    pub device: &'a Device,
    lease: Lease,
    /// What a shared stream was leased for.
    purpose: Option<StreamPurpose>,
    /// The twin is looked for at the first yield, and there may be none to spare.
    twin: OnceCell<Option<Lease>>,
    is_on_twin: Cell<bool>,
    /// Every stream was busy, so this one has another copy's work on it.
    pub has_other_work: bool,
}

impl<'a> Queue<'a> {
    fn new(device: &'a Device, lease: Lease) -> Self {
        Self {
            device,
            lease,
            purpose: None,
            twin: OnceCell::new(),
            is_on_twin: Cell::new(false),
            has_other_work: false,
        }
    }

    /// Another queue on the same stream, which must be one for captures.
    pub fn share(&self) -> Self {
        self.device.queue_on(&self.lease.stream)
    }

    /// The stream that takes the next call, and that comes after all earlier ones.
    #[inline]
    pub fn stream(&self) -> &SharedStream {
        match self.twin.get() {
            Some(Some(twin)) if self.is_on_twin.get() => &twin.stream,
            _ => &self.lease.stream,
        }
    }

    /// The stream, and its twin if it has one.
    fn streams(&self) -> impl Iterator<Item = Arc<SharedStream>> {
        let twin = self.twin.get().into_iter().flatten();
        [&self.lease]
            .into_iter()
            .chain(twin)
            .map(|lease| lease.stream.clone())
    }

    /// To be called before a copy of about `nanoseconds`, and [`Queue::end_yield`] after it. A copy engine
    /// stays with a stream while that has copies ready, so about once in `every` the copy goes to the
    /// stream's twin. A stream with no twin launches an empty kernel, which may wait for an SM.
    pub fn yield_if_due(
        &self,
        scope: &ContextScope,
        nanoseconds: u64,
        every: Duration,
        may_wait: bool,
    ) -> Result<()> {
        let own = &self.lease.stream;
        if !own.is_due_to_yield(nanoseconds, every) {
            return Ok(());
        }
        let find_twin = || {
            let purpose = self.purpose?.for_twin_of(own.id);
            self.device.streams.lease_unshared(scope, purpose).ok()?
        };
        if let Some(twin) = self.twin.get_or_init(find_twin)
            && (may_wait || twin.stream.check_has_room(scope).is_ok())
        {
            // Coming back from the twin frees the engine too.
            own.note_yield(0);
            self.fence(scope, &[])?
                .order_before_ours(scope, &twin.stream)?;
            self.is_on_twin.set(true);
        } else if let Some(kernels) = self.device.loaded_kernels()
            // Such a launch would wait for the copies before it, with no deadline.
            && !self.device.driver.launches_block()
        {
            own.note_yield(nanoseconds);
            self.enqueue(scope, self.device.timeout, |driver, stream| {
                driver.launch_kernel(kernels.blocks, NO_WORK, stream)
            })?;
        }
        Ok(())
    }

    /// Comes back from the twin, if a yield went there.
    #[inline]
    pub fn end_yield(&self, scope: &ContextScope) -> Result<()> {
        if self.is_on_twin.get() {
            self.fence(scope, &[])?
                .order_before_ours(scope, &self.lease.stream)?;
            self.is_on_twin.set(false);
        }
        Ok(())
    }

    /// Queues one copy or launch. It blocks while the stream is nearly full.
    #[inline]
    pub fn enqueue(
        &self,
        scope: &ContextScope,
        timeout: Duration,
        call: impl FnOnce(&dyn Driver, StreamHandle) -> Status,
    ) -> Result<()> {
        let stream = self.stream();
        stream.make_room(scope, 1, timeout)?;
        self.device.call(scope, "queuing a copy", |driver| {
            call(driver, stream.handle)
        })
    }

    /// The same for one of our kernels, which is loaded first if it has not been.
    pub fn launch(&self, scope: &ContextScope, timeout: Duration, launch: Launch) -> Result<()> {
        let kernel = self.device.kernel_for(scope, launch)?;
        self.enqueue(scope, timeout, |driver, stream| {
            driver.launch_kernel(kernel, launch, stream)
        })
    }

    #[inline]
    pub fn wait_for(&self, scope: &ContextScope, fence: &Fence) -> Result<()> {
        fence.order_before_ours(scope, self.stream())
    }

    pub(super) fn wait_for_event(&self, scope: &ContextScope, event: EventHandle) -> Result<()> {
        self.enqueue(scope, self.device.timeout, |driver, stream| {
            driver.stream_wait(stream, event)
        })
    }

    /// See [`Driver::fill`].
    pub fn fill(
        &self,
        scope: &ContextScope,
        address: u64,
        bytes: usize,
        word: [u8; 4],
    ) -> Result<()> {
        let stream = self.stream();
        stream.make_room(scope, 1, self.device.timeout)?;
        self.device
            .blocking_call(scope, "queuing a fill", |driver| {
                driver.fill(address, bytes, word, stream.handle)
            })
    }

    pub fn record(&self, scope: &ContextScope, event: &Event) -> Result<()> {
        self.stream().make_room(scope, 1, self.device.timeout)?;
        event.record(scope, self.stream().handle)
    }

    /// Marks where the stream has got to.
    #[inline]
    pub fn fence(&self, scope: &ContextScope, carriers: &[Carrier]) -> Result<Fence> {
        self.stream().make_room(scope, 1, self.device.timeout)?;
        let mut fence = self.fence_without_waiting(scope)?;
        if !carriers.is_empty() {
            fence.describe([], carriers, SlowStreams::default());
        }
        Ok(fence)
    }

    /// See [`Fence::record_again`].
    #[inline]
    pub fn record_again(&self, scope: &ContextScope, fence: &mut Fence) -> Result<()> {
        self.stream().make_room(scope, 1, self.device.timeout)?;
        fence.record_again(scope, self.stream().handle)
    }

    /// As [`Queue::fence`], but it never waits. The caller must have called [`SharedStream::make_room`].
    #[inline]
    pub fn fence_without_waiting(&self, scope: &ContextScope) -> Result<Fence> {
        self.device
            .events
            .record(scope, self.stream().handle, Some(self.stream()))
    }

    /// Marks the end of an operation that ran on `queues`, which a timeout then takes for hung.
    #[inline]
    pub fn last_fence<'q, 'd: 'q>(
        &self,
        scope: &ContextScope,
        queues: impl IntoIterator<Item = &'q Queue<'d>>,
        carriers: &[Carrier],
        slow_streams: SlowStreams,
    ) -> Result<Fence> {
        let mut fence = self.fence(scope, &[])?;
        let streams = queues.into_iter().flat_map(Queue::streams);
        fence.describe(streams, carriers, slow_streams);
        Ok(fence)
    }

    /// See [`EventPool::after_failure`]. After a timeout, the stream is also taken for hung.
    pub fn fence_after_failure(
        &self,
        scope: &ContextScope,
        cause: &Error,
        timeout: Duration,
    ) -> Option<Fence> {
        let mut fence =
            self.device
                .fence_after_failure(scope, self.stream().handle, cause, timeout)?;
        fence.describe(self.streams(), &[], SlowStreams::default());
        if let Error::Timeout {
            operation, after, ..
        } = *cause
        {
            fence.give_up(operation, after);
        }
        Some(fence)
    }
}

/// A stream that no copy shares: a caller's, a group's or a benchmark's.
pub(crate) struct OwnedStream {
    stream: Arc<SharedStream>,
    pub device: Arc<Device>,
}

impl OwnedStream {
    pub fn new(scope: &ContextScope, device: &Arc<Device>) -> Result<Self> {
        Self::create(scope, device, false)
    }

    /// One whose handle a caller is given.
    pub fn for_caller(scope: &ContextScope, device: &Arc<Device>) -> Result<Self> {
        Self::create(scope, device, true)
    }

    fn create(scope: &ContextScope, device: &Arc<Device>, has_caller: bool) -> Result<Self> {
        Ok(Self {
            stream: device.streams.create_owned(scope, has_caller)?,
            device: device.clone(),
        })
    }

    pub fn handle(&self) -> StreamHandle {
        self.stream.handle
    }

    pub fn queue(&self) -> Queue<'_> {
        self.device.queue_on(&self.stream)
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        let scope = ContextScope::new(&*self.device.driver);
        // One that has joined a capture stays in it until that ends, and must not be queried meanwhile.
        if !self
            .device
            .is_capturing(&scope, self.stream.handle)
            .unwrap_or(false)
        {
            self.stream.has_caller.store(false, Ordering::Release);
            self.device.streams.destroy_if_idle(&scope, &self.stream);
        }
    }
}
