//! A point in a stream. Its event is used again once nothing refers to it.

use std::ops::{BitOr, BitOrAssign};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::time::Duration;

use smallvec::SmallVec;

use super::cancellation::{self, LONGEST_SLEEP};
use super::carrier::{Carrier, Carriers};
use super::context::Context;
use super::event::Event;
use super::stream::SharedStream;
use crate::driver::{ContextScope, Driver, EventHandle, StreamHandle, Wait};
use crate::error::{Error, Result};
use crate::route::Priority;
use crate::sync::{LockRank, Mutex};

/// Beyond this many on a GPU, an event that is given back is destroyed.
const MOST_SPARE_EVENTS: usize = 4096;

const PENDING: u8 = 0;
/// Pending, and a wait for it has run out.
const OVERDUE: u8 = 1;
const PASSED: u8 = 2;
/// Passed, and its carriers were healthy at the time.
const SUCCEEDED: u8 = 3;

/// The streams that some work waits for and that may take long: callers' streams, which run
/// kernels, and bulk streams. Work is kept off a stream that waits for slow streams other than the work's own.
///
/// It is a Bloom filter. A false match only lets two copies share a stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SlowStreams(pub u64);

impl SlowStreams {
    /// A probe's link may hang.
    pub const PROBE: Self = Self(1);
    /// Keeps a copy that is queued bit by bit off the streams of one that was queued whole.
    pub const WINDOWED: Self = Self(2);
    const BULK_BITS: u64 = 0xfffc;

    pub fn bulk_stream(stream: &SharedStream) -> Self {
        Self(4 << (stream.id % 14))
    }

    pub fn callers_stream(gpu: usize, stream: StreamHandle) -> Self {
        let hash = (stream.0 ^ (gpu as u64) << 48).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self(1 << (16 + (hash >> 58) % 48) | 1 << (16 + (hash >> 40 & 0xffff) % 48))
    }

    /// What a copy inherits from a fence that it waits for. Bulk copies take turns on their links
    /// anyway, so one does not count as blocking another.
    pub fn inherited(self, priority: Priority) -> Self {
        let mut ignored = Self::PROBE.0 | Self::WINDOWED.0;
        if priority == Priority::Bulk {
            ignored |= Self::BULK_BITS;
        }
        Self(self.0 & !ignored)
    }
}

impl BitOr for SlowStreams {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for SlowStreams {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

/// Where on a stream of ours a fence was recorded.
#[derive(Clone, Copy, Default)]
struct Position {
    /// The stream's id, or zero for a caller's stream. A rank's launches count as one stream.
    stream: u64,
    /// How many of the stream's fences were known to be recorded before it, and then with it.
    /// Threads record at once, so the two need not be neighbours.
    fences_before: u64,
    fences_after: u64,
}

struct FenceState {
    /// `None` while it is a spare.
    pool: Option<Arc<EventPool>>,
    /// A quarantine has its cause in place of an event, and never passes.
    event: Result<Event, Box<Error>>,
    position: Position,
    /// The id of the last stream of ours that was made to wait for it, and so need not again.
    follower: AtomicU64,
    progress: AtomicU8,
    slow_streams: SlowStreams,
    carriers: Carriers,
    /// The streams that the work before it runs on.
    streams: SmallVec<[Arc<SharedStream>; 4]>,
    /// A fence within that work, which has passed if this has, and is taken for hung with it.
    part: Option<Fence>,
}

impl FenceState {
    fn event(&self) -> Result<&Event> {
        self.event.as_ref().map_err(|cause| Error::clone(cause))
    }
}

/// The events of one context that no fence is using.
pub(super) struct EventPool {
    pub context: Arc<Context>,
    spares: Mutex<Vec<Arc<FenceState>>>,
}

impl EventPool {
    pub fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self {
            context,
            spares: Mutex::new(LockRank::SpareEvents, Vec::new()),
        })
    }

    fn state(event: Result<Event, Box<Error>>) -> Arc<FenceState> {
        Arc::new(FenceState {
            pool: None,
            event,
            position: Position::default(),
            follower: AtomicU64::new(0),
            progress: AtomicU8::new(PENDING),
            slow_streams: SlowStreams::default(),
            carriers: Carriers::new(),
            streams: SmallVec::new(),
            part: None,
        })
    }

    /// Creates events until `count` are spare.
    pub fn reserve(&self, scope: &ContextScope, count: usize) -> Result<()> {
        while self.spares.lock().len() < count.min(MOST_SPARE_EVENTS) {
            let spare = Self::state(Ok(Event::new(scope, &self.context)?));
            self.spares.lock().push(spare);
        }
        Ok(())
    }

