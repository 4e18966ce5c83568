//! The buffers of one collective, and where its parts lie in them.

use std::sync::Arc;

use crate::memory::Region;
use crate::plan::collective::{Kind, Shape};
use crate::reduce::Operator;

/// A reduction is cut at multiples of this, so that the kernel can use its widest accesses.
const PART_ALIGNMENT: usize = 256;

/// Where a part lies, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    /// In each input that it comes from.
    pub src: usize,
    /// In each output that it goes to.
    pub dst: usize,
    pub bytes: usize,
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

impl Operands<'_> {
    /// The size to plan for: that of the largest buffer, were every part as long as the longest.
    pub fn bytes(&self) -> usize {
        longest(&self.extents) * self.shape.parts_a_buffer()
    }

    /// For a schedule with so many parts.
    pub fn extents_for(&self, parts: usize) -> Vec<Extent> {
        if self.shape.kind != Kind::Reduce {
            return self.extents.clone();
        }
        cut_evenly(self.extents[0].bytes, parts)
    }
}

/// The parts of a reduction of `total` bytes. The last ones may be empty.
pub(crate) fn cut_evenly(total: usize, parts: usize) -> Vec<Extent> {
    let each = total.div_ceil(parts).next_multiple_of(PART_ALIGNMENT);
    let mut extents = Vec::with_capacity(parts);
    for part in 0..parts {
        let start = total.min(part * each);
        extents.push(Extent {
            src: start,
            dst: start,
            bytes: each.min(total - start),
        });
    }
    extents
}

pub(crate) fn longest(extents: &[Extent]) -> usize {
    extents.iter().map(|extent| extent.bytes).max().unwrap_or(0)
}
