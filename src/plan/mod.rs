//! Pure decisions: the topology, what is known of each path, and a request give a plan.

mod broadcast;
mod candidates;
#[cfg(all(test, feature = "sim"))]
mod check;
mod estimate;
pub(crate) mod knowledge;
mod multipath;
pub(crate) mod path;
pub(crate) mod profile;
pub(crate) mod request;
mod route;
pub(crate) mod speeds;
pub(crate) mod steps;

use std::fmt;
use std::time::Duration;

pub(crate) use estimate::GPU_RING_FACTOR;
pub use profile::Profile;
pub use request::Place;
pub use route::Route;

use crate::error::{Error, Result};
use crate::topology::Topology;
use knowledge::Knowledge;
use path::Path;
use request::Request;

/// A simpler route is kept unless another promises to be this much faster.
const WORTH_A_CHANGE: f64 = 1.02;
/// NCCL takes seconds to start and much memory to keep, which a close guess does not justify.
const WORTH_STARTING_NCCL: f64 = 1.25;

/// The route that a copy takes, why, and why not the others.
///
/// It prints as a few lines of explanation.
#[derive(Clone, Debug)]
pub struct Plan {
    route: Route,
    reason: String,
    bytes: usize,
    seconds: f64,
    rejected: Vec<Rejection>,
    pub(crate) strands: Vec<Strand>,
}

/// A route that was turned down.
#[derive(Clone, Debug)]
pub struct Rejection {
    route: Route,
    reason: String,
    retryable: bool,
}

/// A path, and the part of a copy that takes it.
#[derive(Clone, Debug)]
pub(crate) struct Strand {
    pub path: Path,
    /// The shares of a plan add up to one.
    pub share: f64,
    pub chunk: usize,
    /// The most of each ring to use.
    pub ring_limit: usize,
}

/// How one route would carry a request.
struct Offer {
    strands: Vec<Strand>,
    seconds: f64,
}

/// Why a route cannot carry a request.
#[derive(Clone, Debug)]
struct Refusal {
    reason: String,
    retryable: bool,
}

impl<T: Into<String>> From<T> for Refusal {
    fn from(reason: T) -> Self {
        Self { reason: reason.into(), retryable: false }
    }
}

struct Planner<'a> {
    topology: &'a Topology,
    knowledge: &'a Knowledge,
    request: &'a Request,
}

/// Plans for the request's size class, and predicts for `bytes`.
pub(crate) fn plan(
    topology: &Topology,
    knowledge: &Knowledge,
    request: &Request,
    bytes: usize,
) -> Result<Plan> {
    let planner = Planner { topology, knowledge, request };
    let mut offers: Vec<(Route, Result<Offer, Refusal>)> =
        Route::ALL.iter().map(|&route| (route, planner.offer(route))).collect();

    let margin = |route| {
        if route == Route::Nccl && knowledge.measured_seconds(request, route).is_none() {
            WORTH_STARTING_NCCL
        } else {
            WORTH_A_CHANGE
        }
    };
    let mut best: Option<(usize, f64)> = None;
    for (index, (route, offer)) in offers.iter().enumerate() {
        if let Ok(offer) = offer
            && request.route.is_none_or(|forced| forced == *route)
            && best.is_none_or(|(_, seconds)| offer.seconds * margin(*route) < seconds)
        {
            best = Some((index, offer.seconds));
        }
    }
    let Some((route, Ok(chosen))) = best.map(|(index, _)| offers.remove(index)) else {
        offers.retain(|(route, _)| request.route.is_none_or(|forced| forced == *route));
        let refusals =
            || offers.iter().filter_map(|(route, offer)| Some((route, offer.as_ref().err()?)));
        return Err(Error::NoRoute {
            src: request.src.to_string(),
            dst: request.destinations(),
            reasons: refusals()
                .map(|(route, refusal)| format!("{route}: {}", refusal.reason))
                .collect::<Vec<_>>()
                .join("; "),
            retryable: refusals().any(|(_, refusal)| refusal.retryable),
        });
    };

    let payload = request.bytes as f64 * request.dsts.len() as f64;
    let speed = |offer: &Offer| format!("{:.1} GB/s", payload / offer.seconds / 1e9);
    let rejection = |(route, offer): (Route, Result<Offer, Refusal>)| {
        let Refusal { reason, retryable } = match offer {
            Err(refusal) => refusal,
            Ok(offer) if request.route.is_some() => {
                format!("another route was forced; it predicts {}", speed(&offer)).into()
            }
            Ok(offer) => {
                format!("no better: it predicts {} against {}", speed(&offer), speed(&chosen))
                    .into()
            }
        };
        Rejection { route, reason, retryable }
    };
    let rejected = offers.into_iter().map(rejection).collect();
    let ways: Vec<String> = chosen.strands.iter().map(|strand| strand.describe(topology)).collect();
    let why = match request.route {
        Some(_) => "forced",
        None if knowledge.measured_seconds(request, route).is_some() => {
            "the fastest in the profile"
        }
        None => "predicted to be the fastest",
    };
    Ok(Plan {
        route,
        reason: format!("{}; {why}", ways.join("; ")),
        bytes: bytes.saturating_mul(request.dsts.len()),
        seconds: chosen.seconds * (bytes as f64 / request.bytes as f64).max(0.5),
        rejected,
        strands: chosen.strands,
    })
}

impl Strand {
    fn describe(&self, topology: &Topology) -> String {
        let way = self.path.describe(topology);
        if self.share < 1.0 { format!("{:.0}% {way}", self.share * 100.0) } else { way }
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
        self.bytes as f64 / self.seconds / 1e9
    }

    /// Every other route, and why it was turned down.
    pub fn rejected(&self) -> &[Rejection] {
        &self.rejected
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
        self.rejected.iter().try_for_each(|rejection| {
            write!(f, "\n  not {}: {}", rejection.route, rejection.reason)
        })
    }
}

impl Rejection {
    /// The route.
    pub fn route(&self) -> Route {
        self.route
    }

    /// Why it was not taken.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// Whether it was left unproven, by a timeout or a shortage, so that
    /// [`Ferry::prepare`](crate::Ferry::prepare) may yet bring it back.
    pub fn is_retryable(&self) -> bool {
        self.retryable
    }
}
