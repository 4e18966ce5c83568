//! The rest of NCCL's functions. A program that links one must find it, and none may take a handle of ours to NVIDIA's code.
//!
//! They all work on a communicator that has been handed over.

use std::ffi::{c_int, c_uint, c_void};

use crate::communicator::{Communicator, Handle, Server};
use crate::export::{exports, exports_of_a_communicator, with_its_twin};
use crate::failure::Failure;
use crate::nvidia;

/// Any pointer, which is only passed on.
type Pointer = *mut c_void;

/// An `ncclTeam_t`: a number of ranks, this rank, and a stride.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Team([c_int; 3]);

/// Each refuses a communicator that gpuferry serves.
macro_rules! refusals {
    ($handle:ident: $($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        exports_of_a_communicator! {
            fn $name($($argument: $type),*) with $handle => _, {
                Err(Failure::usage("gpuferry does not have this function; turn off the option that uses it, or run without `gpuferry nccl`"))
            }
        }
    )*};
}

refusals! { comm:
    ncclCommRevoke(comm: Handle, flags: c_int);
    ncclCommShrink(comm: Handle, excluded: Pointer, count: c_int, out: Pointer, config: Pointer, flags: c_int);
    ncclCommGetUniqueId(comm: Handle, out: Pointer);
    ncclCommSuspend(comm: Handle, flags: c_int);
    ncclCommResume(comm: Handle);
    ncclCommMemStats(comm: Handle, which: c_int, out: Pointer);
    ncclCommQueryProperties(comm: Handle, out: Pointer);

    ncclCommWindowRegister(comm: Handle, buffer: Pointer, bytes: usize, out: Pointer, flags: c_int);
    ncclCommWindowDeregister(comm: Handle, window: Pointer);
    ncclWinGetUserPtr(comm: Handle, window: Pointer, out: Pointer);
    ncclPutSignal(buffer: Pointer, count: usize, data_type: c_int, peer: c_int, window: Pointer, offset: usize, signal: c_int, context: c_int, flags: c_uint, comm: Handle, stream: Pointer);
    ncclSignal(peer: c_int, signal: c_int, context: c_int, flags: c_uint, comm: Handle, stream: Pointer);
    ncclWaitSignal(count: c_int, signals: Pointer, comm: Handle, stream: Pointer);
    ncclDevCommCreate(comm: Handle, requirements: Pointer, out: Pointer);
    ncclDevCommDestroy(comm: Handle, on_device: Pointer);
    ncclGinBarrierCreateRequirement(comm: Handle, team: Team, count: c_int, out: Pointer, requirements: Pointer);

    ncclAllReduceConfig(input: Pointer, output: Pointer, count: usize, data_type: c_int, operator: c_int, comm: Handle, stream: Pointer, config: Pointer);
    ncclReduceScatterConfig(input: Pointer, output: Pointer, count: usize, data_type: c_int, operator: c_int, comm: Handle, stream: Pointer, config: Pointer);
    ncclReduceConfig(input: Pointer, output: Pointer, count: usize, data_type: c_int, operator: c_int, root: c_int, comm: Handle, stream: Pointer, config: Pointer);
    ncclAllGatherConfig(input: Pointer, output: Pointer, count: usize, data_type: c_int, comm: Handle, stream: Pointer, config: Pointer);
    ncclAlltoAllConfig(input: Pointer, output: Pointer, count: usize, data_type: c_int, comm: Handle, stream: Pointer, config: Pointer);
    ncclBroadcastConfig(input: Pointer, output: Pointer, count: usize, data_type: c_int, root: c_int, comm: Handle, stream: Pointer, config: Pointer);
    ncclGatherConfig(input: Pointer, output: Pointer, count: usize, data_type: c_int, root: c_int, comm: Handle, stream: Pointer, config: Pointer);
    ncclScatterConfig(input: Pointer, output: Pointer, count: usize, data_type: c_int, root: c_int, comm: Handle, stream: Pointer, config: Pointer);
}

// A new rank gives no communicator, which is refused as any null one is. So none grows under `gpuferry nccl`.
refusals! { comm:
    ncclCommGrow(comm: Handle, size: c_int, id: Pointer, rank: c_int, out: Pointer, config: Pointer);
}

/// Each takes no communicator, and so is NVIDIA's to answer. Without that library it is refused.
macro_rules! left_to_nvidia {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        exports! {
            fn $name($($argument: $type),*) { nvidia::forward!($name($($argument: $type),*)) }
        }
    )*};
}

