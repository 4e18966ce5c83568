//! The moves of one job. Their bytes are numbered as if they were laid end to end.

use std::ops::Range;

use crate::layout::{CONTIGUOUS_UNIT, Layout, scatter_of_list};
use crate::memory::Region;
use crate::plan::path::Buffer;
use crate::plan::request::{Scatter, Side};

/// One move: a copy, a broadcast, or an entry of a batch. It is not empty.
#[derive(Clone, Copy)]
pub(crate) struct Move<'a> {
    pub src: &'a Region<'a>,
    pub dsts: &'a [Region<'a>],
    pub layout: Layout<'a>,
    /// The number of its first byte.
    pub start: usize,
}

/// At least one move. Each starts where the one before it ends.
#[derive(Clone, Copy)]
pub(crate) struct Moves<'a> {
    pub first: Move<'a>,
    rest: &'a [Move<'a>],
}

impl<'a> Move<'a> {
    /// Its source, or one of its destinations.
    pub fn end_in(&self, buffer: Buffer) -> (Side, &'a Region<'a>) {
        match buffer {
            Buffer::Output(index) => (Side::Destination, &self.dsts[index]),
            _ => (Side::Source, self.src),
        }
    }

    #[inline]
    pub fn end(&self) -> usize {
        self.start + self.layout.bytes()
    }
}

impl<'a> Moves<'a> {
    #[inline]
    pub fn one(src: &'a Region<'a>, dsts: &'a [Region<'a>], layout: Layout<'a>) -> Self {
        Self {
            first: Move {
                src,
                dsts,
                layout,
                start: 0,
            },
            rest: &[],
        }
    }

    pub fn of(moves: &'a [Move<'a>]) -> Self {
        Self {
            first: moves[0],
            rest: &moves[1..],
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Move<'a>> {
        std::iter::once(&self.first).chain(self.rest)
    }

    #[inline]
    pub fn count(&self) -> usize {
        1 + self.rest.len()
    }

    /// The numbers of all their bytes.
    #[inline]
    pub fn bytes(&self) -> Range<usize> {
        self.first.start..self.rest.last().unwrap_or(&self.first).end()
    }

    /// Visits the moves that have some of these bytes, each with those bytes, counted from its own start.
    #[inline]
    pub fn within(&self, bytes: Range<usize>) -> impl Iterator<Item = (&Move<'a>, Range<usize>)> {
        let Range { start, end } = bytes;
        let first = (start < self.first.end()).then_some(&self.first);
        let rest = &self.rest[self.rest.partition_point(|mv| mv.end() <= start)..];
        let moves = first
            .into_iter()
            .chain(rest)
            .take_while(move |mv| mv.start < end);
        moves.map(move |mv| {
            (
                mv,
                start.saturating_sub(mv.start)..end.min(mv.end()) - mv.start,
            )
        })
    }

    /// They are best cut at multiples of this.
    #[inline]
    pub fn unit(&self) -> usize {
        if self.rest.is_empty() {
            self.first.layout.unit()
        } else {
            CONTIGUOUS_UNIT
        }
    }

    /// `None` for one contiguous move.
    #[inline]
    pub fn scatter(&self) -> Option<Scatter> {
        if self.rest.is_empty() {
            self.first.layout.scatter()
        } else {
            Some(scatter_of_list(self.iter().map(|mv| mv.layout)))
        }
    }
}
