//! Memory that its owner has dropped, kept until it is safe to let go of.
//!
//! A free can block until the GPU and its peers are idle, and can deadlock with NCCL. So `Drop`
//! only leaves memory here, and a thread frees it at a moment when none of our streams has work.
//! Until then a new buffer of about the same size can take it over.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, ReentrantMutex, RwLock, RwLockReadGuard};

use super::{Context, Fence, Runtime, guarded, spawn};
use crate::driver::{Binding, Driver, Patience, Pinned};
use crate::error::Result;

const JANITOR_INTERVAL: Duration = Duration::from_millis(2);
/// How long shutting down waits for a GPU on which a wait has already run out.
const LAST_CHANCE: Duration = Duration::from_millis(100);

pub(crate) enum Remains {
    Device {
        address: u64,
        bytes: usize,
        reusable: bool,
    },
    Pinned(Pinned),
    /// Keeps somebody else's memory alive, and is simply dropped.
    Foreign(#[expect(dead_code, reason = "held to be dropped")] Box<dyn Send>),
}

struct Grave {
    remains: Remains,
    fences: Vec<Fence>,
    context: Arc<Context>,
}

/// The janitor holds this and not the runtime, so that shutting down never falls to its thread.
#[derive(Default)]
pub(super) struct Graveyard {
    graves: Mutex<Vec<Grave>>,
    /// Whose streams must be idle for a free.
    pub contexts: Mutex<Vec<Arc<Context>>>,
    has_janitor: AtomicBool,
    /// Held while graves are out of the list and not yet released.
    collecting: ReentrantMutex<()>,
    /// Shared by those who keep frees away, and exclusive while memory is freed.
    gate: RwLock<()>,
}

impl Grave {
    fn is_at_rest(&self, binding: &Binding, patience: Patience) -> bool {
        self.fences.iter().all(|fence| fence.has_passed(binding, patience).unwrap_or(false))
    }

    fn release(self, binding: &Binding) {
        let freed =
            self.context.blocking_call(binding, "freeing memory", |driver| match self.remains {
                Remains::Device { address, bytes, .. } => driver
                    .free(address)
                    .map(|()| _ = self.context.allocated.fetch_sub(bytes, Ordering::Relaxed)),
                Remains::Pinned(memory) => driver.free_pinned(memory),
                // A cudarc slice on a default stream frees itself in whichever context is current.
                Remains::Foreign(_) => Ok(()),
            });
        if let Err(error) = freed {
            tracing::warn!(%error, "memory is leaked");
        }
        drop(self.remains);
        binding.forget();
    }
}

impl Runtime {
    /// To be held while work is queued. On a simulator a free runs on the caller's thread, which
    /// must not block behind work that another thread has just queued.
    pub fn keep_frees_away(&self) -> Option<RwLockReadGuard<'_, ()>> {
        let is_needed = self.driver.system().is_simulated();
        is_needed.then(|| self.graveyard.gate.try_read_for(self.timeout)).flatten()
    }

    pub fn bury(&self, context: &Arc<Context>, remains: Remains, fences: Vec<Fence>) {
        self.graveyard.graves.lock().push(Grave { remains, fences, context: context.clone() });
        self.tidy();
    }

    /// Sees to it that what can be freed will be.
    pub fn tidy(&self) {
        let graveyard = &self.graveyard;
        if graveyard.graves.lock().is_empty() {
            // Nothing to do.
        } else if self.driver.system().is_simulated() {
            // A thread's calls would move the virtual clock at unrepeatable moments.
            graveyard.collect(&*self.driver, Patience::Glance);
        } else if !graveyard.has_janitor.swap(true, Ordering::SeqCst) {
            let (shared, driver) = (graveyard.clone(), self.driver.clone());
            if spawn(&self.driver, move || shared.tend(&*driver)).is_err() {
                graveyard.has_janitor.store(false, Ordering::SeqCst);
            }
        }
    }

    /// Takes over dropped device memory that is at rest, and not much larger than `bytes`.
    pub fn exhume(&self, binding: &Binding, gpu: usize, bytes: usize) -> Option<(u64, usize)> {
        let mut graves = self.graveyard.graves.lock();
        let (index, found) =
            graves.iter().enumerate().find_map(|(index, grave)| match grave.remains {
                Remains::Device { address, bytes: room, reusable: true }
                    if grave.context.gpu == gpu
                        && (bytes..=bytes.saturating_add(bytes / 4)).contains(&room) =>
                {
                    grave.is_at_rest(binding, Patience::Glance).then_some((index, (address, room)))
                }
                _ => None,
            })?;
        graves.swap_remove(index);
        Some(found)
    }

