//! What members tell each other of their calls: the headers, and how far each call has got.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::blame::broke_protocol;
use super::comparing::Row;
use super::header::Header;
use super::lane::Lane;
use super::pages::{FIRST_FREE_WORD, Pages};
use crate::driver::kernel::MOST_INPUTS;
use crate::driver::shared_memory::SharedMemory;
use crate::error::Result;
use crate::program::MOST_COUNTERS;

/// A page has a block of words for each rank. The first is the call in which the page's owner is
/// blocked. The lanes follow, and then the counters: one for each lane of messages, and a collective's.
const BLOCKED_CALL: usize = 0;
const FIRST_LANE: usize = 1;
const FIRST_COUNTER: usize = FIRST_LANE + Lane::ALL.len() * LANE_WORDS;
const BLOCK_WORDS: usize = (FIRST_COUNTER + 2 + MOST_COUNTERS).next_multiple_of(8);

/// A lane has a count of calls, its latest bid, room for two headers, each after its call's number, and then the same for one row of tallies.
const CALLS: usize = 0;
const BID: usize = 1;
const FIRST_HEADER: usize = 2;
const HEADER_WORDS: usize = size_of::<Header>() / size_of::<u64>();
const ROW: usize = FIRST_HEADER + 2 * (1 + HEADER_WORDS);
const LANE_WORDS: usize = ROW + 1 + 2 * MOST_INPUTS;

/// One call of one lane with one peer. Calls are numbered from zero, and those of the same number match.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct CallId {
    pub lane: Lane,
    pub number: u64,
}

/// How many calls and how many headers have been posted in one lane. Peers could change the page's copy.
#[derive(Default)]
struct Posted {
    calls: AtomicU64,
    headers: AtomicU64,
}

pub(super) struct Signals {
    pub pages: Arc<Pages>,
    /// By rank.
    posted: Vec<[Posted; Lane::ALL.len()]>,
}

fn block_for(rank: usize) -> usize {
    FIRST_FREE_WORD + rank * BLOCK_WORDS
}

fn start_of(lane: Lane) -> usize {
    FIRST_LANE + lane as usize * LANE_WORDS
}

impl Signals {
    pub fn page_bytes(size: usize) -> usize {
        SharedMemory::bytes_for_words(block_for(size))
    }

    pub fn new(pages: Arc<Pages>) -> Self {
        Self {
            posted: (0..pages.size()).map(|_| Default::default()).collect(),
            pages,
        }
    }

    fn tell(&self, rank: usize, place: usize, word: u64) {
        self.pages.tell(rank, &[(block_for(rank) + place, word)]);
    }

    /// A word that a peer has written for us.
    fn theirs(&self, rank: usize, place: usize) -> u64 {
        self.pages.words_of(rank)[block_for(self.pages.rank) + place].load(Ordering::Acquire)
    }

    /// The call that this member will post next in a lane.
    pub fn next_call(&self, rank: usize, lane: Lane) -> CallId {
        let number = (self.posted[rank][lane as usize].calls).load(Ordering::Relaxed);
        CallId { lane, number }
    }

    /// Posts a call, by one thread at a time in each lane. A refusal has no header and waits for no
    /// answer. Any other call does wait, so the peer is never more than one header behind.
    pub fn post(&self, rank: usize, CallId { lane, number }: CallId, header: Option<Header>) {
        let (posted, start) = (
            &self.posted[rank][lane as usize],
            block_for(rank) + start_of(lane),
        );
        posted.calls.store(number + 1, Ordering::Relaxed);
        let mut words = Vec::new();
        if let Some(header) = header {
            let slot = posted.headers.fetch_add(1, Ordering::Relaxed) as usize % 2;
            let header: &[u64] = bytemuck::cast_slice(std::slice::from_ref(&header));
            let places = start + FIRST_HEADER + slot * (1 + HEADER_WORDS)..;
            words.extend(places.zip([number + 1].iter().chain(header).copied()));
        }
        words.push((start + CALLS, number + 1));
        self.pages.tell(rank, &words);
    }

