//! Peer access, pools, contexts and pinned memory: what is shared with the rest of the process.

use gpuferry::sim::{Call, Fault, MemoryKind, Schedule, Target};
use gpuferry::{Error, Ferry, Route};

use crate::pooled;
use crate::support::*;

fn ten_peers() -> String {
    let row = |from| {
        format!(
            "GPU{from} {}\n",
            (0..10)
                .map(|to| if to == from { "X " } else { "PHB " })
                .collect::<String>()
        )
    };
    let matrix = (0..10).map(|gpu| format!(" GPU{gpu}")).collect::<String>()
        + "\n"
        + &(0..10).map(row).collect::<String>();
    gpuferry::sim::Machine::parse(&matrix, &gpuferry::sim::Hints::default().gpu("l40s"))
        .unwrap()
        .to_toml()
}

#[test]
fn past_the_peer_limit_copies_are_staged() {
    for (faults, limit) in [(vec![], 8), (vec![Fault::peer_limit(3)], 3)] {
        let rig = Rig::faulty(&ten_peers(), faults);
        let routes: Vec<Route> = (1..10)
            .map(|to| checked_copy(&rig, 0, to, 100 * KIB).unwrap())
            .collect();
        assert_eq!(
            routes,
            [vec![Route::Direct; limit], vec![Route::Staged; 9 - limit]].concat()
        );
    }
}

#[test]
fn access_that_somebody_else_enabled_is_used_and_never_disabled() {
    let rig = Rig::new(NVLINK);
    checked_copy(&rig, 0, 1, 9).unwrap();
    assert_eq!(
        checked_copy(&small().simulator(&rig.sim).build().unwrap(), 0, 1, 9).unwrap(),
        Route::Direct
    );
    rig.sim.inject(Fault::drop(Target::Direct));
    assert_eq!(
        checked_copy(&small().simulator(&rig.sim).build().unwrap(), 0, 1, 9).unwrap(),
        Route::Staged
    );
    assert_eq!(rig.sim.usage().peers, [(0, 1)]);
}

#[test]
fn access_is_not_touched_once_a_route_is_ready() {
    let rig = Rig::new(NVLINK);
    rig.prepare(0, 1, 9).unwrap();
    [Call::CtxEnablePeerAccess, Call::CtxDisablePeerAccess]
        .into_iter()
        .for_each(|call| rig.sim.inject(Fault::poison(call, 700)));
    assert_eq!(
        [1, KIB, MIB].map(|len| checked_copy(&rig, 0, 1, len).unwrap()),
        [Route::Direct; 3]
    );
}

#[test]
fn access_that_cannot_be_enabled_or_goes_one_way_rules_out_only_that() {
    for fault in [
        Fault::fail(Call::CtxEnablePeerAccess, 205).between(0, 1),
        Fault::answer(Call::DeviceCanAccessPeer, 0).between(0, 1),
    ] {
        let rig = Rig::faulty(PCIE_PEERS, [fault]);
        assert_eq!(
            [(1, 0), (0, 1)].map(|(from, to)| checked_copy(&rig, from, to, 99).unwrap()),
            [Route::Direct, Route::Staged]
        );
    }
}

#[test]
fn the_drivers_copy_is_refused_once_it_would_take_the_peer_link() {
    let rig = Rig::new(NVLINK);
    checked_copy(&rig.with_route(Route::Driver), 0, 1, MIB).unwrap();
    assert_eq!(rig.sim.usage().nvlink_bytes, 0);
    checked_copy(&rig, 1, 0, 9).unwrap();
    assert!(matches!(
        checked_copy(&rig.with_route(Route::Driver), 0, 1, MIB),
        Err(Error::NoRoute { .. })
    ));
}

/// Copies pool memory to pool memory, and says how many of the bytes crossed NVLink.
fn copy_pooled(rig: &Rig, ferry: &Ferry) -> (Route, usize) {
    let ((src, sent), (mut dst, _)) = (pooled(rig, 0, MIB), pooled(rig, 1, MIB));
    ferry.copy(&src, &mut dst).unwrap();
    let before = rig.sim.usage().nvlink_bytes;
    let route = ferry.copy(&src, &mut dst).unwrap().route().unwrap();
    assert_eq!(rig.to_vec(&dst).unwrap(), sent);
    (route, (rig.sim.usage().nvlink_bytes - before) as usize)
}

fn is_granted(rig: &Rig) -> bool {
    rig.sim
        .driver()
        .has_pool_access(rig.sim.driver().default_pool(1).unwrap(), 0)
        .unwrap()
}

