//! Bounds on a description, so that nothing built from one is huge or slow.

use std::fmt::Display;
use std::ops::RangeInclusive;

use super::error::MachineError;

pub(super) const BYTES: usize = 4 << 20;
pub(super) const GPUS: usize = 256;
pub(super) const SWITCHES: usize = 1024;
/// For XML elements, and for switches below switches.
pub(super) const DEPTH: usize = 64;
/// The most that Linux can be built for.
pub(super) const CORES: u32 = 8192;
pub(super) const NUMA_NODES: RangeInclusive<u32> = 0..=1023;
/// For domains, host bridges and `nvidia-smi`'s numbers.
pub(super) const IDS: RangeInclusive<u32> = 0..=4095;
pub(super) const NVLINKS: u32 = 64;
pub(super) const GENERATIONS: RangeInclusive<u32> = 1..=6;
pub(super) const MEMORY_BYTES: RangeInclusive<u64> = 1 << 20..=16 << 40;
pub(super) const NAME_CHARS: usize = 256;
/// For a value that is read once for each GPU. It holds a list of every core, one by one.
pub(super) const VALUE_BYTES: usize = 64 << 10;

pub(super) fn check_size(bytes: usize) -> Result<(), MachineError> {
    if bytes > BYTES {
        return Err(MachineError::invalid(
            "the description is over the limit of 4 MiB; keep only the matrix, the XML or the machine file",
        ));
    }
    Ok(())
}

pub(super) fn check_gpu_count(count: usize) -> Result<(), String> {
    if count > GPUS {
        return Err(format!(
            "there are more GPUs than the limit of {GPUS}; describe one host"
        ));
    }
    Ok(())
}

pub(super) fn check_switch_count(count: usize) -> Result<(), String> {
    if count > SWITCHES {
        return Err(format!(
            "there are more PCIe switches than the limit of {SWITCHES}; keep those above a GPU"
        ));
    }
    Ok(())
}

pub(super) fn within<T>(what: &str, value: T, range: RangeInclusive<T>) -> Result<T, String>
where
    T: PartialOrd + Display,
{
    if !range.contains(&value) {
        return Err(format!(
            "{what} is {value}; give {} to {}",
            range.start(),
            range.end()
        ));
    }
    Ok(value)
}

pub(super) fn width(what: &str, lanes: u32) -> Result<u32, String> {
    if ![1, 2, 4, 8, 12, 16, 32].contains(&lanes) {
        return Err(format!(
            "{what} is {lanes}; a PCIe link has 1, 2, 4, 8, 12, 16 or 32 lanes"
        ));
    }
    Ok(lanes)
}
