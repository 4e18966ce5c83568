//! Sums the chunks that rest only in slots: what a reduction reads and writes, and what a GPU relays from the host or to it.

use std::cell::RefCell;

use super::launches::Launches;
use crate::device::Queue;
use crate::driver::checksum_arguments::{Purpose, tallies_offset};
use crate::driver::kernel::{ReduceArguments, Summed};
use crate::error::Result;
use crate::executor::chunk::Chunk;
use crate::lifetime::Ledger;
use crate::plan::path::Buffer;
use crate::plan::schedule::Operation;
use crate::program::{SummedOperation, Tally};

/// What one operation adds one chunk to.
#[derive(Clone, Copy)]
pub(in crate::executor) struct SummedChunk<'c> {
    pub(super) tallies: &'c SummedOperation,
    pub(super) ledger: &'c Ledger,
    pub(super) cpu_row: &'c RefCell<Vec<u64>>,
    /// Of the chunk, in its part.
    pub(super) offset: usize,
}

impl SummedChunk<'_> {
    /// The reduce kernel adds as it goes.
    pub fn add_to(self, arguments: &mut ReduceArguments) {
        let summed = |tally: Tally| {
            let addresses = self.ledger.addresses_of(tally.member);
            Summed {
                row: addresses
                    .expect("a member that reduces has tallies")
                    .tallies
                    + tallies_offset(tally.purpose, self.ledger.members()) as u64,
                peers: tally.peers,
                position: tally.after(self.offset).position,
            }
        };
        for &(source, tally) in &self.tallies.reads {
            arguments.summed_inputs[source] = summed(tally);
        }
        // A collective has one buffer on each GPU, so its result takes one tally.
        if let Some(&tally) = self.tallies.writes.first() {
            arguments.summed_result = summed(tally);
        }
    }

    /// For a reduction on the CPU: each source's place, or `None` for the result, and what its bytes are added to.
    pub fn on_the_cpu(self) -> impl Iterator<Item = (Option<usize>, Tally)> {
        let reads = self
            .tallies
            .reads
            .iter()
            .map(|&(source, tally)| (Some(source), tally));
        let both = reads.chain(self.tallies.writes.iter().map(|&tally| (None, tally)));
        both.map(move |(source, tally)| (source, tally.after(self.offset)))
    }

    pub fn add_on_the_cpu(self, tally: Tally, sum: u64) {
        let (members, mut row) = (self.ledger.members(), self.cpu_row.borrow_mut());
        for peer in (0..members).filter(|peer| tally.peers >> peer & 1 == 1) {
            let word = &mut row[tally.purpose as usize * members + peer];
            *word = word.wrapping_add(sum);
        }
    }

    /// Sums on a copy's own stream what the copy is about to read, or what it has written.
    pub fn queue_beside_a_copy(
        self,
        chunk: &Chunk,
        queue: &Queue,
        copy: &Operation,
        purpose: Purpose,
    ) -> Result<()> {
        let (reads, writes) = (
            self.tallies.reads.iter().map(|read| read.1),
            self.tallies.writes.iter().copied(),
        );
        let (buffer, bytes) = (
            if purpose == Purpose::Sent {
                copy.to
            } else {
                copy.from[0]
            },
            chunk.bytes_in(copy),
        );
        for tally in reads.chain(writes).filter(|tally| tally.purpose == purpose) {
            let mut launches = Launches::new(
                chunk.scope,
                queue,
                (self.ledger, tally.member),
                chunk.job.timeout,
            );
            match buffer {
                Buffer::Output(_) if chunk.job.collective.is_none() => {
                    launches.add_moves(chunk.job, buffer, bytes.clone(), tally)?
                }
                _ => launches.add_contiguous(
                    chunk.address(buffer, copy.part),
                    bytes.len(),
                    tally.after(self.offset),
                )?,
            }
            launches.flush()?;
        }
        Ok(())
    }
}
