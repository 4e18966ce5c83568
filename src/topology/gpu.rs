//! One GPU.

use super::ids::{GpuUuid, PciAddress};
use super::link::PcieLink;
use super::pcie::usual_generation;

/// One GPU, or one MIG slice.
#[derive(Clone, Debug, PartialEq)]
pub struct Gpu {
    pub(super) ordinal: usize,
    pub(super) smi_index: Option<u32>,
    pub(super) uuid: GpuUuid,
    pub(super) pci: PciAddress,
    pub(super) name: String,
    pub(super) memory_bytes: u64,
    pub(super) compute_capability: (u32, u32),
    pub(super) numa_node: Option<u32>,
    pub(super) cpus: Vec<u32>,
    pub(super) pcie_path: Vec<PcieLink>,
    pub(super) nvswitch_links: u32,
    pub(super) c2c_gbs: Option<f64>,
    /// Its active NVLinks, including those to GPUs that CUDA hides.
    pub(crate) nvlink_count: u32,
    /// The PCIe generation of the card itself.
    pub(crate) card_generation: Option<u32>,
    /// The lanes that the card itself has.
    pub(crate) card_width: Option<u32>,
    /// Whether the IOMMU translates its DMA.
    pub(crate) behind_iommu: bool,
}

impl Gpu {
    /// Its number in CUDA, which is how gpuferry names GPUs.
    ///
    /// ```
    /// # use gpuferry::{*, sim::*};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dgx1-v100")?))?;
    /// # let topology = ferry.topology();
    /// assert_eq!(topology.gpu(5)?.ordinal(), 5);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// Its number in `nvidia-smi`, which often differs. A MIG slice has its parent's.
    ///
    /// ```
    /// # use gpuferry::{*, sim::*};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dgx1-v100")?))?;
    /// # let topology = ferry.topology();
    /// assert_eq!(topology.gpu(5)?.smi_index(), Some(5));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn smi_index(&self) -> Option<u32> {
        self.smi_index
    }

    /// Its UUID.
    ///
    /// ```
    /// # use gpuferry::{*, sim::*};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dgx1-v100")?))?;
    /// # let topology = ferry.topology();
    /// assert!(topology.gpu(5)?.uuid().to_string().starts_with("GPU-"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn uuid(&self) -> GpuUuid {
        self.uuid
    }

    /// Its PCI address. MIG slices share their parent's.
    ///
    /// ```
    /// # use gpuferry::{*, sim::*};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dgx1-v100")?))?;
    /// # let topology = ferry.topology();
    /// assert_eq!(topology.gpu(5)?.pci().to_string(), "0000:60:00.0");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn pci(&self) -> PciAddress {
        self.pci
    }

    /// Its model's name.
    ///
    /// ```
    /// # use gpuferry::{*, sim::*};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dgx1-v100")?))?;
    /// # let topology = ferry.topology();
    /// assert_eq!(topology.gpu(5)?.name(), "Tesla V100-SXM2-32GB");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How much memory it has.
    ///
    /// ```
    /// # use gpuferry::{*, sim::*};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dgx1-v100")?))?;
    /// # let topology = ferry.topology();
    /// assert_eq!(topology.gpu(5)?.memory_bytes(), 32 << 30);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn memory_bytes(&self) -> u64 {
        self.memory_bytes
    }

    /// Its compute capability, major and minor.
    ///
    /// ```
    /// # use gpuferry::{*, sim::*};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dgx1-v100")?))?;
    /// # let topology = ferry.topology();
    /// assert_eq!(topology.gpu(5)?.compute_capability(), (7, 0));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn compute_capability(&self) -> (u32, u32) {
        self.compute_capability
    }

    /// The nearest NUMA node, if the system says.
    ///
    /// ```
    /// # use gpuferry::{*, sim::*};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dgx1-v100")?))?;
    /// # let topology = ferry.topology();
    /// assert_eq!(topology.gpu(5)?.numa_node(), Some(1));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn numa_node(&self) -> Option<u32> {
        self.numa_node
    }

    /// The nearest cores. Empty if the system does not say.
    ///
    /// ```
    /// # use gpuferry::{*, sim::*};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dgx1-v100")?))?;
    /// # let topology = ferry.topology();
    /// assert_eq!(topology.gpu(5)?.cpus(), Vec::from_iter(40..80));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn cpus(&self) -> &[u32] {
        &self.cpus
    }

    /// The links from the GPU's own up to its root port. Each after the first is a switch's uplink.
    ///
    /// ```
    /// # use gpuferry::{*, sim::*};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dgx1-v100")?))?;
    /// # let topology = ferry.topology();
    /// assert_eq!(topology.gpu(5)?.pcie_path().len(), 2); // its own link, and its switch's uplink
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn pcie_path(&self) -> &[PcieLink] {
        &self.pcie_path
    }

    /// How many of its NVLinks go to an NVSwitch.
    ///
    /// ```
    /// # use gpuferry::{*, sim::*};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dgx1-v100")?))?;
    /// # let topology = ferry.topology();
    /// assert_eq!(topology.gpu(5)?.nvswitch_links(), 0); // a mesh
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn nvswitch_links(&self) -> u32 {
        self.nvswitch_links
    }

    /// The rated GB/s, in each direction, of its chip-to-chip link to a Grace CPU, if it has one.
    /// Host copies then use that link and not PCIe.
    ///
    /// ```
    /// # use gpuferry::{*, sim::*};
    /// let machine = Machine::preset("1xh100")?.with_hints(&Hints::default().gpu("gh200"))?;
    /// let grace = Ferry::simulated(&Simulator::new(&machine))?;
    /// assert_eq!(grace.topology().gpu(0)?.c2c_gbs(), Some(447.12));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn c2c_gbs(&self) -> Option<f64> {
        self.c2c_gbs
    }

    /// The PCIe generation to plan with where the system gives none.
    pub(crate) fn usual_generation(&self) -> u32 {
        usual_generation(self.compute_capability)
    }
}
