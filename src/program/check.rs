//! Checks any program without running it: each output gets each of its sources exactly
//! once and in member order, conflicting steps are ordered, no slot is reused early, and the last
//! event stands for all of it.

use foldhash::HashMap;

use super::chunking::Chunking;
use super::steps::{Pipeline, Step};
use crate::plan::path::Buffer;
use crate::plan::schedule::{Action, Schedule};

/// For each stream and then the CPU, how many of its operations are known to be over.
type VectorClock = Vec<usize>;

/// A chunk of a part of one member's input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct InputChunk {
    member: usize,
    part: usize,
    chunk: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum MemoryCell {
    Input(InputChunk),
    Output(InputChunk),
    Slot { channel: usize, slot: usize },
}

/// An operation, as a stream and its place there.
type Visit = (usize, usize);

#[derive(Default)]
struct Terms {
    /// What has been combined here, in order.
    terms: Vec<InputChunk>,
    writer: Option<Visit>,
    readers: Vec<Visit>,
}

struct Checker<'a> {
    pipeline: &'a Pipeline,
    schedule: &'a Schedule,
    chunking: Chunking,
    clocks: Vec<VectorClock>,
    /// By stage and slot, as the cursor keeps them.
    events: HashMap<(usize, usize), VectorClock>,
    memory: HashMap<MemoryCell, Terms>,
}

fn join(clock: &mut VectorClock, other: &VectorClock) {
    for (own, &theirs) in clock.iter_mut().zip(other) {
        *own = theirs.max(*own);
    }
}

