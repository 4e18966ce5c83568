//! The bytes of one allocation that a failed call may have left half written. Reading them is an
//! error until they are overwritten.
//!
//! A call that fails says so here before it returns. A link or NCCL can also fail after its call has
//! returned, so what it writes is *unconfirmed* until its fence has been seen to succeed.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rangemap::RangeSet;

use super::uses::Fences;
use crate::device::{Carrier, Carriers, Comparisons, Fence};
use crate::error::{Error, Result};
use crate::layout::Footprint;
use crate::sync::{LockRank, Mutex};

/// A failed write of more separate ranges than this counts as covering all that lies between them,
/// and a good one overwrites nothing. That bounds the memory which one failure can take.
const MOST_RANGES: usize = 1 << 20;

/// A read is held against so many of a job's writes one by one, and otherwise against their bounds.
const FEW_WRITES: usize = 64;

/// All that one job writes to the allocation.
#[derive(Clone)]
pub(crate) struct Written {
    bounds: Footprint,
    footprints: Arc<[Footprint]>,
}

struct Unconfirmed {
    written: Written,
    fence: Fence,
    /// Later writes that may be to some of its bytes.
    overwritten: Vec<Written>,
}

/// A write that every launch of a caller's graph makes.
struct Captured {
    written: Written,
    /// Those of the launches that have not been looked at yet.
    launches: Arc<Comparisons>,
    /// Whether the latest launch before those was bad.
    has_failed: bool,
}

impl Written {
    /// There is at least one footprint.
    pub fn new(footprints: Arc<[Footprint]>) -> Self {
        let bounds = footprints.iter().map(|footprint| footprint.bounds.clone());
        let bounds = bounds.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        Self {
            bounds: bounds.unwrap_or_default().into(),
            footprints,
        }
    }

    fn may_meet(&self, read: &Footprint) -> bool {
        self.bounds.overlaps(read)
            && (self.footprints.len() > FEW_WRITES
                || self.footprints.iter().any(|each| each.overlaps(read)))
    }

    /// It may say no when it does.
    fn covers(&self, earlier: &Self) -> bool {
        let mut pairs = self.footprints.iter().zip(&*earlier.footprints);
        self.footprints.len() == earlier.footprints.len()
            && pairs.all(|(ours, theirs)| ours.covers(theirs))
    }

    fn addresses(&self) -> RangeSet<u64> {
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

#[derive(Default)]
struct DamageState {
    addresses: RangeSet<u64>,
    /// The latest failure that added to the addresses.
    cause: Option<Error>,
    unconfirmed: Vec<Unconfirmed>,
    captured: Vec<Captured>,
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

impl DamageState {
    fn add(&mut self, addresses: RangeSet<u64>, cause: Error) {
        self.addresses.extend(addresses);
        self.cause = Some(cause);
    }

    fn overwrite(&mut self, written: &Written) {
        written.remove_from(&mut self.addresses);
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
                self.add(addresses, cause.clone());
            }
        }
        if self
            .captured
            .first()
            .is_some_and(|write| write.launches.has_alarm())
        {
            self.settle_launches();
        }
    }

    /// A bad launch leaves its bytes half written, and a good one after it overwrites them.
    fn settle_launches(&mut self) {
        let mut captured = std::mem::take(&mut self.captured);
        for write in &mut captured {
            let Some(latest) = write.launches.latest() else {
                continue;
            };
            let failure =
                (write.launches.failure()).filter(|_| write.launches.latest_bad() >= Some(latest));
            match failure {
                Some(cause) => self.add(write.written.addresses(), cause.clone()),
                None if write.has_failed => write.written.remove_from(&mut self.addresses),
                None => {}
            }
            write.has_failed = failure.is_some();
            write.launches = write.launches.after(latest);
        }
        self.captured = captured;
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
        let is_empty =
            state.addresses.is_empty() && state.unconfirmed.is_empty() && state.captured.is_empty();
        self.is_empty.store(is_empty, Ordering::Release);
        outcome
    }

    pub fn note_failure(&self, footprint: &Footprint, cause: &Error) {
        let addresses = addresses_of(footprint);
        self.with_state(|state| state.add(addresses, cause.clone()));
    }

    /// Notes writes that have been queued whole, after all earlier ones. They have a fence if they can still fail.
    pub fn note_writes(&self, written: Written, unconfirmed: Option<&Fence>) {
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
            self.note_writes(Written::new([footprint.clone()].into()), None);
        }
    }

    /// Notes writes that have been captured into a caller's graph.
    pub fn note_captured(&self, written: Written, launches: &Arc<Comparisons>) {
        self.with_state(|state| {
            if state.captured.len().is_power_of_two() {
                state
                    .captured
                    .retain(|write| !write.launches.have_all_agreed());
            }
            state.captured.push(Captured {
                written,
                launches: launches.clone(),
                has_failed: false,
            });
        });
    }

    /// Adds to the carriers of a read those launches of graphs that it may come after. To be called before
    /// [`HalfWritten::check_read`], which refuses the read if one of those has failed meanwhile.
    pub fn pass_on_launches(&self, read: &Footprint, carriers: &mut Carriers) {
        self.with_state(|state| {
            for write in state
                .captured
                .iter()
                .filter(|write| write.written.may_meet(read))
            {
                Carrier::Links(write.launches.clone()).add_to(carriers);
            }
        });
    }

    /// For a caller's kernels, which may carry unconfirmed bytes to anywhere in the `whole` allocation.
    pub fn widen_unconfirmed(&self, whole: &Footprint) {
        if !self.is_empty() {
            self.with_state(|state| {
                for write in &mut state.unconfirmed {
                    write.written = Written::new([whole.clone()].into());
                    write.overwritten.clear();
                }
            });
        }
    }

    /// Refuses a read of half-written bytes. Otherwise it gives the fences of the unconfirmed writes
    /// that the read depends on.
    #[inline]
    pub fn check_read(&self, footprint: &Footprint) -> Result<Fences> {
        if self.is_empty() {
            return Ok(Fences::new());
        }
        self.with_state(|state| {
            let is_read = |range: &Range<u64>| footprint.overlaps(&range.clone().into());
            if overlapping(&state.addresses, footprint).any(is_read)
                && let Some(cause) = &state.cause
            {
                return Err(Error::half_written(cause.clone()));
            }
            let read = state.unconfirmed.iter();
            let read = read.filter(|write| write.written.may_meet(footprint));
            Ok(read.map(|write| write.fence.clone()).collect())
        })
    }
}
