//! Random programs of a group, whose calls block, are queued or are replayed, while one member has a fault.

use std::time::Duration;

use fastrand::Rng;
use gpuferry::half::bf16;
use gpuferry::sim::{Fault, Options, Part, Schedule, Simulator, Target};
use gpuferry::{Error, Ferry, Group, Result, Runner, Stream, Ticket};

use crate::machines::random_machine;
use crate::setting;
use crate::support::rank_calls::{KINDS, RankCall};
use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Form {
    Blocking,
    Queued,
    Replayed,
}

/// How a call's input comes from another GPU, if it does.
#[derive(Clone, Copy, PartialEq)]
enum Fetch {
    Never,
    ByAPlainCopy,
    InTheSameGraph,
    InAnotherGraph,
}

#[derive(Clone, Debug)]
enum Trouble {
    FromJoining(Fault),
    /// For each launch, and the copies that feed it. An upload or a download would not notice these.
    AroundLaunches([Fault; 2]),
}

/// With the forms of call that it can come with.
fn random_trouble(random: &mut Rng) -> (Trouble, &'static [Form]) {
    const ANY: &[Form] = &[Form::Blocking, Form::Queued, Form::Replayed];
    if random.u8(..3) == 0 {
        let faults = [Target::Direct, Target::Host]
            .map(|target| Fault::garble(target).after(random.u64(..3)).times(1));
        return (Trouble::AroundLaunches(faults), &[Form::Replayed]);
    }
    let target = random.choice([Target::Kernel, Target::Direct]).unwrap();
    let (fault, forms) = match random.usize(..6) {
        kind @ 0..3 => (
            [Fault::drop, Fault::garble, Fault::truncate][kind](Target::Direct),
            ANY,
        ),
        3 => (
            Fault::delay(target, Duration::from_millis(random.u64(..50))),
            ANY,
        ),
        4 => (Fault::hang(target), ANY),
        // A test's own calls for its graph must not fail.
        _ => {
            let fault = Fault::fail(Target::AnyCall, 999).after(random.u64(..300));
            return (Trouble::FromJoining(fault.times(1)), &ANY[..2]);
        }
    };
    let fault = fault.after(random.u64(..40)).times(random.u64(1..4));
    (Trouble::FromJoining(fault), forms)
}

struct Rank<'a> {
    ferry: &'a Ferry,
    sim: &'a Simulator,
    stream: Stream,
    group: Group,
    trouble: Option<Trouble>,
    bytes_compared: usize,
}

impl Rank<'_> {
    /// Some calls in one form, and then their results.
    fn step(&mut self, random: &mut Rng, form: Form) -> Result<()> {
        let (ferry, group) = (self.ferry, &mut self.group);
        let mut calls = Vec::new();
        for _ in 0..random.usize(1..4) {
            let longest = random.choice([9, 900, 40_000]).unwrap();
            let (kind, len) = (random.usize(..KINDS), random.usize(..longest));
            calls.push(RankCall::<bf16>::new((ferry, group), random, kind, len)?);
        }
        let fetches = [
            Fetch::Never,
            Fetch::ByAPlainCopy,
            Fetch::InTheSameGraph,
            Fetch::InAnotherGraph,
        ];
        let kinds = if let Form::Replayed = form { 4 } else { 2 };
        let (mut fetched, neighbour) = (Vec::new(), (group.gpu() + 1) % group.size());
        for call in &calls {
            let how = fetches[random.usize(..kinds)];
            fetched.push((how, call.place_on(ferry, neighbour)?));
        }
        let fetch = |ferry: &Ferry, call: &mut RankCall<_>, index: usize, now: Fetch| match &fetched
            [index]
        {
            (how, far) if *how == now => call.fetch(ferry, far),
            _ => Ok(()),
        };
        let fetch_all = |ferry: &Ferry, calls: &mut [RankCall<_>], now| {
            (calls.iter_mut().enumerate())
                .try_for_each(|(index, call)| fetch(ferry, call, index, now))
        };
        if let Form::Replayed = form {
            let (on_stream, mut made) = (&ferry.with_stream(&self.stream)?, [Ok(()), Ok(())]);
            let graph = CallersGraph::capture(self.sim, &self.stream, || {
                made[0] = calls.iter_mut().enumerate().try_for_each(|(index, call)| {
                    fetch(on_stream, call, index, Fetch::InTheSameGraph)?;
                    call.make(group).map(drop)
                });
            });
            let feeder = CallersGraph::capture(self.sim, &self.stream, || {
                made[1] = fetch_all(on_stream, &mut calls, Fetch::InAnotherGraph);
            });
            made.into_iter().collect::<Result<()>>()?;
            for _ in 0..random.usize(1..3) {
                calls.iter_mut().try_for_each(|call| call.reset(ferry))?;
                if let Some(Trouble::AroundLaunches(faults)) = &self.trouble {
                    faults
                        .iter()
                        .for_each(|fault| self.sim.inject(fault.clone()));
                }
                // A careless caller launches all the same.
                let fetched = fetch_all(ferry, &mut calls, Fetch::ByAPlainCopy);
                feeder.launch();
                graph.launch();
                if let Some(Trouble::AroundLaunches(_)) = self.trouble {
                    self.sim.repair();
                }
                fetched?;
            }
        } else {
            group.set_queued(matches!(form, Form::Queued))?;
            fetch_all(ferry, &mut calls, Fetch::ByAPlainCopy)?;
            calls
                .iter_mut()
                .try_for_each(|call| call.make(group).map(drop))?;
        }
        for call in &calls {
            self.bytes_compared += call.check(ferry)?;
        }
        // A rank with no output would not notice that its kernel hangs, and the others would wait ten real minutes for it.
        ferry.synchronize()
    }
}

