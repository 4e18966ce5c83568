//! What can fail after its work is queued, and then lets the stream go on with wrong bytes.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::communicator::Communicator;
use super::comparisons::{Comparisons, LaunchComparisons};
use super::failure_word::{FailureCount, FailureWord};
use super::rank_status::RankStatus;
use super::reservation::Reservation;
use crate::driver::ContextScope;
use crate::error::{Error, Result};

#[derive(Clone)]
pub(crate) enum Carrier {
    Nccl(Arc<Communicator>),
    /// One rank's kernels.
    Kernels(Arc<RankStatus>),
    /// Any link between GPUs, as far as its checksums tell. The comparison `is_own` if the work itself makes it.
    Links {
        comparisons: Arc<Comparisons>,
        is_own: bool,
    },
    /// The same in the launches of a caller's graph.
    Launches(Arc<LaunchComparisons>),
    /// The launches of graphs whose memory a started receive has reserved.
    Reservation(Arc<Reservation>),
}

/// Those whose failure would make the bytes before a fence wrong. The event alone does not tell.
pub(crate) type Carriers = SmallVec<[Carrier; 1]>;

impl Carrier {
    pub fn of_own_comparison(comparisons: Arc<Comparisons>) -> Self {
        Self::Links {
            comparisons,
            is_own: true,
        }
    }

    /// The same as a carrier of later work, which may be over sooner if it only might read these bytes.
    pub fn passed_on(&self) -> Self {
        let mut carrier = self.clone();
        if let Self::Links { is_own, .. } = &mut carrier {
            *is_own = false;
        }
        carrier
    }

    pub fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Nccl(this), Self::Nccl(that)) => Arc::ptr_eq(this, that),
            (Self::Kernels(this), Self::Kernels(that)) => Arc::ptr_eq(this, that),
            (
                Self::Links {
                    comparisons: this, ..
                },
                Self::Links {
                    comparisons: that, ..
                },
            ) => Arc::ptr_eq(this, that),
            (Self::Launches(this), Self::Launches(that)) => Arc::ptr_eq(this, that),
            (Self::Reservation(this), Self::Reservation(that)) => Arc::ptr_eq(this, that),
            _ => false,
        }
    }

    pub fn add_to(&self, carriers: &mut Carriers) {
        if !carriers.iter().any(|known| known.is_same(self)) {
            carriers.push(self.passed_on());
        }
    }

    /// As far as is known without asking the driver or NCCL.
    pub fn failure(&self) -> Option<&Error> {
        match self {
            Self::Nccl(communicator) => communicator.failure(),
            Self::Kernels(status) => status.failure(),
            Self::Links { comparisons, .. } => comparisons.failure(),
            Self::Launches(comparisons) => comparisons.failure(),
            Self::Reservation(reservation) => reservation.failure(),
        }
    }

    pub fn failure_counts(&self) -> &[FailureCount] {
        match self {
            Self::Nccl(_) | Self::Links { .. } | Self::Reservation(_) => &[],
            Self::Kernels(status) => &status.give_ups,
            Self::Launches(comparisons) => {
                comparisons.count.get().map_or(&[], std::slice::from_ref)
            }
        }
    }

    /// The words by which a kernel can tell of a failure. NCCL has none, but its bytes are compared too.
    pub fn failure_words(&self) -> Vec<FailureWord> {
        match self {
            Self::Links { comparisons, .. } => vec![comparisons.failure_word()],
            _ => Vec::from_iter(self.failure_counts().iter().filter_map(FailureCount::word)),
        }
    }

    /// Whether it can no longer fail, so that later work need not carry it on.
    pub fn is_settled(&self) -> bool {
        match self {
            Self::Nccl(_) | Self::Kernels(_) => false,
            Self::Links { comparisons, .. } => comparisons.have_all_agreed(),
            Self::Launches(comparisons) => comparisons.have_all_agreed(),
            Self::Reservation(reservation) => reservation.has_succeeded(),
        }
    }

    /// Whether only a difference of checksums can make it fail, and none of the instance's comparisons has yet found one.
    pub fn fails_only_after_an_alarm(&self) -> bool {
        match self {
            Self::Nccl(_) | Self::Kernels(_) | Self::Reservation(_) => false,
            Self::Links { comparisons, .. } => !comparisons.has_alarm(),
            Self::Launches(comparisons) => !comparisons.has_alarm(),
        }
    }

    /// For work that `is_over`, or is not. It does not block.
    pub fn check(&self, scope: &ContextScope, is_over: bool) -> Result<()> {
        if let Self::Reservation(reservation) = self
            && is_over
        {
            reservation.poll(scope);
        }
        match self {
            Self::Nccl(communicator) => communicator.check(scope),
            Self::Kernels(status) => status.check(),
            // A comparison tells of a difference before the destinations have been filled.
            _ if !is_over => Ok(()),
            Self::Links {
                comparisons,
                is_own: true,
            } => comparisons.check_made(),
            _ => self.failure().cloned().map_or(Ok(()), Err),
        }
    }

    /// How long its work may wait for another process before it fails by itself, and names that process.
    pub fn patience(&self) -> Duration {
        match self {
            Self::Kernels(status) => status.patience,
            _ => Duration::ZERO,
        }
    }

    /// Starts to end its work, which frees the streams. It does not block.
    pub fn fail(&self, error: &Error) {
        match self {
            Self::Nccl(communicator) => _ = communicator.fail(error.clone()),
            Self::Kernels(status) => status.give_up(error),
            Self::Links { .. } | Self::Launches(_) | Self::Reservation(_) => {}
        }
    }

    /// After a failure, gives NCCL a few seconds to free the streams that the caller's next copy may need.
    pub fn wait_until_ended(&self) {
        if let Self::Nccl(communicator) = self
            && communicator.failure().is_some()
        {
            communicator.wait_until_ended();
        }
    }
}
