//! Wrong bytes in the launches of a caller's graph, and in what those read.

use gpuferry::sim::{Call, Fault, Target};
use gpuferry::{DeviceBuffer, Error, Ferry, Reduction, Route};

use crate::checksums::{Peephole, assert_names};
use crate::ranks::*;
use crate::support::*;

const BAD_LINK: &str = "GPU 0 to GPU 1";

/// Buffers on these GPUs, of which the first has the bytes that are returned. Copies from each to the next are prepared.
fn chain<const N: usize>(ferry: &Ferry, gpus: [usize; N]) -> ([DeviceBuffer<u8>; N], Vec<u8>) {
    let sent = random(5 * KIB);
    let mut buffers = gpus.map(|gpu| ferry.alloc_from(gpu, &random(sent.len())).unwrap());
    ferry.upload(&sent, &mut buffers[0]).unwrap();
    for pair in buffers.windows(2) {
        ferry.prepare_for(&pair[0], &pair[1], None).unwrap();
    }
    (buffers, sent)
}

fn capture(rig: &Rig, calls: impl FnOnce(&Ferry)) -> CallersGraph {
    let stream = rig.stream(0).unwrap();
    CallersGraph::capture(&rig.sim, &stream, || {
        calls(&rig.with_stream(&stream).unwrap())
    })
}

fn copy(ferry: &Ferry, src: &DeviceBuffer<u8>, dst: &mut DeviceBuffer<u8>) {
    ferry.copy(src, dst).unwrap();
}

fn break_once(rig: &Rig) {
    rig.sim
        .inject(Fault::garble(Target::Direct).between(0, 1).times(1));
}

#[track_caller]
fn assert_unreadable(ferry: &Ferry, buffer: &DeviceBuffer<u8>) {
    let outcome = ferry.to_vec(buffer);
    assert!(
        matches!(outcome, Err(Error::HalfWritten { .. })),
        "{:?}",
        outcome.err()
    );
    assert_names(outcome, BAD_LINK);
}

#[test]
fn a_graph_reports_each_bad_launch_and_a_good_one_mends_its_buffer() {
    let rig = Rig::new(NVLINK);
    let (stream, (src, sent)) = (rig.stream(0).unwrap(), filled(&rig, 0, 3 * MIB));
    let mut dst = rig.alloc::<u8>(1, sent.len()).unwrap();
    let peephole = Peephole::new(&rig, &mut dst);
    rig.prepare_for(&src, &dst, None).unwrap();
    let graph = CallersGraph::capture(&rig.sim, &stream, || {
        drop(
            rig.with_stream(&stream)
                .unwrap()
                .copy(&src, &mut dst)
                .unwrap(),
        )
    });
    for (launch, is_bad) in [false, true, true, false, true].into_iter().enumerate() {
        if is_bad {
            rig.sim.inject(Fault::garble(Target::Direct).times(1));
        }
        graph.launch();
        match (is_bad, launch % 2) {
            (false, _) => assert!(rig.to_vec(&dst).unwrap() == sent),
            (true, 0) => assert_names(rig.to_vec(&dst), "GPU 0 to GPU 1"),
            (true, _) => assert_names(rig.synchronize(), "GPU 0 to GPU 1"),
        }
        assert_eq!(
            (peephole.is_all_ones(&rig), rig.to_vec(&dst).is_err()),
            (is_bad, is_bad),
            "launch {launch}"
        );
    }
    assert_eq!(
        rig.copy(&src, &mut dst).unwrap().route(),
        Some(Route::Staged)
    );
    assert!(rig.to_vec(&dst).unwrap() == sent);

    rig.sim.inject(Fault::garble(Target::Direct));
    graph.launch();
    drop(graph);
    assert_names(rig.synchronize(), "GPU 0 to GPU 1");
}

