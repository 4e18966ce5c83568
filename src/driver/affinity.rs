//! The cores that a thread may run on, and the NUMA node that memory lands on.

use std::ffi::c_ulong;
use std::io;

/// Room for 65,536 cores. `cpu_set_t` has 1024, and a kernel with more refuses it.
type Mask = [c_ulong; (1 << 16) / c_ulong::BITS as usize];
const EMPTY: Mask = [0; size_of::<Mask>() / size_of::<c_ulong>()];

fn word_and_bit(cpu: u32) -> (usize, c_ulong) {
    ((cpu / c_ulong::BITS) as usize, 1 << (cpu % c_ulong::BITS))
}

/// The cores, or the nodes, that a mask has.
pub(super) fn set_bits(mask: &[c_ulong]) -> Vec<u32> {
    let is_set = |&number: &u32| {
        let (word, bit) = word_and_bit(number);
        mask[word] & bit != 0
    };
    (0..mask.len() as u32 * c_ulong::BITS)
        .filter(is_set)
        .collect()
}

/// The main thread's, so that every thread gets the same answer.
pub(super) fn allowed() -> io::Result<Vec<u32>> {
    let (mut mask, process) = (EMPTY, std::process::id() as libc::pid_t);
    // SAFETY: the call writes at most the size that it is given, which is that of `mask`.
    if unsafe { libc::sched_getaffinity(process, size_of::<Mask>(), mask.as_mut_ptr().cast()) } != 0
    {
        return Err(io::Error::last_os_error());
    }
    Ok(set_bits(&mask))
}

pub(crate) fn bind_this_thread(cpus: &[u32]) -> io::Result<()> {
    let mut mask = EMPTY;
    for (word, bit) in cpus.iter().copied().map(word_and_bit) {
        *mask.get_mut(word).ok_or(io::ErrorKind::InvalidInput)? |= bit;
    }
    // SAFETY: the call reads at most the size that it is given, which is that of `mask`.
    match unsafe { libc::sched_setaffinity(0, size_of::<Mask>(), mask.as_ptr().cast()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub(crate) const SMALLEST_PAGE: usize = 4096;

/// Asks for a mapping's new pages to be on `node`. Docker forbids that by default, and they then
/// land where they are first touched.
pub(super) fn prefer_node(start: *mut std::ffi::c_void, bytes: usize, node: u32) {
    const BITS: usize = libc::c_ulong::BITS as usize;
    let mut nodes: Vec<libc::c_ulong> = vec![0; node as usize / BITS + 1];
    nodes[node as usize / BITS] = 1 << (node as usize % BITS);
    // SAFETY: it changes no byte of the range, and the mask has as many bits as it is told (it wants
    // one more than it reads).
    let outcome = unsafe {
        libc::syscall(
            libc::SYS_mbind,
            start,
            bytes,
            libc::MPOL_PREFERRED,
            nodes.as_ptr(),
            nodes.len() * BITS + 1,
            0,
        )
    };
    if outcome != 0 {
        tracing::debug!(node, error = %std::io::Error::last_os_error(), "mbind was refused");
    }
}
