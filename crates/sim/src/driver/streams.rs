//! Streams and events, and the order that they put work in.

use std::sync::Arc;

use super::codes::{INVALID_CONTEXT, INVALID_HANDLE, Status};
use super::effects::Effect;
use super::entry::Driver;
use super::handles::Kind;
use super::recordings::Step;
use super::resources::{Event, Role, Stream};
use super::state::State;
use crate::Call;
use crate::fault::Action;
use crate::model::costs;
use crate::model::hazard::{Access, Clock};
use crate::model::scheduler::{Mark, Work};

const PER_THREAD: u64 = 2;
const NOT_READY: i32 = 600;

/// What the driver can say about a stream.
#[derive(Clone, Copy, Debug)]
pub struct StreamFacts {
    pub ordinal: usize,
    pub context: u64,
    /// No other stream of the process has it.
    pub id: u64,
    /// It synchronises with the legacy stream, or is that stream.
    pub blocking: bool,
    pub priority: i32,
}

impl Driver {
    pub fn create_stream(&self, blocking: bool) -> Status<u64> {
        self.create_stream_with_priority(blocking, 0)
    }

    pub fn create_stream_with_priority(&self, blocking: bool, priority: i32) -> Status<u64> {
        let mut state = self.cuda(Call::StreamCreate, costs::OBJECT_CREATION)?;
        let gpu = state.current_gpu()?;
        let stream = state.add_stream(gpu, Role::Created { blocking });
        state.streams[stream].priority = priority;
        Ok(Kind::Stream.handle(stream))
    }

    pub fn stream_facts(&self, handle: u64) -> Status<StreamFacts> {
        let mut state = self.bookkeeping()?;
        let index = state.stream(handle)?;
        let Stream {
            gpu,
            role,
            priority,
            ..
        } = state.streams[index];
        Ok(StreamFacts {
            ordinal: gpu,
            context: Kind::Context.handle(gpu),
            id: index as u64 + 1,
            blocking: role != Role::Created { blocking: false },
            priority,
        })
    }

    pub fn destroy_stream(&self, handle: u64) -> Status {
        let mut state = self.bookkeeping()?;
        let stream = state.stream(handle)?;
        if !state.streams[stream].is_created_and_alive() {
            return state.misuse(INVALID_HANDLE, "a default stream was destroyed");
        }
        state.check_not_captured(stream, "destroying a stream")?;
        state.destroy_stream(stream);
        Ok(())
    }

    pub fn create_event(&self, timing: bool) -> Status<u64> {
        let mut state = self.cuda(Call::EventCreate, costs::OBJECT_CREATION)?;
        let gpu = state.current_gpu()?;
        state.events.push(Some(Event {
            gpu,
            timing,
            mark: None,
            captured: None,
            polls: 0,
        }));
        Ok(Kind::Event.handle(state.events.len() - 1))
    }

    pub fn destroy_event(&self, handle: u64) -> Status {
        let mut state = self.bookkeeping()?;
        state.event(handle)?;
        state.events[handle as u32 as usize] = None;
        Ok(())
    }

    pub fn record_event(&self, event: u64, stream: u64) -> Status {
        let mut state = self.cuda(Call::EventRecord, costs::EVENT_CALL)?;
        let stream = state.stream_to_record_on(event, stream)?;
        if state.branch_of(stream).is_none() {
            state.make_room(stream)?;
            return state.record(event, stream);
        }
        let captured = Some(state.capture_record(stream)?);
        let event = state.event(event)?;
        (event.mark, event.captured, event.polls) = (None, captured, 0);
        Ok(())
    }

    /// A record with the external flag, which is a node of the graph that `stream` is captured into.
    pub fn record_external_event(&self, event: u64, stream: u64) -> Status {
        let mut state = self.cuda(Call::EventRecord, costs::EVENT_CALL)?;
        let stream = state.stream_to_record_on(event, stream)?;
        state
            .capture_step(stream, Step::RecordEvent(event))
            .map(drop)
    }

    /// The same for a wait.
    pub fn stream_wait_external_event(&self, stream: u64, event: u64) -> Status {
        let mut state = self.cuda(Call::StreamWaitEvent, costs::EVENT_CALL)?;
        let stream = state.stream_for_work(stream)?;
        state.event(event)?;
        state
            .capture_step(stream, Step::WaitForEvent(event))
            .map(drop)
    }

