//! From paths to steps.

use std::hash::BuildHasher;
use std::time::Duration;

use super::steps::{Pipeline, Program, Role, Stage, Step};
use crate::plan::Plan;
use crate::plan::path::{Buffer, Hop, Location, Method, Path};
use crate::route::Priority;

/// How long a bulk copy may hold a copy engine. An urgent copy can wait this long at each hop, and
/// each yield costs the bulk copy a launch: 3 µs, or 13 where the driver must restart its own copy.
const LONGEST_RUN_OF_ONE_HOP: Duration = Duration::from_micros(650);
const LONGEST_RUN_OF_SEVERAL_HOPS: Duration = Duration::from_micros(350);
/// Chunks that are cut only in order to yield are a multiple of this.
const CHUNK_ALIGNMENT: usize = 64 << 10;

impl Program {
    pub fn compile(plan: &Plan) -> Self {
        let mut pipelines = Vec::new();
        for share in &plan.shares {
            let estimate = &share.estimate;
            let mut pipeline = Pipeline::new(&share.path, plan.priority, estimate.chunk);
            pipeline.fraction = share.fraction;
            pipeline.ring_limit = estimate.ring_limit;
            if plan.priority == Priority::Bulk {
                pipeline.add_yields(&estimate.hop_seconds_per_byte);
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
        Self {
            path: path.clone(),
            key: foldhash::quality::FixedState::default().hash_one((path, priority)),
            gpu_bits: path.gpus().fold(0, |bits, gpu| bits | 1 << (gpu % 64)),
            fraction: 1.0,
            chunk_bytes,
            ring_limit: usize::MAX,
            stages: path.hops.iter().map(|&hop| stage(path, hop)).collect(),
        }
    }

    fn add_yields(&mut self, hop_seconds_per_byte: &[f64]) {
        let every = match self
            .stages
            .iter()
            .filter(|stage| stage.role.is_some())
            .count()
        {
            // A GPU's own memory can be much slower than the planner's one guess for all.
            1 if self.stages[0].role == Some(Role::Local) => LONGEST_RUN_OF_SEVERAL_HOPS,
            1 => LONGEST_RUN_OF_ONE_HOP,
            _ => LONGEST_RUN_OF_SEVERAL_HOPS,
        };
        for (stage, &seconds_per_byte) in self.stages.iter_mut().zip(hop_seconds_per_byte) {
            let uses_a_kernel = matches!(stage.hop.method, Method::Nccl(_))
                || (self.path.scatter_method.is_a_kernel()
                    && stage.hop.is_scattered(self.path.dense_end));
            if uses_a_kernel || stage.role.is_none() {
                continue;
            }
            let bytes = (every.as_secs_f64() / seconds_per_byte) as usize;
            let longest_chunk = (bytes / CHUNK_ALIGNMENT).max(1) * CHUNK_ALIGNMENT;
            self.chunk_bytes = self.chunk_bytes.min(longest_chunk);
            let before_move = stage
                .steps
                .iter()
                .take_while(|&&step| step != Step::Move)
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

fn stage(path: &Path, hop: Hop) -> Stage {
    let mut steps = vec![Step::WaitForEarlierUsers];
    for (stage, other) in path.hops.iter().enumerate() {
        if other.to == hop.from {
            steps.push(Step::WaitForChunk { stage });
        } else if other.from == hop.to && matches!(hop.to, Buffer::Ring(_)) {
            steps.push(Step::WaitForSlot { stage });
        }
    }
    steps.push(Step::Move);
    let role = role(path, hop);
    if role.is_some() {
        steps.push(Step::Record);
    }
    let is_last = path.hops.iter().all(|other| other.from != hop.to);
    Stage {
        hop,
        role,
        is_last,
        steps,
    }
}

fn role(path: &Path, hop: Hop) -> Option<Role> {
    Some(
        match (hop.method, path.location(hop.from), path.location(hop.to)) {
            (Method::Cpu, ..) => return None,
            (_, Location::Host(_), _) => Role::FromHost,
            (Method::Driver, ..) | (_, _, Location::Host(_)) => Role::ToHost,
            (_, from, to) if from == to => Role::Local,
            _ => Role::ToPeer,
        },
    )
}
