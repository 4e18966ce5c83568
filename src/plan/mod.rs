//! Pure decisions: the topology, what is known of each path, and a request give a plan.

mod broadcast;
mod candidates;
mod checking;
pub(crate) mod collective;
mod end;
mod estimate;
pub(crate) mod kernels;
pub(crate) mod knowledge;
mod multipath;
pub(crate) mod path;
mod planner;
pub(crate) mod profile;
pub(crate) mod request;
mod resource;
pub(crate) mod schedule;
pub(crate) mod shape;
pub(crate) mod speeds;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use checking::Checking;
pub use profile::Profile;

use crate::error::{Error, Result};
use crate::route::{Priority, Rejection, Route};
use crate::topology::Topology;
use knowledge::{Knowledge, Refusal};
use path::Path;
use planner::{Candidate, PathShare, Planner};
use request::Request;
use schedule::Schedule;

/// A simpler route or algorithm is kept unless another promises to be this much faster.
const WORTH_A_CHANGE: f64 = 1.02;
/// NCCL takes seconds to start and much memory to keep, which a close guess does not justify.
const WORTH_STARTING_NCCL: f64 = 1.25;
/// A route that may not be chosen is mentioned if it was measured to be this much faster.
const WORTH_A_WARNING: f64 = 1.1;

/// The route that a copy takes, why, and why not the others.
///
/// It prints as a few lines of explanation.
///
/// ```
/// # use gpuferry::{Ferry, Priority, Route, sim::{Machine, Simulator}};
/// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dual-socket-8x3090")?))?;
/// let (small, large) = (ferry.plan(7, 0, 4096)?, ferry.plan(7, 0, 256 << 20)?);
/// assert_eq!((large.route(), small.priority()), (Route::Staged, Priority::Urgent));
/// assert!(large.reason().contains("pinned ring"));
/// assert!(large.predicted_gbs() > 20.0 && large.predicted_time() > small.predicted_time());
/// for other in large.rejected() {
///     println!("not {}: {}", other.route(), other.reason());
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Plan {
    route: Route,
    reason: String,
    seconds: f64,
    rejected: Vec<Rejection>,
    warnings: Vec<String>,
    /// To one destination.
    pub(crate) bytes: usize,
    pub(crate) priority: Priority,
    /// The largest chunk that a host ring takes.
    pub(crate) slot_bytes: usize,
    /// The most host rings that one schedule takes.
    pub(crate) host_rings: usize,
    destinations: usize,
    is_checked: bool,
    /// What its predicted time would be without that.
    unchecked_seconds: f64,
    /// They run side by side, each on its own fraction of the bytes.
    pub(crate) schedules: Vec<Arc<Schedule>>,
    /// In place of those, for a collective that runs as a kernel on each GPU.
    pub(crate) kernels: Option<Arc<kernels::KernelSchedule>>,
}

/// Each route's way of carrying a request, or why it has none.
type Candidates = Vec<(Route, Result<Candidate, Refusal>)>;

/// Plans for the request's size class, and predicts for `bytes`.
pub(crate) fn plan(
    topology: &Topology,
    knowledge: &Knowledge,
    drafts: &collective::Drafts,
    request: &Request,
    bytes: usize,
) -> Result<Plan> {
    let planner = Planner {
        topology,
        knowledge,
        request,
    };
    if let Some(shape) = &request.collective {
        return planner.plan_collective(drafts, shape, bytes);
    }
    let mut candidates: Candidates = Route::ALL
        .iter()
        .map(|&route| {
            (
                route,
                planner
                    .candidate(route)
                    .map(|candidate| planner.with_last_handover(candidate)),
            )
        })
        .collect();
    let best = planner
        .fastest(&candidates)
        .map(|index| candidates.remove(index));
    let Some((route, Ok(chosen))) = best else {
        return Err(no_route(request, candidates));
    };

    let seconds = chosen.seconds * (bytes as f64 / request.bytes as f64).max(0.5);
    Ok(Plan {
        rejected: planner.rejections(candidates, &chosen),
        warnings: planner.warnings(route, &chosen),
        destinations: request.dsts.len(),
        schedules: chosen.shares.iter().map(PathShare::schedule).collect(),
        ..planner.empty_plan(route, planner.reason(route, &chosen), bytes, seconds)
    })
}

