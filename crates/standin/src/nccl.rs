//! libnccl: communicators, send and receive.

use std::ffi::{c_char, c_int, c_uint};

use gpuferry_sim::raw::Status;

use crate::export::{driver, exports};

const INVALID_ARGUMENT: i32 = 4;

#[repr(C)]
struct UniqueId([u8; 128]);

/// How every version of `ncclConfig_t` begins.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
}

/// The size of `count` elements of an `ncclDataType_t`.
fn bytes(count: u64, kind: c_int) -> Status<u64> {
    let each = match kind {
        0 | 1 | 10 | 11 => 1,
        6 | 9 => 2,
        2 | 3 | 7 => 4,
        4 | 5 | 8 => 8,
        _ => return Err(INVALID_ARGUMENT),
    };
    count.checked_mul(each).ok_or(INVALID_ARGUMENT)
}

/// Makes a call return `code`, which may stand for a success that is still in progress.
fn returning(code: i32) -> Status {
    if code == 0 { Ok(()) } else { Err(code) }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: c_int) -> *const c_char {
    let text = match code {
        0 => c"no error",
        1 => c"a CUDA call failed",
        2 => c"a system call failed",
        3 => c"internal error",
        4 => c"invalid argument",
        5 => c"invalid usage",
        6 => c"a peer has exited",
        7 => c"in progress",
        _ => c"unknown result code",
    };
    text.as_ptr()
}

exports! {
    fn ncclGetVersion(out: *mut c_int) { *out = driver().nccl_version()? as c_int }
    fn ncclGetUniqueId(out: *mut UniqueId) { *out = UniqueId(driver().nccl_unique_id()) }

    fn ncclCommInitRank(out: *mut u64, size: c_int, id: UniqueId, rank: c_int) {
        *out = driver().nccl_init_blocking_rank(&id.0, size as usize, rank as usize)?
    }
    fn ncclCommInitRankConfig(out: *mut u64, size: c_int, id: UniqueId, rank: c_int, config: *const Config) {
        let config = config.as_ref();
        if config.is_some_and(|config| config.size < size_of::<Config>() || config.magic != 0xcafe_beef || config.version < 21_400) {
            return Err(INVALID_ARGUMENT);
        }
        *out = if config.is_some_and(|config| config.blocking == 0) {
            driver().nccl_init_rank(&id.0, size as usize, rank as usize)?
        } else if driver().is_lenient() {
            driver().nccl_init_blocking_rank(&id.0, size as usize, rank as usize)?
        } else {
            // The library's own ranks must never block, since every wait of its has a deadline.
            return Err(INVALID_ARGUMENT);
        }
    }
    fn ncclCommInitAll(out: *mut u64, count: c_int, devices: *const c_int) {
        let count = usize::try_from(count).map_err(|_| INVALID_ARGUMENT)?;
        let ordinal = |rank| if devices.is_null() { rank } else { *devices.add(rank) as usize };
        let ordinals: Vec<usize> = (0..count).map(ordinal).collect();
        out.copy_from_nonoverlapping(driver().nccl_init_all(&ordinals)?.as_ptr(), count)
    }
    fn ncclCommUserRank(communicator: u64, out: *mut c_int) { *out = driver().nccl_position(communicator)?.0 as c_int }
    fn ncclCommCount(communicator: u64, out: *mut c_int) { *out = driver().nccl_position(communicator)?.1 as c_int }
    fn ncclCommCuDevice(communicator: u64, out: *mut c_int) { *out = driver().nccl_position(communicator)?.2 as c_int }
    fn ncclCommGetAsyncError(communicator: u64, out: *mut c_int) { *out = driver().nccl_state(communicator)? }
    fn ncclCommFinalize(communicator: u64) { returning(driver().nccl_finalize(communicator)?)? }
    fn ncclCommDestroy(communicator: u64) { driver().nccl_destroy(communicator)? }
    fn ncclCommAbort(communicator: u64) { driver().nccl_abort(communicator)? }

    fn ncclGroupStart() { driver().nccl_group_start() }
    fn ncclGroupEnd() { returning(driver().nccl_group_end_code()?)? }
    fn ncclSend(address: u64, count: u64, kind: c_int, peer: c_int, communicator: u64, stream: u64) {
        driver().nccl_message(true, address, bytes(count, kind)?, peer as usize, communicator, stream)?
    }
    fn ncclRecv(address: u64, count: u64, kind: c_int, peer: c_int, communicator: u64, stream: u64) {
        driver().nccl_message(false, address, bytes(count, kind)?, peer as usize, communicator, stream)?
    }
}
