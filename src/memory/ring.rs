//! The rings that copies pass through. They are made when first needed, and shared by all pairs.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::Allocation;
use crate::driver::{Binding, Patience};
use crate::error::{Error, Result};
use crate::plan::GPU_RING_FACTOR;
use crate::plan::path::Site;
use crate::plan::steps::FEWEST_SLOTS;
use crate::runtime::Runtime;

const LARGEST_SLOT: usize = 4 << 20;
const SMALLEST_RING: usize = 16 << 10;
/// The limit is cut into at least this many rings, so that several pairs can run at once.
const FEWEST_HOST_RINGS: usize = 4;
/// A GPU gets more than this many only when one copy needs them all at once.
const USUAL_GPU_RINGS: usize = 4;

struct Spare {
    allocation: Box<Allocation>,
    site: Site,
    /// Who had it last. They can have it again while it is busy, at no cost to anyone else.
    user: usize,
}

#[derive(Default)]
struct Stock {
    spares: Vec<Spare>,
    /// Every ring, lent or not.
    sizes: Vec<(Site, usize)>,
    /// The system has refused to pin more.
    host_is_full: bool,
}

impl Stock {
    fn host_sizes(&self) -> impl Iterator<Item = usize> {
        self.sizes.iter().filter(|(site, _)| matches!(site, Site::Host(_))).map(|(_, bytes)| *bytes)
    }
}

pub(crate) struct RingPool {
    pinned_limit: usize,
    stock: Mutex<Stock>,
    returned: Condvar,
}

/// A ring, lent while one copy is queued. What then runs is ordered by the ring's own uses.
pub(crate) struct Ring<'a> {
    spare: Option<Spare>,
    pool: &'a RingPool,
}

impl RingPool {
    pub const SMALLEST_LIMIT: usize = SMALLEST_RING * FEWEST_HOST_RINGS;

    pub fn new(pinned_limit: usize) -> Self {
        Self { pinned_limit, stock: Mutex::default(), returned: Condvar::new() }
    }

    /// The largest chunk that a host ring of the usual size takes.
    pub fn slot_bytes(&self) -> usize {
        LARGEST_SLOT.min(1 << (self.pinned_limit / FEWEST_HOST_RINGS / FEWEST_SLOTS).ilog2())
    }

    pub fn pinned_bytes(&self) -> usize {
        self.stock.lock().host_sizes().sum()
    }

    /// Lends a ring at `site`, or for the host one on another node if it must. `gpu` has a
    /// context already. Without a `user`, an idle ring is preferred to all else.
    pub fn lend(
        &self,
        runtime: &Arc<Runtime>,
        binding: &Binding,
        site: Site,
        gpu: usize,
        user: Option<usize>,
    ) -> Result<Ring<'_>> {
        let timed_out = || Error::Timeout {
            gpu: Some(gpu),
            operation: "waiting for other threads to return a ring",
            after: runtime.timeout,
        };
        let started = Instant::now();
        let mut stock = self.stock.try_lock_for(runtime.timeout).ok_or_else(timed_out)?;
        let is_idle = |spare: &Spare| {
            spare
                .allocation
                .fences(true)
                .iter()
                .all(|fence| fence.has_passed(binding, Patience::Glance).unwrap_or(false))
        };
        // Queuing behind a hung copy would spread the hang.
        let is_sound = |spare: &Spare| {
            !spare.allocation.fences(true).iter().any(|fence| fence.is_overdue()) || is_idle(spare)
        };
        let will_do = |spare: &Spare| {
            spare.site == site || matches!((spare.site, site), (Site::Host(_), Site::Host(_)))
        };
        let mut spare = loop {
            let find = |stock: &Stock, wanted: &dyn Fn(&Spare) -> bool| {
                stock.spares.iter().position(wanted)
            };
            let own = find(&stock, &|spare| {
                spare.site == site && Some(spare.user) == user && is_sound(spare)
            });
            if let Some(index) =
                own.or_else(|| find(&stock, &|spare| spare.site == site && is_idle(spare)))
            {
                break stock.spares.remove(index);
            }
            let shared = find(&stock, &|spare| will_do(spare) && is_idle(spare))
                .or_else(|| find(&stock, &|spare| will_do(spare) && is_sound(spare)));
            let on_loan = stock.host_sizes().count()
                > stock.spares.iter().filter(|spare| matches!(spare.site, Site::Host(_))).count();
            match (
                self.make(&mut stock, runtime, binding, site, gpu, shared.is_some() || on_loan),
                shared,
            ) {
                (Ok(allocation), _) => {
                    break Spare { allocation: Box::new(allocation), site, user: 0 };
                }
                (Err(error), Some(index)) if error.is_retryable() => {
                    break stock.spares.remove(index);
                }
                (Err(Error::OutOfPinnedMemory { .. }), None) if on_loan => {
                    if self
                        .returned
                        .wait_for(&mut stock, runtime.timeout.saturating_sub(started.elapsed()))
                        .timed_out()
                    {
                        return Err(timed_out());
                    }
                }
                (Err(error), _) => return Err(error),
            }
        };
        spare.user = user.unwrap_or(spare.user);
        Ok(Ring { spare: Some(spare), pool: self })
    }

    fn make(
        &self,
        stock: &mut Stock,
        runtime: &Arc<Runtime>,
        binding: &Binding,
        site: Site,
        gpu: usize,
        can_do_without: bool,
    ) -> Result<Allocation> {
        let usual = self.slot_bytes() * FEWEST_SLOTS;
        let mut bytes = match site {
            Site::Gpu(_) => usual * GPU_RING_FACTOR,
            Site::Host(_) => stock.host_sizes().fold(usual, usize::min),
        };
        let is_enough = match site {
            Site::Gpu(_) => {
                stock.spares.iter().any(|spare| spare.site == site)
                    && can_do_without
                    && stock.sizes.iter().filter(|ring| ring.0 == site).count() >= USUAL_GPU_RINGS
            }
            Site::Host(_) => {
                (stock.host_is_full && can_do_without)
                    || stock.host_sizes().sum::<usize>() + bytes > self.pinned_limit
            }
        };
        if is_enough {
            return Err(if let Site::Gpu(gpu) = site {
                Error::OutOfMemory { gpu, bytes, cap: None }
            } else {
                Error::OutOfPinnedMemory { bytes }
            });
        }
        runtime.context(gpu)?;
        loop {
            let made = runtime.as_setup(|| match site {
                Site::Gpu(gpu) => Allocation::device(runtime, binding, gpu, bytes),
                Site::Host(node) => Allocation::pinned(runtime, binding, gpu, node, bytes),
            });
            stock.host_is_full |= matches!(made, Err(Error::OutOfPinnedMemory { .. }));
            match made {
                // A small ring is slow, so it is better to share one than to add a smaller.
                Err(error) if error.is_retryable() && !can_do_without && bytes > SMALLEST_RING => {
                    bytes /= 2
                }
                made => return made.inspect(|_| stock.sizes.push((site, bytes))),
            }
        }
    }
}

impl Deref for Ring<'_> {
    type Target = Allocation;

    fn deref(&self) -> &Allocation {
        &self.spare.as_ref().expect("a ring has its memory until it is dropped").allocation
    }
}

impl Drop for Ring<'_> {
    fn drop(&mut self) {
        self.pool.stock.lock().spares.extend(self.spare.take());
        self.pool.returned.notify_all();
    }
}