impl Checker<'_> {
    fn cpu(&self) -> usize {
        self.pipeline.streams.len()
    }

    fn place(&self, buffer: Buffer, part: usize, chunk: usize) -> MemoryCell {
        let shape = &self.schedule.shape;
        match buffer {
            Buffer::Input(member) => MemoryCell::Input(InputChunk {
                member,
                part,
                chunk,
            }),
            Buffer::Output(member) if shape.is_in_place => MemoryCell::Input(InputChunk {
                member,
                part: shape.overwritten_by(part),
                chunk,
            }),
            Buffer::Output(member) => MemoryCell::Output(InputChunk {
                member,
                part,
                chunk,
            }),
            Buffer::Channel(channel) => MemoryCell::Slot {
                channel,
                slot: self.chunking.slot_of(chunk),
            },
        }
    }

    fn contents(&mut self, place: MemoryCell) -> &mut Terms {
        self.memory.entry(place).or_insert_with(|| match place {
            MemoryCell::Input(term) => Terms {
                terms: vec![term],
                ..Terms::default()
            },
            _ => Terms::default(),
        })
    }

    fn run(mut self) -> Result<(), String> {
        for round in 0..self.chunking.rounds {
            for (number, stage) in self.pipeline.stages.iter().enumerate() {
                if let Some(chunk) = self.chunking.chunk_in_round(stage, round) {
                    self.run_stage(number, chunk)?;
                }
            }
        }
        let mut end = self.clocks[self.cpu()].clone();
        for (number, _) in self
            .pipeline
            .stages
            .iter()
            .enumerate()
            .filter(|(_, stage)| stage.is_last)
        {
            join(&mut end, self.event(number, self.chunking.chunks - 1)?);
        }
        if (0..end.len()).any(|stream| end[stream] < self.clocks[stream][stream]) {
            return Err("the last event does not come after every operation".into());
        }
        self.check_outputs()
    }

    fn check_outputs(&mut self) -> Result<(), String> {
        let shape = &self.schedule.shape;
        for part in 0..self.schedule.parts {
            for chunk in 0..self.chunking.chunks {
                let due: Vec<InputChunk> = shape
                    .sources(part)
                    .map(|member| InputChunk {
                        member,
                        part,
                        chunk,
                    })
                    .collect();
                for output in shape.targets(part) {
                    let found = &self
                        .contents(self.place(Buffer::Output(output), part, chunk))
                        .terms;
                    if *found != due {
                        return Err(format!("output {output} has {found:?} in place of {due:?}"));
                    }
                }
            }
        }
        Ok(())
    }

    fn event(&self, stage: usize, chunk: usize) -> Result<&VectorClock, String> {
        let event = self.events.get(&(stage, self.chunking.slot_of(chunk)));
        event.ok_or(format!(
            "stage {stage} has recorded no event for chunk {chunk}"
        ))
    }

    fn wait(&mut self, stream: usize, stage: usize, chunk: usize) -> Result<(), String> {
        let event = self.event(stage, chunk)?.clone();
        join(&mut self.clocks[stream], &event);
        Ok(())
    }

    fn run_stage(&mut self, number: usize, chunk: usize) -> Result<(), String> {
        let stage = &self.pipeline.stages[number];
        let stream = stage.stream.unwrap_or(self.cpu());
        // What is queued comes after all that the CPU has done or waited for.
        let host = self.clocks[self.cpu()].clone();
        join(&mut self.clocks[stream], &host);
        for &step in &stage.steps {
            match step {
                Step::WaitForChunk { stage } => self.wait(stream, stage, chunk)?,
                Step::WaitForSlot { stage } => {
                    if let Some(previous) = self.chunking.previous_in_slot(chunk) {
                        self.wait(stream, stage, previous)?;
                    }
                }
                Step::Run(operation) => self.run_operation(stream, operation, chunk)?,
                Step::ReduceOnCpu => {
                    for (index, operation) in self.schedule.operations.iter().enumerate() {
                        if operation.stream.is_none() {
                            self.run_operation(stream, index, chunk)?;
                        }
                    }
                }
                Step::Record => {
                    if self.chunking.is_awaited(stage, chunk)
                        || (stage.is_last && chunk + 1 == self.chunking.chunks)
                    {
                        self.events.insert(
                            (number, self.chunking.slot_of(chunk)),
                            self.clocks[stream].clone(),
                        );
                    }
                }
                Step::WaitForEarlierUsers | Step::WaitForTurn { .. } | Step::Yield { .. } => {}
            }
        }
        Ok(())
    }

    fn run_operation(&mut self, stream: usize, index: usize, chunk: usize) -> Result<(), String> {
        let operation = &self.schedule.operations[index];
        if operation.action != Action::Reduce && operation.from.len() != 1 {
            return Err(format!("{operation:?} copies from several places"));
        }
        self.clocks[stream][stream] += 1;
        let clock = self.clocks[stream].clone();
        let this = (stream, clock[stream]);
        let is_over = |&(theirs, count): &Visit| count <= clock[theirs];
        let mut terms = Vec::new();
        for &buffer in &operation.from {
            let contents = self.contents(self.place(buffer, operation.part, chunk));
            if !contents.writer.iter().all(is_over) {
                return Err(format!(
                    "{operation:?} may read chunk {chunk} before it has come"
                ));
            }
            contents.readers.push(this);
            terms.extend(&contents.terms);
        }
        let contents = self.contents(self.place(operation.to, operation.part, chunk));
        if !contents.writer.iter().chain(&contents.readers).all(is_over) {
            return Err(format!(
                "{operation:?} may write chunk {chunk} over what is still needed"
            ));
        } else if contents.writer.is_some() && !matches!(operation.to, Buffer::Channel(_)) {
            return Err(format!("{operation:?} writes an output twice"));
        }
        *contents = Terms {
            terms,
            writer: Some(this),
            readers: Vec::new(),
        };
        Ok(())
    }
}

fn check(pipeline: &Pipeline, schedule: &Schedule, chunks: usize) -> Result<(), String> {
    let chunk_bytes = pipeline.chunk_bytes;
    let capacity = chunk_bytes * schedule.slots.start();
    let mut chunking = Chunking::new(pipeline, 0..chunks * chunk_bytes, capacity, 1);
    // A window goes on from the slot where the one before it stopped.
    chunking.first_slot = chunks % chunking.slots;
    let clocks = pipeline.streams.len() + 1;
    let checker = Checker {
        pipeline,
        schedule,
        chunking,
        clocks: vec![vec![0; clocks]; clocks],
        events: HashMap::default(),
        memory: HashMap::default(),
    };
    checker.run()
}

