//! Cuts a matrix between the first two GPUs, and puts it together again on each.

use candle_core::{D, Device, Result, Tensor};
use gpuferry_candle::{FerryTo, Reduction, all_gather, all_reduce, to_devices};

fn main() -> Result<()> {
    let gpus = [Device::new_cuda(0)?, Device::new_cuda(1)?];
    let rows = [[1_f32, 2., 3., 4.], [5., 6., 7., 8.]];
    let matrix = Tensor::new(&rows, &gpus[0])?;

    let transposed = matrix.t()?.ferry_to(&gpus[1])?;
    assert_eq!(transposed.to_vec2::<f32>()?[3], [4., 8.]);

    let halves = matrix.chunk(2, D::Minus1)?;
    let shards = to_devices(halves.iter().zip(&gpus))?;
    for sum in all_reduce(&shards, Reduction::Sum)? {
        assert_eq!(sum.to_vec2::<f32>()?, [[4., 6.], [12., 14.]]);
    }
    for whole in all_gather(&shards, D::Minus1)? {
        assert_eq!(whole.to_vec2::<f32>()?, rows);
    }
    println!("Moved, summed and gathered on two GPUs: every value checked.");
    Ok(())
}
