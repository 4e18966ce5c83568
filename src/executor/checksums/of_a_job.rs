//! Queues the sums of one job's inputs and outputs round its copies, and then their comparison.

use std::cell::{Cell, OnceCell, RefCell};
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::launches::Launches;
use super::on_the_way::SummedChunk;
use crate::device::{Blame, Fence, Queue};
use crate::driver::checksum_arguments::{Purpose, step};
use crate::error::Result;
use crate::executor::cursor::Cursor;
use crate::executor::pipeline::BoundPipeline;
use crate::layout::CONTIGUOUS_UNIT;
use crate::lifetime::Ledger;
use crate::plan::path::Buffer;
use crate::program::{Chunking, Crossings, Member, Stage, Step, Tally};

/// A GPU sums a shorter job in about the time that a handover to another stream takes.
const SHORTEST_FOR_A_STREAM: usize = 2 << 20;
/// From this size, most of an output is summed while the rest arrives.
const SHORTEST_TO_FOLLOW: usize = 8 << 20;
/// That rest is this fraction of the whole. A GPU reads its memory at least four times as fast as any link fills it. Each further
/// piece would be another kernel, which may have to wait for the caller's.
const REST_DIVISOR: usize = 5;

/// Where a member's sums are queued.
enum ChecksumStream<'a> {
    Beside(Queue<'a>),
    /// One of the job's own streams, by the numbers of its pipeline and of itself.
    Among(usize, usize),
}

struct MemberState<'a> {
    /// The CPU has none, and nor has another rank.
    stream: Option<ChecksumStream<'a>>,
    /// The end of the sums of its inputs, if any other stream must wait for that.
    inputs_summed: OnceCell<Fence>,
}

/// How far behind a pipeline's copies the sums of its outputs are.
#[derive(Default)]
struct Following {
    /// So many chunks are summed once this many more stages have queued them.
    chunks: usize,
    stages_left: Cell<usize>,
}

pub(in crate::executor) struct JobChecksums<'a> {
    crossings: &'a Crossings,
    pub ledger: Arc<Ledger>,
    /// A rank has none, since the hosts compare what the ranks have published.
    pub blame: Option<&'a Blame>,
    members: SmallVec<[MemberState<'a>; 2]>,
    /// For each of the cursor's pipelines.
    following: SmallVec<[Following; 1]>,
    cpu_row: RefCell<Vec<u64>>,
}

impl<'a> JobChecksums<'a> {
    /// The streams that it has beside the job's.
    pub fn queues(&self) -> impl Iterator<Item = &Queue<'a>> {
        self.members
            .iter()
            .filter_map(|member| match &member.stream {
                Some(ChecksumStream::Beside(queue)) => Some(queue),
                _ => None,
            })
    }

    /// `None` unless the operation sums its own chunks.
    pub fn of_chunk(
        &self,
        bound: &BoundPipeline,
        operation: usize,
        chunk: usize,
    ) -> Option<SummedChunk<'_>> {
        Some(SummedChunk {
            tallies: self.crossings.pipelines[bound.index]
                .operations
                .get(&operation)?,
            ledger: &self.ledger,
            cpu_row: &self.cpu_row,
            offset: bound.chunking.bytes_of(chunk).start,
        })
    }

    fn is_beside(&self, member: usize) -> bool {
        matches!(self.members[member].stream, Some(ChecksumStream::Beside(_)))
    }
}

fn outputs_written_by(bound: &BoundPipeline, stage: &Stage) -> impl Iterator<Item = usize> {
    stage.steps.iter().filter_map(|step| match *step {
        Step::Run(operation) => match bound.pipeline.schedule.operations[operation].to {
            Buffer::Output(output) => Some(output),
            _ => None,
        },
        _ => None,
    })
}

impl<'a> BoundPipeline<'a> {
    /// Its stages here that write to an output.
    fn writing_stages(&self) -> impl Iterator<Item = (&Stage, &Queue<'a>)> {
        let stages = self.pipeline.stages.iter().enumerate();
        let writing = stages.filter(|(_, stage)| outputs_written_by(self, stage).next().is_some());
        writing.filter_map(|(number, stage)| Some((stage, self.queue_of(number)?)))
    }

    fn plan_to_follow(&mut self, unit: usize) -> Following {
        let bytes = self.chunking.bytes();
        let most = bytes.len() - bytes.len() / REST_DIVISOR;
        // With no slots to fill, its chunks are as long as they may be, and seldom end where the rest begins.
        if self.pipeline.channels.is_empty() {
            let chunk_bytes = most / most.div_ceil(self.chunking.chunk_bytes);
            self.chunking = Chunking::with_chunks(
                self.pipeline,
                chunk_bytes.max(1),
                bytes,
                self.channels.capacity,
                unit,
            );
        }
        Following {
            chunks: most / self.chunking.chunk_bytes,
            stages_left: Cell::new(self.writing_stages().count()),
        }
    }
}

