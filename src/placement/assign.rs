//! From workers to GPUs and cores.

use std::sync::Arc;

use super::error::counted;
use super::handover::Inherited;
use super::host::Device;
use super::launcher::GpuBinding;
use super::rank::{MOST_WORKERS, check_workers};
use super::{Budget, Cores, Host, Placement, PlacementError, Policy, Rank, Result, Share, split};
use crate::GpuUuid;

pub(super) fn all(host: &Host, workers: usize, policy: &Policy) -> Result<Vec<Placement>> {
    let gpus = gpus_of_workers(host, workers, policy)?;
    let cores = cores_of_workers(host, &gpus, policy)?;
    let visible = uuids(host);
    let place = |(local, (gpu, cores))| {
        Ok(placement(host, &visible, Rank::new(local).of(workers)?, gpu, policy, cores))
    };
    gpus.into_iter().zip(cores).enumerate().map(place).collect()
}

pub(super) fn one(host: &Host, rank: &Rank, policy: &Policy) -> Result<Placement> {
    let per_gpu = gpu_share(policy)?.per_gpu();
    if let Some(inherited) = &rank.inherited {
        return as_inherited(host, rank, policy, inherited);
    }
    let workers = rank.workers.unwrap_or_else(|| guess_workers(host, rank, policy, per_gpu));
    let gpu_workers = count_gpu_workers(workers, policy)?;
    let needs_gpu = rank.local < gpu_workers;
    let gpus_needed = gpu_workers.div_ceil(per_gpu);
    // A launcher binds real cores, and leaves a simulated machine's undivided.
    let cores_are_its_own = rank.bindings.cores && !host.simulated;

    // Such a worker cannot know its peers' GPUs, so it plans for itself alone.
    if gpus_needed > host.gpus.len() && is_shown_only_its_own(host, rank, gpus_needed) {
        if needs_gpu {
            host.require_a_gpu()?;
        }
        let gpu = host.gpus.first().filter(|_| needs_gpu);
        let cores = match gpu {
            Some(gpu) if !cores_are_its_own => cores_of_seat(host, gpu, policy),
            _ => host.cores.clone(),
        };
        let mut placed = alone(host, rank, gpu, policy, cores)?;
        if needs_gpu && !matches!(rank.bindings.gpus, GpuBinding::PerTask) {
            placed.notes.push(
                "only one GPU is visible, so it is taken to be this worker's own; if every worker was shown the same one, they now share it".into(),
            );
        }
        return Ok(placed);
    }

    let gpus = gpus_of_workers(host, workers, policy)?;
    let gpu = gpus[rank.local];
    if cores_are_its_own {
        return alone(host, rank, gpu, policy, host.cores.clone());
    }
    let cores = cores_of_workers(host, &gpus, policy)?.swap_remove(rank.local);
    Ok(placement(host, &uuids(host), rank.clone(), gpu, policy, cores))
}

/// As many as the host holds, so that every worker guesses the same, and enough to include `rank`.
fn guess_workers(host: &Host, rank: &Rank, policy: &Policy, per_gpu: usize) -> usize {
    let by_gpus = (host.gpus.len() * per_gpu).saturating_add(policy.cpu_workers);
    // Shares of cores are handed out in order of rank, so later workers change nothing.
    let is_enough = policy.cpu_share.is_some() && policy.cpu_workers == 0;
    rank.local.saturating_add(1).max(if is_enough { 0 } else { by_gpus.min(MOST_WORKERS) })
}

/// Whether the launcher divided enough GPUs among the workers, or there really are too few.
fn is_shown_only_its_own(host: &Host, rank: &Rank, gpus_needed: usize) -> bool {
    let was_chosen = host.mask_entries == Some(1);
    let may_be_enough = |count: Option<usize>| count.is_none_or(|count| count >= gpus_needed);
    match (host.gpus.len(), rank.bindings.gpus) {
        (0, _) | (1, GpuBinding::PerTask) => true,
        (1, GpuBinding::Hidden(on_node)) => was_chosen && may_be_enough(on_node),
        (1, GpuBinding::Unsaid) => was_chosen && may_be_enough(host.unmasked_gpus),
        _ => false,
    }
}

/// The part of the nearby cores that goes with `gpu`, when hidden GPUs have workers too.
fn cores_of_seat(host: &Host, gpu: &Device, policy: &Policy) -> Vec<u32> {
    let near = Some(host.cores_near(gpu)).filter(|near| !near.is_empty());
    let part = split::part(near.as_ref().unwrap_or(&host.cores), gpu.seat.0, gpu.seat.1);
    match policy.cpu_share {
        Some(share) if share.times(1) > Share::ONE.times(part.len()) => host.cores.clone(),
        _ => part.to_vec(),
    }
}

fn as_inherited(host: &Host, rank: &Rank, policy: &Policy, from: &Inherited) -> Result<Placement> {
    let find = |uuid: GpuUuid| {
        let found = host.gpus.iter().find(|gpu| gpu.uuid.to_bytes() == uuid.to_bytes());
        found.ok_or_else(|| PlacementError::NoGpu {
            reason: format!(
                "it was given {uuid}, which is not visible here; leave CUDA_VISIBLE_DEVICES as `gpuferry run` set it, or unset GPUFERRY_LAUNCHER to choose afresh"
            ),
        })
    };
    let gpu = from.gpu.map(find).transpose()?;
    let mut cores = host.cores.clone();
    if cores.iter().any(|core| from.cores.contains(core)) {
        cores.retain(|core| from.cores.contains(core));
    }
    // A child may ask for less than it was given, but not for more.
    let gpu_share = policy.gpu_share.into_iter().chain(from.gpu_share).min();
    let policy = Policy { gpu_share, ..policy.clone() };
    if policy.cpu_share.is_some() {
        return alone(host, rank, gpu, &policy, cores);
    }
    Ok(placement(host, &uuids(host), rank.clone(), gpu, &policy, host.core_set(cores)))
}

