//! Groups on one host, against the same work within one process.

use std::time::Duration;

use gpuferry::diagnostics::GroupTimer;
use gpuferry::{Batch, Collective, Ferry, Reduction, Route};

use super::{at_least, is_thorough, large_sizes};
use crate::support::*;

/// A rig for the work within one process, and a group on the same machine. NCCL is left out, since its
/// time between processes is not modelled.
fn group_on(machine: &str, gpus: &[usize]) -> (Rig, GroupTimer) {
    let rig = Rig::timed(machine);
    let members = gpus.iter().map(|&gpu| {
        (
            Ferry::builder()
                .disable(Route::Nccl)
                .simulator(&rig.sim)
                .build()
                .unwrap(),
            gpu,
        )
    });
    let timer = GroupTimer::new(members).unwrap();
    (rig, timer)
}

fn time_warm(rig: &Rig, mut work: impl FnMut()) -> Duration {
    work();
    rig.synchronize().unwrap();
    let started = rig.sim.now();
    work();
    rig.sim.now() - started
}

// A figure under 0.9 for a large message, 0.5 for a small one or 0.8 for an all-reduce misses its
// target, as docs/performance.md explains. It is held only so that it gets no worse.

#[test]
fn a_message_between_processes_is_nearly_as_fast() {
    for (machine, from, to, small_share, large_share) in [
        (GEFORCE, 7, 0, 0.5, 0.9),
        (PCIE_PEERS, 3, 0, 0.45, 0.9),
        (NVLINK, 0, 1, 0.45, 0.9),
        ("4xa100-mesh", 0, 1, 0.45, 0.9),
        ("hgx-8xh100", 0, 1, 0.45, 0.84),
    ] {
        let (rig, mut timer) = group_on(machine, &[from, to]);
        for &bytes in [16 * KIB].iter().chain(large_sizes()) {
            rig.sim.set_moves_bytes(true);
            rig.prepare(from, to, bytes).unwrap();
            rig.sim.set_moves_bytes(false);
            let (src, mut dst) = (
                rig.alloc::<u8>(from, bytes).unwrap(),
                rig.alloc(to, bytes).unwrap(),
            );
            let within = time_warm(&rig, || rig.copy(&src, &mut dst).unwrap().wait().unwrap());
            let between = timer.time_message(0, 1, bytes).unwrap();
            let transport = timer.transport(0, 1, bytes).unwrap();
            let what = format!(
                "{machine}: {} KiB by {transport} in {between:.1?}, against {within:.1?} in one process",
                bytes / KIB
            );
            let least = if bytes < MIB {
                small_share
            } else {
                large_share
            };
            at_least(&what, within.div_duration_f64(between), least);
        }
    }
}

#[test]
fn an_all_reduce_between_processes_is_nearly_as_fast() {
    let all = [0, 1, 2, 3, 4, 5, 6, 7];
    let mut groups = vec![
        (GEFORCE, &[7, 0][..], 0.8),
        (GEFORCE, &[0, 2, 4, 6], 0.8),
        (PCIE_PEERS, &all[..4], 0.8),
        ("cloud-4xl4", &all[..4], 0.8),
        (NVLINK, &all[..2], 0.8),
        ("4xa100-mesh", &all[..4], 0.75),
    ];
    if is_thorough() {
        groups.extend([
            (GEFORCE, &all[..], 0.8),
            ("hgx-8xh100", &all[..2], 0.7),
            ("hgx-8xh100", &all[..], 0.3),
        ]);
    }
    for (machine, gpus, least) in groups {
        let (rig, mut timer) = group_on(machine, gpus);
        // The first reduction probes the kernel, which needs bytes to move.
        timer.time_all_reduce(16 * KIB).unwrap();
        for &bytes in large_sizes() {
            let mut batch = Batch::new();
            let keys: Vec<_> = gpus
                .iter()
                .map(|&gpu| batch.destination(rig.alloc::<f32>(gpu, bytes / 4).unwrap()))
                .collect();
            batch
                .collective(&Collective::all_reduce(Reduction::Sum), &keys, &keys)
                .unwrap();
            rig.sim.set_moves_bytes(true);
            rig.prepare_batch(&mut batch).unwrap();
            rig.sim.set_moves_bytes(false);
            let within = time_warm(&rig, || rig.run_batch(&mut batch).unwrap().wait().unwrap());
            let between = timer.time_all_reduce(bytes).unwrap();
            let what = format!(
                "{machine}: all-reduce of {} MiB by {} processes in {between:.1?}, against {within:.1?} in one",
                bytes / MIB,
                gpus.len()
            );
            at_least(&what, within.div_duration_f64(between), least);
        }
    }
}
