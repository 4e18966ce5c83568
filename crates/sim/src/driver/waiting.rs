//! How the host learns that work has finished, and how its waiting moves the clock.

use std::cell::Cell;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::codes::{Status, UNKNOWN};
use super::effects::Effect;
use super::entry::Driver;
use super::hosts::Host;
use super::state::State;
use super::wire::REAL_TICK;
use crate::model::costs;
use crate::model::hazard::Clock;
use crate::model::scheduler::Scheduler;
use crate::{Call, HazardKind};

thread_local! {
    /// Whether the alarm cut this thread's latest wait or sleep short.
    static RANG_ALARM: Cell<bool> = const { Cell::new(false) };
}

/// A program that keeps asking is in effect waiting, so each further poll lets twice as much
/// virtual time pass. The first lets none pass, so that one query finishes nothing.
fn time_for_poll(polls: &mut u32) -> Option<f64> {
    *polls += 1;
    (*polls > 1).then(|| (1e-6 * 2f64.powi((*polls).min(32) as i32)).min(0.1))
}

impl Driver {
    fn has_real_clock(&self) -> bool {
        self.lock().real_time.is_some()
    }

    /// Whether the event has passed, with no time allowed for it to.
    pub fn peek_event(&self, event: u64) -> Status<bool> {
        self.await_event(event, |_| None)
    }

    pub fn poll_event(&self, event: u64) -> Status<bool> {
        if self.has_real_clock() {
            self.peek_event(event)
        } else {
            self.await_event(event, time_for_poll)
        }
    }

    pub fn wait_event(&self, event: u64, timeout: Duration) -> Status<bool> {
        self.await_event(event, |_| Some(timeout.as_secs_f64()))
    }

    /// `cuEventSynchronize`. Where the real call would never return, this one reports a deadlock
    /// and fails.
    pub fn synchronize_event(&self, event: u64) -> Status {
        let mut state = self.cuda(Call::EventQuery, costs::EVENT_CALL)?;
        state.check_event_not_captured(event)?;
        let Some(mark) = state.event(event)?.mark.clone() else {
            return Ok(());
        };
        state.scheduler.need(&mark.clock);
        let passed = with_peers(&mut state, |state| {
            state.block_until(&[], |_| mark.reached.get().is_some())
        });
        if !passed {
            return state.give_up("a synchronize");
        }
        state.seen.join(&mark.clock);
        Ok(())
    }

    fn await_event(
        &self,
        event: u64,
        allowed: impl FnOnce(&mut u32) -> Option<f64>,
    ) -> Status<bool> {
        let mut state = self.cuda(Call::EventQuery, costs::EVENT_CALL)?;
        state.check_event_not_captured(event)?;
        let event = state.event(event)?;
        let Some(mark) = event.mark.clone() else {
            return Ok(true);
        };
        let allowed = allowed(&mut event.polls);
        let has_passed = wait(&mut state, &mark.clock, allowed, |_| {
            mark.reached.get().is_some()
        })?;
        // Work that ended just before the wait began takes as long to be noticed as any other.
        if let Some(reached) = mark
            .reached
            .get()
            .filter(|_| has_passed && allowed.is_some())
        {
            state.now = state
                .now
                .max(reached + costs::HOST_NOTICE * state.scales.host_notice);
        }
        Ok(has_passed)
    }

    pub fn peek_stream(&self, stream: u64) -> Status<bool> {
        self.await_stream(stream, |_| None)
    }

    pub fn poll_stream(&self, stream: u64) -> Status<bool> {
        if self.has_real_clock() {
            self.peek_stream(stream)
        } else {
            self.await_stream(stream, time_for_poll)
        }
    }

    pub fn wait_stream(&self, stream: u64, timeout: Duration) -> Status<bool> {
        self.await_stream(stream, |_| Some(timeout.as_secs_f64()))
    }

