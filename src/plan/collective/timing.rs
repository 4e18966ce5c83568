//! How long a schedule takes, and the chunk size that makes it quickest.

use foldhash::{HashMap, HashSet};

use std::sync::OnceLock;

use super::builder::{Algorithm, SPARE_SLOTS};
use super::traffic::Traffic;
use crate::plan::estimate::{
    COPY, DRIVER_STARTUP, EVENT, HANDOVER_BETWEEN_GPUS, HANDOVER_WITHIN_GPU, KERNEL_OTHERWISE,
    KERNEL_READING_HOST, LAUNCH, NCCL_STARTUP, ROUND_TRIP,
};
use crate::plan::path::{Location, Method, Role};
use crate::plan::planner::Planner;
use crate::plan::resource::slowest;
use crate::plan::schedule::{Action, Operation, Schedule, StreamName};
use crate::topology::Link;

/// How much input one core sums, and all the cores of one node, in bytes a second.
const CORE_RATE: f64 = 8e9;
const NODE_RATE: f64 = 45e9;
/// Waking the threads, and hearing back from them.
const WAKING_THREADS: f64 = 100e-6;
/// What a reduce kernel reads and writes. It is that of a slow GPU, since a guess that is too low only
/// makes chunks shorter.
const GPU_MEMORY_RATE: f64 = 400e9;
/// How much longer copies to PCIe peers take when they do not go in turns. Without it, the manual's
/// collectives on four L4s lose 7%.
const COST_OF_COLLISIONS: f64 = 1.25;
/// What a kernel that reads several PCIe peers at once gets from them in all. On eight RTX PRO 6000s
/// that is 1.4 GB/s with 10 KiB from each, and 0.5 with 320 KiB (adi-suresh01/sm120-kit).
const READING_SEVERAL_PEERS: f64 = 0.5e9;
const READING_SEVERAL_PEERS_BRIEFLY: f64 = 1.2e9;
const BRIEF_READ: usize = 16 << 10;
/// Shorter chunks are taken only if they promise to be this much quicker. At 2%, the manual's table on
/// the choice of route for collectives misses its target.
const WORTH_MORE_CHUNKS: f64 = 1.005;
/// The host counts as the limit if queuing a chunk takes this share of the chunk's time on the links.
/// The estimate leaves out the calls that yield to urgent copies.
const SHARE_OF_A_BUSY_HOST: f64 = 0.8;
/// Chunks are a multiple of this, so that every slot is as well aligned as an allocation.
const CHUNK_ALIGNMENT: usize = 256;
const SMALLEST_CHUNK: usize = 32 << 10;
const LARGEST_CHUNK: usize = 64 << 20;

/// What an operation costs for a chunk.
#[derive(Clone, Copy, Default)]
struct Cost {
    /// The thread that queues it, and the GPU to start it.
    call: f64,
    /// On links that it has to itself.
    seconds_a_byte: f64,
}

/// What does not depend on the size of a schedule's chunks.
pub(super) struct Timing {
    stages: Vec<Vec<usize>>,
    /// For each operation.
    costs: Vec<Cost>,
    /// The busiest link's seconds a byte, for each depth and for all at once.
    link_times: Vec<f64>,
    whole_link_time: f64,
    /// The same for the CPU's part.
    cpu_seconds_a_byte: f64,
    /// The room that each channel has in the rings.
    channel_bytes: usize,
}

/// How a schedule runs at one chunk size.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub seconds: f64,
    chunk_bytes: usize,
    slots: usize,
    /// The time from one chunk to the next.
    period: f64,
    queuing_seconds_a_byte: f64,
}

impl Pace {
    pub fn applied_to(self, schedule: &Schedule) -> Schedule {
        let mut schedule = Schedule {
            chunk_bytes: self.chunk_bytes,
            slots: self.slots..=self.slots,
            queuing_seconds_a_byte: self.queuing_seconds_a_byte,
            ..schedule.clone()
        };
        note_engine_times(&mut schedule, self.period);
        schedule
    }
}

/// A schedule that has no chunk size yet.
pub(super) struct Draft {
    pub algorithm: Algorithm,
    pub schedule: Schedule,
    pub most_chunks: usize,
    /// Whether it has copies that would be better in turns.
    pub may_collide: bool,
    /// For parts that are long, and for those that a kernel reads briefly.
    timings: [OnceLock<Timing>; 2],
}

impl Draft {
    /// The ways to run one algorithm's schedule, the simplest first.
    pub fn variants(algorithm: Algorithm, pipelined: Schedule) -> impl Iterator<Item = Self> {
        let (serial, in_turns) = (pipelined.with_one_stream_a_gpu(), pipelined.with_turns());
        let may_collide = in_turns.is_some();
        let draft = move |(schedule, most_chunks)| Self {
            algorithm,
            schedule,
            most_chunks,
            may_collide,
            timings: Default::default(),
        };
        let in_chunks = [pipelined].into_iter().chain(in_turns);
        let in_chunks = in_chunks.map(|schedule| (schedule, usize::MAX));
        [(serial, 1)].into_iter().chain(in_chunks).map(draft)
    }
}

