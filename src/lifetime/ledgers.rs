//! The memory in which a job's checksums are kept and compared. See [`checksum_arguments`](crate::driver::checksum_arguments).
//!
//! Ledgers are cut from slabs, which last as long as the pool. Kernels leave a ledger as they found it, so one is used
//! again without being cleared. The slabs also hold [pages and words](super::pages).

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::allocation::Allocation;
use super::runtime::Runtime;
use super::uses::Access;
use crate::device::{
    Blame, Comparisons, Fence, LedgerOnHost, LedgerView, SlowStreams, StreamPurpose,
};
use crate::driver::checksum_arguments::{LedgerWord, row_offset, tallies_bytes};
use crate::driver::rank_program::watch_page;
use crate::driver::{ContextScope, Wait};
use crate::error::{Error, Result};
use crate::plan::path::{Location, Role};
use crate::route::Priority;
use crate::sync::{LockRank, Mutex};

/// Each of a location's slabs is twice as large as the last, within these sizes. Pinned memory may be short.
const SMALLEST_SLAB: usize = 4 << 10;
const LARGEST_SLAB: usize = 256 << 10;
/// No two ledgers share a cache line.
const ALIGNMENT: usize = 128;
/// Until so many of one kind are in use, a new ledger costs less than asking the driver about an old one.
const FEW_LEDGERS: usize = 16;
/// Work that has been prepared finds room for so many, which is more than a long job's windows take.
const RESERVED_LEDGERS: usize = 24;
/// A stream holds no more jobs than this, however many are to run at once.
const MOST_RESERVED_LEDGERS: usize = 1024;
/// A group's member finds room for so many. A graph takes one or two.
const RESERVED_PAGES: usize = 80;

/// For each member, its GPU. The CPU has none, and nor has another process.
pub(crate) type MemberGpus = SmallVec<[Option<usize>; 2]>;

/// As one member's kernels see them.
#[derive(Clone, Copy)]
pub(crate) struct MemberAddresses {
    pub tallies: u64,
    pub ledger: u64,
    pub alarm: u64,
}

#[derive(Default)]
struct Addresses {
    on_host: u64,
    of_members: SmallVec<[Option<MemberAddresses>; 2]>,
}

/// A ledger that has been given back.
struct Returned {
    addresses: Addresses,
    /// The end of the work that may still be using it.
    fence: Option<Fence>,
    /// How many comparisons it has at least, once that work is over.
    comparisons: u64,
}

#[derive(Default)]
pub(super) struct Slabs {
    all: Vec<Arc<Allocation>>,
    /// What is left of each location's latest, and its size.
    left: HashMap<Location, (std::ops::Range<u64>, usize)>,
    /// Its address, and where the host's slabs are pinned.
    alarm: Option<(u64, (Location, usize))>,
    pub(super) spare_pages: Vec<u64>,
    /// By GPU, each with its value.
    pub(super) spare_words: HashMap<usize, Vec<(u64, u32)>>,
}

pub(crate) struct LedgerPool {
    pub(super) view: Arc<LedgerView>,
    pub(super) slabs: Mutex<Slabs>,
    /// The oldest come first.
    returned: Mutex<HashMap<MemberGpus, VecDeque<Returned>>>,
    pub(super) runtime: Arc<Runtime>,
}

#[derive(Default)]
enum Use {
    #[default]
    Idle,
    /// Its work has not been queued whole. If it stays so, its tallies are not zero, and it is never used again.
    Unfinished,
    Until(Fence),
    /// By a caller's graph, which keeps it until its launches are over.
    Captured(Arc<Comparisons>),
}

/// It goes back to its pool when it is dropped.
pub(crate) struct Ledger {
    pool: Arc<LedgerPool>,
    gpus: MemberGpus,
    addresses: Addresses,
    /// How many comparisons have been made in it or queued, and what it is being used by.
    state: Mutex<(u64, Use)>,
}

