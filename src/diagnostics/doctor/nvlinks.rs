//! Compares each GPU's NVLinks with its model's, and with those of other GPUs of its model.
//!
//! A container or a VM may see only part of a machine, and cards may be installed without bridges.
//! So having fewer links than the model is not a fault by itself.

use super::findings::{Findings, Severity};
use crate::topology::{Gpu, Link, Topology};

const CHECK_LINKS: &str = "Run `nvidia-smi nvlink --status`, look for Xid lines in `dmesg`, and reset the GPUs; with an NVSwitch, restart nvidia-fabricmanager.";
const CHECK_BRIDGES: &str = "Check that every NVLink bridge is fitted, and reseat them; `nvidia-smi nvlink --status` shows each link.";

/// The NVLinks of one model.
struct Model {
    /// Words that its name has.
    words: &'static [&'static str],
    links: u32,
    /// Other counts that two of them have between them, as part of a sound mesh.
    pair_in_mesh: &'static [u32],
}

/// The first row that fits counts.
const MODELS: &[Model] = {
    const fn model(words: &'static [&str], links: u32, pair_in_mesh: &'static [u32]) -> Model {
        Model {
            words,
            links,
            pair_in_mesh,
        }
    }
    &[
        model(&["P100"], 4, &[1, 2]),
        model(&["GP100"], 4, &[]),
        model(&["GV100"], 4, &[]),
        model(&["V100", "DGXS"], 4, &[1, 2]),
        model(&["V100"], 6, &[1, 2, 3, 4]),
        model(&["2080", "TI"], 2, &[]),
        model(&["TITAN", "RTX"], 2, &[]),
        model(&["QUADRO", "RTX", "6000"], 2, &[]),
        model(&["QUADRO", "RTX", "8000"], 2, &[]),
        model(&["3090"], 4, &[]),
        model(&["A4500"], 4, &[]),
        model(&["A5000"], 4, &[]),
        model(&["A5500"], 4, &[]),
        model(&["A6000"], 4, &[]),
        model(&["A40"], 4, &[]),
        model(&["A30"], 4, &[]),
        model(&["A100", "PCIE"], 12, &[]),
        model(&["A100"], 12, &[4]),
        model(&["A800"], 8, &[]),
        model(&["H800"], 8, &[]),
        model(&["H100", "PCIE"], 12, &[]),
        model(&["H100", "NVL"], 12, &[]),
        model(&["H100"], 18, &[6, 12]),
        model(&["H200"], 18, &[6]),
        model(&["H20"], 18, &[6]),
        model(&["GH200"], 18, &[6]),
        model(&["B200"], 18, &[]),
        model(&["B300"], 18, &[]),
        model(&["GB200"], 18, &[]),
        model(&["GB300"], 18, &[]),
    ]
};

fn name_has(gpu: &Gpu, word: &str) -> bool {
    let mut words = gpu.name().split(|c: char| !c.is_ascii_alphanumeric());
    words.any(|own| own.eq_ignore_ascii_case(word))
}

fn model_of(gpu: &Gpu) -> Option<&'static Model> {
    MODELS
        .iter()
        .find(|model| model.words.iter().all(|word| name_has(gpu, word)))
}

/// Whether it is a module on a board that always has NVLinks, and not a card.
fn is_module(gpu: &Gpu) -> bool {
    let marks = [
        "SXM2", "SXM3", "SXM4", "SXM5", "HBM3", "B200", "B300", "GB200", "GB300",
    ];
    marks.iter().any(|word| name_has(gpu, word)) || gpu.name().ends_with(" H200")
}

/// Whether all of its NVLinks run straight to one other GPU.
fn is_in_pair(topology: &Topology, gpu: &Gpu) -> bool {
    let all_links = Some(Link::NvLink(gpu.nvlink_count));
    let mut others = 0..topology.gpus().len();
    gpu.nvswitch_links() == 0 && others.any(|it| topology.link(gpu.ordinal(), it) == all_links)
}

pub(super) fn review(topology: &Topology, findings: &mut Findings) {
    // Only NVML knows the links, and MIG turns them off.
    let is_known = |gpu: &&Gpu| gpu.smi_index().is_some() && !gpu.uuid().is_mig();
    let gpus: Vec<&Gpu> = topology.gpus().iter().filter(is_known).collect();
    for gpu in &gpus {
        let same_model: Vec<&Gpu> = gpus
            .iter()
            .copied()
            .filter(|other| other.name() == gpu.name())
            .collect();
        if gpu.nvlink_count == 0 {
            review_unlinked(topology, gpu, &same_model, findings);
        } else {
            review_linked(topology, gpu, &same_model, findings);
        }
    }
}

fn review_unlinked(topology: &Topology, gpu: &Gpu, same_model: &[&Gpu], findings: &mut Findings) {
    let (linked, unlinked): (Vec<&Gpu>, Vec<&Gpu>) =
        same_model.iter().partition(|other| other.nvlink_count > 0);
    let Some(most) = linked.iter().map(|other| other.nvlink_count).max() else {
        if is_module(gpu) && same_model.len() > 1 {
            findings.add(Severity::Info, gpu.ordinal(), format!("GPUs {{}} are of a model that is built with NVLinks, and show none. A virtual machine may hide them. {CHECK_LINKS}"));
        }
        return;
    };
    let (severity, remedy) = if !linked.iter().all(|other| is_in_pair(topology, other)) {
        (Severity::Warning, CHECK_LINKS)
    } else if unlinked.len() == 1 {
        // Bridges join pairs, so one card of an odd number has no partner.
        if !is_module(gpu) {
            return;
        }
        (Severity::Info, CHECK_LINKS)
    } else if unlinked.len() > linked.len() {
        // Most have no bridge, so that is likely to be how the machine was built.
        (Severity::Info, CHECK_BRIDGES)
    } else {
        (Severity::Warning, CHECK_BRIDGES)
    };
    findings.add(
        severity,
        gpu.ordinal(),
        format!("GPUs {{}} have no NVLink, while others of the same model have {most}. {remedy}"),
    );
}

fn review_linked(topology: &Topology, gpu: &Gpu, same_model: &[&Gpu], findings: &mut Findings) {
    let own = gpu.nvlink_count;
    let most = same_model
        .iter()
        .map(|other| other.nvlink_count)
        .max()
        .unwrap_or(own);
    let model = model_of(gpu);
    let in_pair = is_in_pair(topology, gpu);
    let remedy = if in_pair { CHECK_BRIDGES } else { CHECK_LINKS };

    // Meshes before Ampere are irregular, so part of a sound one has GPUs with unequal counts.
    let is_regular = gpu.compute_capability().0 >= 8;
    let has_all = |other: &&&Gpu| model.is_some_and(|model| other.nvlink_count >= model.links);
    let is_whole = 2 * same_model.iter().filter(has_all).count() >= same_model.len();
    if own < most && (is_regular || is_whole) {
        findings.add(
            Severity::Warning,
            gpu.ordinal(),
            format!(
                "GPUs {{}} have {own} NVLinks, while others of the same model have {most}. {remedy}"
            ),
        );
        return;
    }

    let Some(model) = model.filter(|model| own < model.links) else {
        return;
    };
    let should_have_all = if in_pair {
        !model.pair_in_mesh.contains(&own)
    } else {
        is_regular && gpu.nvswitch_links() > 0
    };
    if should_have_all {
        let all = model.links;
        findings.add(
            Severity::Warning,
            gpu.ordinal(),
            format!("GPUs {{}} have {own} of their model's {all} NVLinks. {remedy}"),
        );
    }
}
