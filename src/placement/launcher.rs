//! Reads a worker's rank from its launcher's variables.

use super::error::{PlacementError, Result, check_rank};
use super::launcher_table::{JOB_MARKERS, Kind, LAUNCHERS, Launcher, OTHER_RANKS};
use super::slurm;
use super::vars::Vars;

const REMEDY: &str = "set LOCAL_RANK, or give the rank or every rank's host name explicitly";

/// What a launcher says of one worker.
#[derive(Default)]
pub(super) struct Launch {
    pub local: usize,
    pub workers: Option<usize>,
    pub global: Option<usize>,
    pub bindings: Bindings,
    /// What had to be guessed.
    pub note: Option<String>,
}

/// What the launcher has already divided among the workers.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Bindings {
    pub gpus: GpuBinding,
    /// The cpuset is this worker's, not the whole job's.
    pub cores: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) enum GpuBinding {
    /// The launcher says nothing, and NVML sees every GPU that the job has.
    #[default]
    Unknown,
    /// A cgroup may hide other workers' GPUs, even from NVML.
    MayHide { gpus_on_host: Option<usize> },
    /// Each worker has been given its own.
    PerTask,
}

/// `is_confined` is true below a process that was already placed. The outer launchers' ranks have
/// been used then, and using them again would pick another worker's GPU.
pub(super) fn read(vars: &Vars, is_confined: bool) -> Result<Launch> {
    let mut present = LAUNCHERS
        .iter()
        .filter(|launcher| vars.has(launcher.local_rank));
    let Some(first) = present.next() else {
        return without_local_rank(vars);
    };
    let launch = read_launcher(vars, first)?;
    if launch.local > 0 || is_confined {
        return Ok(launch);
    }
    if first.kind == Kind::Slurm {
        check_no_launcher_below_slurm(vars, launch.global)?;
    }
    if launch.workers > Some(1) {
        return Ok(launch);
    }
    // Every worker on the host may be rank 0 to this launcher, so another must tell them apart.
    match present.find(|other| vars.number_if_valid(other.local_rank) > Some(0)) {
        Some(other) => {
            let launch = read_launcher(vars, other)?;
            let note = format!(
                "{} is 0 and {} is {}, so the second is taken as the rank within this host; give the rank explicitly if that is wrong",
                first.local_rank, other.local_rank, launch.local
            );
            Ok(Launch {
                note: Some(note),
                ..launch
            })
        }
        None => Ok(launch),
    }
}

fn read_launcher(vars: &Vars, launcher: &Launcher) -> Result<Launch> {
    let local = vars.number(launcher.local_rank)?.unwrap_or(0);
    let size_name = launcher
        .local_size
        .iter()
        .copied()
        .find(|name| vars.has(name));
    let workers = match (launcher.kind, size_name) {
        (Kind::Slurm, _) => slurm::local_size(vars)?,
        // Flux gives only the job's size, and may spread the tasks unevenly over several hosts.
        (Kind::Flux, _) if vars.get("FLUX_JOB_NNODES") == Some("1") => {
            vars.number(launcher.size)?
        }
        (_, Some(name)) => vars.number(name)?,
        (_, None) => None,
    };
    if let Err(error) = check_rank(local, workers.unwrap_or(local.saturating_add(1))) {
        let names = [launcher.local_rank, size_name.unwrap_or(launcher.size)];
        return Err(PlacementError::invalid(format!(
            "check {}: {error}",
            names.join(" and ")
        )));
    }
    let global = vars.number(launcher.rank)?;
    Ok(Launch {
        local,
        workers,
        global,
        bindings: bindings(vars, launcher.kind),
        note: None,
    })
}

