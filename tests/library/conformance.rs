//! The conformance suite, on every preset and under every schedule.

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

fn passes_everywhere(schedule: Schedule) {
    for preset in Machine::presets() {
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
fn with_work_run_early() {
    passes_everywhere(Schedule::Timed);
}

#[test]
fn with_work_run_late() {
    passes_everywhere(Schedule::Late);
}

#[test]
fn with_random_delays() {
    passes_everywhere(Schedule::Seeded(11));
}

#[test]
fn with_one_hardware_queue() {
    passes_everywhere(Schedule::SingleQueue);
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
