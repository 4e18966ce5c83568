//! Agrees on whether the members can run as kernels, and with copy engines, and proves each of those.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::Setup;
use crate::driver::rank_program::MOST_RANKS;
use crate::driver::shared_memory;
use crate::error::{Error, Result};
use crate::executor::{Buffers, KernelProbe, KernelRank, ProbeStreams, RankMemory, StatusMemory};
use crate::lifetime::{Allocation, Charge};
use crate::memory::Region;
use crate::peers::kernels::{GroupKernels, LostMembers};
use crate::peers::links::Links;
use crate::plan::collective::RankLink;
use crate::plan::kernels::ChannelTable;
use crate::plan::speeds::host_link_rate;
use crate::route::Runner;

/// The outer error ends the joining. The inner one only says why the members do without something.
type Agreed<T> = Result<Result<T>>;

impl Setup<'_> {
    /// `outcome` if every member's is good.
    fn agree<T>(&mut self, outcome: Result<T>) -> Agreed<T> {
        let outcome = match outcome {
            Err(error) if error.is_fatal() => return Err(error),
            outcome => outcome,
        };
        let theirs = self.rounds.swap_flags(|_| outcome.is_ok())?;
        let failed = theirs
            .iter()
            .position(|&is_good| !is_good)
            .map(|peer| self.connections[peer].rank);
        let elsewhere = failed.map(|rank| {
            Error::unavailable(format!(
                "rank {rank} cannot; see that process's log for why"
            ))
        });
        Ok(outcome.and_then(|value| elsewhere.map_or(Ok(value), Err)))
    }

    fn agree_on_channels(
        &mut self,
        links: &Links,
        size: usize,
        may_share_a_gpu: bool,
    ) -> Agreed<ChannelTable> {
        let refuse = |reason: &str| Ok(Err(Error::unavailable(reason)));
        let Some(table) = links.whole_table(size).filter(|_| size <= MOST_RANKS) else {
            return refuse("the group has over 16 members, or only NCCL joins two of them");
        };
        let is_by_ipc = |from: usize, to: usize| matches!(table[from][to], RankLink::Ipc { .. });
        if (0..size).any(|from| (0..size).any(|to| is_by_ipc(from, to) != is_by_ipc(to, from))) {
            return refuse("a peer link works in one direction only; run `gpuferry doctor`");
        }
        let room = match links.has_a_shared_gpu && !may_share_a_gpu {
            true => Err(Error::unavailable(
                "two members share a GPU, on which their kernels would take turns; give each its own",
            )),
            false => self.engine.room_for_rank_kernels(self.gpu),
        };
        let blocks = match self.agree(room)? {
            Ok(ours) => self
                .rounds
                .swap(|_| ours as u64)?
                .into_iter()
                .fold(ours, |least, theirs| least.min(theirs as usize)),
            Err(reason) => return Ok(Err(reason)),
        };
        let slot_bytes = match (0..size).all(|from| (0..size).all(|to| is_by_ipc(from, to))) {
            true => links.slot_bytes.on_gpu,
            false => links.slot_bytes.of_host_channels(size),
        };
        match ChannelTable::new(table, links.nodes.clone(), slot_bytes, blocks) {
            Some(table) => Ok(Ok(table)),
            None => refuse("a member's pinned limit leaves no room for channels; raise it"),
        }
    }

    /// Rank 0 makes the memory. Registering the same pages from two processes at once can fail, so they take turns.
    fn map_status(&mut self, table: &ChannelTable) -> Agreed<(Allocation, Charge)> {
        let bytes = KernelRank::status_bytes(table);
        let made = (self.rank == 0)
            .then(|| shared_memory::create(bytes))
            .transpose()
            .map_err(Error::of_system("making shared memory"))?;
        let offers = self
            .rounds
            .swap_with_files(|_| (0_u8, made.as_ref().map(AsFd::as_fd)))?;
        let file = made.or_else(|| offers.into_iter().next()?.1);
        let mut mapped = Err(Error::unavailable(
            "rank 0 has offered no memory for the kernels' status",
        ));
        for turn in 0..table.ranks() {
            if let Some(file) = file.as_ref().filter(|_| turn == self.rank) {
                mapped = self.pin_shared(file, bytes, table.nodes[self.rank]);
            }
            self.rounds.barrier()?;
        }
        Ok(mapped)
    }

    /// With counters that are all zero.
    fn new_rank(
        &mut self,
        links: &Links,
        table: &Arc<ChannelTable>,
        lost: &LostMembers,
    ) -> Agreed<KernelRank> {
        let home = |owner, at| {
            links
                .outbox(owner, at)
                .map(|link| (link.outbox.clone(), link.bytes))
        };
        let (engine, rank, deadline) = (self.engine, self.rank, self.engine.peer_timeout);
        let made = self.map_status(table)?.and_then(|memory| {
            (engine.router.executor.ledgers).reserve_pages(self.scope, self.gpu)?;
            let status = StatusMemory::new(
                memory,
                (rank..rank + 1, table.ranks()),
                deadline,
                lost.explain(rank, deadline),
            );
            let (place, shared) = (
                (rank, self.gpu, links.takes_turns),
                RankMemory {
                    status,
                    home: &home,
                },
            );
            KernelRank::new(
                (engine.runtime(), self.scope),
                table.clone(),
                place,
                shared,
                deadline,
            )
        });
        self.agree(made)
    }

    /// Sums test bytes with the other members. The kernels and the host each wait for a probe's deadline.
    fn probe_kernels(&mut self, rank: &KernelRank, stages: bool) -> Agreed<()> {
        let seed = fastrand::u64(..);
        let probe = KernelProbe {
            seed: self
                .rounds
                .swap(|_| seed)?
                .into_iter()
                .fold(seed, u64::wrapping_add),
        };
        let (engine, scope, deadline) = (self.engine, self.scope, self.engine.router.probe_timeout);
        let prepared = ProbeStreams::new(scope, rank, stages)
            .and_then(|streams| Ok((streams, engine.input_of_a_probe(scope, probe, rank)?)));
        let run = |(streams, buffer): (_, Arc<Allocation>)| {
            let sum = [Region::of(&buffer)];
            let end = probe.queue(
                scope,
                rank,
                &streams,
                (Buffers::new(None, &sum, &[]), buffer.address),
                deadline,
            )?;
            engine.check_a_probe(scope, (probe, rank), &end, &sum)
        };
        let outcome = match self.agree(prepared)? {
            Ok(prepared) => run(prepared),
            Err(reason) => return Ok(Err(reason)),
        };
        self.agree(outcome.map_err(|error| {
            if error.is_fatal() {
                error
            } else {
                Error::unavailable(format!("its probe has failed: {}", error.origin()))
            }
        }))
    }

    /// A failed probe leaves a rank's counters out of step, so the members then begin again without copy engines.
    fn prove(
        &mut self,
        links: &Links,
        table: &Arc<ChannelTable>,
        mut engines: Result<()>,
    ) -> Agreed<GroupKernels> {
        let lost = LostMembers::default();
        let rank = match self.new_rank(links, table, &lost)? {
            Ok(made) => made,
            Err(reason) => return Ok(Err(reason)),
        };
        if let Err(reason) = self.probe_kernels(&rank, false)? {
            return Ok(Err(reason));
        }
        if engines.is_ok()
            && !self.rounds.all(
                rank.is_worth_staging(host_link_rate(self.engine.router.topology.gpu(self.gpu)?)),
            )?
        {
            engines = Err(Error::unavailable(
                "they would gain nothing on this group's links",
            ));
        }
        if engines.is_ok()
            && let Err(reason) = self.probe_kernels(&rank, true)?
        {
            drop(rank);
            return self.prove(links, table, Err(reason));
        }
        Ok(Ok(GroupKernels::new(rank, engines, lost)))
    }

    /// Every member of a group of `size` comes to the same end.
    pub fn start_kernels(
        &mut self,
        links: &Links,
        size: usize,
        may_share_a_gpu: bool,
    ) -> Agreed<GroupKernels> {
        let kernels = match self.agree_on_channels(links, size, may_share_a_gpu)? {
            Ok(table) => {
                let engines = self.agree(self.engine.check_enabled(Runner::CopyEngines))?;
                self.prove(links, &Arc::new(table), engines)?
            }
            Err(reason) => Err(reason),
        };
        Ok(kernels.inspect_err(
            |reason| tracing::info!(%reason, "the host runs this group's calls, and no kernel"),
        ))
    }
}
