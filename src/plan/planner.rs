//! What every part of planning works from, and what it produces.

use super::knowledge::Knowledge;
use super::path::Path;
use super::request::Request;
use crate::topology::Topology;

pub(super) struct Planner<'a> {
    pub topology: &'a Topology,
    pub knowledge: &'a Knowledge,
    pub request: &'a Request,
}

/// A path, and the part of a copy that takes it.
#[derive(Clone, Debug)]
pub(crate) struct Share {
    pub path: Path,
    /// The fractions of a plan add up to one.
    pub fraction: f64,
    pub estimate: Estimate,
}

/// How long a path takes, at the chunk size that makes it quickest.
#[derive(Clone, Debug)]
pub(crate) struct Estimate {
    pub seconds: f64,
    pub chunk: usize,
    /// The most of each ring to use.
    pub ring_limit: usize,
    /// For each hop, how long a byte keeps its copy engine busy.
    pub hop_seconds_per_byte: Vec<f64>,
    /// How long the CPU takes to queue a byte's calls.
    pub queuing_seconds_per_byte: f64,
}

/// How one route would carry a request.
pub(super) struct Candidate {
    pub shares: Vec<Share>,
    pub seconds: f64,
}
