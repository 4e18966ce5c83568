//! Memory that is somebody else's: cudarc's slices, and raw pointers.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut,
    DeviceSlice, SyncOnDrop,
};

use super::region::{Borrower, Region, sealed};
use crate::device::Device;
use crate::driver::{PointerFacts, StreamHandle};
use crate::error::{Error, Result};
use crate::lifetime::{Allocation, Runtime};
use crate::plan::request::{End, Memory};

/// Our hold on the same context as cudarc's. A simulated machine's contexts are never cudarc's.
pub(super) fn shared_device<'a>(
    runtime: &'a Runtime,
    theirs: &CudaContext,
) -> Result<&'a Arc<Device>> {
    if theirs.ordinal() < runtime.count() {
        let ours = runtime.device(theirs.ordinal())?;
        if ours.handle.0 == theirs.cu_ctx() as u64 && !runtime.driver.system().is_simulated() {
            return Ok(ours);
        }
    }
    Err(Error::WrongInstance {
        what: "a cudarc context",
    })
}

/// The per-thread handle means another stream on each thread, and memory can be used or dropped on
/// any of them. The legacy stream is ordered with them all.
pub(crate) fn fenced_through(stream: u64) -> StreamHandle {
    if stream <= StreamHandle::PER_THREAD.0 {
        StreamHandle::LEGACY
    } else {
        StreamHandle(stream)
    }
}

fn memory_of(facts: &PointerFacts) -> Memory {
    match facts.pool {
        Some(pool) => Memory::Pool(pool.0),
        None if facts.plain => Memory::Plain,
        None => Memory::Other,
    }
}

impl<'a> Borrower<'a> {
    /// A graph does not keep cudarc's slices alive. Whoever turns event tracking off, which is
    /// `unsafe`, answers for that. The events would also break a capture of the slice's own stream.
    pub(crate) fn check_slices_may_be_captured(&self) -> Result<()> {
        match self.gpu_with_event_tracking.get() {
            None => Ok(()),
            Some(gpu) => Err(Error::capturing(
                gpu,
                "cudarc's events cannot follow a slice into one; call `disable_event_tracking` on the context of each slice before allocating",
            )),
        }
    }

    /// `take` must get cudarc's guard on the slice's own stream, which then waits for the slice's
    /// users on other streams. On any other context's stream the guard's record would fail.
    fn cudarc(
        &self,
        stream: &CudaStream,
        bytes: usize,
        take: impl FnOnce() -> (u64, SyncOnDrop<'a>),
    ) -> Result<Region<'a>> {
        let device = shared_device(self.runtime, stream.context())?;
        let owners_stream = fenced_through(stream.cu_stream() as u64);
        if stream.context().is_event_tracking() {
            self.gpu_with_event_tracking.set(Some(device.gpu));
        }
        if self.check_stream(device, owners_stream)? {
            self.check_slices_may_be_captured()?;
        }
        // cudarc switches to the context that is current already, if at all.
        let (address, guard) = take();
        self.scope.always_restore();
        let mut memory = Memory::Other;
        if bytes > 0
            && let Some(facts) = device.call(&self.scope, "looking up a pointer", |driver| {
                driver.pointer_facts(address)
            })?
        {
            memory = memory_of(&facts);
        }
        Ok(Region {
            address,
            bytes,
            end: End::Gpu(device.gpu, memory),
            allocation: None,
            owners_stream: Some((device, owners_stream)),
            _guard: Some(guard),
        })
    }
}

macro_rules! readable {
    ($($slice:ty),*) => {$(
        impl<T: Pod> sealed::Source<T> for $slice {
            fn element_count(&self, _: sealed::Within) -> usize {
                DeviceSlice::len(self)
            }

            fn lend<'a>(&'a self, borrower: &Borrower<'a>) -> Result<Region<'a>> {
                let stream = DeviceSlice::stream(self);
                borrower.cudarc(stream, DeviceSlice::num_bytes(self), || self.device_ptr(stream))
            }
        }
    )*};
}
readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);

macro_rules! writable {
    ($($slice:ty),*) => {$(
        impl<T: Pod> sealed::Destination<T> for $slice {
            fn lend_mut<'a>(&'a mut self, borrower: &Borrower<'a>) -> Result<Region<'a>> {
                // SAFETY: the slice holds an `Arc` of its stream, and nothing can replace that
                // while the slice is borrowed for 'a.
                let stream: &'a CudaStream = unsafe { &*Arc::as_ptr(DeviceSlice::stream(self)) };
                borrower.cudarc(stream, DeviceSlice::num_bytes(self), || self.device_ptr_mut(stream))
            }
        }
    )*};
}
writable!(CudaSlice<T>, CudaViewMut<'_, T>);

impl Allocation {
    /// Checks what can be checked of a foreign pointer.
    pub(crate) fn adopt(
        borrower: &Borrower,
        gpu: usize,
        address: u64,
        bytes: usize,
        stream: Option<u64>,
        keep_alive: Box<dyn Send>,
    ) -> Result<Self> {
        let device = borrower.runtime.device(gpu)?;
        let facts = device.call(&borrower.scope, "looking up a pointer", |driver| {
            driver.pointer_facts(address)
        })?;
        let fits = |facts: &PointerFacts| {
            address
                .checked_add(bytes as u64)
                .is_some_and(|last| facts.end.is_none_or(|end| last <= end))
        };
        let memory = match facts {
            _ if bytes == 0 => Memory::Plain,
            // Memory that was mapped by hand may span several of the driver's ranges.
            Some(facts)
                if facts.ordinal == gpu && (fits(&facts) || memory_of(&facts) == Memory::Other) =>
            {
                memory_of(&facts)
            }
            _ => {
                return Err(Error::invalid(format!(
                    "{bytes} bytes at {address:#x} are not one allocation of GPU {gpu}; check the pointer, the length and the ordinal"
                )));
            }
        };
        let mut allocation = Self::borrowed(
            borrower.runtime,
            device,
            address,
            bytes,
            End::Gpu(gpu, memory),
        );
        allocation.owners_stream = stream.map(fenced_through);
        Ok(allocation.keeping_alive(keep_alive))
    }

    /// The same for host memory that somebody else has pinned.
    pub(crate) fn adopt_pinned(
        borrower: &Borrower,
        gpu: usize,
        address: u64,
        bytes: usize,
        keep_alive: Box<dyn Send>,
    ) -> Result<Self> {
        let device = borrower.runtime.device(gpu)?;
        let is_pinned = |address| {
            device.call(&borrower.scope, "looking up a pointer", |driver| {
                driver.is_pinned(address)
            })
        };
        if bytes > 0
            && !(is_pinned(address)? && is_pinned(address.saturating_add(bytes as u64 - 1))?)
        {
            return Err(Error::invalid(format!(
                "{bytes} bytes at {address:#x} are not pinned host memory; check the pointer and the length, or pin them with `pin_raw`"
            )));
        }
        Ok(
            Self::borrowed(borrower.runtime, device, address, bytes, End::Pinned(None))
                .keeping_alive(keep_alive),
        )
    }
}
