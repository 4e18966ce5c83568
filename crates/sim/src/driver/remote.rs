//! NCCL messages to and from ranks that were made on another thread or in another process.

use super::rank::{Message, Rank};
use super::wire::Wire;
use crate::fault::Action;
use crate::model::memory::Memory;

/// One rank's sends and receives of one group, which make progress together.
pub(super) struct Exchange {
    rank: usize,
    /// Each with the faults that strike it.
    unsent: Vec<(Message, Vec<Action>)>,
    open: Vec<Message>,
}

impl Exchange {
    pub fn new(rank: usize, mut parts: Vec<(Message, Vec<Action>)>) -> Self {
        let open = parts.iter().map(|(message, _)| *message).collect();
        parts.retain(|(message, faults)| message.sends && !faults.contains(&Action::Hang));
        Self {
            rank,
            unsent: parts,
            open,
        }
    }

    /// Says whether it is over: every message is taken, or its rank has been aborted.
    pub fn advance(&mut self, ranks: &mut [Rank], memory: &mut Memory) -> bool {
        let rank = &mut ranks[self.rank];
        let was_open = self.open.len();
        match &rank.wire {
            Some(wire) => {
                self.send_all(wire, memory);
                self.close_finished(wire, memory);
            }
            None => self.open.clear(),
        }
        rank.open_messages -= was_open - self.open.len();
        self.open.is_empty()
    }

    fn send_all(&mut self, wire: &Wire, memory: &mut Memory) {
        for (message, faults) in self.unsent.drain(..) {
            let mut bytes = vec![0; message.len as usize];
            memory.read(message.address, &mut bytes);
            if faults.contains(&Action::Drop) {
                bytes.clear();
            } else if faults.contains(&Action::Garble)
                && let Some(last) = bytes.last_mut()
            {
                *last = !*last;
            }
            wire.send(message.peer, &bytes);
        }
    }

    fn close_finished(&mut self, wire: &Wire, memory: &mut Memory) {
        let mut still_open: Vec<Message> = Vec::new();
        for message in self.open.drain(..) {
            // Messages to or from one peer finish in order.
            let is_behind = still_open
                .iter()
                .any(|earlier| earlier.peer == message.peer && earlier.sends == message.sends);
            if is_behind || !try_finish(message, wire, memory) {
                still_open.push(message);
            }
        }
        self.open = still_open;
    }
}

fn try_finish(message: Message, wire: &Wire, memory: &mut Memory) -> bool {
    if message.sends {
        return wire.take_acknowledgement(message.peer);
    }
    let Some(bytes) = wire.receive(message.peer) else {
        return false;
    };
    // A length that differs is silently wrong, as it is in NCCL.
    memory.write(
        message.address,
        &bytes[..bytes.len().min(message.len as usize)],
    );
    true
}
