//! What a [`Ferry`](crate::Ferry), its buffers and its receipts all keep alive, and its shutdown.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::charge::{Account, Charge};
use super::deferred_frees::{DeferredFrees, List, Owned, SHORTEST_INTERVAL};
use super::graphs::Graphs;
use super::uses::Fences;
use crate::device::{Gpus, SLOWEST_SETUP, Worker, with_deadline};
use crate::driver::Driver;
use crate::error::{Error, Result};

/// How long shutting down waits for a GPU on which a wait has already run out.
const LAST_CHANCE: Duration = Duration::from_millis(100);
/// While more dropped buffers than this are in use, each new one waits for the reclaim thread's
/// next pass. Otherwise dropping many would take quadratic time.
const FEW_IN_USE: usize = 16;

/// The GPUs, which it dereferences to, and the memory that has been dropped on them.
pub(crate) struct Runtime {
    /// The most device memory to hold on each GPU.
    memory_limits: Vec<Option<usize>>,
    /// The device memory that is held on each GPU.
    pub(super) accounts: Vec<Account>,
    /// Taken only when it is dropped.
    frees: Option<Arc<DeferredFrees>>,
    /// By [`List::index`]. Each is started when its list is first used.
    reclaim_threads: Vec<OnceLock<Worker>>,
    has_had_keep_alives: AtomicBool,
    pub(super) graphs: Graphs,
}

impl Deref for Runtime {
    type Target = Gpus;

    fn deref(&self) -> &Gpus {
        &self.frees().gpus
    }
}

impl Runtime {
    pub fn new(
        driver: Arc<dyn Driver>,
        timeout: Duration,
        memory_limits: Vec<Option<usize>>,
    ) -> Arc<Self> {
        let gpus = Arc::new(Gpus::new(driver, timeout, memory_limits.len()));
        Arc::new(Self {
            reclaim_threads: List::all(gpus.count()).map(|_| OnceLock::new()).collect(),
            frees: Some(Arc::new(DeferredFrees::new(gpus))),
            has_had_keep_alives: AtomicBool::new(false),
            graphs: Graphs::new(),
            accounts: memory_limits.iter().map(|_| Account::default()).collect(),
            memory_limits,
        })
    }

    pub(super) fn frees(&self) -> &Arc<DeferredFrees> {
        self.frees
            .as_ref()
            .expect("a runtime has its lists until it is dropped")
    }

    /// Counts device memory against its GPU's limit, before the memory is allocated.
    pub(super) fn charge(&self, gpu: usize, bytes: usize) -> Result<Charge> {
        let cap = self.memory_limits[gpu];
        let charge = self.accounts[gpu].charge(bytes, cap.unwrap_or(usize::MAX));
        charge.ok_or(Error::OutOfMemory { gpu, bytes, cap })
    }

    /// Frees or drops `owned` once these fences have passed.
    pub(super) fn defer(&self, owned: Owned, fences: Fences) {
        let list = owned.list();
        self.has_had_keep_alives
            .fetch_or(list == List::KeepAlives, Ordering::Relaxed);
        let has_few = self.frees()[list].defer(owned, fences) <= FEW_IN_USE;
        self.wake(
            list,
            if has_few {
                Duration::ZERO
            } else {
                SHORTEST_INTERVAL
            },
        );
    }

    /// Drops `keep_alive`, on another thread, once these fences have passed.
    pub fn drop_after(&self, gpu: usize, keep_alive: Box<dyn Send>, fences: Fences) {
        if let Ok(device) = self.device(gpu) {
            self.defer(Owned::KeepAlive(device.clone(), keep_alive), fences);
        }
    }

    /// To be called when a copy has been seen to finish. A caller may be waiting for its keep-alive.
    #[inline]
    pub fn note_progress(&self) {
        if self.has_had_keep_alives.load(Ordering::Relaxed)
            && !self.frees()[List::KeepAlives].is_empty()
        {
            self.wake(List::KeepAlives, Duration::ZERO);
        }
    }

    fn wake(&self, list: List, delay: Duration) {
        let thread = &self.reclaim_threads[list.index()];
        if thread.get().is_none() {
            // The thread must not keep the contexts alive.
            let frees = Arc::downgrade(self.frees());
            match Worker::start(&self.driver, move || frees.upgrade()?[list].reclaim()) {
                Ok(started) => _ = thread.set(started),
                Err(error) => tracing::warn!(%error, "dropped memory waits for `synchronize`"),
            }
        }
        if let Some(thread) = thread.get() {
            thread.wake_in(delay);
        }
    }

