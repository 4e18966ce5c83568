//! The simulator's checker catches what it claims to.

use gpuferry::Route;
use gpuferry::sim::raw::Driver;
use gpuferry::sim::{Call, Fault, HazardKind, Schedule, Simulator};

use crate::support::*;

/// A producer, a copy and a consumer, with the `dropped`th wait left out. `None` past the last.
fn hazards_without_wait(
    preset: &str,
    route: Route,
    (from, to): (usize, usize),
    (is_checked, dropped): (bool, u64),
) -> Option<usize> {
    const LEN: usize = MIB;
    let sim = Simulator::new(&machine(preset));
    let builder = if is_checked {
        small()
    } else {
        small().verify(false)
    };
    let ferry = builder.simulator(&sim).build().unwrap();
    let forced = ferry
        .with_via(0..ferry.topology().gpus().len())
        .unwrap()
        .with_route(route);
    let buffer = |gpu| filled(&ferry, gpu, LEN).0;
    let (input, mut src, mut dst, mut output, earlier) = (
        buffer(from),
        buffer(from),
        buffer(to),
        buffer(to),
        buffer(to),
    );
    let mut program = || {
        let receipts = [
            ferry.copy(&input, &mut src),
            ferry.copy(&earlier, &mut dst),
            forced.copy(&src, &mut dst),
            ferry.copy(&dst, &mut output),
        ];
        // Nothing is waited for again once it is known to be over, so every wait that is left is needed.
        receipts
            .into_iter()
            .for_each(|receipt| _ = receipt.and_then(|receipt| receipt.wait()));
    };
    program();
    sim.inject(Fault::drop(Call::StreamWaitEvent).after(dropped).times(1));
    program();
    (sim.usage().faults_fired > 0).then(|| sim.hazards().len())
}

#[test]
fn removing_any_one_needed_wait_is_caught() {
    for (preset, route, pair, waits) in [
        (NVLINK, Route::Direct, (0, 1), 3),
        (GEFORCE, Route::Staged, (7, 0), 27),
        ("dgx1-v100", Route::Relay, (0, 5), 15),
    ] {
        for is_checked in [false, true] {
            let found: Vec<usize> = (0..)
                .map_while(|dropped| {
                    hazards_without_wait(preset, route, pair, (is_checked, dropped))
                })
                .collect();
            // The comparison waits for the source's sum, which the later chunks of a pipeline may have done already.
            let needless = found.iter().filter(|&&hazards| hazards == 0).count();
            assert!(
                found.len() >= waits && needless <= usize::from(is_checked),
                "{route}: {found:?}"
            );
        }
    }
}

struct Raw {
    sim: Simulator,
    driver: Driver,
    streams: [u64; 2],
    memory: u64,
}

fn raw() -> Raw {
    let sim = Simulator::with_options(
        &machine(NVLINK),
        &gpuferry::sim::Options::default().schedule(Schedule::Late),
    );
    let driver = sim.driver().clone();
    driver.init().unwrap();
    driver
        .set_current_context(driver.retain_primary(0).unwrap())
        .unwrap();
    Raw {
        streams: [(); 2].map(|()| driver.create_stream(false).unwrap()),
        memory: driver.allocate(1000).unwrap(),
        sim,
        driver,
    }
}

impl Raw {
    fn found(&self) -> Vec<(HazardKind, std::ops::Range<u64>)> {
        self.sim
            .hazards()
            .iter()
            .map(|hazard| (hazard.kind(), hazard.bytes()))
            .collect()
    }
}

#[test]
fn a_race_is_reported_by_byte_range() {
    let raw = raw();
    raw.driver
        .fill(raw.memory, 600, [1; 4], raw.streams[0])
        .unwrap();
    raw.driver
        .fill(raw.memory + 600, 400, [2; 4], raw.streams[1])
        .unwrap();
    assert_eq!(raw.found(), []);
    raw.driver
        .fill(raw.memory + 500, 200, [3; 4], raw.streams[1])
        .unwrap();
    assert_eq!(raw.found(), [(HazardKind::Race, 500..600)]);
}

#[test]
fn a_wait_queued_before_its_record_orders_nothing() {
    let raw = raw();
    let event = raw.driver.create_event(false).unwrap();
    raw.driver.stream_wait_event(raw.streams[1], event).unwrap();
    raw.driver
        .fill(raw.memory, 8, [1; 4], raw.streams[0])
        .unwrap();
    raw.driver.record_event(event, raw.streams[0]).unwrap();
    raw.driver
        .fill(raw.memory, 8, [2; 4], raw.streams[1])
        .unwrap();
    assert_eq!(raw.found(), [(HazardKind::Race, 0..8)]);
}

#[test]
fn freeing_in_use_and_using_after_free_are_reported() {
    let raw = raw();
    raw.driver
        .fill(raw.memory + 10, 20, [1; 4], raw.streams[0])
        .unwrap();
    raw.driver.free(raw.memory).unwrap();
    assert!(
        raw.driver
            .fill(raw.memory, 4, [1; 4], raw.streams[0])
            .is_err()
    );
    assert_eq!(
        raw.found(),
        [
            (HazardKind::UseAfterFree, 10..30),
            (HazardKind::UseAfterFree, 0..4)
        ]
    );
}

#[test]
fn blocking_on_a_hung_copy_is_a_deadlock() {
    let raw = raw();
    raw.sim.inject(Fault::hang(gpuferry::sim::Target::Local));
    // SAFETY: both ends are device memory.
    unsafe {
        raw.driver
            .copy(raw.memory, raw.memory + 500, 100, raw.streams[0])
    }
    .unwrap();
    assert!(raw.driver.synchronize(Some(raw.streams[0])).is_err());
    assert_eq!(raw.found(), [(HazardKind::Deadlock, 0..0)]);
}

#[test]
fn the_drivers_rules_on_contexts_are_enforced() {
    let raw = raw();
    raw.driver
        .set_current_context(raw.driver.retain_primary(1).unwrap())
        .unwrap();
    let (foreign_event, own_stream) = (
        raw.driver.create_event(false).unwrap(),
        raw.driver.create_stream(false).unwrap(),
    );
    assert_eq!(
        raw.driver.fill(raw.memory, 4, [1; 4], raw.streams[0]),
        Err(201)
    );
    let other = raw.driver.allocate(8).unwrap();
    // SAFETY: both ends are device memory.
    let unmapped = unsafe { raw.driver.copy(other, raw.memory, 8, own_stream) };
    assert_eq!(unmapped, Err(1));
    raw.driver
        .set_current_context(raw.driver.retain_primary(0).unwrap())
        .unwrap();
    assert_eq!(
        raw.driver.record_event(foreign_event, raw.streams[0]),
        Err(400)
    );
    assert_eq!(
        raw.driver.stream_wait_event(raw.streams[0], foreign_event),
        Ok(())
    );
    assert_eq!(raw.found().len(), 3);
}
