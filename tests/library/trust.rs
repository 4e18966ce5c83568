//! Copies that succeed with the wrong bytes.

use std::io::Write;
use std::sync::{Arc, Mutex};

use gpuferry::sim::{Call, Fault, Part, Schedule, Target};
use gpuferry::{Batch, BlockMap, Error, Route};

use crate::support::collectives::Case;
use crate::support::*;

#[test]
fn a_batch_that_was_made_again_names_the_route_that_delivered_it() {
    for is_started in [false, true] {
        let rig = Rig::with(NVLINK, Schedule::Late, small().verify(true), []);
        let (src, sent) = filled(&rig, 0, MIB);
        let mut batch = Batch::new();
        let (src, dst) = (
            batch.source(src),
            batch.destination(rig.alloc::<u8>(1, MIB).unwrap()),
        );
        batch.copy(src, dst).unwrap();
        assert_eq!(
            rig.prepare_batch(&mut batch).unwrap()[0].route(),
            Route::Direct
        );
        rig.sim.inject(Fault::garble(Target::Direct));
        let route = if is_started {
            let mut transfer = rig.start_batch(batch).unwrap();
            let route = transfer.receipt().unwrap().route();
            batch = transfer.wait().unwrap();
            route
        } else {
            rig.run_batch(&mut batch).unwrap().route()
        };
        assert!(rig.to_vec(batch.get(dst).unwrap()).unwrap() == sent);
        assert_eq!(route, Some(Route::Staged));
    }
}

#[test]
fn a_wrong_sum_blames_the_link_that_its_input_took() {
    let rig = Rig::with(PCIE_PEERS, Schedule::Late, small().verify(true), []);
    let sum = Case::<f32>::new(&mut fastrand::Rng::new(), &[1, 3, 2], 0, 90_000, false);
    sum.run(&rig).unwrap();
    rig.sim.inject(Fault::drop(Target::Direct).between(3, 2));
    let error = sum.run(&rig).unwrap_err().to_string();
    assert!(error.contains("from GPU 3 to GPU 2 "), "{error}");
}

#[test]
fn every_kind_of_bad_peer_link_is_gone_round() {
    let faults = [
        Fault::drop(Target::Direct),
        Fault::garble(Target::Direct),
        Fault::truncate(Target::Direct),
        Fault::drop(Target::Direct).sizes(..=8),
        Fault::garble(Target::Direct).sizes(16 * KIB as u64..),
    ];
    for (preset, fault) in [NVLINK, PCIE_PEERS, "cloud-4xl4", "hgx-8xh100"]
        .into_iter()
        .flat_map(|preset| faults.clone().map(|fault| (preset, fault)))
    {
        let rig = Rig::faulty(preset, [fault]);
        assert_eq!(
            [1, MIB].map(|len| checked_copy(&rig, 0, 1, len).unwrap()),
            [Route::Staged; 2]
        );
        let plan = rig.plan(0, 1, MIB).unwrap();
        assert!(why_not(&plan, Route::Direct).contains("IOMMU"), "{plan}");
        assert_eq!(why_not(&plan, Route::Nccl), why_not(&plan, Route::Direct));
        assert_eq!(
            rig.sim.usage().peers,
            [],
            "the access that the probe opened is closed again"
        );
        rig.assert_nothing_leaks();
    }
}

#[test]
fn a_verdict_is_for_one_direction_and_only_pairs_in_use_are_probed() {
    let rig = Rig::faulty(PCIE_PEERS, [Fault::drop(Target::Direct).between(2, 3)]);
    assert_eq!(
        (
            checked_copy(&rig, 2, 3, MIB).unwrap(),
            checked_copy(&rig, 3, 2, MIB).unwrap()
        ),
        (Route::Staged, Route::Direct)
    );
    assert_eq!(
        (rig.sim.usage().contexts, rig.sim.usage().peers),
        (vec![2, 3], vec![(3, 2)])
    );
    let probed = rig.stats().probe_time;
    checked_copy(&rig, 3, 2, 777).unwrap();
    assert_eq!(rig.stats().probe_time, probed);
}

#[test]
fn a_driver_that_offers_peer_access_it_cannot_give_is_not_believed() {
    let rig = Rig::faulty(
        GEFORCE,
        [
            Fault::answer(Call::DeviceCanAccessPeer, 1),
            Fault::drop(Target::Direct),
        ],
    );
    assert_eq!(rig.plan(7, 0, MIB).unwrap().route(), Route::Direct);
    assert_eq!(checked_copy(&rig, 7, 0, MIB).unwrap(), Route::Staged);
}

