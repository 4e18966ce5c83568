//! Chooses each GPU's model for a matrix, which names none.

use std::cmp::Reverse;

use super::gpu_names::{self, Listed};
use super::matrix::Row;
use super::nvlinks::LinkCounts;
use super::pattern::pattern;
use crate::machine::assumptions::{Assumptions, Topic, gpus_are};
use crate::machine::catalog::{self, Product};
use crate::machine::hints::CheckedHints;
use crate::machine::model::Model;
use crate::machine::model_table::known;

/// The most names that one assumption repeats.
const NAMES_SHOWN: usize = 4;

/// What one GPU is taken to be.
#[derive(Clone, PartialEq)]
pub(super) struct Choice {
    pub model: &'static Model,
    pub name: String,
    pub memory_bytes: u64,
    reason: String,
}

impl Choice {
    fn of(product: Product, reason: impl Into<String>) -> Self {
        let Product {
            model,
            name,
            memory_bytes,
            ..
        } = product;
        Self {
            model,
            name: name.into(),
            memory_bytes,
            reason: reason.into(),
        }
    }
}

/// One choice for each row. Those that `--gpu` does not settle are recorded as assumptions.
pub(super) fn choose(
    text: &str,
    rows: &[Row],
    links: &LinkCounts,
    hints: &CheckedHints,
    assumptions: &mut Assumptions,
) -> Vec<Choice> {
    let text = &text.replace('\u{a0}', " ");
    let numbers: Vec<u32> = rows.iter().map(|row| row.number).collect();
    let listed = gpu_names::listed(text, &numbers);
    let fallback = from_mentions(text, links, hints.generation);
    let mut choices = Vec::new();
    for row in rows {
        let choice = match listed.get(&row.number) {
            Some(entry) => from_listing(entry, row, &fallback),
            None => fallback.clone(),
        };
        choices.push(match hints.product {
            Some(product) if product.model != choice.model => Choice::of(product, ""),
            _ => choice,
        });
    }
    if hints.product.is_none() {
        record(&choices, assumptions);
    }
    choices
}

fn record(choices: &[Choice], assumptions: &mut Assumptions) {
    for choice in choices {
        let same = (0..).zip(choices).filter(|(_, other)| *other == choice);
        let gpus: Vec<u32> = same.map(|(gpu, _)| gpu).collect();
        let subject = if gpus.len() == choices.len() {
            "Every GPU is".into()
        } else {
            gpus_are(&gpus)
        };
        assumptions.add(
            Topic::Model,
            format!(
                "{subject} taken to be the {} with {} GiB, {}; set it with --gpu.",
                choice.model.key,
                (choice.memory_bytes + (1 << 29)) >> 30,
                choice.reason
            ),
        );
    }
}

fn from_listing(entry: &Listed, row: &Row, fallback: &Choice) -> Choice {
    let name = entry.name;
    let widest = row.nvlinks().max().unwrap_or(0);
    let mut choice = match catalog::by_prefix(name) {
        Some(found) if found.product.model.nvlink_budget < widest => {
            let reason = format!("because the {name:?} that the text names cannot have NV{widest}");
            return Choice {
                reason,
                ..fallback.clone()
            };
        }
        Some(found) if found.is_exact => {
            Choice::of(found.product, format!("which the text names as {name:?}"))
        }
        Some(found) => Choice::of(
            found.product,
            format!("the nearest to the {name:?} that the text names"),
        ),
        None => {
            let model = if is_before_pascal(name) {
                known("gtx1080ti")
            } else {
                fallback.model
            };
            let reason = format!("in place of the unknown {name:?} that the text names");
            let mut product = Product::of(model);
            product.memory_bytes = catalog::memory_in(name).unwrap_or(product.memory_bytes);
            Choice::of(product, reason)
        }
    };
    if !entry.is_cut() {
        choice.name = name.into();
    }
    choice.memory_bytes = entry.memory_bytes.unwrap_or(choice.memory_bytes);
    choice
}

/// Kepler and Maxwell: `K80`, `M2000`, `GTX 980`, `GTX TITAN X`.
fn is_before_pascal(name: &str) -> bool {
    pattern!(r"^(?:[km][0-9]|gtx (?:[6-9][0-9]{2}\b|titan))")
        .is_match(&catalog::words(name).join(" "))
}

/// For GPUs that no listing names: the model that the text mentions most, or else a usual one.
fn from_mentions(text: &str, links: &LinkCounts, generation: Option<u32>) -> Choice {
    let mut counts: Vec<(Product, usize)> = Vec::new();
    let mut unused: Vec<&str> = Vec::new();
    for name in gpu_names::mentioned(text) {
        match catalog::by_prefix(name).map(|found| found.product) {
            Some(product) if product.model.nvlink_budget >= links.widest => {
                match counts
                    .iter_mut()
                    .find(|(seen, _)| seen.model == product.model)
                {
                    // Prose says "A100" where a log says "A100-SXM4-40GB". The fuller name wins.
                    Some((seen, count)) if *seen == Product::of(seen.model) => {
                        *seen = product;
                        *count += 1;
                    }
                    Some((_, count)) => *count += 1,
                    None => counts.push((product, 1)),
                }
            }
            _ if unused.len() < NAMES_SHOWN && !unused.contains(&name) => unused.push(name),
            _ => {}
        }
    }
    counts.sort_by_key(|&(_, count)| Reverse(count));
    let usual = |model, reason| Choice::of(Product::of(model), reason);
    let mut choice = match counts[..] {
        [(product, _)] => Choice::of(product, "which the text names"),
        [(product, _), ..] => Choice::of(product, "which the text names most often"),
        [] if links.direct > 0 => usual(by_nvlinks(links), "the usual model with these NVLinks"),
        [] if generation > Some(4) => usual(known("rtx5090"), "a common Gen5 card with no NVLink"),
        [] => usual(known("rtx4090"), "a common card with no NVLink"),
    };
    unused.extend(
        counts
            .iter()
            .skip(1)
            .take(NAMES_SHOWN)
            .map(|(product, _)| product.name),
    );
    if !unused.is_empty() {
        let names: Vec<String> = unused.iter().map(|name| format!("{name:?}")).collect();
        choice.reason += &format!(", although the text also has {}", names.join(", "));
    }
    choice
}

/// Machines are built with every NVLink in use, so a model with exactly that many is the best fit.
fn by_nvlinks(links: &LinkCounts) -> &'static Model {
    let bridged_pairs = links.direct == links.widest;
    let cards = ["rtx2080ti", "rtx3090", "rtx2080"]
        .into_iter()
        .filter(|_| bridged_pairs);
    let models: Vec<_> = cards
        .chain(["v100", "a100", "h100", "a800"])
        .map(known)
        .collect();
    let fits_best_first: [&dyn Fn(u32) -> bool; 4] = [
        &|budget| budget == links.direct,
        &|budget| links.switched.is_some() && budget == links.widest,
        &|budget| budget >= links.direct,
        &|budget| budget >= links.widest,
    ];
    for fits in fits_best_first {
        if let Some(model) = models.iter().find(|model| fits(model.nvlink_budget)) {
            return model;
        }
    }
    known("b200")
}
