//! An all-reduce on every rank, by each of the algorithms that the kernel must be able to run.

use gpuferry::bytemuck::cast_slice;

use crate::machine::{Machine, STRIPES};
use crate::memory::Buffer;
use crate::program::{End, Program};
use crate::rank_program::WIDE_BYTES;
use crate::support::reductions::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Algorithm {
    /// Each rank sends its input to all others, and reduces everything.
    OneStep,
    /// The same, through the shared channels.
    OneStepShared,
    /// Each rank reduces one part, and sends the result to all others.
    TwoSteps,
    /// The same, with the results in the shared channels.
    TwoStepsShared,
    /// The same, but a later operation of the round sends the result, from the output.
    TwoStepsInTurns,
    /// A partial result goes from rank 1 to the last rank, which concludes it and shares it.
    Chain,
    /// A partial result goes from rank 0 back to rank 0. Its first and last operations have one source.
    Ring,
}
use Algorithm::*;

pub const ALGORITHMS: [Algorithm; 7] = [
    OneStep,
    OneStepShared,
    TwoSteps,
    TwoStepsShared,
    TwoStepsInTurns,
    Chain,
    Ring,
];

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub algorithm: Algorithm,
    /// An index of [`REDUCTIONS`].
    pub reduction: usize,
    /// It is rounded down to whole elements.
    pub bytes: usize,
    pub blocks: usize,
    pub chunk_bytes: usize,
    pub is_in_place: bool,
    pub is_aligned: bool,
    pub tag: u32,
}

impl Call {
    /// A sum that takes several rounds.
    pub fn plain(algorithm: Algorithm) -> Self {
        Self {
            algorithm,
            reduction: 0,
            bytes: 3000,
            blocks: 2,
            chunk_bytes: 128,
            is_in_place: false,
            is_aligned: true,
            tag: 7,
        }
    }

    pub fn random(algorithm: Algorithm, random: &mut fastrand::Rng) -> Self {
        let (blocks, chunk_bytes) = (random.usize(1..=STRIPES), WIDE_BYTES * random.usize(1..=8));
        let chunks = random.choice([1, 4, 9]).unwrap();
        Self {
            algorithm,
            reduction: random.usize(..REDUCTIONS.len()),
            bytes: random.usize(..chunks * blocks * chunk_bytes),
            blocks,
            chunk_bytes,
            is_in_place: random.bool(),
            is_aligned: random.bool(),
            tag: random.u32(..),
        }
    }
}

pub struct AllReduce {
    pub call: Call,
    number: u32,
    element_bytes: usize,
    inputs: Vec<Buffer>,
    /// Empty if the call is in place.
    outputs: Vec<Buffer>,
    pub expected: Vec<u8>,
}

impl AllReduce {
    pub fn new<T: Element>(machine: &Machine, mut call: Call, random: &mut fastrand::Rng) -> Self {
        call.bytes -= call.bytes % size_of::<T>();
        let mut buffers = |count| {
            let misalignments = if call.is_aligned { 1 } else { WIDE_BYTES };
            let buffer = |_| Buffer::new(&vec![0x33; call.bytes], random.usize(..misalignments));
            (0..count).map(buffer).collect()
        };
        let mut all_reduce = Self {
            call,
            number: T::NUMBER,
            element_bytes: size_of::<T>(),
            inputs: buffers(machine.ranks()),
            outputs: buffers(if call.is_in_place { 0 } else { machine.ranks() }),
            expected: Vec::new(),
        };
        all_reduce.expected = all_reduce.fill_inputs::<T>(random);
        all_reduce
    }

    /// Gives the result of the new inputs.
    pub fn fill_inputs<T: Element>(&self, random: &mut fastrand::Rng) -> Vec<u8> {
        let fill = |input: &Buffer| {
            let elements = random_elements::<T>(random, input.bytes / size_of::<T>());
            input.write(cast_slice(&elements));
            elements
        };
        let inputs: Vec<_> = self.inputs.iter().map(fill).collect();
        cast_slice(&reduced(&inputs, REDUCTIONS[self.call.reduction])).to_vec()
    }

    pub fn output(&self, rank: usize) -> &Buffer {
        self.outputs.get(rank).unwrap_or(&self.inputs[rank])
    }

    pub fn run(&self, machine: &Machine) {
        machine.on_each_rank(|rank| machine.launch(&self.program(machine, rank)));
    }

    pub fn assert_succeeded(&self, machine: &Machine) {
        let (call, number, ranks) = (self.call, self.number, machine.ranks());
        for rank in 0..ranks {
            let context = format!("rank {rank} of {ranks}, type {number}, {call:?}");
            assert_eq!(machine.failure(rank), None, "{context}");
            assert!(self.output(rank).read() == self.expected, "{context}");
        }
    }

