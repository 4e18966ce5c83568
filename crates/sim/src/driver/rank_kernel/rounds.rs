//! Takes one launch of the rank kernel through its rounds.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::counters::{Cause, load_32, load_64, store_32, store_64};
use super::program::{Link, Operation, RankProgram};
use super::transfers::{Leg, Transfer};
use super::watch_list;
use crate::driver::codes::ILLEGAL_ADDRESS;
use crate::driver::effects::{Effect, Hardware};
use crate::fault::Action;
use crate::model::costs;
use crate::model::memory::Memory;
use crate::model::scheduler::{Next, Transit};
use crate::model::sharing::Path;

pub(super) struct Surroundings {
    pub gpu: usize,
    /// The path of a copy within the GPU.
    pub local: Path,
    pub polls_the_host: bool,
    /// Whether its peers keep real time: they are in other processes, or on threads that are no [hosts](crate::driver::hosts).
    pub is_among_strangers: bool,
    pub moves_bytes: bool,
}

/// What one block keeps of one link.
struct LinkState {
    link: Link,
    stripe: u32,
    count: u32,
    /// Whether the slot of its task's round is there.
    has_come: bool,
    /// The sum in the peer's flag, or the one for our own.
    sum: u32,
}

enum Phase {
    Starting,
    Polling,
    /// The operations that are still to run, in sets that run at once. The first set may be under way.
    Moving(
        VecDeque<Vec<(Operation, u32)>>,
        Option<Arc<Mutex<Vec<Action>>>>,
    ),
    /// The links whose flags or acknowledgements are on their way.
    Posting(Vec<usize>),
    Over,
}

pub(in crate::driver) struct RankKernel {
    program: Box<RankProgram>,
    stripes: Range<u32>,
    legs: Vec<Option<Leg>>,
    surroundings: Surroundings,
    phase: Phase,
    busy_until: f64,
    links: Vec<LinkState>,
    /// Each task's next round, until it is over.
    rounds: Vec<Option<u32>>,
    /// The tasks that are running a round.
    ready: Vec<u8>,
    sums: Vec<Vec<u32>>,
    /// When it began to spin, in virtual and in real time.
    spinning_since: Option<(f64, Instant)>,
}

impl RankKernel {
    pub(super) fn new(
        program: Box<RankProgram>,
        stripes: Range<u32>,
        legs: Vec<Option<Leg>>,
        surroundings: Surroundings,
    ) -> Self {
        let first = |lag: u8| {
            if program.is_staged() {
                program.staged.round
            } else {
                lag.into()
            }
        };
        Self {
            rounds: program
                .tasks()
                .iter()
                .map(|task| Some(first(task.first_lag)))
                .collect(),
            sums: vec![vec![0; program.channel_count.into()]; stripes.len()],
            program,
            stripes,
            legs,
            surroundings,
            phase: Phase::Starting,
            busy_until: 0.0,
            links: Vec::new(),
            ready: Vec::new(),
            spinning_since: None,
        }
    }

    pub fn resume(&mut self, hardware: &mut Hardware, now: f64) -> Next<Effect> {
        if self.busy_until > now {
            return Next::Wait(self.busy_until);
        }
        let was_spinning = self.spinning_since.is_some();
        let next = self.step(hardware, now).unwrap_or_else(|failure| {
            self.give_up(&mut hardware.memory, failure);
            Next::Again
        });
        if self.surroundings.is_among_strangers {
            hardware.kernels_awaiting_strangers += usize::from(self.spinning_since.is_some());
            hardware.kernels_awaiting_strangers -= usize::from(was_spinning);
            hardware.kernels_among_strangers -= usize::from(matches!(next, Next::Done));
        }
        next
    }

