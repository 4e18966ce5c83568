//! Making and filling buffers.

use std::ffi::c_void;

use bytemuck::Pod;

use super::{Ferry, Receipt};
use crate::error::{Error, Result};
use crate::exec::host::Host;
use crate::exec::{Gates, Job};
use crate::memory::{Allocation, Destination, DeviceBuffer, Layout, Lender, PinnedBuffer, Region};
use crate::plan::Route;
use crate::runtime::{Fence, Queue};

/// What the driver aligns device memory to. Pinned memory is aligned to more.
const ALIGNMENT: usize = 256;
/// How much of a fill that the driver cannot do is uploaded, before it is doubled on the GPU.
const FILL_SEED_BYTES: usize = 64 << 10;

fn bytes_of<T>(len: usize) -> Result<usize> {
    if align_of::<T>() > ALIGNMENT {
        return Err(Error::invalid(format!(
            "elements aligned to {} bytes are not supported; align them to {ALIGNMENT} or less",
            align_of::<T>()
        )));
    }
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| isize::try_from(bytes).is_ok());
    bytes.ok_or_else(|| {
        Error::invalid(format!(
            "{len} elements of {} bytes are more than any memory holds; ask for fewer",
            size_of::<T>()
        ))
    })
}

impl Ferry {
    /// `len` zeroed elements on `gpu`.
    ///
    /// # Errors
    /// [`Error::UnknownGpu`], [`Error::OutOfMemory`], or a failure of the driver.
    pub fn alloc<T: Pod>(&self, gpu: usize, len: usize) -> Result<DeviceBuffer<T>> {
        let (lender, bytes) = (self.lender(), bytes_of::<T>(len)?);
        let allocation = self.freeing_first_if_need_be(|| {
            Allocation::device(lender.runtime, &lender.binding, gpu, bytes)
        })?;
        self.fill_with_word(&lender, &Region::of(&allocation), [0; 4], &[])?;
        Ok(DeviceBuffer::new(allocation, len))
    }

    /// `len` zeroed elements of pinned host memory, on the NUMA node nearest to `gpu`. Any GPU can
    /// copy to and from it.
    ///
    /// # Errors
    /// [`Error::UnknownGpu`], [`Error::OutOfPinnedMemory`], or a failure of the driver.
    pub fn alloc_pinned<T: Pod>(&self, gpu: usize, len: usize) -> Result<PinnedBuffer<T>> {
        let (lender, bytes, node) =
            (self.lender(), bytes_of::<T>(len)?, self.topology().gpu(gpu)?.numa_node());
        let allocation = self.freeing_first_if_need_be(|| {
            Allocation::pinned(lender.runtime, &lender.binding, gpu, node, bytes)
        })?;
        Ok(PinnedBuffer::new(allocation, len))
    }

    /// The memory that is lacking may be that of dropped buffers, waiting for a quiet moment.
    fn freeing_first_if_need_be(
        &self,
        allocate: impl Fn() -> Result<Allocation>,
    ) -> Result<Allocation> {
        match allocate() {
            Err(error @ (Error::OutOfMemory { .. } | Error::OutOfPinnedMemory { .. })) => {
                self.synchronize().map_err(|_| error).and_then(|()| allocate())
            }
            outcome => outcome,
        }
    }

    /// Takes device memory that somebody else allocated, without copying it: `len` elements at
    /// `pointer`, on `gpu`. `keep_alive` is dropped, on any thread, once the buffer has been dropped
    /// and every copy that uses it is over.
    ///
    /// If the owner uses the memory on a `stream` (a `CUstream`), copies are ordered with it as they are with a
    /// cudarc slice's.
    ///
    /// # Safety
    /// - The memory and the stream belong to `gpu`'s primary context, and stay valid until
    ///   `keep_alive` is dropped.
    /// - While a copy reads some of its bytes nothing else writes them, and while a copy writes
    ///   some nothing else reads or writes them, unless ordered through `stream`, a named stream or
    ///   a receipt. Two buffers over the same memory are not ordered with each other.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the driver says that it is not that GPU's memory, or is shorter.
    pub unsafe fn adopt<T: Pod>(
        &self,
        gpu: usize,
        pointer: u64,
        len: usize,
        stream: Option<*mut c_void>,
        keep_alive: impl Send + 'static,
    ) -> Result<DeviceBuffer<T>> {
        let allocation = Allocation::adopt(
            &self.lender(),
            gpu,
            pointer,
            bytes_of::<T>(len)?,
            stream.map(|stream| stream as u64),
            Box::new(keep_alive),
        )?;
        Ok(DeviceBuffer::new(allocation, len))
    }

