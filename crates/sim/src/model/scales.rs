//! Factors on the model's constants, for a machine that is unlike the published ones.

/// Each multiplies the rate or the time of its name.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scales {
    pub upload_rate: f64,
    pub download_rate: f64,
    pub pcie_peer_rate: f64,
    pub socket_rate: f64,
    pub node_memory_rate: f64,
    pub nvlink_rate: f64,
    pub local_rate: f64,
    pub driver_copy_rate: f64,
    pub nccl_rate: f64,

    pub call_time: f64,
    pub copy_startup: f64,
    pub driver_copy_startup: f64,
    pub nccl_startup: f64,
    pub nccl_group_thread: f64,
    pub handover_between_gpus: f64,
    pub handover_within_gpu: f64,
    pub host_notice: f64,
}

impl Scales {
    /// Each factor is from 0.5 to 2, and as likely to halve as to double.
    pub fn random(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self::from_fn(|| 2f64.powf(2.0 * random.f64() - 1.0))
    }

    fn from_fn(mut factor: impl FnMut() -> f64) -> Self {
        Self {
            upload_rate: factor(),
            download_rate: factor(),
            pcie_peer_rate: factor(),
            socket_rate: factor(),
            node_memory_rate: factor(),
            nvlink_rate: factor(),
            local_rate: factor(),
            driver_copy_rate: factor(),
            nccl_rate: factor(),
            call_time: factor(),
            copy_startup: factor(),
            driver_copy_startup: factor(),
            nccl_startup: factor(),
            nccl_group_thread: factor(),
            handover_between_gpus: factor(),
            handover_within_gpu: factor(),
            host_notice: factor(),
        }
    }
}

impl Default for Scales {
    fn default() -> Self {
        Self::from_fn(|| 1.0)
    }
}
