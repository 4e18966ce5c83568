//! Makes the channels among some of an instance's GPUs, and proves their kernels.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use crate::device::Explain;
use crate::driver::ContextScope;
use crate::driver::rank_program::Cause;
use crate::engine::{Engine, Options};
use crate::error::{Error, Result};
use crate::executor::{
    AllRanks, Buffers, KernelProbe, KernelRank, RankMemory, StatusMemory, Suspects,
};
use crate::lifetime::Allocation;
use crate::memory::Region;
use crate::plan::collective::RankLink;
use crate::plan::kernels::{ChannelTable, should_take_turns};
use crate::plan::path::{Location, Path};
use crate::plan::request::End;
use crate::route::{Priority, Route};
use crate::topology::Link;

/// Calls up to this size have short slots in host memory, so that a program with no larger ones pins little memory.
pub(super) const LARGEST_SMALL_CALL: usize = 4 << 20;
/// A ring's slot is so many times as long as a channel's, for small calls and for large ones.
const SLOT_DIVISORS: [usize; 2] = [32, 8];
/// The channels may take the pinned limit's room divided by this.
const SHARE_OF_PINNED: usize = 3;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct RankSet {
    /// Each rank's.
    pub gpus: Vec<usize>,
    is_for_large_calls: bool,
}

impl RankSet {
    pub fn new(gpus: Vec<usize>, bytes: usize) -> Self {
        Self {
            gpus,
            is_for_large_calls: bytes > LARGEST_SMALL_CALL,
        }
    }
}

fn explain(
    gpus: Vec<usize>,
    table: Arc<ChannelTable>,
    suspects: Arc<Suspects>,
    deadline: Duration,
) -> Explain {
    Box::new(move |failure, abort_cause| {
        let (peer, finder) = (gpus[failure.peer], gpus[failure.finder]);
        match failure.cause {
            // They are never captured, and so have no watch list.
            Cause::Aborted | Cause::BadInput => {
                abort_cause.cloned().unwrap_or(Error::CallCancelled {})
            }
            Cause::Late => Error::timeout(Some(peer), "a collective", deadline).not_retryable(),
            Cause::Mismatched | Cause::Corrupted => {
                let error =
                    Error::corrupted(format!("GPU {peer}"), format!("GPU {finder}"), Some(finder));
                // The host's routes would take the same link.
                if peer != finder
                    && matches!(
                        table.links[failure.peer][failure.finder],
                        RankLink::Ipc { .. }
                    )
                {
                    suspects.add(&Path::peer_link(peer, finder), &error);
                }
                error
            }
        }
    })
}

/// For each home of channels, its rank's writer and location, and its bytes.
fn homes_of(table: &ChannelTable) -> HashMap<(usize, Location), usize> {
    let mut homes = HashMap::default();
    for channel in (0..table.ranks()).flat_map(|rank| table.channels_of(rank)) {
        let (owner, at, number) = table.home(channel);
        let counters = if at == Location::Gpu(owner) {
            KernelRank::counters_bytes(table.ranks())
        } else {
            0
        };
        let bytes: &mut usize = homes.entry((owner, at)).or_default();
        *bytes = (*bytes).max(counters + (number + 1) * table.channel_bytes());
    }
    homes
}

fn pinned_bytes(table: &ChannelTable) -> usize {
    let on_the_host = homes_of(table)
        .into_iter()
        .filter(|((_, at), _)| matches!(at, Location::Host(_)));
    on_the_host.map(|(_, bytes)| bytes).sum()
}

impl Engine {
    /// A writer's outbox has the number of the first rank on its readers' NUMA node.
    pub(super) fn channels_among(
        &self,
        set: &RankSet,
        has_peer_link: impl Fn(usize, usize) -> Result<bool>,
    ) -> Result<ChannelTable> {
        let (topology, gpus) = (&self.router.topology, &set.gpus);
        let blocks = gpus.iter().try_fold(usize::MAX, |least, &gpu| {
            self.room_for_rank_kernels(gpu).map(|room| room.min(least))
        })?;
        let nodes = Vec::from_iter(gpus.iter().map(|&gpu| topology.gpus()[gpu].numa_node()));
        let link = |from: usize, (reader, &to): (usize, &usize)| {
            if from == to
                || (!self.router.is_disabled(Route::Direct)
                    && has_peer_link(from, to)?
                    && has_peer_link(to, from)?)
            {
                Ok(RankLink::Ipc {
                    is_over_pcie: !matches!(topology.link(from, to), Some(Link::NvLink(_))),
                })
            } else if self.router.is_disabled(Route::Staged) {
                Err(Error::unavailable(
                    "they need pinned host memory, and `staged` is disabled",
                ))
            } else {
                Ok(RankLink::Host(
                    nodes
                        .iter()
                        .take_while(|&&node| node != nodes[reader])
                        .count() as u32,
                ))
            }
        };
        let row = |&from: &usize| gpus.iter().enumerate().map(|to| link(from, to)).collect();
        let links: Vec<Vec<RankLink>> = gpus.iter().map(row).collect::<Result<_>>()?;
        let rings = &self.router.executor.rings;
        let pins = (links.iter().flatten()).any(|link| matches!(link, RankLink::Host(_)));
        let longest =
            rings.slot_bytes() / SLOT_DIVISORS[usize::from(set.is_for_large_calls || !pins)];
        let slots = std::iter::successors(Some(longest), |bytes| Some(bytes / 2));
        let mut tables = slots.map_while(|slot_bytes| {
            ChannelTable::new(links.clone(), nodes.clone(), slot_bytes, blocks)
        });
        let fits = |table: &ChannelTable| {
            pinned_bytes(table) <= rings.room_for_charges() / SHARE_OF_PINNED
        };
        tables
            .find(fits)
            .ok_or_else(|| Error::unavailable("the pinned limit leaves no room for their channels"))
    }

