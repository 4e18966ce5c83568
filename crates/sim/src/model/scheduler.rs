//! Runs queued work in virtual time.

use std::borrow::Cow;
use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, OnceLock};

use super::hazard::Clock;
use super::sharing::{self, Path};
use crate::fault::{Action, Strike};

/// Assumed: the driver's copy through the host is a download and then an upload up to this many
/// bytes, so it takes its two engines as each comes free. A longer one needs both at once.
const LONGEST_COPY_IN_HALVES: f64 = (1 << 20) as f64;

/// When a simulated machine runs the work that is queued on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Schedule {
    /// As early as it can. Only this one gives meaningful times.
    #[default]
    Timed,
    /// Only when the host waits for it, or for something that depends on it.
    Late,
    /// After random delays, which the seed repeats.
    Seeded(u64),
    /// One operation at a time on each GPU, in the order queued, as when all of its streams
    /// share one hardware queue.
    SingleQueue,
}

/// A point in a stream, and when the stream reached it.
#[derive(Clone)]
pub(crate) struct Mark {
    pub gpu: usize,
    pub clock: Clock,
    pub reached: Arc<OnceLock<f64>>,
}

/// A copy engine. Each runs one copy at a time, and stays with a stream while that has copies
/// ready.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Engine {
    PcieOut,
    PcieIn,
    Local,
    NvLinkTo(usize),
    NvLinkFrom(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stuck {
    /// Until the machine is repaired, or its communicator is aborted.
    Alone,
    /// The same, and no other work starts on its GPU.
    WithItsGpu,
}

impl Stuck {
    /// How work is stuck once `action` has struck it too.
    pub fn after(action: Action, so_far: Option<Self>) -> Option<Self> {
        match action {
            Action::Hang => so_far.or(Some(Self::Alone)),
            Action::Stall => Some(Self::WithItsGpu),
            _ => so_far,
        }
    }
}

/// Work that takes time on the fabric, and then has the effect `E`.
pub(crate) struct Transit<E> {
    pub path: Path,
    pub bytes: f64,
    pub startup: f64,
    /// The copy engines that it holds, each with its GPU.
    pub engines: Vec<(usize, Engine)>,
    pub stuck: Option<Stuck>,
    /// Faults that have not struck, since too few peer copies have run at once.
    pub dormant: Vec<Strike>,
    /// Faults that have, and that slow it whenever so many run.
    pub slowing: Vec<Strike>,
    pub effect: E,
}

impl<E> Transit<E> {
    /// Work that holds no copy engine, and that no fault strikes.
    pub fn new(path: Path, bytes: f64, startup: f64, effect: E) -> Self {
        Self {
            path,
            bytes,
            startup,
            engines: Vec::new(),
            stuck: None,
            dormant: Vec::new(),
            slowing: Vec::new(),
            effect,
        }
    }

    /// Its path while so many peer copies run.
    fn path_under(&self, peer_copies: usize) -> Cow<'_, Path> {
        let in_force = self
            .slowing
            .iter()
            .filter(|strike| strike.flows <= peer_copies);
        in_force.fold(Cow::Borrowed(&self.path), |path, strike| {
            Cow::Owned(path.into_owned().slowed_by(strike.action))
        })
    }
}

pub(crate) enum Work<E> {
    Reach(Arc<OnceLock<f64>>),
    /// Waits for a mark, and then this long.
    Await(Arc<OnceLock<f64>>, f64),
    Transit(Transit<E>),
    /// Takes no time, but is tried again until [`World::attempt`] says that it is done.
    Attempt(E),
    /// Goes in steps of its own, through [`World::resume`].
    Program(E),
}

/// What a program does next.
pub(crate) enum Next<E> {
    /// It has changed something, and goes on at once.
    Again,
    /// It is resumed at this time, and whenever anything else has changed.
    Wait(f64),
    Transit(Transit<E>),
    Done,
}

