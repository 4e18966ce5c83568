//! How a call's parts are shared among a kernel's blocks, and cut into chunks. Every rank cuts them alike.

use super::schedule::KernelSchedule;
use super::table::ChannelTable;
use crate::driver::rank_program::WIDE_BYTES;

/// A part has a block for each so many of its bytes. A block's threads then cover four operations at once.
pub(crate) const BYTES_A_BLOCK: usize = 2 << 10;
/// About what PCIe carries in the time that a round spends on its counters, and the same for NVLink.
const BYTES_IN_A_ROUNDS_TIME: [usize; 2] = [256 << 10, 4 << 20];
/// Chunks begin at multiples of this, so that no two blocks share a cache line.
const CHUNK_ALIGNMENT: usize = 8 * WIDE_BYTES;

#[derive(Clone, Copy)]
pub(crate) struct Cut {
    pub blocks: usize,
    /// Of each block.
    pub chunks: usize,
    pub chunk_bytes: usize,
}

impl ChannelTable {
    /// For a call whose largest buffer has `bytes`. More chunks fill the pipeline sooner, and each costs a round.
    pub fn cut(&self, schedule: &KernelSchedule, bytes: usize, part_bytes: usize) -> Cut {
        let blocks = part_bytes.div_ceil(BYTES_A_BLOCK).clamp(1, self.stripes);
        let of_a_block = part_bytes.div_ceil(blocks);
        let room = self.stripe_bytes / schedule.chunks_a_stripe / CHUNK_ALIGNMENT * CHUNK_ALIGNMENT;
        let in_a_round = BYTES_IN_A_ROUNDS_TIME[usize::from(self.has_only_nvlinks())];
        let best = (bytes.saturating_mul(schedule.last_lag) / in_a_round).isqrt();
        let chunks = best.max(of_a_block.div_ceil(room)).max(1);
        Cut {
            blocks,
            chunks,
            chunk_bytes: of_a_block
                .div_ceil(chunks)
                .max(1)
                .next_multiple_of(CHUNK_ALIGNMENT),
        }
    }
}
