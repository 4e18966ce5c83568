//! Copies in a caller's graph, and batches that are replayed.

use std::sync::Arc;

use gpuferry::sim::{Call, Fault, Target};
use gpuferry::{Batch, BlockMap, Error, Receipt, Result, Route};

use crate::batches::{Copies, among_four};
use crate::support::*;

fn assert_refused(outcome: Result<Receipt>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(
        matches!(error, Error::Capturing { gpu: 0, .. }) && error.to_string().contains(words),
        "{error}"
    );
}

#[test]
fn a_chain_of_captured_copies_is_right_at_every_launch() {
    const LEN: usize = 300 * KIB;
    for preset in [GEFORCE, "dgx1-v100", "4xa100-mesh"] {
        let rig = Rig::new(preset).with_handle(|ferry| ferry.with_via([1, 2]).unwrap());
        let stream = rig.stream(0).unwrap();
        let on_stream = rig.with_stream(&stream).unwrap();
        let [mut first, mut second] = [0, 3].map(|gpu| rig.alloc::<u8>(gpu, LEN).unwrap());
        let mut pinned = rig.alloc_pinned::<u8>(0, LEN).unwrap();
        let mut lasts = [1, 2].map(|gpu| rig.alloc::<u8>(gpu, LEN).unwrap());
        let swap = BlockMap::new(LEN / 2, [(0, 1), (1, 0)]).unwrap();
        let mut chain = |first: &_| {
            on_stream.copy(first, &mut second).unwrap();
            on_stream.copy_blocks(&second, &mut pinned, &swap).unwrap();
            on_stream.broadcast(&pinned, &mut lasts).unwrap()
        };
        // The warm-up is still in flight when the capture begins.
        chain(&first);
        let graph = CallersGraph::capture(&rig.sim, &stream, || {
            assert!(
                chain(&first)
                    .wait()
                    .unwrap_err()
                    .to_string()
                    .contains("captured into a graph")
            );
        });
        for _ in 0..3 {
            let mut sent = random(LEN);
            on_stream.upload(&sent, &mut first).unwrap();
            graph.launch();
            sent.rotate_left(LEN / 2);
            assert!(
                lasts
                    .iter()
                    .all(|last| on_stream.to_vec(last).unwrap() == sent)
            );
        }
    }
}

#[test]
fn the_graph_keeps_what_it_needs_until_its_last_launch_is_over() {
    let rig = Rig::new(GEFORCE);
    let (sim, stream) = (rig.sim.clone(), rig.stream(0).unwrap());
    let ((mut owner, sent), token) = (filled(&rig, 0, 300 * KIB), Arc::new(()));
    let address = owner.use_on(&stream, |address| address).unwrap();
    // SAFETY: `owner` keeps the memory, and nothing else uses it.
    let src =
        unsafe { rig.adopt::<u8>(0, address, sent.len(), None, (owner, token.clone())) }.unwrap();
    let mut dst = rig.alloc::<u8>(7, sent.len()).unwrap();
    let mut scratch = rig.alloc::<u8>(0, 64).unwrap();
    rig.prepare_for(&src, &dst, None).unwrap();
    let graph = CallersGraph::capture(&sim, &stream, || {
        rig.with_stream(&stream)
            .unwrap()
            .copy(&src, &mut dst)
            .unwrap();
        let fill = |address| {
            sim.driver()
                .fill(address, 64, [1; 4], stream.as_raw() as u64)
        };
        scratch.use_on(&stream, fill).unwrap().unwrap();
    });
    drop((src, scratch));
    rig.synchronize().unwrap();
    graph.launch();
    drop(graph);
    assert_eq!(Arc::strong_count(&token), 2);
    assert!(rig.with_stream(&stream).unwrap().to_vec(&dst).unwrap() == sent);
    assert!(eventually(
        || rig.synchronize().is_ok() && Arc::strong_count(&token) == 1
    ));
    drop((dst, stream));
    rig.assert_nothing_leaks();
}

