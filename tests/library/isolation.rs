//! One caller's stall, or one pair's, delays nobody else.
//!
//! A test that goes wrong here waits for a deadline that is far off, and fails its own.

use std::io::{self, Read, Write};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use gpuferry::sim::{Call, Fault, Schedule, Target};
use gpuferry::{Error, Ferry, Route};

use crate::support::*;

const NVSWITCH: &str = "hgx-8xh100";

/// Runs `work` on another thread, and says whether it ends while something else is stalled.
/// `release` then ends that stall.
fn is_not_held_up(work: impl FnOnce() + Send, release: impl FnOnce()) -> bool {
    std::thread::scope(|scope| {
        let thread = scope.spawn(work);
        let has_ended = eventually(|| thread.is_finished());
        release();
        has_ended
    })
}

#[test]
fn a_pair_whose_setup_hangs_delays_no_other() {
    let rig = Rig::new(NVSWITCH);
    checked_copy(&rig, 6, 7, KIB).unwrap();
    rig.sim
        .inject(Fault::hang(Call::CtxEnablePeerAccess).on(0).times(1));
    std::thread::scope(|scope| {
        scope.spawn(|| checked_copy(&rig, 0, 1, KIB).unwrap());
        assert!(eventually(|| rig.sim.usage().faults_fired == 1));
        let others = || {
            for (from, to) in [(6, 7), (2, 3), (1, 2)] {
                assert_eq!(
                    checked_copy(&rig, from, to, 2 * MIB).unwrap(),
                    Route::Direct
                );
            }
        };
        assert!(is_not_held_up(others, || rig.sim.repair()));
    });
}

#[test]
fn sixteen_threads_go_on_while_another_is_blocked_in_the_driver() {
    let calls = [
        Call::Memcpy,
        Call::EventRecord,
        Call::EventQuery,
        Call::MemAlloc,
    ];
    for call in calls {
        let rig = Rig::new(GEFORCE);
        let staged = rig.with_route(Route::Staged);
        let copy = |from, to| checked_copy(&staged, from, to, 10 * KIB).unwrap();
        copy(0, 1);
        rig.sim.inject(Fault::hang(call).on(0).times(1));
        std::thread::scope(|scope| {
            scope.spawn(|| copy(0, 1));
            assert!(eventually(|| rig.sim.usage().faults_fired == 1));
            let others = || {
                std::thread::scope(|scope| {
                    for thread in 0..16 {
                        scope.spawn(move || copy(2 + thread % 6, 2 + ((thread % 6) ^ 1)));
                    }
                });
            };
            assert!(is_not_held_up(others, || rig.sim.repair()), "{call:?}");
        });
    }
}

#[test]
fn a_progress_callback_holds_nothing() {
    let rig = Rig::with(NVSWITCH, Schedule::Late, small().pinned_limit(64 * KIB), []);
    let (entered, stalls) = mpsc::channel();
    let gate = std::sync::Arc::new(Mutex::new(()));
    let closed = gate.lock().unwrap();
    let for_callback = gate.clone();
    let stalling = rig.with_progress(move |_, _| {
        _ = entered.send(());
        drop(for_callback.lock());
    });
    std::thread::scope(|scope| {
        // More of them than there are rings.
        for route in [
            Route::Driver,
            Route::Staged,
            Route::Staged,
            Route::Staged,
            Route::Staged,
        ] {
            let (src, sent) = filled(&rig, 0, 100 * KIB);
            let (rig, ferry) = (&rig, stalling.with_route(route));
            scope.spawn(move || {
                let mut dst = rig.alloc::<u8>(1, sent.len()).unwrap();
                ferry.copy(&src, &mut dst).unwrap();
                assert!(rig.to_vec(&dst).unwrap() == sent);
            });
            stalls.recv().unwrap();
        }
        let others = || {
            assert_eq!(checked_copy(&rig, 0, 1, MIB).unwrap(), Route::Direct);
            checked_copy(&rig.with_route(Route::Staged), 2, 3, MIB).unwrap();
        };
        assert!(is_not_held_up(others, || drop(closed)));
    });
}

/// A client that says when it is first called, and then stalls until the gate opens.
struct Client<'a> {
    bytes: io::Cursor<Vec<u8>>,
    called: mpsc::Sender<()>,
    gate: &'a Mutex<()>,
}

impl Client<'_> {
    fn stall(&mut self) {
        _ = self.called.send(());
        drop(self.gate.lock());
    }
}

impl Read for Client<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.stall();
        self.bytes.read(out)
    }
}

