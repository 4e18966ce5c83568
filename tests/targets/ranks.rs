//! What collectives cost the host, and large ones on eight RTX 5090s.

use gpuferry::diagnostics::{CollectiveTrial, GroupTimer};
use gpuferry::half::bf16;
use gpuferry::{Collective, DeviceBuffer, Ferry, Reduction};

use crate::EIGHT_5090S;
use crate::collectives::{ALL, time};
use crate::support::*;
use crate::table::Target::Microseconds;
use crate::table::{TARGETS, Table, publish};

fn queuing_a_small_call(table: &mut Table) {
    let rig = Rig::timed(GEFORCE);
    let sum = Collective::<bf16>::all_reduce(Reduction::Sum);
    let trial = CollectiveTrial::new(&sum, &ALL, 16 * KIB).iterations(20);
    let member = |gpu| (Ferry::simulated(&rig.sim).unwrap(), gpu);
    let ranks = trial.run_in_group(&mut GroupTimer::new(ALL.map(member)).unwrap());
    for (form, threads, measured) in [
        (
            "with ranks",
            ALL.len(),
            trial.summarize(&rig, &ranks.unwrap()),
        ),
        ("from one thread", 1, trial.run(&rig)),
    ] {
        let (measured, share) = (measured.unwrap(), threads as f64 / ALL.len() as f64);
        let calls = measured.driver_calls.unwrap() as f64 * share;
        assert!(calls <= 6.0, "{calls} driver calls {form}");
        table.target(
            &format!("queuing an all-reduce of 16 KiB {form}, for each GPU"),
            format!("{calls:.0} driver calls"),
            measured.queuing_time.as_secs_f64() * 1e6 * share,
            Microseconds(10.0),
        );
    }
}

fn from_one_thread(table: &mut Table) {
    let rig = Rig::timed(GEFORCE);
    let mut buffers: [DeviceBuffer<bf16>; 8] = ALL.map(|gpu| rig.alloc(gpu, 25 * MIB / 2).unwrap());
    // The microseconds until it returns, and until it is over.
    let mut all_reduce = |bytes: usize| {
        let mut views = buffers
            .each_mut()
            .map(|buffer| buffer.view_mut(..bytes / 2).unwrap());
        let started = rig.sim.now();
        let elapsed = || (rig.sim.now() - started).as_secs_f64() * 1e6;
        let (receipt, queuing) = (
            rig.all_reduce(&mut views, Reduction::Sum).unwrap(),
            elapsed(),
        );
        receipt.wait().unwrap();
        (queuing, elapsed())
    };
    all_reduce(16 * KIB);
    let slowest = (2..=16)
        .map(|tokens| all_reduce(tokens * 16 * KIB).1)
        .fold(0.0, f64::max);
    let work = "the slowest first call, as a warm all-reduce grows from 16 to 256 KiB";
    table.target(work, "", slowest, Microseconds(2000.0));

    all_reduce(25 * MIB);
    let (queuing, whole) = rig.sim.only_timing(|| all_reduce(25 * MIB));
    let work = "queuing an all-reduce of 25 MiB from one thread";
    table.target(
        work,
        format!("it takes {:.1} ms", whole / 1e3),
        queuing,
        Microseconds(500.0),
    );
}

#[test]
#[ignore = "it is slow"]
fn what_they_cost_the_host_is_as_published() {
    publish("collectives-queuing", TARGETS, |table| {
        queuing_a_small_call(table);
        from_one_thread(table);
    });
}

#[test]
#[ignore = "it is slow"]
fn on_eight_5090s_they_are_as_published() {
    publish("collectives-8x5090", TARGETS, |table| {
        let rig = Rig::timed(EIGHT_5090S);
        for (name, most) in [
            ("all-gather", 1500.0),
            ("reduce-scatter", 2400.0),
            ("all-to-all", 2900.0),
        ] {
            table.target(
                name,
                "",
                time(&rig, name, &ALL, 64 * MIB) * 1e6,
                Microseconds(most),
            );
        }
    });
}
