//! Makes a machine of an NCCL topology file: a dump, or a cloud's hint file.

use std::collections::BTreeMap;

use roxmltree::{Document, Node};

use super::{guess_model, xml_attributes as attributes, xml_bounds};
use crate::machine::assumptions::Topic;
use crate::machine::error::{printable, quoted};
use crate::machine::hints::CheckedHints;
use crate::machine::model::Model;
use crate::machine::wiring::{Gpu, PciAddress, Pcie, Switch, Wiring};
use crate::machine::{Machine, MachineError, defaults, limits};

const DUMP_AGAIN: &str = "give the whole file that NCCL_TOPO_DUMP_FILE writes";
const NVSWITCH_CLASS: u32 = 0x06_80_00;
/// NCCL's mark for an NVLink to a POWER CPU.
const CPU_CLASS: u32 = 0x06_80_01;

pub(super) fn read(text: &str, hints: &CheckedHints) -> Result<Machine, MachineError> {
    let text = text.replace('\u{a0}', " ");
    let (span, another) = xml_bounds::system_element(&text)?;
    // Blank lines stand for what came before, so that line numbers hold.
    let xml = "\n".repeat(text[..span.start].matches('\n').count()) + &text[span];
    let document = Document::parse(&xml).map_err(|error| match error {
        roxmltree::Error::UnclosedRootNode | roxmltree::Error::UnexpectedEndOfStream => {
            let problem = format!("the XML is cut short; {DUMP_AGAIN}");
            MachineError::at_offset(&xml, xml.trim_end().len(), problem)
        }
        _ => MachineError::at_line(
            error.pos().row as usize,
            format!("the XML is malformed ({}); {DUMP_AGAIN}", printable(&error.to_string())),
        ),
    })?;

    let mut reader = Reader {
        hints,
        machine: Machine::from_wiring(Wiring::default()),
        domains: Vec::new(),
        bridges: Vec::new(),
        switches: Vec::new(),
    };
    if another {
        reader.say("Only the first <system> element is read; remove it to read the next.");
    }
    let slots = gpu_slots(document.root_element())?;
    for slot in &slots {
        reader.add_gpu(slot)?;
    }
    reader.add_nvlinks(&slots)?;
    if slots.len() > 1 {
        reader.say("NCCL does not record host bridges, so each device directly under a <cpu> is taken to have its own; change that in a machine file.");
    }
    let mut machine = reader.machine;
    machine.note_excess_nvlinks();
    machine.assume_peer_access();
    machine.assume_cpu_count();
    defaults::name_after_content(&mut machine.wiring);
    Ok(machine)
}

/// A GPU's place in the document.
struct Slot<'a> {
    pci: Node<'a, 'a>,
    /// Hint files leave it out.
    gpu: Option<Node<'a, 'a>>,
    address: PciAddress,
    dev: Option<u32>,
}

pub(super) fn refusal(node: Node, problem: impl Into<String>) -> MachineError {
    MachineError::at_offset(node.document().input_text(), node.range().start, problem)
}

/// The GPUs in the order of their numbers, and then of their addresses.
fn gpu_slots<'a>(system: Node<'a, 'a>) -> Result<Vec<Slot<'a>>, MachineError> {
    let mut slots: Vec<Slot> = Vec::new();
    for node in system.descendants() {
        let (pci, gpu) = match node.tag_name().name() {
            "gpu" => (node.parent().unwrap_or(node), Some(node)),
            "pci" if is_bare_gpu(node)? => (node, None),
            _ => continue,
        };
        let above = pci.ancestors().find(|above| !above.has_tag_name("pci"));
        if !pci.has_tag_name("pci") || !above.is_some_and(|above| above.has_tag_name("cpu")) {
            let problem = format!("this GPU is not within <cpu> and <pci> elements; {DUMP_AGAIN}");
            return Err(refusal(node, problem));
        }
        limits::check_gpu_count(slots.len() + 1).map_err(|problem| refusal(node, problem))?;
        let address = attributes::address(pci, "busid")?;
        let dev = gpu.map(|gpu| attributes::number(gpu, "dev", limits::IDS)).transpose()?.flatten();
        if slots.iter().any(|slot| slot.address == address || (dev.is_some() && slot.dev == dev)) {
            let problem = "this GPU has the busid or dev of an earlier one; describe one host, and give each GPU its own";
            return Err(refusal(node, problem));
        }
        slots.push(Slot { pci, gpu, address, dev });
    }
    if slots.is_empty() {
        let problem = format!(
            "the XML has no <gpu> element and no <pci> element of a GPU's class (0x03....); {DUMP_AGAIN}"
        );
        return Err(refusal(system, problem));
    }
    slots.sort_by_key(|slot| (slot.dev.is_none(), slot.dev, slot.address));
    Ok(slots)
}

fn is_bare_gpu(pci: Node) -> Result<bool, MachineError> {
    Ok(!pci.children().any(|child| child.has_tag_name("gpu") || child.has_tag_name("pci"))
        && attributes::hex(pci, "class")?.is_some_and(|class| class >> 16 == 0x03)
        && attributes::hex(pci, "vendor")?.is_none_or(|vendor| vendor == 0x10de))
}

struct Reader<'a> {
    hints: &'a CheckedHints,
    machine: Machine,
    /// The elements behind the wiring's numbers, in the order of those numbers.
    domains: Vec<Node<'a, 'a>>,
    bridges: Vec<Node<'a, 'a>>,
    switches: Vec<Node<'a, 'a>>,
}

