//! What one job keeps for its checksums: its ledger, the stream on which each member sums, and how far those have got.

use std::cell::{Cell, OnceCell, RefCell};
use std::sync::Arc;

use smallvec::SmallVec;

use super::launches::Launches;
use super::on_the_way::SummedChunk;
use super::setup::Checked;
use crate::device::{Blame, Fence, Queue};
use crate::error::Result;
use crate::executor::cursor::Cursor;
use crate::executor::pipeline::BoundPipeline;
use crate::layout::CONTIGUOUS_UNIT;
use crate::lifetime::Ledger;
use crate::plan::path::Buffer;
use crate::program::{Chunking, Crossings, Member, Stage, Step};

/// A GPU sums a shorter job in about the time that a handover to another stream takes.
const SHORTEST_FOR_A_STREAM: usize = 2 << 20;
/// From this size, most of an output is summed while the rest arrives.
const SHORTEST_TO_FOLLOW: usize = 8 << 20;
/// That rest is this fraction of the whole. A GPU reads its memory at least four times as fast as any link fills it. Each further
/// piece would be another kernel, which may have to wait for the caller's.
const REST_DIVISOR: usize = 5;
/// A job whose sums follow its copies takes the host about this long for each stage that writes an output. A job that is quicker would only wait for the host.
const HOST_SECONDS_A_STAGE: f64 = 10e-6;

/// Where a member's sums are queued.
enum ChecksumStream<'a> {
    Beside(Queue<'a>),
    /// One of the job's own streams, by the numbers of its pipeline and of itself.
    Among(usize, usize),
}

pub(super) struct MemberState<'a> {
    /// The CPU has none, and nor has another rank.
    stream: Option<ChecksumStream<'a>>,
    /// The end of the sums of its inputs, if any other stream must wait for that.
    pub(super) inputs_summed: OnceCell<Fence>,
}

/// How far behind a pipeline's copies the sums of its outputs are.
#[derive(Default)]
pub(super) struct Following {
    /// So many chunks are summed once this many more stages have queued them.
    pub(super) chunks: usize,
    pub(super) stages_left: Cell<usize>,
}

pub(in crate::executor) struct JobChecksums<'a> {
    pub(super) crossings: &'a Crossings,
    pub ledger: Arc<Ledger>,
    /// A rank has none, since the hosts compare what the ranks have published.
    pub blame: Option<&'a Blame>,
    /// Whether the host would not miss a lost verdict, or only after a launch had sent the bytes to another rank.
    pub insists: bool,
    /// In a caller's graph, the host's address of the count that a difference raises.
    pub failure_count: Option<u64>,
    pub(super) members: SmallVec<[MemberState<'a>; 2]>,
    /// For each of the cursor's pipelines.
    pub(super) following: SmallVec<[Following; 1]>,
    pub(super) cpu_row: RefCell<Vec<u64>>,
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

    pub(super) fn is_beside(&self, member: usize) -> bool {
        matches!(self.members[member].stream, Some(ChecksumStream::Beside(_)))
    }
}

pub(super) fn outputs_written_by(
    bound: &BoundPipeline,
    stage: &Stage,
) -> impl Iterator<Item = usize> {
    stage.steps.iter().filter_map(|step| match *step {
        Step::Run(operation) => match bound.pipeline.schedule.operations[operation].to {
            Buffer::Output(output) => Some(output),
            _ => None,
        },
        _ => None,
    })
}

impl<'a> BoundPipeline<'a> {
    /// How many of its stages here write to an output.
    fn writing_stages(&self) -> usize {
        let stages = self.pipeline.stages.iter().enumerate();
        let writing = stages.filter(|(_, stage)| outputs_written_by(self, stage).next().is_some());
        writing
            .filter(|(number, _)| self.queue_of(*number).is_some())
            .count()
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
            chunks: ((most + self.chunking.chunk_bytes / 4) / self.chunking.chunk_bytes)
                .min(self.chunking.chunks - 1),
            stages_left: Cell::new(self.writing_stages()),
        }
    }
}

impl<'a> Cursor<'a> {
    /// To be called once its pipelines are bound. A rank has no `checked`. `lease` is given a member's GPU, whether that receives, and whether the job
    /// has no stream of its own there, in which case `lease` must find one.
    pub(in crate::executor) fn add_checksums(
        &mut self,
        (crossings, checked): (&'a Crossings, Option<&'a Checked>),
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
        let hides_the_host = |checked: &Checked| {
            let stages: usize = self
                .pipelines
                .iter()
                .map(BoundPipeline::writing_stages)
                .sum();
            bytes as f64 * checked.seconds_a_byte >= stages as f64 * HOST_SECONDS_A_STAGE
        };
        // The next window's copies hide a window's sums.
        let follows = bytes >= SHORTEST_TO_FOLLOW
            && self.job.window.is_none()
            && checked.is_none_or(hides_the_host)
            && members.iter().zip(&crossings.members).any(can_follow);
        let unit = self
            .job
            .collective
            .map_or(self.job.moves.unit(), |_| CONTIGUOUS_UNIT);
        let following = self.pipelines.iter_mut().map(|bound| match follows {
            true => bound.plan_to_follow(unit),
            false => Following::default(),
        });
        let blame = checked.map(|checked| &checked.blame);
        let has_a_cpu = blame.is_some() && crossings.members[0].gpu.is_none();
        self.checksums = Some(JobChecksums {
            following: following.collect(),
            cpu_row: RefCell::new(vec![0; if has_a_cpu { 2 * members.len() } else { 0 }]),
            crossings,
            ledger,
            blame,
            insists: self.runtime.has_watch_lists(),
            failure_count: None,
            members,
        });
        Ok(())
    }

    /// The members that have a stream here.
    pub(super) fn summing_members<'c>(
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

    pub(super) fn launches<'c>(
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
}
