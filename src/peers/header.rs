//! What two members tell each other before any payload moves.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use bytemuck::{Pod, Zeroable};

use super::arguments::RankArguments;
use super::lane::Lane;
use crate::error::{Error, Result};
use crate::plan::Checking;

#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    /// The call's [`Lane`], as a number. A refusal has none of those.
    lane: u64,
    pub(super) arguments: RankArguments,
    collective: Signature,
    types: ElementTypes,
    /// The member's [`Checking`], as a number. All do the most that any wants.
    checking: u32,
    /// Not zero if the member distrusts a link that the call would take.
    falls_back: u32,
}

/// All that the members of a collective must agree on, apart from their own arguments. Zeros for a message.
#[derive(Clone, Copy, PartialEq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Signature {
    /// As an error shows it, with zeros after.
    text: [u8; 64],
    /// A hash of an all-to-all's counts.
    counts: u64,
}

impl Signature {
    pub fn new(text: &str, counts: u64) -> Self {
        let mut signature = Self {
            counts,
            ..Self::zeroed()
        };
        for (place, byte) in signature.text.iter_mut().zip(text.bytes()) {
            *place = byte;
        }
        signature
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.text).replace(char::is_control, "")
    }
}

/// What a member calls the elements that it sends, and those that it receives.
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ElementTypes {
    sent: TypeName,
    received: TypeName,
}

/// A short name as it is, so that an error can show it, and the hash of a longer one. Zeros match any.
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
struct TypeName([u8; 8]);

impl TypeName {
    const ANY: Self = Self([0; 8]);

    fn new(name: &str) -> Self {
        let mut bytes = [0; 8];
        if let Some(start) = bytes.get_mut(..name.len()) {
            start.copy_from_slice(name.as_bytes());
        } else {
            bytes = BuildHasherDefault::<DefaultHasher>::default()
                .hash_one(name)
                .to_le_bytes();
            // No text has this byte.
            bytes[0] = u8::MAX;
        }
        Self(bytes)
    }

    fn text(&self) -> &str {
        str::from_utf8(&self.0).map_or("a type with a long name", |name| {
            name.trim_end_matches('\0')
        })
    }
}

impl ElementTypes {
    /// The name of the elements that go in a lane.
    pub(super) fn of(self, lane: Lane) -> [u8; 8] {
        if lane == Lane::Recv {
            self.received.0
        } else {
            self.sent.0
        }
    }

    pub fn new(sent: Option<&str>, received: Option<&str>) -> Self {
        Self {
            sent: sent.map_or(TypeName::ANY, TypeName::new),
            received: received.map_or(TypeName::ANY, TypeName::new),
        }
    }
}

/// Refuses a call for which two ranks name different types. Each name comes with its rank.
fn check_one_type(names: impl IntoIterator<Item = (usize, TypeName)>) -> Result<()> {
    let mut named = names.into_iter().filter(|(_, name)| *name != TypeName::ANY);
    let Some((rank, name)) = named.next() else {
        return Ok(());
    };
    match named.find(|(_, other)| *other != name) {
        None => Ok(()),
        Some((other_rank, other)) => Err(Error::invalid(format!(
            "rank {rank}'s elements are {} and rank {other_rank}'s {}; gpuferry converts nothing, so give both the same type",
            name.text(),
            other.text()
        ))),
    }
}

/// Refuses a collective unless all these headers, in the order of their ranks, are for the same one.
pub(super) fn check_one_collective(headers: &[Header], own_rank: usize) -> Result<()> {
    let ours = headers[own_rank].collective;
    for (rank, theirs) in headers.iter().enumerate() {
        if theirs.lane() != Some(Lane::Collective) {
            return Err(theirs.not_matching(rank));
        } else if theirs.collective.text != ours.text {
            let difference = format!(
                "is making {}, and rank {own_rank} {}",
                theirs.collective.text(),
                ours.text()
            );
            return Err(not_matching(rank, &difference));
        } else if theirs.collective.counts != ours.counts {
            return Err(not_matching(
                rank,
                &format!("has other counts than rank {own_rank}"),
            ));
        }
    }
    let names = |(rank, header): (usize, &Header)| {
        [(rank, header.types.sent), (rank, header.types.received)]
    };
    check_one_type(headers.iter().enumerate().flat_map(names))
}

