//! Reading and writing machine files.

use gpuferry_sim::raw::{Gpu, Level, Model, PciAddress, Pcie, Switch, Wiring};
use gpuferry_sim::{Hints, Machine};

const VERSION_1: &str = include_str!("fixtures/version-1.toml");
const VERSION_2: &str = include_str!("fixtures/version-2.toml");

fn read(text: &str) -> Machine {
    Machine::parse(text, &Hints::default()).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

#[test]
fn a_version_1_file_opens_whole() {
    let card = |index, key| Gpu::new("every key", index, Model::by_key(key).unwrap());
    let a100 = |index| Gpu {
        numa_node: Some(1),
        cpus: vec![0, 1, 2, 3, 24],
        domain: 1,
        switch: Some(1),
        nvswitch_links: 6,
        ..card(index, "a100")
    };
    let slice = Gpu {
        name: "NVIDIA H100 PCIe MIG 1g.10gb".into(),
        compute_capability: (9, 1),
        memory_bytes: 9984 << 20,
        uuid: "00112233-4455-6677-8899-aabbccddeeff".parse().unwrap(),
        pci: PciAddress {
            domain: 2,
            bus: 0xc1,
            device: 31,
            function: 7,
        },
        smi_index: 7,
        mig: true,
        domain: 3,
        host_bridge: 9,
        pcie: Pcie {
            generation: 2,
            width: 4,
        },
        ..card(2, "h100")
    };
    let expected = Wiring {
        host: Default::default(),
        name: "every key".into(),
        gpus: vec![a100(0), a100(1), slice],
        switches: vec![
            Switch {
                parent: None,
                uplink: Pcie {
                    generation: 4,
                    width: 16,
                },
            },
            Switch {
                parent: Some(0),
                uplink: Pcie {
                    generation: 3,
                    width: 8,
                },
            },
        ],
        nvlinks: [((0, 1), 2)].into(),
        peer_access: [(0, 1), (1, 0), (2, 0)].into(),
        reported_levels: [((1, 2), Level::Phb)].into(),
        cpu_count: 48,
        iommu: true,
    };
    assert_eq!(read(VERSION_1), Machine::from_wiring(expected));
    assert_eq!(
        read(&format!("Mine:\r\n```toml\r\n{VERSION_1}```\r\nThanks")),
        read(VERSION_1)
    );
}

#[test]
fn three_keys_make_a_machine_and_the_rest_is_said() {
    let machine = read("format_version = 1\n[[gpu]]\nmodel = \"L40S\"\ncount = 4");
    let wiring = machine.wiring();
    assert_eq!(
        (
            wiring.gpus.len(),
            wiring.peer_access.len(),
            wiring.cpu_count
        ),
        (4, 12, 32)
    );
    assert_eq!(wiring.level(0, 3), Level::Node);
    let said = machine.assumptions().join(" ");
    assert!(
        ["--pcie", "--p2p", "cpu_count"]
            .iter()
            .all(|words| said.contains(words)),
        "{said}"
    );
}

#[test]
fn presets_read_back_the_same() {
    for name in Machine::presets() {
        let preset = Machine::preset(name).unwrap();
        assert_eq!(read(&preset.to_toml()), preset);
    }
}

#[test]
fn the_documented_examples_are_machines() {
    let page = include_str!("../../../docs/machines.md");
    let examples = page
        .split("```toml\n")
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap());
    let gpus: Vec<usize> = examples
        .map(|text| read(text).wiring().gpus.len())
        .collect();
    assert_eq!(gpus, [4, 6, 2]);
    for model in Model::all() {
        assert!(page.contains(&format!("`{}`", model.key)), "{}", model.key);
    }
}

#[test]
fn a_wrong_file_is_refused_with_its_line_and_cause() {
    let edits = [
        (
            "format_version = 1",
            "",
            "the machine file has no format_version",
        ),
        (
            "format_version = 1",
            "format_version = 3\nnew = 1",
            "line 2: format_version is 3",
        ),
        ("iommu", "iomu", "line 5: unknown field `iomu`"),
        ("numa_node", "numa", "line 21: unknown field `numa`"),
        ("every key\"", "\\u001b[2J\"", "line 3: name is"),
        (
            "cpu_count = 48",
            "cpu_count = 24",
            "line 4: cpu_count is 24, but a GPU lists core 24",
        ),
        (
            "cpu_count = 48",
            "cpu_count = 4000000000",
            "line 4: cpu_count is 4000000000",
        ),
        (
            "[2, 0]",
            "[3, 0]",
            "line 6: a GPU's number is 3; give 0 to 2",
        ),
        (
            "[2, 0]",
            "[2, 0, 1]",
            "line 6: peer_access holds a list that is not a pair",
        ),
        (
            "parent = \"root\"",
            "parent = \"rot\"",
            "line 8: there is no switch called \"rot\"",
        ),
        (
            "parent = \"root\"",
            "parent = \"leaf\"",
            "line 8: the parents of switch \"leaf\" form a cycle",
        ),
        ("width = 8", "width = 7", "line 8: width is 7"),
        (
            "\"a100\"",
            "\"a101\"",
            "line 18: there is no GPU model \"a101\"; the models are",
        ),
        ("count = 2", "count = 0", "line 18: count is 0"),
        (
            "count = 2",
            "count = 256",
            "line 27: there are more GPUs than the limit of 256",
        ),
        ("0-3,24", "0-3,2", "line 18: \"0-3,2\" lists core 2 twice"),
        (
            "mig = true",
            "mig = true\ncount = 2",
            "line 27: GPUs 2 and 3 have the same uuid",
        ),
        (
            "smi_index = 7",
            "smi_index = 1",
            "line 27: GPUs 1 and 2 have the same pci or smi_index",
        ),
        (
            "mig = true",
            "switch = \"root\"",
            "line 27: GPUs 0 and 2 are under one switch",
        ),
        (
            "count = 2",
            "host_bridge = 9",
            "line 27: GPUs 0 and 1 have one host_bridge",
        ),
        ("9984MiB", "80", "line 27: memory is \"80\""),
        (
            "gpus = [0, 1]",
            "gpus = [1, 1]",
            "line 41: GPU 1 is paired with itself",
        ),
        ("links = 2", "links = 900", "line 41: links is 900"),
        ("\"PHB\"", "\"NV4\"", "line 45: level is \"NV4\""),
    ];
    for (from, to, start) in edits {
        let text = VERSION_1.replace(from, to);
        let message = Machine::parse(&text, &Hints::default())
            .expect_err(start)
            .to_string();
        assert!(message.starts_with(start), "{message}");
    }
    let copied = Machine::parse(&VERSION_1.replace(" =", "\u{a0}="), &Hints::default());
    assert!(
        copied
            .unwrap_err()
            .to_string()
            .contains("non-breaking spaces")
    );
    let empty = Machine::parse("format_version = 1", &Hints::default()).unwrap_err();
    assert!(empty.to_string().contains("no GPU"), "{empty}");
}

