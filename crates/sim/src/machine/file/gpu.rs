//! Makes a GPU of a `[[gpu]]` table, and checks it against the others.

use std::collections::{BTreeMap, BTreeSet};

use bytesize::ByteSize;
use uuid::Uuid;

use super::schema::GpuEntry;
use crate::machine::catalog::{self, Product};
use crate::machine::error::quoted;
use crate::machine::wiring::{Gpu, PciAddress, Pcie, Wiring};
use crate::machine::{cpu_list, limits};

impl GpuEntry {
    /// The next GPU of `wiring`. The caller sets its switch and host bridge.
    pub(super) fn build(&self, wiring: &Wiring, hinted: Option<Product>) -> Result<Gpu, String> {
        for text in [
            &self.model,
            &self.cpus,
            &self.memory,
            &self.pci,
            &self.compute_capability,
        ]
        .into_iter()
        .flatten()
        {
            if text.len() > limits::VALUE_BYTES {
                return Err(format!(
                    "{} is over the limit of 64 KiB; shorten it",
                    quoted(text)
                ));
            }
        }
        let product = match &self.model {
            Some(name) => catalog::by_key_or_name(name)?,
            None => hinted.ok_or(
                "this [[gpu]] has no model; add one, such as model = \"rtx3090\", or give --gpu",
            )?,
        };
        let model = product.model;
        let mut card = Gpu::new(&wiring.name, wiring.gpus.len(), model);
        card.name = product.name.into();
        card.memory_bytes = product.memory_bytes;
        let id = |key, value: Option<u32>, default| {
            limits::within(key, value.unwrap_or(default), limits::IDS)
        };
        let numa_node = self
            .numa_node
            .map(|it| limits::within("numa_node", it, limits::NUMA_NODES));
        let nvswitch_links = self.nvswitch_links.unwrap_or(0);
        id("host_bridge", self.host_bridge, 0)?;
        Ok(Gpu {
            name: given(&self.name, checked_name)?.unwrap_or(card.name),
            compute_capability: given(&self.compute_capability, compute_capability)?
                .unwrap_or(card.compute_capability),
            memory_bytes: given(&self.memory, memory)?.unwrap_or(card.memory_bytes),
            uuid: given(&self.uuid, uuid)?.unwrap_or(card.uuid),
            pci: given(&self.pci, address)?.unwrap_or(card.pci),
            smi_index: id("smi_index", self.smi_index, card.smi_index)?,
            mig: self.mig.unwrap_or(false),
            numa_node: numa_node.transpose()?,
            cpus: given(&self.cpus, cpu_list::parse)?.unwrap_or_default(),
            domain: id("domain", self.domain, self.numa_node.unwrap_or(0))?,
            pcie: link(
                self.pcie.unwrap_or(model.pcie_generation),
                self.width.unwrap_or(model.pcie_width),
            )?,
            nvswitch_links: limits::within("nvswitch_links", nvswitch_links, 0..=limits::NVLINKS)?,
            ..card
        })
    }
}

fn given<T>(
    value: &Option<String>,
    parse: fn(&str) -> Result<T, String>,
) -> Result<Option<T>, String> {
    value.as_deref().map(parse).transpose()
}

pub(super) fn link(generation: u32, width: u32) -> Result<Pcie, String> {
    Ok(Pcie {
        generation: limits::within("pcie", generation, limits::GENERATIONS)?,
        width: limits::width("width", width)?,
    })
}

/// Names are printed on terminals and in SVG, where control characters do harm.
pub(super) fn checked_name(name: &str) -> Result<String, String> {
    if name.chars().count() > limits::NAME_CHARS || name.contains(char::is_control) {
        return Err(format!(
            "name is {}; give up to {} characters, and no control character",
            quoted(name),
            limits::NAME_CHARS
        ));
    }
    Ok(name.into())
}

fn compute_capability(text: &str) -> Result<(u32, u32), String> {
    let part = |digits: &str| digits.parse().ok().filter(|&number| number < 100);
    if let Some((major, minor)) = text.split_once('.')
        && let (Some(major), Some(minor)) = (part(major), part(minor))
    {
        return Ok((major, minor));
    }
    Err(format!(
        "compute_capability is {}; write it like \"8.6\"",
        quoted(text)
    ))
}

fn memory(text: &str) -> Result<u64, String> {
    let bytes = text.parse::<ByteSize>().ok().map(|size| size.as_u64());
    bytes
        .filter(|bytes| limits::MEMORY_BYTES.contains(bytes))
        .ok_or_else(|| {
            format!(
                "memory is {}; give 1MiB to 16TiB, written like \"24GiB\"",
                quoted(text)
            )
        })
}

fn uuid(text: &str) -> Result<Uuid, String> {
    let digits = text
        .strip_prefix("GPU-")
        .or(text.strip_prefix("MIG-"))
        .unwrap_or(text);
    Uuid::try_parse(digits)
        .map_err(|_| format!("uuid is {}; copy it from `nvidia-smi -L`", quoted(text)))
}

fn address(text: &str) -> Result<PciAddress, String> {
    PciAddress::parse(text)
        .ok_or_else(|| format!("pci is {}; write it like \"0000:3b:00.0\"", quoted(text)))
}

/// The switch on a root port that `gpu` is under.
fn top_switch(wiring: &Wiring, gpu: usize) -> Option<usize> {
    wiring.switches_above(gpu).last()
}

/// Every GPU's host bridge: the one stated for it or for a GPU under the same switches, or else
/// the lowest number that is free.
pub(super) fn host_bridges(wiring: &Wiring, stated: &[Option<u32>]) -> Vec<u32> {
    let taken: BTreeSet<u32> = stated.iter().flatten().copied().collect();
    let mut free = (0..).filter(|number| !taken.contains(number));
    let mut of_switch: BTreeMap<usize, u32> = (0..stated.len())
        .rev()
        .filter_map(|gpu| top_switch(wiring, gpu).zip(stated[gpu]))
        .collect();
    let mut next_free = || free.next().unwrap_or_default();
    (0..stated.len())
        .map(|gpu| match (stated[gpu], top_switch(wiring, gpu)) {
            (Some(bridge), _) => bridge,
            (None, Some(switch)) => *of_switch.entry(switch).or_insert_with(&mut next_free),
            (None, None) => next_free(),
        })
        .collect()
}

/// Checks that `gpu` can be in one machine with each GPU before it.
pub(super) fn check_against_earlier(wiring: &Wiring, gpu: usize) -> Result<(), String> {
    let (this, top) = (&wiring.gpus[gpu], top_switch(wiring, gpu));
    for (earlier, other) in wiring.gpus[..gpu].iter().enumerate() {
        let (same_address, same_number) =
            (this.pci == other.pci, this.smi_index == other.smi_index);
        let slices_of_one_gpu = this.mig && other.mig && same_address && same_number;
        let same_bridge = this.host_bridge == other.host_bridge;
        let problem = if this.uuid == other.uuid {
            "have the same uuid; give each its own, or leave it out"
        } else if (same_address || same_number) && !slices_of_one_gpu {
            "have the same pci or smi_index; give each its own, unless they are mig slices that share both"
        } else if top.is_some()
            && top == top_switch(wiring, earlier)
            && !(same_bridge && this.domain == other.domain)
        {
            "are under one switch; give them the same numa_node or domain, and the same host_bridge"
        } else if same_bridge && this.domain != other.domain {
            "have one host_bridge in different domains; number host bridges across the whole machine"
        } else {
            continue;
        };
        return Err(format!("GPUs {earlier} and {gpu} {problem}"));
    }
    Ok(())
}
