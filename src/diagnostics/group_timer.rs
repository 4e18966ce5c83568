//! Runs the ranks of a group at the same time, and times their messages and collectives.

use std::time::Duration;

use super::laps::{Lap, Round, median_laps};
use crate::api::{Collective, Ferry, Group, Receipt, Ticket};
use crate::engine::Completion;
use crate::error::{Error, Result};
use crate::memory::DeviceBuffer;
use crate::peers::{Invitation, Lane};
use crate::reduce::Reduction;
use crate::route::Transport;

/// The members of a group on one host that are in this process: on a simulated machine all of them.
///
/// Processes that each have a simulator share no clock and no links, so their times mean nothing.
/// Here each member has a [`Ferry`] of its own on one simulator, and makes a [`Group`]'s ordinary calls
/// on a thread with its own time, as a process would. Its own methods check no bytes, and
/// [`CollectiveTrial::run_in_group`](super::CollectiveTrial::run_in_group) does.
///
/// ```
/// use gpuferry::{Ferry, diagnostics::GroupTimer, sim::{Machine, Simulator}};
///
/// let machine = Simulator::new(&Machine::preset("2x3090-nvlink")?);
/// let mut timer = GroupTimer::new([(Ferry::simulated(&machine)?, 0), (Ferry::simulated(&machine)?, 1)])?;
/// assert_eq!(timer.transport(0, 1, 4096)?, gpuferry::Transport::Ipc);
/// assert!(timer.time_message(0, 1, 4096)? < timer.time_all_reduce(1 << 20)?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct GroupTimer {
    /// In the order of their ranks, and at least one.
    pub(super) members: Vec<Group>,
}

/// One rank's messages, each with its peer.
#[derive(Default)]
struct RankMessages {
    sends: Option<(usize, DeviceBuffer<u8>)>,
    receives: Option<(usize, DeviceBuffer<u8>)>,
}

impl RankMessages {
    fn run(&mut self, group: &mut Group) -> Result<Receipt> {
        match (&self.sends, &mut self.receives) {
            (Some((to, src)), Some((from, dst))) => group.exchange(*to, src, *from, dst),
            (Some((to, src)), None) => group.send(*to, src),
            (None, Some((from, dst))) => group.recv(*from, dst),
            (None, None) => Ok(group.ferry.receipt(None, Completion::Over)),
        }
    }
}

