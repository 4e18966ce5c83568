//! gpuferry's copy kernels, modelled by the bytes that their arguments say to move.

use parking_lot::MutexGuard;

use super::codes::{INVALID_HANDLE, INVALID_VALUE, Status};
use super::entry::Driver;
use super::handles::Kind;
use super::recordings::{Command, Method};
use super::state::State;
use crate::Call;
use crate::model::costs;
use crate::model::memory::Segment;

/// Which of the kernels a handle stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyKernel {
    Blocks,
    Pieces,
    Strided,
    Reduce,
    Rank,
    Checksum,
    Convert,
}

impl CopyKernel {
    const NAMES: [(Self, &str); 7] = [
        (Self::Blocks, "gpuferry_copy_blocks"),
        (Self::Pieces, "gpuferry_copy_pieces"),
        (Self::Strided, "gpuferry_copy_strided"),
        (Self::Reduce, "gpuferry_reduce"),
        (Self::Rank, "gpuferry_rank"),
        (Self::Checksum, "gpuferry_checksum"),
        (Self::Convert, "gpuferry_convert"),
    ];

    pub(super) fn named(name: &str) -> Option<Self> {
        Self::NAMES
            .iter()
            .find(|known| known.1 == name)
            .map(|known| known.0)
    }

    pub(super) fn handle(self, gpu: usize) -> u64 {
        Kind::Kernel.handle(gpu * Self::NAMES.len() + self as usize)
    }

    /// `None` for any other kernel.
    pub fn of(handle: u64) -> Option<Self> {
        Some(Self::NAMES[Kind::Kernel.index(handle)? % Self::NAMES.len()].0)
    }
}

/// The strided kernel's one argument. Dimensions go from the innermost out, and strides are bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct StridedCopy {
    pub dst: u64,
    pub src: u64,
    /// Which of the bytes to copy, with the runs laid end to end.
    pub start: u64,
    pub end: u64,
    pub run_bytes: u64,
    pub counts: [u64; 4],
    pub dst_strides: [i64; 4],
    pub src_strides: [i64; 4],
    pub threads_a_segment: u64,
}

impl StridedCopy {
    fn segments(&self) -> Vec<Segment> {
        let mut segments = Vec::new();
        let mut position = self.start;
        while position < self.end {
            let within = position % self.run_bytes;
            let mut segment = Segment {
                dst: self.dst.wrapping_add(within),
                src: self.src.wrapping_add(within),
                len: (self.run_bytes - within).min(self.end - position),
            };
            let mut run = position / self.run_bytes;
            for (dimension, count) in self.counts.into_iter().enumerate() {
                let index = (run % count) as i64;
                segment.dst = segment
                    .dst
                    .wrapping_add_signed(index * self.dst_strides[dimension]);
                segment.src = segment
                    .src
                    .wrapping_add_signed(index * self.src_strides[dimension]);
                run /= count;
            }
            position += segment.len;
            segments.push(segment);
        }
        segments
    }
}

impl Driver {
    /// Each move is the source's block number, then the destination's.
    pub fn launch_block_copy(
        &self,
        kernel: u64,
        dst: u64,
        src: u64,
        len: u64,
        moves: &[[u32; 2]],
        stream: u64,
    ) -> Status {
        let segment = |&[from, to]: &[u32; 2]| Segment {
            dst: dst + u64::from(to) * len,
            src: src + u64::from(from) * len,
            len,
        };
        self.launch_copy(
            kernel,
            CopyKernel::Blocks,
            moves.iter().map(segment).collect(),
            stream,
        )
    }

    /// Each piece is a destination, a source and a length.
    pub fn launch_piece_copy(
        &self,
        kernel: u64,
        pieces: impl Iterator<Item = (u64, u64, u64)>,
        stream: u64,
    ) -> Status {
        let segments = pieces.map(|(dst, src, len)| Segment { dst, src, len });
        self.launch_copy(kernel, CopyKernel::Pieces, segments.collect(), stream)
    }

    pub fn launch_strided_copy(&self, kernel: u64, copy: &StridedCopy, stream: u64) -> Status {
        if copy.run_bytes == 0
            || copy.counts.contains(&0)
            || !copy.threads_a_segment.is_power_of_two()
        {
            return self
                .lock()
                .misuse(INVALID_VALUE, "the strided kernel was given an empty shape");
        }
        self.launch_copy(kernel, CopyKernel::Strided, copy.segments(), stream)
    }

    /// Also gives the stream's index.
    pub(super) fn begin_launch(
        &self,
        kernel: u64,
        which: CopyKernel,
        stream: u64,
    ) -> Status<(MutexGuard<'_, State>, usize)> {
        let mut state = self.cuda(Call::LaunchKernel, costs::COPY_CALL * costs::LAUNCH_FACTOR)?;
        let stream = state.stream_for_work(stream)?;
        if kernel != which.handle(state.streams[stream].gpu) {
            return state.misuse(INVALID_HANDLE, "a kernel was launched outside the context that loaded it, or with another's arguments");
        }
        Ok((state, stream))
    }

    fn launch_copy(
        &self,
        kernel: u64,
        which: CopyKernel,
        mut segments: Vec<Segment>,
        stream: u64,
    ) -> Status {
        let (mut state, stream) = self.begin_launch(kernel, which, stream)?;
        if segments.iter().all(|segment| segment.len == 0) {
            return state.submit(stream, Command::EmptyKernel);
        }
        state.resolve_all(stream, &mut segments)?;
        state.submit(
            stream,
            Command::Copy {
                segments,
                method: Method::Kernel,
            },
        )
    }
}
