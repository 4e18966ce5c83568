//! Orders our own work with the launches of a caller's graph, which we do not see.
//!
//! Two kinds of event node do that. The graph waits for a `start` event, which we record behind our
//! work. It records an `end` event after each captured call, which our later work waits for.
//!
//! ```text
//! our streams   copy ── record start                                  wait for end ── copy
//!                            │                                             │
//! each launch           wait for start ── captured calls ── record end ────┘
//! ```
//!
//! The first `end` event notes its time, by which we can tell whether there has been a launch since some moment.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::carrier::{Carrier, Carriers};
use super::event::Event;
use super::fence::{Fence, SlowStreams};
use super::queue::{Device, Queue};
use super::stream_table::StreamPurpose;
use crate::driver::{ContextScope, Driver, EventHandle, StreamHandle, Wait};
use crate::error::{Error, Result};
use crate::plan::path::Role;
use crate::route::Priority;
use crate::sync::{LockRank, Mutex};

const OPERATION: &str = "ordering a copy with a graph's launches";
/// Keeps these waits off the streams of copies that have the same slow streams.
const STREAM_KEY: u64 = 0x6772_6170_6873;
/// For work between the launches of an idle graph, which then lies behind no wait at all.
const IDLE_STREAM_KEY: u64 = 0x6964_6c65;

/// The calls that were captured on one stream, as every launch of their graph runs them.
pub(crate) struct Launches {
    device: Arc<Device>,
    /// The captured stream's, since a launch may wait for the caller's kernels.
    slow_streams: SlowStreams,
    /// A graph has none until one of its calls needs the events.
    start: OnceLock<Event>,
    /// A long lock for recording `start`, which must go on standing for all that it stood for.
    recording_start: parking_lot::Mutex<()>,
    /// One for each call. The graph refers to all of them, and the last follows the others.
    ends: Mutex<Vec<Arc<Event>>>,
    /// The first call's, which is made before that call is captured.
    timed_end: OnceLock<Arc<Event>>,
    /// When [timing](Launches::start_timing) last began, unless that has failed.
    timed_since: Mutex<Option<Arc<Event>>>,
    latest_moment: Mutex<Option<Arc<Moment>>>,
    carriers: Mutex<Carriers>,
}

/// A point between two launches of a graph.
pub(crate) struct Moment {
    time: Event,
    timed_end: Arc<Event>,
}

impl Moment {
    /// `None` while the earlier launches are running.
    pub fn has_a_later_launch(&self, scope: &ContextScope, wait: Wait) -> Result<Option<bool>> {
        if !self.time.has_passed(scope, OPERATION, wait)? {
            return Ok(None);
        }
        let is_running = !self.timed_end.has_passed(scope, OPERATION, Wait::Never)?;
        Ok(Some(
            is_running || self.timed_end.time_since(scope, &self.time)? > Duration::ZERO,
        ))
    }
}

impl Launches {
    pub fn new(device: &Arc<Device>, stream: StreamHandle) -> Self {
        Self {
            device: device.clone(),
            slow_streams: SlowStreams::callers_stream(device.gpu, stream),
            start: OnceLock::new(),
            recording_start: parking_lot::Mutex::new(()),
            ends: Mutex::new(LockRank::Leaf, Vec::new()),
            timed_end: OnceLock::new(),
            timed_since: Mutex::new(LockRank::Leaf, None),
            latest_moment: Mutex::new(LockRank::Leaf, None),
            carriers: Mutex::new(LockRank::Leaf, Carriers::new()),
        }
    }

    pub fn has_events(&self) -> bool {
        self.start.get().is_some()
    }

    /// To be called before each call that needs the events is captured. The graph must keep `self` alive from then on.
    pub fn capture_start(&self, scope: &ContextScope, stream: StreamHandle) -> Result<()> {
        if self.has_events() {
            return Ok(());
        }
        let start = Event::new(scope, &self.device.context)?;
        // The manuals do not say what a node does with an event that was never recorded.
        self.record_start(scope, &start, None)?;
        // An event that was never recorded has no time to compare, either.
        let end = self.record_time(scope)?;
        if self.timed_since.lock().is_some() {
            self.start_timing(scope);
        }
        let wait = |driver: &dyn Driver| driver.capture_wait(stream, start.handle);
        self.device.call(scope, OPERATION, wait)?;
        _ = self.timed_end.set(Arc::new(end));
        _ = self.start.set(start);
        Ok(())
    }

    /// To be called after each of those calls.
    pub fn capture_end(&self, scope: &ContextScope, stream: StreamHandle) -> Result<()> {
        let is_first = self.ends.lock().is_empty();
        let end = match self.timed_end.get().filter(|_| is_first) {
            Some(timed) => timed.clone(),
            None => Arc::new(Event::new(scope, &self.device.context)?),
        };
        let record = |driver: &dyn Driver| driver.capture_record(end.handle, stream);
        self.device.call(scope, OPERATION, record)?;
        self.ends.lock().push(end);
        Ok(())
    }

    /// Says whether it is new.
    pub fn add_carrier(&self, carrier: &Carrier) -> bool {
        let mut carriers = self.carriers.lock();
        let known = carriers.len();
        carrier.add_to(&mut carriers);
        carriers.len() > known
    }

    /// Those of the captured calls.
    pub fn carriers(&self) -> Carriers {
        self.carriers.lock().clone()
    }

    /// Why one of those carriers has failed, if one has.
    pub fn failure(&self) -> Option<Error> {
        self.carriers().iter().find_map(Carrier::failure).cloned()
    }

    fn record_time(&self, scope: &ContextScope) -> Result<Event> {
        let now = Event::timed(scope, &self.device.context)?;
        let queue = self.queue(scope, SlowStreams::default())?;
        queue.record(scope, &now)?;
        Ok(now)
    }

