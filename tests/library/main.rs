//! The library on the simulator, through its public API.

mod bad_input;
mod batches;
mod cancelling;
mod capture_rules;
mod checker;
mod checksums;
mod checksums_in_graphs;
mod checksums_in_groups;
mod collapse;
mod collectives;
mod conformance;
mod crowding;
mod device_addresses;
mod discovery;
mod errors;
mod failures;
mod graphs;
mod group_calls;
mod group_collectives;
mod groups;
mod half_written;
mod hangs;
mod hung_links;
mod isolation;
mod lanes;
mod late_ranks;
mod launches;
mod many;
mod memory;
mod one_host;
mod ordering;
mod own_kernels;
mod peers;
mod pinning;
mod pools;
mod profiles;
mod queued;
mod ranks;
mod readers;
mod real_hosts;
mod replays;
mod shared_segments;
mod slow_links;
mod started_collectives;
mod started_messages;
mod strided;
#[path = "../support/mod.rs"]
mod support;
mod transfers;
mod trust;
mod unreported;
mod waiting;
mod watch_lists;

use gpuferry::DeviceBuffer;
use support::Rig;

/// Pool memory, as cudarc allocates it, with random bytes. It is never freed.
fn pooled(rig: &Rig, gpu: usize, len: usize) -> (DeviceBuffer<u8>, Vec<u8>) {
    let driver = rig.sim.driver();
    driver
        .set_current_context(driver.retain_primary(gpu).unwrap())
        .unwrap();
    let address = driver.allocate_async(len as u64, 0).unwrap();
    // SAFETY: the memory is never freed, and is used only through this buffer and the null stream.
    let mut buffer =
        unsafe { rig.adopt(gpu, address, len, Some(std::ptr::null_mut()), ()) }.unwrap();
    let bytes = support::random(len);
    rig.upload(&bytes, &mut buffer).unwrap();
    (buffer, bytes)
}
