//! Members that are alive, and late: to join, or to a call.

use std::sync::Barrier;
use std::time::Duration;

use gpuferry::{Ferry, Group, Reduction, Result, Route};

use crate::ranks::{cause, on, pass_round, with};
use crate::support::*;

/// Rank 2 never makes the call. Only rank 0 runs out of time, so the others hear of it from that.
fn assert_all_name_rank_2(call: impl Fn(&Ferry, &mut Group) -> Result<()> + Sync) {
    let mut members = on(GEFORCE, &[0, 1, 2, 3]);
    members[0].builder = small().timeout(TIME_TO_JOIN);
    let has_ended = Barrier::new(4);
    with(&members, |ferry, mut group| {
        let outcome = (group.rank() != 2).then(|| call(ferry, &mut group));
        has_ended.wait();
        let error = cause(outcome.unwrap_or_else(|| group.recv_new::<u8>(0).map(drop)));
        assert!(
            error.rank() == Some(2) && error.to_string().contains("late"),
            "{error}"
        );
    });
}

#[test]
fn every_member_names_the_one_that_is_late_to_a_collective() {
    assert_all_name_rank_2(|ferry, group| {
        group
            .all_reduce(&mut ferry.alloc::<f32>(group.gpu(), 1)?, Reduction::Sum)
            .map(drop)
    });
}

#[test]
#[ignore = "slow"]
fn a_member_that_waits_for_the_late_one_is_not_blamed() {
    // Rank 0 waits for 3, that for 1, and that for 2.
    assert_all_name_rank_2(|ferry, group| {
        let from = [3, 2, 0, 1][group.rank()];
        group
            .recv(from, &mut ferry.alloc::<u8>(group.gpu(), 1)?)
            .map(drop)
    });
}

#[test]
#[ignore = "it takes over half a minute"]
fn by_default_a_member_may_be_later_than_a_copy_may() {
    with(&on(GEFORCE, &[0, 1]), |ferry, mut group| {
        std::thread::sleep(Duration::from_secs(32) * group.rank() as u32);
        pass_round(ferry, &mut group, KIB);
    });
}

#[test]
fn nccls_id_is_made_only_for_a_member_on_another_host() {
    for (hosts, ids) in [
        (["a", "a", "a"], 0),
        (["a", "a", "b"], 1),
        (["b", "b", "b"], 0),
    ] {
        let maker = Rig::on_host("a", NVLINK, small());
        let ticket = maker.ticket().unwrap();
        std::thread::scope(|threads| {
            for (rank, host) in hosts.into_iter().enumerate() {
                let ticket = &ticket;
                threads.spawn(move || {
                    // The others have asked the maker several times by then.
                    std::thread::sleep(Duration::from_millis(1400) * u32::from(rank == 2));
                    let rig = Rig::on_host(host, GEFORCE, small().disable(Route::Nccl));
                    pass_round(
                        &rig,
                        &mut rig.join_group(ticket, rank, 3, rank).unwrap(),
                        KIB,
                    );
                    assert_eq!(rig.sim.usage().nccl_ids, 0);
                });
            }
        });
        assert_eq!(maker.sim.usage().nccl_ids, ids, "{hosts:?}");
    }
}
