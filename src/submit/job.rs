//! What one submission is asked to copy.

use std::ops::Range;
use std::time::Duration;

use super::ordering::Buffers;
use crate::device::{Blockers, Fence, Queue};
use crate::error::Result;
use crate::layout::Layout;
use crate::memory::{CallerStream, Region};
use crate::plan::path::Path;

/// Fills or empties a slot, given where its bytes lie in the whole copy.
pub(crate) type HostSide<'a> = dyn Fn(usize, &Region) -> Result<()> + 'a;

/// Is told of each move, in order to time it.
pub(crate) type Tracer = dyn Fn(Moment) -> Result<()> + Send + Sync;

/// Just before or just after a move is queued.
pub(crate) struct Moment<'a> {
    pub path: &'a Path,
    pub pipeline: usize,
    pub hop: usize,
    pub chunk: usize,
    pub bytes: usize,
    /// The CPU's moves have none.
    pub queue: Option<&'a Queue<'a>>,
    pub is_start: bool,
}

/// One copy, which has been validated and is not empty.
#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    pub src: &'a Region<'a>,
    pub dsts: &'a [Region<'a>],
    pub layout: Layout<'a>,
    /// The caller's streams that it comes after.
    pub streams: &'a [CallerStream],
    /// Whether those streams, and the buffers' own, are made to wait for it.
    pub makes_streams_wait: bool,
    pub timeout: Duration,
    /// For a copy with a pageable end.
    pub host: Option<&'a HostSide<'a>>,
    pub tracer: Option<&'a Tracer>,
    /// If only part of the copy is to be queued now.
    pub window: Option<&'a Window<'a>>,
}

/// Part of a copy that is queued bit by bit. Between two windows the copy holds no ring or stream.
pub(crate) struct Window<'a> {
    /// As offsets into all that the copy moves, with its blocks laid end to end.
    pub bytes: Range<usize>,
    /// The same for every window, so that they all get the same streams and rings.
    pub blockers: Blockers,
    /// Where the caller's streams had got to when the copy began.
    pub after: &'a [Fence],
    /// The window before. This one's fence will stand for that one too.
    pub previous: Option<&'a Fence>,
    /// Whether it may block until a ring is free.
    pub may_wait: bool,
}

impl<'a> Job<'a> {
    pub fn new(
        src: &'a Region<'a>,
        dsts: &'a [Region<'a>],
        layout: Layout<'a>,
        timeout: Duration,
    ) -> Self {
        Self {
            src,
            dsts,
            layout,
            streams: &[],
            makes_streams_wait: true,
            timeout,
            host: None,
            tracer: None,
            window: None,
        }
    }

    /// One of the GPUs at its ends.
    pub fn gpu(&self) -> usize {
        let mut ends = self.dsts.iter().chain([self.src]);
        ends.find_map(|region| region.end.gpu())
            .expect("a copy has a GPU at one end")
    }

    /// The part that is to be queued now. See [`Window::bytes`].
    pub fn bytes(&self) -> Range<usize> {
        self.window
            .map_or(0..self.layout.bytes(), |window| window.bytes.clone())
    }

    pub fn buffers(&self) -> Buffers<'a> {
        Buffers::new(Some(self.src), self.dsts, self.streams).only(self.layout, self.bytes())
    }
}
