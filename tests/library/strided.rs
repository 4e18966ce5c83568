//! Strided views.

use gpuferry::sim::{Call, Fault, Schedule, Target};
use gpuferry::{Batch, Error, Ferry, StridedMap};

use crate::pooled;
use crate::support::*;

fn columns(rows: usize, width: usize, offset: usize, pitch: usize) -> StridedMap {
    StridedMap::new(&[rows, width])
        .unwrap()
        .source(offset, &[pitch as isize, 1])
        .unwrap()
}

/// Copies columns of random bytes, checks them, and gives the reason for their route.
fn checked_columns(ferry: &Ferry, from: usize, to: usize, width: usize, pitch: usize) -> String {
    let rows = 600 * KIB / pitch.min(8 * KIB);
    let (src, sent) = filled(ferry, from, rows * pitch);
    let mut batch = Batch::new();
    let (src, dst) = (
        batch.source(src),
        batch.destination(ferry.alloc(to, rows * width).unwrap()),
    );
    batch
        .copy_strided(src, dst, &columns(rows, width, 0, pitch))
        .unwrap();
    ferry.run_batch(&mut batch).unwrap();
    let expected: Vec<u8> = sent
        .chunks(pitch)
        .flat_map(|row| &row[..width])
        .copied()
        .collect();
    assert!(ferry.to_vec(batch.get(dst).unwrap()).unwrap() == expected);
    ferry.prepare_batch(&mut batch).unwrap()[0].reason().into()
}

#[test]
fn random_views_arrive_between_every_kind_of_memory() {
    const LEN: usize = 12_000;
    let mut random = fastrand::Rng::with_seed(12);
    for (preset, verifies) in [(GEFORCE, false), (NVLINK, false), (NVLINK, true)] {
        let rig = Rig::with(
            preset,
            Schedule::Late,
            Ferry::builder().pinned_limit(64 * KIB).verify(verifies),
            [],
        );
        for _ in 0..40 {
            let (map, elements) = random_view(&mut random, LEN, LEN);
            let mut numbers = || -> Vec<u16> { (0..LEN).map(|_| random.u16(..)).collect() };
            let (sent, mut expected) = (numbers(), numbers());
            let mut batch = Batch::new();
            let on_gpus = (
                batch.source(rig.alloc_from(0, &sent).unwrap()),
                batch.destination(rig.alloc_from(1, &expected).unwrap()),
            );
            let on_the_same = batch.destination(rig.alloc_from(0, &expected).unwrap());
            let uploaded = (
                batch.host_source(sent.clone()),
                batch.destination(rig.alloc_from(1, &expected).unwrap()),
            );
            let downloaded = batch.host_destination(expected.clone());
            let pinned = batch.destination(rig.pin(0, &mut expected.clone()).unwrap());
            batch.copy_strided(on_gpus.0, on_gpus.1, &map).unwrap();
            batch.copy_strided(on_gpus.0, on_the_same, &map).unwrap();
            batch.copy_strided(uploaded.0, uploaded.1, &map).unwrap();
            batch.copy_strided(on_gpus.0, downloaded, &map).unwrap();
            batch.copy_strided(on_gpus.0, pinned, &map).unwrap();
            rig.run_batch(&mut batch).unwrap();

            for (from, to) in elements {
                expected[to] = sent[from];
            }
            for key in [on_gpus.1, on_the_same, uploaded.1] {
                assert!(
                    rig.to_vec(batch.get(key).unwrap()).unwrap() == expected,
                    "{map:?}"
                );
            }
            assert!(*batch.get(downloaded).unwrap() == expected, "{map:?}");
            assert!(
                batch.get(pinned).unwrap().as_slice().unwrap() == expected,
                "{map:?}"
            );
        }
    }
}

#[test]
fn wide_rows_take_the_2d_copy_and_narrow_ones_the_kernel() {
    let rig = Rig::timed(NVLINK);
    assert!(checked_columns(&rig, 0, 1, 12_564, 100_514).contains("2D copies"));
    assert!(checked_columns(&rig, 0, 1, 48, 100).contains("strided kernel"));
    // The driver may refuse such a pitch within a GPU.
    assert!(checked_columns(&rig, 0, 0, 12_564, 100_514).contains("strided kernel"));
}

#[test]
fn a_way_of_copying_rows_that_fails_its_probe_is_passed_over() {
    let no_kernels = || Fault::fail(Call::ModuleLoad, 221);
    for (faults, width, taken) in [
        (vec![Fault::garble(Target::Rows)], 12_564, "strided kernel"),
        (
            vec![Fault::fail(Call::Memcpy2D, 1)],
            12_564,
            "strided kernel",
        ),
        (vec![Fault::drop(Target::Kernel)], 48, "2D copies"),
        (vec![no_kernels()], 48, "2D copies"),
        (
            vec![no_kernels(), Fault::truncate(Target::Rows)],
            48,
            "over NVLink; ",
        ),
    ] {
        let rig = Rig::with(NVLINK, Schedule::Late, Ferry::builder(), faults);
        let reason = checked_columns(&rig, 0, 1, width, 2 * width + 2);
        assert!(reason.contains(taken), "{reason}");
    }
}

