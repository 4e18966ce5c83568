//! When each chunk of a copy made each hop.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use super::flow::Flow;
use super::trial::wait;
use crate::api::Ferry;
use crate::driver::EventHandle;
use crate::error::Result;
use crate::exec::Moment;
use crate::runtime::{Queue, Watches};

/// One chunk on one hop, from when its stream was free to start it until it had arrived.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TimelineSpan {
    /// The hop, such as `GPU 7 -> a pinned ring on NUMA node 0`.
    pub hop: String,
    /// Numbers the hops of every path and copy. Spans on one track never overlap.
    pub track: usize,
    /// The chunk's number along its path.
    pub chunk: usize,
    /// The chunk's size.
    pub bytes: usize,
    /// When it began, from the start of the first span.
    pub start: Duration,
    /// How long it took.
    pub duration: Duration,
}

/// The host's clock, or an event on a GPU's.
#[derive(Clone, Copy)]
enum Stamp {
    Host(Duration),
    Gpu(usize, EventHandle),
}

/// Timing events, made ahead so that making them is not what is timed.
struct Events<'a> {
    ferry: &'a Ferry,
    spare: BTreeMap<usize, Vec<EventHandle>>,
    used: Vec<(usize, EventHandle)>,
}

impl Events<'_> {
    fn stamp(&mut self, queue: Option<&Queue>) -> Result<Stamp> {
        let runtime = &self.ferry.engine.runtime;
        let Some(queue) = queue else { return Ok(Stamp::Host(runtime.driver.now())) };
        let (context, binding) = (&queue.context, &runtime.binding());
        let spare = self.spare.entry(context.gpu).or_default().pop();
        let event = spare.map_or_else(
            || context.call(binding, "creating an event", |driver| driver.create_event(true)),
            Ok,
        )?;
        self.used.push((context.gpu, event));
        context
            .call(binding, "recording an event", |driver| driver.record(event, queue.stream()))
            .map(|()| Stamp::Gpu(context.gpu, event))
    }

    fn recycle(&mut self) {
        self.used.drain(..).for_each(|(gpu, event)| self.spare.entry(gpu).or_default().push(event));
    }
}

impl Drop for Events<'_> {
    fn drop(&mut self) {
        self.recycle();
        let runtime = &self.ferry.engine.runtime;
        for (&gpu, events) in &self.spare {
            _ = runtime.context(gpu).and_then(|context| {
                context.call(&runtime.binding(), "", |driver| {
                    events.iter().try_for_each(|&event| driver.destroy_event(event))
                })
            });
        }
    }
}

pub(super) fn record(ferry: &Ferry, flows: &mut [Flow]) -> Result<Vec<TimelineSpan>> {
    let runtime = &ferry.engine.runtime;
    let events = RefCell::new(Events { ferry, spare: BTreeMap::new(), used: Vec::new() });
    let tracks = RefCell::new(BTreeMap::new());
    let mut run = || -> Result<Vec<(TimelineSpan, [Stamp; 2])>> {
        let (spans, mut fences) =
            (RefCell::new(Vec::<(TimelineSpan, [Stamp; 2])>::new()), Vec::new());
        for (index, flow) in flows.iter_mut().enumerate() {
            let observe = |Moment { path, strand, step, bytes, queue, is_start }: Moment| {
                let (stamp, mut spans) = (events.borrow_mut().stamp(queue)?, spans.borrow_mut());
                match spans.last_mut().filter(|_| !is_start) {
                    Some((_, stamps)) => stamps[1] = stamp,
                    None => {
                        let mut tracks = tracks.borrow_mut();
                        let next = tracks.len();
                        let hop = [path.hops[step.hop].from, path.hops[step.hop].to]
                            .map(|stop| path.name(stop))
                            .join(" -> ");
                        let span = TimelineSpan {
                            hop,
                            track: *tracks.entry((index, strand, step.hop)).or_insert(next),
                            chunk: step.chunk,
                            bytes,
                            start: Duration::ZERO,
                            duration: Duration::ZERO,
                        };
                        spans.push((span, [stamp; 2]));
                    }
                }
                Ok(())
            };
            fences.extend(flow.queue(ferry, Some(&observe))?);
        }
        fences.iter().try_for_each(|fence| wait(ferry, fence)).map(|()| spans.into_inner())
    };
    run()?;
    events.borrow_mut().recycle();

    // Each GPU has a clock of its own, so each is tied to the host's by an event on an idle stream.
    let (binding, mut origins) = (runtime.binding(), BTreeMap::new());
    for context in runtime.contexts() {
        let queue = Queue::idle(&binding, context)?;
        origins
            .insert(context.gpu, (events.borrow_mut().stamp(Some(&queue))?, runtime.driver.now()));
        wait(ferry, &queue.fence(&binding, Watches::new())?)?;
    }
    drop(binding);
    let time = |stamp| match stamp {
        Stamp::Host(time) => Ok(time),
        Stamp::Gpu(gpu, event) => {
            let (Stamp::Gpu(_, origin), then) = origins[&gpu] else {
                unreachable!("an origin is on a stream")
            };
            let seconds = runtime.context(gpu)?.call(
                &runtime.binding(),
                "reading an event's time",
                |driver| driver.seconds_between(origin, event),
            );
            seconds.map(|seconds| then + Duration::from_secs_f64(seconds.max(0.0)))
        }
    };
    let timed = |(span, [start, end]): (TimelineSpan, [Stamp; 2])| {
        let start = time(start)?;
        Ok(TimelineSpan { start, duration: time(end)?.saturating_sub(start), ..span })
    };
    let mut spans: Vec<TimelineSpan> = run()?.into_iter().map(timed).collect::<Result<_>>()?;
    let first = spans.iter().map(|span| span.start).min().unwrap_or_default();
    spans.iter_mut().for_each(|span| span.start -= first);
    Ok(spans)
}