#[test]
fn what_a_launch_goes_on_to_copy_is_unreadable_though_it_overwrites_the_bad_bytes() {
    let rig = Rig::new(NVLINK);
    let ([a, mut b, mut c], sent) = chain(&rig, [0, 1, 1]);
    let (unrelated, other_bytes) = filled(&rig, 1, sent.len());
    rig.prepare_for(&b, &unrelated, None).unwrap();
    let graph = capture(&rig, |ferry| {
        copy(ferry, &a, &mut b);
        copy(ferry, &b, &mut c);
        copy(ferry, &unrelated, &mut b);
    });
    break_once(&rig);
    graph.launch();
    assert_names(rig.to_vec(&c), BAD_LINK);
    assert_unreadable(&rig, &c);
    assert!(rig.to_vec(&unrelated).unwrap() == other_bytes);
    graph.launch();
    assert!(rig.to_vec(&c).unwrap() == sent);

    // No call comes between the bad launch and the good one.
    break_once(&rig);
    (0..2).for_each(|_| graph.launch());
    assert_names(rig.synchronize(), BAD_LINK);
    assert!(rig.to_vec(&c).unwrap() == sent);

    break_once(&rig);
    graph.launch();
    drop(graph);
    assert_names(rig.synchronize(), BAD_LINK);
    assert_unreadable(&rig, &c);
}

#[test]
fn bad_bytes_that_wait_for_the_next_launch_stay_unreadable() {
    let rig = Rig::new(NVLINK);
    let ([a, mut b, mut c], sent) = chain(&rig, [0, 1, 1]);
    let graph = capture(&rig, |ferry| {
        copy(ferry, &b, &mut c);
        copy(ferry, &a, &mut b);
    });
    break_once(&rig);
    (0..2).for_each(|_| graph.launch());
    assert_names(rig.synchronize(), BAD_LINK);
    assert_unreadable(&rig, &c);
    rig.fill(&mut b, 7).unwrap();
    graph.launch();
    assert!(rig.to_vec(&c).unwrap() == vec![7; sent.len()] && rig.to_vec(&b).unwrap() == sent);
}

#[test]
fn a_launch_passes_on_the_failure_of_a_plain_copy_that_has_been_overwritten_since() {
    for is_over in [false, true] {
        let rig = Rig::new(NVLINK);
        let ([a, mut b, mut c], sent) = chain(&rig, [0, 1, 1]);
        let graph = capture(&rig, |ferry| copy(ferry, &b, &mut c));
        break_once(&rig);
        // While this is held, no other call tells of the failure.
        let receipt = rig.copy(&a, &mut b).unwrap();
        graph.launch();
        rig.fill(&mut b, 0).unwrap();
        if is_over {
            rig.let_time_pass(std::time::Duration::from_millis(5));
        }
        assert_names(rig.to_vec(&c), BAD_LINK);
        assert_names(receipt.wait(), BAD_LINK);

        copy(&rig, &a, &mut b);
        assert_unreadable(&rig, &c);
        graph.launch();
        assert!(rig.to_vec(&c).unwrap() == sent);
    }
}

#[test]
fn a_launch_passes_on_the_failure_of_a_call() {
    let rig = Rig::new(NVLINK);
    let ([a, mut b, mut c], _) = chain(&rig, [0, 1, 1]);
    let graph = capture(&rig, |ferry| copy(ferry, &b, &mut c));
    rig.sim
        .inject(Fault::fail(Call::LaunchKernel, 999).after(1).times(1));
    rig.copy(&a, &mut b).unwrap_err();
    // A launch that nothing can refuse reads those bytes, also once its output has been overwritten.
    for _ in 0..2 {
        graph.launch();
        assert!(matches!(rig.to_vec(&c), Err(Error::HalfWritten { .. })));
        rig.fill(&mut c, 7).unwrap();
        assert!(rig.to_vec(&c).unwrap() == vec![7; c.len()]);
    }
}

#[test]
fn a_failure_reaches_the_graphs_that_share_memory_and_no_other() {
    let rig = Rig::new(NVLINK);
    let ([a, mut b, mut c, mut d], sent) = chain(&rig, [0, 1, 1, 1]);
    let ([apart, mut elsewhere], other_bytes) = chain(&rig, [0, 1]);
    let graphs = [
        capture(&rig, |ferry| copy(ferry, &a, &mut b)),
        capture(&rig, |ferry| copy(ferry, &b, &mut c)),
        capture(&rig, |ferry| copy(ferry, &c, &mut d)),
        capture(&rig, |ferry| copy(ferry, &apart, &mut elsewhere)),
    ];
    let stream = rig.stream(0).unwrap();
    let launch = |graph: &CallersGraph| graph.launch_on(&stream);
    break_once(&rig);
    graphs.iter().for_each(launch);
    assert_names(rig.to_vec(&d), BAD_LINK);
    assert_unreadable(&rig, &d);
    assert!(rig.to_vec(&elsewhere).unwrap() == other_bytes);
    graphs.iter().rev().for_each(launch);
    assert_unreadable(&rig, &d);
    for graph in &graphs {
        launch(graph);
        rig.synchronize().unwrap();
    }
    assert!(rig.to_vec(&d).unwrap() == sent);
}

