//! Swaps a blocking call's tallies among its ranks, once their bytes have moved. All compare the same tallies, and so come to the same end.

use std::sync::Arc;

use super::lane::Lane;
use super::mesh::Mesh;
use super::signals::{CallId, Signals};
use crate::device::bad_links;
use crate::driver::ContextScope;
use crate::error::Result;
use crate::executor::{Job, RankBinding};
use crate::plan::path::Buffer;
use crate::program::Crossings;

/// What a rank has sent to each member, and then received from each. One that cannot sum has none, and its links go unchecked.
pub(super) type Row = Option<Vec<u64>>;

pub(super) struct Comparing<'a> {
    call: CallId,
    own_rank: usize,
    /// Each member's rank, rising, and its row once that is known.
    rows: Vec<(usize, Option<Row>)>,
    /// Gives this rank's row, until that has been posted.
    own_row: Option<Box<dyn FnOnce() -> Result<Row> + 'a>>,
}

impl<'a> Comparing<'a> {
    /// Has `binding` sum its crossings. `None` if this rank is at no end of one.
    pub fn of_a_schedule(
        (mesh, scope): (&Mesh, &ContextScope),
        call: CallId,
        crossings: &'a Crossings,
        binding: &mut RankBinding<'a>,
    ) -> Result<Option<Self>> {
        let ranks = Vec::from_iter(crossings.members.iter().filter_map(|member| member.gpu));
        let Some(own) = ranks.iter().position(|&rank| rank == mesh.rank) else {
            return Ok(None);
        };
        let ledger = (mesh.engine.router.executor).ledger_of_a_rank(
            scope,
            crossings,
            (mesh.rank, mesh.gpu),
        )?;
        binding.checksums = ledger
            .as_ref()
            .map(|ledger| (crossings, Arc::clone(ledger)));
        Ok(Some(Self::new(mesh, call, ranks, move || {
            Ok(ledger.map(|ledger| ledger.row(own)))
        })))
    }

    /// For a message that NCCL carries to or from `peer`. Each end is summed afterwards.
    pub fn of_a_message(
        (mesh, scope): (&'a Mesh, &'a ContextScope),
        call: CallId,
        peer: usize,
        job: Job<'a>,
    ) -> Self {
        let is_received = call.lane == Lane::Recv;
        let own_row = move || {
            let buffer = if is_received {
                Buffer::Output(0)
            } else {
                Buffer::SOURCE
            };
            let sum =
                (mesh.engine.router.executor).checksum_on_gpu(scope, &job, (buffer, mesh.gpu))?;
            Ok(sum.map(|sum| {
                let mut row = vec![0; 4];
                row[2 * usize::from(is_received) + usize::from(peer > mesh.rank)] = sum;
                row
            }))
        };
        Self::new(
            mesh,
            call,
            vec![peer.min(mesh.rank), peer.max(mesh.rank)],
            own_row,
        )
    }

    fn new(
        mesh: &Mesh,
        call: CallId,
        ranks: Vec<usize>,
        own_row: impl FnOnce() -> Result<Row> + 'a,
    ) -> Self {
        Self {
            call,
            own_rank: mesh.rank,
            rows: ranks.into_iter().map(|rank| (rank, None)).collect(),
            own_row: Some(Box::new(own_row)),
        }
    }

    /// To be called once this rank's bytes have moved. It waits for no other rank, and says whether anything has changed.
    pub fn advance(&mut self, signals: &Signals) -> Result<bool> {
        let (call, tallies) = (self.call, 2 * self.rows.len());
        let own_row = self.own_row.take().map(|own_row| own_row()).transpose()?;
        let mut has_changed = false;
        for (rank, row) in self.rows.iter_mut().filter(|(_, row)| row.is_none()) {
            if *rank == self.own_rank {
                row.clone_from(&own_row);
            } else {
                own_row
                    .iter()
                    .for_each(|own_row| signals.post_row(*rank, call, own_row));
                *row = signals.row_of(*rank, call, tallies);
            }
            has_changed |= row.is_some();
        }
        Ok(has_changed)
    }

    /// Once this rank has posted its row, those that have not.
    pub fn awaited_ranks(&self) -> impl Iterator<Item = usize> {
        let missing = self
            .rows
            .iter()
            .filter(|(_, row)| row.is_none() && self.own_row.is_none());
        missing.map(|&(rank, _)| rank)
    }

    pub fn is_done(&self) -> bool {
        self.rows.iter().all(|(_, row)| row.is_some())
    }

    /// The first sender and receiver whose tallies differ.
    pub fn bad_link(&self) -> Option<[usize; 2]> {
        let rows = Vec::from_iter(self.rows.iter().map(|(_, row)| row.clone().flatten()));
        let link = bad_links(&rows).next()?;
        Some(link.map(|member| self.rows[member].0))
    }
}