    fn await_stream(
        &self,
        stream: u64,
        allowed: impl FnOnce(&mut u32) -> Option<f64>,
    ) -> Status<bool> {
        let mut state = self.cuda(Call::StreamQuery, costs::EVENT_CALL)?;
        let stream = state.stream(stream)?;
        state.check_not_captured(stream, "a query")?;
        let clock = state.streams[stream].clock.clone();
        let allowed = allowed(&mut state.streams[stream].polls);
        wait(&mut state, &clock, allowed, |scheduler| {
            scheduler.is_idle(stream)
        })
    }

    /// `cuStreamSynchronize`, or `cuCtxSynchronize` without a stream. Where the real call would
    /// never return, this one reports a deadlock and fails.
    pub fn synchronize(&self, stream: Option<u64>) -> Status {
        let mut state = self.cuda(Call::StreamQuery, costs::EVENT_CALL)?;
        let streams = match stream {
            Some(handle) => vec![state.stream(handle)?],
            None => {
                let current = state.current_gpu()?;
                state.streams_of(|gpu| gpu == current)
            }
        };
        finish(&mut state, &streams, "a synchronize")
    }

    /// `cuCtxSynchronize` for a context that need not be current.
    pub fn synchronize_context(&self, context: u64) -> Status {
        let mut state = self.cuda(Call::StreamQuery, costs::EVENT_CALL)?;
        let chosen = state.context(context)?;
        let streams = state.streams_of(|gpu| gpu == chosen);
        finish(&mut state, &streams, "a synchronize")
    }

    /// Ends every wait, poll and sleep early at `time`, when a background thread is due to run.
    pub fn set_alarm(&self, time: Option<Duration>) {
        self.lock().alarm = time.map_or(f64::INFINITY, |time| time.as_secs_f64());
    }

    /// Whether an alarm has ended a wait or a sleep of the calling thread's since it last asked.
    pub fn rang_alarm(&self) -> bool {
        RANG_ALARM.take()
    }

    /// Says that nothing waits for the calling thread, so a free that blocks it is no deadlock.
    pub fn set_background_thread(&self) {
        self.lock()
            .background_threads
            .insert(std::thread::current().id());
    }

    /// Lets time pass on the host.
    pub fn sleep(&self, duration: Duration) {
        let mut state = self.lock();
        if state.hardware.has_remote_ranks() {
            drop(state);
            std::thread::sleep(duration.min(50 * REAL_TICK));
        } else {
            state.now = state.after(duration.as_secs_f64());
        }
    }
}

/// Waits up to `allowed` seconds for `done`, after which the host knows all that `clock` does.
fn wait(
    state: &mut MutexGuard<State>,
    clock: &Clock,
    allowed: Option<f64>,
    done: impl Fn(&Scheduler<Effect>) -> bool,
) -> Status<bool> {
    let limit = state.after(allowed.unwrap_or(0.0));
    if let Some(host) = Host::current() {
        return host.wait(state, clock, allowed.and(Some(limit)), done);
    }
    loop {
        let this = &mut **state;
        if allowed.is_some() {
            this.scheduler.need(clock);
        }
        let finished = this.scheduler.run(limit, &mut this.hardware, &done);
        if let Some(code) = this.hardware.poison {
            return Err(code);
        }
        if finished {
            if this.scheduler.now() > this.now {
                this.now = this.scheduler.now() + costs::HOST_NOTICE * this.scales.host_notice;
            }
            this.seen.join(clock);
            return Ok(true);
        }
        // Another process runs in real time, so the clock must not leap ahead of it.
        if this.now.max(this.scheduler.now()) >= limit || !this.hardware.has_remote_ranks() {
            this.now = this.now.max(limit);
            return Ok(false);
        }
        this.now = this.now.max(this.scheduler.now());
        MutexGuard::unlocked(state, || std::thread::sleep(REAL_TICK));
    }
}

