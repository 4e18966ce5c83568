//! Queues one operation of a schedule for one chunk: finds its addresses, and picks its call.

use std::ops::Range;

use smallvec::SmallVec;

use super::checksums::{JobChecksums, SummedChunk};
use super::cpu_reduce::{CpuThreads, HostChecksum, HostReduction};
use super::driver_calls::HopCopy;
use super::job::Job;
use super::pipeline::BoundPipeline;
use crate::device::{Queue, cancellation};
use crate::driver::checksum_arguments::Purpose;
use crate::driver::kernel::{Launch, MOST_INPUTS, ReduceArguments};
use crate::driver::{ContextScope, Piece};
use crate::error::Result;
use crate::layout::Layout;
use crate::lifetime::Runtime;
use crate::plan::path::{Buffer, Location};
use crate::plan::schedule::{Action, Operation};
use crate::reduce::Operator;

/// One chunk of every part.
pub(super) struct Chunk<'c, 'a> {
    pub scope: &'a ContextScope<'a>,
    pub runtime: &'a Runtime,
    pub threads: &'a CpuThreads,
    pub job: &'a Job<'a>,
    pub bound: &'c BoundPipeline<'a>,
    pub number: usize,
    pub checksums: Option<&'c JobChecksums<'a>>,
}

impl Chunk<'_, '_> {
    /// Where the chunk lies in the operation's part. The range is empty if that part has ended.
    #[inline]
    pub fn bytes_in(&self, operation: &Operation) -> Range<usize> {
        let bytes = self.bound.chunking.bytes_of(self.number);
        match self.bound.extents.get(operation.part) {
            Some(extent) => bytes.start..bytes.end.min(extent.bytes).max(bytes.start),
            None => bytes,
        }
    }

    fn slot(&self) -> usize {
        self.bound.chunking.whole_slot_of(self.number).start
    }

    /// For a collective, a channel, or a chunk that lies within one contiguous move.
    #[inline]
    pub fn address(&self, buffer: Buffer, part: usize) -> u64 {
        let (start, first) = (
            self.bound.chunking.bytes_of(self.number).start,
            &self.job.moves.first,
        );
        let (region, offset) = match (buffer, self.job.collective) {
            (Buffer::Channel(channel), _) => {
                return self.bound.channels.address(channel, self.slot());
            }
            (Buffer::Input(member), Some(all)) => {
                (all.inputs[member], self.bound.extents[part].src + start)
            }
            (Buffer::Output(member), Some(all)) => {
                (all.outputs[member], self.bound.extents[part].dst + start)
            }
            (Buffer::Input(_), None) => (first.src, start - first.start),
            (Buffer::Output(index), None) => (&first.dsts[index], start - first.start),
        };
        region.address + offset as u64
    }

    fn inputs_of(&self, operation: &Operation) -> SmallVec<[u64; MOST_INPUTS]> {
        let inputs = operation.from.iter();
        inputs
            .map(|&buffer| self.address(buffer, operation.part))
            .collect()
    }

    fn operator(&self) -> Operator {
        let operator = self.job.collective.and_then(|operands| operands.operator);
        operator.expect("a collective that reduces has an operator")
    }

