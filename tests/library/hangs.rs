//! Work, and calls, that never finish.

use std::time::Duration;

use gpuferry::sim::{Call, Fault, Part, Schedule, Target};
use gpuferry::{Error, Route};

use crate::support::*;

#[test]
fn a_hung_peer_link_is_staged_round_and_nccl_is_never_started_on_it() {
    let rig = Rig::faulty(
        NVLINK,
        [
            Fault::hang(Target::Direct),
            Fault::poison(Call::NcclCommInit, 700),
        ],
    );
    assert_eq!(checked_copy(&rig, 0, 1, MIB).unwrap(), Route::Staged);
    let plan = rig.plan(0, 1, MIB).unwrap();
    assert!(
        why_not(&plan, Route::Direct).contains("unproven") && plan.rejected()[1].is_retryable(),
        "{plan}"
    );
    assert!(
        checked_copy(&rig.with_route(Route::Nccl), 0, 1, 9)
            .unwrap_err()
            .is_retryable()
    );
    assert!(rig.sim.now() < Duration::from_secs(10));
}

#[test]
fn a_hang_that_blocks_the_whole_gpu_is_an_error() {
    let rig = Rig::faulty(NVLINK, [Fault::stall(Target::Direct)]);
    let error = checked_copy(&rig, 0, 1, MIB).unwrap_err();
    assert!(
        matches!(error, Error::NoRoute { .. }) && error.to_string().contains("GPU 0 and the host"),
        "{error}"
    );
}

#[test]
fn a_probe_that_was_only_slow_can_be_tried_again() {
    let rig = Rig::faulty(
        NVLINK,
        [Fault::delay(Target::Direct, Duration::from_secs(3)).times(1)],
    );
    assert_eq!(checked_copy(&rig, 0, 1, MIB).unwrap(), Route::Staged);
    assert_eq!(rig.prepare(0, 1, MIB).unwrap().route(), Route::Direct);
    assert_eq!(checked_copy(&rig, 0, 1, MIB).unwrap(), Route::Direct);
    // Nothing waits for a probe that has been given up.
    rig.let_time_pass(Duration::from_secs(1));
    rig.synchronize().unwrap();
    rig.assert_nothing_leaks();
}

#[test]
fn a_call_that_blocks_in_a_probe_does_not_block_the_caller() {
    let brief = Duration::from_millis(500);
    let rig = Rig::with(
        NVLINK,
        Schedule::Late,
        small().timeout(brief).probe_timeout(brief),
        [Fault::hang(Call::CtxEnablePeerAccess)],
    );
    assert_eq!(checked_copy(&rig, 0, 1, KIB).unwrap(), Route::Staged);
    rig.sim.repair();
}

#[test]
fn a_timeout_frees_nothing_and_the_copy_may_yet_land() {
    let rig = Rig::new(NVLINK);
    let ((src, sent), mut dst) = (filled(&rig, 0, MIB), rig.alloc::<u8>(1, MIB).unwrap());
    rig.prepare(0, 1, MIB).unwrap();
    rig.sim.inject(Fault::hang(Target::Direct).times(1));
    let receipt = rig.copy(&src, &mut dst).unwrap();
    let error = receipt.wait().unwrap_err();
    assert!(
        matches!(error, Error::Timeout { gpu: Some(1), .. }) && error.is_retryable(),
        "{error}"
    );
    drop(src);
    let (_successor, _) = filled(&rig, 0, MIB);
    assert_eq!(
        checked_copy(&rig, 0, 1, MIB).unwrap(),
        Route::Direct,
        "later copies are not queued behind it"
    );
    rig.sim.repair();
    receipt.wait().unwrap();
    assert_eq!(rig.to_vec(&dst).unwrap(), sent);
    drop((dst, receipt, _successor));
    rig.assert_nothing_leaks();
}