#[test]
fn pool_memory_gets_nvlink_without_its_pool_being_changed() {
    let rig = Rig::new(NVLINK);
    assert_eq!(copy_pooled(&rig, &rig), (Route::Direct, MIB));
    assert_eq!(
        copy_pooled(&rig, &rig.with_route(Route::Nccl)),
        (Route::Nccl, MIB)
    );
    assert!(!is_granted(&rig));
}

#[test]
fn a_grant_is_made_only_on_request_and_is_taken_back_if_it_loses_writes() {
    let granting = || small().grant_pool_access(true);
    let rig = Rig::with(NVLINK, Schedule::Late, granting(), []);
    assert_eq!(
        (copy_pooled(&rig, &rig), is_granted(&rig)),
        ((Route::Direct, MIB), true)
    );
    let rig = Rig::with(
        NVLINK,
        Schedule::Late,
        granting(),
        [Fault::drop(Target::Direct).memory(MemoryKind::GrantedPool)],
    );
    assert_eq!(
        (copy_pooled(&rig, &rig), is_granted(&rig)),
        ((Route::Direct, MIB), false)
    );
}

#[test]
fn a_route_is_probed_again_for_another_kind_of_memory() {
    let rig = Rig::faulty(
        NVLINK,
        [Fault::garble(Target::Local).memory(MemoryKind::Pool)],
    );
    assert_eq!(checked_copy(&rig, 0, 1, MIB).unwrap(), Route::Direct);
    assert_eq!(copy_pooled(&rig, &rig), (Route::Staged, 0));
}

#[test]
fn only_the_gpus_that_were_named_get_a_context_whatever_the_thread() {
    let rig = Rig::faulty(GEFORCE, [Fault::fail(Call::PrimaryCtxRetain, 46).on(0)]);
    let ((src, sent), dst) = (filled(&rig, 2, MIB), rig.alloc::<u8>(3, MIB).unwrap());
    let ferry = rig.clone();
    let transfer = std::thread::spawn(move || ferry.start(src, dst).unwrap())
        .join()
        .unwrap();
    let (src, dst) = std::thread::spawn(move || transfer.wait().unwrap())
        .join()
        .unwrap();
    std::thread::spawn(move || drop(src)).join().unwrap();
    assert_eq!(rig.to_vec(&dst).unwrap(), sent);
    assert_eq!(
        (
            rig.sim.usage().contexts,
            rig.stats().contexts,
            rig.sim.usage().faults_fired
        ),
        (vec![2, 3], vec![2, 3], 0)
    );
    assert!(
        rig.alloc::<u8>(0, 1)
            .unwrap_err()
            .to_string()
            .contains("GPU 0: creating a context")
    );
}

#[test]
fn a_busy_relay_is_passed_over() {
    let rig = Rig::faulty("dgx1-v100", [Fault::fail(Call::PrimaryCtxRetain, 46).on(1)]);
    checked_copy(
        &rig.with_via([1, 4]).unwrap().with_route(Route::Relay),
        0,
        5,
        MIB,
    )
    .unwrap();
    assert_eq!(rig.sim.usage().contexts, [0, 4, 5]);
}

#[test]
fn the_callers_current_context_is_left_as_it_was() {
    let rig = Rig::new("dgx1-v100");
    let driver = rig.sim.driver().clone();
    for callers in [0, driver.retain_primary(3).unwrap()] {
        driver.set_current_context(callers).unwrap();
        for route in [Route::Staged, Route::Nccl, Route::Relay] {
            checked_copy(&rig.with_via([1]).unwrap().with_route(route), 0, 5, MIB).unwrap();
            assert_eq!(driver.current_context(), Ok(callers));
        }
    }
}

#[test]
fn rings_shrink_where_pinned_memory_is_short() {
    // The last has room for the smallest ring, and a page of ledgers.
    for limit in [500_000_000, 1_000_000, 20 * 1024] {
        let rig = Rig::with(
            GEFORCE,
            Schedule::Late,
            Ferry::builder(),
            [Fault::pinned_limit(limit)],
        );
        assert_eq!(
            [(7, 0), (0, 7)].map(|(from, to)| checked_copy(&rig, from, to, 2 * MIB).unwrap()),
            [Route::Staged; 2]
        );
    }
    let error =
        checked_copy(&Rig::faulty(GEFORCE, [Fault::pinned_limit(0)]), 7, 0, MIB).unwrap_err();
    assert!(
        matches!(error, Error::OutOfPinnedMemory { .. })
            && error.to_string().contains("host memory"),
        "{error}"
    );
}