left_to_nvidia! {
    ncclSetEncryption(config: Pointer);
    ncclParamBind(out: Pointer, key: Pointer);
    ncclParamGet(parameter: Pointer, out: Pointer, room: c_int, length: Pointer);
    ncclParamGetI8(parameter: Pointer, out: Pointer);
    ncclParamGetI16(parameter: Pointer, out: Pointer);
    ncclParamGetI32(parameter: Pointer, out: Pointer);
    ncclParamGetI64(parameter: Pointer, out: Pointer);
    ncclParamGetU8(parameter: Pointer, out: Pointer);
    ncclParamGetU16(parameter: Pointer, out: Pointer);
    ncclParamGetU32(parameter: Pointer, out: Pointer);
    ncclParamGetU64(parameter: Pointer, out: Pointer);
    ncclParamGetStr(parameter: Pointer, out: Pointer);
    ncclParamGetParameter(key: Pointer, out: Pointer, length: Pointer);
    ncclParamGetAllParameterKeys(out: Pointer, length: Pointer);

    ncclGetLsaDevicePointer(window: Pointer, offset: usize, rank: c_int, out: Pointer);
    ncclGetPeerDevicePointer(window: Pointer, offset: usize, peer: c_int, out: Pointer);
    ncclGetLsaMultimemDevicePointer(window: Pointer, offset: usize, out: Pointer);
    ncclGetMultimemDevicePointer(window: Pointer, offset: usize, multimem: Pointer, out: Pointer);
    ncclGetMultimemDeviceLeInfo(window: Pointer, offset: usize, id: Pointer, out: Pointer);
    ncclGetPeerDeviceLeInfo(window: Pointer, offset: usize, peer: c_int, id: Pointer, out: Pointer);
    ncclGetCftDeviceLeInfo(window: Pointer, offset: usize, peer: c_int, team: Team, id: Pointer, out: Pointer);
    ncclLsaBarrierCreateRequirement(team: Team, count: c_int, out: Pointer, requirements: Pointer);
    ncclCftBarrierCreateRequirement(team: Team, count: c_int, out: Pointer, requirements: Pointer);
    ncclLLA2ACreateRequirement(blocks: c_int, slots: c_int, out: Pointer, requirements: Pointer);
    ncclGinOutboxCreateRequirement(blocks: c_int, size: c_int, out: Pointer, requirements: Pointer);
    ncclGinInboxA2ACreateRequirement(team: Team, blocks: c_int, size: c_int, out: Pointer, requirements: Pointer);
}

fn nvidias_handle(handle: Handle) -> Option<Handle> {
    match *Communicator::of(handle).ok()?.server().ok()? {
        Server::Nvidia(theirs) => Some(theirs),
        Server::Gpuferry(_) => None,
    }
}

/// Each has no code to refuse with, so where NVIDIA's library cannot answer it gives the value after `else`.
macro_rules! without_a_code {
    ($($name:ident($($argument:ident: $type:ty),*) $(with $handle:ident)? -> $result:ty, else $nothing:expr;)*) => {$(
        with_its_twin! {
            fn $name($($argument: $type),*) -> $result {
                let ask = || {
                    $(let $handle = nvidias_handle($handle)?;)?
                    Some(nvidia::function!($name($($type),*) -> $result).ok()?($($argument),*))
                };
                ask().unwrap_or($nothing)
            }
        }
    )*};
}

without_a_code! {
    ncclResetDebugInit() -> (), else ();
    ncclResetDebugInitInternal() -> (), else ();
    ncclParamDumpAll() -> (), else ();
    ncclLLA2ACalcSlots(elements: c_int, bytes: c_int) -> c_int, else 0;
    ncclTeamWorld(comm: Handle) with comm -> Team, else Team::default();
    ncclTeamLsa(comm: Handle) with comm -> Team, else Team::default();
    ncclTeamRail(comm: Handle) with comm -> Team, else Team::default();
    ncclTeamCft(comm: Handle, mode: c_int) with comm -> Team, else Team::default();
    ncclTeamCftMultimem(comm: Handle) with comm -> Team, else Team::default();
    ncclTeamRankToWorld(comm: Handle, team: Team, rank: c_int) with comm -> c_int, else -1;
    ncclTeamRankToLsa(comm: Handle, team: Team, rank: c_int) with comm -> c_int, else -1;
}