impl<'a> Cursor<'a> {
    /// To be called once its pipelines are bound. `lease` is given a member's GPU, whether that receives, and whether the job
    /// has no stream of its own there, in which case `lease` must find one.
    pub(in crate::executor) fn add_checksums(
        &mut self,
        (crossings, blame): (&'a Crossings, Option<&'a Blame>),
        ledger: Arc<Ledger>,
        mut lease: impl FnMut(usize, bool, bool) -> Result<Option<Queue<'a>>>,
    ) -> Result<()> {
        let (bytes, mut members) = (self.job.bytes().len(), SmallVec::<[MemberState; 2]>::new());
        for (index, member) in crossings.members.iter().enumerate() {
            let mut stream = None;
            if let Some(gpu) = ledger.gpu_of(index) {
                let own = self
                    .pipelines
                    .iter()
                    .enumerate()
                    .rev()
                    .find_map(|(index, bound)| {
                        let is_there = |queue: &Option<Queue>| {
                            queue.as_ref().is_some_and(|queue| queue.device.gpu == gpu)
                        };
                        Some(ChecksumStream::Among(
                            index,
                            bound.queues.iter().rposition(is_there)?,
                        ))
                    });
                let beside = match own {
                    Some(_) if bytes < SHORTEST_FOR_A_STREAM => None,
                    _ => lease(gpu, member.receives, own.is_none())?,
                };
                stream = beside.map(ChecksumStream::Beside).or(own);
            }
            members.push(MemberState {
                stream,
                inputs_summed: OnceCell::new(),
            });
        }
        let can_follow = |(state, member): (&MemberState, &Member)| {
            !member.outputs.is_empty() && matches!(state.stream, Some(ChecksumStream::Beside(_)))
        };
        // The next window's copies hide a window's sums.
        let follows = bytes >= SHORTEST_TO_FOLLOW
            && self.job.window.is_none()
            && members.iter().zip(&crossings.members).any(can_follow);
        let unit = self
            .job
            .collective
            .map_or(self.job.moves.unit(), |_| CONTIGUOUS_UNIT);
        let following = self.pipelines.iter_mut().map(|bound| match follows {
            true => bound.plan_to_follow(unit),
            false => Following::default(),
        });
        let has_a_cpu = blame.is_some() && crossings.members[0].gpu.is_none();
        self.checksums = Some(JobChecksums {
            following: following.collect(),
            cpu_row: RefCell::new(vec![0; if has_a_cpu { 2 * members.len() } else { 0 }]),
            crossings,
            ledger,
            blame,
            members,
        });
        Ok(())
    }

