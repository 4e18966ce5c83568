//! Communicators that go to NVIDIA's library, for which the stand-in's NCCL stands. That has sends and receives only.

use std::process::Stdio;

use gpuferry::{Ferry, Route};

use crate::support::*;

const NVSWITCH: &str = "hgx-8xh100";

fn without_nccl(machine: &str) -> StandIn {
    StandIn::new(machine).without_library("libnccl.so.2")
}

fn assert_says_once(log: Option<String>, line: &str) {
    log.inspect(|log| assert_eq!(log.matches(line).count(), 1, "{log}"));
}

fn message_of(rank: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(rank as u64);
    Vec::from_iter((0..5000).map(|_| random.u8(..)))
}

/// Each of these ranks, of two, swaps a message with the other.
fn check_a_swap(ranks: &[Rank]) {
    let mut buffers = Vec::new();
    together(ranks, |rank| {
        let peer = 1 - rank.number;
        let [src, dst] = [message_of(rank.number), random(5000)].map(|bytes| rank.buffer(&bytes));
        let codes = rank.send(&src, 5000, peer) | rank.recv(&dst, 5000, peer);
        buffers.push((src, dst, peer));
        codes
    });
    assert!((buffers.iter()).all(|(_, dst, peer)| dst.read::<u8>() == message_of(*peer)));
}

#[test]
fn an_nvswitch_is_left_to_nccl_and_ranks_on_one_gpu_are_not() {
    let log = run_on(NVSWITCH, || {
        let (theirs, ours) = (ranks_on(&[0, 1]), ranks_on(&[0, 0]));
        check_a_swap(&theirs);
        let buffer = theirs[0].buffer(&random(4));
        fails(
            theirs[0].sum(&buffer, 4, U8),
            INVALID_USAGE,
            "NVIDIA's NCCL has no ncclAllReduce",
        );
        check_a_sum(&ours);
        assert_eq!(async_error(theirs[0].comm), 0);
        (theirs.iter().chain(&ours)).for_each(|rank| ok(ncclCommDestroy(rank.comm)));
    });
    assert_says_once(
        log,
        "NVIDIA's NCCL serves a communicator of size 2: an NVSwitch",
    );
}

/// Only a configuration that has reached NCCL makes its group's end return at once.
#[test]
fn nccl_is_given_the_callers_configuration() {
    run_on(NVSWITCH, || {
        let id = new_id();
        let ranks = [0, 1].map(|number| Rank::start(id, number));
        let have_settled = || {
            ranks
                .iter()
                .filter(|rank| async_error(rank.comm) == 0)
                .count()
                == 2
        };
        wait_until(have_settled);
        let (src, dst) = (
            ranks[0].buffer(&message_of(0)),
            ranks[1].buffer(&random(5000)),
        );
        ok(ncclGroupStart());
        ok(ranks[0].send(&src, 5000, 1) | ranks[1].recv(&dst, 5000, 0));
        assert_eq!(ncclGroupEnd(), IN_PROGRESS);
        wait_until(have_settled);
        assert!(dst.read::<u8>() == message_of(0));
        ranks.iter().for_each(|rank| ok(ncclCommAbort(rank.comm)));
    });
}

#[test]
fn an_nvswitch_is_ours_without_nccl() {
    let log = run_with(without_nccl(NVSWITCH), &[], || {
        check_a_sum(&ranks_on(&[0, 1]))
    });
    assert_says_once(log, "on which NCCL is faster, but NCCL is missing");
}

#[test]
fn an_nvswitch_is_ours_on_request() {
    let variables = [("GPUFERRY_NCCL_HANDOVER", "needed")];
    let log = run_with(StandIn::new(NVSWITCH), &variables, || {
        check_a_sum(&ranks_on(&[0, 1]))
    });
    assert_says_once(log, "were asked to stay");
}

#[test]
fn seventeen_ranks_need_nccl() {
    run_with(without_nccl(NVLINK), &[], || {
        let code = ncclCommInitAll([0; 17].as_mut_ptr(), 17, [0; 17].as_ptr());
        fails(code, SYSTEM_ERROR, "more than 16, but NCCL is missing");
    });
}

/// Plays rank 0 here, and rank 1 in a process that counts as being on another host.
fn on_two_hosts(play: impl Fn(Id, usize)) {
    if let Some(id) = id_of_the_first_process() {
        return play(id, 1);
    }
    let id = new_id();
    let mut command = second_process(id);
    let other = (command.env("NCCL_HOSTID", "another").stdout(Stdio::piped())).spawn();
    play(id, 0);
    assert_passed(other.unwrap().wait_with_output());
}

#[test]
#[ignore = "slow"]
fn ranks_on_two_hosts_are_left_to_nccl() {
    let log = run_on(NVLINK, || {
        on_two_hosts(|id, number| {
            let ranks = vec![Rank::join(id, number, 2)];
            check_a_swap(&ranks);
            ok(ncclCommDestroy(ranks[0].comm));
        })
    });
    assert_says_once(
        log,
        "NVIDIA's NCCL serves a communicator of size 2: they are on several hosts",
    );
}

#[test]
#[ignore = "slow"]
fn ranks_on_two_hosts_are_told_that_there_is_no_nccl() {
    let log = run_with(without_nccl(NVLINK), &[], || {
        on_two_hosts(|id, number| {
            fails(
                ncclCommInitRank(&mut 0, 2, id, number as i32),
                SYSTEM_ERROR,
                "no id",
            )
        })
    });
    assert_says_once(log, "NCCL is missing");
}

fn copy_by_nccl() -> gpuferry::Result<()> {
    let (ferry, bytes) = (Ferry::new()?.with_route(Route::Nccl), random(5000));
    let (src, mut dst) = (ferry.alloc_from(0, &bytes)?, ferry.alloc(1, 5000)?);
    ferry.copy(&src, &mut dst)?;
    assert!(ferry.to_vec(&dst)? == bytes);
    Ok(())
}

#[test]
fn the_nccl_route_looks_past_this_library() {
    let log = run_on(NVLINK, || copy_by_nccl().unwrap());
    log.inspect(|log| assert!(!log.contains("serves"), "{log}"));
}

#[test]
fn the_nccl_route_refuses_this_library_by_name() {
    let path = library();
    let variables = [("GPUFERRY_NCCL_LIBRARY", path.to_str().unwrap())];
    run_with(StandIn::new(NVLINK), &variables, || {
        let refusal = copy_by_nccl().unwrap_err().to_string();
        assert!(refusal.contains("is gpuferry's own library"), "{refusal}");
    });
}
