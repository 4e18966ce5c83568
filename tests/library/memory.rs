//! Dropped memory stays bounded under load, and so do streams and caches.

use std::time::Duration;

use gpuferry::sim::{Fault, Schedule, Target};
use gpuferry::{DeviceBuffer, Error, Route};

use crate::support::*;

/// Calls `step` while a copy from GPU 0 to GPU 1 is always in flight.
fn under_load(rig: &Rig, steps: usize, mut step: impl FnMut(usize)) {
    let (src, mut dst) = (
        rig.alloc::<u8>(0, MIB).unwrap(),
        rig.alloc::<u8>(1, MIB).unwrap(),
    );
    rig.prepare(0, 1, MIB).unwrap();
    rig.sim.set_moves_bytes(false);
    for target in [Target::Host, Target::Direct] {
        rig.sim
            .inject(Fault::delay(target, Duration::from_millis(50)).on(0));
    }
    let mut last = rig.copy(&src, &mut dst).unwrap();
    for index in 0..steps {
        std::mem::replace(&mut last, rig.copy(&src, &mut dst).unwrap())
            .wait()
            .unwrap();
        step(index);
    }
}

fn hang_between_0_and_1(rig: &Rig) -> impl Sized + use<> {
    let (src, mut dst) = (
        rig.alloc::<u8>(0, KIB).unwrap(),
        rig.alloc::<u8>(1, KIB).unwrap(),
    );
    rig.prepare(0, 1, KIB).unwrap();
    for target in [Target::Host, Target::Direct] {
        rig.sim.inject(Fault::hang(target).on(0));
    }
    assert!(matches!(
        rig.copy(&src, &mut dst).unwrap().wait(),
        Err(Error::Timeout { .. })
    ));
    (src, dst)
}

#[test]
fn dropped_device_memory_stays_bounded_while_other_gpus_are_busy() {
    // On the second, a free on GPU 5 waits for its peer, GPU 0.
    for (preset, most) in [(GEFORCE, 300 * MIB), ("hgx-8xh100", 700 * MIB)] {
        let rig = Rig::timed(preset);
        checked_copy(&rig, 5, 0, KIB).unwrap();
        let mut peak = 0;
        under_load(&rig, 200, |step| {
            drop(rig.alloc::<u8>(5, MIB * (1 + step * 37 % 200)).unwrap());
            peak = peak.max(rig.sim.usage().device_bytes as usize);
        });
        assert!(peak < most, "{preset}: {} MiB", peak / MIB);
        rig.synchronize().unwrap();
        assert_is_with_ledgers(rig.sim.usage().device_bytes, 0);
    }
}

#[test]
fn dropped_pinned_memory_is_reused_zeroed_and_stays_bounded() {
    let rig = Rig::timed(GEFORCE);
    let mut peak = 0;
    under_load(&rig, 60, |step| {
        drop(
            rig.alloc_pinned::<u8>(5, MIB * (1 + step * 37 % 120))
                .unwrap(),
        );
        peak = peak.max(rig.sim.usage().pinned_bytes as usize);
    });
    assert!(peak < 450 * MIB, "{} MiB", peak / MIB);
    rig.synchronize().unwrap();
    assert_is_with_ledgers(rig.sim.usage().pinned_bytes, rig.stats().pinned_bytes);

    let mut first = rig.alloc_pinned::<u8>(5, MIB).unwrap();
    first.as_mut_slice().unwrap().copy_from_slice(&random(MIB));
    let address = first.as_slice().unwrap().as_ptr();
    drop(first);
    let second = rig.alloc_pinned::<u8>(5, MIB - 9).unwrap();
    assert_eq!(second.as_slice().unwrap().as_ptr(), address);
    assert!(second.as_slice().unwrap().iter().all(|&byte| byte == 0));
}

