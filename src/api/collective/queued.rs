//! Works out a queued collective from one rank's buffers alone, since the ranks swap nothing before it.

use super::operands::{Counts, Description, Root, even_part};
use crate::error::{Error, Result};
use crate::memory::Region;
use crate::peers::{Agreed, Lane, QueuedMessage, RankArguments};
use crate::plan::shape::Kind;

impl Description {
    /// The elements of `rank`'s input and output, if the parts are even and this rank has `[input, output]`.
    fn lengths_of(&self, rank: usize, size: usize, [input, output]: [usize; 2]) -> [usize; 2] {
        let part = |whole| even_part(whole, size, rank).len();
        match (self.kind, self.root, &self.counts) {
            (Kind::Reduce, ..) => [input; 2],
            (Kind::Gather, Root::None, _) => [part(output), output],
            (Kind::Gather, Root::Output, _) => [input, input * size],
            (Kind::Gather, ..) => [input.max(output); 2],
            (Kind::ReduceScatter, Root::None, _) => [input, part(input)],
            (Kind::ReduceScatter, ..) => [output * size, output],
            (Kind::AllToAll, _, Some(Counts::All(rows))) => {
                let sum = |counts: &mut dyn Iterator<Item = &usize>| {
                    counts.fold(0, |sum: usize, &count| sum.saturating_add(count))
                };
                [
                    sum(&mut rows.get(rank).into_iter().flatten()),
                    sum(&mut rows.iter().filter_map(|row| row.get(rank))),
                ]
            }
            (Kind::AllToAll, ..) => [input, part(input) * size],
        }
    }

    pub fn for_queued_rank(
        &self,
        (own_rank, size): (usize, usize),
        root: Option<usize>,
        is_in_place: bool,
        own: RankArguments,
    ) -> Result<Agreed> {
        let width = self.element_bytes.max(1);
        let own_lengths = own.lengths().map(|bytes| bytes / width);
        let presumed = |rank| {
            let lengths = if is_in_place {
                own_lengths
            } else {
                self.lengths_of(rank, size, own_lengths)
            };
            let has = self.buffers_of(rank, root);
            RankArguments::of_lengths(
                [0, 1].map(|side| usize::from(has[side]) * lengths[side].saturating_mul(width)),
            )
        };
        let mut ranks = Vec::from_iter((0..size).map(presumed));
        let is_even = ranks[own_rank].lengths() == own.lengths();
        ranks[own_rank] = own;
        self.for_group(root, is_in_place, &ranks).map_err(|error| {
            match is_even || self.counts.is_some() {
                true => error,
                false => Error::invalid(format!(
                    "{error}. A queued or captured call takes the parts to be even"
                )),
            }
        })
    }

    /// An all-to-all with own counts, as a send to every rank and a receive from each. `None` for any other collective.
    pub fn messages_of_own_counts(
        &self,
        own_rank: usize,
        ends: [&Region; 2],
    ) -> Result<Option<Vec<QueuedMessage>>> {
        let Some(Counts::Own(rows)) = &self.counts else {
            return Ok(None);
        };
        let mut messages = Vec::new();
        for ((lane, side), (counts, end)) in [(Lane::Send, "input"), (Lane::Recv, "output")]
            .into_iter()
            .zip(rows.iter().zip(ends))
        {
            self.check_whole_elements(side, own_rank, end.bytes)?;
            let total = counts
                .iter()
                .fold(0, |sum: usize, &count| sum.saturating_add(count));
            self.check_len(side, own_rank, end.bytes / self.element_bytes.max(1), total)?;
            let mut address = end.address;
            for (rank, &count) in counts.iter().enumerate() {
                let bytes = count * self.element_bytes;
                messages.push(QueuedMessage {
                    rank,
                    lane,
                    address,
                    bytes,
                });
                address += bytes as u64;
            }
        }
        let [sent, expected] = [0, 1].map(|side| rows[side][own_rank]);
        if sent != expected {
            return Err(self.refusal(format_args!("has {sent} elements from rank {own_rank} for itself, and expects {expected}; give both the same count")));
        }
        // Each rank begins with another peer, so that no two write to the same one at once.
        messages.sort_by_key(|message| message.rank.wrapping_sub(own_rank));
        Ok(Some(messages))
    }
}
