//! Transfers that are queued a window at a time: finished, joined, dropped and cancelled.

use std::sync::Arc;
use std::time::Duration;

use gpuferry::sim::{Call, Fault, Schedule, Target};
use gpuferry::{BlockMap, Builder, Error, Ferry, Route};

use crate::support::*;

/// Many windows, through the small rings.
const LEN: usize = 40 * MIB + 5;

/// With small rings the driver's own copy would be the choice, and it has only one hop.
fn staged() -> Builder {
    small().disable(Route::Driver).disable(Route::Nccl)
}

fn rigs() -> impl Iterator<Item = Rig> {
    let schedules = [
        Schedule::Timed,
        Schedule::Late,
        Schedule::Seeded(5),
        Schedule::SingleQueue,
    ];
    schedules
        .into_iter()
        .map(|schedule| Rig::with(GEFORCE, schedule, staged(), []))
}

#[test]
fn a_long_transfer_arrives_whole_however_it_is_ended() {
    for rig in rigs() {
        let (src, sent) = filled(&rig, 7, LEN);
        let src = Arc::new(src);
        let stream = rig.stream(0).unwrap();
        for ending in 0..5 {
            let mut transfer = rig
                .start(src.clone(), rig.alloc::<u8>(0, LEN).unwrap())
                .unwrap();
            let (_, dst) = match ending {
                0 => transfer.wait(),
                1 => pollster::block_on(transfer),
                2 => transfer.join(),
                3 => {
                    while !transfer.is_done().unwrap() {}
                    transfer
                        .cancel()
                        .map(|(buffers, done)| (assert_eq!(done, LEN), buffers).1)
                }
                _ => {
                    transfer.receipt().unwrap().order_before(&stream).unwrap();
                    rig.record(&stream).unwrap().wait().unwrap();
                    assert!(transfer.is_done().unwrap());
                    transfer.wait()
                }
            }
            .unwrap();
            assert!(rig.to_vec(&dst).unwrap() == sent, "ending {ending}");
        }
        drop((src, stream));
        rig.assert_nothing_leaks();
    }
}

#[test]
fn cancelling_leaves_the_first_bytes_copied_and_the_rest_untouched() {
    for (schedule, route) in [
        (Schedule::Timed, Route::Staged),
        (Schedule::Late, Route::Driver),
        (Schedule::Seeded(2), Route::Nccl),
    ] {
        let rig = Rig::with(GEFORCE, schedule, small(), []);
        let ((src, sent), (dst, mut expected)) =
            (filled(&rig, 7, 4 * LEN), filled(&rig, 0, 4 * LEN));
        let mut transfer = rig.with_route(route).start(src, dst).unwrap();
        let receipt = transfer.receipt().unwrap();
        assert!(receipt.wait_timeout(Duration::from_micros(20)).is_err());
        let ((_, dst), done) = transfer.cancel().unwrap();
        assert!(0 < done && done < sent.len(), "{route}: {done}");
        expected[..done].copy_from_slice(&sent[..done]);
        assert!(rig.to_vec(&dst).unwrap() == expected);
        assert!(matches!(receipt.wait(), Err(Error::Cancelled { done: said, .. }) if said == done));
    }
}

#[test]
fn cancelled_blocks_are_copied_in_the_order_of_their_destinations() {
    const BLOCK: usize = 8 * KIB;
    let rig = Rig::with(GEFORCE, Schedule::Timed, staged(), []);
    let blocks = LEN / BLOCK;
    let ((src, sent), (dst, mut expected)) = (filled(&rig, 7, LEN), filled(&rig, 0, LEN));
    let map = BlockMap::new(BLOCK, (0..blocks).rev().enumerate()).unwrap();
    let ((_, dst), done) = rig.start_blocks(src, dst, &map).unwrap().cancel().unwrap();
    assert!(0 < done && done < LEN / 2 && done % BLOCK == 0, "{done}");
    for to in 0..done / BLOCK {
        expected[to * BLOCK..][..BLOCK]
            .copy_from_slice(&sent[(blocks - 1 - to) * BLOCK..][..BLOCK]);
    }
    assert!(rig.to_vec(&dst).unwrap() == expected);
}

#[test]
fn a_dropped_transfer_keeps_its_source_from_writers_and_still_arrives() {
    for ends_by_dropping_the_ferry in [false, true] {
        let rig = Rig::with(GEFORCE, Schedule::Late, staged(), []);
        let other = small().simulator(&rig.sim).build().unwrap();
        let mut owner = rig.alloc::<u8>(0, LEN).unwrap();
        let address = owner
            .use_on(&rig.stream(0).unwrap(), |address| address)
            .unwrap();
        rig.synchronize().unwrap();
        let (src, sent) = filled(&other, 7, LEN);
        let mut src = Arc::new(src);
        // SAFETY: `owner` is neither used nor dropped until the copy is over.
        let dst = unsafe { other.adopt::<u8>(0, address, LEN, None, ()) }.unwrap();
        drop(other.start(src.clone(), dst).unwrap());
        assert!(
            Arc::get_mut(&mut src).is_none(),
            "part of the copy is still to be queued"
        );
        if ends_by_dropping_the_ferry {
            drop((src, other));
        } else {
            other.synchronize().unwrap();
            assert!(Arc::get_mut(&mut src).is_some());
        }
        assert!(rig.to_vec(&owner).unwrap() == sent);
    }
}