fn unless_short(reserved: Result<()>) -> Result<()> {
    reserved.or_else(|error| {
        if error.is_retryable() {
            Ok(())
        } else {
            Err(error)
        }
    })
}

impl LedgerPool {
    pub fn new(runtime: Arc<Runtime>) -> Arc<Self> {
        Arc::new(Self {
            view: Arc::default(),
            slabs: Mutex::new(LockRank::Pool, Slabs::default()),
            returned: Mutex::new(LockRank::Pool, HashMap::default()),
            runtime,
        })
    }

    /// Zeroed memory. `gpu` is in use anyway.
    fn new_slab(
        &self,
        scope: &ContextScope,
        (location, gpu): (Location, usize),
        bytes: usize,
    ) -> Result<Arc<Allocation>> {
        let slab = Allocation::new(&self.runtime, scope, (location, gpu), bytes)?;
        if let Location::Gpu(_) = location {
            let (device, timeout) = (self.runtime.device(gpu)?, self.runtime.timeout);
            let purpose = StreamPurpose {
                key: slab.id,
                priority: Priority::Urgent,
                role: Role::Local,
                slow_streams: 0,
            };
            let queue = device.shared_queue(scope, purpose)?;
            queue.fill(scope, slab.address, bytes, [0; 4])?;
            let fence = queue.last_fence(scope, [&queue], &[], SlowStreams::default());
            match &fence {
                Ok(fence) => slab.uses.add(scope, slab.footprint(), Access::Write, fence),
                Err(_) => _ = slab.note_work_on(scope, device, queue.stream().handle, &[]),
            }
            fence?.wait(scope, "zeroing the memory of checksums", timeout)?;
        }
        Ok(Arc::new(slab))
    }

    /// Makes a slab, unless the location's latest has `bytes` left.
    fn make_room(
        &self,
        scope: &ContextScope,
        (location, gpu): (Location, usize),
        bytes: usize,
    ) -> Result<()> {
        let (left, latest) = self.slabs.lock().left.entry(location).or_default().clone();
        if left.end - left.start < bytes as u64 {
            let size = (2 * latest).clamp(SMALLEST_SLAB, LARGEST_SLAB);
            let size = size.max((2 * bytes).next_power_of_two());
            let make = || self.new_slab(scope, (location, gpu), size);
            let slab = self.runtime.as_setup(make)?;
            let mut slabs = self.slabs.lock();
            slabs.left.insert(location, (slab.footprint().bounds, size));
            slabs.all.push(slab);
        }
        Ok(())
    }

    /// The address of zeroed memory that lasts as long as the pool.
    pub(super) fn cut(
        &self,
        scope: &ContextScope,
        place: (Location, usize),
        bytes: usize,
    ) -> Result<u64> {
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        loop {
            self.make_room(scope, place, bytes)?;
            let mut slabs = self.slabs.lock();
            let (left, _) = slabs.left.entry(place.0).or_default();
            // Another thread may have taken the room.
            if left.end - left.start >= bytes as u64 {
                left.start += bytes as u64;
                return Ok(left.start - bytes as u64);
            }
        }
    }

    /// Pins the first slab `on_host`, unless there is one. It gives the alarm, and where that is.
    pub fn start(
        &self,
        scope: &ContextScope,
        on_host: (Location, usize),
    ) -> Result<(u64, (Location, usize))> {
        if let Some(alarm) = self.slabs.lock().alarm {
            return Ok(alarm);
        }
        let made = self.cut(scope, on_host, size_of::<u64>())?;
        let alarm = *self.slabs.lock().alarm.get_or_insert((made, on_host));
        // SAFETY: the alarm and the ledgers are cut from host slabs, which are dropped only after the view is detached.
        unsafe { self.view.attach(alarm.0) };
        Ok(alarm)
    }

