//! What SLURM says of a task's host, beyond its rank.

use super::error::Result;
use super::vars::Vars;

/// How many tasks run on this host.
pub(super) fn local_size(vars: &Vars) -> Result<Option<usize>> {
    let node = vars.number("SLURM_NODEID")?.unwrap_or(0);
    for name in ["SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"] {
        if let Some(tasks) = vars.parse(name, |list| tasks_on_node(list, node))? {
            return Ok(Some(tasks));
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

/// Whether each task has been given GPUs of its own.
pub(super) fn binds_gpus(vars: &Vars) -> bool {
    let setting = |name| vars.get(name).filter(|value| !value.ends_with("none"));
    let is_about_gpus = |name| setting(name).is_some_and(|value| value.contains("gpu"));
    setting("SLURM_GPUS_PER_TASK").is_some()
        || setting("SLURM_GPU_BIND").is_some()
        || is_about_gpus("SLURM_TRES_PER_TASK")
        || is_about_gpus("SLURM_TRES_BIND")
}

/// Whether each task has been given cores of its own. The list has a mask for each task, and
/// they are all the same if not.
pub(super) fn binds_cores(vars: &Vars) -> bool {
    let mut masks = vars
        .get("SLURM_CPU_BIND_LIST")
        .unwrap_or_default()
        .split(',');
    let first = masks.next();
    masks.any(|mask| Some(mask) != first)
}
