//! The copies and reductions that take one chunk of every part to its outputs.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::shape::{Kind, Shape};
use super::turns::assign_turns;
use crate::plan::path::{Location, Path, Role};
use crate::plan::speeds::{Claims, Resource, slowest};
use crate::route::Route;

/// Where a chunk of a part lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Spot {
    Input(usize),
    Output(usize),
    /// A few slots of a ring. One operation writes it, a slot for each chunk in turn.
    Subring(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    /// As this hop of one of the schedule's paths does.
    Copy {
        path: usize,
        hop: usize,
    },
    Reduce,
}

/// One of a GPU's streams. Peer links that can run at once each have a number of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StreamName {
    pub gpu: usize,
    pub role: Role,
    pub link: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Operation {
    pub action: Action,
    pub part: usize,
    /// A reduction's are in member order.
    pub from: Vec<Spot>,
    pub to: Spot,
    /// `None` if the CPU runs it.
    pub stream: Option<StreamName>,
    /// The links that it takes. A reduction takes one once for each input that comes over it.
    pub(in crate::plan) claims: Claims,
    /// The operations that must be over for the same chunk before this one begins.
    pub after: Vec<usize>,
    /// The length of the longest chain of those.
    pub depth: usize,
    /// See [`Schedule::with_turns`]. It is zero without those.
    pub turn: usize,
    /// The copy of the turn before to the same GPU.
    pub after_turn: Option<usize>,
}

impl Operation {
    pub fn uses_links(&self) -> bool {
        !self.claims.is_empty()
    }

    pub fn uses_pcie(&self) -> bool {
        self.claims
            .iter()
            .any(|claim| matches!(claim.0, Resource::Up(_) | Resource::Down(_)))
    }

    /// For a copy that has its links to itself.
    pub fn seconds_per_byte(&self) -> f64 {
        1.0 / slowest(&self.claims)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    pub shape: Arc<Shape>,
    pub parts: usize,
    pub operations: Vec<Operation>,
    pub subrings: Vec<Location>,
    /// All that must be proven: the paths whose hops it takes, and what its kernels read.
    pub paths: Vec<Path>,
    /// Those between different GPUs, the most used first, or else just `local`.
    pub routes: Vec<Route>,
    /// How many chunks a subring holds.
    pub slots: usize,
    /// Of each part.
    pub chunk_bytes: usize,
    /// From one chunk to the next, once the pipeline is full.
    pub seconds_a_chunk: f64,
}

impl Schedule {
    /// Fills in each operation's `after` and `depth`, and the number of slots.
    pub(super) fn order(&mut self) {
        let mut writers = HashMap::default();
        let mut readers: HashMap<(Spot, usize), Vec<usize>> = HashMap::default();
        for (index, operation) in self.operations.iter().enumerate() {
            writers.insert((operation.to, operation.part), index);
            for &spot in &operation.from {
                readers
                    .entry((spot, operation.part))
                    .or_default()
                    .push(index);
            }
        }
        for (index, operation) in self.operations.iter_mut().enumerate() {
            for &spot in &operation.from {
                operation.after.extend(writers.get(&(spot, operation.part)));
            }
            if let Spot::Output(member) = operation.to
                && self.shape.is_in_place
                && let Some(readers) = readers.get(&(
                    Spot::Input(member),
                    self.shape.overwritten_by(operation.part),
                ))
            {
                operation
                    .after
                    .extend(readers.iter().filter(|&&reader| reader != index));
            }
        }
        // In place, an operation can come after one that is later in the list.
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for index in 0..self.operations.len() {
                let earlier = self.operations[index].after.iter();
                let depth = earlier
                    .map(|&other| self.operations[other].depth + 1)
                    .max()
                    .unwrap_or(0);
                assert!(
                    depth < self.operations.len(),
                    "operations wait for each other"
                );
                has_changed |= std::mem::replace(&mut self.operations[index].depth, depth) != depth;
            }
        }
        // A chunk keeps its slot from its writer's round until its last reader's, and two more slots
        // let each stream run ahead of the next.
        for operation in &self.operations {
            for &earlier in &operation.after {
                self.slots = self
                    .slots
                    .max(operation.depth - self.operations[earlier].depth + 3);
            }
        }
    }

    /// The same with one stream on each GPU, which needs fewer events and overlaps nothing.
    pub(super) fn with_one_stream_a_gpu(&self) -> Self {
        let mut serial = self.clone();
        for operation in &mut serial.operations {
            if let Some(stream) = &mut operation.stream {
                (stream.role, stream.link) = (Role::Local, 0);
            }
        }
        serial
    }

    /// The streams that copy to several peers over PCIe. Each has just one copy engine, so when two of
    /// them reach the same GPU together, both of their links are half idle.
    pub(super) fn streams_that_collide(&self) -> HashSet<StreamName> {
        let (mut first_targets, mut colliding) = (HashMap::default(), HashSet::default());
        for operation in &self.operations {
            if let Some(stream) = operation.stream
                && stream.role == Role::ToPeer
                && operation.uses_pcie()
            {
                let target = self.location(operation.to);
                if *first_targets.entry(stream).or_insert(target) != target {
                    colliding.insert(stream);
                }
            }
        }
        colliding
    }

