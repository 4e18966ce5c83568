//! `gpuferry collective`.

pub mod support;

use support::*;

#[test]
fn each_operation_verifies_and_has_one_digest_on_every_machine() {
    for (operation, bus_factor) in [
        ("all-gather", 0.75),
        ("all-to-all", 0.75),
        ("reduce-scatter", 0.75),
        ("all-reduce", 1.5),
    ] {
        let mut digests = Vec::new();
        for (machine, route) in [
            ("dual-socket-8x3090", "staged"),
            ("4xa100-mesh --replay", "direct"),
        ] {
            let json = report(&format!(
                "collective {operation} --machine {machine} --gpus 0,1,2,3 --size 100002 --type bf16"
            ));
            assert!(
                json["verified"] == true && json["identical"] == true && json["hazards"] == 0,
                "{json}"
            );
            assert_eq!(json["routes"], serde_json::json!([route]));
            let (seconds, algbw) = (number(&json["seconds"]), number(&json["algbw"]));
            assert!((algbw * seconds * 1e9 / 100_002.0 - 1.0).abs() < 1e-6);
            assert!((number(&json["busbw"]) / algbw - bus_factor).abs() < 1e-9);
            assert!((1e-7..seconds).contains(&number(&json["bound_seconds"])));
            digests.push(json["digest"].clone());
        }
        assert_eq!(digests[0], digests[1]);
    }
}

#[test]
fn a_sweep_is_in_nccl_tests_columns_and_can_be_traced() {
    let folder = Folder::default();
    let line = "collective all-reduce --machine 2x3090-nvlink --size 0,4KiB,1MiB --op max --in-place --trace t.json";
    let (said, _) = folder.outputs(line, 0);
    let words = |start: &str| -> Vec<&str> {
        said.lines()
            .find(|line| line.starts_with(start))
            .unwrap()
            .split_whitespace()
            .collect()
    };
    assert_eq!(
        words("size")[2..7],
        ["count", "type", "redop", "root", "time"]
    );
    assert_eq!(words("4096")[..5], ["4096", "1024", "f32", "max", "-1"]);
    assert!(
        said.contains("Every bit verified") && folder.read("t.json").contains("inputs reduced")
    );
}

#[test]
fn bad_arguments_and_bad_links_are_failures() {
    for (arguments, status, words) in [
        ("--gpus 0,0", 2, "twice"),
        ("--gpus none", 2, "from 1 to 16"),
        ("--size 7", 2, "multiple of 4"),
        ("--type f64", 2, "bf16"),
        ("--size 4KiB --route relay", 1, "no route"),
        ("--size 1TiB", 1, "no room"),
        (
            "--size 4KiB --route direct --fault garble:direct",
            1,
            "wrong bytes",
        ),
    ] {
        let (_, complaint) = outputs(
            &format!("collective all-gather --machine 2x3090-nvlink {arguments}"),
            status,
        );
        assert!(complaint.contains(words), "{arguments}: {complaint}");
    }
}
