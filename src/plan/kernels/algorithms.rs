//! Builds the operations of a collective, or of a message, for every rank's kernel.
//!
//! A *reducer* combines one part's inputs. An *island* is the consecutive ranks of one NUMA node.
//!
//! ```text
//! one step     every rank sends its input to all, and reduces the whole
//! two steps    rank j reduces part j, and sends the result to all
//! by islands   ranks 0 to 3                                  ranks 4 to 7
//!              rank j adds the island's inputs of part j ──► rank 4 + j adds its island's to that partial result,
//!              and passes the result round its island    ◄── and sends the result back, and round its own island
//! ```
//!
//! Each adds the inputs in the order of their ranks and rounds once, so all give the same bits. By islands, the
//! link between the nodes carries one array each way.

use foldhash::HashMap;

use super::schedule::{KernelOperation, KernelSchedule, Place};
use super::table::{Channel, ChannelTable};
use crate::plan::request::End;
use crate::plan::shape::{Kind, Shape};

/// One step moves the array to every rank, and two steps to about two. So many more bytes take about as long as a round.
const BYTES_WORTH_A_STEP: usize = 192 << 10;
/// From this size, sparing the link between nodes gains more than the further rounds cost.
const BYTES_WORTH_ISLANDS: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum KernelAlgorithm {
    OneStep,
    TwoSteps,
    ByIslands,
}

impl KernelAlgorithm {
    /// For a shape whose largest buffer has so many bytes.
    pub fn new(shape: &Shape, bytes: usize) -> Self {
        let ranks = shape.inputs.len().max(shape.outputs.len());
        if bytes.saturating_mul(ranks.saturating_sub(2)) <= BYTES_WORTH_A_STEP {
            Self::OneStep
        } else if bytes < BYTES_WORTH_ISLANDS {
            Self::TwoSteps
        } else {
            Self::ByIslands
        }
    }
}

fn ranks_of(ends: &[End]) -> Vec<usize> {
    ends.iter().filter_map(|end| end.gpu()).collect()
}

struct Builder<'a> {
    table: &'a ChannelTable,
    island_size: usize,
    /// How many chunks' length a partial result takes.
    partial_width: usize,
    /// The chunks that each channel holds so far.
    filled: HashMap<Channel, usize>,
    operations: Vec<KernelOperation>,
}