    /// Waits for all of our work, and then frees what has been dropped.
    pub fn synchronize(&self) -> Result<()> {
        let binding = self.binding();
        for context in self.contexts() {
            if !context.is_idle(&binding, Patience::Wait(self.timeout))? {
                return Err(context.timed_out("waiting for its streams", self.timeout));
            }
        }
        let (graveyard, driver) = (self.graveyard.clone(), self.driver.clone());
        guarded(&self.driver, (None, "freeing memory"), self.timeout, move || {
            graveyard.collect(&*driver, Patience::Glance);
            Ok(())
        })
    }
}

impl Graveyard {
    fn collect(&self, driver: &dyn Driver, patience: Patience) {
        let _collecting = self.collecting.lock();
        if self.graves.lock().is_empty() {
            return;
        }
        let binding = Binding::new(driver);
        let release = |foreign: bool| {
            let is_due = |grave: &mut Grave| {
                matches!(grave.remains, Remains::Foreign(_)) == foreign
                    && grave.is_at_rest(&binding, patience)
            };
            let due: Vec<Grave> = self.graves.lock().extract_if(.., is_due).collect();
            due.into_iter().for_each(|grave| grave.release(&binding));
        };
        release(true);
        let contexts = self.contexts.lock().clone();
        let is_idle =
            || contexts.iter().all(|context| context.is_idle(&binding, patience).unwrap_or(false));
        // Asked twice, so that a busy machine's queuing is not held up for nothing.
        if let Some(_gate) =
            is_idle().then(|| self.gate.try_write()).flatten().filter(|_| is_idle())
        {
            release(false);
        }
    }

    /// The janitor's work, which ends when there is nothing left to free.
    fn tend(&self, driver: &dyn Driver) {
        loop {
            self.collect(driver, Patience::Poll);
            let graves = self.graves.lock();
            if graves.is_empty() {
                return self.has_janitor.store(false, Ordering::SeqCst);
            }
            drop(graves);
            std::thread::sleep(JANITOR_INTERVAL);
        }
    }
}

/// Whatever a GPU may still touch when the deadline comes is leaked, contexts included.
impl Drop for Runtime {
    fn drop(&mut self) {
        let collecting = self.graveyard.collecting.try_lock_for(self.timeout);
        self.contexts.clear();
        let contexts = std::mem::take(&mut *self.graveyard.contexts.lock());
        let graves = std::mem::take(&mut *self.graveyard.graves.lock());
        drop(collecting);
        let communicators = std::mem::take(self.communicators.get_mut());
        let patience = if contexts.iter().any(|context| context.has_hung.load(Ordering::Relaxed)) {
            LAST_CHANCE
        } else {
            self.timeout
        };
        if contexts.is_empty() {
            return;
        }
        // If no thread can be started, the closure is dropped, and must then let go of nothing.
        let mut held = std::mem::ManuallyDrop::new((contexts, graves));
        let shut_down = move || {
            let (contexts, graves) = &mut *held;
            let driver = contexts[0].driver.clone();
            let binding = Binding::new(&*driver);
            let drains = |patience| {
                contexts.iter().all(|context| {
                    context.is_idle(&binding, Patience::Wait(patience)).unwrap_or(false)
                })
            };
            let drained = drains(patience);
            for communicator in &communicators {
                if drained {
                    communicator.close();
                } else {
                    communicator.fail(contexts[0].timed_out("shutting down", patience));
                }
            }
            let drained = drained || drains(LAST_CHANCE);
            let is_due = |grave: &mut Grave| {
                (drained || matches!(grave.remains, Remains::Foreign(_)))
                    && grave.is_at_rest(&binding, Patience::Wait(LAST_CHANCE))
            };
            graves.extract_if(.., is_due).for_each(|grave| grave.release(&binding));
            drop((binding, communicators));
            if drained && graves.is_empty() {
                drop(std::mem::ManuallyDrop::into_inner(held));
            } else {
                tracing::warn!(
                    buffers = graves.len(),
                    "work is still in flight, so its memory and contexts are leaked"
                );
            }
            Ok(())
        };
        _ = guarded(
            &self.driver,
            (None, "shutting down"),
            patience.saturating_add(super::SLOWEST_SETUP),
            shut_down,
        );
    }
}
