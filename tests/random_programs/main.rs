//! Random programs, on random machines with random faults, against a plain model.
//!
//! `GPUFERRY_PROGRAMS=100000` runs more of them, and `GPUFERRY_FIRST_SEED` starts elsewhere.

mod machines;
mod program;
mod ranks;
mod started;
#[path = "../support/mod.rs"]
mod support;

use fastrand::Rng;
use gpuferry::sim::{Options, Schedule, Simulator};
use gpuferry::{Error, Ferry};
use gpuferry_standin::{StandIn, inside};
use machines::{random_fault, random_machine};
use program::{Record, play, play_graphs};
use support::*;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Plays a program on each of so many threads, and adds up what they did.
fn play_together(
    ferry: &Ferry,
    sim: Option<(&Simulator, bool)>,
    threads: usize,
    random: &mut Rng,
    story: &str,
) -> Record {
    let seeds: Vec<u64> = (0..threads).map(|_| random.u64(..)).collect();
    let mut total = Record::default();
    std::thread::scope(|scope| {
        let threads: Vec<_> = seeds
            .iter()
            .map(|&seed| scope.spawn(move || play(ferry, sim, seed)))
            .collect();
        for thread in threads {
            let record = thread.join().expect(story);
            total.bytes_compared += record.bytes_compared;
            total.cut_short += record.cut_short;
            total.launches += record.launches;
            total.collectives += record.collectives;
            total.errors.extend(record.errors);
            total.forgot_something |= record.forgot_something;
        }
    });
    total
}

fn simulate(seed: u64) -> Record {
    let mut random = Rng::with_seed(seed);
    let machine = random_machine(&mut random, 5);
    let schedules = [
        Schedule::Timed,
        Schedule::Late,
        Schedule::Late,
        Schedule::Seeded(seed),
        Schedule::SingleQueue,
    ];
    let schedule = random.choice(schedules).unwrap();
    let sim = Simulator::with_options(&machine, &Options::default().schedule(schedule));
    let verifies = random.u8(..5) == 0;
    let faults: Vec<_> = (0..random.usize(..3))
        .map(|_| random_fault(&mut random, machine.wiring().gpus.len(), verifies))
        .collect();
    for (fault, _) in &faults {
        sim.inject(fault.clone());
    }
    let story = format!("seed {seed}, {schedule:?}, verifying: {verifies}, {faults:?}");

    let settings = if verifies {
        Ferry::builder().verify(true)
    } else {
        Ferry::builder()
    };
    let Ok(ferry) = settings
        // Only the larger leaves room for collectives to run as kernels.
        .pinned_limit(if seed % 8 == 7 { 8 * MIB } else { 64 * KIB })
        .cpu_threads(random.usize(..3))
        .simulator(&sim)
        .build()
    else {
        assert!(sim.usage().faults_fired > 0, "{story}");
        return Record::default();
    };
    let threads = random.choice([1, 1, 1, 2, 3]).unwrap();
    let breaks_links = faults.is_empty() && threads == 1;
    // A probe would meet most of the damage, so the same program first runs on sound links.
    let rehearsal = breaks_links
        .then(|| play_together(&ferry, Some((&sim, false)), 1, &mut random.clone(), &story));
    let mut record = play_together(
        &ferry,
        // A program's own calls for its graph do not wait for another thread's NCCL launch, as ours do.
        breaks_links.then_some((&sim, true)),
        threads,
        &mut random,
        &story,
    );
    drop(ferry);
    if let Some(rehearsal) = rehearsal {
        assert!(
            rehearsal.errors.is_empty(),
            "{story}: {:?}",
            rehearsal.errors
        );
        record.forgot_something |= rehearsal.forgot_something;
    }

    assert!(
        !faults.is_empty() || sim.usage().faults_fired > 0 || record.errors.is_empty(),
        "{story}: {:?}",
        record.errors
    );
    let may_quarantine =
        faults.iter().any(|(_, quarantines)| *quarantines) && sim.usage().faults_fired > 0;
    if !record.forgot_something && !may_quarantine {
        assert_holds_nothing(&sim);
    }
    let mut hazards = sim.hazards();
    // A recording of ours cannot end well if the calls that would end it fail. It gives an error.
    if story.contains("AnyCall") {
        hazards.retain(|hazard| {
            let message = hazard.to_string();
            !message.contains("not joined back")
                && !message.contains("destroying a stream involved")
        });
    }
    assert_eq!(hazards, [], "{story}");
    record
}

