//! Resolves the names of `[[switch]]` tables, and puts parents before their children.

use toml::Spanned;

use super::located::{Located, LocatedError};
use super::schema::SwitchEntry;
use crate::machine::error::quoted;
use crate::machine::limits;

/// The entries with each after its parent, and otherwise in the file's order.
pub(super) fn ordered(
    entries: &[Spanned<SwitchEntry>],
) -> Result<Vec<&Spanned<SwitchEntry>>, LocatedError> {
    // Checked first, since looking names up takes time in the square of their number.
    if let Some(surplus) = entries.get(limits::SWITCHES) {
        limits::check_switch_count(entries.len()).at(surplus)?;
    }
    let all: Vec<_> = entries.iter().collect();
    let mut parents = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        let SwitchEntry { name, parent, .. } = entry.get_ref();
        if position(&all, name).at(entry)? != index {
            return Err(format!(
                "two switches are called {}; rename one",
                quoted(name)
            ))
            .at(entry);
        }
        parents.push(
            parent
                .as_deref()
                .map(|name| position(&all, name))
                .transpose()
                .at(entry)?,
        );
    }
    let mut order = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        let upwards = std::iter::successors(Some(index), |&switch| parents[switch]);
        let chain: Vec<usize> = upwards.take(limits::DEPTH + 1).collect();
        if chain.len() > limits::DEPTH {
            return Err(format!(
                "the parents of switch {} form a cycle, or go more than {} deep; leave out the parent of the one on a root port",
                quoted(&entry.get_ref().name),
                limits::DEPTH
            ))
            .at(entry);
        }
        for switch in chain.into_iter().rev() {
            if !order.contains(&switch) {
                order.push(switch);
            }
        }
    }
    Ok(order.into_iter().map(|index| all[index]).collect())
}

pub(super) fn position(switches: &[&Spanned<SwitchEntry>], name: &str) -> Result<usize, String> {
    switches
        .iter()
        .position(|switch| switch.get_ref().name == name)
        .ok_or_else(|| {
            format!(
                "there is no switch called {}; add a [[switch]] with that name",
                quoted(name)
            )
        })
}