#[test]
fn a_pass_for_one_route_says_nothing_of_another() {
    let rig = Rig::faulty(NVLINK, [Fault::garble(Target::Nccl)]);
    assert_eq!(checked_copy(&rig, 0, 1, MIB).unwrap(), Route::Direct);
    assert!(matches!(
        checked_copy(&rig.with_route(Route::Nccl), 0, 1, MIB),
        Err(Error::NoRoute { .. })
    ));

    // Only the driver's own copy through the host involves both GPUs at once.
    let fault = Fault::garble(Target::Host).between(7, 0);
    let rig = Rig::with(GEFORCE, Schedule::Late, small().verify(false), [fault]);
    assert_eq!(rig.plan(7, 0, 100).unwrap().route(), Route::Driver);
    assert_eq!(checked_copy(&rig, 7, 0, 100).unwrap(), Route::Staged);
}

#[test]
fn a_bad_host_link_leaves_no_route_to_its_gpu() {
    for fault in [Fault::drop, Fault::garble, Fault::truncate] {
        let rig = Rig::faulty(GEFORCE, [fault(Target::Host).on(7)]);
        let error = rig
            .copy(
                &rig.alloc::<u8>(7, 99).unwrap(),
                &mut rig.alloc(0, 99).unwrap(),
            )
            .unwrap_err();
        assert!(
            matches!(error, Error::NoRoute { .. })
                && error.to_string().contains("GPU 7 and the host"),
            "{error}"
        );
        assert!(rig.to_vec(&rig.alloc::<u8>(7, 99).unwrap()).is_err());
        checked_copy(&rig, 6, 0, MIB).unwrap();
    }
}

#[test]
fn a_lost_download_is_not_mistaken_for_the_pattern_just_uploaded() {
    // Each probe uploads, copies and then downloads, so each of its three transfers is lost in turn.
    for spared in [1, 2, 4, 5] {
        let rig = Rig::faulty("1xh100", [Fault::drop(Target::Host).after(spared).times(1)]);
        assert!(
            matches!(
                rig.prepare(gpuferry::Place::Pinned, 0, 1),
                Err(Error::NoRoute { .. })
            ),
            "{spared}"
        );
    }
}

#[test]
fn a_relay_with_a_bad_link_gives_way_to_another() {
    let rig = Rig::faulty("dgx1-v100", [Fault::drop(Target::Direct).between(1, 5)]);
    let relayed = rig.with_via(0..8).unwrap().with_route(Route::Relay);
    assert!(relayed.plan(0, 5, MIB).unwrap().reason().contains("GPU 1"));
    checked_copy(&relayed, 0, 5, MIB).unwrap();
    assert!(relayed.plan(0, 5, MIB).unwrap().reason().contains("GPU 4"));
}

#[test]
fn a_bad_kernel_or_batch_call_gives_way_to_the_next() {
    let cases = [
        (vec![], "kernel"),
        (vec![Fault::garble(Target::Kernel)], "batch"),
        (
            vec![
                Fault::fail(Call::ModuleLoad, 222),
                Fault::drop(Target::Batch),
            ],
            "GPU 0;",
        ),
        (
            vec![Fault::drop(Target::Kernel), Fault::missing(Part::Batch)],
            "GPU 0;",
        ),
    ];
    for (faults, mover) in cases {
        let rig = Rig::faulty("1xh100", faults);
        let measured = gpuferry::diagnostics::Trial::new(gpuferry::Place::Pinned, 0, MIB)
            .blocks(1024)
            .run(&rig)
            .unwrap();
        let plan = measured.plan.unwrap();
        assert!(measured.verified && plan.reason().contains(mover), "{plan}");
    }
}

#[test]
fn a_link_that_goes_bad_later_is_caught_by_probing_again() {
    let rig = Rig::new(NVLINK);
    assert_eq!(checked_copy(&rig, 0, 1, MIB).unwrap(), Route::Direct);
    rig.sim.inject(Fault::truncate(Target::Direct));
    rig.reprobe();
    assert_eq!(checked_copy(&rig, 0, 1, MIB).unwrap(), Route::Staged);
    rig.sim.repair();
    rig.reprobe();
    assert_eq!(checked_copy(&rig, 0, 1, MIB).unwrap(), Route::Direct);
}

