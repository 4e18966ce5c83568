//! What graphs and yields take from other copies: streams, hardware queues and pinned memory.

use gpuferry::sim::{Call, Fault, Schedule, Target};
use gpuferry::{Batch, Collective, Error, Ferry, Priority, Reduction, Route};

use crate::batches::Copies;
use crate::support::*;

fn all_reduce(ferry: &Ferry, gpus: usize, bytes: usize) -> Batch<'static> {
    let mut batch = Batch::new();
    let add = |gpu| batch.destination(ferry.alloc::<i32>(gpu, bytes / 4).unwrap());
    let keys: Vec<_> = (0..gpus).map(add).collect();
    let sum = Collective::all_reduce(Reduction::Sum);
    batch.collective(&sum, &keys, &keys).unwrap();
    batch
}

/// With small rings, which every copy between GPUs passes through.
fn staging() -> Rig {
    Rig::new(GEFORCE).with_handle(|ferry| ferry.with_route(Route::Staged))
}

/// The simulator's count is of all pinned memory, once what was dropped has been freed.
fn assert_pinned_is_counted(rig: &Rig, limit: usize) -> usize {
    rig.synchronize().unwrap();
    let counted = rig.stats().pinned_bytes;
    assert_is_with_ledgers(rig.sim.usage().pinned_bytes, counted);
    assert!(counted <= limit, "{counted}");
    counted
}

#[test]
fn a_hung_collective_does_not_stop_the_other_gpus() {
    for run in [Ferry::run_batch, Ferry::replay_batch] {
        let rig = Rig::timed(GEFORCE);
        let reduce = |gpus| run(&rig, &mut all_reduce(&rig, gpus, 4 * MIB))?.wait();
        reduce(8).unwrap();
        reduce(7).unwrap();
        rig.sim.inject(Fault::hang(Target::Host).on(7).after(1));
        assert!(matches!(reduce(8), Err(Error::Timeout { .. })));
        reduce(7).unwrap();
        reduce(7).unwrap();
        for (from, to, len) in [(0, 1, 16), (0, 1, 4 * MIB), (1, 2, 4 * MIB)] {
            checked_copy(&rig, from, to, len).unwrap();
        }
        rig.sim.repair();
        rig.synchronize().unwrap();
        assert!(rig.record_batch(&mut all_reduce(&rig, 8, 4 * MIB)).unwrap());
    }
}

#[test]
fn graphs_leave_no_streams_behind() {
    let rig = Rig::new("hgx-8xh100");
    let pairs = (0..64).map(|pair| (pair / 8, pair % 8, 4 * KIB));
    let mut copies = Copies::new(&rig, pairs.filter(|(from, to, _)| from != to));
    let most_streams = || rig.sim.usage().streams_by_gpu.into_iter().max().unwrap();
    rig.run_batch(&mut copies.batch).unwrap().wait().unwrap();
    copies.refill(&rig);
    assert!(rig.record_batch(&mut copies.batch).unwrap());
    assert!(most_streams() <= 8);
    rig.replay_batch(&mut copies.batch).unwrap();
    copies.check(&rig);

    let stream = rig.stream(0).unwrap();
    let on_stream = rig.with_stream(&stream).unwrap();
    let _graph = CallersGraph::capture(&rig.sim, &stream, || {
        on_stream.run_batch(&mut copies.batch).unwrap();
    });
    rig.synchronize().unwrap();
    assert!(most_streams() <= 8);
}

#[test]
fn a_long_replay_is_one_launch_until_urgent_copies_use_its_gpus() {
    let rig = Rig::timed(GEFORCE);
    let mut batch = all_reduce(&rig, 4, 16 * MIB);
    let mut launches = |ferry: &Ferry| {
        assert!(ferry.record_batch(&mut batch).unwrap());
        rig.sim.inject(Fault::fail(Call::GraphLaunch, 1));
        let outcome = ferry
            .replay_batch(&mut batch)
            .and_then(|receipt| receipt.wait());
        rig.sim.repair();
        // A failed call in place leaves its buffers half written.
        batch = all_reduce(&rig, 4, 16 * MIB);
        outcome.is_err()
    };
    rig.prepare(6, 7, KIB).unwrap();
    assert!(launches(&rig));
    rig.prepare(3, 7, KIB).unwrap();
    assert!(!launches(&rig));
    assert!(launches(&rig.with_priority(Priority::Urgent)));
}

#[test]
fn replayed_buckets_share_their_rings() {
    let rig = Rig::timed(GEFORCE);
    let mut pinned = Vec::new();
    let _buckets = [(); 8].map(|()| {
        let mut batch = all_reduce(&rig, 8, 25 * MIB);
        assert!(rig.record_batch(&mut batch).unwrap());
        pinned.push(assert_pinned_is_counted(&rig, 256 * MIB));
        batch
    });
    assert_eq!(pinned[0], pinned[7]);
}

