//! Two pipeline stages on a program's own cudarc streams and slices, with no host synchronisation.
//!
//! cudarc needs a real driver. With one GPU, both stages run on it.

use gpuferry::Ferry;
use gpuferry::cudarc::driver::CudaContext;

const LEN: usize = 1 << 20;
const BATCHES: usize = 6;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // First, since it reports a missing driver where cudarc would panic.
    let ferry = Ferry::new().map_err(|error| error.to_string())?;
    let (first, second) = ferry.topology().most_distant_pair();
    let (stage0, stage1) = (
        CudaContext::new(first)?.new_stream()?,
        CudaContext::new(second)?.new_stream()?,
    );
    let link = ferry.with_stream(&stage0)?.with_stream(&stage1)?;

    let numbers: Vec<u32> = (0..(BATCHES * LEN) as u32).collect();
    let (inputs, mut outputs) = (
        stage0.clone_htod(&numbers)?,
        stage1.alloc_zeros::<u32>(numbers.len())?,
    );
    let batch = |index: usize| index * LEN..(index + 1) * LEN;
    let (mut activations, mut spare) = (
        stage0.alloc_zeros::<u32>(LEN)?,
        stage0.alloc_zeros::<u32>(LEN)?,
    );
    let mut received = stage1.alloc_zeros::<u32>(LEN)?;

    // Each `memcpy_dtod` stands for a stage's kernels.
    stage0.memcpy_dtod(&inputs.slice(batch(0)), &mut activations)?;
    for index in 0..BATCHES {
        let transfer = link
            .start(activations, received)
            .map_err(gpuferry::Error::from)?;
        if index + 1 < BATCHES {
            // This overlaps the copy, which holds neither stream until it is joined.
            stage0.memcpy_dtod(&inputs.slice(batch(index + 1)), &mut spare)?;
        }
        (activations, received) = transfer.join()?;
        stage1.memcpy_dtod(&received, &mut outputs.slice_mut(batch(index)))?;
        std::mem::swap(&mut activations, &mut spare);
    }

    let results = stage1.clone_dtoh(&outputs)?;
    stage1.synchronize()?;
    assert!(results == numbers);
    println!("{BATCHES} batches went from GPU {first} to GPU {second}, and every number is right.");
    Ok(())
}
