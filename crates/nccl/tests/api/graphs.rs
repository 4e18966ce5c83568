//! Calls that are captured into a caller's graph.

use cudarc::driver::CudaGraph;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};

use crate::support::*;

fn capture(rank: &Rank, calls: impl FnOnce()) -> CudaGraph {
    let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    rank.stream.begin_capture(mode).unwrap();
    calls();
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    rank.stream.end_capture(flags).unwrap().unwrap()
}

#[test]
fn a_graph_reads_its_factor_at_each_launch_and_mixes_with_plain_calls() {
    const LEN: usize = 3001;
    run_on(NVLINK, || {
        let ranks = ranks_on(&[0, 1]);
        let new = |len| Vec::from_iter(ranks.iter().map(|rank| rank.buffer(&random(len))));
        let [mut inputs, sums, swapped, mut factors] = [LEN, LEN, LEN, 1].map(new);
        let record = |rank: &Rank| {
            let (own, peer, mut op) = (rank.number, 1 - rank.number, 0);
            ok(ncclRedOpCreatePreMulSum(
                &mut op,
                factors[own].start,
                U8,
                0,
                rank.comm,
            ));
            let (input, output) = (inputs[own].start, sums[own].start);
            capture(rank, || {
                ok(ncclAllReduce(
                    input,
                    output,
                    LEN,
                    U8,
                    op,
                    rank.comm,
                    rank.raw_stream(),
                ));
                ok(ncclRedOpDestroy(op, rank.comm));
                ok(ncclGroupStart());
                ok(rank.send(&inputs[own], LEN, peer));
                ok(rank.recv(&swapped[own], LEN, peer));
                ok(ncclGroupEnd());
            })
        };
        let graphs = Vec::from_iter(ranks.iter().map(record));
        for _ in 0..3 {
            let (values, weights) = ([random(LEN), random(LEN)], random(2));
            for own in 0..2 {
                inputs[own].write(&values[own]);
                factors[own].write(&weights[own..=own]);
            }
            graphs.iter().for_each(|graph| graph.launch().unwrap());
            check_a_sum(&ranks);
            let term = |own: usize, index: usize| values[own][index].wrapping_mul(weights[own]);
            let wanted = Vec::from_iter((0..LEN).map(|at| term(0, at).wrapping_add(term(1, at))));
            for own in 0..2 {
                assert!(sums[own].read::<u8>() == wanted);
                assert!(swapped[own].read::<u8>() == values[1 - own]);
            }
        }
        drop(graphs);
        destroy(ranks);
    });
}

#[test]
fn a_capture_is_refused_unharmed_where_the_host_runs_the_calls() {
    run_on("1xh100", || {
        let ranks = ranks_on(&[0, 0]);
        let buffer = ranks[0].buffer(&random(4));
        capture(&ranks[0], || {
            fails(ranks[0].sum(&buffer, 4, U8), INVALID_USAGE, "share a GPU")
        });
        check_a_sum(&ranks);
        destroy(ranks);
    });
}
