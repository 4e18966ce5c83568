//! Where the rank kernel's counters lie, and how it reads and writes them.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::program::{Link, RankProgram};
use crate::model::memory::Memory;

const LINE_BYTES: u64 = 64;
/// For each stripe, the state has a count and a staged sum for four links with each of 16 ranks.
const STATE_BYTES_A_STRIPE: u64 = 16 * 4 * 8;

#[derive(Clone, Copy)]
pub(super) enum Cause {
    Aborted = 1,
    Late,
    Mismatched,
    Corrupted,
    BadInput,
}

/// Another process may use a counter meanwhile. One that has been freed reads as zero.
macro_rules! accessors {
    ($load:ident, $store:ident, $word:ty, $atomic:ty) => {
        pub(super) fn $load(memory: &mut Memory, address: u64) -> $word {
            let mut bytes = [0; size_of::<$word>()];
            let Some(flat) = memory.flat_address(address, bytes.len() as u64) else {
                memory.read(address, &mut bytes);
                return <$word>::from_ne_bytes(bytes);
            };
            // SAFETY: the memory is allocated, and a launch checks that its counters are aligned.
            unsafe { <$atomic>::from_ptr(flat.cast()) }.load(Ordering::Acquire)
        }

        pub(super) fn $store(memory: &mut Memory, address: u64, word: $word) {
            let Some(flat) = memory.flat_address(address, size_of::<$word>() as u64) else {
                return memory.write(address, &word.to_ne_bytes());
            };
            // SAFETY: as for a load.
            unsafe { <$atomic>::from_ptr(flat.cast()) }.store(word, Ordering::Release);
        }
    };
}

accessors!(load_32, store_32, u32, AtomicU32);
accessors!(load_64, store_64, u64, AtomicU64);

impl RankProgram {
    pub(super) fn status_bytes(&self) -> u64 {
        2 * u64::from(self.ranks) * LINE_BYTES
    }

    pub(super) fn failure_word(&self, rank: u8) -> u64 {
        self.status + 2 * u64::from(rank) * LINE_BYTES
    }

    pub(super) fn awaited_word(&self) -> u64 {
        self.failure_word(self.rank) + 4
    }

    pub(super) fn give_ups_word(&self) -> u64 {
        self.failure_word(self.rank) + 8
    }

    pub(super) fn abort_word(&self) -> u64 {
        self.failure_word(self.rank) + LINE_BYTES
    }

    pub(super) fn failure(&self, cause: Cause, peer: u8) -> u32 {
        u32::from_le_bytes([cause as u8, peer, self.rank, 0])
    }

    pub(super) fn counters_bytes(&self) -> u64 {
        u64::from(self.ranks).pow(2) * 2 * u64::from(self.stripes) * 2 * LINE_BYTES
    }

    /// A link's writer, its reader, and the offset of its two lines among a rank's counters.
    fn lines(&self, link: &Link, stripe: u32) -> (usize, usize, u64) {
        let [writer, reader] = match link.is_outgoing() {
            true => [self.rank, link.peer],
            false => [link.peer, self.rank],
        };
        let pair = u32::from(writer) * u32::from(self.ranks) + u32::from(reader);
        let index = (pair * 2 + u32::from(link.is_shared)) * self.stripes + stripe;
        (
            writer.into(),
            reader.into(),
            2 * u64::from(index) * LINE_BYTES,
        )
    }

    pub(super) fn flag(&self, link: &Link, stripe: u32, count: u32) -> u64 {
        let (_, reader, offset) = self.lines(link, stripe);
        self.counters[reader] + offset + u64::from(count % 2) * 16
    }

    pub(super) fn acknowledgement_word(&self, link: &Link, stripe: u32) -> u64 {
        let (writer, _, offset) = self.lines(link, stripe);
        self.counters[writer] + offset + LINE_BYTES
    }

    pub(super) fn looks_again_word(&self) -> u64 {
        self.state + 4
    }

    pub(super) fn state_of_stripe(&self, stripe: u32) -> u64 {
        self.state + LINE_BYTES + u64::from(stripe) * STATE_BYTES_A_STRIPE
    }

    pub(super) fn count_word(&self, link: &Link, stripe: u32) -> u64 {
        let index = (link.peer * 2 + link.is_outgoing) * 2 + link.is_shared;
        self.state_of_stripe(stripe) + 8 * u64::from(index)
    }

    pub(super) fn staged_sum_word(&self, link: &Link, stripe: u32) -> u64 {
        self.count_word(link, stripe) + 4
    }
}
