//! Runs a list of sends and receives side by side: as one kernel, or else with a thread for each lane.

use foldhash::HashMap;

use super::{RawCall, RawOperation};
use crate::api::Group;
use crate::api::group::threads::side_by_side;
use crate::driver::rank_program::MOST_TASKS;
use crate::error::{Error, Result};
use crate::memory::Region;
use crate::peers::{CallContext, Caller, GroupKernels, Lane, QueuedMessage};

/// Those that have bytes, in order.
fn messages_of(calls: &[RawCall]) -> impl Iterator<Item = QueuedMessage> {
    calls.iter().filter_map(|call| {
        let (rank, lane, buffer) = match call.operation {
            RawOperation::Send { to, ref src } => (to, Lane::Send, src),
            RawOperation::Recv { from, ref dst } => (from, Lane::Recv, dst),
            RawOperation::Collective { .. } => return None,
        };
        (!buffer.is_empty()).then(|| QueuedMessage {
            rank,
            lane,
            address: buffer.start,
            bytes: (buffer.end - buffer.start) as usize,
        })
    })
}

/// Shares the messages among launches. A *turn* has the next message of every lane, and is never split, so
/// two ranks whose lists match never wait for each other's later launches.
fn launches_of(messages: Vec<QueuedMessage>, own_rank: usize) -> Vec<Vec<QueuedMessage>> {
    let (mut counts, mut turns) = (HashMap::default(), Vec::<Vec<_>>::new());
    for message in messages {
        let count: &mut usize = counts.entry((message.rank, message.lane)).or_default();
        turns.resize_with(turns.len().max(*count + 1), Vec::new);
        turns[*count].push(message);
        *count += 1;
    }
    let mut launches = Vec::<Vec<_>>::new();
    for mut turn in turns {
        // Each rank begins with another peer, so that no two write to the same one at once.
        turn.sort_by_key(|message| message.rank.wrapping_sub(own_rank));
        match launches.last_mut() {
            Some(last) if last.len() + turn.len() <= MOST_TASKS => last.extend(turn),
            _ => launches.push(turn),
        }
    }
    launches
}

impl Group {
    /// What this rank sends to itself, and what it receives from itself.
    fn messages_to_itself(&self, calls: &[RawCall]) -> (Vec<QueuedMessage>, Vec<QueuedMessage>) {
        let own = messages_of(calls).filter(|message| message.rank == self.rank());
        own.partition(|message| message.lane == Lane::Send)
    }

    pub(super) fn check_messages_to_itself(
        &self,
        calls: &[RawCall],
        on_stream: &Region,
    ) -> Result<()> {
        let (rank, (sent, received)) = (self.rank(), self.messages_to_itself(calls));
        if sent.len() != received.len() {
            return Err(Error::invalid(format!(
                "rank {rank} sends {} messages to itself and receives {}; make each send together with its receive",
                sent.len(),
                received.len()
            )));
        }
        for pair in sent.iter().zip(&received) {
            let ends = [pair.0, pair.1].map(|message| on_stream.at(&message.addresses()));
            (self.member).check_to_itself(self.types, &ends[0], &ends[1])?;
            if ends[0].address != ends[1].address {
                let lanes = [(rank, Lane::Send), (rank, Lane::Recv)];
                self.member.check_messages(&lanes, &ends)?;
            }
        }
        Ok(())
    }

    pub(super) fn run_raw_messages(&self, calls: &[RawCall], stream: u64) -> Result<()> {
        let messages = Vec::from_iter(messages_of(calls));
        match self.kernels_if_queued() {
            _ if messages.is_empty() => Ok(()),
            Some(kernels) => self.launch_raw_messages(kernels, messages, stream),
            None => {
                let (sent, received) = self.messages_to_itself(calls);
                for (sent, received) in sent.iter().zip(received) {
                    self.copy_on(stream, &sent.addresses(), received.address)?;
                }
                self.move_on_threads(messages, stream)
            }
        }
    }

    fn launch_raw_messages(
        &self,
        kernels: &GroupKernels,
        messages: Vec<QueuedMessage>,
        stream: u64,
    ) -> Result<()> {
        for launch in launches_of(messages, self.rank()) {
            let call = kernels.messages(&launch, None, self.types);
            self.launch_on(stream, kernels, &kernels.rank.bind(&call))?;
        }
        Ok(())
    }

    /// Blocks until the messages with other ranks are over.
    fn move_on_threads(&self, mut messages: Vec<QueuedMessage>, stream: u64) -> Result<()> {
        let lane_of = |message: &QueuedMessage| (message.rank, message.lane as usize);
        messages.retain(|message| message.rank != self.rank());
        messages.sort_by_key(lane_of);
        self.threads.finish(self.threads.busy());
        let lanes = Vec::from_iter(messages.chunk_by(|a, b| lane_of(a) == lane_of(b)));
        let caller = match lanes.len() {
            1 => Caller::Blocked,
            _ => Caller::Free,
        };
        let move_one = |message: &QueuedMessage| {
            let borrower = self.ferry.borrower();
            let lent = (borrower.raw_stream(self.gpu(), stream))
                .map(|on_stream| vec![on_stream.at(&message.addresses())]);
            let context = CallContext {
                caller,
                ..self.context(&borrower)
            };
            let lane = [(message.rank, message.lane)];
            self.member.exchange(context, &lane, lent).map(drop)
        };
        side_by_side((lanes.iter()).map(|lane| || lane.iter().try_for_each(move_one)))
    }
}
