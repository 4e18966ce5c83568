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
        Self {
            kind,
            bytes,
            message,
        }
    }

    /// What sort of mistake it is.
    ///
    /// ```
    /// # let simulator = gpuferry_sim::Simulator::new(&gpuferry_sim::Machine::preset("1xh100")?);
    /// let is_a_race = |hazard: &gpuferry_sim::Hazard| hazard.kind() == gpuferry_sim::HazardKind::Race;
    /// assert!(!simulator.hazards().iter().any(is_a_race));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn kind(&self) -> HazardKind {
        self.kind
    }

    /// The bytes concerned, from the start of their allocation. Empty if it concerns none.
    ///
    /// ```
    /// # let simulator = gpuferry_sim::Simulator::new(&gpuferry_sim::Machine::preset("1xh100")?);
    /// for hazard in simulator.hazards() {
    ///     println!("{:?}: {hazard}", hazard.bytes());
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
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

    fn covers(&self, access: &Access) -> bool {
        self.get(access.stream) >= access.count
    }

    pub fn join(&mut self, other: &Clock) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (mine, theirs) in self.0.iter_mut().zip(&other.0) {
            *mine = (*mine).max(*theirs);
        }
    }
}

/// The `count`th operation of a stream.
#[derive(Clone, Copy, Debug, PartialEq)]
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
    /// Each stream's latest use that is ordered by counters, which the clocks do not see.
    between_ranks: BTreeMap<usize, Access>,
}

impl Shadow {
    pub fn new(bytes: u64) -> Self {
        Self {
            between_ranks: BTreeMap::new(),
            spans: BTreeMap::from([(
                0,
                Span {
                    end: bytes,
                    write: None,
                    reads: Vec::new(),
                },
            )]),
        }
    }

    pub fn note_in_use(&mut self, access: Access) {
        self.between_ranks.insert(access.stream, access);
    }

    /// One of those uses that the host has not `seen` end.
    pub fn unfinished_use(&self, seen: &Clock) -> Option<Access> {
        self.between_ranks
            .values()
            .copied()
            .find(|access| !seen.covers(access))
    }

    fn split(&mut self, at: u64) {
        if let Some((_, span)) = self
            .spans
            .range_mut(..at)
            .next_back()
            .filter(|(_, span)| span.end > at)
        {
            let tail = span.clone();
            span.end = at;
            self.spans.insert(at, tail);
        }
    }

    /// Notes an access (`None` for the host's own, which everything later follows), and returns
    /// the first earlier one that conflicts with it and that `clock` does not cover. `seen` is what
    /// the host has waited for.
    pub fn touch(
        &mut self,
        bytes: Range<u64>,
        write: bool,
        access: Option<Access>,
        clock: &Clock,
        seen: &Clock,
    ) -> Option<(Access, Range<u64>)> {
        if bytes.is_empty() {
            return None;
        }
        self.split(bytes.start);
        self.split(bytes.end);
        let mut conflict: Option<(Access, Range<u64>)> = None;
        let mut merged = Vec::new();
        let mut last: Option<&mut Span> = None;
        for (&start, span) in self.spans.range_mut(bytes) {
            let reads = span.reads.iter().filter(|_| write);
            let unordered = span
                .write
                .iter()
                .chain(reads)
                .find(|earlier| !clock.covers(earlier));
            match (unordered, &mut conflict) {
                (Some(earlier), None) => conflict = Some((*earlier, start..span.end)),
                (Some(_), Some((_, range))) if range.end == start => range.end = span.end,
                _ => {}
            }
            if write {
                span.write = access;
                span.reads.clear();
            } else {
                // All later work follows what the host has seen, so that can conflict no more.
                span.write = span.write.filter(|earlier| !seen.covers(earlier));
                span.reads.retain(|earlier| !clock.covers(earlier));
                span.reads.extend(access);
            }
            // Alike neighbours merge, or every length that was ever copied would leave a span.
            match &mut last {
                Some(last) if last.write == span.write && last.reads == span.reads => {
                    last.end = span.end;
                    merged.push(start);
                }
                _ => last = Some(span),
            }
        }
        for start in merged {
            self.spans.remove(&start);
        }
        conflict
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_of_ever_more_lengths_leave_few_spans() {
        let lengths = (1..1000).chain((1..1000).rev()).chain([1000]);
        let (mut shadow, mut clock) = (Shadow::new(4096), Clock::default());
        for (count, len) in (1..).zip(lengths) {
            let access = Access {
                stream: 0,
                count,
                what: "a copy",
            };
            let is_write = (1000..1999).contains(&count);
            assert!(
                shadow
                    .touch(0..len, is_write, Some(access), &clock, &clock)
                    .is_none()
            );
            clock.set(0, count);
            assert!(
                is_write || shadow.spans.len() <= 2,
                "{} spans",
                shadow.spans.len()
            );
        }
    }
}
