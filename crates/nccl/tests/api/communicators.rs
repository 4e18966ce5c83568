//! Forming communicators, and their ends.

use std::process::Stdio;
use std::time::Duration;

use gpuferry_standin::inside;

use crate::support::*;

#[test]
fn one_thread_forms_ranks_in_a_group_and_splits_them() {
    run_on("4xa100-mesh", || {
        let id = new_id();
        ok(ncclGroupStart());
        let ranks = Vec::from_iter((0..3).map(|number| Rank::join(id, number, 3)));
        ok(ncclGroupEnd());
        let mut comms = [1; 3];
        together(&ranks, |&Rank { number, comm, .. }| {
            ncclCommSplit(
                comm,
                [7, -1, 7][number],
                -(number as i32),
                &mut comms[number],
                0,
            )
        });
        let (mut size, mut position) = (0, 0);
        ok(ncclCommCount(comms[0], Some(&mut size)));
        ok(ncclCommUserRank(comms[0], &mut position));
        assert_eq!((comms[1], size, position), (0, 2, 1));
        check_a_sum(&ranks);
        destroy(ranks);
        let children = vec![Rank::on(2, 0, comms[2]), Rank::on(0, 1, comms[0])];
        check_a_sum(&children);
        destroy(children);
        // The library's own threads may hold the last reference for a moment longer.
        wait_until(|| inside::counts().device_bytes == 0);
    });
}

#[test]
fn a_communicator_that_does_not_block_can_be_polled_or_aborted_as_it_forms() {
    run_on(NVLINK, || {
        let (alone, id) = (Rank::start(new_id(), 0), new_id());
        let ranks = vec![Rank::start(id, 0), Rank::start(id, 1)];
        wait_until(|| ranks.iter().all(|rank| async_error(rank.comm) == 0));
        assert_eq!(async_error(alone.comm), IN_PROGRESS);
        ok(ncclCommAbort(alone.comm));
        check_a_sum(&ranks);
        destroy(ranks);
    });
}

#[test]
fn an_abort_ends_a_call_that_waits_and_spares_other_communicators() {
    run_on(NVLINK, || {
        let others = ranks_on(&[0, 1]);
        // In a kernel, and on the host.
        for gpus in [[0, 1], [0, 0]] {
            let ranks = ranks_on(&gpus);
            let buffer = ranks[0].buffer(&[1.0_f32; 9]);
            std::thread::scope(|threads| {
                let waiting = threads.spawn(|| {
                    ranks[0].sum(&buffer, 9, F32) != 0 || buffer.read::<f32>()[8].is_nan()
                });
                std::thread::sleep(Duration::from_millis(200));
                assert!(!waiting.is_finished());
                ok(ncclCommAbort(ranks[0].comm));
                assert!(waiting.join().unwrap());
            });
            wait_until(|| async_error(ranks[1].comm) != 0);
            fails(
                async_error(ranks[1].comm),
                REMOTE_ERROR,
                "rank 0 has given up",
            );
            ok(ncclCommDestroy(ranks[1].comm));
        }
        check_a_sum(&others);
        destroy(others);
    });
}

#[test]
fn a_rank_that_is_aborted_after_its_calls_lets_its_peer_finish() {
    run_on(NVLINK, || {
        let (ranks, message) = (ranks_on(&[0, 1]), random(999));
        let (src, dst) = (ranks[0].buffer(&message), ranks[1].buffer(&random(999)));
        ok(ranks[0].send(&src, 999, 1));
        ranks[0].stream.synchronize().unwrap();
        ok(ncclCommAbort(ranks[0].comm));
        ok(ranks[1].recv(&dst, 999, 0));
        assert!(dst.read::<u8>() == message && async_error(ranks[1].comm) == 0);
        ok(ncclCommAbort(ranks[1].comm));
    });
}

#[test]
fn a_dead_rank_is_named() {
    run_on(GEFORCE, || {
        if let Some(id) = id_of_the_first_process() {
            Rank::join(id, 1, 2);
            // It waits to be killed, or for the first process to end.
            std::io::stdin().read_line(&mut String::new()).unwrap();
            return;
        }
        let id = new_id();
        let mut other = second_process(id).stdin(Stdio::piped()).spawn().unwrap();
        let rank = Rank::join(id, 0, 2);
        let buffer = rank.buffer(&[1.0_f32; 9]);
        ok(rank.sum(&buffer, 9, F32));
        assert_eq!(async_error(rank.comm), 0);
        other.kill().and_then(|()| other.wait()).unwrap();
        assert!(buffer.read::<f32>().iter().all(|sum| sum.is_nan()));
        fails(async_error(rank.comm), REMOTE_ERROR, "rank 1 has died");
        fails(rank.sum(&buffer, 9, F32), REMOTE_ERROR, "rank 1 has died");
        ok(ncclCommAbort(rank.comm));
    });
}

#[test]
fn a_link_that_goes_bad_after_its_probe_is_an_error_and_a_new_communicator_avoids_it() {
    run_on(NVLINK, || {
        let ranks = ranks_on(&[0, 1]);
        let buffers = [0, 1].map(|rank| ranks[rank].buffer(&[1.0_f32; 99]));
        inside::inject("garble:direct");
        together(&ranks, |rank| rank.sum(&buffers[rank.number], 99, F32));
        assert!(buffers[0].read::<f32>().iter().all(|sum| sum.is_nan()));
        fails(async_error(ranks[0].comm), SYSTEM_ERROR, "wrong bytes");
        together(&ranks, |rank| ncclCommAbort(rank.comm));
        let ranks = ranks_on(&[0, 1]);
        check_a_sum(&ranks);
        destroy(ranks);
    });
}

#[test]
fn nccls_allocator_gives_memory_that_calls_can_use() {
    run_on(NVLINK, || {
        let (ranks, message, mut address) = (ranks_on(&[1]), random(999), 0);
        let (src, dst) = (ranks[0].buffer(&message), ranks[0].buffer(&random(999)));
        let before = inside::counts().device_bytes;
        ok(ncclMemAlloc(&mut address, 999));
        for (input, output) in [(src.start, address), (address, dst.start)] {
            ok(ncclAllGather(
                input,
                output,
                999,
                U8,
                ranks[0].comm,
                ranks[0].raw_stream(),
            ));
        }
        assert!(dst.read::<u8>() == message && inside::counts().device_bytes > before);
        ok(ncclMemFree(address));
        wait_until(|| inside::counts().device_bytes <= before);
        destroy(ranks);
    });
}

/// Together they pin more than one `Ferry` may.
#[test]
#[ignore = "slow"]
fn many_communicators_all_run_as_kernels() {
    let log = run_on(GEFORCE, || {
        let all = Vec::from_iter((0..16).map(|_| ranks_on(&[0, 1])));
        all.iter().for_each(|ranks| check_a_sum(ranks));
        all.into_iter().for_each(destroy);
    });
    log.inspect(|log| assert!(!log.contains("block"), "{log}"));
}