impl Planner<'_> {
    /// The draft's quickest pace for the request, if that `is_quick_enough`.
    pub(super) fn pace(
        &self,
        draft: &Draft,
        is_quick_enough: impl Fn(f64) -> bool,
    ) -> Option<Pace> {
        let schedule = &draft.schedule;
        let part_bytes = self.request.bytes.div_ceil(schedule.parts_a_buffer());
        let is_brief = part_bytes <= BRIEF_READ;
        let timing = draft.timings[usize::from(is_brief)]
            .get_or_init(|| self.timing(schedule, is_brief, draft.may_collide));
        let mut chunks = chunk_sizes(schedule, part_bytes, timing.channel_bytes);
        chunks.retain(|&(chunk, _)| part_bytes.div_ceil(chunk) <= draft.most_chunks);
        let size_of = |chunk: usize| chunk.min(part_bytes) as f64;
        // A short last chunk takes as many calls as any other.
        let total = |size: f64, first: f64, period: f64, queuing: f64| {
            let later = part_bytes as f64 / size - 1.0;
            ROUND_TRIP + first + f64::max(later * period, later.ceil() * queuing)
        };

        // No chunk is quicker than its calls, nor a later one than the busiest link. Most drafts lose on that alone.
        let calls: f64 = timing.costs.iter().map(|cost| cost.call).sum();
        let least = |size| total(size, calls, calls.max(timing.whole_link_time * size), calls);
        if !chunks
            .iter()
            .any(|&(chunk, _)| is_quick_enough(least(size_of(chunk))))
        {
            return None;
        }
        let mut best: Option<Pace> = None;
        for (chunk_bytes, slots) in chunks {
            let size = size_of(chunk_bytes);
            let is_better =
                |seconds| best.is_none_or(|best| seconds * WORTH_MORE_CHUNKS < best.seconds);
            if !is_better(least(size)) {
                continue;
            }
            let (first, queuing) = timing.first_chunk(&schedule.operations, size);
            // Streams have no use for spare slots only while they wait for the host.
            if slots < *schedule.slots.start() {
                let shorter = (timing.channel_bytes / (slots + 1)) as f64;
                if queuing < SHARE_OF_A_BUSY_HOST * timing.busiest(&schedule.operations, shorter) {
                    continue;
                }
            }
            let period = queuing.max(timing.busiest(&schedule.operations, size));
            let seconds = total(size, first, period, queuing);
            if is_better(seconds) {
                best = Some(Pace {
                    seconds,
                    chunk_bytes,
                    slots,
                    period,
                    queuing_seconds_a_byte: queuing / size,
                });
            }
        }
        best.filter(|best| is_quick_enough(best.seconds))
    }

    fn timing(&self, schedule: &Schedule, is_brief: bool, may_collide: bool) -> Timing {
        let operations = &schedule.operations;
        let depths = operations
            .iter()
            .map(|operation| operation.depth + 1)
            .max()
            .unwrap_or(0);
        let mut by_depth: Vec<Traffic> = (0..depths).map(|_| Traffic::default()).collect();
        let mut whole = Traffic::default();
        let mut cpu_inputs: HashMap<Location, f64> = HashMap::default();
        let mut costs = Vec::new();
        for operation in operations {
            let is_on_host = |buffer: &_| matches!(schedule.location(*buffer), Location::Host(_));
            let is_host_traffic = operation.from.iter().chain([&operation.to]).any(is_on_host);
            let cost = match operation.action {
                _ if operation.stream.is_none() => {
                    *cpu_inputs
                        .entry(schedule.location(operation.to))
                        .or_default() += operation.from.len() as f64;
                    Cost::default()
                }
                Action::Reduce => {
                    self.cost_of_reducing(schedule, operation, is_brief, is_host_traffic)
                }
                Action::Copy { path, hop } => Cost {
                    call: match schedule.paths[path].hops[hop].method {
                        Method::Driver => DRIVER_STARTUP,
                        Method::Nccl(_) => NCCL_STARTUP,
                        _ => COPY,
                    },
                    seconds_a_byte: 1.0 / slowest(&operation.resources),
                },
            };
            costs.push(cost);
            let is_over_pcie_to_a_peer = matches!(operation.action, Action::Copy { .. })
                && operation.uses_pcie()
                && !is_host_traffic;
            let collides = may_collide && is_over_pcie_to_a_peer && operation.turn == 0;
            for traffic in [&mut by_depth[operation.depth], &mut whole] {
                traffic.add(
                    &operation.resources,
                    if collides { COST_OF_COLLISIONS } else { 1.0 },
                    is_host_traffic,
                );
            }
        }
        let cores_a_node = self.knowledge.cpu_threads as f64 / cpu_inputs.len() as f64;
        let most_inputs = cpu_inputs.values().copied().reduce(f64::max);
        Timing {
            channel_bytes: self.channel_bytes(schedule),
            stages: schedule.stages(),
            costs,
            link_times: by_depth
                .iter()
                .map(|traffic| traffic.seconds_a_byte(self.topology))
                .collect(),
            whole_link_time: whole.seconds_a_byte(self.topology),
            cpu_seconds_a_byte: most_inputs.map_or(0.0, |inputs| {
                inputs / NODE_RATE.min(cores_a_node * CORE_RATE)
            }),
        }
    }

    fn cost_of_reducing(
        &self,
        schedule: &Schedule,
        operation: &Operation,
        is_brief: bool,
        reads_the_host: bool,
    ) -> Cost {
        let mut reads = Traffic::default();
        reads.add(&operation.resources, 1.0, false);
        let efficiency = if reads_the_host {
            KERNEL_READING_HOST
        } else {
            KERNEL_OTHERWISE
        };
        let own = schedule.location(operation.to);
        let local_inputs = operation
            .from
            .iter()
            .filter(|&&buffer| schedule.location(buffer) == own)
            .count();
        let in_memory = (local_inputs + 1) as f64 / GPU_MEMORY_RATE;
        let over_links = reads.seconds_a_byte(self.topology) / efficiency;
        let is_a_pcie_peers = |&&buffer: &&_| match (schedule.location(buffer), own) {
            (Location::Gpu(peer), Location::Gpu(gpu)) => {
                peer != gpu && !matches!(self.topology.link(peer, gpu), Some(Link::NvLink(_)))
            }
            _ => false,
        };
        let collapsed = match operation.from.iter().filter(is_a_pcie_peers).count() {
            ..=1 => 0.0,
            peers if is_brief => peers as f64 / READING_SEVERAL_PEERS_BRIEFLY,
            peers => peers as f64 / READING_SEVERAL_PEERS,
        };
        Cost {
            call: LAUNCH,
            seconds_a_byte: in_memory.max(over_links).max(collapsed),
        }
    }

    fn channel_bytes(&self, schedule: &Schedule) -> usize {
        let (mut channel_bytes, nodes) = (usize::MAX, schedule.host_nodes());
        for (location, channels) in schedule.channels_by_location() {
            let rings = location.rings_for_a_schedule(self.knowledge.collective_host_rings, nodes);
            channel_bytes = channel_bytes.min(
                location.ring_bytes(self.knowledge.slot_bytes) / channels.len().div_ceil(rings),
            );
        }
        channel_bytes
    }
}