    /// A wait on an event that was never recorded orders nothing, and is no error. cudarc makes
    /// such waits all the time, so only the race that one may cause is reported.
    pub fn stream_wait_event(&self, stream: u64, event: u64) -> Status {
        let mut state = self.cuda(Call::StreamWaitEvent, costs::EVENT_CALL)?;
        let stream = state.stream_for_work(stream)?;
        let Event { mark, captured, .. } = state.event(event)?;
        let (mark, captured) = (mark.clone(), captured.clone());
        if captured.is_some() || (mark.is_some() && state.branch_of(stream).is_some()) {
            return state.capture_wait(stream, captured);
        }
        if let Some(mark) = mark.filter(|_| !state.injected.contains(&Action::Drop)) {
            state.make_room(stream)?;
            state.follow(stream, &mark);
        }
        Ok(())
    }

    pub fn elapsed_milliseconds(&self, start: u64, end: u64) -> Status<f32> {
        let mut state = self.cuda(Call::EventQuery, costs::LIGHT_CALL)?;
        state.catch_up();
        let gpu = state.event(start)?.gpu;
        let mut time = |handle| {
            let event = state.event(handle)?;
            let mark = event
                .mark
                .as_ref()
                .filter(|_| event.timing && event.gpu == gpu)
                .ok_or(INVALID_HANDLE)?;
            mark.reached.get().copied().ok_or(NOT_READY)
        };
        let started = time(start)?;
        Ok(((time(end)? - started) * 1e3) as f32)
    }
}

impl State {
    fn add_stream(&mut self, gpu: usize, role: Role) -> usize {
        let clock = Clock::default();
        self.streams.push(Stream {
            gpu,
            clock,
            polls: 0,
            role,
            priority: 0,
            destroyed: false,

            last_explicit: 0,
        });
        self.scheduler.add_queue(gpu);
        self.streams.len() - 1
    }

    /// A stream for one branch of a graph. Every clock has an entry for every stream, so a destroyed
    /// graph's stream is used again. The host must have seen its work end, or the new graph's work
    /// would seem to follow that, and hide a race.
    pub(super) fn add_graph_stream(&mut self, gpu: usize) -> usize {
        let is_spare = |index: usize| {
            let stream = &self.streams[index];
            stream.is_a_graphs()
                && stream.destroyed
                && stream.gpu == gpu
                && self.seen.get(index) >= stream.last_explicit
                && self.scheduler.is_idle(index)
        };
        let Some(index) = (0..self.streams.len()).find(|&index| is_spare(index)) else {
            return self.add_stream(gpu, Role::Graph);
        };
        let stream = &mut self.streams[index];
        let count = std::mem::take(&mut stream.clock).get(index);
        stream.clock.set(index, count);
        stream.destroyed = false;
        self.scheduler.reuse_queue(index);
        index
    }

    /// Its work still runs.
    pub(super) fn destroy_stream(&mut self, stream: usize) {
        self.streams[stream].destroyed = true;
        self.scheduler.destroy_queue(stream);
    }

    /// The handles 0, 1 and 2 mean a default stream of whichever context is current.
    pub(super) fn stream(&mut self, handle: u64) -> Status<usize> {
        if handle > PER_THREAD {
            return match Kind::Stream.index(handle).filter(|&index| {
                self.streams
                    .get(index)
                    .is_some_and(Stream::is_created_and_alive)
            }) {
                Some(index) => Ok(index),
                None => self.misuse(
                    INVALID_HANDLE,
                    "a stream was used that is destroyed, or never existed",
                ),
            };
        }
        let gpu = self.current_gpu()?;
        self.stream_of(gpu, handle)
    }

    /// As [`State::stream`] would answer if `gpu`'s context were current.
    pub(super) fn stream_of(&mut self, gpu: usize, handle: u64) -> Status<usize> {
        if handle > PER_THREAD {
            return self.stream(handle);
        }
        let key = (
            gpu,
            (handle == PER_THREAD).then(|| std::thread::current().id()),
        );
        if let Some(&index) = self.default_streams.get(&key) {
            return Ok(index);
        }
        let index = self.add_stream(
            key.0,
            if key.1.is_some() {
                Role::PerThread
            } else {
                Role::Legacy
            },
        );
        self.default_streams.insert(key, index);
        Ok(index)
    }

