//! The conformance suite's checks of one GPU: its copies to and from the host, and its kernels.

use super::verdict::{Verdict, filled, holds, many_chunks, random, same, slot_bytes};
use crate::api::Ferry;
use crate::diagnostics::numbers::{awkward_numbers, ordinary_numbers};
use crate::diagnostics::reduce_kernel::KernelReduction;
use crate::error::Error;
use crate::layout::{BlockMap, StridedMap};
use crate::plan::path::{Method, Path, ScatterMethod};
use crate::plan::request::End;
use crate::reduce::{Number, Operator, Reduction};

type GpuCheck = fn(&Ferry, usize) -> Verdict;

pub(super) const CHECKS: [(&str, GpuCheck); 11] = [
    ("pinned and ordinary memory", host_memory),
    ("readers and writers", readers_and_writers),
    ("a caller's memory, pinned", callers_memory),
    ("fills", fills),
    ("the copy kernel", |ferry, gpu| {
        scatter_method(ferry, gpu, ScatterMethod::BlockKernel)
    }),
    ("the kernel for lists", |ferry, gpu| {
        scatter_method(ferry, gpu, ScatterMethod::PieceKernel)
    }),
    ("the strided kernel", |ferry, gpu| {
        scatter_method(ferry, gpu, ScatterMethod::StridedKernel)
    }),
    ("the reduce kernel", reduce_kernel),
    ("the checksum kernel", super::checksum_checks::kernel),
    ("2D copies", |ferry, gpu| {
        scatter_method(ferry, gpu, ScatterMethod::Rows)
    }),
    ("the batch call", |ferry, gpu| {
        scatter_method(ferry, gpu, ScatterMethod::DriverBatch)
    }),
];

fn host_memory(ferry: &Ferry, gpu: usize) -> Verdict {
    let len = many_chunks(ferry);
    let (mut device, sent) = filled(ferry, gpu, len)?;
    holds(ferry, &device, &sent)?;
    let len = slot_bytes(ferry) / 8 + 1;
    let mut pinned = ferry
        .alloc_pinned::<u8>(gpu, len)
        .map_err(Error::unavailable)?;
    ferry.copy(&device.view(1..=len)?, &mut pinned)?;
    same(pinned.as_slice()?, &sent[1..=len])?;
    ferry.copy(&pinned, &mut device.view_mut(..len)?)?;
    pinned.as_mut_slice()?.fill(0);
    holds(ferry, &device.view(..len)?, &sent[1..=len])
}

fn readers_and_writers(ferry: &Ferry, gpu: usize) -> Verdict {
    let (sent, mut received) = (random(many_chunks(ferry)), Vec::new());
    let mut device = ferry.alloc::<u8>(gpu, sent.len())?;
    ferry.upload_from(&sent[..], &mut device)?;
    ferry.download_to(&device, &mut received)?;
    same(&received, &sent)
}

fn fills(ferry: &Ferry, gpu: usize) -> Verdict {
    fn fill<T: bytemuck::Pod>(ferry: &Ferry, gpu: usize, value: T) -> Verdict {
        const LEN: usize = 50_001;
        let mut buffer = ferry.alloc::<T>(gpu, LEN + 2)?;
        ferry.fill(&mut buffer.view_mut(1..=LEN)?, value)?;
        let expected = [vec![T::zeroed()], vec![value; LEN], vec![T::zeroed()]].concat();
        same(
            bytemuck::cast_slice(&ferry.to_vec(&buffer)?),
            bytemuck::cast_slice(&expected),
        )
    }
    fill(ferry, gpu, 0x7e_u8)
        .and(fill(ferry, gpu, 0x1234_u16))
        .and(fill(ferry, gpu, 1.5_f32))
        .and(fill(ferry, gpu, [1_u8, 2, 3]))
}

