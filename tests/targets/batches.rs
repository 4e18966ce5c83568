//! Many buffers, strided views and replays, each against the plain copy that it should match.

use gpuferry::sim::{Fault, Part, Schedule};
use gpuferry::{Batch, BlockMap, DeviceBuffer, Ferry, StridedMap};

use super::{at_least, rate, seconds};
use crate::support::*;

fn buffer(ferry: &Ferry, gpu: usize, bytes: usize) -> DeviceBuffer<u8> {
    ferry.alloc(gpu, bytes).unwrap()
}

fn batch_seconds(rig: &Rig, batch: &mut Batch) -> f64 {
    rig.prepare_batch(batch).unwrap();
    seconds(&rig.sim, || vec![rig.run_batch(batch).unwrap()])
}

/// From GPU 7 to GPU 0, so many `blocks` of 32 KiB in each of so many `pools`.
fn kv_rate(rig: &Rig, pools: usize, blocks: usize) -> f64 {
    const BLOCK: usize = 32 * KIB;
    let map = BlockMap::new(
        BLOCK,
        (0..blocks).map(|block| (2 * block, 2 * (blocks - block) - 1)),
    )
    .unwrap();
    let mut batch = Batch::new();
    for _ in 0..pools {
        let (src, dst) = (
            batch.source(buffer(rig, 7, 2 * blocks * BLOCK)),
            batch.destination(buffer(rig, 0, 2 * blocks * BLOCK)),
        );
        batch.copy_blocks(src, dst, &map).unwrap();
    }
    (pools * blocks * BLOCK) as f64 / batch_seconds(rig, &mut batch) / 1e9
}

