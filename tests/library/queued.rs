//! A group's queued form, and its calls in graphs.

use std::sync::Barrier;

use fastrand::Rng;
use gpuferry::half::bf16;
use gpuferry::sim::{Fault, Simulator, Target};
use gpuferry::{Collective, Error, Ferry, Group, Reduction, Runner};

use crate::ranks::{Member, apart, cause, changed, faulty, on, pass_round, try_with, with};
use crate::support::rank_calls::{KINDS, RankCall};
use crate::support::reductions::*;
use crate::support::*;

fn queued(members: &[Member], play: impl Fn(&Ferry, &Simulator, Group) + Sync) {
    let play = |ferry: &Ferry, sim: &Simulator, group: gpuferry::Result<Group>| {
        let mut group = group.unwrap();
        group.check_runner(Runner::Kernels).unwrap();
        group.set_queued(true).unwrap();
        play(ferry, sim, group);
    };
    try_with(members, play)
        .iter()
        .for_each(assert_holds_nothing);
}

fn without_nccl(machine: &'static str, gpus: &[usize]) -> Vec<Member> {
    faulty(on(machine, gpus), "missing:nccl")
}

/// All are queued before any is checked.
fn check_every_kind<T: Element>(ferry: &Ferry, group: &mut Group, len: usize) {
    let random = &mut Rng::with_seed(len as u64);
    let new = |kind| RankCall::<T>::new((ferry, group), random, kind, len).unwrap();
    let mut calls = Vec::from_iter((0..KINDS).map(new));
    for call in &mut calls {
        call.make(group).unwrap();
    }
    for call in &calls {
        call.check(ferry).unwrap();
    }
}

#[test]
fn every_kind_of_call_gives_the_defined_bits_on_every_wiring() {
    for members in [
        without_nccl(GEFORCE, &[7, 0]),
        // Two islands, which pass on partial sums; and the same GPUs in an order that cannot.
        without_nccl(GEFORCE, &[0, 1, 5, 6]),
        without_nccl(GEFORCE, &[5, 0, 6]),
        without_nccl(PCIE_PEERS, &[0, 1, 2, 3]),
        without_nccl("dgx1-v100", &[1, 4, 0]),
    ] {
        queued(&members, |ferry, _, mut group| {
            for len in [0, 1, 37, 70_001] {
                check_every_kind::<bf16>(ferry, &mut group, len);
            }
        });
    }
}

#[test]
fn every_type_gives_the_defined_bits() {
    queued(&without_nccl(GEFORCE, &[0, 1, 5]), |ferry, _, mut group| {
        crate::for_each_element!(check_every_kind(ferry, &mut group, 1001));
    });
}

#[test]
#[ignore = "slow"]
fn sixteen_ranks_fit_in_a_kernels_program() {
    const SIXTEEN: &str = include_str!("../../docs/images/16-gpus.toml");
    let members = without_nccl(SIXTEEN, &Vec::from_iter(0..16));
    for transport in [None, Some(gpuferry::Transport::SharedMemory)] {
        let members = changed(members.clone(), |member| {
            member.builder = Ferry::builder().pinned_limit(16 * MIB);
            member.transport = transport;
        });
        queued(&members, |ferry, _, mut group| {
            for len in [37, 300_001] {
                check_every_kind::<bf16>(ferry, &mut group, len);
            }
        });
    }
}

#[test]
#[ignore = "slow"]
fn copy_engines_carry_large_calls_and_a_graph_can_be_at_the_other_end() {
    let members = changed(without_nccl(GEFORCE, &[7, 0]), |member| {
        member.builder = Ferry::builder();
    });
    queued(&members, |ferry, _, mut group| {
        group.check_runner(Runner::CopyEngines).unwrap();
        check_every_kind::<f32>(ferry, &mut group, 3 * MIB + 1);
    });
    in_graphs(&members, |ferry, sim, mut group, stream| {
        let group = &mut group;
        let random = &mut Rng::with_seed(1);
        let mut call = RankCall::<f32>::new((ferry, group), random, 0, 3 * MIB + 1).unwrap();
        group.set_queued(true).unwrap();
        if group.rank() == 0 {
            let graph = CallersGraph::capture(sim, stream, || _ = call.make(group).unwrap());
            graph.launch();
            call.check(ferry).unwrap();
        } else {
            call.make(group).unwrap();
            call.check(ferry).unwrap();
        }
    });
}

