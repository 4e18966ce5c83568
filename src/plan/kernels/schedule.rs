//! What each rank's kernel does with one chunk of every part.

use std::fmt;

use super::table::Channel;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// The operation's part of the rank's own input, or of its output.
    Input,
    Output,
    /// So many chunks' length into each stripe of a slot.
    Channel(Channel, usize),
}

impl Place {
    pub fn channel(self) -> Option<Channel> {
        match self {
            Self::Channel(channel, _) => Some(channel),
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct KernelOperation {
    pub rank: usize,
    pub part: usize,
    pub lag: usize,
    /// Several are reduced, in this order.
    pub from: Vec<Place>,
    /// The output comes first, if it is among them.
    pub to: Vec<Place>,
    /// Whether the first source, or the only destination, holds the results of the earlier ranks' inputs, unrounded.
    pub takes_partial: bool,
    pub gives_partial: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct KernelSchedule {
    pub operations: Vec<KernelOperation>,
    pub parts: usize,
    /// How many chunks the fullest stripe holds.
    pub chunks_a_stripe: usize,
    /// Of any rank's operations.
    pub last_lag: usize,
}

impl KernelOperation {
    pub(super) fn new(
        rank: usize,
        part: usize,
        lag: usize,
        from: Vec<Place>,
        to: Vec<Place>,
    ) -> Self {
        Self {
            rank,
            part,
            lag,
            from,
            to,
            takes_partial: false,
            gives_partial: false,
        }
    }

    /// The same as operations that each write one channel at most, and that run in this order.
    fn one_channel_at_a_time(self) -> Vec<Self> {
        if self.to.len() == 1 {
            return vec![self];
        }
        // What is not in the output is the rank's own input, which can be read again.
        let (first, source) = match self.to[0] {
            Place::Output => (
                Some(Self {
                    to: vec![Place::Output],
                    ..self.clone()
                }),
                Place::Output,
            ),
            _ => (None, self.from[0]),
        };
        let channels = self.to.iter().filter(|place| place.channel().is_some());
        let sends =
            channels.map(|&to| Self::new(self.rank, self.part, self.lag, vec![source], vec![to]));
        first.into_iter().chain(sends).collect()
    }
}

impl KernelSchedule {
    /// Keeps one rank's operations. If they `take_turns`, those that send come last, each to one peer. The
    /// ranks then go round their peers from different starts, so that no two write to the same one at once.
    pub fn of_rank(mut self, rank: usize, take_turns: bool) -> Self {
        self.operations.retain(|operation| operation.rank == rank);
        if take_turns {
            self.operations = self
                .operations
                .into_iter()
                .flat_map(KernelOperation::one_channel_at_a_time)
                .collect();
            self.operations
                .sort_by_key(|operation| match operation.to[0].channel() {
                    None => 0,
                    Some(Channel::Own { reader, .. }) => reader.wrapping_sub(rank),
                    Some(Channel::Shared { .. }) => usize::MAX,
                });
        }
        self
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Input => f.write_str("input"),
            Self::Output => f.write_str("output"),
            Self::Channel(Channel::Own { writer, reader }, _) => {
                write!(f, "channel {writer} to {reader}")
            }
            Self::Channel(Channel::Shared { writer, outbox }, _) => {
                write!(f, "shared channel {outbox} of rank {writer}")
            }
        }
    }
}

/// A line for each operation, by rank and then by round.
impl fmt::Display for KernelSchedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |places: &[Place], separator| {
            Vec::from_iter(places.iter().map(Place::to_string)).join(separator)
        };
        let mut operations = Vec::from_iter(&self.operations);
        operations.sort_by_key(|operation| (operation.rank, operation.lag));
        for of_rank in operations.chunk_by(|a, b| a.rank == b.rank) {
            writeln!(f, "the kernel of rank {}:", of_rank[0].rank)?;
            for KernelOperation {
                part,
                lag,
                from,
                to,
                gives_partial,
                ..
            } in of_rank
            {
                let unrounded = if *gives_partial { ", unrounded" } else { "" };
                writeln!(
                    f,
                    "  {lag} rounds behind, part {part}: {} -> {}{unrounded}",
                    list(from, " + "),
                    list(to, ", ")
                )?;
            }
        }
        Ok(())
    }
}
