//! Keeps the [watch lists](super::watch_list) of a [family](super::launch_review) up to date.
//!
//! A list has the words of all that could yet make a launch in its family bad. Once the host has learned of a failure, the marks take that
//! word's place: the list is *bad* for as long as its graph is [exposed](exposed_graphs) to half-written bytes.
//! It is *closed* for as long as its graph is [reserved](reserved_graphs), which spares the launches that came before.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::captured_calls::{CapturedCalls, CapturedUse};
use super::launch_review::{exposed_graphs, reserved_graphs};
use super::ledgers::LedgerPool;
use super::runtime::Runtime;
use super::uses::Access;
use super::watch_list::WatchList;
use crate::device::{Carrier, Carriers, Device, FailureWord, Fence};
use crate::driver::ContextScope;
use crate::error::Result;

impl Runtime {
    /// Whether any graph has ever had one.
    #[inline]
    pub fn has_watch_lists(&self) -> bool {
        self.graphs.has_watch_lists.load(Ordering::Acquire)
    }

    /// Where the `rank`'s next call among these `calls` finds its list. It has none if its graph so far has neither memory of ours nor a checked copy.
    pub fn watch_list_for(
        &self,
        scope: &ContextScope,
        (calls, uses): (&Arc<CapturedCalls>, &[CapturedUse]),
        pool: &Arc<LedgerPool>,
        rank: (&Carrier, &Arc<Device>),
    ) -> Result<Option<u64>> {
        let is_followed = uses.iter().any(|used| used.access == Access::Read)
            || (self.graphs.of_capture(calls.capture).iter())
                .any(|calls| calls.has_comparisons() || calls.launches.has_events());
        if !is_followed {
            return Ok(None);
        }
        let lists = calls.watch_lists.lock();
        if let Some(known) = lists.iter().find(|list| list.rank.is_same(rank.0)) {
            return Ok(Some(known.address));
        }
        drop(lists);
        let list = WatchList::new(scope, pool, rank)?;
        let address = list.address;
        calls.watch_lists.lock().push(list);
        self.graphs.has_watch_lists.store(true, Ordering::Release);
        self.update_watch_lists(std::slice::from_ref(calls), None);
        Ok(Some(address))
    }

    /// For after anything that changes what these graphs' families read, or what could make that wrong. The change may be a
    /// `supplier`, which is an unconfirmed write that has been [added](CapturedCalls::add_supplier).
    pub fn update_watch_lists(&self, graphs: &[Arc<CapturedCalls>], supplier: Option<&Fence>) {
        if graphs.is_empty() || !self.has_watch_lists() {
            return;
        }
        let mut carriers = Carriers::new();
        supplier.inspect(|fence| fence.pass_on_carriers(&mut carriers));
        let words = words_of(&carriers);
        let scope = self.scope();
        let unwatched = Vec::from_iter(carriers.iter().filter_map(|carrier| match carrier {
            Carrier::Reservation(reservation) if !reservation.is_watched => Some(reservation),
            _ => None,
        }));
        // No kernel can see that a graph without a list was launched too early. So the host finds out, and the supplier then has its failure.
        if !unwatched.is_empty() && has_a_list(&self.graphs.families_of(graphs).concat()) {
            unwatched
                .iter()
                .for_each(|reservation| reservation.wait_to_know(&scope));
        }
        let guard = self.lock_reviews();
        for family in self.graphs.families_of(graphs) {
            if guard.is_err() {
                for_each_list(&family, |_, list| list.set_bad(true));
                continue;
            }
            let mut is_up_to_date = supplier.is_some_and(|fence| fence.failure().is_none());
            for_each_list(&family, |_, list| {
                // Words that are settled are taken out only to make room.
                is_up_to_date &= !list.is_bad()
                    && list.has_room_for(words.len())
                    && list.add(&scope, &words).is_ok();
            });
            if !is_up_to_date {
                self.rewrite_watch_lists(&scope, &family);
            }
        }
    }

    /// For after a reservation has ended.
    pub(super) fn reopen_watch_lists(&self) {
        // A capture on another thread may be closing a list for it.
        drop(self.lock_reviews());
        let mut graphs = self.graphs.all();
        graphs.retain(|calls| calls.watch_lists.lock().iter().any(WatchList::is_closed));
        self.update_watch_lists(&graphs, None);
    }

    /// To be called under the lock of reviews.
    pub(super) fn rewrite_watch_lists(&self, scope: &ContextScope, family: &[Arc<CapturedCalls>]) {
        if !has_a_list(family) {
            return;
        }
        let mut carriers = Carriers::new();
        family
            .iter()
            .for_each(|calls| calls.pass_on_carriers(&mut carriers));
        let mut words = words_of(&carriers);
        let later_give_ups = family.iter().flat_map(|calls| calls.later_give_ups());
        words.extend(later_give_ups.filter_map(|count| count.word()));
        let is_in_doubt = family
            .iter()
            .any(|calls| calls.may_have_half_written_bytes());
        let exposed = if is_in_doubt {
            exposed_graphs(family)
        } else {
            Vec::new()
        };
        let reserved = reserved_graphs(family);
        for_each_list(family, |calls, list| {
            // A graph's first call gets its events after its list, and the list is then rewritten.
            let is_reserved = reserved.contains(&calls.capture) && calls.launches.has_events();
            // A bad list keeps its words. Otherwise a launch could come too early for the one and too late for the other.
            if is_reserved && list.close(scope, &calls.launches).is_err()
                || exposed.contains(&calls.capture)
                || list.add(scope, &words).is_err()
            {
                return list.set_bad(true);
            } else if !is_reserved {
                list.open();
            }
            let taken = list.keep_only(&words);
            list.set_bad(false);
            self.drop_after_launches(scope, calls, list.device.gpu, taken);
        });
    }

    fn drop_after_launches(
        &self,
        scope: &ContextScope,
        calls: &CapturedCalls,
        gpu: usize,
        mut words: Vec<FailureWord>,
    ) {
        words.retain(|word| word.count.is_some());
        if !words.is_empty() {
            match calls.launches.fence(scope) {
                Ok(fence) => self.drop_after(gpu, Box::new(words), fence.into_iter().collect()),
                Err(_) => std::mem::forget(words),
            }
        }
    }
}

pub(super) fn has_a_list(family: &[Arc<CapturedCalls>]) -> bool {
    (family.iter()).any(|calls| !calls.watch_lists.lock().is_empty())
}

fn words_of(carriers: &Carriers) -> Vec<FailureWord> {
    carriers.iter().flat_map(Carrier::failure_words).collect()
}

fn for_each_list(
    family: &[Arc<CapturedCalls>],
    mut visit: impl FnMut(&CapturedCalls, &mut WatchList),
) {
    for calls in family {
        calls
            .watch_lists
            .lock()
            .iter_mut()
            .for_each(|list| visit(calls, list));
    }
}
