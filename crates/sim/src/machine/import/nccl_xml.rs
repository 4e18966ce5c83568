//! Makes a machine of an NCCL topology file: a dump, or a cloud's hint file.

use std::collections::BTreeMap;

use roxmltree::{Document, Node};

use super::xml_attributes::{self as attributes, DUMP_AGAIN, refusal};
use super::xml_gpus::{self, Slot};
use super::{xml_bounds, xml_links, xml_model};
use crate::machine::assumptions::Topic;
use crate::machine::catalog::Product;
use crate::machine::description::Machine;
use crate::machine::error::{MachineError, printable, quoted};
use crate::machine::file::name_after_content;
use crate::machine::hints::CheckedHints;
use crate::machine::limits;
use crate::machine::wiring::{Gpu, Switch, Wiring};

const NVSWITCH_CLASS: u32 = 0x06_80_00;
/// NCCL's mark for an NVLink to a POWER CPU.
const CPU_CLASS: u32 = 0x06_80_01;

pub(super) fn read(text: &str, hints: &CheckedHints) -> Result<Machine, MachineError> {
    let text = text.replace('\u{a0}', " ");
    let (span, another) = xml_bounds::system_element(&text)?;
    // Blank lines stand for what came before, so that line numbers hold.
    let xml = "\n".repeat(text[..span.start].matches('\n').count()) + &text[span];
    let document = parse(&xml)?;

    let mut reader = Reader {
        hints,
        machine: Machine::from_wiring(Wiring::default()),
        domains: Vec::new(),
        bridges: Vec::new(),
        switches: Vec::new(),
    };
    if another {
        reader.assume("Only the first <system> element is read; remove it to read the next.");
    }
    let slots = xml_gpus::find(document.root_element(), &mut reader.machine.assumptions)?;
    let mut products = Vec::new();
    for slot in &slots {
        products.push(reader.add_gpu(slot)?);
    }
    reader.add_nvlinks(&slots)?;
    if slots.len() > 1 {
        reader.assume("NCCL does not record host bridges, so each device directly under a <cpu> is taken to have its own; change that in a machine file.");
    }
    let mut machine = reader.machine;
    machine.note_excess_nvlinks();
    machine.note_c2c();
    machine.assume_peer_access();
    machine.assume_cpu_count();
    name_after_content(&mut machine.wiring);
    // Set after the UUIDs are made: a variant has its model's speeds, so one profile serves both.
    for (gpu, product) in machine.wiring.gpus.iter_mut().zip(products) {
        gpu.name = product.name.into();
        gpu.memory_bytes = product.memory_bytes;
    }
    Ok(machine)
}

fn parse(xml: &str) -> Result<Document<'_>, MachineError> {
    Document::parse(xml).map_err(|error| match error {
        roxmltree::Error::UnclosedRootNode | roxmltree::Error::UnexpectedEndOfStream => {
            let problem = format!("the XML is cut short; {DUMP_AGAIN}");
            MachineError::at_offset(xml, xml.trim_end().len(), problem)
        }
        _ => MachineError::at_line(
            error.pos().row as usize,
            format!(
                "the XML is malformed ({}); {DUMP_AGAIN}",
                printable(&error.to_string())
            ),
        ),
    })
}

struct Reader<'a> {
    hints: &'a CheckedHints,
    machine: Machine,
    /// The element of each domain, host bridge and switch, indexed by its number in the wiring.
    domains: Vec<Node<'a, 'a>>,
    bridges: Vec<Node<'a, 'a>>,
    switches: Vec<Node<'a, 'a>>,
}

fn number_in<'a>(seen: &mut Vec<Node<'a, 'a>>, node: Node<'a, 'a>) -> usize {
    if let Some(index) = seen.iter().position(|&known| known == node) {
        return index;
    }
    seen.push(node);
    seen.len() - 1
}

impl<'a> Reader<'a> {
    fn assume(&mut self, sentence: &str) {
        self.machine.assumptions.add(Topic::Other, sentence);
    }

