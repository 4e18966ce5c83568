//! Probes a whole machine, and says in plain words what is wrong.

use std::collections::BTreeMap;
use std::fmt;

use super::Trial;
use crate::api::{Builder, Ferry};
use crate::error::{Error, Result};
use crate::plan::speeds::host_link_rate;
use crate::route::{Place, Route};
use crate::topology::{Gpu, Topology};

/// Enough that a link's rate shows, and not its latency.
const TIMED_BYTES: usize = 8 << 20;
/// A link that gives less than this much of what it should is worth a word.
const SLOW: f64 = 0.6;

const PEER_REMEDY: &str = "gpuferry goes round them, but other programs may not. The usual causes are the IOMMU (boot with iommu=pt, or turn it off), PCIe ACS (turn it off in the firmware), and a driver that offers peer access it cannot give (update it); NCCL_P2P_DISABLE=1 protects NCCL";

/// How much a [`Finding`] matters. It prints in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Severity {
    /// Worth knowing.
    Info,
    /// It works, but is slower or riskier than it need be.
    Warning,
    /// A link or a GPU is broken.
    Error,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Something that [`doctor`] noticed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub severity: Severity,
    /// What it is, and what to do.
    pub message: String,
}

/// Findings that differ only in whom they concern are said once: `{}` in the text becomes the list.
#[derive(Default)]
struct Notes(BTreeMap<(std::cmp::Reverse<Severity>, String), Vec<String>>);

impl Notes {
    fn add(&mut self, severity: Severity, who: impl ToString, text: impl Into<String>) {
        self.0.entry((std::cmp::Reverse(severity), text.into())).or_default().push(who.to_string());
    }
}

/// Probes every GPU's host link and every route between every pair, times the links, and looks over
/// the system's set-up. The worst findings come first. `progress` gets the steps done and their
/// total. Every GPU gets a context.
///
/// # Errors
/// Only if the machine cannot be opened.
pub fn doctor(settings: &Builder, mut progress: impl FnMut(usize, usize)) -> Result<Vec<Finding>> {
    let ferry = settings.clone().without_profile().verify(false).build()?;
    let (topology, mut notes) = (ferry.topology(), Notes::default());
    review_setup(&ferry, &mut notes);

    let rates: Vec<Option<f64>> =
        topology.gpus().iter().map(|gpu| examine_host_link(&ferry, gpu, &mut notes)).collect();
    let pairs: Vec<(usize, usize)> =
        (0..rates.len()).flat_map(|b| (0..b).map(move |a| (a, b))).collect();
    for (done, &(a, b)) in pairs.iter().enumerate() {
        progress(done, pairs.len());
        let Some(host_rate) = rates[a].zip(rates[b]).map(|(a, b)| a.min(b)) else { continue };
        for route in [Route::Direct, Route::Driver, Route::Staged, Route::Nccl] {
            [(a, b), (b, a)]
                .into_iter()
                .for_each(|pair| examine_route(&ferry, route, pair, host_rate, &mut notes));
        }
        ferry.engine.routes.close_communicators();
    }
    progress(pairs.len(), pairs.len());

    if notes.0.keys().all(|(severity, _)| severity.0 < Severity::Error) {
        notes.add(
            Severity::Info,
            rates.len(),
            "Every link that was probed delivered the right bytes (GPUs examined: {}).",
        );
    }
    Ok(notes
        .0
        .into_iter()
        .map(|((severity, text), who)| Finding {
            severity: severity.0,
            message: text.replacen("{}", &who.join(", "), 1),
        })
        .collect())
}

