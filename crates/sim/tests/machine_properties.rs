//! Properties of the readers over seeded random machines.

use fastrand::Rng;
use gpuferry_sim::raw::{Gpu, Level, Model, PciAddress, Pcie, Switch, Wiring};
use gpuferry_sim::{Hints, Machine};

const LEVELS: [Level; 5] = [Level::Pix, Level::Pxb, Level::Phb, Level::Node, Level::Sys];

fn pairs(wiring: &Wiring) -> impl Iterator<Item = (usize, usize)> + use<> {
    (0..wiring.gpus.len()).flat_map(|b| (0..b).map(move |a| (a, b)))
}

fn random_link(rng: &mut Rng) -> Pcie {
    Pcie {
        generation: rng.u32(1..=6),
        width: 1 << rng.u32(0..5),
    }
}

/// A tree of switches and GPUs, with direct NVLinks, an NVSwitch or neither.
fn random_wiring(rng: &mut Rng) -> Wiring {
    let mut wiring = Wiring {
        name: "a \"b\" <c> \\ é".into(),
        cpu_count: 64,
        ..Wiring::default()
    };
    let mut bridge_of_switch: Vec<u32> = Vec::new();
    for index in 0..rng.usize(0..7) {
        let parent = (index > 0 && rng.bool()).then(|| rng.usize(..index));
        bridge_of_switch.push(parent.map_or(rng.u32(..6), |parent| bridge_of_switch[parent]));
        wiring.switches.push(Switch {
            parent,
            uplink: random_link(rng),
        });
    }
    let nvswitch_links = if rng.u32(..4) == 0 {
        rng.u32(1..=18)
    } else {
        0
    };
    for index in 0..rng.usize(1..=12) {
        let switch = rng
            .choice(0..wiring.switches.len())
            .filter(|_| rng.u32(..4) > 0);
        let host_bridge = switch.map_or(rng.u32(..6), |switch| bridge_of_switch[switch]);
        let domain = host_bridge / 2;
        wiring.gpus.push(Gpu {
            numa_node: (rng.u32(..5) > 0).then_some(domain),
            cpus: (domain * 8..domain * 8 + 8).chain([40 + domain]).collect(),
            domain,
            host_bridge,
            switch,
            nvswitch_links,
            ..Gpu::new(&wiring.name, index, rng.choice(Model::all()).unwrap())
        });
    }
    if nvswitch_links == 0 && rng.bool() {
        for pair in pairs(&wiring) {
            wiring
                .nvlinks
                .extend((rng.u32(..4) == 0).then(|| (pair, rng.u32(1..=4))));
        }
    }
    wiring
}

fn report_odd_levels(wiring: &mut Wiring, rng: &mut Rng) {
    for pair in pairs(wiring) {
        wiring
            .reported_levels
            .extend((rng.u32(..4) == 0).then(|| (pair, LEVELS[rng.usize(..5)])));
    }
}

fn printed(wiring: &Wiring) -> String {
    let count = wiring.gpus.len();
    let mut text: String = (0..count).map(|gpu| format!("\tGPU{gpu}")).collect();
    text += "\tCPU Affinity\tNUMA Affinity\n";
    for (a, gpu) in wiring.gpus.iter().enumerate() {
        let cells = (0..count).map(|b| match wiring.nvlinks_between(a, b) {
            _ if a == b => " X ".into(),
            0 => format!("{:?}", wiring.level(a, b)).to_uppercase(),
            links => format!("NV{links}"),
        });
        let cells = cells.collect::<Vec<_>>().join("\t");
        let cpus = gpu
            .cpus
            .iter()
            .map(u32::to_string)
            .collect::<Vec<_>>()
            .join(",");
        let node = gpu.numa_node.map_or("N/A".into(), |node| node.to_string());
        text += &format!("GPU{a}\t{cells}\t{cpus}\t{node}\n");
    }
    text
}

