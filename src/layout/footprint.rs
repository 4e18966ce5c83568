//! The addresses that one end of a copy touches, and whether two such sets meet.

use std::ops::Range;

use super::blocks::{BlockMap, Side};
use super::spans::Layout;

#[derive(Clone)]
pub(crate) struct Footprint {
    /// From the first address to the last. Without `blocks`, all that lies between is touched.
    bounds: Range<u64>,
    blocks: Option<Blocks>,
}

#[derive(Clone)]
struct Blocks {
    map: BlockMap,
    side: Side,
    /// The address of block 0.
    base: u64,
    block_bytes: u64,
    /// Which of the gathered bytes. Toward any other map's blocks, all of them count.
    part: Range<usize>,
}

fn meet<T: Ord>(a: &Range<T>, b: &Range<T>) -> bool {
    a.start < b.end && b.start < a.end
}

fn contains<T: Ord>(outer: &Range<T>, inner: &Range<T>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

impl From<Range<u64>> for Footprint {
    fn from(bounds: Range<u64>) -> Self {
        Self {
            bounds,
            blocks: None,
        }
    }
}

impl Footprint {
    /// Of `part` of the gathered bytes, at the end that starts at `base`.
    pub fn new(layout: Layout, part: Range<usize>, side: Side, base: u64) -> Self {
        let Layout::Blocks { map, block_bytes } = layout else {
            return Self::from(base + part.start as u64..base + part.end as u64);
        };
        // A block may be read many times, so parts of a source are not told apart.
        let part = if side == Side::Source {
            0..layout.bytes()
        } else {
            part
        };
        let blocks = Blocks {
            map: map.clone(),
            side,
            base,
            block_bytes: block_bytes as u64,
            part,
        };
        Self {
            bounds: blocks.addresses(&map.extent(side)),
            blocks: Some(blocks),
        }
    }

    pub fn is_scattered(&self) -> bool {
        self.blocks.is_some()
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        if !meet(&self.bounds, &other.bounds) {
            return false;
        }
        match (&self.blocks, &other.blocks) {
            (None, None) => true,
            (Some(blocks), None) => blocks.meet_any([other.bounds.clone()].into_iter()),
            (None, Some(blocks)) => blocks.meet_any([self.bounds.clone()].into_iter()),
            (Some(a), Some(b)) if a.are_same(b) => meet(&a.part, &b.part),
            (Some(a), Some(b)) => {
                let (few, many) = if a.map.len() <= b.map.len() {
                    (a, b)
                } else {
                    (b, a)
                };
                many.meet_any(
                    few.map
                        .ranges(few.side)
                        .iter()
                        .map(|range| few.addresses(range)),
                )
            }
        }
    }

    /// Whether all of `other` is certain to lie within this.
    pub fn covers(&self, other: &Self) -> bool {
        match (&self.blocks, &other.blocks) {
            (None, _) => contains(&self.bounds, &other.bounds),
            (Some(a), Some(b)) => a.are_same(b) && contains(&a.part, &b.part),
            (Some(_), None) => false,
        }
    }
}

impl Blocks {
    fn addresses(&self, blocks: &Range<usize>) -> Range<u64> {
        let address = |block: usize| self.base + block as u64 * self.block_bytes;
        address(blocks.start)..address(blocks.end)
    }

    fn are_same(&self, other: &Self) -> bool {
        self.map.is_same(&other.map)
            && (self.side, self.base, self.block_bytes)
                == (other.side, other.base, other.block_bytes)
    }

    /// Whether any of these ranges of addresses, which must rise, meets one of the blocks.
    fn meet_any(&self, others: impl Iterator<Item = Range<u64>>) -> bool {
        let mut ours = self.map.ranges(self.side);
        for other in others {
            // The search widens from the front, so two long lists take linear time together.
            let is_earlier = |range: &Range<usize>| self.addresses(range).end <= other.start;
            let mut searched = 1;
            while searched < ours.len() && is_earlier(&ours[searched - 1]) {
                searched *= 2;
            }
            ours = &ours[ours[..searched.min(ours.len())].partition_point(is_earlier)..];
            match ours.first() {
                Some(range) if self.addresses(range).start < other.end => return true,
                Some(_) => {}
                None => break,
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// A footprint, and each address in it.
    fn random_footprint(random: &mut fastrand::Rng) -> (Footprint, BTreeSet<u64>) {
        let base = random.u64(..40);
        if random.u8(..4) == 0 {
            let range = base..base + random.u64(1..30);
            return (range.clone().into(), range.collect());
        }
        let block_bytes = random.usize(1..4);
        let targets: BTreeSet<usize> = (0..random.usize(1..12))
            .map(|_| random.usize(..60))
            .collect();
        let map = BlockMap::new(
            block_bytes,
            targets.iter().map(|&to| (random.usize(..60), to)),
        );
        let layout = Layout::Blocks {
            map: &map.unwrap(),
            block_bytes,
        };
        let side = if random.bool() {
            Side::Source
        } else {
            Side::Destination
        };
        let mut addresses = BTreeSet::new();
        for span in layout.spans(0..layout.bytes()) {
            let start = base
                + if side == Side::Source {
                    span.src
                } else {
                    span.dst
                } as u64;
            addresses.extend(start..start + span.bytes as u64);
        }
        (
            Footprint::new(layout, 0..layout.bytes(), side, base),
            addresses,
        )
    }

    #[test]
    fn footprints_overlap_exactly_when_they_share_an_address() {
        let (mut random, mut overlapping) = (fastrand::Rng::with_seed(3), 0);
        for _ in 0..5000 {
            let (a, in_a) = random_footprint(&mut random);
            let (b, in_b) = random_footprint(&mut random);
            assert_eq!(
                a.overlaps(&b),
                !in_a.is_disjoint(&in_b),
                "{in_a:?} and {in_b:?}"
            );
            assert!(!a.covers(&b) || in_b.is_subset(&in_a));
            overlapping += usize::from(a.overlaps(&b));
        }
        assert!((1000..4000).contains(&overlapping), "{overlapping}");
    }
}
