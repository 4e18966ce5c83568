//! What two members tell each other before any payload moves.

use bytemuck::{Pod, Zeroable};

use super::message::{Exchange, Message};
use crate::error::{Error, Result};

/// In place of a length.
const NOTHING: u64 = u64::MAX;
/// In place of the length that is received: the member only wants to know what is being sent.
const LISTENING: u64 = u64::MAX - 1;
/// No buffer is longer, and the sum of many such lengths cannot overflow.
const LONGEST_BUFFER: u64 = 1 << 48;

/// Its lengths are in bytes.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    /// Of a message, or of a collective's input.
    pub(super) sends: u64,
    /// Of a message, or of a collective's output.
    pub(super) receives: u64,
    /// Zero for messages. For a collective, a hash of all that its members must agree on.
    pub(super) collective: u64,
}

impl Header {
    pub(super) const LISTENING: Self = Self {
        sends: NOTHING,
        receives: LISTENING,
        collective: 0,
    };

    pub fn of_messages(sends: Option<usize>, receives: Option<usize>) -> Self {
        let length = |bytes: Option<usize>| bytes.map_or(NOTHING, |bytes| bytes as u64);
        Self {
            sends: length(sends),
            receives: length(receives),
            collective: 0,
        }
    }

    /// For the messages of `exchange` that go to `peer`, or come from it.
    pub(super) fn for_peer(exchange: Exchange, peer: usize) -> Self {
        let length = |message: Option<&Message>| {
            message
                .filter(|message| message.peer == peer)
                .map(|message| message.region.bytes)
        };
        Self::of_messages(length(exchange.send), length(exchange.recv))
    }

    pub fn of_collective(hash: u64, input_bytes: usize, output_bytes: usize) -> Self {
        Self {
            sends: input_bytes as u64,
            receives: output_bytes as u64,
            collective: hash | 1,
        }
    }

    pub(super) fn is_collective(self) -> bool {
        self.collective != 0
    }

    /// Whether a member could have written it.
    pub(super) fn is_valid(self) -> bool {
        let is_valid =
            |length| length <= LONGEST_BUFFER || (length == NOTHING && !self.is_collective());
        is_valid(self.sends) && is_valid(self.receives)
    }

    /// The length of the message that it announces, if it is for one alone.
    pub(super) fn announced(self, peer: usize) -> Result<usize> {
        if self.is_collective() || self.sends == NOTHING || self.receives != NOTHING {
            return Err(not_matching(peer));
        }
        Ok(self.sends as usize)
    }

    pub(super) fn agrees_with(self, theirs: Self, peer: usize) -> Result<()> {
        let lengths = [(self.sends, theirs.receives), (theirs.sends, self.receives)];
        match lengths
            .into_iter()
            .find(|(sent, received)| sent != received)
        {
            None => Ok(()),
            Some((NOTHING, _) | (_, NOTHING)) => Err(not_matching(peer)),
            Some((sent, received)) => Err(Error::LengthMismatch {
                src_bytes: sent as usize,
                dst_bytes: received as usize,
            }),
        }
    }
}

pub(super) fn not_matching(peer: usize) -> Error {
    Error::invalid(format!(
        "rank {peer} is not making the matching call; pair a send with a receive, an exchange with an exchange, and a collective with the same one on every rank"
    ))
}
