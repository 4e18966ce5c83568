//! The driver calls that move a chunk whose bytes are scattered, by each [`ScatterMethod`].

use std::ops::Range;

use smallvec::SmallVec;

use super::moves::Move;
use super::parts::Part;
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

/// The strides in bytes of a strided part in one of the hop's buffers, from the innermost out.
fn strides_in(buffer: Buffer, map: &StridedMap, element_bytes: usize) -> [i64; DIMENSIONS] {
    let mut strides = [0; DIMENSIONS];
    let mut dense = map.runs().run_len;
    for (stride, dimension) in strides.iter_mut().zip(&map.runs().dimensions) {
        let elements = match buffer {
            Buffer::Source | Buffer::Input(_) => dimension.strides[Side::Source as usize],
            Buffer::Destination(_) => dimension.strides[Side::Destination as usize],
            Buffer::Ring(_) => dense as isize,
        };
        *stride = elements as i64 * element_bytes as i64;
        dense *= dimension.count;
    }
    strides
}

impl Move<'_> {
    pub(super) fn queue_scattered(&self, queue: &Queue) -> Result<()> {
        let mut method = self.path.scatter_method;
        if method.is_a_kernel() && !self.kernel_can_reach(queue)? {
            method = ScatterMethod::Loop;
        }
        match method {
            ScatterMethod::DriverBatch => return self.queue_driver_batches(queue),
            ScatterMethod::PieceKernel => return self.queue_piece_kernels(queue),
            _ => {}
        }
        for (part, bytes) in self.job.parts.within(self.bytes.clone()) {
            let dense_end = part.layout.strided_kind().and_then(|kind| kind.dense_end);
            match (method, part.layout) {
                _ if !self.hop.is_scattered(dense_end) => {
                    let whole = Span {
                        bytes: bytes.len(),
                        ..part.layout.first_span(bytes)
                    };
                    self.queue_piece(queue, self.piece(part, whole))?;
                }
                (ScatterMethod::BlockKernel, Layout::Blocks { block_bytes, .. })
                    if bytes.start.is_multiple_of(block_bytes)
                        && bytes.end.is_multiple_of(block_bytes) =>
                {
                    self.queue_block_kernels(queue, part, bytes, block_bytes)?;
                }
                (ScatterMethod::Rows, Layout::Strided { map, element_bytes }) => {
                    self.queue_rows(queue, part, bytes, map, element_bytes)?;
                }
                (ScatterMethod::StridedKernel, Layout::Strided { map, element_bytes }) => {
                    self.queue_strided_kernel(queue, part, bytes, map, element_bytes)?;
                }
                _ => {
                    for span in part.layout.spans(bytes) {
                        self.queue_piece(queue, self.piece(part, span))?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Every contiguous piece of the chunk.
    fn pieces(&self) -> impl Iterator<Item = Piece> {
        let parts = self.job.parts.within(self.bytes.clone());
        parts.flat_map(|(part, bytes)| part.layout.spans(bytes).map(|span| self.piece(part, span)))
    }

    fn launch(&self, queue: &Queue, launch: Launch) -> Result<()> {
        queue.launch(self.scope, self.job.timeout, launch)
    }

    fn queue_driver_batches(&self, queue: &Queue) -> Result<()> {
        let mut pieces = self.pieces();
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
        part: &Part,
        bytes: Range<usize>,
        block_bytes: usize,
    ) -> Result<()> {
        let mut arguments = BlockArguments {
            dst: self.base(self.hop.to, part),
            src: self.base(self.hop.from, part),
            block_bytes: block_bytes as u64,
            count: 0,
            moves: [[0; 2]; MOVES_A_LAUNCH],
        };
        for span in part.layout.spans(bytes) {
            let from = self.offset(self.hop.from, part, &span) / block_bytes;
            let to = self.offset(self.hop.to, part, &span) / block_bytes;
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

    fn queue_piece_kernels(&self, queue: &Queue) -> Result<()> {
        let mut arguments = PieceArguments {
            count: 0,
            dsts: [0; PIECES_A_LAUNCH],
            srcs: [0; PIECES_A_LAUNCH],
            sizes: [0; PIECES_A_LAUNCH],
        };
        for piece in self.pieces() {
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
        part: &Part,
        mut bytes: Range<usize>,
        map: &StridedMap,
        element_bytes: usize,
    ) -> Result<()> {
        let row_bytes = map.runs().run_len * element_bytes;
        // A plane is the rows that are evenly spaced, which one call can take.
        let rows_a_plane = map.runs().dimensions[0].count;
        let pitch = |buffer| strides_in(buffer, map, element_bytes)[0] as usize;
        while !bytes.is_empty() {
            let first = self.piece(part, part.layout.first_span(bytes.clone()));
            let left_in_plane = rows_a_plane - bytes.start / row_bytes % rows_a_plane;
            let count = if first.bytes == row_bytes {
                left_in_plane.min(bytes.len() / row_bytes)
            } else {
                1
            };
            if count == 1 {
                self.queue_piece(queue, first)?;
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
        part: &Part,
        bytes: Range<usize>,
        map: &StridedMap,
        element_bytes: usize,
    ) -> Result<()> {
        let runs = map.runs();
        let first_run = |buffer| {
            let offset = match buffer {
                Buffer::Source | Buffer::Input(_) => {
                    runs.offsets[Side::Source as usize] * element_bytes
                }
                Buffer::Destination(_) => runs.offsets[Side::Destination as usize] * element_bytes,
                // The part may start before the slot, so this wraps. The kernel adds the offset back.
                Buffer::Ring(_) => part.start.wrapping_sub(self.bytes.start),
            };
            self.base(buffer, part).wrapping_add(offset as u64)
        };
        let run_bytes = runs.run_len * element_bytes;
        let threads = (run_bytes.min(SEGMENT_BYTES) / BYTES_A_THREAD).next_power_of_two();
        let arguments = StridedArguments {
            dst: first_run(self.hop.to),
            src: first_run(self.hop.from),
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

    /// On some systems a GPU sees registered host memory at another address, and a kernel that
    /// used the host's would be fatal.
    fn kernel_can_reach(&self, queue: &Queue) -> Result<bool> {
        let is_on_host = |buffer: &Buffer| matches!(self.path.location(*buffer), Location::Host(_));
        let Some(on_host) = [self.hop.from, self.hop.to].into_iter().find(is_on_host) else {
            return Ok(true);
        };
        let mut parts = self.job.parts.within(self.bytes.clone());
        queue
            .device
            .call(self.scope, "looking up a pointer", |driver| {
                let mut last = None;
                Ok(parts.all(|(part, _)| {
                    let base = self.base(on_host, part);
                    last.replace(base) == Some(base) || driver.kernels_can_address(base)
                }))
            })
    }
}
