//! Times a peer link against the host's links, which the next route would take.

use std::time::Duration;

use super::state::Router;
use super::verdicts::Failure;
use crate::driver::ContextScope;
use crate::memory::Region;
use crate::plan::speeds::share_kept_through_host;

/// A link loses if it takes this many times as long as its rival, and this much more.
const LOSING_FACTOR: f64 = 1.25;
const LOSING_MARGIN: Duration = Duration::from_micros(5);
/// The host may be late to queue any one copy, so a link must lose this many rounds running.
pub(crate) const ROUNDS: usize = 5;

/// Whether a copy that has `taken` so long is clearly slower than one that takes `other`.
pub(super) fn loses(taken: Duration, other: Duration) -> bool {
    taken > other.mul_f64(LOSING_FACTOR) + LOSING_MARGIN
}

impl Router {
    /// The best time of a peer link that is clearly slower than a staged copy would be, by the GPU's
    /// clock. Each round calls `time_link`, then downloads `src`, and overwrites `dst` by an upload.
    pub(super) fn time_if_host_wins(
        &self,
        scope: &ContextScope,
        [src, dst]: [&Region; 2],
        time_link: impl Fn() -> Result<Duration, Failure>,
    ) -> Result<Option<Duration>, Failure> {
        let Some((from, to)) = src.end.gpu().zip(dst.end.gpu()) else {
            return Ok(None);
        };
        let share = if from == to {
            1.0
        } else {
            share_kept_through_host(&self.topology, from, to)
        };
        let mut best = Duration::MAX;
        for _ in 0..ROUNDS {
            let taken = time_link()?;
            let staging = self.staging(scope, to, self.probe_timeout)?;
            if !loses(taken, staging.time_slower_leg(src, dst)?.div_f64(share)) {
                return Ok(None);
            }
            best = best.min(taken);
        }
        Ok(Some(best))
    }
}
