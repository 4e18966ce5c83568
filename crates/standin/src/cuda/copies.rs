//! Copies and fills.

use std::ffi::{c_int, c_uint};

use gpuferry_sim::Part;
use gpuferry_sim::raw::{PointerKind, Rectangle, Status};

use super::{INVALID_VALUE, NOT_SUPPORTED, require, work};
use crate::export::{driver, exports};

const LEGACY_STREAM: u64 = 1;
const MEMORY_TYPE_HOST: c_int = 1;
const MEMORY_TYPE_DEVICE: c_int = 2;
const MEMORY_TYPE_ARRAY: c_int = 3;
const MEMORY_TYPE_UNIFIED: c_int = 4;
const SOURCE_ACCESS_IN_STREAM_ORDER: c_int = 1;

/// `CUmemcpyAttributes`.
#[repr(C)]
struct Attributes {
    source_access_order: c_int,
    hints_and_flags: [c_int; 5],
}

/// # Safety
/// The lists have `count` entries, and the attributes and their indices have `attribute_count`.
unsafe fn batch(
    lists: [*const u64; 3],
    count: usize,
    attributes: *const Attributes,
    indices: *const usize,
    attribute_count: usize,
    stream: u64,
) -> Status {
    if driver().is_missing(Part::Batch) {
        return Err(NOT_SUPPORTED);
    }
    require(count > 0 && attribute_count > 0)?;
    // SAFETY: as the caller promises.
    let ([dsts, srcs, sizes], attributes, indices) = unsafe {
        (
            lists.map(|list| std::slice::from_raw_parts(list, count)),
            std::slice::from_raw_parts(attributes, attribute_count),
            std::slice::from_raw_parts(indices, attribute_count),
        )
    };
    require(indices[0] == 0 && indices.is_sorted_by(|a, b| a < b))?;
    require(indices[attribute_count - 1] < count)?;
    require(
        attributes
            .iter()
            .all(|these| (1..=3).contains(&these.source_access_order)),
    )?;
    let in_stream_order = attributes
        .iter()
        .all(|these| these.source_access_order == SOURCE_ACCESS_IN_STREAM_ORDER);
    require(in_stream_order || driver().is_lenient())?;
    work(|| {
        let copies = (0..count).map(|index| (dsts[index], srcs[index], sizes[index]));
        driver().copy_batch(copies, stream)?;
        // The caller may be done with such a source as soon as the call returns.
        if in_stream_order {
            Ok(())
        } else {
            driver().synchronize(Some(stream))
        }
    })
}

/// One end of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct End2D {
    x_bytes: u64,
    y: u64,
    memory_type: c_int,
    host: u64,
    device: u64,
    array: u64,
    pitch: u64,
}

