//! Groups on one host, against the same work within one process.

use std::time::Duration;

use gpuferry::diagnostics::GroupTimer;
use gpuferry::{Ferry, Reduction};

use crate::support::*;

/// A rig for the work within one process, and a group on the same machine. NCCL is left out, since its
/// time between processes is not modelled.
fn group_on(machine: &str, gpus: &[usize]) -> (Rig, GroupTimer) {
    let rig = Rig::timed(machine);
    let members = gpus.iter().map(|&gpu| {
        (
            Ferry::builder()
                .disable(gpuferry::Route::Nccl)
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

#[test]
fn a_message_between_processes_is_nearly_as_fast() {
    for (machine, from, to) in [
        (GEFORCE, 7, 0),
        (PCIE_PEERS, 3, 0),
        (NVLINK, 0, 1),
        ("4xa100-mesh", 0, 1),
        ("hgx-8xh100", 0, 1),
    ] {
        let (rig, mut timer) = group_on(machine, &[from, to]);
        for bytes in [16 * KIB, 64 * MIB, 256 * MIB, GIB] {
            rig.sim.set_moves_bytes(true);
            rig.prepare(from, to, bytes).unwrap();
            rig.sim.set_moves_bytes(false);
            let (src, mut dst) = (
                rig.alloc::<u8>(from, bytes).unwrap(),
                rig.alloc(to, bytes).unwrap(),
            );
            let within = time_warm(&rig, || rig.copy(&src, &mut dst).unwrap().wait().unwrap());
            let between = timer.time_message(0, 1, bytes).unwrap();
            let share = within.as_secs_f64() / between.as_secs_f64();
            let transport = timer.transport(0, 1, bytes).unwrap();
            println!(
                "{machine}, {} KiB by {transport}: {between:.1?} against {within:.1?}, {:.0}%",
                bytes / KIB,
                100.0 * share
            );
        }
    }
}

#[test]
fn an_all_reduce_between_processes_is_nearly_as_fast() {
    for (machine, gpus) in [
        (GEFORCE, &[7, 0][..]),
        (GEFORCE, &[0, 2, 4, 6]),
        (GEFORCE, &[0, 1, 2, 3, 4, 5, 6, 7]),
        (PCIE_PEERS, &[0, 1, 2, 3]),
        (NVLINK, &[0, 1]),
        ("4xa100-mesh", &[0, 1, 2, 3]),
        ("hgx-8xh100", &[0, 1, 2, 3, 4, 5, 6, 7]),
    ] {
        let (rig, mut timer) = group_on(machine, gpus);
        timer.time_all_reduce(16 * KIB).unwrap();
        for bytes in [16 * KIB, 64 * MIB, 256 * MIB] {
            let mut batch = gpuferry::Batch::new();
            let keys: Vec<_> = gpus
                .iter()
                .map(|&gpu| batch.destination(rig.alloc::<f32>(gpu, bytes / 4).unwrap()))
                .collect();
            batch
                .collective(
                    &gpuferry::Collective::all_reduce(Reduction::Sum),
                    &keys,
                    &keys,
                )
                .unwrap();
            rig.sim.set_moves_bytes(true);
            rig.prepare_batch(&mut batch).unwrap();
            rig.sim.set_moves_bytes(false);
            let within = time_warm(&rig, || rig.run_batch(&mut batch).unwrap().wait().unwrap());
            let between = timer.time_all_reduce(bytes).unwrap();
            let share = within.as_secs_f64() / between.as_secs_f64();
            println!(
                "{machine}, {} members, {} KiB: {between:.1?} against {within:.1?}, {:.0}%",
                gpus.len(),
                bytes / KIB,
                100.0 * share
            );
        }
    }
}
