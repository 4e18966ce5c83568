//! A `Ferry`'s own collectives as a kernel on each GPU.

use gpuferry::diagnostics::{CollectiveMeasurement, CollectiveTrial};
use gpuferry::half::bf16;
use gpuferry::sim::{Fault, Schedule, Target};
use gpuferry::{Collective, Error, Ferry, Reduction, Runner};

use crate::support::collectives::Case;
use crate::support::*;

const ALL: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

/// Small rings leave no room for channels.
fn late() -> Rig {
    Rig::with(GEFORCE, Schedule::Late, Ferry::builder(), [])
}

fn small_sum(ferry: &Ferry, gpus: &[usize]) -> CollectiveMeasurement {
    let sum = Collective::<bf16>::all_reduce(Reduction::Sum);
    let measured = CollectiveTrial::new(&sum, gpus, 16 * KIB)
        .iterations(10)
        .run(ferry)
        .unwrap();
    assert_eq!(measured.wrong_elements, 0);
    measured
}

#[test]
fn a_small_collective_is_a_launch_on_each_gpu_unless_kernels_are_disabled() {
    let by_kernels = small_sum(&Rig::timed(GEFORCE), &ALL);
    let builder = Ferry::builder().disable_runner(Runner::Kernels);
    let by_the_host = small_sum(&Rig::with(GEFORCE, Schedule::Timed, builder, []), &ALL);
    assert!(by_kernels.is_by_kernels && !by_the_host.is_by_kernels);
    assert_eq!(by_kernels.digest, by_the_host.digest);
    assert!(by_kernels.time < by_the_host.time);
    assert!(
        by_kernels.driver_calls <= Some(6 * ALL.len() as u64),
        "{by_kernels:?}"
    );
}

#[test]
fn a_call_by_kernels_warms_up_a_capture_and_replays_mix_with_such_calls() {
    let (rig, gpus) = (late(), [0, 1, 2, 4, 5, 6]);
    assert!(small_sum(&rig, &gpus).is_by_kernels);
    let (stream, random) = (rig.stream(0).unwrap(), &mut fastrand::Rng::with_seed(1));
    let mut buffers = gpus.map(|gpu| rig.alloc::<f32>(gpu, 4 * KIB).unwrap());
    let on_stream = rig.with_stream(&stream).unwrap();
    let mut gather = || on_stream.collective_in_place(&Collective::all_gather(), &mut buffers);
    gather().unwrap();
    let graph = CallersGraph::capture(&rig.sim, &stream, || _ = gather().unwrap());
    for _ in 0..3 {
        let case = Case::<f32>::new(random, &gpus, 2, 4 * KIB, true);
        for (buffer, (_, elements)) in buffers.iter_mut().zip(&case.inputs) {
            rig.upload(elements, buffer).unwrap();
        }
        graph.launch();
        Case::<f32>::new(random, &gpus, 0, 999, false)
            .run(&rig)
            .unwrap();
        case.check(&rig, &buffers).unwrap();
    }
}

#[test]
fn a_kernel_that_goes_bad_gives_an_error_and_then_the_host_takes_over() {
    let (rig, gpus) = (late(), [0, 1, 2, 4, 5, 6]);
    let case = Case::<f32>::new(&mut fastrand::Rng::with_seed(1), &gpus, 0, 4 * KIB, false);
    case.run(&rig).unwrap();
    rig.sim.inject(Fault::garble(Target::Kernel).times(1));
    let error = case.run(&rig).unwrap_err();
    assert!(matches!(error, Error::Corrupted { .. }), "{error}");
    case.run(&rig).unwrap();
}

#[test]
fn a_call_in_flight_outlasts_the_verdict_on_its_kernels() {
    let (rig, gpus) = (late(), [0, 1, 2, 4, 5, 6]);
    let case = Case::<f32>::new(&mut fastrand::Rng::with_seed(1), &gpus, 0, 4 * KIB, false);
    case.run(&rig).unwrap();
    let delay = Fault::delay(Target::Kernel, std::time::Duration::from_millis(1));
    rig.sim.inject(delay.on(6));
    let (receipt, outputs) = case.queue(&rig).unwrap();
    rig.reprobe();
    receipt.wait().unwrap();
    case.check(&rig, &outputs).unwrap();
}
