//! Pinned host memory on a chosen NUMA node.

use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;

use super::api::{self, Api, check};
use crate::driver::affinity::{SMALLEST_PAGE, prefer_node};
use crate::driver::{Code, Pinned, PinnedOrigin, Status};

const ALLOC_FLAGS: c_uint = api::HOST_ALLOC_PORTABLE | api::HOST_ALLOC_DEVICE_MAP;
pub(super) const REGISTER_FLAGS: c_uint =
    api::HOST_REGISTER_PORTABLE | api::HOST_REGISTER_DEVICE_MAP;

pub(super) fn allocate(api: &Api, bytes: usize, node: Option<u32>) -> Status<Pinned> {
    // cuMemHostAlloc takes no node, so placed memory is mapped here and then registered.
    if let Some(placed) = node.and_then(|node| register_on(api, bytes, node).ok()) {
        return Ok(placed);
    }
    let mut pointer = null_mut();
    // SAFETY: it writes one pointer, which on success is to `bytes` bytes that are ours alone.
    unsafe {
        check((api.cuMemHostAlloc)(&mut pointer, bytes, ALLOC_FLAGS))?;
        pointer.cast::<u8>().write_bytes(0, bytes);
    }
    Ok(Pinned {
        address: pointer as u64,
        bytes,
        origin: PinnedOrigin::Driver,
    })
}

fn register_on(api: &Api, bytes: usize, node: u32) -> Status<Pinned> {
    // SAFETY: the mapping is new and ours alone, and every call stays within it.
    unsafe {
        let pointer = libc::mmap(
            null_mut(),
            bytes,
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
            -1,
            0,
        );
        if pointer == libc::MAP_FAILED {
            return Err(Code::OUT_OF_MEMORY);
        }
        prefer_node(pointer, bytes, node);
        // After a fork, copy-on-write could leave the CPU and the GPU on different pages.
        libc::madvise(pointer, bytes, libc::MADV_DONTFORK);
        libc::madvise(pointer, bytes, libc::MADV_HUGEPAGE);
        // Touched here, since the driver might fault them in from a thread on another node.
        for offset in (0..bytes).step_by(SMALLEST_PAGE) {
            pointer.cast::<u8>().add(offset).write_volatile(0);
        }
        check((api.cuMemHostRegister_v2)(pointer, bytes, REGISTER_FLAGS))
            .inspect_err(|_| _ = libc::munmap(pointer, bytes))?;
        Ok(Pinned {
            address: pointer as u64,
            bytes,
            origin: PinnedOrigin::OurMapping,
        })
    }
}

pub(super) fn free(api: &Api, memory: Pinned) -> Status {
    let pointer = memory.address as *mut c_void;
    // SAFETY: it is pinned, and nothing uses it any more. If the driver will not let
    // go of it, it stays mapped.
    unsafe {
        if memory.origin == PinnedOrigin::Driver {
            return check((api.cuMemFreeHost)(pointer));
        }
        check((api.cuMemHostUnregister)(pointer))?;
        if memory.origin == PinnedOrigin::OurMapping {
            libc::munmap(pointer, memory.bytes);
        }
    }
    Ok(())
}
