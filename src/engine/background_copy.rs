//! One copy that is queued a window at a time, so that starting it is quick and it can be stopped.

use std::cell::Cell;
use std::time::Duration;

use super::owned_job::OwnedJob;
use super::run::{Planned, Run};
use crate::device::{Fence, SlowStreams};
use crate::driver::ContextScope;
use crate::error::{Error, Result};
use crate::executor::Job;
use crate::lifetime::{Fences, Runtime};
use crate::router::{Prepared, Router};
use crate::sync::{LockRank, Mutex};

const OPERATION: &str = "a copy";
/// Three of these are in flight, and that is how long cancelling takes.
const WINDOW: Duration = Duration::from_micros(800);
/// How much of the caller's time the first window may take to queue.
const FIRST_QUEUING: Duration = Duration::from_micros(60);
/// The same for a later window. That is about a hundred calls, so the windows in flight never fill a
/// stream, which would block the thread.
const LONGEST_QUEUING: Duration = Duration::from_micros(120);
/// How often to look at a copy that is moving. One that has stalled is looked at less often.
pub(super) const SHORTEST_INTERVAL: Duration = Duration::from_micros(200);
const LONGEST_INTERVAL: Duration = Duration::from_millis(50);

/// What is needed to queue the rest.
struct Remainder {
    job: OwnedJob,
    run: Run,
}

/// The buffers of a transfer that has been dropped.
struct Detached {
    buffers: Box<dyn Send>,
    /// Whether they see to it themselves that their memory outlives the work that is queued.
    are_tracked: bool,
}

struct Status {
    /// Once nothing more will be queued: the fence of the whole copy, or why there is none.
    end: Option<Result<Fence>>,
    /// All the work that has been queued and may still be running.
    in_flight: Fences,
    /// When a window last arrived, here or in a copy that this one is waiting behind.
    last_progress: Duration,
    is_overdue: bool,
    is_detached: bool,
    detached: Option<Detached>,
}

pub(crate) struct BackgroundCopy {
    /// Copies with the same one would share their streams, so they go one after another.
    pub(super) streams_key: (u64, SlowStreams),
    pub gpu: usize,
    /// `None` once it has ended. A thread holds this long lock while it queues.
    remainder: parking_lot::Mutex<Option<Remainder>>,
    status: Mutex<Status>,
}

/// How many bytes a caller of `start` queues itself. A copy of no more than that is queued whole.
pub(super) fn first_window_bytes(prepared: &Prepared) -> usize {
    let by_duration = prepared.plan.rate() * 2.0 * WINDOW.as_secs_f64();
    bytes_queued_in(prepared, FIRST_QUEUING).min(by_duration as usize)
}

fn bytes_queued_in(prepared: &Prepared, time: Duration) -> usize {
    (time.as_secs_f64() / prepared.plan.queuing_seconds_a_byte()) as usize
}

impl BackgroundCopy {
    /// Notes what the copy must come after. It queues nothing that touches the buffers.
    pub(super) fn new(
        router: &Router,
        scope: &ContextScope,
        planned: Planned,
        job: &Job,
    ) -> Result<Self> {
        let runtime = router.runtime();
        let first = &planned.1.executable.program.pipelines[0];
        let (key, gpu) = (first.key, first.streams[0].gpu);
        let most_bytes = bytes_queued_in(&planned.1, LONGEST_QUEUING);
        let mut run = Run::new(scope, planned, job, WINDOW, most_bytes)?;
        run.slow_streams |= SlowStreams::WINDOWED;
        let slow_streams = run.slow_streams;
        let remainder = Remainder {
            job: OwnedJob::new(runtime, job, gpu)?,
            run,
        };
        let status = Status {
            end: None,
            in_flight: Fences::new(),
            last_progress: runtime.driver.now(),
            is_overdue: false,
            is_detached: false,
            detached: None,
        };
        Ok(Self {
            streams_key: (key, slow_streams),
            gpu,
            remainder: parking_lot::Mutex::new(Some(remainder)),
            status: Mutex::new(LockRank::CopyStatus, status),
        })
    }

    /// The fence of the whole copy once all of it is queued, or why it has stopped.
    pub fn end(&self) -> Option<Result<Fence>> {
        self.status.lock().end.clone()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.status.lock().end.is_some()
    }

    /// Whether it goes on only to finish for a transfer that has been dropped.
    pub(super) fn is_detached(&self) -> bool {
        self.status.lock().is_detached
    }

    pub(super) fn is_overdue(&self) -> bool {
        self.status.lock().is_overdue
    }

    pub fn last_progress(&self) -> Duration {
        self.status.lock().last_progress
    }

    pub(super) fn note_progress(&self, time: Duration) {
        let mut status = self.status.lock();
        status.last_progress = status.last_progress.max(time);
    }

    pub(super) fn in_flight(&self) -> Fences {
        self.status.lock().in_flight.clone()
    }

    /// How soon to look at it again: the time since its last progress, over `divisor`.
    pub(super) fn interval(&self, now: Duration, divisor: u32) -> Duration {
        (now.saturating_sub(self.last_progress()) / divisor)
            .clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
    }