impl End2D {
    fn address(&self) -> Status<u64> {
        let base = match self.memory_type {
            MEMORY_TYPE_HOST => self.host,
            MEMORY_TYPE_DEVICE | MEMORY_TYPE_UNIFIED => self.device,
            MEMORY_TYPE_ARRAY => return Err(NOT_SUPPORTED),
            _ => return Err(INVALID_VALUE),
        };
        Ok(base
            .wrapping_add(self.y.wrapping_mul(self.pitch))
            .wrapping_add(self.x_bytes))
    }
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
struct Copy2D {
    src: End2D,
    dst: End2D,
    width: u64,
    rows: u64,
}

impl Copy2D {
    fn rectangle(&self) -> Status<Rectangle> {
        Ok(Rectangle {
            dst: self.dst.address()?,
            dst_pitch: self.dst.pitch,
            src: self.src.address()?,
            src_pitch: self.src.pitch,
            width: self.width,
            rows: self.rows,
        })
    }
}

fn is_pinned(address: u64) -> Status<bool> {
    let facts = driver().describe_pointer(address)?;
    Ok(facts.is_some_and(|facts| facts.kind == PointerKind::Pinned))
}

/// The calls with no stream wait for a copy with pinned memory, and not for one between GPUs. A
/// copy with pageable memory blocks on any stream.
///
/// # Safety
/// An end that is pageable is valid for `bytes`.
unsafe fn blocking_copy(dst: u64, src: u64, bytes: u64) -> Status {
    work(|| {
        // SAFETY: as the caller promises.
        unsafe { driver().copy(dst, src, bytes, LEGACY_STREAM) }?;
        if is_pinned(dst)? || is_pinned(src)? {
            driver().synchronize(Some(LEGACY_STREAM))?;
        }
        Ok(())
    })
}

fn fill<const N: usize>(address: u64, element: [u8; N], count: u64, stream: u64) -> Status {
    require(address.is_multiple_of(N as u64))?;
    let bytes = count.saturating_mul(N as u64);
    work(|| {
        driver().fill(
            address,
            bytes,
            std::array::from_fn(|index| element[index % N]),
            stream,
        )
    })
}

/// The calls with no stream wait only for a fill of pinned memory.
fn blocking_fill<const N: usize>(address: u64, element: [u8; N], count: u64) -> Status {
    fill(address, element, count, LEGACY_STREAM)?;
    if is_pinned(address)? {
        driver().synchronize(Some(LEGACY_STREAM))
    } else {
        Ok(())
    }
}

exports! {
    fn cuMemcpyAsync(dst: u64, src: u64, bytes: u64, stream: u64) { work(|| driver().copy(dst, src, bytes, stream))? }
    fn cuMemcpyHtoDAsync_v2(dst: u64, src: u64, bytes: u64, stream: u64) { work(|| driver().copy(dst, src, bytes, stream))? }
    fn cuMemcpyDtoHAsync_v2(dst: u64, src: u64, bytes: u64, stream: u64) { work(|| driver().copy(dst, src, bytes, stream))? }
    fn cuMemcpyDtoDAsync_v2(dst: u64, src: u64, bytes: u64, stream: u64) { work(|| driver().copy(dst, src, bytes, stream))? }
    fn cuMemcpy2DAsync_v2(copy: *const Copy2D, stream: u64) { work(|| driver().copy_2d((*copy).rectangle()?, stream))? }
    fn cuMemcpyPeerAsync(dst: u64, dst_context: u64, src: u64, src_context: u64, bytes: u64, stream: u64) {
        work(|| driver().copy_peer((dst, dst_context), (src, src_context), bytes, stream))?
    }
    fn cuMemcpyBatchAsync(dsts: *const u64, srcs: *const u64, sizes: *const u64, count: usize, attributes: *const Attributes, indices: *const usize, attribute_count: usize, failed: *mut usize, stream: u64) {
        if !failed.is_null() {
            *failed = usize::MAX;
        }
        batch([dsts, srcs, sizes], count, attributes, indices, attribute_count, stream)?
    }
    fn cuMemcpyBatchAsync_v2(dsts: *const u64, srcs: *const u64, sizes: *const u64, count: usize, attributes: *const Attributes, indices: *const usize, attribute_count: usize, stream: u64) {
        batch([dsts, srcs, sizes], count, attributes, indices, attribute_count, stream)?
    }

    fn cuMemcpy(dst: u64, src: u64, bytes: u64) { blocking_copy(dst, src, bytes)? }
    fn cuMemcpyHtoD_v2(dst: u64, src: u64, bytes: u64) { blocking_copy(dst, src, bytes)? }
    fn cuMemcpyDtoH_v2(dst: u64, src: u64, bytes: u64) { blocking_copy(dst, src, bytes)? }
    fn cuMemcpyDtoD_v2(dst: u64, src: u64, bytes: u64) { blocking_copy(dst, src, bytes)? }
    fn cuMemcpy2D_v2(copy: *const Copy2D) {
        driver().copy_2d((*copy).rectangle()?, LEGACY_STREAM)?;
        driver().synchronize(Some(LEGACY_STREAM))?
    }
    // It takes its turn with all the work of the current context and of both that it names.
    fn cuMemcpyPeer(dst: u64, dst_context: u64, src: u64, src_context: u64, bytes: u64) {
        driver().synchronize(None)?;
        driver().synchronize_context(dst_context)?;
        driver().synchronize_context(src_context)?;
        driver().copy_peer((dst, dst_context), (src, src_context), bytes, LEGACY_STREAM)?;
        driver().synchronize(Some(LEGACY_STREAM))?
    }

    fn cuMemsetD8Async(address: u64, byte: u8, count: u64, stream: u64) { fill(address, [byte], count, stream)? }
    fn cuMemsetD16Async(address: u64, half: u16, count: u64, stream: u64) { fill(address, half.to_le_bytes(), count, stream)? }
    fn cuMemsetD32Async(address: u64, word: c_uint, count: u64, stream: u64) { fill(address, word.to_le_bytes(), count, stream)? }
    fn cuMemsetD8_v2(address: u64, byte: u8, count: u64) { blocking_fill(address, [byte], count)? }
    fn cuMemsetD16_v2(address: u64, half: u16, count: u64) { blocking_fill(address, half.to_le_bytes(), count)? }
    fn cuMemsetD32_v2(address: u64, word: c_uint, count: u64) { blocking_fill(address, word.to_le_bytes(), count)? }
}
