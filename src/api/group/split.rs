//! Forms smaller groups of a group's members.

use bytemuck::{Pod, Zeroable};

use super::{Group, Ticket};
use crate::api::{Collective, Ferry};
use crate::error::Result;
use crate::peers::Addresses;

/// What each member tells the others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Choice {
    joins: u64,
    color: u64,
    key: i64,
    /// Where the member answers for a new group, should it come to lead one across hosts.
    maker: Addresses,
}

impl Group {
    /// Forms a new group of the members that give each `color`. Every member must call it, and one that gives
    /// `None` joins no group. The new ranks are in the order of their keys, and then of their old ranks.
    ///
    /// A new group has outboxes of its own, and may outlive this one.
    ///
    /// ```
    /// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
    /// # two_ranks(|_, group| group.split(Some(0), -1).map(drop), |_, group| {
    /// let reversed = group.split(Some(0), -(group.rank() as i64))?.expect("it gave a color");
    /// assert_eq!((reversed.rank(), reversed.size()), (1, 2));
    /// # Ok(()) });
    /// ```
    ///
    /// # Errors
    /// As [`Group::collective`] and [`Ferry::join_group`](crate::Ferry::join_group).
    pub fn split(&mut self, color: Option<usize>, key: i64) -> Result<Option<Self>> {
        self.split_onto(&self.ferry.clone(), color, key)
    }

    /// The same with a new group that belongs to `instance`. A `Ferry` of its own gives it its own pinned limit, and
    /// keeps the two groups from reporting each other's failures.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let machine = Simulator::new(&Machine::preset("2x3090-nvlink")?);
    /// let (ferry, other) = (Ferry::simulated(&machine)?, Ferry::simulated(&machine)?);
    /// let mut group = ferry.join_group(&ferry.ticket()?, 0, 1, 0)?;
    /// let mut new = group.split_onto(&other, Some(0), 0)?.expect("it gave a color");
    /// new.broadcast(&mut other.alloc::<u8>(0, 4)?, 0)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Group::split`].
    pub fn split_onto(
        &mut self,
        instance: &Ferry,
        color: Option<usize>,
        key: i64,
    ) -> Result<Option<Self>> {
        let (ferry, parent, mesh) = (self.ferry.clone(), self.ticket.0, &self.member.mesh);
        let (split, rank, gpu) = (mesh.collectives_made(), mesh.rank, mesh.gpu);
        let mut own = parent.for_split(split, rank, Addresses::zeroed());
        if color.is_some() && mesh.spans_hosts() {
            own = own.for_any_host(&ferry.engine);
        }
        let ours = Choice {
            joins: color.is_some().into(),
            color: color.unwrap_or(0) as u64,
            key,
            maker: own.maker,
        };
        let mut buffer = ferry.alloc_from(gpu, &vec![ours; self.size()])?;
        let gather = Collective::all_gather_for("a split");
        self.for_our_own_bytes(|group| group.collective_in_place(&gather, &mut buffer))?;
        // The others would wait for this member to join.
        let choices = self.member.or_end(ferry.to_vec(&buffer))?;

        let is_ours =
            |&other: &usize| (choices[other].joins, choices[other].color) == (1, ours.color);
        let mut members: Vec<usize> = (0..self.size()).filter(is_ours).collect();
        members.sort_by_key(|&other| choices[other].key);
        let Some(new_rank) = members.iter().position(|&other| other == rank) else {
            return Ok(None);
        };
        let ticket = Ticket(parent.for_split(split, members[0], choices[members[0]].maker));
        (instance.join_group(&ticket, new_rank, members.len(), gpu)).map(Some)
    }
}
