//! The library on machines where work gets in the way of other work.

use std::time::Duration;

use gpuferry::diagnostics::CollectiveTrial;
use gpuferry::sim::{Fault, Schedule};
use gpuferry::{Collective, Ferry, Priority, Reduction, Route};

use crate::support::*;

#[test]
fn an_all_reduce_does_not_read_all_pcie_peers_at_once_where_that_collapses() {
    let rig = Rig::timed(
        "format_version = 1\npeer_access = \"all\"\n[[gpu]]\nmodel = \"rtxpro6000\"\ncount = 8",
    );
    let gpus: Vec<usize> = (0..8).collect();
    let sum = Collective::<f32>::all_reduce(Reduction::Sum);
    for (bytes, most_microseconds) in [(80 * KIB, 400), (1280 * KIB, 600)] {
        let measured = CollectiveTrial::new(&sum, &gpus, bytes).run(&rig).unwrap();
        assert_eq!(measured.wrong_elements, 0);
        assert!(
            measured.time.as_micros() < most_microseconds,
            "{:?}",
            measured.time
        );
    }
}

#[test]
fn one_thread_keeps_up_with_eight_gpus_that_meet_in_the_host() {
    // Small rings, which a few megabytes wrap.
    let builder = Ferry::builder().pinned_limit(16 * MIB);
    let rig = Rig::with("dual-socket-8x5090", Schedule::Timed, builder, []);
    let gpus: Vec<usize> = (0..8).collect();
    let trial = CollectiveTrial::new(&Collective::<f32>::all_to_all(), &gpus, 4 * MIB);
    let measured = trial.run(&rig).unwrap();
    assert_eq!(measured.wrong_elements, 0);
    assert!(measured.time.as_micros() < 2500, "{:?}", measured.time);
}

#[test]
fn on_busy_gpus_a_copy_that_launches_no_kernel_keeps_its_route_and_its_speed() {
    for (preset, route) in [
        ("dual-socket-8x5090", Route::Staged),
        (NVLINK, Route::Direct),
    ] {
        let microseconds = |faults: &[Fault]| {
            let rig = Rig::with(preset, Schedule::Timed, Ferry::builder().verify(false), []);
            let rig = rig.with_handle(|ferry| ferry.with_priority(Priority::Urgent));
            faults
                .iter()
                .for_each(|fault| rig.sim.inject(fault.clone()));
            assert_eq!(checked_copy(&rig, 0, 1, 32 * MIB).unwrap(), route);
            let (src, mut dst) = (filled(&rig, 0, 32 * MIB).0, filled(&rig, 1, 32 * MIB).0);
            rig.synchronize().unwrap();
            let started = rig.sim.now();
            rig.copy(&src, &mut dst).unwrap().wait().unwrap();
            (rig.sim.now() - started).as_micros()
        };
        let (idle, busy) = (
            microseconds(&[]),
            microseconds(&[Fault::busy_kernels(Duration::from_millis(1))]),
        );
        assert!(busy.abs_diff(idle) < 10, "{preset}: {busy} µs for {idle}");
    }
}