mod tests {
    use std::collections::BTreeSet;
    use std::sync::Arc;

    use super::*;
    use crate::plan::collective::{RankAlgorithm, RankLink, RankTable};
    use crate::plan::request::{End, Memory};
    use crate::plan::shape::{Kind, Shape};
    use crate::program::{Program, capacity_of_each};
    use crate::sim::{Machine, Simulator};
    use crate::{Ferry, Plan, Route};

    fn ferry(preset: &str, cpu_threads: usize) -> Ferry {
        let sim = Simulator::new(&Machine::preset(preset).unwrap());
        Ferry::builder()
            .simulator(&sim)
            .cpu_threads(cpu_threads)
            .build()
            .unwrap()
    }

    fn plan(ferry: &Ferry, shape: Shape, bytes: usize) -> crate::Result<Plan> {
        let request = ferry.options.request_of_collective(&Arc::new(shape), bytes);
        ferry.engine.router.plan(&request, bytes)
    }

    fn random_shape(random: &mut fastrand::Rng, gpus: usize) -> Shape {
        let mut members: Vec<usize> = (0..gpus).collect();
        random.shuffle(&mut members);
        members.truncate(random.usize(2..=gpus));
        let memory = random
            .choice([Memory::Plain, Memory::Plain, Memory::Pool(1)])
            .unwrap();
        let ends: Vec<End> = members.iter().map(|&gpu| End::Gpu(gpu, memory)).collect();
        let kind = random
            .choice([
                Kind::Gather,
                Kind::Reduce,
                Kind::Reduce,
                Kind::ReduceScatter,
                Kind::AllToAll,
            ])
            .unwrap();
        let mut shape = Shape {
            kind,
            inputs: ends.clone(),
            outputs: ends,
            is_in_place: random.bool(),
        };
        if !shape.is_in_place && random.u8(..3) == 0 {
            let root = vec![End::plain(random.usize(..gpus))];
            match kind {
                Kind::Gather | Kind::Reduce => shape.outputs = root,
                Kind::ReduceScatter => shape.inputs = root,
                Kind::AllToAll => {}
            }
        }
        shape
    }

    #[test]
    fn every_input_is_counted_exactly_once() {
        let mut random = fastrand::Rng::with_seed(5);
        let mut reasons = String::new();
        let (mut routes, mut slots) = (BTreeSet::new(), BTreeSet::new());
        for preset in Machine::presets().filter(|&preset| preset != "1xh100") {
            for cpu_threads in [0, 16] {
                let ferry = ferry(preset, cpu_threads);
                for _ in 0..40 {
                    let shape = random_shape(&mut random, ferry.topology().gpus().len());
                    let forced = random
                        .choice(Route::ALL)
                        .copied()
                        .filter(|_| random.u8(..3) == 0);
                    let ferry = ferry.with_options(|options| options.route = forced);
                    let plan = match plan(&ferry, shape.clone(), 1 << random.u32(4..31)) {
                        Ok(plan) => plan,
                        Err(_) if forced.is_some() => continue,
                        Err(error) => panic!("{shape:?}: {error}"),
                    };
                    let (program, schedule) = (Program::compile(&plan), &*plan.schedules[0]);
                    for chunks in [1, 2 * schedule.slots.end() + 1] {
                        assert_eq!(
                            check(&program.pipelines[0], schedule, chunks),
                            Ok(()),
                            "{shape:?}\n{}",
                            plan.steps()
                        );
                    }
                    reasons += plan.reason();
                    routes.extend(schedule.routes.iter().copied());
                    slots.insert(*schedule.slots.start());
                }
            }
        }
        for algorithm in [
            "what it needs",
            "one part",
            "the CPU",
            "a chain",
            "each NUMA node",
            "spread over",
            "kernels read",
        ] {
            assert!(reasons.contains(algorithm), "{algorithm} was never chosen");
        }
        assert!(routes.len() >= 5, "{routes:?}");
        assert!(slots.contains(&2), "every channel had spare slots");
    }

