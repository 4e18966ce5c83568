//! How a placement passes from a process to its child.

use super::rank::Vars;
use super::{Placement, PlacementError, Rank, Result, Share, launcher};
use crate::GpuUuid;
use crate::topology::sysfs::parse_cpu_list;

const GPU: &str = "GPUFERRY_GPU";
const ORDINAL: &str = "GPUFERRY_ORDINAL";
const GPU_SHARE: &str = "GPUFERRY_GPU_SHARE";
const CPUS: &str = "GPUFERRY_CPUS";
const LOCAL_RANK: &str = "GPUFERRY_LOCAL_RANK";
const WORKERS: &str = "GPUFERRY_WORKERS";
const GLOBAL_RANK: &str = "GPUFERRY_GLOBAL_RANK";
const SIGNATURE: &str = "GPUFERRY_LAUNCHER";

/// Which of its parent's GPUs a child sees. A CPU-only worker's child sees none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Visibility {
    /// All of them, rotated so that its own is device 0.
    #[default]
    OwnFirst,
    /// Only its own, as device 0. It cannot reach its peers directly.
    OwnOnly,
    /// All of them, with the numbers that they have in the parent.
    KeepOrder,
}

/// What a parent chose.
#[derive(Clone, Debug)]
pub(super) struct Inherited {
    pub gpu: Option<GpuUuid>,
    pub gpu_share: Option<Share>,
    pub cores: Vec<u32>,
}

impl Placement {
    /// The variables to add to a child's environment so that it becomes this worker.
    ///
    /// `CUDA_VISIBLE_DEVICES` lists UUIDs, all of them visible here. `GPUFERRY_ORDINAL` is the
    /// number that the worker's GPU has in the child. The rest let [`Placement::from_env`] give
    /// the child this GPU, share and cores, unless another launcher comes between.
    pub fn child_env(&self, visibility: Visibility) -> Vec<(String, String)> {
        let (shown, ordinal) = match (self.cuda_ordinal(), visibility) {
            (None, _) => (Vec::new(), None),
            (Some(own), Visibility::OwnFirst) => {
                ([&self.visible[own..], &self.visible[..own]].concat(), Some(0))
            }
            (Some(own), Visibility::OwnOnly) => (vec![self.visible[own]], Some(0)),
            (Some(own), Visibility::KeepOrder) => (self.visible.to_vec(), Some(own)),
        };
        let mask: Vec<String> = shown.iter().map(GpuUuid::to_string).collect();
        // Even with an explicit rank, the child inherits whatever a launcher set here.
        let signature = (self.rank.signature.clone())
            .unwrap_or_else(|| launcher::signature(&Vars::of_this_process()));
        // What does not apply is emptied, to cover a value from a grandparent.
        [
            ("CUDA_VISIBLE_DEVICES", Some(mask.join(","))),
            (GPU, self.uuid().map(|uuid| uuid.to_string())),
            (ORDINAL, ordinal.map(|ordinal| ordinal.to_string())),
            (GPU_SHARE, self.gpu_share.map(Share::to_exact_string)),
            (CPUS, Some(self.cores.to_string())),
            (LOCAL_RANK, Some(self.rank.local.to_string())),
            (WORKERS, self.rank.workers.map(|workers| workers.to_string())),
            (GLOBAL_RANK, self.rank.global.map(|rank| rank.to_string())),
            (SIGNATURE, Some(signature)),
        ]
        .map(|(name, value)| (name.into(), value.unwrap_or_default()))
        .into()
    }
}

impl Rank {
    /// `None` unless this process is the very worker that a parent placed.
    pub(super) fn inherit(vars: &Vars) -> Result<Option<Self>> {
        if vars.get(SIGNATURE) != Some(&launcher::signature(vars)) {
            return Ok(None);
        }
        let (local, cores) = (vars.number(LOCAL_RANK)?.zip(vars.parse(CPUS, parse_cpu_list)?))
            .ok_or_else(|| {
                PlacementError::invalid(format!(
                    "{SIGNATURE} is set without {LOCAL_RANK} and {CPUS}; pass on every GPUFERRY_ variable, or none"
                ))
            })?;
        let inherited = Inherited {
            gpu: vars.parse(GPU, GpuUuid::parse)?,
            gpu_share: vars.parse(GPU_SHARE, |text| text.parse().ok())?,
            cores,
        };
        let rank = Self {
            global: vars.number(GLOBAL_RANK)?,
            inherited: Some(inherited),
            ..Self::new(local)
        };
        match vars.number(WORKERS)? {
            Some(workers) => rank.of(workers).map(Some),
            None => Ok(Some(rank)),
        }
    }
}
