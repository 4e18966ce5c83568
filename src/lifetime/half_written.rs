//! The bytes of one allocation that a failed call may have left half written. Reading them is an
//! error until they are overwritten.
//!
//! A call that fails says so here before it returns. A link or NCCL can also fail after its call has
//! returned, so what it writes is *unconfirmed* until its fence has been seen to succeed. What the launches of
//! callers' graphs leave is kept apart, since only that can be [mended](super::launch_review) by another launch.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rangemap::RangeSet;

use super::uses::Fences;
use crate::device::Fence;
use crate::error::{Error, Result};
use crate::layout::Footprint;
use crate::sync::{LockRank, Mutex};

/// A failed write of more separate ranges than this counts as covering all that lies between them,
/// and a good one overwrites nothing. That bounds the memory which one failure can take.
const MOST_RANGES: usize = 1 << 20;

/// A read is held against so many of a job's writes one by one, and otherwise against their bounds.
const FEW_WRITES: usize = 64;

/// All that one job writes to the allocation, or all that it reads.
#[derive(Clone)]
pub(crate) struct Footprints {
    bounds: Footprint,
    footprints: Arc<[Footprint]>,
}

struct Unconfirmed {
    written: Footprints,
    fence: Fence,
    /// Later writes that may be to some of its bytes.
    overwritten: Vec<Footprints>,
}

impl Footprints {
    /// There is at least one footprint.
    pub fn new(footprints: Arc<[Footprint]>) -> Self {
        let bounds = footprints.iter().map(|footprint| footprint.bounds.clone());
        let bounds = bounds.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        Self {
            bounds: bounds.unwrap_or_default().into(),
            footprints,
        }
    }

    pub fn bounds(&self) -> Range<u64> {
        self.bounds.bounds.clone()
    }

    fn may_meet(&self, read: &Footprint) -> bool {
        self.bounds.overlaps(read)
            && (self.footprints.len() > FEW_WRITES
                || self.footprints.iter().any(|each| each.overlaps(read)))
    }

    /// Whether they have any of these addresses.
    pub(super) fn meet(&self, addresses: &RangeSet<u64>) -> bool {
        let meets = |footprint| {
            addresses_of(footprint)
                .iter()
                .any(|range| addresses.overlaps(range))
        };
        overlapping(addresses, &self.bounds).next().is_some() && self.footprints.iter().any(meets)
    }

    /// It may say no when it does.
    fn covers(&self, earlier: &Self) -> bool {
        let mut pairs = self.footprints.iter().zip(&*earlier.footprints);
        self.footprints.len() == earlier.footprints.len()
            && pairs.all(|(ours, theirs)| ours.covers(theirs))
    }

    pub(super) fn addresses(&self) -> RangeSet<u64> {
        self.footprints.iter().flat_map(addresses_of).collect()
    }

    fn remove_from(&self, addresses: &mut RangeSet<u64>) {
        if overlapping(addresses, &self.bounds).next().is_some() {
            self.footprints
                .iter()
                .for_each(|footprint| remove(addresses, footprint));
        }
    }
}

/// Some half-written bytes.
#[derive(Clone, Default)]
pub(super) struct Damage {
    addresses: RangeSet<u64>,
    /// The latest failure that added to the addresses.
    cause: Option<Error>,
}

#[derive(Default)]
struct DamageState {
    of_calls: Damage,
    of_launches: Damage,
    unconfirmed: Vec<Unconfirmed>,
}

pub(crate) struct HalfWritten {
    /// Whether the state is empty, so that a healthy copy takes no lock.
    is_empty: AtomicBool,
    state: Mutex<DamageState>,
}

fn addresses_of(footprint: &Footprint) -> RangeSet<u64> {
    let ranges = footprint.ranges(MOST_RANGES);
    let ranges = ranges.unwrap_or_else(|| vec![footprint.bounds.clone()]);
    ranges
        .into_iter()
        .filter(|range| !range.is_empty())
        .collect()
}

fn remove(addresses: &mut RangeSet<u64>, written: &Footprint) {
    if overlapping(addresses, written).next().is_none() {
        return;
    }
    for range in written.ranges(MOST_RANGES).unwrap_or_default() {
        if !range.is_empty() {
            addresses.remove(range);
        }
    }
}

/// Those of the `addresses` that meet the footprint's bounds.
fn overlapping<'a>(
    addresses: &'a RangeSet<u64>,
    footprint: &'a Footprint,
) -> impl Iterator<Item = &'a Range<u64>> {
    let bounds = &footprint.bounds;
    addresses.overlapping(bounds).filter(|_| !bounds.is_empty())
}

impl Damage {
    fn add(&mut self, addresses: RangeSet<u64>, cause: &Error) {
        self.addresses.extend(addresses);
        self.cause = Some(cause.clone());
    }

    pub fn add_written(&mut self, written: &Footprints, cause: &Error) {
        self.add(written.addresses(), cause);
    }

    pub fn remove(&mut self, written: &Footprints) {
        written.remove_from(&mut self.addresses);
    }

