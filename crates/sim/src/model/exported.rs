//! Device memory that other processes can import. Its bytes are in a file that each of them maps.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use uuid::Uuid;

/// The file ends with this, and then the UUID of the GPU that holds the memory.
const MAGIC: &[u8; 16] = b"simulated memory";
const TRAILER_BYTES: u64 = 32;

pub(crate) struct ExportedBytes {
    file: File,
    address: usize,
    pub len: u64,
    pub gpu: Uuid,
}

impl ExportedBytes {
    pub fn new(len: u64, gpu: Uuid) -> io::Result<Self> {
        let file = File::from(memfd_create("gpuferry-sim", MemfdFlags::CLOEXEC)?);
        file.write_all_at(&[*MAGIC, gpu.into_bytes()].concat(), len)?;
        Self::map(file, len, gpu)
    }

    pub fn import(descriptor: BorrowedFd) -> io::Result<Self> {
        let file = File::from(descriptor.try_clone_to_owned()?);
        let len = file.metadata()?.len().saturating_sub(TRAILER_BYTES);
        let (mut magic, mut gpu) = ([0; 16], [0; 16]);
        file.read_exact_at(&mut magic, len)?;
        file.read_exact_at(&mut gpu, len + 16)?;
        if magic != *MAGIC {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Self::map(file, len, Uuid::from_bytes(gpu))
    }

    fn map(file: File, len: u64, gpu: Uuid) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the system chooses the address, so nothing is replaced.
        let start = unsafe {
            mmap(
                std::ptr::null_mut(),
                len as usize,
                access,
                MapFlags::SHARED,
                &file,
                0,
            )
        }?;
        Ok(Self {
            file,
            address: start.expose_provenance(),
            len,
            gpu,
        })
    }

    pub fn export(&self) -> io::Result<OwnedFd> {
        Ok(self.file.try_clone()?.into())
    }

    /// Where its bytes are in this process.
    pub fn host_address(&self) -> u64 {
        self.address as u64
    }
}

impl Drop for ExportedBytes {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its allocation is gone.
        _ = unsafe {
            munmap(
                std::ptr::with_exposed_provenance_mut(self.address),
                self.len as usize,
            )
        };
    }
}
