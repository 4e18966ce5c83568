//! The values in NCCL's XML. An attribute that is empty counts as absent, as it does for NCCL.

use std::ops::RangeInclusive;

use roxmltree::Node;

use crate::machine::error::{MachineError, quoted};
use crate::machine::limits;
use crate::machine::wiring::PciAddress;

pub(super) const DUMP_AGAIN: &str = "give the whole file that NCCL_TOPO_DUMP_FILE writes";

/// An error at the line of `node`.
pub(super) fn refusal(node: Node, problem: impl Into<String>) -> MachineError {
    MachineError::at_offset(node.document().input_text(), node.range().start, problem)
}

pub(super) fn text<'a>(node: Node<'a, '_>, name: &str) -> Option<&'a str> {
    node.attribute(name)
        .map(str::trim)
        .filter(|value| !value.is_empty())
}

fn parsed<T>(
    node: Node,
    name: &str,
    wanted: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, MachineError> {
    let Some(value) = text(node, name) else {
        return Ok(None);
    };
    match parse(value) {
        Some(parsed) => Ok(Some(parsed)),
        None => Err(refusal(
            node,
            format!("{name} is {}; give {wanted}", quoted(value)),
        )),
    }
}

pub(super) fn number(
    node: Node,
    name: &str,
    range: RangeInclusive<u32>,
) -> Result<Option<u32>, MachineError> {
    let wanted = format!("{} to {}", range.start(), range.end());
    parsed(node, name, &wanted, |value| {
        value.parse().ok().filter(|number| range.contains(number))
    })
}

pub(super) fn hex(node: Node, name: &str) -> Result<Option<u32>, MachineError> {
    parsed(node, name, "a hexadecimal number such as 0x10de", |value| {
        u32::from_str_radix(value.to_ascii_lowercase().trim_start_matches("0x"), 16).ok()
    })
}

pub(super) fn address(node: Node, name: &str) -> Result<PciAddress, MachineError> {
    const WANTED: &str = "a PCI address such as 0000:3b:00.0";
    parsed(node, name, WANTED, PciAddress::parse)?
        .ok_or_else(|| refusal(node, format!("{name} is missing; give {WANTED}")))
}

pub(super) fn numa_node(cpu: Node) -> Result<Option<u32>, MachineError> {
    // Linux's -1 for no node is also written as an unsigned 16-bit number.
    if matches!(text(cpu, "numaid"), Some("-1" | "65535")) {
        return Ok(None);
    }
    number(cpu, "numaid", limits::NUMA_NODES)
}

/// The cores of a mask in groups of 32 bits, the highest group first.
pub(super) fn cores(cpu: Node) -> Result<Vec<u32>, MachineError> {
    let wanted = format!(
        "a mask such as 0000ffff,0000ffff, of up to {} cores",
        limits::CORES
    );
    let cores = parsed(cpu, "affinity", &wanted, |mask| {
        let mut cores = Vec::new();
        for (group, digits) in (0..).zip(mask.rsplit(',')) {
            let bits = u32::from_str_radix(digits.trim(), 16).ok()?;
            cores.extend(
                (0..32)
                    .filter(|bit| bits >> bit & 1 == 1)
                    .map(|bit| group * 32 + bit),
            );
        }
        cores
            .iter()
            .all(|&core| core < limits::CORES)
            .then_some(cores)
    });
    Ok(cores?.unwrap_or_default())
}

pub(super) fn generation(pci: Node) -> Result<Option<u32>, MachineError> {
    if text(pci, "link_speed").is_some_and(|speed| speed.starts_with("Unknown")) {
        return Ok(None);
    }
    parsed(pci, "link_speed", "2.5, 5, 8, 16, 32 or 64 GT/s", |speed| {
        let rate: f64 = speed.split("GT/s").next()?.trim().parse().ok()?;
        let rates = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0];
        rates
            .iter()
            .position(|&own| own == rate)
            .map(|index| index as u32 + 1)
    })
}

pub(super) fn width(pci: Node) -> Result<Option<u32>, MachineError> {
    match number(pci, "link_width", 0..=255)? {
        // What Linux reports for a link that it cannot see.
        None | Some(0 | 63 | 255) => Ok(None),
        Some(lanes) => limits::width("link_width", lanes)
            .map(Some)
            .map_err(|problem| refusal(pci, problem)),
    }
}
