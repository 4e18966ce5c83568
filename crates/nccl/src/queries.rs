//! What a caller can ask of the library, and of a communicator.

use std::ffi::c_int;

use crate::communicator::{Communicator, Handle, Server};
use crate::export::{exports, exports_of_a_communicator, place};
use crate::failure::{Failure, SUCCESS};
use crate::{failure, nvidia};

/// 2.28.9, the first series with every collective that this library answers.
const VERSION: c_int = 22_809;

exports! {
    fn ncclGetVersion(out: *mut c_int) { place(out).map(|out| *out = VERSION) }

    fn ncclCommGetAsyncError(comm: Handle, out: *mut c_int) {
        let (communicator, code) = (Communicator::of(comm)?, place(out)?);
        let state = match communicator.formed.get() {
            None => Failure::unless_success(failure::IN_PROGRESS),
            Some(Err(failure)) => Err(failure.clone()),
            Some(Ok(Server::Gpuferry(rank))) => rank.watchdog.check().map_err(Failure::from),
            Some(&Ok(Server::Nvidia(comm))) => {
                let out: *mut c_int = code;
                nvidia::forward!(ncclCommGetAsyncError(comm: Handle, out: *mut c_int))?;
                Failure::unless_success(*code)
            }
        };
        let state = state.inspect_err(|failure| failure.report("ncclCommGetAsyncError"));
        *code = state.map_or_else(|failure| failure.code, |()| SUCCESS);
        Ok(())
    }
}

exports_of_a_communicator! {
    fn ncclCommCount(comm: Handle, out: *mut c_int) with comm => rank, {
        place(out).map(|out| *out = rank.size as c_int)
    }

    fn ncclCommUserRank(comm: Handle, out: *mut c_int) with comm => rank, {
        place(out).map(|out| *out = rank.rank as c_int)
    }

    fn ncclCommCuDevice(comm: Handle, out: *mut c_int) with comm => rank, {
        place(out).map(|out| *out = rank.gpu as c_int)
    }
}