/// The bytes that one rank compared, and the error that it met.
fn play(
    sim: &Simulator,
    (ticket, rank, size): (&Ticket, usize, usize),
    (trouble, forms): (Option<Trouble>, &[Form]),
    mut random: Rng,
) -> (usize, Option<Error>) {
    // With a communicator, a wait for hung work would take real time.
    sim.inject(Fault::missing(Part::Nccl));
    let ferry = &small().simulator(sim).build().unwrap();
    let stream = ferry.stream(rank).unwrap();
    let on_stream = ferry.with_stream(&stream).unwrap();
    let group = on_stream.join_group(ticket, rank, size, rank).unwrap();
    if group.check_runner(Runner::Kernels).is_err() {
        return (0, None);
    }
    if let Some(Trouble::FromJoining(fault)) = &trouble {
        sim.inject(fault.clone());
    }
    let mut rank = Rank {
        ferry,
        sim,
        stream,
        group,
        trouble,
        bytes_compared: 0,
    };
    let outcome = (0..5).try_for_each(|_| {
        let form = *random.choice(forms).unwrap();
        rank.step(&mut random, form)
    });
    if outcome.is_err() {
        rank.group.abort();
        sim.repair();
    }
    (rank.bytes_compared, outcome.err())
}

fn simulate(seed: u64) -> (usize, bool) {
    let mut random = Rng::with_seed(seed);
    let mut machines = std::iter::repeat_with(|| random_machine(&mut random, 4));
    let machine = machines
        .find(|machine| machine.wiring().gpus.len() > 1)
        .unwrap();
    let (size, ticket) = (
        machine.wiring().gpus.len(),
        Rig::new(NVLINK).ticket().unwrap(),
    );
    let schedule = random
        .choice([Schedule::Timed, Schedule::Late, Schedule::Seeded(seed)])
        .unwrap();
    let ((trouble, forms), faulty) = (random_trouble(&mut random), random.usize(..size + 1));
    let story = format!("seed {seed}, {schedule:?}, rank {faulty} of {size} has {trouble:?}");
    let options = Options::default().schedule(schedule);
    let sims = Vec::from_iter((0..size).map(|_| Simulator::with_options(&machine, &options)));
    let ranks = std::thread::scope(|threads| {
        let start = |(rank, sim)| {
            let (ticket, random) = (&ticket, random.clone());
            let trouble = (rank == faulty).then(|| trouble.clone());
            threads.spawn(move || play(sim, (ticket, rank, size), (trouble, forms), random))
        };
        let started = Vec::from_iter(sims.iter().enumerate().map(start));
        Vec::from_iter(
            started
                .into_iter()
                .map(|thread| thread.join().expect(&story)),
        )
    });
    let has_failed = ranks.iter().any(|rank| rank.1.is_some());
    assert!(
        !has_failed || sims.iter().any(|sim| sim.usage().faults_fired > 0),
        "{story}: {ranks:?}"
    );
    sims.iter()
        .for_each(|sim| assert_eq!(sim.hazards(), [], "{story}"));
    (ranks.iter().map(|rank| rank.0).sum(), has_failed)
}

#[test]
fn every_call_of_a_group_gives_the_right_bits_or_after_a_fault_an_error() {
    let (first, count) = (
        setting("GPUFERRY_FIRST_SEED", 0),
        setting("GPUFERRY_PROGRAMS", 300) / 10,
    );
    let programs = Vec::from_iter((first..first + count).map(simulate));
    let bytes: usize = programs.iter().map(|program| program.0).sum();
    let with_errors = programs.iter().filter(|program| program.1).count();
    println!(
        "simulated: {count} programs of groups: {bytes} bytes compared and right; {with_errors} met an error, each after a fault"
    );
    assert!(
        bytes as u64 > count * 10_000 && with_errors > 0,
        "the programs hardly did anything"
    );
}
