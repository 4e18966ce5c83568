//! What a graph needs: rings of its own, and memory that lasts as long as the graph does.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::Duration;

use super::allocation::Allocation;
use super::runtime::Runtime;
use super::uses::Access;
use crate::device::{Device, spawn};
use crate::driver::{Capture, ContextScope, StreamHandle};
use crate::error::{Error, Result};
use crate::plan::path::Location;
use crate::sync::{Mutex, Rank};

/// A capture's id, and one of its streams with that stream's GPU.
type Branch = (u64, usize, StreamHandle);

/// The runtime is there for its contexts and kernels.
type Kept = (Vec<GraphUse>, Arc<Runtime>);

/// The driver lets go of what a graph keeps on a thread of its own, soon after the graph is destroyed.
const LONGEST_RELEASE: Duration = Duration::from_millis(200);

/// How many callers' graphs read an allocation, and how many write it.
#[derive(Default)]
pub(super) struct GraphUses {
    reads: AtomicUsize,
    writes: AtomicUsize,
}

impl GraphUses {
    fn count(&self, access: Access) -> &AtomicUsize {
        match access {
            Access::Read => &self.reads,
            Access::Write => &self.writes,
        }
    }

    fn conflict_with(&self, access: Access) -> bool {
        self.writes.load(Ordering::Acquire) > 0
            || (access == Access::Write && self.reads.load(Ordering::Acquire) > 0)
    }
}

/// Keeps an allocation alive for a graph, and counts as one of its [`GraphUses`].
struct GraphUse(Arc<Allocation>, Access);

impl GraphUse {
    fn new(allocation: Arc<Allocation>, access: Access) -> Self {
        allocation
            .graph_uses
            .count(access)
            .fetch_add(1, Ordering::AcqRel);
        Self(allocation, access)
    }
}

impl Drop for GraphUse {
    fn drop(&mut self) {
        self.0
            .graph_uses
            .count(self.1)
            .fetch_sub(1, Ordering::AcqRel);
    }
}

impl Allocation {
    /// Refuses an access by the CPU that a launch of a caller's graph could race with.
    pub fn check_no_graph_conflicts(&self, access: Access) -> Result<()> {
        if !self.graph_uses.conflict_with(access) {
            return Ok(());
        }
        let started = std::time::Instant::now();
        while self.graph_uses.conflict_with(access) {
            if started.elapsed() > LONGEST_RELEASE {
                return Err(Error::invalid(
                    "a graph of yours uses this pinned memory, and could be launched while the slice is in use; destroy the graph and wait for its launches, or use `as_mut_slice_unchecked`",
                ));
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        Ok(())
    }
}

pub(super) struct CallersGraphs {
    /// The rings that they have. Copies that are captured on one stream run one after another, so
    /// they can share.
    rings: Mutex<Vec<(Branch, Location, Weak<Allocation>)>>,
    /// To the thread that drops what a graph has let go of. The driver's own thread may not, since
    /// dropping calls the driver.
    released: OnceLock<mpsc::Sender<Kept>>,
}

impl CallersGraphs {
    pub fn new() -> Self {
        Self {
            rings: Mutex::new(Rank::Leaf, Vec::new()),
            released: OnceLock::new(),
        }
    }
}

/// Hands out the rings of one captured call.
pub(crate) struct GraphRings<'a> {
    runtime: &'a Arc<Runtime>,
    branch: Option<Branch>,
    /// Earlier calls' that this one has not taken.
    spare: Vec<(Location, Arc<Allocation>)>,
    taken: Vec<Arc<Allocation>>,
}

impl<'a> GraphRings<'a> {
    pub fn unshared(runtime: &'a Arc<Runtime>) -> Self {
        Self {
            runtime,
            branch: None,
            spare: Vec::new(),
            taken: Vec::new(),
        }
    }

    /// A ring of at least `bytes`. `gpu` has a context already, to pin memory under.
    pub fn take(
        &mut self,
        scope: &ContextScope,
        location: Location,
        gpu: usize,
        bytes: usize,
    ) -> Result<Arc<Allocation>> {
        let suits =
            |(at, ring): &(Location, Arc<Allocation>)| *at == location && ring.bytes >= bytes;
        let ring = match self.spare.iter().position(suits) {
            Some(index) => self.spare.swap_remove(index).1,
            None => self.make(scope, location, gpu, bytes)?,
        };
        self.taken.push(ring.clone());
        Ok(ring)
    }

    fn make(
        &self,
        scope: &ContextScope,
        location: Location,
        gpu: usize,
        bytes: usize,
    ) -> Result<Arc<Allocation>> {
        let runtime = self.runtime;
        let ring = Arc::new(runtime.as_setup(|| match location {
            Location::Gpu(gpu) => Allocation::on_gpu(runtime, scope, gpu, bytes),
            Location::Host(node) => Allocation::pinned(runtime, scope, gpu, node, bytes),
        })?);
        if let Some(branch) = self.branch {
            runtime
                .callers_graphs
                .rings
                .lock()
                .push((branch, location, Arc::downgrade(&ring)));
        }
        Ok(ring)
    }

    pub fn into_taken(self) -> Vec<Arc<Allocation>> {
        self.taken
    }
}

impl Runtime {
    /// For a call that is being captured on a caller's `stream`.
    pub fn rings_for_graph(
        self: &Arc<Self>,
        capture: Capture,
        gpu: usize,
        stream: StreamHandle,
    ) -> GraphRings<'_> {
        let branch = (capture.id, gpu, stream);
        let mut rings = self.callers_graphs.rings.lock();
        rings.retain(|(.., ring)| ring.strong_count() > 0);
        let mut spare = Vec::new();
        for (_, location, ring) in rings.iter().filter(|(theirs, ..)| *theirs == branch) {
            spare.extend(ring.upgrade().map(|ring| (*location, ring)));
        }
        GraphRings {
            runtime: self,
            branch: Some(branch),
            spare,
            taken: Vec::new(),
        }
    }

    /// Keeps this memory until the graph is gone and its launches are over.
    pub fn keep_for_graph(
        self: &Arc<Self>,
        scope: &ContextScope,
        device: &Device,
        capture: Capture,
        memory: Vec<(Arc<Allocation>, Access)>,
    ) -> Result<()> {
        let released = &self.callers_graphs.released;
        let sender = match released.get() {
            Some(sender) => sender.clone(),
            None => {
                let (sender, receiver) = mpsc::channel();
                spawn(&self.driver, move || while receiver.recv().is_ok() {})?;
                released.get_or_init(|| sender).clone()
            }
        };
        let uses = memory
            .into_iter()
            .map(|(allocation, access)| GraphUse::new(allocation, access));
        let kept = (uses.collect(), self.clone());
        let release = Box::new(move || _ = sender.send(kept));
        device.call(scope, "keeping memory alive for a graph", |driver| {
            driver.release_with_graph(capture.graph, release)
        })
    }
}
