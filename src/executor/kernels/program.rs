//! Turns a call into the rank kernel's argument: cuts its parts into chunks, and gives each place its address.

use std::sync::Arc;

use bytemuck::Zeroable;

use super::rank::KernelRank;
use crate::driver::kernel::ConvertArguments;
use crate::driver::rank_program::{self, NO_CHANNEL, RankProgram};
use crate::executor::collective_buffers::{Extent, cut_evenly, longest};
use crate::lifetime::Allocation;
use crate::plan::kernels::{Channel, Cut, KernelAlgorithm, KernelOperation, KernelSchedule, Place};
use crate::plan::shape::{Kind, Shape};
use crate::reduce::Operator;

/// A collective, or one message. Its shape names ranks.
pub(crate) struct KernelTask {
    pub shape: Arc<Shape>,
    /// One for each of the shape's parts.
    pub extents: Vec<Extent>,
    /// The addresses of this rank's input and output.
    pub ends: [u64; 2],
    /// A hash of all that the ranks must agree on.
    pub tag: u32,
}

/// What one launch does.
pub(crate) struct KernelCall {
    /// Only messages may use the same channel, and those then run in this order.
    pub tasks: Vec<KernelTask>,
    pub operator: Option<Operator>,
    /// By default the size decides.
    pub algorithm: Option<KernelAlgorithm>,
}

/// A call, as one rank's kernel takes it.
pub(crate) struct BoundCall {
    pub(super) program: RankProgram,
    /// In the order of the program's numbers for them.
    pub(super) channels: Vec<Channel>,
    /// Of its largest buffer.
    pub(super) bytes: usize,
    /// If the convert kernel runs in the rank kernel's place: its argument, and the scratch buffer that it uses.
    pub(super) conversion: Option<(ConvertArguments, Arc<Allocation>)>,
}

impl KernelTask {
    fn bytes(&self) -> usize {
        longest(&self.extents) * self.shape.parts_a_buffer()
    }
}

impl KernelCall {
    /// `blank`, with the call's operator.
    fn program(&self, mut blank: RankProgram) -> RankProgram {
        if let Some(Operator { number, reduction }) = self.operator {
            (blank.number, blank.reduction) = (number as u32, reduction as u32);
        }
        blank
    }

    fn algorithm_for(&self, task: &KernelTask) -> KernelAlgorithm {
        self.algorithm
            .unwrap_or_else(|| KernelAlgorithm::new(&task.shape, task.bytes()))
    }
}

fn task_of(schedule: &KernelSchedule, cut: Cut, tag: u32) -> rank_program::Task {
    let lags = || {
        schedule
            .operations
            .iter()
            .map(|operation| operation.lag as u8)
    };
    rank_program::Task {
        tag,
        chunks: cut.chunks as u32,
        chunk_bytes: cut.chunk_bytes as u32,
        blocks: cut.blocks as u8,
        first_lag: lags().min().unwrap_or(0),
        last_lag: lags().max().unwrap_or(0),
        unused: 0,
    }
}

/// Gives the index of a new entry in one of the program's arrays.
fn next(count: &mut u8) -> usize {
    *count += 1;
    usize::from(*count - 1)
}

impl BoundCall {
    /// A launch that involves no peer, and only keeps its place among the rank's calls.
    pub fn converting(arguments: ConvertArguments, scratch: &Arc<Allocation>) -> Self {
        Self {
            program: RankProgram::zeroed(),
            channels: Vec::new(),
            bytes: 0,
            conversion: Some((arguments, scratch.clone())),
        }
    }

    pub(super) fn blocks(&self) -> u32 {
        let tasks = &self.program.tasks[..self.program.task_count.into()];
        tasks
            .iter()
            .map(|task| task.blocks.into())
            .max()
            .unwrap_or(1)
    }

