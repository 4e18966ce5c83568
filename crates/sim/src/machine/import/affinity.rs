//! The cells after a row's links: its cores, its NUMA node, and its own memory's node.

use crate::machine::error::quoted;
use crate::machine::{cpu_list, limits};

/// `CPU Affinity`, `NUMA Affinity` and `GPU NUMA ID`.
pub(super) const MOST_COLUMNS: usize = 3;

pub(super) struct Affinity {
    pub cpus: Vec<u32>,
    pub numa_node: Option<u32>,
    /// The cell, in quotes, if two values were cut out of it.
    pub split_cell: Option<String>,
}

/// No host is built with more cores than this, so a higher number has run into the next cell.
const MOST_LIKELY_CORES: u32 = 1024;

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
        } else if let Some((cores, nodes)) = split_cores_from_node(first) {
            (cpus, node) = (Some(cores), Some(nodes));
            split_cell = Some(quoted(first));
        } else if let Some(both) = node.filter(|word| is_two_nodes(word)) {
            node = Some(&both[..1]);
            split_cell = Some(quoted(both));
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
    Ok(Affinity {
        cpus,
        numa_node,
        split_cell,
    })
}

/// Whether a Grace's node has run into its GPU's own, as in `02` or `118`.
fn is_two_nodes(word: &str) -> bool {
    word.parse::<u32>().is_ok() && (word.len() > 2 || (word.len() == 2 && word.starts_with('0')))
}

/// Cuts `0-15,32-471` into `0-15,32-47` and `1`, if only the shorter list looks like a node's cores.
fn split_cores_from_node(cell: &str) -> Option<(&str, &str)> {
    // A range of nodes leaves a second dash, as in `0-1910-1`.
    if cell.rsplit(',').next()?.matches('-').count() == 2 {
        return cell.split_at_checked(cell.rfind('-')?.checked_sub(1)?);
    }
    for looks_right in [is_regular, is_possible] {
        if looks_right(cell) {
            return None;
        }
        for digits in [1, 2] {
            let (cores, node) = cell.split_at_checked(cell.len().saturating_sub(digits))?;
            let is_number = node
                .parse::<u32>()
                .is_ok_and(|number| number.to_string() == node);
            if is_number && looks_right(cores) {
                return Some((cores, node));
            }
        }
    }
    None
}

/// The first core and the length of each range. `None` unless a host could have these cores.
fn ranges(list: &str) -> Option<Vec<(u32, u32)>> {
    let mut ranges = Vec::new();
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (first.parse::<u32>().ok()?, last.parse::<u32>().ok()?);
        if first > last || last >= MOST_LIKELY_CORES {
            return None;
        }
        ranges.push((first, last - first + 1));
    }
    Some(ranges)
}

/// Whether the last range is no more than twice as long as the longest before it.
fn is_possible(list: &str) -> bool {
    match ranges(list).as_deref() {
        None | Some([]) => false,
        Some([_]) => true,
        Some([earlier @ .., (_, last)]) => earlier.iter().any(|(_, length)| *last <= 2 * length),
    }
}

/// Whether the list has the shape of a NUMA node's cores: equal ranges that are evenly spaced, or
/// one range of an even length that starts at a multiple of that length.
fn is_regular(list: &str) -> bool {
    let ranges = ranges(list).unwrap_or_default();
    match ranges[..] {
        [] => false,
        [(first, length)] => length >= 4 && length % 2 == 0 && first % length == 0,
        [(first, length), (second, _), ..] => ranges
            .windows(2)
            .all(|pair| second > first && pair[1] == (pair[0].0 + (second - first), length)),
    }
}
