//! Swaps one call's header with a peer, and notices calls that could only wait for each other.

use super::header::Header;
use super::lane::Lane;
use super::signals::{CallId, Signals};
use crate::error::Result;

/// A call that has been posted to one peer.
pub(super) struct Asked {
    pub rank: usize,
    pub call: CallId,
    pub ours: Header,
    pub theirs: Option<Header>,
    /// Whether the peer's own blocked call has been given our header, which does not match it.
    has_turned_down: bool,
}

impl Asked {
    pub fn post(signals: &Signals, rank: usize, lane: Lane, ours: Header) -> Self {
        let call = signals.next_call(rank, lane);
        signals.post(rank, call, Some(ours));
        Self {
            rank,
            call,
            ours,
            theirs: None,
            has_turned_down: false,
        }
    }

    /// Whether our header, or the peer's if that has come, asks for this.
    pub fn either(&self, asks: fn(Header) -> bool) -> bool {
        asks(self.ours) || self.theirs.is_some_and(asks)
    }

    /// Looks for the peer's answer, and says whether that has just come.
    pub fn poll(&mut self, signals: &Signals) -> Result<bool> {
        if self.theirs.is_some() {
            return Ok(false);
        }
        self.theirs = signals.answer(self.rank, self.call)?;
        // The peer has turned our call down, and its own call waits for the same of us.
        if self.call.lane != Lane::Collective
            && self.theirs.and_then(Header::lane) == Some(self.call.lane)
            && let Some(awaited) = signals.awaited_call(self.rank)
        {
            self.turn_down(signals, awaited);
        }
        Ok(self.theirs.is_some())
    }

    /// For a call that blocks the only thread which could post another to this peer. If the peer is blocked
    /// likewise, neither call can ever be matched. Two messages are then each given the other's header,
    /// so both fail and the group goes on. A collective is an error, since other ranks are in it too.
    pub fn break_deadlock(&mut self, signals: &Signals) -> Result<()> {
        signals.note_blocked(self.rank, self.call);
        let Some(awaited) = signals.awaited_call(self.rank) else {
            return Ok(());
        };
        // The peer may have answered before it came to be blocked.
        if signals.answer(self.rank, self.call)?.is_some() {
            return Ok(());
        } else if ![self.call.lane, awaited.lane].contains(&Lane::Collective) {
            self.turn_down(signals, awaited);
            return Ok(());
        }
        let theirs = signals.answer(self.rank, awaited)?;
        theirs.map_or(Ok(()), |theirs| Err(theirs.not_matching(self.rank)))
    }

    fn turn_down(&mut self, signals: &Signals, awaited: CallId) {
        if !std::mem::replace(&mut self.has_turned_down, true) {
            signals.post(self.rank, awaited, Some(self.ours));
        }
    }
}
