//! Collectives against the bound that their busiest link sets. Each time is of a lone call.

use gpuferry::diagnostics::CollectiveTrial;
use gpuferry::sim::Schedule;
use gpuferry::{Batch, Collective, Ferry, Reduction};

use super::{at_least, seconds};
use crate::support::*;

const OPERATIONS: [&str; 4] = ["all-gather", "all-to-all", "reduce-scatter", "all-reduce"];

fn collective(name: &str) -> Collective<f32> {
    match name {
        "all-gather" => Collective::all_gather(),
        "all-to-all" => Collective::all_to_all(),
        "reduce-scatter" => Collective::reduce_scatter(Reduction::Sum),
        _ => Collective::all_reduce(Reduction::Sum),
    }
}

/// Out of place, for a whole array of `bytes`.
fn time(rig: &Rig, name: &str, gpus: &[usize], bytes: usize) -> f64 {
    let (whole, part) = (bytes / 4, bytes / 4 / gpus.len());
    let (input_len, output_len) = match name {
        "all-gather" => (part, whole),
        "reduce-scatter" => (whole, part),
        _ => (whole, whole),
    };
    let mut batch = Batch::new();
    let mut buffers = |len| -> Vec<_> {
        gpus.iter()
            .map(|&gpu| batch.destination(rig.alloc(gpu, len).unwrap()))
            .collect()
    };
    let (inputs, outputs) = (buffers(input_len), buffers(output_len));
    batch
        .collective(&collective(name), &inputs, &outputs)
        .unwrap();
    let plan = rig.prepare_batch(&mut batch).unwrap().remove(0);
    let mut timed = || seconds(&rig.sim, || vec![rig.run_batch(&mut batch).unwrap()]);
    // Now and then a stream's bookkeeping takes a few calls more, which shows in a short run.
    let time = if bytes <= 4 * MIB {
        timed().min(timed())
    } else {
        timed()
    };
    if std::env::var("SHOW").is_ok() {
        println!(
            "   {name} {bytes} {:.1} us (predicted {:.1?}) {}",
            time * 1e6,
            plan.predicted_time(),
            plan.reason()
        );
    }
    assert!(rig.stats().pinned_bytes <= 256 * MIB);
    time
}

/// The bound grows with the size, so a small trial gives it.
fn bound(rig: &Rig, name: &str, gpus: &[usize], bytes: usize) -> f64 {
    const SMALL: usize = 256 * KIB;
    let measured = CollectiveTrial::new(&collective(name), gpus, SMALL)
        .run(rig)
        .unwrap();
    measured.bound.as_secs_f64() * (bytes / SMALL) as f64
}

fn reach(preset: &str, members: &[&[usize]], sizes: &[usize], target: f64) {
    let rig = Rig::timed(preset);
    for gpus in members {
        for name in OPERATIONS {
            for &bytes in sizes {
                let share = bound(&rig, name, gpus, bytes) / time(&rig, name, gpus, bytes);
                let what = format!(
                    "{preset}: {name} of {} MiB on {gpus:?}, against the bound",
                    bytes / MIB
                );
                at_least(
                    &what,
                    share,
                    if std::env::var("SHOW").is_ok() {
                        0.0
                    } else {
                        target
                    },
                );
                assert!(share < 1.0, "{what}: it is no bound");
            }
        }
    }
}

#[test]
fn the_bound_is_that_of_the_busiest_link() {
    // An uplink that four GPUs share carries 4 buffers up and 7 down. While both directions are busy
    // they do 25.2 and 11.9 GB/s, and the rest goes down at 26.8.
    let both_busy = 4.0 / 25.2e9;
    let by_hand = both_busy + (7.0 - both_busy * 11.9e9) / 26.8e9;
    let all: Vec<usize> = (0..8).collect();
    let found = bound(&Rig::timed(GEFORCE), "all-reduce", &all, GIB) / GIB as f64;
    assert!(
        (0.98..1.0).contains(&(found / by_hand)),
        "{found} against {by_hand}"
    );

    let found = bound(&Rig::timed("hgx-8xh100"), "all-gather", &all, GIB) / GIB as f64;
    assert!((0.97..1.0).contains(&(found / (0.875 / 376e9))), "{found}");
}

#[test]
fn through_the_host_they_reach_the_bound() {
    let members: [&[usize]; 5] = [
        &[0, 1],
        &[0, 7],
        &[0, 1, 2, 3],
        &[0, 1, 4, 5],
        &[0, 1, 2, 3, 4, 5, 6, 7],
    ];
    reach(GEFORCE, &members, &[64 * MIB, 256 * MIB], 0.85);
}