#[test]
fn copies_that_are_captured_on_one_stream_share_a_ring() {
    let rig = Rig::new(GEFORCE);
    let stream = rig.stream(0).unwrap();
    let on_stream = rig.with_stream(&stream).unwrap();
    let mut layers: Vec<_> = (0..20)
        .map(|_| Copies::new(&rig, [(0, 7, 300 * KIB)]))
        .collect();
    rig.prepare_batch(&mut layers[0].batch).unwrap();
    let before = rig.sim.usage().pinned_bytes;
    let graph = CallersGraph::capture(&rig.sim, &stream, || {
        for layer in &mut layers {
            on_stream.replay_batch(&mut layer.batch).unwrap();
        }
    });
    assert!(rig.sim.usage().pinned_bytes - before < MIB as u64);
    graph.launch();
    for layer in &layers {
        layer.check(&on_stream);
    }
}

#[test]
fn what_cannot_be_captured_is_refused_and_the_capture_goes_on() {
    let rig = Rig::new(NVLINK);
    let (stream, other) = (rig.stream(0).unwrap(), rig.stream(1).unwrap());
    let on_stream = rig.with_stream(&stream).unwrap();
    let ((src, sent), mut dst, mut near) = (
        filled(&rig, 0, 99),
        rig.alloc(1, 99).unwrap(),
        rig.alloc(0, 99).unwrap(),
    );
    let by_nccl = on_stream.with_route(Route::Nccl);
    by_nccl.prepare(0, 1, 99).unwrap();
    let graph = CallersGraph::capture(&rig.sim, &stream, || {
        assert_refused(on_stream.copy(&src, &mut near), "call `prepare_for`");
        assert_refused(
            by_nccl.copy(&src, &mut dst),
            "NCCL cannot be put in a graph",
        );
        assert_refused(
            on_stream.with_stream(&other).unwrap().copy(&src, &mut dst),
            "join the capture",
        );
        assert_refused(on_stream.fill(&mut near, 1), "before or after the capture");
        assert_refused(rig.record(&stream), "before or after the capture");
        assert!(matches!(
            on_stream.upload(&sent, &mut near),
            Err(Error::Capturing { .. })
        ));
        let started = on_stream.start(rig.alloc::<u8>(0, 9).unwrap(), rig.alloc(1, 9).unwrap());
        assert!(matches!(
            started.unwrap_err().error(),
            Error::Capturing { .. }
        ));
        let mut batch = Batch::new();
        let (from, to) = (batch.host_source(&sent), batch.destination(&mut near));
        batch.copy(from, to).unwrap();
        assert_refused(on_stream.run_batch(&mut batch), "pin it first");
        on_stream.copy(&src, &mut dst).unwrap();
    });
    graph.launch();
    assert_eq!(on_stream.to_vec(&dst).unwrap(), sent);
    assert_eq!(on_stream.to_vec(&near).unwrap(), [0; 99]);
}

#[test]
fn a_failure_halfway_leaves_the_capture_able_to_end() {
    let rig = Rig::new(GEFORCE).with_handle(|ferry| ferry.with_route(Route::Staged));
    let stream = rig.stream(0).unwrap();
    let on_stream = rig.with_stream(&stream).unwrap();
    let mut copies = Copies::new(&rig, [(0, 7, 300 * KIB), (1, 6, 300 * KIB)]);
    rig.record_batch(&mut copies.batch).unwrap();
    rig.prepare_batch(&mut copies.batch).unwrap();
    for after in [0, 1, 5, 9] {
        CallersGraph::capture(&rig.sim, &stream, || {
            rig.sim
                .inject(Fault::fail(Call::Memcpy, 1).after(after).times(1));
            assert!(matches!(
                on_stream.run_batch(&mut copies.batch),
                Err(Error::Cuda { .. })
            ));
        });
    }
}

