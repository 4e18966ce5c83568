//! What a trial of a collective finds.

use std::time::Duration;

use crate::plan::Plan;
use crate::route::Route;

/// What a [`CollectiveTrial`](super::CollectiveTrial) found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CollectiveMeasurement {
    /// `None` if there was nothing to do, and for a group.
    pub plan: Option<Plan>,
    /// Those that its parts took between GPUs, the most used first.
    pub routes: Vec<Route>,
    /// Whether the library compared checksums.
    pub is_checked: bool,
    /// Of one warm call, from the call to its completion. In a group it is the slowest rank's.
    pub time: Duration,
    /// How much of that the call itself took.
    pub queuing_time: Duration,
    /// On a simulated machine, the calls to the driver that one call made. In a group they are the
    /// busiest rank's, and if the host runs the call they include the queries by which that rank waits.
    pub driver_calls: Option<u64>,
    /// The time that the busiest link, or the host's memory, needs for the bytes that any algorithm
    /// must move. It allows for partial sums, and for reducing on the CPU if that has been granted.
    /// Links count at their best published rates; the rates of memory and of the link between sockets
    /// are assumed.
    pub bound: Duration,
    /// The size over the time, in 10⁹ bytes a second, as nccl-tests' `algbw`.
    pub gbs: f64,
    /// As nccl-tests' `busbw`.
    pub bus_gbs: f64,
    /// Over all outputs, against a result that was worked out on the CPU.
    pub wrong_elements: usize,
    /// Whether the outputs that should have the same bits do.
    pub is_identical: bool,
    /// A hash of the result. The inputs depend only on the type, the size and each member's place.
    pub digest: u64,
    /// Whether one kernel on each GPU ran it.
    pub is_by_kernels: bool,
    /// For replays: whether they launched a graph.
    pub is_graph: Option<bool>,
}

/// What one member of a [`CollectiveTrial`](super::CollectiveTrial) found. See
/// [`run_in_group`](super::CollectiveTrial::run_in_group) for an example.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RankMeasurement {
    /// Of one warm call, until this member's part was complete.
    pub time: Duration,
    /// How much of that the call itself took.
    pub queuing_time: Duration,
    /// On a simulated machine, the calls to the driver that one call made.
    pub driver_calls: Option<u64>,
    /// The route of its group's collectives.
    pub route: Option<Route>,
    /// Whether one kernel on each GPU ran it.
    pub is_by_kernels: bool,
    /// Whether the calls were replayed as a graph.
    pub is_graph: bool,
    /// In its output.
    pub wrong_elements: usize,
    /// A hash of its output.
    pub digest: u64,
}
