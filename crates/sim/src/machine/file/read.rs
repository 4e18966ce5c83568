//! Reads a machine file.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Spanned;

use super::located::{Located, LocatedError};
use super::name::name_after_content;
use super::schema::{FORMAT_VERSION, File, Peers, SwitchEntry};
use super::{gpu, switches};
use crate::machine::description::Machine;
use crate::machine::error::{MachineError, printable, quoted};
use crate::machine::hints::{CheckedHints, PeerAccess};
use crate::machine::wiring::{Pcie, Switch, Wiring};
use crate::machine::{level_names, limits};

pub(in crate::machine) fn read(text: &str, hints: &CheckedHints) -> Result<Machine, MachineError> {
    check_version(text)?;
    let file: File = deserialize(text)?;
    if file.gpu.is_empty() {
        return Err(MachineError::invalid(
            "the machine file has no GPU; add a [[gpu]] table with a model",
        ));
    }
    build(&file, hints)
        .map_err(|LocatedError(offset, problem)| MachineError::at_offset(text, offset, problem))
}

fn deserialize<T: DeserializeOwned>(text: &str) -> Result<T, MachineError> {
    toml::from_str(text).map_err(|error| {
        let problem = format!("{}; correct the machine file", printable(error.message()));
        match error.span() {
            // Text copied from a web page has non-breaking spaces, which look like plain ones.
            Some(span) if line_around(text, span.start).contains('\u{a0}') => {
                let problem = format!("{problem}, and retype this line's non-breaking spaces");
                MachineError::at_offset(text, span.start, problem)
            }
            Some(span) => MachineError::at_offset(text, span.start, problem),
            None => MachineError::invalid(problem),
        }
    })
}

fn line_around(text: &str, offset: usize) -> &str {
    let breaks = text
        .bytes()
        .take(offset)
        .filter(|&byte| byte == b'\n')
        .count();
    text.lines().nth(breaks).unwrap_or_default()
}

/// Comes first, so that a newer file is refused for its version and not for an unknown key.
fn check_version(text: &str) -> Result<(), MachineError> {
    #[derive(Deserialize)]
    struct Versioned {
        format_version: Option<Spanned<i64>>,
    }
    let Some(version) = deserialize::<Versioned>(text)?.format_version else {
        return Err(MachineError::invalid(format!(
            "the machine file has no format_version; start it with format_version = {FORMAT_VERSION}"
        )));
    };
    let remedy = match *version.get_ref() {
        1..=FORMAT_VERSION => return Ok(()),
        newer if newer > FORMAT_VERSION => "use a newer gpuferry",
        _ => "correct it",
    };
    let problem = format!(
        "format_version is {}, and this gpuferry reads versions 1 to {FORMAT_VERSION}; {remedy}",
        version.get_ref()
    );
    Err(MachineError::at_offset(text, version.span().start, problem))
}

fn build(file: &File, hints: &CheckedHints) -> Result<Machine, LocatedError> {
    let name = match &file.name {
        Some(name) => gpu::checked_name(name.get_ref()).at(name)?,
        None => String::new(),
    };
    let mut machine = Machine::from_wiring(Wiring {
        name,
        iommu: file.iommu,
        ..Wiring::default()
    });
    add_devices(&mut machine, file, hints)?;

    let wiring = &mut machine.wiring;
    if let Some(host) = &file.host {
        if file.format_version < 2 {
            return Err("the [host] table is new in version 2; set format_version = 2".into())
                .at(host);
        }
        wiring.host = host.get_ref().build().at(host)?;
    }
    add_pairs(wiring, file)?;
    machine.note_excess_nvlinks();
    machine.note_c2c();
    match &file.peer_access {
        Some(peers) => set_peer_access(&mut machine.wiring, peers.get_ref()).at(peers)?,
        None => machine.assume_peer_access(),
    }
    match &file.cpu_count {
        Some(count) => set_cpu_count(&mut machine.wiring, *count.get_ref()).at(count)?,
        None => machine.assume_cpu_count(),
    }
    if file.name.is_none() {
        name_after_content(&mut machine.wiring);
    }
    Ok(machine)
}

/// The `[[nvlink]]` and `[[reported_level]]` tables.
fn add_pairs(wiring: &mut Wiring, file: &File) -> Result<(), LocatedError> {
    let count = wiring.gpus.len();
    for entry in &file.nvlink {
        let links =
            limits::within("links", entry.get_ref().links, 1..=limits::NVLINKS).at(entry)?;
        set_pairs(&mut wiring.nvlinks, &entry.get_ref().gpus, count, links).at(entry)?;
    }
    for entry in &file.reported_level {
        let name = &entry.get_ref().level;
        let level = level_names::parse(name)
            .ok_or_else(|| format!("level is {}; give PIX, PXB, PHB, NODE or SYS", quoted(name)))
            .at(entry)?;
        set_pairs(
            &mut wiring.reported_levels,
            &entry.get_ref().gpus,
            count,
            level,
        )
        .at(entry)?;
    }
    Ok(())
}