#[test]
fn a_version_2_file_opens_whole() {
    let machine = read(VERSION_2);
    let card = |index, key| Gpu {
        numa_node: Some(index),
        domain: index,
        host_bridge: index,
        ..Gpu::new(
            "every host key",
            index as usize,
            Model::by_key(key).unwrap(),
        )
    };
    let narrow = Gpu {
        pcie: Pcie {
            generation: 3,
            width: 8,
        },
        ..card(1, "rtx4060")
    };
    assert_eq!(machine.wiring().gpus, [card(0, "a30"), narrow]);
    let host = &machine.wiring().host;
    assert_eq!(
        [host.duplex_upload, host.duplex_download],
        [Some(0.5), Some(0.75)]
    );
    assert_eq!(
        host.write_cache.map(|it| (it.bytes, it.uncached_gbs)),
        Some((5 << 20, 14.5))
    );
    assert_eq!(
        [
            host.cross_socket_peer_gbs,
            host.cross_socket_host_gbs,
            host.cross_socket_driver_gbs
        ],
        [Some(9.9), Some(18.0), Some(21.5)]
    );
    assert!(host.emulated_bridges && host.idle_links);
    assert_eq!(read(&machine.to_toml()), machine);
}

#[test]
fn a_wrong_host_table_is_refused_with_its_line_and_cause() {
    for (from, to, start) in [
        (
            "format_version = 2",
            "format_version = 1",
            "line 7: the [host] table is new",
        ),
        (
            "= 0.5",
            "= 50",
            "line 7: duplex_upload is 50; give 0.01 to 1",
        ),
        ("= 9.9", "= nan", "line 7: cross_socket_peer_gbs is NaN"),
        (
            "write_cache = \"5MiB\"",
            "",
            "line 7: write_cache and uncached_download_gbs go together",
        ),
    ] {
        let error = Machine::parse(&VERSION_2.replace(from, to), &Hints::default());
        let message = error.expect_err(start).to_string();
        assert!(message.starts_with(start), "{message}");
    }
}

/// Stored profiles hold these, so they are those of release 0.1.0.
#[test]
fn names_and_uuids_never_change() {
    let last_uuid = |machine: &Machine| machine.wiring().gpus.last().unwrap().uuid.to_string();
    for (name, uuid) in [
        ("1xh100", "b43f5a71-ce99-d735-6dc0-8accca7ea4b1"),
        ("2x3090-nvlink", "a4e97de2-8388-e172-cd7b-3cd8d92e5c71"),
        ("4xa100-mesh", "03a9ea7a-32d9-17f2-f302-a62e68ca95a6"),
        ("cloud-4xl4", "55f68f7a-35cc-0b22-8554-c8d7d4d9cf54"),
        (
            "dual-socket-4x6000ada",
            "1cc8b221-8c7f-e08f-ae00-ca715ce010d3",
        ),
        ("dual-socket-8x3090", "6fbc6d65-13c9-0803-3184-7ae5d20949ed"),
        ("dgx1-v100", "7241b934-901a-0638-69c7-a9275072b29c"),
        ("hgx-8xh100", "e4ae5e66-efd9-22b2-1455-ba921227a36d"),
    ] {
        assert_eq!(last_uuid(&Machine::preset(name).unwrap()), uuid, "{name}");
    }
    let unnamed = read("format_version = 1\n[[gpu]]\nmodel = \"RTX 4090\"\ncount = 4");
    assert_eq!(unnamed.name(), "4xrtx4090-73f43a24");
    assert_eq!(last_uuid(&unnamed), "446decae-d1e2-8378-1a9a-d73774090eae");
    assert_eq!(
        read(&VERSION_1.replace("name = \"every key\"", "")).name(),
        "3xmixed-cea8c58e"
    );
}
