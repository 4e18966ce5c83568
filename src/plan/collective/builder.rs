//! Makes the schedule of one algorithm: who reduces each part, and which path each part takes.

use std::sync::Arc;

use foldhash::HashMap;

use super::wiring::{RatedPath, Wiring};
use crate::error::Result;
use crate::plan::path::{Buffer, Location, Method, Path, Role};
use crate::plan::request::{End, Memory};
use crate::plan::resource::{Resource, Resources, slowest};
use crate::plan::schedule::{Action, Operation, Schedule, StreamName};
use crate::plan::shape::{Kind, Shape};
use crate::route::Route;

/// A GPU has streams for no more peer links than this.
const MOST_PEER_STREAMS: usize = 4;
/// A channel has so many more slots than it needs, which lets each stream run ahead of the next.
pub(super) const SPARE_SLOTS: usize = 2;
/// Balancing makes the sum of this power of each link's time small, which spares the busiest links most.
const BALANCE_POWER: i32 = 4;
/// A host link slows down when both of its directions are busy, and a peer link does not. Without this
/// weight, the manual's table on the choice of route for collectives loses three points.
const HOST_TRAFFIC_WEIGHT: f64 = 1.5;
/// Of two equal paths, the one that starts nearer the source is taken. That gains the manual's all-gather on a DGX-1 4%.
const COST_OF_FORWARDING: f64 = 1.001;

/// Who reduces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reducers {
    /// Each output's GPU reduces all that it needs. That is the fewest steps.
    Outputs,
    /// Each input's GPU reduces one part, and sends it on. That is the fewest bytes for GPUs.
    Inputs,
    /// The CPU, so that a GPU fetches nothing but its result.
    Cpu,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Algorithm {
    pub reducers: Reducers,
    /// Whether the kernel reads its inputs over the links, where it may. Otherwise they are copied first.
    pub kernels_read_links: bool,
    pub forwarding: Forwarding,
}

/// How parts reach the members that need them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Forwarding {
    /// Each goes from its source, by the path that is quickest on an idle machine.
    Straight,
    /// The same, but a part for many members is written to each of their NUMA nodes. No upload then
    /// crosses between sockets, where it would hold up the uploads behind it.
    ToEachNode,
    /// A part for many members is handed from each to the next, so that every GPU sends to just one.
    Chain,
    /// Each takes the path that adds least to the busiest links, from any member that has it.
    Balanced,
}

/// A buffer that has a part's bytes.
#[derive(Clone, Copy)]
struct Origin {
    buffer: Buffer,
    end: End,
    /// How many copies it is from the source.
    hops: i32,
}

#[derive(Clone, Copy)]
enum Target {
    Output(usize),
    /// This input of this reduction.
    Reduction {
        index: usize,
        input: usize,
    },
}

/// One input's part, or a reduced one, on its way.
struct Delivery {
    part: usize,
    /// The source comes first.
    origins: Vec<Origin>,
    unreached: Vec<Target>,
}

/// A reduction, whose inputs are filled in as they are delivered.
struct PendingReduction {
    part: usize,
    /// Plain memory of a GPU, or pinned memory.
    at: End,
    inputs: Vec<Buffer>,
    /// The outputs that get its result.
    outputs: Vec<usize>,
}

/// A path that reaches one more target.
struct Choice {
    cost: f64,
    /// An index into `unreached`.
    target: usize,
    /// The ends to ask [`Wiring::between`] for, and an index into its answer.
    ends: (End, End),
    rated_path: usize,
    /// The hops before this one are skipped, since `from` has the bytes already.
    first_hop: usize,
    from: Origin,
}

pub(super) struct ScheduleBuilder<'a> {
    rated_paths: &'a mut dyn Wiring,
    algorithm: Algorithm,
    shape: Arc<Shape>,
    schedule: Schedule,
    reductions: Vec<PendingReduction>,
    /// For each link, the time that it takes for a byte of every part so far.
    busy: HashMap<Resource, f64>,
    path_numbers: HashMap<Path, usize>,
    /// For each GPU, the links that tell its peer streams apart.
    peer_links: HashMap<usize, Vec<Resource>>,
    route_uses: Vec<(Route, usize)>,
}

