//! The conformance suite's checks of batches and graphs.

use super::graph_rules::capture_as_a_caller;
use super::verdict::{Verdict, holds, many_chunks, random};
use crate::api::{Batch, BufferKey, Ferry};
use crate::driver::StreamHandle;
use crate::error::{Error, Result};
use crate::layout::BlockMap;
use crate::memory::DeviceBuffer;

/// Buffers of many sizes. Every other one swaps its halves, as two blocks.
struct MixedBatch {
    batch: Batch<'static>,
    pairs: Vec<[BufferKey<u8, DeviceBuffer<u8>>; 2]>,
}

impl MixedBatch {
    fn new(ferry: &Ferry, from: usize, to: usize) -> Result<Self> {
        let (mut batch, mut pairs) = (Batch::new(), Vec::new());
        let halves = (1..30)
            .map(|index| index * index * 7)
            .chain([many_chunks(ferry) / 2]);
        for (index, half) in halves.enumerate() {
            let src = batch.source(ferry.alloc(from, 2 * half)?);
            let dst = batch.destination(ferry.alloc(to, 2 * half)?);
            if index % 2 == 0 {
                batch.copy(src, dst)?;
            } else {
                batch.copy_blocks(src, dst, &BlockMap::new(half, [(0, 1), (1, 0)])?)?;
            }
            pairs.push([src, dst]);
        }
        Ok(Self { batch, pairs })
    }

    /// Gives the sources new bytes, calls `run`, and checks every destination.
    fn check(&mut self, ferry: &Ferry, run: impl FnOnce(&mut Batch) -> Result<()>) -> Result<()> {
        let mut expected = Vec::new();
        for (index, &[src, _]) in self.pairs.iter().enumerate() {
            let src = self.batch.get_mut(src)?;
            let mut sent = random(src.len());
            ferry.upload(&sent, src)?;
            sent.rotate_left(index % 2 * src.len() / 2);
            expected.push(sent);
        }
        run(&mut self.batch)?;
        for (&[_, dst], expected) in self.pairs.iter().zip(&expected) {
            holds(ferry, self.batch.get(dst)?, expected)?;
        }
        Ok(())
    }
}

pub(super) fn batch(ferry: &Ferry, from: usize, to: usize) -> Verdict {
    let mut mixed = MixedBatch::new(ferry, from, to)?;
    mixed.check(ferry, |batch| ferry.run_batch(batch).map(drop))?;
    Ok(format!(
        "every byte of {} moves is right",
        mixed.batch.len()
    ))
}

pub(super) fn replays(ferry: &Ferry, from: usize, to: usize) -> Verdict {
    let mut mixed = MixedBatch::new(ferry, from, to)?;
    let is_a_graph = ferry.record_batch(&mut mixed.batch)?;
    for _ in 0..2 {
        mixed.check(ferry, |batch| ferry.replay_batch(batch).map(drop))?;
    }
    if !is_a_graph && ferry.engine.router.hung_probes() > 0 {
        return Err(Error::unavailable(
            "every byte is right, but no graph is made while a probe hangs",
        ));
    } else if !is_a_graph
        && !ferry.engine.verifies()
        && ferry.options.route != Some(crate::Route::Nccl)
    {
        return Err(Error::invalid(
            "every byte is right, but graphs failed their probe, so replays are queued move by move",
        ));
    }
    Ok("every byte is right, each time".into())
}

pub(super) fn callers_graph(ferry: &Ferry, from: usize, to: usize) -> Verdict {
    if ferry.options.route == Some(crate::Route::Nccl) {
        return Err(Error::unavailable("NCCL is not put in graphs"));
    } else if ferry.engine.router.hung_probes() > 0 {
        return Err(Error::unavailable(
            "a branch of the graph could be given the hardware queue of a probe that hangs",
        ));
    }
    let mut mixed = MixedBatch::new(ferry, from, to)?;
    ferry.prepare_batch(&mut mixed.batch)?;
    let (graph, stream) = capture_as_a_caller(ferry, from, |stream| {
        ferry
            .with_stream(stream)?
            .run_batch(&mut mixed.batch)
            .map(drop)
    })?;
    for _ in 0..2 {
        mixed.check(ferry, |_| {
            let handle = StreamHandle(stream.as_raw() as u64);
            let scope = ferry.engine.runtime().scope();
            graph.device.call(&scope, "launching a graph", |driver| {
                driver.launch_graph(graph.executable, handle)
            })?;
            ferry.record(&stream)?.wait()
        })?;
    }
    Ok("every byte is right, at each launch".into())
}
