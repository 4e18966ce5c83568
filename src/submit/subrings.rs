//! Finds room in rings for a collective's subrings.

use super::cursor::BoundRing;
use crate::error::{Error, Result};
use crate::plan::collective::Schedule;
use crate::plan::path::Location;

/// A ring that is wanted.
pub(super) struct RingWanted {
    pub location: Location,
    /// How many have been taken there already.
    pub index: usize,
    /// What would hold all the subrings there.
    pub bytes: usize,
    /// Without it the collective cannot run. Any other only makes its chunks longer.
    pub is_needed: bool,
}

pub(super) struct Subrings<'a> {
    pub rings: Vec<BoundRing<'a>>,
    /// For each subring, the index of its ring and its offset there.
    pub places: Vec<(usize, usize)>,
    pub chunk_bytes: usize,
}

/// Subrings, and the indices of the rings that they share.
struct Group {
    subrings: Vec<usize>,
    rings: std::ops::Range<usize>,
}

/// Rounds down so that slots stay aligned: for the widest accesses if they can, and always for an element.
fn aligned(chunk_bytes: usize) -> Option<usize> {
    let alignment = [256, 16, 4]
        .into_iter()
        .find(|&alignment| alignment <= chunk_bytes)?;
    Some(chunk_bytes / alignment * alignment)
}

/// What a subring holds, for parts of up to `part_bytes`.
fn subring_bytes(schedule: &Schedule, chunk_bytes: usize, part_bytes: usize) -> usize {
    chunk_bytes * schedule.slots.min(part_bytes.div_ceil(chunk_bytes))
}

impl<'a> Subrings<'a> {
    /// Takes rings until the subrings fit, or `take` has no more to give, and then shortens the chunks
    /// until they do.
    pub fn new(
        schedule: &Schedule,
        planned_chunk_bytes: usize,
        part_bytes: usize,
        mut take: impl FnMut(RingWanted) -> Result<Option<BoundRing<'a>>>,
    ) -> Result<Self> {
        let mut chunk_bytes = planned_chunk_bytes.min(part_bytes.next_multiple_of(256));
        let wanted = subring_bytes(schedule, chunk_bytes, part_bytes);
        let (mut rings, mut groups) = (Vec::new(), Vec::<Group>::new());
        let mut first_on_host: Option<usize> = None;
        for (location, subrings) in schedule.subrings_by_location() {
            let is_on_host = matches!(location, Location::Host(_));
            let start = rings.len();
            while room(&rings[start..], wanted) < subrings.len() {
                let index = rings.len() - start;
                let is_needed = index == 0 && !(is_on_host && first_on_host.is_some());
                match take(RingWanted {
                    location,
                    index,
                    bytes: wanted * subrings.len(),
                    is_needed,
                })? {
                    Some(ring) => rings.push(ring),
                    None => break,
                }
            }
            match first_on_host {
                // Another node's memory is slower, but will do.
                Some(first) if rings.len() == start => groups[first].subrings.extend(subrings),
                _ => {
                    first_on_host = first_on_host.or(is_on_host.then_some(groups.len()));
                    groups.push(Group {
                        subrings,
                        rings: start..rings.len(),
                    });
                }
            }
        }

        let fits = |group: &Group, subring_bytes| {
            room(&rings[group.rings.clone()], subring_bytes) >= group.subrings.len()
        };
        while !groups
            .iter()
            .all(|group| fits(group, subring_bytes(schedule, chunk_bytes, part_bytes)))
        {
            let bytes = schedule.subrings.len() * schedule.slots * chunk_bytes;
            chunk_bytes = aligned(chunk_bytes * 7 / 8).ok_or(Error::OutOfPinnedMemory { bytes })?;
        }

        let subring_bytes = subring_bytes(schedule, chunk_bytes, part_bytes);
        let mut places = vec![(0, 0); schedule.subrings.len()];
        for group in groups {
            let (mut ring, mut offset) = (group.rings.start, 0);
            for subring in group.subrings {
                while offset + subring_bytes > rings[ring].memory().bytes {
                    (ring, offset) = (ring + 1, 0);
                }
                places[subring] = (ring, offset);
                offset += subring_bytes;
            }
        }
        Ok(Self {
            rings,
            places,
            chunk_bytes,
        })
    }
}

/// How many subrings these rings hold.
fn room(rings: &[BoundRing], subring_bytes: usize) -> usize {
    rings
        .iter()
        .map(|ring| ring.memory().bytes / subring_bytes)
        .sum()
}
