//! Words in host memory by which a kernel can tell that other work has failed.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

/// A count that GPUs raise whenever some work fails: a rank's kernels, or the launches of one graph. It keeps nothing alive.
#[derive(Clone)]
pub(crate) struct FailureCount {
    address: u64,
    memory: Weak<dyn Send + Sync>,
    /// The failures up to this value are old news.
    seen: u64,
}

#[derive(Clone)]
pub(crate) struct FailureWord {
    /// On the host.
    pub address: u64,
    /// The values that tell of a failure. Zero never does.
    pub failing: RangeInclusive<u64>,
    /// If it is a count: that count, and what keeps it mapped. Any other word is in a ledger.
    pub count: Option<(FailureCount, Arc<dyn Send + Sync>)>,
}

impl FailureCount {
    /// # Safety
    /// `address` is aligned host memory for as long as `memory` lasts.
    pub unsafe fn new(address: u64, memory: Weak<dyn Send + Sync>) -> Self {
        Self {
            address,
            memory,
            seen: 0,
        }
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    fn load(&self) -> u64 {
        let word = std::ptr::with_exposed_provenance_mut(self.address as usize);
        let Some(_held) = self.memory.upgrade() else {
            return self.seen;
        };
        // SAFETY: as was promised to `new`, and the memory is held meanwhile. Anyone may change an atomic.
        unsafe { AtomicU64::from_ptr(word) }.load(Ordering::Acquire)
    }

    pub fn has_grown(&self) -> bool {
        self.load() > self.seen
    }

    /// The same count, for later failures only.
    pub fn as_of_now(&self) -> Self {
        Self {
            seen: self.load(),
            ..self.clone()
        }
    }

    /// `None` once its work is gone.
    pub fn word(&self) -> Option<FailureWord> {
        Some(FailureWord {
            address: self.address,
            failing: self.seen.saturating_add(1)..=u64::MAX,
            count: Some((self.clone(), self.memory.upgrade()?)),
        })
    }
}