    /// The error is a failure's word.
    fn step(&mut self, hardware: &mut Hardware, now: f64) -> Result<Next<Effect>, u32> {
        let memory = &mut hardware.memory;
        let (phase, seconds) = match std::mem::replace(&mut self.phase, Phase::Polling) {
            Phase::Starting => self.start(hardware)?,
            Phase::Polling if self.rounds.iter().all(Option::is_none) => (Phase::Over, 0.0),
            Phase::Polling => match self.poll(memory, now)? {
                Some(next) => next,
                None => return Ok(Next::Wait(self.virtual_deadline())),
            },
            Phase::Moving(sets, None) if sets.is_empty() => self.end_round(memory)?,
            Phase::Moving(sets, None) => {
                let flow = self.transfer(&sets[0]).flow(&self.surroundings.local);
                let under_load = Arc::<Mutex<_>>::default();
                self.phase = Phase::Moving(sets, Some(under_load.clone()));
                return Ok(Next::Transit(Transit {
                    dormant: flow.dormant,
                    ..Transit::new(
                        flow.path,
                        flow.bytes,
                        flow.startup,
                        Effect::Struck(under_load),
                    )
                }));
            }
            Phase::Moving(mut sets, Some(under_load)) => {
                let (set, mut sums) = (
                    sets.pop_front().unwrap_or_default(),
                    std::mem::take(&mut self.sums),
                );
                if self.surroundings.moves_bytes {
                    self.transfer(&set).run(
                        memory,
                        &mut hardware.random,
                        &under_load.lock(),
                        &mut sums,
                    );
                }
                self.sums = sums;
                (Phase::Moving(sets, None), 0.0)
            }
            Phase::Posting(links) => {
                links.into_iter().for_each(|index| self.post(memory, index));
                (Phase::Polling, 0.0)
            }
            Phase::Over => return Ok(Next::Done),
        };
        (self.phase, self.busy_until) = (phase, now + seconds);
        Ok(Next::Again)
    }

    fn transfer<'a>(&'a self, operations: &'a [(Operation, u32)]) -> Transfer<'a> {
        Transfer {
            program: &self.program,
            stripes: self.stripes.clone(),
            legs: &self.legs,
            operations,
        }
    }

    fn start(&mut self, hardware: &mut Hardware) -> Result<(Phase, f64), u32> {
        let program = &*self.program;
        let watched = watch_list::read(hardware, self.surroundings.gpu, program);
        let Some((is_bad, watching_seconds)) = watched else {
            hardware.poison = Some(ILLEGAL_ADDRESS);
            return Ok((Phase::Over, 0.0));
        };
        let memory = &mut hardware.memory;
        if let failure @ 1.. = load_32(memory, program.state) {
            return Err(failure);
        } else if is_bad {
            return Err(program.failure(Cause::BadInput, program.rank));
        }
        let mut staged_earlier = Vec::new();
        for &link in program.links() {
            let end = self.stripes.end.min(program.task(link.task).blocks.into());
            for stripe in self.stripes.start..end {
                let mut sum = 0;
                if program.staged.posts_earlier != 0
                    && link.is_outgoing()
                    && program.has_a_slot_in(&link, program.staged.round.wrapping_sub(1))
                {
                    sum = load_32(memory, program.staged_sum_word(&link, stripe));
                    staged_earlier.push(self.links.len());
                }
                let count = load_32(memory, program.count_word(&link, stripe));
                self.links.push(LinkState {
                    link,
                    stripe,
                    count: count.wrapping_add(program.slots_of_earlier_tasks(&link, stripe)),
                    has_come: false,
                    sum,
                });
            }
        }
        let seconds = if staged_earlier.is_empty() {
            0.0
        } else {
            costs::IDLE_FENCE + costs::PCIE_ONE_WAY
        };
        Ok((Phase::Posting(staged_earlier), watching_seconds + seconds))
    }

    /// The links of a task that have a slot in its next round.
    fn links_with_a_slot(&self, task: u8) -> Vec<usize> {
        let Some(round) = self.rounds[usize::from(task)] else {
            return Vec::new();
        };
        let has_one = |link: &Link| link.task == task && self.program.has_a_slot_in(link, round);
        (0..self.links.len())
            .filter(|&index| has_one(&self.links[index].link))
            .collect()
    }