#[test]
fn a_hang_costs_only_the_gpus_that_it_involves() {
    let rig = Rig::timed(GEFORCE);
    let _hung = hang_between_0_and_1(&rig);
    let before = rig.sim.now();
    drop(rig.alloc::<u8>(5, 16 * GIB).unwrap());
    for gib in [9, 10, 11] {
        rig.alloc::<u8>(5, gib * GIB).unwrap();
    }
    assert!(rig.sim.now() - before < Duration::from_secs(1));
    assert!(matches!(rig.synchronize(), Err(Error::Timeout { .. })));
    assert!(rig.sim.usage().device_bytes < MIB as u64);
    rig.sim.repair();
}

#[test]
fn memory_that_a_peers_hang_keeps_from_being_freed_is_cut_up_and_reused() {
    let rig = Rig::timed("hgx-8xh100");
    checked_copy(&rig, 5, 0, KIB).unwrap();
    let _hung = hang_between_0_and_1(&rig);
    drop(rig.alloc::<u8>(5, 70 * GIB).unwrap());
    let mut parts: Vec<DeviceBuffer<u8>> = (0..3)
        .map(|_| rig.alloc(5, 20 * GIB + 1).unwrap())
        .collect();
    let sent = [(); 3].map(|()| random(KIB));
    for (part, sent) in parts.iter_mut().zip(&sent) {
        rig.upload(sent, &mut part.view_mut(20 * GIB + 1 - KIB..).unwrap())
            .unwrap();
    }
    for (part, sent) in parts.iter().zip(&sent) {
        assert_eq!(rig.to_vec(&part.view(..KIB).unwrap()).unwrap(), [0; KIB]);
        assert_eq!(
            &rig.to_vec(&part.view(20 * GIB + 1 - KIB..).unwrap())
                .unwrap(),
            sent
        );
    }
    drop(parts);
    drop(rig.alloc::<u8>(5, 69 * GIB).unwrap());

    // No pinned memory can be freed either, so ever larger buffers must not each take more.
    for step in 0..300 {
        drop(
            rig.alloc_pinned::<u8>(5, 16 * MIB + step * 16 * KIB)
                .unwrap(),
        );
    }
    assert!(rig.sim.usage().pinned_bytes < 400 * MIB as u64);
    rig.sim.repair();
    rig.synchronize().unwrap();
    assert_is_with_ledgers(rig.sim.usage().device_bytes, 2 * KIB);
}

#[test]
fn no_gpu_gets_more_than_eight_streams() {
    for preset in [GEFORCE, "dual-socket-8x5090", "hgx-8xh100"] {
        let rig = Rig::new(preset);
        let mut arrivals = Vec::new();
        for (from, to) in (0..64).map(|pair| (pair / 8, pair % 8)) {
            let ferry = if to == 3 {
                rig.with_route(Route::Nccl)
            } else {
                rig.clone()
            };
            for len in [KIB, MIB + KIB] {
                ferry.prepare(from, to, len).unwrap();
                arrivals.push((
                    ferry.clone(),
                    filled(&rig, from, len),
                    rig.alloc::<u8>(to, len).unwrap(),
                ));
            }
        }
        for (ferry, (src, _), dst) in &mut arrivals {
            ferry.copy(src, dst).unwrap();
        }
        let most = rig.sim.usage().streams_by_gpu.into_iter().max().unwrap();
        assert!((5..=8).contains(&most), "{preset}: {most}");
        for (_, (_, sent), dst) in &arrivals {
            assert!(rig.to_vec(dst).unwrap() == *sent);
        }
    }
}

#[test]
fn broadcasts_to_the_same_gpus_in_any_order_share_one_plan() {
    let rig = Rig::new("hgx-8xh100");
    let (src, sent) = filled(&rig, 0, 4096);
    let mut dsts: Vec<DeviceBuffer<u8>> = (1..8).map(|gpu| rig.alloc(gpu, 4096).unwrap()).collect();
    rig.broadcast(&src, &mut dsts).unwrap().wait().unwrap();
    let (streams, probing) = (rig.sim.usage().streams, rig.stats().probe_time);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        random.shuffle(&mut dsts);
        rig.broadcast(&src, &mut dsts).unwrap().wait().unwrap();
    }
    assert_eq!(
        (rig.sim.usage().streams, rig.stats().probe_time),
        (streams, probing)
    );
    assert!(dsts.iter().all(|dst| rig.to_vec(dst).unwrap() == sent));
}

