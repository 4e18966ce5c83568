//! Divides all of a host's cores among workers that asked for no particular share.

use std::collections::BTreeSet;

use super::Host;
use super::host::Device;

/// Cores, and the workers that divide them.
struct Pool {
    cores: Vec<u32>,
    workers: Vec<usize>,
}

/// Part `index` of `parts` nearly equal ones. With too few cores, neighbours get the same one.
pub(super) fn part(cores: &[u32], index: usize, parts: usize) -> &[u32] {
    let (start, end) = (index * cores.len() / parts, (index + 1) * cores.len() / parts);
    &cores[start..end.max(start + 1)]
}

/// Each worker's cores, given each worker's GPU.
pub(super) fn evenly(host: &Host, gpus: &[Option<&Device>]) -> Vec<Vec<u32>> {
    let near: Vec<Vec<u32>> = host.gpus.iter().map(|gpu| host.cores_near(gpu)).collect();
    let mut pools: Vec<Pool> = Vec::new();
    let mut unattached = Vec::new();
    for (worker, gpu) in gpus.iter().enumerate() {
        let own = gpu.and_then(|gpu| host.gpus.iter().position(|it| it.ordinal == gpu.ordinal));
        match own.map(|own| &near[own]).filter(|cores| !cores.is_empty()) {
            None => unattached.push(worker),
            Some(cores) => match pools.iter_mut().find(|pool| pool.cores == *cores) {
                Some(pool) => pool.workers.push(worker),
                None => pools.push(Pool { cores: cores.clone(), workers: vec![worker] }),
            },
        }
    }

    // Where one GPU's cores include another's, the one with less choice keeps them.
    pools.sort_by_key(|pool| pool.cores.len());
    let mut taken = BTreeSet::new();
    let mut untaken = |cores: &[u32]| -> Vec<u32> {
        cores.iter().copied().filter(|&core| taken.insert(core)).collect()
    };
    for pool in &mut pools {
        let left = untaken(&pool.cores);
        if !left.is_empty() {
            pool.cores = left;
        }
    }
    pools.push(Pool { cores: untaken(&host.cores), workers: Vec::new() });

    for worker in unattached {
        let room = |pool: &Pool, other: &Pool| pool.cores.len() * (other.workers.len() + 1);
        if let Some(roomiest) = pools.iter_mut().max_by(|a, b| room(a, b).cmp(&room(b, a))) {
            roomiest.workers.push(worker);
        }
    }

    let mut cores = vec![Vec::new(); gpus.len()];
    for pool in &pools {
        for (index, &worker) in pool.workers.iter().enumerate() {
            cores[worker] = part(&pool.cores, index, pool.workers.len()).to_vec();
        }
    }
    cores
}