    /// The members that have a stream here.
    fn summing_members<'c>(
        &'c self,
        checksums: &'c JobChecksums<'a>,
    ) -> impl Iterator<Item = (usize, &'c Queue<'a>)> + Clone {
        checksums
            .members
            .iter()
            .enumerate()
            .filter_map(|(member, state)| {
                let queue = match state.stream.as_ref()? {
                    ChecksumStream::Beside(queue) => queue,
                    &ChecksumStream::Among(pipeline, stream) => {
                        self.pipelines[pipeline].queues[stream].as_ref()?
                    }
                };
                Some((member, queue))
            })
    }

    fn launches<'c>(
        &'c self,
        checksums: &JobChecksums,
        (member, queue): (usize, &'c Queue<'a>),
    ) -> Launches<'c, 'a> {
        Launches::new(
            self.scope,
            queue,
            (&checksums.ledger, member),
            self.job.timeout,
        )
    }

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
    fn add_ends(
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

    /// Queues the sums that must come before the job's first copies, or else those that can run beside them. The host
    /// queues the copies first where it can, since they take longer.
    #[inline]
    pub(in crate::executor) fn sum_inputs(&self, is_before_copies: bool) -> Result<()> {
        let Some(checksums) = &self.checksums else {
            return Ok(());
        };
        checksums.ledger.begin();
        for (member, queue) in self.summing_members(checksums) {
            let (is_beside, is_in_place) = (checksums.is_beside(member), self.is_in_place());
            if is_before_copies != (is_in_place || !is_beside) {
                continue;
            }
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
            if is_in_place || is_beside && !receives {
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
        let mut fences: Vec<(&Queue, Fence)> = Vec::new();
        for (member, queue) in self
            .summing_members(checksums)
            .filter(|(member, _)| checksums.is_beside(*member))
        {
            let outputs = &checksums.crossings.members[member].outputs;
            let writes_here = |stage: &Stage| {
                outputs_written_by(bound, stage).any(|output| outputs.contains(&output))
            };
            for (_, writer) in bound
                .writing_stages()
                .filter(|(stage, _)| writes_here(stage))
            {
                let known = fences
                    .iter()
                    .position(|known| std::ptr::eq(known.0, writer));
                if known.is_none() {
                    fences.push((writer, writer.fence(self.scope, &[])?));
                }
                queue.wait_for(self.scope, &fences[known.unwrap_or(fences.len() - 1)].1)?;
            }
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

    /// Adds what a member has received and not yet summed.
    fn add_the_rest(
        &self,
        launches: &mut Launches,
        checksums: &JobChecksums,
        member: usize,
    ) -> Result<()> {
        for (bound, following) in self.pipelines.iter().zip(&checksums.following) {
            let has_followed = checksums.is_beside(member) && following.stages_left.get() == 0;
            let start = bound
                .chunking
                .bytes_of(if has_followed { following.chunks } else { 0 })
                .start;
            self.add_ends(
                launches,
                (checksums, bound),
                (member, Purpose::Received),
                start..bound.chunking.bytes().end,
            )?;
        }
        launches.then(step::PUBLISH);
        Ok(())
    }

    /// Adds the comparison, and all that the job writes to the member's outputs.
    fn add_comparison(
        &self,
        launches: &mut Launches,
        checksums: &JobChecksums,
        member: usize,
        reports: bool,
    ) -> Result<()> {
        launches.then(step::COMPARE | if reports { step::REPORT } else { 0 });
        for &output in &checksums.crossings.members[member].outputs {
            let (buffer, tally) = (Buffer::Output(output), Tally::spoiled(member));
            let Some(operands) = self.job.collective else {
                launches.add_moves(self.job, buffer, self.job.bytes(), tally)?;
                continue;
            };
            let mut ranges = SmallVec::<[(u64, usize); 1]>::new();
            operands.for_each_range(
                self.job.window.map(|_| self.job.bytes()),
                |each, region, bytes| {
                    ranges.extend(
                        (each == buffer)
                            .then(|| (region.address + bytes.start as u64, bytes.len())),
                    );
                },
            );
            // In place, an input is listed as its output too.
            ranges.sort_unstable();
            ranges.dedup();
            ranges
                .into_iter()
                .try_for_each(|(address, bytes)| launches.add_contiguous(address, bytes, tally))?;
        }
        Ok(())
    }

    /// Queues the last sums and the comparison, after the fences that end the job's `copies`. It gives the stream
    /// that then comes after all of that.
    pub(in crate::executor) fn compare<'c>(
        &'c self,
        checksums: &'c JobChecksums<'a>,
        copies: &[Fence],
    ) -> Result<&'c Queue<'a>> {
        let (scope, members) = (self.scope, &checksums.crossings.members);
        let wait_for = |queue: &Queue, fences: &[Fence]| {
            fences
                .iter()
                .try_for_each(|fence| queue.wait_for(scope, fence))
        };
        if !checksums.cpu_row.borrow().is_empty() {
            checksums.ledger.publish(0, &checksums.cpu_row.borrow());
        }
        let here = self.summing_members(checksums);
        let mut spoilers = here
            .clone()
            .filter(|&(member, _)| !members[member].outputs.is_empty());
        let receiver = here.clone().find(|&(member, _)| members[member].receives);
        let last = (spoilers.next().or(receiver).or(here.clone().next()))
            .expect("some member has a stream here");

        let mut published = SmallVec::<[Fence; 2]>::new();
        for (member, queue) in here.filter(|&(member, _)| member != last.0) {
            if !members[member].receives {
                published.extend(checksums.members[member].inputs_summed.get().cloned());
                continue;
            }
            wait_for(queue, copies)?;
            let mut launches = self.launches(checksums, (member, queue));
            self.add_the_rest(&mut launches, checksums, member)?;
            launches.flush()?;
            published.push(queue.fence(scope, &[])?);
        }
        wait_for(last.1, copies)?;
        let mut launches = self.launches(checksums, last);
        if members[last.0].receives {
            self.add_the_rest(&mut launches, checksums, last.0)?;
        }
        // With several to compare, each must first have all the others' rows. The last one's own sums need not wait for those.
        let has_others = spoilers.clone().next().is_some();
        if has_others {
            launches.flush()?;
        }
        wait_for(last.1, &published)?;
        let all_published = has_others.then(|| last.1.fence(scope, &[])).transpose()?;
        if checksums.blame.is_some() {
            self.add_comparison(&mut launches, checksums, last.0, true)?;
        }
        launches.flush()?;
        for (member, queue) in spoilers {
            wait_for(queue, all_published.as_slice())?;
            let mut launches = self.launches(checksums, (member, queue));
            self.add_comparison(&mut launches, checksums, member, false)?;
            launches.flush()?;
            last.1.wait_for(scope, &queue.fence(scope, &[])?)?;
        }
        Ok(last.1)
    }
}
