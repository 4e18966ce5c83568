//! What the C API adds to the host's time for a warm all-reduce, on a stand-in driver that does nothing.

use std::time::Instant;

use cudarc::driver::{CudaContext, DevicePtr};
use cudarc::nccl::{result, sys};
use gpuferry::nccl::{LIBRARY_FILE, preload};
use gpuferry::{Ferry, Reduction};
use gpuferry_standin::{StandIn, inside};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const LEN: usize = 4096;
const BATCHES: usize = 31;
const CALLS_IN_A_BATCH: u32 = 2000;

fn nanoseconds_a_call(call: &mut dyn FnMut()) -> f64 {
    let started = Instant::now();
    (0..CALLS_IN_A_BATCH).for_each(|_| call());
    started.elapsed().as_nanos() as f64 / f64::from(CALLS_IN_A_BATCH)
}

/// The median for each. Their batches alternate, so that other work on the machine slows all alike.
fn medians<const N: usize>(mut calls: [&mut dyn FnMut(); N]) -> [f64; N] {
    let batches = [(); BATCHES].map(|()| calls.each_mut().map(|call| nanoseconds_a_call(call)));
    std::array::from_fn(|index| {
        let mut times = batches.map(|batch| batch[index]);
        *times.select_nth_unstable_by(BATCHES / 2, f64::total_cmp).1
    })
}

/// Times rank 0 of two. No kernel runs, so its peer need make no call.
fn measure() -> Outcome {
    let stream = CudaContext::new(0)?.new_stream()?;
    let (raw_stream, memory) = (stream.cu_stream(), stream.alloc_zeros::<f32>(LEN)?);
    let start = memory.device_ptr(&stream).0;
    let mut comms = [std::ptr::null_mut(); 2];
    // SAFETY: there is a place for each device.
    unsafe { result::comm_init_all(comms.as_mut_ptr(), 2, [0, 1].as_ptr()) }
        .map_err(|error| format!("{error:?}"))?;

    let ferry = Ferry::new()?;
    let ticket = ferry.ticket()?;
    let join = |rank| ferry.join_group(&ticket, rank, 2, rank);
    let (group, peer) = std::thread::scope(|threads| {
        let other = threads.spawn(|| join(1));
        (join(0), other.join().expect("joining does not panic"))
    });
    let (mut group, _peer) = (group?, peer?);
    group.set_queued(true)?;
    // SAFETY: the memory and the stream outlive every call.
    let mut buffer = unsafe { ferry.adopt::<f32>(0, start, LEN, Some(raw_stream.cast()), ()) }?;

    inside::do_nothing(true);
    let in_c = || {
        let (at, data_type) = (start as *mut _, sys::ncclDataType_t::ncclFloat32);
        let sum = sys::ncclRedOp_t::ncclSum;
        // SAFETY: as above.
        unsafe { result::all_reduce(at, at, LEN, data_type, sum, comms[0], raw_stream.cast()) }
            .expect("an all-reduce");
    };
    let [rust, alone, grouped] = medians([
        &mut || {
            drop(
                group
                    .all_reduce(&mut buffer, Reduction::Sum)
                    .expect("an all-reduce"),
            )
        },
        &mut || in_c(),
        &mut || {
            result::group_start().expect("a start");
            in_c();
            result::group_end().expect("an end");
        },
    ]);
    println!("This CPU, on a stand-in driver that does nothing:");
    println!("Group::all_reduce, queued     {rust:>6.0} ns");
    for (name, time) in [("ncclAllReduce", alone), ("the same in a group", grouped)] {
        let more = time - rust;
        println!("{name:<30}{time:>6.0} ns, {more:.0} more (target: at most 3000)");
    }
    // What was queued meanwhile never reached the simulator, which must not judge it.
    std::process::exit(0)
}

fn main() -> Outcome {
    if StandIn::is_inside() {
        return measure();
    }
    let (standin, this) = (StandIn::new("2x3090-nvlink"), std::env::current_exe()?);
    let mut command = standin.command(&this);
    preload(&mut command, &this.with_file_name(LIBRARY_FILE))?;
    match command.status()?.success() {
        true => Ok(()),
        false => Err("the benchmark failed on the stand-in".into()),
    }
}