    /// Whether a plain copy takes the peer link, which is then enabled and has passed its probe.
    fn has_sound_peer_link(&self, from: usize, to: usize) -> Result<bool> {
        let request = Options::default().request(
            End::plain(from),
            [End::plain(to)],
            Priority::LARGEST_URGENT + 1,
        );
        Ok(self.router.topology.peer_access(from, to)
            && self.router.prepare(&request)?.plan.route() == Route::Direct)
    }

    fn new_ranks(
        &self,
        scope: &ContextScope,
        gpus: &[usize],
        table: Arc<ChannelTable>,
    ) -> Result<AllRanks> {
        let (runtime, rings, topology) = (
            self.runtime(),
            &self.router.executor.rings,
            &self.router.topology,
        );
        let charge = rings.charge_pinned(pinned_bytes(&table))?;
        let mut homes = HashMap::default();
        for ((owner, at), bytes) in homes_of(&table) {
            let memory = match at {
                Location::Host(outbox) => Allocation::pinned(
                    runtime,
                    scope,
                    gpus[owner],
                    outbox.and_then(|reader| table.nodes[reader as usize]),
                    bytes,
                ),
                Location::Gpu(_) => Allocation::on_gpu(runtime, scope, gpus[owner], bytes),
            };
            homes.insert((owner, at), Arc::new(memory?));
        }
        let bytes = KernelRank::status_bytes(&table);
        let status_charge = rings.charge_pinned(bytes)?;
        let memory = (
            Allocation::pinned(runtime, scope, gpus[0], None, bytes)?,
            status_charge,
        );
        let status = StatusMemory::new(
            memory,
            (0..gpus.len(), gpus.len()),
            Duration::ZERO,
            explain(
                gpus.to_vec(),
                table.clone(),
                self.router.executor.suspects.clone(),
                self.peer_timeout,
            ),
        );
        let home = |owner, at| Some((homes.get(&(owner, at))?.clone(), 0));
        let new_rank = |(rank, &gpu): (usize, &usize)| {
            let mut links = table.links[rank]
                .iter()
                .zip(gpus)
                .filter(|&(_, &other)| other != gpu);
            let takes_turns = links.any(|(link, &other)| {
                should_take_turns(topology, gpu, other, matches!(link, RankLink::Ipc { .. }))
            });
            runtime.device(gpu)?.complete_shared_streams(scope)?;
            let shared = RankMemory {
                status: status.clone(),
                home: &home,
            };
            KernelRank::new(
                (runtime, scope),
                table.clone(),
                (rank, gpu, takes_turns),
                shared,
                // One GPU's stream may still have NCCL's work, or another set's. A caller's wait gives up sooner.
                self.peer_timeout,
            )
        };
        Ok(AllRanks {
            ranks: gpus
                .iter()
                .enumerate()
                .map(new_rank)
                .collect::<Result<_>>()?,
            _charge: charge,
        })
    }

    fn probe_ranks(&self, scope: &ContextScope, all: &AllRanks) -> Result<()> {
        let (probe, mut calls) = (
            KernelProbe {
                seed: fastrand::u64(..),
            },
            [Vec::new(), Vec::new()],
        );
        let inputs = all
            .ranks
            .iter()
            .map(|rank| self.input_of_a_probe(scope, probe, rank));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        for (rank, input) in all.ranks.iter().zip(&inputs) {
            let [first, second] = probe.calls(rank, input.address, self.router.probe_timeout);
            calls[0].push(first);
            calls[1].push(second);
        }
        let sums = Vec::from_iter(inputs.iter().map(Region::of));
        let buffers = Buffers::new(None, &sums, &[]);
        all.queue(scope, buffers, &calls[0])?;
        let end = all.queue(scope, buffers, &calls[1])?;
        self.check_a_probe(scope, (probe, &all.ranks[0]), &end, &sums)
    }

    pub(super) fn start_ranks(&self, set: &RankSet) -> Result<Arc<AllRanks>> {
        let (runtime, scope) = (self.runtime(), &self.runtime().scope());
        let mut table = self.channels_among(set, |from, to| self.has_sound_peer_link(from, to))?;
        if self.router.peers_collapse(&set.gpus)? {
            table = self.channels_among(set, |_, _| Ok(false))?;
        }
        let all = runtime.as_setup(|| self.new_ranks(scope, &set.gpus, Arc::new(table)))?;
        self.probe_ranks(scope, &all)?;
        self.unreported.watch_rank(&all.ranks[0].status);
        Ok(Arc::new(all))
    }
}
