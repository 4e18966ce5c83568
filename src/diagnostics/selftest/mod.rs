//! Runs the conformance suite over whatever GPUs there are.

mod batch_checks;
mod bench;
mod checksum_checks;
mod driver_rules;
mod gpu_checks;
mod graph_rules;
mod machine_checks;
mod rank_checks;
mod route_checks;
mod verdict;

use crate::api::Builder;
use crate::error::{Error, Result};
use crate::route::{Route, Transport};
use verdict::Verdict;

/// How a [`Check`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It held.
    Passed,
    /// It did not.
    Failed,
    /// This machine cannot show it.
    Skipped,
    /// It only reports what the machine does, so it can neither pass nor fail.
    Observed,
}

/// One check of [`selftest`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Check {
    /// What was checked.
    pub name: String,
    /// How it ended.
    pub outcome: Outcome,
    /// What was seen, or why it failed or was skipped.
    pub reason: String,
}

impl Check {
    fn new(name: String, verdict: Verdict, on_success: Outcome) -> Self {
        let (outcome, reason) = match verdict {
            Ok(seen) => (on_success, seen),
            Err(error @ Error::Unavailable { .. }) => (Outcome::Skipped, error.to_string()),
            Err(error) => (Outcome::Failed, error.to_string()),
        };
        Self {
            name,
            outcome,
            reason,
        }
    }
}

/// Checks every route over sizes, offsets, both directions at once, a slow producer, blocks, strided
/// views, batches, graphs and buffers dropped in flight; then host copies, two ranks that run as kernels, and the driver's behaviour where gpuferry relies on
/// what its manual leaves open. `report` gets each check as it ends.
///
/// With one GPU, every route is forced with both ends on it. Every GPU may get a context.
///
/// ```
/// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
/// # let machine = Simulator::new(&Machine::preset("1xh100")?);
/// use gpuferry::diagnostics::{Outcome, selftest};
///
/// let settings = Ferry::builder().simulator(&machine).pinned_limit(1 << 20);
/// selftest(&settings, |check| assert_ne!(check.outcome, Outcome::Failed, "{}", check.reason))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// Only if the machine cannot be opened.
pub fn selftest(settings: &Builder, mut report: impl FnMut(Check)) -> Result<()> {
    let ferry = settings.build()?;
    let count = ferry.topology().gpus().len();
    // First, since a hung route would leave nothing idle to experiment on.
    for (name, experiment) in driver_rules::RULES.into_iter().chain(graph_rules::RULES) {
        let name = format!("driver rule: {name}");
        report(Check::new(name, experiment(&ferry), Outcome::Passed));
    }
    for (name, experiment) in driver_rules::OBSERVATIONS {
        report(Check::new(
            name.into(),
            experiment(&ferry),
            Outcome::Observed,
        ));
    }
    let mut conclude = |name, verdict| report(Check::new(name, verdict, Outcome::Passed));
    let far = ferry.topology().most_distant_pair();
    let near = ferry
        .topology()
        .distances()
        .min_by_key(|(_, distance)| *distance)
        .map_or(far, |(pair, _)| pair);
    for gpu in [far.0, far.1].into_iter().take(count) {
        for (name, check) in gpu_checks::CHECKS {
            conclude(format!("GPU {gpu}: {name}"), check(&ferry, gpu));
        }
    }

    // The driver's own copy goes before anything enables peer access.
    let mut routes = Route::ALL.to_vec();
    routes.sort_by_key(|&route| route != Route::Driver);
    let everywhere = ferry.with_via(0..count)?;
    // It never probes, so it tells a route that cannot exist from one that has been ruled out.
    let untried = settings.build()?.with_via(0..count)?;
    for route in routes {
        let forced = everywhere.with_route(route);
        let pairs = match route {
            Route::Local => vec![(far.0, far.0)],
            _ if near == far => vec![far],
            _ => vec![far, near],
        };
        for (from, to) in pairs {
            let name = |check: &str| format!("{route} {from}->{to}: {check}");
            let possible = untried
                .with_route(route)
                .plan(from, to, 1)
                .map_err(Error::unavailable);
            let probed = possible
                .and_then(|_| forced.prepare(from, to, 1))
                .map(|plan| plan.reason().to_owned());
            let is_sound = probed.is_ok();
            conclude(name("probe"), probed);
            if is_sound {
                for (check, run) in route_checks::CHECKS {
                    conclude(name(check), run(&forced, from, to));
                }
            }
        }
    }
    conclude("broadcast".into(), machine_checks::broadcast(&ferry));
    conclude("collectives".into(), machine_checks::collectives(&ferry));
    conclude(
        "cudarc slices".into(),
        machine_checks::cudarc_slices(&ferry, far.0, far.1),
    );
    let topology = ferry.topology();
    let are_peers = topology.peer_access(near.0, near.1) && topology.peer_access(near.1, near.0);
    let by_ipc = (are_peers || count == 1).then_some((Transport::Ipc, near));
    let has_hung_links = ferry.engine.router.hung_probes() > 0;
    rank_checks::shut_down([ferry, everywhere, untried]);
    let unless_hung = |check: &dyn Fn() -> Verdict| match has_hung_links {
        true => Err(Error::unavailable(
            "a link that hangs is blocking hardware queues",
        )),
        false => check(),
    };
    conclude(
        "a byte that is changed on its way".into(),
        unless_hung(&|| checksum_checks::wrong_byte(settings, far)),
    );
    conclude(
        "a captured call of a group whose input has a changed byte".into(),
        unless_hung(&|| checksum_checks::bad_input(settings, far)),
    );
    for (transport, pair) in [(Transport::SharedMemory, far)].into_iter().chain(by_ipc) {
        let gpus = [pair.0, pair.1];
        for (how, is_in_a_graph) in [("queued", false), ("in graphs", true)] {
            let verdict =
                unless_hung(&|| rank_checks::collectives(settings, gpus, transport, is_in_a_graph));
            conclude(
                format!("two ranks as kernels on GPUs {gpus:?}, by {transport}: {how}"),
                verdict,
            );
        }
    }
    if count == 1 {
        for uncovered in [
            "enabling peer access, and pool access",
            "a real link's bytes and speed",
            "ordering between two GPUs",
            "a graph that spans two GPUs",
            "a collective of several members",
            "NCCL's transports",
        ] {
            let reason = "it needs two GPUs; every route ran with both ends on one";
            conclude(uncovered.into(), Err(Error::unavailable(reason)));
        }
    }
    Ok(())
}
