//! The graphs that one instance has added calls to: their launches, and what they keep alive.

use std::sync::{Arc, OnceLock, Weak, mpsc};

use super::captured_calls::CapturedCalls;
use crate::device::{Device, spawn};
use crate::driver::{Capture, ContextScope, StreamHandle};
use crate::error::Result;
use crate::sync::{LockRank, Mutex};

/// A capture's id, and one of its streams with that stream's GPU.
pub(super) type Branch = (u64, usize, StreamHandle);

struct Entry {
    branch: Branch,
    calls: Weak<CapturedCalls>,
    /// The same for all of one [family](super::launch_review).
    family: Branch,
}

pub(super) struct Graphs {
    /// Of callers' graphs, in the order of their captures.
    entries: Mutex<Vec<Entry>>,
    /// A long lock, for one review at a time.
    pub reviewing: parking_lot::Mutex<()>,
    /// To the thread that drops what a graph has let go of. The driver's own thread may not, since
    /// dropping calls the driver.
    released: OnceLock<mpsc::Sender<Box<dyn Send>>>,
}

fn names_of_families(entries: &[Entry], graphs: &[Arc<CapturedCalls>]) -> Vec<Branch> {
    let mut names = Vec::new();
    for entry in entries {
        if !names.contains(&entry.family)
            && (graphs.iter()).any(|calls| Arc::as_ptr(calls) == entry.calls.as_ptr())
        {
            names.push(entry.family);
        }
    }
    names
}

impl Graphs {
    pub fn new() -> Self {
        Self {
            entries: Mutex::new(LockRank::Leaf, Vec::new()),
            reviewing: parking_lot::Mutex::new(()),
            released: OnceLock::new(),
        }
    }

    pub fn add(&self, branch: Branch, calls: &Arc<CapturedCalls>) {
        let mut entries = self.entries.lock();
        entries.retain(|entry| entry.calls.strong_count() > 0);
        entries.push(Entry {
            branch,
            calls: Arc::downgrade(calls),
            family: branch,
        });
    }

    pub fn of_branch(&self, branch: Branch) -> Option<Arc<CapturedCalls>> {
        let entries = self.entries.lock();
        entries
            .iter()
            .rfind(|entry| entry.branch == branch)?
            .calls
            .upgrade()
    }

    /// Of those graphs that still exist.
    pub fn all(&self) -> Vec<Arc<CapturedCalls>> {
        let entries = self.entries.lock();
        Vec::from_iter(entries.iter().filter_map(|entry| entry.calls.upgrade()))
    }

    /// Makes one family of theirs.
    pub fn unite(&self, graphs: &[Arc<CapturedCalls>]) {
        let mut entries = self.entries.lock();
        let families = names_of_families(&entries, graphs);
        for entry in (entries.iter_mut()).filter(|entry| families.contains(&entry.family)) {
            entry.family = families[0];
        }
    }

    pub fn families_of(&self, graphs: &[Arc<CapturedCalls>]) -> Vec<Vec<Arc<CapturedCalls>>> {
        let entries = self.entries.lock();
        let members = |family| {
            let theirs = entries.iter().filter(|entry| entry.family == family);
            Vec::from_iter(theirs.filter_map(|entry| entry.calls.upgrade()))
        };
        Vec::from_iter(names_of_families(&entries, graphs).into_iter().map(members))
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
