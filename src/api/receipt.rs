//! Knowing when queued work is over.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::ferry::Ferry;
use crate::engine::{Completion, Engine, Reporter, Waiter};
use crate::error::{Error, Result};
use crate::lifetime::Fences;
use crate::memory::{AsStream, Borrower, CallerStream};
use crate::route::Route;

/// Stands for work that has been queued. Wait on it, poll it, `.await` it on any executor, make a
/// stream wait for it, or drop it: it borrows nothing, and the work goes on regardless. If the
/// work fails once its receipt is dropped, the next call gives [`Error::Unreported`].
///
/// For a copy that was captured into a graph it gives only the route, and waiting is an error.
pub struct Receipt {
    pub(super) route: Option<Route>,
    pub(super) completion: Completion,
    reporter: Option<Reporter>,
    /// Whether the work overwrites its own inputs, so that making it again gives another result.
    pub(super) is_in_place: bool,
    /// Once it has been polled as a future: when that first was, and what will wake it.
    awaited: Option<(Duration, Arc<Waiter>)>,
    pub(super) engine: Arc<Engine>,
}

impl Ferry {
    #[inline]
    pub(crate) fn receipt(&self, route: Option<Route>, completion: Completion) -> Receipt {
        Receipt {
            route,
            reporter: self.engine.unreported.watch(route, &completion),
            completion,
            is_in_place: false,
            awaited: None,
            engine: self.engine.clone(),
        }
    }

    /// An event: a receipt for the work that is on `stream` now.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let mut buffer = ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?;
    /// let stream = ferry.stream(0)?;
    /// buffer.use_on(&stream, |_pointer| { /* launch kernels on `stream` */ })?;
    /// ferry.record(&stream)?.wait()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::with_stream`], or a failure of the driver.
    pub fn record(&self, stream: &impl AsStream) -> Result<Receipt> {
        let borrower = self.borrower();
        let stream = CallerStream::of(stream, &borrower)?;
        let fence = stream.device.record(&borrower.scope, stream.handle)?;
        Ok(self.receipt(None, Completion::Queued(fence)))
    }
}

/// Whether work that was first awaited at `since` has stood still for longer than `timeout`.
fn has_expired(completion: &Completion, since: Duration, now: Duration, timeout: Duration) -> bool {
    now.saturating_sub(since.max(completion.last_progress())) > timeout
}

impl Receipt {
    /// Whether the work became part of a graph, so that there is nothing to wait for.
    pub fn is_captured(&self) -> bool {
        matches!(self.completion, Completion::Captured(_))
    }

    /// The route that the copy took. `None` for an empty copy, and for an event.
    pub fn route(&self) -> Option<Route> {
        self.route
    }

    /// Every error of the work's passes through this on its way to the caller.
    pub(super) fn report(&self, error: Error) -> Error {
        if let Some(reporter) = &self.reporter {
            reporter.note_error_given();
        }
        self.engine.unreported.note_given_by_a_receipt(&error);
        self.describe(error)
    }

    fn describe(&self, error: Error) -> Error {
        let error = error.on_route(self.route);
        if self.is_in_place {
            return error.not_retryable();
        }
        error
    }

    /// See [`Completion::fences`].
    pub(super) fn fences(&self, borrower: &Borrower) -> Result<Fences> {
        let fences = self.completion.fences(&self.engine.router, &borrower.scope);
        fences.map_err(|error| self.report(error))
    }

    /// Passes on the answer to whether the work is done.
    fn conclude(&self, is_done: Result<bool>) -> Result<bool> {
        let is_done = is_done.map_err(|error| self.report(error))?;
        if is_done {
            self.engine.runtime().note_progress();
        }
        Ok(is_done)
    }

