//! The plain data behind a [`Machine`](crate::Machine), with nothing left to defaults.

#![allow(missing_docs)]

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use uuid::Uuid;

use super::model::Model;

/// GPUs, switches and links. GPUs and switches are named by their place in these lists.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wiring {
    pub name: String,
    /// In the order that CUDA numbers them by default.
    pub gpus: Vec<Gpu>,
    /// A switch comes after its parent.
    pub switches: Vec<Switch>,
    /// How many NVLinks run straight between two GPUs, the lower GPU first.
    pub nvlinks: BTreeMap<(usize, usize), u32>,
    /// The ordered pairs in which the first GPU can map the second's memory.
    pub peer_access: BTreeSet<(usize, usize)>,
    /// What NVML reports for a pair (the lower GPU first) where no tree would give that answer.
    pub reported_levels: BTreeMap<(usize, usize), Level>,
    /// The host's cores are numbered from 0 up to this.
    pub cpu_count: u32,
    /// Whether the IOMMU translates the GPUs' DMA.
    pub iommu: bool,
    pub host: Host,
}

/// Where a host differs from the published machines.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    /// The share of its rate that an upload keeps while a download uses the same link.
    pub duplex_upload: Option<f64>,
    /// The share that the download keeps.
    pub duplex_download: Option<f64>,
    pub write_cache: Option<WriteCache>,
    /// The GB/s of a peer copy between sockets.
    pub cross_socket_peer_gbs: Option<f64>,
    /// The GB/s of a copy between a GPU and another socket's memory.
    pub cross_socket_host_gbs: Option<f64>,
    /// The GB/s of the driver's own copy between sockets.
    pub cross_socket_driver_gbs: Option<f64>,
    /// sysfs and NVML report a hypervisor's bridges at 2.5 GT/s x1, whatever the links carry.
    pub emulated_bridges: bool,
    /// sysfs and NVML report every GPU's maximum as 2.5 GT/s, as some do while idle.
    pub idle_links: bool,
}

/// Downloads run at full rate only into memory that is among the last `bytes` written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WriteCache {
    pub bytes: u64,
    pub uncached_gbs: f64,
}

/// One GPU and the slot that it sits in.
#[derive(Clone, Debug, PartialEq)]
pub struct Gpu {
    /// Where its speeds come from.
    pub model: &'static Model,
    /// What the driver calls it.
    pub name: String,
    pub compute_capability: (u32, u32),
    pub memory_bytes: u64,
    pub uuid: Uuid,
    pub pci: PciAddress,
    /// Its number in `nvidia-smi`. The numbers may have gaps.
    pub smi_index: u32,
    /// A MIG slice. Slices of one GPU share their address and their `smi_index`.
    pub mig: bool,
    /// As the system reports it.
    pub numa_node: Option<u32>,
    /// The cores that the system reports as nearest.
    pub cpus: Vec<u32>,
    /// GPUs in different domains are `SYS` apart. Often a socket, though not always.
    pub domain: u32,
    /// Unique across domains. GPUs on different host bridges of one domain are `NODE` apart.
    pub host_bridge: u32,
    /// The switch that it is plugged into. GPUs under one switch share a host bridge.
    pub switch: Option<usize>,
    /// The most that the card and its slot both allow.
    pub pcie: Pcie,
    /// How many of its NVLinks go to an NVSwitch.
    pub nvswitch_links: u32,
}

/// A PCIe switch.
#[derive(Clone, Debug, PartialEq)]
pub struct Switch {
    /// The switch that it is plugged into, if it is not on a root port.
    pub parent: Option<usize>,
    pub uplink: Pcie,
}

/// A PCIe link's generation and lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pcie {
    pub generation: u32,
    pub width: u32,
}

impl Pcie {
    /// What a hypervisor's port reports when it has not been given a speed: 2.5 GT/s x1.
    pub const PLACEHOLDER: Self = Self {
        generation: 1,
        width: 1,
    };
}

/// How far apart two GPUs are over PCIe, in `nvidia-smi`'s terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Pix,
    Pxb,
    Phb,
    Node,
    Sys,
}

/// A PCI address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciAddress {
    pub domain: u32,
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:04x}:{:02x}:{:02x}.{:x}",
            self.domain, self.bus, self.device, self.function
        )
    }
}

