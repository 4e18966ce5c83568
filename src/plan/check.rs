//! Checks plans without running them: every destination byte is written once with the right byte,
//! conflicting accesses are ordered, and nothing waits for what is queued after it.

use std::collections::BTreeSet;
use std::ops::Range;

use foldhash::HashMap;

use super::path::{Path, Site, Stop};
use super::steps::{FEWEST_SLOTS, Step, Timetable, shares};
use super::{GPU_RING_FACTOR, Plan};

/// `skipped` is a wait to leave out, by its place among all the waits. Returns how many there are.
fn check_path(path: &Path, table: &Timetable, skipped: Option<usize>) -> Result<usize, String> {
    // For each step so far, all that are known to finish before it.
    let mut after: HashMap<Step, BTreeSet<(usize, usize)>> = HashMap::default();
    // For each slot or chunk of a destination: the chunk that it holds, who wrote it, who read it.
    let mut cells: HashMap<(Stop, usize), (Step, Vec<Step>)> = HashMap::default();
    let mut waits = 0;
    for step in (0..table.rounds(path)).flat_map(|round| table.round(path, round)) {
        let own = step.chunk.checked_sub(1).map(|chunk| Step { chunk, ..step });
        let kept = table.waits(path, step).filter(|_| {
            waits += 1;
            Some(waits - 1) != skipped
        });
        let mut earlier = BTreeSet::new();
        for before in kept.collect::<Vec<_>>().into_iter().chain(own) {
            earlier.extend(
                after
                    .get(&before)
                    .ok_or(format!("{step:?} waits for {before:?}, which is queued later"))?,
            );
            earlier.insert((before.hop, before.chunk));
            if before.hop != step.hop && !table.is_awaited(path, before) {
                return Err(format!("{step:?} waits for {before:?}, which records no event"));
            }
        }
        let follows = |other: &Step| earlier.contains(&(other.hop, other.chunk));
        let cell = |stop| {
            (
                stop,
                if matches!(stop, Stop::Ring(_)) {
                    table.slot_offset(step.chunk)
                } else {
                    step.chunk
                },
            )
        };
        let hop = path.hops[step.hop];
        match cells.get_mut(&cell(hop.from)) {
            None if hop.from == Stop::Source => {}
            Some((writer, readers)) if writer.chunk == step.chunk && follows(writer) => {
                readers.push(step)
            }
            _ => return Err(format!("{step:?} may read before its chunk has come")),
        }
        match cells.insert(cell(hop.to), (step, Vec::new())) {
            Some(_) if !matches!(hop.to, Stop::Ring(_)) => {
                return Err(format!("{step:?} writes a destination twice"));
            }
            Some((_, readers)) if readers.is_empty() || !readers.iter().all(follows) => {
                return Err(format!("{step:?} may overwrite a slot that is still needed"));
            }
            _ => {}
        }
        after.insert(step, earlier);
    }
    let is_written = |index| {
        (0..table.chunks()).all(|chunk| cells.contains_key(&(Stop::Destination(index), chunk)))
    };
    if (0..path.dsts.len()).all(is_written) {
        Ok(waits)
    } else {
        Err("a destination is not written in full".into())
    }
}

fn timetables(plan: &Plan, bytes: usize, slot_bytes: usize) -> Vec<(&Path, Timetable)> {
    let room = |site: &Site| {
        slot_bytes * FEWEST_SLOTS * if matches!(site, Site::Gpu(_)) { GPU_RING_FACTOR } else { 1 }
    };
    let strands = plan.strands.iter().zip(shares(&plan.strands, bytes, 256));
    strands
        .map(|(strand, range)| {
            (
                &strand.path,
                Timetable::new(range, strand.chunk, strand.path.rings.iter().map(room).min(), 256),
            )
        })
        .collect()
}

fn check(plan: &Plan, bytes: usize, slot_bytes: usize) -> Result<(), String> {
    let mut covered = 0;
    for (path, table) in timetables(plan, bytes, slot_bytes) {
        check_path(path, &table, None)?;
        for Range { start, end } in (0..table.chunks()).map(|chunk| table.bytes_of(chunk)) {
            covered = if start == covered {
                end
            } else {
                return Err(format!("a chunk starts at {start}, not {covered}"));
            };
        }
    }
    if covered == bytes { Ok(()) } else { Err(format!("{covered} of {bytes} bytes are copied")) }
}

mod tests {
    use super::super::request::{End, Memory};
    use super::*;
    use crate::sim::{Machine, Simulator};
    use crate::{Ferry, Route};

    fn ferry(preset: &str) -> Ferry {
        let ferry = Ferry::simulated(&Simulator::new(&Machine::preset(preset).unwrap())).unwrap();
        ferry.with_via(0..ferry.topology().gpus().len()).unwrap()
    }

    #[test]
    fn every_plan_is_sound() {
        let (mut random, mut routes) = (fastrand::Rng::with_seed(7), BTreeSet::new());
        for ferry in Machine::presets().map(ferry) {
            for _ in 0..300 {
                let mut gpu = || {
                    End::Gpu(
                        random.usize(..ferry.topology().gpus().len()),
                        random.choice([Memory::Plain, Memory::Pool(1)]).unwrap(),
                    )
                };
                let (mut src, mut dsts) = (gpu(), vec![gpu(), gpu(), gpu(), gpu()]);
                dsts.truncate(random.choice([1, 1, 4]).unwrap());
                let host = random.choice([End::Pinned(Some(0)), End::Pageable]).unwrap();
                match random.u8(..5) {
                    0 => src = host,
                    1 => dsts = vec![host],
                    _ => {}
                }
                let bytes = random.usize(1..1 << random.clone().u32(1..28));
                let mut request = ferry.choices.request(src, dsts, bytes);
                request.route = random.choice(Route::ALL).copied().filter(|_| random.bool());
                match ferry.engine.plan(&request, bytes) {
                    Ok(plan) => {
                        assert_eq!(
                            check(&plan, bytes, ferry.engine.rings.slot_bytes()),
                            Ok(()),
                            "{request:?}\n{plan}"
                        );
                        routes.insert(plan.route());
                    }
                    Err(error) => assert!(request.route.is_some(), "{request:?}: {error}"),
                }
            }
        }
        assert_eq!(routes.len(), Route::ALL.len());
    }

    #[test]
    fn every_wait_of_a_pipeline_is_needed() {
        let (ferry, bytes) = (ferry("dual-socket-8x3090"), 32 << 20);
        let plan = ferry.plan(7, 0, bytes).unwrap();
        let [(path, table)] = &timetables(&plan, bytes, ferry.engine.rings.slot_bytes())[..] else {
            panic!("one path")
        };
        let waits = check_path(path, table, None).unwrap();
        assert!(waits > table.chunks());
        (0..waits)
            .for_each(|wait| assert!(check_path(path, table, Some(wait)).is_err(), "wait {wait}"));
    }
}
