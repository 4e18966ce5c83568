//! From paths to steps.

use std::hash::BuildHasher;
use std::time::Duration;

use super::steps::{Lag, Moves, Pipeline, Program, Stage, Step, StreamUse};
use crate::plan::Plan;
use crate::plan::path::{Buffer, Hop, Method, Path, Role};
use crate::route::Priority;

/// How long a bulk copy may hold a copy engine. An urgent copy can wait this long at each hop, and
/// each yield costs the bulk copy a launch: 3 µs, or 13 where the driver must restart its own copy.
const LONGEST_RUN_OF_ONE_HOP: Duration = Duration::from_micros(650);
pub(super) const LONGEST_RUN_OF_SEVERAL_HOPS: Duration = Duration::from_micros(350);
/// Chunks that are cut only in order to yield are a multiple of this.
const CHUNK_ALIGNMENT: usize = 64 << 10;

/// The longest chunk that takes no longer than `every`.
pub(super) fn longest_chunk(every: Duration, seconds_per_byte: f64) -> usize {
    let bytes = (every.as_secs_f64() / seconds_per_byte) as usize;
    (bytes / CHUNK_ALIGNMENT).max(1) * CHUNK_ALIGNMENT
}

pub(super) fn gpu_bits(gpus: impl Iterator<Item = usize>) -> u64 {
    gpus.fold(0, |bits, gpu| bits | 1 << (gpu % 64))
}

impl Program {
    pub fn compile(plan: &Plan) -> Self {
        let mut pipelines = Vec::new();
        if let Some(schedule) = &plan.schedule {
            pipelines.push(Pipeline::of_collective(schedule, plan.priority));
        }
        for share in &plan.shares {
            let estimate = &share.estimate;
            let mut pipeline = Pipeline::new(&share.path, plan.priority, estimate.chunk);
            pipeline.fraction = share.fraction;
            pipeline.ring_limit = estimate.ring_limit;
            if plan.priority == Priority::Bulk {
                pipeline.add_yields(&share.path, &estimate.hop_seconds_per_byte);
            }
            pipelines.push(pipeline);
        }
        Self {
            pipelines,
            priority: plan.priority,
        }
    }

    /// An urgent copy along one path, as a probe makes.
    pub fn of_path(path: &Path, chunk_bytes: usize) -> Self {
        let priority = Priority::Urgent;
        let mut pipeline = Pipeline::new(path, priority, chunk_bytes);
        // A probe must not queue behind an earlier one, which may be hanging.
        pipeline.key = fastrand::u64(..);
        Self {
            pipelines: vec![pipeline],
            priority,
        }
    }
}

impl Pipeline {
    fn new(path: &Path, priority: Priority, chunk_bytes: usize) -> Self {
        let (mut streams, mut stages) = (Vec::new(), Vec::new());
        for (number, &hop) in path.hops.iter().enumerate() {
            let role = path.role(hop);
            stages.push(stage(path, number, role.map(|_| streams.len())));
            streams.extend(role.map(|role| StreamUse {
                gpu: hop.by,
                role,
                key: number as u64,
            }));
        }
        Self {
            moves: Moves::Hops(path.clone()),
            key: foldhash::quality::FixedState::default().hash_one((path, priority)),
            gpu_bits: gpu_bits(path.gpus()),
            fraction: 1.0,
            chunk_bytes,
            ring_limit: usize::MAX,
            streams,
            stages,
        }
    }

    fn add_yields(&mut self, path: &Path, hop_seconds_per_byte: &[f64]) {
        let every = match self.streams[..] {
            // A GPU's own memory can be much slower than the planner's one guess for all.
            [only] if only.role != Role::Local => LONGEST_RUN_OF_ONE_HOP,
            _ => LONGEST_RUN_OF_SEVERAL_HOPS,
        };
        for (number, stage) in self.stages.iter_mut().enumerate() {
            let (hop, seconds_per_byte) = (path.hops[number], hop_seconds_per_byte[number]);
            let uses_a_kernel = matches!(hop.method, Method::Nccl(_))
                || (path.scatter_method.is_a_kernel() && hop.is_scattered(path.dense_end));
            if uses_a_kernel || stage.stream.is_none() {
                continue;
            }
            self.chunk_bytes = self.chunk_bytes.min(longest_chunk(every, seconds_per_byte));
            let before_move = stage
                .steps
                .iter()
                .take_while(|&&step| step != Step::Move(number))
                .count();
            stage.steps.insert(
                before_move,
                Step::Yield {
                    every,
                    seconds_per_byte,
                },
            );
        }
    }
}

fn stage(path: &Path, number: usize, stream: Option<usize>) -> Stage {
    let hop: Hop = path.hops[number];
    let mut steps = vec![Step::WaitForEarlierUsers];
    for (stage, other) in path.hops.iter().enumerate() {
        if other.to == hop.from {
            steps.push(Step::WaitForChunk { stage });
        } else if other.from == hop.to && matches!(hop.to, Buffer::Ring(_)) {
            steps.push(Step::WaitForSlot { stage });
        }
    }
    steps.push(Step::Move(number));
    if stream.is_some() {
        steps.push(Step::Record);
    }
    let is_last = path.hops.iter().all(|other| other.from != hop.to);
    let reads_the_source = hop.from == Buffer::Source;
    Stage {
        stream,
        lag: if stream.is_none() && !reads_the_source {
            Lag::AllOtherSlots
        } else {
            Lag::Rounds(0)
        },
        buffers: reads_the_source
            .then_some(hop.from)
            .into_iter()
            .chain([hop.to])
            .collect(),
        is_last,
        is_awaited: !is_last,
        frees_a_slot: matches!(hop.from, Buffer::Ring(_)),
        steps,
    }
}
