//! Reading and writing machine files.

use gpuferry_sim::raw::{Gpu, Level, Model, PciAddress, Pcie, Switch, Wiring};
use gpuferry_sim::{Hints, Machine};

const VERSION_1: &str = include_str!("fixtures/version-1.toml");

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
        pci: PciAddress { domain: 2, bus: 0xc1, device: 31, function: 7 },
        smi_index: 7,
        mig: true,
        domain: 3,
        host_bridge: 9,
        pcie: Pcie { generation: 2, width: 4 },
        ..card(2, "h100")
    };
    let expected = Wiring {
        host: Default::default(),
        name: "every key".into(),
        gpus: vec![a100(0), a100(1), slice],
        switches: vec![
            Switch { parent: None, uplink: Pcie { generation: 4, width: 16 } },
            Switch { parent: Some(0), uplink: Pcie { generation: 3, width: 8 } },
        ],
        nvlinks: [((0, 1), 2)].into(),
        peer_access: [(0, 1), (1, 0), (2, 0)].into(),
        reported_levels: [((1, 2), Level::Phb)].into(),
        cpu_count: 48,
        iommu: true,
    };
    assert_eq!(read(VERSION_1), Machine::from_wiring(expected));
    assert_eq!(read(&format!("Mine:\r\n```toml\r\n{VERSION_1}```\r\nThanks")), read(VERSION_1));
}

#[test]
fn three_keys_make_a_machine_and_the_rest_is_said() {
    let machine = read("format_version = 1\n[[gpu]]\nmodel = \"L40S\"\ncount = 4");
    let wiring = machine.wiring();
    assert_eq!((wiring.gpus.len(), wiring.peer_access.len(), wiring.cpu_count), (4, 12, 32));
    assert_eq!(wiring.level(0, 3), Level::Node);
    let said = machine.assumptions().join(" ");
    assert!(["--pcie", "--p2p", "cpu_count"].iter().all(|words| said.contains(words)), "{said}");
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
    let examples = page.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let gpus: Vec<usize> = examples.map(|text| read(text).wiring().gpus.len()).collect();
    assert_eq!(gpus, [4, 6]);
    for model in Model::all() {
        assert!(page.contains(&format!("`{}`", model.key)), "{}", model.key);
    }
}

#[test]
fn a_wrong_file_is_refused_with_its_line_and_cause() {
    let edits = [
        ("format_version = 1", "", "the machine file has no format_version"),
        ("format_version = 1", "format_version = 3\nnew = 1", "line 2: format_version is 3"),
        ("iommu", "iomu", "line 5: unknown field `iomu`"),
        ("numa_node", "numa", "line 21: unknown field `numa`"),
        ("every key\"", "\\u001b[2J\"", "line 3: name is"),
        ("cpu_count = 48", "cpu_count = 24", "line 4: cpu_count is 24, but a GPU lists core 24"),
        ("cpu_count = 48", "cpu_count = 4000000000", "line 4: cpu_count is 4000000000"),
        ("[2, 0]", "[3, 0]", "line 6: a GPU's number is 3; give 0 to 2"),
        ("[2, 0]", "[2, 0, 1]", "line 6: peer_access holds a list that is not a pair"),
        ("parent = \"root\"", "parent = \"rot\"", "line 8: there is no switch called \"rot\""),
        (
            "parent = \"root\"",
            "parent = \"leaf\"",
            "line 8: the parents of switch \"leaf\" form a cycle",
        ),
        ("width = 8", "width = 7", "line 8: width is 7"),
        ("\"a100\"", "\"a101\"", "line 18: there is no GPU model \"a101\"; the models are"),
        ("count = 2", "count = 0", "line 18: count is 0"),
        ("count = 2", "count = 256", "line 27: there are more GPUs than the limit of 256"),
        ("0-3,24", "0-3,2", "line 18: \"0-3,2\" lists core 2 twice"),
        ("mig = true", "mig = true\ncount = 2", "line 27: GPUs 2 and 3 have the same uuid"),
        ("smi_index = 7", "smi_index = 1", "line 27: GPUs 1 and 2 have the same pci or smi_index"),
        ("mig = true", "switch = \"root\"", "line 27: GPUs 0 and 2 are under one switch"),
        ("count = 2", "host_bridge = 9", "line 27: GPUs 0 and 1 have one host_bridge"),
        ("9984MiB", "80", "line 27: memory is \"80\""),
        ("gpus = [0, 1]", "gpus = [1, 1]", "line 41: GPU 1 is paired with itself"),
        ("links = 2", "links = 900", "line 41: links is 900"),
        ("\"PHB\"", "\"NV4\"", "line 45: level is \"NV4\""),
    ];
    for (from, to, start) in edits {
        let text = VERSION_1.replace(from, to);
        let message = Machine::parse(&text, &Hints::default()).expect_err(start).to_string();
        assert!(message.starts_with(start), "{message}");
    }
    let copied = Machine::parse(&VERSION_1.replace(" =", "\u{a0}="), &Hints::default());
    assert!(copied.unwrap_err().to_string().contains("non-breaking spaces"));
    let empty = Machine::parse("format_version = 1", &Hints::default()).unwrap_err();
    assert!(empty.to_string().contains("no GPU"), "{empty}");
}
