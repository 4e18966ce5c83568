//! Writes a machine file, leaving out the keys that have their default.

use toml::Spanned;

use super::gpu;
use super::host::HostEntry;
use super::schema::{File, GpuEntry, LevelEntry, NvLinkEntry, Peers, SwitchEntry};
use super::size::exact_size;
use crate::machine::hints::PeerAccess;
use crate::machine::wiring::{Gpu, Wiring};
use crate::machine::{cpu_list, level_names};

pub(in crate::machine) fn write(wiring: &Wiring) -> String {
    let switches = wiring
        .switches
        .iter()
        .enumerate()
        .map(|(index, switch)| SwitchEntry {
            name: switch_name(index),
            parent: switch.parent.map(switch_name),
            pcie: Some(switch.uplink.generation),
            width: unless(switch.uplink.width, 16),
        });
    let nvlinks = wiring.nvlinks.iter().map(|(&(a, b), &links)| NvLinkEntry {
        gpus: vec![a, b],
        links,
    });
    let levels = (wiring.reported_levels.iter()).map(|(&(a, b), &level)| LevelEntry {
        gpus: vec![a, b],
        level: level_names::name(level).into(),
    });
    let host = HostEntry::describing(&wiring.host);
    let file = File {
        // The oldest version that holds it. An unnamed machine's UUIDs are a hash of this text,
        // and stored profiles hold them.
        format_version: if host.is_some() { 2 } else { 1 },
        host: host.map(without_span),
        name: Some(without_span(wiring.name.clone())),
        cpu_count: Some(without_span(wiring.cpu_count)),
        iommu: wiring.iommu,
        peer_access: Some(without_span(peers(wiring))),
        switch: switches.map(without_span).collect(),
        gpu: gpus(wiring).into_iter().map(without_span).collect(),
        nvlink: nvlinks
            .filter(|entry| entry.links > 0)
            .map(without_span)
            .collect(),
        reported_level: levels.map(without_span).collect(),
    };
    toml::to_string(&file).expect("TOML holds strings, small numbers and lists of them")
}

fn without_span<T>(value: T) -> Spanned<T> {
    Spanned::new(0..0, value)
}

fn unless<T: PartialEq>(value: T, default: T) -> Option<T> {
    (value != default).then_some(value)
}

fn switch_name(index: usize) -> String {
    format!("switch{index}")
}

fn peers(wiring: &Wiring) -> Peers {
    let count = wiring.gpus.len();
    let describes = |kind: PeerAccess| {
        let pairs = (0..count).flat_map(|a| (0..count).map(move |b| (a, b)));
        let allowed = pairs.filter(|&(a, b)| a != b && kind.allows(wiring, a, b));
        allowed.eq(wiring.peer_access.iter().copied())
    };
    let kinds = [
        ("none", PeerAccess::None),
        ("nvlink", PeerAccess::NvLink),
        ("all", PeerAccess::All),
    ];
    match kinds.into_iter().find(|&(_, kind)| describes(kind)) {
        Some((name, _)) => Peers::Named(name.into()),
        None => Peers::Pairs(
            wiring
                .peer_access
                .iter()
                .map(|&(a, b)| vec![a, b])
                .collect(),
        ),
    }
}

/// One entry for each run of GPUs that differ only in their defaults.
fn gpus(wiring: &Wiring) -> Vec<GpuEntry> {
    let default_bridges = gpu::host_bridges(wiring, &vec![None; wiring.gpus.len()]);
    // Stating one bridge changes the defaults of the others, so it is all or none.
    let state_bridges = !wiring
        .gpus
        .iter()
        .map(|gpu| gpu.host_bridge)
        .eq(default_bridges);
    let entries: Vec<GpuEntry> = (wiring.gpus.iter().enumerate())
        .map(|(index, gpu)| GpuEntry {
            host_bridge: state_bridges.then_some(gpu.host_bridge),
            ..entry(gpu, &Gpu::new(&wiring.name, index, gpu.model))
        })
        .collect();
    let runs = entries.chunk_by(PartialEq::eq);
    runs.map(|run| GpuEntry {
        count: unless(run.len(), 1),
        ..run[0].clone()
    })
    .collect()
}

fn entry(gpu: &Gpu, default: &Gpu) -> GpuEntry {
    let uuid_prefix = if gpu.mig { "MIG" } else { "GPU" };
    GpuEntry {
        model: Some(gpu.model.key.into()),
        count: None,
        name: unless(&gpu.name, &default.name).cloned(),
        compute_capability: unless(gpu.compute_capability, default.compute_capability)
            .map(|(major, minor)| format!("{major}.{minor}")),
        memory: unless(gpu.memory_bytes, default.memory_bytes).map(exact_size),
        uuid: unless(gpu.uuid, default.uuid).map(|uuid| format!("{uuid_prefix}-{uuid}")),
        pci: unless(gpu.pci, default.pci).map(|address| address.to_string()),
        smi_index: unless(gpu.smi_index, default.smi_index),
        mig: unless(gpu.mig, false),
        numa_node: gpu.numa_node,
        cpus: (!gpu.cpus.is_empty()).then(|| cpu_list::format(&gpu.cpus)),
        domain: unless(gpu.domain, gpu.numa_node.unwrap_or(0)),
        host_bridge: None,
        switch: gpu.switch.map(switch_name),
        pcie: Some(gpu.pcie.generation),
        width: unless(gpu.pcie.width, default.pcie.width),
        nvswitch_links: unless(gpu.nvswitch_links, 0),
    }
}