    /// The first link of a task whose slot has not come, if there is one.
    fn first_to_wait(
        &mut self,
        memory: &mut Memory,
        task: u8,
        round: u32,
    ) -> Result<Option<Link>, u32> {
        let program = &*self.program;
        let is_due = |state: &&mut LinkState| {
            !state.has_come && state.link.task == task && program.has_a_slot_in(&state.link, round)
        };
        for state in self.links.iter_mut().filter(is_due) {
            let link = &state.link;
            if link.is_outgoing() {
                let needed = state
                    .count
                    .wrapping_sub((round != link.first_lag.into()).into());
                let acknowledged =
                    load_32(memory, program.acknowledgement_word(link, state.stripe));
                state.has_come = acknowledged.wrapping_sub(needed) as i32 >= 0;
            } else {
                let count = state.count.wrapping_add(1);
                let flag = program.flag(link, state.stripe, count);
                let [tag, sum] = [flag, flag + 8].map(|word| load_64(memory, word));
                (state.has_come, state.sum) =
                    ([tag >> 32, sum >> 32] == [count.into(); 2], sum as u32);
                if state.has_come && tag as u32 != program.task(task).tag {
                    return Err(program.failure(Cause::Mismatched, link.peer));
                }
            }
            if !state.has_come {
                return Ok(Some(*link));
            }
        }
        Ok(None)
    }

    /// `None` while no task can run a round.
    fn poll(&mut self, memory: &mut Memory, now: f64) -> Result<Option<(Phase, f64)>, u32> {
        let mut awaited = None;
        for task in 0..self.rounds.len() as u8 {
            let Some(round) = self.rounds[usize::from(task)] else {
                continue;
            };
            let Some(link) = self.first_to_wait(memory, task, round)? else {
                self.ready.push(task);
                continue;
            };
            // The peer may have done its part, and then left.
            let failure = self.look_for_failure(memory, link.peer, now);
            if failure != 0
                && self
                    .first_to_wait(memory, task, round)?
                    .is_some_and(|still| still.peer == link.peer)
            {
                return Err(failure);
            }
            awaited = Some(link.peer);
        }
        let awaited = awaited.filter(|_| self.ready.is_empty());
        store_32(
            memory,
            self.program.awaited_word(),
            awaited.map_or(0, |peer| u32::from(peer) + 1),
        );
        if awaited.is_some() {
            self.spinning_since
                .get_or_insert_with(|| (now, Instant::now()));
            return Ok(None);
        }
        self.spinning_since = None;
        Ok(Some(self.begin_round()))
    }

    fn deadline_seconds(&self) -> f64 {
        self.program.deadline_nanoseconds as f64 / 1e9
    }

    fn virtual_deadline(&self) -> f64 {
        match self.spinning_since {
            Some((since, _)) if !self.surroundings.is_among_strangers => {
                since + self.deadline_seconds()
            }
            _ => f64::INFINITY,
        }
    }

    fn look_for_failure(&self, memory: &mut Memory, peer: u8, now: f64) -> u32 {
        let program = &*self.program;
        let is_late = match self.spinning_since {
            Some((_, since)) if self.surroundings.is_among_strangers => {
                since.elapsed().as_secs_f64() > self.deadline_seconds()
            }
            _ => now >= self.virtual_deadline(),
        };
        let is_aborted = load_32(memory, program.abort_word()) >> peer & 1 == 1;
        let words = [program.state, program.failure_word(peer)].map(|word| load_32(memory, word));
        let own = [(is_aborted, Cause::Aborted), (is_late, Cause::Late)]
            .map(|(is_so, cause)| u32::from(is_so) * program.failure(cause, peer));
        words
            .into_iter()
            .chain(own)
            .find(|&failure| failure != 0)
            .unwrap_or(0)
    }

    fn links_of_the_round(&self) -> Vec<usize> {
        self.ready
            .iter()
            .flat_map(|&task| self.links_with_a_slot(task))
            .collect()
    }

