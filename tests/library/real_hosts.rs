//! What a real machine adds: finite queues, NCCL's launches, debugging switches and containers.

use std::time::Duration;

use gpuferry::sim::{Call, Fault, Options, Part, Schedule, Simulator, Target};
use gpuferry::{BlockMap, Error, Ferry, Route};

use crate::support::*;

#[test]
fn waits_count_toward_a_full_stream() {
    const WRITERS: usize = 1200;
    let rig = Rig::new(NVLINK);
    let (src, sent) = filled(&rig, 0, WRITERS);
    let mut middle = rig.alloc::<u8>(0, WRITERS).unwrap();
    let mut dst = rig.alloc::<u8>(1, WRITERS).unwrap();
    rig.prepare(0, 1, WRITERS).unwrap();
    // A third of them on each of three routes, so that none of those streams is full.
    let routes = [Route::Local, Route::Driver, Route::Direct].map(|route| rig.with_route(route));
    for route in &routes {
        route.prepare(0, 0, 1).unwrap();
    }
    rig.sim.inject(Fault::hang(Target::Local));
    let mut outcome = Ok(());
    for byte in 0..WRITERS {
        let (from, to) = (src.view(byte..=byte).unwrap(), middle.view_mut(byte..=byte));
        outcome = outcome.and_then(|()| routes[byte % 3].copy(&from, &mut to.unwrap()).map(drop));
    }
    // One copy now has more waits to queue than a stream holds. The driver would block for ever.
    let outcome = outcome.and_then(|()| rig.copy(&middle, &mut dst).map(drop));
    assert!(matches!(outcome, Err(Error::Timeout { .. })), "{outcome:?}");
    rig.sim.repair();
    assert_eq!(rig.to_vec(&src).unwrap(), sent);
}

#[test]
fn no_ferry_allocates_or_loads_while_another_has_half_launched_a_group() {
    type Work = fn(&Ferry);
    let works: [Work; 5] = [
        |ferry| drop(ferry.alloc::<u8>(2, KIB).unwrap()),
        |ferry| drop(ferry.alloc_pinned::<u8>(2, KIB).unwrap()),
        |ferry| drop(ferry.stream(2).unwrap()),
        |ferry| assert_eq!(checked_copy(ferry, 2, 3, KIB).unwrap(), Route::Direct),
        |ferry| {
            let (src, mut dst) = (
                ferry.alloc_pinned::<u8>(2, MIB).unwrap(),
                ferry.alloc(2, MIB).unwrap(),
            );
            let map = BlockMap::new(256, (0..2000).map(|block| (2 * block, block))).unwrap();
            assert!(
                ferry
                    .prepare_for(&src, &dst, Some(&map))
                    .unwrap()
                    .reason()
                    .contains("kernel")
            );
            ferry.copy_blocks(&src, &mut dst, &map).unwrap();
        },
    ];
    for work in works {
        let rig = Rig::new(PCIE_PEERS);
        let other = small().simulator(&rig.sim).build().unwrap();
        let nccl = rig.with_route(Route::Nccl);
        let ((src, sent), mut dst) = (filled(&rig, 0, KIB), rig.alloc(1, KIB).unwrap());
        nccl.prepare(0, 1, KIB).unwrap();
        rig.sim
            .inject(Fault::hang(Call::NcclGetAsyncError).times(1));
        std::thread::scope(|scope| {
            scope.spawn(|| nccl.copy(&src, &mut dst).unwrap());
            assert!(eventually(|| rig.sim.usage().faults_fired == 1));
            scope.spawn(|| work(&other));
            // Time for a call that is not held back to be made, and reported as a hazard.
            std::thread::sleep(Duration::from_millis(50));
            rig.sim.repair();
        });
        assert_eq!(rig.to_vec(&dst).unwrap(), sent);
        assert_eq!(rig.sim.hazards(), []);
    }
}

#[test]
fn blocking_launches_rule_out_nccl_between_two_gpus() {
    let sim = Simulator::with_options(&machine(NVLINK), &Options::default().launch_blocking());
    let ferry = small().simulator(&sim).build().unwrap();
    let nccl = ferry.with_route(Route::Nccl);
    let error = checked_copy(&nccl, 0, 1, KIB).unwrap_err().to_string();
    assert!(
        error.contains("CUDA_LAUNCH_BLOCKING") && error.contains("unset it"),
        "{error}"
    );
    assert_eq!(checked_copy(&nccl, 0, 0, KIB).unwrap(), Route::Nccl);
    assert_eq!(checked_copy(&ferry, 0, 1, KIB).unwrap(), Route::Direct);
    assert_eq!(sim.hazards(), []);
}

#[test]
fn pinned_memory_keeps_its_node_without_mbind() {
    let rig = Rig::with(
        GEFORCE,
        Schedule::Timed,
        small(),
        [Fault::missing(Part::Mbind)],
    );
    let _buffer = rig.alloc_pinned::<u8>(7, 3 * MIB).unwrap();
    assert_eq!(
        rig.sim.usage().pinned_bytes_by_node,
        [(1, 3 * MIB as u64)].into()
    );
    assert_eq!(
        checked_copy(&rig.with_route(Route::Staged), 6, 7, MIB).unwrap(),
        Route::Staged
    );
    assert_eq!(
        rig.sim
            .usage()
            .pinned_bytes_by_node
            .into_keys()
            .collect::<Vec<_>>(),
        [1]
    );
}
