//! What can fail after its work is queued, and then lets the stream go on with wrong bytes.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::communicator::Communicator;
use super::comparisons::Comparisons;
use super::rank_status::RankStatus;
use crate::driver::ContextScope;
use crate::error::{Error, Result};

#[derive(Clone)]
pub(crate) enum Carrier {
    Nccl(Arc<Communicator>),
    /// One rank's kernels.
    Kernels(Arc<RankStatus>),
    /// Any link between GPUs, as far as its checksums tell.
    Links(Arc<Comparisons>),
}

/// Those whose failure would make the bytes before a fence wrong. The event alone does not tell.
pub(crate) type Carriers = SmallVec<[Carrier; 1]>;

impl Carrier {
    pub fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Nccl(this), Self::Nccl(that)) => Arc::ptr_eq(this, that),
            (Self::Kernels(this), Self::Kernels(that)) => Arc::ptr_eq(this, that),
            (Self::Links(this), Self::Links(that)) => Arc::ptr_eq(this, that),
            _ => false,
        }
    }

    pub fn add_to(&self, carriers: &mut Carriers) {
        if !carriers.iter().any(|known| known.is_same(self)) {
            carriers.push(self.clone());
        }
    }

    /// As far as is known without asking the driver or NCCL.
    pub fn failure(&self) -> Option<&Error> {
        match self {
            Self::Nccl(communicator) => communicator.failure(),
            Self::Kernels(status) => status.failure(),
            Self::Links(comparisons) => comparisons.failure(),
        }
    }

    /// Whether it can no longer fail, so that later work need not carry it on.
    pub fn is_settled(&self) -> bool {
        matches!(self, Self::Links(comparisons) if comparisons.have_all_agreed())
    }

    /// It does not block.
    pub fn check(&self, scope: &ContextScope) -> Result<()> {
        match self {
            Self::Nccl(communicator) => communicator.check(scope),
            Self::Kernels(status) => status.check(),
            Self::Links(comparisons) => comparisons.failure().cloned().map_or(Ok(()), Err),
        }
    }

    /// How long its work may wait for another process before it fails by itself, and names that process.
    pub fn patience(&self) -> Duration {
        match self {
            Self::Nccl(_) | Self::Links(_) => Duration::ZERO,
            Self::Kernels(status) => status.patience,
        }
    }

    /// Starts to end its work, which frees the streams. It does not block.
    pub fn fail(&self, error: &Error) {
        match self {
            Self::Nccl(communicator) => _ = communicator.fail(error.clone()),
            Self::Kernels(status) => status.give_up(error),
            Self::Links(_) => {}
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
