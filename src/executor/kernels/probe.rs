//! The all-reduces by which ranks prove their kernels. Between them they use every channel, and every stripe.

use std::sync::Arc;
use std::time::Duration;

use super::launch::Target;
use super::program::{BoundCall, KernelCall, KernelTask};
use super::rank::KernelRank;
use super::staged::Staging;
use crate::device::{Fence, OwnedStream};
use crate::driver::ContextScope;
use crate::error::Result;
use crate::executor::buffers::Buffers;
use crate::executor::collective_buffers::Extent;
use crate::lifetime::Access;
use crate::pattern::Pattern;
use crate::plan::kernels::{BYTES_A_BLOCK, ChannelTable, KernelAlgorithm};
use crate::plan::request::End;
use crate::plan::shape::{Kind, Shape};
use crate::reduce::{Number, Operator, Reduction};

const SUM: Operator = Operator {
    number: Number::U32,
    reduction: Reduction::Sum,
};
/// The two algorithms each sum a range of the same buffer. The second is not a whole number of the kernel's accesses.
const RANGES: [(KernelAlgorithm, std::ops::Range<usize>); 2] = [
    (KernelAlgorithm::OneStep, 0..ONE_STEP_BYTES),
    (
        KernelAlgorithm::TwoSteps,
        ONE_STEP_BYTES..KernelProbe::BYTES,
    ),
];
const ONE_STEP_BYTES: usize = ChannelTable::MOST_STRIPES * BYTES_A_BLOCK;

/// Every rank must have the same seed.
#[derive(Clone, Copy)]
pub(crate) struct KernelProbe {
    pub seed: u64,
}

impl KernelProbe {
    pub const BYTES: usize = ONE_STEP_BYTES + (16 << 10) + 4;

    pub fn input(self, rank: usize) -> Vec<u8> {
        Pattern::seeded(self.seed.wrapping_add(rank as u64)).to_vec(0, Self::BYTES)
    }

    pub fn expected(self, ranks: usize) -> Vec<u8> {
        let inputs = Vec::from_iter((0..ranks).map(|rank| self.input(rank)));
        let mut sum = vec![0; Self::BYTES];
        SUM.apply_portably(&Vec::from_iter(inputs.iter().map(Vec::as_slice)), &mut sum);
        sum
    }

    /// The calls that sum the buffer at `address` in place. Each of their waits has the `deadline`.
    pub fn calls(self, rank: &KernelRank, address: u64, deadline: Duration) -> [BoundCall; 2] {
        let ends = Vec::from_iter((0..rank.table.ranks()).map(End::plain));
        let shape = Arc::new(Shape {
            kind: Kind::Reduce,
            inputs: ends.clone(),
            outputs: ends,
            is_in_place: true,
        });
        RANGES.map(|(algorithm, bytes)| {
            let task = KernelTask {
                shape: shape.clone(),
                extents: vec![Extent::new(0, 0, bytes.len())],
                ends: [address + bytes.start as u64; 2],
                tag: algorithm as u32,
            };
            let mut call = rank.bind(&KernelCall {
                tasks: vec![task],
                operator: Some(SUM),
                algorithm: Some(algorithm),
            });
            call.program.deadline_nanoseconds = deadline.as_nanos() as u64;
            call
        })
    }

    /// Queues those calls in one rank. `buffers` are the memory at `address`.
    pub fn queue(
        self,
        scope: &ContextScope,
        rank: &KernelRank,
        streams: &ProbeStreams,
        (buffers, address): (Buffers, u64),
        deadline: Duration,
    ) -> Result<Fence> {
        let queue = |call: &BoundCall| {
            let staging = streams.staging.as_ref().filter(|_| rank.can_stage(call));
            let fence = rank.queue_with(
                scope,
                buffers,
                (Target::from(&streams.stream.queue()), staging, call),
            )?;
            staging.inspect(|staging| {
                staging
                    .memory
                    .uses
                    .add_unordered(staging.memory.footprint(), Access::Write, &fence)
            });
            Result::<_>::Ok(fence)
        };
        let [first, second] = self.calls(rank, address, deadline);
        queue(&first).and_then(|_| queue(&second))
    }
}

/// A probe may hang, and its rank may never be used, so it has streams of its own.
pub(crate) struct ProbeStreams {
    stream: OwnedStream,
    staging: Option<Staging>,
}

impl ProbeStreams {
    pub fn new(scope: &ContextScope, rank: &KernelRank, stages: bool) -> Result<Self> {
        Ok(Self {
            stream: OwnedStream::new(scope, &rank.device)?,
            staging: stages.then(|| rank.new_staging(scope)).transpose()?,
        })
    }
}
