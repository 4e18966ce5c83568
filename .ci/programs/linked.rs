//! A copy between the slices of a crate that has its own cudarc, linked to libcuda.

use cudarc::driver::CudaContext;
use gpuferry::Ferry;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (far, near) = (
        CudaContext::new(7)?.new_stream()?,
        CudaContext::new(0)?.new_stream()?,
    );
    let numbers: Vec<u32> = (0..4 << 20).collect();
    let (src, mut dst) = (
        far.clone_htod(&numbers)?,
        near.alloc_zeros::<u32>(numbers.len())?,
    );
    let ferry = Ferry::new()?;
    ferry.copy(&src, &mut dst)?;
    let arrived = near.clone_dtoh(&dst)?;
    near.synchronize()?;
    assert!(arrived == numbers);
    println!("The library copied between two cudarc slices, and every number is right.");
    Ok(())
}
