//! The buffers of one collective, and where its parts lie in them.

use std::ops::Range;
use std::sync::Arc;

use crate::memory::Region;
use crate::plan::path::Buffer;
use crate::plan::shape::{Kind, Shape};
use crate::reduce::Operator;

/// A reduction is cut at multiples of this, so that the kernel can use its widest accesses.
const PART_ALIGNMENT: usize = 256;

/// Where a part lies, in bytes.
#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct Extent {
    /// In each input that it comes from.
    pub src: usize,
    /// In each output that it goes to.
    pub dst: usize,
    pub bytes: usize,
}

impl Extent {
    pub fn new(src: usize, dst: usize, bytes: usize) -> Self {
        Self { src, dst, bytes }
    }
}

/// They have been validated, and some part is not empty.
pub(crate) struct Operands<'a> {
    pub shape: Arc<Shape>,
    /// In place, these are the outputs too.
    pub inputs: Vec<&'a Region<'a>>,
    pub outputs: Vec<&'a Region<'a>>,
    /// One for each of the shape's parts.
    pub extents: Vec<Extent>,
    /// `None` unless the shape reduces.
    pub operator: Option<Operator>,
}

impl<'a> Operands<'a> {
    /// The size to plan for: that of the largest buffer, were every part as long as the longest.
    pub fn bytes(&self) -> usize {
        longest(&self.extents) * self.shape.parts_a_buffer()
    }

    /// A collective is cut into windows at multiples of this.
    pub fn unit(&self) -> usize {
        PART_ALIGNMENT * self.shape.parts_a_buffer()
    }

    /// What a window of these of its [bytes](Operands::bytes) has: the same range of every part.
    pub fn extents_within(&self, bytes: Range<usize>) -> impl Iterator<Item = Extent> {
        let parts = self.shape.parts_a_buffer();
        self.extents.iter().map(move |whole| {
            let [start, end] = [bytes.start, bytes.end].map(|at| whole.bytes.min(at / parts));
            Extent::new(whole.src + start, whole.dst + start, end - start)
        })
    }

    /// Visits the ranges of its buffers that such a window touches, or with none all of each. In place, an input counts as its output.
    pub fn for_each_range(
        &self,
        window: Option<Range<usize>>,
        mut visit: impl FnMut(Buffer, &'a Region<'a>, Range<usize>),
    ) {
        let Some(bytes) = window else {
            let inputs = (0..)
                .map(Buffer::Input)
                .zip(&self.inputs)
                .filter(|_| !self.shape.is_in_place);
            let ends = inputs.chain((0..).map(Buffer::Output).zip(&self.outputs));
            return ends.for_each(|(buffer, end)| visit(buffer, end, 0..end.bytes));
        };
        let extents = self.extents_within(bytes).enumerate();
        for (part, Extent { src, dst, bytes }) in extents.filter(|(_, extent)| extent.bytes > 0) {
            for member in self.shape.sources(part) {
                let buffer = match self.shape.is_in_place {
                    true => Buffer::Output(member),
                    false => Buffer::Input(member),
                };
                visit(buffer, self.inputs[member], src..src + bytes);
            }
            for member in self.shape.targets(part) {
                visit(
                    Buffer::Output(member),
                    self.outputs[member],
                    dst..dst + bytes,
                );
            }
        }
    }

    /// [`Operands::extents_within`] for a schedule with so many parts.
    pub fn extents_for(&self, bytes: Range<usize>, parts: usize) -> Vec<Extent> {
        match self.shape.kind {
            Kind::Reduce => cut_evenly(bytes, parts),
            _ => self.extents_within(bytes).collect(),
        }
    }
}

/// The parts of a reduction of these bytes. The last ones may be empty.
pub(super) fn cut_evenly(bytes: Range<usize>, parts: usize) -> Vec<Extent> {
    let each = bytes.len().div_ceil(parts).next_multiple_of(PART_ALIGNMENT);
    let extent = |part: usize| {
        let start = bytes.end.min(bytes.start + part * each);
        Extent::new(start, start, each.min(bytes.end - start))
    };
    (0..parts).map(extent).collect()
}

pub(crate) fn longest(extents: &[Extent]) -> usize {
    extents.iter().map(|extent| extent.bytes).max().unwrap_or(0)
}
