//! What one copy does to another, and what a busy caller waits for.

use std::time::Duration;

use gpuferry::{BlockMap, Destination, Ferry, Place, Priority, Route, Source};

use crate::at_least;
use crate::support::*;

const MILLISECOND: Duration = Duration::from_millis(1);

fn at_most(what: &str, time: Duration, target: Duration) {
    println!("simulated: {what}: {time:.1?} (target {target:?})");
    assert!(time <= target, "{what}: {time:?} is over {target:?}");
}

fn timed<R>(rig: &Rig, work: impl FnOnce() -> R) -> (Duration, R) {
    let started = rig.sim.now();
    let outcome = work();
    (rig.sim.now() - started, outcome)
}

/// Runs a bulk copy with `small` behind it at many moments, once from `start` and once from `copy`.
/// The bulk copy's speed is held against that of one that never yields.
fn overtake<S, D>(
    rig: &Rig,
    ferry: &Ferry,
    what: &str,
    (src, mut dst): (S, D),
    mut small: impl FnMut(),
) where
    S: Source<u8> + Send + 'static,
    D: Destination<u8> + Send + 'static,
{
    let whole = ferry.with_priority(Priority::Urgent);
    whole.prepare_for(&src, &dst, None).unwrap();
    ferry.prepare_for(&src, &dst, None).unwrap();
    small();
    rig.synchronize().unwrap();
    rig.sim.set_moves_bytes(false);
    let (alone, ()) = timed(rig, || whole.copy(&src, &mut dst).unwrap().wait().unwrap());

    let mut slowest = Duration::ZERO;
    let mut behind = |receipt: gpuferry::Receipt, moments: u32| {
        for moment in 1..=moments {
            assert!(
                receipt
                    .wait_timeout(Duration::from_micros(37) * moment)
                    .is_err(),
                "{what} is over"
            );
            slowest = slowest.max(timed(rig, &mut small).0);
        }
        receipt.wait().unwrap();
    };
    let (copied, ()) = timed(rig, || behind(ferry.copy(&src, &mut dst).unwrap(), 4));
    let (started, ()) = timed(rig, || {
        let mut transfer = ferry.start(src, dst).unwrap();
        behind(transfer.receipt().unwrap(), 8);
    });
    rig.sim.set_moves_bytes(true);
    at_most(
        &format!("{what}: a small copy behind it"),
        slowest,
        MILLISECOND,
    );
    let speed = alone.as_secs_f64() / copied.max(started).as_secs_f64();
    at_least(
        &format!("{what}: its speed against one that never yields"),
        speed,
        0.97,
    );
}

#[test]
fn a_small_copy_overtakes_a_bulk_one_on_every_route_but_nccl() {
    for (preset, route, from, to) in [
        (GEFORCE, Route::Staged, 7, 0),
        (GEFORCE, Route::Driver, 7, 0),
        (GEFORCE, Route::Local, 7, 7),
        (NVLINK, Route::Direct, 0, 1),
        (PCIE_PEERS, Route::Direct, 3, 0),
        ("dgx1-v100", Route::Relay, 0, 5),
        ("dgx1-v100", Route::Multipath, 0, 5),
        ("4xa100-mesh", Route::Multipath, 0, 1),
    ] {
        let rig = Rig::timed(preset);
        let ferry = rig
            .with_via(0..rig.topology().gpus().len())
            .unwrap()
            .with_route(route);
        let pair = |len| {
            (
                rig.alloc::<u8>(from, len).unwrap(),
                rig.alloc::<u8>(to, len).unwrap(),
            )
        };
        let (src, mut dst) = pair(64 * KIB);
        let small = || ferry.copy(&src, &mut dst).unwrap().wait().unwrap();
        overtake(
            &rig,
            &ferry,
            &format!("4 GiB by {route} on {preset}"),
            pair(4 * GIB),
            small,
        );
    }
}

#[test]
fn a_small_copy_overtakes_a_bulk_one_on_another_route() {
    let rig = Rig::timed(GEFORCE);
    let pair = |len| {
        (
            rig.alloc::<u8>(7, len).unwrap(),
            rig.alloc::<u8>(0, len).unwrap(),
        )
    };
    let (src, mut dst) = pair(4 * KIB);
    let small = || {
        let receipt = rig.copy(&src, &mut dst).unwrap();
        assert_eq!(receipt.route(), Some(Route::Driver));
        receipt.wait().unwrap();
    };
    overtake(
        &rig,
        &rig,
        "4 GiB staged, and 4 KiB by the driver",
        pair(4 * GIB),
        small,
    );
}