/// What finished work acts on.
pub(crate) trait World<E> {
    /// Has the effect if it can, and says whether it is done.
    fn attempt(&mut self, effect: &mut E) -> bool;
    fn resume(&mut self, effect: &mut E, now: f64) -> Next<E>;
    /// Hears that a fault has struck running work, and adds it to the effect.
    fn strike(&mut self, effect: &mut E, action: Action);
    /// Whether a sticky error has stopped every GPU.
    fn is_halted(&self) -> bool;
}

struct Operation<E> {
    queued_at: f64,
    /// Its place among the operations of all streams.
    order: u64,
    work: Work<E>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Waiting,
    Starting { until: f64 },
    Flowing { rate: f64 },
    Stuck,
}

struct Queue<E> {
    gpu: usize,
    /// Streams that share one run an operation at a time, in the order queued.
    hardware_queue: usize,
    is_destroyed: bool,
    operations: VecDeque<Operation<E>>,
    /// Of the first operation.
    phase: Phase,
    /// How many of its engines the first operation has taken, while it waits for the next.
    engines_held: usize,
    finished: u64,
    /// How many operations the host has come to need.
    needed: u64,
}

pub(crate) struct Scheduler<E> {
    schedule: Schedule,
    hardware_queues: usize,
    random: fastrand::Rng,
    /// Never ahead of the host's time, and often behind it: work runs only when asked about.
    now: f64,
    queues: Vec<Queue<E>>,
    /// The first operation's order, and the queue, of each queue that is not empty.
    fronts: BTreeSet<(u64, usize)>,
    busy_engines: BTreeSet<(usize, Engine)>,
    stalled: BTreeSet<usize>,
    queued: u64,
    /// Operations up to this order are in the way of one that the host needs, or come before such.
    needed_order: u64,
    last_finish: f64,
    rates_are_stale: bool,
    /// When the queued work next changes, if the last run found that out, and otherwise zero.
    next_change: f64,
    /// Whether any work has been queued with a fault that depends on the load.
    watches_load: bool,
}

impl<E> Scheduler<E> {
    pub fn new(schedule: Schedule, hardware_queues: usize) -> Self {
        let seed = if let Schedule::Seeded(seed) = schedule {
            seed
        } else {
            0
        };
        Self {
            schedule,
            hardware_queues: if schedule == Schedule::SingleQueue {
                1
            } else {
                hardware_queues
            },
            random: fastrand::Rng::with_seed(seed),
            now: 0.0,
            queues: Vec::new(),
            fronts: BTreeSet::new(),
            busy_engines: BTreeSet::new(),
            stalled: BTreeSet::new(),
            queued: 0,
            needed_order: 0,
            last_finish: 0.0,
            rates_are_stale: false,
            next_change: 0.0,
            watches_load: false,
        }
    }

    pub fn now(&self) -> f64 {
        self.now
    }

    /// When an operation last finished.
    pub fn last_finish(&self) -> f64 {
        self.last_finish
    }

    /// The hardware queue of a GPU that has the fewest streams.
    fn emptiest_hardware_queue(&self, gpu: usize) -> usize {
        let mut streams = vec![0; self.hardware_queues];
        for queue in &self.queues {
            if queue.gpu == gpu && !(queue.is_destroyed && queue.operations.is_empty()) {
                streams[queue.hardware_queue] += 1;
            }
        }
        (0..streams.len())
            .min_by_key(|&index| streams[index])
            .unwrap_or(0)
    }

    pub fn add_queue(&mut self, gpu: usize) {
        self.queues.push(Queue {
            gpu,
            hardware_queue: self.emptiest_hardware_queue(gpu),
            is_destroyed: false,
            operations: VecDeque::new(),
            phase: Phase::Waiting,
            engines_held: 0,
            finished: 0,
            needed: 0,
        });
    }

    /// Its work still runs, and after that it no longer counts toward its hardware queue.
    pub fn destroy_queue(&mut self, queue: usize) {
        self.queues[queue].is_destroyed = true;
    }

    /// Makes a destroyed queue that is idle serve a new stream of its GPU.
    pub fn reuse_queue(&mut self, queue: usize) {
        self.queues[queue].hardware_queue = self.emptiest_hardware_queue(self.queues[queue].gpu);
        self.queues[queue].is_destroyed = false;
    }

