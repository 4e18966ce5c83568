//! Bad input gets a typed error before anything is queued.

use std::time::Duration;

use gpuferry::sim::{Call, Fault, Simulator};
use gpuferry::{BlockMap, Error, Ferry, Place, Route};

use crate::support::*;

#[test]
fn lengths_ranges_and_gpus_are_checked_without_calling_the_gpu() {
    let rig = Rig::new(NVLINK);
    let (src, mut dst) = (
        rig.alloc::<u32>(0, 10).unwrap(),
        rig.alloc::<u32>(1, 11).unwrap(),
    );
    rig.sim.inject(Fault::fail(Call::MemcpyPeer, 1));
    rig.sim.inject(Fault::fail(Call::Memcpy, 1));
    assert!(matches!(
        rig.copy(&src, &mut dst),
        Err(Error::LengthMismatch {
            src_bytes: 40,
            dst_bytes: 44,
            ..
        })
    ));
    assert!(matches!(
        rig.upload(&[0; 3], &mut dst),
        Err(Error::LengthMismatch { .. })
    ));
    assert!(matches!(
        rig.download(&src, &mut [0; 11]),
        Err(Error::LengthMismatch { .. })
    ));
    assert!(matches!(
        src.view(4..11),
        Err(Error::OutOfRange {
            start: 4,
            end: 11,
            len: 10,
            ..
        })
    ));
    assert!(matches!(
        src.view(..=usize::MAX),
        Err(Error::OutOfRange { .. })
    ));
    assert!(matches!(
        dst.split_at_mut(12),
        Err(Error::OutOfRange { .. })
    ));
    assert!(matches!(
        rig.copy_blocks(&src, &mut dst, &BlockMap::new(4, [(2, 0)]).unwrap()),
        Err(Error::OutOfRange { end: 12, .. })
    ));
    assert!(matches!(
        rig.alloc::<u8>(2, 1),
        Err(Error::UnknownGpu { count: 2, .. })
    ));
    assert!(matches!(rig.plan(0, 9, 1), Err(Error::UnknownGpu { .. })));
    assert!(matches!(rig.with_via([5]), Err(Error::UnknownGpu { .. })));
    assert!(matches!(
        rig.plan(Place::Pinned, Place::Pageable, 1),
        Err(Error::Invalid { .. })
    ));
    assert_eq!(rig.sim.usage().faults_fired, 0);
}

#[test]
fn a_transfer_that_cannot_start_gives_its_buffers_back() {
    let rig = Rig::new(NVLINK);
    let (src, sent) = filled(&rig, 0, 100);
    let failure = rig.start(src, rig.alloc::<u8>(1, 99).unwrap()).unwrap_err();
    assert!(matches!(failure.error(), Error::LengthMismatch { .. }));
    assert_eq!(rig.to_vec(&failure.into_buffers().0).unwrap(), sent);
}

#[test]
fn another_instances_buffers_and_streams_are_refused() {
    let rig = Rig::new(NVLINK);
    let other = Ferry::simulated(&rig.sim).unwrap();
    let (theirs, mut ours) = (
        other.alloc::<u8>(0, 4).unwrap(),
        rig.alloc::<u8>(0, 4).unwrap(),
    );
    assert!(matches!(
        rig.copy(&theirs, &mut ours),
        Err(Error::WrongInstance { .. })
    ));
    assert!(matches!(
        rig.with_stream(&other.stream(0).unwrap()),
        Err(Error::WrongInstance { .. })
    ));
    assert!(
        rig.clone()
            .copy(&rig.alloc::<u8>(1, 4).unwrap(), &mut ours)
            .is_ok()
    );
}

#[test]
fn overlap_is_refused_and_disjoint_blocks_of_one_pool_are_not() {
    let rig = Rig::new(NVLINK);
    let (mut pool, mut expected) = filled(&rig, 0, 400);
    let address = pool
        .use_on(&rig.stream(0).unwrap(), |address| address)
        .unwrap();
    rig.synchronize().unwrap();
    // SAFETY: `pool` outlives these, and each copy is waited for before the next use.
    let alias = |offset: u64, len| unsafe { rig.adopt::<u8>(0, address + offset, len, None, ()) };
    assert!(matches!(
        rig.copy(&alias(0, 100).unwrap(), &mut alias(99, 100).unwrap()),
        Err(Error::Overlap { .. })
    ));
    assert!(matches!(
        rig.broadcast(
            &alias(0, 9).unwrap(),
            &mut [alias(20, 9).unwrap(), alias(25, 9).unwrap()]
        ),
        Err(Error::Overlap { .. })
    ));
    assert!(matches!(alias(1, 400), Err(Error::Invalid { .. })));

    let (src, mut dst) = (alias(0, 400).unwrap(), alias(0, 400).unwrap());
    assert!(matches!(
        rig.copy_blocks(
            &src,
            &mut dst,
            &BlockMap::new(100, [(0, 1), (1, 3)]).unwrap()
        ),
        Err(Error::Overlap { .. })
    ));
    rig.copy_blocks(
        &src,
        &mut dst,
        &BlockMap::new(100, [(0, 3), (0, 1)]).unwrap(),
    )
    .unwrap()
    .wait()
    .unwrap();
    [100, 300]
        .into_iter()
        .for_each(|to| expected.copy_within(..100, to));
    assert_eq!(rig.to_vec(&pool).unwrap(), expected);
}

