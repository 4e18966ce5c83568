//! Runs a rank's part of a call as one kernel, so that the host only launches it.

mod all_ranks;
mod launch;
mod ordering;
mod probe;
mod program;
mod rank;
mod staged;

pub(crate) use all_ranks::AllRanks;
pub(crate) use probe::{KernelProbe, ProbeStreams};
pub(crate) use program::{BoundCall, KernelCall, KernelTask};
pub(crate) use rank::{KernelRank, RankMemory, StatusMemory};
