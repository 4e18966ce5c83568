//! A simulated machine that looks like the one at hand.

use std::collections::BTreeMap;

use gpuferry_sim::Machine;
use gpuferry_sim::raw::{self, Level, Model, Pcie, Switch, Wiring};

use super::{Link, PciAddress, PcieLink, Topology};
use crate::plan::speeds::assumed_generation;

impl Topology {
    /// Describes the visible GPUs as a machine to simulate, or to save with
    /// [`Machine::to_toml`]. It has the same topology, and so gets the same plans.
    pub fn to_machine(&self, name: &str) -> Machine {
        let mut wiring = Wiring {
            name: name.into(),
            iommu: self.gpus.iter().any(|gpu| gpu.behind_iommu),
            ..Wiring::default()
        };
        let mut switch_of_link = BTreeMap::new();
        for gpu in &self.gpus {
            let pcie = |link: &PcieLink| Pcie {
                generation: link.generation.unwrap_or(assumed_generation(gpu)),
                width: link.width.unwrap_or(16),
            };
            let switch = gpu.pcie_path[1..].iter().rev().fold(None, |parent, link| {
                Some(*switch_of_link.entry(link.id).or_insert_with(|| {
                    wiring.switches.push(Switch { parent, uplink: pcie(link) });
                    wiring.switches.len() - 1
                }))
            });
            // A GPU joins the group of the first earlier one that is near enough.
            let root = gpu.pcie_path.last().map(|link| link.id);
            let earlier = || self.gpus[..gpu.ordinal].iter().zip(&wiring.gpus);
            let within = |farthest: Link| {
                earlier().find(|(other, _)| {
                    self.link_without_nvlink(other.ordinal, gpu.ordinal)
                        .is_some_and(|link| link.distance() <= farthest.distance())
                })
            };
            let sibling = earlier()
                .find(|(other, _)| other.pcie_path.last().map(|link| link.id) == root)
                .or_else(|| within(Link::Phb));
            let next = |group: fn(&raw::Gpu) -> u32| {
                wiring.gpus.iter().map(|gpu| group(gpu) + 1).max().unwrap_or(0)
            };
            let PciAddress { domain, bus, device, function } = gpu.pci;
            let replica = raw::Gpu {
                model: Model::nearest(&gpu.name, gpu.compute_capability),
                name: gpu.name.clone(),
                compute_capability: gpu.compute_capability,
                memory_bytes: gpu.memory_bytes,
                uuid: uuid::Uuid::from_bytes(gpu.uuid.to_bytes()),
                pci: raw::PciAddress { domain, bus, device, function },
                smi_index: gpu.smi_index.unwrap_or(gpu.ordinal as u32),
                mig: gpu.uuid.is_mig(),
                numa_node: gpu.numa_node,
                cpus: gpu.cpus.clone(),
                domain: sibling
                    .or_else(|| within(Link::Node))
                    .map_or_else(|| next(|gpu| gpu.domain), |(_, other)| other.domain),
                host_bridge: sibling
                    .map_or_else(|| next(|gpu| gpu.host_bridge), |(_, other)| other.host_bridge),
                switch,
                pcie: pcie(&gpu.pcie_path[0]),
                nvswitch_links: gpu.nvswitch_links,
            };
            wiring.gpus.push(replica);
        }
        wiring.cpu_count = self
            .gpus
            .iter()
            .flat_map(|gpu| &gpu.cpus)
            .map(|cpu| cpu + 1)
            .fold(self.cpu_count as u32, u32::max);
        wiring.set_peer_access(|_, from, to| self.peer_access(from, to));
        for (a, b) in (0..self.gpus.len()).flat_map(|b| (0..b).map(move |a| (a, b))) {
            let level = match self.link_without_nvlink(a, b) {
                Some(Link::Pix) => Level::Pix,
                Some(Link::Pxb) => Level::Pxb,
                Some(Link::Node) => Level::Node,
                Some(Link::Sys) => Level::Sys,
                _ => Level::Phb,
            };
            if level != wiring.tree_level(a, b) {
                wiring.reported_levels.insert((a, b), level);
            }
            wiring
                .nvlinks
                .extend(Some(((a, b), self.direct_nvlinks(a, b))).filter(|(_, count)| *count > 0));
        }
        Machine::from_wiring(wiring)
    }
}