/// A ring's memory, as the end of a copy.
fn ring_at(location: Location) -> End {
    match location {
        Location::Gpu(gpu) => End::plain(gpu),
        Location::Host(node) => End::Pinned(node),
    }
}

impl<'a> ScheduleBuilder<'a> {
    pub fn build(
        rated_paths: &'a mut dyn Wiring,
        shape: &Arc<Shape>,
        algorithm: Algorithm,
    ) -> Result<Schedule> {
        let is_cut = shape.kind == Kind::Reduce && algorithm.reducers != Reducers::Outputs;
        let parts = if is_cut {
            shape.inputs.len()
        } else {
            shape.parts()
        };
        // Collectives among the same GPUs share their streams and rings.
        let mut gpus = shape.gpus();
        gpus.sort_unstable();
        let schedule = Schedule::new(shape.clone(), parts, gpus);
        let mut builder = Self {
            rated_paths,
            algorithm,
            shape: shape.clone(),
            schedule,
            reductions: Vec::new(),
            busy: HashMap::default(),
            path_numbers: HashMap::default(),
            peer_links: HashMap::default(),
            route_uses: Vec::new(),
        };
        let inputs = builder.deliveries_of_inputs();
        builder.deliver_all(inputs)?;
        let results = builder.reduce_all()?;
        builder.deliver_all(results)?;
        Ok(builder.finish())
    }

    fn finish(mut self) -> Schedule {
        self.route_uses
            .sort_by_key(|&(_, uses)| std::cmp::Reverse(uses));
        let routes = self.route_uses.iter().map(|&(route, _)| route);
        self.schedule.routes = routes.filter(|&route| route != Route::Local).collect();
        if self.schedule.routes.is_empty() {
            let through_host = self.schedule.reduces_on_the_cpu();
            self.schedule.routes.push(if through_host {
                Route::Staged
            } else {
                Route::Local
            });
        }
        self.schedule.order();
        // A chunk keeps its slot from its writer's round until its last reader's.
        let (operations, mut slots) = (&self.schedule.operations, 1);
        for operation in operations {
            for &earlier in &operation.after {
                slots = slots.max(operation.depth - operations[earlier].depth + 1 + SPARE_SLOTS);
            }
        }
        self.schedule.slots = slots..=slots;
        self.schedule
    }

    /// Notes who reduces this part, and returns their numbers.
    fn add_reductions(&mut self, part: usize) -> std::ops::Range<usize> {
        let shape = &self.shape;
        let gpu_of = |end: End| end.gpu().expect("a member is on a GPU");
        let targets = shape.targets(part);
        let mut places: Vec<(End, Vec<usize>)> = Vec::new();
        match self.algorithm.reducers {
            Reducers::Outputs => {
                for output in targets {
                    places.push((End::plain(gpu_of(shape.outputs[output])), vec![output]));
                }
            }
            Reducers::Inputs => {
                places.push((End::plain(gpu_of(shape.inputs[part])), targets.collect()))
            }
            Reducers::Cpu => {
                let near = if shape.kind == Kind::ReduceScatter {
                    shape.outputs[part]
                } else {
                    shape.inputs[part]
                };
                places.push((
                    End::Pinned(self.rated_paths.node(gpu_of(near))),
                    targets.collect(),
                ));
            }
        }
        let first = self.reductions.len();
        for (at, outputs) in places {
            let inputs = (0..shape.inputs.len()).map(Buffer::Input).collect();
            self.reductions.push(PendingReduction {
                part,
                at,
                inputs,
                outputs,
            });
        }
        first..self.reductions.len()
    }

    fn deliveries_of_inputs(&mut self) -> Vec<Delivery> {
        let shape = self.shape.clone();
        let mut deliveries = Vec::new();
        for part in 0..self.schedule.parts {
            let reductions = if shape.reduces() {
                self.add_reductions(part)
            } else {
                0..0
            };
            for input in shape.sources(part) {
                let end = shape.inputs[input];
                let mut unreached = Vec::new();
                if shape.reduces() {
                    // A kernel reads its own GPU's input where it is.
                    let others = reductions
                        .clone()
                        .filter(|&index| self.reductions[index].at.gpu() != end.gpu());
                    unreached.extend(others.map(|index| Target::Reduction { index, input }));
                } else {
                    let others = shape
                        .targets(part)
                        .filter(|&output| !(shape.is_in_place && output == input));
                    unreached.extend(others.map(Target::Output));
                }
                let origins = vec![Origin {
                    buffer: Buffer::Input(input),
                    end,
                    hops: 0,
                }];
                deliveries.push(Delivery {
                    part,
                    origins,
                    unreached,
                });
            }
        }
        deliveries
    }

