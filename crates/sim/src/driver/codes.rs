//! The CUDA result codes that calls of several kinds return.

pub type Status<T = ()> = Result<T, i32>;

pub(super) const INVALID_VALUE: i32 = 1;
pub(super) const OUT_OF_MEMORY: i32 = 2;
pub(super) const NOT_INITIALIZED: i32 = 3;
pub(super) const INVALID_DEVICE: i32 = 101;
pub(super) const INVALID_CONTEXT: i32 = 201;
pub(super) const INVALID_HANDLE: i32 = 400;
pub(super) const ILLEGAL_ADDRESS: i32 = 700;
pub(super) const LAUNCH_FAILED: i32 = 719;
pub(super) const UNKNOWN: i32 = 999;
