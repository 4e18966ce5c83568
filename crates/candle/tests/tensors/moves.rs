//! One tensor, or a batch, to other devices.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::{Context, DType, Device, Result, Tensor};
use gpuferry::{Ferry, Route};
use gpuferry_candle::{FerryTo, TensorFerry, ferry_error, to_devices};

use crate::support::*;

/// GPU to GPU, to and from the CPU, and between two `Device`s of one GPU.
fn pairs() -> Vec<(Device, Device)> {
    let [first, second] = gpus(Device::new_cuda);
    let [own_first, own_second] = gpus(Device::new_cuda_with_stream);
    vec![
        (first.clone(), second.clone()),
        (own_second, own_first.clone()),
        (Device::Cpu, second.clone()),
        (own_first.clone(), Device::Cpu),
        (first, own_first),
        (second, Device::new_cuda(1).unwrap()),
    ]
}

fn views(dtype: DType, device: &Device) -> Result<Vec<Tensor>> {
    let block = random(dtype, &[4, 6, 10], device);
    let deep = random(dtype, &[2, 3, 2, 3, 2, 3], device);
    Ok(vec![
        block.narrow(0, 1, 2)?,
        block.narrow(2, 3, 5)?,
        block.transpose(0, 2)?,
        block.narrow(1, 2, 1)?.broadcast_as((3, 4, 5, 10))?,
        block.get(3)?.get(2)?.get(7)?,
        block.get(1)?.get(1)?.get(1)?.broadcast_as(33)?,
        block.narrow(0, 4, 0)?.narrow(1, 5, 1)?,
        block,
        deep.permute([5, 4, 3, 2, 1, 0])?,
        deep,
        random(dtype, &[], device),
        random(dtype, &[3, 0], device),
    ])
}

#[test]
fn every_view_of_every_dtype_arrives() -> Result<()> {
    for (from, to) in pairs() {
        for dtype in WHOLE_BYTE_DTYPES {
            for view in views(dtype, &from)? {
                assert_is_copy(&view.ferry_to(&to)?, &view, &to);
            }
        }
    }
    Ok(())
}

#[test]
fn packed_dtypes_move_by_whole_bytes() -> Result<()> {
    for (from, to) in pairs() {
        for dtype in PACKED_DTYPES {
            let block = random(dtype, &[3, 5, 16], &from);
            let odd_rows = random(dtype, &[8, 3], &from);
            for view in [
                block.narrow(0, 1, 2)?,
                block.narrow(2, 4, 8)?,
                block.transpose(0, 1)?,
                block.narrow(1, 0, 0)?,
                odd_rows.narrow(0, 4, 4)?,
            ] {
                assert_is_copy(&view.ferry_to(&to)?, &view, &to);
            }
            for view in [block.t()?, block.narrow(2, 1, 8)?, block.narrow(2, 0, 3)?] {
                assert_refused(view.ferry_to(&to), "cuts through its bytes");
            }
        }
    }
    Ok(())
}

#[test]
fn a_tensor_that_is_there_already_is_returned() -> Result<()> {
    for device in [Device::Cpu, Device::new_cuda(0)?] {
        let view = random(DType::F32, &[3, 4], &device).t()?;
        assert_eq!(view.ferry_to(&device)?.id(), view.id());
    }
    Ok(())
}

#[test]
fn a_batch_mixes_dtypes_and_devices_and_repeats_tensors() -> Result<()> {
    let mut devices = vec![Device::Cpu, Device::new_cuda_with_stream(1)?];
    devices.extend(gpus::<3>(Device::new_cuda));
    let mut tensors = Vec::new();
    for (index, dtype) in WHOLE_BYTE_DTYPES.into_iter().enumerate() {
        let matrix = random(dtype, &[7, 9 + index], &devices[index % devices.len()]);
        tensors.push(matrix.narrow(0, 2, 3)?);
        tensors.push(matrix.t()?);
    }
    let mut moves = Vec::new();
    for tensor in &tensors {
        moves.extend(devices.iter().map(|device| (tensor, device)));
    }
    let moved = to_devices(moves.iter().copied())?;
    assert_eq!(moved.len(), moves.len());
    for (copy, (tensor, device)) in moved.iter().zip(moves) {
        if tensor.device().same_device(device) {
            assert_eq!(copy.id(), tensor.id());
        } else {
            assert_is_copy(copy, tensor, device);
        }
    }
    assert!(to_devices([])?.is_empty());
    Ok(())
}

#[test]
fn the_callers_ferry_moves_only_the_bytes_of_the_view() -> Result<()> {
    let [from, to] = gpus(Device::new_cuda);
    let reported = Arc::new(AtomicU64::new(0));
    let total = reported.clone();
    let report = move |_, bytes| total.store(bytes, Ordering::Relaxed);
    let ferry = TensorFerry::new(Ferry::new().unwrap().with_progress(report));
    let view = random(DType::F32, &[100, 100], &from).narrow(1, 40, 10)?;
    assert_is_copy(&ferry.to_device(&view, &to)?, &view, &to);
    assert_eq!(reported.load(Ordering::Relaxed), 100 * 10 * 4);
    Ok(())
}

#[test]
fn gpuferrys_error_can_be_had_and_nothing_is_harmed() -> Result<()> {
    let [first, second, third] = gpus(Device::new_cuda);
    let ferry = TensorFerry::new(Ferry::new().unwrap().with_route(Route::Local));
    let tensor = random(DType::F32, &[64], &first);
    let fail = || ferry.to_devices([(&tensor, &second), (&tensor, &third)]);
    for error in [
        fail().unwrap_err(),
        fail().unwrap_err().context("loading").with_path("model"),
        fail().context("loading").unwrap_err(),
    ] {
        assert_eq!(ferry_error(&error).unwrap().route(), Some(Route::Local));
    }
    assert!(ferry_error(&tensor.narrow(1, 0, 1).unwrap_err()).is_none());
    assert_is_copy(&tensor.ferry_to(&second)?, &tensor, &second);
    Ok(())
}

#[test]
fn impossible_sizes_are_errors() -> Result<()> {
    let [from, to] = gpus(Device::new_cuda);
    let scalar = random(DType::F64, &[], &from);
    let huge = scalar.broadcast_as(1 << 56)?;
    assert_refused(huge.ferry_to(&Device::Cpu), "no room");
    assert_refused(huge.ferry_to(&to), "OUT_OF_MEMORY");
    assert_refused(scalar.broadcast_as(1 << 62)?.ferry_to(&to), "too large");
    let short = from_bytes(&[1, 2], DType::F8E8M0, &[8], &from);
    assert_refused(short.ferry_to(&to), "out of range");
    Ok(())
}
