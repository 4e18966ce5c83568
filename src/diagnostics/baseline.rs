//! What a program would do without gpuferry, to time beside it.

use std::fmt;

use super::flow::{Flow, Held};
use crate::api::Ferry;
use crate::driver::{Driver, LONGEST_BATCH, Piece, StreamHandle};
use crate::error::{Error, Result};
use crate::exec::Gates;
use crate::memory::{PinnedBuffer, Region};
use crate::plan::Route;
use crate::runtime::{Fence, Queue};

/// Plain driver calls on one stream, for a [`Trial`](super::Trial) to time in place of gpuferry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Baseline {
    /// One call for each destination, or for each block, with peer access enabled where it works.
    Raw,
    /// All of the bytes down to pinned memory, and then all of them up.
    DownloadThenUpload,
    /// `cuMemcpyBatchAsync`, for blocks.
    Batch,
}

impl fmt::Display for Baseline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Raw => "raw",
            Self::DownloadThenUpload => "download-upload",
            Self::Batch => "batch",
        })
    }
}

/// The streams, and the pinned buffer, that a baseline uses for one flow.
pub(super) struct Rig {
    baseline: Baseline,
    /// One on the source's GPU if it has one, and one on each destination's.
    queues: Vec<Queue>,
    bounce: Option<PinnedBuffer<u8>>,
}

impl Rig {
    pub fn new(ferry: &Ferry, baseline: Baseline, flow: &Flow) -> Result<Self> {
        let (runtime, src) = (&ferry.engine.runtime, flow.src.region().end.gpu());
        let dsts: Vec<Option<usize>> = flow.dsts.iter().map(|dst| dst.region().end.gpu()).collect();
        let mut is_mapped = true;
        for (from, to) in dsts
            .iter()
            .filter_map(|&dst| src.zip(dst))
            .filter(|(from, to)| from != to && baseline != Baseline::DownloadThenUpload)
        {
            is_mapped &= ferry.topology().peer_access(from, to)
                && ferry.with_route(Route::Direct).prepare(from, to, 1).map(|_| true)?;
        }
        let is_scattered = flow.layout().scatter().is_some();
        let bounce = match (baseline, src.zip(dsts[0])) {
            (Baseline::DownloadThenUpload, Some((_, to))) if !is_scattered => {
                Some(ferry.alloc_pinned(to, flow.layout().bytes())?)
            }
            (Baseline::Batch, _)
                if is_scattered && is_mapped && runtime.driver.has_batch_copy() =>
            {
                None
            }
            (Baseline::Raw, _) => None,
            _ => {
                return Err(Error::Unavailable {
                    reason: format!(
                        "the {baseline} baseline cannot make this copy on this machine"
                    ),
                });
            }
        };
        let queue = |gpu: usize| Queue::idle(&runtime.binding(), runtime.context(gpu)?);
        let gpus =
            [src.or(dsts[0])].into_iter().chain(dsts.iter().map(|&dst| dst.or(src))).flatten();
        Ok(Self { baseline, queues: gpus.map(queue).collect::<Result<_>>()?, bounce })
    }

    pub fn queue(&mut self, ferry: &Ferry, flow: &mut Flow) -> Result<Vec<Fence>> {
        let queued = self.queue_calls(ferry, flow);
        // The driver may still be using pageable memory, which nothing else keeps alive.
        let runtime = &ferry.engine.runtime;
        for held in [&mut flow.src].into_iter().chain(&mut flow.dsts) {
            let Held::Pageable(bytes) = held else { continue };
            let waited = queued.as_ref().map_err(Clone::clone).and_then(|fences| {
                fences
                    .iter()
                    .try_for_each(|fence| fence.wait(&runtime.binding(), "a copy", runtime.timeout))
            });
            waited.inspect_err(|_| std::mem::forget(std::mem::take(bytes)))?;
        }
        queued
    }

    fn queue_calls(&mut self, ferry: &Ferry, flow: &mut Flow) -> Result<Vec<Fence>> {
        let address = |held: &mut Held| {
            if let Held::Pageable(bytes) = held {
                bytes.as_mut_ptr() as u64
            } else {
                held.region().address
            }
        };
        let (src_address, dst_addresses): (u64, Vec<u64>) =
            (address(&mut flow.src), flow.dsts.iter_mut().map(address).collect());
        let (runtime, layout, baseline) = (&ferry.engine.runtime, flow.layout(), self.baseline);
        let binding = &runtime.binding();
        let copy = |queue: &mut Queue, (src, from): (&Region, u64), (dst, to): (&Region, u64)| {
            let contexts = src.end.gpu().zip(dst.end.gpu()).filter(|(from, to)| from != to);
            let contexts = contexts
                .map(|(from, to)| {
                    Ok::<_, Error>((runtime.context(to)?.handle, runtime.context(from)?.handle))
                })
                .transpose()?;
            let pieces: Vec<Piece> = layout
                .spans(0..layout.bytes())
                .map(|span| Piece {
                    dst: to + span.dst as u64,
                    src: from + span.src as u64,
                    bytes: span.bytes,
                })
                .collect();
            let call = |driver: &dyn Driver, pieces: &[Piece], stream: StreamHandle| match (
                baseline, contexts,
            ) {
                (Baseline::Batch, _) => driver.copy_batch(pieces, stream),
                (_, Some((to, from))) => driver.copy_peer(pieces[0], to, from, stream),
                (_, None) => driver.copy(pieces[0], stream),
            };
            Gates::new(Some(src), std::slice::from_ref(dst), &[]).around(
                binding,
                queue,
                runtime.timeout,
                |queue, _| {
                    pieces
                        .chunks(if baseline == Baseline::Batch { LONGEST_BATCH } else { 1 })
                        .try_for_each(|pieces| {
                            let stream = queue.admit(binding, runtime.timeout)?;
                            queue.context.call(binding, "queuing a copy", |driver| {
                                call(driver, pieces, stream)
                            })
                        })
                },
            )
        };

        let (first, rest) = self.queues.split_first_mut().expect("a flow has a GPU");
        let (mut src, mut from) = (flow.src.region(), src_address);
        if let Some(bounce) = self.bounce.as_ref().map(PinnedBuffer::region) {
            copy(first, (&src, from), (&bounce, bounce.address))?;
            (from, src) = (bounce.address, bounce);
        }
        let legs = flow.dsts.iter().zip(dst_addresses).zip(rest);
        legs.map(|((dst, to), own)| {
            copy(
                if src.end.gpu().is_some() { &mut *first } else { own },
                (&src, from),
                (&dst.region(), to),
            )
        })
        .collect()
    }
}
