//! The rank kernel's one argument, and the layout of its counters. `kernels/rank.cu` explains the rounds.

use bytemuck::{Pod, Zeroable};

pub(crate) const MOST_RANKS: usize = 16;
pub(crate) const MOST_TASKS: usize = 32;
pub(crate) const MOST_LINKS: usize = 64;
pub(crate) const MOST_OPERATIONS: usize = 48;
pub(crate) const MOST_PLACES: usize = 112;
pub(crate) const NO_CHANNEL: u32 = 255;
pub(crate) const RANK_THREADS: u32 = 512;
/// A thread moves this many bytes at a time, so chunks are a multiple of it.
pub(crate) const WIDE_BYTES: usize = 16;
const LINE_BYTES: usize = 64;

/// A collective, or one message. The tasks of a launch do not wait for each other, unless they use the same channel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Task {
    /// A hash of the call, which both ends of each link must have.
    pub tag: u32,
    /// How many chunks each block takes of each operation. It is at least one.
    pub chunks: u32,
    pub chunk_bytes: u32,
    /// Block `b` has chunks `b`, `b + blocks` and so on.
    pub blocks: u8,
    /// The least and the greatest of its operations' lags.
    pub first_lag: u8,
    pub last_lag: u8,
    pub unused: u8,
}

/// A channel's counters with one peer. A channel that several ranks read has a link to each. Links are in the order of their tasks.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Link {
    pub task: u8,
    pub peer: u8,
    pub is_outgoing: u8,
    /// Two ranks may have two channels in one direction: their own, and one that others read too.
    pub is_shared: u8,
    /// The launch numbers its channels from zero, anew for each task that uses one.
    pub channel: u8,
    /// The least and the greatest lag of this rank's operations on the channel. The reader's are one more than the writer's.
    pub first_lag: u8,
    pub last_lag: u8,
    pub unused: u8,
}

/// A copy from one source, or a reduction of several, to one or more destinations.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Operation {
    pub bytes: u64,
    pub task: u8,
    /// It takes chunk `c` in round `c + lag`.
    pub lag: u8,
    /// Its places are its sources, then at most one of the caller's buffers, and then channels.
    pub first_place: u8,
    pub sources: u8,
    pub destinations: u8,
    /// Whether its first source, or its only destination, is a channel that holds partial results.
    pub takes_partial: u8,
    pub gives_partial: u8,
    pub unused: u8,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Place {
    /// Of a channel's first slot, or of the first byte in a caller's buffer.
    pub address: u64,
    /// Where the operation's chunks lie in each stripe of a channel.
    pub offset: u32,
    /// [`NO_CHANNEL`] for a caller's buffer.
    pub channel: u32,
}

/// All zeros for a launch that runs every round. A staged launch waits for one round's links.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Staged {
    pub round: u32,
    pub is_staged: u8,
    /// Whether it first posts the flags of the round before, whose slots the copy engines have filled by now.
    pub posts_earlier: u8,
    /// Whether it then runs the round, and leaves the flags to a later launch.
    pub runs: u8,
    /// After a failure, only a call's last launch fills the outputs.
    pub is_last: u8,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RankProgram {
    /// The words by which ranks report and end a failure, in host memory that all of them map.
    pub status: u64,
    /// For each rank, where the flags and acknowledgements lie that it polls. All may be the same memory.
    /// These, the status and the state start as zeros.
    pub counters: [u64; MOST_RANKS],
    /// In this GPU's memory.
    pub state: u64,
    /// The first [page](watch_page) of a list that each block reads before it sends anything, or zero.
    pub watch_list: u64,
    /// Whether this is a graph's first call with that list. A later one reads it only if the first has found [`watch_page::LOOKS_AGAIN`] set.
    pub is_first_look: u64,
    /// For each wait.
    pub deadline_nanoseconds: u64,
    /// A channel has two slots, each with a stripe for every block that a launch may have.
    pub stripe_bytes: u32,
    pub stripes: u32,
    /// A `Number` and a `Reduction`, cast to integers.
    pub number: u32,
    pub reduction: u32,
    pub rank: u8,
    pub ranks: u8,
    /// Whether an operation that sends waits for those before it. Only then may it read what they write.
    pub takes_turns: u8,
    pub task_count: u8,
    pub link_count: u8,
    pub operation_count: u8,
    pub channel_count: u8,
    /// That of the launch's first block.
    pub first_stripe: u8,
    pub staged: Staged,
    pub tasks: [Task; MOST_TASKS],
    pub links: [Link; MOST_LINKS],
    pub operations: [Operation; MOST_OPERATIONS],
    pub places: [Place; MOST_PLACES],
}

