//! A job's moves without a borrow, for a thread that queues them later.

use std::ops::Range;
use std::sync::Arc;

use crate::device::Fence;
use crate::error::Result;
use crate::layout::OwnedLayout;
use crate::lifetime::{Allocation, Runtime};
use crate::memory::Region;
use crate::submit::{Part, Parts};

/// One end of a move. The transfer keeps foreign memory alive.
struct OwnedRegion {
    allocation: Arc<Allocation>,
    offset: usize,
    bytes: usize,
}

struct OwnedPart {
    src: OwnedRegion,
    dst: OwnedRegion,
    layout: OwnedLayout,
    bytes: Range<usize>,
}

/// Their bytes are numbered from zero.
pub(super) struct OwnedParts(Vec<OwnedPart>);

/// Some of the parts, each with its source and destination.
pub(super) struct Regions<'a>(Vec<(&'a OwnedPart, Region<'a>, [Region<'a>; 1])>);

impl OwnedRegion {
    fn new(runtime: &Arc<Runtime>, region: &Region, gpu: usize) -> Result<Self> {
        let allocation = match region.allocation {
            Some(allocation) => allocation.clone(),
            None => Arc::new(Allocation::borrowed(
                runtime,
                runtime.device(gpu)?,
                region.address,
                region.bytes,
                region.end,
            )),
        };
        let offset = (region.address - allocation.address) as usize;
        Ok(Self {
            allocation,
            offset,
            bytes: region.bytes,
        })
    }

    fn region(&self) -> Region<'_> {
        Region::of(&self.allocation)
            .without_owners_stream()
            .part(self.offset..self.offset + self.bytes)
    }
}

impl OwnedParts {
    /// `gpu` is one of theirs.
    pub fn new(runtime: &Arc<Runtime>, parts: &Parts, gpu: usize) -> Result<Self> {
        let first = parts.first.start;
        let mut owned = Vec::new();
        for part in parts.iter() {
            owned.push(OwnedPart {
                src: OwnedRegion::new(runtime, part.src, gpu)?,
                dst: OwnedRegion::new(runtime, &part.dsts[0], gpu)?,
                layout: part.layout.owned(),
                bytes: part.start - first..part.end() - first,
            });
        }
        Ok(Self(owned))
    }

    /// Of the parts that have some of these bytes.
    pub fn regions_within(&self, bytes: &Range<usize>) -> Regions<'_> {
        let later = &self.0[self.0.partition_point(|part| part.bytes.end <= bytes.start)..];
        let parts = later.iter().take_while(|part| part.bytes.start < bytes.end);
        Regions(
            parts
                .map(|part| (part, part.src.region(), [part.dst.region()]))
                .collect(),
        )
    }

    pub fn destinations_fences(&self) -> impl Iterator<Item = Fence> {
        self.0
            .iter()
            .flat_map(|part| part.dst.allocation.uses.fences())
    }
}

impl Regions<'_> {
    pub fn parts(&self) -> Vec<Part<'_>> {
        let mut parts = Vec::with_capacity(self.0.len());
        for (owned, src, dsts) in &self.0 {
            parts.push(Part {
                src,
                dsts,
                layout: owned.layout.get(),
                start: owned.bytes.start,
            });
        }
        parts
    }
}
