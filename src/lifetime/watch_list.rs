//! The failure words that a rank's captured call reads in each launch, before it sends anything.
//!
//! Nobody can refuse a launch, and other processes cannot be told later that its input was wrong. So the kernel itself looks whether the work
//! before it has failed, and then gives up, which its peers see. The host goes on changing the list for as long as the graph lasts.

use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::ledgers::LedgerPool;
use crate::device::{Carrier, Device, FailureWord};
use crate::driver::ContextScope;
use crate::driver::rank_program::watch_page;
use crate::error::Result;

/// A page's address on the host, and a slot's number in that page.
type Slot = (u64, u64);
type Key = (u64, RangeInclusive<u64>);

fn key_of(word: &FailureWord) -> Key {
    (word.address, word.failing.clone())
}

/// Its graph keeps it alive. A word never moves to another slot, since a launch may be reading the list.
pub(super) struct WatchList {
    /// The kernels that read it. They know of their own failure.
    pub rank: Carrier,
    pub device: Arc<Device>,
    /// Where they see the first page.
    pub address: u64,
    pool: Arc<LedgerPool>,
    pages: Vec<u64>,
    free: Vec<Slot>,
    watched: HashMap<Key, (Slot, FailureWord)>,
    is_bad: bool,
}

impl WatchList {
    pub fn new(
        scope: &ContextScope,
        pool: &Arc<LedgerPool>,
        (rank, device): (&Carrier, &Arc<Device>),
    ) -> Result<Self> {
        let mut list = Self {
            rank: rank.clone(),
            device: device.clone(),
            address: 0,
            pool: pool.clone(),
            pages: Vec::new(),
            free: Vec::new(),
            watched: HashMap::default(),
            is_bad: false,
        };
        list.address = list.add_page(scope)?;
        Ok(list)
    }

    fn store(&self, (page, slot): Slot, value: u64) {
        (self.pool.view).store(Some(watch_page::slot(page, slot)), value);
    }

    /// Gives the GPU's address for it.
    fn add_page(&mut self, scope: &ContextScope) -> Result<u64> {
        let page = self.pool.lend_page(scope, self.device.gpu)?;
        let address = (self.device.address_of_ours(scope, page))
            .inspect_err(|_| self.pool.give_back_page(page))?;
        if let Some(&last) = self.pages.last() {
            self.store((last, watch_page::NEXT_PAGE), address);
        }
        self.pages.push(page);
        (self.free).extend(watch_page::WATCHED.rev().map(|slot| (page, slot)));
        Ok(address)
    }

    pub fn has_room_for(&self, words: usize) -> bool {
        self.free.len() >= words
    }

    pub fn is_bad(&self) -> bool {
        self.is_bad
    }

    /// While it is bad, every launch gives up.
    pub fn set_bad(&mut self, is_bad: bool) {
        self.is_bad = is_bad;
        self.store((self.pages[0], watch_page::IS_BAD), is_bad.into());
    }

    fn is_own(&self, word: &FailureWord) -> bool {
        (word.rank.as_ref())
            .is_some_and(|(status, _)| self.rank.is_same(&Carrier::Kernels(status.clone())))
    }

    /// Whether other kernels that it watches have failed, which may have been after their writes had succeeded.
    pub fn has_a_failed_rank(&self) -> bool {
        let mut ranks = self
            .watched
            .values()
            .filter_map(|(_, word)| word.rank.as_ref());
        ranks.any(|(status, _)| status.failure().is_some())
    }

    pub fn add(&mut self, scope: &ContextScope, words: &[FailureWord]) -> Result<()> {
        for word in words {
            if self.is_own(word) || self.watched.contains_key(&key_of(word)) {
                continue;
            }
            let address = self.device.address_of_ours(scope, word.address)?;
            if self.free.is_empty() {
                self.add_page(scope)?;
            }
            let slot = self.free.pop().expect("a page has slots");
            let bounds = watch_page::bounds(slot.0, slot.1);
            (self.pool.view).store(Some(bounds[0]), *word.failing.start());
            (self.pool.view).store(Some(bounds[1]), *word.failing.end());
            self.store(slot, address);
            self.watched.insert(key_of(word), (slot, word.clone()));
        }
        Ok(())
    }

    /// Takes out and gives all words but these. A launch may still be reading them.
    pub fn keep_only(&mut self, words: &[FailureWord]) -> Vec<FailureWord> {
        let kept = HashSet::from_iter(words.iter().map(key_of));
        let taken = Vec::from_iter(self.watched.extract_if(|key, _| !kept.contains(key)));
        let free = |(_, (slot, word))| {
            self.store(slot, 0);
            self.free.push(slot);
            word
        };
        taken.into_iter().map(free).collect()
    }
}

impl Drop for WatchList {
    fn drop(&mut self) {
        (self.pages.iter()).for_each(|&page| self.pool.give_back_page(page));
    }
}
