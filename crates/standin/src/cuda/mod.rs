//! libcuda. Handles and device addresses are all 64-bit numbers here.

mod contexts;
mod copies;
mod devices;
mod errors;
mod graphs;
mod lookup;
mod memory;
mod modules;
mod pointers;
mod streams;
mod virtual_memory;

use std::ffi::c_int;

use gpuferry_sim::raw::Status;

use crate::export::does_nothing;

const INVALID_VALUE: i32 = 1;
const NOT_SUPPORTED: i32 = 801;

const LOCATION_DEVICE: c_int = 1;
const ACCESS_NONE: c_int = 0;
const ACCESS_READ: c_int = 1;
const ACCESS_READ_WRITE: c_int = 3;

fn require(condition: bool) -> Status {
    if condition {
        Ok(())
    } else {
        Err(INVALID_VALUE)
    }
}

/// Skips a call that queues or queries work while the stand-in is to do nothing.
fn work(queue: impl FnOnce() -> Status) -> Status {
    if does_nothing() { Ok(()) } else { queue() }
}

/// `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Location {
    kind: c_int,
    id: c_int,
}

impl Location {
    /// Only GPUs are modelled as locations.
    fn ordinal(self) -> Status<usize> {
        require(self.kind > 0)?;
        if self.kind == LOCATION_DEVICE {
            Ok(self.id as usize)
        } else {
            Err(NOT_SUPPORTED)
        }
    }
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Access {
    location: Location,
    flags: c_int,
}

impl Access {
    /// Access for reading alone is not modelled.
    fn is_granted(&self) -> Status<bool> {
        match self.flags {
            ACCESS_NONE => Ok(false),
            ACCESS_READ_WRITE => Ok(true),
            ACCESS_READ => Err(NOT_SUPPORTED),
            _ => Err(INVALID_VALUE),
        }
    }
}

fn access_flags(granted: bool) -> c_int {
    if granted {
        ACCESS_READ_WRITE
    } else {
        ACCESS_NONE
    }
}