#[test]
fn a_copy_longer_than_the_drivers_queue_never_blocks_in_the_driver() {
    let rig = Rig::with(GEFORCE, Schedule::Late, small().pinned_limit(64 * KIB), []);
    assert_eq!(
        checked_copy(&rig.with_route(Route::Staged), 7, 0, 6 * MIB).unwrap(),
        Route::Staged
    );
    let (src, mut dst) = (
        rig.alloc::<u8>(7, 6 * MIB).unwrap(),
        rig.alloc(0, 6 * MIB).unwrap(),
    );
    rig.sim.inject(Fault::hang(Target::Host).on(7));
    assert!(matches!(
        rig.with_route(Route::Staged).copy(&src, &mut dst),
        Err(Error::Timeout { .. })
    ));
    drop((src, dst));
    assert!(
        checked_copy(&rig, 1, 2, 100 * KIB).is_ok(),
        "other pairs do not inherit its ring"
    );
}

#[test]
fn nccl_that_hangs_or_fails_is_aborted() {
    let faults = [
        (Fault::hang(Target::Nccl), "unproven"),
        (Fault::hang(Call::NcclCommInit).on(1), "unproven"),
        (Fault::fail(Call::NcclCommInit, 1).on(1), "GPU memory"),
        (Fault::fail(Call::NcclCommInit, 2), "/dev/shm"),
        (Fault::fail(Call::NcclSend, 2), "/dev/shm"),
        (Fault::fail(Target::Nccl, 6), "NCCL error 6"),
        (Fault::missing(Part::Nccl), "missing"),
        (
            Fault::answer(Call::NcclGetVersion, 22_606),
            "NCCL 2.26.6 is too old; install 2.27.3 or later, as with `pip install",
        ),
    ];
    for (fault, cause) in faults {
        let rig = Rig::faulty(GEFORCE, [fault]);
        let error = checked_copy(&rig.with_route(Route::Nccl), 1, 0, MIB).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(rig.sim.usage().communicators, 0);
        checked_copy(&rig, 1, 0, MIB).unwrap();
        drop(error);
        rig.assert_nothing_leaks();
    }
}

#[test]
fn an_abort_that_hangs_does_not_hold_the_caller() {
    let rig = Rig::faulty(
        GEFORCE,
        [
            Fault::fail(Target::Nccl, 6),
            Fault::hang(Call::NcclCommAbort),
        ],
    );
    assert!(checked_copy(&rig.with_route(Route::Nccl), 1, 0, 99).is_err());
    assert_eq!(
        rig.sim.usage().faults_fired,
        3,
        "both ranks are being aborted at once"
    );
    rig.sim.repair();
    assert!(eventually(|| rig.sim.usage().communicators == 0));
}

#[test]
fn bytes_that_an_aborted_message_never_brought_are_not_passed_on() {
    let rig = Rig::new(NVLINK);
    let nccl = rig.with_route(Route::Nccl);
    nccl.prepare(0, 1, MIB).and(rig.prepare(1, 1, MIB)).unwrap();
    let ((src, sent), mut middle, mut last) = (
        filled(&rig, 0, MIB),
        rig.alloc::<u8>(1, MIB).unwrap(),
        rig.alloc::<u8>(1, MIB).unwrap(),
    );
    rig.sim.inject(Fault::fail(Target::Nccl, 6));
    nccl.copy(&src, &mut middle).unwrap();
    rig.copy(&middle, &mut last).unwrap();
    assert!(matches!(
        rig.to_vec(&last),
        Err(Error::Nccl { code: 6, .. })
    ));
    rig.copy(&src, &mut last).unwrap();
    assert_eq!(
        rig.to_vec(&last).unwrap(),
        sent,
        "overwriting it makes it good again"
    );
}

#[test]
fn two_threads_can_send_each_other_by_nccl_and_drop_buffers_meanwhile() {
    let rig = Rig::new(NVLINK);
    let nccl = rig.with_route(Route::Nccl);
    std::thread::scope(|scope| {
        for (from, to) in [(0, 1), (1, 0)] {
            let nccl = &nccl;
            scope.spawn(move || {
                (1..20).for_each(|round| {
                    assert_eq!(
                        checked_copy(nccl, from, to, round * 9999).unwrap(),
                        Route::Nccl
                    )
                })
            });
        }
    });
}
