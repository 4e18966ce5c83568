//! The PCIe links of an NCCL topology, some of whose stated speeds are not real.

use roxmltree::Node;

use super::xml_attributes as attributes;
use crate::machine::assumptions::Topic;
use crate::machine::description::Machine;
use crate::machine::error::MachineError;
use crate::machine::model::Model;
use crate::machine::wiring::Pcie;

/// What a hypervisor's port reports when it has not been given a speed: 2.5 GT/s x1.
const PLACEHOLDER: Pcie = Pcie { generation: 1, width: 1 };

/// A GPU's own link.
pub(super) fn of_gpu(
    pci: Node,
    model: &Model,
    machine: &mut Machine,
) -> Result<Pcie, MachineError> {
    let link = stated(pci, model.pcie_generation, model.pcie_width, machine)?;
    if link.generation > 1 {
        return Ok(link);
    }
    let generation = model.pcie_generation;
    if link == PLACEHOLDER {
        let width = model.pcie_width;
        machine.assumptions.add(Topic::Other, format!("A GPU's link of 2.5 GT/s x1 is taken to be the claim of a virtual machine's emulated port, and to be Gen{generation} x{width} in fact; for a real x1 riser, set pcie and width in a machine file."));
        return Ok(Pcie { generation, width });
    }
    machine.assumptions.add(Topic::Generation, format!("A GPU's link of 2.5 GT/s is taken to be idle, and to run at Gen{generation} under load; set it with --pcie."));
    Ok(Pcie { generation, ..link })
}

/// The uplink of a switch, above a GPU of this model whose own link is `below`.
pub(super) fn of_switch(
    pci: Node,
    model: &Model,
    below: Pcie,
    machine: &mut Machine,
) -> Result<Pcie, MachineError> {
    let link = stated(pci, model.pcie_generation, 16, machine)?;
    let is_emulated = match attributes::hex(pci, "vendor")? {
        Some(vendor) => is_emulated_bridge(vendor, attributes::hex(pci, "device")?),
        None => link == PLACEHOLDER,
    };
    let Pcie { generation, width } = link;
    if is_emulated && (generation < below.generation || width < below.width) {
        machine.assumptions.add(Topic::Other, format!("A bridge that claims Gen{generation} x{width} is taken to be emulated by a hypervisor, and to be as fast as the GPU below it; change that in a machine file."));
        return Ok(below);
    }
    if generation == 1 {
        machine.assumptions.add(Topic::Generation, format!("A bridge's link of 2.5 GT/s x{width} is taken to be real, since no hypervisor is known to emulate that bridge; if it was idle, set it with --pcie."));
    }
    Ok(link)
}

/// The bridges of QEMU (its own, and the TI XIO3130 and Intel IOH that it imitates), VMware and Hyper-V.
fn is_emulated_bridge(vendor: u32, device: Option<u32>) -> bool {
    matches!(
        (vendor, device),
        (0x1b36 | 0x15ad | 0x1414, _) | (0x104c, Some(0x8232 | 0x8233)) | (0x8086, Some(0x3420))
    )
}

/// The link as the element states it, with these defaults for what it leaves out.
fn stated(
    pci: Node,
    generation: u32,
    width: u32,
    machine: &mut Machine,
) -> Result<Pcie, MachineError> {
    let mut link = Pcie { generation, width };
    match attributes::generation(pci)? {
        Some(stated) => link.generation = stated,
        None => machine.note_assumed_generation(generation),
    }
    match attributes::width(pci)? {
        Some(stated) => link.width = stated,
        None => machine.assumptions.add(Topic::Other, format!("PCIe links of unstated width are taken to have {width} lanes; change that in a machine file.")),
    }
    Ok(link)
}
