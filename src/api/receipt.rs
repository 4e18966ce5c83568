//! Knowing when queued work is over.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::Duration;

use super::Ferry;
use crate::driver::Patience;
use crate::error::{Error, Result};
use crate::memory::{AsStream, CallerStream, Lender};
use crate::plan::Route;
use crate::runtime::{Fence, Runtime, Waiter};

const OPERATION: &str = "a copy";

/// Stands for work that has been queued. Wait on it, poll it, `.await` it on any executor, make a
/// stream wait for it, or drop it: it borrows nothing, and the work goes on regardless.
pub struct Receipt {
    route: Option<Route>,
    /// `None` for work that was over when the call returned.
    pub(crate) fence: Option<Fence>,
    waiter: Option<Arc<Waiter>>,
    pub(super) runtime: Arc<Runtime>,
}

impl Ferry {
    pub(crate) fn receipt(&self, route: Option<Route>, fence: Option<Fence>) -> Receipt {
        Receipt { route, fence, waiter: None, runtime: self.engine.runtime.clone() }
    }
}

impl Receipt {
    /// The route that the copy took. `None` for an empty copy, and for an event.
    pub fn route(&self) -> Option<Route> {
        self.route
    }

    fn ask(
        &self,
        question: impl FnOnce(&Fence, &crate::driver::Binding) -> Result<bool>,
    ) -> Result<bool> {
        let done = self
            .fence
            .as_ref()
            .map_or(Ok(true), |fence| question(fence, &self.runtime.binding()))?;
        if done {
            self.runtime.tidy();
        }
        Ok(done)
    }

    /// Whether the work has finished. It does not block.
    ///
    /// # Errors
    /// If the work has failed.
    pub fn is_done(&self) -> Result<bool> {
        self.ask(|fence, binding| fence.check(binding, Patience::Poll))
    }

    /// Blocks until the work has finished, without keeping a core busy.
    ///
    /// # Errors
    /// If the work has failed, and [`Error::Timeout`] after the
    /// [`Builder::timeout`](crate::Builder::timeout). The work is then taken for hung: NCCL is
    /// aborted, and any other copy may still finish.
    pub fn wait(&self) -> Result<()> {
        self.ask(|fence, binding| {
            fence.wait(binding, OPERATION, self.runtime.timeout).map(|()| true)
        })
        .map(drop)
    }

    /// As [`Receipt::wait`], for no longer than `timeout`. Running out of time changes nothing.
    ///
    /// # Errors
    /// If the work has failed, and [`Error::Timeout`].
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        match self.ask(|fence, binding| fence.check_for(binding, timeout))? {
            true => Ok(()),
            false => Err(Error::Timeout {
                gpu: self.fence.as_ref().map(|fence| fence.context.gpu),
                operation: OPERATION,
                after: timeout,
            }),
        }
    }

    /// Makes later work on `stream`, on any GPU, wait for this. The host does not block.
    ///
    /// # Errors
    /// As [`Ferry::with_stream`], or a failure of the driver.
    pub fn order_before(&self, stream: &impl AsStream) -> Result<()> {
        let lender = Lender::new(&self.runtime);
        let stream = CallerStream::of(stream, &lender)?;
        self.fence.iter().try_for_each(|fence| stream.follow(&lender.binding, fence))
    }
}

/// Has the outcome of [`Receipt::wait`], with the deadline counted from the first poll.
impl Future for Receipt {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Result<()>> {
        // The waker goes in first, so that the work cannot finish unnoticed in between.
        if let Some(waiter) = &self.waiter {
            waiter.waker.lock().clone_from(task.waker());
        }
        let (false, Some(fence)) = (self.is_done()?, self.fence.clone()) else {
            return Poll::Ready(Ok(()));
        };
        match self.waiter.take() {
            Some(waiter) if waiter.expired.load(Ordering::Acquire) => {
                return Poll::Ready(Err(fence.give_up(OPERATION, self.runtime.timeout)));
            }
            Some(waiter) if !waiter.is_retired() => self.waiter = Some(waiter),
            _ => self.waiter = Some(self.runtime.wake_when(&fence, task.waker())?),
        }
        Poll::Pending
    }
}

impl Clone for Receipt {
    fn clone(&self) -> Self {
        Self {
            route: self.route,
            fence: self.fence.clone(),
            waiter: None,
            runtime: self.runtime.clone(),
        }
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt").field("route", &self.route).finish_non_exhaustive()
    }
}