    fn summed(&self, operation: usize) -> Option<SummedChunk<'_>> {
        self.checksums?.of_chunk(self.bound, operation, self.number)
    }

    /// With no queue the CPU copies, at once. The operation has some bytes in this chunk.
    #[inline]
    pub fn run(&self, queue: Option<&Queue>, number: usize) -> Result<()> {
        let (operation, summed) = (
            &self.bound.pipeline.schedule.operations[number],
            self.summed(number),
        );
        let Action::Copy { path, hop } = operation.action else {
            return self.queue_reduction(
                queue.expect("the CPU reduces all at once"),
                operation,
                summed,
            );
        };
        let Some((summed, stream)) = summed.zip(queue) else {
            return self.copy(queue, operation, (path, hop));
        };
        summed.queue_beside_a_copy(self, stream, operation, Purpose::Received)?;
        self.copy(queue, operation, (path, hop))?;
        summed.queue_beside_a_copy(self, stream, operation, Purpose::Sent)
    }

    #[inline]
    fn copy(
        &self,
        queue: Option<&Queue>,
        operation: &Operation,
        (path, hop): (usize, usize),
    ) -> Result<()> {
        let paths = &self.bound.pipeline.schedule.paths;
        let copy = HopCopy {
            scope: self.scope,
            runtime: self.runtime,
            job: self.job,
            path: &paths[path],
            hop: paths[path].hops[hop],
            channels: &self.bound.channels,
            communicator: self.bound.communicators.get(path).and_then(Option::as_ref),
            bytes: self.bytes_in(operation),
            slot: self.slot(),
        };
        let Some(queue) = queue else {
            return cancellation::check().and_then(|()| copy.run_on_cpu(self.threads.cores));
        };
        let (from, to, first) = (operation.from[0], operation.to, &self.job.moves.first);
        let is_one_piece = self.job.collective.is_some()
            || matches!((from, to), (Buffer::Channel(_), Buffer::Channel(_)))
            || matches!(first.layout, Layout::Contiguous(_)) && copy.bytes.end <= first.end();
        if !is_one_piece {
            return copy.queue_scattered(queue);
        }
        let [src, dst] = [from, to].map(|buffer| self.address(buffer, operation.part));
        // A rank's input and output may share its own part.
        if src == dst {
            return Ok(());
        }
        let bytes = copy.bytes.len();
        copy.queue_piece(queue, Piece { dst, src, bytes })
    }

    fn queue_reduction(
        &self,
        queue: &Queue,
        operation: &Operation,
        summed: Option<SummedChunk>,
    ) -> Result<()> {
        let mut srcs = self.inputs_of(operation);
        for (src, &buffer) in srcs.iter_mut().zip(&operation.from) {
            if let Location::Host(_) = self.bound.pipeline.schedule.location(buffer) {
                *src = queue.device.address_of_ours(self.scope, *src)?;
            }
        }
        let dst = self.address(operation.to, operation.part);
        let bytes = self.bytes_in(operation).len();
        let mut arguments = ReduceArguments::new(self.operator(), &srcs, dst, bytes);
        summed.inspect(|summed| summed.add_to(&mut arguments));
        queue.launch(self.scope, self.job.timeout, Launch::Reduce(&arguments))
    }

    /// The CPU's reductions, whose inputs have arrived and whose outputs' slots are free.
    pub fn reduce_on_cpu(&self) -> Result<()> {
        let schedule = &self.bound.pipeline.schedule;
        let on_cpu = || {
            schedule
                .operations
                .iter()
                .enumerate()
                .filter(|(_, it)| it.stream.is_none())
        };
        let tallies = |number| {
            self.summed(number)
                .into_iter()
                .flat_map(SummedChunk::on_the_cpu)
        };
        let task = |(number, operation): (usize, &Operation)| HostReduction {
            location: schedule.location(operation.to),
            inputs: self.inputs_of(operation),
            output: self.address(operation.to, operation.part),
            bytes: self.bytes_in(operation).len(),
            checksums: tallies(number)
                .map(|(input, tally)| HostChecksum::new(input, tally.position))
                .collect(),
        };
        let tasks: Vec<_> = on_cpu().map(task).collect();
        // SAFETY: each buffer of the CPU's is a slot of a host ring that this job holds. Its operations are
        // all in one stage, as compiling has checked. That stage has waited for every copy that writes the
        // inputs or reads the outputs, and no two channels overlap.
        unsafe {
            self.threads
                .run(&*self.runtime.driver, self.operator(), &tasks)?;
        }
        for ((number, _), task) in on_cpu().zip(tasks) {
            for ((_, tally), checksum) in tallies(number).zip(task.checksums) {
                self.summed(number)
                    .inspect(|summed| summed.add_on_the_cpu(tally, checksum.sum()));
            }
        }
        Ok(())
    }
}