fn review_setup(ferry: &Ferry, notes: &mut Notes) {
    let topology: &Topology = ferry.topology();
    if let Some(reason) = ferry.engine.routes.nccl_failure() {
        notes.add(
            Severity::Warning,
            reason,
            "{}. Copies within one process do without it; groups of processes need it.",
        );
    }
    if let Some(reason) = &topology.nvml_failure {
        notes.add(Severity::Warning, reason, "NVML cannot be used ({}), so NVLinks and nvidia-smi's numbering are unknown. Install it with the driver, give the container the `utility` capability, or run `gpuferry tune`.");
    }
    let mask = ferry.engine.runtime().driver.system().visible_devices();
    for index in &topology.hidden {
        match &mask {
            Some(mask) => notes.add(Severity::Warning, index, format!("GPUs {{}} of nvidia-smi are hidden by CUDA_VISIBLE_DEVICES={mask}. Unset it to use them; under SLURM, bind GPUs to the job and not to each task (--gpu-bind=none).")),
            None => notes.add(Severity::Warning, index, "CUDA does not show GPUs {} of nvidia-smi. Check their MIG mode, and the container's devices."),
        }
    }
    for index in &topology.lost {
        notes.add(Severity::Error, index, "GPUs {} of nvidia-smi do not answer, and may have fallen off the bus. Look for Xid lines in `dmesg`, check their power, and reboot.");
    }
    for gpu in topology.gpus() {
        let ordinal = gpu.ordinal();
        if let Some(index) = gpu.smi_index().filter(|&index| index as usize != ordinal) {
            notes.add(Severity::Warning, format!("CUDA's {ordinal} is nvidia-smi's {index}"), "The two numberings disagree: {}. Name GPUs by UUID or as smi:N, or set CUDA_DEVICE_ORDER=PCI_BUS_ID and unset CUDA_VISIBLE_DEVICES.");
        }
        let has_pcie_peer = |other| {
            topology.peer_access(ordinal, other)
                && topology.link(ordinal, other) == topology.link_without_nvlink(ordinal, other)
        };
        if gpu.behind_iommu && (0..topology.gpus().len()).any(has_pcie_peer) {
            notes.add(Severity::Warning, ordinal, "The IOMMU translates DMA for GPUs {}. On bare metal that can corrupt PCIe peer copies silently, even after a good probe. Boot with iommu=pt or turn it off; until then set GPUFERRY_DISABLE=direct or GPUFERRY_VERIFY=1.");
        }
        if gpu.numa_node().is_none() && topology.gpus().len() > 1 {
            notes.add(Severity::Info, ordinal, "The NUMA node of GPUs {} is unknown, as is usual in a VM, so the topology may not be the real one. `gpuferry tune` measures it.");
        }
    }
}

/// Probes a route, and returns what was wrong. `Ok(false)` if it is impossible or already ruled out.
fn probe(ferry: &Ferry, src: Place, dst: Place) -> Result<bool> {
    let Ok(plan) = ferry.plan(src, dst, TIMED_BYTES) else { return Ok(false) };
    ferry.engine.routes.require_sound(plan.shares.iter().map(|share| &share.path))?;
    Ok(true)
}

/// In GB/s, of a route that has passed its probe.
fn rate(ferry: &Ferry, src: Place, dst: Place) -> Result<f64> {
    match Trial::new(src, dst, TIMED_BYTES).run(ferry)? {
        measured if measured.verified => Ok(measured.gbs()),
        _ => Err(Error::Corrupted {
            src: src.to_string(),
            dst: dst.to_string(),
            offset: 0,
            gpu: None,
            route: None,
        }),
    }
}

