//! The driver calls that move a chunk whose bytes are scattered, by each [`ScatterMethod`].

use std::ops::Range;

use smallvec::SmallVec;

use super::driver_calls::HopCopy;
use super::moves::Move;
use crate::device::Queue;
use crate::driver::kernel::{
    BlockArguments, DIMENSIONS, LONGEST_PIECE, Launch, MOVES_A_LAUNCH, PIECES_A_LAUNCH,
    PieceArguments, SEGMENT_BYTES, StridedArguments,
};
use crate::driver::{LONGEST_BATCH, Piece, Rows};
use crate::error::Result;
use crate::layout::{Layout, Span, StridedMap};
use crate::plan::path::{Buffer, Location, ScatterMethod};
use crate::plan::request::Side;

/// A thread of the strided kernel should have this much to copy, for the address that it works out.
const BYTES_A_THREAD: usize = 32;
const WARP: usize = 32;

/// The addresses from which a move's offsets count, at the two ends of a hop.
#[derive(Clone, Copy)]
struct Bases {
    src: u64,
    dst: u64,
}

/// Some of a move's bytes, with its bases as the GPU sees them.
type Placed<'a> = (&'a Move<'a>, Bases, Range<usize>);

/// The strides in bytes of a strided move in one of the hop's buffers, from the innermost out.
fn strides_in(buffer: Buffer, map: &StridedMap, element_bytes: usize) -> [i64; DIMENSIONS] {
    let mut strides = [0; DIMENSIONS];
    let mut dense = map.runs().run_len;
    for (stride, dimension) in strides.iter_mut().zip(&map.runs().dimensions) {
        let elements = match buffer {
            Buffer::Input(_) => dimension.strides[Side::Source as usize],
            Buffer::Output(_) => dimension.strides[Side::Destination as usize],
            Buffer::Channel(_) => dense as isize,
        };
        *stride = elements as i64 * element_bytes as i64;
        dense *= dimension.count;
    }
    strides
}

impl HopCopy<'_, '_> {
    /// A move's bases as a plain copy takes them, with pinned memory at its host address.
    fn bases(&self, mv: &Move) -> Bases {
        let [src, dst] = [self.hop.from, self.hop.to].map(|buffer| match buffer {
            Buffer::Input(_) => mv.src.address,
            Buffer::Output(index) => mv.dsts[index].address,
            Buffer::Channel(channel) => self.channels.address(channel, self.slot),
        });
        Bases { src, dst }
    }

    fn offset(&self, buffer: Buffer, mv: &Move, span: &Span) -> usize {
        match buffer {
            Buffer::Input(_) => span.src,
            Buffer::Output(_) => span.dst,
            Buffer::Channel(_) => mv.start + span.gathered - self.bytes.start,
        }
    }

    #[inline]
    fn piece(&self, mv: &Move, bases: Bases, span: Span) -> Piece {
        Piece {
            dst: bases.dst + self.offset(self.hop.to, mv, &span) as u64,
            src: bases.src + self.offset(self.hop.from, mv, &span) as u64,
            bytes: span.bytes,
        }
    }