fn read(text: &str) -> Machine {
    Machine::parse(text, &Hints::default()).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

#[test]
fn a_printed_matrix_reads_back_the_same() {
    for seed in 0..500 {
        let mut rng = Rng::with_seed(seed);
        let mut wiring = random_wiring(&mut rng);
        let is_tree = seed % 4 > 0;
        if !is_tree {
            report_odd_levels(&mut wiring, &mut rng);
        }
        let text = printed(&wiring);
        let machine = read(&text);
        assert_eq!(printed(machine.wiring()), text, "seed {seed}");
        assert!(
            !is_tree || machine.wiring().reported_levels.is_empty(),
            "seed {seed}\n{text}"
        );
        // The machine file's reader checks every invariant of a wiring.
        assert_eq!(
            read(&machine.to_toml()).wiring(),
            machine.wiring(),
            "seed {seed}"
        );
    }
}

#[test]
fn a_machine_file_reads_back_the_same() {
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let mut wiring = random_wiring(&mut rng);
        report_odd_levels(&mut wiring, &mut rng);
        wiring.iommu = rng.bool();
        let density = rng.f32() * 2.0 - 0.5;
        for (a, b) in pairs(&wiring) {
            wiring
                .peer_access
                .extend([(a, b), (b, a)].into_iter().filter(|_| rng.f32() < density));
        }
        for (index, gpu) in (0..).zip(&mut wiring.gpus).filter(|_| seed % 3 > 0) {
            gpu.name = format!("Card '{}'", rng.alphanumeric());
            gpu.compute_capability = (rng.u32(3..14), rng.u32(..10));
            gpu.memory_bytes = rng.u64(1 << 20..1 << 40);
            gpu.uuid = uuid::Uuid::from_u128(rng.u128(..));
            gpu.pci = PciAddress {
                domain: rng.u32(..),
                bus: index,
                device: rng.u8(..32),
                function: 1,
            };
            gpu.smi_index = 60 - 3 * u32::from(index);
            gpu.mig = rng.bool();
            gpu.pcie = random_link(&mut rng);
            rng.shuffle(&mut gpu.cpus);
        }
        if let Some(slice) = wiring.gpus.iter().find(|gpu| gpu.mig).cloned() {
            wiring.gpus.push(Gpu {
                uuid: uuid::Uuid::from_u128(rng.u128(..)),
                ..slice
            });
        }
        let text = Machine::from_wiring(wiring.clone()).to_toml();
        assert_eq!(read(&text).wiring(), &wiring, "seed {seed}");
    }
}

#[test]
fn mangled_input_is_refused_or_gives_a_sound_machine() {
    const SAMPLES: [&str; 3] = [
        include_str!("fixtures/bridged-pair.txt"),
        include_str!("fixtures/nested-switches.xml"),
        include_str!("fixtures/version-1.toml"),
    ];
    let splices = [
        "",
        "\n",
        "\t",
        "0",
        "9",
        "-",
        ",",
        "4294967295",
        "é",
        "\"",
        "<",
        "/>",
        "</pci>",
        "<!--",
        "GPU1 ",
        " X ",
        "NV",
        "\\n",
        "```\n",
        "[[gpu]]\n",
        "\u{1b}[",
    ];
    let (mut accepted, mut refused) = (0, 0);
    for seed in 0..9000 {
        let mut rng = Rng::with_seed(seed);
        let mut bytes = SAMPLES[seed as usize % 3].as_bytes().to_vec();
        for _ in 0..rng.usize(1..4) {
            let start = rng.usize(..=bytes.len());
            let longest = 1 << rng.u32(..9);
            let end = bytes.len().min(start + rng.usize(..longest));
            let repeated = bytes[start..end].repeat(2);
            let splice = rng.choice(splices).unwrap().as_bytes().to_vec();
            bytes.splice(
                start..end,
                if rng.u32(..5) == 0 { repeated } else { splice },
            );
        }
        match Machine::read(&bytes[..], &Hints::default()) {
            Ok(machine) => {
                assert_eq!(
                    read(&machine.to_toml()).wiring(),
                    machine.wiring(),
                    "seed {seed}"
                );
                accepted += 1;
            }
            Err(error) => {
                let message = error.to_string();
                assert!(
                    message.contains("; ") && !message.contains(char::is_control),
                    "{message}"
                );
                refused += 1;
            }
        }
    }
    assert!(
        accepted > 500 && refused > 500,
        "{accepted} accepted, {refused} refused"
    );
}
