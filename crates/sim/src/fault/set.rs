//! The faults in force, and which of them strike a given call or copy.

use std::ops::RangeBounds;

use super::{Action, Fault, MemoryKind, Part, Target};

/// A call or a copy that a fault may apply to.
#[derive(Clone, Copy, Default)]
pub(crate) struct Victim<'a> {
    pub targets: &'a [Target],
    pub from: Option<usize>,
    pub to: Option<usize>,
    pub bytes: u64,
    pub memory: [Option<MemoryKind>; 2],
}

#[derive(Default)]
pub(crate) struct FaultSet {
    /// Each with the number of calls or copies that it has matched.
    faults: Vec<(Fault, u64)>,
    pub fired: u64,
}

impl Fault {
    fn selects(&self, victim: &Victim) -> bool {
        let applies = |target: Target| {
            victim.targets.contains(&target)
                && (!target.is_duplex() || matches!(self.action, Action::DuplexRate(_)))
        };
        self.target.is_some_and(applies)
            && (self.from.is_none() || (self.from, self.to) == (victim.from, victim.to))
            && (self.on.is_none() || self.on == victim.from || self.on == victim.to)
            && self.sizes.contains(&victim.bytes)
            && (self.memory.is_none() || victim.memory.contains(&self.memory))
    }
}

impl FaultSet {
    pub fn add(&mut self, fault: Fault) {
        self.faults.push((fault, 0));
    }

    pub fn clear(&mut self) {
        self.faults.clear();
    }

    /// The actions that strike `victim`, which counts as one use.
    pub fn strike(&mut self, victim: &Victim) -> Vec<Action> {
        let mut actions = Vec::new();
        for (fault, matched) in self.faults.iter_mut().filter(|(fault, _)| fault.selects(victim)) {
            if matched.checked_sub(fault.spared).is_some_and(|struck| struck < fault.times) {
                actions.push(fault.action);
            }
            *matched += 1;
        }
        self.fired += actions.len() as u64;
        actions
    }

    pub fn is_missing(&self, part: Part) -> bool {
        self.faults.iter().any(|(fault, _)| fault.action == Action::Missing(part))
    }

    pub fn pinned_limit(&self) -> Option<u64> {
        self.lowest(
            |action| if let Action::PinnedLimit(bytes) = action { Some(bytes) } else { None },
        )
    }

    pub fn peer_limit(&self) -> Option<usize> {
        self.lowest(|action| if let Action::PeerLimit(peers) = action { Some(peers) } else { None })
    }

    fn lowest<T: Ord>(&self, limit: impl Fn(Action) -> Option<T>) -> Option<T> {
        self.faults.iter().filter_map(|(fault, _)| limit(fault.action)).min()
    }
}