    /// How many operations have ever been queued.
    pub fn queued(&self) -> u64 {
        self.queued
    }

    pub fn is_idle(&self, queue: usize) -> bool {
        self.queues[queue].operations.is_empty()
    }

    pub fn pending_operations(&self, queue: usize) -> usize {
        self.queues[queue].operations.len()
    }

    fn admit(&mut self, mut work: Work<E>) -> Work<E> {
        if let (Work::Transit(transit), Schedule::Seeded(_)) = (&mut work, self.schedule) {
            // Mostly short, and now and then long enough to let a whole ring overtake it.
            transit.startup += 1e-3 * self.random.f64().powi(6);
        }
        self.watches_load |= matches!(&work, Work::Transit(transit) if !transit.dormant.is_empty());
        work
    }

    pub fn push(&mut self, queue: usize, queued_at: f64, work: Work<E>) {
        let work = self.admit(work);
        self.queued += 1;
        self.next_change = 0.0;
        if self.is_idle(queue) {
            self.fronts.insert((self.queued, queue));
        }
        self.queues[queue].operations.push_back(Operation {
            queued_at,
            order: self.queued,
            work,
        });
    }

    /// Lets a late schedule run everything that `clock` covers.
    pub fn need(&mut self, clock: &Clock) {
        for &(_, index) in &self.fronts {
            self.queues[index].needed = self.queues[index].needed.max(clock.get(index));
        }
    }

    /// Offers each pending effect to `free`, and lets the operations that it accepts finish.
    pub fn unstick(&mut self, mut free: impl FnMut(&mut E) -> bool) {
        self.next_change = 0.0;
        for queue in &mut self.queues {
            for (place, operation) in queue.operations.iter_mut().enumerate() {
                let Work::Transit(transit) = &mut operation.work else {
                    continue;
                };
                if free(&mut transit.effect) {
                    transit.dormant.clear();
                    let stuck = transit.stuck.take();
                    if place == 0 && queue.phase == Phase::Stuck {
                        queue.phase = Phase::Waiting;
                        if stuck == Some(Stuck::WithItsGpu) {
                            self.stalled.remove(&queue.gpu);
                        }
                    }
                }
            }
        }
    }

    /// Runs until `done`, and says whether that came by the time `limit`. If nothing more can
    /// happen by itself, it stops early.
    pub fn run(
        &mut self,
        limit: f64,
        world: &mut impl World<E>,
        done: impl Fn(&Self) -> bool,
    ) -> bool {
        self.next_change = 0.0;
        loop {
            let wake = self.settle(world);
            if done(self) {
                return true;
            }
            let arrivals = self
                .flows()
                .map(|(transit, rate)| self.now + transit.bytes / rate);
            let next = arrivals.fold(wake, f64::min);
            if next.is_infinite() || world.is_halted() {
                return false;
            }
            self.advance(next.min(limit));
            if next > limit {
                self.next_change = next;
                return false;
            }
        }
    }

    /// Whether a run until `time` is known to change nothing, so that a poll can do without one.
    pub fn is_quiet_until(&self, time: f64) -> bool {
        self.schedule != Schedule::Late && time < self.next_change
    }

    /// How many copies between peers are starting or under way.
    pub fn peer_copies(&self) -> usize {
        let running = |&(_, index): &(u64, usize)| {
            let queue = &self.queues[index];
            match (&queue.operations[0].work, queue.phase) {
                (Work::Transit(transit), Phase::Starting { .. } | Phase::Flowing { .. }) => {
                    transit.path.peer_copies
                }
                _ => 0,
            }
        };
        self.fronts.iter().map(running).sum()
    }

