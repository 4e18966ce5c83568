//! The race checker. It works from what the program asked for, with vector clocks, so it finds a
//! missing wait whether or not the work happened to run in a harmful order.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

/// A mistake that the simulated program made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hazard {
    kind: HazardKind,
    bytes: Range<u64>,
    message: String,
}

/// What sort of mistake a [`Hazard`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HazardKind {
    /// Two accesses, one of them a write or a queued free, with nothing to order them.
    Race,
    /// Memory was used after it was freed, or freed while in use.
    UseAfterFree,
    /// A call or a stream waits for something that can never happen.
    Deadlock,
    /// A call broke one of the driver's rules.
    Misuse,
}

impl Hazard {
    pub(crate) fn new(kind: HazardKind, bytes: Range<u64>, message: String) -> Self {
        Self { kind, bytes, message }
    }

    /// What sort of mistake it is.
    pub fn kind(&self) -> HazardKind {
        self.kind
    }

    /// The bytes concerned, from the start of their allocation. Empty if it concerns none.
    pub fn bytes(&self) -> Range<u64> {
        self.bytes.clone()
    }
}

impl fmt::Display for Hazard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// For each stream, how many of its operations are known to come first.
#[derive(Clone, Debug, Default)]
pub(crate) struct Clock(Vec<u64>);

impl Clock {
    pub fn get(&self, stream: usize) -> u64 {
        self.0.get(stream).copied().unwrap_or(0)
    }

    pub fn set(&mut self, stream: usize, count: u64) {
        if self.0.len() <= stream {
            self.0.resize(stream + 1, 0);
        }
        self.0[stream] = count;
    }

    pub fn join(&mut self, other: &Clock) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (mine, theirs) in self.0.iter_mut().zip(&other.0) {
            *mine = (*mine).max(*theirs);
        }
    }
}

/// The `count`th operation of a stream.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    pub stream: usize,
    pub count: u64,
    pub what: &'static str,
}

#[derive(Clone)]
struct Span {
    end: u64,
    write: Option<Access>,
    reads: Vec<Access>,
}

/// The last write to each byte of an allocation, and the reads since.
pub(crate) struct Shadow {
    spans: BTreeMap<u64, Span>,
}

impl Shadow {
    pub fn new(bytes: u64) -> Self {
        Self { spans: BTreeMap::from([(0, Span { end: bytes, write: None, reads: Vec::new() })]) }
    }

    fn split(&mut self, at: u64) {
        if let Some((_, span)) =
            self.spans.range_mut(..at).next_back().filter(|(_, span)| span.end > at)
        {
            let tail = span.clone();
            span.end = at;
            self.spans.insert(at, tail);
        }
    }

    /// Notes an access (`None` for the host's own, which everything later follows), and returns
    /// the first earlier one that conflicts with it and that `clock` does not cover.
    pub fn touch(
        &mut self,
        bytes: Range<u64>,
        write: bool,
        access: Option<Access>,
        clock: &Clock,
    ) -> Option<(Access, Range<u64>)> {
        self.split(bytes.start);
        self.split(bytes.end);
        let unordered = |earlier: &Access| clock.get(earlier.stream) < earlier.count;
        let mut conflict: Option<(Access, Range<u64>)> = None;
        let mut starts = Vec::new();
        for (&start, span) in self.spans.range_mut(bytes.clone()) {
            let reads = span.reads.iter().filter(|_| write);
            match (span.write.iter().chain(reads).find(|earlier| unordered(earlier)), &mut conflict)
            {
                (Some(earlier), None) => conflict = Some((*earlier, start..span.end)),
                (Some(_), Some((_, range))) if range.end == start => range.end = span.end,
                _ => {}
            }
            if write {
                starts.push(start);
            } else {
                span.reads.retain(unordered);
                span.reads.extend(access);
            }
        }
        if write && !bytes.is_empty() {
            for start in starts {
                self.spans.remove(&start);
            }
            self.spans
                .insert(bytes.start, Span { end: bytes.end, write: access, reads: Vec::new() });
        }
        conflict
    }
}