    fn random_ends(random: &mut fastrand::Rng, gpus: usize) -> (End, Vec<End>) {
        let mut gpu = || {
            End::Gpu(
                random.usize(..gpus),
                random.choice([Memory::Plain, Memory::Pool(1)]).unwrap(),
            )
        };
        let (src, mut dsts) = (gpu(), vec![gpu(), gpu(), gpu(), gpu()]);
        dsts.truncate(random.choice([1, 1, 4]).unwrap());
        let host = random
            .choice([End::Pinned(Some(0)), End::Pageable])
            .unwrap();
        match random.u8(..5) {
            0 => (host, dsts),
            1 => (src, vec![host]),
            _ => (src, dsts),
        }
    }

    /// The chunks of every pipeline lie end to end, and within the rings that it asks for.
    fn assert_chunks_cover(program: &Program, plan: &Plan) {
        let mut covered = 0;
        for (index, bytes) in program.split(0..plan.bytes, 256) {
            let pipeline = &program.pipelines[index];
            let demands = pipeline.ring_demands(bytes.len(), plan.slot_bytes, plan.host_rings);
            let capacities =
                demands.map(|each| capacity_of_each(each.channels.len(), each.rings, each.bytes));
            let capacity = capacities.min().unwrap_or(usize::MAX);
            let chunking = Chunking::new(pipeline, bytes, capacity, 256);
            for chunk in 0..chunking.chunks {
                assert_eq!(chunking.bytes_of(chunk).start, covered);
                assert!(chunking.whole_slot_of(chunk).end <= capacity);
                covered = chunking.bytes_of(chunk).end;
            }
        }
        assert_eq!(covered, plan.bytes);
    }

