//! Times work by a GPU's own clock, which leaves out how long the host takes to notice its end.

use std::sync::Arc;
use std::time::Duration;

use super::context::Context;
use super::fence::Fence;
use super::queue::Queue;
use crate::driver::{ContextScope, EventHandle};
use crate::error::Result;

/// An event that notes when its stream reached it.
struct Timestamp {
    context: Arc<Context>,
    event: EventHandle,
}

impl Timestamp {
    fn record(scope: &ContextScope, queue: &Queue) -> Result<Self> {
        let context = queue.device.context.clone();
        let event = context.call(scope, "creating an event", |driver| {
            driver.create_event(true)
        })?;
        let timestamp = Self { context, event };
        queue.enqueue(scope, queue.device.timeout, |driver, stream| {
            driver.record(event, stream)
        })?;
        Ok(timestamp)
    }
}

impl Drop for Timestamp {
    fn drop(&mut self) {
        self.context
            .destroy(|driver| _ = driver.destroy_event(self.event));
    }
}

pub(crate) struct Stopwatch {
    start: Timestamp,
}

impl Stopwatch {
    pub fn start(scope: &ContextScope, queue: &Queue) -> Result<Self> {
        Ok(Self {
            start: Timestamp::record(scope, queue)?,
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
        let stop = Timestamp::record(scope, queue)?;
        let stopped = queue.fence(scope, &[])?;
        end.wait(scope, "a probe", timeout)?;
        stopped.wait(scope, "a probe", timeout)?;
        let seconds = queue
            .device
            .query(scope, "reading an event's time", |driver| {
                driver.seconds_between(self.start.event, stop.event)
            })?;
        Ok(Duration::from_secs_f64(seconds.max(0.0)))
    }
}
