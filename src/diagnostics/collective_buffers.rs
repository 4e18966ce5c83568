//! The buffers of a collective's trial: filling them, and checking what they come to hold.

use std::ops::Range;

use super::numbers::ordinary_numbers;
use crate::api::{Batch, BufferKey, Collective, Ferry};
use crate::error::Result;
use crate::memory::DeviceBuffer;
use crate::plan::collective::Kind;
use crate::reduce::Number;

/// An input repeats after so many bytes, so that a large one is quick to make and to check. It is 257
/// of a simulated GPU's pages, which those then share, and no power of two is a multiple of it.
const PERIOD: usize = 257 << 16;

type Key = BufferKey<u8, DeviceBuffer<u8>>;

/// One period of each input, and of their reduction if there is one.
struct Periods {
    inputs: Vec<Vec<u8>>,
    reduced: Option<Vec<u8>>,
}

pub(super) struct CollectiveBuffers {
    pub batch: Batch<'static>,
    collective: Collective<u8>,
    kind: Kind,
    number: Number,
    /// Of the whole array.
    bytes: usize,
    inputs: Vec<Key>,
    outputs: Vec<Key>,
    is_in_place: bool,
    periods: Periods,
}

/// What the outputs hold.
pub(super) struct Outcome {
    pub wrong_elements: usize,
    /// Of each output.
    pub digests: Vec<u64>,
}

/// Mixes `bytes` into a hash that is the same on every machine and in every release.
pub(super) fn add_to_digest(mut digest: u64, bytes: &[u8]) -> u64 {
    let (words, tail) = bytes.as_chunks::<8>();
    let words = words.iter().map(|&word| u64::from_le_bytes(word));
    for word in words.chain(tail.iter().map(|&byte| u64::from(byte))) {
        digest = (digest ^ word)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(29)
            .wrapping_add(1);
    }
    digest
}

impl CollectiveBuffers {
    /// The inputs are still to be filled.
    pub fn new(
        ferry: &Ferry,
        collective: &Collective<u8>,
        (kind, number): (Kind, Number),
        gpus: &[usize],
        bytes: usize,
        is_in_place: bool,
    ) -> Result<Self> {
        let mut buffers = Self {
            batch: Batch::new(),
            collective: collective.clone(),
            kind,
            number,
            bytes,
            inputs: Vec::new(),
            outputs: Vec::new(),
            is_in_place,
            periods: Periods {
                inputs: vec![Vec::new(); gpus.len()],
                reduced: None,
            },
        };
        for (member, &gpu) in gpus.iter().enumerate() {
            let (input_bytes, output_bytes) = match kind {
                _ if is_in_place => (bytes, bytes),
                _ => (
                    buffers.input_range(member).len(),
                    buffers.output_range(member).len(),
                ),
            };
            let input = buffers.batch.destination(ferry.alloc(gpu, input_bytes)?);
            let output = if is_in_place {
                input
            } else {
                buffers.batch.destination(ferry.alloc(gpu, output_bytes)?)
            };
            buffers.inputs.push(input);
            buffers.outputs.push(output);
        }
        buffers
            .batch
            .collective(collective, &buffers.inputs, &buffers.outputs)?;
        Ok(buffers)
    }

    fn members(&self) -> usize {
        self.periods.inputs.len()
    }

    /// A member's part of the whole array.
    fn part(&self, member: usize) -> Range<usize> {
        let width = self.number.bytes();
        let elements = Collective::<u8>::part(self.bytes / width, self.members(), member);
        elements.start * width..elements.end * width
    }

    /// Where a member's own part lies in a buffer that is for it alone, or in place for all.
    fn own_part(&self, member: usize) -> Range<usize> {
        if self.is_in_place {
            self.part(member)
        } else {
            0..self.part(member).len()
        }
    }

    fn input_range(&self, member: usize) -> Range<usize> {
        if self.kind == Kind::Gather {
            self.own_part(member)
        } else {
            0..self.bytes
        }
    }

    fn output_range(&self, member: usize) -> Range<usize> {
        match self.kind {
            Kind::Gather | Kind::Reduce => 0..self.bytes,
            Kind::ReduceScatter => self.own_part(member),
            Kind::AllToAll => 0..self.members() * self.part(member).len(),
        }
    }

    /// Fills the inputs with numbers that depend on `salt` and their member's place, and clears the outputs.
    pub fn fill(&mut self, ferry: &Ferry, salt: u64) -> Result<()> {
        let plain = ferry.with_options(|options| options.route = None);
        for member in 0..self.members() {
            plain.fill(self.batch.get_mut(self.outputs[member])?, 0)?;
            let range = self.input_range(member);
            let period = ordinary_numbers(
                self.number,
                salt << 8 | member as u64,
                range.len().min(PERIOD),
            );
            let input = self.batch.get_mut(self.inputs[member])?;
            let on_gpu = plain.alloc_from(input.gpu(), &period)?;
            for start in range.clone().step_by(PERIOD) {
                let len = PERIOD.min(range.end - start);
                plain.copy(
                    &on_gpu.view(..len)?,
                    &mut input.view_mut(start..start + len)?,
                )?;
            }
            self.periods.inputs[member] = period;
        }
        self.periods.reduced = None;
        if let Some(operator) = self.collective.operator() {
            let inputs: Vec<&[u8]> = self.periods.inputs.iter().map(Vec::as_slice).collect();
            let mut reduced = vec![0; inputs[0].len()];
            operator.apply_portably(&inputs, &mut reduced);
            self.periods.reduced = Some(reduced);
        }
        plain.synchronize()
    }

    /// What an output should hold, end to end: ranges of arrays, each given by its period.
    fn expected(&self, member: usize) -> Vec<(&[u8], Range<usize>)> {
        if let Some(reduced) = &self.periods.reduced {
            let range = if self.kind == Kind::ReduceScatter {
                self.part(member)
            } else {
                0..self.bytes
            };
            return vec![(reduced, range)];
        }
        let mut pieces = Vec::new();
        for (source, period) in self.periods.inputs.iter().enumerate() {
            let range = if self.kind == Kind::Gather {
                0..self.part(source).len()
            } else {
                self.part(member)
            };
            pieces.push((&period[..], range));
        }
        pieces
    }

    pub fn check(&self, ferry: &Ferry) -> Result<Outcome> {
        let mut outcome = Outcome {
            wrong_elements: 0,
            digests: Vec::new(),
        };
        let mut found = vec![0; self.bytes.min(PERIOD)];
        for member in 0..self.members() {
            let output = self.batch.get(self.outputs[member])?;
            let (mut offset, mut digest) = (self.output_range(member).start, 0);
            for (period, mut range) in self.expected(member) {
                while !range.is_empty() {
                    let due = &period[range.start % PERIOD..];
                    let len = due.len().min(range.len());
                    ferry.download(&output.view(offset..offset + len)?, &mut found[..len])?;
                    digest = add_to_digest(digest, &found[..len]);
                    if found[..len] != due[..len] {
                        let width = self.number.bytes();
                        let elements = found[..len].chunks(width).zip(due.chunks(width));
                        outcome.wrong_elements +=
                            elements.filter(|(found, due)| found != due).count();
                    }
                    offset += len;
                    range.start += len;
                }
            }
            outcome.digests.push(digest);
        }
        Ok(outcome)
    }
}
