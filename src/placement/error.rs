//! Why a worker could not be placed.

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
        Self::Invalid { reason: reason.into() }
    }
}

/// "1 GPU", "2 GPUs".
pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
