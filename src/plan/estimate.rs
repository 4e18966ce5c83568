//! How long a path takes, and the chunk size that makes it quickest.

use foldhash::HashMap;

use super::Planner;
use super::path::{Hop, Method, Mover, Path, Site};
use super::profile::RingShape;
use super::speeds::{Resource, slowest};
use crate::driver::kernel::MOVES_A_LAUNCH;

const MICROSECOND: f64 = 1e-6;
/// What a copy costs the CPU to queue, and the GPU to start.
const COPY: f64 = 1.5 * MICROSECOND;
/// What the events around a chunk's hop cost the CPU.
const EVENTS: f64 = 1.5 * MICROSECOND;
/// From one stream's finishing to another's starting.
const HANDOVER_BETWEEN_GPUS: f64 = 7.0 * MICROSECOND;
const HANDOVER_WITHIN_GPU: f64 = 1.5 * MICROSECOND;
const DRIVER_STARTUP: f64 = 10.0 * MICROSECOND;
const NCCL_STARTUP: f64 = 30.0 * MICROSECOND;
/// Entering the library, and noticing that the copy has finished.
const ROUND_TRIP: f64 = 6.0 * MICROSECOND;
const BATCH_ENTRY: f64 = 0.5 * MICROSECOND;
const LAUNCH: f64 = 3.0 * MICROSECOND;
/// A kernel's reads across a link are its weak point.
const KERNEL_READING_HOST: f64 = 0.6;
const KERNEL_OTHERWISE: f64 = 0.85;
/// With fewer thread blocks than this, a kernel cannot fill a link.
const BLOCKS_TO_FILL_A_LINK: f64 = 64.0;

const SMALLEST_CHUNK: usize = 64 << 10;
/// Some drivers have corrupted single copies of several gigabytes.
const LARGEST_CHUNK: usize = 1 << 30;

/// Rings on a GPU are this much larger than the host's, since NVLink is that much faster.
pub(crate) const GPU_RING_FACTOR: usize = 2;

pub(super) struct Estimate {
    pub seconds: f64,
    pub chunk: usize,
    pub ring_limit: usize,
}

/// How often a path passes each byte through each resource, and that resource's capacity.
pub(super) type Load = HashMap<Resource, (f64, f64)>;

impl Planner<'_> {
    pub(super) fn load(&self, path: &Path) -> Load {
        let mut load = Load::default();
        for (resource, capacity) in path.hops.iter().flat_map(|hop| self.claims(path, hop)) {
            load.entry(resource).or_insert((0.0, capacity)).0 += 1.0;
        }
        load
    }

    /// The rate of a long copy on an idle machine.
    pub(super) fn steady_rate(&self, path: &Path) -> f64 {
        self.load(path)
            .values()
            .map(|(uses, capacity)| capacity / uses)
            .fold(f64::INFINITY, f64::min)
    }

    /// What one chunk of one hop costs the CPU, and the GPU.
    fn hop_seconds(&self, path: &Path, hop: &Hop, rate: f64, chunk: f64) -> (f64, f64) {
        let scatter = self.request.scatter.filter(|_| hop.touches_an_end());
        let runs = scatter.map_or(1.0, |scatter| (chunk / scatter.run_bytes as f64).max(1.0));
        let (call, startup, rate) = match (hop.method, path.mover, scatter) {
            (Method::Cpu, ..) => return (chunk / rate, chunk / rate),
            (Method::Driver, ..) => (runs * DRIVER_STARTUP / 2.0, runs * DRIVER_STARTUP, rate),
            (Method::Nccl(_), ..) => (NCCL_STARTUP, NCCL_STARTUP, rate),
            (_, Mover::Batch, Some(_)) => {
                (COPY + runs * BATCH_ENTRY, COPY + runs * BATCH_ENTRY, rate)
            }
            (_, Mover::Kernel, Some(scatter)) => {
                let blocks = chunk / scatter.block_bytes as f64;
                let launches = (blocks / MOVES_A_LAUNCH as f64).ceil();
                let efficiency = if matches!(path.site(hop.from), Site::Host(_)) {
                    KERNEL_READING_HOST
                } else {
                    KERNEL_OTHERWISE
                };
                (
                    launches * LAUNCH,
                    launches * LAUNCH,
                    rate * efficiency * (blocks / BLOCKS_TO_FILL_A_LINK).min(1.0),
                )
            }
            _ => (runs * COPY, runs * COPY, rate),
        };
        (call, startup + chunk / rate)
    }

    /// The best that `path` can do with `bytes`, at no more than `rate`, while one thread queues
    /// it and `paths - 1` others like it.
    pub(super) fn estimate(&self, path: &Path, bytes: usize, rate: f64, paths: usize) -> Estimate {
        let rates: Vec<f64> =
            path.hops.iter().map(|hop| slowest(&self.claims(path, hop))).collect();
        let seconds = |chunk: usize| {
            let (mut queuing, mut period) = (0.0, chunk as f64 / rate);
            // When each hop finishes its first chunk.
            let mut arrivals: Vec<f64> = Vec::new();
            for (hop, &rate) in path.hops.iter().zip(&rates) {
                let (call, transit) = self.hop_seconds(path, hop, rate, chunk as f64);
                let fed = path
                    .hops
                    .iter()
                    .zip(&arrivals)
                    .find(|(feeder, _)| feeder.to == hop.from)
                    .map_or(0.0, |(feeder, arrival)| {
                        arrival
                            + if feeder.by == hop.by {
                                HANDOVER_WITHIN_GPU
                            } else {
                                HANDOVER_BETWEEN_GPUS
                            }
                    });
                arrivals.push(fed + transit);
                queuing += call + EVENTS;
                period = period.max(transit);
            }
            let first = arrivals.into_iter().fold(0.0, f64::max);
            ROUND_TRIP
                + first
                + (bytes as f64 / chunk as f64 - 1.0).max(0.0) * period.max(queuing * paths as f64)
        };

        let room = |site: &Site| {
            self.knowledge.slot_bytes
                * if matches!(site, Site::Gpu(_)) { GPU_RING_FACTOR } else { 1 }
        };
        let mut largest =
            path.rings.iter().map(room).fold(LARGEST_CHUNK, usize::min).min(bytes.max(1));
        let mut smallest =
            SMALLEST_CHUNK.max(self.request.scatter.map_or(0, |scatter| scatter.block_bytes));
        let mut ring_limit = usize::MAX;
        if path.rings.iter().any(|site| matches!(site, Site::Host(_)))
            && let Some(shape) = self
                .knowledge
                .measurements
                .as_ref()
                .and_then(|measured| measured.ring(self.request))
        {
            largest = largest.min(shape.chunk_bytes);
            ring_limit = shape.ring_bytes;
            if bytes / largest >= RingShape::FEWEST_CHUNKS {
                smallest = largest;
            }
        }
        let halvings = std::iter::successors(Some(largest), |chunk| {
            Some(chunk.div_ceil(2)).filter(|&half| half >= smallest && path.hops.len() > 1)
        });
        let estimates =
            halvings.map(|chunk| Estimate { seconds: seconds(chunk), chunk, ring_limit });
        estimates
            .min_by(|a, b| a.seconds.total_cmp(&b.seconds))
            .expect("the largest chunk is always a choice")
    }
}
