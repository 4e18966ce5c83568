//! Stream capture, and the graphs that it builds. A graph's nodes cannot be listed or changed.

use std::ffi::{c_int, c_uint, c_void};

use gpuferry_sim::raw::{CaptureFacts, Status};

use super::streams::write_if_wanted;
use super::{INVALID_VALUE, NOT_SUPPORTED, require, work};
use crate::export::{does_nothing, driver, exports};

const STATUS_NONE: c_int = 0;
const STATUS_ACTIVE: c_int = 1;
const STATUS_INVALIDATED: c_int = 2;
const USER_OBJECT_NO_DESTRUCTOR_SYNC: c_uint = 1;
const USER_OBJECT_MOVE: c_uint = 1;

fn facts(stream: u64) -> Status<Option<CaptureFacts>> {
    if does_nothing() {
        Ok(None)
    } else {
        driver().capture_facts(stream)
    }
}

fn status(facts: Option<CaptureFacts>) -> c_int {
    match facts {
        None => STATUS_NONE,
        Some(facts) if facts.is_broken => STATUS_INVALIDATED,
        Some(_) => STATUS_ACTIVE,
    }
}

/// # Safety
/// `out` may be written, and the others are null or may be.
unsafe fn write_info(
    stream: u64,
    out: *mut c_int,
    id: *mut u64,
    graph: *mut u64,
    wants_nodes: bool,
) -> Status {
    let facts = facts(stream)?;
    if facts.is_some() && wants_nodes {
        return Err(NOT_SUPPORTED);
    }
    // SAFETY: as the caller promises.
    unsafe {
        *out = status(facts);
        if let Some(facts) = facts {
            write_if_wanted(id, facts.graph);
            write_if_wanted(graph, facts.graph);
        }
    }
    Ok(())
}

exports! {
    fn cuThreadExchangeStreamCaptureMode(mode: *mut c_int) {
        let new = (*mode).try_into()?;
        if !does_nothing() {
            *mode = driver().exchange_capture_mode(new)? as c_int
        }
    }
    fn cuStreamBeginCapture_v2(stream: u64, mode: c_int) { driver().begin_capture(stream, mode.try_into()?)? }
    fn cuStreamEndCapture(stream: u64, graph: *mut u64) {
        *graph = 0;
        *graph = driver().end_capture(stream)?
    }
    fn cuStreamIsCapturing(stream: u64, out: *mut c_int) { *out = status(facts(stream)?) }
    fn cuStreamGetCaptureInfo_v2(stream: u64, out: *mut c_int, id: *mut u64, graph: *mut u64, nodes: *mut c_void, count: *mut usize) {
        write_info(stream, out, id, graph, !nodes.is_null() || !count.is_null())?
    }
    fn cuStreamGetCaptureInfo_v3(stream: u64, out: *mut c_int, id: *mut u64, graph: *mut u64, nodes: *mut c_void, _edges: *mut c_void, count: *mut usize) {
        write_info(stream, out, id, graph, !nodes.is_null() || !count.is_null())?
    }

    fn cuGraphDestroy(graph: u64) { driver().destroy_graph(graph)? }
    // No flag changes what a captured copy does.
    fn cuGraphInstantiateWithFlags(out: *mut u64, graph: u64, _flags: u64) { *out = driver().instantiate_graph(graph)? }
    fn cuGraphUpload(executable: u64, stream: u64) { driver().upload_graph(executable, stream)? }
    fn cuGraphLaunch(executable: u64, stream: u64) { work(|| driver().launch_graph(executable, stream))? }
    fn cuGraphExecDestroy(executable: u64) { driver().destroy_executable(executable)? }

    fn cuUserObjectCreate(out: *mut u64, data: usize, destructor: Option<unsafe extern "C" fn(usize)>, references: c_uint, flags: c_uint) {
        require(references > 0 && flags == USER_OBJECT_NO_DESTRUCTOR_SYNC)?;
        let destructor = destructor.ok_or(INVALID_VALUE)?;
        *out = driver().create_user_object(Box::new(move || destructor(data)), references)?
    }
    fn cuUserObjectRelease(object: u64, references: c_uint) { driver().release_user_object(object, references)? }
    fn cuGraphRetainUserObject(graph: u64, object: u64, references: c_uint, flags: c_uint) {
        require(references > 0 && flags <= USER_OBJECT_MOVE)?;
        driver().retain_user_object(graph, object, if flags == USER_OBJECT_MOVE { references } else { 0 })?
    }
}
