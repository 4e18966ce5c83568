//! A host that takes a GPU's writes at full rate only while they hit a cache.

use std::collections::VecDeque;
use std::ops::Range;

/// The addresses that GPUs wrote last, the oldest first.
#[derive(Default)]
pub(crate) struct WriteCache(VecDeque<Range<u64>>);

impl WriteCache {
    /// Notes a write, and says whether all of it was among the last `capacity` bytes written.
    pub fn write(&mut self, written: Range<u64>, capacity: u64) -> bool {
        let mut cached = 0;
        self.0.retain(|earlier| {
            let overlap = earlier
                .end
                .min(written.end)
                .saturating_sub(earlier.start.max(written.start));
            cached += overlap;
            overlap == 0
        });
        let is_hit = cached == written.end - written.start;
        self.0.push_back(written);

        let mut held: u64 = self.0.iter().map(|range| range.end - range.start).sum();
        while held > capacity
            && let Some(oldest) = self.0.pop_front()
        {
            held -= oldest.end - oldest.start;
        }
        is_hit
    }
}
