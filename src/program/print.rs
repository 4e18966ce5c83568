//! A program as text.

use super::chunking::{Chunking, capacity_of_each};
use super::steps::{Pipeline, Program, Stage, Step};
use crate::layout::CONTIGUOUS_UNIT;
use crate::plan::Plan;
use crate::plan::path::{Buffer, Method};
use crate::plan::schedule::{Action, Among, Operation};
use crate::route::Priority;

impl Plan {
    /// The program that this plan compiles to: the waits, moves and records that take one chunk to
    /// its destinations. It is for people to read, and its wording may change.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dual-socket-8x3090")?))?;
    /// let steps = ferry.plan(7, 0, 256 << 20)?.steps();
    /// assert!(steps.contains("stream 0 on GPU 7"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn steps(&self) -> String {
        if let Some(kernels) = &self.kernels {
            return kernels.to_string();
        }
        let program = Program::compile(self);
        let chunkings = program
            .split(0..self.bytes, CONTIGUOUS_UNIT)
            .map(|(index, bytes)| {
                let pipeline = &program.pipelines[index];
                let parts = pipeline.schedule.parts_a_buffer();
                let bytes = bytes.start / parts..bytes.end.div_ceil(parts);
                let demands = pipeline.ring_demands(bytes.len(), self.slot_bytes, self.host_rings);
                let capacities = demands
                    .map(|each| capacity_of_each(each.channels.len(), each.rings, each.bytes));
                let capacity = capacities.min().unwrap_or(usize::MAX);
                (
                    pipeline,
                    Chunking::new(pipeline, bytes, capacity, CONTIGUOUS_UNIT),
                )
            });
        print_steps(self.priority, self.bytes, chunkings)
    }
}

/// A program of these pipelines, for a call of so many `bytes`.
pub(crate) fn print_steps<'a>(
    priority: Priority,
    bytes: usize,
    pipelines: impl IntoIterator<Item = (&'a Pipeline, Chunking)>,
) -> String {
    let mut lines = vec![format!("{priority} program for {bytes} bytes")];
    let mut first_event = 0;
    for (pipeline, chunking) in pipelines {
        let Chunking {
            chunks,
            chunk_bytes,
            slots,
            ..
        } = chunking;
        let bytes = chunking.bytes_of(0).start..chunking.bytes_of(chunks - 1).end;
        lines.push(format!(
            "bytes {bytes:?}, for each chunk i in 0..{chunks}, of {chunk_bytes} bytes:"
        ));
        let printer = Printer {
            pipeline,
            slots,
            first_event,
        };
        for (index, stage) in pipeline.stages.iter().enumerate() {
            lines.push(format!("  {}", printer.runner(stage)));
            let steps = stage
                .steps
                .iter()
                .filter_map(|&step| printer.step(index, step));
            lines.extend(steps.map(|step| format!("    {step}")));
        }
        first_event += pipeline.stages.len();
    }
    lines.push("join the last chunk of each stream".into());
    lines.join("\n")
}

/// Each stage has the event of its own number.
struct Printer<'a> {
    pipeline: &'a Pipeline,
    slots: usize,
    first_event: usize,
}

impl Printer<'_> {
    fn runner(&self, stage: &Stage) -> String {
        let Pipeline {
            streams, schedule, ..
        } = self.pipeline;
        let Some(name) = stage.stream.map(|stream| streams[stream]) else {
            return "the CPU".into();
        };
        let number = self.first_event + streams.iter().take_while(|&&other| other != name).count();
        match schedule.among {
            Among::Gpus => format!("stream {number} on GPU {}", name.gpu),
            Among::Ranks => format!("stream {number} on rank {}", name.gpu),
            Among::RanksByNccl => format!("stream {number} on every rank"),
        }
    }

    /// `None` for a wait that takes no step: the CPU's work is over before later work is queued.
    fn wait(&self, waiter: usize, stage: usize, lead: isize) -> Option<String> {
        let pipeline = self.pipeline;
        pipeline.stages[stage].stream?;
        let chunk = match lead {
            0 => "i".into(),
            ..0 => format!("i - {}", -lead),
            _ => format!("i + {lead}"),
        };
        if pipeline.schedule.among == Among::Ranks
            && pipeline.rank_of(stage) != pipeline.rank_of(waiter)
        {
            let (rank, counter) = (pipeline.rank_of(stage), pipeline.counter_of(stage));
            return Some(format!(
                "wait    for rank {rank}'s counter {counter} to pass chunk {chunk}"
            ));
        }
        Some(format!(
            "wait    for event {} of chunk {chunk}",
            self.first_event + stage
        ))
    }

    /// `None` for a step that does nothing here.
    fn step(&self, index: usize, step: Step) -> Option<String> {
        let stage = &self.pipeline.stages[index];
        Some(match step {
            Step::WaitForEarlierUsers => {
                "wait    if i = 0, for earlier users of its buffers".into()
            }
            Step::WaitForChunk { stage } => self.wait(index, stage, 0)?,
            Step::WaitForSlot { stage } => self.wait(index, stage, -(self.slots as isize))?,
            Step::WaitForTurn { stage, lead } => self.wait(index, stage, lead)?,
            Step::Yield { every, .. } => format!("yield   to urgent copies, every {every:?}"),
            Step::Run(number) => self.operation(&self.pipeline.schedule.operations[number]),
            Step::ReduceOnCpu => "reduce  every part".into(),
            Step::Record if self.pipeline.schedule.among == Among::Ranks => format!(
                "record  event {} of chunk i, and once it has passed raise counter {}",
                self.first_event + index,
                self.pipeline.counter_of(index)
            ),
            Step::Record if stage.is_awaited || stage.frees_a_slot => {
                format!("record  event {} of chunk i", self.first_event + index)
            }
            _ => return None,
        })
    }

    fn operation(&self, operation: &Operation) -> String {
        let schedule = &self.pipeline.schedule;
        let part = match schedule.parts {
            1 => String::new(),
            _ => format!("part {}: ", operation.part),
        };
        let from: Vec<String> = operation
            .from
            .iter()
            .map(|&each| self.buffer(each))
            .collect();
        let (from, to) = (from.join(" + "), self.buffer(operation.to));
        let Action::Copy { path, hop } = operation.action else {
            return format!("reduce  {part}{from} -> {to}");
        };
        let how = match schedule.paths[path].hops[hop].method {
            Method::Peer => ", over the peer link",
            Method::Driver => ", by the driver's own copy",
            Method::Nccl(_) => ", by NCCL",
            Method::Copy | Method::Cpu | Method::Reduce => "",
        };
        format!("move    {part}{from} -> {to}{how}")
    }

    fn buffer(&self, buffer: Buffer) -> String {
        let name = self.pipeline.schedule.name(buffer);
        match buffer {
            Buffer::Channel(channel) => {
                format!("slot i % {} of channel {channel} in {name}", self.slots)
            }
            _ => name,
        }
    }
}
