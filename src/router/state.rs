//! All that the probes have found, and what finding it takes.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use foldhash::fast::FixedState;

use super::cache::PreparedCache;
use crate::executor::Executor;
use crate::lifetime::Runtime;
use crate::plan::collective::Drafts;
use crate::plan::knowledge::Knowledge;
use crate::plan::path::Path;
use crate::sync::{KeyLocks, LockRank, Mutex, RwLock};
use crate::topology::Topology;

/// When a path that is unproven, or slow, is due to be probed again.
pub(super) struct Retry {
    /// `None` once it has come due. The entry stays, so that the next delay is longer.
    pub due: Option<Duration>,
    pub attempts: u32,
    /// Alive while the probe that timed out is blocked in a driver call.
    pub blocked_probe: Option<std::sync::Weak<()>>,
}

pub(crate) struct Router {
    pub topology: Topology,
    pub(super) knowledge: RwLock<Knowledge>,
    pub(super) drafts: Drafts,
    pub(super) cache: PreparedCache,
    /// The seed is fixed, so that paths which fall due together are probed in the same order in every run.
    pub(super) retries: Mutex<HashMap<Path, Retry, FixedState>>,
    /// In nanoseconds, when the first retry is due. It is `u64::MAX` if there is none.
    pub(super) next_retry: AtomicU64,
    /// The pairs of GPUs, the lower first, that are being probed. A GPU with itself stands for its
    /// own memory and its host link.
    pub(super) pairs: KeyLocks<(usize, usize)>,
    pub probe_timeout: Duration,
    pub(super) probe_nanoseconds: AtomicU64,
    /// Last, since everything above leaves memory for the runtime to free.
    pub executor: Executor,
}

impl Router {
    pub fn new(
        executor: Executor,
        topology: Topology,
        knowledge: Knowledge,
        probe_timeout: Duration,
    ) -> Self {
        Self {
            cache: PreparedCache::new(topology.gpus().len()),
            topology,
            drafts: Drafts::default(),
            knowledge: RwLock::new(LockRank::Knowledge, knowledge),
            retries: Mutex::new(LockRank::Retries, HashMap::default()),
            next_retry: AtomicU64::new(u64::MAX),
            pairs: KeyLocks::new(),
            probe_timeout,
            probe_nanoseconds: AtomicU64::new(0),
            executor,
        }
    }

    pub fn runtime(&self) -> &Arc<Runtime> {
        &self.executor.runtime
    }

    pub fn cpu_threads(&self) -> usize {
        self.knowledge.read().cpu_threads
    }

    pub fn probe_time(&self) -> Duration {
        Duration::from_nanos(self.probe_nanoseconds.load(Ordering::Relaxed))
    }
}