    pub(super) fn queue_scattered(&self, queue: &Queue) -> Result<()> {
        let method = self.path.scatter_method;
        let mut listed = SmallVec::<[Placed; 1]>::new();
        let mut last_lookup = None;
        for (mv, bytes) in self.job.moves.within(self.bytes.clone()) {
            let is_listed = matches!(
                method,
                ScatterMethod::DriverBatch | ScatterMethod::PieceKernel
            );
            let dense_end = mv.layout.strided_kind().and_then(|kind| kind.dense_end);
            if !is_listed && !self.hop.is_scattered(dense_end) {
                let whole = Span {
                    bytes: bytes.len(),
                    ..mv.layout.first_span(bytes)
                };
                self.queue_piece(queue, self.piece(mv, self.bases(mv), whole))?;
                continue;
            }
            let on_gpu = match method {
                ScatterMethod::Loop => None,
                _ => self.bases_on_gpu(queue, mv, &mut last_lookup)?,
            };
            match (method, mv.layout, on_gpu) {
                (_, _, Some(bases)) if is_listed => listed.push((mv, bases, bytes)),
                (ScatterMethod::BlockKernel, Layout::Blocks { block_bytes, .. }, Some(bases))
                    if bytes.start.is_multiple_of(block_bytes)
                        && bytes.end.is_multiple_of(block_bytes) =>
                {
                    self.queue_block_kernels(queue, (mv, bases, bytes), block_bytes)?;
                }
                (ScatterMethod::Rows, Layout::Strided { map, element_bytes }, Some(bases)) => {
                    self.queue_rows(queue, (mv, bases, bytes), map, element_bytes)?;
                }
                (
                    ScatterMethod::StridedKernel,
                    Layout::Strided { map, element_bytes },
                    Some(bases),
                ) => self.queue_strided_kernel(queue, (mv, bases, bytes), map, element_bytes)?,
                _ => {
                    for span in mv.layout.spans(bytes) {
                        self.queue_piece(queue, self.piece(mv, self.bases(mv), span))?;
                    }
                }
            }
        }
        let pieces = listed.iter().flat_map(|(mv, bases, bytes)| {
            let spans = mv.layout.spans(bytes.clone());
            spans.map(|span| self.piece(mv, *bases, span))
        });
        match method {
            _ if listed.is_empty() => Ok(()),
            ScatterMethod::DriverBatch => self.queue_driver_batches(queue, pieces),
            _ => self.queue_piece_kernels(queue, pieces),
        }
    }

    /// A move's bases as the queue's GPU sees them. `None` if only plain copies can reach its pinned
    /// end. Moves often share that end, so `last_lookup` keeps the driver's last answer.
    fn bases_on_gpu(
        &self,
        queue: &Queue,
        mv: &Move,
        last_lookup: &mut Option<((u64, usize), Option<u64>)>,
    ) -> Result<Option<Bases>> {
        let mut bases = self.bases(mv);
        let (buffer, base) = match [self.hop.from, self.hop.to].map(|end| self.path.location(end)) {
            [Location::Host(_), _] => (self.hop.from, &mut bases.src),
            [_, Location::Host(_)] => (self.hop.to, &mut bases.dst),
            _ => return Ok(Some(bases)),
        };
        let bytes = match buffer {
            Buffer::Input(_) => mv.src.bytes,
            Buffer::Output(index) => mv.dsts[index].bytes,
            Buffer::Channel(_) => self.bytes.len(),
        };
        let found = match *last_lookup {
            Some((range, found)) if range == (*base, bytes) => found,
            _ => queue.device.address_of(self.scope, *base, bytes)?,
        };
        *last_lookup = Some(((*base, bytes), found));
        let Some(address) = found else {
            return Ok(None);
        };
        *base = address;
        Ok(Some(bases))
    }

    fn launch(&self, queue: &Queue, launch: Launch) -> Result<()> {
        queue.launch(self.scope, self.job.timeout, launch)
    }

    fn queue_driver_batches(
        &self,
        queue: &Queue,
        mut pieces: impl Iterator<Item = Piece>,
    ) -> Result<()> {
        let mut batch = SmallVec::<[Piece; LONGEST_BATCH]>::new();
        loop {
            batch.clear();
            batch.extend(pieces.by_ref().take(LONGEST_BATCH));
            if batch.is_empty() {
                return Ok(());
            }
            queue.enqueue(self.scope, self.job.timeout, |driver, stream| {
                driver.copy_batch(&batch, stream)
            })?;
        }
    }

    fn queue_block_kernels(
        &self,
        queue: &Queue,
        (mv, bases, bytes): Placed,
        block_bytes: usize,
    ) -> Result<()> {
        let mut arguments = BlockArguments {
            dst: bases.dst,
            src: bases.src,
            block_bytes: block_bytes as u64,
            count: 0,
            moves: [[0; 2]; MOVES_A_LAUNCH],
        };
        for span in mv.layout.spans(bytes) {
            let from = self.offset(self.hop.from, mv, &span) / block_bytes;
            let to = self.offset(self.hop.to, mv, &span) / block_bytes;
            for block in 0..span.bytes / block_bytes {
                if arguments.count == MOVES_A_LAUNCH as u64 {
                    self.launch(queue, Launch::Blocks(&arguments))?;
                    arguments.count = 0;
                }
                arguments.moves[arguments.count as usize] =
                    [(from + block) as u32, (to + block) as u32];
                arguments.count += 1;
            }
        }
        self.launch(queue, Launch::Blocks(&arguments))
    }

