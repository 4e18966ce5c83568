//! Checks a collective in a group: what one rank can tell alone, and then what all ranks have said.

use super::operands::{Counts, Description, Root, check_overlap};
use crate::error::Result;
use crate::executor::Extent;
use crate::memory::Region;
use crate::pattern::Pattern;
use crate::peers::{Agreed, RankArguments, Signature};
use crate::plan::request::End;
use crate::plan::shape::{Kind, Shape};
use crate::reduce::Operator;

impl Description {
    /// All that the members must agree on, apart from their own arguments.
    pub fn signature(&self, root: Option<usize>, is_in_place: bool) -> Signature {
        let mut text = match self.operator {
            Some(Operator { number, reduction }) => {
                format!("{} ({reduction:?} of {number:?})", self.name).to_lowercase()
            }
            None => format!("{} of {}-byte elements", self.name, self.element_bytes),
        };
        text.extend(root.map(|root| format!(" with root {root}")));
        text.extend(is_in_place.then_some(" in place"));
        let mut hash = 0;
        match &self.counts {
            None => {}
            Some(Counts::Own(_)) => text += " with its own counts",
            Some(Counts::All(rows)) => {
                for count in rows
                    .iter()
                    .flat_map(|row| row.iter().copied().chain([row.len()]))
                {
                    hash = u64::from_le_bytes(Pattern::seeded(hash).word(count.wrapping_add(1)));
                }
            }
        }
        Signature::new(&text, hash)
    }

    /// Whether this rank has an input, and an output.
    pub fn buffers_of(&self, rank: usize, root: Option<usize>) -> [bool; 2] {
        let is_root = root == Some(rank);
        match self.root {
            Root::None => [true, true],
            Root::Input => [is_root, true],
            Root::Output => [true, is_root],
            Root::Sender => [is_root, !is_root],
        }
    }

    /// Whether these two buffers are one, in a collective that then overwrites what it has yet to send.
    pub fn is_in_place_on(&self, input: &Region, output: &Region) -> bool {
        matches!(self.kind, Kind::Reduce | Kind::AllToAll)
            && self.root == Root::None
            && input.bytes > 0
            && (input.end.gpu(), input.range()) == (output.end.gpu(), output.range())
    }

    /// Refuses what one rank can tell is wrong before it has heard from the others.
    pub fn arguments_of_rank(
        &self,
        size: usize,
        root: Option<usize>,
        is_in_place: bool,
        [input, output]: [&Region; 2],
    ) -> Result<RankArguments> {
        let wrong_root = match (self.root, root) {
            (Root::None, None) => None,
            (Root::None, Some(_)) => Some("has no root; use `Group::collective`".into()),
            (_, None) => Some("needs a root; use `Group::collective_with_root`".into()),
            (_, Some(root)) => (root >= size).then(|| {
                format!("cannot have rank {root} of {size} as its root; ranks count from 0")
            }),
        };
        if let Some(why) = wrong_root {
            return Err(self.refusal(format_args!("{why}")));
        }
        self.check_may_be_in_place(is_in_place)?;
        self.check_aligned([input, output])?;
        let mut arguments = RankArguments::of_lengths([input.bytes, output.bytes]);
        if !is_in_place && let Err(overlap) = check_overlap(&[input], &[output]) {
            // One buffer may be the rank's own part of the other. Where that lies depends on the others' lengths.
            let (inner, outer) = match self.kind {
                Kind::AllToAll => return Err(overlap),
                Kind::ReduceScatter => (output, input),
                Kind::Gather | Kind::Reduce => (input, output),
            };
            let offset = inner.address.checked_sub(outer.address).ok_or(overlap)?;
            arguments.set_offset_of_own_part(offset);
        }
        if let Some(Counts::Own(own)) = &self.counts {
            if own.iter().any(|row| row.len() != size) {
                return Err(self.refusal(format_args!(
                    "among {size} ranks needs {size} counts to send, and {size} to receive"
                )));
            }
            arguments.set_counts(own);
        }
        Ok(arguments)
    }

    /// The counts that each rank has said it sends, if every rank expects just those.
    fn counts_of(&self, ranks: &[RankArguments]) -> Result<Counts> {
        let mut rows = vec![Vec::new(); ranks.len()];
        for (from, sender) in ranks.iter().enumerate() {
            for (to, receiver) in ranks.iter().enumerate() {
                let (sent, expected) = (sender.sent_to(to), receiver.received_from(from));
                if sent != expected {
                    return Err(self.refusal(format_args!(
                        "has {sent} elements from rank {from} for rank {to}, which expects {expected}; swap the counts first"
                    )));
                }
                rows[from].push(sent);
            }
        }
        Ok(Counts::All(rows.into()))
    }

    /// A rank's own part neither leaves it nor is touched by another, so its input and its output may share that.
    fn check_own_part(
        &self,
        rank: usize,
        offset: u64,
        shape: &Shape,
        extents: &[Extent],
    ) -> Result<()> {
        let owners = match self.kind {
            Kind::Gather => &shape.inputs[..],
            Kind::ReduceScatter => &shape.outputs,
            Kind::Reduce | Kind::AllToAll => &[End::plain(rank)],
        };
        let part = owners.iter().position(|&end| end == End::plain(rank));
        let due = part.map(|part| extents[part].src + extents[part].dst);
        if due == Some(offset as usize) && (self.root != Root::None || self.kind != Kind::Reduce) {
            return Ok(());
        }
        Err(self.refusal(format_args!(
            "has an input and an output that overlap in rank {rank}; give two buffers, or make one exactly that rank's own part of the other"
        )))
    }

    /// Every rank is given the same arguments, so a refusal is made in all of them.
    pub fn for_group(
        &self,
        root: Option<usize>,
        is_in_place: bool,
        ranks: &[RankArguments],
    ) -> Result<Agreed> {
        let (mut ends, mut lens) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
        for (rank, arguments) in ranks.iter().enumerate() {
            for (side, name) in ["input", "output"].into_iter().enumerate() {
                let bytes = arguments.lengths()[side];
                self.check_whole_elements(name, rank, bytes)?;
                if self.buffers_of(rank, root)[side] {
                    ends[side].push(End::plain(rank));
                    lens[side].push(bytes / self.element_bytes.max(1));
                }
            }
        }
        let whole = match self.counts {
            Some(Counts::Own(_)) => &Self {
                counts: Some(self.counts_of(ranks)?),
                ..self.clone()
            },
            _ => self,
        };
        let extents = whole.extents_in_bytes(&lens[0], &lens[1], is_in_place)?;
        let [inputs, outputs] = ends;
        let shape = Shape {
            kind: self.kind,
            inputs,
            outputs,
            is_in_place,
        };
        for (rank, arguments) in ranks.iter().enumerate() {
            if let Some(offset) = arguments.offset_of_own_part() {
                self.check_own_part(rank, offset, &shape, &extents)?;
            }
        }
        Ok(Agreed {
            shape,
            extents,
            operator: self.operator,
        })
    }
}
