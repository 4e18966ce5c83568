//! Wakes futures. A thread polls their events, because a host function is never called after a
//! sticky error, and has no deadline.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::{Fence, Runtime, spawn};
use crate::driver::{Binding, Driver, Patience};
use crate::error::Result;

const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// The thread stays this long with nothing to do, for the next future.
const LINGER: Duration = Duration::from_millis(200);

/// One pending future. Dropping it withdraws it.
pub(crate) struct Waiter {
    fence: Fence,
    since: Duration,
    pub waker: Mutex<Waker>,
    pub expired: AtomicBool,
    retired: AtomicBool,
}

impl Waiter {
    /// Whether it has had its one wake-up, which a query's passing failure can use up.
    pub fn is_retired(&self) -> bool {
        self.retired.load(Ordering::Acquire)
    }
}

#[derive(Default)]
struct List {
    waiters: Vec<Weak<Waiter>>,
    has_thread: bool,
}

#[derive(Default)]
pub(super) struct Wakers(Arc<(Mutex<List>, Condvar)>);

impl Runtime {
    /// Wakes `waker` once the fence has succeeded or failed, or the deadline has passed.
    pub fn wake_when(&self, fence: &Fence, waker: &Waker) -> Result<Arc<Waiter>> {
        let waiter = Arc::new(Waiter {
            fence: fence.clone(),
            since: self.driver.now(),
            waker: Mutex::new(waker.clone()),
            expired: AtomicBool::new(false),
            retired: AtomicBool::new(false),
        });
        let (list, added) = &*self.wakers.0;
        let mut list = list.lock();
        if !list.has_thread {
            let (shared, driver, timeout) =
                (self.wakers.0.clone(), self.driver.clone(), self.timeout);
            spawn(&self.driver, move || watch(&shared, &*driver, timeout))?;
            list.has_thread = true;
        }
        list.waiters.push(Arc::downgrade(&waiter));
        added.notify_one();
        Ok(waiter)
    }
}

fn watch((list, added): &(Mutex<List>, Condvar), driver: &dyn Driver, timeout: Duration) {
    let mut pending: Vec<Weak<Waiter>> = Vec::new();
    let mut nap = SHORTEST_NAP;
    loop {
        let mut list = list.lock();
        if list.waiters.is_empty() {
            added.wait_for(&mut list, if pending.is_empty() { LINGER } else { nap });
        }
        if list.waiters.is_empty() && pending.is_empty() {
            return list.has_thread = false;
        }
        nap = if list.waiters.is_empty() { (nap + nap / 8).min(LONGEST_NAP) } else { SHORTEST_NAP };
        pending.append(&mut list.waiters);
        drop(list);

        pending.retain(|waiter| {
            let Some(waiter) = waiter.upgrade() else { return false };
            let expired = driver.now().saturating_sub(waiter.since) > timeout;
            let over =
                !matches!(waiter.fence.check(&Binding::new(driver), Patience::Poll), Ok(false));
            if over || expired {
                waiter.expired.store(!over, Ordering::Release);
                waiter.retired.store(true, Ordering::Release);
                let waker = waiter.waker.lock().clone();
                drop(waiter);
                waker.wake();
            }
            !(over || expired)
        });
    }
}
