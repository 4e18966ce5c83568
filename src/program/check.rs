//! Checks programs without running them: every destination byte is written once with the right
//! byte, conflicting steps are ordered, no slot is reused early, and nothing waits for what is
//! queued after it.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::chunking::Chunking;
use super::steps::{Pipeline, Program, Step};
use crate::plan::path::{Buffer, Path};

const UNIT: usize = 256;

/// One stage's move of one chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Move {
    stage: usize,
    chunk: usize,
}

/// What has happened to a slot of a ring, or to a chunk of a destination.
struct Contents {
    writer: Move,
    readers: Vec<Move>,
}

struct Checker<'a> {
    pipeline: &'a Pipeline,
    path: &'a Path,
    chunking: Chunking,
    /// For each move so far, all that are known to finish before it.
    follows: HashMap<Move, BTreeSet<Move>>,
    /// The moves that another stage can wait for.
    recorded: BTreeSet<Move>,
    contents: HashMap<(Buffer, usize), Contents>,
}

impl Checker<'_> {
    fn run(mut self) -> Result<(), String> {
        for round in 0..self.chunking.rounds {
            for (index, stage) in self.pipeline.stages.iter().enumerate() {
                if let Some(chunk) = self.chunking.chunk_in_round(stage, round) {
                    self.run_stage(Move {
                        stage: index,
                        chunk,
                    })?;
                }
            }
        }
        for dst in 0..self.path.dsts.len() {
            for chunk in 0..self.chunking.chunks {
                if !self
                    .contents
                    .contains_key(&(Buffer::Destination(dst), chunk))
                {
                    return Err(format!("chunk {chunk} never reaches destination {dst}"));
                }
            }
        }
        Ok(())
    }

    fn run_stage(&mut self, this: Move) -> Result<(), String> {
        let stage = &self.pipeline.stages[this.stage];
        let mut earlier = BTreeSet::new();
        if let Some(chunk) = this.chunk.checked_sub(1) {
            self.follow(&mut earlier, Move { chunk, ..this });
        }
        for &step in &stage.steps {
            match step {
                Step::WaitForChunk { stage } => self.wait(&mut earlier, Move { stage, ..this })?,
                Step::WaitForSlot { stage } => {
                    if let Some(chunk) = self.chunking.previous_in_slot(this.chunk) {
                        self.wait(&mut earlier, Move { stage, chunk })?;
                    }
                }
                Step::Move(_) => self.copy(this, &earlier)?,
                Step::ReduceOnCpu => return Err("a copy reduces".into()),
                Step::Record if self.chunking.is_awaited(stage, this.chunk) => {
                    self.recorded.insert(this);
                }
                Step::Record | Step::WaitForEarlierUsers | Step::Yield { .. } => {}
            }
        }
        // The CPU's move is over before anything else is queued, so it needs no event.
        if stage.stream.is_none() {
            self.recorded.insert(this);
        }
        self.follows.insert(this, earlier);
        Ok(())
    }

    fn follow(&self, earlier: &mut BTreeSet<Move>, other: Move) {
        earlier.extend(&self.follows[&other]);
        earlier.insert(other);
    }

    fn wait(&self, earlier: &mut BTreeSet<Move>, other: Move) -> Result<(), String> {
        if !self.recorded.contains(&other) {
            return Err(format!(
                "a step waits for {other:?}, which has recorded no event yet"
            ));
        }
        self.follow(earlier, other);
        Ok(())
    }

    fn copy(&mut self, this: Move, earlier: &BTreeSet<Move>) -> Result<(), String> {
        let hop = self.path.hops[this.stage];
        let place = |buffer| match buffer {
            Buffer::Ring(_) => (buffer, self.chunking.slot_of(this.chunk)),
            _ => (buffer, this.chunk),
        };
        match self.contents.get_mut(&place(hop.from)) {
            None if hop.from == Buffer::Source => {}
            Some(read) if read.writer.chunk == this.chunk && earlier.contains(&read.writer) => {
                read.readers.push(this);
            }
            _ => return Err(format!("{this:?} may read before its chunk has come")),
        }
        let written = Contents {
            writer: this,
            readers: Vec::new(),
        };
        let Some(old) = self.contents.insert(place(hop.to), written) else {
            return Ok(());
        };
        if !matches!(hop.to, Buffer::Ring(_)) {
            return Err(format!("{this:?} writes a destination twice"));
        } else if old.readers.is_empty() || !old.readers.iter().all(|read| earlier.contains(read)) {
            return Err(format!(
                "{this:?} may overwrite a slot that is still needed"
            ));
        }
        Ok(())
    }
}