impl Planner<'_> {
    /// One that has yet to be given its schedules, or its kernels.
    fn empty_plan(&self, route: Route, reason: String, bytes: usize, seconds: f64) -> Plan {
        Plan {
            route,
            reason,
            seconds,
            rejected: Vec::new(),
            warnings: self.slow_path_warnings(),
            bytes,
            priority: self.request.priority,
            slot_bytes: self.knowledge.slot_bytes,
            host_rings: self.knowledge.collective_host_rings,
            destinations: 1,
            is_checked: false,
            unchecked_seconds: 0.0,
            schedules: Vec::new(),
            kernels: None,
        }
    }
}

/// How long `bytes` should take on this one path, whatever its own last probe found.
pub(crate) fn expected_seconds(
    topology: &Topology,
    knowledge: &Knowledge,
    path: &Path,
    bytes: usize,
) -> f64 {
    let request = Request {
        src: path.src,
        dsts: path.dsts.clone(),
        bytes,
        scatter: None,
        collective: None,
        is_captured: false,
        may_use_the_cpu: false,
        route: None,
        priority: Priority::Urgent,
        via: Arc::default(),
    };
    let mut knowledge = Cow::Borrowed(knowledge);
    if knowledge.slow.contains_key(path) {
        knowledge.to_mut().slow.remove(path);
    }
    let planner = Planner {
        topology,
        knowledge: &knowledge,
        request: &request,
    };
    planner
        .estimate(path, bytes, planner.steady_rate(path), 1)
        .seconds
}

fn no_route(request: &Request, candidates: Candidates) -> Error {
    let mut rejected = Vec::new();
    for (route, candidate) in candidates {
        if let Err(Refusal { reason, retryable }) = candidate
            && request.route.is_none_or(|forced| forced == route)
        {
            rejected.push(Rejection {
                route,
                reason,
                retryable,
            });
        }
    }
    let reasons: Vec<String> = rejected
        .iter()
        .map(|each| format!("{}: {}", each.route, each.reason))
        .collect();
    Error::NoRoute {
        src: request.src.to_string(),
        dst: request.destinations(),
        reasons: reasons.join("; "),
        retryable: rejected.iter().any(Rejection::is_retryable),
        places: [&request.src]
            .into_iter()
            .chain(&request.dsts)
            .map(|end| end.place())
            .collect(),
        rejected: rejected.into(),
        route: request.route,
    }
}

impl Planner<'_> {
    fn is_measured(&self, route: Route) -> bool {
        self.knowledge
            .measured_seconds(self.request, route)
            .is_some()
    }

    /// The index of the candidate to take.
    fn fastest(&self, candidates: &Candidates) -> Option<usize> {
        let mut best: Option<(usize, f64)> = None;
        for (index, (route, candidate)) in candidates.iter().enumerate() {
            let is_a_guess_at_nccl = *route == Route::Nccl && !self.is_measured(*route);
            let margin = if is_a_guess_at_nccl {
                WORTH_STARTING_NCCL
            } else {
                WORTH_A_CHANGE
            };
            if let Ok(candidate) = candidate
                && self.request.route.is_none_or(|forced| forced == *route)
                && best.is_none_or(|(_, seconds)| candidate.seconds * margin < seconds)
            {
                best = Some((index, candidate.seconds));
            }
        }
        best.map(|(index, _)| index)
    }

    fn reason(&self, route: Route, chosen: &Candidate) -> String {
        let mut reason = String::new();
        for share in &chosen.shares {
            if share.fraction < 1.0 {
                reason += &format!("{:.0}% ", share.fraction * 100.0);
            }
            reason += &share.path.describe(self.topology);
            reason += "; ";
        }
        reason
            + match self.request.route {
                Some(_) => "forced",
                None if self.is_measured(route) => "the fastest in the profile",
                None => "predicted to be the fastest",
            }
    }

    fn rejections(&self, others: Candidates, chosen: &Candidate) -> Vec<Rejection> {
        let payload = self.request.bytes as f64 * self.request.dsts.len() as f64;
        let speed =
            |candidate: &Candidate| format!("{:.1} GB/s", payload / candidate.seconds / 1e9);
        let mut rejections = Vec::new();
        for (route, other) in others {
            let Refusal { reason, retryable } = match other {
                Err(refusal) => refusal,
                Ok(other) if self.request.route.is_some() => {
                    format!("another route was forced; it predicts {}", speed(&other)).into()
                }
                Ok(other) => format!(
                    "no better: it predicts {} against {}",
                    speed(&other),
                    speed(chosen)
                )
                .into(),
            };
            rejections.push(Rejection {
                route,
                reason,
                retryable,
            });
        }
        rejections
    }

    fn slow_path_warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for (path, slowness) in &self.knowledge.slow {
            if path.gpus().all(|gpu| self.request.names(gpu)) {
                warnings.push(slowness.warning.clone());
            }
        }
        warnings.sort();
        warnings
    }

    fn warnings(&self, route: Route, chosen: &Candidate) -> Vec<String> {
        let mut warnings = self.slow_path_warnings();
        if self.request.route.is_none()
            && let Some(seconds) = self.knowledge.measured_seconds(self.request, Route::Driver)
            && let Some((from, to)) = self.request.src.gpu().zip(self.request.dsts[0].gpu())
            && (self.topology.peer_access(from, to) || self.topology.peer_access(to, from))
            && seconds * WORTH_A_WARNING < chosen.seconds
        {
            let gbs = |seconds: f64| self.request.bytes as f64 / seconds / 1e9;
            warnings.push(format!(
                "the profile has `driver` at {:.1} GB/s against `{route}` at {:.1}, but it is not chosen, since it would take the unproven peer link as soon as anyone enabled that; force it if nothing in the process enables peer access",
                gbs(seconds),
                gbs(chosen.seconds),
            ));
        }
        warnings
    }
}

