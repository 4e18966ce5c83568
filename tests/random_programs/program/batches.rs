//! A random program's strided copies, batches and graphs.

use gpuferry::{Batch, BlockMap, BufferKey, DeviceBuffer, Result, Route, StridedMap};

use super::{Modelled, Program};
use crate::support::*;

type Key = BufferKey<u8, DeviceBuffer<u8>>;

/// A batch, and a model of its buffers.
struct ModelledBatch {
    batch: Batch<'static>,
    buffers: Vec<(Key, Vec<Option<u8>>)>,
    /// For each byte that moves: the index of its source and its place there, and the same for its destination.
    bytes: Vec<[(usize, usize); 2]>,
}

impl ModelledBatch {
    fn add(&mut self, modelled: Modelled) -> usize {
        self.buffers
            .push((self.batch.destination(modelled.buffer), modelled.bytes));
        self.buffers.len() - 1
    }

    fn note_run(&mut self, succeeded: bool) {
        for &[(src, from), (dst, to)] in &self.bytes {
            self.buffers[dst].1[to] = self.buffers[src].1[from].filter(|_| succeeded);
        }
    }
}

impl Program {
    pub(super) fn copy_strided(&mut self, src: &Modelled, dst: &mut Modelled) -> Result<()> {
        let ferry = self.handle_between(src.buffer.gpu(), dst.buffer.gpu())?;
        let (map, elements) = random_view(&mut self.random, src.bytes.len(), dst.bytes.len());
        let receipt = self.between_gpus(|| ferry.copy_strided(&src.buffer, &mut dst.buffer, &map));
        let succeeded = self.settle(receipt);
        for (from, to) in elements {
            dst.bytes[to] = src.bytes[from].filter(|_| succeeded);
        }
        Ok(())
    }

    fn add_move(&mut self, modelled: &mut ModelledBatch, src: usize, dst: usize) -> Result<()> {
        let ((src_key, src_bytes), (dst_key, dst_bytes)) =
            (&modelled.buffers[src], &modelled.buffers[dst]);
        let most = src_bytes.len().min(dst_bytes.len());
        let mut elements = Vec::new();
        match self.random.u8(..3) {
            0 => {
                let block = self.random.usize(1..=most.clamp(1, 600));
                let mut moves: Vec<_> = (0..most / block)
                    .map(|to| (self.random.usize(..most / block), to))
                    .collect();
                moves.retain(|_| self.random.bool());
                for &(from, to) in &moves {
                    elements.extend(
                        (0..block).map(|within| (from * block + within, to * block + within)),
                    );
                }
                modelled
                    .batch
                    .copy_blocks(*src_key, *dst_key, &BlockMap::new(block, moves)?)?;
            }
            1 => {
                let map;
                (map, elements) = random_view(&mut self.random, src_bytes.len(), dst_bytes.len());
                modelled.batch.copy_strided(*src_key, *dst_key, &map)?;
            }
            _ => {
                elements.extend((0..most).zip(0..most));
                if src_bytes.len() == dst_bytes.len() {
                    modelled.batch.copy(*src_key, *dst_key)?;
                } else {
                    modelled
                        .batch
                        .copy_strided(*src_key, *dst_key, &StridedMap::new(&[most])?)?;
                }
            }
        }
        modelled.bytes.extend(
            elements
                .into_iter()
                .map(|(from, to)| [(src, from), (dst, to)]),
        );
        Ok(())
    }

    /// Makes a few moves as one batch, once or twice, in any of the ways that there are.
    pub(super) fn batch(&mut self, src: Modelled, dst: Modelled) -> Result<()> {
        let (from, to) = (src.buffer.gpu(), dst.buffer.gpu());
        let shares_ends = self.random.bool();
        let ferry = if shares_ends {
            self.handle_between(from, to)?
        } else {
            self.handle(|_, _| vec![Route::Staged, Route::Nccl])?
        };
        let mut modelled = ModelledBatch {
            batch: Batch::new(),
            buffers: Vec::new(),
            bytes: Vec::new(),
        };
        let (src, dst) = (modelled.add(src), modelled.add(dst));
        self.add_move(&mut modelled, src, dst)?;
        for _ in 0..self.random.usize(..4) {
            let len = self.random.usize(..9000);
            let (src, dst) = if shares_ends {
                (self.filled(from, len)?, self.filled(to, len)?)
            } else {
                (self.take()?, self.take()?)
            };
            let (src, dst) = (modelled.add(src), modelled.add(dst));
            self.add_move(&mut modelled, src, dst)?;
        }

        let way = self.random.u8(..8);
        for _ in 0..self.random.usize(1..=2) {
            let succeeded = match (way, self.sim.clone()) {
                (0 | 1, _) => {
                    let transfer = ferry.start_batch(modelled.batch)?;
                    modelled.batch = match self.random.u8(..5) {
                        0 => return Ok(()),
                        1 => transfer.join()?,
                        2 => pollster::block_on(transfer)?,
                        _ => transfer.wait()?,
                    };
                    true
                }
                (2..=4, _) => {
                    self.record.launches += u64::from(ferry.record_batch(&mut modelled.batch)?);
                    let receipt = self.between_gpus(|| ferry.replay_batch(&mut modelled.batch));
                    self.settle(receipt)
                }
                (5, Some(sim)) => {
                    let stream = self.ferry.stream(from)?;
                    let on_stream = self.ferry.with_stream(&stream)?;
                    on_stream.prepare_batch(&mut modelled.batch)?;
                    let mut outcome = Ok(());
                    let graph = CallersGraph::capture(&sim, &stream, || {
                        outcome = on_stream.run_batch(&mut modelled.batch).map(drop)
                    });
                    // Another thread may have had every route probed again.
                    if outcome
                        .as_ref()
                        .is_err_and(|error| error.to_string().contains("not prepared"))
                    {
                        continue;
                    }
                    outcome?;
                    self.between_gpus(|| graph.launch());
                    self.record.launches += 1;
                    self.ferry.record(&stream)?.wait()?;
                    true
                }
                _ => {
                    let receipt = self.between_gpus(|| ferry.run_batch(&mut modelled.batch));
                    self.settle(receipt)
                }
            };
            modelled.note_run(succeeded);

            let (key, bytes) = &mut modelled.buffers[src];
            let mut fresh = vec![0; bytes.len()];
            self.random.fill(&mut fresh);
            self.ferry.upload(&fresh, modelled.batch.get_mut(*key)?)?;
            *bytes = fresh.into_iter().map(Some).collect();
        }
        for (key, bytes) in modelled.buffers {
            self.buffers.push(Modelled {
                buffer: modelled.batch.take(key)?,
                bytes,
            });
        }
        Ok(())
    }
}