#[test]
fn a_call_returns_before_its_peer_has_made_its_own() {
    let has_returned = Barrier::new(2);
    queued(&without_nccl(GEFORCE, &[7, 0]), |ferry, _, mut group| {
        let random = &mut Rng::with_seed(1);
        let mut call = RankCall::<f32>::new((ferry, &group), random, 0, 999).unwrap();
        if group.rank() == 0 {
            assert!(!call.make(&mut group).unwrap().is_done().unwrap());
            has_returned.wait();
        } else {
            has_returned.wait();
            call.make(&mut group).unwrap();
        }
        call.check(ferry).unwrap();
    });
}

#[test]
fn a_small_call_is_a_few_driver_calls() {
    queued(
        &without_nccl(GEFORCE, &[5, 0, 1]),
        |ferry, sim, mut group| {
            let mut sums = ferry.alloc::<f32>(group.gpu(), 4 * KIB).unwrap();
            let mut count_calls = || {
                let before = sim.usage().calls;
                group.all_reduce(&mut sums, Reduction::Sum).unwrap();
                sim.usage().calls - before
            };
            // The library's threads make calls too, now and then.
            let fewest = (0..20).map(|_| count_calls()).min();
            assert!(fewest <= Some(6), "{fewest:?}");
        },
    );
}

/// Each member's group is ordered with a stream of its own, and has not been switched.
fn in_graphs(
    members: &[Member],
    play: impl Fn(&Ferry, &Simulator, Group, &gpuferry::Stream) + Sync,
) {
    let ticket = Rig::new(NVLINK).ticket().unwrap();
    try_with(members, |ferry, sim, first| {
        let first = first.unwrap();
        let stream = ferry.stream(first.gpu()).unwrap();
        let on_stream = ferry.with_stream(&stream).unwrap();
        let joined = on_stream.join_group(&ticket, first.rank(), first.size(), first.gpu());
        play(ferry, sim, joined.unwrap(), &stream);
    });
}

fn roomy(members: Vec<Member>) -> Vec<Member> {
    changed(members, |member| {
        member.builder = Ferry::builder().pinned_limit(4 * MIB)
    })
}

#[test]
fn calls_join_a_graph_with_no_switch_and_replays_mix_with_other_calls() {
    for members in [
        without_nccl(GEFORCE, &[5, 0, 1]),
        without_nccl(NVLINK, &[0, 1]),
    ] {
        in_graphs(&roomy(members), |ferry, sim, mut group, stream| {
            let group = &mut group;
            let random = &mut Rng::with_seed(2);
            let new = |kind| RankCall::<f32>::new((ferry, group), random, kind, 5003).unwrap();
            let mut calls = Vec::from_iter((0..KINDS).map(new));
            let graph = CallersGraph::capture(sim, stream, || {
                for call in &mut calls {
                    assert!(call.make(group).unwrap().is_captured());
                }
            });
            let elsewhere = ferry.stream(group.gpu()).unwrap();
            for (is_queued, on) in [(false, stream), (true, &elsewhere), (true, stream)] {
                calls.iter_mut().for_each(|call| call.reset(ferry).unwrap());
                graph.launch_on(on);
                group.set_queued(is_queued).unwrap();
                pass_round(ferry, group, 3000);
                calls.iter().for_each(|call| _ = call.check(ferry).unwrap());
            }
        });
    }
}

#[test]
fn without_kernels_queued_calls_block_and_a_capture_is_refused_with_the_reason() {
    let mut one_has_disabled_them = roomy(on(NVLINK, &[0, 1]));
    let builder = &mut one_has_disabled_them[1].builder;
    *builder = builder.clone().disable_runner(Runner::Kernels);
    for (members, reasons) in [
        (one_has_disabled_them, ["rank 1 cannot", "is disabled"]),
        (roomy(on(NVLINK, &[0, 0])), ["share a GPU"; 2]),
        (roomy(apart(on(NVLINK, &[0, 1]))), ["only NCCL"; 2]),
        (
            roomy(faulty(on(NVLINK, &[0, 1]), "garble:kernel")),
            ["probe"; 2],
        ),
    ] {
        in_graphs(&members, |ferry, sim, mut group, stream| {
            let group = &mut group;
            let reason = reasons[group.rank()];
            let refusal = group.check_runner(Runner::Kernels).unwrap_err();
            assert!(refusal.to_string().contains(reason), "{refusal}");
            let mut buffer = ferry.alloc::<f32>(group.gpu(), 9).unwrap();
            CallersGraph::capture(sim, stream, || {
                let error = group.broadcast(&mut buffer, 0).unwrap_err();
                assert!(matches!(error, Error::Capturing { .. }), "{error}");
                assert!(error.to_string().contains(reason), "{error}");
            });
            group.set_queued(true).unwrap();
            pass_round(ferry, group, 3000);
        });
    }
}