fn check(program: &Program, bytes: usize, slot_bytes: usize) -> Result<(), String> {
    let mut covered = 0;
    for (index, part) in program.split(0..bytes, UNIT) {
        let pipeline = &program.pipelines[index];
        let path = pipeline.path().ok_or("it is a collective")?;
        let room = path
            .rings
            .iter()
            .map(|ring| ring.ring_bytes(slot_bytes))
            .min();
        let mut chunking = Chunking::new(pipeline, part, room, UNIT);
        chunking.first_slot = bytes % chunking.slots;
        for chunk in 0..chunking.chunks {
            let range = chunking.bytes_of(chunk);
            if range.start != covered {
                return Err(format!("a chunk starts at {}, not {covered}", range.start));
            } else if room.is_some_and(|room| chunking.whole_slot_of(chunk).end > room) {
                return Err(format!("chunk {chunk} lies outside its ring"));
            }
            covered = range.end;
        }
        let (follows, recorded, contents) = Default::default();
        Checker {
            pipeline,
            path,
            chunking,
            follows,
            recorded,
            contents,
        }
        .run()?;
    }
    if covered == bytes {
        Ok(())
    } else {
        Err(format!("{covered} of {bytes} bytes are copied"))
    }
}

mod tests {
    use super::*;
    use crate::plan::request::{End, Memory};
    use crate::sim::{Machine, Simulator};
    use crate::{Ferry, Route};

    fn ferry(preset: &str) -> Ferry {
        let ferry = Ferry::simulated(&Simulator::new(&Machine::preset(preset).unwrap())).unwrap();
        ferry.with_via(0..ferry.topology().gpus().len()).unwrap()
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

    #[test]
    fn every_program_is_sound() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut routes = BTreeSet::new();
        for ferry in Machine::presets().map(ferry) {
            for _ in 0..300 {
                let (src, dsts) = random_ends(&mut random, ferry.topology().gpus().len());
                let bytes = random.usize(1..1 << random.clone().u32(1..28));
                let mut request = ferry.options.request(src, dsts, bytes);
                request.route = random.choice(Route::ALL).copied().filter(|_| random.bool());
                match ferry.engine.routes.plan(&request, bytes) {
                    Ok(plan) => {
                        let outcome = check(&Program::compile(&plan), bytes, plan.slot_bytes);
                        assert_eq!(outcome, Ok(()), "{request:?}\n{}", plan.steps());
                        routes.insert(plan.route());
                    }
                    Err(error) => assert!(request.route.is_some(), "{request:?}: {error}"),
                }
            }
        }
        assert_eq!(routes.len(), Route::ALL.len());
    }

    #[test]
    fn a_pipeline_without_any_one_wait_move_or_record_is_refused() {
        let bytes = 32 << 20;
        let plan = ferry("dual-socket-8x3090").plan(7, 0, bytes).unwrap();
        let mut refused = 0;
        for stage in 0..2 {
            for index in 0..Program::compile(&plan).pipelines[0].stages[stage]
                .steps
                .len()
            {
                let mut program = Program::compile(&plan);
                let step = program.pipelines[0].stages[stage].steps.remove(index);
                let matters = !matches!(step, Step::WaitForEarlierUsers | Step::Yield { .. });
                assert_eq!(
                    check(&program, bytes, plan.slot_bytes).is_err(),
                    matters,
                    "{step:?}"
                );
                refused += usize::from(matters);
            }
        }
        assert_eq!(refused, 6);
    }
}
