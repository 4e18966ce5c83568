//! Lends arrays to a group's call, which takes contiguous memory on the group's own GPU.

use std::sync::Arc;

use gpuferry::{DeviceBuffer, Receipt, Route};
use parking_lot::{RwLockReadGuard, RwLockWriteGuard};

use crate::array::{Array, Memory};
use crate::buffer::Allocation;
use crate::copies::{self, Pair, packed_like};
use crate::failure::{Failure, Outcome};
use crate::instance::Handle;
use crate::torch_allocator::LentTensors;

/// One that the call lacks is empty.
pub struct Buffers<'a> {
    pub input: &'a DeviceBuffer<u8>,
    pub output: &'a mut DeviceBuffer<u8>,
}

enum Lent<'a> {
    Read(RwLockReadGuard<'a, DeviceBuffer<u8>>),
    Written(RwLockWriteGuard<'a, DeviceBuffer<u8>>),
    Owned(DeviceBuffer<u8>),
}

impl Lent<'_> {
    fn get(&self) -> &DeviceBuffer<u8> {
        match self {
            Self::Read(buffer) => buffer,
            Self::Written(buffer) => buffer,
            Self::Owned(buffer) => buffer,
        }
    }

    fn get_mut(&mut self) -> &mut DeviceBuffer<u8> {
        match self {
            Self::Read(_) => unreachable!("an output is lent for writing"),
            Self::Written(buffer) => buffer,
            Self::Owned(buffer) => buffer,
        }
    }
}

fn lend<'a>(
    handle: &Handle,
    gpu: usize,
    array: Option<&'a Array>,
    is_written: bool,
    tensors: &mut LentTensors,
) -> Outcome<Lent<'a>> {
    Ok(
        match array.map(|array| (&array.memory, array.layout.nbytes)) {
            Some((Memory::Ours(allocation), _)) => {
                if is_written {
                    Lent::Written(allocation.buffer.write())
                } else {
                    Lent::Read(allocation.buffer.read())
                }
            }
            Some((
                Memory::Device {
                    address,
                    stream,
                    owner,
                    is_freed_in_stream_order,
                    ..
                },
                nbytes,
            )) => {
                let keep_alive = tensors.keep_alive(owner, *is_freed_in_stream_order);
                // SAFETY: the owner has exported this memory for use on that stream, and is held.
                Lent::Owned(unsafe {
                    handle
                        .ferry
                        .adopt(gpu, *address, nbytes, Some(*stream as _), keep_alive)
                }?)
            }
            _ => Lent::Owned(handle.ferry.alloc(gpu, 0)?),
        },
    )
}

fn ours(array: Option<&Array>) -> Option<&Arc<Allocation>> {
    match &array?.memory {
        Memory::Ours(allocation) => Some(allocation),
        _ => None,
    }
}

fn identity(array: Option<&Array>) -> Option<usize> {
    ours(array).map(|allocation| Arc::as_ptr(allocation).addr())
}

/// Runs `call` on the input and the output, and waits for it unless it is queued or captured. If it `keeps_output`, it
/// also reads that. The receipt stands for all the work, and the route is the call's.
pub fn with_buffers(
    handle: &Handle,
    (gpu, is_queued): (usize, bool),
    [input, output]: [Option<Array>; 2],
    keeps_output: bool,
    call: impl FnOnce(Buffers) -> gpuferry::Result<Receipt>,
) -> Outcome<(Receipt, Option<Route>)> {
    let (mut packing, mut unpacking) = (Vec::new(), Vec::new());
    let mut pack = |array: Array, is_read: bool, is_written: bool| -> Outcome<Array> {
        if array.gpu() == Some(gpu) && array.layout.is_contiguous() {
            return Ok(array);
        }
        let packed = packed_like(handle, &array, gpu)?;
        if is_read {
            packing.push(Pair::new(array.clone(), packed.clone())?);
        }
        if is_written {
            unpacking.push(Pair::new(packed.clone(), array)?);
        }
        Ok(packed)
    };
    let input = input.map(|input| pack(input, true, false)).transpose()?;
    let output = output
        .map(|output| pack(output, keeps_output, true))
        .transpose()?;
    let (input, output) = (input.as_ref(), output.as_ref());
    if identity(input).is_some() && identity(input) == identity(output) {
        return Err(Failure::argument(
            "the source and the destination overlap; give two buffers",
        ));
    }
    copies::run(handle, &packing)?;

    let allocations = || [input, output].into_iter().filter_map(ours);
    let mut has_unordered_consumer = false;
    for allocation in allocations() {
        has_unordered_consumer |= allocation.wait_for_consumers(handle)?;
    }
    // A named stream takes the default one's place, since that would break a capture.
    let follow_default_stream = || match handle.names_a_stream_on(gpu) {
        true => Ok(()),
        false => allocations().try_for_each(|allocation| allocation.follow_default_stream()),
    };
    follow_default_stream()?;

    let mut tensors = LentTensors::default();
    // Our buffers are always locked in the order of their addresses.
    let (lent_input, mut lent_output);
    if identity(input) < identity(output) {
        lent_input = lend(handle, gpu, input, false, &mut tensors)?;
        lent_output = lend(handle, gpu, output, true, &mut tensors)?;
    } else {
        lent_output = lend(handle, gpu, output, true, &mut tensors)?;
        lent_input = lend(handle, gpu, input, false, &mut tensors)?;
    }
    let receipt = call(Buffers {
        input: lent_input.get(),
        output: lent_output.get_mut(),
    })?;
    drop((lent_input, lent_output));
    let waits = !receipt.is_captured() && (!is_queued || has_unordered_consumer);
    if waits {
        receipt.wait()?;
    } else {
        follow_default_stream()?;
    }
    tensors.give_back();
    let route = receipt.route();
    if unpacking.is_empty() {
        return Ok((receipt, route));
    }
    let unpacked = copies::run(handle, &unpacking)?;
    if waits {
        unpacked.wait()?;
    }
    Ok((unpacked, route))
}
