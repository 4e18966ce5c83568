//! `gpuferry bench`, `gpuferry tune` and profiles. Every speed here is on the simulator's clock.

pub mod support;

use std::collections::BTreeSet;

use support::{Folder, items, number, report, text};

#[test]
fn bench_has_a_row_for_each_route_and_size() {
    let bench = report("bench 0 1 --machine 2x3090-nvlink --only one-way --sizes 1MiB,4KiB,4KiB");
    let rows = items(&bench["rows"]);
    for route in [
        "direct",
        "driver",
        "staged",
        "nccl",
        "auto",
        "raw",
        "download-upload",
    ] {
        let own: Vec<_> = rows.iter().filter(|row| row["route"] == route).collect();
        assert_eq!(
            own.iter().map(|row| &row["bytes"]).collect::<Vec<_>>(),
            [4096, 1 << 20],
            "{route}"
        );
        assert!(number(&own[0]["gbs"]) < number(&own[1]["gbs"]), "{route}");
    }
    assert!(
        rows.iter()
            .all(|row| row["src"] == 0 && row["dst"] == 1 && row["verified"] == true)
    );
    assert!(
        items(&bench["skipped"])
            .iter()
            .any(|skipped| skipped["route"] == "relay")
    );
}

#[test]
fn bench_covers_the_work_that_the_machine_can_do() {
    let alone = [
        "blocks",
        "both-ways",
        "buffers",
        "checksum",
        "host",
        "latency",
        "narrow-rows",
        "one-way",
        "reduce",
        "replay",
        "wide-rows",
    ];
    for (machine, more) in [
        ("1xh100", &[][..]),
        ("cloud-4xl4", &["all-pairs", "broadcast"]),
    ] {
        let bench = report(&format!("bench --machine {machine} --sizes 64KiB"));
        let works: BTreeSet<&str> = items(&bench["rows"])
            .iter()
            .map(|row| text(&row["work"]))
            .collect();
        assert_eq!(works, alone.iter().chain(more).copied().collect());
        let sums = items(&bench["all_reduce"]);
        let forms = Vec::from_iter(sums.iter().map(|row| text(&row["form"])));
        assert_eq!(
            forms,
            ["one-thread", "queued", "graph"][usize::from(more.is_empty())..]
        );
        assert!(
            sums.iter()
                .all(|row| row["verified"] == true && row["by_kernels"] == true)
        );
    }
}

#[test]
fn a_profile_steers_plans_off_a_slow_link_and_is_refused_when_stale_or_damaged() {
    let (folder, slow) = (
        Folder::default(),
        "--machine dual-socket-4x6000ada --fault rate:direct=9.9",
    );
    assert_eq!(
        folder.report(&format!("tune {slow} --gpus 0,1 --save p.json"))["saved"],
        "p.json"
    );
    assert_eq!(
        folder.report(&format!("plan 0 1 --size 16MiB {slow}"))["route"],
        "direct"
    );
    for command in ["plan", "copy"] {
        let line = format!("{command} 0 1 --size 16MiB {slow} --profile p.json");
        assert_eq!(folder.report(&line)["route"], "staged");
    }

    let (_, errors) = folder.outputs("plan 0 1 --machine 2x3090-nvlink --profile p.json", 2);
    assert!(errors.contains("tune"), "{errors}");
    let profile = folder.read("p.json");
    for damaged in [&profile[..profile.len() / 2], "", "{}"] {
        folder.write("p.json", damaged);
        let (_, errors) = folder.outputs(&format!("plan 0 1 {slow} --profile p.json"), 2);
        assert!(
            errors.contains("profile") && errors.contains("tune"),
            "{errors}"
        );
    }
}