    /// Takes our next call's place in a lane, so that the peer's matching call fails.
    pub fn refuse(&self, rank: usize, lane: Lane) {
        self.post(rank, self.next_call(rank, lane), None);
    }

    /// The header of the peer's call that matches ours, once it has posted that call.
    pub fn answer(&self, rank: usize, CallId { lane, number }: CallId) -> Result<Option<Header>> {
        let word = |place| self.theirs(rank, start_of(lane.opposite()) + place);
        if word(CALLS) <= number {
            return Ok(None);
        }
        let mut slots = [0, 1 + HEADER_WORDS]
            .into_iter()
            .map(|slot| FIRST_HEADER + slot);
        let Some(slot) = slots.find(|&slot| word(slot) == number + 1) else {
            return Ok(Some(Header::refusal()));
        };
        let words: [u64; HEADER_WORDS] = std::array::from_fn(|index| word(slot + 1 + index));
        let header: Header = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&words));
        header
            .is_valid()
            .then_some(Some(header))
            .ok_or_else(|| broke_protocol(rank))
    }

    /// Says that this member will post nothing more for the peer until this call is answered.
    pub fn note_blocked(&self, rank: usize, CallId { lane, number }: CallId) {
        let word = (number + 1) << 2 | lane as u64;
        let ours = &self.pages.words_of(self.pages.rank)[block_for(rank) + BLOCKED_CALL];
        if ours.load(Ordering::Relaxed) != word {
            self.tell(rank, BLOCKED_CALL, word);
        }
    }

    /// The call of ours that the peer is blocked for, if we have not posted it.
    pub fn awaited_call(&self, rank: usize) -> Option<CallId> {
        let word = self.theirs(rank, BLOCKED_CALL);
        let lane = Lane::ALL.get(word as usize & 3)?.opposite();
        let number = (word >> 2).checked_sub(1)?;
        (self.next_call(rank, lane).number <= number).then_some(CallId { lane, number })
    }

    /// A counter holds its call's number too, so none is ever reset.
    pub fn publish(&self, rank: usize, call: CallId, counter: usize, count: usize) {
        let word = (call.number + 1) << 32 | count as u64;
        self.tell(rank, FIRST_COUNTER + call.lane as usize + counter, word);
    }

    /// What the peer has published for the call that matches ours.
    pub fn read(&self, rank: usize, call: CallId, counter: usize) -> usize {
        let word = self.theirs(
            rank,
            FIRST_COUNTER + call.lane.opposite() as usize + counter,
        );
        let is_of_this_call = (word >> 32) as u32 == (call.number + 1) as u32;
        if is_of_this_call {
            word as u32 as usize
        } else {
            0
        }
    }

    /// Gives `rank` our tallies. That overwrites those of the lane's previous call, which `rank` read before it posted this one.
    pub fn post_row(&self, rank: usize, call: CallId, row: &Row) {
        let start = block_for(rank) + start_of(call.lane) + ROW;
        let mut words = Vec::from_iter((start + 1..).zip(row.iter().flatten().copied()));
        words.push((start, (call.number + 1) << 1 | u64::from(row.is_some())));
        self.pages.tell(rank, &words);
    }

    /// The peer's row for the call that matches ours, once it has posted that.
    pub fn row_of(&self, rank: usize, call: CallId, tallies: usize) -> Option<Row> {
        let word = |place| self.theirs(rank, start_of(call.lane.opposite()) + ROW + place);
        let first = word(0);
        (first >> 1 == call.number + 1)
            .then(|| (first & 1 == 1).then(|| (1..=tallies).map(word).collect()))
    }

    /// For a call that NCCL carries. The call's counter tells the peer when the bid is there.
    pub fn post_bid(&self, rank: usize, lane: Lane, bid: u64) {
        self.tell(rank, start_of(lane) + BID, bid);
    }

    /// The peer's latest bid in the lane that matches ours.
    pub fn bid_of(&self, rank: usize, lane: Lane) -> u64 {
        self.theirs(rank, start_of(lane.opposite()) + BID)
    }
}
