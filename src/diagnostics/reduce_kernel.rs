//! Runs the reduce kernel by itself, with all of its inputs on one GPU.

use super::Measurement;
use super::laps::{Lap, median_laps, usual_rounds};
use super::numbers::ordinary_numbers;
use crate::api::Ferry;
use crate::device::OwnedStream;
use crate::driver::kernel::{Launch, ReduceArguments};
use crate::error::{Error, Result};
use crate::executor::Buffers;
use crate::memory::DeviceBuffer;
use crate::plan::path::Path;
use crate::plan::request::End;
use crate::reduce::{Number, Operator, Reduction};
use crate::route::Priority;

const TIMED_INPUTS: usize = 4;

/// The buffers of one reduction.
pub(super) struct KernelReduction {
    operator: Operator,
    /// The inputs, end to end from `offset`.
    inputs: DeviceBuffer<u8>,
    offset: usize,
    pub output: DeviceBuffer<u8>,
    /// The CPU's result.
    pub expected: Vec<u8>,
}

impl KernelReduction {
    /// `numbers` has the inputs end to end from `offset`, each as long as `output`.
    pub fn new(
        ferry: &Ferry,
        operator: Operator,
        numbers: &[u8],
        offset: usize,
        output: DeviceBuffer<u8>,
    ) -> Result<Self> {
        let mut expected = vec![0; output.len()];
        let each: Vec<&[u8]> = numbers[offset..].chunks(output.len()).collect();
        operator.apply_portably(&each, &mut expected);
        let inputs = ferry.alloc_from(output.gpu(), numbers)?;
        Ok(Self {
            operator,
            inputs,
            offset,
            output,
            expected,
        })
    }

    /// Launches the kernel once, and waits for it.
    pub fn run(&mut self, ferry: &Ferry) -> Result<Lap> {
        let runtime = ferry.engine.runtime();
        let (scope, timeout) = (&runtime.scope(), runtime.timeout);
        let stream = OwnedStream::new(scope, runtime.device(self.output.gpu())?)?;
        let (queue, bytes) = (stream.queue(), self.output.len());
        let (src, dsts) = (self.inputs.region(), [self.output.region()]);
        let inputs: Vec<u64> = src.range().skip(self.offset).step_by(bytes).collect();
        let (operator, output) = (self.operator, dsts[0].address);
        let buffers = Buffers::new(Some(&src), &dsts, &[]);
        Lap::of(ferry, 1, |_| {
            let earlier_users = buffers.earlier_users(scope, Priority::Bulk)?;
            let fence = buffers.run_on(scope, &queue, earlier_users, || {
                let arguments = ReduceArguments::new(operator, &inputs, output, bytes);
                queue.launch(scope, timeout, Launch::Reduce(&arguments))
            })?;
            fence.wait(scope, "the reduce kernel", timeout)?;
            Ok(None)
        })
    }
}

/// Times the reduce kernel on four inputs of `bf16`, which takes the most arithmetic for a byte. It reads
/// and writes as much in all as a copy of `bytes` within the GPU, so its speed compares with that copy's.
///
/// ```
/// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
/// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("1xh100")?))?;
/// assert!(gpuferry::diagnostics::time_reduce_kernel(&ferry, 0, 1 << 20)?.verified);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// If the kernel cannot be loaded, or fails, or the memory is not to be had.
pub fn time_reduce_kernel(ferry: &Ferry, gpu: usize, bytes: usize) -> Result<Measurement> {
    let operator = Operator {
        number: Number::Bf16,
        reduction: Reduction::Sum,
    };
    let each = (bytes / (TIMED_INPUTS + 1) / 128).max(1) * 256;
    let proof = Path::read_by_kernel(End::plain(ferry.topology().gpu(gpu)?.ordinal()), gpu);
    ferry
        .engine
        .router
        .require_sound([&proof])
        .map_err(Error::unavailable)?;
    let output = ferry.alloc(gpu, each)?;
    let numbers = ordinary_numbers(operator.number, 1, TIMED_INPUTS * each);
    let mut reduction = KernelReduction::new(ferry, operator, &numbers, 0, output)?;
    let laps = median_laps(usual_rounds(ferry), |_| Ok(vec![reduction.run(ferry)?]))?;
    let as_a_copy = each * (TIMED_INPUTS + 1) / 2;
    let verified = ferry.to_vec(&reduction.output)? == reduction.expected;
    Ok(Measurement::of_a_kernel(as_a_copy, laps[0].time, verified))
}
