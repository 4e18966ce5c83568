//! Keeps one rank's calls in the order in which they were made, whatever streams and graphs they are in.
//!
//! Two of its kernels at once would use the same slots. A plain call waits for the fence of the call before.
//! A graph cannot, so once there is one, every call and every launch also waits for one event and records it again.

use std::time::Duration;

use super::launch::Target;
use super::rank::KernelRank;
use crate::device::{Device, Event, Fence, OwnedStream, new_stream_id};
use crate::driver::{Capture, ContextScope, Driver, EventHandle, StreamHandle, Wait};
use crate::error::Result;

const OPERATION: &str = "ordering a rank's calls";

pub(super) struct CallOrder {
    /// Its plain calls run in order, so their fences have this in place of a stream's id.
    pub sequence: u64,
    pub calls: u64,
    /// What stands for the latest plain call: its fence, or after a failure one for each of its streams.
    in_flight: Vec<Fence>,
    /// The id of the latest plain call's stream, if that is ours.
    stream: Option<u64>,
    event: Event,
    has_graphs: bool,
    /// The latest captured call's capture and stream, and its end within that capture.
    captured: Option<(u64, StreamHandle, Fence)>,
    /// The capture and the watch list of the latest captured call that has one.
    watched: Option<(u64, u64)>,
}

impl CallOrder {
    pub fn new(scope: &ContextScope, stream: &OwnedStream) -> Result<Self> {
        let event = Event::new(scope, &stream.device.context)?;
        // The manuals do not say what a node does with an event that was never recorded.
        stream.queue().record(scope, &event)?;
        Ok(Self {
            sequence: new_stream_id(),
            calls: 0,
            in_flight: Vec::new(),
            stream: None,
            event,
            has_graphs: false,
            captured: None,
            watched: None,
        })
    }

    pub fn in_flight(&self) -> &[Fence] {
        &self.in_flight
    }

    /// What stands for its graphs' launches so far, if it has graphs.
    pub fn launches(&self) -> Option<EventHandle> {
        self.has_graphs.then_some(self.event.handle)
    }

    /// Before a plain call.
    pub fn begin(
        &mut self,
        scope: &ContextScope,
        device: &Device,
        Target { stream, id }: Target,
    ) -> Result<()> {
        let follows_the_latest = std::mem::replace(&mut self.stream, id) == id && id.is_some();
        if self.has_graphs {
            return device.call(scope, OPERATION, |driver| {
                driver.stream_wait(stream, self.event.handle)
            });
        }
        let mut left = self.in_flight.iter().filter(|_| !follows_the_latest);
        left.try_for_each(|last| last.order_before(scope, device, stream))
    }

    /// After its launches.
    pub fn end(&self, scope: &ContextScope, stream: StreamHandle) -> Result<()> {
        match self.has_graphs {
            true => self.event.record(scope, stream),
            false => Ok(()),
        }
    }

    pub fn note_queued(&mut self, fence: &Fence) {
        self.calls += 1;
        self.in_flight.clear();
        self.in_flight.push(fence.clone());
    }

    pub fn note_unordered(&mut self, fence: &Fence) {
        self.in_flight.push(fence.clone());
    }

    /// The event does not stand for the plain calls before the first graph.
    pub fn prepare_to_capture(&mut self, scope: &ContextScope, device: &Device) -> Result<()> {
        for fence in self.in_flight.iter().filter(|_| !self.has_graphs) {
            fence.wait(scope, "a rank's calls before a capture", device.timeout)?;
        }
        self.has_graphs = true;
        Ok(())
    }

    /// Runs `launch`, which adds a call to the capture that `stream` is in. That is told whether the call is the first of a run with this `watch_list`.
    pub fn capture(
        &mut self,
        scope: &ContextScope,
        (device, stream): (&Device, StreamHandle),
        (capture, watch_list): (Capture, Option<u64>),
        launch: impl FnOnce(bool) -> Result<()>,
    ) -> Result<()> {
        let event = self.event.handle;
        match self.captured.take().filter(|(id, ..)| *id == capture.id) {
            Some((_, earlier, _)) if earlier == stream => {}
            Some((.., end)) => end.order_before(scope, device, stream)?,
            None => device.call(scope, OPERATION, |driver: &dyn Driver| {
                driver.capture_wait(stream, event)
            })?,
        }
        let watched = watch_list.map(|list| (capture.id, list));
        launch(watched != self.watched)?;
        self.watched = watched.or(self.watched);
        device.call(scope, OPERATION, |driver| {
            driver.capture_record(event, stream)
        })?;
        self.captured = Some((capture.id, stream, device.record(scope, stream)?));
        Ok(())
    }
}

impl KernelRank {
    /// Whether its calls and its graphs' launches are over, well or badly, after a wait of up to `timeout` for each of the two.
    pub fn is_idle_within(&self, scope: &ContextScope, timeout: Duration) -> Result<bool> {
        let order = self.order.lock();
        let (in_flight, launches) = (order.in_flight.clone(), order.launches());
        drop(order);
        for fence in in_flight {
            if !fence.has_passed(scope, Wait::For(timeout))? {
                return Ok(false);
            }
        }
        launches.map_or(Ok(true), |event| {
            let wait = |driver: &dyn Driver| driver.event_has_passed(event, Wait::For(timeout));
            self.device.query(scope, OPERATION, wait)
        })
    }
}
