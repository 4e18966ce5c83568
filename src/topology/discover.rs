//! Joins what CUDA, NVML and sysfs each know. Only CUDA's part is needed.

use std::collections::BTreeMap;

use super::{Gpu, GpuUuid, Link, Pair, PciAddress, PcieLink, Topology, sysfs};
use crate::driver::{DeviceFacts, Driver, NvmlFacts, NvmlGpu};
use crate::error::{Error, Result};

/// What is known of one GPU from each source.
struct Sources<'a> {
    cuda: DeviceFacts,
    pci: PciAddress,
    nvml: Option<&'a NvmlGpu>,
    is_slice: bool,
    sysfs: Option<sysfs::Device<'a>>,
    host_bridge: Option<String>,
    /// From the GPU up: each link's lower end and then its upper end.
    chain: Vec<sysfs::Device<'a>>,
}

fn address(text: &Option<String>) -> Option<PciAddress> {
    PciAddress::parse(text.as_deref()?)
}

impl<'a> Sources<'a> {
    fn gather(cuda: DeviceFacts, nvml: &'a NvmlFacts, driver: &'a dyn Driver) -> Self {
        let pci = PciAddress::parse(&cuda.pci).unwrap_or_default();
        let uuid = |gpu: &NvmlGpu| Some(GpuUuid::parse(gpu.uuid.as_deref()?)?.to_bytes());
        // The two libraries number GPUs differently, so they are joined by UUID. A MIG slice has
        // a UUID of its own and its parent's address.
        let nvml = (nvml.gpus.iter().find(|gpu| uuid(gpu) == Some(cuda.uuid)))
            .or_else(|| nvml.gpus.iter().find(|gpu| address(&gpu.pci) == Some(pci)));
        let is_slice = nvml.and_then(uuid).is_some_and(|parent| parent != cuda.uuid);
        let sysfs = sysfs::Device::gpu(driver.system(), pci);
        let (host_bridge, chain) = sysfs.and_then(|device| device.ancestry()).unzip();
        Self { cuda, pci, nvml, is_slice, sysfs, host_bridge, chain: chain.unwrap_or_default() }
    }

    fn numa_node(&self) -> Option<u32> {
        self.sysfs.and_then(|device| device.numa_node()).or_else(|| {
            match self.nvml?.memory_nodes[..] {
                [node] => Some(node),
                _ => None,
            }
        })
    }

    /// The switches above the GPU, the nearest first.
    fn switches(&self) -> impl Iterator<Item = PciAddress> {
        self.chain.chunks_exact(2).skip(1).map(|link| link[0].address)
    }

    fn level(&self, other: &Self) -> Link {
        let reported = self
            .nvml
            .zip(other.nvml)
            .and_then(|(this, that)| this.levels.iter().find(|(index, _)| *index == that.index));
        let both_known_and =
            |same: bool| self.host_bridge.is_some() && other.host_bridge.is_some() && same;
        match reported.map(|(_, level)| level) {
            Some(..=10) => Link::Pix,
            Some(11..=20) => Link::Pxb,
            Some(21..=30) => Link::Phb,
            Some(31..=40) => Link::Node,
            Some(_) => Link::Sys,
            None if self
                .switches()
                .next()
                .is_some_and(|switch| other.switches().next() == Some(switch)) =>
            {
                Link::Pix
            }
            None if self
                .switches()
                .last()
                .is_some_and(|switch| other.switches().last() == Some(switch)) =>
            {
                Link::Pxb
            }
            None if self
                .numa_node()
                .zip(other.numa_node())
                .is_some_and(|(this, that)| this != that) =>
            {
                Link::Sys
            }
            None if both_known_and(self.host_bridge != other.host_bridge) => Link::Node,
            None => Link::Phb,
        }
    }

    fn far_ends(&self) -> impl Iterator<Item = Option<PciAddress>> {
        self.nvml.filter(|_| !self.is_slice).into_iter().flat_map(|gpu| &gpu.nvlinks).map(address)
    }
}

/// Numbers the PCIe links, so that GPUs that share one give it the same number.
#[derive(Default)]
struct LinkIds(BTreeMap<(PciAddress, bool), usize>);

impl LinkIds {
    /// `below` is the device at the link's lower end, or for a guessed uplink the first GPU under it.
    fn get(&mut self, below: PciAddress, guessed: bool) -> usize {
        let next = self.0.len();
        *self.0.entry((below, guessed)).or_insert(next)
    }
}