/// The link's rate, unless it is broken.
fn examine_host_link(ferry: &Ferry, gpu: &Gpu, notes: &mut Notes) -> Option<f64> {
    let (ordinal, place) = (gpu.ordinal(), Place::Gpu(gpu.ordinal()));
    let timed = probe(ferry, Place::Pinned, place).and_then(|_| {
        Ok(rate(ferry, Place::Pinned, place)?.min(rate(ferry, place, Place::Pinned)?))
    });
    let measured = match timed {
        Ok(measured) => measured,
        // A small allowance of pinned memory is no fault of the link's.
        Err(Error::OutOfPinnedMemory { .. }) if ferry.stats().pinned_bytes > 0 => {
            notes.add(Severity::Warning, ordinal, "Too little host memory can be pinned to time GPUs {}, and staged copies will be slow. Raise the limit (WSL 2 has a low one).");
            return Some(0.0);
        }
        Err(error @ (Error::Corrupted { .. } | Error::Timeout { .. })) => {
            let symptom =
                if matches!(error, Error::Timeout { .. }) { "hang" } else { "deliver wrong bytes" };
            notes.add(Severity::Error, ordinal, format!("Copies between the host and GPUs {{}} {symptom}, so nothing can use them. Reseat the cards and risers, try a lower PCIe generation in the firmware, and look for Xid lines in `dmesg`."));
            return None;
        }
        Err(error) => {
            notes.add(Severity::Error, ordinal, format!("GPUs {{}} cannot be used: {error}."));
            return None;
        }
    };

    // Asked only now, since an idle link trains down.
    let facts = ferry.engine.runtime().driver.system().nvml().unwrap_or_default();
    let current = facts
        .gpus
        .iter()
        .find(|facts| Some(facts.index) == gpu.smi_index())
        .and_then(|facts| facts.current_pcie_width);
    let narrowest = gpu.pcie_path().iter().filter_map(|link| link.width()).chain(current).min();
    let expected = host_link_rate(gpu) / 1e9;
    if let Some((narrowest, card)) = narrowest
        .zip(gpu.card_width.or(gpu.pcie_path()[0].width()))
        .filter(|(narrowest, card)| narrowest < card)
    {
        notes.add(Severity::Warning, ordinal, format!("GPUs {{}} have {card} PCIe lanes, and a narrow slot, riser or chipset link gives them x{narrowest}. Move them to slots wired to the CPU at full width, or reseat them."));
    } else if measured < SLOW * expected {
        notes.add(Severity::Warning, format!("GPU {ordinal} ({measured:.1} GB/s, not {expected:.0})"), "The host link is slow for {}. Check its PCIe generation under load with `nvidia-smi -q`, and that nothing else is running; `gpuferry tune` makes plans allow for it.");
    }
    Some(measured)
}

fn examine_route(
    ferry: &Ferry,
    route: Route,
    (from, to): (usize, usize),
    host_rate: f64,
    notes: &mut Notes,
) {
    if route == Route::Driver
        && (ferry.topology().peer_access(from, to) || ferry.topology().peer_access(to, from))
    {
        return;
    }
    let (forced, pair) = (ferry.with_route(route), format!("{from}->{to}"));
    let (src, dst) = (Place::Gpu(from), Place::Gpu(to));
    let outcome = probe(&forced, src, dst).and_then(|passed| {
        (passed && route == Route::Direct).then(|| rate(&forced, src, dst)).transpose()
    });
    let remedy = match route {
        Route::Direct => PEER_REMEDY.into(),
        _ => format!(
            "gpuferry takes another route; GPUFERRY_DISABLE={route} saves it the probe. Update the driver and NCCL, and look for Xid lines in `dmesg`"
        ),
    };
    match outcome {
        Ok(Some(measured)) if measured < SLOW * host_rate => {
            notes.add(Severity::Warning, format!("{pair} ({measured:.1} GB/s)"), "Peer copies are much slower than a copy through the host for {}. Run `gpuferry tune` so that plans avoid them, and check PCIe ACS.");
        }
        Ok(_) => {}
        Err(Error::Corrupted { .. }) => notes.add(Severity::Error, pair, format!("The {route} route corrupts data for {{}}: copies report success and deliver wrong bytes. {remedy}.")),
        Err(Error::Timeout { .. }) => notes.add(Severity::Error, pair, format!("The {route} route hangs for {{}}. {remedy}.")),
        Err(error) if error.is_fatal() => notes.add(Severity::Error, pair, format!("The driver failed for good while probing {{}}: {error}.")),
        Err(Error::Cuda { code, operation, .. }) => {
            notes.add(Severity::Warning, pair, format!("The {route} route cannot be used for {{}}: {}. gpuferry takes another.", Error::Cuda { gpu: None, operation, code, route: None }));
        }
        Err(error) => notes.add(Severity::Warning, pair, format!("The {route} route cannot be used for {{}}: {error}. gpuferry takes another.")),
    }
}
