//! A stream of our own, which never lets the driver's queue fill.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use super::context::Context;
use super::event::Event;
use crate::driver::{ContextScope, Driver, StreamHandle, Wait};
use crate::error::{Error, Result};

/// A call on a full stream blocks with no deadline. The driver holds about a thousand operations,
/// records and waits included. So we record an event, a checkpoint, after this many, and first wait
/// for the one before it. At most twice this many are then queued.
const BETWEEN_CHECKPOINTS: u64 = 384;

const MAKING_ROOM: &str = "making room on a full stream";

/// Far longer than an idle stream takes to run a record.
const PROMPTLY: Duration = Duration::from_millis(20);

/// What a stream that is only ever captured is allowed to hold. A query would break its capture.
const NEVER_FILLS: u64 = u64::MAX;

pub(crate) fn new_stream_id() -> u64 {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    NEXT_ID.fetch_add(1, Ordering::Relaxed)
}

/// Several threads may queue on it at once.
pub(crate) struct SharedStream {
    pub context: Arc<Context>,
    pub handle: StreamHandle,
    /// Unlike the handle, it is never used again for another stream. It is not zero.
    pub id: u64,
    /// A wait for work on it has run out.
    pub is_overdue: AtomicBool,
    /// It has hung with nothing on it but a probe, whose memory is our own. So no caller waits for it.
    pub(super) is_left_to_a_probe: AtomicBool,
    /// A caller has it, and may begin to capture it at any moment. A query would break that capture.
    pub(super) has_caller: AtomicBool,
    checkpoint: Event,
    is_recording_checkpoint: AtomicBool,
    /// How many operations have ever been queued, checkpoints left out.
    queued: AtomicU64,
    /// How many may have been queued before the next checkpoint.
    allowed: AtomicU64,
    /// How many of its fences have been recorded.
    pub(super) fences: AtomicU64,
    /// In nanoseconds: how long the copies since the last yield take, and when they should end.
    /// Both are estimates, so threads may race on them.
    copying_time: AtomicU64,
    busy_until: AtomicU64,
}

impl SharedStream {
    /// See [`Driver::create_stream`] for `has_priority`.
    pub(super) fn create(
        scope: &ContextScope,
        context: &Arc<Context>,
        has_priority: bool,
    ) -> Result<Arc<Self>> {
        let checkpoint = Event::new(scope, context)?;
        let handle = context.blocking_call(scope, "creating a stream", |driver| {
            driver.create_stream(has_priority)
        })?;
        Ok(Arc::new(Self {
            context: context.clone(),
            handle,
            id: new_stream_id(),
            is_overdue: AtomicBool::new(false),
            is_left_to_a_probe: AtomicBool::new(false),
            has_caller: AtomicBool::new(false),
            checkpoint,
            is_recording_checkpoint: AtomicBool::new(false),
            queued: AtomicU64::new(0),
            allowed: AtomicU64::new(BETWEEN_CHECKPOINTS),
            fences: AtomicU64::new(0),
            copying_time: AtomicU64::new(0),
            busy_until: AtomicU64::new(0),
        }))
    }

    /// For a stream that is only ever captured. That queues nothing, and allows no checkpoint.
    pub(super) fn never_fills(&self) {
        self.allowed.store(NEVER_FILLS, Ordering::Release);
    }

    /// Whether it has finished its work, within the time allowed.
    pub fn is_idle(&self, scope: &ContextScope, wait: Wait) -> Result<bool> {
        let query = |driver: &dyn Driver| driver.stream_is_idle(self.handle, wait);
        let is_idle = self
            .context
            .query(scope, "waiting for its streams", query)?;
        if is_idle {
            self.is_overdue.store(false, Ordering::Relaxed);
        }
        Ok(is_idle)
    }

    /// The same with one query. A stream that cannot be asked counts as busy.
    pub fn is_idle_now(&self, scope: &ContextScope) -> bool {
        self.is_idle(scope, Wait::Never).unwrap_or(false)
    }

    /// Whether no wait for it has run out since it was last idle. The driver is not asked.
    pub(super) fn is_sound(&self) -> bool {
        !self.is_overdue.load(Ordering::Relaxed)
    }

    /// Whether a wait for it has run out, and its work is still not over.
    pub fn is_hung(&self, scope: &ContextScope) -> bool {
        !self.is_sound() && !self.is_idle_now(scope)
    }

