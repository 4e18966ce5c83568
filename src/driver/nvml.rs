//! Facts from NVML. Any query may be refused, so every one is optional.

use std::ffi::c_ulong;

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::{NvmlFacts, NvmlGpu};

/// nvml.h's limit, which is higher than the wrapper's.
const MOST_NVLINKS: u32 = 36;
const REMOTE_IS_SWITCH: u32 = 2;
const AFFINITY_SCOPE_NODE: u32 = 0;
/// Room for 4,096 cores or nodes.
const MASK_WORDS: usize = 64;

/// NVML is started afresh each time, so the answers also hold in a forked child.
pub(super) fn facts() -> Result<NvmlFacts, String> {
    let nvml = Nvml::init().map_err(|error| error.to_string())?;
    let mut facts =
        NvmlFacts { driver_version: nvml.sys_driver_version().ok(), ..NvmlFacts::default() };
    let mut devices = Vec::new();
    for index in 0..nvml.device_count().map_err(|error| error.to_string())? {
        match nvml.device_by_index(index) {
            Ok(device) => devices.push((index, device)),
            Err(NvmlError::NoPermission) => {}
            Err(_) => facts.lost.push(index),
        }
    }
    let members = |mask: Vec<c_ulong>| {
        (0..mask.len() as u32 * c_ulong::BITS)
            .filter(|bit| mask[(bit / c_ulong::BITS) as usize] >> (bit % c_ulong::BITS) & 1 == 1)
            .collect()
    };
    for (index, device) in &devices {
        let others = devices.iter().filter(|(other, _)| other != index);
        facts.gpus.push(NvmlGpu {
            index: *index,
            name: device.name().ok(),
            uuid: device.uuid().ok(),
            pci: device.pci_info().ok().map(|pci| pci.bus_id),
            memory_bytes: device.memory_info().ok().map(|it| it.total.saturating_sub(it.reserved)),
            mig: device.mig_mode().is_ok_and(|mode| mode.current != 0),
            pcie_generation: device.max_pcie_link_gen().ok(),
            pcie_width: device.max_pcie_link_width().ok(),
            current_pcie_width: device.current_pcie_link_width().ok(),
            cpus: device.cpu_affinity(MASK_WORDS).map(members).unwrap_or_default(),
            memory_nodes: device
                .memory_affinity(MASK_WORDS, AFFINITY_SCOPE_NODE)
                .map(members)
                .unwrap_or_default(),
            nvlinks: (0..MOST_NVLINKS).filter_map(|link| far_end(device, link)).collect(),
            levels: others
                .filter_map(|(other, peer)| Some((*other, level(device, peer)?)))
                .collect(),
        });
    }
    Ok(facts)
}

/// `None` for a link that is not active. In a VM a switch's address may be missing.
fn far_end(device: &Device, link: u32) -> Option<Option<String>> {
    let wrapper = device.link_wrapper_for(link);
    wrapper.is_active().ok().filter(|&active| active)?;
    // The wrapper's own `remote_device_type` loses the answer.
    let mut kind = 0;
    let is_switch =
        device.nvml().lib().nvmlDeviceGetNvLinkRemoteDeviceType.as_ref().is_ok_and(|query| {
            // SAFETY: the handle lives as long as `device`, and the call writes one enum.
            unsafe { query(device.handle(), link, &mut kind) == 0 && kind == REMOTE_IS_SWITCH }
        });
    Some(wrapper.remote_pci_info().ok().filter(|_| !is_switch).map(|pci| pci.bus_id))
}

/// The wrapper's own version takes one of the devices by value.
fn level(a: &Device, b: &Device) -> Option<u32> {
    let query = a.nvml().lib().nvmlDeviceGetTopologyCommonAncestor.as_ref().ok()?;
    let mut level = 0;
    // SAFETY: the handles live as long as the devices, and the call writes one enum.
    (unsafe { query(a.handle(), b.handle(), &mut level) } == 0).then_some(level)
}
