//! The errors that name a member, and how one member tells the others whose fault a failure is.

use std::time::Duration;

use crate::error::Error;

/// The member because of which another has given up.
#[derive(Clone, Copy)]
pub(super) struct Blame {
    rank: usize,
    was_late: bool,
}

impl Blame {
    /// For an error that `own_rank` has met. Unless that names another member, it is its own fault.
    pub fn of(error: &Error, own_rank: usize) -> Self {
        let (rank, was_late) = match *error {
            Error::Timeout {
                rank: Some(rank), ..
            } => (rank, true),
            Error::MemberLost { rank, what } => (rank, what == WAS_LATE),
            _ => (own_rank, false),
        };
        Self { rank, was_late }
    }

    pub fn to_word(self) -> u64 {
        (self.rank as u64) << 1 | u64::from(self.was_late)
    }

    pub fn from_word(word: u64) -> Self {
        Self {
            rank: (word >> 1) as usize,
            was_late: word & 1 == 1,
        }
    }

    /// The error of a member to which `teller` has passed this on.
    pub fn told_by(self, teller: usize) -> Error {
        let what = if self.was_late {
            WAS_LATE
        } else if self.rank == teller {
            "has given up after an error; see that process's own output for which"
        } else {
            "has died, left or given up; see that process's own output for why"
        };
        Error::MemberLost {
            rank: self.rank,
            what,
        }
    }
}

const WAS_LATE: &str = "was so late that another rank gave up waiting for it; see what that process was doing, or set a longer timeout";

pub(super) fn died(rank: usize) -> Error {
    Error::MemberLost {
        rank,
        what: "has died; see that process's own output for why",
    }
}

pub(super) fn has_left(rank: usize) -> Error {
    Error::MemberLost {
        rank,
        what: "has left the group; keep each member's group until the others are done with it",
    }
}

pub(super) fn had_a_bad_input(rank: usize) -> Error {
    Error::MemberLost {
        rank,
        what: "has launched a graph whose inputs a failure or a started receive may have left half written, and so has sent nothing; see that process's own output for any failure",
    }
}

pub(super) fn broke_protocol(rank: usize) -> Error {
    Error::MemberLost {
        rank,
        what: "has written something that makes no sense; run the same release of gpuferry in every member",
    }
}

pub(super) fn is_late(rank: usize, after: Duration) -> Error {
    Error::timeout(None, "waiting for another rank", after).blaming(Some(rank))
}

/// For checksums that differ at a sender and a receiver.
pub(super) fn is_corrupted([from, to]: [usize; 2]) -> Error {
    Error::corrupted(format!("rank {from}"), format!("rank {to}"), None)
}