    pub fn program<'a>(&'a self, machine: &'a Machine, rank: usize) -> Program<'a> {
        let mut program = Program::new(machine, rank);
        program.argument.number = self.number;
        program.argument.reduction = self.call.reduction as u32;
        match self.call.algorithm {
            OneStep | OneStepShared => self.one_step(&mut program, rank),
            TwoSteps | TwoStepsShared | TwoStepsInTurns => self.two_steps(&mut program, rank),
            Chain | Ring => self.partial_results(&mut program, rank),
        }
        program
    }

    fn begin(&self, program: &mut Program, longest: usize) {
        let call = self.call;
        program.task(call.tag, call.blocks, call.chunk_bytes, longest);
    }

    fn peers(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.inputs.len()).filter(move |&peer| peer != rank)
    }

    /// The inputs in the order of their ranks, with this rank's own from byte `start`.
    fn sources(&self, rank: usize, start: usize, from: fn(usize) -> End<'static>) -> Vec<End<'_>> {
        let mut sources: Vec<End> = self.peers(rank).map(from).collect();
        sources.insert(rank, End::Buffer(&self.inputs[rank], start));
        sources
    }

    fn one_step<'a>(&'a self, program: &mut Program<'a>, rank: usize) {
        let bytes = self.call.bytes;
        let (sent, sources) = if self.call.algorithm == OneStepShared {
            (vec![End::Shared(rank)], self.sources(rank, 0, End::Shared))
        } else {
            let own = |peer| End::Peer(peer, 0);
            let sent = self.peers(rank).map(own).collect();
            (sent, self.sources(rank, 0, own))
        };
        self.begin(program, bytes);
        program.operation(0, bytes, &[End::Buffer(&self.inputs[rank], 0)], &sent);
        program.operation(1, bytes, &sources, &[End::Buffer(self.output(rank), 0)]);
    }

    fn two_steps<'a>(&'a self, program: &mut Program<'a>, rank: usize) {
        let Call {
            algorithm,
            bytes,
            chunk_bytes,
            ..
        } = self.call;
        let part = bytes.div_ceil(self.inputs.len());
        let part = part.next_multiple_of(self.element_bytes);
        let start = |owner: usize| bytes.min(owner * part);
        let length = |owner| start(owner + 1) - start(owner);
        let output = |owner| End::Buffer(self.output(rank), start(owner));
        // A pair's own channel carries an input and then a result in each stripe.
        let result_with = |peer| End::Peer(peer, chunk_bytes);
        self.begin(program, part);
        for peer in self.peers(rank) {
            let input = End::Buffer(&self.inputs[rank], start(peer));
            program.operation(0, length(peer), &[input], &[End::Peer(peer, 0)]);
        }
        let sources = self.sources(rank, start(rank), |peer| End::Peer(peer, 0));
        let mut results = vec![output(rank)];
        match algorithm {
            TwoStepsShared => results.push(End::Shared(rank)),
            _ => results.extend(self.peers(rank).map(result_with)),
        }
        if algorithm == TwoStepsInTurns {
            program.argument.takes_turns = 1;
            program.operation(1, length(rank), &sources, &results[..1]);
            program.operation(1, length(rank), &results[..1], &results[1..]);
        } else {
            program.operation(1, length(rank), &sources, &results);
        }
        for peer in self.peers(rank) {
            let result = match algorithm {
                TwoStepsShared => End::Shared(peer),
                _ => result_with(peer),
            };
            program.operation(2, length(peer), &[result], &[output(peer)]);
        }
    }

    fn partial_results<'a>(&'a self, program: &mut Program<'a>, rank: usize) {
        let (bytes, ranks) = (self.call.bytes, self.inputs.len());
        let is_ring = self.call.algorithm == Ring;
        let input = End::Buffer(&self.inputs[rank], 0);
        let output = End::Buffer(self.output(rank), 0);
        let last_hop = if is_ring { ranks } else { ranks - 1 };
        let between = |hop: usize, peer| match hop {
            0 if !is_ring => End::Peer(peer, 0),
            _ => End::Partial(peer),
        };
        self.begin(program, bytes);
        for hop in (rank..=last_hop).step_by(ranks) {
            let mut sources = Vec::new();
            sources.extend(hop.checked_sub(1).map(|before| between(before, before)));
            sources.extend((hop < ranks).then_some(input));
            if hop == last_hop {
                program.operation(hop, bytes, &sources, &[output, End::Shared(rank)]);
            } else {
                program.operation(hop, bytes, &sources, &[between(hop, (hop + 1) % ranks)]);
            }
        }
        if rank != last_hop % ranks {
            let result = End::Shared(last_hop % ranks);
            program.operation(last_hop + 1, bytes, &[result], &[output]);
        }
    }
}
