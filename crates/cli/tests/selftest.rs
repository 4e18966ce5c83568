//! `gpuferry selftest`, on the simulator and through the real back end on the stand-in.

pub mod support;

use gpuferry_standin::StandIn;
use serde_json::Value;
use support::{GPUFERRY, command, finish_with_json, items, text};

fn has(checks: &Value, name: &str) -> bool {
    items(checks)
        .iter()
        .any(|check| text(&check["name"]).contains(name))
}

#[track_caller]
fn assert_passes(report: &Value, source: &str, routes: &[&str]) {
    assert_eq!(report["source"], source);
    assert!(
        items(&report["failed"]).is_empty(),
        "{:#}",
        report["failed"]
    );
    assert!(
        routes.iter().all(|route| has(&report["passed"], route)),
        "{report:#}"
    );
    assert!(
        has(&report["observed"], "whether a free waits")
            || has(&report["skipped"], "whether a free waits")
    );
    assert!(
        !has(&report["passed"], "whether a free waits")
            && has(&report["observed"], "where pinned memory lands")
    );
    assert!(
        items(&report["skipped"])
            .iter()
            .all(|check| !text(&check["reason"]).is_empty())
    );
}

fn on_the_stand_in(machine: &str) -> Value {
    let standin = StandIn::new(machine);
    let mut command = standin.command(GPUFERRY);
    // With fewer, chance decides whether two ranks on one GPU meet.
    command.envs((machine == "1xh100").then_some(("CUDA_DEVICE_MAX_CONNECTIONS", "32")));
    finish_with_json(command.arg("selftest"), 0)
}

#[test]
fn it_passes_on_the_simulator() {
    let report = support::report("selftest --machine 2x3090-nvlink");
    assert_passes(
        &report,
        "simulated",
        &["direct", "staged", "nccl", "hazards"],
    );
}

#[test]
fn it_fails_on_a_link_that_corrupts() {
    let line = "selftest --machine 2x3090-nvlink --fault garble:direct:1-0";
    let report = finish_with_json(&mut command(line), 1);
    assert!(
        has(&report["passed"], "CUDA_VISIBLE_DEVICES"),
        "{:#}",
        report["failed"]
    );
    assert!(has(&report["failed"], "direct 1->0"), "{report:#}");
}

#[test]
fn with_one_gpu_it_says_what_it_could_not_cover() {
    let report = on_the_stand_in("1xh100");
    assert_passes(
        &report,
        "hardware",
        &[
            "local",
            "staged",
            "nccl",
            "processes, by shared-memory",
            "processes, by ipc",
            "[0, 0], by shared-memory: queued",
            "[0, 0], by ipc: in graphs",
        ],
    );
    assert!(!items(&report["skipped"]).is_empty());
}

#[test]
#[ignore = "slow"]
fn it_passes_on_the_stand_in_with_two_gpus() {
    let report = on_the_stand_in("2x3090-nvlink");
    assert_passes(
        &report,
        "hardware",
        &[
            "direct",
            "staged",
            "nccl",
            "two ranks",
            "by shared-memory",
            "by ipc",
        ],
    );
}