    /// Whether the work has finished. It does not block.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let (src, mut dst) = (ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?, ferry.alloc(1, 4)?);
    /// let receipt = ferry.copy(&src, &mut dst)?;
    /// while !receipt.is_done()? {
    ///     // Do other work.
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If the work has failed.
    pub fn is_done(&self) -> Result<bool> {
        self.conclude(self.completion.poll(&self.engine.runtime().scope()))
    }

    /// Blocks until the work has finished. After 1.5 ms it sleeps, and no longer keeps a core busy.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let (src, mut dst) = (ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?, ferry.alloc(1, 4)?);
    /// let receipt = ferry.copy(&src, &mut dst)?;
    /// receipt.wait()?;
    /// assert!(receipt.is_done()?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If the work has failed, and [`Error::Timeout`] after the
    /// [`Builder::timeout`](crate::Builder::timeout). The work is then taken for hung: NCCL is
    /// aborted, and any other copy may still finish.
    pub fn wait(&self) -> Result<()> {
        self.conclude(self.completion.wait(self.engine.runtime()).map(|()| true))?;
        Ok(())
    }

    /// As [`Receipt::wait`], for no longer than `timeout`. Running out of time changes nothing.
    ///
    /// # Errors
    /// If the work has failed, and [`Error::Timeout`].
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        if self.conclude(self.completion.check_for(self.engine.runtime(), timeout))? {
            return Ok(());
        }
        Err(self.describe(Error::timeout(self.completion.gpu(), "a copy", timeout)))
    }

    /// Makes later work on `stream`, on any GPU, wait for this. The host does not wait for the GPU.
    /// A [`Transfer`](crate::Transfer) is first queued to its end, and can then not be cut short.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let (src, mut dst) = (ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?, ferry.alloc(1, 4)?);
    /// let stream = ferry.stream(1)?;
    /// ferry.copy(&src, &mut dst)?.order_before(&stream)?;
    /// // Kernels that are launched on `stream` now run after the copy.
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::with_stream`], or a failure of the driver.
    pub fn order_before(&self, stream: &impl AsStream) -> Result<()> {
        let borrower = Borrower::new(self.engine.runtime());
        let stream = CallerStream::of(stream, &borrower)?;
        for fence in self.fences(&borrower)? {
            stream.wait_for(&borrower.scope, &fence)?;
        }
        Ok(())
    }
}

/// Has the outcome of [`Receipt::wait`], with the deadline counted from the first poll.
impl Future for Receipt {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Result<()>> {
        // The waker goes in first, so that the work cannot finish unnoticed in between.
        if let Some((_, waiter)) = &self.awaited {
            waiter.set_waker(task.waker());
        }
        if self.is_done()? {
            return Poll::Ready(Ok(()));
        }
        let runtime = self.engine.runtime();
        let timeout = self.completion.with_patience(runtime.timeout);
        let now = runtime.driver.now();
        let since = match &self.awaited {
            Some((_, waiter)) if !waiter.has_fired() => return Poll::Pending,
            Some((since, _)) => *since,
            None => now,
        };
        if has_expired(&self.completion, since, now, timeout) {
            self.awaited = None;
            return Poll::Ready(Err(self.report(self.completion.give_up(timeout))));
        }
        let completion = self.completion.clone();
        let is_due = move |scope: &crate::driver::ContextScope| {
            !matches!(completion.poll(scope), Ok(false))
                || has_expired(&completion, since, scope.driver().now(), timeout)
        };
        let waiter =
            self.engine
                .wakers
                .wake_when(&runtime.driver, task.waker(), Box::new(is_due))?;
        self.awaited = Some((since, waiter));
        Poll::Pending
    }
}

impl Clone for Receipt {
    fn clone(&self) -> Self {
        Self {
            route: self.route,
            completion: self.completion.clone(),
            reporter: self.reporter.clone(),
            is_in_place: self.is_in_place,
            awaited: None,
            engine: self.engine.clone(),
        }
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt")
            .field("route", &self.route)
            .finish_non_exhaustive()
    }
}