fn pcie_path(gpu: &Sources, all: &[Sources], ids: &mut LinkIds) -> Vec<PcieLink> {
    let lowest =
        |values: [Option<u32>; 2]| values.into_iter().flatten().filter(|&value| value > 0).min();
    let mut link = |ends: &[sysfs::Device]| PcieLink {
        id: ids.get(ends[0].address, false),
        generation: lowest([ends[0].generation(), ends[1].generation()]),
        width: lowest([ends[0].width(), ends[1].width()]),
    };
    let mut path: Vec<PcieLink> = gpu.chain.chunks_exact(2).map(&mut link).collect();
    if path.is_empty() {
        path.push(PcieLink { id: ids.get(gpu.pci, false), generation: None, width: None });
    }
    // NVML's figures allow for the system too.
    path[0].generation =
        lowest([path[0].generation, gpu.nvml.and_then(|nvml| nvml.pcie_generation)]);
    path[0].width = lowest([path[0].width, gpu.nvml.and_then(|nvml| nvml.pcie_width)]);

    // With no tree to read, NVML's word that GPUs share a switch is enough to know of its uplink.
    let neighbours = all
        .iter()
        .filter(|other| other.pci != gpu.pci && matches!(gpu.level(other), Link::Pix | Link::Pxb));
    if let Some(first) =
        neighbours.map(|other| other.pci.min(gpu.pci)).min().filter(|_| gpu.chain.is_empty())
    {
        path.push(PcieLink { id: ids.get(first, true), ..path[0] });
    }
    path
}

impl Topology {
    pub(crate) fn discover(driver: &dyn Driver) -> Result<Self> {
        let devices = driver.devices().map_err(Error::cuda(None, "listing the GPUs"))?;
        let (nvml, nvml_failure) = match driver.system().nvml() {
            Ok(facts) => (facts, None),
            Err(reason) => (NvmlFacts::default(), Some(reason)),
        };
        let all: Vec<Sources> =
            devices.into_iter().map(|cuda| Sources::gather(cuda, &nvml, driver)).collect();

        // A VM may give a switch any address at all, so what is not a GPU counts as a switch.
        let is_gpu = |pci| nvml.gpus.iter().any(|gpu| address(&gpu.pci) == Some(pci));
        let mut ids = LinkIds::default();
        let describe = |(ordinal, gpu): (usize, &Sources)| Gpu {
            ordinal,
            smi_index: gpu.nvml.map(|nvml| nvml.index),
            uuid: GpuUuid::new(gpu.cuda.uuid, gpu.is_slice),
            pci: gpu.pci,
            name: gpu.cuda.name.clone(),
            memory_bytes: gpu.cuda.memory_bytes,
            compute_capability: gpu.cuda.compute_capability,
            numa_node: gpu.numa_node(),
            cpus: gpu
                .sysfs
                .and_then(|device| device.cpus())
                .or_else(|| Some(gpu.nvml?.cpus.clone()))
                .unwrap_or_default(),
            pcie_path: pcie_path(gpu, &all, &mut ids),
            nvswitch_links: gpu.far_ends().filter(|end| !end.is_some_and(is_gpu)).count() as u32,
            card_width: gpu.sysfs.and_then(|device| device.width()),
            behind_iommu: gpu.sysfs.is_some_and(|device| device.is_behind_iommu()),
        };
        let gpus: Vec<Gpu> = all.iter().enumerate().map(describe).collect();

        let mut pairs = Vec::new();
        for (from, this) in all.iter().enumerate() {
            pairs.extend(all.iter().enumerate().map(|(to, that)| Pair {
                level: if from < to { this.level(that) } else { that.level(this) },
                nvlinks:
                    this.far_ends().filter(|&end| end == Some(that.pci) && !that.is_slice).count()
                        as u32,
                peer_access: from != to && driver.can_access_peer(from, to).unwrap_or(false),
            }));
        }
        let is_shown = |index| gpus.iter().any(|gpu| gpu.smi_index == Some(index));
        Ok(Self {
            hidden: nvml
                .gpus
                .iter()
                .map(|gpu| gpu.index)
                .filter(|&index| !is_shown(index))
                .collect(),
            lost: nvml.lost.clone(),
            simulated: driver.system().is_simulated(),
            cuda_version: driver
                .version()
                .map_err(Error::cuda(None, "asking for the driver's version"))?,
            driver_version: nvml.driver_version.clone(),
            cpu_count: driver.system().cpu_count(),
            nvml_failure,
            gpus,
            pairs,
        })
    }
}
