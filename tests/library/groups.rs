//! Groups whose messages all go by NCCL. Each rank is a thread with a machine of its own.

use std::time::Duration;

use gpuferry::sim::{Fault, Schedule, Target};
use gpuferry::{Error, Group, Ticket};

use crate::ranks::{cause, on, with};
use crate::support::*;

fn message(rank: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed((rank + len) as u64).fill(&mut bytes);
    bytes
}

fn outgoing(rig: &Rig, rank: usize, len: usize) -> gpuferry::DeviceBuffer<u8> {
    let mut buffer = rig.alloc(1, len).unwrap();
    rig.upload(&message(rank, len), &mut buffer).unwrap();
    buffer
}

/// Each rank is on a host of its own.
pub fn with_ranks(size: usize, timeout: Duration, play: impl Fn(&Rig, Group) + Sync) {
    let maker = Rig::new(NVLINK);
    let ticket = maker.ticket().unwrap();
    std::thread::scope(|scope| {
        for rank in 0..size {
            let (ticket, play) = (&ticket, &play);
            scope.spawn(move || {
                let rig = Rig::on_host(&rank.to_string(), NVLINK, small().timeout(timeout));
                play(&rig, rig.join_group(ticket, rank, size, 1).unwrap());
                rig.assert_nothing_leaks();
            });
        }
    });
}

pub const AMPLE: Duration = Duration::from_secs(30);

#[test]
fn rings_of_any_size_exchange() {
    for size in [1, 2, 3] {
        with_ranks(size, AMPLE, |rig, mut group| {
            let (next, previous) = ((group.rank() + 1) % size, (group.rank() + size - 1) % size);
            for len in [MIB + 1, 0, 1] {
                let mut dst = rig.alloc::<u8>(1, len).unwrap();
                group
                    .exchange(next, &outgoing(rig, group.rank(), len), previous, &mut dst)
                    .unwrap();
                assert!(rig.to_vec(&dst).unwrap() == message(previous, len));
            }
        });
    }
}

#[test]
fn ends_that_disagree_both_get_an_error_and_stay_in_step() {
    with_ranks(2, AMPLE, |rig, mut group| {
        let (rank, mut dst) = (group.rank(), rig.alloc::<u8>(1, 100).unwrap());
        let mismatch = if rank == 0 {
            group.send(1, &outgoing(rig, 0, 101))
        } else {
            group.recv(0, &mut dst)
        };
        assert!(
            matches!(
                mismatch,
                Err(Error::LengthMismatch {
                    src_bytes: 101,
                    dst_bytes: 100,
                    ..
                })
            ),
            "{mismatch:?}"
        );
        assert!(
            matches!(
                group.send(1 - rank, &outgoing(rig, rank, 100)),
                Err(Error::Invalid { .. })
            ),
            "both are sending"
        );
        assert_eq!(rig.to_vec(&dst).unwrap(), [0; 100]);
        group
            .exchange(1 - rank, &outgoing(rig, rank, 100), 1 - rank, &mut dst)
            .unwrap();
        assert_eq!(rig.to_vec(&dst).unwrap(), message(1 - rank, 100));
    });
}

#[test]
fn a_dropped_receive_still_takes_its_message() {
    with_ranks(2, AMPLE, |rig, mut group| {
        if group.rank() == 0 {
            let sends = [10, 20, 30].map(|len| group.start_send(1, outgoing(rig, 0, len)));
            return sends
                .into_iter()
                .for_each(|send| _ = pollster::block_on(send).unwrap());
        }
        drop(group.start_recv(0, rig.alloc::<u8>(1, 10).unwrap()));
        let (second, mut third) = (
            group.start_recv(0, rig.alloc::<u8>(1, 20).unwrap()),
            rig.alloc::<u8>(1, 30).unwrap(),
        );
        group.recv(0, &mut third).unwrap();
        assert_eq!(
            (
                rig.to_vec(&second.join().unwrap()).unwrap(),
                rig.to_vec(&third).unwrap()
            ),
            (message(0, 20), message(0, 30))
        );
    });
}

#[test]
fn a_peer_that_has_gone_is_an_error_for_good() {
    with_ranks(2, AMPLE, |rig, mut group| {
        if group.rank() == 1 {
            let error = cause(group.start_recv(0, rig.alloc::<u8>(1, 9).unwrap()).wait());
            assert!(
                matches!(error, Error::MemberLost { rank: 0, .. }),
                "{error}"
            );
            assert!(matches!(
                cause(group.send(0, &outgoing(rig, 1, 9))),
                Error::MemberLost { rank: 0, .. }
            ));
        }
    });
}

