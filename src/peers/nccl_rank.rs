//! One member's communicator and its stream. Only the call that is next in their order uses them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::lane::{Lane, Message};
use super::test_bytes::TestBytes;
use crate::device::{Carrier, Communicator, Fence, OwnedStream, SlowStreams};
use crate::driver::{self, ContextScope};
use crate::engine::Engine;
use crate::error::Result;
use crate::executor::Buffers;
use crate::lifetime::Allocation;
use crate::memory::Region;
use crate::route::{Priority, Route};

const PROBE_BYTES: usize = 256 << 10;

/// See [`NcclRun`](super::nccl_run::NcclRun).
#[derive(Default)]
pub(super) struct Order {
    /// The highest bid that this member has made or accepted.
    pub highest: u64,
    /// The bids of its calls that have yet to be queued.
    pub waiting: BTreeSet<u64>,
}

pub(super) struct NcclRank {
    pub communicator: Arc<Communicator>,
    /// It waits for other processes, so no copy may share it.
    pub stream: OwnedStream,
    pub order: Mutex<Order>,
    rank: usize,
    /// Room for a probe's bytes in each direction.
    scratch: Arc<Allocation>,
    /// By rank.
    is_probed: Vec<AtomicBool>,
    engine: Arc<Engine>,
}

impl NcclRank {
    pub fn new(
        engine: &Arc<Engine>,
        scope: &ContextScope,
        communicator: Arc<Communicator>,
        (rank, size, gpu): (usize, usize, usize),
    ) -> Result<Self> {
        let runtime = engine.runtime();
        let make = || {
            let scratch = Allocation::on_gpu(runtime, scope, gpu, 2 * PROBE_BYTES)?;
            Ok((OwnedStream::new(scope, runtime.device(gpu)?)?, scratch))
        };
        let (stream, scratch) = make().map_err(|error| communicator.fail(error))?;
        Ok(Self {
            communicator,
            stream,
            order: Mutex::default(),
            rank,
            scratch: Arc::new(scratch),
            is_probed: (0..size).map(|_| AtomicBool::new(false)).collect(),
            engine: engine.clone(),
        })
    }

    pub fn is_probed(&self, rank: usize) -> bool {
        self.is_probed[rank].load(Ordering::Relaxed)
    }

    /// Swaps test bytes with a rank, unless that has been done. The rank must be doing the same.
    pub fn probe(&self, scope: &ContextScope, rank: usize) -> Result<()> {
        if self.is_probed[rank].swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        let scratch = Region::of(&self.scratch);
        let test = |start: usize, sender: usize, receiver: usize| TestBytes {
            engine: &self.engine,
            scope,
            memory: scratch.part(start..start + PROBE_BYTES),
            seed: (sender << 32 | receiver) as u64,
        };
        let (sent, received) = (test(0, self.rank, rank), test(PROBE_BYTES, rank, self.rank));
        sent.prepare_to_send()?;
        received.prepare_to_receive()?;
        let mut messages = Vec::new();
        for (lane, test) in [(Lane::Send, &sent), (Lane::Recv, &received)] {
            let regions = test.pieces().map(|bytes| test.memory.part(bytes));
            messages.extend(regions.map(|region| Message { rank, lane, region }));
        }
        let buffers = Buffers::new(None, std::slice::from_ref(&scratch), &[]);
        let fence = self.post(scope, buffers, &messages)?;
        fence.wait_unless_cancelled(scope, "a probe", self.engine.runtime().timeout)?;
        received.check_received(rank, Route::Nccl)
    }

    /// Queues messages so that they run at the same time, after the earlier users of their `buffers`.
    pub fn post<'a>(
        &self,
        scope: &ContextScope,
        buffers: Buffers,
        messages: impl IntoIterator<Item = &'a Message<'a>>,
    ) -> Result<Fence> {
        let (gpu, stream) = (self.stream.device.gpu, self.stream.handle());
        let call = |message: &Message| driver::Message {
            sends: message.lane == Lane::Send,
            address: message.region.address,
            bytes: message.region.bytes,
            peer: message.rank,
            rank: self.communicator.rank_on(gpu).1,
            stream,
        };
        let calls: Vec<_> = messages.into_iter().map(call).collect();
        let mut users = buffers.earlier_users(scope, Priority::Bulk)?;
        users
            .carriers
            .push(Carrier::Nccl(self.communicator.clone()));
        users.slow_streams |= SlowStreams::callers_stream(gpu, stream);
        let (queue, timeout) = (self.stream.queue(), self.engine.runtime().timeout);
        buffers.run_on(scope, &queue, users, || {
            queue.stream().make_room(scope, 1, timeout)?;
            self.communicator.post(scope, &calls, timeout)
        })
    }
}

impl Drop for NcclRank {
    fn drop(&mut self) {
        self.communicator.close();
    }
}