impl Header {
    /// In place of a call that had a bad argument.
    pub(super) fn refusal() -> Self {
        Self {
            lane: u64::MAX,
            ..Self::zeroed()
        }
    }

    pub(super) fn of_message(lane: Lane, types: ElementTypes, bytes: usize) -> Self {
        Self {
            lane: lane as u64,
            ..Self::of_collective(
                Signature::zeroed(),
                types,
                RankArguments::of_lengths([bytes, 0]),
            )
        }
    }

    pub(super) fn of_collective(
        collective: Signature,
        types: ElementTypes,
        arguments: RankArguments,
    ) -> Self {
        Self {
            lane: Lane::Collective as u64,
            arguments,
            collective,
            types,
            checking: 0,
            falls_back: 0,
        }
    }

    pub(super) fn asking_for(self, checking: Checking, falls_back: bool) -> Self {
        Self {
            checking: checking as u32,
            falls_back: falls_back.into(),
            ..self
        }
    }

    pub(super) fn checks(self) -> bool {
        self.checking != Checking::Off as u32
    }

    /// Whether a message with wrong bytes is to be sent again.
    pub(super) fn repairs(self) -> bool {
        self.checking == Checking::Everything as u32
    }

    pub(super) fn falls_back(self) -> bool {
        self.falls_back != 0
    }

    /// `None` for a refusal.
    pub(super) fn lane(self) -> Option<Lane> {
        Lane::ALL.get(self.lane as usize).copied()
    }

    /// Of a message.
    pub(super) fn bytes(self) -> usize {
        self.arguments.lengths()[0]
    }

    /// Whether a member could have written it.
    pub(super) fn is_valid(self) -> bool {
        self.lane().is_some() && self.arguments.are_valid()
    }

    /// The error for a call that `rank` has answered with this header, which does not match.
    pub(super) fn not_matching(self, rank: usize) -> Error {
        let bytes = self.bytes();
        let doing = match self.lane() {
            Some(Lane::Send) => format!("is only sending {bytes} bytes"),
            Some(Lane::Recv) => format!("is only receiving {bytes} bytes"),
            Some(Lane::Collective) => format!("is making {}", self.collective.text()),
            None => {
                return Error::invalid(format!(
                    "rank {rank} has refused its side of this call, for a bad argument; see that process's own error"
                ));
            }
        };
        not_matching(rank, &doing)
    }

    /// For a message's header, which `rank` has posted to `peer`.
    pub(super) fn agrees_with(self, theirs: Self, (rank, peer): (usize, usize)) -> Result<()> {
        let ((sender, sent), (receiver, received)) = match (self.lane(), theirs.lane()) {
            (Some(Lane::Send), Some(Lane::Recv)) => ((rank, self), (peer, theirs)),
            (Some(Lane::Recv), Some(Lane::Send)) => ((peer, theirs), (rank, self)),
            _ => return Err(theirs.not_matching(peer)),
        };
        let (src_bytes, dst_bytes) = (sent.bytes(), received.bytes());
        if src_bytes != dst_bytes {
            return Err(Error::LengthMismatch {
                src_bytes,
                dst_bytes,
            });
        }
        check_one_type([
            (sender, sent.types.sent),
            (receiver, received.types.received),
        ])
    }
}

fn not_matching(rank: usize, doing: &str) -> Error {
    Error::invalid(format!(
        "rank {rank} is not making the matching call: it {doing}; pair a send with a receive, and a collective with the same one on every rank"
    ))
}
