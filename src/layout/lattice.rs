//! Whether two strided sets of addresses meet, without visiting each of their rows.

use std::ops::Range;

use smallvec::SmallVec;

use super::strided::Runs;
use crate::driver::kernel::DIMENSIONS;
use crate::plan::request::Side;

/// Views that interleave in some unusual way are taken to meet after this many comparisons.
const MOST_COMPARISONS: usize = 1 << 24;

/// A run of bytes, repeated over dimensions.
pub(super) struct Lattice {
    start: i128,
    run_bytes: i128,
    /// Each a count and a stride in bytes, by rising stride. No stride is negative or zero.
    dimensions: SmallVec<[(i128, i128); DIMENSIONS]>,
}

/// A lattice, or one step of its outer dimensions.
#[derive(Clone, Copy)]
struct Sublattice<'a> {
    start: i128,
    run_bytes: i128,
    dimensions: &'a [(i128, i128)],
}

impl Lattice {
    /// Of one side of a strided copy, whose buffer starts at `base`.
    pub fn new(runs: &Runs, side: Side, base: u64, element_bytes: usize) -> Self {
        let size = element_bytes as i128;
        let mut dimensions = SmallVec::<[(i128, i128); DIMENSIONS]>::new();
        for dimension in &runs.dimensions {
            let stride = dimension.strides[side as usize].abs() as i128 * size;
            if stride > 0 {
                dimensions.push((dimension.count as i128, stride));
            }
        }
        dimensions.sort_by_key(|&(_, stride)| stride);
        let mut run_bytes = runs.run_len as i128 * size;
        while let Some(&(count, stride)) = dimensions.first()
            && stride <= run_bytes
        {
            run_bytes += (count - 1) * stride;
            dimensions.remove(0);
        }
        let start = i128::from(base) + runs.extents[side as usize].start as i128 * size;
        Self {
            start,
            run_bytes,
            dimensions,
        }
    }

    pub fn of_range(range: &Range<u64>) -> Self {
        Self {
            start: range.start.into(),
            run_bytes: (range.end - range.start).into(),
            dimensions: SmallVec::new(),
        }
    }

    pub fn meets(&self, other: &Self) -> bool {
        let mut comparisons = 0;
        meet(self.whole(), other.whole(), &mut comparisons)
    }

    fn whole(&self) -> Sublattice<'_> {
        Sublattice {
            start: self.start,
            run_bytes: self.run_bytes,
            dimensions: &self.dimensions,
        }
    }
}

impl Sublattice<'_> {
    fn end(&self) -> i128 {
        let reach: i128 = self
            .dimensions
            .iter()
            .map(|(count, stride)| (count - 1) * stride)
            .sum();
        self.start + reach + self.run_bytes
    }

    fn outer_stride(&self) -> i128 {
        self.dimensions.last().map_or(0, |&(_, stride)| stride)
    }
}

fn meet(a: Sublattice, b: Sublattice, comparisons: &mut usize) -> bool {
    *comparisons += 1;
    if a.outer_stride() < b.outer_stride() {
        return meet(b, a, comparisons);
    } else if a.end() <= b.start || b.end() <= a.start {
        return false;
    }
    let Some((&(count, stride), inner)) = a.dimensions.split_last() else {
        return true;
    };
    let step = Sublattice {
        dimensions: inner,
        ..a
    };
    // With equal strides only the difference between the two indices matters, so `b` stands still.
    let (b, lowest) = match b.dimensions.split_last() {
        Some((&(others, theirs), inner)) if theirs == stride => (
            Sublattice {
                dimensions: inner,
                ..b
            },
            1 - others,
        ),
        _ => (b, 0),
    };
    let first = ((b.start - step.end()).div_euclid(stride) + 1).max(lowest);
    let last = (b.end() - 1 - step.start).div_euclid(stride).min(count - 1);
    for index in first..=last {
        let step = Sublattice {
            start: step.start + index * stride,
            ..step
        };
        if *comparisons > MOST_COMPARISONS || meet(step, b, comparisons) {
            return true;
        }
    }
    false
}
