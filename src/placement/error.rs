//! Why a worker could not be placed, and the checks of its numbers.

pub(super) type Result<T> = std::result::Result<T, PlacementError>;

pub(super) const MOST_WORKERS: usize = 1 << 16;

/// Why a worker could not be placed. The message gives the cause and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's one field is its message")]
pub enum PlacementError {
    /// A share, a count, a rank or a launcher's variable makes no sense.
    #[error("{reason}")]
    #[non_exhaustive]
    Invalid { reason: String },

    /// More was asked for than is free. The message has the sum.
    #[error("{reason}")]
    #[non_exhaustive]
    DoesNotFit { reason: String },

    /// A worker needs a GPU, and cannot see it.
    #[error("no GPU for the worker: {reason}")]
    #[non_exhaustive]
    NoGpu { reason: String },

    /// The system would not tell, or would not set, the cores that a thread runs on.
    #[error("{reason}")]
    #[non_exhaustive]
    Affinity { reason: String },
}

impl PlacementError {
    pub(super) fn invalid(reason: impl Into<String>) -> Self {
        Self::Invalid {
            reason: reason.into(),
        }
    }
}

/// "1 GPU", "2 GPUs".
pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub(super) fn check_workers(workers: usize) -> Result<()> {
    if (1..=MOST_WORKERS).contains(&workers) {
        return Ok(());
    }
    Err(PlacementError::invalid(format!(
        "cannot place {workers} workers on a host; give from 1 to {MOST_WORKERS}"
    )))
}

pub(super) fn check_rank(local: usize, workers: usize) -> Result<()> {
    check_workers(workers)?;
    if local >= workers {
        return Err(PlacementError::invalid(format!(
            "there is no rank {local} among {} on a host; ranks count from 0",
            counted(workers, "worker")
        )));
    }
    Ok(())
}
