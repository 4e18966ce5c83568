//! The cells after a row's links: its cores, its NUMA node, and its own memory's node.

use crate::machine::error::quoted;
use crate::machine::{cpu_list, limits};

/// `CPU Affinity`, `NUMA Affinity` and `GPU NUMA ID`.
pub(super) const MOST_COLUMNS: usize = 3;

pub(super) struct Affinity {
    pub cpus: Vec<u32>,
    pub numa_node: Option<u32>,
    /// The cell, in quotes, if the cores and the node were cut out of one.
    pub split_cell: Option<String>,
}

/// A blank cell leaves no word, so there may be fewer `cells` than `columns`.
pub(super) fn read(cells: &[&str], columns: usize) -> Result<Affinity, String> {
    let (mut cpus, mut node) = (cells.first().copied(), cells.get(1).copied());
    let mut split_cell = None;
    if cells.len() < columns
        && let Some(first) = cpus
    {
        if first.parse::<u32>().is_ok() {
            // A lone number is a node, since no GPU has just one core.
            (cpus, node) = (None, Some(first));
        } else if let Some((cores, digits)) = split_cores_from_node(first) {
            (cpus, node) = (Some(cores), Some(digits));
            split_cell = Some(quoted(first));
        } else if let Some(both) = node
            .filter(|word| word.len() > 1 && word.starts_with('0') && word.parse::<u32>().is_ok())
        {
            // No number starts with 0, so this is node 0 and the GPU's own node.
            node = Some(&both[..1]);
        }
    }
    let cpus = match cpus {
        None | Some("N/A") => Vec::new(),
        Some(word) => cpu_list::parse(word)?,
    };
    let numa_node = match node {
        None | Some("N/A") => None,
        Some(word) => match cpu_list::parse(word).as_deref() {
            Ok(&[node]) => Some(limits::within("the NUMA node", node, limits::NUMA_NODES)?),
            Ok(_) => None,
            Err(_) => return Err(format!("{} is not a list of NUMA nodes", quoted(word))),
        },
    };
    Ok(Affinity { cpus, numa_node, split_cell })
}

/// Cuts `0-15,32-471` into `0-15,32-47` and node `1`, where only the shorter list is regular.
fn split_cores_from_node(cell: &str) -> Option<(&str, &str)> {
    if is_regular(cell) {
        return None;
    }
    let splits = [1, 2].map(|digits| cell.split_at_checked(cell.len().checked_sub(digits)?));
    splits.into_iter().flatten().find(|(cores, node)| {
        let is_number = node.parse::<u32>().is_ok_and(|number| number.to_string() == *node);
        is_number && is_regular(cores)
    })
}

/// Whether the list has the shape of a NUMA node's cores: equal ranges that are evenly spaced, or
/// one range of an even length that starts at a multiple of that length.
fn is_regular(list: &str) -> bool {
    let mut ranges: Vec<(u32, u32)> = Vec::new();
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        match (first.parse::<u32>(), last.parse::<u32>()) {
            (Ok(first), Ok(last)) if first <= last && last < limits::CORES => {
                ranges.push((first, last - first + 1));
            }
            _ => return false,
        }
    }
    match ranges[..] {
        [] => false,
        [(first, length)] => length >= 4 && length % 2 == 0 && first % length == 0,
        [(first, length), (second, _), ..] => ranges
            .windows(2)
            .all(|pair| second > first && pair[1] == (pair[0].0 + (second - first), length)),
    }
}
