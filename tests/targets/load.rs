//! What one copy does to another, and what a busy caller waits for.

use std::time::Duration;

use gpuferry::sim::{Fault, Target};
use gpuferry::{
    Batch, BlockMap, Collective, Destination, Ferry, Place, Priority, Reduction, Route, Source,
};

use crate::support::*;
use crate::table::Target::{Microseconds, Share, TimesAsLong};
use crate::table::{TARGETS, Table, publish};
use crate::{EIGHT_5090S, rate};

const MILLISECOND: Duration = Duration::from_millis(1);

#[test]
fn overtaking_is_as_published() {
    let columns = [
        "Bulk copy",
        "A small copy behind it (target: 1,000 µs)",
        "Its speed, against never yielding (target: 97%)",
    ];
    publish("overtaking", &columns, |table| {
        on_every_route_but_nccl(table);
        on_another_route(table);
        uploads_and_downloads(table);
    });
}

#[test]
#[ignore = "it is slow"]
fn a_busy_callers_waits_are_as_published() {
    publish("waits", TARGETS, |table| {
        starting_and_cancelling(table);
        cancelling_among_many(table);
        a_burst_of_short_starts(table);
        a_started_all_reduce(table);
        disjoint_blocks(table);
        a_prepared_burst(table);
    });
}

#[test]
fn copies_beside_a_callers_kernels_are_as_published() {
    let columns = [
        "Copy of 1 GiB",
        "Idle GPUs",
        "Busy GPUs",
        "Longer by (target: 2,000 µs)",
    ];
    publish("busy-kernels", &columns, |table| {
        for (preset, from, to) in [
            (GEFORCE, 7, 0),
            (EIGHT_5090S, 7, 0),
            (NVLINK, 0, 1),
            ("hgx-8xh100", 0, 1),
        ] {
            for pairs in [&[(from, to)][..], &[(from, to), (to, from)]] {
                let measure = |fault: Option<Fault>| {
                    let rig = Rig::timed(preset);
                    // Bulk copies must keep their speed also where urgent ones are made.
                    checked_copy(&rig, from, to, 64 * KIB).unwrap();
                    for &(from, to) in pairs {
                        rig.prepare(from, to, GIB).unwrap();
                    }
                    fault.into_iter().for_each(|fault| rig.sim.inject(fault));
                    let route = rig.plan(from, to, GIB).unwrap().route();
                    (route, rate(&rig.sim, &rig, pairs, GIB).unwrap())
                };
                let (route, idle) = measure(None);
                let (_, busy) = measure(Some(Fault::busy_kernels(MILLISECOND)));
                let ways = if pairs.len() == 2 { ", both ways" } else { "" };
                let work = format!("`{route}` on `{preset}`{ways}");
                let longer = (pairs.len() * GIB) as f64 / 1e3 * (1.0 / busy - 1.0 / idle);
                let longer =
                    table.hold([(work.clone(), longer.round() + 0.0)], Microseconds(2000.0));
                table.row([
                    work,
                    format!("{idle:.1} GB/s"),
                    format!("{busy:.1} GB/s"),
                    longer,
                ]);
            }
        }
    });
}

fn microseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

fn timed<R>(rig: &Rig, work: impl FnOnce() -> R) -> (Duration, R) {
    let started = rig.sim.now();
    let outcome = work();
    (rig.sim.now() - started, outcome)
}

/// Runs a bulk copy with `small` behind it at many moments, once from `start` and once from `copy`.
/// The bulk copy's speed is held against that of one that never yields.
fn overtake<S, D>(
    table: &mut Table,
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
    let wait = (
        format!("{what}: a small copy behind it"),
        microseconds(slowest),
    );
    let speed = alone.div_duration_f64(copied.max(started));
    let cells = [
        what.into(),
        table.hold([wait], Microseconds(1000.0)),
        table.hold([(format!("{what}: its speed"), speed)], Share(0.97)),
    ];
    table.row(cells);
}

fn on_every_route_but_nccl(table: &mut Table) {
    for (preset, route, from, to) in [
        (GEFORCE, Route::Staged, 7, 0),
        (GEFORCE, Route::Driver, 7, 0),
        (GEFORCE, Route::Local, 7, 7),
        (EIGHT_5090S, Route::Staged, 7, 0),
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
            table,
            &rig,
            &ferry,
            &format!("4 GiB by `{route}` on `{preset}`"),
            pair(4 * GIB),
            small,
        );
    }
}

fn on_another_route(table: &mut Table) {
    let rig = Rig::timed(GEFORCE);
    let pair = |len| {
        (
            rig.alloc::<u8>(7, len).unwrap(),
            rig.alloc::<u8>(0, len).unwrap(),
        )
    };
    let ((src, mut dst), by_driver) = (pair(4 * KIB), rig.with_route(Route::Driver));
    let small = || {
        by_driver.copy(&src, &mut dst).unwrap().wait().unwrap();
    };
    overtake(
        table,
        &rig,
        &rig,
        "4 GiB by `staged`, with the small copy by `driver`",
        pair(4 * GIB),
        small,
    );
}