fn bindings(vars: &Vars, kind: Kind) -> Bindings {
    match kind {
        Kind::Slurm => {
            let gpus = if slurm::binds_gpus(vars) {
                GpuBinding::PerTask
            } else {
                GpuBinding::MayHide {
                    gpus_on_host: vars.number_if_valid("SLURM_GPUS_ON_NODE"),
                }
            };
            Bindings {
                gpus,
                cores: slurm::binds_cores(vars),
            }
        }
        // jsrun confines each resource set to its GPUs, and by default binds each task to cores.
        Kind::Jsrun => Bindings {
            gpus: GpuBinding::MayHide { gpus_on_host: None },
            cores: true,
        },
        Kind::OpenMpi => Bindings {
            cores: vars.has("OMPI_MCA_orte_bound_at_launch"),
            ..Bindings::default()
        },
        // Such a launcher's workers all inherit whatever an outer one bound it to.
        Kind::Plain | Kind::Flux => Bindings::default(),
    }
}

fn rank_names() -> impl Iterator<Item = &'static str> {
    LAUNCHERS
        .iter()
        .map(|launcher| launcher.rank)
        .chain(OTHER_RANKS.iter().copied())
}

fn no_local_rank(sign: &str) -> PlacementError {
    PlacementError::invalid(format!(
        "{sign} is set, but nothing gives the rank within this host; {REMEDY}"
    ))
}

/// A batch script is SLURM's task 0, and so is every worker that another launcher starts from it.
fn check_no_launcher_below_slurm(vars: &Vars, slurm_rank: Option<usize>) -> Result<()> {
    for name in rank_names() {
        let rank = vars.number_if_valid(name);
        if rank > Some(0) && rank != slurm_rank {
            return Err(PlacementError::invalid(format!(
                "{name} is not SLURM_PROCID, so another launcher started this process, and nothing gives the rank within this host; {REMEDY}"
            )));
        }
    }
    Ok(())
}

/// The process is the only worker, unless other workers would conclude the same and share its GPU.
fn without_local_rank(vars: &Vars) -> Result<Launch> {
    if let Some(name) = rank_names().find(|name| vars.get(name).is_some_and(|rank| rank != "0")) {
        return Err(no_local_rank(name));
    }
    let mut sizes = Vec::new();
    for launcher in LAUNCHERS {
        sizes.push(launcher.size);
        sizes.extend(launcher.local_size);
    }
    let rank_zero = rank_names().find(|name| vars.has(name));
    let several = sizes
        .iter()
        .copied()
        .find(|name| vars.number_if_valid(name) > Some(1));
    if let (None, Some(name)) = (rank_zero, several) {
        return Err(no_local_rank(name));
    }

    let is_job_of_one = several.is_none() && sizes.iter().any(|name| vars.get(name) == Some("1"));
    let sign = rank_zero.or(JOB_MARKERS.iter().copied().find(|name| vars.has(name)));
    let note = sign.filter(|_| !is_job_of_one).map(|name| {
        format!(
            "{name} is set, but nothing gives the rank within this host, so this is taken to be its only worker; {REMEDY}"
        )
    });
    Ok(Launch {
        workers: Some(1),
        global: Some(0),
        note,
        ..Launch::default()
    })
}

/// Text that changes when another launcher comes between a parent and its child.
pub(super) fn signature(vars: &Vars) -> String {
    // The child may link another release than its parent, so these always come first, in order.
    const IN_EVERY_RELEASE: [&str; 5] = [
        "LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "MPI_LOCALRANKID",
        "MV2_COMM_WORLD_LOCAL_RANK",
        "SLURM_LOCALID",
    ];
    let mut fields = Vec::new();
    let mut added = Vec::new();
    for launcher in LAUNCHERS {
        let rank = vars.get(launcher.local_rank).unwrap_or_default();
        let size = launcher
            .local_size
            .first()
            .and_then(|name| vars.get(name))
            .unwrap_or_default();
        if IN_EVERY_RELEASE.contains(&launcher.local_rank) {
            fields.push(format!("{rank}:{size}"));
        } else if !rank.is_empty() {
            added.push(format!("{}={rank}:{size}", launcher.local_rank));
        }
    }
    fields.extend(added);
    fields.join(":")
}
