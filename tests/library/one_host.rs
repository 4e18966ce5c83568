//! Groups on one host.

use std::sync::Barrier;
use std::time::Duration;

use gpuferry::sim::Schedule;
use gpuferry::{Collective, Error, Ferry, Group, Reduction, Route, Transport};

use crate::ranks::{apart, cause, changed, faulty, message, on, pass_round, try_with, with};
use crate::support::*;

#[test]
fn messages_of_any_length_arrive_by_each_transport_with_no_nccl() {
    for (members, route) in [
        (on(GEFORCE, &[7, 0, 1]), Route::Staged),
        (
            faulty(on(GEFORCE, &[7, 0]), "missing:host-pointers"),
            Route::Staged,
        ),
        (on(NVLINK, &[0, 1]), Route::Direct),
        (on("1xh100", &[0, 0]), Route::Direct),
    ] {
        with(&faulty(members, "missing:nccl"), |ferry, mut group| {
            for len in [5 * MIB + 1, 0, 1, 64 * KIB, 300 * KIB] {
                assert_eq!(pass_round(ferry, &mut group, len), route);
            }
        });
    }
}

#[test]
fn a_group_whose_peer_links_hang_works_and_leaves_its_ferry_working() {
    for members in [
        on(NVLINK, &[0, 1]),
        on("hgx-8xh100", &[0, 1, 2, 3, 4, 5, 6, 7]),
    ] {
        let members = faulty(faulty(members, "hang:direct"), "missing:nccl");
        try_with(&members, |ferry, _, group| {
            let mut group = group.unwrap();
            assert_eq!(pass_round(ferry, &mut group, MIB), Route::Staged);
            let own: Vec<i32> = (0..50_000).map(|at| at * group.rank() as i32).collect();
            let mut numbers = ferry.alloc_from(group.gpu(), &own).unwrap();
            group.all_reduce(&mut numbers, Reduction::Sum).unwrap();
            ferry.synchronize().unwrap();
            let ranks = (0..group.size() as i32).sum::<i32>();
            let sums = ferry.to_vec(&numbers).unwrap();
            assert!(sums.into_iter().eq((0..50_000).map(|at| at * ranks)));

            let gpu = group.gpu();
            drop(group);
            ferry.synchronize().unwrap();
            checked_copy(ferry, gpu, gpu, MIB).unwrap();
        });
    }
}

#[test]
fn a_peer_link_is_passed_over_unless_it_is_proven() {
    for fault in [
        "drop:direct",
        "garble:direct",
        "truncate:direct",
        "hang:direct",
        "rate:direct=0.2",
        "rate:direct=12",
        "fail:cuMemImportFromShareableHandle=801",
        "fail:cuMemExportToShareableHandle=801",
    ] {
        try_with(
            &faulty(faulty(on(NVLINK, &[0, 1]), fault), "missing:nccl"),
            |ferry, _, group| {
                assert_eq!(
                    pass_round(ferry, &mut group.unwrap(), MIB),
                    Route::Staged,
                    "{fault}"
                );
            },
        );
    }
    for builder in [
        small().disable(Route::Direct),
        small().memory_limit(0, MIB).memory_limit(1, MIB),
    ] {
        let members = changed(on(NVLINK, &[0, 1]), |member| {
            member.builder = builder.clone().pinned_limit(256 * KIB).disable(Route::Nccl)
        });
        with(&members, |ferry, mut group| {
            assert_eq!(pass_round(ferry, &mut group, KIB), Route::Staged)
        });
    }
}

#[test]
fn nccl_is_not_given_a_link_that_has_failed() {
    try_with(
        &faulty(on("hgx-8xh100", &[0, 1]), "garble:direct"),
        |ferry, sim, group| {
            assert_eq!(
                pass_round(ferry, &mut group.unwrap(), 32 * MIB),
                Route::Staged
            );
            assert_eq!(sim.usage().communicators, 0);
        },
    );
}

#[test]
fn each_member_may_see_only_its_own_gpu() {
    let members = changed(on(NVLINK, &[0, 1]), |member| {
        member.options = member
            .options
            .clone()
            .visible_devices(&member.gpu.to_string());
        member.gpu = 0;
    });
    with(&members, |ferry, mut group| {
        _ = pass_round(ferry, &mut group, MIB)
    });
}

#[test]
fn an_outbox_is_on_its_receivers_node_even_without_mbind() {
    let mut members = faulty(on(GEFORCE, &[7, 0]), "missing:mbind");
    // Only rank 0 has an outbox in host memory, and rank 1's memory is all on its own node.
    members[1].transport = Some(Transport::Nccl);
    let both = Barrier::new(2);
    try_with(&members, |_, sim, group| {
        let nodes: Vec<u32> = sim.usage().pinned_bytes_by_node.into_keys().collect();
        both.wait();
        assert_eq!(
            nodes,
            if group.unwrap().rank() == 0 {
                vec![0, 1]
            } else {
                vec![0]
            }
        );
    });
}