#[test]
fn every_window_comes_after_the_callers_kernel() {
    for rig in rigs() {
        let stream = rig.stream(7).unwrap();
        let (mut src, mut sent) = filled(&rig, 7, LEN);
        let address = src.use_on(&stream, |address| address).unwrap();
        rig.prepare(7, 0, LEN).unwrap();
        // A kernel that gpuferry knows of only through the named stream.
        let driver = rig.sim.driver();
        driver
            .set_current_context(driver.retain_primary(7).unwrap())
            .unwrap();
        driver
            .fill(
                address + 9,
                LEN as u64 / 2,
                [0xa7; 4],
                stream.as_raw() as u64,
            )
            .unwrap();
        sent[9..][..LEN / 2].fill(0xa7);
        let transfer = rig
            .with_stream(&stream)
            .unwrap()
            .start(src, rig.alloc::<u8>(0, LEN).unwrap());
        assert!(rig.to_vec(&transfer.unwrap().wait().unwrap().1).unwrap() == sent);
    }
}

#[test]
fn a_failure_in_a_later_window_reaches_the_waiter() {
    let rig = Rig::with(GEFORCE, Schedule::Late, staged(), []);
    rig.prepare(7, 0, LEN).unwrap();
    let buffers = (filled(&rig, 7, LEN).0, rig.alloc::<u8>(0, LEN).unwrap());
    rig.sim
        .inject(Fault::fail(Call::Memcpy, 999).after(200).times(1));
    let error = rig.start(buffers.0, buffers.1).unwrap().wait().unwrap_err();
    assert!(
        matches!(error, Error::Cuda { code: 999, .. }) && error.route() == Some(Route::Staged),
        "{error}"
    );
    checked_copy(&rig, 7, 0, MIB).unwrap();
    rig.assert_nothing_leaks();
}

#[test]
fn a_slow_transfer_is_not_taken_for_hung_but_a_hung_one_is() {
    let rig = Rig::with(
        GEFORCE,
        Schedule::Timed,
        staged().timeout(Duration::from_secs(1)),
        [],
    );
    rig.prepare(7, 0, LEN).unwrap();
    let ((src, sent), dst) = (filled(&rig, 7, LEN), rig.alloc::<u8>(0, LEN).unwrap());
    rig.sim
        .inject(Fault::delay(Target::Host, Duration::from_millis(2)).on(7));
    let started = rig.sim.now();
    let (src, dst) = rig.start(src, dst).unwrap().wait().unwrap();
    assert!(rig.sim.now() - started > Duration::from_secs(1));

    rig.sim.inject(Fault::hang(Target::Host).on(7).times(1));
    let mut transfer = rig.start(src, dst).unwrap();
    let error = pollster::block_on(transfer.receipt().unwrap()).unwrap_err();
    assert!(
        matches!(error, Error::Timeout { gpu: Some(7), .. }),
        "{error}"
    );
    assert_eq!(checked_copy(&rig, 7, 0, 2 * MIB).unwrap(), Route::Staged);
    rig.sim.repair();
    assert!(rig.to_vec(&transfer.wait().unwrap().1).unwrap() == sent);
}

#[test]
fn a_broadcast_in_windows_waits_for_every_slot_of_a_transfers_ring() {
    for len in [2 * MIB, 8 * MIB] {
        // There is room for one ring.
        let builder = Ferry::builder().pinned_limit(64 * MIB);
        let rig = Rig::with(
            GEFORCE,
            Schedule::Timed,
            builder,
            [Fault::pinned_limit(17 << 20)],
        );
        let reporting = rig.with_progress(|_, _| {});
        let weights = random(len);
        let mut copies = [rig.alloc::<u8>(7, len).unwrap(), rig.alloc(4, len).unwrap()];
        reporting
            .broadcast_from_host(&weights, &mut copies)
            .unwrap();
        let (src, sent) = filled(&rig, 7, 32 * MIB);
        let dst = rig.alloc::<u8>(0, 32 * MIB).unwrap();
        rig.prepare(7, 0, 32 * MIB).unwrap();
        rig.synchronize().unwrap();

        rig.sim.inject(Fault::rate(Target::Host, 0.2).on(0));
        let transfer = rig.start(src, dst).unwrap();
        reporting
            .broadcast_from_host(&weights, &mut copies)
            .unwrap();
        let (_, dst) = transfer.wait().unwrap();
        assert!(rig.to_vec(&dst).unwrap() == sent);
        assert!(rig.to_vec(&copies[1]).unwrap() == weights);
    }
}
