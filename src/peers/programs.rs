//! A group's collectives as programs, and where their channels lie: in outboxes, or in a rank's own memory.

use std::sync::{Arc, OnceLock};

use foldhash::HashMap;

use super::blame::broke_protocol;
use super::links::Links;
use super::mesh::Mesh;
use super::outbox::{SlotBytes, chunk_bytes, transport_of};
use crate::driver::ContextScope;
use crate::error::Result;
use crate::executor::{BoundRing, Channels, Extent, Operands, RankBinding, longest};
use crate::lifetime::Allocation;
use crate::plan::Checking;
use crate::plan::collective::{RankAlgorithm, RankLink, RankTable};
use crate::plan::path::{Buffer, Location, Path};
use crate::plan::request::End;
use crate::plan::schedule::Among;
use crate::plan::shape::Shape;
use crate::program::{Chunking, Crossings, Pipeline, RankStages, capacity_of_each};
use crate::route::{Priority, Route, Transport};

/// What a channel has where no outbox limits it. Ranks on different hosts have not agreed on a size.
const CAPACITY_WITHOUT_OUTBOXES: usize = 8 << 20;
/// Chunks are a multiple of this, so that every slot is as well aligned as an allocation.
const CHUNK_ALIGNMENT: usize = 256;

/// The memory that holds a channel.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Home {
    Outbox {
        sender: usize,
        at: Location,
    },
    /// Memory that only this rank's GPU touches.
    Scratch {
        rank: usize,
    },
}

pub(crate) struct Compiled {
    pub pipeline: Pipeline,
    pub priority: Priority,
    pub(super) stages: RankStages,
    /// For each channel, its home and its place among the channels there.
    homes: Vec<(Home, usize)>,
    /// The bytes that each channel in an outbox has.
    capacity: usize,
    crossings: OnceLock<Option<Crossings>>,
}

impl Compiled {
    /// A member always gives the same `checking`.
    pub(super) fn crossings(&self, checking: Checking) -> Option<&Crossings> {
        let find = || Crossings::of(std::slice::from_ref(&self.pipeline), checking);
        self.crossings.get_or_init(find).as_ref()
    }
}

/// What a rank keeps from one collective to the next.
pub(crate) struct Programs {
    table: RankTable,
    slot_bytes: SlotBytes,
    /// There are few kinds of collective, so this needs no bound.
    programs: HashMap<(Arc<Shape>, RankAlgorithm, Priority), Arc<Compiled>>,
    /// It grows as collectives need.
    scratch: Option<Arc<Allocation>>,
}

impl Programs {
    pub(super) fn new(table: RankTable, slot_bytes: SlotBytes) -> Self {
        Self {
            table,
            slot_bytes,
            programs: HashMap::default(),
            scratch: None,
        }
    }

    /// The slowest transport that any two ranks use. `None` for a group of one.
    fn transport(&self) -> Option<Transport> {
        let mut links = self
            .table
            .links
            .iter()
            .flatten()
            .map(|&link| transport_of(link));
        let slowest = links.find(|&transport| transport != Transport::Ipc);
        (self.table.links.len() > 1).then(|| slowest.unwrap_or(Transport::Ipc))
    }

    pub(super) fn route(&self) -> Route {
        self.transport().map_or(Route::Local, Transport::route)
    }

    pub fn program(
        &mut self,
        rank: usize,
        operands: &Operands,
        priority: Priority,
    ) -> Result<Arc<Compiled>> {
        let algorithm = RankAlgorithm::new(&operands.shape, longest(&operands.extents));
        let key = (operands.shape.clone(), algorithm, priority);
        if let Some(known) = self.programs.get(&key) {
            return Ok(known.clone());
        }
        let schedule = Arc::new(self.table.schedule(&operands.shape, algorithm)?);
        let pipeline = Pipeline::compile(&schedule, priority);
        let (homes, capacity) = self.place_channels(&pipeline);
        let stages = match pipeline.schedule.among {
            Among::Ranks => pipeline.stages_of(rank),
            _ => RankStages::default(),
        };
        let compiled = Compiled {
            crossings: OnceLock::new(),
            pipeline,
            priority,
            stages,
            homes,
            capacity,
        };
        Ok(self
            .programs
            .entry(key)
            .or_insert(Arc::new(compiled))
            .clone())
    }