    /// Adds the reductions, and returns the deliveries of their results.
    fn reduce_all(&mut self) -> Result<Vec<Delivery>> {
        let mut deliveries = Vec::new();
        for PendingReduction {
            part,
            at,
            inputs,
            mut outputs,
        } in std::mem::take(&mut self.reductions)
        {
            let mut stream = None;
            if let Some(gpu) = at.gpu() {
                let proof = self.rated_paths.proof_of_reducing(gpu)?;
                self.path_number(&proof);
                stream = Some(StreamName {
                    gpu,
                    role: Role::Local,
                    link: 0,
                });
            }
            let own = outputs
                .iter()
                .position(|&output| self.shape.outputs[output].gpu() == at.gpu());
            let (buffer, end) = match own.map(|index| outputs.remove(index)) {
                Some(output) => (Buffer::Output(output), self.shape.outputs[output]),
                None => (self.new_channel(Location::of(at)), at),
            };
            let mut resources = Resources::new();
            for &input in &inputs {
                let location = self.schedule.location(input);
                if location != Location::of(at) {
                    resources.extend(self.rated_paths.links(location, Location::of(at)));
                }
            }
            let reduction = Operation::new(Action::Reduce, part, inputs, buffer, stream, resources);
            self.schedule.operations.push(reduction);
            deliveries.push(Delivery {
                part,
                origins: vec![Origin {
                    buffer,
                    end,
                    hops: 0,
                }],
                unreached: outputs.into_iter().map(Target::Output).collect(),
            });
        }
        Ok(deliveries)
    }

    fn end_of(&self, target: Target) -> End {
        match target {
            Target::Output(output) => self.shape.outputs[output],
            Target::Reduction { index, .. } => self.reductions[index].at,
        }
    }

    /// Each delivery in turn reaches one more target. Every member sends first to the member after
    /// it, then to the next and so on, so that no two send to the same one at once.
    fn deliver_all(&mut self, mut deliveries: Vec<Delivery>) -> Result<()> {
        let mut gpus = self.shape.gpus();
        self.rated_paths.chain_order(&mut gpus);
        let place = |end: End| {
            gpus.iter()
                .position(|&gpu| Some(gpu) == end.gpu())
                .unwrap_or(0)
        };
        let distance = |from: End, to: Target| {
            (place(self.end_of(to)) + gpus.len() - place(from)) % gpus.len()
        };
        for delivery in &mut deliveries {
            let source = delivery.origins[0].end;
            delivery
                .unreached
                .sort_by_key(|&target| distance(source, target));
        }
        deliveries.retain(|delivery| !delivery.unreached.is_empty());
        deliveries.sort_by_key(|delivery| distance(delivery.origins[0].end, delivery.unreached[0]));
        while !deliveries.is_empty() {
            for delivery in &mut deliveries {
                self.reach_one_more(delivery)?;
            }
            deliveries.retain(|delivery| !delivery.unreached.is_empty());
        }
        Ok(())
    }

    fn reach_one_more(&mut self, delivery: &mut Delivery) -> Result<()> {
        let mut choice = self.cheapest(delivery)?;
        let mut rated_paths = self.rated_paths.between(choice.ends.0, choice.ends.1)?;
        // Two members that swap parts in place would each wait for the other's to be read.
        if self.shape.is_in_place
            && self.shape.kind == Kind::AllToAll
            && rated_paths[choice.rated_path].path.hops.len() == 1
        {
            let source = delivery.origins[0];
            let end = ring_at(Location::of(source.end));
            let buffer = self.new_channel(Location::of(end));
            let local = self.rated_paths.between(source.end, end)?;
            self.add_copy(&local[0], 0, delivery.part, source.buffer, buffer);
            delivery.origins = vec![Origin {
                buffer,
                end,
                hops: 1,
            }];
            choice = self.cheapest(delivery)?;
            rated_paths = self.rated_paths.between(choice.ends.0, choice.ends.1)?;
        }
        self.follow(delivery, &rated_paths[choice.rated_path], &choice);
        Ok(())
    }

