//! A group's blocking calls over links that go bad after the group has formed.

use gpuferry::sim::{Fault, Target};
use gpuferry::{Collective, Error, Reduction, Route};

use crate::checksums::{Peephole, assert_names};
use crate::ranks::*;
use crate::support::rank_calls::{KINDS, RankCall};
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
fn after_a_bad_message_its_ranks_and_all_collectives_go_round_the_link() {
    try_with(&on("hgx-8xh100", &[0, 1, 2]), |ferry, sim, group| {
        let (mut group, sent) = (group.unwrap(), message(0, 300 * KIB));
        let mut buffer = ferry.alloc_from(group.gpu(), &sent).unwrap();
        sim.inject(Fault::garble(Target::Direct).between(0, 1));
        let mut pass = |from, to| match group.rank() {
            rank if rank == from => Some(group.send(to, &buffer)),
            rank if rank == to => Some(group.recv(from, &mut buffer)),
            _ => None,
        };
        if let Some(outcome) = pass(0, 1) {
            assert_names(outcome, "rank 0 to rank 1");
        }
        for (from, to, route) in [(0, 1, Route::Staged), (1, 2, Route::Direct)] {
            assert!(pass(from, to).is_none_or(|outcome| outcome.unwrap().route() == Some(route)));
        }
        let receipt = group.all_reduce(&mut buffer, Reduction::Max).unwrap();
        assert_eq!(receipt.route(), Some(Route::Staged));
        assert!(ferry.to_vec(&buffer).unwrap() == sent);
    });
}

#[test]
fn a_collective_that_is_made_again_goes_round_the_link() {
    for members in [on("hgx-8xh100", &[0, 1, 2]), on("dgx1-v100", &[0, 1, 7])] {
        try_with(&members, |ferry, sim, group| {
            let (mut group, numbers) = (group.unwrap(), message(0, 700 * KIB));
            let input = ferry.alloc_from(group.gpu(), &numbers).unwrap();
            let mut output = ferry.alloc(group.gpu(), numbers.len()).unwrap();
            let largest = Collective::all_reduce(Reduction::Max);
            sim.inject(Fault::garble(Target::Direct).between(1, 0));
            assert_names(
                group.collective(&largest, &input, &mut output),
                "rank 1 to rank 0",
            );
            group.collective(&largest, &input, &mut output).unwrap();
            assert!(ferry.to_vec(&output).unwrap() == numbers);
            let mut random = fastrand::Rng::with_seed(7);
            for kind in 0..KINDS {
                let mut call =
                    RankCall::<f32>::new((ferry, &group), &mut random, kind, 9000).unwrap();
                call.make(&mut group).unwrap();
                call.check(ferry).unwrap();
            }
        });
    }
}

/// The others must not wait for the end of rank 0's exchange, which waits for them.
#[test]
fn if_one_end_verifies_a_bad_message_is_sent_again_beside_the_rest_of_its_exchange() {
    let mut members = on("hgx-8xh100", &[0, 1, 2]);
    members[1].builder = small().verify(true);
    try_with(&members, |ferry, sim, group| {
        let (mut group, sent) = (group.unwrap(), message(0, 300 * KIB));
        let (rank, mut received) = (group.rank(), ferry.alloc(group.gpu(), sent.len()).unwrap());
        sim.inject(Fault::garble(Target::Direct).between(0, 1));
        if rank == 0 {
            let src = ferry.alloc_from(0, &sent).unwrap();
            group.exchange(1, &src, 2, &mut received).unwrap();
        } else {
            let route = group.recv(rank - 1, &mut received).unwrap().route();
            assert_eq!(route == Some(Route::Staged), rank == 1);
            group.send((rank + 1) % 3, &received).unwrap();
        }
        assert!(ferry.to_vec(&received).unwrap() == sent);
    });
}

#[test]
fn verifying_gives_up_when_the_fallback_is_bad_too() {
    let members = changed(on(NVLINK, &[0, 1]), |member| {
        member.builder = small().verify(true)
    });
    try_with(&members, |ferry, sim, group| {
        let mut group = group.unwrap();
        let (mut buffer, _) = filled(ferry, group.gpu(), KIB);
        let outcome = if group.rank() == 0 {
            group.send(1, &buffer)
        } else {
            sim.inject(Fault::garble(Target::Direct));
            sim.inject(Fault::garble(Target::Host));
            group.recv(0, &mut buffer)
        };
        assert_names(outcome, "rank 0 to rank 1");
    });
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
