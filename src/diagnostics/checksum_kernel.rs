//! Runs the checksum kernel by itself, and holds its sums against the CPU's.

use std::time::Duration;

use super::Measurement;
use super::laps::{Lap, median_laps, usual_rounds};
use crate::api::Ferry;
use crate::checksum::checksum;
use crate::error::{Error, Result};
use crate::executor::Job;
use crate::layout::Layout;
use crate::memory::Region;
use crate::pattern::Pattern;
use crate::plan::path::Buffer;

/// Whether the kernel gives `expected` for the bytes that `layout` reads from `src`, which no work is writing.
pub(super) fn kernel_gives(
    ferry: &Ferry,
    src: &Region,
    layout: Layout,
    expected: u64,
) -> Result<bool> {
    let (runtime, nothing) = (ferry.engine.runtime(), [Region::pageable(0)]);
    let job = Job::new(src, &nothing, layout, runtime.timeout);
    let gpu = job.gpu();
    let sum = (ferry.engine.router.executor).checksum_on_gpu(
        &runtime.scope(),
        &job,
        (Buffer::SOURCE, gpu),
    )?;
    let sum = sum
        .ok_or_else(|| Error::unavailable(format!("GPU {gpu} cannot load the checksum kernel")))?;
    Ok(sum == expected)
}

/// Times the checksum kernel. It reads as much as a copy of `bytes` within the GPU reads and writes, so its speed compares
/// with that copy's.
///
/// ```
/// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
/// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("1xh100")?))?;
/// assert!(gpuferry::diagnostics::time_checksum_kernel(&ferry, 0, 1 << 20)?.verified);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// If the kernel cannot be loaded, or fails, or the memory is not to be had.
pub fn time_checksum_kernel(ferry: &Ferry, gpu: usize, bytes: usize) -> Result<Measurement> {
    let read = Pattern::fresh().to_vec(0, bytes.max(1).saturating_mul(2));
    let (buffer, expected, mut verified) =
        (ferry.alloc_from(gpu, &read)?, checksum(&read, 0), true);
    let sum = |_| {
        let lap = Lap::of(ferry, 1, |_| {
            verified &= kernel_gives(
                ferry,
                &buffer.region(),
                Layout::Contiguous(read.len()),
                expected,
            )?;
            Ok(None)
        });
        Ok(vec![lap?])
    };
    let laps = median_laps(usual_rounds(ferry), sum)?;
    Ok(Measurement::of_a_kernel(bytes, laps[0].time, verified))
}

impl Measurement {
    /// Of a kernel that takes as much of its GPU's memory as a copy of `bytes` within the GPU does.
    pub(super) fn of_a_kernel(bytes: usize, time: Duration, verified: bool) -> Self {
        Self {
            plan: None,
            bytes,
            total_bytes: bytes,
            time,
            queuing_time: Duration::ZERO,
            verified,
            behind_time: None,
            driver_calls: None,
            is_graph: None,
        }
    }
}