    fn cheapest(&mut self, delivery: &Delivery) -> Result<Choice> {
        let mut best: Option<Choice> = None;
        let mut first_error = None;
        let forwarding = self.algorithm.forwarding;
        let targets = if forwarding == Forwarding::Balanced {
            delivery.unreached.len()
        } else {
            1
        };
        for target in 0..targets {
            let dst = self.end_of(delivery.unreached[target]);
            for (index, &sender) in delivery.origins.iter().enumerate() {
                let may_send = match forwarding {
                    Forwarding::Straight | Forwarding::ToEachNode => index == 0,
                    Forwarding::Chain => index + 1 == delivery.origins.len(),
                    Forwarding::Balanced => index == 0 || sender.end.gpu().is_some(),
                };
                if !may_send {
                    continue;
                }
                let rated_paths = match self.rated_paths.between(sender.end, dst) {
                    Ok(rated_paths) => rated_paths,
                    Err(error) => {
                        first_error.get_or_insert(error);
                        continue;
                    }
                };
                for (number, rated_path) in rated_paths.iter().enumerate() {
                    for (first_hop, from) in self.starts(rated_path, sender, &delivery.origins) {
                        let cost = self.cost(rated_path, first_hop, from)
                            * COST_OF_FORWARDING.powi(from.hops);
                        if best.as_ref().is_none_or(|best| cost < best.cost) {
                            best = Some(Choice {
                                cost,
                                target,
                                ends: (sender.end, dst),
                                rated_path: number,
                                first_hop,
                                from,
                            });
                        }
                    }
                }
            }
        }
        best.ok_or_else(|| first_error.expect("a pair has a path, or an error"))
    }

    /// Where a path can be joined: at its start, or at any of its rings in whose place a channel has the
    /// bytes already.
    fn starts(
        &self,
        rated_path: &RatedPath,
        sender: Origin,
        origins: &[Origin],
    ) -> Vec<(usize, Origin)> {
        let serves = |channel, ring| match self.algorithm.forwarding {
            Forwarding::ToEachNode => channel == ring,
            _ => self.rated_paths.reads_as_well(channel, ring),
        };
        let mut starts = vec![(0, sender)];
        for (number, hop) in rated_path.path.hops.iter().enumerate().skip(1) {
            let ring = rated_path.path.location(hop.from);
            for &origin in origins
                .iter()
                .filter(|origin| matches!(origin.buffer, Buffer::Channel(_)))
            {
                if serves(Location::of(origin.end), ring) {
                    starts.push((number, origin));
                }
            }
        }
        starts
    }

    /// The links that a hop takes, if it reads from `from`, which may be on another node than its ring.
    fn resources(&self, rated_path: &RatedPath, hop: usize, from: Location) -> Resources {
        let ends = rated_path.path.hops[hop];
        if from == rated_path.path.location(ends.from) {
            rated_path.resources[hop].clone()
        } else {
            self.rated_paths
                .links(from, rated_path.path.location(ends.to))
        }
    }

    fn cost(&self, rated_path: &RatedPath, first_hop: usize, origin: Origin) -> f64 {
        let mut cost = 0.0;
        let mut from = Location::of(origin.end);
        for hop in first_hop..rated_path.path.hops.len() {
            let resources = self.resources(rated_path, hop, from);
            from = rated_path.path.location(rated_path.path.hops[hop].to);
            if self.algorithm.forwarding != Forwarding::Balanced {
                cost += weight(rated_path, hop) / slowest(&resources);
                continue;
            }
            for (resource, capacity) in resources {
                let before = self.busy.get(&resource).copied().unwrap_or(0.0);
                let after = before + weight(rated_path, hop) / capacity;
                cost += after.powi(BALANCE_POWER) - before.powi(BALANCE_POWER);
            }
        }
        cost
    }