    fn queue_piece_kernels(
        &self,
        queue: &Queue,
        pieces: impl Iterator<Item = Piece>,
    ) -> Result<()> {
        let mut arguments = PieceArguments {
            count: 0,
            dsts: [0; PIECES_A_LAUNCH],
            srcs: [0; PIECES_A_LAUNCH],
            sizes: [0; PIECES_A_LAUNCH],
        };
        for piece in pieces {
            for offset in (0..piece.bytes).step_by(LONGEST_PIECE) {
                if arguments.count == PIECES_A_LAUNCH as u64 {
                    self.launch(queue, Launch::Pieces(&arguments))?;
                    arguments.count = 0;
                }
                let index = arguments.count as usize;
                arguments.dsts[index] = piece.dst + offset as u64;
                arguments.srcs[index] = piece.src + offset as u64;
                arguments.sizes[index] = LONGEST_PIECE.min(piece.bytes - offset) as u32;
                arguments.count += 1;
            }
        }
        self.launch(queue, Launch::Pieces(&arguments))
    }

    /// A 2D copy for the whole rows of each plane, and a plain one for part of a row.
    fn queue_rows(
        &self,
        queue: &Queue,
        (mv, bases, mut bytes): Placed,
        map: &StridedMap,
        element_bytes: usize,
    ) -> Result<()> {
        let row_bytes = map.runs().run_len * element_bytes;
        // A plane is the rows that are evenly spaced, which one call can take.
        let rows_a_plane = map.runs().dimensions[0].count;
        let pitch = |buffer| strides_in(buffer, map, element_bytes)[0] as usize;
        while !bytes.is_empty() {
            let span = mv.layout.first_span(bytes.clone());
            let first = self.piece(mv, bases, span);
            let left_in_plane = rows_a_plane - bytes.start / row_bytes % rows_a_plane;
            let count = if first.bytes == row_bytes {
                left_in_plane.min(bytes.len() / row_bytes)
            } else {
                1
            };
            if count == 1 {
                self.queue_piece(queue, self.piece(mv, self.bases(mv), span))?;
            } else {
                let rows = Rows {
                    first,
                    count,
                    dst_pitch: pitch(self.hop.to),
                    src_pitch: pitch(self.hop.from),
                };
                queue.enqueue(self.scope, self.job.timeout, |driver, stream| {
                    driver.copy_rows(rows, stream)
                })?;
            }
            bytes.start += count * first.bytes;
        }
        Ok(())
    }

    fn queue_strided_kernel(
        &self,
        queue: &Queue,
        (mv, bases, bytes): Placed,
        map: &StridedMap,
        element_bytes: usize,
    ) -> Result<()> {
        let runs = map.runs();
        let first_run = |buffer, base: u64| {
            let offset = match buffer {
                Buffer::Input(_) => runs.offsets[Side::Source as usize] * element_bytes,
                Buffer::Output(_) => runs.offsets[Side::Destination as usize] * element_bytes,
                // The move may start before the slot, so this wraps. The kernel adds the offset back.
                Buffer::Channel(_) => mv.start.wrapping_sub(self.bytes.start),
            };
            base.wrapping_add(offset as u64)
        };
        let run_bytes = runs.run_len * element_bytes;
        let threads = (run_bytes.min(SEGMENT_BYTES) / BYTES_A_THREAD).next_power_of_two();
        let arguments = StridedArguments {
            dst: first_run(self.hop.to, bases.dst),
            src: first_run(self.hop.from, bases.src),
            start: bytes.start as u64,
            end: bytes.end as u64,
            run_bytes: run_bytes as u64,
            counts: std::array::from_fn(|index| {
                runs.dimensions
                    .get(index)
                    .map_or(1, |each| each.count as u64)
            }),
            dst_strides: strides_in(self.hop.to, map, element_bytes),
            src_strides: strides_in(self.hop.from, map, element_bytes),
            threads_a_segment: threads.min(WARP) as u64,
        };
        self.launch(queue, Launch::Strided(&arguments))
    }
}
