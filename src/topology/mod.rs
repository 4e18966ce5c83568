//! What is there: GPUs, links and NUMA nodes, as plain data.

mod discover;
mod ids;
#[cfg(feature = "sim")]
mod replica;
pub(crate) mod sysfs;

use std::fmt;

pub use ids::{GpuUuid, PciAddress};

use crate::error::{Error, Result};

/// The visible GPUs and how they are wired. Finding it out creates no context.
#[derive(Clone, Debug, PartialEq)]
pub struct Topology {
    gpus: Vec<Gpu>,
    /// Row by row, from each GPU to each.
    pairs: Vec<Pair>,
    simulated: bool,
    pub(crate) cuda_version: u32,
    pub(crate) driver_version: Option<String>,
    pub(crate) cpu_count: usize,
    /// Why NVML could not be asked.
    pub(crate) nvml_failure: Option<String>,
    /// The `nvidia-smi` indices of the GPUs that CUDA does not show.
    pub(crate) hidden: Vec<u32>,
    /// And of those that have stopped answering.
    pub(crate) lost: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Pair {
    level: Link,
    /// Straight between the two, not through a switch.
    nvlinks: u32,
    peer_access: bool,
}

/// One GPU, or one MIG slice.
#[derive(Clone, Debug, PartialEq)]
pub struct Gpu {
    ordinal: usize,
    smi_index: Option<u32>,
    uuid: GpuUuid,
    pci: PciAddress,
    name: String,
    memory_bytes: u64,
    compute_capability: (u32, u32),
    numa_node: Option<u32>,
    cpus: Vec<u32>,
    pcie_path: Vec<PcieLink>,
    nvswitch_links: u32,
    /// The lanes that the card itself has.
    pub(crate) card_width: Option<u32>,
    /// Whether the IOMMU translates its DMA.
    pub(crate) behind_iommu: bool,
}

/// One link of the PCIe tree, at the most that both of its ends allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PcieLink {
    id: usize,
    generation: Option<u32>,
    width: Option<u32>,
}

/// How two GPUs are joined, as `nvidia-smi topo -m` puts it and prints it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Link {
    /// By so many NVLinks, straight or through an NVSwitch.
    NvLink(u32),
    /// By one PCIe switch.
    Pix,
    /// By several PCIe switches.
    Pxb,
    /// By a host bridge. Also the guess where the system says nothing.
    Phb,
    /// By different host bridges of one NUMA node.
    Node,
    /// By the link between NUMA nodes, which may or may not be sockets.
    Sys,
}

impl Link {
    /// Larger for GPUs that are further apart.
    pub(crate) fn distance(self) -> usize {
        let levels = [Self::Pix, Self::Pxb, Self::Phb, Self::Node, Self::Sys];
        levels.iter().position(|&level| level == self).map_or(0, |index| index + 1)
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self {
            Self::NvLink(count) => format!("NV{count}"),
            level => format!("{level:?}").to_uppercase(),
        })
    }
}

impl Topology {
    /// The GPUs, by CUDA ordinal.
    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    /// The GPU with this CUDA ordinal.
    ///
    /// # Errors
    /// [`Error::UnknownGpu`] if there is none.
    pub fn gpu(&self, ordinal: usize) -> Result<&Gpu> {
        self.gpus.get(ordinal).ok_or_else(|| self.unknown(&ordinal.to_string()))
    }

    /// The GPU that goes by `name`: a CUDA ordinal, a UUID or its unique prefix, a PCI address,
    /// or `smi:N` for its number in `nvidia-smi`.
    ///
    /// # Errors
    /// [`Error::UnknownGpu`] unless exactly one does.
    pub fn find(&self, name: &str) -> Result<&Gpu> {
        let wanted = name.trim().to_lowercase();
        let goes_by = |gpu: &&Gpu| {
            let uuid = gpu.uuid.to_string().to_lowercase();
            // A short number is a mistyped ordinal, not the start of a UUID.
            if let Some(ordinal) = wanted.parse::<usize>().ok().filter(|_| wanted.len() < 4) {
                gpu.ordinal == ordinal
            } else if let Some(index) = wanted.strip_prefix("smi:") {
                index.parse().is_ok_and(|index| gpu.smi_index == Some(index))
            } else if let Some(pci) = PciAddress::parse(&wanted) {
                gpu.pci == pci
            } else {
                (wanted.len() > 4 && uuid.starts_with(&wanted))
                    || (!wanted.is_empty() && uuid[4..].starts_with(&wanted))
            }
        };
        let mut found = self.gpus.iter().filter(goes_by);
        found.next().filter(|_| found.next().is_none()).ok_or_else(|| self.unknown(name))
    }

