//! A point in a stream. Its event is reused once nothing refers to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::time::Duration;

use smallvec::SmallVec;

use super::{Communicator, Context};
use crate::driver::{Binding, EventHandle, Patience, StreamHandle};
use crate::error::{Error, Result};

/// The communicators whose failure would make the bytes before a fence wrong. An aborted NCCL
/// operation lets its stream go on, so the event alone does not tell.
pub(crate) type Watches = SmallVec<[Arc<Communicator>; 1]>;

/// How long a wait goes between looks at its communicators.
const WATCH_INTERVAL: Duration = Duration::from_millis(10);

const PENDING: u8 = 0;
/// Pending, and a wait for it has run out.
const OVERDUE: u8 = 1;
const PASSED: u8 = 2;
/// Passed, with every watched communicator healthy at the time.
const SUCCEEDED: u8 = 3;

pub(super) struct FenceState {
    /// A quarantine has none, and never passes.
    pub event: Option<EventHandle>,
    /// Only one of ours: a caller's handle may come to mean another stream.
    stream: Option<StreamHandle>,
    /// The last stream of ours that was made to wait for it, and so need not again.
    follower: AtomicU64,
    progress: AtomicU8,
    watches: Watches,
    quarantine: Option<Box<Error>>,
}

#[derive(Clone)]
pub(crate) struct Fence {
    pub context: Arc<Context>,
    /// Taken only when it is dropped.
    state: Option<Arc<FenceState>>,
}

impl Fence {
    /// Marks where `stream` has got to. `ours` says that the stream is one that we made.
    pub fn record(
        binding: &Binding,
        context: &Arc<Context>,
        stream: StreamHandle,
        ours: bool,
        watches: Watches,
    ) -> Result<Self> {
        let fresh = |event| FenceState {
            event,
            stream: ours.then_some(stream),
            follower: AtomicU64::new(0),
            progress: AtomicU8::new(PENDING),
            watches,
            quarantine: None,
        };
        let spare = context.spare_fences.lock().pop();
        let state = match spare {
            Some(mut spare) => {
                let state = Arc::get_mut(&mut spare).expect("nothing else refers to a spare");
                *state = fresh(state.event);
                spare
            }
            None => Arc::new(fresh(Some(context.call(
                binding,
                "creating an event",
                |driver| driver.create_event(false),
            )?))),
        };
        let fence = Self { context: context.clone(), state: Some(state) };
        let event = fence.event()?;
        context.call(binding, "recording an event", |driver| driver.record(event, stream))?;
        Ok(fence)
    }

    /// After a failure halfway, finds something to stand for what is still on `stream`: a fence if
    /// one can be recorded, nothing if the stream can be drained, and otherwise a quarantine.
    pub fn salvage(
        binding: &Binding,
        context: &Arc<Context>,
        stream: StreamHandle,
        cause: &Error,
        timeout: Duration,
    ) -> Option<Self> {
        Self::record(binding, context, stream, false, Watches::new()).ok().or_else(|| {
            let drained = context
                .call(binding, "", |driver| driver.stream_is_idle(stream, Patience::Wait(timeout)));
            (!drained.unwrap_or(false)).then(|| Self::quarantine(context, cause.clone()))
        })
    }

    /// Stands for work that we have lost track of. What it guards is never freed or used again.
    fn quarantine(context: &Arc<Context>, cause: Error) -> Self {
        let state = FenceState {
            event: None,
            stream: None,
            follower: AtomicU64::new(0),
            progress: AtomicU8::new(OVERDUE),
            watches: Watches::new(),
            quarantine: Some(Box::new(cause)),
        };
        Self { context: context.clone(), state: Some(Arc::new(state)) }
    }

    fn state(&self) -> &FenceState {
        self.state.as_ref().expect("a fence has its state until it is dropped")
    }

    /// The event, or why there is none.
    pub fn event(&self) -> Result<EventHandle> {
        let state = self.state();
        state.event.ok_or_else(|| {
            state.quarantine.as_deref().cloned().expect("only a quarantine has no event")
        })
    }

    fn progress(&self) -> u8 {
        self.state().progress.load(Ordering::Acquire)
    }

    fn advance(&self, to: u8) {
        self.state().progress.fetch_max(to, Ordering::AcqRel);
    }

    pub fn is_overdue(&self) -> bool {
        self.progress() == OVERDUE
    }

    /// Whether it is already known to have succeeded, without asking the driver.
    pub fn has_succeeded(&self) -> bool {
        self.progress() == SUCCEEDED
    }