#[test]
fn checking_every_copy_catches_it_at_once() {
    let rig = Rig::with(
        NVLINK,
        Schedule::Late,
        small().verify(true),
        [Fault::truncate(Target::Direct).after(4)],
    );
    assert_eq!(
        [(); 4].map(|()| checked_copy(&rig, 0, 1, MIB).unwrap()),
        [Route::Direct, Route::Direct, Route::Staged, Route::Staged]
    );

    let ((src, sent), mut dst) = (filled(&rig, 1, 4096), rig.alloc::<u8>(0, 4096).unwrap());
    let map = BlockMap::new(2048, [(0, 1), (1, 0)]).unwrap();
    rig.copy_blocks(&src, &mut dst, &map).unwrap();
    assert_eq!(
        rig.to_vec(&dst).unwrap(),
        [&sent[2048..], &sent[..2048]].concat()
    );
    rig.sim.inject(Fault::garble(Target::Host).times(1));
    assert!(rig.upload(&sent, &mut dst).is_err());
}

#[test]
fn no_single_call_is_given_gigabytes() {
    let rig = Rig::faulty(
        NVLINK,
        [Fault::garble(Target::Direct).sizes((1 << 31) - 1..)],
    );
    for len in [(1 << 31) - 1, 1 << 31, (1 << 32) - 1, (1 << 32) + 1] {
        let (mut src, mut dst, sent) = (
            rig.alloc::<u8>(0, len).unwrap(),
            rig.alloc::<u8>(1, len).unwrap(),
            random(5000),
        );
        let spots = [0, GIB - 2500, len - 5000];
        spots.into_iter().for_each(|at| {
            rig.upload(&sent, &mut src.view_mut(at..at + 5000).unwrap())
                .unwrap()
        });
        rig.copy(&src, &mut dst).unwrap();
        spots.into_iter().for_each(|at| {
            assert_eq!(rig.to_vec(&dst.view(at..at + 5000).unwrap()).unwrap(), sent)
        });
    }
    assert_eq!(rig.sim.usage().faults_fired, 0);
}

#[test]
fn disabling_direct_keeps_every_route_off_the_peer_links() {
    let rig = Rig::with(
        "4xa100-mesh",
        Schedule::Late,
        small().disable(Route::Direct).disable(Route::Nccl),
        [],
    );
    let everywhere = rig.with_via(0..4).unwrap();
    assert_eq!(
        checked_copy(&everywhere, 0, 1, 8 * MIB).unwrap(),
        Route::Staged
    );
    assert!(why_not(&everywhere.plan(0, 1, MIB).unwrap(), Route::Relay).contains("disabled"));
    assert_eq!(rig.sim.usage().nvlink_bytes, 0);
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn the_log_warns_of_a_bad_link_and_names_the_route_taken() {
    let log = Log::default();
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing_subscriber::filter::LevelFilter::INFO)
        .with_ansi(false)
        .with_writer(move || writer.clone());
    // For the whole process, since a call site's interest in being logged is cached for all threads.
    subscriber.init();
    checked_copy(
        &Rig::faulty("hgx-8xh100", [Fault::drop(Target::Direct)]),
        6,
        3,
        MIB,
    )
    .unwrap();
    let text = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
    let says = |words: &[&str]| {
        text.lines()
            .any(|line| words.iter().all(|word| line.contains(word)))
    };
    assert!(
        says(&["WARN", "GPU 6 -> GPU 3", "wrong bytes"])
            && says(&["src=GPU 6", "route=staged", "why="]),
        "{text}"
    );
}

#[test]
fn a_checked_copy_that_has_no_other_route_is_an_error_and_is_not_repeated_for_ever() {
    let rig = Rig::with(NVLINK, Schedule::Late, small().verify(true), []);
    let (mut buffer, _) = filled(&rig, 1, 4 * KIB);
    let sent = random(4 * KIB);
    let mut batch = Batch::new();
    let (src, dst) = (batch.host_source(&sent), batch.destination(&mut buffer));
    batch.copy(src, dst).unwrap();
    // The fault ends by itself, so that a copy which is repeated ends too, and passes.
    rig.sim.inject(Fault::garble(Target::Host).times(100));
    let error = rig.run_batch(&mut batch).unwrap_err();
    assert!(matches!(error, Error::Corrupted { .. }), "{error}");
}
