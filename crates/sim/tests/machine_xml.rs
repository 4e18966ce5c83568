//! Reading NCCL's topology XML.

use gpuferry_sim::raw::{Level, Pcie};
use gpuferry_sim::{Hints, Machine};

const DUMP: &str = include_str!("fixtures/nested-switches.xml");

fn read(text: &str) -> Machine {
    Machine::parse(text, &Hints::default()).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

fn assumes(machine: &Machine, words: &str) -> bool {
    machine
        .assumptions()
        .iter()
        .any(|sentence| sentence.contains(words))
}

/// A GPU below switches, with its `<pci>` element at this depth.
fn nested(depth: usize) -> String {
    let (open, close) = (
        "<pci a=\"/>\">".repeat(depth - 3),
        "</pci>".repeat(depth - 3),
    );
    format!("<system><cpu>{open}<pci busid=\"0:1:0.0\" class=\"0x030200\"/>{close}</cpu></system>")
}

#[test]
fn a_dump_gives_its_tree_in_the_order_of_its_devices() {
    let machine = read(DUMP);
    let wiring = machine.wiring();
    assert_eq!(
        wiring
            .gpus
            .iter()
            .map(|gpu| gpu.smi_index)
            .collect::<Vec<_>>(),
        [0, 1, 2, 5]
    );
    assert_eq!(
        [1, 2, 3].map(|b| wiring.level(0, b)),
        [Level::Pix, Level::Pxb, Level::Sys]
    );
    assert_eq!(wiring.nvlinks, [((0, 1), 4)].into());
    assert_eq!(
        wiring.switches[1].uplink,
        Pcie {
            generation: 4,
            width: 8
        }
    );
    assert_eq!(wiring.gpus[0].cpus, [0, 1, 2, 3, 12, 13, 14, 15]);
    let last = &wiring.gpus[3];
    assert_eq!((last.model.key, last.numa_node), ("a6000", Some(1)));
    assert_eq!(
        last.pcie,
        Pcie {
            generation: 3,
            width: 8
        }
    );
    assert_eq!(last.pci.to_string(), "0000:c1:00.0");
    assert_eq!(wiring.cpu_count, 40);
    assert!(!assumes(&machine, "--gpu") && !assumes(&machine, "--pcie"));
}

#[test]
fn what_surrounds_the_xml_does_not_matter() {
    let pastes = [
        format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<!DOCTYPE system>\n{DUMP}"),
        format!("Here's my file, where a < b:\n```xml\n{DUMP}```\nThanks"),
        format!("<!-- <system version=\"1\"></system> -->\n{DUMP}"),
        DUMP.lines().map(|line| format!("> {line}\r\n")).collect(),
        DUMP.replace(' ', "\u{a0}"),
    ];
    for paste in pastes {
        assert_eq!(read(&paste), read(DUMP), "{paste}");
    }
}

#[test]
fn links_to_nvswitches_add_up() {
    let to_switches = r#"<nvlink target="0000:07:00.0" count="1" tclass="0x068000"/>
        <nvlink target="0000:08:00.0" count="2" tclass="0x068000"/></gpu>"#;
    let machine = read(
        &DUMP
            .replace("count=\"4\"", "count=\"0\"")
            .replace("</gpu>", to_switches),
    );
    assert!(machine.wiring().nvlinks.is_empty());
    assert_eq!(machine.wiring().nvlinks_between(0, 1), 3);
}

#[test]
fn what_the_file_leaves_open_is_guessed_and_said() {
    let unknown_id = read(&DUMP.replace("0x2230", "0x7777"));
    assert_eq!(unknown_id.wiring().gpus[0].model.compute_capability, (8, 6));
    assert!(assumes(&unknown_id, "--gpu"));

    let hint_file = read(&nested(4));
    assert_eq!(
        (
            hint_file.wiring().gpus.len(),
            hint_file.wiring().switches.len()
        ),
        (1, 1)
    );
    for words in ["no <gpu>", "--gpu", "--pcie", "16 lanes"] {
        assert!(assumes(&hint_file, words), "{words}");
    }

    let with_matrix = read(&format!(
        "{}{DUMP}",
        include_str!("fixtures/bridged-pair.txt")
    ));
    assert_eq!(with_matrix.wiring(), read(DUMP).wiring());
    assert!(assumes(&with_matrix, "the matrix beside it"));

    let lost_targets = read(&DUMP.replace("target=\"0000", "target=\"0009"));
    assert!(lost_targets.wiring().nvlinks.is_empty() && assumes(&lost_targets, "left out"));
}

#[test]
fn the_deepest_file_is_read() {
    assert_eq!(read(&nested(64)).wiring().switches.len(), 61);
}

#[test]
fn a_damaged_file_is_refused_with_its_line_and_cause() {
    let cases = [
        (
            DUMP.replace("</system>", ""),
            "line 28: the XML is cut short",
        ),
        (
            DUMP.replacen("</gpu>", "", 1),
            "line 14: the XML is malformed",
        ),
        (
            DUMP.replacen("count=\"4\"", "count=\"2\"", 1),
            "line 16: the XML contradicts itself",
        ),
        (
            DUMP.replace("dev=\"2\"", "dev=\"1\""),
            "line 22: this GPU has the busid or dev",
        ),
        (
            DUMP.replace("8.0 GT/s", "9.0 GT/s"),
            "line 3: link_speed is \"9.0 GT/s PCIe\"",
        ),
        (
            DUMP.replacen("width=\"8\"", "width=\"7\"", 1),
            "line 3: link_width is 7",
        ),
        (
            DUMP.replace("numaid=\"1\"", "numaid=\"99999\""),
            "line 2: numaid is \"99999\"",
        ),
        (DUMP.replace("0000f00f", "0-15"), "line 7: affinity is"),
        (
            format!("<!DOCTYPE a [<!ENTITY b \"&b;&b;\">]>{DUMP}"),
            "line 1: XML entities",
        ),
        (
            nested(65),
            "line 1: the XML is nested deeper than the limit of 64",
        ),
        (
            nested(200_000),
            "line 1: the XML is nested deeper than the limit of 64",
        ),
        (
            "<system version=\"1\"><cpu/></system>".into(),
            "line 1: the XML has no <gpu>",
        ),
        ("<graphs version=\"1\"/>".into(), "this XML has no <system>"),
    ];
    for (text, start) in cases {
        let message = Machine::parse(&text, &Hints::default())
            .expect_err(start)
            .to_string();
        assert!(message.starts_with(start), "{message}");
    }
}

/// One GPU with these attributes and children, below a bridge with these attributes.
fn one_gpu(bridge: &str, gpu: &str, children: &str) -> String {
    format!(
        r#"<system version="1"><cpu numaid="0"><pci busid="0000:02:00.0" {bridge}>
        <pci busid="0000:04:00.0" {gpu}><gpu dev="0" sm="90">{children}</gpu></pci>
        </pci></cpu></system>"#
    )
}

#[test]
fn only_a_real_bridge_limits_the_gpu_below_it() {
    let gpu = r#"device="0x26b9" link_speed="16.0 GT/s PCIe" link_width="16""#;
    for (ids, speed, width, is_real) in [
        (r#"vendor="0x1b36" device="0x000c""#, 8.0, 4, false),
        (r#"vendor="0x104c" device="0x8233""#, 2.5, 1, false),
        (r#"vendor="0x15ad" device="0x07a0""#, 5.0, 32, false),
        (r#"vendor="0x1d0f" device="0x0200""#, 2.5, 1, false),
        ("", 2.5, 1, false),
        (r#"vendor="0x1b21" device="0x1184""#, 2.5, 1, true),
        (r#"vendor="0x1d0f" device="0x0200""#, 8.0, 8, true),
    ] {
        let bridge = format!(r#"{ids} link_speed="{speed:.1} GT/s PCIe" link_width="{width}""#);
        let machine = read(&one_gpu(&bridge, gpu, ""));
        let uplink = machine.wiring().switches[0].uplink;
        assert_eq!(
            uplink
                == Pcie {
                    generation: 4,
                    width: 16
                },
            !is_real,
            "{bridge}"
        );
        assert_eq!(
            assumes(&machine, "taken to be emulated"),
            !is_real,
            "{bridge}"
        );
    }
}

#[test]
fn a_gpus_own_link_is_not_gen1() {
    for (stated_width, width, words) in [(8, 8, "idle"), (1, 16, "virtual machine")] {
        let gpu = format!(r#"device="0x2684" link_speed="2.5 GT/s" link_width="{stated_width}""#);
        let machine = read(&one_gpu("", &gpu, ""));
        assert_eq!(
            machine.wiring().gpus[0].pcie,
            Pcie {
                generation: 4,
                width
            }
        );
        assert!(assumes(&machine, words));
    }
}

#[test]
fn a_c2c_link_is_kept_or_said_to_be_left_out() {
    for (id, key, words) in [
        ("0x2348", "gh200", "run over C2C"),
        ("0x7777", "gh200", "run over C2C"),
        ("0x2330", "h100", "<c2c> link is left out"),
    ] {
        let c2c = r#"<c2c bw="44712" count="10"/>"#;
        let machine = read(&one_gpu("", &format!("device=\"{id}\""), c2c));
        assert_eq!(machine.wiring().gpus[0].model.key, key);
        assert!(assumes(&machine, words), "{id}");
    }
}

#[test]
fn the_device_id_gives_each_gpus_model_and_memory() {
    let machine = read(&DUMP.replacen("0x2230", "0x20b0", 1));
    let cards = machine
        .wiring()
        .gpus
        .iter()
        .map(|gpu| (gpu.model.key, gpu.memory_bytes >> 30));
    assert_eq!(
        cards.skip(2).collect::<Vec<_>>(),
        [("a6000", 48), ("a100", 40)]
    );
}

#[test]
fn another_makers_gpu_is_refused_unless_one_is_given_in_its_place() {
    let text = one_gpu("", r#"vendor="0x1002" device="0x74a1""#, "");
    let message = Machine::parse(&text, &Hints::default())
        .unwrap_err()
        .to_string();
    assert!(
        message.contains("not NVIDIA's (its vendor is 0x1002)"),
        "{message}"
    );
    let replaced = Machine::parse(&text, &Hints::default().gpu("h200")).unwrap();
    assert!(assumes(&replaced, "is replaced by the h200"));
}

#[test]
fn a_hint_file_may_leave_out_every_attribute_but_the_address() {
    let machine = read(
        r#"<system version="1">
        <cpu numaid="1"><pci busid="0000:00:1e.0"/><pci busid="0000:00:05.0" class="0x020000"/></cpu>
        <cpu numaid="0"><pci busid="ffff:ff:01.0"><pci busid="0000:00:1b.0"/></pci>
        <pci busid="0000:00:06.0"/> <!-- NIC 1 --></cpu>
        </system>"#,
    );
    let found = machine
        .wiring()
        .gpus
        .iter()
        .map(|gpu| (gpu.numa_node, gpu.switch));
    assert_eq!(
        found.collect::<Vec<_>>(),
        [(Some(0), Some(0)), (Some(1), None)]
    );
    assert!(assumes(&machine, "No element is marked as a GPU"));
}

#[test]
fn of_several_hosts_the_first_is_read_and_that_is_said() {
    let cpus = &DUMP[DUMP.find("<cpu").unwrap()..DUMP.find("</system>").unwrap()];
    let host = |hash: &str| cpus.replace("<cpu ", &format!("<cpu host_hash=\"{hash}\" "));
    let machine = read(&format!(
        "<system>{}{}{}</system>",
        host("0xa"),
        host("0xb"),
        host("0xc")
    ));
    assert_eq!(machine.wiring(), read(DUMP).wiring());
    assert!(assumes(&machine, "holds 3 hosts"));
    let unmarked = Machine::parse(&format!("<system>{cpus}{cpus}</system>"), &Hints::default());
    assert!(unmarked.unwrap_err().to_string().contains("several hosts"));
}
