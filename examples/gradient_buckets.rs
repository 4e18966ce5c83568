//! Data-parallel training with a process for each GPU. Each bucket of gradients is averaged while the backward pass
//! computes the next, and the host waits only at the end of the step.
//!
//! cudarc needs a driver. With no GPU, run it under `gpuferry standin`.

#[path = "common/ranks.rs"]
mod ranks;

use std::sync::Arc;

use gpuferry::cudarc::driver::CudaStream;
use gpuferry::{Ferry, Group, Reduction};
use ranks::{Outcome, computed, sum_of_ranks};

const BUCKETS: usize = 4;
const BUCKET_LEN: usize = 1 << 18;

fn train(_: &Ferry, mut group: Group, backward: &Arc<CudaStream>) -> Outcome {
    group.set_queued(true)?;
    // A call runs on its buffer's stream, so the buckets belong to a stream of their own.
    let communication = backward.fork()?;
    let (mut gradients, mut buckets) = (Vec::new(), Vec::new());
    for index in 0..BUCKETS {
        gradients.push(backward.clone_htod(&computed(group.rank(), index, BUCKET_LEN))?);
        buckets.push(communication.alloc_zeros::<f32>(BUCKET_LEN)?);
    }
    backward.join(&communication)?;

    let mut receipts = Vec::new();
    for (gradient, bucket) in gradients.iter().zip(&mut buckets) {
        // The copy stands for the kernels of some layers' backward pass.
        backward.memcpy_dtod(gradient, bucket)?;
        communication.join(backward)?;
        receipts.push(group.all_reduce(bucket, Reduction::Average)?);
    }
    // The optimizer's kernels come after every bucket.
    backward.join(&communication)?;
    receipts.iter().try_for_each(gpuferry::Receipt::wait)?;

    for (index, bucket) in buckets.iter().enumerate() {
        let found = backward.clone_dtoh(bucket)?;
        backward.synchronize()?;
        let sums = sum_of_ranks(group.size(), index, BUCKET_LEN);
        assert!(
            found
                .into_iter()
                .eq(sums.iter().map(|sum| sum / group.size() as f32))
        );
    }
    println!(
        "Rank {} has averaged {BUCKETS} buckets. Every gradient is right, to the bit.",
        group.rank()
    );
    Ok(())
}

fn main() -> Outcome {
    ranks::run(train)
}
