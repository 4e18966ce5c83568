//! What launchers put in the environment.

use super::rank::Vars;
use super::{PlacementError, Rank, Result};

/// The names of a launcher's variables.
struct Launcher {
    local: &'static str,
    workers: &'static str,
    global: &'static str,
}

const SLURM: Launcher = Launcher {
    local: "SLURM_LOCALID",
    workers: "SLURM_STEP_TASKS_PER_NODE",
    global: "SLURM_PROCID",
};

/// Innermost first: torchrun is started by MPI or SLURM, and MPI by SLURM, whose variables stay.
const LAUNCHERS: [Launcher; 5] = [
    Launcher { local: "LOCAL_RANK", workers: "LOCAL_WORLD_SIZE", global: "RANK" },
    Launcher {
        local: "OMPI_COMM_WORLD_LOCAL_RANK",
        workers: "OMPI_COMM_WORLD_LOCAL_SIZE",
        global: "OMPI_COMM_WORLD_RANK",
    },
    Launcher { local: "MPI_LOCALRANKID", workers: "MPI_LOCALNRANKS", global: "PMI_RANK" },
    Launcher {
        local: "MV2_COMM_WORLD_LOCAL_RANK",
        workers: "MV2_COMM_WORLD_LOCAL_SIZE",
        global: "MV2_COMM_WORLD_RANK",
    },
    SLURM,
];

/// What the launcher has already divided among the workers.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Bindings {
    pub gpus: GpuBinding,
    /// The cpuset is this worker's, not the whole job's.
    pub cores: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) enum GpuBinding {
    /// The launcher says nothing, and NVML sees what the job has.
    #[default]
    Unsaid,
    /// SLURM may hide other tasks' GPUs even from NVML. It says that the job has so many here.
    Hidden(Option<usize>),
    PerTask,
}

pub(super) fn rank(vars: &Vars) -> Result<Rank> {
    for launcher in &LAUNCHERS {
        let Some(local) = vars.number(launcher.local)? else { continue };
        let (workers, bindings) = if launcher.local == SLURM.local {
            (slurm_workers(vars)?, slurm_bindings(vars))
        } else {
            // torchrun's workers all inherit whatever an outer launcher bound torchrun to.
            let cores = launcher.local.starts_with("OMPI")
                && vars.get("OMPI_MCA_orte_bound_at_launch").is_some();
            (vars.number(launcher.workers)?, Bindings { cores, ..Bindings::default() })
        };
        let rank = Rank { global: vars.number(launcher.global)?, bindings, ..Rank::new(local) };
        let checked = rank.clone().of(workers.unwrap_or(local.saturating_add(1)));
        let checked = checked.map_err(|error| {
            PlacementError::invalid(format!(
                "check {} and {}: {error}",
                launcher.local, launcher.workers
            ))
        })?;
        return Ok(if workers.is_some() { checked } else { rank });
    }
    // Every worker of such a job would take itself for the only one, and so take GPU 0.
    let mut globals = LAUNCHERS.iter().map(|launcher| launcher.global).chain(["PMIX_RANK"]);
    match globals.find(|name| vars.get(name).is_some_and(|rank| rank != "0")) {
        Some(name) => Err(PlacementError::invalid(format!(
            "{name} is set, but nothing gives the rank within this host; set LOCAL_RANK, or give the rank or every rank's host name explicitly"
        ))),
        None => Rank { global: Some(0), ..Rank::new(0) }.of(1),
    }
}

/// Text that changes when another launcher comes between a parent and its child.
pub(super) fn signature(vars: &Vars) -> String {
    let names = LAUNCHERS.iter().flat_map(|launcher| [launcher.local, launcher.workers]);
    let values: Vec<&str> = names.map(|name| vars.get(name).unwrap_or_default()).collect();
    values.join(":")
}

fn slurm_workers(vars: &Vars) -> Result<Option<usize>> {
    let node = vars.number("SLURM_NODEID")?.unwrap_or(0);
    for name in [SLURM.workers, "SLURM_TASKS_PER_NODE"] {
        if let Some(workers) = vars.parse(name, |list| tasks_on_node(list, node))? {
            return Ok(Some(workers));
        }
    }
    vars.number("SLURM_NTASKS_PER_NODE")
}

/// Reads a list such as `4(x2),3`: four tasks on each of two nodes, then three on one.
fn tasks_on_node(list: &str, mut node: usize) -> Option<usize> {
    for entry in list.split(',') {
        let (tasks, nodes) = match entry.split_once("(x") {
            Some((tasks, nodes)) => (tasks, nodes.strip_suffix(')')?.parse().ok()?),
            None => (entry, 1),
        };
        match node.checked_sub(nodes) {
            Some(later) => node = later,
            None => return tasks.parse().ok(),
        }
    }
    None
}

fn slurm_bindings(vars: &Vars) -> Bindings {
    let is_on = |name| vars.get(name).is_some_and(|value| !value.ends_with("none"));
    let binds_gpus = ["SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND"].into_iter().any(is_on)
        || ["SLURM_TRES_PER_TASK", "SLURM_TRES_BIND"]
            .into_iter()
            .any(|name| is_on(name) && vars.get(name).is_some_and(|value| value.contains("gpu")));
    let on_node = vars.number("SLURM_GPUS_ON_NODE").ok().flatten();
    // The list has a mask for each task. They are all the same where tasks are not kept apart.
    let mut masks = vars.get("SLURM_CPU_BIND_LIST").unwrap_or_default().split(',');
    let first = masks.next();
    Bindings {
        gpus: if binds_gpus { GpuBinding::PerTask } else { GpuBinding::Hidden(on_node) },
        cores: masks.any(|mask| Some(mask) != first),
    }
}
