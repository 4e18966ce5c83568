//! Sorts copies into turns, so that no two of one turn share a link. That is colouring a graph's edges.

use foldhash::{HashMap, HashSet};

use crate::plan::speeds::Claims;

/// How many orders to try before settling for more turns than the busiest link has copies.
const MOST_ATTEMPTS: usize = 32;

/// For each copy, given by its links, a turn that counts from zero.
pub(super) fn assign_turns(copies: &[&Claims]) -> Vec<usize> {
    let mut loads = HashMap::default();
    for (resource, _) in copies.iter().copied().flatten() {
        *loads.entry(resource).or_insert(0) += 1;
    }
    let fewest = loads.into_values().max().unwrap_or(0);
    let count = |turns: &[usize]| turns.iter().map(|turn| turn + 1).max().unwrap_or(0);

    let mut order: Vec<usize> = (0..copies.len()).collect();
    let mut best = first_fit(copies, &order);
    // With a fixed seed, the same request always gets the same plan.
    let mut random = fastrand::Rng::with_seed(0);
    for _ in 0..MOST_ATTEMPTS {
        if count(&best) <= fewest {
            break;
        }
        random.shuffle(&mut order);
        let turns = first_fit(copies, &order);
        if count(&turns) < count(&best) {
            best = turns;
        }
    }
    best
}

/// Gives each copy in this order the first turn in which all of its links are free.
fn first_fit(copies: &[&Claims], order: &[usize]) -> Vec<usize> {
    let mut turns = vec![0; copies.len()];
    let mut taken = HashSet::default();
    for &index in order {
        let links = || copies[index].iter().map(|claim| claim.0);
        while links().any(|link| taken.contains(&(link, turns[index]))) {
            turns[index] += 1;
        }
        taken.extend(links().map(|link| (link, turns[index])));
    }
    turns
}
