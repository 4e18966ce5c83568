//! What two ranks tell each other before a message. NCCL does not check that its ends agree on a
//! message's length, and corrupts or hangs if they do not.

use bytemuck::{Pod, Zeroable};

use crate::error::{Error, Result};
use crate::pattern::{Pattern, first_difference};

/// The first header between two ranks is padded to this size, and so is the link's probe.
pub(super) const LONGEST_HEADER: usize = 256 << 10;
const USUAL_HEADER: usize = 64;
/// In place of a length.
const NOTHING: u64 = u64::MAX;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    sends: u64,
    receives: u64,
    /// How many came before it, so that a lost header is not mistaken for the last one.
    number: u64,
}

impl Header {
    /// The lengths are in bytes.
    pub fn new(sends: Option<usize>, receives: Option<usize>, number: u64) -> Self {
        let length = |bytes: Option<usize>| bytes.map_or(NOTHING, |bytes| bytes as u64);
        Self {
            sends: length(sends),
            receives: length(receives),
            number,
        }
    }

    /// It is followed by bytes that depend on all of it, which show any damage.
    pub fn to_bytes(self) -> Vec<u8> {
        let len = if self.number == 0 {
            LONGEST_HEADER
        } else {
            USUAL_HEADER
        };
        let mut seed = self.number;
        for length in [self.sends, self.receives] {
            seed = u64::from_le_bytes(Pattern::seeded(seed).word(length as usize));
        }
        let mut bytes = Pattern::seeded(seed).to_vec(0, len);
        bytes[..size_of::<Self>()].copy_from_slice(bytemuck::bytes_of(&self));
        bytes
    }

    /// Reads the peer's answer to this header. The error is the offset of the first damaged byte.
    pub fn read_answer(self, bytes: &[u8]) -> Result<Self, usize> {
        let theirs = Self {
            number: self.number,
            ..bytemuck::pod_read_unaligned(&bytes[..size_of::<Self>()])
        };
        match first_difference(bytes, &theirs.to_bytes()) {
            Some(offset) => Err(offset),
            None => Ok(theirs),
        }
    }

    pub fn agrees_with(self, theirs: Self, peer: usize) -> Result<()> {
        let lengths = [(self.sends, theirs.receives), (theirs.sends, self.receives)];
        match lengths
            .into_iter()
            .find(|(sent, received)| sent != received)
        {
            None => Ok(()),
            Some((NOTHING, _) | (_, NOTHING)) => Err(Error::invalid(format!(
                "rank {peer} is not making the matching call; pair a send with a receive, and an exchange with an exchange"
            ))),
            Some((sent, received)) => Err(Error::LengthMismatch {
                src_bytes: sent as usize,
                dst_bytes: received as usize,
            }),
        }
    }
}
