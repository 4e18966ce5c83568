//! A random program's own graphs, which share a few buffers with each other and with plain calls.

use std::ops::Range;

use gpuferry::{Ferry, Receipt, Result, Stream};

use super::{Modelled, Program};
use crate::support::*;

const BUFFERS: usize = 4;

/// Some bytes of one buffer, to the same place in another.
struct Move {
    ends: [usize; 2],
    bytes: Range<usize>,
}

type Graph = (CallersGraph, Vec<Move>);

impl Move {
    fn make(&self, ferry: &Ferry, buffers: &mut [Modelled]) -> Result<Receipt> {
        let [src, dst] = buffers.get_disjoint_mut(self.ends).unwrap();
        let mut dst = dst.buffer.view_mut(self.bytes.clone())?;
        ferry.copy(&src.buffer.view(self.bytes.clone())?, &mut dst)
    }

    /// The model goes on as if nothing failed later, so a read must give an error if anything has.
    fn note(&self, buffers: &mut [Modelled]) {
        let [src, dst] = buffers.get_disjoint_mut(self.ends).unwrap();
        dst.bytes[self.bytes.clone()].copy_from_slice(&src.bytes[self.bytes.clone()]);
    }
}

impl Program {
    fn random_move(&mut self, len: usize) -> Move {
        let src = self.random.usize(..BUFFERS);
        let halves = [0..len, 0..len, 0..len / 2, len / 2..len];
        Move {
            ends: [src, (src + self.random.usize(1..BUFFERS)) % BUFFERS],
            bytes: self.random.choice(halves).unwrap(),
        }
    }

    fn capture(&mut self, stream: &Stream, buffers: &mut [Modelled]) -> Result<Graph> {
        let len = buffers[0].bytes.len();
        let moves = Vec::from_iter((0..self.random.usize(1..4)).map(|_| self.random_move(len)));
        for Move { ends, bytes } in &moves {
            let [src, dst] = buffers.get_disjoint_mut(*ends).unwrap();
            let dst = dst.buffer.view_mut(bytes.clone())?;
            (self.ferry).prepare_for(&src.buffer.view(bytes.clone())?, &dst, None)?;
        }
        let (ferry, mut outcome) = (self.ferry.with_stream(stream)?, Ok(()));
        let graph = CallersGraph::capture(self.sim.as_ref().unwrap(), stream, || {
            outcome = moves
                .iter()
                .try_for_each(|each| each.make(&ferry, buffers).map(drop))
        });
        outcome.map(|()| (graph, moves))
    }

    fn step_among_graphs(
        &mut self,
        stream: &Stream,
        buffers: &mut [Modelled],
        graphs: &mut Vec<Graph>,
    ) -> Result<Option<Receipt>> {
        let (buffer, graph) = (
            self.random.usize(..BUFFERS),
            self.random.usize(..graphs.len()),
        );
        match self.random.u8(..16) {
            0 => graphs.push(self.capture(stream, buffers)?),
            1 if graphs.len() > 1 => drop(graphs.swap_remove(graph)),
            2 => self.ferry.synchronize()?,
            3 | 11 => self.break_a_link(),
            4..7 => self.check(&buffers[buffer]),
            7 | 8 => {
                self.ferry.fill(&mut buffers[buffer].buffer, 7)?;
                buffers[buffer].bytes.fill(Some(7));
            }
            9..11 => {
                let (ferry, each) = (self.ferry.clone(), self.random_move(buffers[0].bytes.len()));
                let receipt = self.between_gpus(|| each.make(&ferry, buffers))?;
                each.note(buffers);
                return Ok(Some(receipt));
            }
            _ => {
                let (graph, moves) = &graphs[graph];
                self.between_gpus(|| graph.launch());
                moves.iter().for_each(|each| each.note(buffers));
                self.record.launches += 1;
            }
        }
        Ok(None)
    }

    pub(super) fn graphs(&mut self) -> Result<()> {
        let (len, mut buffers) = (self.random.usize(2..5000), Vec::new());
        for _ in 0..BUFFERS {
            let gpu = self.gpu();
            buffers.push(self.filled(gpu, len)?);
        }
        let stream = self.ferry.stream(buffers[0].buffer.gpu())?;
        let (mut graphs, mut held) = (vec![self.capture(&stream, &mut buffers)?], Vec::new());
        for _ in 0..self.random.usize(4..24) {
            let outcome = self.step_among_graphs(&stream, &mut buffers, &mut graphs);
            match outcome {
                // While a receipt is held, no other call tells of its failure.
                Ok(receipt) => held.extend(receipt.filter(|_| self.random.bool())),
                Err(error) => self.record.errors.push(error),
            }
        }
        self.buffers.extend(buffers);
        drop(graphs);
        // A launch keeps the instance, and a simulated machine stands still unless somebody waits.
        self.ferry.record(&stream)?.wait()
    }
}
