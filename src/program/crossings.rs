//! Works out which of a program's bytes cross between GPUs, and where each crossing is summed at its two ends.
//!
//! Bytes keep their value from an *origin* along a chain of copies to a *consumer*. Only those two sum them, so a route through the
//! host, or through other GPUs, takes no more sums than a direct one.
//!
//! ```text
//! origin                                         consumer
//! an input on a GPU                              an output on a GPU
//! a reduction's result       ── copies ──►       a reduction
//! an upload from the host                        a download to the host
//! ```
//!
//! Inputs and outputs are summed whole. The others lie in slots, and so are summed chunk by chunk, by their operations.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::steps::Pipeline;
use crate::driver::checksum_arguments::Purpose;
use crate::plan::Checking;
use crate::plan::path::{Buffer, Location, Method};
use crate::plan::schedule::{Action, Operation, Schedule};

/// What one end of some crossings adds its bytes to.
#[derive(Clone, Copy)]
pub(crate) struct Tally {
    pub member: usize,
    pub purpose: Purpose,
    /// A bit for each member at the other end.
    pub peers: u64,
    /// The first byte's position. Each origin has its own, so that one's bytes cannot pass for another's.
    pub position: u64,
}

/// One part of an input or an output.
pub(crate) struct SummedEnd {
    pub buffer: Buffer,
    pub part: usize,
    pub tally: Tally,
}

#[derive(Clone, Default)]
pub(crate) struct SummedOperation {
    /// Each with the place of its source among the operation's.
    pub reads: SmallVec<[(usize, Tally); 1]>,
    pub writes: SmallVec<[Tally; 1]>,
}

#[derive(Default)]
pub(crate) struct SummedPipeline {
    pub ends: Vec<SummedEnd>,
    /// By the operation's number.
    pub operations: HashMap<usize, SummedOperation>,
    /// The schedule's paths that each link takes, as a sender and a receiver, and a path's number.
    pub paths: Vec<([usize; 2], usize)>,
}

pub(crate) struct Member {
    /// Among ranks it is a rank. `None` stands for the CPU, which may reduce.
    pub gpu: Option<usize>,
    /// Whether it has any sums but those of its inputs.
    pub receives: bool,
    /// Its outputs that a difference anywhere in the job makes worthless.
    pub outputs: SmallVec<[usize; 1]>,
}

pub(crate) struct Crossings {
    /// In the order of their GPUs.
    pub members: Vec<Member>,
    pub pipelines: Vec<SummedPipeline>,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    End(Buffer),
    /// An operation, and for a consumer which of its sources.
    Operation(usize, usize),
}

struct Crossing {
    pipeline: usize,
    part: usize,
    /// The origin and the consumer, each with its GPU.
    ends: [(Place, Option<usize>); 2],
    paths: SmallVec<[usize; 2]>,
}

struct Tracer<'a> {
    pipeline: usize,
    schedule: &'a Schedule,
    writers: HashMap<(Buffer, usize), usize>,
    checking: Checking,
}

impl<'a> Tracer<'a> {
    fn new(pipeline: usize, schedule: &'a Schedule, checking: Checking) -> Self {
        let operations = schedule.operations.iter().enumerate();
        Self {
            pipeline,
            schedule,
            writers: operations
                .map(|(number, each)| ((each.to, each.part), number))
                .collect(),
            checking,
        }
    }

    fn gpu_at(&self, buffer: Buffer) -> Option<usize> {
        match self.schedule.location(buffer) {
            Location::Gpu(gpu) => Some(gpu),
            Location::Host(_) => None,
        }
    }

    /// The operations that have brought a buffer its bytes, the last first, as far back as an input or a reduction.
    fn chain_to(
        &self,
        buffer: Buffer,
        part: usize,
    ) -> impl Iterator<Item = (usize, &'a Operation)> {
        let writer = move |buffer| {
            let number = *self.writers.get(&(buffer, part))?;
            Some((number, &self.schedule.operations[number]))
        };
        std::iter::successors(writer(buffer), move |(_, last)| {
            writer(last.from[0]).filter(|_| last.action != Action::Reduce)
        })
    }

    /// With one GPU, a route that has been forced may leave that GPU and come back.
    fn takes_a_link(&self, copy: &Operation) -> bool {
        let Action::Copy { path, hop } = copy.action else {
            return false;
        };
        let method = self.schedule.paths[path].hops[hop].method;
        self.gpu_at(copy.to).is_none()
            || matches!(method, Method::Peer | Method::Driver | Method::Nccl(_))
    }

    /// The crossing of the bytes that `consumer` finds in `buffer`, if they have made one.
    fn trace(
        &self,
        buffer: Buffer,
        part: usize,
        consumer: (Place, Option<usize>),
    ) -> Option<Crossing> {
        let mut chain = SmallVec::<[_; 4]>::from_iter(self.chain_to(buffer, part));
        let input = chain.last().map_or(buffer, |(_, first)| first.from[0]);
        let mut is_wanted = self.checking == Checking::Everything;
        let origin = match chain.last() {
            Some(&(number, first)) if first.action == Action::Reduce => {
                (Place::Operation(number, 0), self.gpu_at(first.to))
            }
            _ if self.gpu_at(input).is_some() => (Place::End(input), self.gpu_at(input)),
            _ => {
                let upload = chain
                    .iter()
                    .rposition(|(_, copy)| self.gpu_at(copy.to).is_some())?;
                let (number, upload) = chain.drain(upload..).next()?;
                is_wanted = false;
                (Place::Operation(number, 0), self.gpu_at(upload.to))
            }
        };
        is_wanted &= !chain.is_empty();
        let path_of = |(_, copy): &(_, &Operation)| match copy.action {
            Action::Copy { path, .. } => Some(path),
            Action::Reduce => None,
        };
        let has_crossed =
            origin.1 != consumer.1 || chain.iter().any(|(_, copy)| self.takes_a_link(copy));
        (has_crossed || is_wanted).then(|| Crossing {
            pipeline: self.pipeline,
            part,
            ends: [origin, consumer],
            paths: chain.iter().filter_map(path_of).collect(),
        })
    }