impl GroupTimer {
    /// Forms the group from each member's handle and GPU, in the order of their ranks. Members may share a GPU, and
    /// still run as kernels.
    ///
    /// # Errors
    /// As [`Ferry::join_group`], and [`Error::Invalid`] if there is no member.
    pub fn new(members: impl IntoIterator<Item = (Ferry, usize)>) -> Result<Self> {
        let handles: Vec<(Ferry, usize)> = members.into_iter().collect();
        let size = handles.len();
        if size == 0 {
            return Err(Error::invalid(
                "a group has no members; name at least one GPU",
            ));
        }
        let ticket = &Ticket(Invitation::for_one_host()?);
        let members = std::thread::scope(|threads| {
            let mut joining = Vec::new();
            for (rank, (ferry, gpu)) in handles.into_iter().enumerate() {
                let ferry = ferry.with_options(|options| options.lets_kernels_share_a_gpu = true);
                joining.push(threads.spawn(move || ferry.join_group(ticket, rank, size, gpu)));
            }
            let joined = joining.into_iter().map(|thread| {
                thread
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            first_cause(joined.collect())
        })?;
        Ok(Self { members })
    }

    /// For real GPUs: this process is one rank, and the others' processes make the same calls.
    pub fn of_rank(group: Group) -> Self {
        Self {
            members: vec![group],
        }
    }

    /// Runs `work` with every member in its queued form.
    pub(super) fn queued<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let switch = |timer: &mut Self, is_queued| {
            timer
                .members
                .iter_mut()
                .try_for_each(|group| group.set_queued(is_queued))
        };
        let outcome = switch(self, true).and_then(|()| work(self));
        switch(self, false).and(outcome)
    }

    /// Runs `work` on every member at once, each with one of `items`.
    pub(super) fn on_each<I: Send, T: Send>(
        &mut self,
        items: &mut [I],
        work: impl Fn(&mut Group, &mut I) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        // Another rank would wait for one that has failed, unless that one ends the group.
        let work =
            &|group: &mut Group, item: &mut I| work(group, item).inspect_err(|_| group.abort());
        if let ([group], [item]) = (&mut self.members[..], &mut *items) {
            return Ok(vec![work(group, item)?]);
        }
        let driver = self.members[0].ferry.engine.runtime().driver.clone();
        let mut outcomes: Vec<Option<Result<T>>> = items.iter().map(|_| None).collect();
        let mut programs: Vec<Box<dyn FnOnce() + Send + '_>> = Vec::new();
        for ((group, item), outcome) in self.members.iter_mut().zip(items).zip(&mut outcomes) {
            programs.push(Box::new(move || *outcome = Some(work(group, item))));
        }
        driver.run_ranks(programs);
        first_cause(outcomes.into_iter().flatten().collect())
    }

    /// What would carry a message of so many bytes between two ranks.
    ///
    /// # Errors
    /// [`Error::Invalid`] unless they are two of the ranks.
    pub fn transport(&self, from: usize, to: usize, bytes: usize) -> Result<Transport> {
        let size = self.members.len();
        if from == to || from.max(to) >= size {
            return Err(Error::invalid(format!(
                "ranks {from} and {to} are not two of {size} members; ranks count from 0"
            )));
        }
        Ok(self.members[from].member.transport(to, Lane::Send, bytes))
    }

    /// From when two ranks call `send` and `recv` until both calls return, once warm.
    ///
    /// # Errors
    /// As [`GroupTimer::transport`] and [`Group::send`], and [`Error::Invalid`] for
    /// a message that NCCL would carry, whose time between processes is not modelled.
    pub fn time_message(&mut self, from: usize, to: usize, bytes: usize) -> Result<Duration> {
        self.time_messages(&[(from, to)], bytes)
    }

    /// The same for two ranks that `exchange` so many bytes each way.
    ///
    /// # Errors
    /// As [`GroupTimer::time_message`].
    pub fn time_exchange(&mut self, one: usize, other: usize, bytes: usize) -> Result<Duration> {
        self.time_messages(&[(one, other), (other, one)], bytes)
    }

    fn time_messages(&mut self, pairs: &[(usize, usize)], bytes: usize) -> Result<Duration> {
        let mut messages: Vec<RankMessages> = self
            .members
            .iter()
            .map(|_| RankMessages::default())
            .collect();
        for &(from, to) in pairs {
            if self.transport(from, to, bytes)? == Transport::Nccl {
                return Err(Error::invalid(
                    "NCCL's time between processes is not modelled; time it on real GPUs",
                ));
            }
            let buffer = |group: &Group| group.ferry.alloc(group.gpu(), bytes);
            messages[from].sends = Some((to, buffer(&self.members[from])?));
            messages[to].receives = Some((from, buffer(&self.members[to])?));
        }
        self.time_warm(&mut messages, |group, own| own.run(group))
    }

    /// The same for every member's sum of so many bytes of `f32`, in place.
    ///
    /// # Errors
    /// As [`Group::all_reduce`].
    pub fn time_all_reduce(&mut self, bytes: usize) -> Result<Duration> {
        let sum = Collective::<f32>::all_reduce(Reduction::Sum).of_bytes();
        let buffer = |group: &Group| group.ferry.alloc::<u8>(group.gpu(), bytes);
        let mut buffers = self
            .members
            .iter()
            .map(buffer)
            .collect::<Result<Vec<_>>>()?;
        self.time_warm(&mut buffers, |group, buffer| {
            group.collective_in_place(&sum, buffer)
        })
    }

    /// The slowest member's time for the second of two calls.
    fn time_warm<I: Send>(
        &mut self,
        items: &mut [I],
        call: impl Fn(&mut Group, &mut I) -> Result<Receipt> + Sync,
    ) -> Result<Duration> {
        let laps = median_laps(1, |round| {
            if round != Round::WarmUp {
                for group in &self.members {
                    group.ferry.synchronize()?;
                }
            }
            self.on_each(items, |group, item| {
                Lap::of(&group.ferry.clone(), 1, |_| call(group, item).map(Some))
            })
        })?;
        Ok(laps.iter().map(|lap| lap.time).max().unwrap_or_default())
    }
}

/// Every rank's value, or the error of a rank that failed by itself, and not because another had.
fn first_cause<T>(outcomes: Vec<Result<T>>) -> Result<Vec<T>> {
    let is_echo = |error: &&Error| {
        let cause = match error {
            Error::GroupEnded { cause, .. } => cause,
            error => *error,
        };
        matches!(cause, Error::MemberLost { .. })
    };
    let errors = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    match errors.min_by_key(is_echo) {
        Some(error) => Err(error.clone()),
        None => outcomes.into_iter().collect(),
    }
}
