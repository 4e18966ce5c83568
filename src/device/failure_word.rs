//! A word in host memory by which a kernel can tell that other work has failed.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::rank_status::RankStatus;

#[derive(Clone)]
pub(crate) struct FailureWord {
    /// On the host.
    pub address: u64,
    /// The values that tell of a failure. Zero never does.
    pub failing: RangeInclusive<u64>,
    /// For a word of a rank's status: that status, and what keeps it mapped. Any other word is in a ledger.
    pub rank: Option<(Arc<RankStatus>, Arc<dyn Send + Sync>)>,
}