    /// Marks where `handle` has got to. `ours` is that stream, if we made it.
    #[inline]
    pub fn record(
        self: &Arc<Self>,
        scope: &ContextScope,
        handle: StreamHandle,
        ours: Option<&SharedStream>,
    ) -> Result<Fence> {
        let spare = self.spares.lock().pop();
        let mut fence = Fence(Some(match spare {
            Some(spare) => spare,
            None => Self::state(Ok(Event::new(scope, &self.context)?)),
        }));
        fence.unshared().pool = Some(self.clone());

        let fences_before = ours.map_or(0, |stream| stream.fences.load(Ordering::Acquire));
        fence.record_again(scope, handle)?;
        let state = fence.unshared();
        if let Some(stream) = ours {
            state.slow_streams = SlowStreams::default();
            state.position = Position {
                stream: stream.id,
                fences_before,
                fences_after: stream.fences.fetch_add(1, Ordering::AcqRel) + 1,
            };
        } else {
            state.slow_streams = SlowStreams::callers_stream(self.context.gpu, handle);
            state.position = Position::default();
        }
        Ok(fence)
    }

    /// After a failure halfway, finds something to stand for what is still on `stream`: a fence if
    /// one can be recorded, nothing if the stream can be drained, and otherwise a quarantine.
    pub fn after_failure(
        self: &Arc<Self>,
        scope: &ContextScope,
        stream: StreamHandle,
        cause: &Error,
        timeout: Duration,
    ) -> Option<Fence> {
        if let Ok(fence) = self.record(scope, stream, None) {
            return Some(fence);
        }
        let drain = |driver: &dyn Driver| driver.stream_is_idle(stream, Wait::For(timeout));
        if self
            .context
            .query(scope, "draining a stream", drain)
            .unwrap_or(false)
        {
            return None;
        }
        // We have lost track of the work, so what it touches is never freed or used again.
        let mut quarantine = Fence(Some(Self::state(Err(Box::new(cause.clone())))));
        quarantine.unshared().pool = Some(self.clone());
        quarantine.advance(OVERDUE);
        Some(quarantine)
    }
}

/// A recorded CUDA event, which passes when the work before it is over. Clones share the event. The
/// option is `None` only during `drop`.
#[derive(Clone)]
pub(crate) struct Fence(Option<Arc<FenceState>>);

impl Fence {
    fn state(&self) -> &FenceState {
        self.0
            .as_ref()
            .expect("a fence has its state until it is dropped")
    }

    fn unshared(&mut self) -> &mut FenceState {
        self.0
            .as_mut()
            .and_then(Arc::get_mut)
            .expect("a fence is changed only before it is shared")
    }

    /// Says more of the work before a fence that has just been recorded.
    pub(super) fn describe(
        &mut self,
        streams: impl IntoIterator<Item = Arc<SharedStream>>,
        carriers: &[Carrier],
        slow_streams: SlowStreams,
    ) {
        let state = self.unshared();
        for stream in streams {
            state.streams.push(stream);
        }
        for carrier in carriers {
            state.carriers.push(carrier.clone());
        }
        state.slow_streams |= slow_streams;
    }

    /// Makes a fence that has just been recorded speak for an earlier one too, which nobody waits for by itself and which has no carriers.
    pub fn include(&mut self, part: Option<Fence>) {
        self.unshared().part = part;
    }

    /// Makes a fence that has just been recorded the `count`th of work that runs in order, whatever streams it is on.
    pub(super) fn place_in(&mut self, sequence: u64, count: u64) {
        self.unshared().position = Position {
            stream: sequence,
            fences_before: count,
            fences_after: count + 1,
        };
    }

    pub fn is_in(&self, sequence: u64) -> bool {
        self.state().position.stream == sequence
    }

    /// Moves a fence of `stream`'s to where that has got to now, which costs less than a new one.
    /// Nothing else may refer to the fence.
    #[inline]
    pub(super) fn record_again(
        &mut self,
        scope: &ContextScope,
        stream: StreamHandle,
    ) -> Result<()> {
        let state = self.unshared();
        *state.follower.get_mut() = 0;
        *state.progress.get_mut() = PENDING;
        state.event()?.record(scope, stream)
    }

    pub fn context(&self) -> &Context {
        &self
            .state()
            .pool
            .as_ref()
            .expect("only a spare has no pool")
            .context
    }

    /// The event, or why there is none.
    pub fn event(&self) -> Result<EventHandle> {
        Ok(self.state().event()?.handle)
    }

    pub fn slow_streams(&self) -> SlowStreams {
        self.state().slow_streams
    }

