//! Which model each GPU of a description is taken to be.

use std::collections::BTreeSet;

use gpuferry_sim::raw::Model;
use gpuferry_sim::{Hints, Machine};

const PAIR: &str = "\tGPU0\tGPU1\tCPU Affinity\nGPU0\tX\tPHB\t0-7\nGPU1\tPHB\tX\t0-7\n";

fn read(around: &str) -> Machine {
    Machine::parse(&format!("{around}\n{PAIR}"), &Hints::default()).unwrap()
}

fn report(first: &str, second: &str) -> Machine {
    read(&format!(
        "GPU models and configuration:\nGPU 0: {first}\nGPU 1: {second}\n"
    ))
}

/// Each GPU's model and GiB.
fn cards(machine: &Machine) -> Vec<(&str, u64)> {
    machine
        .wiring()
        .gpus
        .iter()
        .map(|gpu| (gpu.model.key, gpu.memory_bytes >> 30))
        .collect()
}

#[test]
fn every_model_is_found_by_its_key_and_by_its_name() {
    let mut keys = BTreeSet::new();
    for model in Model::all() {
        assert!(keys.insert(model.key), "{} is listed twice", model.key);
        for name in [model.key, model.name] {
            let file = format!("format_version = 1\n[[gpu]]\nmodel = \"{name}\"");
            let machine = Machine::parse(&file, &Hints::default()).unwrap();
            assert_eq!(cards(&machine), [(model.key, model.memory_gib)], "{name}");
        }
        assert_eq!(
            cards(&report("Tesla T4", model.name))[1],
            (model.key, model.memory_gib)
        );
    }
}

#[test]
fn each_gpu_keeps_its_own_model_name_and_memory() {
    for (name, key, gib) in [
        ("Tesla V100-PCIE-16GB", "v100", 16),
        ("NVIDIA A100-PCIE-40GB", "a100", 40),
        ("NVIDIA H100 NVL", "h100", 94),
        ("NVIDIA GH200 120GB", "gh200", 96),
        ("NVIDIA GB300", "gb300", 278),
        ("NVIDIA A40-12Q", "a40", 12),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "h100", 10),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "rtx4070ti", 16),
        ("Quadro RTX 8000", "quadrortx8000", 48),
    ] {
        let machine = report("NVIDIA L4", name);
        assert_eq!(cards(&machine), [("l4", 24), (key, gib)]);
        assert_eq!(machine.wiring().gpus[1].name, name);
        assert!(machine.wiring().peer_access.is_empty());
        assert!(machine.assumptions().join(" ").contains(name));
    }
}

#[test]
fn an_unknown_model_is_named_beside_its_stand_in() {
    for name in [
        "NVIDIA Z900",
        "Tesla K40m",
        "AMD Instinct MI250X",
        "Acme Tensor 7",
    ] {
        let said = report("NVIDIA L4", name).assumptions().join(" ");
        assert!(
            said.contains(&format!("in place of the unknown {name:?}")),
            "{said}"
        );
    }
    assert_eq!(cards(&report("NVIDIA L4", "NVIDIA Z900 72GB"))[1].1, 72);
    let in_prose = read("It fails on my NVIDIA Z900, too.")
        .assumptions()
        .join(" ");
    assert!(in_prose.contains("NVIDIA Z900"), "{in_prose}");
}

#[test]
fn each_kind_of_listing_is_read() {
    for listing in [
        "GPU 0: NVIDIA A30 (UUID: GPU-01)\nGPU 1: Tesla T4 (UUID: GPU-02)",
        "0, NVIDIA A30, 24576 MiB\n1, Tesla T4, 16384 MiB",
        "name\nNVIDIA A30\nTesla T4",
        "Device 0: \"NVIDIA A30\"\nDevice 1: \"Tesla T4\"",
        "|   0  NVIDIA A30      On  | 00000000:17:00.0 Off |\n|   1  Tesla T4        Off | 00000000:65:00.0 Off |",
    ] {
        assert_eq!(
            cards(&read(listing)),
            [("a30", 24), ("t4", 16)],
            "{listing}"
        );
    }
    assert_eq!(cards(&read("GPU 0,1: NVIDIA A10")), [("a10g", 24); 2]);
    assert_eq!(
        cards(&read("0, NVIDIA GeForce RTX 4090, 49152 MiB"))[0],
        ("rtx4090", 48)
    );
}

#[test]
fn the_table_of_nvidia_smi_gives_the_memory_and_may_cut_the_names() {
    let table = "\
|   0  NVIDIA A100-SXM...  On   | 00000000:07:00.0 Off |                    0 |
| N/A   33C    P0    61W / 400W |      4MiB / 40960MiB |      0%      Default |
|   1  NVIDIA GeForce ...  Off  | 00000000:0F:00.0 Off |                  N/A |
| 27%   31C    P8    19W / 250W |      4MiB / 22528MiB |      0%      Default |";
    assert_eq!(cards(&read(table))[0], ("a100", 40));
    assert!(
        read(table)
            .assumptions()
            .join(" ")
            .contains("unknown \"NVIDIA GeForce ...\"")
    );
    let with_names = read(&format!(
        "{table}\nGPU 1: NVIDIA GeForce RTX 2080 Ti (UUID: GPU-02)"
    ));
    assert_eq!(cards(&with_names), [("a100", 40), ("rtx2080ti", 22)]);
}
