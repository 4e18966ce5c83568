//! What a program would do without gpuferry, to time beside it.

use std::fmt;

use super::buffer::TrialBuffer;
use super::calls::TrialCopy;
use super::settings::Baseline;
use crate::api::{Ferry, Receipt};
use crate::device::OwnedStream;
use crate::driver::{LONGEST_BATCH, Piece};
use crate::engine::Completion;
use crate::error::{Error, Result};
use crate::executor::Buffers;
use crate::layout::Layout;
use crate::memory::{PinnedBuffer, Region};
use crate::plan::request::End;
use crate::route::{Priority, Route};

impl fmt::Display for Baseline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Raw => "raw",
            Self::DownloadThenUpload => "download-upload",
            Self::Batch => "batch",
        })
    }
}

/// The streams, and the pinned buffer, that a baseline uses for one copy.
pub(super) struct BaselineRunner {
    baseline: Baseline,
    /// One on the source's GPU if it has one, and one on each destination's.
    streams: Vec<OwnedStream>,
    bounce: Option<PinnedBuffer<u8>>,
}

impl BaselineRunner {
    pub fn new(ferry: &Ferry, baseline: Baseline, copy: &TrialCopy) -> Result<Self> {
        let runtime = ferry.engine.runtime();
        let cannot_make =
            |what| Error::unavailable(format!("the {baseline} baseline cannot make {what}"));
        let [src, dsts @ ..] = &copy.alone[..] else {
            return Err(cannot_make("a batch or a replay"));
        };
        let src = src.region().end.gpu();
        let dsts: Vec<Option<usize>> = dsts.iter().map(|dst| dst.region().end.gpu()).collect();
        let mut is_mapped = true;
        for (from, to) in dsts.iter().filter_map(|&dst| src.zip(dst)) {
            if from == to || baseline == Baseline::DownloadThenUpload {
                continue;
            } else if ferry.topology().peer_access(from, to) {
                ferry.with_route(Route::Direct).prepare(from, to, 1)?;
            } else {
                is_mapped = false;
            }
        }
        let layout = copy.arrangement.layout();
        let is_scattered = layout.scatter().is_some();
        let can_batch = is_scattered && is_mapped && runtime.driver.has_batch_copy();
        let bounce = match (baseline, src.zip(dsts[0])) {
            (Baseline::DownloadThenUpload, Some((_, to))) if !is_scattered => {
                Some(ferry.alloc_pinned(to, layout.bytes())?)
            }
            (Baseline::Batch, _) if can_batch => None,
            (Baseline::Raw, _) => None,
            _ => return Err(cannot_make("this copy on this machine")),
        };
        let mut streams = Vec::new();
        for gpu in [src.or(dsts[0])]
            .into_iter()
            .chain(dsts.iter().map(|&dst| dst.or(src)))
            .flatten()
        {
            streams.push(OwnedStream::new(&runtime.scope(), runtime.device(gpu)?)?);
        }
        Ok(Self {
            baseline,
            streams,
            bounce,
        })
    }

    pub fn queue(&self, ferry: &Ferry, copy: &mut TrialCopy) -> Result<Vec<Receipt>> {
        let queued = self.queue_calls(ferry, copy);
        // The driver may still be using pageable memory, which nothing else keeps alive.
        for buffer in &mut copy.alone {
            let TrialBuffer::Pageable(bytes) = buffer else {
                continue;
            };
            let waited = match &queued {
                Ok(receipts) => receipts.iter().try_for_each(Receipt::wait),
                Err(error) => Err(error.clone()),
            };
            if let Err(error) = waited {
                std::mem::forget(std::mem::take(bytes));
                return Err(error);
            }
        }
        queued
    }

    fn queue_calls(&self, ferry: &Ferry, copy: &mut TrialCopy) -> Result<Vec<Receipt>> {
        let layout = copy.arrangement.layout();
        let (src, dsts) = copy.alone.split_first_mut().expect("the copy is no batch");
        let (first, rest) = self.streams.split_first().expect("a copy has a GPU");
        let mut src = src.region();
        if let Some(bounce) = self.bounce.as_ref().map(PinnedBuffer::region) {
            self.queue_one(ferry, first, &src, &bounce, layout)?;
            src = bounce;
        }
        let mut receipts = Vec::new();
        for (dst, own) in dsts.iter_mut().zip(rest) {
            let stream = if src.end.gpu().is_some() { first } else { own };
            receipts.push(self.queue_one(ferry, stream, &src, &dst.region_mut(), layout)?);
        }
        Ok(receipts)
    }

    fn queue_one(
        &self,
        ferry: &Ferry,
        stream: &OwnedStream,
        src: &Region,
        dst: &Region,
        layout: Layout,
    ) -> Result<Receipt> {
        let runtime = ferry.engine.runtime();
        let scope = &runtime.scope();
        let contexts = match src.end.gpu().zip(dst.end.gpu()) {
            Some((from, to)) if from != to => {
                Some((runtime.device(to)?.handle, runtime.device(from)?.handle))
            }
            _ => None,
        };
        let base = |end: &Region| match (self.baseline, end.end) {
            (Baseline::Batch, End::Pinned(_)) => stream.device.address_of_ours(scope, end.address),
            _ => Ok(end.address),
        };
        let (src_base, dst_base) = (base(src)?, base(dst)?);
        let mut pieces = Vec::new();
        for span in layout.spans(0..layout.bytes()) {
            pieces.push(Piece {
                dst: dst_base + span.dst as u64,
                src: src_base + span.src as u64,
                bytes: span.bytes,
            });
        }
        let buffers = Buffers::new(Some(src), std::slice::from_ref(dst), &[]);
        let queue = stream.queue();
        let earlier_users = buffers.earlier_users(scope, Priority::Bulk)?;
        let is_batch = self.baseline == Baseline::Batch;
        let fence = buffers.run_on(scope, &queue, earlier_users, || {
            for pieces in pieces.chunks(if is_batch { LONGEST_BATCH } else { 1 }) {
                queue.enqueue(scope, runtime.timeout, |driver, stream| match contexts {
                    _ if is_batch => driver.copy_batch(pieces, stream),
                    Some((to, from)) => driver.copy_peer(pieces[0], to, from, stream),
                    None => driver.copy(pieces[0], stream),
                })?;
            }
            Ok(())
        })?;
        Ok(ferry.receipt(None, Completion::Queued(fence)))
    }
}