    /// Gives the channel's number in this task. It has a link to each of its peers, whose lags then take in `lag`.
    fn use_channel(&mut self, rank: &KernelRank, channel: Channel, task: u8, lag: u8) -> u32 {
        let program = &mut self.program;
        let mut links = program.links[..program.link_count.into()].iter();
        let number = links
            .find(|link| link.task == task && self.channels[usize::from(link.channel)] == channel)
            .map(|link| link.channel.into())
            .unwrap_or_else(|| {
                let is_outgoing = channel.writer() == rank.rank;
                let peers = if is_outgoing {
                    rank.table.readers(channel)
                } else {
                    vec![channel.writer()]
                };
                for peer in peers {
                    program.links[next(&mut program.link_count)] = rank_program::Link {
                        task,
                        peer: peer as u8,
                        is_outgoing: is_outgoing.into(),
                        is_shared: matches!(channel, Channel::Shared { .. }).into(),
                        channel: program.channel_count,
                        first_lag: lag,
                        last_lag: lag,
                        unused: 0,
                    };
                }
                self.channels.push(channel);
                next(&mut program.channel_count)
            });
        let links = program.links[..program.link_count.into()].iter_mut();
        for link in links.filter(|link| usize::from(link.channel) == number) {
            (link.first_lag, link.last_lag) = (link.first_lag.min(lag), link.last_lag.max(lag));
        }
        number as u32
    }

    /// Adds to the program's last task.
    fn add(
        &mut self,
        rank: &KernelRank,
        operation: &KernelOperation,
        extent: Extent,
        [input, output]: [u64; 2],
    ) {
        let (task, lag) = (self.program.task_count - 1, operation.lag as u8);
        let earlier = self.program.operations[..self.program.operation_count.into()].last();
        let first_place = earlier.map_or(0, |earlier| {
            earlier.first_place + earlier.sources + earlier.destinations
        });
        self.program.operations[next(&mut self.program.operation_count)] =
            rank_program::Operation {
                bytes: extent.bytes as u64,
                task,
                lag,
                first_place,
                sources: operation.from.len() as u8,
                destinations: operation.to.len() as u8,
                takes_partial: operation.takes_partial.into(),
                gives_partial: operation.gives_partial.into(),
                unused: 0,
            };
        let chunk_bytes = self.program.tasks[usize::from(task)].chunk_bytes;
        for (index, &place) in
            (usize::from(first_place)..).zip(operation.from.iter().chain(&operation.to))
        {
            let (address, offset, channel) = match place {
                Place::Input => (input + extent.src as u64, 0, NO_CHANNEL),
                Place::Output => (output + extent.dst as u64, 0, NO_CHANNEL),
                Place::Channel(channel, chunks) => (
                    rank.channels[&channel].0,
                    chunks as u32 * chunk_bytes,
                    self.use_channel(rank, channel, task, lag),
                ),
            };
            self.program.places[index] = rank_program::Place {
                address,
                offset,
                channel,
            };
        }
    }
}

impl KernelRank {
    pub fn bind(&self, call: &KernelCall) -> BoundCall {
        let mut bound = BoundCall {
            program: call.program(self.blank),
            channels: Vec::new(),
            bytes: call.tasks.iter().map(KernelTask::bytes).max().unwrap_or(0),
            conversion: None,
        };
        for task in &call.tasks {
            let schedule = self.schedule(
                &task.shape,
                call.algorithm_for(task),
                bound.program.partial_width() as usize,
            );
            let extents = match task.shape.kind {
                Kind::Reduce => &cut_evenly(0..task.bytes(), schedule.parts),
                _ => &task.extents,
            };
            let cut = self.table.cut(&schedule, task.bytes(), longest(extents));
            bound.program.tasks[next(&mut bound.program.task_count)] =
                task_of(&schedule, cut, task.tag);
            for operation in &schedule.operations {
                bound.add(self, operation, extents[operation.part], task.ends);
            }
        }
        bound
    }

    /// Every rank's operations, as [`Plan::steps`](crate::Plan::steps) prints a program.
    pub fn steps(&self, call: &KernelCall) -> String {
        let width = call.program(self.blank).partial_width() as usize;
        let steps = |task: &KernelTask| {
            self.table
                .schedule(&task.shape, call.algorithm_for(task), width)
                .to_string()
        };
        call.tasks.iter().map(steps).collect()
    }
}
