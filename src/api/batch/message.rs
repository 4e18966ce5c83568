//! The message that a batch's moves fill before a group sends it, or empty once a group has received it.

use bytemuck::Pod;

use super::held::{TypedBuffer, section_of};
use super::{Batch, BufferKey};
use crate::api::buffers::bytes_of;
use crate::api::{Ferry, Receipt};
use crate::engine::Completion;
use crate::error::Result;
use crate::executor::Buffers;
use crate::lifetime::{CapturedUse, Reserved};
use crate::memory::{Borrower, DeviceBuffer, Region};

impl Batch<'_> {
    /// Adds `len` elements to the end of the batch's message, as a buffer that moves may read and
    /// write. [`Group::send_batch`](crate::Group::send_batch) makes the moves and then sends the
    /// message, and [`Group::recv_batch`](crate::Group::recv_batch) receives it and then makes them.
    ///
    /// The sections lie end to end, so the other rank may cut the message differently, or use a plain
    /// buffer. The batch keeps the message on the group's GPU until it is dropped.
    ///
    /// # Errors
    /// [`Error::Invalid`](crate::Error::Invalid) if no memory could hold the message.
    pub fn add_to_message<T: Pod>(&mut self, len: usize) -> Result<BufferKey<T, ()>> {
        let start = self.message.bytes;
        self.message.bytes = bytes_of::<u8>(start + bytes_of::<T>(len)?)?;
        let section = TypedBuffer::of_message(start..self.message.bytes);
        Ok(self.add(section, true).untyped())
    }

    /// For a batch that [`Ferry::prepare_message`] has accepted.
    pub(in crate::api) fn lend_message<'a>(
        &'a mut self,
        borrower: &Borrower<'a>,
    ) -> Result<Region<'a>> {
        let message = self.message.lend(borrower)?;
        section_of(message.as_ref(), &(0..self.message.bytes))
    }
}

impl Ferry {
    /// Gives the batch its message on `gpu`, and checks its moves.
    pub(in crate::api) fn prepare_message(&self, batch: &mut Batch, gpu: usize) -> Result<()> {
        let message = &mut batch.message;
        let fits = |buffer: &DeviceBuffer<u8>| (buffer.gpu(), buffer.len()) == (gpu, message.bytes);
        if !message.buffer.as_ref().is_some_and(fits) {
            message.buffer = Some(self.alloc(gpu, message.bytes)?);
        }
        self.with_jobs(&self.borrower(), batch, |_, _| Ok(()))
            .map(drop)
    }

    /// Those of the batch's buffers that a caller's graph uses, each taken whole. The batch need not have its message yet.
    pub(in crate::api) fn memory_in_graphs(&self, batch: &mut Batch) -> Vec<CapturedUse> {
        let borrower = self.borrower();
        let (no_message, mut uses) = (Region::pageable(batch.message.bytes), Vec::new());
        for entry in &mut batch.buffers.entries {
            // The batch's check gives that error, and the other buffers then lose their message too.
            let Ok(region) = entry.buffer.lend(&borrower, Some(&no_message)) else {
                continue;
            };
            let region = [region];
            let buffers = match entry.is_writable {
                true => Buffers::new(None, &region, &[]),
                false => Buffers::new(region.first(), &[], &[]),
            };
            uses.extend(buffers.as_captured());
        }
        uses.retain(|used| !used.allocation.graph_uses.is_empty());
        uses
    }

    /// [Reserves](crate::lifetime::Runtime::reserve) all that the batch's moves touch.
    pub(in crate::api) fn reserve_for_message(
        &self,
        batch: &mut Batch,
        gpu: usize,
    ) -> Result<Option<Reserved>> {
        let (borrower, whole) = (self.borrower(), self.memory_in_graphs(batch));
        if whole.is_empty() {
            return Ok(None);
        }
        let reserve = |uses| borrower.runtime.reserve(&borrower.scope, uses);
        let touched = self.prepare_message(batch, gpu).and_then(|()| {
            self.with_jobs(&borrower, batch, |jobs, _| Ok(jobs.buffers().as_captured()))
        });
        match touched {
            Ok(uses) => reserve(uses.unwrap_or_default()),
            // The message is lost, and it might have been for any of the bytes.
            Err(error) => match reserve(whole)? {
                Some(reserved) => reserved.end(Err(error)),
                None => Err(error),
            },
        }
    }

    /// Makes the batch's moves as one step of a group's call, which has reported earlier failures
    /// already. A route that is forced is for the message, and not for these.
    pub(in crate::api) fn run_moves_of_message(&self, batch: &mut Batch) -> Result<Receipt> {
        let ferry = self.with_options(|options| (options.route, options.progress) = (None, None));
        let borrower = ferry.borrower();
        let queued = ferry.with_jobs(&borrower, batch, |jobs, _| {
            let run = || {
                ferry
                    .engine
                    .run_batch(&borrower.scope, &ferry.options, jobs)
            };
            jobs.buffers().run_call(&borrower.has_written, run)
        })?;
        Ok(self.receipt(
            None,
            queued.map_or(Completion::Over, |(_, completion)| completion),
        ))
    }
}
