//! libcuda: what gpuferry calls, and what cudarc needs for contexts, streams and slices.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::atomic::Ordering;
use std::time::Duration;

use gpuferry_sim::raw::{PointerFacts, Status};

use crate::{EVENTS_CREATED, does_nothing, driver, exports, write_text};

const INVALID_VALUE: i32 = 1;
const NOT_READY: i32 = 600;
const UNKNOWN: i32 = 999;
const PORTABLE: c_uint = 1;
const LOCATION_DEVICE: c_int = 1;

thread_local! {
    /// The current context, for while the simulator is not being asked.
    static CURRENT: Cell<u64> = const { Cell::new(0) };
    /// And what it has said of pointers.
    static POINTERS: RefCell<Vec<(u64, Option<PointerFacts>)>> = const { RefCell::new(Vec::new()) };
}

fn pointer_facts(address: u64) -> Status<Option<PointerFacts>> {
    if !does_nothing() {
        return driver().pointer_facts(address);
    }
    POINTERS.with_borrow_mut(|known| match known.iter().find(|known| known.0 == address) {
        Some((_, facts)) => Ok(*facts),
        None => driver().pointer_facts(address).inspect(|facts| known.push((address, *facts))),
    })
}

fn require(condition: bool) -> Status {
    if condition { Ok(()) } else { Err(INVALID_VALUE) }
}

fn ready(passed: bool) -> Status {
    if passed { Ok(()) } else { Err(NOT_READY) }
}

fn work(queue: impl FnOnce() -> Status) -> Status {
    if does_nothing() { Ok(()) } else { queue() }
}

/// # Safety
/// The lists have `count` entries, and there is one attribute with its index.
unsafe fn batch(
    lists: [*const u64; 3],
    count: usize,
    attributes: *const [c_int; 6],
    indices: *const usize,
    attribute_count: usize,
    stream: u64,
) -> Status {
    // SAFETY: as the caller promises.
    let ([dsts, srcs, sizes], in_stream_order) = unsafe {
        (
            lists.map(|list| std::slice::from_raw_parts(list, count)),
            attribute_count == 1 && *indices == 0 && (*attributes)[0] == 1,
        )
    };
    require(in_stream_order)?;
    work(|| {
        driver()
            .copy_batch((0..count).map(|index| (dsts[index], srcs[index], sizes[index])), stream)
    })
}

/// The block-copy kernel's one argument.
#[repr(C)]
struct BlockCopy {
    dst: u64,
    src: u64,
    block_bytes: u64,
    count: u64,
    moves: [[u32; 2]; 504],
}

