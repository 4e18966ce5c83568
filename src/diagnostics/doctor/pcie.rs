//! Compares each GPU's PCIe links with its card's, and with those of other GPUs of its model.

use super::findings::{Findings, Severity};
use crate::topology::{Gpu, Topology};

/// Returns whether the link is narrow, which explains a low rate. `current_width` is NVML's, read
/// under load.
pub(super) fn review(
    topology: &Topology,
    gpu: &Gpu,
    current_width: Option<u32>,
    findings: &mut Findings,
) -> bool {
    // Host copies do not use PCIe there, and its link is x1 by design.
    if gpu.c2c_gbs().is_some() {
        return false;
    }
    if gpu.pcie_path().iter().any(|link| link.is_assumed()) {
        findings.add(Severity::Info, gpu.ordinal(), "The PCIe speed that the system reports for GPUs {} is that of a virtual machine's emulated bridge or of an idle link, so plans use the card's own. `gpuferry tune` measures the real one.");
    }
    let same_model: Vec<&Gpu> = topology
        .gpus()
        .iter()
        .filter(|it| it.name() == gpu.name())
        .collect();
    review_generation(gpu, &same_model, findings);
    review_width(gpu, &same_model, current_width, findings)
}

fn lowest_generation(gpu: &Gpu) -> Option<u32> {
    gpu.pcie_path()
        .iter()
        .filter_map(|link| link.generation())
        .min()
}

fn review_generation(gpu: &Gpu, same_model: &[&Gpu], findings: &mut Findings) {
    const REMEDY: &str = "Check the slot's generation in the firmware, and any riser.";
    let Some(own) = lowest_generation(gpu) else {
        return;
    };
    let best = same_model
        .iter()
        .filter_map(|other| lowest_generation(other))
        .max()
        .unwrap_or(own);
    let card = gpu.card_generation.unwrap_or(own);
    if own < best {
        findings.add(Severity::Warning, gpu.ordinal(), format!("GPUs {{}} reach the host at PCIe Gen{own}, while others of the same model have Gen{best}. {REMEDY}"));
    } else if own < card {
        // A host that is one generation older than its cards is common, and has no fault to mend.
        let severity = if card - own == 1 && own >= 3 {
            Severity::Info
        } else {
            Severity::Warning
        };
        findings.add(
            severity,
            gpu.ordinal(),
            format!("GPUs {{}} are PCIe Gen{card} cards, and reach the host at Gen{own}. {REMEDY}"),
        );
    }
}

fn review_width(
    gpu: &Gpu,
    same_model: &[&Gpu],
    current_width: Option<u32>,
    findings: &mut Findings,
) -> bool {
    let widths = gpu.pcie_path().iter().filter_map(|link| link.width());
    let widest_slot = same_model
        .iter()
        .filter_map(|other| other.pcie_path()[0].width())
        .max();
    let (Some(narrowest), Some(card)) = (
        widths.chain(current_width).min(),
        gpu.card_width.max(widest_slot),
    ) else {
        return false;
    };
    if narrowest < card {
        findings.add(Severity::Warning, gpu.ordinal(), format!("GPUs {{}} have {card} PCIe lanes, and a narrow slot, riser or chipset link gives them x{narrowest}. Move them to slots wired to the CPU at full width, or reseat them."));
    }
    narrowest < card
}