fn assert_ends_the_group(ferry: &Ferry, group: &mut Group, len: usize, words: &str) {
    let mut sums = ferry.alloc_from(group.gpu(), &vec![1_u32; len]).unwrap();
    let outcome = group.all_reduce(&mut sums, Reduction::Sum);
    let was_queued = outcome.is_ok();
    let error = cause(outcome.and_then(|receipt| receipt.wait()));
    assert!(error.to_string().contains(words), "{error}");
    // A late rank may find that the others have ended the group already, and then writes nothing.
    if let Ok(found) = ferry.to_vec(&sums) {
        assert!(
            !was_queued && found == vec![1; len],
            "a failed sum can be read"
        );
    }
    let mut other = ferry.alloc::<u32>(group.gpu(), len).unwrap();
    cause(group.all_reduce(&mut other, Reduction::Sum));
}

#[test]
fn calls_that_do_not_match_end_the_group_in_every_rank() {
    queued(&without_nccl(GEFORCE, &[5, 0, 1]), |ferry, _, mut group| {
        let len = 100 + usize::from(group.rank() == 2);
        assert_ends_the_group(ferry, &mut group, len, "do not match");
    });
}

#[test]
fn a_refused_call_is_never_taken_for_the_next_one() {
    queued(&without_nccl(NVLINK, &[0, 1]), |ferry, _, mut group| {
        if group.rank() == 0 {
            let mut sums = ferry.alloc::<u32>(0, 100).unwrap();
            let bad = group.collective_in_place(&Collective::scatter(), &mut sums);
            assert!(matches!(bad, Err(Error::Invalid { .. })), "{bad:?}");
        }
        assert_ends_the_group(ferry, &mut group, 100, "do not match");
    });
}

#[test]
fn a_link_that_goes_bad_after_its_probe_gives_every_rank_an_error_and_no_sum() {
    for fault in [Fault::garble, Fault::drop, Fault::truncate] {
        queued(
            &without_nccl(GEFORCE, &[5, 0, 1]),
            |ferry, sim, mut group| {
                if group.rank() == 1 {
                    sim.inject(fault(Target::Kernel));
                }
                assert_ends_the_group(ferry, &mut group, 5000, "wrong bytes");
            },
        );
    }
}

#[test]
fn a_member_that_leaves_is_named_by_those_whose_kernels_wait_for_it() {
    queued(&without_nccl(GEFORCE, &[5, 0, 1]), |ferry, _, mut group| {
        if group.rank() != 2 {
            assert_ends_the_group(ferry, &mut group, 100, "rank 2 has");
        }
    });
}

#[test]
fn dropping_a_group_lets_its_launches_finish() {
    in_graphs(
        &roomy(on(GEFORCE, &[7, 0])),
        |ferry, sim, mut group, stream| {
            let random = &mut Rng::with_seed(1);
            let mut call = RankCall::<f32>::new((ferry, &group), random, 0, 99_999).unwrap();
            let graph = CallersGraph::capture(sim, stream, || _ = call.make(&mut group).unwrap());
            graph.launch();
            drop(group);
            call.check(ferry).unwrap();
        },
    );
}

#[test]
fn dropping_a_group_lets_its_queued_calls_finish() {
    with(&without_nccl(GEFORCE, &[7, 0]), |ferry, mut group| {
        group.set_queued(true).unwrap();
        let random = &mut Rng::with_seed(1);
        let mut call = RankCall::<f32>::new((ferry, &group), random, 0, 99_999).unwrap();
        call.make(&mut group).unwrap();
        drop(group);
        call.check(ferry).unwrap();
    });
}