    /// The same with such copies in numbered turns, each of which waits for the turn before it to be
    /// done with its target. `None` if there are no such copies.
    pub(super) fn with_turns(&self) -> Option<Self> {
        let colliding = self.streams_that_collide();
        if colliding.is_empty() {
            return None;
        }
        let mut in_turns = self.clone();
        let mut by_target = HashMap::default();
        let depths = self
            .operations
            .iter()
            .map(|operation| operation.depth + 1)
            .max()
            .unwrap_or(0);
        for depth in 0..depths {
            let is_wanted = |operation: &&mut Operation| {
                operation.depth == depth
                    && operation
                        .stream
                        .is_some_and(|stream| colliding.contains(&stream))
            };
            let mut copies: Vec<&mut Operation> =
                in_turns.operations.iter_mut().filter(is_wanted).collect();
            let turns = assign_turns(&copies.iter().map(|copy| &copy.claims).collect::<Vec<_>>());
            for (copy, turn) in copies.iter_mut().zip(turns) {
                copy.turn = turn + 1;
            }
        }
        for (index, operation) in in_turns.operations.iter().enumerate() {
            by_target.insert(
                (self.location(operation.to), operation.depth, operation.turn),
                index,
            );
        }
        for operation in in_turns
            .operations
            .iter_mut()
            .filter(|operation| operation.turn > 1)
        {
            let before = (
                self.location(operation.to),
                operation.depth,
                operation.turn - 1,
            );
            operation.after_turn = by_target.get(&before).copied();
        }
        Some(in_turns)
    }

    /// The operations in the order in which to queue them, in stages: those of one depth and turn on one stream.
    pub fn stages(&self) -> Vec<Vec<usize>> {
        let place = |&index: &usize| {
            let Operation {
                depth,
                turn,
                stream,
                ..
            } = self.operations[index];
            // The GPU that was queued on last has the least to wait for, so it goes first at the next depth.
            let rank = |gpu: usize| {
                if depth % 2 == 0 {
                    gpu
                } else {
                    usize::MAX - gpu
                }
            };
            // What stays within a GPU is the quickest, so it can go last.
            let is_local = stream.is_some_and(|name| name.role == Role::Local);
            (
                depth,
                is_local,
                turn,
                stream.map(|name| (name.link, rank(name.gpu), name.role as u8)),
            )
        };
        let mut order: Vec<usize> = (0..self.operations.len()).collect();
        order.sort_by_key(place);
        order
            .chunk_by(|a, b| place(a) == place(b))
            .map(Vec::from)
            .collect()
    }

    /// Each place that has subrings, with their numbers.
    pub fn subrings_by_location(&self) -> Vec<(Location, Vec<usize>)> {
        let mut groups: Vec<(Location, Vec<usize>)> = Vec::new();
        for (subring, &location) in self.subrings.iter().enumerate() {
            match groups.iter_mut().find(|group| group.0 == location) {
                Some((_, subrings)) => subrings.push(subring),
                None => groups.push((location, vec![subring])),
            }
        }
        groups
    }

    /// How many NUMA nodes have subrings.
    pub fn host_nodes(&self) -> usize {
        let on_host = self
            .subrings
            .iter()
            .filter(|subring| matches!(subring, Location::Host(_)));
        on_host.collect::<HashSet<_>>().len()
    }

    /// How many parts the largest buffer holds.
    pub fn parts_a_buffer(&self) -> usize {
        match self.shape.kind {
            Kind::Reduce => self.parts,
            _ => self.shape.parts_a_buffer(),
        }
    }

    pub fn uses_the_cpu(&self) -> bool {
        self.operations
            .iter()
            .any(|operation| operation.stream.is_none())
    }

    pub fn location(&self, spot: Spot) -> Location {
        let end = match spot {
            Spot::Input(member) => self.shape.inputs[member],
            Spot::Output(member) => self.shape.outputs[member],
            Spot::Subring(subring) => return self.subrings[subring],
        };
        Location::Gpu(end.gpu().expect("a member is on a GPU"))
    }

    /// Such as `GPU 0 -> a pinned ring on NUMA node 1`.
    pub fn describe(&self, operation: &Operation) -> String {
        let name = |spot| match (spot, self.location(spot)) {
            (Spot::Input(_) | Spot::Output(_), Location::Gpu(gpu)) => format!("GPU {gpu}"),
            (_, location) => location.ring_name(),
        };
        match operation.action {
            Action::Copy { .. } => format!("{} -> {}", name(operation.from[0]), name(operation.to)),
            Action::Reduce => format!(
                "{} inputs reduced -> {}",
                operation.from.len(),
                name(operation.to)
            ),
        }
    }
}
