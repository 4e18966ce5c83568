//! The plan of a collective that one thread launches as a kernel on each GPU.

use std::sync::Arc;

use super::algorithms::KernelAlgorithm;
use super::schedule::Place;
use super::table::ChannelTable;
use crate::plan::Plan;
use crate::plan::collective::{COLLAPSE, Traffic};
use crate::plan::path::Location;
use crate::plan::planner::Planner;
use crate::plan::resource::{Resource, slowest};
use crate::plan::shape::{Kind, Shape};
use crate::plan::speeds::share_kept_through_host;
use crate::route::Route;
use crate::topology::{Link, Topology};

/// The shares of a copy engine's rate at which a kernel reads host memory, and writes anywhere.
const READ_SHARE: f64 = 0.63;
const WRITE_SHARE: f64 = 0.84;
/// The bytes a second that one block loads, from any memory. Only NVLinks are quicker than all of the blocks.
const BLOCK_RATE: f64 = 10e9;
/// What a round spends on its counters and fences.
const ROUND_SECONDS: f64 = 6e-6;
/// The host's calls for each GPU: a launch, and the events round it.
const LAUNCH_SECONDS: f64 = 4.5e-6;
/// From the last kernel's end until one stream has heard of all of them.
const JOIN_SECONDS: f64 = 8e-6;

/// Whether a GPU's kernel should write to one place at a time, and not read while it does. Over PCIe, writing to several
/// peers at once is many times slower, and so are uploads over some switches' links while downloads run.
pub(crate) fn should_take_turns(
    topology: &Topology,
    gpu: usize,
    other: usize,
    is_a_peer: bool,
) -> bool {
    match is_a_peer {
        true => !matches!(topology.link(gpu, other), Some(Link::NvLink(_))),
        false => gpu != other && share_kept_through_host(topology, gpu, other) < 0.5,
    }
}

impl Planner<'_> {
    /// `shape` names ranks, and `gpus` has the GPU of each.
    pub(in crate::plan) fn plan_kernels(
        &self,
        table: &ChannelTable,
        gpus: &[usize],
        shape: &Shape,
        (bytes, partial_width): (usize, usize),
    ) -> Plan {
        let schedule = table.schedule(shape, KernelAlgorithm::new(shape, bytes), partial_width);
        let part_bytes = bytes.div_ceil(if shape.kind == Kind::Reduce {
            schedule.parts
        } else {
            shape.parts_a_buffer()
        });
        let mut traffic = Traffic::default();
        for operation in &schedule.operations {
            let own = Location::Gpu(gpus[operation.rank]);
            for (index, place) in operation.from.iter().chain(&operation.to).enumerate() {
                let Place::Channel(channel, _) = *place else {
                    continue;
                };
                let (is_read, reader) = (
                    index < operation.from.len(),
                    gpus[table.readers(channel)[0]],
                );
                let home = match table.home(channel).1 {
                    Location::Gpu(_) => Location::Gpu(reader),
                    Location::Host(_) => Location::Host(self.node(reader)),
                };
                let (from, to, share) = if is_read {
                    (home, own, READ_SHARE)
                } else {
                    (own, home, WRITE_SHARE)
                };
                let mut links = self.between(from, to);
                // Over PCIe, a GPU's kernel has one rate for all that it reads, and one for all that it writes.
                let kernel = if table.has_only_nvlinks() {
                    Resource::Between(from, to)
                } else if is_read {
                    Resource::Between(Location::Host(None), own)
                } else {
                    Resource::Between(own, Location::Host(None))
                };
                links.push((kernel, share * slowest(&links)));
                let is_partial = if is_read {
                    index == 0 && operation.takes_partial
                } else {
                    operation.gives_partial
                };
                traffic.add(
                    &links,
                    if is_partial {
                        partial_width as f64
                    } else {
                        1.0
                    },
                    matches!(home, Location::Host(_)),
                );
            }
        }
        let chunks = table.cut(&schedule, bytes, part_bytes).chunks as f64;
        let lag = schedule.last_lag as f64;
        let of_first_rank = schedule.operations.iter().filter(|each| each.rank == 0);
        let loads: usize = of_first_rank.map(|each| each.from.len()).sum();
        let in_blocks = (loads * part_bytes) as f64 / (table.stripes as f64 * BLOCK_RATE);
        let on_links =
            traffic.seconds_a_byte(self.topology) * part_bytes as f64 * (1.0 + lag / 2.0 / chunks);
        let (route, links) = match table.has_only_peer_links() {
            true => (Route::Direct, "peer links"),
            false => (Route::Staged, "pinned host memory"),
        };
        let mut reason =
            format!("one kernel on each GPU, which writes to the others through {links}");
        if self.knowledge.has_collapse_among(|gpu| gpus.contains(&gpu)) {
            reason += COLLAPSE;
        }
        let seconds = in_blocks.max(on_links + chunks * ROUND_SECONDS)
            + lag * ROUND_SECONDS
            + gpus.len() as f64 * LAUNCH_SECONDS
            + JOIN_SECONDS;
        Plan {
            kernels: Some(Arc::new(schedule)),
            ..self.empty_plan(route, reason, bytes, seconds)
        }
    }
}