    /// Adds the copies of a path's hops.
    fn follow(&mut self, delivery: &mut Delivery, rated_path: &RatedPath, choice: &Choice) {
        let target = delivery.unreached.remove(choice.target);
        let mut at = choice.from;
        for (number, hop) in rated_path
            .path
            .hops
            .iter()
            .enumerate()
            .skip(choice.first_hop)
        {
            for (resource, capacity) in self.resources(rated_path, number, Location::of(at.end)) {
                *self.busy.entry(resource).or_default() += weight(rated_path, number) / capacity;
            }
            let location = rated_path.path.location(hop.to);
            let (buffer, end) = match (hop.to, target) {
                (Buffer::Output(_), Target::Output(output)) => {
                    (Buffer::Output(output), choice.ends.1)
                }
                (Buffer::Output(_), _) if self.kernel_reads(at, hop.method, location) => break,
                _ => (self.new_channel(location), ring_at(location)),
            };
            self.add_copy(rated_path, number, delivery.part, at.buffer, buffer);
            at = Origin {
                buffer,
                end,
                hops: at.hops + 1,
            };
            delivery.origins.push(at);
        }
        if let Target::Reduction { index, input } = target {
            self.reductions[index].inputs[input] = at.buffer;
        }
        match self
            .route_uses
            .iter_mut()
            .find(|(route, _)| *route == rated_path.route)
        {
            Some((_, uses)) => *uses += 1,
            None => self.route_uses.push((rated_path.route, 1)),
        }
    }

    /// Whether the kernel at `reducer` is to read this origin itself, in place of a hop by `method`.
    fn kernel_reads(&mut self, origin: Origin, method: Method, reducer: Location) -> bool {
        let Location::Gpu(gpu) = reducer else {
            return false;
        };
        let src = match (origin.end, method) {
            (End::Pinned(_), _) => End::Pinned(None),
            (End::Gpu(_, Memory::Plain), Method::Peer) => origin.end,
            _ => return false,
        };
        // Each member's kernel would overwrite what the others' are reading.
        let would_race = self.shape.is_in_place
            && self.shape.kind == Kind::Reduce
            && self.algorithm.reducers == Reducers::Outputs
            && matches!(origin.buffer, Buffer::Input(_));
        if !self.algorithm.kernels_read_links || would_race {
            return false;
        }
        let Some(proof) = self.rated_paths.proof_of_reading(src, gpu) else {
            return false;
        };
        self.path_number(&proof);
        true
    }

    fn new_channel(&mut self, location: Location) -> Buffer {
        self.schedule.channels.push(location);
        Buffer::Channel(self.schedule.channels.len() - 1)
    }

    fn path_number(&mut self, path: &Path) -> usize {
        if let Some(&number) = self.path_numbers.get(path) {
            return number;
        }
        self.path_numbers
            .insert(path.clone(), self.schedule.paths.len());
        self.schedule.paths.push(path.clone());
        self.schedule.paths.len() - 1
    }

    fn add_copy(
        &mut self,
        rated_path: &RatedPath,
        hop: usize,
        part: usize,
        from: Buffer,
        to: Buffer,
    ) {
        let gpu = rated_path.path.hops[hop].by;
        let role = rated_path
            .path
            .role(rated_path.path.hops[hop])
            .expect("no path has a hop of the CPU's");
        let mut link = 0;
        if role == Role::ToPeer {
            // Over NVLink, copies to different GPUs have different engines.
            let first = match rated_path.resources[hop][..] {
                [(Resource::SwitchOut(_), _), (into, _), ..] => into,
                ref resources => resources[0].0,
            };
            let links = self.peer_links.entry(gpu).or_default();
            if !links.contains(&first) {
                links.push(first);
            }
            link = links.iter().take_while(|&&other| other != first).count() % MOST_PEER_STREAMS;
        }
        let path = self.path_number(&rated_path.path);
        let stream = Some(StreamName { gpu, role, link });
        let resources = self.resources(rated_path, hop, self.schedule.location(from));
        let copy = Operation::new(
            Action::Copy { path, hop },
            part,
            vec![from],
            to,
            stream,
            resources,
        );
        self.schedule.operations.push(copy);
    }
}

fn weight(rated_path: &RatedPath, hop: usize) -> f64 {
    let hop = &rated_path.path.hops[hop];
    if rated_path
        .path
        .gpu_at(hop.from)
        .and(rated_path.path.gpu_at(hop.to))
        .is_none()
    {
        HOST_TRAFFIC_WEIGHT
    } else {
        1.0
    }
}