impl PciAddress {
    /// Reads `0000:3b:00.0`, with a domain of any length or with none.
    pub fn parse(text: &str) -> Option<Self> {
        let (rest, function) = text.trim().rsplit_once('.')?;
        let (rest, device) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.rsplit_once(':').unwrap_or(("0", rest));
        Some(Self {
            domain: u32::from_str_radix(domain, 16).ok()?,
            bus: u8::from_str_radix(bus, 16).ok()?,
            device: u8::from_str_radix(device, 16)
                .ok()
                .filter(|&device| device < 32)?,
            function: function.parse().ok().filter(|&function| function < 8)?,
        })
    }
}

impl Gpu {
    /// The `index`th GPU of a machine, alone on a full-speed root port of the first host bridge.
    /// Its UUID is made up from `machine_name`, so that different machines have different GPUs.
    pub fn new(machine_name: &str, index: usize, model: &'static Model) -> Self {
        // FNV-1a and SplitMix64, spelled out because stored profiles hold these UUIDs.
        let seed = (machine_name.bytes().chain(model.key.bytes()))
            .fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| {
                (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
            });
        let half = |n: u64| {
            let z = seed.wrapping_add(n.wrapping_mul(0x9e37_79b9_7f4a_7c15));
            let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            z ^ (z >> 31)
        };
        let n = index as u64;
        Self {
            model,
            name: model.name.into(),
            compute_capability: model.compute_capability,
            memory_bytes: model.memory_gib << 30,
            uuid: Uuid::from_u64_pair(half(2 * n + 1), half(2 * n + 2)),
            pci: PciAddress {
                domain: (index / 15) as u32,
                bus: (index % 15 + 1) as u8 * 16,
                device: 0,
                function: 0,
            },
            smi_index: index as u32,
            mig: false,
            numa_node: None,
            cpus: Vec::new(),
            domain: 0,
            host_bridge: 0,
            switch: None,
            pcie: Pcie {
                generation: model.pcie_generation,
                width: model.pcie_width,
            },
            nvswitch_links: 0,
        }
    }
}

impl Wiring {
    /// The switches between `gpu` and its root port, the nearest first.
    pub fn switches_above(&self, gpu: usize) -> impl Iterator<Item = usize> + '_ {
        std::iter::successors(self.gpus[gpu].switch, |&switch| {
            self.switches[switch].parent
        })
    }

    /// How far apart two different GPUs are in the PCIe tree.
    pub fn tree_level(&self, a: usize, b: usize) -> Level {
        let (first, second) = (&self.gpus[a], &self.gpus[b]);
        if first.switch.is_some() && first.switch == second.switch {
            Level::Pix
        } else if first.switch.is_some()
            && self.switches_above(a).last() == self.switches_above(b).last()
        {
            Level::Pxb
        } else if first.domain != second.domain {
            Level::Sys
        } else if first.host_bridge != second.host_bridge {
            Level::Node
        } else {
            Level::Phb
        }
    }

    /// How far apart NVML says that two different GPUs are.
    pub fn level(&self, a: usize, b: usize) -> Level {
        let reported = self.reported_levels.get(&(a.min(b), a.max(b)));
        reported.copied().unwrap_or_else(|| self.tree_level(a, b))
    }

    /// The NVLinks that run straight between two GPUs.
    pub fn direct_nvlinks(&self, a: usize, b: usize) -> u32 {
        self.nvlinks
            .get(&(a.min(b), a.max(b)))
            .copied()
            .unwrap_or(0)
    }

    /// The NVLinks that join two different GPUs, straight or through an NVSwitch.
    pub fn nvlinks_between(&self, a: usize, b: usize) -> u32 {
        self.direct_nvlinks(a, b) + self.gpus[a].nvswitch_links.min(self.gpus[b].nvswitch_links)
    }

    /// How many NVLinks leave a GPU.
    pub fn nvlinks_of(&self, gpu: usize) -> u32 {
        let direct: u32 = (0..self.gpus.len())
            .map(|other| self.direct_nvlinks(gpu, other))
            .sum();
        direct + self.gpus[gpu].nvswitch_links
    }

    /// Gives peer access, both ways, to exactly the pairs that `allowed` accepts.
    pub fn set_peer_access(&mut self, allowed: impl Fn(&Self, usize, usize) -> bool) {
        let count = self.gpus.len();
        let pairs = (0..count).flat_map(|a| (0..count).map(move |b| (a, b)));
        self.peer_access = pairs
            .filter(|&(a, b)| a != b && allowed(self, a, b))
            .collect();
    }
}
