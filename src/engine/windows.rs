//! Cuts a long copy into windows, and keeps track of those in flight.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use crate::device::Fence;
use crate::layout::CONTIGUOUS_UNIT;
use crate::routes::Prepared;
use crate::submit::Parts;

/// Enough that the link stays busy while the next is queued.
const MOST_IN_FLIGHT: usize = 3;
/// On a link that is shared, or slower than predicted, windows shrink by up to this factor.
const MOST_SHRINKING: usize = 16;

struct InFlight {
    end: usize,
    fence: Fence,
    queued_at: Duration,
}

pub(super) struct Windows {
    pub total: usize,
    /// The bytes before this offset have been queued, and those before the next have arrived.
    pub queued: usize,
    pub arrived: usize,
    /// It stands for every window so far.
    pub last: Option<Fence>,
    in_flight: VecDeque<InFlight>,
    /// How long one window should take.
    duration: Duration,
    planned_bytes: usize,
    bytes: usize,
    /// Where a window is best cut, from the largest multiple to the smallest.
    units: [usize; 3],
}

impl Windows {
    /// Windows that each take about `duration`, and have no more than `most_bytes`.
    pub fn new(prepared: &Prepared, parts: &Parts, duration: Duration, most_bytes: usize) -> Self {
        let unit = parts.unit();
        let chunk = match &prepared.executable.program.pipelines[..] {
            [only] => (only.chunk_bytes / unit).max(1) * unit,
            _ => unit,
        };
        let bytes = ((prepared.plan.rate() * duration.as_secs_f64()) as usize).min(most_bytes);
        Self {
            total: parts.bytes().len(),
            queued: 0,
            arrived: 0,
            last: None,
            in_flight: VecDeque::new(),
            duration,
            planned_bytes: bytes,
            bytes,
            units: [chunk, unit, CONTIGUOUS_UNIT],
        }
    }

    pub fn are_all_queued(&self) -> bool {
        self.queued == self.total
    }

    pub fn has_room(&self) -> bool {
        self.in_flight.len() < MOST_IN_FLIGHT && !self.are_all_queued()
    }

    /// The size of a window now.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The next bytes to queue: about `bytes` of them.
    pub fn next(&self, bytes: usize) -> Range<usize> {
        if bytes >= self.total - self.queued {
            return self.queued..self.total;
        }
        let unit = self
            .units
            .into_iter()
            .find(|&unit| unit <= bytes)
            .unwrap_or(self.units[2]);
        self.queued..self.total.min(self.queued + (bytes / unit).max(1) * unit)
    }

    /// With no fence, the window is over already.
    pub fn note_queued(&mut self, bytes: Range<usize>, fence: Option<Fence>, now: Duration) {
        self.queued = bytes.end;
        match fence {
            Some(fence) => {
                self.last = Some(fence.clone());
                self.in_flight.push_back(InFlight {
                    end: bytes.end,
                    fence,
                    queued_at: now,
                });
            }
            None => self.arrived = bytes.end,
        }
    }

    pub fn oldest(&self) -> Option<&Fence> {
        self.in_flight.front().map(|window| &window.fence)
    }

    /// Notes that the oldest has arrived, and sizes later windows by how long it took.
    pub fn note_arrived(&mut self, now: Duration) {
        let Some(window) = self.in_flight.pop_front() else {
            return;
        };
        self.arrived = window.end;
        let taken = now.saturating_sub(window.queued_at);
        if taken > self.duration * (MOST_IN_FLIGHT as u32 + 1) {
            self.bytes = (self.bytes / 4 * 3).max(self.planned_bytes / MOST_SHRINKING);
        } else if taken < self.duration * MOST_IN_FLIGHT as u32 {
            self.bytes = (self.bytes + self.bytes / 4).min(self.planned_bytes);
        }
    }
}
