//! What `backward` finds. Its sums are kernels, so the values are checked in `src/gradient.rs`.

use candle_core::{DType, Device, Result, Var};
use gpuferry_candle::{FerryTo, to_devices};

use crate::support::*;

#[test]
fn gradients_reach_a_variable_across_any_move() -> Result<()> {
    let [first, second] = gpus(Device::new_cuda_with_stream);
    for (from, to) in [
        (&first, &second),
        (&Device::Cpu, &second),
        (&first, &Device::Cpu),
    ] {
        let weights = Var::from_tensor(&random(DType::F32, &[3, 5], from))?;
        let moved = weights.t()?.ferry_to(to)?;
        assert!(moved.device().same_device(to));
        assert_eq!(elements(&moved), elements(&weights.t()?));

        let gradients = moved.backward()?;
        let gradient = gradients
            .get(&weights)
            .expect("the variable has a gradient");
        assert!(gradient.device().same_device(from));
        assert_eq!(gradient.dims(), [3, 5]);
    }
    Ok(())
}

#[test]
fn each_tensor_of_a_batch_keeps_its_own_history() -> Result<()> {
    let [first, second] = gpus(Device::new_cuda_with_stream);
    let variable = |device| Var::from_tensor(&random(DType::F32, &[8], device));
    let (on_cpu, on_gpu) = (variable(&Device::Cpu)?, variable(&first)?);
    let plain = random(DType::F32, &[8], &first);
    let tensors = [on_cpu.as_tensor(), &plain, on_gpu.as_tensor()];
    let moved = to_devices(tensors.map(|tensor| (tensor, &second)))?;
    for (copy, tensor) in moved.iter().zip(tensors) {
        assert_is_copy(copy, tensor, &second);
        assert_eq!(copy.track_op(), tensor.track_op());
    }
    let gradients = moved[2].backward()?;
    assert!(gradients.get(&on_gpu).is_some() && gradients.get(&on_cpu).is_none());
    Ok(())
}