    fn progress(&self) -> u8 {
        self.state().progress.load(Ordering::Acquire)
    }

    fn advance(&self, to: u8) {
        self.state().progress.fetch_max(to, Ordering::AcqRel);
        self.state().part.as_ref().inspect(|part| part.advance(to));
    }

    /// Whether a wait for it has run out, and it has not been seen to pass since.
    pub fn is_overdue(&self) -> bool {
        self.progress() == OVERDUE
    }

    /// Whether it has been seen to pass. This and the next do not ask the driver.
    pub fn is_known_to_have_passed(&self) -> bool {
        self.progress() >= PASSED
    }

    fn is_known_to_have_succeeded(&self) -> bool {
        self.progress() == SUCCEEDED
    }

    /// Whether a carrier has some of the work before it, and that work has not been seen to succeed.
    /// Only such work can fail once it is queued and leave CUDA usable.
    #[inline]
    pub fn is_unconfirmed(&self) -> bool {
        !self.state().carriers.is_empty() && !self.is_known_to_have_succeeded()
    }

    /// Why the work before it has failed, as far as is known without asking the driver.
    pub fn failure(&self) -> Option<&Error> {
        let mut carriers = self.state().carriers.iter();
        let failure = carriers.find_map(|carrier| carrier.failure());
        failure.filter(|_| !self.is_known_to_have_succeeded())
    }

    /// Whether one is a clone of the other.
    pub fn is_same(&self, other: &Fence) -> bool {
        std::ptr::eq(self.state(), other.state())
    }

    /// Whether it was recorded after `earlier`, on the same stream of ours.
    pub fn follows_on_stream(&self, earlier: &Fence) -> bool {
        let (this, that) = (self.state().position, earlier.state().position);
        this.stream != 0 && this.stream == that.stream && this.fences_before >= that.fences_after
    }

    /// Adds its carriers to those of work that reads its bytes, which fails if they do.
    pub fn pass_on_carriers(&self, carriers: &mut Carriers) {
        if self.is_known_to_have_succeeded() {
            return;
        }
        let unsettled = self
            .state()
            .carriers
            .iter()
            .filter(|carrier| !carrier.is_settled());
        match carriers.is_empty() {
            true => carriers.extend(unsettled.map(Carrier::passed_on)),
            false => unsettled.for_each(|carrier| carrier.add_to(carriers)),
        }
    }

    /// Whether `earlier` can no longer fail unless this does.
    pub fn fails_whenever(&self, earlier: &Fence) -> bool {
        let is_ours = |theirs: &Carrier| {
            self.state()
                .carriers
                .iter()
                .any(|ours| ours.is_same(theirs))
        };
        !earlier.is_unconfirmed()
            || earlier.is_carried_only_by(|theirs| theirs.is_settled() || is_ours(theirs))
    }

    pub fn is_carried_only_by(&self, is_one: impl Fn(&Carrier) -> bool) -> bool {
        self.state().carriers.iter().all(is_one)
    }

    /// `timeout`, and as long again as the work may rightly wait for another process.
    pub fn with_patience(&self, timeout: Duration) -> Duration {
        let patience = self.state().carriers.iter().map(Carrier::patience).max();
        timeout.saturating_add(patience.unwrap_or_default())
    }

    /// Makes a stream of `context` wait for this.
    pub fn order_before(
        &self,
        scope: &ContextScope,
        context: &Context,
        stream: StreamHandle,
    ) -> Result<()> {
        if self.is_known_to_have_passed() {
            return Ok(());
        }
        let event = self.event()?;
        context.call(scope, "making a stream wait", |driver| {
            driver.stream_wait(stream, event)
        })
    }

    /// The same for a stream of ours, unless that comes after this already.
    #[inline]
    pub(super) fn order_before_ours(
        &self,
        scope: &ContextScope,
        stream: &SharedStream,
    ) -> Result<()> {
        if self.state().position.stream == stream.id
            || self.state().follower.load(Ordering::Acquire) == stream.id
            || self.is_known_to_have_passed()
        {
            return Ok(());
        }
        stream.make_room(scope, 1, stream.context.timeout)?;
        self.order_before(scope, &stream.context, stream.handle)?;
        self.state().follower.store(stream.id, Ordering::Release);
        Ok(())
    }

    /// Whether the work before it is over, well or badly, so that it no longer touches its memory.
    pub fn has_passed(&self, scope: &ContextScope, wait: Wait) -> Result<bool> {
        if self.is_known_to_have_passed() {
            return Ok(true);
        }
        let passed = self.state().event()?.has_passed(scope, "a copy", wait)?;
        if passed {
            self.advance(if self.state().carriers.is_empty() {
                SUCCEEDED
            } else {
                PASSED
            });
        }
        Ok(passed)
    }

