//! From a collective's schedule to steps.
//!
//! A stage is operations of one depth on one stream, and it lags by that depth. So the bytes that it
//! waits for were queued in an earlier round, and stages that share a stream do not hold each other up.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;

use super::compile::{LONGEST_RUN_OF_SEVERAL_HOPS, gpu_bits, longest_chunk};
use super::steps::{Lag, Moves, Pipeline, Stage, Step, StreamUse};
use crate::plan::collective::{Action, Operation, Schedule, Spot, StreamName};
use crate::plan::path::{Buffer, Role};
use crate::route::Priority;

struct Compiler<'a> {
    schedule: &'a Schedule,
    priority: Priority,
    streams: Vec<StreamName>,
    stages: Vec<Stage>,
    /// For each operation.
    stage_numbers: Vec<usize>,
    /// For each operation, those that read what it writes.
    readers: Vec<Vec<usize>>,
    chunk_bytes: usize,
}

impl Pipeline {
    /// The schedule has at least one operation.
    pub(super) fn of_collective(schedule: &Arc<Schedule>, priority: Priority) -> Self {
        let mut compiler = Compiler {
            schedule,
            priority,
            streams: Vec::new(),
            stages: Vec::new(),
            stage_numbers: vec![0; schedule.operations.len()],
            readers: vec![Vec::new(); schedule.operations.len()],
            chunk_bytes: schedule.chunk_bytes,
        };
        let groups = compiler.make_stages();
        for (number, operations) in groups.iter().enumerate() {
            compiler.add_steps(number, operations);
        }
        compiler.add_records();
        let cpu_stages = compiler
            .stages
            .iter()
            .filter(|stage| stage.stream.is_none());
        assert!(
            cpu_stages.count() <= 1,
            "the CPU runs all of its operations at once"
        );

        let mut streams = Vec::new();
        for &StreamName { gpu, role, link } in &compiler.streams {
            streams.push(StreamUse {
                gpu,
                role,
                key: (link as u64) << 8 | role as u64,
            });
        }
        let gpu_bits = gpu_bits(streams.iter().map(|stream| stream.gpu));
        Self {
            moves: Moves::Operations(schedule.clone()),
            key: foldhash::quality::FixedState::default().hash_one((gpu_bits, priority)),
            gpu_bits,
            fraction: 1.0,
            chunk_bytes: compiler.chunk_bytes,
            ring_limit: usize::MAX,
            streams,
            stages: compiler.stages,
        }
    }
}

