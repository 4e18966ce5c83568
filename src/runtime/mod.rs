//! The driver's objects, owned: contexts, streams, events and communicators, and the release of
//! memory once nothing in flight can touch it.

mod communicator;
mod context;
mod fence;
mod graveyard;
mod queue;
mod waker;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

pub(crate) use communicator::{Communicator, OLDEST_NCCL};
pub(crate) use context::Context;
pub(crate) use fence::{Fence, Watches};
pub(crate) use graveyard::Remains;
pub(crate) use queue::Queue;
pub(crate) use waker::Waiter;

use crate::driver::{Binding, Driver};
use crate::error::{Error, Result};
use graveyard::Graveyard;

/// What a [`Ferry`](crate::Ferry), its buffers and its receipts all keep alive.
pub(crate) struct Runtime {
    pub driver: Arc<dyn Driver>,
    /// The deadline of every wait that is not given another.
    pub timeout: Duration,
    /// The most device memory to hold on each GPU.
    pub memory_limits: Vec<Option<usize>>,
    contexts: Vec<OnceLock<Arc<Context>>>,
    communicators: Mutex<Vec<Arc<Communicator>>>,
    graveyard: Arc<Graveyard>,
    wakers: waker::Wakers,
    setup_nanoseconds: AtomicU64,
}

/// Runs `work` on a thread of its own, since any driver call may block and cannot be cancelled.
/// Past the deadline the thread is abandoned, along with everything that it owns.
pub(crate) fn guarded<T: Send + 'static>(
    driver: &Arc<dyn Driver>,
    (gpu, operation): (Option<usize>, &'static str),
    deadline: Duration,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    spawn(driver, move || _ = sender.send(work()))?;
    receiver.recv_timeout(deadline).unwrap_or(Err(Error::Timeout {
        gpu,
        operation,
        after: deadline,
    }))
}

pub(crate) fn spawn(driver: &Arc<dyn Driver>, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let (driver, dispatch) = (driver.clone(), tracing::dispatcher::get_default(Clone::clone));
    let run = move || {
        driver.ignore_captures_on_this_thread();
        tracing::dispatcher::with_default(&dispatch, work);
    };
    match std::thread::Builder::new().name("gpuferry".into()).spawn(run) {
        Ok(_) => Ok(()),
        Err(error) => Err(Error::Unavailable {
            reason: format!("cannot start a thread ({error}); raise the limit on threads"),
        }),
    }
}

impl Runtime {
    pub fn new(
        driver: Arc<dyn Driver>,
        timeout: Duration,
        memory_limits: Vec<Option<usize>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            contexts: memory_limits.iter().map(|_| OnceLock::new()).collect(),
            communicators: Mutex::default(),
            graveyard: Arc::default(),
            wakers: waker::Wakers::default(),
            setup_nanoseconds: AtomicU64::new(0),
            driver,
            timeout,
            memory_limits,
        })
    }

    pub fn binding(&self) -> Binding<'_> {
        Binding::new(&*self.driver)
    }

    /// A GPU's primary context, retained when it is first asked for.
    pub fn context(&self, gpu: usize) -> Result<&Arc<Context>> {
        let slot = self.contexts.get(gpu).ok_or_else(|| Error::UnknownGpu {
            name: gpu.to_string(),
            count: self.contexts.len(),
        })?;
        if let Some(context) = slot.get() {
            return Ok(context);
        }
        let driver = self.driver.clone();
        let timeout = self.timeout;
        let deadline = timeout.max(SLOWEST_SETUP);
        let context = self.as_setup(|| {
            guarded(&self.driver, (Some(gpu), "creating a context"), deadline, move || {
                Context::retain(driver, gpu, timeout)
            })
        })?;
        Ok(slot.get_or_init(|| {
            self.graveyard.contexts.lock().push(context.clone());
            context
        }))
    }

    pub fn contexts(&self) -> impl Iterator<Item = &Arc<Context>> {
        self.contexts.iter().filter_map(OnceLock::get)
    }

    /// The communicator whose ranks are these GPUs, which must be in order.
    pub fn communicator(&self, binding: &Binding, gpus: &[usize]) -> Result<Arc<Communicator>> {
        let mut all = self.nccl_turn()?;
        all.retain(|communicator| communicator.failure().is_none());
        if let Some(known) =
            all.iter().find(|communicator| communicator.gpus().eq(gpus.iter().copied()))
        {
            return Ok(known.clone());
        }
        let ranks = gpus
            .iter()
            .enumerate()
            .map(|(rank, &gpu)| Ok((self.context(gpu)?.clone(), rank)))
            .collect::<Result<Vec<_>>>()?;
        let made =
            self.as_setup(|| Communicator::join(binding, None, gpus.len(), ranks, self.timeout))?;
        all.push(made.clone());
        Ok(made)
    }

    pub fn nccl_turn(&self) -> Result<MutexGuard<'_, Vec<Arc<Communicator>>>> {
        self.communicators.try_lock_for(self.timeout).ok_or(Error::Timeout {
            gpu: None,
            operation: "another thread's use of NCCL",
            after: self.timeout,
        })
    }

    /// Counts the time that `work` takes as set-up: making contexts, rings and communicators.
    pub fn as_setup<T>(&self, work: impl FnOnce() -> T) -> T {
        let started = self.driver.now();
        let outcome = work();
        self.setup_nanoseconds.fetch_add(
            self.driver.now().saturating_sub(started).as_nanos() as u64,
            Ordering::Relaxed,
        );
        outcome
    }

    pub fn setup_time(&self) -> Duration {
        Duration::from_nanos(self.setup_nanoseconds.load(Ordering::Relaxed))
    }
}

/// A cold GPU takes seconds to give a context, however short the caller wants its copies' deadline.
const SLOWEST_SETUP: Duration = Duration::from_secs(10);
