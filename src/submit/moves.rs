//! The driver calls that move one chunk over one hop.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::job::Job;
use crate::device::{Communicator, Device, Queue};
use crate::driver::kernel::{KernelArguments, MOVES_A_LAUNCH};
use crate::driver::{ContextScope, LONGEST_BATCH, Message, Piece};
use crate::error::{Error, Result};
use crate::layout::{Layout, Span};
use crate::lifetime::{Ring, Runtime};
use crate::memory::Region;
use crate::plan::path::{BlockMethod, Buffer, Hop, Location, Method, Path};

pub(super) struct Move<'a> {
    pub scope: &'a ContextScope<'a>,
    pub runtime: &'a Runtime,
    pub job: &'a Job<'a>,
    pub path: &'a Path,
    pub hop: Hop,
    pub rings: &'a [Ring<'a>],
    pub communicator: Option<&'a Arc<Communicator>>,
    /// The chunk, among the gathered bytes.
    pub bytes: Range<usize>,
    /// Where its slot begins in each ring.
    pub slot: usize,
}

impl Move<'_> {
    /// The address from which this buffer's offsets count.
    fn base(&self, buffer: Buffer) -> u64 {
        match buffer {
            Buffer::Source => self.job.src.address,
            Buffer::Destination(index) => self.job.dsts[index].address,
            Buffer::Ring(ring) => self.rings[ring].memory.address + self.slot as u64,
        }
    }

    fn offset(&self, buffer: Buffer, span: &Span) -> usize {
        match buffer {
            Buffer::Source => span.src,
            Buffer::Destination(_) => span.dst,
            Buffer::Ring(_) => span.gathered - self.bytes.start,
        }
    }

    fn piece(&self, span: Span) -> Piece {
        let address = |buffer| self.base(buffer) + self.offset(buffer, &span) as u64;
        Piece {
            dst: address(self.hop.to),
            src: address(self.hop.from),
            bytes: span.bytes,
        }
    }

    /// The device that holds this buffer, or for the host's the one that runs the hop.
    fn device_of(&self, buffer: Buffer) -> Result<&Arc<Device>> {
        self.runtime
            .device(self.path.gpu_at(buffer).unwrap_or(self.hop.by))
    }

    pub fn run_on_cpu(&self) -> Result<()> {
        let ((Buffer::Ring(ring), _) | (_, Buffer::Ring(ring))) = (self.hop.from, self.hop.to)
        else {
            unreachable!("the CPU fills or empties a ring")
        };
        let slot =
            Region::of(&self.rings[ring].memory).part(self.slot..self.slot + self.bytes.len());
        let host = self
            .job
            .host
            .expect("a copy with a pageable end brings its host side");
        self.scope.call_out(|| host(self.bytes.start, &slot))
    }

    #[inline]
    pub fn queue_on(&self, queue: &Queue) -> Result<()> {
        if let Layout::Blocks { block_bytes, .. } = self.job.layout
            && self.hop.touches_an_end()
        {
            return self.queue_blocks(queue, block_bytes);
        }
        // Between two rings, even blocks are contiguous.
        let Range { start, end } = self.bytes;
        self.queue_piece(
            queue,
            self.piece(Span {
                src: start,
                dst: start,
                gathered: start,
                bytes: end - start,
            }),
        )
    }

    #[inline]
    fn queue_piece(&self, queue: &Queue, piece: Piece) -> Result<()> {
        match self.hop.method {
            Method::Nccl(_) => self.queue_message(queue, piece),
            Method::Peer | Method::Driver => {
                let src = self.device_of(self.hop.from)?.handle;
                let dst = self.device_of(self.hop.to)?.handle;
                queue.enqueue(self.scope, self.job.timeout, |driver, stream| {
                    driver.copy_peer(piece, dst, src, stream)
                })
            }
            Method::Copy | Method::Cpu => {
                queue.enqueue(self.scope, self.job.timeout, |driver, stream| {
                    driver.copy(piece, stream)
                })
            }
        }
    }

    fn queue_blocks(&self, queue: &Queue, block_bytes: usize) -> Result<()> {
        let has_whole_blocks = self.bytes.start.is_multiple_of(block_bytes)
            && self.bytes.end.is_multiple_of(block_bytes);
        match self.path.block_method {
            BlockMethod::Batch => self.queue_batches(queue),
            BlockMethod::Kernel if has_whole_blocks && self.kernel_can_reach(queue)? => {
                self.queue_kernels(queue, block_bytes)
            }
            _ => {
                for span in self.job.layout.spans(self.bytes.clone()) {
                    self.queue_piece(queue, self.piece(span))?;
                }
                Ok(())
            }
        }
    }

    fn queue_batches(&self, queue: &Queue) -> Result<()> {
        let mut spans = self.job.layout.spans(self.bytes.clone());
        let mut batch = SmallVec::<[Piece; LONGEST_BATCH]>::new();
        loop {
            batch.clear();
            batch.extend(
                spans
                    .by_ref()
                    .take(LONGEST_BATCH)
                    .map(|span| self.piece(span)),
            );
            if batch.is_empty() {
                return Ok(());
            }
            queue.enqueue(self.scope, self.job.timeout, |driver, stream| {
                driver.copy_batch(&batch, stream)
            })?;
        }
    }

    fn queue_kernels(&self, queue: &Queue, block_bytes: usize) -> Result<()> {
        let kernel = queue.device.kernel(self.scope)?;
        let launch = |arguments: &KernelArguments| {
            queue.enqueue(self.scope, self.job.timeout, |driver, stream| {
                driver.launch_kernel(kernel, arguments, stream)
            })
        };
        let mut arguments = KernelArguments {
            dst: self.base(self.hop.to),
            src: self.base(self.hop.from),
            block_bytes: block_bytes as u64,
            count: 0,
            moves: [[0; 2]; MOVES_A_LAUNCH],
        };
        for span in self.job.layout.spans(self.bytes.clone()) {
            let from = self.offset(self.hop.from, &span) / block_bytes;
            let to = self.offset(self.hop.to, &span) / block_bytes;
            for block in 0..span.bytes / block_bytes {
                if arguments.count == MOVES_A_LAUNCH as u64 {
                    launch(&arguments)?;
                    arguments.count = 0;
                }
                arguments.moves[arguments.count as usize] =
                    [(from + block) as u32, (to + block) as u32];
                arguments.count += 1;
            }
        }
        launch(&arguments)
    }

    /// On some systems a GPU sees registered host memory at another address, and a kernel that
    /// used the host's would be fatal.
    fn kernel_can_reach(&self, queue: &Queue) -> Result<bool> {
        let is_on_host = |buffer: &Buffer| matches!(self.path.location(*buffer), Location::Host(_));
        let mut on_host = [self.hop.from, self.hop.to].into_iter().filter(is_on_host);
        queue
            .device
            .call(self.scope, "looking up a pointer", |driver| {
                Ok(on_host.all(|buffer| driver.kernels_can_address(self.base(buffer))))
            })
    }

    /// The hop's stream forks to the two GPUs' NCCL streams, and joins them again.
    fn queue_message(&self, queue: &Queue, piece: Piece) -> Result<()> {
        let scope = self.scope;
        let communicator = self
            .communicator
            .expect("a path with an NCCL hop has a communicator");
        // A pair's first message also connects it, which can take longer than a probe is given.
        let timeout = self.job.timeout.max(self.runtime.timeout);
        let sending = self.device_of(self.hop.from)?.nccl_queue(scope)?;
        let receiving = self.device_of(self.hop.to)?.nccl_queue(scope)?;
        let fork = queue.fence(scope, &[])?;
        for end in [&sending, &receiving] {
            end.wait_for(scope, &fork)?;
            // For the launch and the record. Neither may block, since other threads' allocations wait
            // while NCCL launches.
            end.stream().make_room(scope, 2, timeout)?;
        }
        let message = |sends, address, own: &Queue, other: &Queue| Message {
            sends,
            address,
            bytes: piece.bytes,
            peer: communicator.rank_on(other.device.gpu).0,
            rank: communicator.rank_on(own.device.gpu).1,
            stream: own.stream().handle,
        };
        let messages = [
            message(true, piece.src, &sending, &receiving),
            message(false, piece.dst, &receiving, &sending),
        ];

        let Some(launching) = self.runtime.driver.launch_gate().for_launch(timeout) else {
            let operation = "another thread's allocation, free or NCCL launch";
            return Err(Error::timeout(Some(sending.device.gpu), operation, timeout));
        };
        if let Err(error) = communicator.post(scope, &messages, timeout) {
            drop(launching);
            communicator.wait_until_ended();
            return Err(error);
        }
        let joins = [
            sending.fence_without_waiting(scope)?,
            receiving.fence_without_waiting(scope)?,
        ];
        drop(launching);
        for join in &joins {
            queue.wait_for(scope, join)?;
        }
        Ok(())
    }
}
