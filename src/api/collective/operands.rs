//! Checks a collective's buffers, and works out where each part lies in them.

use std::ops::Range;
use std::sync::Arc;

use crate::driver::kernel::MOST_INPUTS;
use crate::error::{Error, Result};
use crate::executor::{Extent, Operands};
use crate::layout::refuse_overlap;
use crate::memory::Region;
use crate::plan::request::Side;
use crate::plan::shape::{Kind, Shape};
use crate::reduce::Operator;

/// Which side has just one buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Root {
    None,
    Input,
    Output,
    /// In a group, the root has the only input, and it alone has no output.
    Sender,
}

/// How many elements an uneven all-to-all moves between each two members.
#[derive(Clone)]
pub(super) enum Counts {
    /// By sender, and then by receiver.
    All(Arc<[Vec<usize>]>),
    /// One rank's: to each rank, and from each.
    Own(Arc<[Vec<usize>; 2]>),
}

/// A collective, without its type.
#[derive(Clone)]
pub(in crate::api) struct Description {
    /// With its article, for errors.
    pub(super) name: &'static str,
    pub(super) kind: Kind,
    pub(super) root: Root,
    pub(super) element_bytes: usize,
    pub(super) operator: Option<Operator>,
    pub(super) counts: Option<Counts>,
}

pub(super) fn even_part(len: usize, members: usize, member: usize) -> Range<usize> {
    let members = members.max(1);
    let start = |member: usize| member.min(members) * (len / members) + member.min(len % members);
    start(member)..start(member.saturating_add(1))
}

pub(super) fn check_overlap(inputs: &[&Region], outputs: &[&Region]) -> Result<()> {
    let end = |number: usize| match number.checked_sub(inputs.len()) {
        None => inputs[number].as_whole_end(Side::Source),
        Some(output) => outputs[output].as_whole_end(Side::Destination),
    };
    let name = |number: usize| match number.checked_sub(inputs.len()) {
        None => format!("input {number}"),
        Some(output) => format!("output {output}"),
    };
    refuse_overlap(inputs.len() + outputs.len(), end, |a, b| {
        format!(
            "{} and {} of a collective that is not in place",
            name(a),
            name(b)
        )
    })
}