#[test]
fn replays_that_share_rings_keep_their_own_bytes() {
    let rig = staging();
    let mut all = [(); 4].map(|()| Copies::new(&rig, [(0, 7, 300 * KIB)]));
    let streams = [(); 4].map(|()| rig.stream(0).unwrap());
    for copies in &mut all {
        assert!(rig.record_batch(&mut copies.batch).unwrap());
    }
    // A copy on a stream of the caller's comes first, so that each replay takes another stream of ours.
    let source = rig.alloc::<u8>(0, 300 * KIB).unwrap();
    for (copies, stream) in all.iter_mut().zip(&streams) {
        let dst = copies.batch.get_mut(copies.pairs[0].1).unwrap();
        rig.with_stream(stream).unwrap().copy(&source, dst).unwrap();
    }
    for copies in &mut all {
        rig.replay_batch(&mut copies.batch).unwrap();
    }
    all.iter().rev().for_each(|copies| copies.check(&rig));
}

#[test]
fn at_the_limit_a_callers_graph_gets_smaller_rings_and_is_then_refused() {
    const LEN: usize = 300 * KIB;
    let rig = staging();
    let stream = rig.stream(0).unwrap();
    let on_stream = rig.with_stream(&stream).unwrap();
    // The pool takes all that the limit allows, and must give some of that up.
    rig.with_concurrency(16).prepare(0, 7, 4 * MIB).unwrap();
    let mut copies = Copies::new(&rig, [(0, 7, LEN)]);
    rig.prepare_batch(&mut copies.batch).unwrap();
    let capture = |copies: &mut Copies| {
        let mut outcome = Ok(());
        let graph = CallersGraph::capture(&rig.sim, &stream, || {
            outcome = on_stream.run_batch(&mut copies.batch).map(drop);
        });
        outcome.map(|()| graph)
    };
    let mut graphs = Vec::new();
    let refusal = loop {
        match capture(&mut copies) {
            Ok(graph) => graphs.push(graph),
            Err(error) => break error,
        }
        assert!(graphs.len() < 20, "no graph is refused");
        assert_pinned_is_counted(&rig, MIB);
        copies.refill(&rig);
        graphs.last().unwrap().launch();
        copies.check(&rig);
    };
    assert!(graphs.len() > MIB / (256 * KIB), "{}", graphs.len());
    assert!(matches!(refusal, Error::Capturing { .. }), "{refusal}");
    assert!(refusal.to_string().contains("`pinned_limit`"));

    copies.refill(&rig);
    assert!(!rig.record_batch(&mut copies.batch).unwrap());
    rig.replay_batch(&mut copies.batch).unwrap();
    copies.check(&rig);
    rig.record(&stream).unwrap().wait().unwrap();
    let full = rig.stats().pinned_bytes;
    drop(graphs);
    assert!(eventually(|| rig.stats().pinned_bytes <= full - MIB / 2));
    capture(&mut copies).unwrap();
}

#[test]
fn a_hang_on_a_twin_is_a_timeout_that_spares_later_copies() {
    // One of these chunks is the first that the twin takes.
    for chunks_before in 1..4 {
        let rig = Rig::timed(NVLINK);
        rig.prepare(0, 1, 256 * MIB).unwrap();
        let (src, mut dst) = (
            rig.alloc::<u8>(0, 256 * MIB).unwrap(),
            rig.alloc(1, 256 * MIB).unwrap(),
        );
        rig.sim
            .inject(Fault::hang(Target::Direct).after(chunks_before).times(1));
        let receipt = rig.copy(&src, &mut dst).unwrap();
        assert!(matches!(receipt.wait(), Err(Error::Timeout { .. })));
        assert_eq!(checked_copy(&rig, 0, 1, 80 * MIB).unwrap(), Route::Direct);
        rig.sim.repair();
        receipt.wait().unwrap();
    }
}

#[test]
fn chunks_that_yield_keep_their_order() {
    for schedule in [Schedule::Late, Schedule::Seeded(1), Schedule::SingleQueue] {
        for (preset, len) in [(GEFORCE, 40 * MIB), (NVLINK, 80 * MIB)] {
            let rig = Rig::with(preset, schedule, Ferry::builder(), []);
            let (src, sent) = filled(&rig, 1, len);
            let [mut there, mut back] = [0, 1].map(|gpu| rig.alloc::<u8>(gpu, len).unwrap());
            rig.copy(&src, &mut there).unwrap();
            rig.copy(&there, &mut back).unwrap();
            assert!(rig.to_vec(&back).unwrap() == sent);
        }
    }
}
