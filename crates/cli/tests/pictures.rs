//! The files to look at: `topo --svg`, `bench --svg` and `copy --trace`.

pub mod support;

use serde_json::Value;
use support::{Folder, items, number};

/// Every piece of text in the picture that `line` draws, given that it is well-formed.
fn labels(folder: &Folder, line: &str) -> Vec<String> {
    folder.outputs(&format!("{line} --svg p.svg"), 0);
    let svg = folder.read("p.svg");
    let picture = roxmltree::Document::parse(&svg).unwrap();
    assert!(
        !picture
            .descendants()
            .any(|node| node.has_tag_name("script"))
    );
    let texts = picture
        .descendants()
        .filter(|node| node.has_tag_name("text"));
    texts
        .map(|node| node.text().unwrap_or_default().trim().to_owned())
        .collect()
}

#[test]
fn a_machine_is_drawn_with_each_of_its_parts() {
    for (machine, parts) in [
        ("1xh100", &[("GPU 0", 1), ("Gen5 x16", 1), ("SYS", 0)][..]),
        (
            "2x3090-nvlink",
            &[
                ("NV4", 1),
                ("Host bridge", 1),
                ("Peer access: every pair", 1),
            ],
        ),
        (
            "dual-socket-8x3090",
            &[
                ("PCIe switch", 2),
                ("Gen4 x16", 10),
                ("Peer access: none", 1),
            ],
        ),
        (
            "dgx1-v100",
            &[("NV1", 8), ("NV2", 8), ("Peer access: only over NVLink", 1)],
        ),
        (
            "hgx-8xh100",
            &[
                ("NVSwitch", 1),
                ("NV18", 8),
                ("SYS", 1),
                ("CPU, NUMA node 1", 1),
            ],
        ),
        ("4xa100-mesh", &[("NVSwitch", 0), ("NV4", 6)]),
        ("cloud-4xl4", &[("CPU, NUMA node unknown", 1), ("L4", 4)]),
    ] {
        let labels = labels(&Folder::default(), &format!("topo --machine {machine}"));
        assert!(
            labels[1].starts_with(&format!("Simulated: {machine}")),
            "{labels:?}"
        );
        for &(part, count) in parts {
            let found = labels.iter().filter(|label| *label == part).count();
            assert_eq!(found, count, "{part} in {labels:?}");
        }
    }
}

#[test]
fn the_largest_machine_is_drawn_and_its_guesses_are_owned_up_to() {
    let folder =
        Folder::with_machine("[[gpu]]\nmodel = \"h100\"\ncount = 256\nnvswitch_links = 18");
    let labels = labels(&folder, "topo --machine m.toml");
    assert_eq!(
        labels
            .iter()
            .filter(|label| label.starts_with("GPU "))
            .count(),
        256
    );
    assert!(labels[1].contains("Partly assumed"), "{}", labels[1]);
}

#[test]
fn names_stay_text_and_long_ones_are_cut() {
    let markup = "</text><script>\"&amp;";
    let name = format!("{markup}\u{ffff}{}", "W".repeat(200));
    let folder = Folder::with_machine(&format!(
        "name = '{name}'\n[[gpu]]\nmodel = 'l4'\nname = '{name}'"
    ));
    for line in ["topo", "bench --sizes 4KiB --only one-way"] {
        let labels = labels(&folder, &format!("{line} --machine m.toml"));
        assert!(
            labels[1].contains(markup) && labels[1].ends_with('…'),
            "{labels:?}"
        );
    }
    assert_eq!(
        folder.report("topo --machine m.toml")["gpus"][0]["name"],
        name
    );
    folder.outputs("copy host 0 --size 4KiB --machine m.toml --trace t.json", 0);
    let trace: Value = serde_json::from_str(&folder.read("t.json")).unwrap();
    assert!(support::text(&trace["traceEvents"][0]["args"]["name"]).contains(&name));
}

#[test]
fn the_plot_names_each_line_that_it_has() {
    let line = "bench --machine dual-socket-8x3090 --only one-way --sizes 4KiB,1MiB";
    let labels = labels(&Folder::default(), line);
    let has = |name: &str| labels.iter().any(|label| label == name);
    assert!(
        ["auto", "staged", "driver", "nccl", "raw", "1 MiB"]
            .into_iter()
            .all(has),
        "{labels:?}"
    );
    assert!(!has("direct"));
}

#[test]
fn chunks_overlap_across_hops_and_never_on_one_track() {
    let folder = Folder::default();
    for copy in [
        "7 0 --machine dual-socket-8x3090",
        "7 0 --machine dual-socket-8x3090 --both-ways",
        "0 1,4 --machine dual-socket-8x3090",
        "pageable 0 --machine 1xh100",
        "0 1 --machine 4xa100-mesh --via all --route multipath",
    ] {
        folder.outputs(&format!("copy {copy} --size 16MiB --trace t.json"), 0);
        let trace: Value = serde_json::from_str(&folder.read("t.json")).unwrap();
        let events = items(&trace["traceEvents"]);
        let slices: Vec<&Value> = events.iter().filter(|event| event["ph"] == "X").collect();
        let nanoseconds = |time| (number(time) * 1e3).round();
        let mut overlaps = 0;
        for (index, a) in slices.iter().enumerate() {
            assert!(
                events
                    .iter()
                    .any(|event| event["name"] == "thread_name" && event["tid"] == a["tid"])
            );
            for b in &slices[..index] {
                let [(a_start, a_length), (b_start, b_length)] =
                    [a, b].map(|slice| (nanoseconds(&slice["ts"]), nanoseconds(&slice["dur"])));
                if a_start < b_start + b_length && b_start < a_start + a_length {
                    assert_ne!(a["tid"], b["tid"], "{copy}: {a} and {b}");
                    overlaps += 1;
                }
            }
        }
        assert!(overlaps > 0, "{copy}");
    }
}