    fn place_channels(&self, pipeline: &Pipeline) -> (Vec<(Home, usize)>, usize) {
        let schedule = &pipeline.schedule;
        let mut homes = vec![(Home::Scratch { rank: 0 }, 0); schedule.channels.len()];
        let mut counts: HashMap<Home, usize> = HashMap::default();
        for operation in &schedule.operations {
            let Buffer::Channel(channel) = operation.to else {
                continue;
            };
            let (at, sender) = (
                schedule.channels[channel],
                operation.stream.map_or(0, |stream| stream.gpu),
            );
            let is_sent = |&reader: &usize| pipeline.rank_of(reader) != sender;
            let home = match at {
                Location::Gpu(rank) if !pipeline.readers[channel].iter().any(is_sent) => {
                    Home::Scratch { rank }
                }
                _ => Home::Outbox { sender, at },
            };
            let count = counts.entry(home).or_default();
            homes[channel] = (home, *count);
            *count += 1;
        }
        let capacities = counts.into_iter().filter_map(|(home, channels)| {
            let Home::Outbox { sender, at } = home else {
                return None;
            };
            let row = &self.table.links[sender];
            let bytes = match at {
                Location::Host(Some(outbox)) => {
                    let receivers = row.iter().filter(|&&link| link == RankLink::Host(outbox));
                    self.slot_bytes.host_outbox_bytes(receivers.count())
                }
                _ => self.slot_bytes.gpu_outbox_bytes(row.len()),
            };
            Some(capacity_of_each(channels, 1, bytes))
        });
        (homes, capacities.min().unwrap_or(CAPACITY_WITHOUT_OUTBOXES))
    }

    /// The parts of one call, and the chunks that they are cut into. These are the same in every rank.
    pub fn cut(&self, compiled: &Compiled, operands: &Operands) -> (Vec<Extent>, Chunking) {
        let Compiled {
            pipeline, capacity, ..
        } = compiled;
        let extents = operands.extents_for(0..operands.bytes(), pipeline.schedule.parts);
        let (bytes, transport) = (
            longest(&extents),
            self.transport().unwrap_or(Transport::Ipc),
        );
        // Peer links run side by side, so the host has a copy to start for each peer in one chunk's time.
        let copies = match transport {
            Transport::Ipc => (self.table.links.len() - 1).max(1),
            _ => 1,
        };
        let chunk_bytes = chunk_bytes(transport, bytes.saturating_mul(copies), *capacity);
        let chunking =
            Chunking::with_chunks(pipeline, chunk_bytes, 0..bytes, *capacity, CHUNK_ALIGNMENT);
        (extents, chunking)
    }

    /// Finds the memory of the channels that this rank writes or reads.
    pub(super) fn bind<'a>(
        &mut self,
        (mesh, links): (&Mesh, &Links),
        scope: &ContextScope,
        compiled: &'a Compiled,
        operands: &Operands,
    ) -> Result<RankBinding<'a>> {
        let (extents, chunking) = self.cut(compiled, operands);
        if operands.operator.is_some() {
            let proof = Path::read_by_kernel(End::plain(mesh.gpu), mesh.gpu);
            mesh.engine.router.require_sound([&proof])?;
        }
        let own = Home::Scratch { rank: mesh.rank };
        let scratch_stride = (chunking.chunk_bytes * chunking.slots.min(chunking.chunks))
            .next_multiple_of(CHUNK_ALIGNMENT);
        let scratch_bytes = scratch_stride
            * compiled
                .homes
                .iter()
                .filter(|(home, _)| *home == own)
                .count();
        let mut channels = Channels {
            rings: Default::default(),
            places: Default::default(),
            capacity: compiled.capacity,
        };
        let mut found: Vec<Home> = Vec::new();
        for &(home, index) in &compiled.homes {
            let (memory, stride) = match home {
                Home::Outbox { sender, at } => (
                    links.outbox(sender, at).map(|link| link.outbox.clone()),
                    compiled.capacity,
                ),
                _ if home == own => (
                    Some(self.scratch(mesh, scope, scratch_bytes)?),
                    scratch_stride,
                ),
                Home::Scratch { .. } => (None, 0),
            };
            // A channel of other ranks' is never touched here.
            let Some(memory) = memory else {
                channels.places.push((usize::MAX, 0));
                continue;
            };
            if let Home::Outbox { sender, .. } = home
                && (index + 1) * stride > memory.bytes
            {
                return Err(broke_protocol(sender));
            } else if !found.contains(&home) {
                found.push(home);
                channels.rings.push(BoundRing::Owned(memory));
            }
            let ring = found.iter().take_while(|&&other| other != home).count();
            channels.places.push((ring, index * stride));
        }
        Ok(RankBinding {
            checksums: None,
            pipeline: &compiled.pipeline,
            priority: compiled.priority,
            extents,
            channels,
            chunking,
        })
    }

    fn scratch(
        &mut self,
        mesh: &Mesh,
        scope: &ContextScope,
        bytes: usize,
    ) -> Result<Arc<Allocation>> {
        if let Some(scratch) = self
            .scratch
            .as_ref()
            .filter(|scratch| scratch.bytes >= bytes)
        {
            return Ok(scratch.clone());
        }
        self.scratch = None;
        let allocate = || Allocation::on_gpu(mesh.engine.runtime(), scope, mesh.gpu, bytes);
        Ok(self
            .scratch
            .insert(Arc::new(mesh.engine.allocate(allocate)?))
            .clone())
    }
}