    /// Whether an idle stream fails to run a record promptly, as it does if it shares a hardware
    /// queue with a hung copy. No call says which streams share one.
    pub(super) fn is_held_up(&self, scope: &ContextScope) -> bool {
        let passes = || {
            self.checkpoint
                .has_passed(scope, "trying a stream", Wait::For(PROMPTLY))
        };
        self.checkpoint.record(scope, self.handle).is_ok() && matches!(passes(), Ok(false))
    }

    /// To be called before `operations` are queued. It blocks while the stream is nearly full.
    #[inline]
    pub fn make_room(
        &self,
        scope: &ContextScope,
        operations: u64,
        timeout: Duration,
    ) -> Result<()> {
        loop {
            let allowed = self.allowed.load(Ordering::Acquire);
            if self.queued.fetch_add(operations, Ordering::Relaxed) + operations <= allowed {
                return Ok(());
            }
            self.queued.fetch_sub(operations, Ordering::Relaxed);
            self.pass_checkpoint(scope, allowed, timeout)?;
        }
    }

    /// A timeout, at once, unless half of the operations between two checkpoints can be queued
    /// without a wait.
    pub fn check_has_room(&self, scope: &ContextScope) -> Result<()> {
        let allowed = self.allowed.load(Ordering::Acquire);
        if self.queued.load(Ordering::Relaxed) + BETWEEN_CHECKPOINTS / 2 <= allowed
            || self
                .checkpoint
                .has_passed(scope, MAKING_ROOM, Wait::Never)?
        {
            return Ok(());
        }
        Err(Error::timeout(
            Some(self.context.gpu),
            MAKING_ROOM,
            Duration::ZERO,
        ))
    }

    /// Waits for the last checkpoint and records the next, unless another thread does so first.
    #[cold]
    fn pass_checkpoint(&self, scope: &ContextScope, allowed: u64, timeout: Duration) -> Result<()> {
        if !self
            .checkpoint
            .has_passed(scope, MAKING_ROOM, Wait::For(timeout))?
        {
            self.is_overdue.store(true, Ordering::Relaxed);
            return Err(self.context.timed_out(MAKING_ROOM, timeout));
        } else if self.is_recording_checkpoint.swap(true, Ordering::Acquire) {
            std::thread::yield_now();
            return Ok(());
        }
        let mut outcome = Ok(());
        if self.allowed.load(Ordering::Acquire) == allowed {
            outcome = self.checkpoint.record(scope, self.handle);
            if outcome.is_ok() {
                self.allowed
                    .fetch_add(BETWEEN_CHECKPOINTS, Ordering::Release);
            }
        }
        self.is_recording_checkpoint.store(false, Ordering::Release);
        outcome
    }

    /// Tells [`SharedStream::is_due_to_yield`] the time. A stream that has run dry has let go of its copy
    /// engine, so it starts counting again.
    /// The driver is asked only if the estimate says that the stream is still busy.
    pub fn note_time(&self, scope: &ContextScope, now: Duration) {
        let now = now.as_nanos() as u64;
        let may_be_asked = self.allowed.load(Ordering::Relaxed) != NEVER_FILLS;
        if now > self.busy_until.load(Ordering::Relaxed) || may_be_asked && self.is_idle_now(scope)
        {
            self.busy_until.store(now, Ordering::Relaxed);
            self.copying_time.store(0, Ordering::Relaxed);
        }
    }

    /// Counts a copy of about `nanoseconds`, and says whether that would keep the stream on its copy
    /// engine for longer than `every`. The caller must then yield.
    pub(super) fn is_due_to_yield(&self, nanoseconds: u64, every: Duration) -> bool {
        self.busy_until.fetch_add(nanoseconds, Ordering::Relaxed);
        let so_far = self.copying_time.fetch_add(nanoseconds, Ordering::Relaxed);
        so_far > 0 && so_far + nanoseconds > every.as_nanos() as u64
    }

    /// `nanoseconds` of copying follow the yield at once.
    pub(super) fn note_yield(&self, nanoseconds: u64) {
        self.copying_time.store(nanoseconds, Ordering::Relaxed);
    }
}

/// The driver lets work that is still on the stream finish.
impl Drop for SharedStream {
    fn drop(&mut self) {
        self.context
            .destroy(|driver| driver.destroy_stream(self.handle));
    }
}