    /// Lets each dormant fault strike whose load has come, and says whether any did.
    fn strike_under_load(&mut self, world: &mut impl World<E>) -> bool {
        let peer_copies = self.peer_copies();
        let mut has_struck = false;
        for &(_, index) in &self.fronts {
            let queue = &mut self.queues[index];
            let (Work::Transit(transit), Phase::Starting { .. } | Phase::Flowing { .. }) =
                (&mut queue.operations[0].work, queue.phase)
            else {
                continue;
            };
            for strike in transit
                .dormant
                .extract_if(.., |strike| strike.flows <= peer_copies)
            {
                has_struck = true;
                world.strike(&mut transit.effect, strike.action);
                match strike.action {
                    Action::Rate(_) | Action::DuplexRate(_) => transit.slowing.push(strike),
                    Action::Delay(delay) => {
                        let from = match queue.phase {
                            Phase::Starting { until } => until,
                            _ => self.now,
                        };
                        queue.phase = Phase::Starting {
                            until: from + delay.as_secs_f64(),
                        };
                    }
                    action => transit.stuck = Stuck::after(action, transit.stuck),
                }
            }
            if transit.stuck.is_some() {
                self.busy_engines
                    .retain(|engine| !transit.engines.contains(engine));
                queue.phase = Phase::Waiting;
            }
        }
        has_struck
    }

    fn flows(&self) -> impl Iterator<Item = (&Transit<E>, f64)> {
        self.fronts.iter().filter_map(|&(_, index)| {
            match (
                &self.queues[index].operations[0].work,
                self.queues[index].phase,
            ) {
                (Work::Transit(transit), Phase::Flowing { rate }) => Some((transit, rate)),
                _ => None,
            }
        })
    }

    fn advance(&mut self, to: f64) {
        for &(_, index) in &self.fronts {
            let queue = &mut self.queues[index];
            if let (Work::Transit(transit), Phase::Flowing { rate }) =
                (&mut queue.operations[0].work, queue.phase)
            {
                // Compared as times, since rounding can leave bytes too few to move the clock.
                let arrived = self.now + transit.bytes / rate <= to;
                transit.bytes = if arrived {
                    0.0
                } else {
                    transit.bytes - rate * (to - self.now).max(0.0)
                };
            }
        }
        self.now = self.now.max(to);
    }

    /// Does all that can be done at this instant, and returns when the next timer is due.
    fn settle(&mut self, world: &mut impl World<E>) -> f64 {
        let mut wake = f64::INFINITY;
        let mut changed = true;
        while std::mem::take(&mut changed) && !world.is_halted() {
            wake = f64::INFINITY;
            for (_, index) in self.fronts.iter().copied().collect::<Vec<_>>() {
                // A stream goes as far as it can, and so takes its engine again before any other.
                while let Some(order) = self.queues[index].operations.front().map(|next| next.order)
                {
                    if self.is_behind_another_stream(index, order) {
                        if self.is_needed(index) && self.needed_order < order {
                            self.needed_order = order;
                            changed = true;
                        }
                        break;
                    }
                    match self.step(index, world) {
                        Ok(()) => changed = true,
                        Err(due) => {
                            wake = wake.min(due);
                            break;
                        }
                    }
                }
            }
            // Only once all else is done, so that a copy does not overlap one that ends at this instant.
            if !changed && self.watches_load && self.rates_are_stale {
                changed = self.strike_under_load(world);
            }
        }
        if std::mem::take(&mut self.rates_are_stale) {
            let peer_copies = if self.watches_load {
                self.peer_copies()
            } else {
                0
            };
            let paths: Vec<_> = self
                .flows()
                .map(|(transit, _)| transit.path_under(peer_copies))
                .collect();
            let paths: Vec<&Path> = paths.iter().map(Cow::as_ref).collect();
            let mut rates = sharing::fair_rates(&paths).into_iter();
            for &(_, index) in &self.fronts {
                if let Phase::Flowing { rate } = &mut self.queues[index].phase {
                    *rate = rates.next().expect("one rate for each flow");
                }
            }
        }
        wake
    }

    /// Whether an operation that was queued before `order` is still on this stream's hardware queue.
    fn is_behind_another_stream(&self, index: usize, order: u64) -> bool {
        let place = |index: usize| (self.queues[index].gpu, self.queues[index].hardware_queue);
        self.fronts
            .range(..(order, 0))
            .any(|&(_, other)| place(other) == place(index))
    }