    fn unknown(&self, name: &str) -> Error {
        Error::UnknownGpu { name: name.into(), count: self.gpus.len() }
    }

    fn pair(&self, from: usize, to: usize) -> Option<&Pair> {
        let count = self.gpus.len();
        (from != to && from < count && to < count).then(|| &self.pairs[from * count + to])
    }

    /// How two GPUs are joined. `None` unless they are two different, visible GPUs.
    pub fn link(&self, a: usize, b: usize) -> Option<Link> {
        let pair = self.pair(a, b)?;
        Some(match pair.nvlinks + self.gpus[a].nvswitch_links.min(self.gpus[b].nvswitch_links) {
            0 => pair.level,
            count => Link::NvLink(count),
        })
    }

    /// How two GPUs are joined by PCIe, whatever NVLinks they have.
    pub fn link_without_nvlink(&self, a: usize, b: usize) -> Option<Link> {
        self.pair(a, b).map(|pair| pair.level)
    }

    /// Whether the driver claims that `from` can reach `to`'s memory. It is only a claim:
    /// gpuferry sends real bytes across before it believes it.
    pub fn peer_access(&self, from: usize, to: usize) -> bool {
        self.pair(from, to).is_some_and(|pair| pair.peer_access)
    }

    /// Every two GPUs, the later first, with how far apart they are.
    pub(crate) fn distances(&self) -> impl Iterator<Item = ((usize, usize), impl Ord + Copy)> {
        let pairs = (0..self.gpus.len()).flat_map(|from| (0..from).rev().map(move |to| (from, to)));
        let distance = |from, to| {
            [self.link(from, to), self.link_without_nvlink(from, to)]
                .map(|link| link.map(Link::distance))
        };
        pairs.map(move |(from, to)| ((from, to), distance(from, to)))
    }

    /// The ordinals of the two GPUs that are furthest apart, or of the only one twice.
    pub fn most_distant_pair(&self) -> (usize, usize) {
        self.distances().max_by_key(|(_, distance)| *distance).map_or((0, 0), |(pair, _)| pair)
    }

    /// The NVLinks that run straight between two GPUs.
    pub(crate) fn direct_nvlinks(&self, a: usize, b: usize) -> u32 {
        self.pair(a, b).map_or(0, |pair| pair.nvlinks)
    }

    /// Whether this is a simulated machine, whose figures are predictions.
    pub fn is_simulated(&self) -> bool {
        self.simulated
    }
}

impl Gpu {
    /// Its number in CUDA, which is how gpuferry names GPUs.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// Its number in `nvidia-smi`, which often differs. A MIG slice has its parent's.
    pub fn smi_index(&self) -> Option<u32> {
        self.smi_index
    }

    /// Its UUID.
    pub fn uuid(&self) -> GpuUuid {
        self.uuid
    }

    /// Its PCI address. MIG slices share their parent's.
    pub fn pci(&self) -> PciAddress {
        self.pci
    }

    /// Its model's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How much memory it has.
    pub fn memory_bytes(&self) -> u64 {
        self.memory_bytes
    }

    /// Its compute capability, major and minor.
    pub fn compute_capability(&self) -> (u32, u32) {
        self.compute_capability
    }

    /// The nearest NUMA node, if the system says.
    pub fn numa_node(&self) -> Option<u32> {
        self.numa_node
    }

    /// The nearest cores. Empty if the system does not say.
    pub fn cpus(&self) -> &[u32] {
        &self.cpus
    }

    /// The links from the GPU's own up to its root port. Each after the first is a switch's uplink.
    pub fn pcie_path(&self) -> &[PcieLink] {
        &self.pcie_path
    }

    /// How many of its NVLinks go to an NVSwitch.
    pub fn nvswitch_links(&self) -> u32 {
        self.nvswitch_links
    }
}

impl PcieLink {
    /// A number that is the same in the paths of all GPUs that share this link.
    pub fn id(&self) -> usize {
        self.id
    }

    /// Its PCIe generation, if the system says.
    pub fn generation(&self) -> Option<u32> {
        self.generation
    }

    /// Its lanes, if the system says.
    pub fn width(&self) -> Option<u32> {
        self.width
    }
}
