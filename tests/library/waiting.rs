//! Receipts and transfers: polled, waited on and awaited.

use std::time::Duration;

use gpuferry::sim::{Fault, Target};
use gpuferry::{DeviceBuffer, Error, Ferry, Group, PinnedBuffer, Receipt, Stream, Transfer};

use crate::support::*;

fn in_flight(rig: &Rig, fault: Option<Fault>) -> (Receipt, DeviceBuffer<u8>, Vec<u8>) {
    let ((src, sent), mut dst) = (filled(rig, 0, MIB), rig.alloc(1, MIB).unwrap());
    rig.prepare(0, 1, MIB).unwrap();
    fault.into_iter().for_each(|fault| rig.sim.inject(fault));
    (rig.copy(&src, &mut dst).unwrap(), dst, sent)
}

// These fail to compile if a handle can no longer cross threads.
const _: () = {
    const fn shareable<T: Send + Sync + 'static>() {}
    const fn sendable<T: Send + Unpin + 'static>() {}
    shareable::<(
        Ferry,
        Receipt,
        DeviceBuffer<f32>,
        PinnedBuffer<u8>,
        Stream,
        Error,
    )>();
    sendable::<(Transfer<(DeviceBuffer<u8>, PinnedBuffer<u8>)>, Group)>();
};

#[test]
fn handles_can_be_shared_between_threads() {
    let rig = Rig::new(GEFORCE);
    std::thread::scope(|scope| {
        for from in 0..8 {
            let rig = &rig;
            scope.spawn(move || {
                (0..4).for_each(|round| {
                    _ = checked_copy(rig, from, (from + round) % 8, 300 * KIB).unwrap()
                })
            });
        }
    });
    assert!(rig.stats().pinned_bytes <= MIB);
    rig.assert_nothing_leaks();
}

#[test]
fn polling_comes_to_an_end() {
    let rig = Rig::new(NVLINK);
    let (receipt, dst, sent) = in_flight(
        &rig,
        Some(Fault::delay(Target::Direct, Duration::from_millis(50))),
    );
    assert!(
        (1..100).contains(
            &(0..1000)
                .take_while(|_| !receipt.is_done().unwrap())
                .count()
        )
    );
    assert!(rig.to_vec(&dst).unwrap() == sent);
}

#[test]
fn a_deadline_of_the_callers_own_is_kept_and_changes_nothing() {
    let rig = Rig::timed(NVLINK);
    let (receipt, ..) = in_flight(
        &rig,
        Some(Fault::delay(Target::Direct, Duration::from_secs(5))),
    );
    let started = rig.sim.now();
    assert!(matches!(
        receipt.wait_timeout(Duration::from_secs(1)),
        Err(Error::Timeout { .. })
    ));
    assert_eq!((rig.sim.now() - started).as_millis(), 1000);
    receipt.wait_timeout(Duration::MAX).unwrap();
}

#[test]
fn futures_run_on_any_executor() {
    let rig = Rig::new(NVLINK);
    let (receipt, dst, sent) = in_flight(&rig, None);
    pollster::block_on(receipt).unwrap();
    let ferry = rig.clone();
    let back = tokio::runtime::Runtime::new()
        .unwrap()
        .block_on(async move {
            let back = ferry.alloc::<u8>(0, MIB).unwrap();
            tokio::spawn(ferry.start(dst, back).unwrap())
                .await
                .unwrap()
                .unwrap()
                .1
        });
    assert!(rig.to_vec(&back).unwrap() == sent);
}

#[test]
fn a_future_of_a_hung_copy_times_out() {
    let rig = Rig::new(NVLINK);
    let (receipt, ..) = in_flight(&rig, Some(Fault::hang(Target::Direct)));
    assert!(matches!(
        pollster::block_on(receipt),
        Err(Error::Timeout { .. })
    ));
}

#[test]
fn a_sticky_error_or_a_lost_gpu_fails_every_waiter() {
    for (code, is_fatal) in [(220, true), (700, true), (999, false)] {
        let rig = Rig::new(NVLINK);
        let (receipt, mut dst, _) = in_flight(&rig, Some(Fault::poison(Target::Direct, code)));
        let waiters = [true, true, false].map(|awaits| {
            let receipt = receipt.clone();
            std::thread::spawn(move || {
                if awaits {
                    pollster::block_on(receipt)
                } else {
                    receipt.wait()
                }
            })
        });
        let later = || rig.fill(&mut dst, 1).map(drop);
        for error in waiters
            .map(|waiter| waiter.join().unwrap())
            .into_iter()
            .chain(std::iter::once_with(later))
            .map(Result::unwrap_err)
        {
            assert!(
                matches!(error, Error::Cuda { code: found, .. } if found == code),
                "{error}"
            );
            assert_eq!((error.is_fatal(), error.is_retryable()), (is_fatal, false));
        }
    }
}