/// Places a worker whose GPU is settled, and that has `cores` to itself.
fn alone(
    host: &Host,
    rank: &Rank,
    gpu: Option<&Device>,
    policy: &Policy,
    cores: Vec<u32>,
) -> Result<Placement> {
    let mut own = host.clone();
    (own.gpus, own.cores) = (gpu.into_iter().cloned().collect(), cores);
    let cores = cores_of_workers(&own, &[gpu], policy)?.swap_remove(0);
    Ok(placement(host, &uuids(host), rank.clone(), gpu, policy, cores))
}

fn gpu_share(policy: &Policy) -> Result<Share> {
    policy.gpu_share.unwrap_or(Share::ONE).of_one_gpu()
}

fn count_gpu_workers(workers: usize, policy: &Policy) -> Result<usize> {
    check_workers(workers)?;
    workers.checked_sub(policy.cpu_workers).ok_or_else(|| {
        PlacementError::invalid(format!(
            "{} of {} cannot be CPU-only; count the CPU-only ones among the workers",
            policy.cpu_workers,
            counted(workers, "worker")
        ))
    })
}

fn gpus_of_workers<'a>(
    host: &'a Host,
    workers: usize,
    policy: &Policy,
) -> Result<Vec<Option<&'a Device>>> {
    let (share, gpu_workers) = (gpu_share(policy)?, count_gpu_workers(workers, policy)?);
    let per_gpu = share.per_gpu();
    if gpu_workers > per_gpu * host.gpus.len() {
        host.require_a_gpu()?;
        return Err(too_few_gpus(host, gpu_workers, share));
    }
    let gpu_of = |worker| (worker < gpu_workers).then(|| &host.gpus[worker / per_gpu]);
    Ok((0..workers).map(gpu_of).collect())
}

fn too_few_gpus(host: &Host, workers: usize, share: Share) -> PlacementError {
    let (count, per_gpu) = (host.gpus.len(), share.per_gpu());
    let (gpus, room) = (counted(count, "visible GPU"), count * per_gpu);
    let sum = match share {
        Share::ONE => format!("{workers} workers with a GPU each do not fit on {gpus}"),
        _ => format!(
            "{workers} workers at {share} of a GPU ({} in all) do not fit on {gpus}: a GPU holds {per_gpu}, as {} x {share} = {} is over 1, and {count} x {per_gpu} = {room}",
            share.times(workers),
            per_gpu + 1,
            share.times(per_gpu + 1)
        ),
    };
    let remedy = format!(
        "start at most {room}, give each a GPU share of 1/{}, or make {} of them CPU-only",
        workers.div_ceil(count),
        workers - room
    );
    PlacementError::DoesNotFit { reason: [&[sum, remedy], &host.notes[..]].concat().join("; ") }
}

fn cores_of_workers(host: &Host, gpus: &[Option<&Device>], policy: &Policy) -> Result<Vec<Cores>> {
    let Some(share) = policy.cpu_share else {
        return Ok(split::evenly(host, gpus).into_iter().map(|it| host.core_set(it)).collect());
    };
    let (workers, count) = (gpus.len(), host.cores.len());
    if share.times(workers) > Share::ONE.times(count) {
        return Err(PlacementError::DoesNotFit {
            reason: format!(
                "the CPU shares do not fit on {} ({}): {} x {share} = {}; start fewer workers, or give each a CPU share of at most {count}/{workers}",
                counted(count, "core"),
                host.cores(),
                counted(workers, "worker"),
                share.times(workers)
            ),
        });
    }
    // The budget fills the GPUs in the same order, so it knows which cores are near.
    let (mut budget, gpu_share) = (Budget::new(host), gpu_share(policy)?);
    let take =
        |gpu: &Option<&Device>| Ok(budget.take(gpu.and(Some(gpu_share)), share)?.cores().clone());
    gpus.iter().map(take).collect()
}

fn uuids(host: &Host) -> Arc<[GpuUuid]> {
    host.gpus.iter().map(|gpu| gpu.uuid).collect()
}

fn placement(
    host: &Host,
    visible: &Arc<[GpuUuid]>,
    rank: Rank,
    gpu: Option<&Device>,
    policy: &Policy,
    cores: Cores,
) -> Placement {
    // The host's notes are all about GPUs, which a CPU-only worker does not miss.
    let notes =
        gpu.map(|gpu| host.notes.iter().cloned().chain(why_far(host, gpu, &cores)).collect());
    Placement {
        rank,
        gpu: gpu.cloned(),
        gpu_share: gpu.and(policy.gpu_share),
        cores,
        visible: visible.clone(),
        notes: notes.unwrap_or_default(),
    }
}

fn why_far(host: &Host, gpu: &Device, cores: &Cores) -> Option<String> {
    if cores.as_slice().iter().all(|core| gpu.near.contains(core)) {
        return None;
    }
    let near = host.core_set(gpu.near.iter().copied().collect());
    let ordinal = gpu.ordinal;
    Some(if gpu.near.is_empty() {
        format!("the system does not say which cores are near GPU {ordinal}, so any are used")
    } else if host.cores_near(gpu).is_empty() {
        format!("the cores near GPU {ordinal} ({near}) may not be used here, so others are")
    } else {
        format!("too few of the cores near GPU {ordinal} ({near}) are free, so others are used")
    })
}