    /// Whether the work before it has succeeded yet. An error says that it has failed.
    pub fn check(&self, scope: &ContextScope, wait: Wait) -> Result<bool> {
        let passed = self.has_passed(scope, wait)?;
        if !self.is_known_to_have_succeeded() {
            for carrier in &self.state().carriers {
                carrier.check(scope, passed)?;
            }
            // Earlier work's own fence may yet show that its verdict is lost.
            let awaits_a_verdict = |carrier: &Carrier| {
                matches!(carrier, Carrier::Links { is_own: false, .. }) && !carrier.is_settled()
            };
            if passed && !self.state().carriers.iter().any(awaits_a_verdict) {
                self.advance(SUCCEEDED);
            }
        }
        Ok(passed)
    }

    /// As [`Fence::check`], for up to `timeout`.
    pub fn check_for(&self, scope: &ContextScope, timeout: Duration) -> Result<bool> {
        if !self.is_unconfirmed() {
            return self.check(scope, Wait::For(timeout));
        }
        self.check_until(scope, timeout, || false)
    }

    /// As [`Fence::check_for`], in short waits. Between those it looks at its carriers, and answers
    /// "not yet" if it `should_stop`.
    fn check_until(
        &self,
        scope: &ContextScope,
        timeout: Duration,
        should_stop: impl Fn() -> bool,
    ) -> Result<bool> {
        let driver = &self.context().driver;
        let started = driver.now();
        loop {
            let waited = driver.now() - started;
            let left = timeout.saturating_sub(waited);
            let more = left.min(LONGEST_SLEEP);
            if self.check(scope, Wait::Resume { waited, more })? {
                return Ok(true);
            } else if left <= LONGEST_SLEEP || should_stop() {
                return Ok(false);
            }
        }
    }

    /// Waits, and [gives up](Fence::give_up) after `timeout`.
    pub fn wait(
        &self,
        scope: &ContextScope,
        operation: &'static str,
        timeout: Duration,
    ) -> Result<()> {
        let timeout = self.with_patience(timeout);
        self.conclude_wait(self.check_for(scope, timeout), operation, timeout)
    }

    /// As [`Fence::wait`], for a wait that no memory's safety depends on. Cancelling the thread's
    /// call ends it, and the work goes on.
    pub fn wait_unless_cancelled(
        &self,
        scope: &ContextScope,
        operation: &'static str,
        timeout: Duration,
    ) -> Result<()> {
        if !cancellation::is_possible() {
            return self.wait(scope, operation, timeout);
        }
        let timeout = self.with_patience(timeout);
        let has_passed = self.check_until(scope, timeout, || cancellation::check().is_err());
        if matches!(has_passed, Ok(false)) {
            cancellation::check()?;
        }
        self.conclude_wait(has_passed, operation, timeout)
    }

    fn conclude_wait(
        &self,
        has_passed: Result<bool>,
        operation: &'static str,
        timeout: Duration,
    ) -> Result<()> {
        let error = match has_passed {
            Ok(true) => return Ok(()),
            Ok(false) => self.give_up(operation, timeout),
            Err(error) => error,
        };
        self.state()
            .carriers
            .iter()
            .for_each(Carrier::wait_until_ended);
        Err(error)
    }

    /// Takes the work for hung, without blocking. Its streams are not used again while it lasts. A
    /// copy cannot be stopped, but a carrier's work can, and spins until it is.
    pub fn give_up(&self, operation: &'static str, after: Duration) -> Error {
        let error = self.context().timed_out(operation, after);
        self.advance(OVERDUE);
        for stream in &self.state().streams {
            stream.is_overdue.store(true, Ordering::Relaxed);
        }
        for carrier in &self.state().carriers {
            carrier.fail(&error);
        }
        error
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        let Some(mut shared) = self.0.take() else {
            return;
        };
        if Arc::strong_count(&shared) > 1 {
            // Two threads can drop the last two at once, and neither be alone at first.
            let Some(last) = Arc::into_inner(shared) else {
                return;
            };
            shared = Arc::new(last);
        }
        let state = Arc::get_mut(&mut shared).expect("this is the last reference");
        state.carriers.clear();
        state.streams.clear();
        state.part = None;
        // A wait binds to the latest record when it is queued, so even a pending event is reusable.
        if let (Some(pool), Ok(_)) = (state.pool.take(), &state.event) {
            let mut spares = pool.spares.lock();
            if spares.len() < MOST_SPARE_EVENTS {
                spares.push(shared);
            }
        }
    }
}
