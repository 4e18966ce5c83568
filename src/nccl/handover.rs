//! Which library serves a set of ranks, and the way to NVIDIA's.

use std::ffi::c_void;
use std::sync::OnceLock;

use crate::api::{Ferry, Ticket, check_rank};
use crate::driver::nccl_library;
use crate::error::{Error, Result};
use crate::peers::decide_on_handover;

/// When [`choose_library`] hands ranks over to NVIDIA's library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handover {
    /// If they are on several hosts, or are more than 16.
    IfNeeded,
    /// Also if an NVSwitch joins them, every one of them allows it, and all have that library.
    IfFaster,
}

/// The answer of [`choose_library`].
#[derive(Clone, Debug)]
pub enum Library {
    /// The ranks are to [join a group](Ferry::join_group) with this ticket.
    Gpuferry(Ticket),
    /// Every rank is to give this `ncclUniqueId` to NVIDIA's library.
    Nvidia([u8; 128]),
}

/// Meets the other holders of `ticket`, and gives all of them the same answer, with its reason. The arguments are those
/// of [`Ferry::join_group`], and it waits and can be cancelled as that does. It creates no context.
///
/// ```
/// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
/// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
/// use gpuferry::nccl::{Handover, Library, choose_library};
///
/// let (library, reason) = choose_library(&ferry, &ferry.ticket()?, (0, 1, 0), Handover::IfFaster)?;
/// let Library::Gpuferry(ticket) = library else { panic!("{reason}") };
/// let group = ferry.join_group(&ticket, 0, 1, 0)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// As [`Ferry::join_group`], and [`Error::Unavailable`] if the ranks need NVIDIA's library and lack it.
pub fn choose_library(
    ferry: &Ferry,
    ticket: &Ticket,
    (rank, size, gpu): (usize, usize, usize),
    handover: Handover,
) -> Result<(Library, String)> {
    check_rank(rank, size)?;
    let (place, prefers_the_faster) = ((rank, size, gpu), handover == Handover::IfFaster);
    let (id, reason) = decide_on_handover(&ferry.engine, &ticket.0, place, prefers_the_faster)?;
    let ours = || Library::Gpuferry(Ticket(ticket.0.after_a_meeting()));
    Ok((id.map_or_else(ours, Library::Nvidia), reason))
}

/// The address of a function of NVIDIA's NCCL, which stays loaded. It is never one of `libgpuferry_nccl.so`.
///
/// ```
/// assert!(gpuferry::nccl::nvidia_function("ncclMakeCoffee").is_err());
/// ```
///
/// # Errors
/// [`Error::Unavailable`] if that library is missing, or has no such function.
pub fn nvidia_function(name: &str) -> Result<*const c_void> {
    static LIBRARY: OnceLock<Result<libloading::Library, String>> = OnceLock::new();
    let library = LIBRARY.get_or_init(nccl_library::open).as_ref();
    // SAFETY: only the address is taken.
    let found = unsafe { library.map_err(Error::unavailable)?.get(name) };
    found.map(|address| *address).map_err(|_| {
        Error::unavailable(format!(
            "NVIDIA's NCCL has no {name}; install a newer release"
        ))
    })
}
