//! What an `ncclComm_t` stands for.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use gpuferry::{Canceller, Group, Watchdog};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard, RwLock};

use crate::export::without_panics;
use crate::failure::{Failure, Result};
use crate::reductions::Premultiplied;
use crate::{grouping, nvidia};

/// An `ncclComm_t`. Ours are odd numbers that are never used twice, so a stale one is found out, and is never taken
/// for a pointer of NVIDIA's. A communicator that NVIDIA's library makes of another keeps NVIDIA's handle.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Handle(usize);

impl Handle {
    pub const NULL: Self = Self(0);
}

static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(0x6770_7566_0001);
static COMMUNICATORS: RwLock<BTreeMap<Handle, Arc<Communicator>>> = RwLock::new(BTreeMap::new());

pub struct Communicator {
    pub handle: Handle,
    /// Ends its forming early.
    pub canceller: Canceller,
    /// It is set once the communicator has formed, or has failed to.
    pub formed: OnceLock<Result<Server>>,
}

/// The library that serves a communicator.
pub enum Server {
    Gpuferry(Arc<Rank>),
    Nvidia(Handle),
}

/// This process's member of a group.
pub struct Rank {
    pub rank: usize,
    pub size: usize,
    pub gpu: usize,
    /// It needs no lock, so it works while another thread is in a call.
    pub watchdog: Watchdog,
    /// `None` once it has been destroyed or aborted.
    pub group: Mutex<Option<Group>>,
    pub premultiplied: Mutex<Premultiplied>,
}

impl Rank {
    pub fn new(group: Group) -> Arc<Self> {
        Arc::new(Self {
            rank: group.rank(),
            size: group.size(),
            gpu: group.gpu(),
            watchdog: group.watchdog(),
            group: Mutex::new(Some(group)),
            premultiplied: Mutex::default(),
        })
    }

    pub fn lock(&self) -> Result<MappedMutexGuard<'_, Group>> {
        MutexGuard::try_map(self.group.lock(), Option::as_mut).map_err(|_| {
            Failure::usage("the communicator has been destroyed or aborted; make a new one")
        })
    }
}

impl Communicator {
    /// One that has yet to [form](Communicator::form).
    pub fn register() -> Arc<Self> {
        let communicator = Arc::new(Self {
            handle: Handle(NEXT_HANDLE.fetch_add(2, Ordering::Relaxed)),
            canceller: Canceller::default(),
            formed: OnceLock::new(),
        });
        (COMMUNICATORS.write()).insert(communicator.handle, communicator.clone());
        communicator
    }

    pub fn unregister(&self) {
        let removed = COMMUNICATORS.write().remove(&self.handle);
        drop(removed);
    }

    pub fn of(handle: Handle) -> Result<Arc<Self>> {
        if let Some(known) = COMMUNICATORS.read().get(&handle) {
            return Ok(known.clone());
        } else if handle == Handle::NULL || handle.0 % 2 == 1 || !nvidia::serves_a_communicator() {
            return Err(Failure::argument(format!(
                "{:#x} is not a communicator, or has been destroyed; pass one that is alive",
                handle.0
            )));
        }
        Ok(Arc::new(Self {
            handle,
            canceller: Canceller::default(),
            formed: Ok(Server::Nvidia(handle)).into(),
        }))
    }

    pub fn form(&self, work: impl FnOnce() -> Result<Server>) {
        _ = (self.formed).set(without_panics(|| self.canceller.during(work)));
    }

    /// Waits until it has formed.
    pub fn server(&self) -> Result<&Server> {
        if self.formed.get().is_none() && grouping::forms(self.handle) {
            return Err(Failure::usage(
                "the communicator forms at the end of this group; call ncclGroupEnd first",
            ));
        }
        self.formed.wait().as_ref().map_err(Failure::clone)
    }
}