    fn find_all(&self, found: &mut Vec<Crossing>) {
        let mut downloads = Vec::new();
        for (number, operation) in self.schedule.operations.iter().enumerate() {
            let Operation { part, to, .. } = *operation;
            for (index, &source) in operation
                .from
                .iter()
                .enumerate()
                .filter(|_| operation.action == Action::Reduce)
            {
                let consumer = (Place::Operation(number, index), self.gpu_at(to));
                found.extend(self.trace(source, part, consumer));
            }
            if !matches!(to, Buffer::Output(_)) {
                continue;
            } else if let gpu @ Some(_) = self.gpu_at(to) {
                found.extend(self.trace(to, part, (Place::End(to), gpu)));
            } else if let Some((number, download)) = self
                .chain_to(to, part)
                .find(|(_, copy)| self.gpu_at(copy.from[0]).is_some())
                && let source @ Buffer::Channel(_) = download.from[0]
                && !downloads.contains(&number)
            {
                downloads.push(number);
                found.extend(self.trace(
                    source,
                    part,
                    (Place::Operation(number, 0), self.gpu_at(source)),
                ));
            }
        }
    }
}

/// Lets one sum of an origin serve all of its consumers, unless two of those are on one GPU.
fn join(known: &mut Tally, new: Tally) -> bool {
    let fits = known.peers & new.peers == 0;
    if fits {
        known.peers |= new.peers;
    }
    fits
}

impl SummedPipeline {
    fn add(&mut self, crossing: &Crossing, [from, to]: [usize; 2]) {
        let (part, [(origin, _), (consumer, _)]) = (crossing.part, crossing.ends);
        let identity = match origin {
            Place::End(Buffer::Input(input)) => (part << 16 | input) << 1,
            Place::Operation(number, _) => number << 1 | 1,
            Place::End(_) => unreachable!("a chain of copies begins at an input"),
        };
        let position = (identity as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16 << 4;
        let [sent, received] = [(from, Purpose::Sent, to), (to, Purpose::Received, from)].map(
            |(member, purpose, peer)| Tally {
                member,
                purpose,
                peers: 1 << peer,
                position,
            },
        );
        match origin {
            Place::End(buffer) => {
                let mut alike = self
                    .ends
                    .iter_mut()
                    .filter(|end| (end.buffer, end.part) == (buffer, part));
                if !alike.any(|end| join(&mut end.tally, sent)) {
                    self.ends.push(SummedEnd {
                        buffer,
                        part,
                        tally: sent,
                    });
                }
            }
            Place::Operation(number, _) => {
                let writes = &mut self.operations.entry(number).or_default().writes;
                if !writes.iter_mut().any(|known| join(known, sent)) {
                    writes.push(sent);
                }
            }
        }
        match consumer {
            Place::End(buffer) => self.ends.push(SummedEnd {
                buffer,
                part,
                tally: received,
            }),
            Place::Operation(number, source) => self
                .operations
                .entry(number)
                .or_default()
                .reads
                .push((source, received)),
        }
        self.paths
            .extend(crossing.paths.iter().map(|&path| ([from, to], path)));
    }
}

impl Crossings {
    /// `None` if there is nothing to compare.
    pub fn of(pipelines: &[Pipeline], checking: Checking) -> Option<Self> {
        let mut found = Vec::new();
        for (index, pipeline) in pipelines
            .iter()
            .enumerate()
            .filter(|_| checking != Checking::Off)
        {
            Tracer::new(index, &pipeline.schedule, checking).find_all(&mut found);
        }
        let mut gpus = Vec::from_iter(
            found
                .iter()
                .flat_map(|crossing| crossing.ends.map(|end| end.1)),
        );
        gpus.sort_unstable();
        gpus.dedup();
        let shape = &pipelines
            .first()
            .filter(|_| !gpus.is_empty())?
            .schedule
            .shape;
        let member = |&gpu: &Option<usize>| {
            let sums_late = |crossing: &Crossing| {
                let [origin, consumer] = crossing.ends;
                consumer.1 == gpu || origin.1 == gpu && matches!(origin.0, Place::Operation(..))
            };
            let receives = found.iter().any(sums_late);
            let is_its_output =
                |&output: &usize| receives && gpu.is_some() && shape.outputs[output].gpu() == gpu;
            Member {
                gpu,
                receives,
                outputs: (0..shape.outputs.len()).filter(is_its_output).collect(),
            }
        };
        let mut summed = Vec::from_iter(pipelines.iter().map(|_| SummedPipeline::default()));
        for crossing in &found {
            let members = crossing
                .ends
                .map(|end| gpus.partition_point(|&gpu| gpu < end.1));
            summed[crossing.pipeline].add(crossing, members);
        }
        Some(Self {
            members: gpus.iter().map(member).collect(),
            pipelines: summed,
        })
    }
}