    /// Sets every element of device memory to `value`, ordered as [`Ferry::copy`] is. It blocks
    /// only if `value` is not one byte repeated, or four at an aligned address.
    ///
    /// # Errors
    /// [`Error::Invalid`] for pinned memory, which is filled through its slice; otherwise as
    /// [`Ferry::copy`].
    pub fn fill<T: Pod>(&self, dst: &mut impl Destination<T>, value: T) -> Result<Receipt> {
        let lender = self.lender();
        let (dst, element) = (dst.lend_mut(&lender)?, bytemuck::bytes_of(&value));
        if dst.end.gpu().is_none() {
            return Err(super::copies::both_on_the_host());
        } else if dst.bytes == 0 {
            return Ok(self.receipt(None, None));
        }
        let word: [u8; 4] = std::array::from_fn(|index| element[index % element.len()]);
        let repeats_word = element
            .iter()
            .cycle()
            .zip(word.iter().cycle())
            .take(4 * element.len())
            .all(|(byte, repeated)| byte == repeated);
        if repeats_word
            && (word == [word[0]; 4] || (dst.address | dst.bytes as u64).is_multiple_of(4))
        {
            return Ok(self.receipt(
                Some(Route::Local),
                self.fill_with_word(&lender, &dst, word, &self.choices.streams)?,
            ));
        }

        let plain = self.choosing(|choices| (choices.route, choices.progress) = (None, None));
        let seed = element.repeat((FILL_SEED_BYTES.min(dst.bytes) / element.len()).max(1));
        plain.with_host(
            &lender,
            &Region::pageable(seed.len()),
            &[dst.part(0..seed.len())],
            Host::From(&seed),
        )?;
        let (mut filled, mut fence) = (seed.len(), None);
        while filled < dst.bytes {
            let more = filled.min(dst.bytes - filled);
            let (done, next) = (dst.part(0..more), [dst.part(filled..filled + more)]);
            let job = Job {
                streams: &self.choices.streams,
                ..Job::new(&self.engine, &done, &next, Layout::Contiguous(more))
            };
            let (_, last) = self.engine.submit(&lender.binding, &plain.choices, job)?;
            // The last doubling may not read what the one before it wrote, and so not follow it.
            fence.iter().try_for_each(|earlier: &Fence| {
                earlier.wait(&lender.binding, "a fill", job.timeout)
            })?;
            (filled, fence) = (filled + more, last);
        }
        Ok(self.receipt(Some(Route::Local), fence))
    }

    fn fill_with_word(
        &self,
        lender: &Lender,
        dst: &Region,
        word: [u8; 4],
        streams: &[crate::memory::CallerStream],
    ) -> Result<Option<Fence>> {
        let (Some(gpu), 1..) = (dst.end.gpu(), dst.bytes) else { return Ok(None) };
        let (runtime, binding) = (lender.runtime, &lender.binding);
        let (context, gates) =
            (runtime.context(gpu)?, Gates::new(None, std::slice::from_ref(dst), streams));
        let _no_frees = runtime.keep_frees_away();
        let fill = |queue: &mut Queue, _: &mut _| {
            let stream = queue.admit(binding, runtime.timeout)?;
            context.blocking_call(binding, "queuing a fill", |driver| {
                driver.fill(dst.address, dst.bytes, word, stream)
            })
        };
        let fence =
            gates.around(binding, &mut Queue::brief(binding, context)?, runtime.timeout, fill)?;
        gates.hold_streams(binding, &fence, runtime.timeout).map(|()| Some(fence))
    }
}