/// How many times as wide as an element of a type its partial result is. The 16-bit floats are types 1 and 2.
pub(crate) fn partial_width(number: u32) -> u32 {
    if matches!(number, 1 | 2) { 2 } else { 1 }
}

impl RankProgram {
    pub fn partial_width(&self) -> u32 {
        partial_width(self.number)
    }
}

const _: () = assert!(size_of::<RankProgram>() <= 4096);

/// Why a kernel has given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// Its host has said that the peer is not to be waited for.
    Aborted,
    Late,
    Mismatched,
    Corrupted,
    /// Its watch list has told of a failure.
    BadInput,
}

/// What a kernel has found, on its link with `peer`. Other ranks' kernels pass it on unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Failure {
    pub cause: Cause,
    pub peer: usize,
    pub finder: usize,
}

impl Failure {
    /// For a rank that has given up by itself.
    pub fn word_of_an_abort(rank: usize) -> u32 {
        u32::from_le_bytes([1, rank as u8, rank as u8, 0])
    }

    pub fn from_word(word: u32) -> Option<Self> {
        let [cause, peer, finder, _] = word.to_le_bytes().map(usize::from);
        let cause = match cause {
            2 => Cause::Late,
            3 => Cause::Mismatched,
            4 => Cause::Corrupted,
            5 => Cause::BadInput,
            _ => Cause::Aborted,
        };
        (word != 0).then_some(Self {
            cause,
            peer,
            finder,
        })
    }
}

/// Where the status holds a rank's [`Failure`].
pub(crate) fn failure_offset(rank: usize) -> usize {
    2 * rank * LINE_BYTES
}

/// Where it holds the rank that its kernel has long been waiting for, plus one.
pub(crate) fn awaited_offset(rank: usize) -> usize {
    failure_offset(rank) + 4
}

/// Where it holds a count of 64 bits, which grows whenever one of the rank's kernels gives up.
pub(crate) fn give_ups_offset(rank: usize) -> usize {
    failure_offset(rank) + 8
}

/// Where its host sets a bit for each rank that is not to be waited for.
pub(crate) fn abort_offset(rank: usize) -> usize {
    failure_offset(rank) + LINE_BYTES
}

pub(crate) fn status_bytes(ranks: usize) -> usize {
    failure_offset(ranks)
}

pub(crate) fn counters_bytes(ranks: usize, stripes: usize) -> usize {
    ranks * ranks * 2 * stripes * 2 * LINE_BYTES
}

pub(crate) fn state_bytes(stripes: usize) -> usize {
    LINE_BYTES + stripes * MOST_RANKS * 4 * size_of::<[u32; 2]>()
}

/// The layout of a watch list's page, in host memory. It has slots of 64 bits, and then two bounds for each slot.
/// A launch gives up if a word that a slot points to is not zero, and lies within those bounds.
pub(crate) mod watch_page {
    const SLOTS: usize = 32;
    pub const BYTES: usize = 3 * 8 * SLOTS;
    /// Unless this slot is zero, a launch gives up whatever the others say.
    pub const IS_BAD: u64 = 0;
    pub const NEXT_PAGE: u64 = 1;
    /// On the first page: whether the list has any word, whose work may then fail in the course of a launch.
    pub const LOOKS_AGAIN: u64 = 2;
    /// Each has a word's address, or zero.
    pub const WATCHED: std::ops::Range<u64> = 3..SLOTS as u64;

    pub fn slot(page: u64, slot: u64) -> u64 {
        page + 8 * slot
    }

    /// Where the least value lies, and the greatest.
    pub fn bounds(page: u64, slot: u64) -> [u64; 2] {
        [0, 8].map(|offset| page + 8 * SLOTS as u64 + 16 * slot + offset)
    }
}
