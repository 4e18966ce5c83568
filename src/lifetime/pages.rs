//! The memory of [watch lists](super::watch_list) and of graphs' counts, which is cut from the [ledgers'](super::ledgers) slabs.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::ledgers::LedgerPool;
use super::uses::Fences;
use crate::device::{Fence, Launches};
use crate::driver::rank_program::watch_page;
use crate::driver::{ContextScope, Wait};
use crate::error::Result;
use crate::plan::path::Location;

/// Host memory that GPUs can reach, for a part of a [watch list](super::watch_list) or for a graph's count of failures. It has
/// the layout of a [`watch_page`], and its slots begin as zeros.
pub(super) struct Page {
    pool: Arc<LedgerPool>,
    pub address: u64,
}

impl Page {
    pub fn set_slot(&self, slot: u64, value: u64) {
        (self.pool.view).store(Some(watch_page::slot(self.address, slot)), value);
    }

    /// Points a slot at the word that GPUs see at `address`. The bounds go first, since a launch may be reading.
    pub fn watch(&self, slot: u64, address: u64, failing: &RangeInclusive<u64>) {
        let [least, greatest] = watch_page::bounds(self.address, slot);
        self.pool.view.store(Some(least), *failing.start());
        self.pool.view.store(Some(greatest), *failing.end());
        self.set_slot(slot, address);
    }
}

/// No kernel uses it any more.
impl Drop for Page {
    fn drop(&mut self) {
        (0..watch_page::WATCHED.end).for_each(|slot| self.set_slot(slot, 0));
        self.pool.slabs.lock().spare_pages.push(self.address);
    }
}

/// A word in a GPU's memory, which streams set to one new value after another.
pub(super) struct GpuWord {
    pool: Arc<LedgerPool>,
    gpu: usize,
    pub address: u64,
    latest: u32,
    /// The end of all its writes. `None` after one that may or may not have been queued.
    written: Option<Fences>,
}

impl GpuWord {
    /// Gives a value that these `launches` find in it from now on, and that the earlier ones do not.
    pub fn set_anew(&mut self, scope: &ContextScope, launches: &Launches) -> Result<u64> {
        self.latest = self.latest.wrapping_add(1).max(1);
        let (value, earlier) = (self.latest.to_le_bytes(), self.written.take());
        let fence = launches.queue_between(scope, |queue| {
            (earlier.iter().flatten()).try_for_each(|fence| queue.wait_for(scope, fence))?;
            queue.fill(scope, self.address, value.len(), value)
        })?;
        self.written = earlier.map(|_| [fence].into_iter().collect());
        Ok(self.latest.into())
    }
}

/// The launches that its writes wait for are over.
impl Drop for GpuWord {
    fn drop(&mut self) {
        let runtime = &self.pool.runtime;
        let wait = Wait::For(runtime.timeout);
        let is_over = |fence: &Fence| fence.has_passed(&runtime.scope(), wait).unwrap_or(false);
        if (self.written.as_ref()).is_some_and(|fences| fences.iter().all(is_over)) {
            let spares = &mut self.pool.slabs.lock().spare_words;
            (spares.entry(self.gpu).or_default()).push((self.address, self.latest));
        }
    }
}

impl LedgerPool {
    /// It blocks only if a slab must be made.
    pub(super) fn lend_page(self: &Arc<Self>, scope: &ContextScope, gpu: usize) -> Result<Page> {
        let spare = self.slabs.lock().spare_pages.pop();
        let address = match spare {
            Some(address) => address,
            None => {
                let (_, host) = self.start(scope, (Location::Host(None), gpu))?;
                self.cut(scope, host, watch_page::BYTES)?
            }
        };
        Ok(Page {
            pool: self.clone(),
            address,
        })
    }

    /// It blocks only if a slab must be made.
    pub(super) fn lend_word(self: &Arc<Self>, scope: &ContextScope, gpu: usize) -> Result<GpuWord> {
        let spare = self.slabs.lock().spare_words.entry(gpu).or_default().pop();
        let (address, latest) = match spare {
            Some(spare) => spare,
            None => (
                self.cut(scope, (Location::Gpu(gpu), gpu), size_of::<u64>())?,
                0,
            ),
        };
        Ok(GpuWord {
            pool: self.clone(),
            gpu,
            address,
            latest,
            written: Some(Fences::new()),
        })
    }
}