    /// Makes [`Launches::has_been_launched`] leave out the launches so far, which must be over.
    pub fn start_timing(&self, scope: &ContextScope) {
        let timeout = Wait::For(self.device.timeout);
        let has_passed = |now: &Event| now.has_passed(scope, OPERATION, timeout).unwrap_or(false);
        let now = self.record_time(scope).ok().filter(has_passed);
        let _earlier = std::mem::replace(&mut *self.timed_since.lock(), now.map(Arc::new));
    }

    /// For launches that are over. `None` if it cannot tell, as for a graph without events, or after an error of the driver's.
    pub fn has_been_launched(&self, scope: &ContextScope) -> Option<bool> {
        let since = self.timed_since.lock().clone()?;
        let time = self.timed_end.get()?.time_since(scope, &since).ok()?;
        Some(time > Duration::ZERO)
    }

    fn queue(&self, scope: &ContextScope, slow_streams: SlowStreams) -> Result<Queue<'_>> {
        self.queue_with_key(scope, STREAM_KEY ^ slow_streams.0, slow_streams)
    }

    fn queue_with_key(
        &self,
        scope: &ContextScope,
        key: u64,
        slow_streams: SlowStreams,
    ) -> Result<Queue<'_>> {
        let purpose = StreamPurpose {
            key,
            priority: Priority::Bulk,
            role: Role::Local,
            slow_streams: slow_streams.0,
        };
        self.device.shared_queue(scope, purpose)
    }

    /// A stream of ours that has been made to wait for `event`.
    fn queue_after(
        &self,
        scope: &ContextScope,
        event: EventHandle,
        slow_streams: SlowStreams,
    ) -> Result<Queue<'_>> {
        let queue = self.queue(scope, slow_streams)?;
        queue.wait_for_event(scope, event)?;
        Ok(queue)
    }

    /// What stands for the launches that have been made so far. `None` if they are over.
    pub fn fence(&self, scope: &ContextScope) -> Result<Option<Fence>> {
        let Some(end) = self.ends.lock().last().map(|end| end.handle) else {
            return Ok(None);
        };
        let is_over = |driver: &dyn Driver| driver.event_has_passed(end, Wait::Never);
        if self.device.query(scope, OPERATION, is_over)? {
            return Ok(None);
        }
        // The next launch records `end` again, so a fence of our own keeps this launch's place.
        let queue = self.queue_after(scope, end, self.slow_streams)?;
        queue
            .last_fence(scope, [&queue], &self.carriers(), self.slow_streams)
            .map(Some)
    }

    /// Queues `work` after the launches so far, and before later ones. The graph [has events](Launches::has_events).
    pub fn queue_between(
        &self,
        scope: &ContextScope,
        work: impl FnOnce(&Queue) -> Result<()>,
    ) -> Result<Fence> {
        // Before the first launch, only the timed one has been recorded.
        let (last, mut running) = (self.ends.lock().last().cloned(), Vec::new());
        for end in self.timed_end.get().into_iter().chain(&last) {
            if !end.has_passed(scope, OPERATION, Wait::Never)? {
                running.push(end.handle);
            }
        }
        let (key, slow_streams) = match running.is_empty() {
            true => (IDLE_STREAM_KEY, SlowStreams::default()),
            false => (STREAM_KEY ^ self.slow_streams.0, self.slow_streams),
        };
        let queue = self.queue_with_key(scope, key, slow_streams)?;
        for end in running {
            queue.wait_for_event(scope, end)?;
        }
        work(&queue)?;
        let fence = queue.last_fence(scope, [&queue], &[], slow_streams)?;
        self.order_after(scope, &fence);
        Ok(fence)
    }

    /// It does not block, and the graph must have events. So that many receives do not fill a stream, the latest moment serves again if no
    /// launch has followed it. Where that cannot be told yet, it serves if the graph `is_reserved`, since such a launch is a failure already.
    pub fn now(&self, scope: &ContextScope, is_reserved: bool) -> Result<Arc<Moment>> {
        let latest = self.latest_moment.lock().clone();
        if let Some(latest) = latest
            && !(latest.has_a_later_launch(scope, Wait::Never)?).unwrap_or(!is_reserved)
        {
            return Ok(latest);
        }
        let timed_end = self.timed_end.get().expect("it is set first").clone();
        let time = Event::timed(scope, &self.device.context)?;
        self.queue_between(scope, |queue| queue.record(scope, &time))?;
        let now = Arc::new(Moment { time, timed_end });
        *self.latest_moment.lock() = Some(now.clone());
        Ok(now)
    }

    /// Makes later launches wait for `fence`. If they cannot be made to, the host waits.
    pub fn order_after(&self, scope: &ContextScope, fence: &Fence) {
        if (self.start.get())
            .is_some_and(|start| self.record_start(scope, start, Some(fence)).is_err())
        {
            _ = fence.wait(scope, OPERATION, self.device.timeout);
        }
    }

    fn record_start(
        &self,
        scope: &ContextScope,
        start: &Event,
        after: Option<&Fence>,
    ) -> Result<()> {
        let timeout = self.device.timeout;
        let guard = self.recording_start.try_lock_for(timeout);
        let _guard = guard.ok_or(Error::timeout(Some(self.device.gpu), OPERATION, timeout))?;
        let slow_streams = after.map(Fence::slow_streams).unwrap_or_default();
        let queue = self.queue_after(scope, start.handle, slow_streams)?;
        if let Some(fence) = after {
            queue.wait_for(scope, fence)?;
        }
        queue.record(scope, start)
    }
}