    #[cold]
    fn new_ledger(&self, scope: &ContextScope, gpus: &MemberGpus) -> Result<Addresses> {
        let any_gpu = gpus
            .iter()
            .flatten()
            .next()
            .expect("some member has a GPU here");
        let ((alarm, host), members) = (
            self.start(scope, (Location::Host(None), *any_gpu))?,
            gpus.len(),
        );
        let on_host = self.cut(scope, host, row_offset(members, members))?;
        let of_member = |gpu: usize| {
            let device = self.runtime.device(gpu)?;
            Ok::<_, Error>(MemberAddresses {
                tallies: self.cut(scope, (Location::Gpu(gpu), gpu), tallies_bytes(members))?,
                ledger: device.address_of_ours(scope, on_host)?,
                alarm: device.address_of_ours(scope, alarm)?,
            })
        };
        Ok(Addresses {
            on_host,
            of_members: gpus
                .iter()
                .map(|gpu| gpu.map(of_member).transpose())
                .collect::<Result<_>>()?,
        })
    }

    /// The oldest that has been given back, if its work is over. Otherwise that one goes last, in case its work hangs.
    fn reuse(&self, scope: &ContextScope, gpus: &MemberGpus) -> Option<Addresses> {
        let mut all = self.returned.lock();
        let returned = all.get_mut(gpus)?;
        let is_over = returned
            .front()?
            .fence
            .as_ref()
            .is_none_or(Fence::is_known_to_have_passed);
        if !is_over && returned.len() < FEW_LEDGERS {
            return None;
        }
        let oldest = returned.pop_front()?;
        drop(all);
        if (oldest.fence.as_ref())
            .is_some_and(|fence| !fence.has_passed(scope, Wait::Never).unwrap_or(false))
        {
            self.give_back(gpus, oldest);
            return None;
        }
        // A difference, or a verdict that is missing, must stay there for all who ask.
        let word = |word| self.view.word_of(oldest.addresses.on_host, word);
        (word(LedgerWord::Comparisons) >= oldest.comparisons && word(LedgerWord::LastBad) == 0)
            .then_some(oldest.addresses)
    }

    fn give_back(&self, gpus: &MemberGpus, ledger: Returned) {
        let mut all = self.returned.lock();
        all.entry(gpus.clone()).or_default().push_back(ledger);
    }

    /// It blocks only if a slab must be made.
    pub fn lend(self: &Arc<Self>, scope: &ContextScope, gpus: MemberGpus) -> Result<Ledger> {
        let addresses = match self.reuse(scope, &gpus) {
            Some(addresses) => addresses,
            None => self.new_ledger(scope, &gpus)?,
        };
        let comparisons = self
            .view
            .word_of(addresses.on_host, LedgerWord::Comparisons);
        Ok(Ledger {
            pool: self.clone(),
            gpus,
            addresses,
            state: Mutex::new(LockRank::Uses, (comparisons, Use::Idle)),
        })
    }

    /// Makes the slabs that so many `jobs` at once among `gpus` will need, so that they do not block. Where memory is short, one ledger will do.
    pub fn reserve(
        self: &Arc<Self>,
        scope: &ContextScope,
        gpus: MemberGpus,
        jobs: usize,
    ) -> Result<()> {
        let (members, first) = (gpus.len(), self.lend(scope, gpus)?);
        let host = self.slabs.lock().alarm.map(|(_, host)| host);
        let on_host = host.map(|host| (host, row_offset(members, members)));
        let on_gpus = (first.gpus.iter().flatten())
            .map(|&gpu| ((Location::Gpu(gpu), gpu), tallies_bytes(members)));
        for (place, bytes) in on_host.into_iter().chain(on_gpus) {
            let room = jobs.clamp(RESERVED_LEDGERS, MOST_RESERVED_LEDGERS)
                * bytes.next_multiple_of(ALIGNMENT);
            unless_short(self.make_room(scope, place, room))?;
        }
        Ok(())
    }