exports! {
    fn cuInit(flags: c_uint) { require(flags == 0).and_then(|()| driver().init())? }
    fn cuDriverGetVersion(out: *mut c_int) { *out = driver().driver_version()? as c_int }
    fn cuGetErrorName(_code: c_int, out: *mut *const c_char) { *out = c"CUDA_ERROR".as_ptr() }
    fn cuGetErrorString(_code: c_int, out: *mut *const c_char) { *out = c"an error of the stand-in's".as_ptr() }

    fn cuDeviceGetCount(out: *mut c_int) { *out = driver().device_count()? as c_int }
    fn cuDeviceGet(out: *mut c_int, ordinal: c_int) { *out = driver().device(ordinal as usize).map(|_| ordinal)? }
    fn cuDeviceGetName(out: *mut c_char, len: c_int, device: c_int) { write_text(&driver().device(device as usize)?.name, out, len as usize)? }
    fn cuDeviceGetUuid_v2(out: *mut [u8; 16], device: c_int) { *out = driver().device(device as usize)?.uuid.into_bytes() }
    fn cuDeviceGetPCIBusId(out: *mut c_char, len: c_int, device: c_int) { write_text(&driver().device(device as usize)?.pci.to_string().to_uppercase(), out, len as usize)? }
    fn cuDeviceTotalMem_v2(out: *mut u64, device: c_int) { *out = driver().device(device as usize)?.memory_bytes }
    fn cuDeviceGetAttribute(out: *mut c_int, attribute: c_int, device: c_int) {
        let (major, minor) = driver().device(device as usize)?.compute_capability;
        *out = match attribute {
            75 => major as c_int,
            76 => minor as c_int,
            115 => 1, // It has memory pools.
            _ => return Err(INVALID_VALUE),
        }
    }
    fn cuDeviceCanAccessPeer(out: *mut c_int, from: c_int, to: c_int) { *out = driver().can_access_peer(from as usize, to as usize)?.into() }
    fn cuDeviceGetDefaultMemPool(out: *mut u64, device: c_int) { *out = driver().default_pool(device as usize)? }

    fn cuDevicePrimaryCtxRetain(out: *mut u64, device: c_int) { *out = driver().retain_primary(device as usize)? }
    fn cuDevicePrimaryCtxRelease_v2(device: c_int) { driver().release_primary(device as usize)? }
    fn cuCtxGetCurrent(out: *mut u64) { *out = if does_nothing() { CURRENT.get() } else { driver().current_context()? } }
    fn cuCtxSetCurrent(context: u64) { work(|| driver().set_current_context(context)).map(|()| CURRENT.set(context))? }
    // A program that links cudarc needs it to be there. Only primary contexts exist here.
    fn cuCtxDestroy_v2(_context: u64) { require(false)? }
    fn cuCtxSynchronize() { work(|| driver().synchronize(None))? }
    fn cuCtxEnablePeerAccess(peer: u64, flags: c_uint) { require(flags == 0).and_then(|()| driver().enable_peer_access(peer))? }
    fn cuCtxDisablePeerAccess(peer: u64) { driver().disable_peer_access(peer)? }
    fn cuThreadExchangeStreamCaptureMode(mode: *mut c_int) { require((0..3).contains(&mode.replace(0)))? }

    fn cuStreamCreate(out: *mut u64, flags: c_uint) { *out = require(flags < 2).and_then(|()| driver().create_stream(flags == 0))? }
    fn cuStreamDestroy_v2(stream: u64) { driver().destroy_stream(stream)? }
    fn cuStreamBeginCapture_v2(stream: u64, _mode: c_int) { driver().set_capturing(stream, true)? }
    fn cuStreamEndCapture(stream: u64, graph: *mut u64) { *graph = driver().set_capturing(stream, false).map(|()| 0)? }
    fn cuStreamIsCapturing(stream: u64, out: *mut c_int) { *out = (!does_nothing() && driver().is_capturing(stream)?).into() }
    fn cuStreamQuery(stream: u64) { work(|| ready(driver().poll_stream(stream)?))? }
    fn cuStreamSynchronize(stream: u64) { work(|| driver().synchronize(Some(stream)))? }
    fn cuStreamWaitEvent(stream: u64, event: u64, flags: c_uint) { require(flags == 0).and_then(|()| work(|| driver().stream_wait_event(stream, event)))? }

    fn cuEventCreate(out: *mut u64, flags: c_uint) {
        EVENTS_CREATED.fetch_add(1, Ordering::Relaxed);
        *out = if does_nothing() { u64::MAX } else { driver().create_event(flags & 2 == 0)? }
    }
    fn cuEventDestroy_v2(event: u64) { work(|| driver().destroy_event(event))? }
    fn cuEventRecord(event: u64, stream: u64) { work(|| driver().record_event(event, stream))? }
    fn cuEventQuery(event: u64) { work(|| ready(driver().poll_event(event)?))? }
    fn cuEventSynchronize(event: u64) { work(|| ready(driver().wait_event(event, Duration::from_secs(3600))?).map_err(|_| UNKNOWN))? }
    fn cuEventElapsedTime(out: *mut f32, start: u64, end: u64) { *out = driver().elapsed_milliseconds(start, end)? }

    fn cuMemAlloc_v2(out: *mut u64, bytes: u64) { *out = driver().allocate(bytes)? }
    fn cuMemFree_v2(address: u64) { work(|| driver().free(address))? }
    fn cuMemAllocAsync(out: *mut u64, bytes: u64, stream: u64) { *out = driver().allocate_async(bytes, stream)? }
    fn cuMemAllocFromPoolAsync(out: *mut u64, bytes: u64, pool: u64, stream: u64) { *out = driver().has_pool_access(pool, 0).and_then(|_| driver().allocate_async(bytes, stream))? }
    fn cuMemFreeAsync(address: u64, stream: u64) { work(|| driver().free_async(address, stream))? }
    fn cuMemPoolGetAccess(out: *mut c_int, pool: u64, location: *const [c_int; 2]) {
        let [kind, ordinal] = *location;
        *out = if require(kind == LOCATION_DEVICE).and_then(|()| driver().has_pool_access(pool, ordinal as usize))? { 3 } else { 0 }
    }
    fn cuMemPoolSetAccess(pool: u64, list: *const [c_int; 3], count: usize) {
        for &[kind, ordinal, flags] in std::slice::from_raw_parts(list, count) {
            require(kind == LOCATION_DEVICE && [0, 3].contains(&flags))?;
            driver().set_pool_access(pool, ordinal as usize, flags == 3)?;
        }
    }
    fn cuMemHostAlloc(out: *mut u64, bytes: u64, flags: c_uint) { *out = driver().allocate_pinned(bytes, None, flags & PORTABLE != 0)? }
    fn cuMemFreeHost(address: u64) { work(|| driver().unpin(address))? }
    fn cuMemHostRegister_v2(address: u64, bytes: u64, flags: c_uint) { driver().register(address, bytes, flags & PORTABLE != 0)? }
    fn cuMemHostUnregister(address: u64) { work(|| driver().unpin(address))? }
    fn cuMemHostGetDevicePointer_v2(out: *mut u64, address: u64, flags: c_uint) { *out = require(flags == 0).map(|()| address)? }
    fn cuPointerGetAttributes(count: c_uint, attributes: *const c_int, slots: *const *mut c_void, address: u64) {
        let facts = pointer_facts(address)?;
        for index in 0..count as usize {
            let slot = *slots.add(index);
            match *attributes.add(index) {
                2 => *slot.cast::<c_uint>() = if facts.is_some() { 2 } else { 0 },
                9 => *slot.cast::<c_int>() = facts.map_or(-2, |facts| facts.ordinal as c_int),
                10 => *slot.cast::<c_int>() = facts.is_some_and(|facts| facts.pool.is_none()).into(),
                11 => *slot.cast::<u64>() = facts.map_or(0, |facts| facts.base),
                12 => *slot.cast::<u64>() = facts.map_or(0, |facts| facts.len),
                17 => *slot.cast::<u64>() = facts.and_then(|facts| facts.pool).unwrap_or(0),
                _ => return Err(INVALID_VALUE),
            }
        }
    }

    fn cuMemcpyAsync(dst: u64, src: u64, bytes: u64, stream: u64) { work(|| driver().copy(dst, src, bytes, stream))? }
    fn cuMemcpyHtoDAsync_v2(dst: u64, src: u64, bytes: u64, stream: u64) { work(|| driver().copy(dst, src, bytes, stream))? }
    fn cuMemcpyDtoHAsync_v2(dst: u64, src: u64, bytes: u64, stream: u64) { work(|| driver().copy(dst, src, bytes, stream))? }
    fn cuMemcpyDtoDAsync_v2(dst: u64, src: u64, bytes: u64, stream: u64) { work(|| driver().copy(dst, src, bytes, stream))? }
    fn cuMemcpyPeerAsync(dst: u64, dst_context: u64, src: u64, src_context: u64, bytes: u64, stream: u64) {
        work(|| driver().copy_peer((dst, dst_context), (src, src_context), bytes, stream))?
    }
    fn cuMemcpyBatchAsync(dsts: *const u64, srcs: *const u64, sizes: *const u64, count: usize, attributes: *const [c_int; 6], indices: *const usize, attribute_count: usize, failed: *mut usize, stream: u64) {
        *failed = usize::MAX;
        batch([dsts, srcs, sizes], count, attributes, indices, attribute_count, stream)?
    }
    fn cuMemcpyBatchAsync_v2(dsts: *const u64, srcs: *const u64, sizes: *const u64, count: usize, attributes: *const [c_int; 6], indices: *const usize, attribute_count: usize, stream: u64) {
        batch([dsts, srcs, sizes], count, attributes, indices, attribute_count, stream)?
    }
    fn cuMemsetD8Async(address: u64, byte: u8, count: u64, stream: u64) { work(|| driver().fill(address, count, [byte; 4], stream))? }
    fn cuMemsetD32Async(address: u64, word: c_uint, count: u64, stream: u64) { work(|| driver().fill(address, 4 * count, word.to_le_bytes(), stream))? }

    // A module's handle is its text, which gpuferry keeps for good.
    fn cuModuleLoadData(out: *mut *const c_char, image: *const c_char) { *out = image }
    fn cuModuleGetFunction(out: *mut u64, module: *const c_char, name: *const c_char) {
        *out = driver().load_kernel(&CStr::from_ptr(module).to_string_lossy(), &CStr::from_ptr(name).to_string_lossy())?
    }
    fn cuLaunchKernel(kernel: u64, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, x: c_uint, y: c_uint, z: c_uint, _shared: c_uint, stream: u64, arguments: *const *const BlockCopy, extra: *const c_void) {
        let BlockCopy { dst, src, block_bytes, count, ref moves } = **arguments;
        require(u64::from(grid_x) == count && count > 0 && [grid_y, grid_z, y, z] == [1; 4] && (1..=1024).contains(&x) && extra.is_null())?;
        let moves = moves.get(..count as usize).ok_or(INVALID_VALUE)?;
        work(|| driver().launch_block_copy(kernel, dst, src, block_bytes, moves, stream))?
    }
}