impl Plan {
    /// The route chosen.
    pub fn route(&self) -> Route {
        self.route
    }

    /// Which way the bytes go, and why that way.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// How long a warm copy should take on an idle machine, from the call to its completion. It
    /// comes from a [`Profile`] if there is one, and is otherwise a guess from the links.
    pub fn predicted_time(&self) -> Duration {
        Duration::try_from_secs_f64(self.seconds).unwrap_or(Duration::MAX)
    }

    /// The same as a rate, in 10⁹ bytes a second.
    pub fn predicted_gbs(&self) -> f64 {
        self.bytes as f64 * self.destinations as f64 / self.seconds / 1e9
    }

    /// Every other route, and why it was turned down.
    pub fn rejected(&self) -> &[Rejection] {
        &self.rejected
    }

    /// What the caller should know: a path between these GPUs that a probe found far slower than
    /// its links should be, a peer link that it found slower than the host's, or a faster route in the profile that may not be chosen.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let machine = Simulator::new(&Machine::preset("2x3090-nvlink")?);
    /// # use gpuferry::sim::{Fault, Target};
    /// machine.inject(Fault::rate(Target::Direct, 0.2));
    /// let plan = Ferry::simulated(&machine)?.prepare(0, 1, 64 << 20)?;
    /// assert!(plan.warnings()[0].contains("slow"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Whether the copy overtakes others, or gives way to them.
    pub fn priority(&self) -> Priority {
        self.priority
    }

    /// How long the host takes to queue its schedules' calls, for each byte of the copy.
    pub(crate) fn queuing_seconds_a_byte(&self) -> f64 {
        let of_a_byte = |each: &Arc<Schedule>| {
            each.fraction * each.queuing_seconds_a_byte / each.parts_a_buffer() as f64
        };
        self.schedules.iter().map(of_a_byte).sum()
    }

    pub(crate) fn reduces_on_the_cpu(&self) -> bool {
        self.schedules.iter().any(|each| each.reduces_on_the_cpu())
    }

    /// All that must be proven before the plan runs.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> + Clone {
        self.schedules.iter().flat_map(|schedule| &schedule.paths)
    }

    /// The predicted rate to one destination, in bytes a second.
    pub(crate) fn rate(&self) -> f64 {
        self.bytes as f64 / self.seconds
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}, predicted at {:.1} GB/s: {}",
            self.route,
            self.predicted_gbs(),
            self.reason
        )?;
        for rejection in &self.rejected {
            write!(f, "\n  not {}: {}", rejection.route, rejection.reason)?;
        }
        for warning in &self.warnings {
            write!(f, "\n  warning: {warning}")?;
        }
        Ok(())
    }
}

/// See [`Planner::plan_kernels`].
pub(crate) fn plan_kernels(
    topology: &Topology,
    knowledge: &Knowledge,
    request: &Request,
    (table, gpus, shape): (&kernels::ChannelTable, &[usize], &shape::Shape),
    size: (usize, usize),
) -> Plan {
    Planner {
        topology,
        knowledge,
        request,
    }
    .plan_kernels(table, gpus, shape, size)
}
