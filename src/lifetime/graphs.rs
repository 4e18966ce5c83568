//! The graphs that one instance has added calls to: their launches, and what they keep alive.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak, mpsc};

use super::captured_calls::CapturedCalls;
use crate::device::{Device, spawn};
use crate::driver::{Capture, ContextScope, StreamHandle};
use crate::error::Result;
use crate::sync::{LockRank, Mutex};

/// A capture's id, and one of its streams with that stream's GPU.
pub(super) type Branch = (u64, usize, StreamHandle);

pub(super) struct Graphs {
    /// Of callers' graphs, in the order of their captures.
    entries: Mutex<Vec<(Branch, Weak<CapturedCalls>)>>,
    /// A long lock, for one review at a time. No families are united during a review, and no other thread changes a watch list.
    pub reviewing: parking_lot::Mutex<()>,
    pub has_watch_lists: AtomicBool,
    /// To the thread that drops what a graph has let go of. The driver's own thread may not, since
    /// dropping calls the driver.
    released: OnceLock<mpsc::Sender<Box<dyn Send>>>,
}

fn family_of(calls: &Arc<CapturedCalls>) -> u64 {
    calls.family.load(Ordering::Relaxed)
}

impl Graphs {
    pub fn new() -> Self {
        Self {
            entries: Mutex::new(LockRank::Leaf, Vec::new()),
            reviewing: parking_lot::Mutex::new(()),
            has_watch_lists: AtomicBool::new(false),
            released: OnceLock::new(),
        }
    }

    pub fn add(&self, branch: Branch, calls: &Arc<CapturedCalls>) {
        let mut entries = self.entries.lock();
        entries.retain(|(_, calls)| calls.strong_count() > 0);
        entries.push((branch, Arc::downgrade(calls)));
    }

    pub fn of_branch(&self, branch: Branch) -> Option<Arc<CapturedCalls>> {
        let entries = self.entries.lock();
        entries.iter().rfind(|entry| entry.0 == branch)?.1.upgrade()
    }

    /// Of those graphs that still exist.
    pub fn all(&self) -> Vec<Arc<CapturedCalls>> {
        let entries = self.entries.lock();
        Vec::from_iter(entries.iter().filter_map(|(_, calls)| calls.upgrade()))
    }

    /// Of all of one graph's streams.
    pub fn of_capture(&self, capture: u64) -> Vec<Arc<CapturedCalls>> {
        let entries = self.entries.lock();
        let own = entries.iter().filter(|(branch, _)| branch.0 == capture);
        Vec::from_iter(own.filter_map(|(_, calls)| calls.upgrade()))
    }

    /// Makes one family of these graphs' families and of the first graph's other streams, and gives its members, and whether those were several families.
    pub fn unite(&self, graphs: &[Arc<CapturedCalls>]) -> (Vec<Arc<CapturedCalls>>, bool) {
        let all = self.all();
        let siblings = all
            .iter()
            .filter(|calls| calls.capture == graphs[0].capture);
        let _guard = self.entries.lock();
        let families = BTreeSet::from_iter(siblings.chain(graphs).map(family_of));
        let name = family_of(&graphs[0]);
        let members = Vec::from_iter(
            all.iter()
                .filter(|calls| families.contains(&family_of(calls)))
                .cloned(),
        );
        members
            .iter()
            .for_each(|calls| calls.family.store(name, Ordering::Relaxed));
        (members, families.len() > 1)
    }

    pub fn families_of(&self, graphs: &[Arc<CapturedCalls>]) -> Vec<Vec<Arc<CapturedCalls>>> {
        let all = self.all();
        let _guard = self.entries.lock();
        let members = |family| {
            Vec::from_iter(
                all.iter()
                    .filter(|calls| family_of(calls) == family)
                    .cloned(),
            )
        };
        let families = BTreeSet::from_iter(graphs.iter().map(family_of));
        families.into_iter().map(members).collect()
    }

    /// Drops `kept` once the capture's graph is gone and its launches are over.
    pub fn keep(
        &self,
        scope: &ContextScope,
        device: &Device,
        capture: Capture,
        kept: impl Send + 'static,
    ) -> Result<()> {
        let sender = match self.released.get() {
            Some(sender) => sender.clone(),
            None => {
                let (sender, receiver) = mpsc::channel();
                spawn(&device.driver, move || while receiver.recv().is_ok() {})?;
                self.released.get_or_init(|| sender).clone()
            }
        };
        let release = Box::new(move || _ = sender.send(Box::new(kept)));
        device.call(scope, "keeping memory alive for a graph", |driver| {
            driver.release_with_graph(capture.graph, release)
        })
    }
}