#[test]
fn no_thread_of_ours_or_of_the_callers_breaks_a_capture() {
    let rig = Rig::new(GEFORCE);
    let stream = rig.stream(0).unwrap();
    CallersGraph::capture(&rig.sim, &stream, || {
        let work = || {
            // Probes, windows, wakers and frees each have a thread.
            let ((src, sent), dst) = (filled(&rig, 0, 3 * MIB), rig.alloc(7, 3 * MIB).unwrap());
            let (_, dst) = pollster::block_on(rig.start(src, dst).unwrap()).unwrap();
            assert!(rig.to_vec(&dst).unwrap() == sent);
            drop((
                dst,
                rig.alloc_pinned::<u8>(0, 9).unwrap(),
                rig.stream(0).unwrap(),
            ));
            let mut copies = Copies::new(&rig, [(0, 7, 99)]);
            rig.replay_batch(&mut copies.batch).unwrap();
            drop(copies);
            rig.sim.driver().sleep(std::time::Duration::from_secs(2));
            rig.synchronize().unwrap();
        };
        work();
        std::thread::scope(|threads| threads.spawn(work).join().unwrap());
    });
}

#[test]
fn replays_are_ordered_as_copies_are() {
    for preset in [GEFORCE, "dgx1-v100"] {
        let rig = Rig::new(preset);
        let mut copies = Copies::new(&rig, among_four());
        assert!(rig.record_batch(&mut copies.batch).unwrap());
        let graphs = rig.sim.usage().graphs;
        for _ in 0..3 {
            // Nothing waits for this one before its sources are overwritten.
            rig.replay_batch(&mut copies.batch).unwrap();
            copies.refill(&rig);
            rig.replay_batch(&mut copies.batch).unwrap();
            copies.check(&rig);
        }
        assert_eq!((graphs, rig.sim.usage().graphs), (1, 1));
        rig.replay_batch(&mut copies.batch).unwrap();
        drop(copies);
        rig.assert_nothing_leaks();
    }
}

#[test]
fn a_replay_never_reaches_a_buffer_that_was_replaced() {
    let rig = Rig::new(GEFORCE);
    let mut copies = Copies::new(&rig, [(0, 7, 99), (0, 7, 70 * KIB)]);
    rig.replay_batch(&mut copies.batch).unwrap();
    *copies.batch.get_mut(copies.pairs[1].1).unwrap() = rig.alloc(7, 70 * KIB).unwrap();
    rig.synchronize().unwrap();
    copies.refill(&rig);
    rig.replay_batch(&mut copies.batch).unwrap();
    copies.check(&rig);
}

#[test]
fn a_replay_leaves_a_link_that_has_been_ruled_out() {
    let rig = Rig::new(NVLINK);
    let mut copies = Copies::new(&rig, [(0, 1, 70 * KIB)]);
    assert_eq!(
        rig.replay_batch(&mut copies.batch).unwrap().route(),
        Some(Route::Direct)
    );
    copies.check(&rig);
    rig.sim.inject(Fault::garble(Target::Direct));
    rig.reprobe();
    copies.refill(&rig);
    assert_eq!(
        rig.replay_batch(&mut copies.batch).unwrap().route(),
        Some(Route::Staged)
    );
    copies.check(&rig);
}

#[test]
fn graphs_that_fail_their_probe_are_not_used() {
    for fault in [
        Fault::drop(Target::Graph),
        Fault::garble(Target::Graph),
        Fault::fail(Call::GraphInstantiate, 801),
    ] {
        let rig = Rig::faulty(NVLINK, [fault]);
        let mut copies = Copies::new(&rig, [(0, 1, 70 * KIB), (0, 1, 5)]);
        assert!(!rig.record_batch(&mut copies.batch).unwrap());
        rig.replay_batch(&mut copies.batch).unwrap();
        copies.check(&rig);
        let stream = rig.stream(0).unwrap();
        CallersGraph::capture(&rig.sim, &stream, || {
            assert_refused(
                rig.with_stream(&stream)
                    .unwrap()
                    .run_batch(&mut copies.batch),
                "failed its probe",
            );
            rig.sim.repair();
        });
    }
}

#[test]
fn a_replay_that_hangs_times_out() {
    let rig = Rig::new(GEFORCE);
    let mut copies = Copies::new(&rig, [(0, 7, 300 * KIB)]);
    rig.record_batch(&mut copies.batch).unwrap();
    rig.sim.inject(Fault::hang(Target::Graph));
    let receipt = rig.replay_batch(&mut copies.batch).unwrap();
    drop(copies);
    assert!(matches!(receipt.wait(), Err(Error::Timeout { .. })));
    checked_copy(&rig, 2, 3, 300 * KIB).unwrap();
    rig.sim.repair();
    receipt.wait().unwrap();
}

