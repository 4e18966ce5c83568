//! Lets copy engines carry a large call's slots over PCIe, which they do faster than a kernel.
//!
//! The kernel then works on staging slots in its own GPU's memory, one round a launch. Each of a few streams has
//! some of the stripes, and queues for each round:
//!
//! ```text
//! post the last round's flags, wait ── copy in from host channels ── run the round ── copy out to the channels
//! ```
//!
//! The streams do not wait for each other, so one's copies fill the gaps between another's.

use std::ops::Range;
use std::sync::Arc;

use super::program::BoundCall;
use super::rank::KernelRank;
use crate::device::OwnedStream;
use crate::driver::rank_program::{NO_CHANNEL, RankProgram, Staged};
use crate::driver::{ContextScope, Piece, Rows, StreamHandle};
use crate::error::Result;
use crate::lifetime::Allocation;

/// The call's own stream is one of them.
const STREAMS: usize = 4;
/// With shorter copies, or less in a call, starting the copies and launches costs more than the copy engines gain.
const SHORTEST_COPY_SECONDS: f64 = 8e-6;
const SMALLEST_CALL: usize = 8 << 20;

pub(crate) struct Staging {
    pub(super) memory: Arc<Allocation>,
    streams: Vec<OwnedStream>,
}

impl Staging {
    pub(super) fn streams(&self) -> impl Iterator<Item = StreamHandle> {
        self.streams.iter().map(OwnedStream::handle)
    }
}

/// A channel that is not in the rank's own memory, and the staging slots that stand for it.
struct StagedChannel {
    number: u32,
    is_outgoing: bool,
    address: u64,
    staging: u64,
}

/// The bytes of each stripe that a round writes to a channel, or reads from it.
fn bytes_in_round(program: &RankProgram, channel: u32, round: u32) -> Option<Range<usize>> {
    let (task, mut used) = (program.tasks[0], None::<Range<usize>>);
    for operation in &program.operations[..program.operation_count.into()] {
        let first = usize::from(operation.first_place);
        let places =
            &program.places[first..][..usize::from(operation.sources + operation.destinations)];
        let is_due = round.wrapping_sub(operation.lag.into()) < task.chunks;
        for (index, place) in places
            .iter()
            .enumerate()
            .filter(|(_, place)| is_due && place.channel == channel)
        {
            let is_partial = if index < operation.sources.into() {
                index == 0 && operation.takes_partial != 0
            } else {
                operation.gives_partial != 0
            };
            let width = if is_partial {
                program.partial_width()
            } else {
                1
            };
            let (start, end) = (
                place.offset as usize,
                (place.offset + width * task.chunk_bytes) as usize,
            );
            used = Some(used.map_or(start..end, |used| used.start.min(start)..used.end.max(end)));
        }
    }
    used
}

impl KernelRank {
    /// Whether staging would gain anything, on a GPU whose PCIe link has this rate. Copy engines do not keep to the
    /// kernels' turns, which peers in different islands need in order not to get in each other's way.
    pub fn is_worth_staging(&self, pcie_rate: f64) -> bool {
        let table = &self.table;
        let copy_bytes = table.stripes / STREAMS * table.stripe_bytes;
        let has_islands_of_peers =
            table.has_only_peer_links() && table.island_size() < table.ranks();
        copy_bytes as f64 / pcie_rate >= SHORTEST_COPY_SECONDS
            && !table.has_only_nvlinks()
            && !has_islands_of_peers
    }

    /// It has room for every channel that is not in the rank's own memory.
    pub(super) fn new_staging(&self, scope: &ContextScope) -> Result<Staging> {
        let channels = self.channels.values().filter(|(_, is_own)| !is_own).count();
        let memory = Allocation::on_gpu(
            &self.runtime,
            scope,
            self.device.gpu,
            channels * self.table.channel_bytes(),
        )?;
        let streams = (1..STREAMS).map(|_| OwnedStream::new(scope, &self.device));
        Ok(Staging {
            memory: Arc::new(memory),
            streams: streams.collect::<Result<_>>()?,
        })
    }

    /// From now on, large plain calls are staged.
    pub fn start_staging(&self, scope: &ContextScope) -> Result<()> {
        if self.staging.get().is_none() {
            _ = self.staging.set(self.new_staging(scope)?);
        }
        Ok(())
    }

