//! The checksum kernel's one argument, and the words that it keeps. The kernel's test builds this file too.
//!
//! A job's *members* are the GPUs between which its bytes cross. Each has a *row* of tallies in its own memory: the checksum of what
//! it has sent to each member, and then of what it has received from each. It *publishes* that row in the job's *ledger*, in host
//! memory, where any member can compare the two ends of every link.

use bytemuck::{Pod, Zeroable};

/// They keep the argument within the 4 KiB that every driver allows.
pub(crate) const ARGUMENT_WORDS: usize = 1008;
const AREA_WORDS: usize = size_of::<Area>() / size_of::<u32>();
/// The longest list that an area can have.
pub(crate) const MOST_LISTED: usize = ARGUMENT_WORDS - AREA_WORDS;
pub(crate) const MOST_MEMBERS: usize = u64::BITS as usize;
pub(crate) const CHECKSUM_THREADS: u32 = 256;
/// In place of a count of dimensions.
const LISTED: u8 = u8::MAX;

/// Enough to fill the largest GPU. A launch's count, for all of its areas, has 16 bits.
const MOST_BLOCKS_AN_AREA: u64 = 768;
/// A thread should have this much to read, for the address that it works out.
const BYTES_A_THREAD: u64 = 64;
const SHORTEST_SEGMENT: u64 = BYTES_A_THREAD * CHECKSUM_THREADS as u64;
const LONGEST_SEGMENT: u64 = 4 * SHORTEST_SEGMENT;

/// What the last block of a launch does, in this order. Each is a bit.
pub(crate) mod step {
    /// Compares the tallies at the two ends of every link.
    pub const COMPARE: u8 = 2;
    /// Moves this member's row to the ledger, and leaves zeros.
    pub const PUBLISH: u8 = 1;
    /// Fills the spoiled areas with ones, if this member's latest comparison has found a difference.
    pub const SPOIL: u8 = 8;
    /// Tells the host what the comparison has found. It reads back the words that tell of a difference, and writes them again if they are lost.
    pub const REPORT: u8 = 4;
    /// Traps if those are still lost, which fails every later call in the context.
    pub const INSIST: u8 = 16;
}

/// The words that begin a ledger. Comparisons are numbered from one.
#[derive(Clone, Copy)]
pub(crate) enum LedgerWord {
    Comparisons,
    /// The first and the latest that have found a difference, or zero.
    FirstBad,
    LastBad,
    /// The latest one's sender times the count of members, plus its receiver.
    BadLink,
}

/// Where a member's row lies in a ledger. The last one ends where one more would begin.
pub(crate) fn row_offset(member: usize, members: usize) -> usize {
    8 * (LedgerWord::BadLink as usize + 1 + 2 * members * member)
}

/// In a member's own memory, its row follows two words of the kernel's. They all begin as zeros.
pub(crate) fn tallies_offset(purpose: Purpose, members: usize) -> usize {
    8 * (2 + purpose as usize * members)
}

pub(crate) fn tallies_bytes(members: usize) -> usize {
    tallies_offset(Purpose::Received, members) + 8 * members
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Sent,
    Received,
    Spoiled,
}

/// Where an area's runs lie, from its address.
#[derive(Clone, Copy)]
pub(crate) enum Runs<'a> {
    /// Each dimension's count, and its stride in bytes, from the innermost out. With none there is one run.
    Strided(&'a [[i64; 2]]),
    /// Each at so many times its own length.
    Listed(&'a [u32]),
}

/// Runs of contiguous bytes, all of one length.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Area {
    pub address: u64,
    /// Of the first run's first byte.
    pub position: u64,
    pub run_bytes: u64,
    /// Which bytes, with the runs laid end to end. There is at least one.
    pub start: u64,
    pub end: u64,
    /// A bit for each member to whose tally they are added.
    pub peers: u64,
    /// [`ChecksumArguments::add`] fills these in.
    pub placement: Placement,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Placement {
    first_block: u16,
    /// Of its list or its dimensions.
    first_word: u16,
    dimensions: u8,
    purpose: u8,
    /// Runs are cut into segments of this power of two bytes, each for this power of two threads.
    segment_shift: u8,
    thread_shift: u8,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ChecksumArguments {
    pub tallies: u64,
    pub ledger: u64,
    /// A word in host memory that is set at any difference, so that the host need look at no other until then.
    pub alarm: u64,
    /// A count in host memory that a difference raises, or zero. All of the jobs on one stream of a caller's graph share one.
    pub failure_count: u64,
    area_count: u16,
    summing_blocks: u16,
    pub member: u8,
    pub members: u8,
    pub steps: u8,
    unused: u8,
    /// The areas from the front, and their lists and dimensions from the back.
    words: [u32; ARGUMENT_WORDS],
}

const _: () = assert!(size_of::<ChecksumArguments>() <= 4096);

impl ChecksumArguments {
    pub fn thread_blocks(&self) -> u32 {
        self.summing_blocks.max(1).into()
    }

    pub fn is_empty(&self) -> bool {
        self.area_count == 0 && self.steps == 0
    }

    /// For the same member's next launch.
    pub fn clear(&mut self) {
        (self.area_count, self.summing_blocks, self.steps) = (0, 0, 0);
    }

    /// Says whether there was room. Spoiled areas come after all others.
    #[must_use]
    pub fn add(&mut self, mut area: Area, runs: Runs, purpose: Purpose) -> bool {
        let (words, dimensions) = match runs {
            Runs::Strided(dimensions) => (bytemuck::cast_slice(dimensions), dimensions.len() as u8),
            Runs::Listed(list) => (list, LISTED),
        };
        let front = usize::from(self.area_count) * AREA_WORDS;
        let back = match front.checked_sub(AREA_WORDS) {
            Some(last) => {
                let last: Area =
                    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&self.words[last..front]));
                last.placement.first_word.into()
            }
            None => ARGUMENT_WORDS,
        };
        if front + AREA_WORDS + words.len() > back {
            return false;
        }
        let bytes = area.end - area.start;
        let segment_bytes = (bytes / MOST_BLOCKS_AN_AREA / 8)
            .next_power_of_two()
            .clamp(SHORTEST_SEGMENT, LONGEST_SEGMENT);
        let longest = area.run_bytes.min(segment_bytes);
        let threads = (longest / BYTES_A_THREAD)
            .next_power_of_two()
            .min(CHECKSUM_THREADS.into());
        area.placement = Placement {
            first_block: self.summing_blocks,
            first_word: (back - words.len()) as u16,
            dimensions,
            purpose: purpose as u8,
            segment_shift: segment_bytes.ilog2() as u8,
            thread_shift: threads.ilog2() as u8,
        };
        self.words[back - words.len()..back].copy_from_slice(words);
        self.words[front..][..AREA_WORDS].copy_from_slice(bytemuck::cast_slice(&[area]));
        self.area_count += 1;
        if purpose == Purpose::Spoiled {
            self.steps |= step::SPOIL;
        } else {
            let blocks = (bytes.div_ceil(longest) * threads).div_ceil(CHECKSUM_THREADS.into());
            self.summing_blocks += blocks.min(MOST_BLOCKS_AN_AREA) as u16;
        }
        true
    }
}