    /// The time is that of the poll which has found the slots, and of the fence after it.
    fn begin_round(&mut self) -> (Phase, f64) {
        let (program, links) = (&*self.program, self.links_of_the_round());
        let poll = match self.surroundings.polls_the_host {
            _ if links.is_empty() => 0.0,
            true => costs::PCIE_ROUND_TRIP,
            false => costs::GPU_MEMORY_LATENCY,
        };
        let reads = links
            .iter()
            .any(|&index| !self.links[index].link.is_outgoing());
        let seconds = poll + if reads { costs::IDLE_FENCE } else { 0.0 };
        if program.is_staged() && program.staged.runs == 0 {
            return (Phase::Over, seconds);
        }
        let mut sets: VecDeque<Vec<_>> = VecDeque::new();
        for operation in program
            .operations()
            .iter()
            .filter(|operation| self.ready.contains(&operation.task))
        {
            let round = self.rounds[usize::from(operation.task)].unwrap_or(0);
            if program
                .chunk(operation, self.stripes.start, round)
                .is_empty()
            {
                continue;
            }
            let sends = program.places[operation.places().end - 1].is_a_channel();
            match sets
                .back_mut()
                .filter(|_| program.takes_turns == 0 || !sends)
            {
                Some(set) => set.push((*operation, round)),
                None => sets.push_back(vec![(*operation, round)]),
            }
        }
        (Phase::Moving(sets, None), seconds)
    }

    fn end_round(&mut self, memory: &mut Memory) -> Result<(Phase, f64), u32> {
        let (program, mut links) = (&*self.program, self.links_of_the_round());
        for &index in &links {
            let state = &mut self.links[index];
            let (link, stripe) = (state.link, state.stripe);
            let sum = self.sums[(stripe - self.stripes.start) as usize][usize::from(link.channel)];
            if !link.is_outgoing() && sum != state.sum && self.surroundings.moves_bytes {
                let theirs = load_32(memory, program.failure_word(link.peer));
                return Err(if theirs != 0 {
                    theirs
                } else {
                    program.failure(Cause::Corrupted, link.peer)
                });
            } else if link.is_outgoing() && program.is_staged() {
                store_32(memory, program.staged_sum_word(&link, stripe), sum);
            }
            (state.sum, state.has_come) = (sum, false);
        }
        self.sums.iter_mut().for_each(|sums| sums.fill(0));
        for task in self.ready.drain(..) {
            let round = &mut self.rounds[usize::from(task)];
            *round = round
                .map(|round| round + 1)
                .filter(|&next| next < program.task(task).end_round() && !program.is_staged());
        }
        links.retain(|&index| !(program.is_staged() && self.links[index].link.is_outgoing()));
        let seconds = if links
            .iter()
            .any(|&index| self.links[index].link.is_outgoing())
        {
            costs::FENCE + costs::PCIE_ONE_WAY
        } else if links.is_empty() || self.rounds.iter().all(Option::is_none) {
            // A kernel does not wait for its last stores, and they arrive before the next kernel has started.
            0.0
        } else {
            costs::PCIE_ONE_WAY
        };
        Ok((Phase::Posting(links), seconds))
    }

    fn post(&mut self, memory: &mut Memory, index: usize) {
        let (program, state) = (&*self.program, &mut self.links[index]);
        state.count = state.count.wrapping_add(1);
        let LinkState {
            ref link,
            stripe,
            count,
            sum,
            ..
        } = *state;
        if link.is_outgoing() {
            let flag = program.flag(link, stripe, count);
            for (word, value) in [(flag, program.task(link.task).tag), (flag + 8, sum)] {
                store_64(memory, word, u64::from(count) << 32 | u64::from(value));
            }
        } else {
            store_32(memory, program.acknowledgement_word(link, stripe), count);
        }
        store_32(memory, program.count_word(link, stripe), count);
    }

    fn give_up(&mut self, memory: &mut Memory, failure: u32) {
        let program = &*self.program;
        let earlier = load_32(memory, program.state);
        let failure = if earlier != 0 { earlier } else { failure };
        store_32(memory, program.state, failure);
        store_32(memory, program.failure_word(program.rank), failure);
        let give_ups = load_64(memory, program.give_ups_word());
        store_64(memory, program.give_ups_word(), give_ups + 1);
        (self.phase, self.spinning_since) = (Phase::Over, None);
        for operation in program.operations() {
            let output = program.places[operation.first_destination()];
            if output.is_a_channel() || (program.is_staged() && program.staged.is_last == 0) {
                continue;
            }
            for number in 0..program.task(operation.task).chunks {
                for stripe in self.stripes.clone() {
                    let chunk = program.chunk(operation, stripe, number + u32::from(operation.lag));
                    memory.fill(
                        output.address + chunk.start,
                        chunk.end - chunk.start,
                        u8::MAX,
                    );
                }
            }
        }
    }
}
