//! A group's blocking calls over links that go bad after the group has formed.

use gpuferry::sim::{Fault, Target};
use gpuferry::{Error, Reduction, Route};

use crate::checksums::{Peephole, assert_names};
use crate::ranks::*;
use crate::support::*;

/// By IPC, through the host, and by NCCL, each with the kind of traffic that it makes.
fn three_transports() -> [(Vec<Member>, Target); 3] {
    [
        (on("hgx-8xh100", &[0, 1, 2]), Target::Direct),
        (on(GEFORCE, &[0, 1, 7]), Target::Host),
        (apart(on(NVLINK, &[0, 0, 0])), Target::Nccl),
    ]
}

#[test]
fn both_ends_of_a_bad_message_are_told_and_the_group_goes_on() {
    for (members, target) in three_transports() {
        try_with(&members[..2], |ferry, sim, group| {
            let mut group = group.unwrap();
            pass_round(ferry, &mut group, 300 * KIB);
            let (mut buffer, _) = filled(ferry, group.gpu(), 300 * KIB);
            let peephole = Peephole::new(ferry, &mut buffer);
            if group.rank() == usize::from(target != Target::Nccl) {
                sim.inject(Fault::garble(target).times(1));
            }
            let outcome = if group.rank() == 0 {
                group.send(1, &buffer)
            } else {
                group.recv(0, &mut buffer)
            };
            sim.repair();
            assert_names(outcome, "rank 0 to rank 1");
            assert_eq!(peephole.is_all_ones(ferry), group.rank() == 1);
            assert_eq!(
                matches!(ferry.to_vec(&buffer), Err(Error::HalfWritten { .. })),
                group.rank() == 1
            );
            pass_round(ferry, &mut group, 300 * KIB);
        });
    }
}

#[test]
fn every_rank_of_a_bad_reduction_is_told_though_only_one_asked_for_checks() {
    for (mut members, target) in three_transports() {
        members[1..]
            .iter_mut()
            .for_each(|member| member.builder = small().verify(false));
        try_with(&members, |ferry, sim, group| {
            let (mut group, numbers) = (group.unwrap(), message(0, 700 * KIB));
            let mut buffer = ferry.alloc_from(group.gpu(), &numbers).unwrap();
            let peephole = Peephole::new(ferry, &mut buffer);
            group.all_reduce(&mut buffer, Reduction::Max).unwrap();
            if group.rank() == 2 {
                sim.inject(Fault::garble(target).times(1));
            }
            assert_names(group.all_reduce(&mut buffer, Reduction::Max), "");
            assert!(peephole.is_all_ones(ferry) && ferry.to_vec(&buffer).is_err());
            ferry.upload(&numbers, &mut buffer).unwrap();
            group.all_reduce(&mut buffer, Reduction::Max).unwrap();
            assert!(ferry.to_vec(&buffer).unwrap() == numbers);
        });
    }
}

#[test]
fn a_new_group_does_without_the_peer_links_that_have_gone_bad() {
    try_with(&on(NVLINK, &[0, 1]), |ferry, sim, group| {
        let mut group = group.unwrap();
        let mut buffer = ferry.alloc_from(group.gpu(), &message(0, KIB)).unwrap();
        assert_eq!(pass_round(ferry, &mut group, KIB), Route::Direct);
        // The probes do not take this size.
        sim.inject(Fault::garble(Target::Direct).sizes(1024..=1024));
        assert_names(group.broadcast(&mut buffer, 0), "rank 0 to rank 1");
        let mut again = group.split(Some(0), 0).unwrap().unwrap();
        assert_eq!(pass_round(ferry, &mut again, KIB), Route::Staged);
    });
}

#[test]
fn verifying_also_reads_back_what_a_reduction_has_stored() {
    let members = changed(on(GEFORCE, &[0, 1]), |member| {
        member.builder = small().verify(true)
    });
    try_with(&members, |ferry, sim, group| {
        let mut group = group.unwrap();
        let mut buffer = ferry.alloc_from(group.gpu(), &message(0, KIB)).unwrap();
        group.all_reduce(&mut buffer, Reduction::Max).unwrap();
        if group.rank() == 1 {
            sim.inject(Fault::garble(Target::Kernel));
        }
        assert_names(
            group.all_reduce(&mut buffer, Reduction::Max),
            "rank 1 to rank 1",
        );
    });
}