    /// A stream that may be given work: in the strict model, its context is current.
    pub(super) fn stream_for_work(&mut self, handle: u64) -> Status<usize> {
        let stream = self.stream(handle)?;
        self.check_no_implicit_capture(stream)?;
        let gpu = self.streams[stream].gpu;
        if !self.lenient && self.current_gpu() != Ok(gpu) {
            return self.misuse(
                INVALID_CONTEXT,
                format!("work was queued on GPU {gpu} while its context was not current"),
            );
        }
        Ok(stream)
    }

    fn stream_to_record_on(&mut self, event: u64, stream: u64) -> Status<usize> {
        let stream = self.stream_for_work(stream)?;
        if self.event(event)?.gpu != self.streams[stream].gpu {
            return self.misuse(
                INVALID_HANDLE,
                "an event was recorded on a stream of another context",
            );
        }
        Ok(stream)
    }

    pub(super) fn record(&mut self, event: u64, stream: usize) -> Status {
        let mark = Some(self.mark(stream));
        let event = self.event(event)?;
        (event.mark, event.captured, event.polls) = (mark, None, 0);
        Ok(())
    }

    pub(super) fn event(&mut self, handle: u64) -> Status<&mut Event> {
        match Kind::Event
            .index(handle)
            .filter(|&index| self.events.get(index).is_some_and(Option::is_some))
        {
            Some(index) => self.events[index].as_mut().ok_or(INVALID_HANDLE),
            None => self.misuse(
                INVALID_HANDLE,
                "an event was used that is destroyed, or never existed",
            ),
        }
    }

    /// Orders a stream's next operation after all that implicitly comes first.
    pub(super) fn begin_work(&mut self, stream: usize) {
        self.streams[stream].clock.join(&self.seen);
        if !matches!(
            self.streams[stream].role,
            Role::Created { blocking: false } | Role::Graph
        ) {
            for other in 0..self.streams.len() {
                let (this, that) = (&self.streams[stream], &self.streams[other]);
                if this.synchronises_with(that) && this.clock.get(other) < that.last_explicit {
                    let mark = self.mark(other);
                    self.follow(stream, &mark);
                }
            }
        }
        let this = &mut self.streams[stream];
        (this.last_explicit, this.polls) = (this.clock.get(stream) + 1, 0);
    }

    /// Makes the stream's later accesses come after those that have been noted.
    pub(super) fn tick(&mut self, stream: usize) {
        let clock = &mut self.streams[stream].clock;
        clock.set(stream, clock.get(stream) + 1);
    }

    pub(super) fn push(&mut self, stream: usize, work: Work<Effect>) {
        self.tick(stream);
        self.scheduler.push(stream, self.now, work);
    }

    /// The operation that will be pushed next.
    pub(super) fn next_access(&self, stream: usize, what: &'static str) -> Access {
        Access {
            stream,
            count: self.streams[stream].clock.get(stream) + 1,
            what,
        }
    }

    pub(super) fn mark(&mut self, stream: usize) -> Mark {
        let reached = Arc::default();
        self.push(stream, Work::Reach(Arc::clone(&reached)));
        Mark {
            gpu: self.streams[stream].gpu,
            clock: self.streams[stream].clock.clone(),
            reached,
        }
    }

    pub(super) fn follow(&mut self, stream: usize, mark: &Mark) {
        let same_gpu = mark.gpu == self.streams[stream].gpu;
        let lag = if same_gpu {
            costs::HANDOVER_WITHIN_GPU * self.scales.handover_within_gpu
        } else {
            costs::HANDOVER_BETWEEN_GPUS * self.scales.handover_between_gpus
        };
        self.follow_after(lag, stream, mark);
    }

    pub(super) fn follow_after(&mut self, lag: f64, stream: usize, mark: &Mark) {
        self.streams[stream].clock.join(&mark.clock);
        self.push(stream, Work::Await(mark.reached.clone(), lag));
    }
}