    /// The same for the watch lists of a rank on `gpu`, whose captures must not block behind another rank's kernel.
    pub fn reserve_pages(&self, scope: &ContextScope, gpu: usize) -> Result<()> {
        let started = self.start(scope, (Location::Host(None), gpu));
        unless_short(
            started.and_then(|(_, host)| {
                self.make_room(scope, host, RESERVED_PAGES * watch_page::BYTES)
            }),
        )
    }

    /// Keeps the slabs from being freed before `fence` has passed.
    pub fn guard_until(&self, fence: &Fence) {
        for slab in &self.slabs.lock().all {
            slab.uses
                .add_unordered(slab.footprint(), Access::Write, fence);
        }
    }
}

impl Drop for LedgerPool {
    fn drop(&mut self) {
        self.view.detach();
        let returned = std::mem::take(self.returned.get_mut());
        let fences = returned
            .values()
            .flatten()
            .filter_map(|ledger| ledger.fence.as_ref());
        fences
            .filter(|fence| !fence.is_known_to_have_passed())
            .for_each(|fence| self.guard_until(fence));
    }
}

impl Ledger {
    pub fn members(&self) -> usize {
        self.gpus.len()
    }

    pub fn gpu_of(&self, member: usize) -> Option<usize> {
        self.gpus[member]
    }

    /// `None` for a member that has no GPU here.
    pub fn addresses_of(&self, member: usize) -> Option<MemberAddresses> {
        self.addresses.of_members[member]
    }

    fn on_host(&self) -> LedgerOnHost {
        LedgerOnHost {
            view: self.pool.view.clone(),
            address: self.addresses.on_host,
            members: self.members(),
        }
    }

    /// For once the member has published it.
    pub fn row(&self, member: usize) -> Vec<u64> {
        self.on_host().row(member)
    }

    /// For the CPU, before any comparison is queued.
    pub fn publish(&self, member: usize, row: &[u64]) {
        self.on_host().publish(member, row);
    }

    /// To be called before work that uses it is queued, or captured.
    pub fn begin(&self) {
        self.state.lock().1 = Use::Unfinished;
    }

    /// Whether a comparison that it has counted may never have been made, or has left no verdict.
    pub fn has_lost_count(&self) -> bool {
        match &*self.state.lock() {
            (_, Use::Unfinished) => true,
            (count, Use::Until(fence)) if fence.is_known_to_have_passed() => {
                (self.pool.view).word_of(self.addresses.on_host, LedgerWord::Comparisons) < *count
            }
            _ => false,
        }
    }

    /// The one that the work now being queued will make.
    pub fn next_comparison(&self, blame: &Blame) -> Arc<Comparisons> {
        let mut state = self.state.lock();
        state.0 += 1;
        Comparisons::new(self.on_host(), state.0, false, blame)
    }

    /// To be called once all of that work is queued. A recording has no fence until it is launched.
    pub fn finish(&self, fence: Option<&Fence>) {
        self.state.lock().1 = fence.cloned().map_or(Use::Idle, Use::Until);
    }

    /// The same for work that is in a caller's graph. It gives the comparisons of that graph's launches.
    pub fn finish_capture(&self, blame: &Blame) -> Arc<Comparisons> {
        let mut state = self.state.lock();
        let launches = Comparisons::new(self.on_host(), state.0 + 1, true, blame);
        state.1 = Use::Captured(launches.clone());
        launches
    }

    /// After a failure halfway.
    pub fn guard_until(&self, fence: &Fence) {
        self.pool.guard_until(fence);
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        let fence = match std::mem::take(&mut self.state.get_mut().1) {
            Use::Unfinished => return,
            Use::Idle => None,
            Use::Until(fence) => Some(fence),
            Use::Captured(launches) => {
                launches.end();
                None
            }
        };
        let ledger = Returned {
            addresses: std::mem::take(&mut self.addresses),
            fence,
            comparisons: self.state.get_mut().0,
        };
        self.pool.give_back(&self.gpus, ledger);
    }
}