    /// Whether this passes no earlier than `earlier` does, both being on one stream of ours.
    pub fn shares_stream_with(&self, earlier: &Fence) -> bool {
        self.state().stream.is_some() && self.state().stream == earlier.state().stream
    }

    /// Adds what work that reads this fence's bytes must also watch.
    pub fn hand_down(&self, watches: &mut Watches) {
        for watch in self.state().watches.iter().filter(|_| !self.has_succeeded()) {
            if !watches.iter().any(|known| Arc::ptr_eq(known, watch)) {
                watches.push(watch.clone());
            }
        }
    }

    /// Makes a stream of `context` wait for this.
    pub fn order_before(
        &self,
        binding: &Binding,
        context: &Context,
        stream: StreamHandle,
    ) -> Result<()> {
        if self.progress() >= PASSED || self.state().stream == Some(stream) {
            return Ok(());
        }
        let event = self.event()?;
        context.call(binding, "making a stream wait", |driver| driver.stream_wait(stream, event))
    }

    /// Whether a stream that we made comes after this already, without another wait.
    pub(super) fn is_ordered_before(&self, stream: StreamHandle) -> bool {
        self.progress() >= PASSED
            || self.state().stream == Some(stream)
            || self.state().follower.load(Ordering::Acquire) == stream.0
    }

    /// [`Fence::order_before`] for a stream that we made, which is remembered.
    pub(super) fn order_before_ours(
        &self,
        binding: &Binding,
        context: &Context,
        stream: StreamHandle,
    ) -> Result<()> {
        self.order_before(binding, context, stream)?;
        self.state().follower.store(stream.0, Ordering::Release);
        Ok(())
    }

    /// Whether the work before it is over, for better or worse, so that its memory is at rest.
    pub fn has_passed(&self, binding: &Binding, patience: Patience) -> Result<bool> {
        if self.progress() < PASSED {
            let event = self.event()?;
            if !self
                .context
                .call(binding, "a copy", |driver| driver.event_has_passed(event, patience))?
            {
                return Ok(false);
            }
            self.advance(if self.state().watches.is_empty() { SUCCEEDED } else { PASSED });
        }
        Ok(true)
    }

    /// Whether the work before it has succeeded yet.
    pub fn check(&self, binding: &Binding, patience: Patience) -> Result<bool> {
        let passed = self.has_passed(binding, patience)?;
        if !self.has_succeeded() {
            self.state().watches.iter().try_for_each(|communicator| communicator.check(binding))?;
            self.advance(if passed { SUCCEEDED } else { PENDING });
        }
        Ok(passed)
    }

    /// As [`Fence::check`], for up to `timeout`.
    pub fn check_for(&self, binding: &Binding, timeout: Duration) -> Result<bool> {
        if self.has_succeeded() || self.state().watches.is_empty() {
            return self.check(binding, Patience::Wait(timeout));
        }
        let started = self.context.driver.now();
        loop {
            let waited = self.context.driver.now() - started;
            let left = timeout.saturating_sub(waited);
            if self.check(binding, Patience::Resume { waited, more: left.min(WATCH_INTERVAL) })? {
                return Ok(true);
            } else if left <= WATCH_INTERVAL {
                return Ok(false);
            }
        }
    }

    /// Waits, and [gives up](Fence::give_up) after `timeout`.
    pub fn wait(
        &self,
        binding: &Binding,
        operation: &'static str,
        timeout: Duration,
    ) -> Result<()> {
        if self.check_for(binding, timeout)? {
            Ok(())
        } else {
            Err(self.give_up(operation, timeout))
        }
    }

    /// Takes the work for hung. A copy cannot be cancelled, but NCCL can, and spins until it is.
    pub fn give_up(&self, operation: &'static str, after: Duration) -> Error {
        let error = self.context.timed_out(operation, after);
        self.advance(OVERDUE);
        self.state().watches.iter().for_each(|communicator| _ = communicator.fail(error.clone()));
        error
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        let Some(mut state) = self.state.take() else { return };
        if Arc::get_mut(&mut state).is_none() {
            // Two threads can drop the last two at once, and neither be alone at first.
            let Some(last) = Arc::into_inner(state) else { return };
            state = Arc::new(last);
        }
        // A wait binds to the latest record when it is queued, so even a pending event is reusable.
        if let Some(spare) = Arc::get_mut(&mut state).filter(|state| state.event.is_some()) {
            spare.watches.clear();
            self.context.spare_fences.lock().push(state);
        }
    }
}