#[test]
fn one_group_mixes_all_three_transports() {
    // GPUs 0 and 1 share an NVLink, and 1 and 4 do not. The last member is on another host.
    let mut members = changed(on("dgx1-v100", &[0, 1, 4, 0]), |member| {
        member.builder = small().disable(Route::Nccl)
    });
    members[3].options = members[3].options.clone().host_id("another");
    with(&members, |ferry, mut group| {
        let expected = [Route::Nccl, Route::Direct, Route::Staged, Route::Nccl];
        for len in [MIB, 3] {
            assert_eq!(pass_round(ferry, &mut group, len), expected[group.rank()]);
        }
        let mut ranks = ferry.alloc_from(group.gpu(), &[1 << group.rank()]).unwrap();
        let receipt = group.all_reduce(&mut ranks, Reduction::Sum).unwrap();
        assert_eq!(
            (receipt.route(), ferry.to_vec(&ranks).unwrap()),
            (Some(Route::Nccl), vec![15])
        );
    });
}

#[test]
fn nccl_carries_the_large_messages_that_it_can_pass_through_another_member() {
    // GPU 0 has an NVLink to each of the others, which have none between them.
    with(&on("dgx1-v100", &[1, 4, 0]), |ferry, mut group| {
        let routes = [KIB, 16 * MIB].map(|len| pass_round(ferry, &mut group, len));
        assert_eq!(
            routes,
            if group.rank() == 1 {
                [Route::Staged, Route::Nccl]
            } else {
                [Route::Direct; 2]
            }
        );
    });
}

#[test]
fn a_forced_transport_is_taken_or_the_group_does_not_form() {
    for transport in [Transport::SharedMemory, Transport::Ipc, Transport::Nccl] {
        let members = changed(on(NVLINK, &[0, 1]), |member| {
            member.transport = Some(transport)
        });
        with(&members, |ferry, mut group| {
            assert_eq!(pass_round(ferry, &mut group, MIB), transport.route())
        });
    }
    for (transport, words) in [
        (Transport::Ipc, "`ipc` was forced"),
        (Transport::Nccl, "NCCL is missing"),
    ] {
        let members = changed(faulty(on(GEFORCE, &[0, 1]), "missing:nccl"), |member| {
            member.transport = Some(transport)
        });
        try_with(&members, |_, _, group| {
            let message = group.unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        });
    }
}

#[test]
fn members_that_disagree_on_the_group_are_told() {
    let rig = Rig::with(
        NVLINK,
        Schedule::Late,
        small().timeout(TIME_TO_JOIN / 2),
        ["missing:nccl".parse().unwrap()],
    );
    for (second, words) in [((0, 2), "rank of its own"), ((1, 3), "the same size")] {
        let ticket = rig.ticket().unwrap();
        let errors = std::thread::scope(|threads| {
            let first = threads.spawn(|| rig.join_group(&ticket, 0, 2, 0).unwrap_err());
            [
                rig.join_group(&ticket, second.0, second.1, 1).unwrap_err(),
                first.join().unwrap(),
            ]
        });
        assert!(
            errors.iter().any(|error| error.to_string().contains(words)),
            "{errors:?}"
        );
    }
}

#[test]
fn calls_that_do_not_match_are_errors_and_the_group_goes_on() {
    with(&on(GEFORCE, &[0, 1]), |ferry, mut group| {
        let (rank, peer) = (group.rank(), 1 - group.rank());
        let before = message(rank, 100 + rank);
        let mut buffer = ferry.alloc_from(rank, &before).unwrap();
        let mismatch = if rank == 0 {
            group.send(1, &buffer)
        } else {
            group.recv(0, &mut buffer)
        };
        assert!(matches!(
            mismatch,
            Err(Error::LengthMismatch {
                src_bytes: 100,
                dst_bytes: 101,
                ..
            })
        ));
        assert!(matches!(
            group.send(peer, &buffer),
            Err(Error::Invalid { .. })
        ));

        let mut numbers = ferry.alloc::<f32>(rank, 4 + rank).unwrap();
        let refusal = group.all_reduce(&mut numbers, Reduction::Sum).unwrap_err();
        assert!(
            refusal.to_string().contains("needs 4 elements in buffer 1"),
            "{refusal}"
        );
        let refusal = group
            .all_reduce(
                &mut numbers.view_mut(..4).unwrap(),
                [Reduction::Sum, Reduction::Max][rank],
            )
            .unwrap_err();
        assert!(
            refusal
                .to_string()
                .contains(&format!("rank {peer} is not making the matching call"))
        );
        assert!(
            ["(sum of f32)", "(max of f32)"]
                .iter()
                .all(|call| refusal.to_string().contains(call)),
            "{refusal}"
        );
        let refusal = group
            .collective(
                &Collective::gather(),
                &buffer,
                &mut ferry.alloc(rank, 201).unwrap(),
            )
            .unwrap_err();
        assert!(refusal.to_string().contains("needs a root"));

        assert_eq!(ferry.to_vec(&buffer).unwrap(), before);
        pass_round(ferry, &mut group, KIB);
    });
}

