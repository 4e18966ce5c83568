//! The real machine, as far as it can be seen without CUDA.

use super::{DeviceFacts, DeviceOrder, NvmlFacts, System};

pub(crate) struct Linux;

impl System for Linux {
    fn is_simulated(&self) -> bool {
        false
    }

    fn nvml(&self) -> Result<NvmlFacts, String> {
        super::nvml::facts()
    }

    fn read_sysfs(&self, path: &str) -> Option<String> {
        std::fs::read_to_string(path).ok()
    }

    fn resolve_sysfs(&self, path: &str) -> Option<String> {
        std::fs::canonicalize(path)
            .ok()?
            .into_os_string()
            .into_string()
            .ok()
    }

    fn visible_devices(&self) -> Option<String> {
        std::env::var_os("CUDA_VISIBLE_DEVICES").map(|mask| mask.to_string_lossy().into_owned())
    }

    fn host_id(&self) -> String {
        std::env::var_os("NCCL_HOSTID")
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    }

    fn cpu_count(&self) -> usize {
        std::thread::available_parallelism().map_or(1, usize::from)
    }

    fn allowed_cpus(&self) -> std::io::Result<Vec<u32>> {
        super::affinity::allowed()
    }

    fn device_order(&self) -> DeviceOrder {
        match std::env::var_os("CUDA_DEVICE_ORDER") {
            Some(order) if order == "PCI_BUS_ID" => DeviceOrder::PciBusId,
            Some(order) if order != "FASTEST_FIRST" => DeviceOrder::Unknown,
            _ => DeviceOrder::FastestFirst,
        }
    }

    fn started_cuda_devices(&self) -> Option<Vec<DeviceFacts>> {
        super::cuda::child::devices_if_started()
    }

    fn cuda_devices_of_a_child(&self) -> Result<Vec<DeviceFacts>, String> {
        super::cuda::child::devices()
    }
}
