//! The failure words that a rank's captured call reads in each launch, before it sends anything.
//!
//! Nobody can refuse a launch, and other processes cannot be told later that its input was wrong. So the kernel itself looks whether the work
//! before it has failed, and then gives up, which its peers see. The host goes on changing the list for as long as the graph lasts.

use std::ops::RangeInclusive;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::ledgers::LedgerPool;
use super::pages::{GpuWord, Page};
use crate::device::{Carrier, Device, FailureWord, Launches};
use crate::driver::ContextScope;
use crate::driver::rank_program::watch_page;
use crate::error::Result;

/// A page's index, and a slot's number in that page.
type Slot = (usize, u64);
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
    pages: Vec<Page>,
    free: Vec<Slot>,
    watched: HashMap<Key, (Slot, FailureWord)>,
    is_bad: bool,
    is_closed: bool,
    /// What the GPU sets when the list is closed. Its slot is never used for another word, whose bounds a running launch might apply to this one.
    closing: Option<(Slot, GpuWord)>,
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
            is_closed: false,
            closing: None,
        };
        list.address = list.add_page(scope)?;
        Ok(list)
    }

    /// Gives the GPU's address for it.
    fn add_page(&mut self, scope: &ContextScope) -> Result<u64> {
        let page = self.pool.lend_page(scope, self.device.gpu)?;
        let address = self.device.address_of_ours(scope, page.address)?;
        (self.pages.last()).inspect(|last| last.set_slot(watch_page::NEXT_PAGE, address));
        (self.free).extend(
            watch_page::WATCHED
                .rev()
                .map(|slot| (self.pages.len(), slot)),
        );
        self.pages.push(page);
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
        self.pages[0].set_slot(watch_page::IS_BAD, is_bad.into());
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Makes the graph's later `launches` give up, and not those that are queued already.
    pub fn close(&mut self, scope: &ContextScope, launches: &Launches) -> Result<()> {
        if self.closing.is_none() {
            let word = self.pool.lend_word(scope, self.device.gpu)?;
            self.closing = Some((self.take_slot(scope)?, word));
        }
        if let Some(((page, slot), word)) = self.closing.as_mut().filter(|_| !self.is_closed) {
            let value = word.set_anew(scope, launches)?;
            self.pages[*page].watch(*slot, word.address, &(value..=value));
        }
        self.is_closed = true;
        Ok(())
    }

    pub fn open(&mut self) {
        if let Some(((page, slot), _)) = self.closing {
            self.pages[page].set_slot(slot, 0);
        }
        self.is_closed = false;
    }

    fn take_slot(&mut self, scope: &ContextScope) -> Result<Slot> {
        if self.free.is_empty() {
            self.add_page(scope)?;
        }
        Ok(self.free.pop().expect("a page has slots"))
    }

    fn is_own(&self, word: &FailureWord) -> bool {
        (self.rank.failure_counts().iter()).any(|own| own.address() == word.address)
    }

    /// A count also grows for failures that come after the write for which it is watched has succeeded.
    pub fn has_a_grown_count(&self) -> bool {
        let mut counts = self
            .watched
            .values()
            .filter_map(|(_, word)| word.count.as_ref());
        counts.any(|(count, _)| count.has_grown())
    }

    pub fn add(&mut self, scope: &ContextScope, words: &[FailureWord]) -> Result<()> {
        for word in words {
            if self.is_own(word) || self.watched.contains_key(&key_of(word)) {
                continue;
            }
            let address = self.device.address_of_ours(scope, word.address)?;
            let slot = self.take_slot(scope)?;
            self.pages[slot.0].watch(slot.1, address, &word.failing);
            self.pages[0].set_slot(watch_page::LOOKS_AGAIN, 1);
            self.watched.insert(key_of(word), (slot, word.clone()));
        }
        Ok(())
    }

    /// Takes out and gives all words but these. A launch may still be reading them.
    pub fn keep_only(&mut self, words: &[FailureWord]) -> Vec<FailureWord> {
        let kept = HashSet::from_iter(words.iter().map(key_of));
        let taken = Vec::from_iter(self.watched.extract_if(|key, _| !kept.contains(key)));
        self.pages[0].set_slot(watch_page::LOOKS_AGAIN, (!self.watched.is_empty()).into());
        let free = |(_, (slot, word)): (_, (Slot, _))| {
            self.pages[slot.0].set_slot(slot.1, 0);
            self.free.push(slot);
            word
        };
        taken.into_iter().map(free).collect()
    }
}
