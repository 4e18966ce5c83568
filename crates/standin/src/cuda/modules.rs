//! Modules, libraries and launches. Only gpuferry's copy kernels have any effect.

use std::borrow::Cow;
use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;

use gpuferry_sim::raw::{Checksums, Convert, CopyKernel, RankProgram, Reduce, Status, StridedCopy};

use super::{INVALID_VALUE, require, work};
use crate::export::{does_nothing, driver, exports};

const FILE_NOT_FOUND: i32 = 301;
const MAX_THREADS_PER_BLOCK: c_int = 0;
const MOST_THREADS: u64 = 1024;
/// How a cubin, a fat binary and a fat binary's wrapper begin.
const COMPILED: [&[u8]; 3] = [b"\x7fELF", b"\x50\xed\x55\xba", b"\xb1\x43\x62\x46"];

/// The block-copy kernel's one argument.
#[repr(C)]
struct BlockCopy {
    dst: u64,
    src: u64,
    block_bytes: u64,
    count: u64,
    moves: [[u32; 2]; 504],
}

/// The piece-copy kernel's one argument.
#[repr(C)]
struct PieceCopy {
    count: u64,
    dsts: [u64; 200],
    srcs: [u64; 200],
    sizes: [u32; 200],
}

/// How `CUlaunchConfig` begins.
#[repr(C)]
#[derive(Clone, Copy)]
struct Launch {
    grid: [c_uint; 3],
    block: [c_uint; 3],
    shared_bytes: c_uint,
    stream: u64,
}

/// `None` for compiled code.
fn as_ptx(image: &[u8]) -> Option<Cow<'_, str>> {
    let is_compiled = COMPILED.iter().any(|magic| image.starts_with(magic));
    (!is_compiled).then(|| String::from_utf8_lossy(image))
}

/// Up to the first zero byte, which ends PTX and comes early in a header of compiled code.
///
/// # Safety
/// `text` is null, or has a zero byte.
unsafe fn bytes_at<'a>(text: *const c_char) -> Status<&'a [u8]> {
    require(!text.is_null())?;
    // SAFETY: as the caller promises.
    Ok(unsafe { CStr::from_ptr(text) }.to_bytes())
}

fn read_file(path: &[u8]) -> Status<Vec<u8>> {
    std::fs::read(OsStr::from_bytes(path)).map_err(|_| FILE_NOT_FOUND)
}

fn find_kernel(module: u64, name: &[u8]) -> Status<u64> {
    driver().find_kernel(module, &String::from_utf8_lossy(name))
}

/// A `CUfunction_attribute`. A kernel that does nothing uses no registers and no memory.
fn kernel_attribute(kernel: u64, attribute: c_int) -> Status<c_int> {
    require(kernel != 0 && attribute >= 0)?;
    Ok(if attribute == MAX_THREADS_PER_BLOCK {
        MOST_THREADS as c_int
    } else {
        0
    })
}

/// # Safety
/// `arguments` are the kernel's.
unsafe fn launch(kernel: u64, shape: Launch, arguments: *const *const c_void) -> Status {
    let Launch {
        grid,
        block,
        stream,
        ..
    } = shape;
    let threads = block
        .iter()
        .fold(1u64, |threads, &side| threads.saturating_mul(side.into()));
    require(!grid.contains(&0) && (1..=MOST_THREADS).contains(&threads))?;
    let Some(which) = CopyKernel::of(kernel) else {
        return work(|| driver().launch_empty(kernel, stream));
    };
    require(!arguments.is_null() && [grid[1], grid[2], block[1], block[2]] == [1; 4])?;
    match which {
        CopyKernel::Blocks => {
            // SAFETY: as the caller promises.
            let copy = unsafe { &*(*arguments).cast::<BlockCopy>() };
            require(u64::from(grid[0]) == copy.count)?;
            let moves = copy.moves.get(..copy.count as usize).ok_or(INVALID_VALUE)?;
            work(|| {
                driver().launch_block_copy(
                    kernel,
                    copy.dst,
                    copy.src,
                    copy.block_bytes,
                    moves,
                    stream,
                )
            })
        }
        CopyKernel::Pieces => {
            // SAFETY: as the caller promises.
            let copy = unsafe { &*(*arguments).cast::<PieceCopy>() };
            require(u64::from(grid[0]) == copy.count && grid[0] as usize <= copy.sizes.len())?;
            let piece =
                |index: usize| (copy.dsts[index], copy.srcs[index], copy.sizes[index].into());
            work(|| driver().launch_piece_copy(kernel, (0..copy.count as usize).map(piece), stream))
        }
        CopyKernel::Reduce => {
            // SAFETY: as the caller promises.
            let reduce = unsafe { &*(*arguments).cast::<Reduce>() };
            work(|| driver().launch_reduce(kernel, reduce, stream))
        }
        CopyKernel::Checksum => {
            // SAFETY: as the caller promises.
            let checksums = unsafe { &*(*arguments).cast::<Checksums>() };
            // Even a GPU that does nothing must give its verdict, or gpuferry takes the copy for bad.
            if let Some(count) = checksums.counts_at().filter(|_| does_nothing()) {
                let count = std::ptr::with_exposed_provenance_mut::<u64>(count as usize);
                // SAFETY: a ledger is in pinned memory, and in this mode a GPU sees that at the host's address.
                unsafe { count.write(count.read() + 1) };
            }
            work(|| driver().launch_checksums(kernel, checksums, grid[0], stream))
        }
        CopyKernel::Rank => {
            // SAFETY: as the caller promises.
            let program = unsafe { &*(*arguments).cast::<RankProgram>() };
            work(|| driver().launch_rank(kernel, program, grid[0], stream))
        }
        CopyKernel::Convert => {
            // SAFETY: as the caller promises.
            let convert = unsafe { &*(*arguments).cast::<Convert>() };
            work(|| driver().launch_convert(kernel, convert, stream))
        }
        CopyKernel::Strided => {
            // SAFETY: as the caller promises.
            let copy = unsafe { &*(*arguments).cast::<StridedCopy>() };
            require(threads.is_multiple_of(copy.threads_a_segment))?;
            work(|| driver().launch_strided_copy(kernel, copy, stream))
        }
    }
}