#[test]
fn every_copy_gives_the_right_bytes_or_after_a_fault_an_error() {
    let (first, count) = (
        setting("GPUFERRY_FIRST_SEED", 0),
        setting("GPUFERRY_PROGRAMS", 300),
    );
    let (mut bytes, mut with_errors, mut cut_short, mut launches) = (0, 0, 0, 0);
    let (mut collectives, mut caught) = (0, 0);
    let mut failed = Vec::new();
    for seed in first..first + count {
        match std::panic::catch_unwind(|| simulate(seed)) {
            Ok(record) => {
                bytes += record.bytes_compared;
                launches += record.launches;
                collectives += record.collectives;
                caught += u64::from(
                    record
                        .errors
                        .iter()
                        .any(|error| error.to_string().contains("the copy from GPU")),
                );
                cut_short += record.cut_short;
                with_errors += u64::from(!record.errors.is_empty());
            }
            Err(_) if failed.len() < 5 => failed.push(seed),
            Err(_) => break,
        }
    }
    println!(
        "simulated: {count} programs: {bytes} bytes compared and right; {cut_short} transfers cut short; {launches} graphs launched; {collectives} collectives checked; {with_errors} programs met an error, each after a fault, and {caught} of those a wrong checksum"
    );
    assert_eq!(failed, [0; 0], "these seeds failed");
    assert!(
        with_errors < count / 2
            && bytes > count * 10_000
            && cut_short > count / 100
            && launches > count / 10
            && collectives > count / 10
            && caught > count / 50,
        "the programs hardly did anything"
    );
}

#[test]
fn no_wrong_byte_passes_through_graphs_without_an_error() {
    let (first, count) = (
        setting("GPUFERRY_FIRST_SEED", 0),
        setting("GPUFERRY_PROGRAMS", 300) / 15,
    );
    let (mut bytes, mut refused) = (0, 0);
    for seed in first..first + count {
        let schedule = [Schedule::Late, Schedule::Timed][seed as usize % 2];
        let rig = Rig::with(
            NVLINK,
            schedule,
            Ferry::builder().pinned_limit(256 * KIB),
            [],
        );
        let record = play_graphs(&rig, &rig.sim, seed);
        bytes += record.bytes_compared;
        refused += (record.errors.iter())
            .filter(|error| matches!(error, Error::HalfWritten { .. }))
            .count();
    }
    println!(
        "simulated: {count} programs of graphs: {bytes} bytes compared and right; {refused} reads refused"
    );
    assert!(
        bytes > count * 10_000 && refused as u64 > count,
        "the programs hardly did anything"
    );
}

/// The real back end, whose background threads run in real time.
#[test]
fn several_threads_give_the_right_bytes_on_the_stand_in() {
    const NAME: &str = "several_threads_give_the_right_bytes_on_the_stand_in";
    if !StandIn::is_inside() {
        for preset in [GEFORCE, NVLINK, PCIE_PEERS, "dgx1-v100"] {
            StandIn::test(
                NAME,
                || StandIn::new(preset),
                || unreachable!("this process is outside"),
            );
        }
        return;
    }
    let (first, count) = (
        setting("GPUFERRY_FIRST_SEED", 0),
        setting("GPUFERRY_PROGRAMS", 300) / 40,
    );
    let mut bytes = 0;
    for seed in first..first + count {
        let (mut random, story) = (Rng::with_seed(seed), format!("seed {seed}"));
        let held = inside::counts().device_bytes;
        let ferry = Ferry::builder().pinned_limit(64 * KIB).build().unwrap();
        let record = play_together(&ferry, None, random.usize(2..=4), &mut random, &story);
        ferry.synchronize().unwrap();
        drop(ferry);
        assert!(record.errors.is_empty(), "{story}: {:?}", record.errors);
        assert!(
            record.forgot_something || eventually(|| inside::counts().device_bytes <= held),
            "{story}"
        );
        assert_eq!(inside::hazards(), "", "{story}");
        bytes += record.bytes_compared;
    }
    assert!(bytes >= count * 10_000, "the programs hardly did anything");
}