    /// Returns `false` if it may not wait and would have to, in which case nothing was queued.
    fn queue_window(
        &self,
        router: &Router,
        scope: &ContextScope,
        remainder: &mut Remainder,
        bytes: usize,
        may_wait: bool,
        has_written: Option<&Cell<bool>>,
    ) -> Result<bool> {
        let Remainder { job, run } = remainder;
        let bytes = run.next(bytes);
        let is_queued = job.lend(&bytes, router.runtime().timeout, |job| {
            let job = Job {
                may_wait,
                has_written,
                ..job
            };
            run.advance(router, scope, &job, 0, bytes.clone())
        })?;
        self.status.lock().in_flight = run.last.iter().cloned().collect();
        Ok(is_queued)
    }

    /// Runs `work` on the remainder, if the copy has not ended, and ends the copy if it then fails or
    /// is all queued. Returns `false` if another thread still has the remainder after `timeout`.
    fn with_remainder(
        &self,
        runtime: &Runtime,
        timeout: Duration,
        work: impl FnOnce(&mut Remainder) -> Result<()>,
    ) -> bool {
        let Some(mut guard) = self.remainder.try_lock_for(timeout) else {
            return false;
        };
        let Some(remainder) = guard.as_mut() else {
            return true;
        };
        let end = match work(remainder) {
            Ok(()) if !remainder.run.is_all_queued() => return true,
            Ok(()) => Ok(remainder
                .run
                .last
                .clone()
                .expect("a copy between buffers has a fence")),
            Err(error) => Err(error.on_route(Some(remainder.run.planned.1.plan.route()))),
        };
        // A window that failed halfway left its fences on the buffers.
        let mut in_flight: Fences = remainder.run.last.iter().cloned().collect();
        if end
            .as_ref()
            .is_err_and(|error| !matches!(error, Error::Cancelled { .. }))
        {
            in_flight.extend(remainder.job.destinations_fences());
        }
        // First, so that whoever sees the end is the buffers' only owner.
        *guard = None;
        let mut status = self.status.lock();
        if let Some(detached) = status.detached.take() {
            drop(status);
            detached.release(runtime, self.gpu, in_flight.clone());
            status = self.status.lock();
        }
        status.end = Some(end);
        status.in_flight = in_flight;
        true
    }

    /// Queues the part that the caller of `start` has time for.
    pub(super) fn queue_first_window(&self, router: &Router, scope: &ContextScope, job: &Job) {
        self.with_remainder(router.runtime(), Duration::ZERO, |remainder| {
            let bytes = first_window_bytes(&remainder.run.planned.1);
            // The least window of a collective can take longer to queue than the caller has.
            if job.collective.is_some() && remainder.run.next(bytes).len() > bytes {
                return Ok(());
            }
            self.queue_window(router, scope, remainder, bytes, false, job.has_written)
                .map(drop)
        });
    }

    /// Notes the windows that have arrived, and queues more in their place. It waits for no window,
    /// ring or stream, but blocks if it must make a ring.
    pub(super) fn advance(&self, router: &Router, scope: &ContextScope) {
        let runtime = router.runtime();
        self.with_remainder(runtime, Duration::ZERO, |remainder| {
            while remainder.run.note_arrival(scope)? {
                let now = runtime.driver.now();
                let mut status = self.status.lock();
                (status.last_progress, status.is_overdue) = (now, false);
            }
            let bytes = remainder.run.window_bytes;
            while remainder.run.has_room()
                && self.queue_window(router, scope, remainder, bytes, false, None)?
            {}
            Ok(())
        });
    }

    /// Queues all that is left, and returns the fence of the whole copy.
    pub fn queue_the_rest(&self, router: &Router, scope: &ContextScope) -> Result<Fence> {
        let runtime = router.runtime();
        self.with_remainder(runtime, runtime.timeout, |remainder| {
            self.queue_window(router, scope, remainder, usize::MAX, true, None)
                .map(drop)
        });
        self.end().unwrap_or(Err(self.is_being_queued(runtime)))
    }

    fn is_being_queued(&self, runtime: &Runtime) -> Error {
        Error::timeout(Some(self.gpu), "queuing a copy", runtime.timeout)
    }

    /// Queues no more of it, unless it is all queued already.
    pub fn stop(&self, runtime: &Runtime) -> Result<()> {
        let stop = |remainder: &mut Remainder| {
            Err(Error::Cancelled {
                done: remainder.run.queued,
                total: remainder.run.total,
            })
        };
        let has_stopped = self.with_remainder(runtime, runtime.timeout, stop);
        has_stopped
            .then_some(())
            .ok_or(self.is_being_queued(runtime))
    }

    /// Takes the windows in flight for hung. The copy goes on if they arrive after all.
    pub fn give_up(&self, after: Duration) -> Error {
        self.status.lock().is_overdue = true;
        for fence in self.in_flight() {
            fence.give_up(OPERATION, after);
        }
        Error::timeout(Some(self.gpu), OPERATION, after)
    }

    /// Takes the buffers of a transfer that is being dropped. Until all is queued, nothing else
    /// keeps their owner from writing to them.
    pub fn detach(&self, runtime: &Runtime, buffers: Box<dyn Send>, are_tracked: bool) {
        let detached = Detached {
            buffers,
            are_tracked,
        };
        let mut status = self.status.lock();
        if status.end.is_none() {
            status.is_detached = true;
            status.detached = Some(detached);
            return;
        }
        let in_flight = status.in_flight.clone();
        drop(status);
        detached.release(runtime, self.gpu, in_flight);
    }
}

impl Detached {
    fn release(self, runtime: &Runtime, gpu: usize, in_flight: Fences) {
        if !self.are_tracked {
            runtime.drop_after(gpu, self.buffers, in_flight);
        }
    }
}