fn uploads_and_downloads(table: &mut Table) {
    let rig = Rig::timed(GEFORCE);
    let (mut on_gpu, mut on_host) = filled(&rig, 7, 16 * KIB);
    let buffers = || {
        (
            rig.alloc_pinned::<u8>(7, GIB).unwrap(),
            rig.alloc::<u8>(7, GIB).unwrap(),
        )
    };
    overtake(table, &rig, &rig, "a 1 GiB upload", buffers(), || {
        rig.upload(&on_host, &mut on_gpu).unwrap()
    });
    let (pinned, device) = buffers();
    overtake(
        table,
        &rig,
        &rig,
        "a 1 GiB download",
        (device, pinned),
        || rig.download(&on_gpu, &mut on_host).unwrap(),
    );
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

fn starting_and_cancelling(table: &mut Table) {
    let (mut starts, mut cancels) = (Vec::new(), Vec::new());
    for (preset, route, from, to) in [
        (GEFORCE, Route::Staged, 7, 0),
        (GEFORCE, Route::Driver, 7, 0),
        (GEFORCE, Route::Nccl, 7, 0),
        (EIGHT_5090S, Route::Staged, 7, 0),
        (NVLINK, Route::Direct, 0, 1),
        ("hgx-8xh100", Route::Multipath, 0, 1),
        ("dgx1-v100", Route::Multipath, 0, 5),
    ] {
        let rig = Rig::timed(preset);
        let ferry = rig
            .with_via(0..rig.topology().gpus().len())
            .unwrap()
            .with_route(route);
        let (mut slowest_start, mut slowest_cancel) = (Duration::ZERO, Duration::ZERO);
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
        starts.push((format!("{route} on {preset}"), microseconds(slowest_start)));
        cancels.push((format!("{route} on {preset}"), microseconds(slowest_cancel)));
    }
    table.worst_of("`start`, of up to 8 GiB", starts, Microseconds(200.0));
    table.worst_of("`cancel`", cancels, Microseconds(5000.0));
}

fn cancelling_among_many(table: &mut Table) {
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
    let work = "`cancel`, with four transfers on one uplink";
    table.target(work, "", microseconds(slowest), Microseconds(5000.0));
}

fn disjoint_blocks(table: &mut Table) {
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
    let work = "one block, beside a copy of 4,096 others of the same pool";
    table.target(work, "", microseconds(time), Microseconds(1000.0));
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

fn a_prepared_burst(table: &mut Table) {
    let mut bursts = Vec::new();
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
        let case = format!("{} KiB on {preset}", bytes / KIB);
        bursts.push((case, first.div_duration_f64(second)));
    }
    let work =
        "the first burst after `prepare`, which pins and creates nothing, against the second";
    table.worst_of(work, bursts, TimesAsLong(1.1));
}

fn a_burst_of_short_starts(table: &mut Table) {
    const COPIES: usize = 300;
    let mut cases = Vec::new();
    for (bytes, is_stalled) in [(64 * KIB, true), (4 * MIB, false), (4 * MIB, true)] {
        let rig = Rig::timed(GEFORCE);
        rig.with_concurrency(COPIES).prepare(7, 0, bytes).unwrap();
        let src = std::sync::Arc::new(rig.alloc::<u8>(7, bytes).unwrap());
        let dsts = [(); COPIES].map(|()| rig.alloc::<u8>(0, bytes).unwrap());
        rig.synchronize().unwrap();
        if is_stalled {
            rig.sim
                .inject(Fault::delay(Target::Host, 100 * MILLISECOND).times(1));
        }
        let mut slowest = Duration::ZERO;
        let transfers = dsts.map(|dst| {
            let started = rig.sim.now();
            let transfer = rig.start(src.clone(), dst).unwrap();
            slowest = slowest.max(rig.sim.now() - started);
            transfer
        });
        for transfer in transfers {
            transfer.wait().unwrap();
        }
        cases.push((
            format!("{bytes} bytes, stalled: {is_stalled}"),
            slowest.as_secs_f64() * 1e6,
        ));
    }
    table.worst_of(
        "`start`, in a burst of 300 short copies, also on a stalled link",
        cases,
        Microseconds(200.0),
    );
}

fn a_started_all_reduce(table: &mut Table) {
    let (mut starts, mut speeds, mut cancels) = (Vec::new(), Vec::new(), Vec::new());
    for (preset, gpus) in [(GEFORCE, 8), (PCIE_PEERS, 4), (NVLINK, 2)] {
        let rig = Rig::timed(preset);
        let mut batch = Batch::new();
        let add = |gpu| batch.destination(rig.alloc::<f32>(gpu, 256 * MIB).unwrap());
        let keys: Vec<_> = (0..gpus).map(add).collect();
        batch
            .collective(&Collective::all_reduce(Reduction::Sum), &keys, &keys)
            .unwrap();
        rig.prepare_batch(&mut batch).unwrap();
        rig.synchronize().unwrap();
        let mut last = rig.sim.now();
        let mut lap =
            || (rig.sim.now() - std::mem::replace(&mut last, rig.sim.now())).as_secs_f64() * 1e6;
        rig.run_batch(&mut batch).unwrap().wait().unwrap();
        let whole = lap();
        let transfer = rig.start_batch(batch).unwrap();
        starts.push((preset.to_string(), lap()));
        let batch = transfer.wait().unwrap();
        speeds.push((preset.to_string(), whole / lap()));
        let transfer = rig.start_batch(batch).unwrap();
        rig.let_time_pass(5 * MILLISECOND);
        lap();
        transfer.cancel().unwrap();
        cancels.push((preset.to_string(), lap()));
    }
    table.worst_of(
        "`start_batch`, of a 1 GiB all-reduce",
        starts,
        Microseconds(200.0),
    );
    table.worst_of(
        "that all-reduce's speed, against `run_batch`",
        speeds,
        Share(0.97),
    );
    table.worst_of("`cancel` of it", cancels, Microseconds(5000.0));
}