    /// Whether the schedule lets a stream's first operation run.
    fn is_needed(&self, index: usize) -> bool {
        let queue = &self.queues[index];
        self.schedule != Schedule::Late
            || queue.finished < queue.needed
            || queue.operations[0].order <= self.needed_order
    }

    /// Moves a queue's first operation on by one phase, or says when it will next be able to.
    fn step(&mut self, index: usize, world: &mut impl World<E>) -> Result<(), f64> {
        const NOT_BY_ITSELF: Result<(), f64> = Err(f64::INFINITY);
        let now = self.now;
        let not_before = |due: f64| if due > now { Err(due) } else { Ok(()) };
        let is_needed = self.is_needed(index);
        let queue = &mut self.queues[index];
        let operation = &mut queue.operations[0];
        if queue.phase == Phase::Waiting {
            if !is_needed || self.stalled.contains(&queue.gpu) || world.is_halted() {
                return NOT_BY_ITSELF;
            }
            not_before(operation.queued_at)?;
        }
        match (&mut operation.work, queue.phase) {
            (Work::Reach(mark), _) => _ = mark.set(now),
            (Work::Await(mark, lag), _) => {
                not_before(mark.get().map_or(f64::INFINITY, |reached| reached + *lag))?
            }
            (Work::Attempt(effect), _) => {
                if !world.attempt(effect) {
                    return NOT_BY_ITSELF;
                }
            }
            (Work::Program(effect), _) => match world.resume(effect, now) {
                Next::Again => return Ok(()),
                Next::Wait(until) => return Err(until),
                Next::Transit(transit) => {
                    // It shares the program's place in the order, and is not counted when it finishes.
                    let (queued_at, order) = (operation.queued_at, operation.order);
                    let work = self.admit(Work::Transit(transit));
                    self.queues[index].operations.push_front(Operation {
                        queued_at,
                        order,
                        work,
                    });
                    return Ok(());
                }
                Next::Done => {}
            },
            (Work::Transit(transit), Phase::Waiting) => {
                if transit.stuck == Some(Stuck::WithItsGpu) {
                    self.stalled.insert(queue.gpu);
                }
                if transit.stuck.is_some() {
                    queue.phase = Phase::Stuck;
                    return Ok(());
                }
                let is_busy = |engine| self.busy_engines.contains(engine);
                if transit.bytes > LONGEST_COPY_IN_HALVES && transit.engines.iter().any(is_busy) {
                    return NOT_BY_ITSELF;
                }
                for &engine in &transit.engines[queue.engines_held..] {
                    if !self.busy_engines.insert(engine) {
                        return NOT_BY_ITSELF;
                    }
                    queue.engines_held += 1;
                }
                queue.engines_held = 0;
                self.rates_are_stale |= self.watches_load;
                queue.phase = Phase::Starting {
                    until: now + transit.startup,
                };
                return Ok(());
            }
            (Work::Transit(_), Phase::Starting { until }) => {
                not_before(until)?;
                queue.phase = Phase::Flowing { rate: 0.0 };
                self.rates_are_stale = true;
                return Ok(());
            }
            (Work::Transit(transit), Phase::Flowing { .. }) if transit.bytes <= 0.0 => {
                if !world.attempt(&mut transit.effect) {
                    transit.stuck = Some(Stuck::Alone);
                }
                self.busy_engines
                    .retain(|engine| !transit.engines.contains(engine));
                self.rates_are_stale = true;
                if transit.stuck.is_some() {
                    queue.phase = Phase::Stuck;
                    return Ok(());
                }
            }
            (Work::Transit(_), _) => return NOT_BY_ITSELF,
        }
        let order = operation.order;
        self.fronts.remove(&(order, index));
        queue.operations.pop_front();
        let next = queue.operations.front().map(|next| next.order);
        self.last_finish = now;
        queue.phase = Phase::Waiting;
        queue.finished += u64::from(next != Some(order));
        self.fronts.extend(next.map(|next| (next, index)));
        Ok(())
    }
}