impl Description {
    /// With no `outputs`, it is in place. `None` if there is nothing to do.
    pub fn operands<'a>(
        &self,
        inputs: Vec<&'a Region<'a>>,
        outputs: Option<Vec<&'a Region<'a>>>,
    ) -> Result<Option<Operands<'a>>> {
        let is_in_place = outputs.is_none();
        let outputs = outputs.unwrap_or_else(|| inputs.clone());
        self.check_members(&inputs, &outputs, is_in_place)?;
        let lens = |regions: &[&Region]| -> Vec<usize> {
            regions
                .iter()
                .map(|region| region.bytes / self.element_bytes.max(1))
                .collect()
        };
        if !is_in_place {
            check_overlap(&inputs, &outputs)?;
        }
        let extents = self.extents_in_bytes(&lens(&inputs), &lens(&outputs), is_in_place)?;
        if extents.iter().all(|extent| extent.bytes == 0) || (is_in_place && inputs.len() == 1) {
            return Ok(None);
        }
        let shape = Shape {
            kind: self.kind,
            inputs: inputs.iter().map(|region| region.end).collect(),
            outputs: outputs.iter().map(|region| region.end).collect(),
            is_in_place,
        };
        let operator = self.operator.filter(|_| shape.reduces());
        if operator.is_some() {
            self.check_aligned(inputs.iter().chain(&outputs).copied())?;
        }
        Ok(Some(Operands {
            shape: Arc::new(shape),
            inputs,
            outputs,
            extents,
            operator,
        }))
    }

    pub(super) fn extents_in_bytes(
        &self,
        inputs: &[usize],
        outputs: &[usize],
        is_in_place: bool,
    ) -> Result<Vec<Extent>> {
        let mut extents = if is_in_place {
            self.extents_in_place(inputs)?
        } else {
            self.extents(inputs, outputs)?
        };
        for Extent { src, dst, bytes } in &mut extents {
            for count in [src, dst, bytes] {
                *count *= self.element_bytes;
            }
        }
        Ok(extents)
    }

    pub(super) fn check_aligned<'a>(
        &self,
        regions: impl IntoIterator<Item = &'a Region<'a>>,
    ) -> Result<()> {
        let alignment = self
            .operator
            .map_or(1, |operator| operator.number.bytes() as u64);
        if regions
            .into_iter()
            .any(|region| !region.address.is_multiple_of(alignment))
        {
            return Err(self.refusal(format_args!("needs buffers that are aligned to their elements; check the pointers that were adopted")));
        }
        Ok(())
    }

    pub(super) fn check_whole_elements(
        &self,
        side: &str,
        index: usize,
        bytes: usize,
    ) -> Result<()> {
        if bytes.is_multiple_of(self.element_bytes.max(1)) {
            return Ok(());
        }
        Err(self.refusal(format_args!("has elements of {} bytes, and {side} {index} has {bytes} bytes; give it whole elements", self.element_bytes)))
    }

    pub(super) fn check_may_be_in_place(&self, is_in_place: bool) -> Result<()> {
        if is_in_place && (self.root != Root::None || self.counts.is_some()) {
            let with = if self.counts.is_some() {
                "with counts "
            } else {
                ""
            };
            return Err(self.refusal(format_args!(
                "{with}cannot run in place; give it inputs and outputs"
            )));
        }
        Ok(())
    }

    pub(super) fn refusal(&self, why: std::fmt::Arguments) -> Error {
        Error::invalid(format!("{} {why}", self.name))
    }

    fn check_members(
        &self,
        inputs: &[&Region],
        outputs: &[&Region],
        is_in_place: bool,
    ) -> Result<()> {
        self.check_may_be_in_place(is_in_place)?;
        for (side, regions, is_single) in [
            ("input", inputs, self.root == Root::Input),
            ("output", outputs, self.root == Root::Output),
        ] {
            let count = regions.len();
            if is_single && count != 1 {
                return Err(self.refusal(format_args!("has one {side}, and was given {count}")));
            } else if !(1..=MOST_INPUTS).contains(&count) {
                return Err(self.refusal(format_args!(
                    "has from 1 to {MOST_INPUTS} {side}s, and was given {count}"
                )));
            }
            for (index, region) in regions.iter().enumerate() {
                let Some(gpu) = region.end.gpu() else {
                    return Err(self.refusal(format_args!(
                        "runs on GPUs, and {side} {index} is in host memory; copy that separately"
                    )));
                };
                self.check_whole_elements(side, index, region.bytes)?;
                if regions[..index]
                    .iter()
                    .any(|earlier| earlier.end.gpu() == Some(gpu))
                {
                    return Err(self.refusal(format_args!(
                        "names GPU {gpu} twice among its {side}s; give it one buffer on each GPU"
                    )));
                }
            }
        }
        let gpus = |regions: &[&Region]| -> Vec<usize> {
            regions
                .iter()
                .filter_map(|region| region.end.gpu())
                .collect()
        };
        if self.root == Root::None && gpus(inputs) != gpus(outputs) {
            return Err(self.refusal(format_args!(
                "has inputs on GPUs {:?} and outputs on {:?}; give each member one of each, in the same order",
                gpus(inputs),
                gpus(outputs)
            )));
        }
        Ok(())
    }

    pub(super) fn check_len(&self, side: &str, index: usize, len: usize, due: usize) -> Result<()> {
        if len == due {
            return Ok(());
        }
        Err(self.refusal(format_args!("needs {due} elements in {side} {index}, which has {len}; take a view so that the lengths match")))
    }

    fn check_all(&self, side: &str, lens: &[usize], due: usize) -> Result<()> {
        for (index, &len) in lens.iter().enumerate() {
            self.check_len(side, index, len, due)?;
        }
        Ok(())
    }

    /// From the buffers' lengths, and in elements.
    fn extents(&self, inputs: &[usize], outputs: &[usize]) -> Result<Vec<Extent>> {
        let mut extents = Vec::new();
        let mut total = 0;
        match self.kind {
            Kind::Gather => {
                for &len in inputs {
                    extents.push(Extent::new(0, total, len));
                    total += len;
                }
                self.check_all("output", outputs, total)?;
            }
            Kind::Reduce => {
                self.check_all("input", inputs, inputs[0])?;
                self.check_all("output", outputs, inputs[0])?;
                extents.push(Extent::new(0, 0, inputs[0]));
            }
            Kind::ReduceScatter => {
                for &len in outputs {
                    extents.push(Extent::new(total, 0, len));
                    total += len;
                }
                self.check_all("input", inputs, total)?;
            }
            Kind::AllToAll => return self.extents_of_all_to_all(inputs, outputs),
        }
        Ok(extents)
    }

    fn extents_of_all_to_all(&self, inputs: &[usize], outputs: &[usize]) -> Result<Vec<Extent>> {
        let members = inputs.len();
        let counts = match &self.counts {
            None => None,
            Some(Counts::All(rows))
                if rows.len() == members && rows.iter().all(|row| row.len() == members) =>
            {
                Some(rows)
            }
            Some(Counts::All(_)) => {
                return Err(self.refusal(format_args!(
                    "of {members} members needs {members} rows of {members} counts"
                )));
            }
            Some(Counts::Own(_)) => {
                return Err(self.refusal(format_args!(
                    "with one rank's counts needs a group; give all with `all_to_all_with`"
                )));
            }
        };
        let mut extents = Vec::new();
        let mut received = vec![0_usize; members];
        for (from, &input) in inputs.iter().enumerate() {
            let mut sent: usize = 0;
            for (to, received) in received.iter_mut().enumerate() {
                let len = match counts {
                    Some(counts) => counts[from][to],
                    None => even_part(input, members, to).len(),
                };
                extents.push(Extent::new(sent, *received, len));
                sent = sent.saturating_add(len);
                *received = received.saturating_add(len);
            }
            self.check_len("input", from, input, sent)?;
        }
        for (index, (&len, due)) in outputs.iter().zip(received).enumerate() {
            self.check_len("output", index, len, due)?;
        }
        Ok(extents)
    }

    fn extents_in_place(&self, lens: &[usize]) -> Result<Vec<Extent>> {
        let (len, members) = (lens[0], lens.len());
        self.check_all("buffer", lens, len)?;
        match self.kind {
            Kind::Gather | Kind::ReduceScatter => {
                let parts = (0..members).map(|member| even_part(len, members, member));
                Ok(parts.map(|part| Extent::new(part.start, part.start, part.len())).collect())
            }
            Kind::AllToAll if !len.is_multiple_of(members) => Err(self.refusal(format_args!(
                "in place needs a length that its {members} members divide, and has {len}; give it inputs and outputs"
            ))),
            Kind::Reduce | Kind::AllToAll => self.extents(lens, lens),
        }
    }
}
