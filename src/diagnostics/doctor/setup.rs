//! Reviews the software's set-up: NVML, hidden GPUs, numbering and the IOMMU.

use super::findings::{Findings, Severity};
use crate::excerpt::excerpt;
use crate::topology::{Gpu, Topology};

/// `mask` is `CUDA_VISIBLE_DEVICES`.
pub(super) fn review(topology: &Topology, mask: Option<&str>, findings: &mut Findings) {
    if let Some(reason) = &topology.nvml_failure {
        findings.add(Severity::Warning, reason, "NVML cannot be used ({}), so NVLinks and nvidia-smi's numbering are unknown. Install it with the driver, give the container the `utility` capability, or run `gpuferry tune`.");
    }
    for index in &topology.hidden {
        match mask.map(excerpt) {
            Some(mask) => findings.add(Severity::Warning, index, format!("GPUs {{}} of nvidia-smi are hidden by CUDA_VISIBLE_DEVICES={mask}. Unset it to use them; under SLURM, bind GPUs to the job and not to each task (--gpu-bind=none).")),
            None => findings.add(Severity::Warning, index, "CUDA does not show GPUs {} of nvidia-smi. Check their MIG mode, and the container's devices."),
        }
    }
    for index in &topology.lost {
        findings.add(Severity::Error, index, "GPUs {} of nvidia-smi do not answer, and may have fallen off the bus. Look for Xid lines in `dmesg`, check their power, and reboot.");
    }
    for gpu in topology.gpus() {
        review_gpu(topology, gpu, findings);
    }
}

fn review_gpu(topology: &Topology, gpu: &Gpu, findings: &mut Findings) {
    let ordinal = gpu.ordinal();
    if let Some(index) = gpu.smi_index().filter(|&index| index as usize != ordinal) {
        findings.add(Severity::Warning, format!("CUDA's {ordinal} is nvidia-smi's {index}"), "The two numberings disagree: {}. Name GPUs by UUID or as smi:N, or set CUDA_DEVICE_ORDER=PCI_BUS_ID and unset CUDA_VISIBLE_DEVICES.");
    }
    let has_pcie_peer = |other| {
        topology.peer_access(ordinal, other)
            && topology.link(ordinal, other) == topology.link_without_nvlink(ordinal, other)
    };
    if gpu.behind_iommu && (0..topology.gpus().len()).any(has_pcie_peer) {
        findings.add(Severity::Warning, ordinal, "The IOMMU translates DMA for GPUs {}. On bare metal that can corrupt PCIe peer copies silently, even after a good probe. Boot with iommu=pt or turn it off; until then set GPUFERRY_DISABLE=direct or GPUFERRY_VERIFY=1.");
    }
    if gpu.numa_node().is_none() && topology.gpus().len() > 1 {
        findings.add(Severity::Info, ordinal, "The NUMA node of GPUs {} is unknown, as is usual in a VM, so the topology may not be the real one. `gpuferry tune` measures it.");
    }
}