impl Compiler<'_> {
    /// Makes the stages, with no steps yet, and returns each one's operations.
    fn make_stages(&mut self) -> Vec<Vec<usize>> {
        let operations = &self.schedule.operations;
        let groups = self.schedule.stages();
        for (number, group) in groups.iter().enumerate() {
            let first = &operations[group[0]];
            let stream = first.stream.map(|name| self.stream_number(name));
            let mut stage = Stage {
                stream,
                lag: Lag::Rounds(first.depth),
                buffers: Default::default(),
                is_last: false,
                is_awaited: false,
                frees_a_slot: false,
                steps: vec![Step::WaitForEarlierUsers],
            };
            for &index in group {
                self.stage_numbers[index] = number;
                let operation = &operations[index];
                for &earlier in &operation.after {
                    if operation.from.contains(&operations[earlier].to) {
                        self.readers[earlier].push(index);
                    }
                }
                for &spot in operation.from.iter().chain([&operation.to]) {
                    let buffer = self
                        .buffer_at(spot)
                        .filter(|buffer| !stage.buffers.contains(buffer));
                    stage.buffers.extend(buffer);
                }
            }
            self.stages.push(stage);
        }
        groups
    }

    fn stream_number(&mut self, name: StreamName) -> usize {
        if !self.streams.contains(&name) {
            self.streams.push(name);
        }
        self.streams
            .iter()
            .take_while(|&&other| other != name)
            .count()
    }

    fn buffer_at(&self, spot: Spot) -> Option<Buffer> {
        match spot {
            Spot::Input(member) if !self.schedule.shape.is_in_place => Some(Buffer::Input(member)),
            Spot::Input(member) | Spot::Output(member) => Some(Buffer::Destination(member)),
            Spot::Subring(_) => None,
        }
    }

    fn add_steps(&mut self, number: usize, operations: &[usize]) {
        // For each stream, the latest of its stages that this one has waited for.
        let (mut chunk_waits, mut slot_waits) = (HashMap::default(), HashMap::default());
        for &index in operations {
            let operation = &self.schedule.operations[index];
            let earlier: Vec<usize> = operation
                .after
                .iter()
                .copied()
                .chain(operation.after_turn)
                .collect();
            for stage in self.new_waits(number, &earlier, &mut chunk_waits) {
                self.stages[stage].is_awaited = true;
                self.stages[number].steps.push(Step::WaitForChunk { stage });
            }
            // A kernel that reads over PCIe keeps no further ahead of the copies of its result than a ring
            // would let it. Otherwise it takes the links first, and leaves those copies to run alone.
            let is_paced = operation.action == Action::Reduce && operation.uses_pcie();
            if is_paced || matches!(operation.to, Spot::Subring(_)) {
                for stage in self.new_waits(number, &self.readers[index], &mut slot_waits) {
                    self.stages[stage].frees_a_slot = true;
                    self.stages[number].steps.push(Step::WaitForSlot { stage });
                }
            }
            if let Some(stream) = operation.stream {
                if self.priority == Priority::Bulk
                    && matches!(operation.action, Action::Copy { .. })
                {
                    self.add_yield(number, operation, stream);
                }
                self.stages[number].steps.push(Step::Move(index));
            }
        }
        if self.stages[number].stream.is_none() {
            self.stages[number].steps.push(Step::ReduceOnCpu);
        }
    }

    /// The stages of these operations that stage `number` is still to wait for. Its own stream needs
    /// no wait, and nor does the CPU, whose steps are over before later ones are queued.
    fn new_waits(
        &self,
        number: usize,
        operations: &[usize],
        waited: &mut HashMap<usize, usize>,
    ) -> Vec<usize> {
        let mut stages: Vec<usize> = operations
            .iter()
            .map(|&index| self.stage_numbers[index])
            .collect();
        stages.sort_unstable_by(|a, b| b.cmp(a));
        stages.retain(|&stage| {
            let Some(stream) = self.stages[stage].stream else {
                return false;
            };
            let is_new = Some(stream) != self.stages[number].stream
                && waited.get(&stream).is_none_or(|&latest| latest < stage);
            if is_new {
                waited.insert(stream, stage);
            }
            is_new
        });
        stages.reverse();
        stages
    }

    /// A stream to or from the host shares its link, and so may be busy for all of a round.
    fn add_yield(&mut self, number: usize, operation: &Operation, stream: StreamName) {
        let Schedule {
            operations,
            seconds_a_chunk,
            chunk_bytes,
            ..
        } = self.schedule;
        let mut seconds_per_byte = operation.seconds_per_byte();
        if matches!(stream.role, Role::ToHost | Role::FromHost) {
            let copies = operations
                .iter()
                .filter(|other| other.stream == Some(stream))
                .count();
            seconds_per_byte =
                seconds_per_byte.max(seconds_a_chunk / (copies * chunk_bytes) as f64);
        }
        let every = LONGEST_RUN_OF_SEVERAL_HOPS;
        self.chunk_bytes = self.chunk_bytes.min(longest_chunk(every, seconds_per_byte));
        self.stages[number].steps.push(Step::Yield {
            every,
            seconds_per_byte,
        });
    }

    fn add_records(&mut self) {
        let mut has_a_later_stage = vec![false; self.streams.len()];
        for stage in self.stages.iter_mut().rev() {
            let Some(stream) = stage.stream else {
                continue;
            };
            stage.is_last =
                !std::mem::replace(&mut has_a_later_stage[stream], true) && !stage.is_awaited;
            if stage.is_last || stage.is_awaited || stage.frees_a_slot {
                stage.steps.push(Step::Record);
            }
        }
    }
}
