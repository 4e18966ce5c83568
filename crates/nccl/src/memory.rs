//! NCCL's allocator, and the registering of buffers.

use crate::communicator::Handle;
use crate::export::{exports, exports_of_a_communicator, place};
use crate::failure::Result;
use crate::{cuda, nvidia};

/// NVIDIA's windows take only memory from its own allocator, and gpuferry takes any.
fn is_left_to_nvidia() -> bool {
    nvidia::function!(ncclMemAlloc(*mut u64, usize)).is_ok()
}

fn ensure_a_context() -> Result {
    cuda::current_gpu()?.map_or_else(|| cuda::set_gpu(0), |_| Ok(()))
}

exports! {
    fn ncclMemAlloc(out: *mut u64, bytes: usize) {
        *place(out)? = 0;
        if bytes == 0 {
            return Ok(());
        } else if is_left_to_nvidia() {
            return nvidia::forward!(ncclMemAlloc(out: *mut u64, bytes: usize));
        }
        ensure_a_context()?;
        *out = cuda::allocate(bytes)?;
        Ok(())
    }

    fn ncclMemFree(address: u64) {
        if address == 0 {
            return Ok(());
        } else if is_left_to_nvidia() {
            return nvidia::forward!(ncclMemFree(address: u64));
        }
        ensure_a_context()?;
        cuda::free(address)
    }
}

// Registering is a hint that lets peers reach a buffer directly. gpuferry's peers never do, so it has nothing to keep.
exports_of_a_communicator! {
    fn ncclCommRegister(comm: Handle, address: u64, bytes: usize, out: *mut u64) with comm => _, {
        place(out).map(|out| *out = address)
    }

    fn ncclCommDeregister(comm: Handle, registration: u64) with comm => _, { Ok(()) }
}
