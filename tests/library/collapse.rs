//! Peer links that are quick one at a time, and collapse when all run at once.

use gpuferry::diagnostics::{CollectiveTrial, GroupTimer};
use gpuferry::sim::{Schedule, Simulator};
use gpuferry::{Builder, Collective, Ferry, Reduction, Route, Transport};

use crate::support::*;

const COLLAPSE: &str = "rate:direct=1@flows=3";
const NVSWITCH: &str = "hgx-8xh100";
const THREE: [usize; 3] = [0, 1, 2];
const LEN: usize = 512 * KIB;

/// With the smallest probes that are timed.
fn builder() -> Builder {
    Ferry::builder().pinned_limit(32 * MIB)
}

fn rig_with(preset: &str, fault: &str) -> Rig {
    Rig::with(preset, Schedule::Timed, builder(), [fault.parse().unwrap()])
}

fn trial(gpus: &[usize]) -> CollectiveTrial {
    CollectiveTrial::new(&Collective::<f32>::all_reduce(Reduction::Sum), gpus, LEN)
}

/// The routes of a checked all-reduce, and whether its plan blames a collapse.
fn all_reduce(ferry: &Ferry, gpus: &[usize]) -> (Vec<Route>, bool) {
    let measured = trial(gpus).run(ferry).unwrap();
    assert_eq!(measured.wrong_elements, 0);
    let blames = measured.plan.unwrap().reason().contains("collapse");
    (measured.routes, blames)
}

fn group(sim: &Simulator, gpus: &[usize], choose: impl Fn(Ferry, usize) -> Ferry) -> GroupTimer {
    let member = |&gpu| (choose(builder().simulator(sim).build().unwrap(), gpu), gpu);
    GroupTimer::new(gpus.iter().map(member)).unwrap()
}

#[test]
fn collectives_go_round_a_collapse_until_it_is_forgotten() {
    let rig = rig_with(PCIE_PEERS, COLLAPSE);
    let direct = (vec![Route::Direct], false);
    assert_eq!(all_reduce(&rig, &THREE), (vec![Route::Staged], true));
    assert_eq!(all_reduce(&rig.with_route(Route::Direct), &THREE), direct);
    assert_eq!(all_reduce(&rig, &[0, 1]), direct);
    assert_eq!(checked_copy(&rig, 0, 1, LEN).unwrap(), Route::Direct);

    rig.sim.repair();
    rig.reprobe();
    assert_eq!(all_reduce(&rig, &THREE), direct);
}

#[test]
fn nvlinks_that_collapse_or_hang_together_are_gone_round_too() {
    for fault in [COLLAPSE, "hang:direct@flows=3"] {
        let rig = rig_with(NVSWITCH, fault);
        assert_eq!(all_reduce(&rig, &THREE), (vec![Route::Staged], true));
        rig.sim.repair();
    }
}

#[test]
fn links_that_collapse_stay_where_the_host_is_no_way_round() {
    let builder = builder().disable(Route::Staged);
    let faults = [COLLAPSE.parse().unwrap()];
    let rig = Rig::with(PCIE_PEERS, Schedule::Timed, builder, faults);
    assert_eq!(all_reduce(&rig, &THREE), (vec![Route::Direct], true));
}

#[test]
fn a_group_goes_round_a_collapse_unless_a_sender_is_forced() {
    let rig = rig_with(PCIE_PEERS, COLLAPSE);
    let mut timer = group(&rig.sim, &THREE, |ferry, gpu| match gpu {
        0 => ferry.with_transport(Transport::Ipc),
        _ => ferry,
    });
    let transport = |from, to| timer.transport(from, to, GIB).unwrap();
    assert_eq!(transport(0, 1), Transport::Ipc);
    assert_eq!(transport(1, 0), Transport::SharedMemory);
    assert_eq!(transport(1, 2), Transport::SharedMemory);
    let ranks = trial(&THREE).run_in_group(&mut timer).unwrap();
    assert!(ranks.iter().all(|rank| rank.wrong_elements == 0));
}

#[test]
fn a_group_whose_reads_share_the_link_between_sockets_keeps_its_peer_links() {
    let rig = Rig::timed(PCIE_PEERS);
    let timer = group(&rig.sim, &[0, 2, 1, 3], |ferry, _| ferry);
    assert_eq!(timer.transport(0, 1, LEN).unwrap(), Transport::Ipc);
}