/// Those that are worth trying, and that fit the rings, each with the slots that a channel then has.
fn chunk_sizes(
    schedule: &Schedule,
    part_bytes: usize,
    channel_bytes: usize,
) -> Vec<(usize, usize)> {
    let slots = *schedule.slots.start();
    let whole = part_bytes.next_multiple_of(CHUNK_ALIGNMENT);
    let fitting = if whole <= channel_bytes {
        whole
    } else {
        channel_bytes / slots
    };
    let aligned = |chunk: usize| (chunk / CHUNK_ALIGNMENT).max(1) * CHUNK_ALIGNMENT;
    let mut chunk = fitting.min(LARGEST_CHUNK);
    let mut sizes = Vec::new();
    while sizes.is_empty() || chunk >= SMALLEST_CHUNK {
        sizes.push((aligned(chunk), slots));
        chunk = chunk.div_ceil(2);
    }
    // Longer chunks, and so fewer calls, fit in place of the spare slots. The CPU's sums need those
    // slots, since the host queues nothing while it waits for a sum's inputs.
    if fitting < whole && slots > SPARE_SLOTS && !schedule.reduces_on_the_cpu() {
        for fewer in (slots - SPARE_SLOTS..slots).rev() {
            let count = whole.div_ceil(aligned((channel_bytes / fewer).min(LARGEST_CHUNK)));
            sizes.push((
                whole.div_ceil(count).next_multiple_of(CHUNK_ALIGNMENT),
                fewer,
            ));
        }
    }
    sizes
}

/// `period` is the time from one chunk to the next. A stream to or from the host shares its link, and
/// so may be busy for all of that.
fn note_engine_times(schedule: &mut Schedule, period: f64) {
    let mut copies: HashMap<_, usize> = HashMap::default();
    for operation in &schedule.operations {
        *copies.entry(operation.stream).or_default() += 1;
    }
    for index in 0..schedule.operations.len() {
        let operation = &schedule.operations[index];
        let Some(stream) = operation
            .stream
            .filter(|_| schedule.takes_an_engine(operation))
        else {
            continue;
        };
        let mut seconds = 1.0 / slowest(&operation.resources);
        if matches!(stream.role, Role::ToHost | Role::FromHost) {
            seconds =
                seconds.max(period / (copies[&operation.stream] * schedule.chunk_bytes) as f64);
        }
        schedule.operations[index].engine_seconds_a_byte = seconds;
    }
}

