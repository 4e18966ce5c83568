//! Moves are ordered with candle's work. The stand-in runs queued work as late as it may, so a
//! missing wait gives wrong bytes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Result, Tensor, Var};
use gpuferry_candle::{FerryTo, Reduction, all_gather, all_reduce, to_devices};

use crate::support::*;

type Move = fn(&Tensor, &Device) -> Result<Tensor>;

/// The first copy between two GPUs probes their route, which could hide a missing wait.
const ROUNDS: usize = 2;

/// A random tensor whose last write is still queued, and its twin on the CPU.
fn being_written(device: &Device) -> Result<(Tensor, Tensor)> {
    let twin = random(DType::I32, &[64, 64], &Device::Cpu);
    Ok((twin.to_device(device)?.copy()?, twin))
}

/// Makes a tensor, moves it and reads it.
fn arrives_when_read_at_once(move_to: Move, new: NewDevice) -> Result<bool> {
    let [from, to] = gpus(new);
    let (tensor, twin) = being_written(&from)?;
    Ok(elements(&move_to(&tensor, &to)?) == elements(&twin))
}

/// Moves some weights, and then updates them as an optimiser does.
fn arrives_when_overwritten_at_once(move_to: Move, new: NewDevice) -> Result<bool> {
    let [from, to] = gpus(new);
    let (old, twin) = being_written(&from)?;
    let (update, _) = being_written(&from)?;
    let weights = Var::from_tensor(&old)?;
    let moved = move_to(&weights.as_detached_tensor(), &to)?;
    weights.set(&update)?;
    from.synchronize()?;
    Ok(elements(&moved) == elements(&twin))
}

#[test]
fn ferry_to_arrives_in_both_cases_on_both_kinds_of_device() -> Result<()> {
    for new in DEVICE_KINDS {
        for _ in 0..ROUNDS {
            assert!(arrives_when_read_at_once(Tensor::ferry_to, new)?);
            assert!(arrives_when_overwritten_at_once(Tensor::ferry_to, new)?);
        }
    }
    Ok(())
}

// If one of these two fails, candle or cudarc has been mended: update docs/candle.md.

#[test]
#[ignore = "it races, so .ci/candle runs it alone and expects the stand-in's report"]
fn to_device_is_read_too_early_on_default_streams() -> Result<()> {
    assert!(!arrives_when_read_at_once(
        Tensor::to_device,
        Device::new_cuda
    )?);
    Ok(())
}

#[test]
#[ignore = "it races, so .ci/candle runs it alone and expects the stand-in's report"]
fn to_device_is_overwritten_too_early_on_own_streams() -> Result<()> {
    let new = Device::new_cuda_with_stream;
    assert!(!arrives_when_overwritten_at_once(Tensor::to_device, new)?);
    Ok(())
}

#[test]
fn to_device_arrives_on_own_streams_if_the_source_is_left_alone() -> Result<()> {
    let new = Device::new_cuda_with_stream;
    assert!(arrives_when_read_at_once(Tensor::to_device, new)?);
    let then_wait: Move = |tensor, device| {
        let moved = tensor.to_device(device)?;
        device.synchronize()?;
        Ok(moved)
    };
    assert!(arrives_when_overwritten_at_once(then_wait, new)?);
    Ok(())
}

/// Runs `call` on a tensor on each of four GPUs, drops those at once, and reuses their memory.
fn with_inputs_dropped(
    call: impl Fn(&[Tensor], &[Device]) -> Result<Vec<Tensor>>,
    due: impl Fn(&[Tensor], usize) -> Result<Tensor>,
) -> Result<()> {
    for new in DEVICE_KINDS {
        let devices: [Device; 4] = gpus(new);
        for _ in 0..ROUNDS {
            let pairs: Vec<_> = devices.iter().map(being_written).collect::<Result<_>>()?;
            let (inputs, twins): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
            let results = call(&inputs, &devices)?;
            drop(inputs);
            for device in &devices {
                being_written(device)?;
            }
            for (index, result) in results.iter().enumerate() {
                assert!(elements(result) == elements(&due(&twins, index)?));
            }
        }
    }
    Ok(())
}

#[test]
fn the_source_of_a_move_may_be_dropped_at_once() -> Result<()> {
    for new in DEVICE_KINDS {
        let [from, to] = gpus(new);
        for _ in 0..ROUNDS {
            let (tensor, twin) = being_written(&from)?;
            let moved = tensor.t()?.ferry_to(&to)?;
            drop(tensor);
            being_written(&from)?;
            assert_is_copy(&moved, &twin.t()?, &to);
        }
    }
    Ok(())
}

#[test]
fn the_sources_of_a_batch_may_be_dropped_at_once() -> Result<()> {
    with_inputs_dropped(
        |inputs, devices| to_devices(inputs.iter().zip(devices.iter().rev())),
        |twins, index| Ok(twins[index].clone()),
    )
}

#[test]
fn the_inputs_of_an_all_gather_may_be_dropped_at_once() -> Result<()> {
    for dim in 0..2 {
        with_inputs_dropped(
            |inputs, _| all_gather(inputs, dim),
            |twins, _| Tensor::cat(twins, dim),
        )?;
    }
    Ok(())
}

#[test]
fn the_inputs_of_an_all_reduce_may_be_dropped_at_once() -> Result<()> {
    with_inputs_dropped(
        |inputs, _| all_reduce(inputs, Reduction::Max),
        |twins, _| Tensor::stack(twins, 0)?.max(0),
    )
}

#[test]
fn a_result_is_ordered_with_another_threads_default_stream() -> Result<()> {
    let [from, to] = gpus(Device::new_cuda);
    for _ in 0..ROUNDS {
        let (tensor, twin) = being_written(&from)?;
        let moved = std::thread::scope(|scope| scope.spawn(|| tensor.ferry_to(&to)).join());
        assert_is_copy(&moved.unwrap()?, &twin, &to);
    }
    Ok(())
}

#[test]
fn on_own_streams_a_source_may_be_dropped_after_using_a_third_gpu() -> Result<()> {
    let [from, to, third] = gpus(Device::new_cuda_with_stream);
    let (tensor, twin) = being_written(&from)?;
    let moved = tensor.ferry_to(&to)?;
    being_written(&third)?;
    drop(tensor);
    assert_is_copy(&moved, &twin, &to);
    Ok(())
}

/// Takes a tensor's write lock, and changes nothing.
struct TakeWriteLock;

impl InplaceOp1 for TakeWriteLock {
    fn name(&self) -> &'static str {
        "take-write-lock"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> Result<()> {
        Ok(())
    }
}

#[test]
fn views_of_one_tensor_do_not_deadlock_with_a_writer() -> Result<()> {
    static IS_OVER: AtomicBool = AtomicBool::new(false);
    let device = Device::new_cuda(0)?;
    let matrix = random(DType::U32, &[300, 4], &Device::Cpu);
    let rows = matrix.chunk(300, 0)?;
    std::thread::spawn(move || {
        while !IS_OVER.load(Ordering::Relaxed) {
            matrix.inplace_op1(&TakeWriteLock).unwrap();
        }
    });
    let (done, is_done) = mpsc::channel();
    std::thread::spawn(move || {
        for _ in 0..10 {
            let moved = to_devices(rows.iter().map(|row| (row, &device))).unwrap();
            assert_is_copy(&moved[299], &rows[299], &device);
        }
        done.send(()).unwrap();
    });
    let outcome = is_done.recv_timeout(Duration::from_secs(60));
    IS_OVER.store(true, Ordering::Relaxed);
    outcome.expect("the moves end");
    Ok(())
}