exports! {
    fn cuModuleLoad(out: *mut u64, path: *const c_char) { *out = driver().load_module(as_ptx(&read_file(bytes_at(path)?)?).as_deref())? }
    fn cuModuleLoadData(out: *mut u64, image: *const c_char) { *out = driver().load_module(as_ptx(bytes_at(image)?).as_deref())? }
    fn cuModuleLoadDataEx(out: *mut u64, image: *const c_char, _count: c_uint, _options: *const c_int, _values: *const c_void) {
        *out = driver().load_module(as_ptx(bytes_at(image)?).as_deref())?
    }
    fn cuModuleLoadFatBinary(out: *mut u64, image: *const c_char) { *out = driver().load_module(as_ptx(bytes_at(image)?).as_deref())? }
    fn cuModuleGetFunction(out: *mut u64, module: u64, name: *const c_char) { *out = find_kernel(module, bytes_at(name)?)? }
    fn cuModuleUnload(module: u64) { driver().unload_module(module)? }

    fn cuLibraryLoadData(out: *mut u64, image: *const c_char, _jit_options: *const c_int, _jit_values: *const c_void, _jit_count: c_uint, _options: *const c_int, _values: *const c_void, _count: c_uint) {
        *out = driver().load_library(as_ptx(bytes_at(image)?).as_deref())?
    }
    fn cuLibraryLoadFromFile(out: *mut u64, path: *const c_char, _jit_options: *const c_int, _jit_values: *const c_void, _jit_count: c_uint, _options: *const c_int, _values: *const c_void, _count: c_uint) {
        *out = driver().load_library(as_ptx(&read_file(bytes_at(path)?)?).as_deref())?
    }
    fn cuLibraryGetKernel(out: *mut u64, library: u64, name: *const c_char) { *out = find_kernel(library, bytes_at(name)?)? }
    fn cuLibraryUnload(library: u64) { driver().unload_module(library)? }
    // A library's kernel runs in any context, so it serves as that context's function too.
    fn cuKernelGetFunction(out: *mut u64, kernel: u64) { *out = driver().context_gpu(0).map(|_| kernel)? }
    fn cuFuncGetAttribute(out: *mut c_int, attribute: c_int, kernel: u64) { *out = kernel_attribute(kernel, attribute)? }
    fn cuKernelGetAttribute(out: *mut c_int, attribute: c_int, kernel: u64, _device: c_int) { *out = kernel_attribute(kernel, attribute)? }
    // No setting can change what a kernel does here.
    fn cuFuncSetAttribute(kernel: u64, _attribute: c_int, _value: c_int) { require(kernel != 0)? }

    fn cuLaunchKernel(kernel: u64, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, x: c_uint, y: c_uint, z: c_uint, shared_bytes: c_uint, stream: u64, arguments: *const *const c_void, extra: *const c_void) {
        require(arguments.is_null() || extra.is_null())?;
        launch(kernel, Launch { grid: [grid_x, grid_y, grid_z], block: [x, y, z], shared_bytes, stream }, arguments)?
    }
    fn cuLaunchKernelEx(shape: *const Launch, kernel: u64, arguments: *const *const c_void, extra: *const c_void) {
        require(arguments.is_null() || extra.is_null())?;
        launch(kernel, *shape, arguments)?
    }
}