#[test]
fn a_callers_kernels_mend_nothing_and_their_buffers_are_not_marked() {
    let rig = Rig::new(NVLINK);
    let ([a, mut b, mut c], _) = chain(&rig, [0, 1, 1]);
    let ((mut weights, kept), stream) = (filled(&rig, 1, KIB), rig.stream(1).unwrap());
    let first = capture(&rig, |ferry| copy(ferry, &a, &mut b));
    let second = CallersGraph::capture(&rig.sim, &stream, || {
        b.use_on(&stream, |_| ()).unwrap();
        weights.use_on(&stream, |_| ()).unwrap();
        copy(&rig.with_stream(&stream).unwrap(), &b, &mut c);
    });
    break_once(&rig);
    first.launch();
    assert_names(rig.synchronize(), BAD_LINK);
    second.launch();
    [&b, &c]
        .into_iter()
        .for_each(|buffer| assert_unreadable(&rig, buffer));
    assert!(rig.to_vec(&weights).unwrap() == kept);
}

#[test]
fn a_graph_that_is_captured_later_can_carry_bad_bytes_to_an_older_one() {
    let rig = Rig::new(NVLINK);
    let ([a, mut b, mut c, mut d], _) = chain(&rig, [0, 1, 1, 1]);
    let first = capture(&rig, |ferry| copy(ferry, &a, &mut b));
    let last = capture(&rig, |ferry| copy(ferry, &c, &mut d));
    break_once(&rig);
    first.launch();
    assert_names(rig.synchronize(), BAD_LINK);
    let (between, stream) = (
        capture(&rig, |ferry| copy(ferry, &b, &mut c)),
        rig.stream(0).unwrap(),
    );
    between.launch_on(&stream);
    last.launch_on(&stream);
    assert_unreadable(&rig, &d);
}

#[test]
fn a_graph_without_events_may_have_been_launched_at_any_time() {
    let rig = Rig::new(NVLINK);
    let (mut owners, sent) = chain(&rig, [0, 1, 1]);
    let stream = rig.stream(1).unwrap();
    let ([a, others @ ..], raw) = (&mut owners, stream.as_raw());
    let [mut b, mut c] = others.each_mut().map(|owner| {
        let address = owner.use_on(&stream, |address| address).unwrap();
        // SAFETY: the owners outlive these, and only that stream uses their memory.
        unsafe { rig.adopt::<u8>(1, address, sent.len(), Some(raw), ()) }.unwrap()
    });
    let graph = CallersGraph::capture(&rig.sim, &stream, || copy(&rig, &b, &mut c));
    break_once(&rig);
    assert_names(rig.copy(a, &mut b).unwrap().wait(), BAD_LINK);
    rig.fill(&mut c, 7).unwrap();
    graph.launch();
    assert_unreadable(&rig, &c);
    copy(&rig, a, &mut b);
    rig.fill(&mut c, 7).unwrap();
    graph.launch();
    assert!(rig.to_vec(&c).unwrap() == sent);
}

