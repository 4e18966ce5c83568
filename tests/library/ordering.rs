//! Copies come after earlier users of both buffers, and before later ones, frees included.

use std::sync::Arc;
use std::time::Duration;

use gpuferry::sim::{Fault, Schedule, Target};
use gpuferry::{DeviceBuffer, Route};

use crate::support::*;

/// A kernel of the caller's own, which sets every byte.
fn kernel(rig: &Rig, buffer: &mut DeviceBuffer<u8>, stream: &gpuferry::Stream, byte: u8) {
    let len = buffer.len() as u64;
    buffer
        .use_on(stream, |address| {
            rig.sim
                .driver()
                .fill(address, len, [byte; 4], stream.as_raw() as u64)
                .unwrap()
        })
        .unwrap();
}

#[test]
fn the_callers_own_kernels_are_ordered_with_copies_on_both_sides() {
    for (seed, route) in (0..).zip([Route::Driver, Route::Staged, Route::Direct, Route::Nccl]) {
        let rig = Rig::with(NVLINK, Schedule::Seeded(seed), small(), []);
        let (here, there, forced) = (
            rig.stream(0).unwrap(),
            rig.stream(1).unwrap(),
            rig.with_route(route),
        );
        let ((mut src, _), (mut dst, _)) = (filled(&rig, 0, MIB), filled(&rig, 1, MIB));
        for round in 1..8 {
            let sent = random(MIB / 2);
            kernel(&rig, &mut src, &here, round);
            rig.upload(&sent, &mut src.view_mut(..MIB / 2).unwrap())
                .unwrap();
            kernel(&rig, &mut dst, &there, 0xee);
            forced.copy(&src, &mut dst).unwrap();
            kernel(&rig, &mut src, &here, 0xdd);
            assert!(rig.to_vec(&dst).unwrap() == [sent, vec![round; MIB / 2]].concat());
        }
    }
}

#[test]
fn a_named_stream_waits_for_a_copy_but_for_a_transfer_only_from_its_join() {
    let rig = Rig::timed(NVLINK);
    let stream = rig.stream(1).unwrap();
    let ordered = rig.with_stream(&stream).unwrap();
    ordered.prepare(0, 1, MIB).unwrap();
    rig.sim
        .inject(Fault::delay(Target::Direct, Duration::from_secs(1)));
    let is_held = || {
        rig.record(&stream)
            .unwrap()
            .wait_timeout(Duration::from_millis(10))
            .is_err()
    };

    let (src, mut dst) = (filled(&rig, 0, MIB).0, rig.alloc::<u8>(1, MIB).unwrap());
    let receipt = ordered.copy(&src, &mut dst).unwrap();
    assert!(is_held());
    receipt.wait().unwrap();
    let transfer = ordered.start(src, dst).unwrap();
    assert!(!is_held());
    let (src, mut dst) = transfer.join().unwrap();
    assert!(is_held());
    rig.synchronize().unwrap();
    rig.copy(&src, &mut dst)
        .unwrap()
        .order_before(&stream)
        .unwrap();
    assert!(is_held());
}

#[test]
fn halves_of_a_buffer_and_readers_of_one_source_do_not_wait_for_each_other() {
    let rig = Rig::timed(PCIE_PEERS);
    let ((slow, _), (quick, sent), mut dst, mut other) = (
        filled(&rig, 1, KIB),
        filled(&rig, 2, KIB),
        rig.alloc::<u8>(0, 2 * KIB).unwrap(),
        rig.alloc::<u8>(3, KIB).unwrap(),
    );
    [(1, 0), (2, 0), (1, 3)]
        .into_iter()
        .for_each(|(from, to)| _ = rig.prepare(from, to, KIB).unwrap());
    rig.sim
        .inject(Fault::delay(Target::Direct, Duration::from_secs(1)).between(1, 0));
    let (mut first, mut second) = dst.split_at_mut(KIB).unwrap();
    let late = rig.copy(&slow, &mut first).unwrap();
    rig.copy(&quick, &mut second).unwrap();
    rig.copy(&slow, &mut other).unwrap().wait().unwrap();
    assert_eq!(rig.to_vec(&second).unwrap(), sent);
    assert!(!late.is_done().unwrap());
}