#[test]
#[ignore = "slow"]
fn a_wait_for_a_message_outlasts_the_timeout_and_can_be_cancelled() {
    let members = changed(on(GEFORCE, &[0, 1]), |member| {
        member.builder = small().timeout(TIME_TO_JOIN)
    });
    let has_cancelled = Barrier::new(2);
    let play = |ferry: &Ferry, mut group: Group| {
        if group.rank() == 0 {
            has_cancelled.wait();
            std::thread::sleep(TIME_TO_JOIN + Duration::from_millis(300));
            for len in [MIB + 2, 0] {
                group
                    .send(1, &ferry.alloc_from(0, &message(0, len)).unwrap())
                    .unwrap();
            }
            return;
        }
        let incoming = group.incoming(0);
        let canceller = incoming.canceller();
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(20));
            canceller.cancel();
        });
        assert!(matches!(
            incoming.wait(),
            Err(Error::WaitCancelled { rank: 0, .. })
        ));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()
            .unwrap();
        let briefly =
            async { tokio::time::timeout(Duration::from_millis(20), group.incoming(0)).await };
        assert!(runtime.block_on(briefly).is_err());
        has_cancelled.wait();

        assert_eq!(pollster::block_on(group.incoming(0)).unwrap(), MIB + 2);
        assert!(
            group
                .recv_new::<u32>(0)
                .unwrap_err()
                .to_string()
                .contains("not whole elements")
        );
        assert!(ferry.to_vec(&group.recv_new::<u8>(0).unwrap()).unwrap() == message(0, MIB + 2));
        assert!(group.recv_new::<u64>(0).unwrap().is_empty());
    };
    with(&members, play);
    with(&apart(members), play);
}

#[test]
fn a_member_that_leaves_is_named_only_by_those_who_need_it() {
    let has_left = Barrier::new(3);
    with(&on(GEFORCE, &[0, 1, 2]), |ferry, mut group| {
        let rank = group.rank();
        if rank == 2 {
            drop(group);
            has_left.wait();
            return;
        }
        has_left.wait();
        let (src, mut dst) = (
            ferry.alloc_from(rank, &message(rank, KIB)).unwrap(),
            ferry.alloc(rank, KIB).unwrap(),
        );
        group.exchange(1 - rank, &src, 1 - rank, &mut dst).unwrap();
        assert_eq!(ferry.to_vec(&dst).unwrap(), message(1 - rank, KIB));
        // Rank 1 waits for rank 0, and is told why that has given up.
        let lost = cause(group.recv_new::<u8>(if rank == 0 { 2 } else { 0 }));
        assert!(matches!(lost, Error::MemberLost { rank: 2, .. }), "{lost}");
    });
}

#[test]
fn a_copy_that_hangs_ends_the_group_and_no_other_stream_waits() {
    let mut members = on(GEFORCE, &[0, 1]);
    members[0].builder = small().timeout(TIME_TO_JOIN);
    try_with(&members, |ferry, sim, group| {
        let mut group = group.unwrap();
        let mut buffer = ferry.alloc::<u8>(group.gpu(), MIB).unwrap();
        if group.rank() == 0 {
            sim.inject("hang:host".parse().unwrap());
            assert!(matches!(
                cause(group.send(1, &buffer)),
                Error::Timeout { .. }
            ));
        } else {
            assert_eq!(cause(group.recv(0, &mut buffer)).rank(), Some(0));
            ferry.synchronize().unwrap();
        }
    });
}

#[test]
fn a_message_follows_the_work_on_its_buffers() {
    with(&on(GEFORCE, &[0, 1]), |ferry, mut group| {
        let (rank, stream) = (group.rank(), ferry.stream(group.gpu()).unwrap());
        let far = ferry.alloc_from(7, &message(rank, MIB)).unwrap();
        let mut owner = ferry.alloc::<u8>(rank, MIB).unwrap();
        // The copy into it is still pending, and only its stream says so.
        ferry.copy(&far, &mut owner).unwrap();
        let pointer = owner.use_on(&stream, |pointer| pointer).unwrap();
        // SAFETY: `owner` keeps the memory, and the stream outlives the buffer.
        let mut adopted =
            unsafe { ferry.adopt::<u8>(rank, pointer, MIB, Some(stream.as_raw()), owner) }.unwrap();
        if rank == 0 {
            group.send(1, &adopted)
        } else {
            group.recv(0, &mut adopted)
        }
        .unwrap();
        assert!(ferry.to_vec(&adopted).unwrap() == message(0, MIB));
    });
}