fn number_in<'a>(seen: &mut Vec<Node<'a, 'a>>, node: Node<'a, 'a>) -> usize {
    seen.iter().position(|&known| known == node).unwrap_or_else(|| {
        seen.push(node);
        seen.len() - 1
    })
}

impl<'a> Reader<'a> {
    fn say(&mut self, sentence: &str) {
        self.machine.assumptions.add(Topic::Other, sentence);
    }

    fn add_gpu(&mut self, slot: &Slot<'a>) -> Result<(), MachineError> {
        let sm = slot.gpu.map(|gpu| attributes::number(gpu, "sm", 10..=999)).transpose()?.flatten();
        let capability = sm.map(|sm| (sm / 10, sm % 10));
        let model = self.model(slot, capability)?;
        if slot.gpu.is_none() {
            self.say("Each <pci> element of a GPU's class with no <gpu> in it is taken to be a GPU with no NVLink, numbered by its address; a dump from NCCL_TOPO_DUMP_FILE says more.");
        }

        let mut path: Vec<Node> =
            slot.pci.ancestors().take_while(|node| node.has_tag_name("pci")).collect();
        path.reverse();
        let cpu = path[0].parent().unwrap_or(path[0]);
        let mut switch = None;
        for &node in &path[..path.len() - 1] {
            let index = number_in(&mut self.switches, node);
            limits::check_switch_count(index + 1).map_err(|problem| refusal(node, problem))?;
            if index == self.machine.wiring.switches.len() {
                let uplink = self.link(node, model)?;
                self.machine.wiring.switches.push(Switch { parent: switch, uplink });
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
            domain: self.domain(cpu)?,
            host_bridge: number_in(&mut self.bridges, path[0]) as u32,
            switch,
            pcie: self.link(slot.pci, model)?,
            ..card
        };
        self.machine.wiring.gpus.push(gpu);
        Ok(())
    }

    fn domain(&mut self, cpu: Node<'a, 'a>) -> Result<u32, MachineError> {
        let hosts = self.domains.iter().filter_map(|seen| seen.attribute("host_hash"));
        if cpu.attribute("host_hash").is_some_and(|host| { hosts }.any(|seen| seen != host)) {
            return Err(refusal(
                cpu,
                "this <cpu> belongs to another host; keep those of one host_hash",
            ));
        }
        let same_node = |seen: &&Node| seen.attribute("numaid") == cpu.attribute("numaid");
        let first = self.domains.iter().find(same_node).copied().unwrap_or(cpu);
        Ok(number_in(&mut self.domains, first) as u32)
    }

    fn model(
        &mut self,
        slot: &Slot,
        capability: Option<(u32, u32)>,
    ) -> Result<&'static Model, MachineError> {
        let id = attributes::hex(slot.pci, "device")?;
        let has_id =
            |model: &&Model| model.device_ids.iter().any(|&own| Some(u32::from(own)) == id);
        if let Some(model) = Model::all().iter().find(has_id).or(self.hints.model) {
            return Ok(model);
        }
        let (model, reason) = match capability {
            Some(capability) => (Model::nearest("", capability), "the nearest to its sm"),
            // Only clouds' training machines come with hint files.
            None if slot.pci.attribute("link_speed").is_some_and(|it| it.starts_with("32")) => {
                (guess_model::known("h100"), "the usual Gen5 card in a cloud")
            }
            None => (guess_model::known("a100"), "the usual card in a cloud"),
        };
        self.machine.assumptions.add(
            Topic::Model,
            format!(
                "A GPU with no known device id is taken to be the {}, {reason}; set it with --gpu.",
                model.key
            ),
        );
        Ok(model)
    }

    fn link(&mut self, pci: Node, model: &Model) -> Result<Pcie, MachineError> {
        let (generation, width) = (attributes::generation(pci)?, attributes::width(pci)?);
        if generation.is_none() {
            self.machine.note_assumed_generation(model.pcie_generation);
        }
        if width.is_none() {
            self.say("PCIe links of unstated width are taken to have 16 lanes; change that in a machine file.");
        }
        Ok(Pcie {
            generation: generation.unwrap_or(model.pcie_generation),
            width: width.unwrap_or(16),
        })
    }

    fn add_nvlinks(&mut self, slots: &[Slot]) -> Result<(), MachineError> {
        for (from, slot) in slots.iter().enumerate() {
            let Some(gpu) = slot.gpu else { continue };
            let (mut direct, mut total) = (BTreeMap::<usize, u32>::new(), 0);
            for link in gpu.children().filter(|child| child.has_tag_name("nvlink")) {
                let count = attributes::number(link, "count", 0..=limits::NVLINKS)?
                    .ok_or_else(|| refusal(link, "this <nvlink> has no count; add one"))?;
                total =
                    limits::within("this GPU's NVLink count", total + count, 0..=limits::NVLINKS)
                        .map_err(|problem| refusal(link, problem))?;
                match attributes::hex(link, "tclass")? {
                    Some(NVSWITCH_CLASS) => self.machine.wiring.gpus[from].nvswitch_links += count,
                    Some(CPU_CLASS) => self
                        .say("NVLinks to a CPU are left out, so copies to the host go over PCIe."),
                    _ => {
                        let target = attributes::address(link, "target")?;
                        match slots.iter().position(|slot| slot.address == target) {
                            Some(to) if to != from => *direct.entry(to).or_default() += count,
                            _ => self.say("NVLinks whose target is the GPU itself, or is not in the file, are left out; add them in a machine file."),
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