    #[test]
    fn every_copy_is_sound() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut routes = BTreeSet::new();
        for ferry in Machine::presets().map(|preset| ferry(preset, 0)) {
            let gpus = ferry.topology().gpus().len();
            let ferry = ferry.with_via(0..gpus).unwrap();
            for _ in 0..300 {
                let (src, dsts) = random_ends(&mut random, gpus);
                let bytes = random.usize(1..1 << random.clone().u32(1..28));
                let mut request = ferry.options.request(src, dsts, bytes);
                request.route = random.choice(Route::ALL).copied().filter(|_| random.bool());
                let plan = match ferry.engine.router.plan(&request, bytes) {
                    Ok(plan) => plan,
                    Err(_) if request.route.is_some() => continue,
                    Err(error) => panic!("{request:?}: {error}"),
                };
                let program = Program::compile(&plan);
                assert_chunks_cover(&program, &plan);
                for pipeline in &program.pipelines {
                    let outcome = check(pipeline, &pipeline.schedule, random.usize(1..12));
                    assert_eq!(outcome, Ok(()), "{request:?}\n{}", plan.steps());
                }
                routes.insert(plan.route());
            }
        }
        assert_eq!(routes.len(), Route::ALL.len());
    }

    #[test]
    fn a_copy_without_any_one_wait_move_or_record_is_refused() {
        let plan = ferry("dual-socket-8x3090", 0).plan(7, 0, 32 << 20).unwrap();
        let mut refused = 0;
        for stage in 0..2 {
            for index in 0..Program::compile(&plan).pipelines[0].stages[stage]
                .steps
                .len()
            {
                let mut program = Program::compile(&plan);
                let step = program.pipelines[0].stages[stage].steps.remove(index);
                let matters = !matches!(step, Step::WaitForEarlierUsers | Step::Yield { .. });
                let outcome = check(&program.pipelines[0], &plan.schedules[0], 20);
                assert_eq!(outcome.is_err(), matters, "{step:?}");
                refused += usize::from(matters);
            }
        }
        assert_eq!(refused, 6);
    }

    #[test]
    fn every_schedule_among_ranks_is_sound() {
        let mut random = fastrand::Rng::with_seed(9);
        for _ in 0..200 {
            let ranks = random.choice([2, 3, 5, 8, 16]).unwrap();
            let kinds = [
                RankLink::Ipc { is_over_pcie: true },
                RankLink::Host(0),
                RankLink::Host(1),
            ];
            let by_nccl = random.u8(..4) == 0;
            let mut link = |_| {
                if by_nccl {
                    RankLink::Nccl
                } else {
                    random.choice(kinds).unwrap()
                }
            };
            let links = (0..ranks)
                .map(|_| (0..ranks).map(&mut link).collect())
                .collect();
            let table = RankTable {
                links,
                pcie_rate: 25e9,
            };
            let mut shape = random_shape(&mut random, ranks);
            for ends in [&mut shape.inputs, &mut shape.outputs] {
                if ends.len() > 1 {
                    *ends = (0..ranks).map(End::plain).collect();
                }
            }
            let algorithm = RankAlgorithm::new(&shape, 1 << random.u32(4..28));
            let mut schedule = table.schedule(&Arc::new(shape), algorithm).unwrap();
            schedule.chunk_bytes = 256;
            let program = Program::of_schedules(&[Arc::new(schedule)], crate::Priority::Bulk);
            let pipeline = &program.pipelines[0];
            let chunks = if ranks > 5 { 1 } else { 11 };
            assert_eq!(
                check(pipeline, &pipeline.schedule, chunks),
                Ok(()),
                "{:?}",
                pipeline.schedule.shape
            );
            // Splitting the pipeline loses no stage, and a rank has enough counters for its own.
            let own: usize = (0..ranks)
                .map(|rank| pipeline.stages_of(rank).own.len())
                .sum();
            assert_eq!(own, pipeline.stages.len());
        }
    }

    fn all_reduce_of_three() -> Plan {
        let ends: Vec<End> = (0..3).map(End::plain).collect();
        let shape = Shape {
            kind: Kind::Reduce,
            inputs: ends.clone(),
            outputs: ends,
            is_in_place: false,
        };
        plan(&ferry("dual-socket-8x3090", 0), shape, 64 << 20).unwrap()
    }

    #[test]
    fn a_program_without_any_one_wait_for_a_chunk_move_or_record_is_refused() {
        let plan = all_reduce_of_three();
        let schedule = &*plan.schedules[0];
        let (mut refused, mut refused_slot_waits) = (0, 0);
        for (stage, whole) in Program::compile(&plan).pipelines[0]
            .stages
            .iter()
            .enumerate()
        {
            for (index, step) in whole.steps.iter().enumerate() {
                let mut program = Program::compile(&plan);
                program.pipelines[0].stages[stage].steps.remove(index);
                let is_refused =
                    check(&program.pipelines[0], schedule, 3 * schedule.slots.end()).is_err();
                match step {
                    Step::WaitForEarlierUsers | Step::Yield { .. } => assert!(!is_refused),
                    // Another wait often implies one of these.
                    Step::WaitForSlot { .. } => refused_slot_waits += usize::from(is_refused),
                    _ => assert!(is_refused, "{step:?} of stage {stage}"),
                }
                refused += usize::from(is_refused);
            }
        }
        assert!(
            refused > 40 && refused_slot_waits > 0,
            "{refused}, {refused_slot_waits}"
        );
    }

    #[test]
    fn an_input_that_is_left_out_counted_twice_or_out_of_order_is_refused() {
        let plan = all_reduce_of_three();
        let program = Program::compile(&plan);
        let faults: [fn(&mut Vec<Buffer>); 3] = [
            |from| _ = from.pop(),
            |from| from.push(from[0]),
            |from| from.swap(1, 2),
        ];
        for fault in faults {
            let mut schedule = Schedule::clone(&*plan.schedules[0]);
            let reduction = schedule
                .operations
                .iter_mut()
                .find(|operation| operation.action == Action::Reduce);
            fault(&mut reduction.unwrap().from);
            assert!(
                check(&program.pipelines[0], &schedule, 1)
                    .unwrap_err()
                    .contains("in place of")
            );
        }
    }
}
