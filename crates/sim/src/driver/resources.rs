//! What the driver keeps for each stream, event, pool, module and piece of memory that a program has made.

use std::collections::BTreeMap;
use std::ops::Range;

use super::recordings::CapturedRecord;
use crate::model::hazard::Clock;
use crate::model::scheduler::Mark;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Legacy,
    PerThread,
    Created {
        blocking: bool,
    },
    /// Runs one branch of a graph. The program cannot name it.
    Graph,
}

pub(super) struct Stream {
    pub gpu: usize,
    pub clock: Clock,
    /// How often it has been found busy since work was last queued on it.
    pub polls: u32,
    pub role: Role,
    /// Only reported: it does not change when work runs.
    pub priority: i32,
    pub destroyed: bool,
    /// Its latest operation that the program asked for, as opposed to implicit synchronisation.
    pub last_explicit: u64,
}

impl Stream {
    pub fn is_created_and_alive(&self) -> bool {
        matches!(self.role, Role::Created { .. }) && !self.destroyed
    }

    pub fn is_legacy(&self) -> bool {
        self.role == Role::Legacy
    }

    pub fn is_a_graphs(&self) -> bool {
        self.role == Role::Graph
    }

    pub fn synchronises_with(&self, other: &Stream) -> bool {
        let blocking = |stream: &Stream| {
            matches!(
                stream.role,
                Role::PerThread | Role::Created { blocking: true }
            )
        };
        self.gpu == other.gpu
            && ((self.role == Role::Legacy && blocking(other))
                || (other.role == Role::Legacy && blocking(self)))
    }
}

pub(super) struct Event {
    pub gpu: usize,
    pub timing: bool,
    pub mark: Option<Mark>,
    /// In place of a mark, if it was last recorded in a capture.
    pub captured: Option<CapturedRecord>,
    /// How often it has been found pending since it was recorded.
    pub polls: u32,
}

/// Its settings are only reported: a modelled pool reuses nothing, and reserves what is in use.
#[derive(Clone, Default)]
pub(super) struct Pool {
    pub forbids_reuse: [bool; 3],
    pub release_threshold: u64,
    pub most_bytes: u64,
}

pub(super) struct Module {
    /// `None` for a library, which every context shares.
    pub gpu: Option<usize>,
    /// The names of its kernels. `None` for compiled code, which is taken to have any kernel.
    pub entries: Option<Vec<String>>,
}

#[derive(Default)]
pub(super) struct VirtualMemory {
    /// The length of each reserved range, by address.
    pub reservations: BTreeMap<u64, u64>,
    /// For each handle that has not been released, the address of its physical memory.
    pub handles: Vec<Option<u64>>,
}

/// Owns host memory that the simulator handed out.
pub(super) struct HostBlock(pub Vec<u8>);

/// One GPU's address for one registered range.
pub(super) struct Alias {
    pub gpu: usize,
    pub host: Range<u64>,
    pub device: u64,
}
