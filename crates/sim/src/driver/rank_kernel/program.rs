//! The rank kernel's one argument.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

pub(super) const NO_CHANNEL: u32 = 255;
pub(super) const WIDE_BYTES: u64 = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Task {
    pub tag: u32,
    pub chunks: u32,
    pub chunk_bytes: u32,
    pub blocks: u8,
    pub first_lag: u8,
    pub last_lag: u8,
    unused: u8,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Link {
    pub task: u8,
    pub peer: u8,
    pub is_outgoing: u8,
    pub is_shared: u8,
    pub channel: u8,
    pub first_lag: u8,
    pub last_lag: u8,
    unused: u8,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Operation {
    pub bytes: u64,
    pub task: u8,
    pub lag: u8,
    pub first_place: u8,
    pub sources: u8,
    pub destinations: u8,
    pub takes_partial: u8,
    pub gives_partial: u8,
    unused: u8,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Place {
    pub address: u64,
    pub offset: u32,
    pub channel: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Staged {
    pub round: u32,
    pub is_staged: u8,
    pub posts_earlier: u8,
    pub runs: u8,
    pub is_last: u8,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RankProgram {
    pub(super) status: u64,
    pub(super) counters: [u64; 16],
    pub(super) state: u64,
    pub(super) watch_list: u64,
    pub(super) is_first_look: u64,
    pub(super) deadline_nanoseconds: u64,
    pub(super) stripe_bytes: u32,
    pub(super) stripes: u32,
    pub(super) number: u32,
    pub(super) reduction: u32,
    pub(super) rank: u8,
    pub(super) ranks: u8,
    pub(super) takes_turns: u8,
    task_count: u8,
    link_count: u8,
    operation_count: u8,
    pub(super) channel_count: u8,
    pub(super) first_stripe: u8,
    pub(super) staged: Staged,
    tasks: [Task; 32],
    links: [Link; 64],
    operations: [Operation; 48],
    pub(super) places: [Place; 112],
}

impl Task {
    pub fn end_round(&self) -> u32 {
        u32::from(self.last_lag) + self.chunks
    }
}

impl Link {
    pub fn is_outgoing(&self) -> bool {
        self.is_outgoing != 0
    }
}

impl Place {
    pub fn is_a_channel(&self) -> bool {
        self.channel != NO_CHANNEL
    }
}

impl Operation {
    /// The indices of its places.
    pub fn places(&self) -> Range<usize> {
        self.first_place.into()..self.first_destination() + usize::from(self.destinations)
    }

    pub fn first_destination(&self) -> usize {
        usize::from(self.first_place) + usize::from(self.sources)
    }

    pub fn holds_partials_at(&self, place: usize) -> bool {
        match place < self.first_destination() {
            true => self.takes_partial != 0 && place == self.first_place.into(),
            false => self.gives_partial != 0,
        }
    }
}

impl RankProgram {
    pub(super) fn tasks(&self) -> &[Task] {
        &self.tasks[..self.task_count.into()]
    }

    pub(super) fn links(&self) -> &[Link] {
        &self.links[..self.link_count.into()]
    }

    pub(super) fn operations(&self) -> &[Operation] {
        &self.operations[..self.operation_count.into()]
    }

    pub(super) fn task(&self, index: u8) -> &Task {
        &self.tasks[usize::from(index)]
    }

    pub(super) fn is_staged(&self) -> bool {
        self.staged.is_staged != 0
    }

    pub(super) fn has_a_slot_in(&self, link: &Link, round: u32) -> bool {
        let end = u32::from(link.last_lag) + self.task(link.task).chunks;
        (link.first_lag.into()..end).contains(&round)
    }

    /// How many slots the launch's earlier messages pass over the same counters as `link`.
    pub(super) fn slots_of_earlier_tasks(&self, link: &Link, stripe: u32) -> u32 {
        let earlier = (self.links().iter()).take_while(|earlier| earlier.task < link.task);
        earlier
            .filter(|earlier| self.count_word(earlier, stripe) == self.count_word(link, stripe))
            .filter(|earlier| stripe < self.task(earlier.task).blocks.into())
            .map(|earlier| {
                u32::from(earlier.last_lag - earlier.first_lag) + self.task(earlier.task).chunks
            })
            .sum()
    }

    /// The bytes of an operation that one block has in one round. They may be none.
    pub(super) fn chunk(&self, operation: &Operation, stripe: u32, round: u32) -> Range<u64> {
        let task = self.task(operation.task);
        let number = round.wrapping_sub(operation.lag.into());
        if number >= task.chunks || stripe >= task.blocks.into() {
            return 0..0;
        }
        let index = u64::from(number) * u64::from(task.blocks) + u64::from(stripe);
        let at = |index: u64| operation.bytes.min(index * u64::from(task.chunk_bytes));
        at(index)..at(index + 1)
    }

    /// How many bytes a place holds for each of an operation's.
    pub(super) fn width_at(&self, operation: &Operation, place: usize) -> u64 {
        match operation.holds_partials_at(place) {
            true => crate::driver::arithmetic::widening(self.number),
            false => 1,
        }
    }

    /// Whether the kernel would stay within its arrays and its stripes, on so many blocks.
    pub(super) fn is_valid(&self, blocks: u32) -> bool {
        let has_task = |task: u8| task < self.task_count;
        let is_a_task = |task: &Task| {
            task.chunks > 0
                && u64::from(task.chunk_bytes).is_multiple_of(WIDE_BYTES)
                && (1..=self.stripes).contains(&task.blocks.into())
        };
        let is_a_link = |link: &Link| {
            has_task(link.task)
                && link.peer < self.ranks
                && link.peer != self.rank
                && link.channel < self.channel_count
        };
        let is_an_operation = |operation: &Operation| {
            let fits = |index: usize| {
                let (place, task) = (self.places[index], self.task(operation.task));
                let bytes = u64::from(task.chunk_bytes) * self.width_at(operation, index);
                !place.is_a_channel()
                    || (place.channel < self.channel_count.into()
                        && u64::from(place.offset) + bytes <= self.stripe_bytes.into()
                        && (place.address | u64::from(place.offset)).is_multiple_of(WIDE_BYTES))
            };
            has_task(operation.task)
                && operation.sources.min(operation.destinations) > 0
                && operation.places().end <= self.places.len()
                && operation.places().all(fits)
        };
        (1..=self.tasks.len()).contains(&self.task_count.into())
            && usize::from(self.link_count.max(self.channel_count)) <= self.links.len()
            && usize::from(self.operation_count) <= self.operations.len()
            && self.rank < self.ranks
            && usize::from(self.ranks) <= self.counters.len()
            && u32::from(self.first_stripe) + blocks <= self.stripes
            && (!self.is_staged() || self.task_count == 1 && self.watch_list == 0)
            && self.tasks().iter().all(is_a_task)
            && self.links().iter().all(is_a_link)
            && self.operations().iter().all(is_an_operation)
    }
}
