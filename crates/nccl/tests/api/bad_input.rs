//! A bad argument is an error code with a message, and leaves the communicator as it was.

use crate::support::*;

#[test]
fn a_bad_call_in_one_rank_leaves_no_trace() {
    run_on(NVLINK, || {
        let ranks = ranks_on(&[0, 1]);
        let (comm, on_the_host) = (ranks[0].comm, [0.0_f32; 4]);
        let [ours, theirs] = [0, 1].map(|rank| ranks[rank].buffer(&[0.0_f32; 64]));
        let at = ours.start;
        let sum = |input, output, count| ncclAllReduce(input, output, count, F32, SUM, comm, 0);
        let refused = |code, cause| fails(code, INVALID_ARGUMENT, cause);
        refused(sum(0, at, 4), "16 bytes at 0x0 are neither");
        refused(sum(at, on_the_host.as_ptr() as u64, 4), "nor pinned");
        refused(sum(at, theirs.start, 4), "allocation of GPU 0");
        refused(sum(at, at, 1 << 30), "in one allocation");
        refused(sum(at, at, usize::MAX), "more than any memory holds");
        refused(sum(at, at + 4, 4), "overlap");
        refused(sum(at + 4, at, 4), "overlap");
        refused(sum(at + 1, at + 1, 4), "aligned");
        refused(ncclAllGather(at + 4, at, 4, F32, comm, 0), "own part");
        refused(
            ncclAllReduce(at, at, 4, 12, SUM, comm, 0),
            "12 is not a data type",
        );
        refused(
            ncclAllReduce(at, at, 4, F32, -1, comm, 0),
            "-1 is not a reduction",
        );
        refused(
            ncclAllReduce(at, at, 4, F32, SUM, 0, 0),
            "0x0 is not a communicator",
        );
        refused(
            ncclAllReduce(at, at, 4, F32, SUM, at as Comm, 0),
            "is not a communicator",
        );
        refused(ncclBroadcast(at, at, 4, F32, 2, comm, 0), "no rank 2");
        refused(ncclSend(at, 4, F32, -1, comm, 0), "no rank -1");
        refused(
            ncclSend(at, 4, F32, 0, comm, 0),
            "1 messages to itself and receives 0",
        );
        refused(ncclCommCount(comm, None), "null");
        refused(ncclCommSplit(comm, -2, 0, &mut 0, 0), "the color is -2");
        let mut op = 0;
        ok(ncclRedOpCreatePreMulSum(
            &mut op,
            on_the_host.as_ptr() as u64,
            F32,
            0,
            comm,
        ));
        refused(
            ncclAllReduce(at, at, 4, U8, op, comm, 0),
            "made for data type 7",
        );
        refused(ncclAllReduce(at, at, 4, F32, op, comm, 0), "nor pinned");
        refused(
            ncclRedOpDestroy(SUM, comm),
            "0 is not a reduction that was made",
        );
        fails(ncclGroupEnd(), INVALID_USAGE, "no group open");
        fails(
            ncclCommSuspend(comm, 1),
            INVALID_USAGE,
            "does not have this function",
        );

        // One bad call keeps all of its group from being made, whenever it is found.
        for bad_peer in [0, 2] {
            ok(ncclGroupStart());
            ok(ranks[1].sum(&theirs, 3, F32));
            _ = ncclSend(at, 4, F32, bad_peer, comm, 0);
            refused(ncclGroupEnd(), "rank");
        }
        check_a_sum(&ranks);
        destroy(ranks);
        refused(sum(at, at, 4), "has been destroyed");
        refused(ncclCommDestroy(comm), "has been destroyed");
    });
}

#[test]
fn a_communicator_that_cannot_form_says_why() {
    run_on(NVLINK, || {
        let (id, mut comm) = (new_id(), 1);
        let refused = |code, cause| fails(code, INVALID_ARGUMENT, cause);
        refused(ncclCommInitRank(&mut comm, 2, id, 2), "no rank 2");
        assert_eq!(comm, 0);
        refused(ncclCommInitRank(&mut comm, -1, id, 0), "the size is -1");
        refused(
            ncclCommInitRank(&mut comm, 1, Id([7; 128]), 0),
            "ncclGetUniqueId",
        );
        refused(
            ncclCommInitRankConfig(&mut comm, 1, id, 0, &[0; 18]),
            "NCCL_CONFIG_INITIALIZER",
        );
        refused(
            ncclCommInitAll([0; 2].as_mut_ptr(), 2, [0, 2].as_ptr()),
            "2 visible GPUs",
        );
        refused(
            ncclCommInitAll([0; 2].as_mut_ptr(), 0, std::ptr::null()),
            "no device",
        );
        ok(ncclGroupStart());
        ok(ncclCommInitRank(&mut comm, 2, new_id(), 0));
        fails(
            ncclCommCount(comm, Some(&mut 0)),
            INVALID_USAGE,
            "ncclGroupEnd first",
        );
        ok(ncclCommAbort(comm));
        fails(ncclGroupEnd(), INVALID_USAGE, "cancelled");
        // The rank that does get its place is not left waiting.
        ok(ncclGroupStart());
        (0..2).for_each(|_| ok(ncclCommInitRank(&mut comm, 2, id, 0)));
        refused(ncclGroupEnd(), "give each a rank of its own");
        ok(ncclCommAbort(comm));
    });
}

#[test]
fn a_bad_setting_is_named() {
    run_with(
        StandIn::new(NVLINK),
        &[("GPUFERRY_NCCL_TIMEOUT", "soon")],
        || {
            let code = ncclCommInitRank(&mut 0, 1, new_id(), 0);
            fails(code, INVALID_USAGE, "GPUFERRY_NCCL_TIMEOUT is \"soon\"");
        },
    );
}

#[test]
fn calls_that_do_not_match_are_an_asynchronous_error() {
    run_on(NVLINK, || {
        let ranks = ranks_on(&[0, 1]);
        let buffers = [0, 1].map(|rank| ranks[rank].buffer(&[1.0_f32; 9]));
        together(&ranks, |rank| {
            rank.sum(&buffers[rank.number], 9 - rank.number, F32)
        });
        assert!(buffers[0].read::<f32>().iter().all(|sum| sum.is_nan()));
        fails(async_error(ranks[0].comm), INVALID_USAGE, "do not match");
        together(&ranks, |rank| ncclCommAbort(rank.comm));
    });
}
