//! Checks a batch's moves against each other, and sorts them into jobs.

use std::ops::Range;
use std::sync::{Arc, Weak};

use foldhash::HashMap;

use super::{BatchCollective, BatchMove};
use crate::api::ferry::both_on_the_host;
use crate::engine::{Engine, Recorded};
use crate::error::{Error, Result};
use crate::layout::{Footprint, Layout};
use crate::memory::Region;
use crate::plan::request::{End, Side};
use crate::submit::{Operands, Part};

/// The kernels' widest access. A move of another length misaligns those after it in a ring.
const WIDEST_ACCESS: usize = 16;

pub(super) struct Checked {
    /// What it was checked with.
    engine: Weak<Engine>,
    buffers: Vec<Identity>,
    /// The indices of the moves that are not empty, job by job.
    order: Vec<usize>,
    /// Each job's part of `order`.
    pub jobs: Vec<Range<usize>>,
    pub recorded: Option<Recorded>,
}

/// A buffer's address, size and kind, and its allocation's id if it is ours.
type Identity = (u64, usize, End, Option<u64>);

fn identity(region: &Region) -> Identity {
    let id = region.allocation.map(|allocation| allocation.id);
    (region.address, region.bytes, region.end, id)
}

impl BatchMove {
    fn layout(&self, regions: &[Region]) -> Result<Layout<'_>> {
        self.selection.layout(
            self.element_bytes,
            regions[self.src].bytes,
            regions[self.dst].bytes,
        )
    }
}

impl BatchCollective {
    /// `None` if it has nothing to do.
    pub fn operands<'a>(&self, regions: &'a [Region<'a>]) -> Result<Option<Operands<'a>>> {
        let at = |indices: &Vec<usize>| indices.iter().map(|&index| &regions[index]).collect();
        self.description
            .operands(at(&self.inputs), self.outputs.as_ref().map(at))
    }

    fn touches(&self, regions: &[Region], index: usize) -> Vec<Touch> {
        let (reads, writes) = match &self.outputs {
            Some(outputs) => (&self.inputs[..], outputs),
            None => (&[][..], &self.inputs),
        };
        let mut touches = Vec::new();
        for (side, buffers) in [(Side::Source, reads), (Side::Destination, writes)] {
            for region in buffers
                .iter()
                .map(|&buffer| &regions[buffer])
                .filter(|region| region.bytes > 0)
            {
                touches.push(Touch {
                    is_on_gpu: true,
                    footprint: region.range().into(),
                    side,
                    what: "collective",
                    index,
                });
            }
        }
        touches
    }
}

impl Checked {
    /// `regions` has one for each of the batch's buffers.
    pub fn new(
        engine: &Arc<Engine>,
        moves: &[BatchMove],
        collectives: &[BatchCollective],
        regions: &[Region],
    ) -> Result<Self> {
        let mut touches = Vec::new();
        for (index, collective) in collectives.iter().enumerate() {
            touches.extend(collective.touches(regions, index));
        }
        let mut job_numbers = HashMap::default();
        let mut sorted = Vec::new();
        for (index, each) in moves.iter().enumerate() {
            let (src, dst) = (&regions[each.src], &regions[each.dst]);
            let layout = each.layout(regions)?;
            if src.end.gpu().or(dst.end.gpu()).is_none() {
                return Err(both_on_the_host());
            } else if layout.bytes() == 0 {
                continue;
            }
            for (side, region) in [(Side::Source, src), (Side::Destination, dst)] {
                let footprint = Footprint::new(layout, 0..layout.bytes(), side, region.address);
                touches.push(Touch {
                    is_on_gpu: region.end.gpu().is_some(),
                    footprint,
                    side,
                    what: "move",
                    index,
                });
            }
            let next = job_numbers.len();
            let job = *job_numbers
                .entry((src.end, dst.end, layout.strided_kind()))
                .or_insert(next);
            sorted.push((job, !layout.bytes().is_multiple_of(WIDEST_ACCESS), index));
        }
        refuse_conflicts(touches)?;

        sorted.sort_unstable();
        let mut jobs: Vec<Range<usize>> = Vec::new();
        for of_one_job in sorted.chunk_by(|a, b| a.0 == b.0) {
            let start = jobs.last().map_or(0, |last| last.end);
            jobs.push(start..start + of_one_job.len());
        }
        Ok(Self {
            engine: Arc::downgrade(engine),
            buffers: regions.iter().map(identity).collect(),
            order: sorted.into_iter().map(|(.., index)| index).collect(),
            jobs,
            recorded: None,
        })
    }

    pub fn holds_for(&self, engine: &Arc<Engine>, regions: &[Region]) -> bool {
        self.engine.as_ptr() == Arc::as_ptr(engine)
            && regions
                .iter()
                .map(identity)
                .eq(self.buffers.iter().copied())
    }

    /// The moves in the order of their jobs, laid end to end.
    pub fn parts<'a>(
        &self,
        moves: &'a [BatchMove],
        regions: &'a [Region<'a>],
    ) -> Result<Vec<Part<'a>>> {
        let mut parts: Vec<Part> = Vec::with_capacity(self.order.len());
        for &index in &self.order {
            let each = &moves[index];
            parts.push(Part {
                src: &regions[each.src],
                dsts: std::slice::from_ref(&regions[each.dst]),
                layout: each.layout(regions)?,
                start: parts.last().map_or(0, Part::end),
            });
        }
        Ok(parts)
    }
}

/// What one move reads or writes.
struct Touch {
    is_on_gpu: bool,
    footprint: Footprint,
    side: Side,
    /// A move or a collective, and its index among those.
    what: &'static str,
    index: usize,
}

/// Goes through the addresses in rising order, so that only moves whose bounds meet are compared.
fn refuse_conflicts(mut touches: Vec<Touch>) -> Result<()> {
    touches.sort_unstable_by_key(|touch| (touch.is_on_gpu, touch.footprint.bounds.start));
    let (mut reads, mut writes): (Vec<&Touch>, Vec<&Touch>) = (Vec::new(), Vec::new());
    for touch in &touches {
        compare(touch, &mut writes)?;
        if touch.side == Side::Destination {
            compare(touch, &mut reads)?;
            writes.push(touch);
        } else {
            reads.push(touch);
        }
    }
    Ok(())
}

/// Also drops those of `earlier` that end before `touch` starts.
fn compare(touch: &Touch, earlier: &mut Vec<&Touch>) -> Result<()> {
    earlier.retain(|other| {
        other.is_on_gpu == touch.is_on_gpu
            && other.footprint.bounds.end > touch.footprint.bounds.start
    });
    let Some(other) = earlier
        .iter()
        .find(|other| other.footprint.overlaps(&touch.footprint))
    else {
        return Ok(());
    };
    let name = |touch: &Touch| match touch.side {
        Side::Source => format!("the source of {} {}", touch.what, touch.index),
        Side::Destination => format!("the destination of {} {}", touch.what, touch.index),
    };
    Err(Error::Overlap {
        what: format!("{} and {}", name(other), name(touch)),
    })
}
