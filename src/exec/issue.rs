//! The calls that move one chunk over one hop.

use std::sync::Arc;

use super::flight::Flight;
use crate::driver::kernel::{KernelArguments, MOVES_A_LAUNCH};
use crate::driver::{Driver, LONGEST_BATCH, Message, Piece, Status, StreamHandle};
use crate::error::Result;
use crate::memory::{Layout, Region, Span};
use crate::plan::path::{Method, Mover, Site, Stop};
use crate::plan::steps::Step;
use crate::runtime::{Context, Fence, Watches};

/// One side of a hop for one chunk: a base address, and how a span is found from it.
#[derive(Clone, Copy)]
struct Side {
    base: u64,
    stop: Stop,
    chunk_start: usize,
}

impl Side {
    fn offset(&self, span: &Span) -> usize {
        match self.stop {
            Stop::Source => span.src,
            Stop::Destination(_) => span.dst,
            Stop::Ring(_) => span.gathered - self.chunk_start,
        }
    }
}

impl Flight<'_> {
    pub(super) fn issue(&mut self, index: usize, step: Step) -> Result<()> {
        let track = &self.tracks[index];
        let (path, bytes, slot) = (
            &track.lane.path,
            track.table.bytes_of(step.chunk),
            track.table.slot_offset(step.chunk),
        );
        let hop = path.hops[step.hop];
        if let (Method::Cpu, Stop::Ring(ring), _) | (Method::Cpu, _, Stop::Ring(ring)) =
            (hop.method, hop.from, hop.to)
        {
            let host = self.job.host.expect("a copy with a pageable end brings its host side");
            let outcome =
                host(bytes.start, &Region::of(&track.rings[ring]).part(slot..slot + bytes.len()));
            self.binding.forget();
            return outcome;
        }
        let [from, to] = [hop.from, hop.to].map(|stop| {
            let base = match stop {
                Stop::Source => self.job.src.address,
                Stop::Destination(index) => self.job.dsts[index].address,
                Stop::Ring(ring) => track.rings[ring].address + slot as u64,
            };
            Side { base, stop, chunk_start: bytes.start }
        });
        let layout = if hop.touches_an_end() {
            self.job.layout
        } else {
            Layout::Contiguous(self.job.layout.bytes())
        };
        let spans = layout.spans(bytes.clone());
        let piece = |span: Span| Piece {
            dst: to.base + to.offset(&span) as u64,
            src: from.base + from.offset(&span) as u64,
            bytes: span.bytes,
        };
        let runtime = &self.engine.runtime;
        let context = |stop| runtime.context(path.gpu_at(stop).unwrap_or(hop.by));
        let (src, dst) = (context(hop.from)?, context(hop.to)?);

        match (hop.method, path.mover, layout) {
            (Method::Nccl(_), ..) => {
                spans.map(piece).try_for_each(|piece| self.send(index, step.hop, piece, src, dst))
            }
            (_, Mover::Batch, Layout::Blocks { .. }) => {
                let pieces: Vec<Piece> = spans.map(piece).collect();
                pieces.chunks(LONGEST_BATCH).try_for_each(|batch| {
                    self.enqueue(index, step.hop, |driver, stream| driver.copy_batch(batch, stream))
                })
            }
            (_, Mover::Kernel, Layout::Blocks { block_bytes, .. })
                if bytes.start % block_bytes == 0
                    && bytes.end % block_bytes == 0
                    && self.kernel_can_reach(index, step, [from, to])? =>
            {
                let kernel = runtime.context(hop.by)?.kernel(self.binding)?;
                let mut arguments = KernelArguments {
                    dst: to.base,
                    src: from.base,
                    block_bytes: block_bytes as u64,
                    count: 0,
                    moves: [[0; 2]; MOVES_A_LAUNCH],
                };
                let blocks = |span: Span| {
                    (0..span.bytes / block_bytes).map(move |block| {
                        [from, to].map(|side| (side.offset(&span) / block_bytes + block) as u32)
                    })
                };
                let mut moves = spans.flat_map(blocks).peekable();
                while moves.peek().is_some() {
                    arguments.count = arguments
                        .moves
                        .iter_mut()
                        .zip(&mut moves)
                        .map(|(slot, next)| *slot = next)
                        .count() as u64;
                    self.enqueue(index, step.hop, |driver, stream| {
                        driver.launch_kernel(kernel, &arguments, stream)
                    })?;
                }
                Ok(())
            }
            (Method::Copy, ..) => spans.map(piece).try_for_each(|piece| {
                self.enqueue(index, step.hop, |driver, stream| driver.copy(piece, stream))
            }),
            _ => spans.map(piece).try_for_each(|piece| {
                self.enqueue(index, step.hop, |driver, stream| {
                    driver.copy_peer(piece, dst.handle, src.handle, stream)
                })
            }),
        }
    }

    fn enqueue(
        &mut self,
        index: usize,
        hop: usize,
        call: impl FnOnce(&dyn Driver, StreamHandle) -> Status,
    ) -> Result<()> {
        let queue = self.tracks[index].queue(hop);
        let stream = queue.admit(self.binding, self.job.timeout)?;
        queue.context.call(self.binding, "queuing a copy", |driver| call(driver, stream))
    }

    /// On some systems a GPU sees registered host memory at another address, and a kernel that
    /// used the host's would be fatal.
    fn kernel_can_reach(&self, index: usize, step: Step, sides: [Side; 2]) -> Result<bool> {
        let path = &self.tracks[index].lane.path;
        let on_host = sides.iter().filter(|side| matches!(path.site(side.stop), Site::Host(_)));
        let context = self.engine.runtime.context(path.hops[step.hop].by)?;
        context.call(self.binding, "looking up a pointer", |driver| {
            Ok(on_host.into_iter().all(|side| driver.kernels_can_address(side.base)))
        })
    }

    /// The hop's stream forks to the two GPUs' NCCL streams, and joins them again.
    fn send(
        &mut self,
        index: usize,
        hop: usize,
        piece: Piece,
        src: &Arc<Context>,
        dst: &Arc<Context>,
    ) -> Result<()> {
        let (binding, timeout) = (self.binding, self.job.timeout);
        let track = &mut self.tracks[index];
        let communicator =
            track.lane.communicator.clone().expect("a lane with an NCCL hop has a communicator");
        let queue = track.queue(hop);
        let fork = queue.fence(binding, Watches::new())?;

        let _turn = self.engine.runtime.nccl_turn()?;
        let ends = [
            (src, src.nccl_stream_with_room(binding)?),
            (dst, dst.nccl_stream_with_room(binding)?),
        ];
        let ((sender, sending), (receiver, receiving)) =
            (communicator.rank_on(src.gpu), communicator.rank_on(dst.gpu));
        ends.iter()
            .try_for_each(|(context, stream)| fork.order_before(binding, context, *stream))?;
        let messages = [
            Message {
                sends: true,
                address: piece.src,
                bytes: piece.bytes,
                peer: receiver,
                rank: sending,
                stream: ends[0].1,
            },
            Message {
                sends: false,
                address: piece.dst,
                bytes: piece.bytes,
                peer: sender,
                rank: receiving,
                stream: ends[1].1,
            },
        ];
        // A pair's first message also connects it, which can take longer than a probe is given.
        communicator.post(binding, &messages, timeout.max(self.engine.runtime.timeout))?;
        ends.iter().try_for_each(|(context, stream)| {
            queue.follow(binding, &Fence::record(binding, context, *stream, true, Watches::new())?)
        })
    }
}