#[test]
fn a_small_upload_or_download_overtakes_a_large_one() {
    let rig = Rig::timed(GEFORCE);
    let (mut on_gpu, mut on_host) = filled(&rig, 7, 16 * KIB);
    let buffers = || {
        (
            rig.alloc_pinned::<u8>(7, GIB).unwrap(),
            rig.alloc::<u8>(7, GIB).unwrap(),
        )
    };
    overtake(&rig, &rig, "a 1 GiB upload", buffers(), || {
        rig.upload(&on_host, &mut on_gpu).unwrap()
    });
    let (pinned, device) = buffers();
    overtake(&rig, &rig, "a 1 GiB download", (device, pinned), || {
        rig.download(&on_gpu, &mut on_host).unwrap()
    });
}

#[test]
fn a_handle_chooses_the_priority() {
    let rig = Rig::timed(GEFORCE);
    let pair = |len| {
        (
            rig.alloc::<u8>(7, len).unwrap(),
            rig.alloc::<u8>(0, len).unwrap(),
        )
    };
    let ((src, mut dst), (bulk_src, mut bulk_dst)) = (pair(4 * MIB), pair(256 * MIB));
    let urgent = rig.with_priority(Priority::Urgent);
    for ferry in [&*rig, &urgent] {
        ferry.with_concurrency(2).prepare(7, 0, 4 * MIB).unwrap();
    }
    rig.prepare(7, 0, 256 * MIB).unwrap();
    rig.sim.set_moves_bytes(false);
    let [by_default, if_urgent] = [&*rig, &urgent].map(|ferry| {
        rig.synchronize().unwrap();
        rig.copy(&bulk_src, &mut bulk_dst).unwrap();
        timed(&rig, || ferry.copy(&src, &mut dst).unwrap().wait().unwrap()).0
    });
    assert!(
        by_default > 9 * MILLISECOND && if_urgent < by_default / 2,
        "{by_default:?} {if_urgent:?}"
    );
    assert_eq!(rig.plan(7, 0, MIB).unwrap().priority(), Priority::Urgent);
    assert_eq!(
        rig.with_priority(Priority::Bulk)
            .plan(7, 0, 1)
            .unwrap()
            .priority(),
        Priority::Bulk
    );
}

#[test]
fn start_returns_at_once_and_cancel_soon_after() {
    let mut slowest_start = Duration::ZERO;
    let mut slowest_cancel = Duration::ZERO;
    for (preset, route, from, to) in [
        (GEFORCE, Route::Staged, 7, 0),
        (GEFORCE, Route::Driver, 7, 0),
        (GEFORCE, Route::Nccl, 7, 0),
        (NVLINK, Route::Direct, 0, 1),
        ("hgx-8xh100", Route::Multipath, 0, 1),
        ("dgx1-v100", Route::Multipath, 0, 5),
    ] {
        let rig = Rig::timed(preset);
        let ferry = rig
            .with_via(0..rig.topology().gpus().len())
            .unwrap()
            .with_route(route);
        for bytes in [MIB, 20 * MIB, 300 * MIB, 8 * GIB] {
            rig.sim.set_moves_bytes(true);
            ferry.prepare(from, to, bytes).unwrap();
            rig.sim.set_moves_bytes(false);
            let mut buffers = (
                rig.alloc::<u8>(from, bytes).unwrap(),
                rig.alloc::<u8>(to, bytes).unwrap(),
            );
            rig.synchronize().unwrap();
            for delay in [0, 900, 5100, 9700] {
                let (start, transfer) = timed(&rig, || ferry.start(buffers.0, buffers.1).unwrap());
                let mut transfer = transfer;
                _ = transfer
                    .receipt()
                    .unwrap()
                    .wait_timeout(Duration::from_micros(delay));
                let (cancel, (returned, done)) = timed(&rig, || transfer.cancel().unwrap());
                assert!(done <= bytes && (done < bytes || bytes < GIB));
                buffers = returned;
                slowest_start = slowest_start.max(start);
                slowest_cancel = slowest_cancel.max(cancel);
            }
        }
    }
    at_most(
        "start, at up to 8 GiB",
        slowest_start,
        Duration::from_micros(200),
    );
    at_most("cancel", slowest_cancel, 5 * MILLISECOND);
}

