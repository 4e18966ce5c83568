//! Puts arrays in one of the library's batches, and runs it.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpuferry::{Batch, BufferKey, Canceller, Error, PinnedBuffer, Receipt};

use crate::array::{Array, Memory};
use crate::buffer::Allocation;
use crate::failure::{Failure, Outcome};
use crate::import::Access;
use crate::instance::Handle;
use crate::torch_allocator::{LentTensors, with_room};

pub type Key = BufferKey<u8, ()>;

/// Host memory that an [`Array`] keeps alive. Two may interleave, so neither holds a slice.
struct HostBytes {
    address: u64,
    len: usize,
}

impl HostBytes {
    fn raw(&self) -> *mut [u8] {
        let first = std::ptr::with_exposed_provenance_mut(self.address.max(1) as usize);
        std::ptr::slice_from_raw_parts_mut(first, self.len)
    }
}

impl AsRef<[u8]> for HostBytes {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: its owner has exported these bytes, and is held for longer than the batch.
        unsafe { &*self.raw() }
    }
}

impl AsMut<[u8]> for HostBytes {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the same, and they were exported as writable.
        unsafe { &mut *self.raw() }
    }
}

/// `add_moves` gets a key for each of the `ends`. It returns once no host memory is in use.
pub fn run(
    handle: &Handle,
    ends: &[(&Array, Access)],
    add_moves: impl FnOnce(&mut Batch, &[Key]) -> Outcome<()>,
) -> Outcome<Receipt> {
    // Each of our buffers is locked and added once, however many moves use it.
    let mut ours: BTreeMap<*const Allocation, (&Allocation, bool)> = BTreeMap::new();
    for (array, access) in ends {
        if let Memory::Ours(allocation) = &array.memory {
            let (_, is_written) = ours
                .entry(Arc::as_ptr(allocation))
                .or_insert((allocation, false));
            *is_written |= *access == Access::Write;
        }
    }
    let mut has_unordered_consumer = false;
    for (allocation, _) in ours.values() {
        has_unordered_consumer |= allocation.wait_for_consumers(handle)?;
    }
    let (mut read, mut written) = (Vec::new(), Vec::new());
    let mut ordered = None;
    for (&identity, &(allocation, is_written)) in &ours {
        if is_written {
            written.push((identity, allocation.buffer.write()));
        } else {
            read.push((identity, allocation.buffer.read()));
        }
        // A named stream takes the default one's place, since that would break a capture.
        if allocation.is_exported() && !handle.names_a_stream_on(allocation.gpu) {
            let stream = handle.instance.default_stream(allocation.gpu)?;
            ordered = Some(
                ordered
                    .as_ref()
                    .unwrap_or(&handle.ferry)
                    .with_stream(&stream)?,
            );
        }
    }

    let some_gpu = ends.iter().find_map(|(array, _)| array.gpu());
    let adopt = |(array, _): &(&Array, Access)| adopt_pinned(handle, some_gpu?, array);
    let mut pinned: Vec<_> = ends.iter().map(adopt).collect();
    let awaits_pinned_ends = !handle.is_non_blocking && pinned.iter().any(Option::is_some);

    let mut batch = Batch::new();
    let mut our_keys = BTreeMap::new();
    for (identity, buffer) in &read {
        our_keys.insert(*identity, batch.source(&**buffer).untyped());
    }
    for (identity, buffer) in &mut written {
        our_keys.insert(*identity, batch.destination(&mut **buffer).untyped());
    }
    let mut lent = LentTensors::default();
    let mut keys = Vec::with_capacity(ends.len());
    for (&(array, access), pinned) in ends.iter().zip(&mut pinned) {
        let len = array.layout.span;
        keys.push(match &array.memory {
            Memory::Ours(allocation) => our_keys[&Arc::as_ptr(allocation)],
            Memory::Device {
                gpu,
                address,
                stream,
                owner,
                is_freed_in_stream_order,
            } => {
                let keep_alive = lent.keep_alive(owner, *is_freed_in_stream_order);
                // SAFETY: the owner has exported this memory for use on that stream, and is held.
                let adopted = unsafe {
                    handle
                        .ferry
                        .adopt(*gpu, *address, len, Some(*stream as _), keep_alive)
                }?;
                batch.destination(adopted).untyped()
            }
            Memory::Host { address, .. } => {
                let bytes = HostBytes {
                    address: *address,
                    len,
                };
                match (pinned, access) {
                    (Some(pinned), _) => batch.destination(pinned).untyped(),
                    (None, Access::Read) => batch.host_source(bytes).untyped(),
                    (None, Access::Write) => batch.host_destination(bytes).untyped(),
                }
            }
        });
    }

    add_moves(&mut batch, &keys)?;
    let ferry = ordered.as_ref().unwrap_or(&handle.ferry);
    let queued = with_room(|| ferry.run_batch(&mut batch));
    if queued.is_ok() {
        lent.give_back();
    }
    drop(batch);
    drop((read, written));
    // Ctrl-C must not end these waits, since a copy that is queued would then land after the call.
    Canceller::default().during(|| {
        let receipt = queued.and_then(|receipt| {
            if awaits_pinned_ends || (has_unordered_consumer && !receipt.is_captured()) {
                receipt.wait()?;
            }
            Ok(receipt)
        });
        receipt.map_err(|error| after_failure(pinned, error))
    })
}

/// `None` unless the array is pinned. Memory that this driver has not pinned is refused, and goes as ordinary.
fn adopt_pinned(handle: &Handle, gpu: usize, array: &Array) -> Option<PinnedBuffer<u8>> {
    let Memory::Host {
        address,
        is_pinned: true,
        owner,
    } = &array.memory
    else {
        return None;
    };
    let (first, len) = (*address as *mut u8, array.layout.span);
    // SAFETY: the owner has exported this memory and is held, and the call waits for the copy.
    unsafe { handle.ferry.adopt_pinned(gpu, first, len, owner.clone()) }.ok()
}

/// Waits for what a failed batch has queued on the caller's pinned memory, or says that it hangs.
fn after_failure(pinned: Vec<Option<PinnedBuffer<u8>>>, error: Error) -> Failure {
    let is_timeout = |error: &Error| matches!(error, Error::Timeout { .. });
    let hangs = |mut buffer: PinnedBuffer<u8>| {
        if is_timeout(&error) {
            return true;
        }
        // SAFETY: the slice is not used.
        unsafe { buffer.as_mut_slice_unchecked() }.is_err_and(|error| is_timeout(&error))
    };
    if pinned.into_iter().flatten().any(hangs) {
        return Failure::MayStillLand(Box::new(error));
    }
    error.into()
}
