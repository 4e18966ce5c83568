//! Collectives against the bound that their busiest link sets. Each time is of a lone call.

use gpuferry::diagnostics::CollectiveTrial;
use gpuferry::sim::Schedule;
use gpuferry::{Batch, Collective, Ferry, Reduction};

use super::{at_least, is_thorough, large_sizes, seconds};
use crate::support::*;

const ALL: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];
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
    rig.prepare_batch(&mut batch).unwrap();
    let mut timed = || seconds(&rig.sim, || vec![rig.run_batch(&mut batch).unwrap()]);
    // Now and then a stream's bookkeeping takes a few calls more, which shows in a short run.
    let time = if bytes <= 4 * MIB {
        timed().min(timed())
    } else {
        timed()
    };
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

/// The share of the bound that it reaches at each size.
fn reach(rig: &Rig, preset: &str, name: &str, gpus: &[usize], sizes: &[usize], target: f64) {
    let bound_a_byte = bound(rig, name, gpus, GIB) / GIB as f64;
    for &bytes in sizes {
        let share = bound_a_byte * bytes as f64 / time(rig, name, gpus, bytes);
        let what = format!(
            "{preset}: {name} of {} MiB on {gpus:?}, against the bound",
            bytes / MIB
        );
        at_least(&what, share, target);
        assert!(share < 1.0, "{what}: it is no bound");
    }
}

fn all_reach(preset: &str, members: &[&[usize]], sizes: &[usize], target: f64) {
    let rig = Rig::timed(preset);
    for gpus in members {
        for name in OPERATIONS {
            reach(&rig, preset, name, gpus, sizes, target);
        }
    }
}

#[test]
fn the_bound_is_that_of_the_busiest_link() {
    // An uplink that four GPUs share carries 4 buffers up and 7 down. While both directions are busy
    // they do 25.2 and 11.9 GB/s, and the rest goes down at 26.8.
    let both_busy = 4.0 / 25.2e9;
    let by_hand = both_busy + (7.0 - both_busy * 11.9e9) / 26.8e9;

    let found = bound(&Rig::timed(GEFORCE), "all-reduce", &ALL, GIB) / GIB as f64;
    assert!(
        (0.98..1.0).contains(&(found / by_hand)),
        "{found} against {by_hand}"
    );

    let found = bound(&Rig::timed("hgx-8xh100"), "all-gather", &ALL, GIB) / GIB as f64;
    assert!((0.97..1.0).contains(&(found / (0.875 / 376e9))), "{found}");
}

#[test]
fn through_the_host_they_reach_the_bound() {
    all_reach(
        GEFORCE,
        &[&ALL[..2], &[0, 7], &ALL[..4], &[0, 1, 4, 5], &ALL],
        large_sizes(),
        0.85,
    );
}

#[test]
fn between_pcie_peers_they_reach_the_bound() {
    all_reach("cloud-4xl4", &[&ALL[..2], &ALL[..4]], large_sizes(), 0.85);
    all_reach(PCIE_PEERS, &[&ALL[..2], &[0, 3]], large_sizes(), 0.85);
    let rig = Rig::timed(PCIE_PEERS);
    for name in OPERATIONS {
        // This all-reduce misses the target of 0.85, as docs/performance.md explains. The lower figure
        // only keeps it from getting worse.
        let target = if name == "all-reduce" { 0.75 } else { 0.85 };
        reach(&rig, PCIE_PEERS, name, &ALL[..4], large_sizes(), target);
    }
}

#[test]
fn over_nvlink_they_reach_the_bound() {
    all_reach(NVLINK, &[&ALL[..2]], &[GIB], 0.7);
    all_reach("4xa100-mesh", &[&ALL[..2], &ALL[..4]], &[GIB], 0.7);
    all_reach("hgx-8xh100", &[&ALL[..2], &ALL[..4], &ALL], &[GIB], 0.7);
    if is_thorough() {
        // It has no target.
        all_reach("dgx1-v100", &[&ALL], &[GIB], 0.3);
    }
}

#[test]
fn two_5090s_beat_nccls_published_rates() {
    let rig = Rig::timed(super::model::HOST_A);
    for (name, published) in OPERATIONS.into_iter().zip([26.2, 25.9, 26.3, 32.9]) {
        // Only the all-reduce sends a whole array each way, and only it has a target of its own.
        let (arrays, target) = if name == "all-reduce" {
            (1.0, 1.15)
        } else {
            (0.5, 1.0)
        };
        let gbs = arrays * (256 * MIB) as f64 / time(&rig, name, &[0, 1], 256 * MIB) / 1e9;
        at_least(
            &format!(
                "{name} on two RTX 5090s, {gbs:.1} GB/s, against NCCL's published {published}"
            ),
            gbs / published,
            target,
        );
    }
}

#[test]
fn the_cpu_beats_the_bound_for_adding_on_gpus() {
    let on_gpus = bound(&Rig::timed(GEFORCE), "all-reduce", &ALL, 256 * MIB);
    let rig = Rig::with(
        GEFORCE,
        Schedule::Timed,
        Ferry::builder().cpu_threads(16),
        [],
    );
    let time = time(&rig, "all-reduce", &ALL, 256 * MIB);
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
    let mut settings = vec![(GEFORCE, 2), (GEFORCE, 4), (PCIE_PEERS, 4)];
    let mut sizes: Vec<usize> = (12..=24).map(|power| 1 << power).collect();
    if is_thorough() {
        settings.extend([
            (GEFORCE, 8),
            (PCIE_PEERS, 2),
            ("cloud-4xl4", 4),
            (NVLINK, 2),
            ("4xa100-mesh", 4),
            ("hgx-8xh100", 8),
        ]);
        // Each power of two, and the size halfway to the next.
        sizes = (11..27)
            .flat_map(|power| [2 << power, 3 << power])
            .chain([256 * MIB])
            .collect();
    }
    for (preset, members) in settings {
        let rig = Rig::timed(preset);
        for name in OPERATIONS {
            let (mut longest, mut best_rate): (f64, f64) = (0.0, 0.0);
            let (mut worst_time, mut worst_rate): (f64, f64) = (1.0, 1.0);
            for &bytes in &sizes {
                let time = time(&rig, name, &ALL[..members], bytes);
                let rate = bytes as f64 / time;
                (longest, best_rate) = (longest.max(time), best_rate.max(rate));
                worst_time = worst_time.min(time / longest);
                worst_rate = worst_rate.min(rate / best_rate);
            }
            let what = format!("{preset}: {name} on {members}, at worst against a smaller size's");
            // Equal times differ in the rounding of the clock.
            at_least(&format!("{what} time"), worst_time, 0.9999);
            at_least(&format!("{what} bandwidth"), worst_rate, 0.9);
        }
    }
}
