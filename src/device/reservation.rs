//! A started receive's hold on memory that callers' graphs use.
//!
//! A launch can wait only for work that has been queued, and the message is queued only once its peer comes. No stream may wait for that, since
//! the message's own copies could lie behind the wait in a hardware queue. So a launch that comes too early is a failure, and this finds it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::launches::Moment;
use crate::driver::{ContextScope, Wait};
use crate::error::{Error, Result};

const OPERATION: &str = "the launches before a started receive";

pub(crate) struct Reservation {
    /// The receive's start, in each of those graphs.
    starts: Vec<Arc<Moment>>,
    /// Whether each of them has a group's call, which gives up if it is launched too early. Other kernels can see that.
    pub is_watched: bool,
    timeout: Duration,
    /// `Ok` once the message has arrived with no launch before it.
    outcome: OnceLock<Result<()>>,
    is_over: AtomicBool,
}

impl Reservation {
    pub fn new(starts: Vec<Arc<Moment>>, is_watched: bool, timeout: Duration) -> Self {
        Self {
            starts,
            is_watched,
            timeout,
            outcome: OnceLock::new(),
            is_over: AtomicBool::new(false),
        }
    }

    /// As far as is known without asking the driver.
    pub fn failure(&self) -> Option<&Error> {
        self.outcome.get()?.as_ref().err()
    }

    pub fn has_succeeded(&self) -> bool {
        matches!(self.outcome.get(), Some(Ok(())))
    }

    /// One that has failed goes on until its message has come, so further launches are bad too.
    pub fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Acquire)
    }

    /// Finds any launch that has begun. It does not block.
    pub fn poll(&self, scope: &ContextScope) {
        self.find_launches(scope, Wait::Never);
    }

    /// Finds any launch that has been made. For that it waits for those that came before the receive.
    pub fn wait_to_know(&self, scope: &ContextScope) {
        self.find_launches(scope, Wait::For(self.timeout));
    }

    /// To be called once later launches are sure to follow the message, or once that has failed.
    pub fn end(&self, scope: &ContextScope, message: Result<()>) {
        if message.is_ok() {
            self.wait_to_know(scope);
        }
        _ = self.outcome.set(message);
        self.is_over.store(true, Ordering::Release);
    }

    fn find_launches(&self, scope: &ContextScope, wait: Wait) {
        let check = |start: &Arc<Moment>| match start.has_a_later_launch(scope, wait)? {
            Some(true) => Err(Error::invalid(
                "a graph that uses the memory of a started receive was launched before the message had arrived; wait for the transfer, or join it, before that launch",
            )),
            None if wait != Wait::Never => Err(Error::timeout(None, OPERATION, self.timeout)),
            _ => Ok(()),
        };
        if self.outcome.get().is_none()
            && let Err(failure) = self.starts.iter().try_for_each(check)
        {
            _ = self.outcome.set(Err(failure));
        }
    }
}