/// A method that fails its probe is quietly passed over, so each is probed here by name.
fn scatter_method(ferry: &Ferry, gpu: usize, scatter_method: ScatterMethod) -> Verdict {
    if scatter_method == ScatterMethod::DriverBatch
        && !ferry.engine.runtime().driver.has_batch_copy()
    {
        return Err(Error::unavailable("the driver is older than CUDA 12.8"));
    }
    let (host, device) = (End::Pinned(None), End::plain(gpu));
    let mut paths = Vec::new();
    for (src, dst) in [(host, device), (device, host), (device, device)] {
        let path = Path {
            scatter_method,
            ..Path::straight(src, dst, Method::Copy)
        };
        if scatter_method != ScatterMethod::DriverBatch {
            paths.push(Path {
                is_captured: true,
                ..path.clone()
            });
        }
        paths.push(path);
    }
    ferry.engine.router.require_sound(&paths)?;
    Ok("every byte is right, to and from the host and within the GPU".into())
}

fn callers_memory(ferry: &Ferry, gpu: usize) -> Verdict {
    let sent = random(slot_bytes(ferry) / 8 + 1);
    let mut pinned = ferry
        .pin(gpu, &mut sent.clone())
        .map_err(Error::unavailable)?;
    let mut device = ferry.alloc(gpu, sent.len())?;
    ferry.copy(&pinned, &mut device)?;
    holds(ferry, &device, &sent)?;

    // Long blocks take the batch call where there is one, and short ones a kernel.
    for block_bytes in [sent.len() / 16, 64] {
        let count = sent.len() / block_bytes;
        let map = BlockMap::new(block_bytes, (0..count).map(|at| (at, count - 1 - at)))?;
        let mut shuffled = ferry.alloc(gpu, count * block_bytes)?;
        ferry.copy_blocks(&pinned, &mut shuffled, &map)?;
        let blocks = sent[..count * block_bytes].rchunks(block_bytes);
        holds(ferry, &shuffled, &blocks.collect::<Vec<_>>().concat())?;
    }

    let pointer = pinned.as_mut_slice()?.as_mut_ptr();
    // SAFETY: `pinned` keeps the memory, and is used only through the adopted buffer from now on.
    let mut adopted = unsafe { ferry.adopt_pinned(gpu, pointer, sent.len(), pinned) }?;
    let reversed = StridedMap::new(&[sent.len()])?.source(sent.len() - 1, &[-1])?;
    ferry.copy_strided(&device, &mut adopted, &reversed)?;
    let expected: Vec<u8> = sent.into_iter().rev().collect();
    same(adopted.as_slice()?, &expected)
}

fn reduce_kernel(ferry: &Ferry, gpu: usize) -> Verdict {
    let mut paths = Vec::new();
    for is_captured in [false, true] {
        for src in [End::plain(gpu), End::Pinned(None)] {
            paths.push(Path {
                is_captured,
                ..Path::read_by_kernel(src, gpu)
            });
        }
    }
    ferry.engine.router.require_sound(&paths)?;

    for &number in Number::ALL {
        for reduction in Reduction::ALL {
            let operator = Operator { number, reduction };
            // A type's reductions share their loop over the bytes, so only one needs several thread blocks.
            let even = if reduction == Reduction::Sum {
                4096
            } else {
                256
            };
            let ragged = even + number.bytes().max(4);
            // Wide accesses, with and without a ragged end; and narrow ones.
            for (count, bytes, offset) in [
                (2, 4 * even, 0),
                (16, even, 0),
                (1, ragged, 0),
                (3, ragged, number.bytes()),
            ] {
                let len = offset + count * bytes;
                for numbers in [
                    awkward_numbers(number, len),
                    ordinary_numbers(number, 1, len),
                ] {
                    let output = ferry.alloc(gpu, bytes)?;
                    let mut kernel =
                        KernelReduction::new(ferry, operator, &numbers, offset, output)?;
                    kernel.run(ferry)?;
                    holds(ferry, &kernel.output, &kernel.expected)?;
                }
            }
        }
    }
    Ok("every type and reduction gives the CPU's bits, NaNs and subnormal numbers too".into())
}