/// Tries `attempt` until it succeeds, for as long as a rank elsewhere may yet make that so. The
/// machine is unlocked between tries, since that rank may be another thread's.
pub(super) fn with_peers(
    state: &mut MutexGuard<State>,
    mut attempt: impl FnMut(&mut State) -> bool,
) -> bool {
    // Another program's rank may be busy for minutes. Our own tests should fail sooner.
    let deadline = Duration::from_secs(if state.lenient { 600 } else { 20 });
    let started = Instant::now();
    while !attempt(state) {
        let is_background = state
            .background_threads
            .contains(&std::thread::current().id());
        if is_background || !state.hardware.awaits_a_peer() || started.elapsed() > deadline {
            return false;
        }
        MutexGuard::unlocked(state, || std::thread::sleep(REAL_TICK));
    }
    true
}

/// Blocks the host until `streams` are idle, and says whether that ever comes.
pub(super) fn drain(state: &mut MutexGuard<State>, streams: &[usize]) -> bool {
    with_peers(state, |state| {
        state.block_until(streams, |scheduler| {
            streams.iter().all(|&stream| scheduler.is_idle(stream))
        })
    })
}

/// Waits for all that is on `streams` now, in a way that the program may rely on.
pub(super) fn finish(state: &mut MutexGuard<State>, streams: &[usize], call: &str) -> Status {
    let mut marks = Vec::new();
    for &stream in streams {
        state.check_not_captured(stream, call)?;
        state.begin_work(stream);
        let mark = state.mark(stream);
        state.scheduler.need(&mark.clock);
        marks.push(mark);
    }
    let passed = with_peers(state, |state| {
        state.block_until(&[], |_| {
            marks.iter().all(|mark| mark.reached.get().is_some())
        })
    });
    if !passed {
        return state.give_up(call);
    }
    for mark in &marks {
        state.seen.join(&mark.clock);
    }
    Ok(())
}

/// Blocks as a free does: until the chosen GPUs are idle. CUDA does not promise that, so only the
/// lenient model lets it order anything. Where the real call would never return, a background
/// thread gets an error, and any other a hazard.
pub(super) fn block_on_work(
    state: &mut MutexGuard<State>,
    chosen: impl Fn(usize) -> bool,
    call: &str,
) -> Status {
    let streams = state.streams_of(chosen);
    if drain(state, &streams) {
        let state = &mut **state;
        if state.lenient {
            for stream in streams {
                state.seen.join(&state.streams[stream].clock);
            }
        }
        return Ok(());
    } else if state.hardware.poison.is_some() {
        return Ok(());
    } else if state
        .background_threads
        .contains(&std::thread::current().id())
    {
        return Err(UNKNOWN);
    }
    let message = format!("{call} would block for ever, behind work that cannot finish");
    state.report(HazardKind::Deadlock, 0..0, message);
    Ok(())
}

impl State {
    /// The time `seconds` from now, or the alarm's if that comes first.
    fn after(&self, seconds: f64) -> f64 {
        RANG_ALARM.set(self.alarm < self.now + seconds);
        (self.now + seconds).min(self.alarm).max(self.now)
    }

    /// Runs the work that is due by the host's time.
    pub(super) fn catch_up(&mut self) {
        self.scheduler.run(self.now, &mut self.hardware, |_| false);
    }

    /// Blocks the host until `done`, and says whether that ever comes.
    pub(super) fn block_until(
        &mut self,
        streams: &[usize],
        done: impl Fn(&Scheduler<Effect>) -> bool,
    ) -> bool {
        for &stream in streams {
            self.scheduler.need(&self.streams[stream].clock);
        }
        let finished = self.scheduler.run(f64::INFINITY, &mut self.hardware, done);
        self.now = self.now.max(self.scheduler.now());
        finished
    }

    pub(super) fn streams_of(&self, chosen: impl Fn(usize) -> bool) -> Vec<usize> {
        (0..self.streams.len())
            .filter(|&stream| chosen(self.streams[stream].gpu))
            .collect()
    }

    /// Ends a call that would block for ever.
    pub(super) fn give_up(&mut self, call: &str) -> Status {
        if let Some(code) = self.hardware.poison {
            return Err(code);
        }
        self.report(
            HazardKind::Deadlock,
            0..0,
            format!("{call} would block for ever, on work that cannot finish"),
        );
        Err(UNKNOWN)
    }
}
