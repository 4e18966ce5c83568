//! Host memory that several processes map. It has no name, so it is outside the limit on `/dev/shm`,
//! is reached only by a descriptor, and goes away with its last user.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::affinity::{SMALLEST_PAGE, prefer_node};

/// The start of a mapping that is kept for a futex, apart from its other words.
const FUTEX_BYTES: usize = 64;

/// Zeroed, and sealed at this size.
pub(crate) fn create(bytes: usize) -> io::Result<OwnedFd> {
    let file = fs::memfd_create("gpuferry", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, bytes as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

pub(crate) struct SharedMemory {
    address: usize,
    bytes: usize,
}

impl SharedMemory {
    /// Refuses a file that is shorter, or could become so: touching what was cut off would be fatal.
    pub fn map(file: BorrowedFd, bytes: usize) -> io::Result<Self> {
        let is_sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        if !is_sealed || fs::fstat(file)?.st_size as u64 != bytes as u64 || bytes < FUTEX_BYTES {
            return Err(io::Error::other(
                "the memory is not sealed at the agreed size",
            ));
        }
        // SAFETY: the system chooses the address, so nothing is replaced.
        unsafe {
            let start = mm::mmap(
                std::ptr::null_mut(),
                bytes,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::SHARED,
                file,
                0,
            )?;
            // A forked child would keep the memory from going away.
            _ = mm::madvise(start, bytes, Advice::LinuxDontFork);
            Ok(Self {
                address: start.expose_provenance(),
                bytes,
            })
        }
    }

    fn at<T>(&self, offset: usize) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address + offset)
    }

    pub fn address(&self) -> u64 {
        self.address as u64
    }

    /// Gives it the pages that it lacks: on `node` where the system allows, or else on this thread's.
    pub fn populate(&self, node: Option<u32>) {
        if let Some(node) = node {
            prefer_node(self.at(0), self.bytes, node);
        }
        for offset in (0..self.bytes).step_by(SMALLEST_PAGE) {
            // SAFETY: the byte is mapped. Reading is enough to make a shared page.
            unsafe { self.at::<u8>(offset).read_volatile() };
        }
    }

    pub fn futex(&self) -> &AtomicU32 {
        // SAFETY: the word is mapped and aligned, and any process may change an atomic.
        unsafe { &*self.at(0) }
    }

    /// All that comes after the futex.
    pub fn words(&self) -> &[AtomicU64] {
        let count = (self.bytes - FUTEX_BYTES) / size_of::<u64>();
        // SAFETY: as for the futex.
        unsafe { std::slice::from_raw_parts(self.at(FUTEX_BYTES), count) }
    }

    /// The size that has room for a futex and so many words.
    pub fn bytes_for_words(count: usize) -> usize {
        FUTEX_BYTES + count * size_of::<u64>()
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it any more.
        _ = unsafe { mm::munmap(self.at(0), self.bytes) };
    }
}