#[test]
fn pool_memory_has_strided_ends_too() {
    let rig = Rig::new(NVLINK);
    let ((src, sent), (mut dst, mut expected)) =
        (pooled(&rig, 0, 300 * KIB), pooled(&rig, 1, 300 * KIB));
    for (width, pitch) in [(512, 1024), (1001, 1003)] {
        let map = columns(290, width, 5, pitch)
            .destination(7, &[pitch as isize, 1])
            .unwrap();
        rig.copy_strided(&src, &mut dst, &map).unwrap();
        for row in 0..290 {
            expected[7 + row * pitch..][..width].copy_from_slice(&sent[5 + row * pitch..][..width]);
        }
        assert!(rig.to_vec(&dst).unwrap() == expected);
    }
}

#[test]
fn views_that_make_no_sense_are_refused() {
    let map = |shape: &[usize]| StridedMap::new(shape).unwrap();
    for (outcome, words) in [
        (StridedMap::new(&[1; 5]), "up to 4 dimensions"),
        (StridedMap::new(&[usize::MAX, 2]), "beyond any buffer"),
        (StridedMap::new(&[1 << 40, 1 << 40]), "beyond any buffer"),
        (map(&[2, 2]).source(0, &[1]), "one for each"),
        (map(&[3]).source(1, &[-1]), "1 elements before the start"),
        (map(&[3]).source(0, &[isize::MIN]), "before the start"),
        (map(&[3]).source(usize::MAX, &[1]), "beyond any buffer"),
        (
            map(&[1 << 30, 1 << 30]).source(0, &[isize::MAX; 2]),
            "beyond any buffer",
        ),
        (map(&[2, 3]).destination(0, &[2, 1]), "overlap"),
        (map(&[2]).destination(0, &[0]), "overlap"),
    ] {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }

    let rig = Rig::new(NVLINK);
    let (src, _) = filled(&rig, 0, 100);
    let (mut dst, before) = filled(&rig, 1, 50);
    for too_far in [columns(10, 5, 6, 10), columns(17, 3, 0, 3)] {
        assert!(matches!(
            rig.copy_strided(&src, &mut dst, &too_far),
            Err(Error::OutOfRange { .. })
        ));
    }
    assert_eq!(
        rig.copy_strided(&src, &mut dst, &columns(0, 5, 999, 10))
            .unwrap()
            .route(),
        None
    );
    assert_eq!(rig.to_vec(&dst).unwrap(), before);
}

#[test]
fn a_view_of_any_rank_is_covered_by_maps() {
    let mut random = fastrand::Rng::with_seed(15);
    let rig = Rig::new(NVLINK);
    let mut most_maps = 0;
    for _ in 0..40 {
        let shape: Vec<usize> = (0..random.usize(0..8))
            .map(|_| random.usize(1..4))
            .collect();
        // A dense tensor's dimensions, in any order and either direction.
        let mut shuffled_view = || {
            let mut order: Vec<usize> = (0..shape.len()).collect();
            random.shuffle(&mut order);
            let (mut offset, mut strides, mut stride) = (0, vec![0; shape.len()], 1);
            for dimension in order {
                strides[dimension] = stride as isize;
                if random.bool() {
                    strides[dimension] *= -1;
                    offset += (shape[dimension] - 1) * stride;
                }
                stride *= shape[dimension];
            }
            (offset, strides)
        };
        let views = [shuffled_view(), shuffled_view()];
        let len = shape.iter().product();
        let (src, sent) = filled(&rig, 0, len);
        let mut expected = vec![0; len];
        for element in 0..len {
            let [from, to] = views.each_ref().map(|(offset, strides)| {
                let (mut position, mut rest) = (*offset as isize, element);
                for (count, stride) in shape.iter().zip(strides) {
                    position += (rest % count) as isize * stride;
                    rest /= count;
                }
                position as usize
            });
            expected[to] = sent[from];
        }

        let [source, destination] = views
            .each_ref()
            .map(|(offset, strides)| (*offset, &strides[..]));
        let maps = StridedMap::covering(&shape, source, destination).unwrap();
        most_maps = most_maps.max(maps.len());
        let mut batch = Batch::new();
        let (src, dst) = (
            batch.source(src),
            batch.destination(rig.alloc(1, len).unwrap()),
        );
        for map in &maps {
            batch.copy_strided(src, dst, map).unwrap();
        }
        rig.run_batch(&mut batch).unwrap();
        assert_eq!(rig.to_vec(batch.get(dst).unwrap()).unwrap(), expected);
    }
    assert!(most_maps > 1);

    let powers: Vec<isize> = (0..20).map(|power| 1 << power).collect();
    let reversed: Vec<isize> = powers.iter().rev().copied().collect();
    let refusal = StridedMap::covering(&[2; 20], (0, &powers), (0, &reversed)).unwrap_err();
    assert!(refusal.to_string().contains("make it contiguous"));
}
