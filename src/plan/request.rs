//! What a plan is asked to do. A request is also the key under which its plan is remembered.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

pub(crate) use super::end::{End, Memory};
use super::knowledge::FEWEST_TO_COLLAPSE;
use super::shape::Shape;
use crate::route::{Priority, Route};

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.place().fmt(f)
    }
}

/// One end of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Side {
    Source,
    Destination,
}

/// How a copy's bytes are scattered. Its sizes are size classes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scatter {
    /// The average run of bytes that are neighbours at both ends.
    pub run_bytes: usize,
    pub shape: ScatterShape,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ScatterShape {
    /// Of one buffer at each end.
    Blocks {
        /// Exact.
        block_bytes: usize,
        /// Whether every block's number fits the kernel's 32 bits.
        fits_kernel: bool,
    },
    /// Runs of any size, in any buffers.
    Pieces,
    Strided {
        kind: StridedKind,
        /// The average view, and the average part of one that a single 2D copy can take.
        move_bytes: usize,
        plane_bytes: usize,
        /// What every run is aligned to, up to 4.
        access_bytes: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StridedKind {
    /// The end at which the runs lie end to end, if they do at either.
    pub dense_end: Option<Side>,
    pub pitch: Pitch,
}

/// Whether the driver's 2D copy takes a view's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pitch {
    /// They are reversed, repeated, overlapping or too far apart.
    Unsuitable,
    /// Within one GPU, the driver may refuse a pitch that `cuMemAllocPitch` would not give.
    Unaligned,
    Aligned,
}

impl Scatter {
    pub fn dense_end(&self) -> Option<Side> {
        match self.shape {
            ScatterShape::Strided { kind, .. } => kind.dense_end,
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Request {
    pub src: End,
    pub dsts: SmallVec<[End; 1]>,
    /// A size class.
    pub bytes: usize,
    pub scatter: Option<Scatter>,
    /// For a collective, whose first input is then `src`, and whose GPUs are `dsts`.
    pub collective: Option<Arc<Shape>>,
    /// Whether the copy is to be part of a graph.
    pub is_captured: bool,
    /// Whether the calling thread may block while the CPU reduces.
    pub may_use_the_cpu: bool,
    pub route: Option<Route>,
    pub priority: Priority,
    /// The other GPUs that may carry traffic, in order.
    pub via: Arc<[usize]>,
}

impl Request {
    /// The GPUs at its ends, destinations first.
    pub fn end_gpus(&self) -> impl Iterator<Item = usize> {
        self.dsts
            .iter()
            .chain([&self.src])
            .filter_map(|end| end.gpu())
    }

    /// Whether `gpu` is at an end, or may carry traffic.
    pub fn names(&self, gpu: usize) -> bool {
        self.via.contains(&gpu) || self.end_gpus().any(|end| end == gpu)
    }

    /// Whether it is a collective that would go round peer links which collapse.
    pub fn may_avoid_peers(&self) -> bool {
        let members = self.collective.as_ref().map(|shape| shape.gpus().len());
        self.route.is_none() && members.is_some_and(|members| members >= FEWEST_TO_COLLAPSE)
    }

    pub fn destinations(&self) -> String {
        self.dsts
            .iter()
            .map(End::to_string)
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// The GPUs that may carry traffic and are not ends.
    pub fn relays(&self) -> impl Iterator<Item = usize> {
        let is_end = |gpu| {
            self.dsts
                .iter()
                .chain([&self.src])
                .any(|end| end.gpu() == Some(gpu))
        };
        self.via.iter().copied().filter(move |&gpu| !is_end(gpu))
    }
}

/// Rounds up to one of four sizes an octave, so that a few plans serve every size.
pub(crate) fn size_class(bytes: usize) -> usize {
    let bytes = bytes.max(64);
    bytes
        .checked_next_multiple_of(1 << (bytes.ilog2() - 2))
        .unwrap_or(usize::MAX)
}