#[test]
fn a_callers_stream_is_destroyed_once_it_is_dropped_and_idle() {
    let rig = Rig::new(NVLINK);
    let mut buffer = rig.alloc::<u8>(0, KIB).unwrap();
    rig.synchronize().unwrap();
    let streams = rig.sim.usage().streams;
    drop(rig.stream(0).unwrap());
    assert_eq!(rig.sim.usage().streams, streams);
    for byte in 0..20 {
        rig.with_stream(&rig.stream(0).unwrap())
            .unwrap()
            .fill(&mut buffer, byte)
            .unwrap();
    }
    assert!(rig.sim.usage().streams > 20);
    rig.synchronize().unwrap();
    assert!(rig.sim.usage().streams <= 8);
}

#[test]
fn retries_on_a_hung_gpu_leave_rings_for_the_others() {
    for len in [4 * KIB, 2 * MIB] {
        let rig = Rig::timed(GEFORCE);
        let bytes = random(len);
        let (mut on_hung_gpu, _) = filled(&rig, 1, len);
        rig.sim.inject(Fault::hang(Target::Host).on(1));
        for _ in 0..40 {
            let outcome = rig.upload(&bytes, &mut on_hung_gpu);
            assert!(matches!(outcome, Err(Error::Timeout { .. })), "{outcome:?}");
        }
        checked_copy(&rig, 7, 4, len).unwrap();
        rig.sim.repair();
        rig.let_time_pass(Duration::from_secs(1));
        rig.upload(&bytes, &mut on_hung_gpu).unwrap();
        assert!(rig.to_vec(&on_hung_gpu).unwrap() == bytes);
    }
}

#[test]
fn a_dropped_transfers_memory_is_there_for_the_next_allocation() {
    let rig = Rig::timed(GEFORCE);
    let len = 16 << 30;
    rig.prepare(5, 0, len).unwrap();
    rig.sim.set_moves_bytes(false);
    drop(
        rig.start(
            rig.alloc::<u8>(5, len).unwrap(),
            rig.alloc::<u8>(0, len).unwrap(),
        )
        .unwrap(),
    );
    assert_eq!(rig.alloc::<u8>(5, len).unwrap().len(), len);
}

#[test]
fn no_concurrency_fills_a_gpu_with_rings() {
    let rig = Rig::timed("4xa100-mesh");
    let multipath = rig.with_via([1, 2]).unwrap().with_route(Route::Multipath);
    multipath
        .with_concurrency(usize::MAX)
        .prepare(0, 3, 256 * MIB)
        .unwrap();
    assert!(rig.sim.usage().device_bytes < 1 << 30);
}

#[test]
fn streams_that_were_taken_for_hung_are_destroyed_once_they_finish() {
    let rig = Rig::with(
        GEFORCE,
        Schedule::Timed,
        small().timeout(Duration::from_millis(200)),
        [],
    );
    let (src, _) = filled(&rig, 0, KIB);
    let mut dst = rig.alloc::<u8>(0, KIB).unwrap();
    rig.copy(&src, &mut dst).unwrap().wait().unwrap();
    for _ in 0..50 {
        rig.sim
            .inject(Fault::delay(Target::Local, Duration::from_millis(300)).times(1));
        rig.copy(&src, &mut dst).unwrap().wait().unwrap_err();
        rig.copy(&src, &mut dst).unwrap().wait().unwrap();
    }
    // The source remembers up to sixteen reads, and each keeps its stream.
    let streams = rig.sim.usage().streams_by_gpu[0];
    assert!(streams <= 16, "{streams}");
}
