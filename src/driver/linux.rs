//! The real machine, as far as it can be seen without CUDA.

use super::{NvmlFacts, System};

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
        std::fs::canonicalize(path).ok()?.into_os_string().into_string().ok()
    }

    fn visible_devices(&self) -> Option<String> {
        std::env::var_os("CUDA_VISIBLE_DEVICES").map(|mask| mask.to_string_lossy().into_owned())
    }

    fn cpu_count(&self) -> usize {
        std::thread::available_parallelism().map_or(1, usize::from)
    }
}
