//! Chooses a GPU model for a matrix, which names none.

use std::cmp::Reverse;

use super::nvlinks::Demand;
use super::pattern;
use crate::machine::assumptions::{Assumptions, Topic};
use crate::machine::model::Model;

pub(super) fn choose(
    text: &str,
    demand: &Demand,
    generation: Option<u32>,
    assumptions: &mut Assumptions,
) -> &'static Model {
    let mut named = named_in(text);
    named.retain(|model| model.nvlink_budget >= demand.widest);
    let (model, reason) = match named[..] {
        [model] => (model, "which the text names"),
        [model, ..] => (model, "which the text names most often, among others"),
        [] if demand.direct > 0 => (by_nvlinks(demand), "the usual model with these NVLinks"),
        [] if generation > Some(4) => (known("rtx5090"), "a common Gen5 card with no NVLink"),
        [] => (known("rtx4090"), "a common card with no NVLink"),
    };
    assumptions.add(
        Topic::Model,
        format!("Every GPU is taken to be the {}, {reason}; set it with --gpu.", model.key),
    );
    model
}

pub(super) fn known(key: &str) -> &'static Model {
    Model::by_key(key).expect("guesses use known models")
}

/// Builders use every link that a GPU has, so an exact fit is the best sign.
fn by_nvlinks(demand: &Demand) -> &'static Model {
    let bridged_pairs = demand.direct == demand.widest;
    let cards = ["rtx2080ti", "rtx3090"].into_iter().filter(|_| bridged_pairs);
    let models: Vec<_> = cards.chain(["v100", "a100", "h100", "a800"]).map(known).collect();
    let first = |fits: &dyn Fn(u32) -> bool| models.iter().find(|model| fits(model.nvlink_budget));
    first(&|budget| budget == demand.direct)
        .or_else(|| first(&|budget| demand.switched.is_some() && budget == demand.widest))
        .or_else(|| first(&|budget| budget >= demand.direct))
        .or_else(|| first(&|budget| budget >= demand.widest))
        .copied()
        .unwrap_or_else(|| known("b200"))
}

/// The models that a bug report names, the most frequent first. A brand must come before the
/// model, or a host called `a100` would count.
fn named_in(text: &str) -> Vec<&'static Model> {
    let name = pattern!(
        r"(?i-u)\b(?:(?:nvidia|tesla|geforce) +(?:geforce +|tesla +)?([a-z]+[0-9]*[a-z]?(?: +[a-z0-9]+){0,3})|([rg]tx ?[a-z0-9]+(?: +[a-z0-9]+){0,2}))"
    );
    let mut counts: Vec<(&'static Model, usize)> = Vec::new();
    for found in name.captures_iter(text) {
        let Some(model) = found.get(1).or(found.get(2)).and_then(|name| model_of(name.as_str()))
        else {
            continue;
        };
        match counts.iter_mut().find(|(seen, _)| *seen == model) {
            Some((_, count)) => *count += 1,
            None => counts.push((model, 1)),
        }
    }
    counts.sort_by_key(|&(_, count)| Reverse(count));
    counts.into_iter().map(|(model, _)| model).collect()
}

/// The model whose key is the longest run of a name's first words.
fn model_of(name: &str) -> Option<&'static Model> {
    let name = name.to_ascii_lowercase();
    let words: Vec<&str> = name.split_whitespace().collect();
    (1..=words.len()).rev().find_map(|count| match words[..count].concat().as_str() {
        "rtxa6000" => Model::by_key("a6000"),
        "a10" => Model::by_key("a10g"),
        "l40" => Model::by_key("l40s"),
        "gb200" => Model::by_key("b200"),
        key => Model::by_key(key),
    })
}
