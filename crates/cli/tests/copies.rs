//! `gpuferry plan` and `gpuferry copy`. Every speed here is on the simulator's clock.

pub mod support;

use serde_json::{Value, json};
use support::{items, number, report, text};

const EIGHT: &str = "--machine dual-socket-8x3090";

#[track_caller]
fn sound_copy(arguments: &str) -> Value {
    let copied = report(&format!("copy {arguments}"));
    assert_eq!(
        json!([copied["verified"], copied["hazards"]]),
        json!([true, 0]),
        "{arguments}"
    );
    copied
}

fn why_not<'a>(plan: &'a Value, route: &str) -> &'a str {
    text(
        &items(&plan["rejected"])
            .iter()
            .find(|other| other["route"] == route)
            .unwrap()["reason"],
    )
}

#[test]
fn plan_explains_its_choice() {
    let plan = report(&format!("plan 7 0 --size 1.5GB {EIGHT}"));
    assert_eq!(
        json!([plan["route"], plan["bytes"]]),
        json!(["staged", 1_500_000_000])
    );
    assert!(number(&plan["predicted_gbs"]) > 0.0);
    assert!(why_not(&plan, "direct").contains("peer access"));
}

#[test]
fn other_gpus_carry_traffic_only_when_allowed() {
    let speeds = ["", "--via 2", "--via all"].map(|via| {
        let plan = report(&format!("plan 0 1 --size 1GiB --machine 4xa100-mesh {via}"));
        assert_eq!(
            plan["route"],
            if via.is_empty() {
                "direct"
            } else {
                "multipath"
            }
        );
        number(&plan["predicted_gbs"])
    });
    assert!(speeds.is_sorted_by(|a, b| a < b), "{speeds:?}");
}

#[test]
fn copy_reports_what_it_used() {
    let copied = sound_copy(&format!("7 0 --size 4MiB {EIGHT}"));
    assert_eq!(
        json!([copied["route"], copied["bytes"], copied["contexts"]]),
        json!(["staged", 4 << 20, [0, 7]])
    );
    assert!((1.0..=f64::from(64 << 20)).contains(&number(&copied["pinned_bytes"])));
    assert!(why_not(&copied, "direct").contains("peer access"));
}

#[test]
fn every_route_can_be_forced() {
    for route in ["direct", "staged", "nccl", "relay", "multipath"] {
        let line = format!("0 1 --size 4MiB --machine 4xa100-mesh --via all --route {route}");
        assert_eq!(sound_copy(&line)["route"], route);
    }
    for (ends, route) in [("0 1", "driver"), ("3 3", "local")] {
        assert_eq!(
            sound_copy(&format!("{ends} --size 4097 {EIGHT} --route {route}"))["route"],
            route
        );
    }
}

#[test]
fn the_speed_counts_every_direction_and_destination() {
    for (shape, copies) in [
        ("host 0", 1.0),
        ("0 host", 1.0),
        ("pageable 0", 1.0),
        ("0 pageable", 1.0),
        ("0 7 --blocks 64", 1.0),
        ("host 7 --blocks 64", 1.0),
        ("0 7 --both-ways", 2.0),
        ("0 1,4,5", 3.0),
        ("0 all", 7.0),
        ("host all", 8.0),
    ] {
        let copied = sound_copy(&format!("{shape} --size 256KiB {EIGHT}"));
        let moved = number(&copied["gbs"]) * 1e9 * number(&copied["seconds"]);
        assert_eq!(copied["bytes"], 256 << 10);
        assert_eq!(moved.round(), copies * f64::from(256 << 10), "{shape}");
    }
    assert_eq!(sound_copy(&format!("0 1 --size 0 {EIGHT}"))["gbs"], 0.0);
}

#[test]
fn a_broken_peer_link_is_gone_round_in_its_own_direction() {
    let line = "0 1 --size 1MiB --machine 2x3090-nvlink --fault";
    for (action, symptom) in [
        ("drop", "wrong bytes"),
        ("garble", "wrong bytes"),
        ("hang", "timed out"),
    ] {
        let copied = sound_copy(&format!("{line} {action}:direct:0-1"));
        assert_eq!(copied["route"], "staged");
        assert!(why_not(&copied, "direct").contains(symptom), "{copied}");
        assert_eq!(
            sound_copy(&format!("{line} {action}:direct:1-0"))["route"],
            "direct"
        );
    }
}

#[test]
fn a_copy_makes_do_with_little() {
    let faults = "--fault limit:pinned=4MiB --fault missing:nccl --fault missing:nvml";
    let copied = sound_copy(&format!("7 0 --size 16MiB {EIGHT} {faults}"));
    assert!(
        number(&copied["pinned_bytes"]) <= f64::from(4 << 20),
        "{copied}"
    );
}

#[test]
fn plan_prints_its_program() {
    let plan = report(&format!("plan 7 0 --size 8MiB --steps {EIGHT}"));
    let steps: Vec<&str> = items(&plan["steps"])
        .iter()
        .map(text)
        .map(str::trim)
        .collect();
    let count = |start: &str| steps.iter().filter(|step| step.starts_with(start)).count();
    assert_eq!(
        [
            count("stream"),
            count("move"),
            count("record"),
            count("yield")
        ],
        [2, 2, 2, 2],
        "{steps:?}"
    );
    assert_eq!(plan["priority"], "bulk");
    assert_eq!(report(&format!("plan 7 0 {EIGHT}"))["steps"], Value::Null);
}

