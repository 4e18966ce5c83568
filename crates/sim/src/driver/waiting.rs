//! How the host learns that work has finished, and how its waiting moves the clock.

use std::time::Duration;

use parking_lot::MutexGuard;

use super::effects::Effect;
use super::{Driver, State, Status, UNKNOWN};
use crate::model::costs;
use crate::model::hazard::Clock;
use crate::model::scheduler::Scheduler;
use crate::{Call, HazardKind};

/// How long the host really sleeps between looks at work that another process must finish.
pub(super) const REAL_TICK: Duration = Duration::from_micros(200);

thread_local! {
    static RANG_ALARM: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// A program that keeps asking is in effect waiting, so each further poll lets twice as much
/// virtual time pass. The first lets none pass, so that a glance finishes nothing.
fn patience(polls: &mut u32) -> Option<f64> {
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
            self.await_event(event, patience)
        }
    }

    pub fn wait_event(&self, event: u64, timeout: Duration) -> Status<bool> {
        self.await_event(event, |_| Some(timeout.as_secs_f64()))
    }

    fn await_event(
        &self,
        event: u64,
        allowed: impl FnOnce(&mut u32) -> Option<f64>,
    ) -> Status<bool> {
        let mut state = self.cuda(Call::EventQuery, costs::EVENT_CALL)?;
        let event = state.event(event)?;
        let Some(mark) = event.mark.clone() else { return Ok(true) };
        let allowed = allowed(&mut event.polls);
        wait(&mut state, &mark.clock, allowed, |_| mark.reached.get().is_some())
    }

    pub fn peek_stream(&self, stream: u64) -> Status<bool> {
        self.await_stream(stream, |_| None)
    }

    pub fn poll_stream(&self, stream: u64) -> Status<bool> {
        if self.has_real_clock() {
            self.peek_stream(stream)
        } else {
            self.await_stream(stream, patience)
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
        let (clock, allowed) =
            (state.streams[stream].clock.clone(), allowed(&mut state.streams[stream].polls));
        wait(&mut state, &clock, allowed, |scheduler| scheduler.is_idle(stream))
    }

    /// `cuStreamSynchronize`, or `cuCtxSynchronize` without a stream. Where the real call would
    /// never return, this one reports a deadlock and fails.
    pub fn synchronize(&self, stream: Option<u64>) -> Status {
        let mut state = self.cuda(Call::StreamQuery, costs::EVENT_CALL)?;
        let streams = match stream {
            Some(handle) => vec![state.stream(handle)?],
            None => {
                let gpu = state.current_gpu()?;
                (0..state.streams.len())
                    .filter(|&stream| state.streams[stream].gpu == gpu)
                    .collect()
            }
        };
        streams.iter().for_each(|&stream| state.begin_work(stream));
        streams.iter().for_each(|&stream| _ = state.mark(stream));
        state.finish(&streams, "a synchronize")
    }

    /// Ends every wait, poll and sleep early at `time`, when a background thread is due to run.
    pub fn set_alarm(&self, time: Option<Duration>) {
        self.lock().alarm = time.map_or(f64::INFINITY, |time| time.as_secs_f64());
    }

    pub fn calls_so_far(&self) -> u64 {
        self.lock().totals.calls
    }

    /// Whether an alarm has ended a wait or a sleep of the calling thread's since it last asked.
    pub fn rang_alarm(&self) -> bool {
        RANG_ALARM.take()
    }

    /// Says that nothing waits for the calling thread, so a free that blocks it is no deadlock.
    pub fn set_background_thread(&self) {
        self.lock().background_threads.insert(std::thread::current().id());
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
    loop {
        let this = &mut **state;
        if allowed.is_some() {
            this.scheduler.need(clock);
        }
        let finished = this.scheduler.run(limit, &mut this.hardware, &done);
        this.hardware.poison.map_or(Ok(()), Err)?;
        if finished {
            if this.scheduler.now() > this.now {
                this.now = this.scheduler.now() + costs::HOST_NOTICE * this.scales.host_notice;
            }
            this.seen.join(clock);
            return Ok(true);
        }
        // Another process runs in real time, so the clock must not leap ahead of it.
        if this.now >= limit
            || !this.hardware.has_remote_ranks()
            || this.scheduler.is_moving(&mut this.hardware)
        {
            this.now = this.now.max(limit);
            return Ok(false);
        }
        this.now = this.now.max(this.scheduler.now());
        MutexGuard::unlocked(state, || std::thread::sleep(REAL_TICK));
    }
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
        streams.iter().for_each(|&stream| self.scheduler.need(&self.streams[stream].clock));
        let finished = self.scheduler.run(f64::INFINITY, &mut self.hardware, done);
        self.now = self.now.max(self.scheduler.now());
        finished
    }

    pub(super) fn drain(&mut self, streams: &[usize]) -> bool {
        self.block_until(streams, |scheduler| {
            streams.iter().all(|&stream| scheduler.is_idle(stream))
        })
    }

    /// Drains `streams` in a way that the program may rely on.
    pub(super) fn finish(&mut self, streams: &[usize], call: &str) -> Status {
        if !self.drain(streams) {
            return self.give_up(call);
        }
        streams.iter().for_each(|&stream| self.seen.join(&self.streams[stream].clock));
        Ok(())
    }

    /// Ends a call that would block for ever.
    pub(super) fn give_up(&mut self, call: &str) -> Status {
        self.hardware.poison.map_or(Ok(()), Err)?;
        self.report(
            HazardKind::Deadlock,
            0..0,
            format!("{call} would block for ever, on work that cannot finish"),
        );
        Err(UNKNOWN)
    }
}
