//! What one member is asked to send and receive.

use crate::memory::{CallerStream, Region};
use crate::submit::Buffers;

/// Memory that goes to a rank, or comes from one.
pub(crate) struct Message<'a> {
    pub peer: usize,
    pub region: Region<'a>,
}

/// A send, a receive, or both at once.
#[derive(Clone, Copy)]
pub(crate) struct Exchange<'a> {
    pub send: Option<&'a Message<'a>>,
    pub recv: Option<&'a Message<'a>>,
}

/// When the caller's streams are made to wait for an exchange.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Streams {
    WaitNow,
    WaitFromJoin,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Send,
    Recv,
}

impl<'a> Exchange<'a> {
    pub(super) fn messages(self) -> impl Iterator<Item = (Direction, &'a Message<'a>)> {
        let send = self.send.map(|message| (Direction::Send, message));
        send.into_iter()
            .chain(self.recv.map(|message| (Direction::Recv, message)))
    }

    /// Each once.
    pub(super) fn peers(self) -> Vec<usize> {
        let mut peers: Vec<usize> = self.messages().map(|(_, message)| message.peer).collect();
        peers.dedup();
        peers
    }

    pub(super) fn only(self, is_kept: impl Fn(Direction, &Message) -> bool) -> Self {
        Self {
            send: self
                .send
                .filter(|message| is_kept(Direction::Send, message)),
            recv: self
                .recv
                .filter(|message| is_kept(Direction::Recv, message)),
        }
    }

    pub(super) fn is_empty(self) -> bool {
        self.send.is_none() && self.recv.is_none()
    }

    pub(super) fn buffers(self, streams: &'a [CallerStream]) -> Buffers<'a> {
        let dsts = self
            .recv
            .map_or(&[][..], |message| std::slice::from_ref(&message.region));
        Buffers::new(self.send.map(|message| &message.region), dsts, streams)
    }
}
