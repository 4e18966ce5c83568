//! What each worker asks for.

use super::share::Share;

/// What each worker asks for. By default, a GPU to itself and an even part of the cores near it.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub(super) gpu_share: Option<Share>,
    pub(super) cpu_share: Option<Share>,
    pub(super) cpu_workers: usize,
}

impl Policy {
    /// Lets workers share a GPU, each taking this much of it: at most 1.
    #[must_use]
    pub fn gpu_share(self, share: Share) -> Self {
        Self { gpu_share: Some(share), ..self }
    }

    /// Gives each worker this many cores, and refuses workers that would need more than there are.
    #[must_use]
    pub fn cpu_share(self, share: Share) -> Self {
        Self { cpu_share: Some(share), ..self }
    }

    /// Gives no GPU to the last `count` of the host's workers.
    #[must_use]
    pub fn cpu_workers(self, count: usize) -> Self {
        Self { cpu_workers: count, ..self }
    }
}