    /// Frees what is on these lists, except where a hang would block that. With a `timeout`, it
    /// first waits that long for the work that still uses some of it.
    pub(super) fn reclaim(&self, lists: Vec<List>, timeout: Option<Duration>) -> Result<()> {
        let frees = self.frees().clone();
        if lists.iter().all(|&list| frees[list].is_empty()) {
            return Ok(());
        }
        let deadline = self.timeout.saturating_add(timeout.unwrap_or_default());
        with_deadline(&self.driver, None, "freeing memory", deadline, move || {
            let scope = frees.gpus.scope();
            for list in lists {
                frees[list].collect(&scope, timeout, |_| true);
                if list == List::KeepAlives || !frees[list].is_blocked_by_a_hang(&scope) {
                    frees[list].free_cached(&scope, frees.gpus.timeout);
                }
            }
        })
    }

    /// Frees a byte, since CUDA's programming guide says that a free waits for all of a GPU's
    /// streams. Synchronizing the context would break any capture in that context.
    pub fn wait_for_gpu(&self, gpu: usize) -> Result<()> {
        const OPERATION: &str = "waiting for all of a GPU's streams";
        let (gpus, device) = (self.frees().gpus.clone(), self.device(gpu)?.clone());
        let free_a_byte = |driver: &dyn Driver| match driver.allocate(1) {
            Ok(address) => driver.free(address),
            // The GPU is full. A free of pinned memory waits too, though for every GPU.
            Err(_) => driver.free_pinned(driver.allocate_pinned(1, None)?),
        };
        let wait = move || device.blocking_call(&gpus.scope(), OPERATION, free_a_byte);
        with_deadline(&self.driver, Some(gpu), OPERATION, self.timeout, wait)?
    }

    /// Waits for the work that has been queued, and then frees what has been dropped. One GPU's
    /// hang is an error, and does not keep the others' memory from being freed.
    pub fn synchronize(&self) -> Result<()> {
        let scope = self.scope();
        let mut first_error: Option<Error> = None;
        let graphs = self.graphs.all();
        for calls in &graphs {
            // The fence is on one of our streams, which are waited for next.
            if let Err(error) = calls.launches.fence(&scope) {
                first_error.get_or_insert(error);
            }
        }
        for device in self.devices() {
            // After one timeout, the other GPUs have had their time too.
            let timeout = if first_error.is_some() {
                LAST_CHANCE
            } else {
                self.timeout
            };
            if let Err(error) = device.synchronize(&scope, timeout) {
                first_error.get_or_insert(error);
            }
        }
        // A launch that follows this call can then be told from a bad one before it.
        first_error = first_error.or_else(|| self.review_launches(&scope, &graphs).err());
        drop(graphs);
        let timeout = first_error.is_none().then_some(self.timeout);
        let reclaimed = self.reclaim(List::all(self.count()).collect(), timeout);
        first_error.map_or(reclaimed, Err)
    }
}

/// Whatever a GPU may still touch when the deadline comes is leaked, contexts included.
impl Drop for Runtime {
    fn drop(&mut self) {
        self.reclaim_threads.clear();
        if self.devices().next().is_none() {
            return;
        }
        let timeout = if self.has_timed_out() {
            LAST_CHANCE
        } else {
            self.timeout
        };
        let driver = self.driver.clone();
        // If no thread can be started, the closure is dropped, and must then let go of nothing.
        let frees = ManuallyDrop::new(self.frees.take());
        let deadline = timeout.saturating_add(SLOWEST_SETUP);
        _ = with_deadline(&driver, None, "shutting down", deadline, move || {
            if frees
                .as_deref()
                .is_some_and(|frees| shut_down(frees, timeout))
            {
                drop(ManuallyDrop::into_inner(frees));
            } else {
                tracing::warn!("work is still in flight, so its memory and contexts are leaked");
            }
        });
    }
}

/// Ends NCCL and frees what it can. Returns whether nothing is left in flight.
fn shut_down(frees: &DeferredFrees, timeout: Duration) -> bool {
    let gpus = &frees.gpus;
    let scope = gpus.scope();
    let drain = |timeout| {
        gpus.devices()
            .all(|each| each.is_idle(&scope, Some(timeout)))
    };
    let is_drained = drain(timeout);
    for communicator in gpus.take_communicators() {
        if !is_drained {
            communicator.fail(Error::timeout(None, "shutting down", timeout));
        }
        communicator.close();
    }
    // An abort lets NCCL's streams go on.
    let is_drained = is_drained || drain(LAST_CHANCE);

    let mut is_clean = is_drained;
    for list in List::all(gpus.count()) {
        frees[list].collect(&scope, Some(LAST_CHANCE), |_| true);
        if is_drained && list != List::KeepAlives {
            frees[list].free_cached(&scope, timeout);
        }
        is_clean &= !frees[list].has_memory_in_use();
    }
    is_clean
}