impl Builder<'_> {
    fn room_in(&mut self, channel: Channel, chunks: usize) -> Place {
        let filled = self.filled.entry(channel).or_default();
        *filled += chunks;
        Place::Channel(channel, *filled - chunks)
    }

    fn island_of(&self, rank: usize) -> usize {
        rank / self.island_size
    }

    /// The rank of an island that reduces a part, or that passes it round. Neighbouring islands count from opposite ends,
    /// so that a peer hears from the other island just when nobody in its own is writing to it.
    fn agent(&self, island: usize, part: usize) -> usize {
        let (place, islands_after) = (
            part % self.island_size,
            self.table.ranks() / self.island_size - 1 - island,
        );
        island * self.island_size
            + if islands_after % 2 == 1 {
                self.island_size - 1 - place
            } else {
                place
            }
    }

    /// Makes `operation` write to channels that reach `readers`, and says where each of those finds the bytes.
    fn send(&mut self, operation: &mut KernelOperation, readers: &[usize]) -> Vec<(usize, Place)> {
        let (writer, mut found) = (operation.rank, Vec::new());
        for &reader in readers {
            if found.iter().any(|&(known, _)| known == reader) {
                continue;
            }
            let suits = |&shared: &Channel| {
                let all = self.table.readers(shared);
                all.len() > 1 && all.iter().all(|reader| readers.contains(reader))
            };
            let shared = self
                .table
                .outbox_between(writer, reader)
                .map(|outbox| Channel::Shared { writer, outbox });
            let channel = shared
                .filter(suits)
                .unwrap_or(Channel::Own { writer, reader });
            let place = self.room_in(channel, 1);
            operation.to.push(place);
            found.extend(
                self.table
                    .readers(channel)
                    .into_iter()
                    .map(|reader| (reader, place)),
            );
        }
        found
    }

    /// Takes what `operation` gives to the outputs of `targets`. With `relays`, a rank writes to only one peer of
    /// another island, which passes the bytes round.
    fn deliver(&mut self, mut operation: KernelOperation, targets: &[usize], relays: bool) {
        let KernelOperation {
            rank, part, lag, ..
        } = operation;
        if targets.contains(&rank) {
            operation.to.push(Place::Output);
        }
        let next_hop = |target: usize| {
            let agent = self.agent(self.island_of(target), part);
            let is_relayed = relays
                && self.island_of(target) != self.island_of(rank)
                && self.table.outbox_between(rank, target).is_none()
                && targets.contains(&agent);
            if is_relayed { agent } else { target }
        };
        let hops = Vec::from_iter(
            targets
                .iter()
                .filter(|&&target| target != rank)
                .map(|&target| (next_hop(target), target)),
        );
        for (reader, place) in self.send(
            &mut operation,
            &Vec::from_iter(hops.iter().map(|hop| hop.0)),
        ) {
            let behind = Vec::from_iter(hops.iter().filter(|hop| hop.0 == reader).map(|hop| hop.1));
            self.deliver(
                KernelOperation::new(reader, part, lag + 1, vec![place], Vec::new()),
                &behind,
                false,
            );
        }
        self.operations
            .extend((!operation.to.is_empty()).then_some(operation));
    }

    /// One rank after another passes the bytes on, so that none writes them more than once.
    fn chain(&mut self, source: usize, mut targets: Vec<usize>) {
        targets.sort_by_key(|&target| target.wrapping_sub(source));
        let mut operation = KernelOperation::new(source, 0, 0, vec![Place::Input], Vec::new());
        for target in targets {
            if target != source {
                let place = self.send(&mut operation, &[target])[0].1;
                let next =
                    KernelOperation::new(target, 0, operation.lag + 1, vec![place], Vec::new());
                self.operations
                    .push(std::mem::replace(&mut operation, next));
            }
            operation.to.push(Place::Output);
        }
        self.operations.push(operation);
    }

    fn reduce_in_one_step(&mut self, targets: &[usize]) {
        let mut sources = vec![Vec::new(); self.table.ranks()];
        for rank in 0..self.table.ranks() {
            let mut send = KernelOperation::new(rank, 0, 0, vec![Place::Input], Vec::new());
            let readers = Vec::from_iter(targets.iter().copied().filter(|&target| target != rank));
            for (reader, place) in self
                .send(&mut send, &readers)
                .into_iter()
                .chain([(rank, Place::Input)])
            {
                sources[reader].push(place);
            }
            self.operations
                .extend((!readers.is_empty()).then_some(send));
        }
        for &target in targets {
            let from = std::mem::take(&mut sources[target]);
            self.operations.push(KernelOperation::new(
                target,
                0,
                1,
                from,
                vec![Place::Output],
            ));
        }
    }

    /// Each island's agent continues the partial result of the island before, and the last delivers it.
    fn reduce(&mut self, part: usize, targets: &[usize]) {
        let (islands, mut partial) = (self.table.ranks() / self.island_size, None);
        for island in 0..islands {
            let reducer = self.agent(island, part);
            let mut reduction = KernelOperation::new(
                reducer,
                part,
                island + 1,
                Vec::from_iter(partial),
                Vec::new(),
            );
            reduction.takes_partial = partial.is_some();
            for rank in island * self.island_size..(island + 1) * self.island_size {
                let mut place = Place::Input;
                if rank != reducer {
                    let mut send =
                        KernelOperation::new(rank, part, island, vec![place], Vec::new());
                    place = self.send(&mut send, &[reducer])[0].1;
                    self.operations.push(send);
                }
                reduction.from.push(place);
            }
            if island + 1 == islands {
                return self.deliver(reduction, targets, true);
            }
            let channel = Channel::Own {
                writer: reducer,
                reader: self.agent(island + 1, part),
            };
            partial = Some(self.room_in(channel, self.partial_width));
            (reduction.to, reduction.gives_partial) = (Vec::from_iter(partial), true);
            self.operations.push(reduction);
        }
    }
}

impl ChannelTable {
    /// A shape that reduces has an input in every rank. A partial result is `partial_width` times as wide as an element.
    pub fn schedule(
        &self,
        shape: &Shape,
        algorithm: KernelAlgorithm,
        partial_width: usize,
    ) -> KernelSchedule {
        let is_large = algorithm == KernelAlgorithm::ByIslands;
        let mut builder = Builder {
            table: self,
            island_size: if is_large {
                self.island_size()
            } else {
                self.ranks()
            },
            partial_width,
            filled: HashMap::default(),
            operations: Vec::new(),
        };
        let (sources, outputs) = (ranks_of(&shape.inputs), ranks_of(&shape.outputs));
        let mut parts = shape.parts();
        match shape.kind {
            Kind::Reduce if algorithm == KernelAlgorithm::OneStep || !shape.reduces() => {
                builder.reduce_in_one_step(&outputs)
            }
            Kind::Reduce => {
                parts = builder.island_size;
                (0..parts).for_each(|part| builder.reduce(part, &outputs));
            }
            Kind::ReduceScatter if shape.reduces() => {
                (0..parts).for_each(|part| builder.reduce(part, &outputs[part..=part]))
            }
            Kind::Gather if parts == 1 && is_large && self.has_only_peer_links() => {
                builder.chain(sources[0], outputs)
            }
            _ => {
                for part in 0..parts {
                    let source = sources[shape.sources(part).start];
                    let mut targets = outputs[shape.targets(part)].to_vec();
                    // In place, a rank's own part is where it belongs already.
                    targets.retain(|&target| !(shape.is_in_place && target == source));
                    builder.deliver(
                        KernelOperation::new(source, part, 0, vec![Place::Input], Vec::new()),
                        &targets,
                        true,
                    );
                }
            }
        }
        KernelSchedule {
            parts,
            chunks_a_stripe: builder.filled.values().copied().max().unwrap_or(1),
            last_lag: builder
                .operations
                .iter()
                .map(|operation| operation.lag)
                .max()
                .unwrap_or(0),
            operations: builder.operations,
        }
    }
}