#[test]
#[ignore = "slow"]
fn a_peer_that_is_silent_or_never_comes_is_a_timeout() {
    let done = std::sync::Barrier::new(2);
    with_ranks(2, TIME_TO_JOIN, |rig, mut group| {
        let outcome =
            (group.rank() == 1).then(|| group.recv(0, &mut rig.alloc::<u8>(1, 9).unwrap()));
        done.wait();
        assert!(matches!(
            outcome.map(cause),
            None | Some(Error::Timeout { rank: Some(0), .. })
        ));
    });
    let rig = Rig::with(
        NVLINK,
        Schedule::Late,
        small().timeout(Duration::from_millis(300)),
        [],
    );
    assert!(matches!(
        rig.join_group(&rig.ticket().unwrap(), 0, 2, 0),
        Err(Error::Timeout { rank: Some(1), .. })
    ));
    rig.assert_nothing_leaks();
}

#[test]
#[ignore = "slow"]
fn a_send_that_is_aborted_does_not_pass_for_a_message() {
    with_ranks(2, TIME_TO_JOIN, |rig, mut group| {
        let mut buffer = outgoing(rig, 0, 999);
        rig.sim.inject(Fault::hang(Target::Nccl).sizes(999..=999));
        let error = cause(match group.rank() {
            0 => group.send(1, &buffer),
            _ => group.recv(0, &mut buffer),
        });
        assert!(
            matches!(error, Error::Timeout { .. } | Error::MemberLost { .. }),
            "{error}"
        );
        assert_eq!(rig.to_vec(&buffer).is_err(), group.rank() == 1);
    });
}

#[test]
fn a_link_that_corrupts_is_found_before_any_payload() {
    for fault in [Fault::garble(Target::Nccl), Fault::drop(Target::Nccl)] {
        with_ranks(2, AMPLE, |rig, mut group| {
            rig.sim.inject(fault.clone());
            let outcome = group.exchange(
                1 - group.rank(),
                &outgoing(rig, 0, 9),
                1 - group.rank(),
                &mut rig.alloc::<u8>(1, 9).unwrap(),
            );
            // The rank that finds it first ends the group in the other.
            assert!(matches!(
                cause(outcome),
                Error::Corrupted { .. } | Error::MemberLost { .. }
            ));
        });
    }
}

#[test]
fn a_member_that_gives_up_is_named_at_once_by_one_that_waits_for_another() {
    let has_ended = std::sync::Barrier::new(3);
    with_ranks(3, AMPLE, |rig, mut group| {
        let outcome =
            (group.rank() == 0).then(|| group.recv(1, &mut rig.alloc::<u8>(1, 9).unwrap()));
        if group.rank() == 2 {
            group.abort();
        }
        has_ended.wait();
        assert!(matches!(
            outcome.map(cause),
            None | Some(Error::MemberLost { rank: 2, .. })
        ));
    });
}

#[test]
#[ignore = "slow"]
fn a_rank_that_never_comes_is_named_on_every_host() {
    let maker = Rig::new(NVLINK);
    let ticket = maker.ticket().unwrap();
    let join = |rank: usize| {
        let rig = Rig::on_host(&rank.to_string(), NVLINK, small().timeout(TIME_TO_JOIN));
        assert_eq!(
            rig.join_group(&ticket, rank, 3, 0).unwrap_err().rank(),
            Some(2)
        );
    };
    std::thread::scope(|threads| {
        threads.spawn(|| join(0));
        join(1);
    });
}

#[test]
fn bad_arguments_are_refused() {
    assert!(matches!(
        Ticket::from_bytes(&[7; 136]),
        Err(Error::Invalid { .. })
    ));

    with_ranks(1, AMPLE, |rig, mut group| {
        assert!(matches!(
            rig.join_group(&rig.ticket().unwrap(), 2, 2, 0),
            Err(Error::Invalid { .. })
        ));
        let (here, mut elsewhere) = (outgoing(rig, 0, 9), rig.alloc::<u8>(0, 9).unwrap());
        for outcome in [
            group.send(1, &here),
            group.send(0, &here),
            group.exchange(0, &here, 0, &mut elsewhere),
        ] {
            assert!(matches!(outcome, Err(Error::Invalid { .. })), "{outcome:?}");
        }
    });
}

#[test]
fn ends_that_name_different_types_are_both_told() {
    let play = |ferry: &gpuferry::Ferry, mut group: Group| {
        let (rank, peer) = (group.rank(), 1 - group.rank());
        let src = ferry.alloc_from(group.gpu(), &message(rank, 8)).unwrap();
        let mut dst = ferry.alloc::<u8>(group.gpu(), 8).unwrap();
        for names in [["float32", "int32"], ["float8_e4m3fn", "float8_e5m2"]] {
            group.set_element_types(Some(names[rank]), Some(names[rank]));
            let error = group.exchange(peer, &src, peer, &mut dst).unwrap_err();
            assert!(error.to_string().contains("converts nothing"), "{error}");
        }
        // Each direction has a type of its own, and an end that names none takes any.
        let names = [(Some("float32"), Some("int64")), (Some("int64"), None)][rank];
        group.set_element_types(names.0, names.1);
        group.exchange(peer, &src, peer, &mut dst).unwrap();
        assert_eq!(ferry.to_vec(&dst).unwrap(), message(peer, 8));
    };
    with_ranks(2, AMPLE, |rig, group| play(rig, group));
    with(&on(GEFORCE, &[0, 1]), play);
}