/// With the batch call, and as on a driver that is too old for it.
fn both_drivers() -> [(&'static str, Rig); 2] {
    let old = Rig::with(
        GEFORCE,
        Schedule::Timed,
        Ferry::builder(),
        [Fault::missing(Part::Batch)],
    );
    [("", Rig::timed(GEFORCE)), (", with no batch call", old)]
}

#[test]
fn a_kv_cache_in_160_pools_moves_as_in_one() {
    for (driver, rig) in both_drivers() {
        for blocks in [1, 8, 64] {
            let (ours, in_one) = (kv_rate(&rig, 160, blocks), kv_rate(&rig, 1, 160 * blocks));
            at_least(
                &format!(
                    "160 pools of {blocks} blocks{driver}, {ours:.1} GB/s, against one pool's {in_one:.1}"
                ),
                ours / in_one,
                0.9,
            );
        }
    }
}

#[test]
fn a_thousand_buffers_move_nearly_as_one() {
    let rig = Rig::timed(GEFORCE);
    let mut batch = Batch::new();
    for _ in 0..1000 {
        let (src, dst) = (
            batch.source(buffer(&rig, 7, 64 * KIB)),
            batch.destination(buffer(&rig, 0, 64 * KIB)),
        );
        batch.copy(src, dst).unwrap();
    }
    let ours = (64_000 * KIB) as f64 / batch_seconds(&rig, &mut batch) / 1e9;
    let contiguous = rate(&rig.sim, &rig, &[(7, 0)], 64_000 * KIB).unwrap();
    at_least(
        &format!("1,000 buffers of 64 KiB, {ours:.1} GB/s, against one copy's {contiguous:.1}"),
        ours / contiguous,
        0.7,
    );
}

#[test]
fn moves_between_different_ends_run_at_once() {
    // So long that a thread which queued one after the other would block on the first's stream.
    const BYTES: usize = 4 * GIB;
    let rig = Rig::timed(GEFORCE);
    let stream = rig.stream(0).unwrap();
    let rig = rig.with_handle(|ferry| ferry.with_stream(&stream).unwrap());
    let time = |pairs: &[(usize, usize)]| {
        let mut batch = Batch::new();
        for &(from, to) in pairs {
            let (src, dst) = (
                batch.source(buffer(&rig, from, BYTES)),
                batch.destination(buffer(&rig, to, BYTES)),
            );
            batch.copy(src, dst).unwrap();
        }
        batch_seconds(&rig, &mut batch)
    };
    at_least(
        "one move's time, against two on other links",
        time(&[(0, 2)]) / time(&[(0, 2), (4, 6)]),
        0.97,
    );
}

#[test]
fn four_hundred_tensors_load_nearly_as_one_blob() {
    let rig = Rig::timed(GEFORCE);
    // A layer has matrices of several sizes, and small vectors between them.
    let sizes = [
        8 * MIB,
        8 * KIB,
        2 * MIB,
        2 * MIB,
        8 * KIB,
        11 * MIB + 2,
        3 * MIB,
        512 * KIB,
    ]
    .repeat(50);
    let blob = vec![0u8; sizes.iter().sum()];
    let mut tensors = Vec::new();
    let mut rest = &blob[..];
    for &size in &sizes {
        tensors.push((0, rest.split_off(..size).unwrap()));
    }
    // Their probes, which move bytes.
    rig.alloc_many_from(tensors[..16].iter().copied()).unwrap();
    let mut whole = buffer(&rig, 0, blob.len());
    rig.synchronize().unwrap();
    rig.sim.set_moves_bytes(false);

    let started = rig.sim.now();
    rig.upload(&blob, &mut whole).unwrap();
    let one_blob = rig.sim.now() - started;
    let buffers = rig.alloc_many_from(tensors).unwrap();
    rig.synchronize().unwrap();
    let ours = rig.sim.now() - started - one_blob;
    let what = format!(
        "one blob's upload, {one_blob:.1?}, against allocating and loading {} tensors, {ours:.1?}",
        buffers.len()
    );
    at_least(&what, one_blob.div_duration_f64(ours), 1.0 / 1.15);
}

/// The rate of rows from a source with this pitch, against a contiguous copy's, and their calls.
fn rows_against_contiguous(
    rig: &Rig,
    (from, to): (usize, usize),
    rows: usize,
    width: usize,
    pitch: usize,
) -> (f64, u64) {
    let map = StridedMap::new(&[rows, width])
        .unwrap()
        .source(0, &[pitch as isize, 1])
        .unwrap();
    let mut batch = Batch::new();
    let (src, dst) = (
        batch.source(buffer(rig, from, rows * pitch)),
        batch.destination(buffer(rig, to, rows * width)),
    );
    batch.copy_strided(src, dst, &map).unwrap();
    rig.prepare_batch(&mut batch).unwrap();
    let mut calls = 0;
    let time = seconds(&rig.sim, || {
        let before = rig.sim.usage().calls;
        let receipt = rig.run_batch(&mut batch).unwrap();
        calls = rig.sim.usage().calls - before;
        vec![receipt]
    });
    let contiguous = rate(&rig.sim, rig, &[(from, to)], rows * width).unwrap();
    ((rows * width) as f64 / time / 1e9 / contiguous, calls)
}

#[test]
fn rows_move_nearly_as_a_contiguous_copy() {
    for (preset, pair) in [
        (GEFORCE, (7, 0)),
        (PCIE_PEERS, (0, 1)),
        ("hgx-8xh100", (0, 1)),
        ("1xh100", (0, 0)),
    ] {
        let rig = Rig::timed(preset);
        let (wide, few_calls) = rows_against_contiguous(&rig, pair, 4096, 4 * KIB, 8 * KIB);
        let (narrow, calls) = rows_against_contiguous(&rig, pair, 65_536, 256, 512);
        at_least(
            &format!("{preset}: rows of 4 KiB against a contiguous copy"),
            wide,
            0.8,
        );
        at_least(
            &format!("{preset}: rows of 256 bytes against a contiguous copy"),
            narrow,
            0.4,
        );
        assert!(
            calls <= 2 * few_calls,
            "16 times the rows took {calls} calls against {few_calls}"
        );
    }
    let (split, _) =
        rows_against_contiguous(&Rig::timed(GEFORCE), (7, 0), 4096, 2 * 25_129, 2 * 50_257);
    at_least(
        "half the columns of a [4096, 50257] f16 matrix, against a contiguous copy",
        split,
        0.8,
    );
}

#[test]
fn a_replay_is_queued_in_a_fifth_of_the_time() {
    for (preset, from, to) in [(GEFORCE, 7, 0), (NVLINK, 0, 1), ("1xh100", 0, 0)] {
        let rig = Rig::timed(preset);
        let mut pairs: Vec<_> = (0..64)
            .map(|_| (buffer(&rig, from, 4 * KIB), buffer(&rig, to, 4 * KIB)))
            .collect();
        let queuing = |queue: &mut dyn FnMut()| {
            queue();
            rig.synchronize().unwrap();
            let started = rig.sim.now();
            queue();
            rig.sim.now() - started
        };
        let one_by_one = queuing(&mut || {
            for (src, dst) in &mut pairs {
                rig.copy(src, dst).unwrap();
            }
        });
        let mut batch = Batch::new();
        for (src, dst) in pairs {
            let (src, dst) = (batch.source(src), batch.destination(dst));
            batch.copy(src, dst).unwrap();
        }
        let replay = queuing(&mut || drop(rig.replay_batch(&mut batch).unwrap()));
        let what = format!(
            "{preset}: queuing 64 copies, {one_by_one:.1?}, against their replay, {replay:.1?}"
        );
        at_least(&what, one_by_one.div_duration_f64(replay), 5.0);
    }
}