#[test]
fn every_launch_of_a_group_that_has_failed_leaves_its_output_unreadable() {
    try_with(&on(NVLINK, &[0, 1]), |ferry, sim, group| {
        let mut first = group.unwrap();
        let stream = ferry.stream(first.gpu()).unwrap();
        let on_stream = ferry.with_stream(&stream).unwrap();
        let mut group = first.split_onto(&on_stream, Some(0), 0).unwrap().unwrap();
        let (mut buffer, _) = filled(ferry, group.gpu(), KIB);
        let graph = CallersGraph::capture(sim, &stream, || {
            group.all_reduce(&mut buffer, Reduction::Max).unwrap();
        });
        sim.inject(Fault::garble(Target::Direct));
        graph.launch();
        assert_names(ferry.synchronize(), "");
        ferry.fill(&mut buffer, 7).unwrap();
        assert!(ferry.to_vec(&buffer).unwrap() == [7; KIB]);
        graph.launch();
        drop(graph);
        ferry.synchronize().unwrap();
        assert!(matches!(
            ferry.to_vec(&buffer),
            Err(Error::HalfWritten { .. })
        ));
    });
}

#[test]
fn the_same_calls_can_be_captured_again_and_then_take_another_route() {
    let rig = Rig::new(NVLINK);
    let ([a, mut b, mut c], sent) = chain(&rig, [0, 1, 1]);
    for is_bad in [true, false] {
        rig.prepare_for(&a, &b, None).unwrap();
        let graph = capture(&rig, |ferry| {
            copy(ferry, &a, &mut b);
            copy(ferry, &b, &mut c);
        });
        rig.sim.inject(Fault::garble(Target::Direct));
        graph.launch();
        assert_eq!(rig.to_vec(&c).ok(), (!is_bad).then(|| sent.clone()));
    }
}

#[test]
fn a_group_is_not_sent_what_a_bad_launch_has_left() {
    for is_queued in [false, true] {
        try_with(&on("hgx-8xh100", &[1, 2]), |ferry, sim, group| {
            let mut group = group.unwrap();
            group.set_queued(is_queued).unwrap();
            if group.rank() == 1 {
                let mut received = ferry.alloc::<u8>(2, 5 * KIB).unwrap();
                group
                    .recv(0, &mut received)
                    .and_then(|receipt| receipt.wait())
                    .unwrap_err();
                return;
            }
            let (([a, mut b], _), stream) = (chain(ferry, [0, 1]), ferry.stream(0).unwrap());
            let on_stream = ferry.with_stream(&stream).unwrap();
            let graph = CallersGraph::capture(sim, &stream, || copy(&on_stream, &a, &mut b));
            sim.inject(Fault::garble(Target::Direct).between(0, 1));
            graph.launch();
            assert_names(group.send(1, &b), BAD_LINK);
        });
    }
}

#[test]
fn a_launch_whose_verdict_is_lost_has_the_right_bytes_or_is_an_error() {
    let rig = Rig::new(NVLINK);
    let ([a, mut b], sent) = chain(&rig, [0, 1]);
    drop(capture(&rig, |ferry| copy(ferry, &a, &mut b)));
    rig.sim.inject(Fault::drop(Call::LaunchKernel));
    let graph = capture(&rig, |ferry| copy(ferry, &a, &mut b));
    rig.sim.repair();
    graph.launch();
    assert!(rig.to_vec(&b).unwrap() == sent);
    break_once(&rig);
    graph.launch();
    assert!(rig.to_vec(&b).unwrap_err().is_fatal());
    // The context can no longer destroy it.
    std::mem::forget(graph);
}

#[test]
fn a_launch_on_bad_bytes_is_marked_whichever_of_the_reviews_calls_fails() {
    for (call, after) in [Call::EventQuery, Call::EventCreate, Call::EventRecord]
        .into_iter()
        .flat_map(|call| (0..10).map(move |after| (call, after)))
    {
        let rig = Rig::new(NVLINK);
        let ([a, mut b, mut c], _) = chain(&rig, [0, 1, 1]);
        let graph = capture(&rig, |ferry| copy(ferry, &b, &mut c));
        break_once(&rig);
        assert_names(rig.copy(&a, &mut b).unwrap().wait(), BAD_LINK);
        for is_faulty_before in [true, false] {
            let fail = || rig.sim.inject(Fault::fail(call, 1).after(after).times(1));
            is_faulty_before.then(fail);
            _ = rig.fill(&mut c, 7);
            graph.launch();
            (!is_faulty_before).then(fail);
            assert!(rig.to_vec(&c).is_err(), "{call:?} after {after}");
            rig.sim.repair();
            assert!(rig.to_vec(&c).is_err(), "{call:?} after {after}");
        }
    }
}