#[test]
fn pinned_memory_is_out_of_reach_until_its_copies_are_over() {
    let rig = Rig::new(NVLINK);
    let (mut pinned, mut device, sent) = (
        rig.alloc_pinned::<u8>(0, MIB).unwrap(),
        rig.alloc::<u8>(1, MIB).unwrap(),
        random(MIB),
    );
    pinned.as_mut_slice().unwrap().copy_from_slice(&sent);
    std::mem::forget(rig.copy(&pinned, &mut device).unwrap());
    pinned.as_mut_slice().unwrap().fill(9);
    rig.copy(&device, &mut pinned).unwrap();
    assert!(pinned.as_slice().unwrap() == sent);
    rig.fill(&mut device, 0)
        .and(rig.copy(&pinned, &mut device))
        .unwrap();
    drop(pinned);
    assert!(rig.to_vec(&device).unwrap() == sent);
}

#[test]
fn dropped_or_forgotten_transfers_keep_their_memory() {
    let rig = Rig::new(GEFORCE);
    let src = Arc::new(filled(&rig, 7, MIB).0);
    drop(
        rig.start(src.clone(), rig.alloc::<u8>(0, MIB).unwrap())
            .unwrap(),
    );
    std::mem::forget(rig.start(src, rig.alloc::<u8>(1, MIB).unwrap()).unwrap());
    checked_copy(&rig, 7, 0, MIB).unwrap();
    rig.synchronize().unwrap();
    // Only what was forgotten is left.
    assert_is_with_ledgers(rig.sim.usage().device_bytes, 2 * MIB);
}

#[test]
fn a_keep_alive_outlives_the_copy_and_no_longer() {
    let rig = Rig::new(NVLINK);
    let ((mut owner, sent), mut dst, lease) = (
        filled(&rig, 0, KIB),
        rig.alloc::<u8>(1, KIB).unwrap(),
        Arc::new(()),
    );
    let address = owner
        .use_on(&rig.stream(0).unwrap(), |address| address)
        .unwrap();
    rig.synchronize().unwrap();
    // SAFETY: `owner` is neither used nor dropped until the copy is over.
    let adopted = unsafe { rig.adopt::<u8>(0, address, KIB, None, lease.clone()) }.unwrap();
    let receipt = rig.copy(&adopted, &mut dst).unwrap();
    drop(adopted);
    assert_eq!(Arc::strong_count(&lease), 2);
    receipt.wait().unwrap();
    assert_eq!(
        (Arc::strong_count(&lease), rig.to_vec(&dst).unwrap()),
        (1, sent)
    );
}

#[test]
fn buffers_and_receipts_outlive_their_ferry() {
    let sim = gpuferry::sim::Simulator::new(&machine(GEFORCE));
    let ferry = small().simulator(&sim).build().unwrap();
    let ((src, sent), mut pinned) = (
        filled(&ferry, 7, MIB),
        ferry.alloc_pinned::<u8>(7, MIB).unwrap(),
    );
    let receipt = ferry.copy(&src, &mut pinned).unwrap();
    drop((ferry, src));
    assert!(pinned.as_slice().unwrap() == sent && receipt.is_done().unwrap());
    drop((pinned, receipt));
    assert_holds_nothing(&sim);
    assert_eq!(sim.hazards(), []);
}

#[test]
fn a_busy_machine_reuses_dropped_memory_in_place_of_growing() {
    let rig = Rig::new(NVLINK);
    let (src, mut dst) = (filled(&rig, 0, KIB).0, rig.alloc::<u8>(1, KIB).unwrap());
    rig.prepare(0, 1, KIB).unwrap();
    rig.sim.inject(Fault::hang(Target::Direct));
    rig.copy(&src, &mut dst).unwrap();
    for _ in 0..50 {
        assert!(rig.to_vec(&rig.alloc::<u8>(0, MIB).unwrap()).unwrap() == vec![0; MIB]);
        drop(filled(&rig, 0, MIB));
    }
    assert!(rig.sim.usage().device_bytes < 3 * MIB as u64);
    rig.sim.repair();
}
