//! Writes the kernel's argument from a list of operations, and works out their links.

use gpuferry::bytemuck::Zeroable;

use crate::machine::{DEADLINE, Machine, STRIPES};
use crate::memory::Buffer;
use crate::rank_program::*;

/// A source or a destination of an operation.
#[derive(Clone, Copy)]
pub enum End<'a> {
    /// From this byte on.
    Buffer(&'a Buffer, usize),
    /// The channel from or to this peer, and an offset in its stripes.
    Peer(usize, usize),
    /// The channel from or to this peer, holding partial results.
    Partial(usize),
    /// The channel that this rank writes and all others read.
    Shared(usize),
}

pub struct Program<'a> {
    machine: &'a Machine,
    pub argument: RankProgram,
    place_count: u8,
    /// The address of each channel and the task that uses it, in the order of their numbers.
    channels: Vec<(u64, u8)>,
}

/// Takes the next index of one of the argument's arrays.
fn next(count: &mut u8) -> usize {
    *count += 1;
    usize::from(*count - 1)
}

impl<'a> Program<'a> {
    pub fn new(machine: &'a Machine, rank: usize) -> Self {
        Self {
            machine,
            argument: RankProgram {
                status: machine.status.address,
                counters: std::array::from_fn(|rank| {
                    machine.gpus.get(rank).map_or(0, |gpu| gpu.counters.address)
                }),
                state: machine.gpus[rank].state.address,
                deadline_nanoseconds: DEADLINE.as_nanos() as u64,
                stripe_bytes: machine.stripe_bytes as u32,
                stripes: STRIPES as u32,
                rank: rank as u8,
                ranks: machine.ranks() as u8,
                ..Zeroable::zeroed()
            },
            place_count: 0,
            channels: Vec::new(),
        }
    }

    pub fn blocks(&self) -> usize {
        let blocks = self.argument.tasks.iter().map(|task| task.blocks);
        blocks.max().unwrap().into()
    }

    pub fn links(&self) -> &[Link] {
        &self.argument.links[..self.argument.link_count.into()]
    }

    pub fn channel_address(&self, link: &Link) -> u64 {
        self.channels[usize::from(link.channel)].0
    }

    /// Begins a task, whose longest operation on any rank has `bytes`.
    pub fn task(&mut self, tag: u32, blocks: usize, chunk_bytes: usize, bytes: usize) {
        self.argument.tasks[next(&mut self.argument.task_count)] = Task {
            tag,
            chunks: bytes.div_ceil(blocks * chunk_bytes).max(1) as u32,
            chunk_bytes: chunk_bytes as u32,
            blocks: blocks as u8,
            first_lag: u8::MAX,
            ..Zeroable::zeroed()
        };
    }

    /// Adds an operation to the latest task.
    pub fn operation(&mut self, lag: usize, bytes: usize, from: &[End<'a>], to: &[End<'a>]) {
        let (lag, index) = (lag as u8, self.argument.task_count - 1);
        let task = &mut self.argument.tasks[usize::from(index)];
        (task.first_lag, task.last_lag) = (task.first_lag.min(lag), task.last_lag.max(lag));
        let operation = Operation {
            bytes: bytes as u64,
            task: index,
            lag,
            first_place: self.place_count,
            sources: from.len() as u8,
            destinations: to.len() as u8,
            takes_partial: matches!(from[0], End::Partial(_)).into(),
            gives_partial: matches!(to[0], End::Partial(_)).into(),
            unused: 0,
        };
        self.argument.operations[next(&mut self.argument.operation_count)] = operation;
        for (ends, is_outgoing) in [(from, false), (to, true)] {
            for &end in ends {
                let place = self.place(operation, end, is_outgoing);
                self.argument.places[next(&mut self.place_count)] = place;
            }
        }
    }

    fn place(&mut self, operation: Operation, end: End, is_outgoing: bool) -> Place {
        let rank = usize::from(self.argument.rank);
        let (writer, reader, offset) = match end {
            End::Buffer(buffer, start) => {
                assert!(start + operation.bytes as usize <= buffer.bytes);
                return Place {
                    address: buffer.address + start as u64,
                    offset: 0,
                    channel: NO_CHANNEL,
                };
            }
            End::Partial(peer) => return self.place(operation, End::Peer(peer, 0), is_outgoing),
            End::Peer(peer, offset) if is_outgoing => (rank, Some(peer), offset),
            End::Peer(peer, offset) => (peer, Some(rank), offset),
            End::Shared(writer) => (writer, None, 0),
        };
        let address = self.machine.channel_address(writer, reader);
        let used = (address, operation.task);
        if !self.channels.contains(&used) {
            self.channels.push(used);
            self.argument.channel_count += 1;
        }
        let channel = self.channels.iter().position(|&known| known == used);
        let channel = channel.unwrap() as u8;
        let peers = match reader {
            _ if !is_outgoing => writer..writer + 1,
            Some(reader) => reader..reader + 1,
            None => 0..self.machine.ranks(),
        };
        for peer in peers.filter(|&peer| peer != rank) {
            self.add_link(Link {
                task: operation.task,
                peer: peer as u8,
                is_outgoing: is_outgoing.into(),
                is_shared: reader.is_none().into(),
                channel,
                first_lag: operation.lag,
                last_lag: operation.lag,
                unused: 0,
            });
        }
        Place {
            address,
            offset: offset as u32,
            channel: channel.into(),
        }
    }

    fn add_link(&mut self, new: Link) {
        let is_the_same = |link: &Link| (link.channel, link.peer) == (new.channel, new.peer);
        if let Some(index) = self.links().iter().position(is_the_same) {
            let link = &mut self.argument.links[index];
            link.first_lag = link.first_lag.min(new.first_lag);
            link.last_lag = link.last_lag.max(new.last_lag);
        } else {
            self.argument.links[next(&mut self.argument.link_count)] = new;
        }
    }

    /// Adds a task that sends a message.
    pub fn send(&mut self, buffer: &'a Buffer, peer: usize, blocks: usize) {
        let (from, to) = (End::Buffer(buffer, 0), End::Peer(peer, 0));
        self.message(0, buffer.bytes, blocks, from, to);
    }

    pub fn receive(&mut self, buffer: &'a Buffer, peer: usize, blocks: usize) {
        let (from, to) = (End::Peer(peer, 0), End::Buffer(buffer, 0));
        self.message(1, buffer.bytes, blocks, from, to);
    }

    fn message(&mut self, lag: usize, bytes: usize, blocks: usize, from: End<'a>, to: End<'a>) {
        self.task(bytes as u32, blocks, self.machine.stripe_bytes, bytes);
        self.operation(lag, bytes, &[from], &[to]);
    }
}
