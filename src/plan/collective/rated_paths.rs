//! The paths that a collective may take between two of its ends. They are those of a plain copy,
//! and so have the same probes.

use std::rc::Rc;

use foldhash::HashMap;

use super::wiring::{RatedPath, Wiring};
use crate::error::Result;
use crate::plan::knowledge::Refusal;
use crate::plan::no_route;
use crate::plan::path::{Location, Path};
use crate::plan::planner::Planner;
use crate::plan::request::{End, Request};
use crate::plan::resource::{Resource, Resources};
use crate::route::Route;

/// Remembers them, since every algorithm that is tried asks for the same.
pub(super) struct RatedPaths<'a> {
    pub planner: &'a Planner<'a>,
    /// A copy with the collective's options, whose bytes may pass through any member.
    copy: Request,
    known: HashMap<(End, End), Result<Rc<[RatedPath]>>>,
}

impl<'a> RatedPaths<'a> {
    pub fn new(planner: &'a Planner<'a>) -> Self {
        let request = planner.request;
        let mut via: Vec<usize> = request
            .end_gpus()
            .chain(request.via.iter().copied())
            .collect();
        via.sort_unstable();
        via.dedup();
        let copy = Request {
            collective: None,
            // A collective takes several paths at once anyway.
            route: request.route.filter(|&route| route != Route::Multipath),
            via: via.into(),
            ..request.clone()
        };
        Self {
            planner,
            copy,
            known: HashMap::default(),
        }
    }

    /// Whether the caller's options let bytes take this route.
    pub fn may_take(&self, route: Route) -> bool {
        self.copy.route.is_none_or(|forced| forced == route)
            && !self.planner.knowledge.disabled.contains(&route)
    }

    fn find(&self, src: End, dst: End) -> Result<Rc<[RatedPath]>> {
        let is_local = src.gpu().zip(dst.gpu()).is_none_or(|(from, to)| from == to);
        let request = Request {
            src,
            dsts: [dst].into_iter().collect(),
            route: if is_local {
                Some(Route::Local)
            } else {
                self.copy.route
            },
            ..self.copy.clone()
        };
        let planner = Planner {
            request: &request,
            ..*self.planner
        };
        let (mut rated_paths, mut refusals) = (Vec::<RatedPath>::new(), Vec::new());
        let avoids_peers = planner.knowledge.avoids_peers(self.planner.request);
        let usual = match avoids_peers {
            true => [Route::Staged, Route::Direct, Route::Relay],
            false => [Route::Direct, Route::Relay, Route::Staged],
        };
        let last_resorts = [Route::Driver, Route::Nccl];
        for route in [Route::Local].into_iter().chain(usual).chain(last_resorts) {
            let is_worth_trying = match route {
                _ if request.route.is_some() => request.route == Some(route),
                Route::Local => false,
                Route::Direct | Route::Staged if !avoids_peers => true,
                // A relay only makes up for a missing peer link, and the other two are last resorts.
                _ => rated_paths.is_empty(),
            };
            if is_worth_trying {
                match planner.rated_paths_by(route) {
                    Ok(more) => rated_paths.extend(more),
                    Err(refusal) => refusals.push((route, Err(refusal))),
                }
            }
        }
        if rated_paths.is_empty() {
            return Err(no_route(&request, refusals));
        }
        Ok(rated_paths.into())
    }

    /// The path whose probe proves that the reduce kernel of `gpu` can read `src`.
    fn proof_of_kernel(&self, src: End, gpu: usize) -> Result<Path, Refusal> {
        let Planner {
            topology,
            knowledge,
            ..
        } = self.planner;
        if src
            .gpu()
            .is_some_and(|owner| owner != gpu && !topology.peer_access(gpu, owner))
        {
            return Err("it has no peer access".into());
        }
        let path = Path {
            is_captured: self.copy.is_captured,
            ..Path::read_by_kernel(src, gpu)
        };
        knowledge.allows(&path, topology).map(|()| path)
    }
}

impl Wiring for RatedPaths<'_> {
    fn between(&mut self, src: End, dst: End) -> Result<Rc<[RatedPath]>> {
        if let Some(known) = self.known.get(&(src, dst)) {
            return known.clone();
        }
        let found = self.find(src, dst);
        self.known.insert((src, dst), found.clone());
        found
    }

    fn links(&self, from: Location, to: Location) -> Resources {
        self.planner.between(from, to)
    }

    fn chain_order(&self, gpus: &mut [usize]) {
        // Neighbours on the bus are then neighbours in a ring.
        let all = self.planner.topology.gpus();
        gpus.sort_by_key(|&gpu| (all[gpu].numa_node(), all[gpu].pci()));
    }

    fn node(&self, gpu: usize) -> Option<u32> {
        self.planner.node(gpu)
    }

    fn reads_as_well(&self, channel: Location, planned: Location) -> bool {
        channel == planned || matches!((channel, planned), (Location::Host(_), Location::Host(_)))
    }

    fn proof_of_reducing(&self, gpu: usize) -> Result<Path> {
        self.proof_of_kernel(End::plain(gpu), gpu)
            .map_err(|mut refusal| {
                refusal.reason += "; to reduce without it, grant `cpu_threads`";
                let request = Request {
                    route: None,
                    ..self.planner.request.clone()
                };
                no_route(&request, vec![(Route::Local, Err(refusal))])
            })
    }

    fn proof_of_reading(&self, src: End, gpu: usize) -> Option<Path> {
        let proof = self.proof_of_kernel(src, gpu).ok();
        proof.filter(|proof| self.planner.knowledge.slow_rate(proof).is_none())
    }
}

impl Planner<'_> {
    fn rated_paths_by(&self, route: Route) -> Result<Vec<RatedPath>, Refusal> {
        self.check_enabled(route)?;
        let mut rated_paths = Vec::new();
        let mut first_refusal = None;
        for mut path in self.paths(route)? {
            path.is_captured = self.request.is_captured;
            if let Err(refusal) = self.knowledge.allows(&path, self.topology) {
                first_refusal.get_or_insert(refusal);
                continue;
            }
            let mut resources: Vec<Resources> = path
                .hops
                .iter()
                .map(|hop| self.resources(&path, hop))
                .collect();
            if let Some(rate) = self.knowledge.slow_rate(&path) {
                let last = path.hops.len() - 1;
                let ends = Resource::Between(
                    path.location(path.hops[0].from),
                    path.location(path.hops[last].to),
                );
                resources[last].retain(|used| used.0 != ends);
                resources[last].push((ends, rate));
            }
            rated_paths.push(RatedPath {
                route,
                path,
                resources,
            });
        }
        if rated_paths.is_empty() {
            return Err(
                first_refusal.unwrap_or_else(|| "no allowed GPU has a peer link on the way".into())
            );
        }
        Ok(rated_paths)
    }
}