fn add_devices(
    machine: &mut Machine,
    file: &File,
    hints: &CheckedHints,
) -> Result<(), LocatedError> {
    let switch_entries = switches::ordered(&file.switch)?;
    let find = |name: &Option<String>| {
        name.as_deref()
            .map(|name| switches::position(&switch_entries, name))
            .transpose()
    };
    for entry in &switch_entries {
        let parent = find(&entry.get_ref().parent).at(entry)?;
        // The uplink may depend on the GPUs, so it is set after them.
        let uplink = Pcie {
            generation: 0,
            width: 0,
        };
        machine.wiring.switches.push(Switch { parent, uplink });
    }

    let mut gpu_entries = Vec::new();
    for entry in &file.gpu {
        let keys = entry.get_ref();
        let count = limits::within("count", keys.count.unwrap_or(1), 1..=limits::GPUS).at(entry)?;
        limits::check_gpu_count(gpu_entries.len() + count).at(entry)?;
        for _ in 0..count {
            let mut gpu = keys.build(&machine.wiring, hints.product).at(entry)?;
            gpu.switch = find(&keys.switch).at(entry)?;
            if keys.pcie.is_none() {
                machine.note_assumed_generation(gpu.pcie.generation);
            }
            machine.wiring.gpus.push(gpu);
            gpu_entries.push(entry);
        }
    }

    let wiring = &mut machine.wiring;
    let stated: Vec<_> = gpu_entries
        .iter()
        .map(|entry| entry.get_ref().host_bridge)
        .collect();
    for (index, bridge) in gpu::host_bridges(wiring, &stated).into_iter().enumerate() {
        wiring.gpus[index].host_bridge = bridge;
        gpu::check_against_earlier(wiring, index).at(gpu_entries[index])?;
    }
    set_uplinks(machine, &switch_entries)
}

fn set_uplinks(
    machine: &mut Machine,
    entries: &[&Spanned<SwitchEntry>],
) -> Result<(), LocatedError> {
    for (switch, entry) in entries.iter().enumerate() {
        let keys = entry.get_ref();
        let wiring = &machine.wiring;
        let below =
            (0..wiring.gpus.len()).filter(|&gpu| wiring.switches_above(gpu).any(|it| it == switch));
        let fastest = || below.map(|gpu| wiring.gpus[gpu].pcie.generation).max();
        let generation = keys
            .pcie
            .or_else(fastest)
            .unwrap_or(wiring.gpus[0].pcie.generation);
        machine.wiring.switches[switch].uplink =
            gpu::link(generation, keys.width.unwrap_or(16)).at(entry)?;
        if keys.pcie.is_none() {
            machine.note_assumed_generation(generation);
        }
    }
    Ok(())
}

fn check_gpu_list(gpus: &[usize], count: usize) -> Result<(), String> {
    for (at, &gpu) in gpus.iter().enumerate() {
        limits::within("a GPU's number", gpu, 0..=count - 1)?;
        if gpus[..at].contains(&gpu) {
            return Err(format!(
                "GPU {gpu} is paired with itself; list different GPUs"
            ));
        }
    }
    Ok(())
}

/// Gives `value` to every pair among `gpus`.
fn set_pairs<T: Copy>(
    pairs: &mut BTreeMap<(usize, usize), T>,
    gpus: &[usize],
    count: usize,
    value: T,
) -> Result<(), String> {
    if gpus.len() < 2 {
        return Err("gpus holds no pair; list two GPUs or more, like [0, 1]".into());
    }
    check_gpu_list(gpus, count)?;
    for (at, &a) in gpus.iter().enumerate() {
        for &b in &gpus[..at] {
            if pairs.insert((a.min(b), a.max(b)), value).is_some() {
                return Err(format!(
                    "GPUs {b} and {a} are paired twice; keep one of the tables"
                ));
            }
        }
    }
    Ok(())
}

fn set_peer_access(wiring: &mut Wiring, peers: &Peers) -> Result<(), String> {
    match peers {
        Peers::Named(name) => {
            let pairs: PeerAccess = name
                .parse()
                .map_err(|error: MachineError| error.to_string())?;
            wiring.set_peer_access(|wiring, a, b| pairs.allows(wiring, a, b));
        }
        Peers::Pairs(pairs) => {
            for pair in pairs {
                let [from, to] = pair[..] else {
                    return Err(
                        "peer_access holds a list that is not a pair; write each as [from, to]"
                            .into(),
                    );
                };
                check_gpu_list(pair, wiring.gpus.len())?;
                wiring.peer_access.insert((from, to));
            }
        }
    }
    Ok(())
}

fn set_cpu_count(wiring: &mut Wiring, count: u32) -> Result<(), String> {
    wiring.cpu_count = limits::within("cpu_count", count, 1..=limits::CORES)?;
    match wiring.gpus.iter().flat_map(|gpu| &gpu.cpus).max() {
        Some(&core) if core >= count => Err(format!(
            "cpu_count is {count}, but a GPU lists core {core}; give at least {}",
            core + 1
        )),
        _ => Ok(()),
    }
}
