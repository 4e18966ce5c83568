//! What has been learned about a machine, and what its user has ruled out.

use foldhash::HashMap;

use super::path::{Method, Path};
use super::profile::Measurements;
use super::request::Request;
use super::{Refusal, Route};
use crate::topology::Topology;

#[derive(Clone, Debug)]
pub(crate) enum Verdict {
    Passed,
    Failed(String),
    /// A timeout or a shortage got in the way, so it may be tried again.
    Unproven(String),
}

#[derive(Clone, Default)]
pub(crate) struct Knowledge {
    pub verdicts: HashMap<Path, Verdict>,
    /// Pairs for which we know peer access to be enabled.
    pub peers: Vec<(usize, usize)>,
    pub disabled: Vec<Route>,
    /// Why NCCL cannot be used.
    pub nccl_failure: Option<String>,
    /// Whether `CUDA_LAUNCH_BLOCKING` is on.
    pub launches_block: bool,
    pub has_batch_copy: bool,
    /// Whether a caller's pool may be opened to peers.
    pub may_grant_pools: bool,
    /// The largest chunk that a host ring takes.
    pub slot_bytes: usize,
    pub measurements: Option<Measurements>,
}

impl Knowledge {
    /// Whether nothing known speaks against `path`.
    pub(super) fn allows(&self, path: &Path, topology: &Topology) -> Result<(), Refusal> {
        let is_peer_hop = |hop| path.pair(hop).is_some() && hop.method == Method::Peer;
        if self.disabled.contains(&Route::Direct) && path.hops.iter().any(is_peer_hop) {
            return Err("it needs peer copies, and `direct` is disabled".into());
        }
        if self.verdicts.values().all(|verdict| matches!(verdict, Verdict::Passed)) {
            return Ok(());
        }
        path.proofs(topology).iter().try_for_each(|proof| match self.verdicts.get(proof) {
            None | Some(Verdict::Passed) => Ok(()),
            Some(Verdict::Failed(reason)) => Err(reason.clone().into()),
            Some(Verdict::Unproven(reason)) => {
                Err(Refusal { reason: reason.clone(), retryable: true })
            }
        })
    }

    pub fn has_passed(&self, path: &Path) -> bool {
        matches!(self.verdicts.get(path), Some(Verdict::Passed))
    }

    pub(super) fn measured_seconds(&self, request: &Request, route: Route) -> Option<f64> {
        self.measurements.as_ref()?.seconds(request, route)
    }
}
