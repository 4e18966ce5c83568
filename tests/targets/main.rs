//! The simulated speeds that gpuferry is held to. The virtual clock is exact, so they are tests.
//!
//! Most tests fill a table of `docs/performance.md`, which says how to rewrite them. The slower ones
//! are ignored by default, and CI runs them.

mod batches;
mod bound;
mod checksums;
mod choice;
mod collectives;
mod groups;
mod hosts;
mod load;
mod model;
mod ranks;
mod replays;
mod rivals;
mod routes;
#[path = "../support/mod.rs"]
mod support;
mod table;

use gpuferry::sim::Simulator;
use gpuferry::{Ferry, Place, Priority, Receipt, Route};
use support::*;

/// Eight GPUs with no peer access, each on a root port of its own.
const EIGHT_5090S: &str = "dual-socket-8x5090";

/// Two rates in GB/s, for a table.
fn against(ours: f64, theirs: f64) -> String {
    format!("{ours:.1} against {theirs:.1} GB/s")
}

/// The second of two runs, from the first call to completion. The runs move no bytes.
fn seconds(sim: &Simulator, mut queue: impl FnMut() -> Vec<Receipt>) -> f64 {
    let mut run = || {
        let started = sim.now();
        queue().iter().for_each(|receipt| receipt.wait().unwrap());
        (sim.now() - started).as_secs_f64()
    };
    sim.only_timing(|| (run(), run()).1)
}

/// GB/s of these copies all at once, or `None` if the route cannot make them.
fn rate(sim: &Simulator, ferry: &Ferry, pairs: &[(usize, usize)], bytes: usize) -> Option<f64> {
    pairs
        .iter()
        .try_for_each(|&(from, to)| ferry.prepare(from, to, bytes).map(drop))
        .ok()?;
    let buffer = |gpu| ferry.alloc::<u8>(gpu, bytes).unwrap();
    let mut buffers: Vec<_> = pairs
        .iter()
        .map(|&(from, to)| (buffer(from), buffer(to)))
        .collect();
    let time = seconds(sim, || {
        buffers
            .iter_mut()
            .map(|(src, dst)| ferry.copy(src, dst).unwrap())
            .collect()
    });
    Some((pairs.len() * bytes) as f64 / time / 1e9)
}

fn by(rig: &Rig, route: Route, pairs: &[(usize, usize)], bytes: usize) -> f64 {
    let everywhere = rig.with_via(0..rig.topology().gpus().len()).unwrap();
    rate(&rig.sim, &everywhere.with_route(route), pairs, bytes).unwrap()
}

/// One call of the driver's for each copy. An urgent copy is not cut up in order to yield.
fn by_the_driver(description: &str, pairs: &[(usize, usize)], bytes: usize) -> f64 {
    let rig = Rig::unchecked(description);
    let whole = rig
        .with_route(Route::Driver)
        .with_priority(Priority::Urgent);
    rate(&rig.sim, &whole, pairs, bytes).unwrap()
}

fn host_rate(sim: &Simulator, ferry: &Ferry, gpu: usize, uploads: bool, bytes: usize) -> f64 {
    let (src, dst) = if uploads {
        (Place::Pinned, Place::Gpu(gpu))
    } else {
        (Place::Gpu(gpu), Place::Pinned)
    };
    ferry.prepare(src, dst, bytes).unwrap();
    let (mut host, mut device) = (
        ferry.alloc_pinned::<u8>(gpu, bytes).unwrap(),
        ferry.alloc(gpu, bytes).unwrap(),
    );
    let time = seconds(sim, || {
        vec![
            if uploads {
                ferry.copy(&host, &mut device)
            } else {
                ferry.copy(&device, &mut host)
            }
            .unwrap(),
        ]
    });
    bytes as f64 / time / 1e9
}