#[test]
fn a_copy_behind_a_transfer_takes_under_a_millisecond() {
    for ends in ["7 0", "pageable 7", "7 host"] {
        let alone = sound_copy(&format!("{ends} --size 64KiB {EIGHT}"));
        let behind = sound_copy(&format!("{ends} --size 64KiB --behind 256MiB {EIGHT}"));
        let seconds = number(&behind["seconds"]);
        assert!(
            number(&alone["seconds"]) < seconds && seconds < 1e-3,
            "{ends}: {seconds}"
        );
        assert!(number(&behind["behind_gbs"]) > 24.0 && alone["behind_gbs"].is_null());
        assert!((2.0..=8.0).contains(&number(&behind["streams"])));
        assert!(number(&alone["driver_calls"]) > 0.0);
        assert!(number(&alone["queuing_seconds"]) <= number(&alone["seconds"]));
    }
}

#[test]
fn a_slow_link_is_gone_round_with_a_warning() {
    let copied =
        sound_copy("0 2 --size 16MiB --machine dual-socket-4x6000ada --fault rate:direct=0.5");
    assert_eq!(copied["route"], "staged");
    assert!(text(&items(&copied["warnings"])[0]).contains("0.50 GB/s"));
}

#[test]
fn batches_rows_and_replays_verify_on_every_route() {
    for (ends, routes) in [
        (
            "0 1 --machine 4xa100-mesh --via all",
            &["driver", "direct", "staged", "nccl", "relay", "multipath"][..],
        ),
        ("0 0 --machine 1xh100", &["local"]),
        ("host 7 --machine dual-socket-8x3090", &["auto"]),
        ("7 pageable --machine dual-socket-8x3090", &["auto"]),
    ] {
        for route in routes {
            for shape in [
                "--buffers 9 --blocks 3",
                "--rows 301",
                "--buffers 5 --replay",
            ] {
                let copied = sound_copy(&format!("{ends} --route {route} --size 1MiB {shape}"));
                if shape.ends_with("--replay") {
                    assert_eq!(
                        copied["graph"],
                        *route != "nccl" && !ends.contains("pageable")
                    );
                }
            }
        }
    }
}

#[test]
fn plan_says_how_rows_and_replays_go() {
    let plan = report(&format!("plan 7 0 --rows 4096 --replay {EIGHT}"));
    assert!(text(&plan["reason"]).contains("with 2D copies, in a graph"));
    assert!(why_not(&plan, "nccl").contains("graph"));
}

#[test]
fn a_copy_between_processes_verifies_on_every_preset_with_or_without_nccl() {
    for preset in gpuferry::sim::Machine::presets() {
        let (ends, transport) = match preset {
            "1xh100" => ("0 0", "ipc"),
            "dual-socket-8x3090" | "dual-socket-8x5090" => ("7 0", "shared-memory"),
            _ => ("1 0", "ipc"),
        };
        for fault in ["", "--fault missing:nccl"] {
            let copied = sound_copy(&format!(
                "{ends} --processes --size 1000001 --machine {preset} {fault}"
            ));
            assert_eq!(copied["transport"], transport, "{preset} {fault}");
            assert!(number(&copied["gbs"]) > 1.0, "{copied}");
        }
    }
}

#[test]
fn processes_take_the_route_that_is_forced_or_is_left() {
    let line = "0 1 --processes --size 1MiB --machine 2x3090-nvlink";
    for (flags, route, transport) in [
        ("--route staged", "staged", "shared-memory"),
        ("--route nccl", "nccl", "nccl"),
        ("--fault drop:direct", "staged", "shared-memory"),
    ] {
        let copied = sound_copy(&format!("{line} {flags}"));
        assert_eq!(
            json!([copied["route"], copied["transport"]]),
            json!([route, transport])
        );
        assert_eq!(copied["seconds"].is_null(), route == "nccl");
    }
    for (flags, status, said) in [
        ("--route relay", 2, "no relay route"),
        ("--replay", 2, "--processes"),
        ("--route nccl --fault missing:nccl", 1, "NCCL is missing"),
    ] {
        let (_, errors) = support::outputs(&format!("copy {line} {flags}"), status);
        assert!(errors.contains(said), "{errors}");
    }
}

#[test]
fn processes_copy_both_ways_at_once() {
    let line = "0 1 --processes --size 8MiB --machine 2x3090-nvlink";
    let one_way = sound_copy(line);
    let both = sound_copy(&format!("{line} --both-ways"));
    let gain = number(&both["gbs"]) / number(&one_way["gbs"]);
    assert!((1.5..=2.0).contains(&gain), "{one_way} {both}");
    assert!(number(&both["seconds"]) >= number(&one_way["seconds"]));

    // Only what GPU 0 receives is wrong, and only once the probes have passed.
    let fault = "--both-ways --fault garble:direct:1-0@after=8";
    let line = format!("copy 0 1 --processes --size 32MiB --machine 2x3090-nvlink {fault}");
    let failure = |line: &str| support::finish_with_json(&mut support::command(line), 1);
    let (caught, garbled) = (
        failure(&line),
        failure(&format!("GPUFERRY_VERIFY=0 {line}")),
    );
    assert!(
        caught["error"].to_string().contains("rank 1 to rank 0"),
        "{caught}"
    );
    assert_eq!(
        [&garbled["verified"], &garbled["checked"], &both["checked"]],
        [false, false, true],
        "{garbled}"
    );
}

#[test]
fn json_says_whether_checksums_were_compared() {
    for (line, is_checked) in [
        ("copy 0 1", true),
        ("copy 0 0", false),
        ("GPUFERRY_VERIFY=1 copy 0 0", true),
        ("GPUFERRY_VERIFY=0 copy 0 1", false),
        ("collective all-reduce", true),
        ("collective all-reduce --processes", true),
        ("GPUFERRY_VERIFY=0 collective all-reduce", false),
    ] {
        let report = support::report(&format!("{line} --size 4KiB --machine 2x3090-nvlink"));
        assert_eq!(report["checked"], is_checked, "{line}");
    }
}
