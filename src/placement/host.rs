//! The GPUs and cores that there are to hand out, found without initialising CUDA.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::error::counted;
use super::{Cores, PlacementError, Result, mask, numa};
use crate::driver::linux::Linux;
use crate::driver::{DeviceFacts, DeviceOrder, NvmlFacts, NvmlGpu, System};
use crate::{GpuUuid, PciAddress};

const MOST_SIMULATED_CORES: usize = 8192;

/// The GPUs that this process sees, and the cores that it may use.
#[derive(Clone, Debug)]
pub struct Host {
    pub(super) gpus: Vec<Device>,
    /// With the threads of a physical core next to each other.
    pub(super) cores: Vec<u32>,
    /// The entries in `CUDA_VISIBLE_DEVICES`, if it is set.
    pub(super) mask_entries: Option<usize>,
    /// The GPUs that the mask chooses from, if that is known.
    pub(super) unmasked_gpus: Option<usize>,
    pub(super) notes: Vec<String>,
    pub(super) simulated: bool,
}

/// A visible GPU or MIG slice.
#[derive(Clone, Debug)]
pub(super) struct Device {
    pub ordinal: usize,
    pub uuid: GpuUuid,
    pub memory_bytes: u64,
    pub numa_node: Option<u32>,
    /// The cores near it, whether or not this process may use them. Empty if unknown.
    pub near: Arc<BTreeSet<u32>>,
    /// Its place among the GPUs near those same cores, hidden ones included, and their number.
    pub seat: (usize, usize),
}

/// What NVML or CUDA says of a GPU.
#[derive(Clone, Copy)]
struct Found<'a> {
    uuid: GpuUuid,
    pci: Option<PciAddress>,
    memory_bytes: u64,
    nvml: Option<&'a NvmlGpu>,
}

impl Host {
    /// The real machine, as NVML, sysfs and the main thread's affinity show it. So call this
    /// before binding the main thread.
    ///
    /// Where only the driver knows the GPUs' order (mixed models, MIG, or no NVML), a forked child
    /// asks it, with a minute to answer. A host with no GPU is not an error, as it can still run
    /// CPU-only workers.
    ///
    /// # Errors
    /// [`PlacementError::Affinity`] if the system will not say which cores may be used.
    pub fn discover() -> Result<Self> {
        Self::gather(&Linux)
    }

    /// A simulated machine, under the mask that it was started with.
    ///
    /// # Errors
    /// As [`Host::discover`].
    #[cfg(feature = "sim")]
    pub fn simulated(simulator: &crate::sim::Simulator) -> Result<Self> {
        Self::gather(&crate::driver::sim::Sim::new(simulator))
    }

    /// The same host with only its first `count` cores. A simulated one may also be given more
    /// than it has.
    ///
    /// # Errors
    /// [`PlacementError::Invalid`] for 0, or for more than 8192 simulated cores, and
    /// [`PlacementError::DoesNotFit`] for more real cores than this process may use.
    pub fn with_core_count(mut self, count: usize) -> Result<Self> {
        let most = if self.simulated { MOST_SIMULATED_CORES } else { self.cores.len() };
        if !(1..=most).contains(&count) {
            let reason = format!("cannot plan with {count} cores here; give from 1 to {most}");
            return Err(match count == 0 || self.simulated {
                true => PlacementError::Invalid { reason },
                false => PlacementError::DoesNotFit { reason },
            });
        }
        let beyond = self.cores.iter().max().map_or(0, |last| last + 1)..;
        self.cores = self.cores.into_iter().chain(beyond).take(count).collect();
        Ok(self)
    }

    /// How many GPUs are visible.
    pub fn gpu_count(&self) -> usize {
        self.gpus.len()
    }

    /// The cores that there are to hand out.
    pub fn cores(&self) -> Cores {
        self.core_set(self.cores.clone())
    }

    pub(super) fn core_set(&self, numbers: Vec<u32>) -> Cores {
        Cores::new(numbers, self.simulated)
    }

    /// The cores near `gpu` that may be used.
    pub(super) fn cores_near(&self, gpu: &Device) -> Vec<u32> {
        self.cores.iter().copied().filter(|core| gpu.near.contains(core)).collect()
    }

    /// # Errors
    /// Why no GPU is visible, if none is.
    pub(super) fn require_a_gpu(&self) -> Result<()> {
        if !self.gpus.is_empty() {
            return Ok(());
        }
        let reason = match &self.notes[..] {
            [] => "the driver lists none; check `nvidia-smi`".into(),
            notes => notes.join("; "),
        };
        Err(PlacementError::NoGpu { reason })
    }