    pub(super) fn can_stage(&self, call: &BoundCall) -> bool {
        call.blocks() as usize == self.table.stripes && call.program.task_count == 1
    }

    pub(super) fn staging_for(&self, call: &BoundCall) -> Option<&Staging> {
        self.staging
            .get()
            .filter(|_| call.bytes >= SMALLEST_CALL && self.can_stage(call))
    }

    /// Points the program at the staging slots.
    fn stage(
        &self,
        staging: &Staging,
        call: &BoundCall,
        program: &mut RankProgram,
    ) -> Vec<StagedChannel> {
        let elsewhere = (0..)
            .zip(&call.channels)
            .filter(|(_, channel)| !self.channels[channel].1);
        let slots = (staging.memory.address..).step_by(self.table.channel_bytes());
        let staged = Vec::from_iter(elsewhere.zip(slots).map(|((number, channel), staging)| {
            StagedChannel {
                number,
                is_outgoing: channel.writer() == self.rank,
                address: self.channels[channel].0,
                staging,
            }
        }));
        for place in program
            .places
            .iter_mut()
            .filter(|place| place.channel != NO_CHANNEL && place.address != 0)
        {
            let channel = staged
                .iter()
                .find(|channel| channel.number == place.channel);
            place.address = channel.map_or(place.address, |channel| channel.staging);
        }
        staged
    }

    /// The copy of a round's slot, for the stripes of one stream.
    fn rows_of(&self, program: &RankProgram, channel: &StagedChannel) -> Option<Rows> {
        let (round, pitch) = (program.staged.round, self.table.stripe_bytes);
        let bytes = bytes_in_round(program, channel.number, round)?;
        let slot = (round - u32::from(!channel.is_outgoing)) as usize % 2;
        let offset = ((slot * self.table.stripes + usize::from(program.first_stripe)) * pitch
            + bytes.start) as u64;
        let [src, dst] = match channel.is_outgoing {
            true => [channel.staging, channel.address],
            false => [channel.address, channel.staging],
        };
        Some(Rows {
            first: Piece {
                dst: dst + offset,
                src: src + offset,
                bytes: bytes.len(),
            },
            count: self.table.stripes / STREAMS,
            dst_pitch: pitch,
            src_pitch: pitch,
        })
    }

    /// Every rank queues round after round, so a flag is never behind a wait that depends on it, even on one hardware queue.
    pub(super) fn queue_staged(
        &self,
        scope: &ContextScope,
        staging: &Staging,
        origin: StreamHandle,
        call: &BoundCall,
    ) -> Result<()> {
        let (device, mut program) = (&self.device, call.program);
        let channels = self.stage(staging, call, &mut program);
        let fork = device.record(scope, origin)?;
        staging
            .streams()
            .try_for_each(|stream| fork.order_before(scope, device, stream))?;

        let (task, blocks) = (program.tasks[0], self.table.stripes / STREAMS);
        let rounds = u32::from(task.first_lag)..u32::from(task.last_lag) + task.chunks;
        for round in rounds.start..=rounds.end {
            for (index, stream) in [origin].into_iter().chain(staging.streams()).enumerate() {
                program.first_stripe = (index * blocks) as u8;
                program.staged = Staged {
                    round,
                    is_staged: 1,
                    posts_earlier: (round > rounds.start).into(),
                    runs: 0,
                    is_last: (round == rounds.end).into(),
                };
                let copies = |program: &RankProgram, is_outgoing: bool| {
                    let wanted = channels
                        .iter()
                        .filter(|channel| channel.is_outgoing == is_outgoing);
                    Vec::from_iter(wanted.filter_map(|channel| self.rows_of(program, channel)))
                };
                let copy = |rows| {
                    device.call(scope, "queuing a copy", |driver| {
                        driver.copy_rows(rows, stream)
                    })
                };
                let incoming = copies(&program, false);
                if !incoming.is_empty() {
                    self.launch(scope, stream, &program, blocks as u32)?;
                    incoming.into_iter().try_for_each(copy)?;
                    program.staged.posts_earlier = 0;
                }
                program.staged.runs = (round < rounds.end).into();
                self.launch(scope, stream, &program, blocks as u32)?;
                copies(&program, true).into_iter().try_for_each(copy)?;
            }
        }
        staging.streams().try_for_each(|stream| {
            device
                .record(scope, stream)?
                .order_before(scope, device, origin)
        })
    }
}
