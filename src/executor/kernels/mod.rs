//! Runs a rank's part of a call as one kernel, so that the host only launches it.

mod launch;
mod ordering;
mod probe;
mod program;
mod rank;
mod staged;

pub(crate) use probe::{KernelProbe, ProbeStreams};
pub(crate) use program::{KernelCall, KernelTask};
pub(crate) use rank::{KernelRank, RankMemory};