#[test]
fn between_pcie_peers_they_reach_the_bound() {
    reach(
        PCIE_PEERS,
        &[&[0, 1], &[0, 3], &[0, 1, 2, 3]],
        &[64 * MIB, 256 * MIB],
        0.85,
    );
    reach(
        "cloud-4xl4",
        &[&[0, 1], &[0, 1, 2, 3]],
        &[64 * MIB, 256 * MIB],
        0.85,
    );
}

#[test]
fn over_nvlink_they_reach_the_bound() {
    let all = [0, 1, 2, 3, 4, 5, 6, 7];
    reach(NVLINK, &[&all[..2]], &[GIB], 0.7);
    reach("4xa100-mesh", &[&all[..2], &all[..4]], &[GIB], 0.7);
    reach("hgx-8xh100", &[&all[..2], &all[..4], &all], &[GIB], 0.7);
    // It has no target. This only keeps it from getting worse.
    reach("dgx1-v100", &[&all], &[GIB], 0.3);
}

#[test]
fn two_5090s_beat_nccls_published_all_reduce() {
    let rig = Rig::timed(super::model::HOST_A);
    let gbs = (256 * MIB) as f64 / time(&rig, "all-reduce", &[0, 1], 256 * MIB) / 1e9;
    at_least(
        &format!("all-reduce on two RTX 5090s, {gbs:.1} GB/s, against NCCL's published 32.9"),
        gbs / 32.9,
        1.15,
    );
}

#[test]
fn the_cpu_beats_the_bound_for_adding_on_gpus() {
    let all: Vec<usize> = (0..8).collect();
    let on_gpus = bound(&Rig::timed(GEFORCE), "all-reduce", &all, 256 * MIB);
    let rig = Rig::with(
        GEFORCE,
        Schedule::Timed,
        Ferry::builder().cpu_threads(16),
        [],
    );
    let time = time(&rig, "all-reduce", &all, 256 * MIB);
    let what = format!(
        "all-reduce of 256 MiB with 16 threads, {:.1} ms, against the bound for adding on GPUs",
        time * 1e3
    );
    at_least(&what, on_gpus / time, 1.3);
}

#[test]
fn a_small_all_reduce_is_quick() {
    let rig = Rig::timed(GEFORCE);
    for (gpus, most) in [
        (&[0, 1][..], 30.0),
        (&[0, 7], 30.0),
        (&[0, 1, 2, 3], 70.0),
        (&[0, 1, 4, 5], 70.0),
    ] {
        let microseconds = time(&rig, "all-reduce", gpus, 16 * KIB) * 1e6;
        at_least(
            &format!("{most} µs against an all-reduce of 16 KiB on {gpus:?}, {microseconds:.1}"),
            most / microseconds,
            1.0,
        );
    }
}

#[test]
fn a_larger_size_is_never_quicker_and_bandwidth_has_no_dip() {
    let all = [0, 1, 2, 3, 4, 5, 6, 7];
    for (preset, members) in [
        (GEFORCE, 2),
        (GEFORCE, 4),
        (GEFORCE, 8),
        (PCIE_PEERS, 2),
        (PCIE_PEERS, 4),
        ("cloud-4xl4", 4),
        (NVLINK, 2),
        ("4xa100-mesh", 4),
        ("hgx-8xh100", 8),
        ("dgx1-v100", 8),
    ] {
        let rig = Rig::timed(preset);
        for name in OPERATIONS {
            let (mut longest, mut best_rate): (f64, f64) = (0.0, 0.0);
            let (mut worst_time, mut worst_rate): (f64, f64) = (1.0, 1.0);
            // Each power of two, and the size halfway to the next.
            for bytes in (12..=28)
                .flat_map(|power| [2 << power, 3 << power])
                .map(|twice| twice / 2)
                .filter(|&bytes| bytes <= 256 * MIB)
            {
                let time = time(&rig, name, &all[..members], bytes);
                let rate = bytes as f64 / time;
                (longest, best_rate) = (longest.max(time), best_rate.max(rate));
                worst_time = worst_time.min(time / longest);
                worst_rate = worst_rate.min(rate / best_rate);
            }
            let what = format!("{preset}: {name} on {members}, at worst against a smaller size's");
            let s = std::env::var("SHOW").is_ok();
            at_least(
                &format!("{what} time"),
                worst_time,
                if s { 0.0 } else { 1.0 },
            );
            at_least(
                &format!("{what} bandwidth"),
                worst_rate,
                if s { 0.0 } else { 0.9 },
            );
        }
    }
}
