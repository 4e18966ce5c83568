//! Finds the elements of an NCCL topology that are GPUs.

use std::collections::BTreeSet;

use roxmltree::Node;

use super::xml_attributes::{self as attributes, DUMP_AGAIN, refusal};
use crate::machine::assumptions::{Assumptions, Topic};
use crate::machine::error::{MachineError, quoted};
use crate::machine::wiring::PciAddress;
use crate::machine::{catalog, limits};

pub(super) const NVIDIA: u32 = 0x10de;
const DISPLAY_CLASS: u32 = 0x03;
const ACCELERATOR_CLASS: u32 = 0x12;

/// A GPU's place in the document.
pub(super) struct Slot<'a> {
    pub pci: Node<'a, 'a>,
    /// Hint files leave it out.
    pub gpu: Option<Node<'a, 'a>>,
    pub address: PciAddress,
    pub dev: Option<u32>,
}

/// The first host's GPUs, in the order of their numbers and then of their addresses.
pub(super) fn find<'a>(
    system: Node<'a, 'a>,
    assumptions: &mut Assumptions,
) -> Result<Vec<Slot<'a>>, MachineError> {
    let mut slots: Vec<Slot> = Vec::new();
    let mut first_host = None;
    let mut other_hosts = BTreeSet::new();
    for node in candidates(system, assumptions)? {
        let gpu = node.has_tag_name("gpu").then_some(node);
        let pci = gpu.and_then(|gpu| gpu.parent()).unwrap_or(node);
        let above = pci.ancestors().find(|above| !above.has_tag_name("pci"));
        let Some(cpu) = above.filter(|above| pci.has_tag_name("pci") && above.has_tag_name("cpu"))
        else {
            let problem = format!("this GPU is not within <cpu> and <pci> elements; {DUMP_AGAIN}");
            return Err(refusal(node, problem));
        };
        if let Some(host) = attributes::text(cpu, "host_hash")
            && host != *first_host.get_or_insert(host)
        {
            other_hosts.insert(host);
            continue;
        }
        limits::check_gpu_count(slots.len() + 1).map_err(|problem| refusal(node, problem))?;
        let address = attributes::address(pci, "busid")?;
        let dev = match gpu {
            Some(gpu) => attributes::number(gpu, "dev", limits::IDS)?,
            None => None,
        };
        if slots
            .iter()
            .any(|slot| slot.address == address || (dev.is_some() && slot.dev == dev))
        {
            let problem = "this GPU has the busid or dev of an earlier one, as in a dump of several hosts; keep the <cpu> elements of one host, and give each GPU its own";
            return Err(refusal(node, problem));
        }
        slots.push(Slot {
            pci,
            gpu,
            address,
            dev,
        });
    }
    if let Some(host) = first_host.filter(|_| !other_hosts.is_empty()) {
        assumptions.add(
            Topic::Other,
            format!(
                "The dump holds {} hosts, as NCCL writes for a multi-node NVLink domain, and only the first (host_hash {}) is read; remove its <cpu> elements to read the next.",
                other_hosts.len() + 1,
                quoted(host)
            ),
        );
    }
    slots.sort_by_key(|slot| (slot.dev.is_none(), slot.dev, slot.address));
    Ok(slots)
}

/// The elements that are, or may be, GPUs.
struct Devices<'a> {
    gpus: Vec<Node<'a, 'a>>,
    /// Empty `<pci>` elements with no class.
    unlabelled: Vec<Node<'a, 'a>>,
    /// A GPU of another maker, and its vendor id.
    other_vendor: Option<(Node<'a, 'a>, u32)>,
}

fn classify<'a>(system: Node<'a, 'a>) -> Result<Devices<'a>, MachineError> {
    let mut gpus = Vec::new();
    let mut unlabelled = Vec::new();
    let mut other_vendor = None;
    for node in system.descendants() {
        if node.has_tag_name("gpu") {
            gpus.push(node);
        }
        let is_parent = |child: Node| child.has_tag_name("gpu") || child.has_tag_name("pci");
        if !node.has_tag_name("pci") || node.children().any(is_parent) {
            continue;
        }
        let class = attributes::hex(node, "class")?.map(|class| class >> 16);
        if class.is_some_and(|class| class != DISPLAY_CLASS && class != ACCELERATOR_CLASS) {
            continue;
        }
        let vendor = attributes::hex(node, "vendor")?;
        match (class, vendor) {
            (Some(DISPLAY_CLASS), None | Some(NVIDIA)) => gpus.push(node),
            (None, Some(NVIDIA)) if has_gpu_device_id(node)? => gpus.push(node),
            (None, None | Some(NVIDIA))
                if node.first_element_child().is_none() && !is_called_a_nic(node) =>
            {
                unlabelled.push(node);
            }
            (Some(_), Some(vendor)) if vendor != NVIDIA => other_vendor = Some((node, vendor)),
            _ => {}
        }
    }
    Ok(Devices {
        gpus,
        unlabelled,
        other_vendor,
    })
}

/// Every `<gpu>`, and every `<pci>` that stands for a GPU without one. There is at least one.
fn candidates<'a>(
    system: Node<'a, 'a>,
    assumptions: &mut Assumptions,
) -> Result<Vec<Node<'a, 'a>>, MachineError> {
    let Devices {
        gpus,
        unlabelled,
        other_vendor,
    } = classify(system)?;
    if gpus.iter().any(|node| node.has_tag_name("pci")) {
        assumptions.add(Topic::Other, "Each <pci> element of a GPU's class with no <gpu> in it is taken to be a GPU with no NVLink, numbered by its address; a dump from NCCL_TOPO_DUMP_FILE says more.");
    }
    if !gpus.is_empty() {
        if !unlabelled.is_empty() {
            assumptions.add(Topic::Other, "Empty <pci> elements with no class are taken not to be GPUs, since others are marked as GPUs; give a GPU class=\"0x030200\".");
        }
        return Ok(gpus);
    }
    if let Some((node, vendor)) = other_vendor {
        return Err(refusal(
            node,
            format!(
                "the only GPUs here are of vendor {vendor:#06x}, which is not NVIDIA; give the topology of a machine with NVIDIA GPUs"
            ),
        ));
    }
    if unlabelled.is_empty() {
        return Err(refusal(
            system,
            format!(
                "the XML has no <gpu> element and no <pci> element of a GPU's class (0x03....); {DUMP_AGAIN}"
            ),
        ));
    }
    assumptions.add(Topic::Other, "No element is marked as a GPU, so each empty <pci> element with no class is taken to be one, with no NVLink and numbered by its address; give a NIC class=\"0x020000\".");
    Ok(unlabelled)
}

/// Clouds label each element of a hint file with a comment after it, such as `<!-- NIC 0 -->`.
fn is_called_a_nic(pci: Node) -> bool {
    let is_gap = |node: &Node| node.is_text() && !node.text().unwrap_or_default().contains('\n');
    let next = pci.next_siblings().skip(1).find(|node| !is_gap(node));
    let comment = next.filter(Node::is_comment).and_then(|node| node.text());
    comment.is_some_and(|text| text.trim_start().starts_with("NIC"))
}

fn has_gpu_device_id(pci: Node) -> Result<bool, MachineError> {
    Ok(attributes::hex(pci, "device")?.is_some_and(|id| !catalog::by_device_id(id).is_empty()))
}