    fn add_gpu(&mut self, slot: &Slot<'a>) -> Result<Product, MachineError> {
        let sm = match slot.gpu {
            Some(gpu) => attributes::number(gpu, "sm", 10..=999)?,
            None => None,
        };
        let capability = sm.map(|sm| (sm / 10, sm % 10));
        let product = xml_model::choose(
            slot,
            capability,
            self.hints.product,
            &mut self.machine.assumptions,
        )?;
        let model = product.model;
        let pcie = xml_links::of_gpu(slot.pci, model, &mut self.machine)?;

        let mut path: Vec<Node> = slot
            .pci
            .ancestors()
            .take_while(|node| node.has_tag_name("pci"))
            .collect();
        path.reverse();
        let cpu = path[0].parent().unwrap_or(path[0]);
        let mut switch = None;
        for &node in &path[..path.len() - 1] {
            let index = number_in(&mut self.switches, node);
            limits::check_switch_count(index + 1).map_err(|problem| refusal(node, problem))?;
            if index == self.machine.wiring.switches.len() {
                let uplink = xml_links::of_switch(node, model, pcie, &mut self.machine)?;
                self.machine.wiring.switches.push(Switch {
                    parent: switch,
                    uplink,
                });
            }
            switch = Some(index);
        }

        let gpus = &self.machine.wiring.gpus;
        let next_number = gpus.last().map_or(0, |gpu| gpu.smi_index + 1);
        let smi_index = limits::within("dev", slot.dev.unwrap_or(next_number), limits::IDS);
        let card = Gpu::new("", gpus.len(), model);
        let gpu = Gpu {
            compute_capability: capability.unwrap_or(model.compute_capability),
            pci: slot.address,
            smi_index: smi_index.map_err(|problem| refusal(slot.pci, problem))?,
            numa_node: attributes::numa_node(cpu)?,
            cpus: attributes::cores(cpu)?,
            domain: self.domain(cpu),
            host_bridge: number_in(&mut self.bridges, path[0]) as u32,
            switch,
            pcie,
            ..card
        };
        self.machine.wiring.gpus.push(gpu);
        Ok(product)
    }

    /// `<cpu>` elements with one `numaid` are one domain.
    fn domain(&mut self, cpu: Node<'a, 'a>) -> u32 {
        let same_node = |seen: &&Node| seen.attribute("numaid") == cpu.attribute("numaid");
        let first = self.domains.iter().find(same_node).copied().unwrap_or(cpu);
        number_in(&mut self.domains, first) as u32
    }

    fn add_nvlinks(&mut self, slots: &[Slot]) -> Result<(), MachineError> {
        for (from, slot) in slots.iter().enumerate() {
            let Some(gpu) = slot.gpu else { continue };
            let (mut direct, mut total) = (BTreeMap::<usize, u32>::new(), 0);
            for link in gpu.children().filter(|child| child.has_tag_name("nvlink")) {
                let count = attributes::number(link, "count", 0..=limits::NVLINKS)?
                    .ok_or_else(|| refusal(link, "this <nvlink> has no count; add one"))?;
                total = limits::within(
                    "this GPU's NVLink count",
                    total + count,
                    0..=limits::NVLINKS,
                )
                .map_err(|problem| refusal(link, problem))?;
                match attributes::hex(link, "tclass")? {
                    Some(NVSWITCH_CLASS) => self.machine.wiring.gpus[from].nvswitch_links += count,
                    Some(CPU_CLASS) => self.assume(
                        "NVLinks to a CPU are left out, so copies to the host go over PCIe.",
                    ),
                    _ => {
                        let target = attributes::address(link, "target")?;
                        match slots.iter().position(|slot| slot.address == target) {
                            Some(to) if to != from => *direct.entry(to).or_default() += count,
                            _ => self.assume("NVLinks whose target is the GPU itself, or is not in the file, are left out; add them in a machine file."),
                        }
                    }
                }
            }
            for (to, count) in direct.into_iter().filter(|&(_, count)| count > 0) {
                let pair = (from.min(to), from.max(to));
                let stated = *self.machine.wiring.nvlinks.entry(pair).or_insert(count);
                if stated != count {
                    let other = quoted(&slots[to].address.to_string());
                    let problem = format!(
                        "the XML contradicts itself: this GPU has {count} NVLinks to {other}, which has {stated} to it; make them equal"
                    );
                    return Err(refusal(gpu, problem));
                }
            }
        }
        Ok(())
    }
}
