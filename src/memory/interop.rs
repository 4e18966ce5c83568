//! Memory that is somebody else's: cudarc's slices, and raw pointers.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut,
    DeviceSlice, SyncOnDrop,
};

use super::region::sealed;
use super::{Allocation, CallerStream, Lender, Region};
use crate::driver::{PointerFacts, StreamHandle};
use crate::error::{Error, Result};
use crate::plan::request::{End, Memory};
use crate::runtime::{Context, Remains, Runtime};

/// Our hold on the same context as cudarc's.
pub(super) fn shared_context<'a>(
    runtime: &'a Runtime,
    theirs: &CudaContext,
) -> Result<&'a Arc<Context>> {
    let ours = (!runtime.driver.system().is_simulated())
        .then(|| runtime.context(theirs.ordinal()))
        .transpose()?;
    ours.filter(|ours| ours.handle.0 == theirs.cu_ctx() as u64)
        .ok_or(Error::WrongInstance { what: "a cudarc context" })
}

/// The per-thread handle means another stream on each thread, and memory can be used or dropped on
/// any of them. The legacy stream is ordered with them all.
pub(super) fn fenced_through(stream: u64) -> StreamHandle {
    if stream <= StreamHandle::PER_THREAD.0 { StreamHandle::LEGACY } else { StreamHandle(stream) }
}

fn memory_of(facts: &PointerFacts) -> Memory {
    facts.pool.map_or(if facts.plain { Memory::Plain } else { Memory::Other }, |pool| {
        Memory::Pool(pool.0)
    })
}

impl<'a> Lender<'a> {
    /// `take` must get cudarc's guard on the slice's own stream, which then waits for the slice's
    /// users on other streams. On any other context's stream the guard's record would fail.
    fn cudarc(
        &self,
        stream: &CudaStream,
        bytes: usize,
        take: impl FnOnce() -> (u64, SyncOnDrop<'a>),
    ) -> Result<Region<'a>> {
        let context = shared_context(self.runtime, stream.context())?;
        let home = fenced_through(stream.cu_stream() as u64);
        context.check_not_capturing(&self.binding, home)?;
        // cudarc switches to the context that is current already, if at all.
        let (address, guard) = take();
        self.met_cudarc.set(true);
        let facts = (bytes > 0)
            .then(|| {
                context.call(&self.binding, "looking up a pointer", |driver| {
                    driver.pointer_facts(address)
                })
            })
            .transpose()?;
        let end = End::Gpu(context.gpu, facts.flatten().as_ref().map_or(Memory::Other, memory_of));
        Ok(Region {
            address,
            bytes,
            end,
            allocation: None,
            home: Some((context, home)),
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

            fn lend<'a>(&'a self, lender: &Lender<'a>) -> Result<Region<'a>> {
                let stream = DeviceSlice::stream(self);
                lender.cudarc(stream, DeviceSlice::num_bytes(self), || self.device_ptr(stream))
            }
        }
    )*};
}
readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);

macro_rules! writable {
    ($($slice:ty),*) => {$(
        impl<T: Pod> sealed::Destination<T> for $slice {
            fn lend_mut<'a>(&'a mut self, lender: &Lender<'a>) -> Result<Region<'a>> {
                // SAFETY: the slice holds an `Arc` of its stream, and nothing can replace that
                // while the slice is borrowed for 'a.
                let stream: &'a CudaStream = unsafe { &*Arc::as_ptr(DeviceSlice::stream(self)) };
                lender.cudarc(stream, DeviceSlice::num_bytes(self), || self.device_ptr_mut(stream))
            }
        }
    )*};
}
writable!(CudaSlice<T>, CudaViewMut<'_, T>);

impl Allocation {
    /// Checks what can be checked of a foreign pointer.
    pub(crate) fn adopt(
        lender: &Lender,
        gpu: usize,
        address: u64,
        bytes: usize,
        stream: Option<u64>,
        keep_alive: Box<dyn Send>,
    ) -> Result<Self> {
        let context = lender.runtime.context(gpu)?;
        let facts = context.call(&lender.binding, "looking up a pointer", |driver| {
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
        let mut allocation = Self::new(
            lender.runtime,
            context,
            address,
            bytes,
            End::Gpu(gpu, memory),
            Some(Remains::Foreign(keep_alive)),
        );
        allocation.home = stream.map(|stream| CallerStream::raw(context, fenced_through(stream)));
        Ok(allocation)
    }
}
