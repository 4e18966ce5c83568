//! A header as NCCL carries it. NCCL does not check that its ends agree on a message's length, and
//! corrupts or hangs if they do not.

use super::header::Header;
use crate::pattern::{Pattern, first_difference};

/// The first header between two ranks is padded to this size, and so is the link's probe.
pub(super) const LONGEST_HEADER: usize = 256 << 10;
const USUAL_HEADER: usize = 64;

/// `number` says how many came before it, so that a lost header is not mistaken for the last one.
/// It is followed by bytes that depend on all of it, which show any damage.
pub(super) fn to_bytes(header: Header, number: u64) -> Vec<u8> {
    let len = if number == 0 {
        LONGEST_HEADER
    } else {
        USUAL_HEADER
    };
    let mut seed = number;
    for length in [header.sends, header.receives] {
        seed = u64::from_le_bytes(Pattern::seeded(seed).word(length as usize));
    }
    let mut bytes = Pattern::seeded(seed).to_vec(0, len);
    let words = [header.sends, header.receives, number];
    bytes[..size_of_val(&words)].copy_from_slice(bytemuck::bytes_of(&words));
    bytes
}

/// The error is the offset of the first damaged byte.
pub(super) fn from_bytes(bytes: &[u8], number: u64) -> Result<Header, usize> {
    let [sends, receives] = bytemuck::pod_read_unaligned(&bytes[..size_of::<[u64; 2]>()]);
    let header = Header {
        sends,
        receives,
        collective: 0,
    };
    match first_difference(bytes, &to_bytes(header, number)) {
        Some(offset) => Err(offset),
        None => Ok(header),
    }
}
