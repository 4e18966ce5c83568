//! The seam on NVIDIA's NCCL.
//!
//! It is loaded here and not by cudarc, which never tries `libnccl.so.2`, the only name that pip
//! and runtime packages install, and which links libnccl when another crate asks it to link CUDA.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use super::codes::{NCCL_IN_PROGRESS, NCCL_REMEDY};
use super::loader::{c_constants, c_functions, c_structs};
use super::{Message, Nccl, NcclFailure, NcclStatus, RankHandle, StreamHandle, UniqueId};

/// What a field of the configuration holds to ask for NCCL's default.
const UNSET: c_int = c_int::MIN;

c_constants! {
    UINT8: c_int = 1 as ncclDataType_t::ncclUint8;
}

c_structs! {
    Id as ncclUniqueId {
        bytes: UniqueId as internal,
    }
    /// As of 2.18. Later releases read only as much as `size` and `version` say.
    Config as ncclConfig_t prefix {
        size: usize as size,
        magic: c_uint as magic,
        version: c_uint as version,
        blocking: c_int as blocking,
        cluster_size: c_int as cgaClusterSize,
        min_blocks: c_int as minCTAs,
        max_blocks: c_int as maxCTAs,
        net_name: *const c_char as netName,
        split_share: c_int as splitShare,
        traffic_class: c_int as trafficClass,
    }
}

c_functions! {
    Api {
        ncclGetVersion(*mut c_int);
        ncclGetUniqueId(*mut Id);
        ncclCommInitRankConfig(*mut RankHandle, c_int, Id, c_int, *mut Config);
        ncclCommGetAsyncError(RankHandle, *mut c_int);
        ncclCommFinalize(RankHandle);
        ncclCommDestroy(RankHandle);
        ncclCommAbort(RankHandle);
        ncclGroupStart();
        ncclGroupEnd();
        ncclSend(*const c_void, usize, c_int, c_int, RankHandle, StreamHandle);
        ncclRecv(*mut c_void, usize, c_int, c_int, RankHandle, StreamHandle);
    }
    optional {
        ncclGetLastError(RankHandle) -> *const c_char;
    }
}

pub(super) fn load() -> Result<&'static Api, String> {
    static API: OnceLock<Result<Api, String>> = OnceLock::new();
    let loaded = API.get_or_init(|| {
        if std::env::var("NCCL_COMM_BLOCKING").is_ok_and(|value| value.trim() == "1") {
            return Err(
                "NCCL_COMM_BLOCKING=1 makes NCCL's calls block with no deadline; unset it".into(),
            );
        }
        let library = super::nccl_library::open()?;
        // SAFETY: the signatures are those of nccl.h, and have not changed since 2.14.
        unsafe { Api::resolve(library) }
            .map_err(|name| format!("this NCCL has no {name}; {NCCL_REMEDY}"))
    });
    loaded.as_ref().map_err(Clone::clone)
}

/// Calls NCCL.
macro_rules! call {
    ($api:ident.$name:ident($($argument:expr),*)) => {
        // SAFETY: the signature is nccl.h's. Pointer arguments are to values of the size that the
        // call reads or writes; handles and addresses are kept alive by the layers above the seam.
        $api.check(unsafe { ($api.$name)($($argument),*) })
    };
}

impl Api {
    fn check(&self, code: c_int) -> NcclStatus {
        if code == 0 || code == NCCL_IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: it takes a null communicator, and returns a static string.
        let detail = self
            .ncclGetLastError
            .map(|last| unsafe { CStr::from_ptr(last(RankHandle(0))) });
        Err(NcclFailure {
            code,
            detail: detail.unwrap_or_default().to_string_lossy().trim().into(),
        })
    }
}

impl Nccl for Api {
    fn version(&self) -> NcclStatus<u32> {
        let mut version = 0;
        call!(self.ncclGetVersion(&mut version)).map(|()| version as u32)
    }

    fn unique_id(&self) -> NcclStatus<UniqueId> {
        let mut id = Id { bytes: [0; 128] };
        call!(self.ncclGetUniqueId(&mut id)).map(|()| id.bytes)
    }

    fn group_start(&self) -> NcclStatus {
        call!(self.ncclGroupStart())
    }

    fn group_end(&self) -> NcclStatus {
        call!(self.ncclGroupEnd())
    }

    fn init_rank(&self, id: &UniqueId, size: usize, rank: usize) -> NcclStatus<RankHandle> {
        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: 21_800,
            blocking: 0,
            cluster_size: UNSET,
            min_blocks: UNSET,
            max_blocks: UNSET,
            net_name: std::ptr::null(),
            split_share: UNSET,
            traffic_class: UNSET,
        };
        let mut handle = RankHandle(0);
        call!(self.ncclCommInitRankConfig(
            &mut handle,
            size as c_int,
            Id { bytes: *id },
            rank as c_int,
            &mut config
        ))
        .map(|()| handle)
    }

    fn post(&self, message: Message) -> NcclStatus {
        let (buffer, bytes) = (message.address as *mut c_void, message.bytes);
        let (peer, rank, stream) = (message.peer as c_int, message.rank, message.stream);
        if message.sends {
            call!(self.ncclSend(buffer, bytes, UINT8, peer, rank, stream))
        } else {
            call!(self.ncclRecv(buffer, bytes, UINT8, peer, rank, stream))
        }
    }

    fn is_ready(&self, rank: RankHandle) -> NcclStatus<bool> {
        let mut state = 0;
        call!(self.ncclCommGetAsyncError(rank, &mut state))?;
        self.check(state).map(|()| state != NCCL_IN_PROGRESS)
    }

    fn finalize(&self, rank: RankHandle) -> NcclStatus {
        call!(self.ncclCommFinalize(rank))
    }

    fn destroy(&self, rank: RankHandle) -> NcclStatus {
        call!(self.ncclCommDestroy(rank))
    }

    fn abort(&self, rank: RankHandle) -> NcclStatus {
        call!(self.ncclCommAbort(rank))
    }
}
