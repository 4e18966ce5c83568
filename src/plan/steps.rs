//! A path cut into chunks: which step is queued when, and what each must wait for.

use std::ops::Range;

use super::Strand;
use super::path::{Method, Path, Stop};

/// The most chunks that a path has under way, and so the most slots that a ring is cut into.
pub(crate) const MOST_SLOTS: usize = 8;
/// A ring always has room for this many chunks.
pub(crate) const FEWEST_SLOTS: usize = 4;

/// One hop's copy of one chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Step {
    pub hop: usize,
    pub chunk: usize,
}

/// The repetition of one path over part of a copy.
#[derive(Clone, Debug)]
pub(crate) struct Timetable {
    bytes: Range<usize>,
    pub chunk: usize,
    pub slots: usize,
}

/// Cuts `total` bytes among the strands, at multiples of `unit`.
pub(crate) fn shares(
    strands: &[Strand],
    total: usize,
    unit: usize,
) -> impl Iterator<Item = Range<usize>> {
    let (mut start, mut fraction) = (0, 0.0);
    strands.iter().enumerate().map(move |(index, strand)| {
        fraction += strand.share;
        let end = if index + 1 == strands.len() {
            total
        } else {
            ((total as f64 * fraction) as usize / unit * unit).clamp(start, total)
        };
        std::mem::replace(&mut start, end)..end
    })
}

impl Timetable {
    /// `room` is the size of the path's smallest ring, which may be less than was planned for.
    pub fn new(
        bytes: Range<usize>,
        planned_chunk: usize,
        room: Option<usize>,
        unit: usize,
    ) -> Self {
        let chunk = room.map_or(planned_chunk, |room| planned_chunk.min(room / FEWEST_SLOTS));
        let chunk = if chunk > unit && chunk < bytes.len() { chunk / unit * unit } else { chunk };
        Self { bytes, chunk, slots: room.map_or(MOST_SLOTS, |room| (room / chunk).min(MOST_SLOTS)) }
    }

    pub fn chunks(&self) -> usize {
        self.bytes.len().div_ceil(self.chunk)
    }

    /// The part of the whole copy that is in this chunk.
    pub fn bytes_of(&self, chunk: usize) -> Range<usize> {
        let start = self.bytes.start + chunk * self.chunk;
        start..self.bytes.end.min(start.saturating_add(self.chunk))
    }

    /// Where in each ring this chunk's slot begins.
    pub fn slot_offset(&self, chunk: usize) -> usize {
        chunk % self.slots * self.chunk
    }

    /// The CPU empties a ring as late as it can, so that the GPU has the other slots to fill.
    fn lag(&self, path: &Path, hop: usize) -> usize {
        let hop = &path.hops[hop];
        if hop.method == Method::Cpu && hop.from != Stop::Source { self.slots - 1 } else { 0 }
    }

    pub fn rounds(&self, path: &Path) -> usize {
        if self.bytes.is_empty() { 0 } else { self.chunks() + self.lag(path, path.hops.len() - 1) }
    }

    /// The steps of one round, in the order to queue them.
    pub fn round(&self, path: &Path, round: usize) -> impl Iterator<Item = Step> {
        let step = move |hop| {
            Some(Step {
                hop,
                chunk: round
                    .checked_sub(self.lag(path, hop))
                    .filter(|&chunk| chunk < self.chunks())?,
            })
        };
        (0..path.hops.len()).filter_map(step)
    }

    /// The steps that must finish before this one starts, besides its own hop's earlier ones:
    /// the one that brings its chunk, and those that last read the slot that it overwrites.
    pub fn waits(&self, path: &Path, step: Step) -> impl Iterator<Item = Step> {
        let this = path.hops[step.hop];
        let evicted =
            step.chunk.checked_sub(self.slots).filter(|_| matches!(this.to, Stop::Ring(_)));
        path.hops.iter().enumerate().filter_map(move |(hop, other)| {
            let chunk = if other.to == this.from {
                Some(step.chunk)
            } else {
                evicted.filter(|_| other.from == this.to)
            };
            Some(Step { hop, chunk: chunk? })
        })
    }

    /// Whether some later step waits for this one.
    pub fn is_awaited(&self, path: &Path, step: Step) -> bool {
        let frees_a_slot = matches!(path.hops[step.hop].from, Stop::Ring(_))
            && step.chunk + self.slots < self.chunks();
        frees_a_slot || !is_leaf(path, step.hop)
    }
}

/// Whether no other hop carries this one's bytes further. When all such have finished, all have.
pub(crate) fn is_leaf(path: &Path, hop: usize) -> bool {
    path.hops.iter().all(|other| other.from != path.hops[hop].to)
}