impl Write for Client<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stall();
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn stalled_readers_and_writers_delay_only_themselves() {
    let settings = [
        (Ferry::builder(), 64),
        (small(), 200 * KIB),
        (small().pinned_limit(64 * KIB), 64),
    ];
    for (builder, len) in settings {
        let rig = Rig::with(NVSWITCH, Schedule::Late, builder, []);
        let gate = Mutex::new(());
        let closed = gate.lock().unwrap();
        std::thread::scope(|scope| {
            for index in 0..40 {
                let (mut buffer, sent) = filled(&rig, 0, len);
                let (called, is_called) = mpsc::channel();
                let mut client = Client {
                    bytes: io::Cursor::new(random(len)),
                    called,
                    gate: &gate,
                };
                let rig = &rig;
                scope.spawn(move || {
                    if index % 2 == 0 {
                        rig.upload_from(&mut client, &mut buffer).unwrap();
                        assert!(rig.to_vec(&buffer).unwrap() == client.bytes.into_inner());
                    } else {
                        rig.download_to(&buffer, &mut client).unwrap();
                        assert!(client.bytes.into_inner() == sent);
                    }
                });
                is_called.recv().unwrap();
            }
            let others = || {
                assert_eq!(checked_copy(&rig, 6, 7, 2 * MIB).unwrap(), Route::Direct);
                checked_copy(&rig.with_route(Route::Staged), 0, 3, 2 * MIB).unwrap();
                checked_copy(&rig, 0, 0, 4).unwrap();
            };
            assert!(is_not_held_up(others, || drop(closed)));
        });
    }
}

#[test]
fn a_copy_does_not_wait_behind_an_unrelated_callers_kernel() {
    for (preset, len) in [(GEFORCE, 300 * KIB), (GEFORCE, 2 * MIB), (NVLINK, KIB)] {
        let rig = Rig::with(preset, Schedule::Timed, small(), []);
        let stream = rig.stream(0).unwrap();
        let ((src, sent), mut dst) = (filled(&rig, 0, len), rig.alloc::<u8>(1, len).unwrap());
        let mut other = rig.alloc::<u8>(0, len).unwrap();
        rig.prepare(0, 1, len).and(rig.prepare(0, 0, len)).unwrap();
        // This stands for a kernel that runs for a second.
        rig.sim
            .inject(Fault::delay(Target::Local, Duration::from_secs(1)).times(1));
        let ordered = rig.with_stream(&stream).unwrap();
        ordered.copy(&src, &mut other).unwrap();
        let late = ordered.copy(&src, &mut dst).unwrap();
        checked_copy(&rig, 0, 1, len).unwrap();
        assert!(!late.is_done().unwrap(), "{preset}, {len} bytes");
        assert!(rig.to_vec(&dst).unwrap() == sent);
    }
}

#[test]
fn polling_does_not_wait_for_an_abort_that_hangs() {
    for awaits in [false, true] {
        let rig = Rig::new(NVLINK);
        let nccl = rig.with_route(Route::Nccl);
        let (src, mut dst) = (
            rig.alloc::<u8>(0, MIB).unwrap(),
            rig.alloc::<u8>(1, MIB).unwrap(),
        );
        nccl.prepare(0, 1, MIB).unwrap();
        rig.sim.inject(Fault::fail(Target::Nccl, 6));
        rig.sim.inject(Fault::hang(Call::NcclCommAbort));
        let receipt = nccl.copy(&src, &mut dst).unwrap();
        let started = std::time::Instant::now();
        let error = match awaits {
            true => pollster::block_on(receipt).unwrap_err(),
            false => (0..1000).find_map(|_| receipt.is_done().err()).unwrap(),
        };
        // Whoever waits for an abort gives it three seconds.
        assert!(started.elapsed() < Duration::from_secs(3));
        assert!(matches!(error, Error::Nccl { code: 6, .. }), "{error}");
        assert!(eventually(|| rig.sim.usage().faults_fired == 3));
        rig.sim.repair();
    }
}

#[test]
fn a_shortage_is_no_verdict_and_the_route_comes_back_by_itself() {
    let rig = Rig::new(NVLINK);
    let ((src, sent), mut dst) = (filled(&rig, 0, 2 * MIB), filled(&rig, 1, 2 * MIB).0);
    rig.synchronize().unwrap();
    // The probe finds no room for its buffer, even after reclaiming.
    rig.sim.inject(Fault::fail(Call::MemAlloc, 2).times(2));
    assert_eq!(
        rig.copy(&src, &mut dst).unwrap().route(),
        Some(Route::Staged)
    );
    let plan = rig.plan(0, 1, 2 * MIB).unwrap();
    let reason = why_not(&plan, Route::Direct);
    assert!(
        reason.contains("could not be probed yet") && !reason.contains("IOMMU"),
        "{reason}"
    );
    assert_eq!(
        rig.copy(&src, &mut dst).unwrap().route(),
        Some(Route::Direct)
    );
    assert!(rig.to_vec(&dst).unwrap() == sent);
}

#[test]
fn a_route_whose_probe_hung_is_tried_again_once_that_is_over() {
    let rig = Rig::with(
        NVLINK,
        Schedule::Timed,
        small(),
        [Fault::hang(Target::Direct)],
    );
    let pass_time = || rig.let_time_pass(Duration::from_secs(100));
    assert_eq!(checked_copy(&rig, 0, 1, MIB).unwrap(), Route::Staged);
    pass_time();
    let before = rig.sim.now();
    assert_eq!(checked_copy(&rig, 0, 1, MIB).unwrap(), Route::Staged);
    assert!(
        rig.sim.now() - before < Duration::from_millis(10),
        "no probe waits behind the hang"
    );
    rig.sim.repair();
    pass_time();
    assert_eq!(checked_copy(&rig, 0, 1, MIB).unwrap(), Route::Direct);
}
