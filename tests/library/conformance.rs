//! The conformance suite, on every preset. Each of the unusual schedules takes a third of them.

use gpuferry::Route;
use gpuferry::diagnostics::{Check, Outcome, selftest};
use gpuferry::sim::{Fault, Machine, Options, Schedule, Simulator, Target};

use crate::support::*;

fn run(preset: &str, schedule: Schedule, fault: Option<Fault>) -> Vec<Check> {
    let sim = Simulator::with_options(&machine(preset), &Options::default().schedule(schedule));
    fault.into_iter().for_each(|fault| sim.inject(fault));
    let mut checks = Vec::new();
    selftest(&small().simulator(&sim), |check| checks.push(check)).unwrap();
    assert_eq!(sim.hazards(), [], "{preset}");
    assert_holds_nothing(&sim);
    checks
}

fn passes(schedule: Schedule, presets: impl Iterator<Item = &'static str>) {
    for preset in presets {
        let checks = run(preset, schedule, None);
        // The experiments time the driver, which only an eager schedule does justice to.
        let counts =
            |check: &&Check| schedule == Schedule::Timed || !check.name.starts_with("driver rule");
        let failed: Vec<_> = checks
            .iter()
            .filter(counts)
            .filter(|check| check.outcome == Outcome::Failed)
            .collect();
        assert!(failed.is_empty(), "{preset}: {failed:#?}");
        assert!(
            checks
                .iter()
                .filter(|check| check.outcome == Outcome::Passed)
                .count()
                > 50,
            "{preset}"
        );
    }
}

#[test]
#[ignore = "slow"]
fn with_work_run_early() {
    passes(Schedule::Timed, Machine::presets());
}

#[test]
#[ignore = "slow"]
fn with_work_run_late() {
    passes(Schedule::Late, Machine::presets().step_by(3));
}

#[test]
fn with_random_delays() {
    passes(Schedule::Seeded(11), Machine::presets().skip(1).step_by(3));
}

#[test]
#[ignore = "slow"]
fn with_one_hardware_queue() {
    passes(
        Schedule::SingleQueue,
        Machine::presets().skip(2).step_by(3).chain([GEFORCE]),
    );
}

#[test]
fn one_gpu_covers_every_route_and_says_what_it_cannot() {
    let checks = run("1xh100", Schedule::Timed, None);
    for route in Route::ALL {
        assert!(
            checks
                .iter()
                .any(|check| check.name == format!("{route} 0->0: sizes")
                    && check.outcome == Outcome::Passed),
            "{route}"
        );
    }
    assert!(
        checks
            .iter()
            .any(|check| check.outcome == Outcome::Skipped && check.reason.contains("two GPUs"))
    );
}

#[test]
fn the_suite_fails_on_a_link_that_goes_bad_after_its_probe() {
    let checks = run(
        NVLINK,
        Schedule::Timed,
        Some(Fault::garble(Target::Direct).after(2)),
    );
    let outcome = |name: &str| {
        checks
            .iter()
            .find(|check| check.name == name)
            .unwrap()
            .outcome
    };
    assert_eq!(outcome("direct 1->0: probe"), Outcome::Passed);
    assert_eq!(outcome("direct 1->0: sizes"), Outcome::Failed);
    assert_eq!(outcome("staged 1->0: sizes"), Outcome::Passed);
}