    pub(super) fn gather(system: &dyn System) -> Result<Self> {
        let mut cores = system.allowed_cpus().map_err(|error| PlacementError::Affinity {
            reason: format!(
                "cannot tell which cores may be used: {error}; let the container call sched_getaffinity"
            ),
        })?;
        numa::sort_by_physical_core(system, &mut cores);

        let nvml = system.nvml().unwrap_or_default();
        let mask = system.visible_devices();
        let (found, notes) = visible_gpus(system, &nvml, mask.as_deref());
        let all_near: Vec<(u32, Vec<u32>)> = (nvml.gpus.iter())
            .map(|gpu| (gpu.index, numa::locate(system, address(gpu), Some(gpu)).1))
            .collect();
        let describe = |(ordinal, gpu): (usize, Found)| {
            let (numa_node, near) = numa::locate(system, gpu.pci, gpu.nvml);
            let neighbours = || all_near.iter().filter(|(_, cores)| *cores == near);
            let own = gpu.nvml.map(|nvml| nvml.index);
            let place = neighbours().position(|(index, _)| Some(*index) == own);
            let seat = place.map_or((0, 1), |place| (place, neighbours().count()));
            let Found { uuid, memory_bytes, .. } = gpu;
            let near = Arc::new(near.into_iter().collect());
            Device { ordinal, uuid, memory_bytes, numa_node, near, seat }
        };
        // NVML's list has a MIG GPU once, however many slices it has.
        let is_countable = !nvml.gpus.is_empty() && nvml.gpus.iter().all(|gpu| !gpu.mig);
        Ok(Self {
            gpus: found.into_iter().enumerate().map(describe).collect(),
            cores,
            mask_entries: mask.map(|mask| mask::entries(mask.trim_end_matches(',')).len()),
            unmasked_gpus: is_countable.then_some(nvml.gpus.len()),
            notes,
            simulated: system.is_simulated(),
        })
    }
}

fn address(gpu: &NvmlGpu) -> Option<PciAddress> {
    PciAddress::parse(gpu.pci.as_deref()?)
}

fn uuid(gpu: &NvmlGpu) -> Option<GpuUuid> {
    GpuUuid::parse(gpu.uuid.as_deref()?)
}

/// By ordinal, with the reasons why any are missing.
fn visible_gpus<'a>(
    system: &dyn System,
    nvml: &'a NvmlFacts,
    mask: Option<&str>,
) -> (Vec<Found<'a>>, Vec<String>) {
    // Once CUDA has started, its numbers hold whatever the mask has become.
    let started = system.started_cuda_devices();
    if started.is_none() && mask.is_some_and(|mask| mask.trim().is_empty()) {
        return (Vec::new(), vec!["CUDA_VISIBLE_DEVICES is empty, which hides every GPU".into()]);
    }
    let listed = listed_by_address(nvml).filter(|_| started.is_none());
    let mut notes = Vec::new();
    if let Some(all) = &listed {
        let uuids: Vec<GpuUuid> = all.iter().map(|gpu| gpu.uuid).collect();
        let reading = mask.map(|mask| mask::read(mask, &uuids));
        let (shown, note) =
            reading.map_or_else(|| ((0..all.len()).collect(), None), |it| (it.shown, it.note));
        // The order changes which GPU an index means, but not which entries are dropped.
        notes.extend(note);
        if shown.is_empty() || mask.is_some_and(mask::is_by_uuid) || is_by_address(system, nvml) {
            return (shown.into_iter().map(|index| all[index]).collect(), notes);
        }
    }
    let devices = started.map_or_else(|| system.cuda_devices_of_a_child(), Ok);
    let entries = mask::entries(mask.unwrap_or_default().trim_end_matches(','));
    match &devices {
        Err(reason) => notes.push(reason.clone()),
        Ok(devices) if listed.is_none() && devices.len() < entries.len() => {
            let why = format!(
                "is not taken by the driver, which shows {}",
                counted(devices.len(), "GPU")
            );
            notes.push(mask::dropped(&entries[devices.len()..], &why));
        }
        Ok(_) => {}
    }
    let names_slices = mask.is_some_and(|mask| mask.trim_start().starts_with("MIG-"));
    let found = devices.unwrap_or_default().into_iter().map(|gpu| join(gpu, nvml, names_slices));
    (found.collect(), notes)
}

/// `None` unless NVML's list is whole, and is of the same devices as CUDA's.
fn listed_by_address(nvml: &NvmlFacts) -> Option<Vec<Found<'_>>> {
    let describe = |gpu| {
        let (uuid, pci) = (uuid(gpu)?, Some(address(gpu)?));
        Some(Found { uuid, pci, memory_bytes: gpu.memory_bytes?, nvml: Some(gpu) })
            .filter(|_| !gpu.mig)
    };
    let mut all: Vec<Found> = nvml.gpus.iter().map(describe).collect::<Option<_>>()?;
    all.sort_by_key(|gpu| gpu.pci);
    Some(all).filter(|all| !all.is_empty() && nvml.lost.is_empty())
}

/// Whether CUDA's order is that of the PCI addresses.
fn is_by_address(system: &dyn System, nvml: &NvmlFacts) -> bool {
    match system.device_order() {
        DeviceOrder::PciBusId => true,
        DeviceOrder::FastestFirst => {
            nvml.gpus.windows(2).all(|pair| pair[0].name.is_some() && pair[0].name == pair[1].name)
        }
        DeviceOrder::Unknown => false,
    }
}

/// A MIG slice has a UUID of its own and its parent's address.
fn join(cuda: DeviceFacts, nvml: &NvmlFacts, names_slices: bool) -> Found<'_> {
    let pci = PciAddress::parse(&cuda.pci);
    let is_same = |gpu: &NvmlGpu| uuid(gpu).map(|uuid| uuid.to_bytes() == cuda.uuid);
    let nvml = (nvml.gpus.iter().find(|gpu| is_same(gpu) == Some(true)))
        .or_else(|| nvml.gpus.iter().find(|gpu| pci.is_some() && address(gpu) == pci));
    let is_slice = match nvml.and_then(is_same) {
        Some(is_same) => !is_same,
        None => names_slices || cuda.name.contains(" MIG "),
    };
    Found { uuid: GpuUuid::new(cuda.uuid, is_slice), pci, memory_bytes: cuda.memory_bytes, nvml }
}
