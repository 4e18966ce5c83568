//! A copy as a sequence of contiguous spans.

use std::ops::Range;

use super::blocks::{BlockMap, Run, Side};
use crate::error::Result;
use crate::plan::request::{Scatter, size_class};

/// Where a copy's bytes lie. They are numbered from zero as if they were gathered in one place,
/// which in a ring they are.
#[derive(Clone, Copy)]
pub(crate) enum Layout<'a> {
    Contiguous(usize),
    Blocks {
        map: &'a BlockMap,
        block_bytes: usize,
    },
}

/// Bytes that are contiguous at both ends, by their offsets there and among the gathered bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub src: usize,
    pub dst: usize,
    pub gathered: usize,
    pub bytes: usize,
}

impl<'a> Layout<'a> {
    /// Checks that the blocks lie within buffers of these sizes in bytes.
    pub fn of_blocks(
        map: &'a BlockMap,
        element_bytes: usize,
        src_bytes: usize,
        dst_bytes: usize,
    ) -> Result<Self> {
        let block_bytes = map.block_bytes_within(element_bytes, src_bytes, dst_bytes)?;
        Ok(Self::Blocks { map, block_bytes })
    }

    pub fn bytes(&self) -> usize {
        match *self {
            Self::Contiguous(bytes) => bytes,
            Self::Blocks { map, block_bytes } => map.len() * block_bytes,
        }
    }

    /// A copy is best cut at multiples of this.
    pub fn unit(&self) -> usize {
        if let Self::Blocks { block_bytes, .. } = *self {
            block_bytes
        } else {
            256
        }
    }

    pub fn scatter(&self) -> Option<Scatter> {
        let Self::Blocks { map, block_bytes } = *self else {
            return None;
        };
        let blocks = map
            .extent(Side::Source)
            .end
            .max(map.extent(Side::Destination).end);
        Some(Scatter {
            block_bytes,
            run_bytes: size_class(self.bytes() / map.runs().len().max(1)),
            fits_kernel: u32::try_from(blocks).is_ok(),
        })
    }

    /// The spans that make up some of the gathered bytes.
    pub fn spans(&self, wanted: Range<usize>) -> impl Iterator<Item = Span> + use<'a> {
        // A contiguous copy is one run of one-byte blocks.
        let (whole, runs, size) = match *self {
            Self::Contiguous(bytes) => (
                Some(Run {
                    from: 0,
                    to: 0,
                    count: bytes,
                    before: 0,
                }),
                &[][..],
                1,
            ),
            Self::Blocks { map, block_bytes } => {
                let is_earlier = |run: &Run| (run.before + run.count) * block_bytes <= wanted.start;
                (
                    None,
                    &map.runs()[map.runs().partition_point(is_earlier)..],
                    block_bytes,
                )
            }
        };
        let Range { start, end } = wanted;
        let runs = whole.into_iter().chain(runs.iter().copied());
        runs.take_while(move |run| run.before * size < end)
            .map(move |run| {
                let gathered = start.max(run.before * size);
                let skipped = gathered - run.before * size;
                let bytes = end.min((run.before + run.count) * size) - gathered;
                Span {
                    src: run.from * size + skipped,
                    dst: run.to * size + skipped,
                    gathered,
                    bytes,
                }
            })
    }
}
