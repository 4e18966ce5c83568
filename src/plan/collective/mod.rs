//! Plans a collective: builds a schedule for each algorithm, and takes the quickest.

mod among_ranks;
mod bound;
mod builder;
mod drafts;
mod rated_paths;
mod timing;
mod traffic;
mod turns;
mod wiring;

use std::sync::Arc;

pub(crate) use among_ranks::{RankAlgorithm, RankLink, RankTable};
pub(crate) use bound::least_seconds;
pub(crate) use drafts::Drafts;
pub(super) use traffic::Traffic;

use super::planner::Planner;
use super::schedule::Schedule;
use super::shape::{Kind, Shape};
use super::{Plan, WORTH_A_CHANGE};
use crate::error::Result;
use crate::route::Route;
use builder::{Algorithm, Forwarding, Reducers, ScheduleBuilder};
use rated_paths::RatedPaths;
use timing::{Draft, Pace};

/// The end of a plan's reason.
pub(super) const COLLAPSE: &str = "; these GPUs' peer links collapse when all run at once";

/// The simplest come first.
fn algorithms(shape: &Shape, may_use_the_cpu: bool) -> Vec<Algorithm> {
    let mut reducers = vec![Reducers::Outputs];
    if shape.reduces() && shape.kind == Kind::Reduce {
        reducers.push(Reducers::Inputs);
    }
    if shape.reduces() && may_use_the_cpu {
        reducers.push(Reducers::Cpu);
    }
    let mut algorithms = Vec::new();
    for forwarding in [
        Forwarding::Straight,
        Forwarding::ToEachNode,
        Forwarding::Chain,
        Forwarding::Balanced,
    ] {
        for &reducers in &reducers {
            let is_sent_to_many = shape.kind == Kind::Gather || reducers == Reducers::Inputs;
            let is_only_for_many = matches!(forwarding, Forwarding::ToEachNode | Forwarding::Chain);
            if is_only_for_many && !(is_sent_to_many && shape.outputs.len() > 2) {
                continue;
            }
            let algorithm = Algorithm {
                reducers,
                kernels_read_links: false,
                forwarding,
            };
            algorithms.push(algorithm);
            if shape.reduces() && reducers != Reducers::Cpu {
                algorithms.push(Algorithm {
                    kernels_read_links: true,
                    ..algorithm
                });
            }
        }
    }
    algorithms
}

fn reason(shape: &Shape, algorithm: Algorithm, schedule: &Schedule) -> String {
    let reducers = match algorithm.reducers {
        _ if !shape.reduces() => "",
        Reducers::Outputs => "each GPU reduces what it needs; ",
        Reducers::Inputs => "each GPU reduces one part, and sends it on; ",
        Reducers::Cpu => "the CPU reduces; ",
    };
    let routes: Vec<&str> = schedule.routes.iter().map(|route| route.name()).collect();
    let forwarding = match algorithm.forwarding {
        Forwarding::Straight => "",
        Forwarding::ToEachNode => ", once to each NUMA node",
        Forwarding::Chain => ", along a chain",
        Forwarding::Balanced => ", spread over the links",
    };
    let kernels = if algorithm.kernels_read_links {
        "; kernels read over the links"
    } else {
        ""
    };
    format!(
        "{reducers}parts go by {}{forwarding}, in chunks of {} bytes{kernels}",
        routes.join(" and "),
        schedule.chunk_bytes
    )
}

impl Planner<'_> {
    /// At least one.
    fn build_drafts(&self, shape: &Arc<Shape>) -> Result<Vec<Draft>> {
        let mut rated_paths = RatedPaths::new(self);
        let may_use_the_cpu = self.knowledge.cpu_threads > 0
            && self.request.may_use_the_cpu
            && !self.request.is_captured
            && rated_paths.may_take(Route::Staged);
        let (mut drafts, mut first_error) = (Vec::new(), None);
        for algorithm in algorithms(shape, may_use_the_cpu) {
            match ScheduleBuilder::build(&mut rated_paths, shape, algorithm) {
                // With rings on one node or none, it would be the same as `Straight`.
                Ok(schedule)
                    if algorithm.forwarding == Forwarding::ToEachNode
                        && schedule.host_nodes() < 2 => {}
                Ok(schedule) => drafts.extend(Draft::variants(algorithm, schedule)),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
        first_error
            .filter(|_| drafts.is_empty())
            .map_or(Ok(drafts), Err)
    }

    /// Plans for the request's size class, and predicts for `bytes`.
    pub(super) fn plan_collective(
        &self,
        kept: &Drafts,
        shape: &Arc<Shape>,
        bytes: usize,
    ) -> Result<Plan> {
        let drafts = self.drafts(kept, || self.build_drafts(shape))?;
        let mut best: Option<(&Draft, Pace)> = None;
        for draft in drafts.iter() {
            let to_beat = best.map_or(f64::INFINITY, |best| best.1.seconds);
            let pace = self.pace(draft, |seconds| seconds * WORTH_A_CHANGE < to_beat);
            best = pace.map(|pace| (draft, pace)).or(best);
        }
        let (draft, pace) = best.expect("some draft takes chunks of any size");
        let schedule = pace.applied_to(&draft.schedule);
        let mut reason = reason(shape, draft.algorithm, &schedule);
        if self.knowledge.avoids_peers(self.request) {
            reason += COLLAPSE;
        }
        let (route, seconds) = (
            schedule.routes[0],
            pace.seconds * (bytes as f64 / self.request.bytes as f64).max(0.5),
        );
        Ok(Plan {
            schedules: vec![Arc::new(schedule)],
            ..self.empty_plan(route, reason, bytes, seconds)
        })
    }
}
