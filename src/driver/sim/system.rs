//! NVML, sysfs and the CPUs of a simulated machine.

use gpuferry_sim::Part;
use gpuferry_sim::raw::NvLinkEnd;

use super::{Sim, device_facts};
use crate::driver::{DeviceFacts, DeviceOrder, Driver, NvmlFacts, NvmlGpu, System};

const NVML_NO_PERMISSION: i32 = 4;

impl Sim {
    fn nvml_gpu(&self, index: u32) -> NvmlGpu {
        let nvml = &self.0;
        let far_end = |end: &NvLinkEnd| {
            if let NvLinkEnd::Gpu(pci) = end {
                Some(pci.to_string())
            } else {
                None
            }
        };
        let others = (0..nvml.nvml_count()).filter(|&other| other != index);
        NvmlGpu {
            index,
            name: nvml.nvml_query(index, |gpu| gpu.name).ok(),
            uuid: nvml
                .nvml_query(index, |gpu| format!("GPU-{}", gpu.uuid))
                .ok(),
            pci: nvml.nvml_query(index, |gpu| gpu.pci.to_string()).ok(),
            memory_bytes: nvml.nvml_query(index, |gpu| gpu.memory_bytes).ok(),
            mig: nvml.nvml_query(index, |gpu| gpu.mig).unwrap_or(false),
            pcie_generation: nvml.nvml_query(index, |gpu| gpu.pcie.generation).ok(),
            pcie_width: nvml.nvml_query(index, |gpu| gpu.pcie.width).ok(),
            current_pcie_width: nvml.nvml_current_width(index).ok(),
            c2c_mbs: nvml
                .nvml_query(index, |gpu| gpu.c2c)
                .ok()
                .flatten()
                .map(|c2c| c2c.total_mbs()),
            cpus: nvml.nvml_query(index, |gpu| gpu.cpus).unwrap_or_default(),
            memory_nodes: nvml
                .nvml_query(index, |gpu| gpu.numa_node.into_iter().collect())
                .unwrap_or_default(),
            nvlinks: nvml
                .nvml_query(index, |gpu| gpu.nvlinks.iter().map(far_end).collect())
                .unwrap_or_default(),
            levels: others
                .filter_map(|other| {
                    Some((other, 10 * (nvml.nvml_level(index, other).ok()? as u32 + 1)))
                })
                .collect(),
        }
    }
}

impl System for Sim {
    fn is_simulated(&self) -> bool {
        true
    }

    fn nvml(&self) -> Result<NvmlFacts, String> {
        if self.0.is_missing(Part::Nvml) {
            return Err("libnvidia-ml.so.1 is not installed".into());
        }
        self.0
            .nvml_init()
            .map_err(|code| format!("nvmlInit gave {code}"))?;
        let mut facts = NvmlFacts::default();
        for index in 0..self.0.nvml_count() {
            match self.0.nvml_device(index) {
                Ok(_) => facts.gpus.push(self.nvml_gpu(index)),
                Err(NVML_NO_PERMISSION) => {}
                Err(_) => facts.lost.push(index),
            }
        }
        Ok(facts)
    }

    fn read_sysfs(&self, path: &str) -> Option<String> {
        self.0.read_sysfs(path)
    }

    fn resolve_sysfs(&self, path: &str) -> Option<String> {
        self.0.resolve_sysfs(path)
    }

    fn visible_devices(&self) -> Option<String> {
        self.0.visible_devices()
    }

    fn host_id(&self) -> String {
        self.0.host_id()
    }

    fn cpu_count(&self) -> usize {
        self.0.cpu_count() as usize
    }

    fn allowed_cpus(&self) -> std::io::Result<Vec<u32>> {
        Ok((0..self.0.cpu_count().max(1)).collect())
    }

    fn device_order(&self) -> DeviceOrder {
        // A machine file may put even equal GPUs in any order.
        if self.0.was_asked_for_pci_order() {
            DeviceOrder::PciBusId
        } else if self.0.has_equal_gpus_in_pci_order() {
            DeviceOrder::FastestFirst
        } else {
            DeviceOrder::Unknown
        }
    }

    fn started_cuda_devices(&self) -> Option<Vec<DeviceFacts>> {
        self.0.is_initialized().then(|| self.devices().ok())?
    }

    fn cuda_devices_of_a_child(&self) -> Result<Vec<DeviceFacts>, String> {
        Ok(self
            .0
            .devices_of_a_child()
            .into_iter()
            .map(device_facts)
            .collect())
    }
}
