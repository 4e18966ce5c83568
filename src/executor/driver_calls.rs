//! The driver calls that move one chunk over one hop.

use std::ops::Range;
use std::sync::Arc;

use super::channels::Channels;
use super::cpu_copy::exchange_with_slot;
use super::job::Job;
use crate::device::{Communicator, Device, Queue};
use crate::driver::kernel::{Launch, ReduceArguments};
use crate::driver::{ContextScope, Message, Piece};
use crate::error::{Error, Result};
use crate::lifetime::Runtime;
use crate::memory::Region;
use crate::plan::path::{Buffer, Hop, Method, Path};
use crate::reduce::{Number, Operator, Reduction};

pub(super) struct HopCopy<'c, 'a> {
    pub scope: &'a ContextScope<'a>,
    pub runtime: &'a Runtime,
    pub job: &'a Job<'a>,
    pub path: &'a Path,
    pub hop: Hop,
    pub channels: &'c Channels<'a>,
    pub communicator: Option<&'a Arc<Communicator>>,
    /// The chunk, among the gathered bytes.
    pub bytes: Range<usize>,
    /// Where its slot begins in each channel.
    pub slot: usize,
}

impl HopCopy<'_, '_> {
    /// The device that holds this buffer, or for the host's the one that runs the hop.
    fn device_of(&self, buffer: Buffer) -> Result<&Arc<Device>> {
        self.runtime
            .device(self.path.gpu_at(buffer).unwrap_or(self.hop.by))
    }

    pub fn run_on_cpu(&self, cores: usize) -> Result<()> {
        let ((Buffer::Channel(channel), _) | (_, Buffer::Channel(channel))) =
            (self.hop.from, self.hop.to)
        else {
            unreachable!("the CPU fills or empties a channel")
        };
        let (ring, slot) = self
            .channels
            .locate(channel, self.slot..self.slot + self.bytes.len());
        let slot = Region::of(ring).part(slot);
        match self.job.io {
            Some(io) => self.scope.call_out(|| io(self.bytes.start, &slot)),
            None => {
                exchange_with_slot(&self.job.moves, self.bytes.start, &slot, cores);
                Ok(())
            }
        }
    }

    #[inline]
    pub fn queue_piece(&self, queue: &Queue, piece: Piece) -> Result<()> {
        match self.hop.method {
            Method::Nccl(_) => self.queue_message(queue, piece),
            Method::Reduce => {
                let src = match self.path.gpu_at(self.hop.from) {
                    Some(_) => piece.src,
                    None => queue.device.address_of_ours(self.scope, piece.src)?,
                };
                let operator = Operator {
                    number: Number::I32,
                    reduction: Reduction::Sum,
                };
                let arguments = ReduceArguments::new(operator, &[src], piece.dst, piece.bytes);
                queue.launch(self.scope, self.job.timeout, Launch::Reduce(&arguments))
            }
            // The peer call would break a capture, and in a graph the plain one does the same.
            Method::Peer | Method::Driver if !self.path.is_captured => {
                let src = self.device_of(self.hop.from)?.handle;
                let dst = self.device_of(self.hop.to)?.handle;
                queue.enqueue(self.scope, self.job.timeout, |driver, stream| {
                    driver.copy_peer(piece, dst, src, stream)
                })
            }
            _ => queue.enqueue(self.scope, self.job.timeout, |driver, stream| {
                driver.copy(piece, stream)
            }),
        }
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
            communicator.wait_until_ended_within_gate();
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
