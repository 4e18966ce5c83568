//! Queues the sums of a job's inputs beside its copies, and those of most of its outputs behind them.

use std::ops::Range;

use smallvec::SmallVec;

use super::launches::Launches;
use super::of_a_job::{JobChecksums, outputs_written_by};
use crate::device::{Fence, Queue};
use crate::driver::checksum_arguments::{Purpose, step};
use crate::error::Result;
use crate::executor::cursor::Cursor;
use crate::executor::pipeline::BoundPipeline;
use crate::plan::path::Buffer;
use crate::program::{Step, Tally};

/// Where some of a job's streams have got to. Each is marked once, however many members wait for it.
pub(super) type Marks<'c, 'a> = Vec<(&'c Queue<'a>, Fence)>;

impl<'a> Cursor<'a> {
    /// Adds these bytes of one part of an input or an output.
    fn add_end(
        &self,
        launches: &mut Launches,
        bound: &BoundPipeline<'a>,
        (buffer, part): (Buffer, usize),
        bytes: Range<usize>,
        tally: Tally,
    ) -> Result<()> {
        let Some(extent) = bound.extents.get(part) else {
            return launches.add_moves(self.job, buffer, bytes, tally);
        };
        let address = self.chunk(bound, 0).address(buffer, part) + bytes.start as u64;
        launches.add_contiguous(
            address,
            bytes.end.min(extent.bytes).saturating_sub(bytes.start),
            tally.after(bytes.start),
        )
    }

    /// Adds these bytes of all that a member sends, or receives, in one pipeline.
    pub(super) fn add_ends(
        &self,
        launches: &mut Launches,
        (checksums, bound): (&JobChecksums, &BoundPipeline<'a>),
        wanted: (usize, Purpose),
        bytes: Range<usize>,
    ) -> Result<()> {
        let ends = checksums.crossings.pipelines[bound.index].ends.iter();
        ends.filter(|end| (end.tally.member, end.tally.purpose) == wanted)
            .try_for_each(|end| {
                self.add_end(
                    launches,
                    bound,
                    (end.buffer, end.part),
                    bytes.clone(),
                    end.tally,
                )
            })
    }

    fn is_in_place(&self) -> bool {
        self.job
            .collective
            .is_some_and(|operands| operands.shape.is_in_place)
    }

    /// To be called twice: before the job's first copies are queued, and once those are well ahead. A job in place sums its inputs
    /// at the first call, since its copies overwrite them. Any other does at the second, so that its copies start sooner.
    #[inline]
    pub(in crate::executor) fn sum_inputs(&self, is_before_copies: bool) -> Result<()> {
        let Some(checksums) = &self.checksums else {
            return Ok(());
        };
        checksums.ledger.begin();
        let is_in_place = self.is_in_place();
        for (member, queue) in self
            .summing_members(checksums)
            .filter(|_| is_before_copies == is_in_place)
        {
            let ends = self
                .pipelines
                .iter()
                .flat_map(|bound| &checksums.crossings.pipelines[bound.index].ends);
            let mut buffers = SmallVec::<[Buffer; 2]>::new();
            for end in ends.filter(|end| end.tally.member == member) {
                if let Buffer::Input(input) = end.buffer {
                    // In place, an input counts as its output.
                    buffers.push(if is_in_place {
                        Buffer::Output(input)
                    } else {
                        end.buffer
                    });
                }
            }
            self.earlier_users
                .of(&buffers)
                .try_for_each(|fence| queue.wait_for(self.scope, fence))?;
            let mut launches = self.launches(checksums, (member, queue));
            for bound in &self.pipelines {
                self.add_ends(
                    &mut launches,
                    (checksums, bound),
                    (member, Purpose::Sent),
                    bound.chunking.bytes(),
                )?;
            }
            let receives = checksums.crossings.members[member].receives;
            launches.then(if receives { 0 } else { step::PUBLISH });
            launches.flush()?;
            if is_in_place || !receives && !self.is_joining(queue) {
                _ = checksums.members[member]
                    .inputs_summed
                    .set(queue.fence(self.scope, &[])?);
            }
        }
        Ok(())
    }

    /// In place, what must pass before an output is first written.
    pub(in crate::executor) fn sum_of_input_under(&self, output: usize) -> Option<&Fence> {
        let checksums = self.checksums.as_ref().filter(|_| self.is_in_place())?;
        let gpu = self.job.collective?.shape.outputs[output].gpu();
        let member = checksums
            .crossings
            .members
            .iter()
            .position(|member| member.gpu == gpu)?;
        checksums.members[member].inputs_summed.get()
    }

    /// Makes a member's stream wait for all that a pipeline has queued so far of its outputs' writes, and of its sums on the way.
    pub(super) fn wait_for_arrivals<'c>(
        &self,
        (checksums, bound): (&JobChecksums, &'c BoundPipeline<'a>),
        (member, queue): (usize, &Queue),
        marks: &mut Marks<'c, 'a>,
    ) -> Result<()> {
        let (outputs, summed) = (
            &checksums.crossings.members[member].outputs,
            &checksums.crossings.pipelines[bound.index],
        );
        for (number, stage) in bound.pipeline.stages.iter().enumerate() {
            let Some(theirs) = bound
                .queue_of(number)
                .filter(|&theirs| !std::ptr::eq(theirs, queue))
            else {
                continue;
            };
            let sums_on_the_way = |step: &Step| matches!(step, Step::Run(operation) if summed.operations.contains_key(operation));
            if outputs_written_by(bound, stage).any(|output| outputs.contains(&output))
                || theirs.device.gpu == queue.device.gpu && stage.steps.iter().any(sums_on_the_way)
            {
                let known = marks.iter().position(|mark| std::ptr::eq(mark.0, theirs));
                if known.is_none() {
                    marks.push((theirs, theirs.fence(self.scope, &[])?));
                }
                queue.wait_for(self.scope, &marks[known.unwrap_or(marks.len() - 1)].1)?;
            }
        }
        Ok(())
    }

    /// To be called after each stage has queued a chunk.
    #[inline]
    pub(in crate::executor) fn follow(
        &self,
        index: usize,
        number: usize,
        chunk: usize,
    ) -> Result<()> {
        let Some(checksums) = &self.checksums else {
            return Ok(());
        };
        let (bound, following) = (&self.pipelines[index], &checksums.following[index]);
        if chunk + 1 != following.chunks
            || bound.queue_of(number).is_none()
            || outputs_written_by(bound, &bound.pipeline.stages[number])
                .next()
                .is_none()
            || following
                .stages_left
                .replace(following.stages_left.get() - 1)
                > 1
        {
            return Ok(());
        }
        let mut marks = Marks::new();
        for (member, queue) in self
            .summing_members(checksums)
            .filter(|(member, _)| checksums.is_beside(*member))
        {
            self.wait_for_arrivals((checksums, bound), (member, queue), &mut marks)?;
            let mut launches = self.launches(checksums, (member, queue));
            let bytes = bound.chunking.bytes().start..bound.chunking.bytes_of(chunk).end;
            self.add_ends(
                &mut launches,
                (checksums, bound),
                (member, Purpose::Received),
                bytes,
            )?;
            launches.flush()?;
        }
        Ok(())
    }
}
