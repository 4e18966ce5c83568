//! What has been learned about a machine, and what its user has ruled out.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};

use super::checking::Checking;
use super::path::{Method, Path, ScatterMethod};
use super::profile::Measurements;
use super::request::Request;
use crate::route::Route;
use crate::topology::Topology;

/// Peer links among fewer GPUs than this are only timed one at a time.
pub(crate) const FEWEST_TO_COLLAPSE: usize = 3;

/// Why a route cannot carry a request.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub reason: String,
    /// A timeout or a shortage got in the way, so it will be tried again.
    pub retryable: bool,
}

impl<T: Into<String>> From<T> for Refusal {
    fn from(reason: T) -> Self {
        Self {
            reason: reason.into(),
            retryable: false,
        }
    }
}

/// A path that delivered the right bytes, at far less than its estimate.
#[derive(Clone, Debug)]
pub(crate) struct Slowness {
    /// In bytes a second, as its probe found.
    pub rate: f64,
    pub warning: String,
}

#[derive(Clone, Default)]
pub(crate) struct Knowledge {
    /// The paths that have passed their probes.
    pub passed: HashSet<Path>,
    /// The paths that have failed theirs, or that could not be probed.
    pub ruled_out: HashMap<Path, Refusal>,
    /// These have passed too.
    pub slow: HashMap<Path, Slowness>,
    /// Sets of GPUs whose peer links lose to the host's when they all run at once.
    pub collapsed: Vec<BTreeSet<usize>>,
    /// Sets of peer links that do not.
    pub sound_together: HashSet<Vec<(usize, usize)>>,
    /// Pairs for which we know peer access to be enabled.
    pub peers: Vec<(usize, usize)>,
    pub disabled: Vec<Route>,
    /// Why NCCL cannot be used.
    pub nccl_failure: Option<String>,
    /// Whether `CUDA_LAUNCH_BLOCKING` is on.
    pub launches_block: bool,
    pub has_batch_copy: bool,
    pub checking: Checking,
    /// Whether a caller's pool may be opened to peers.
    pub may_grant_pools: bool,
    /// The largest chunk that a host ring takes.
    pub slot_bytes: usize,
    /// The most host rings that one collective takes.
    pub collective_host_rings: usize,
    /// How many threads may reduce on the CPU.
    pub cpu_threads: usize,
    pub measurements: Option<Measurements>,
}

impl Knowledge {
    /// Whether nothing known speaks against `path`.
    pub(super) fn allows(&self, path: &Path, topology: &Topology) -> Result<(), Refusal> {
        let is_peer_hop = |hop| path.pair(hop).is_some() && hop.method == Method::Peer;
        if self.disabled.contains(&Route::Direct) && path.hops.iter().any(is_peer_hop) {
            return Err("it needs peer copies, and `direct` is disabled".into());
        }
        if path.is_captured && path.uses_nccl() {
            return Err("NCCL cannot be put in a graph, whose launch could then deadlock; take another route".into());
        }
        if self.ruled_out.is_empty() {
            return Ok(());
        }
        for probe in path.required_probes(topology) {
            if let Some(refusal) = self.ruled_out.get(&probe) {
                return Err(refusal.clone());
            }
        }
        Ok(())
    }

    pub fn has_collapse_among(&self, is_one: impl Fn(usize) -> bool) -> bool {
        let mut sets = self.collapsed.iter();
        sets.any(|gpus| gpus.iter().all(|&gpu| is_one(gpu)))
    }

    /// Whether a request takes peer links only where the host cannot stand in for them.
    pub(super) fn avoids_peers(&self, request: &Request) -> bool {
        self.has_collapse_among(|gpu| request.names(gpu)) && request.may_avoid_peers()
    }

    /// The rate at which a probe found these very hops to be slow.
    pub(super) fn slow_rate(&self, path: &Path) -> Option<f64> {
        if self.slow.is_empty() {
            return None;
        }
        // Only plain copies are timed, and a link that is slow for them is slow for any.
        let plain = Path {
            scatter_method: ScatterMethod::Loop,
            dense_end: None,
            is_captured: false,
            ..path.clone()
        };
        self.slow.get(&plain).map(|slowness| slowness.rate)
    }

    pub(super) fn measured_seconds(&self, request: &Request, route: Route) -> Option<f64> {
        self.measurements.as_ref()?.seconds(request, route)
    }
}