#[test]
fn block_maps_refuse_what_makes_no_sense() {
    assert!(matches!(
        BlockMap::new(8, [(0, 3), (1, 4), (2, 3)]),
        Err(Error::Overlap { .. })
    ));
    assert!(matches!(
        BlockMap::new(0, [(0, 0)]),
        Err(Error::Invalid { .. })
    ));
    assert!(matches!(
        BlockMap::new(2, [(usize::MAX / 2, 0)]),
        Err(Error::Invalid { .. })
    ));
}

#[test]
fn running_out_of_memory_is_retryable_and_dropped_buffers_make_room() {
    let rig = Rig::new(NVLINK);
    let large = rig.alloc::<u8>(0, 20 * GIB).unwrap();
    let error = rig.alloc::<u8>(0, 8 * GIB).unwrap_err();
    assert!(
        matches!(error, Error::OutOfMemory { gpu: 0, .. }) && error.is_retryable(),
        "{error}"
    );
    let mut busy = rig.alloc::<u8>(0, 64).unwrap();
    rig.fill(&mut busy, 1).unwrap();
    drop(large);
    assert!(rig.alloc::<u8>(0, 8 * GIB).is_ok());
    assert!(matches!(
        rig.alloc::<u64>(0, usize::MAX / 4),
        Err(Error::Invalid { .. })
    ));
}

#[test]
fn a_memory_limit_caps_one_gpu() {
    let rig = Rig::with(NVLINK, Default::default(), small().memory_limit(1, MIB), []);
    let held = rig.alloc::<u8>(1, 600 * KIB).unwrap();
    assert!(matches!(
        rig.alloc::<u8>(1, 600 * KIB),
        Err(Error::OutOfMemory { cap: Some(MIB), .. })
    ));
    assert!(rig.alloc::<u8>(0, 2 * MIB).is_ok());
    drop(held);
    assert!(rig.alloc::<u8>(1, MIB).is_ok());
}

#[test]
fn empty_copies_work_and_touch_nothing() {
    let rig = Rig::new(GEFORCE);
    let receipt = rig
        .copy(
            &rig.alloc::<f32>(7, 0).unwrap(),
            &mut rig.alloc(0, 0).unwrap(),
        )
        .unwrap();
    assert!(receipt.is_done().unwrap() && receipt.route().is_none());
    let mut units = rig.alloc::<()>(0, 5).unwrap();
    rig.upload(&[(); 5], &mut units)
        .and(rig.fill(&mut units, ()))
        .unwrap();
    assert_eq!(rig.to_vec(&units).unwrap().len(), 5);
    assert!(
        rig.alloc_pinned::<u64>(0, 0)
            .unwrap()
            .as_slice()
            .unwrap()
            .is_empty()
    );
    rig.copy_blocks(
        &units,
        &mut rig.alloc(7, 1).unwrap(),
        &BlockMap::new(1, []).unwrap(),
    )
    .unwrap();
    assert_eq!(rig.stats().pinned_bytes, 0);
}

#[test]
fn a_forced_route_never_falls_back() {
    let error = checked_copy(&Rig::new(GEFORCE).with_route(Route::Direct), 7, 0, 100).unwrap_err();
    assert!(matches!(error, Error::NoRoute { .. }) && !error.is_retryable());
    assert!(
        error
            .to_string()
            .contains("no peer access from GPU 7 to GPU 0"),
        "{error}"
    );
}

#[test]
fn settings_that_make_no_sense_are_refused() {
    let builder = Ferry::builder().simulator(&Simulator::new(&machine(NVLINK)));
    assert!(matches!(
        builder.clone().pinned_limit(1000).build(),
        Err(Error::Invalid { .. })
    ));
    assert!(matches!(
        builder.clone().timeout(Duration::ZERO).build(),
        Err(Error::Invalid { .. })
    ));
    assert!(matches!(
        builder.clone().memory_limit(2, 1).build(),
        Err(Error::UnknownGpu { .. })
    ));
    checked_copy(
        &builder
            .timeout(Duration::MAX)
            .probe_timeout(Duration::MAX)
            .build()
            .unwrap(),
        0,
        1,
        9,
    )
    .unwrap();
}