#[test]
fn slices_of_pinned_memory_are_refused_while_a_launch_could_race_with_them() {
    let rig = Rig::new(GEFORCE);
    let stream = rig.stream(0).unwrap();
    let on_stream = rig.with_stream(&stream).unwrap();
    let [mut input, mut output] = [0, 0].map(|gpu| rig.alloc_pinned::<u8>(gpu, 99).unwrap());
    let mut on_gpu = rig.alloc::<u8>(0, 99).unwrap();
    let mut there_and_back = || {
        on_stream.copy(&input, &mut on_gpu).unwrap();
        on_stream.copy(&on_gpu, &mut output).unwrap();
    };
    there_and_back();
    let graph = CallersGraph::capture(&rig.sim, &stream, there_and_back);
    input.as_slice().unwrap();
    for error in [
        input.as_mut_slice().unwrap_err(),
        output.as_slice().unwrap_err(),
    ] {
        assert!(
            error.to_string().contains("as_mut_slice_unchecked"),
            "{error}"
        );
    }

    let sent = random(99);
    // SAFETY: the graph has not been launched.
    unsafe { input.as_mut_slice_unchecked() }
        .unwrap()
        .copy_from_slice(&sent);
    graph.launch();
    rig.record(&stream).unwrap().wait().unwrap();
    drop(graph);
    assert!(eventually(|| output.as_slice().is_ok()));
    assert_eq!(output.into_vec().unwrap(), sent);
}

#[test]
fn a_stream_that_is_dropped_within_a_capture_is_not_queried() {
    let rig = Rig::new(GEFORCE);
    let (stream, branch) = (rig.stream(0).unwrap(), rig.stream(0).unwrap());
    let buffer = rig.alloc::<u8>(0, 99).unwrap();
    rig.synchronize().unwrap();
    CallersGraph::capture(&rig.sim, &stream, || {
        let driver = rig.sim.driver();
        let context = driver.stream_facts(stream.as_raw() as u64).unwrap().context;
        driver.set_current_context(context).unwrap();
        let event = driver.create_event(false).unwrap();
        for (from, to) in [(&stream, &branch), (&branch, &stream)] {
            driver.record_event(event, from.as_raw() as u64).unwrap();
            driver.stream_wait_event(to.as_raw() as u64, event).unwrap();
        }
        drop((branch, buffer));
        assert!(eventually(|| {
            driver.sleep(std::time::Duration::from_millis(1));
            rig.sim.usage().device_bytes == 0
        }));
    });
}

#[test]
fn a_batch_is_recorded_again_for_a_new_buffer_at_an_old_address() {
    let rig = Rig::new(GEFORCE);
    let mut copies = Copies::new(&rig, [(0, 7, 70 * KIB)]);
    rig.replay_batch(&mut copies.batch).unwrap().wait().unwrap();
    let stream = rig.stream(7).unwrap();
    let dst = copies.batch.get_mut(copies.pairs[0].1).unwrap();
    let mut old = std::mem::replace(dst, rig.alloc(7, 0).unwrap());
    let address = old.use_on(&stream, |address| address).unwrap();
    // SAFETY: `old` keeps the memory, and nothing else uses it.
    *dst = unsafe { rig.adopt(7, address, 70 * KIB, None, old) }.unwrap();
    rig.sim.inject(Fault::fail(Call::GraphInstantiate, 2));
    assert!(rig.record_batch(&mut copies.batch).is_err());
}

#[test]
fn replays_do_not_probe_again_for_a_graph_that_timed_out() {
    let rig = Rig::faulty(NVLINK, [Fault::hang(Target::Graph)]);
    let mut copies = Copies::new(&rig, [(0, 0, 70 * KIB)]);
    rig.replay_batch(&mut copies.batch).unwrap();
    let started = rig.sim.now();
    rig.replay_batch(&mut copies.batch).unwrap().wait().unwrap();
    assert!(rig.sim.now() - started < std::time::Duration::from_millis(1));
    rig.sim.repair();
    copies.check(&rig);
}
