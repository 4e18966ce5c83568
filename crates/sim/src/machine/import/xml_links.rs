//! The PCIe links of an NCCL topology, some of whose stated speeds are not real.

use roxmltree::Node;

use super::xml_attributes as attributes;
use crate::machine::assumptions::Topic;
use crate::machine::description::Machine;
use crate::machine::error::MachineError;
use crate::machine::model::Model;
use crate::machine::wiring::Pcie;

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
    if link == Pcie::PLACEHOLDER {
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
    let is_emulated = is_emulated(pci, link)?;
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

/// The library applies the same rule to sysfs.
fn is_emulated(bridge: Node, stated: Pcie) -> Result<bool, MachineError> {
    Ok(
        match (
            attributes::hex(bridge, "vendor")?,
            attributes::hex(bridge, "device")?,
        ) {
            // QEMU, VMware and Hyper-V.
            (Some(0x1b36 | 0x15ad | 0x1414), _) => true,
            // The TI XIO3130 switch and the Intel IOH root port, which QEMU imitates.
            (Some(0x104c), Some(0x8232 | 0x8233)) | (Some(0x8086), Some(0x3420)) => true,
            // Intel, AMD, ASMedia, PLX, Broadcom and Pericom, whose real bridges carry x1 risers.
            (Some(0x8086 | 0x1022 | 0x1b21 | 0x10b5 | 0x1000 | 0x12d8), _) => false,
            _ => stated == Pcie::PLACEHOLDER,
        },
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