fn handover(from: StreamName, to: Option<StreamName>) -> f64 {
    if to.is_some_and(|to| to.gpu == from.gpu) {
        HANDOVER_WITHIN_GPU
    } else {
        HANDOVER_BETWEEN_GPUS
    }
}

impl Timing {
    /// The time of the busiest link or stream, for one chunk of every part.
    fn busiest(&self, operations: &[Operation], size: f64) -> f64 {
        // Turns follow one another, also those that some stream has no copy in.
        let mut turns = HashMap::default();
        // For each stream, its own work and its waits for its turns.
        let mut streams: HashMap<Option<StreamName>, (f64, f64)> = HashMap::default();
        for (operation, cost) in operations.iter().zip(&self.costs) {
            let (work, waits) = streams.entry(operation.stream).or_default();
            *work += cost.call + cost.seconds_a_byte * size;
            if operation.after_turn.is_some() {
                *waits += HANDOVER_BETWEEN_GPUS;
            }
            if operation.turn > 0 {
                turns.insert(
                    (operation.depth, operation.turn),
                    cost.call + cost.seconds_a_byte * size,
                );
            }
        }
        let on_links = f64::max(self.whole_link_time * size, turns.values().sum());
        streams
            .into_values()
            .map(|(work, waits)| work.max(on_links) + waits)
            .fold(0.0, f64::max)
    }

    /// Follows one chunk through the stages. Returns when it has arrived, and how much of the host's
    /// time a later chunk takes.
    fn first_chunk(&self, operations: &[Operation], size: f64) -> (f64, f64) {
        // For each operation, when its stage is over.
        let mut ends = vec![0.0_f64; operations.len()];
        // For each stream, when it is free, and whether another has waited for that.
        let mut streams: HashMap<StreamName, (f64, bool)> = HashMap::default();
        let mut depth_starts = vec![f64::INFINITY; self.link_times.len()];
        let (mut host, mut queuing) = (0.0_f64, 0.0);
        for stage in &self.stages {
            let Operation { stream, depth, .. } = operations[stage[0]];
            let mut time = stream
                .and_then(|name| streams.get(&name))
                .map_or(0.0, |state| state.0);
            let mut awaited = HashSet::default();
            for &index in stage {
                let (operation, cost) = (&operations[index], self.costs[index]);
                for &earlier in operation.after.iter().chain(&operation.after_turn) {
                    if let Some(theirs) = operations[earlier]
                        .stream
                        .filter(|&theirs| Some(theirs) != stream)
                    {
                        time = time.max(ends[earlier] + handover(theirs, stream));
                        awaited.insert(theirs);
                        streams
                            .entry(theirs)
                            .and_modify(|state| state.1 |= state.0 == ends[earlier]);
                    }
                }
                host += cost.call;
                queuing += cost.call;
                time = time.max(host + awaited.len() as f64 * EVENT);
                depth_starts[depth] = depth_starts[depth].min(time);
                time += cost.call + cost.seconds_a_byte * size;
            }
            host += (awaited.len() + 1) as f64 * EVENT;
            // A later chunk waits for its slots too.
            queuing += (2 * awaited.len() + 1) as f64 * EVENT;
            match stream {
                Some(name) => {
                    if stage
                        .iter()
                        .any(|&index| !operations[index].resources.is_empty())
                        && operations[stage[0]].turn == 0
                    {
                        time = time.max(depth_starts[depth] + self.link_times[depth] * size);
                    }
                    streams.insert(name, (time, false));
                }
                None => {
                    let on_cpu = WAKING_THREADS + self.cpu_seconds_a_byte * size;
                    (host, queuing) = (time + on_cpu, queuing + on_cpu);
                    time = host;
                }
            }
            for &index in stage {
                ends[index] = time;
            }
        }

        // The last stage's stream waits for the others, and records the collective's event.
        let joining_stream = self
            .stages
            .last()
            .and_then(|stage| operations[stage[0]].stream);
        let mut arrival: f64 = 0.0;
        for (&name, &(end, is_awaited)) in &streams {
            host += if is_awaited { 0.0 } else { EVENT };
            arrival = arrival.max(if Some(name) == joining_stream {
                end
            } else {
                end + handover(name, joining_stream)
            });
        }
        for (start, link_time) in depth_starts.iter().zip(&self.link_times) {
            arrival = arrival.max(start + link_time * size);
        }
        (arrival.max(host), queuing)
    }
}
