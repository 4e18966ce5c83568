//! libnccl: non-blocking communicators, send and receive.

use std::ffi::{c_int, c_uint};

use crate::{driver, exports};

const INVALID_ARGUMENT: i32 = 4;
const IN_PROGRESS: i32 = 7;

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

fn message(
    sends: bool,
    address: u64,
    count: u64,
    kind: c_int,
    peer: c_int,
    communicator: u64,
    stream: u64,
) -> Result<(), i32> {
    let is_bytes = kind == 0 || kind == 1;
    if is_bytes {
        driver().nccl_message(sends, address, count, peer as usize, communicator, stream)
    } else {
        Err(INVALID_ARGUMENT)
    }
}

exports! {
    fn ncclGetVersion(out: *mut c_int) { *out = driver().nccl_version()? as c_int }
    fn ncclGetUniqueId(out: *mut UniqueId) { *out = UniqueId(driver().nccl_unique_id()) }
    fn ncclCommInitRankConfig(out: *mut u64, size: c_int, id: UniqueId, rank: c_int, config: *const Config) {
        let Config { size: config_size, magic, version, blocking } = *config;
        if config_size < size_of::<Config>() || magic != 0xcafe_beef || version < 21_400 || blocking != 0 {
            return Err(INVALID_ARGUMENT);
        }
        *out = driver().nccl_init_rank(&id.0, size as usize, rank as usize)?
    }
    fn ncclCommGetAsyncError(communicator: u64, out: *mut c_int) { *out = driver().nccl_state(communicator)? }
    fn ncclCommFinalize(communicator: u64) { driver().nccl_state(communicator).and(Err::<(), _>(IN_PROGRESS))? }
    fn ncclCommDestroy(communicator: u64) { driver().nccl_abort(communicator)? }
    fn ncclCommAbort(communicator: u64) { driver().nccl_abort(communicator)? }
    fn ncclGroupStart() { driver().nccl_group_start() }
    fn ncclGroupEnd() { driver().nccl_group_end().and(Err::<(), _>(IN_PROGRESS))? }
    fn ncclSend(address: u64, count: u64, kind: c_int, peer: c_int, communicator: u64, stream: u64) { message(true, address, count, kind, peer, communicator, stream)? }
    fn ncclRecv(address: u64, count: u64, kind: c_int, peer: c_int, communicator: u64, stream: u64) { message(false, address, count, kind, peer, communicator, stream)? }
}