    pub fn check_all(&self, read: &Footprints) -> Result<()> {
        (read.footprints.iter()).try_for_each(|each| self.check_read(each))
    }

    fn check_read(&self, footprint: &Footprint) -> Result<()> {
        let is_read = |range: &Range<u64>| footprint.overlaps(&range.clone().into());
        match &self.cause {
            Some(cause) if overlapping(&self.addresses, footprint).any(is_read) => {
                Err(Error::half_written(cause.clone()))
            }
            _ => Ok(()),
        }
    }
}

impl DamageState {
    fn overwrite(&mut self, written: &Footprints) {
        self.of_calls.remove(written);
        self.of_launches.remove(written);
        self.unconfirmed
            .retain(|earlier| !written.covers(&earlier.written));
        for earlier in &mut self.unconfirmed {
            if earlier.written.bounds.overlaps(&written.bounds) {
                earlier.overwritten.push(written.clone());
            }
        }
    }

    /// Takes out the unconfirmed writes whose outcome is known by now.
    fn settle(&mut self) {
        let is_known = |write: &mut Unconfirmed| {
            !write.fence.is_unconfirmed() || write.fence.failure().is_some()
        };
        for write in Vec::from_iter(self.unconfirmed.extract_if(.., is_known)) {
            if let Some(cause) = write.fence.failure() {
                let mut addresses = write.written.addresses();
                write
                    .overwritten
                    .iter()
                    .for_each(|later| later.remove_from(&mut addresses));
                self.of_calls.add(addresses, cause);
            }
        }
    }
}

impl HalfWritten {
    pub(super) fn new() -> Self {
        Self {
            is_empty: AtomicBool::new(true),
            state: Mutex::new(LockRank::Uses, DamageState::default()),
        }
    }

    /// Whether no byte is half written or unconfirmed.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.is_empty.load(Ordering::Acquire)
    }

    #[cold]
    fn with_state<R>(&self, work: impl FnOnce(&mut DamageState) -> R) -> R {
        let mut state = self.state.lock();
        state.settle();
        let outcome = work(&mut state);
        let is_empty = state.of_calls.addresses.is_empty()
            && state.of_launches.addresses.is_empty()
            && state.unconfirmed.is_empty();
        self.is_empty.store(is_empty, Ordering::Release);
        outcome
    }

    pub fn note_failure(&self, footprint: &Footprint, cause: &Error) {
        let addresses = addresses_of(footprint);
        self.with_state(|state| state.of_calls.add(addresses, cause));
    }

    /// Notes writes that have been queued whole, after all earlier ones. They have a fence if they can still fail.
    pub fn note_writes(&self, written: Footprints, unconfirmed: Option<&Fence>) {
        self.with_state(|state| {
            state.overwrite(&written);
            state
                .unconfirmed
                .extend(unconfirmed.map(|fence| Unconfirmed {
                    written,
                    fence: fence.clone(),
                    overwritten: Vec::new(),
                }));
        });
    }

    /// The same for one write that is over.
    #[inline]
    pub fn note_overwritten(&self, footprint: &Footprint) {
        if !self.is_empty() {
            self.note_writes(Footprints::new([footprint.clone()].into()), None);
        }
    }

    /// Notes what a launch of a caller's graph has written: badly, if there is a `cause`.
    pub(super) fn note_launch(&self, written: &Footprints, cause: Option<&Error>) {
        self.with_state(|state| match cause {
            Some(cause) => state.of_launches.add_written(written, cause),
            None => state.of_launches.remove(written),
        });
    }

    /// Refuses a read of bytes that a bad launch has left.
    pub(super) fn check_launches(&self, footprint: &Footprint) -> Result<()> {
        match self.is_empty() {
            true => Ok(()),
            false => self.with_state(|state| state.of_launches.check_read(footprint)),
        }
    }

    /// All that calls and launches have left, as it is now.
    pub(super) fn damage(&self) -> Damage {
        self.with_state(|state| {
            let mut all = state.of_calls.clone();
            if let Some(cause) = &state.of_launches.cause {
                all.add(state.of_launches.addresses.clone(), cause);
            }
            all
        })
    }

    /// For a caller's kernels, which may carry unconfirmed bytes to anywhere in the `whole` allocation.
    pub fn widen_unconfirmed(&self, whole: &Footprint) {
        if !self.is_empty() {
            self.with_state(|state| {
                for write in &mut state.unconfirmed {
                    write.written = Footprints::new([whole.clone()].into());
                    write.overwritten.clear();
                }
            });
        }
    }

    /// Refuses a read of bytes that a call has half written. Otherwise it gives the fences of the unconfirmed writes
    /// that the read depends on.
    #[inline]
    pub fn check_read(&self, footprint: &Footprint) -> Result<Fences> {
        if self.is_empty() {
            return Ok(Fences::new());
        }
        self.with_state(|state| {
            state.of_calls.check_read(footprint)?;
            let read = state.unconfirmed.iter();
            let read = read.filter(|write| write.written.may_meet(footprint));
            Ok(read.map(|write| write.fence.clone()).collect())
        })
    }
}
