//! Times work by a GPU's own clock, which leaves out how long the host takes to notice its end.

use std::time::Duration;

use super::event::Event;
use super::fence::{Fence, SlowStreams};
use super::queue::Queue;
use crate::driver::ContextScope;
use crate::error::Result;

pub(crate) struct Stopwatch {
    start: Event,
}

/// A stopwatch whose stop is queued.
pub(crate) struct PendingTime {
    start: Event,
    stop: Event,
    stopped: Fence,
}

impl PendingTime {
    pub fn wait(self, scope: &ContextScope, timeout: Duration) -> Result<Duration> {
        self.stopped.wait(scope, "a probe", timeout)?;
        self.stop.time_since(scope, &self.start)
    }
}

impl Stopwatch {
    pub fn start(scope: &ContextScope, queue: &Queue) -> Result<Self> {
        let start = Event::timed(scope, &queue.device.context)?;
        queue.record(scope, &start)?;
        Ok(Self { start })
    }

    /// Queues the stop after all of `ends`, which are on `queues`. The first of those is the start's.
    pub fn stop_after(
        self,
        scope: &ContextScope,
        queues: &[&Queue],
        ends: &[Fence],
    ) -> Result<PendingTime> {
        let (queue, all) = (queues[0], queues.iter().copied());
        ends.iter().try_for_each(|end| queue.wait_for(scope, end))?;
        let stop = Event::timed(scope, &queue.device.context)?;
        queue.record(scope, &stop)?;
        Ok(PendingTime {
            start: self.start,
            stop,
            stopped: queue.last_fence(scope, all, &[], SlowStreams::PROBE)?,
        })
    }

    /// Waits for `end`, and says how long after the start that passed. `queue` is the start's.
    pub fn stop(
        self,
        scope: &ContextScope,
        queue: &Queue,
        end: &Fence,
        timeout: Duration,
    ) -> Result<Duration> {
        queue.wait_for(scope, end)?;
        let stop = Event::timed(scope, &queue.device.context)?;
        queue.record(scope, &stop)?;
        let stopped = queue.fence(scope, &[])?;
        end.wait(scope, "a probe", timeout)?;
        stopped.wait(scope, "a probe", timeout)?;
        stop.time_since(scope, &self.start)
    }
}