#[test]
fn a_transfer_among_many_is_cancelled_as_soon() {
    let rig = Rig::timed(GEFORCE);
    // The four GPUs of a socket share one uplink, so each transfer is slower than predicted.
    let pairs = [(4, 0), (5, 1), (6, 2), (7, 3), (7, 3), (7, 3)];
    for (from, to) in pairs {
        rig.with_concurrency(4).prepare(from, to, 2 * GIB).unwrap();
    }
    rig.sim.set_moves_bytes(false);
    let buffers = pairs.map(|(from, to)| {
        (
            rig.alloc::<u8>(from, 2 * GIB).unwrap(),
            rig.alloc::<u8>(to, 2 * GIB).unwrap(),
        )
    });
    let mut transfers = Vec::from(buffers.map(|(src, dst)| rig.start(src, dst).unwrap()));
    assert!(
        transfers[0]
            .receipt()
            .unwrap()
            .wait_timeout(60 * MILLISECOND)
            .is_err()
    );
    let mut slowest = Duration::ZERO;
    let mut done = Vec::new();
    while let Some(transfer) = transfers.pop() {
        let (time, (_, bytes)) = timed(&rig, || transfer.cancel().unwrap());
        slowest = slowest.max(time);
        done.push(bytes);
    }
    assert!(
        done[..2] == [0, 0] && done[2..].iter().all(|&bytes| bytes > 300 * MIB),
        "{done:?}"
    );
    at_most(
        "cancel, with four transfers on one uplink",
        slowest,
        5 * MILLISECOND,
    );
}

#[test]
fn copies_to_disjoint_blocks_of_one_pool_overlap() {
    const BLOCK: usize = 16 * KIB;
    const BLOCKS: usize = 8192;
    let rig = Rig::timed(GEFORCE);
    let (src, sent) = filled(&rig, 7, BLOCK * BLOCKS);
    let mut dst = rig.alloc::<u8>(0, BLOCK * BLOCKS).unwrap();
    let even = BlockMap::new(BLOCK, (0..BLOCKS).step_by(2).map(|block| (block, block))).unwrap();
    let [odd, also_even] = [4097, 4098].map(|to| BlockMap::new(BLOCK, [(1, to)]).unwrap());
    for map in [&even, &odd] {
        rig.copy_blocks(&src, &mut dst, map)
            .unwrap()
            .wait()
            .unwrap();
    }
    let bulk = rig.copy_blocks(&src, &mut dst, &even).unwrap();
    let conflicting = rig.copy_blocks(&src, &mut dst, &also_even).unwrap();
    let (time, ()) = timed(&rig, || {
        rig.copy_blocks(&src, &mut dst, &odd)
            .unwrap()
            .wait()
            .unwrap()
    });
    at_most(
        "one block, beside 4,096 others of the same pool",
        time,
        MILLISECOND,
    );
    assert!(!bulk.is_done().unwrap() && !conflicting.is_done().unwrap());
    let found = rig
        .to_vec(&dst.view(4096 * BLOCK..4099 * BLOCK).unwrap())
        .unwrap();
    assert!(
        found
            == [4096, 1, 1]
                .map(|block| &sent[block * BLOCK..][..BLOCK])
                .concat()
    );
}

#[test]
fn a_prepared_burst_pins_and_creates_nothing() {
    for (preset, bytes) in [
        (GEFORCE, 12 * MIB),
        (GEFORCE, 256 * KIB),
        ("dgx1-v100", 64 * MIB),
    ] {
        let rig = Rig::timed(preset);
        let pairs = [(4, 1), (5, 0), (6, 3), (7, 2), (7, 1)];
        let ferry = rig.with_via(0..8).unwrap().with_concurrency(pairs.len());
        let mut buffers = Vec::new();
        for (from, to) in pairs {
            ferry.prepare(from, to, bytes).unwrap();
            ferry.prepare(Place::Pageable, from, KIB).unwrap();
            buffers.push((
                rig.alloc::<u8>(from, bytes).unwrap(),
                rig.alloc::<u8>(to, bytes).unwrap(),
            ));
        }
        rig.synchronize().unwrap();
        rig.sim.set_moves_bytes(false);
        let held = || {
            let usage = rig.sim.usage();
            (
                usage.pinned_bytes,
                usage.device_bytes,
                usage.streams,
                usage.events,
                rig.stats().setup_time,
            )
        };
        let before = held();
        let [first, second] = [(); 2].map(|()| {
            let burst = || {
                let receipts: Vec<_> = buffers
                    .iter_mut()
                    .map(|(src, dst)| ferry.copy(src, dst).unwrap())
                    .collect();
                receipts
                    .iter()
                    .try_for_each(|receipt| receipt.wait())
                    .unwrap();
            };
            timed(&rig, burst).0
        });
        assert_eq!(held(), before, "{preset}, {bytes} bytes");
        at_most(
            &format!("{preset}: a first burst of {} KiB copies", bytes / KIB),
            first,
            second.mul_f64(1.1),
        );
    }
}
