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
        ("broadcast", 1.0),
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
fn each_type_and_reduction_has_a_result_of_its_own() {
    let mut digests = std::collections::BTreeSet::new();
    for element in ["f64", "i8", "u8", "i32", "u32", "i64", "u64"] {
        let line =
            format!("collective all-reduce --machine 2x3090-nvlink --size 1000 --type {element}");
        let json = report(&format!("{line} --op avg"));
        assert!(
            json["verified"] == true && digests.insert(json["digest"].to_string()),
            "{element}: {json}"
        );
    }
    for op in ["sum", "avg", "prod"] {
        let json = report(&format!(
            "collective all-reduce --machine 2x3090-nvlink --size 1000 --op {op}"
        ));
        assert!(
            json["verified"] == true && digests.insert(json["digest"].to_string()),
            "{op}: {json}"
        );
    }
}

#[test]
fn a_broadcast_gives_every_member_the_first_ones_array() {
    let line = "collective broadcast --machine 4xa100-mesh --type u8 --size 0,1001";
    let alone = report(&format!("{line} --gpus 1"));
    for flags in [
        "--gpus 1 --in-place --replay",
        "--gpus 3,1,2 --in-place --processes --steps",
        "--gpus 3,1,2 --in-place --replay",
    ] {
        let json = report(&format!("{line} {flags}"));
        assert!(
            json["verified"] == true && json["identical"] == true && json["hazards"] == 0,
            "{json}"
        );
        assert_eq!(json["digest"], alone["digest"]);
    }
    let (said, _) = outputs(line, 0);
    let row = said.lines().find(|line| line.starts_with("1001")).unwrap();
    assert!(
        row.split_whitespace()
            .take(5)
            .eq(["1001", "1001", "u8", "none", "0"]),
        "{row}"
    );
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
        ("--type i16", 2, "bf16"),
        ("--type u64 --size 12", 2, "multiple of 8"),
        ("--size 4KiB --route relay", 1, "no route"),
        ("--size 1TiB", 1, "no room"),
        ("--iterations 0", 2, "--iterations"),
        ("--processes --cpu-threads 2", 2, "--cpu-threads"),
        ("--processes --gpus none", 2, "from 1 to 16"),
        ("--processes --size 7", 2, "multiple of 4"),
        ("--processes --route relay", 2, "no relay route"),
        ("--processes --route nccl", 2, "not simulated"),
        ("--processes --size 1TiB", 1, "no room"),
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

#[test]
fn ranks_give_the_bits_that_one_process_gives() {
    for (operation, flags, route) in [
        ("all-gather", "--in-place", "direct"),
        ("all-to-all", "--route staged", "staged"),
        (
            "reduce-scatter",
            "--op min --replay --iterations 2",
            "direct",
        ),
        ("all-reduce", "--in-place --iterations 3", "direct"),
        ("broadcast", "--steps", "direct"),
    ] {
        let line = format!(
            "collective {operation} --machine 4xa100-mesh --gpus 2,0,3 --size 0,100002 --type bf16"
        );
        let line = format!("{line} {flags}");
        let (alone, ranks) = (report(&line), report(&format!("{line} --processes")));
        assert!(
            ranks["verified"] == true && ranks["identical"] == true && ranks["hazards"] == 0,
            "{ranks}"
        );
        assert_eq!(ranks["digest"], alone["digest"], "{line}");
        assert_eq!(ranks["routes"], serde_json::json!([route]));
        assert_eq!(ranks["contexts"], serde_json::json!([0, 2, 3]));
        assert!(number(&ranks["seconds"]) > number(&ranks["bound_seconds"]));
        assert!(number(&ranks["driver_calls"]) <= 6.0, "{ranks}");
        if flags.contains("--replay") {
            assert!(alone["graph"] == true && ranks["graph"] == true);
        }
    }
}

#[test]
fn iterations_give_the_figures_of_one_call() {
    for flags in ["", "--replay", "--processes"] {
        let line = format!(
            "collective all-reduce --machine 2x3090-nvlink --route staged --size 1MiB {flags}"
        );
        let (one, many) = (report(&line), report(&format!("{line} --iterations 8")));
        let ratio = |key: &str| number(&many[key]) / number(&one[key]);
        assert!((0.7..1.2).contains(&ratio("seconds")), "{one} {many}");
        assert!(
            many["hazards"] == 0 && many["digest"] == one["digest"],
            "{many}"
        );
        if flags == "--replay" {
            // One launch serves all eight, which pass through the same rings.
            assert!(ratio("driver_calls") < 0.5, "{one} {many}");
            assert_eq!(many["pinned_bytes"], one["pinned_bytes"]);
        } else {
            assert!((0.5..2.0).contains(&ratio("driver_calls")), "{one} {many}");
        }
    }
}

#[test]
fn a_link_that_fails_between_ranks_is_reported() {
    let line =
        "collective all-gather --machine 2x3090-nvlink --processes --size 64KiB --iterations 20";
    let failure = |disabled: &str, fault: &str| {
        let line = format!(
            "GPUFERRY_VERIFY=0 GPUFERRY_DISABLE={disabled} {line} --fault {fault}@after=16"
        );
        finish_with_json(&mut command(&line), 1)
    };
    let garbled = failure("kernels", "garble:direct:1-0");
    assert!(
        garbled["verified"] == false && garbled["identical"] == false,
        "{garbled}"
    );
    let noticed = failure("none", "garble:direct:1-0");
    assert!(text(&noticed["error"]).contains("wrong bytes"), "{noticed}");
    let hung = failure("kernels", "hang:direct:0-1");
    assert!(text(&hung["error"]).contains("30"), "{hung}");
}

#[test]
fn ranks_are_processes_on_the_real_back_end_and_each_has_a_trace() {
    let folder = Folder::default();
    let line = "collective all-to-all --gpus 3,1,0 --size 4KiB,300000 --iterations 2 --processes --trace t.json";
    let simulated = folder.report(&format!("{line} --machine 4xa100-mesh"));
    let simulated_trace = folder.read("t.json");
    let real = folder.report(&format!("standin --machine 4xa100-mesh -- gpuferry {line}"));
    assert!(
        real["verified"] == true && real["standin"] == true,
        "{real}"
    );
    assert_eq!(real["digest"], simulated["digest"]);
    assert_eq!(items(&real["sweep"]).len(), 2);
    assert!(real["driver_calls"].is_null() && number(&real["seconds"]) > 0.0);
    for trace in [simulated_trace, folder.read("t.json")] {
        assert!(
            trace.contains("Rank 2.") && trace.contains("a ring on rank 2's GPU -> rank 0"),
            "{trace}"
        );
    }
    let refused =
        "standin --machine 4xa100-mesh -- gpuferry collective all-reduce --processes --size 7";
    assert!(outputs(refused, 2).1.contains("multiple of 4"));
}

#[test]
fn a_collectives_steps_have_the_form_of_a_copys_also_between_processes() {
    let machine = "--machine dual-socket-8x3090 --size 8MiB --steps";
    let first_words = |line: &str| {
        let printed = report(&format!("{line} {machine}"));
        let lines: Vec<String> = items(&printed["steps"])
            .iter()
            .map(|line| text(line).trim().into())
            .collect();
        let words = lines
            .iter()
            .map(|line| line.split(' ').next().unwrap().to_string());
        (
            words.collect::<std::collections::BTreeSet<_>>(),
            lines.join("\n"),
        )
    };
    let (mut words, _) = first_words("plan 7 0");
    words.insert("reduce".into());
    let line = "GPUFERRY_DISABLE=kernels collective all-reduce --gpus 7,0,2";
    assert_eq!(first_words(line).0, words);
    let (among_ranks, steps) = first_words(&format!("{line} --processes"));
    assert_eq!(among_ranks, words);
    assert!(
        steps.contains("on rank 2") && steps.contains("for rank 1's counter"),
        "{steps}"
    );
    let (_, of_kernels) = first_words("collective all-reduce --gpus 7,0,2 --processes");
    assert!(of_kernels.contains("the kernel of"), "{of_kernels}");
    assert!(report(&format!("{line} --size 4KiB --machine dual-socket-8x3090"))["steps"].is_null());
}
