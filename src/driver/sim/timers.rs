//! Timers in virtual time.
//!
//! The library's background threads are real threads on a simulated machine too. To keep times
//! repeatable, whichever thread moves the clock to a timer's time wakes its thread, and then waits
//! until that sleeps again.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use gpuferry_sim::raw;
use parking_lot::{Condvar, Mutex};

use crate::driver::{LaunchGate, Timer};

/// After this much real time, a thread that has not gone back to sleep is taken to be blocked, as
/// by a call that was made to hang. The clock then moves on without it.
const LONGEST_RUN: Duration = Duration::from_secs(2);
/// The simulator keeps time as a float, and rounds it to nanoseconds for us.
const ROUNDING: Duration = Duration::from_nanos(2);

thread_local! {
    static SLEEPS_ON_A_TIMER: Cell<bool> = const { Cell::new(false) };
}

/// What would be in statics on a real machine: every `Ferry` on one simulator shares it.
#[derive(Default)]
pub(super) struct PerMachine {
    pub launch_gate: LaunchGate,
    timers: Mutex<Timers>,
    changed: Condvar,
}

#[derive(Default)]
struct Timers {
    /// A timer is removed when it is stopped.
    by_id: BTreeMap<u64, Entry>,
    next_id: u64,
}

struct Entry {
    due: Option<Duration>,
    phase: Phase,
    is_blocked: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Asleep,
    Woken,
    Running,
}

impl Timers {
    fn next_due(&self) -> Option<Duration> {
        let asleep = self
            .by_id
            .values()
            .filter(|entry| entry.phase == Phase::Asleep);
        asleep.filter_map(|entry| entry.due).min()
    }
}

/// When the first sleeping thread is due.
pub(super) fn next_due(machine: &raw::Driver) -> Option<Duration> {
    machine
        .client_state::<PerMachine>()
        .timers
        .lock()
        .next_due()
}

/// Runs the threads that are due by `time`, one after another.
pub(super) fn run_due(machine: &raw::Driver, time: Duration) {
    let shared = machine.client_state::<PerMachine>();
    let mut timers = shared.timers.lock();
    let mut next_id = 0;
    while let Some((&id, entry)) = timers.by_id.range_mut(next_id..).next() {
        next_id = id + 1;
        if entry.phase == Phase::Asleep && entry.due.is_some_and(|due| due <= time + ROUNDING) {
            (entry.phase, entry.due) = (Phase::Woken, None);
            machine.set_alarm(timers.next_due());
            shared.changed.notify_all();
        } else if SLEEPS_ON_A_TIMER.get() {
            // It may be this very thread, or one that is waiting for this one.
            continue;
        }
        let is_running = |timers: &mut Timers| {
            let entry = timers.by_id.get(&id);
            entry.is_some_and(|entry| entry.phase != Phase::Asleep && !entry.is_blocked)
        };
        if shared
            .changed
            .wait_while_for(&mut timers, is_running, LONGEST_RUN)
            .timed_out()
            && let Some(entry) = timers.by_id.get_mut(&id)
        {
            entry.is_blocked = true;
        }
    }
}

pub(super) struct VirtualTimer {
    machine: raw::Driver,
    id: u64,
}

impl VirtualTimer {
    pub fn new(machine: &raw::Driver) -> Self {
        let mut timers = machine.client_state::<PerMachine>().timers.lock();
        let id = timers.next_id;
        timers.next_id += 1;
        timers.by_id.insert(
            id,
            Entry {
                due: None,
                phase: Phase::Asleep,
                is_blocked: false,
            },
        );
        Self {
            machine: machine.clone(),
            id,
        }
    }

    fn shared(&self) -> &PerMachine {
        self.machine.client_state()
    }
}

impl Timer for VirtualTimer {
    fn wait(&self) -> bool {
        SLEEPS_ON_A_TIMER.set(true);
        let mut timers = self.shared().timers.lock();
        while let Some(entry) = timers.by_id.get_mut(&self.id) {
            match entry.phase {
                Phase::Woken => {
                    entry.phase = Phase::Running;
                    return true;
                }
                Phase::Running => {
                    (entry.phase, entry.is_blocked) = (Phase::Asleep, false);
                    self.machine.set_alarm(timers.next_due());
                    self.shared().changed.notify_all();
                }
                Phase::Asleep => self.shared().changed.wait(&mut timers),
            }
        }
        false
    }

    fn wake_in(&self, delay: Duration) {
        let now = self.machine.now();
        let mut timers = self.shared().timers.lock();
        if let Some(entry) = timers.by_id.get_mut(&self.id) {
            entry.due = Some(
                entry
                    .due
                    .unwrap_or(Duration::MAX)
                    .min(now.saturating_add(delay)),
            );
        }
        self.machine.set_alarm(timers.next_due());
        drop(timers);
        if delay.is_zero() {
            run_due(&self.machine, now);
        }
    }

    fn stop(&self) {
        let mut timers = self.shared().timers.lock();
        timers.by_id.remove(&self.id);
        self.machine.set_alarm(timers.next_due());
        self.shared().changed.notify_all();
    }
}
