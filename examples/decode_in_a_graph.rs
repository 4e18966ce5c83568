//! Tensor-parallel decoding with a process for each GPU. A token is one launch of a CUDA graph, which has an
//! all-reduce for each layer.
//!
//! cudarc needs a driver. With no GPU, run it under `gpuferry standin`.

#[path = "common/ranks.rs"]
mod ranks;

use std::sync::Arc;

use gpuferry::cudarc::driver::CudaStream;
use gpuferry::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use gpuferry::{Ferry, Group, Reduction, Runner};
use ranks::{Outcome, computed, sum_of_ranks};

const HIDDEN: usize = 4096;
const LAYERS: usize = 8;
const TOKENS: usize = 4;

fn decode(ferry: &Ferry, mut group: Group, stream: &Arc<CudaStream>) -> Outcome {
    // Where only the host can run a group's calls, they cannot be captured. This says why.
    group.check_runner(Runner::Kernels)?;
    let mut partials = stream.alloc_zeros::<f32>(LAYERS * HIDDEN)?;
    let mut results = stream.alloc_zeros::<f32>(LAYERS * HIDDEN)?;
    let mut hidden = stream.alloc_zeros::<f32>(HIDDEN)?;

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    for layer in 0..LAYERS {
        let own = layer * HIDDEN..(layer + 1) * HIDDEN;
        // The copies stand for the kernels of this rank's shard of the layer.
        stream.memcpy_dtod(&partials.slice(own.clone()), &mut hidden)?;
        group.all_reduce(&mut hidden, Reduction::Sum)?;
        stream.memcpy_dtod(&hidden, &mut results.slice_mut(own))?;
    }
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.ok_or("nothing was captured")?;

    for token in 0..TOKENS {
        stream.memcpy_htod(
            &computed(group.rank(), token, LAYERS * HIDDEN),
            &mut partials,
        )?;
        graph.launch()?;
        let found = stream.clone_dtoh(&results)?;
        stream.synchronize()?;
        // A launch has no receipt, so this is what tells of a lost rank.
        ferry.synchronize()?;
        assert!(found == sum_of_ranks(group.size(), token, LAYERS * HIDDEN));
    }
    println!(
        "Rank {} has decoded {TOKENS} tokens. Every sum is right, to the bit.",
        group.rank()
    );
    Ok(())
}

fn main() -> Outcome {
    ranks::run(decode)
}
