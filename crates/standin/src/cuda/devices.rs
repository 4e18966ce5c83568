//! Start-up, and what is asked of a GPU with no context. A device's handle is its ordinal.

use std::ffi::{c_char, c_int, c_uint};

use gpuferry_sim::Part;
use gpuferry_sim::raw::{Gpu, Status};

use super::{INVALID_VALUE, require};
use crate::export::{driver, exports, write_text};

/// The last `CUdevice_attribute` of CUDA 13.5.
const LAST_ATTRIBUTE: c_int = 161;

/// The model has no multiprocessors, so their limits are ones that every GPU meets.
fn attribute(gpu: &Gpu, attribute: c_int) -> Status<c_int> {
    Ok(match attribute {
        1..=3 => 1024,        // MAX_THREADS_PER_BLOCK, MAX_BLOCK_DIM_X and Y
        4 => 64,              // MAX_BLOCK_DIM_Z
        5 | 11 => c_int::MAX, // MAX_GRID_DIM_X, MAX_PITCH
        6 | 7 => 65_535,      // MAX_GRID_DIM_Y and Z
        8 | 97 => 48 << 10,   // MAX_SHARED_MEMORY_PER_BLOCK, and with opting in
        9 | 81 => 64 << 10,   // TOTAL_CONSTANT_MEMORY, MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
        10 => 32,             // WARP_SIZE
        12 | 82 => 65_536,    // MAX_REGISTERS_PER_BLOCK, and per multiprocessor
        14 => 512,            // TEXTURE_ALIGNMENT
        16 => gpuferry_sim::raw::MULTIPROCESSORS as c_int, // MULTIPROCESSOR_COUNT
        106 => 16,            // MAX_BLOCKS_PER_MULTIPROCESSOR
        39 => 1024,           // MAX_THREADS_PER_MULTIPROCESSOR
        40 => 2,              // ASYNC_ENGINE_COUNT
        15 | 31 | 78 => 1,    // GPU_OVERLAP, CONCURRENT_KERNELS, STREAM_PRIORITIES_SUPPORTED
        19 | 41 => 1,         // CAN_MAP_HOST_MEMORY, UNIFIED_ADDRESSING
        99 => 1,              // HOST_REGISTER_SUPPORTED
        102 | 115 => 1,       // VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, MEMORY_POOLS_SUPPORTED
        33 => gpu.pci.bus.into(), // PCI_BUS_ID
        34 => gpu.pci.device.into(),
        50 => gpu.pci.domain as c_int,
        75 => gpu.compute_capability.0 as c_int,
        76 => gpu.compute_capability.1 as c_int,
        // CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
        91 => (!driver().is_missing(Part::HostPointers)).into(),
        131 => -1, // NUMA_ID: the GPU is not a node itself.
        134 => gpu.numa_node.map_or(-1, |node| node as c_int), // HOST_NUMA_ID
        // Whatever else there is, the stand-in has none of it.
        _ if (1..=LAST_ATTRIBUTE).contains(&attribute) => 0,
        _ => return Err(INVALID_VALUE),
    })
}

fn gpu(device: c_int) -> Status<Gpu> {
    driver().device(device as usize)
}

exports! {
    fn cuInit(flags: c_uint) {
        require(flags == 0)?;
        driver().init()?
    }
    fn cuDriverGetVersion(out: *mut c_int) { *out = driver().driver_version()? as c_int }

    fn cuDeviceGetCount(out: *mut c_int) { *out = driver().device_count()? as c_int }
    fn cuDeviceGet(out: *mut c_int, ordinal: c_int) { *out = gpu(ordinal).map(|_| ordinal)? }
    fn cuDeviceGetName(out: *mut c_char, len: c_int, device: c_int) { write_text(&gpu(device)?.name, out, len as usize)? }
    fn cuDeviceGetUuid(out: *mut [u8; 16], device: c_int) { *out = gpu(device)?.uuid.into_bytes() }
    fn cuDeviceGetUuid_v2(out: *mut [u8; 16], device: c_int) { *out = gpu(device)?.uuid.into_bytes() }
    fn cuDeviceGetPCIBusId(out: *mut c_char, len: c_int, device: c_int) {
        write_text(&gpu(device)?.pci.to_string().to_uppercase(), out, len as usize)?
    }
    fn cuDeviceTotalMem_v2(out: *mut u64, device: c_int) { *out = gpu(device)?.memory_bytes }
    fn cuDeviceGetAttribute(out: *mut c_int, which: c_int, device: c_int) { *out = attribute(&gpu(device)?, which)? }
    fn cuDeviceCanAccessPeer(out: *mut c_int, from: c_int, to: c_int) {
        *out = driver().can_access_peer(from as usize, to as usize)?.into()
    }
}
