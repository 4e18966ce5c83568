//! Lists of scattered blocks.

use std::ops::Range;

use crate::error::{Error, Result};
use crate::plan::request::{Scatter, size_class};

/// Which blocks of a source go to which blocks of a destination, for
/// [`Ferry::copy_blocks`](crate::Ferry::copy_blocks). Make it once, and use it for every layer.
///
/// ```
/// // Blocks of 1,024 elements: 7 to 0, 8 to 1, and 2 to 5. The first two merge into one run.
/// let map = gpuferry::BlockMap::new(1024, [(7, 0), (2, 5), (8, 1)])?;
/// assert_eq!(map.len(), 3);
/// assert!(gpuferry::BlockMap::new(1024, [(7, 0), (2, 0)]).is_err());
/// # Ok::<(), gpuferry::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct BlockMap {
    block_len: usize,
    /// By rising destination.
    runs: Vec<Run>,
    len: usize,
    /// One past the last block that is read, and the same for written.
    extents: (usize, usize),
}

/// Blocks that are neighbours at both ends.
#[derive(Clone, Copy, Debug)]
struct Run {
    from: usize,
    to: usize,
    count: usize,
    /// How many blocks the earlier runs have.
    before: usize,
}

impl BlockMap {
    /// Each move is a source block's number and then a destination block's. Block `n` is the
    /// `block_len` elements from `n * block_len`. A block may be read many times.
    ///
    /// # Errors
    /// [`Error::Overlap`] if a block is written twice, and [`Error::Invalid`] if `block_len` is
    /// zero or a block lies beyond any buffer. Whether they fit the buffers is checked on use.
    pub fn new(block_len: usize, moves: impl IntoIterator<Item = (usize, usize)>) -> Result<Self> {
        if block_len == 0 {
            return Err(Error::invalid(
                "a block has no elements; give a block length of at least 1",
            ));
        }
        let mut runs: Vec<Run> =
            moves.into_iter().map(|(from, to)| Run { from, to, count: 1, before: 0 }).collect();
        runs.sort_unstable_by_key(|run| run.to);
        let (len, mut extents) = (runs.len(), (0, 0));
        for (index, Run { from, to, before, .. }) in runs.iter_mut().enumerate() {
            if (*from)
                .max(*to)
                .checked_add(1)
                .and_then(|blocks| blocks.checked_mul(block_len))
                .is_none()
            {
                return Err(Error::invalid(format!(
                    "the move from block {from} to block {to} lies beyond any buffer; check the block numbers"
                )));
            } else if *to < extents.1 {
                return Err(Error::Overlap { what: format!("two moves to block {to}") });
            }
            (*before, extents) = (index, (extents.0.max(*from + 1), *to + 1));
        }
        runs.dedup_by(|next, run| {
            let are_neighbours = (run.from + run.count, run.to + run.count) == (next.from, next.to);
            run.count += usize::from(are_neighbours);
            are_neighbours
        });
        Ok(Self { block_len, runs, len, extents })
    }

    /// How many blocks it moves.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it moves none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Checks that the blocks lie within buffers of these sizes in bytes.
    pub(crate) fn layout(
        &self,
        element_bytes: usize,
        src_bytes: usize,
        dst_bytes: usize,
    ) -> Result<Layout<'_>> {
        for (extent, bytes) in [(self.extents.0, src_bytes), (self.extents.1, dst_bytes)] {
            if let Some(len) =
                bytes.checked_div(element_bytes).filter(|&len| extent * self.block_len > len)
            {
                return Err(Error::OutOfRange {
                    start: (extent - 1) * self.block_len,
                    end: extent * self.block_len,
                    len,
                });
            }
        }
        Ok(Layout::Blocks { map: self, block_bytes: self.block_len.saturating_mul(element_bytes) })
    }
}

/// Where a copy's bytes lie. They are numbered from zero as if they were gathered in one place,
/// which in a ring they are.
#[derive(Clone, Copy)]
pub(crate) enum Layout<'a> {
    Contiguous(usize),
    Blocks { map: &'a BlockMap, block_bytes: usize },
}

/// Bytes that are contiguous at both ends, by their offsets there and among the gathered bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub src: usize,
    pub dst: usize,
    pub gathered: usize,
    pub bytes: usize,
}

impl Layout<'_> {
    pub fn bytes(&self) -> usize {
        match *self {
            Self::Contiguous(bytes) => bytes,
            Self::Blocks { map, block_bytes } => map.len * block_bytes,
        }
    }

    /// Where a copy is best cut.
    pub fn unit(&self) -> usize {
        if let Self::Blocks { block_bytes, .. } = *self { block_bytes } else { 256 }
    }

    pub fn scatter(&self) -> Option<Scatter> {
        let Self::Blocks { map, block_bytes } = *self else { return None };
        let fits_kernel = u32::try_from(map.extents.0.max(map.extents.1)).is_ok();
        Some(Scatter {
            block_bytes,
            run_bytes: size_class(self.bytes() / map.runs.len().max(1)),
            fits_kernel,
        })
    }

    /// The spans that make up some of the gathered bytes.
    pub fn spans(&self, wanted: Range<usize>) -> impl Iterator<Item = Span> {
        let (whole, runs, size) = match *self {
            Self::Contiguous(bytes) => {
                (Some(Run { from: 0, to: 0, count: bytes, before: 0 }), &[][..], 1)
            }
            Self::Blocks { map, block_bytes } => {
                let first = map
                    .runs
                    .partition_point(|run| (run.before + run.count) * block_bytes <= wanted.start);
                (None, &map.runs[first..], block_bytes)
            }
        };
        whole
            .into_iter()
            .chain(runs.iter().copied())
            .take_while(move |run| run.before * size < wanted.end)
            .map(move |run| {
                let gathered = wanted.start.max(run.before * size);
                let skipped = gathered - run.before * size;
                let bytes = wanted.end.min((run.before + run.count) * size) - gathered;
                Span {
                    src: run.from * size + skipped,
                    dst: run.to * size + skipped,
                    gathered,
                    bytes,
                }
            })
    }

    /// Whether any byte is both read and written, with the ends at these addresses.
    pub fn overlaps(&self, src: u64, dst: u64) -> bool {
        let spans: Vec<Span> = self.spans(0..self.bytes()).collect();
        spans.iter().any(|read| {
            let start = src + read.src as u64;
            let next = spans
                .partition_point(|written| dst + (written.dst + written.bytes) as u64 <= start);
            spans
                .get(next)
                .is_some_and(|written| dst + (written.dst as u64) < start + read.bytes as u64)
        })
    }
}
