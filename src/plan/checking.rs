//! Which of a plan's bytes are compared by checksum, and how much longer the plan then takes.

use super::Plan;
use super::estimate::HANDOVER_BETWEEN_GPUS;
use super::path::Path;
use super::planner::{Candidate, Planner};
use super::shape::Kind;
use crate::route::Route;

/// From a copy's last byte until its sums have been compared, and the launch that sums its source.
const COPY_SECONDS: f64 = 14e-6;
/// With several destinations, the sums also go from every GPU to every other. Each GPU takes three launches, and their events.
const JOIN_SECONDS: f64 = 16e-6;
const SECONDS_A_GPU: f64 = 9e-6;
/// The host's calls for such a job, which long copies hide and short ones do not. Each GPU waits for every other.
const HOST_SECONDS_A_GPU: f64 = 15e-6;
const HOST_SECONDS_A_PAIR: f64 = 3.5e-6;
/// An all-reduce has its reductions to launch too.
const ALL_REDUCE_FACTOR: f64 = 1.2;

/// Which bytes are compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Checking {
    #[default]
    Off,
    /// Those that leave a GPU and reach one.
    Crossings,
    /// Also those that stay within a GPU, and copies with a host end. Calls then wait, and take another route if they must.
    Everything,
}

impl Planner<'_> {
    /// The comparison runs on the destination's GPU, which may first have to hear from the GPU that made the last copy.
    pub(super) fn with_last_handover(&self, mut candidate: Candidate) -> Candidate {
        let ends_elsewhere = |path: &Path| {
            let last = path.hops.last().map(|hop| hop.by);
            path.src
                .gpu()
                .and(path.dsts[0].gpu())
                .is_some_and(|dst| path.dsts.len() == 1 && last != Some(dst))
        };
        if self.knowledge.checking != Checking::Off
            && candidate
                .shares
                .iter()
                .any(|share| ends_elsewhere(&share.path))
        {
            candidate.seconds += HANDOVER_BETWEEN_GPUS;
        }
        candidate
    }
}

impl Plan {
    /// Whether its bytes are compared by checksum. See [`Builder::verify`](crate::Builder::verify).
    pub fn is_checked(&self) -> bool {
        self.is_checked
    }

    /// How long the GPUs take to move each byte, leaving out the checksums.
    pub(crate) fn unchecked_seconds_a_byte(&self) -> f64 {
        self.unchecked_seconds / self.bytes as f64
    }

    /// No route is spared this, so it changes no choice among them.
    pub(crate) fn checked(mut self, checking: Checking) -> Self {
        let mut gpus = Vec::from_iter(self.paths().flat_map(Path::gpus));
        gpus.sort_unstable();
        gpus.dedup();
        // A route that has been forced may leave a GPU and come back.
        let is_on_gpus = |path: &Path| path.src.gpu().and(path.dsts[0].gpu()).is_some();
        let crosses = gpus.len() > 1 || self.route != Route::Local && self.paths().any(is_on_gpus);
        self.is_checked = match checking {
            Checking::Off => false,
            Checking::Crossings => crosses || self.kernels.is_some(),
            Checking::Everything => true,
        };
        self.unchecked_seconds = self.seconds;
        if self.is_checked && crosses {
            let (shape, count) = (&self.schedules[0].shape, gpus.len() as f64);
            let factor = if shape.kind == Kind::Reduce {
                ALL_REDUCE_FACTOR
            } else {
                1.0
            };
            let on_the_host = factor * count * (HOST_SECONDS_A_GPU + count * HOST_SECONDS_A_PAIR);
            self.seconds = match shape.outputs.len() > 1 {
                true => (self.seconds + count * SECONDS_A_GPU).max(on_the_host) + JOIN_SECONDS,
                false => self.seconds + COPY_SECONDS,
            };
        }
        self
    }
}
