//! Copies that own their buffers.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytemuck::Pod;

use super::{Ferry, Receipt};
use crate::error::{Error, Result};
use crate::exec::Gates;
use crate::memory::{CallerStream, Destination, Lender, Region, Source, Within};
use crate::runtime::Remains;

/// A copy in flight that owns its buffers, `B`, and gives them back when it is over: from
/// [`Transfer::wait`], [`Transfer::join`], or `.await` on any executor.
///
/// Dropping it detaches: the copy goes on, and the buffers are dropped after it. So they are if it
/// fails or times out, since the GPU may not have finished with them.
#[must_use = "dropping a transfer drops its buffers once the copy is over"]
pub struct Transfer<B: Send + 'static> {
    stage: Stage<B>,
}

enum Stage<B: Send + 'static> {
    /// A group's thread has yet to agree on it with the other end.
    Posted(oneshot::Receiver<Result<Transfer<B>>>),
    Flying(Flying<B>),
    Failed(Error),
}

/// Lends the buffers again, as the source and the destination that they were.
type Lend<B> =
    for<'a> fn(&'a mut B, &Lender<'a>) -> Result<(Option<Region<'a>>, Option<Region<'a>>)>;

struct Flying<B: Send + 'static> {
    /// Taken when they are given back.
    buffers: Option<B>,
    lend: Lend<B>,
    /// Whether the buffers can see to it themselves that their memory outlives the copy.
    are_tracked: bool,
    streams: Arc<[CallerStream]>,
    receipt: Receipt,
}

impl<S: Send + 'static, D: Send + 'static> Transfer<(S, D)> {
    pub(super) fn of_pair<T: Pod>(ferry: &Ferry, receipt: Receipt, src: S, dst: D) -> Self
    where
        S: Source<T>,
        D: Destination<T>,
    {
        let lend: Lend<(S, D)> =
            |(src, dst), lender| Ok((Some(src.lend(lender)?), Some(dst.lend_mut(lender)?)));
        Self::flying(
            ferry,
            receipt,
            (src, dst),
            lend,
            S::is_tracked(Within) && D::is_tracked(Within),
        )
    }
}

impl<B: Send + 'static> Transfer<B> {
    pub(super) fn flying(
        ferry: &Ferry,
        receipt: Receipt,
        buffers: B,
        lend: Lend<B>,
        are_tracked: bool,
    ) -> Self {
        Self {
            stage: Stage::Flying(Flying {
                buffers: Some(buffers),
                lend,
                are_tracked,
                streams: ferry.choices.streams.clone(),
                receipt,
            }),
        }
    }

    pub(super) fn posted(queued: oneshot::Receiver<Result<Self>>) -> Self {
        Self { stage: Stage::Posted(queued) }
    }

    fn arrive(&mut self, queued: Result<Result<Self>, oneshot::RecvError>) {
        let queued = queued.unwrap_or_else(|_| {
            Err(Error::Unavailable {
                reason: "the group's thread has stopped; form a new group".into(),
            })
        });
        self.stage = queued.map_or_else(Stage::Failed, |transfer| transfer.stage);
    }

    /// `None` while it is still being agreed on, unless `block`.
    fn in_flight(&mut self, block: bool) -> Result<Option<&mut Flying<B>>> {
        if let Stage::Posted(queued) = &self.stage {
            if !block && !queued.has_message() && !queued.is_closed() {
                return Ok(None);
            }
            // The channel's own blocking receive panics once the receiver has been polled.
            let Stage::Posted(queued) =
                std::mem::replace(&mut self.stage, Stage::Failed(given_back()))
            else {
                unreachable!("it was just matched")
            };
            self.arrive(pollster::block_on(queued));
        }
        match &mut self.stage {
            Stage::Flying(flying) => Ok(Some(flying)),
            Stage::Failed(error) => Err(error.clone()),
            Stage::Posted(_) => Ok(None),
        }
    }

    /// A receipt for the copy, to wait on with a deadline of your own or to order a stream by. For
    /// a group's message, it blocks until both ends have agreed on the length.
    ///
    /// # Errors
    /// If a group's message could not be queued.
    pub fn receipt(&mut self) -> Result<Receipt> {
        Ok(self.in_flight(true)?.ok_or_else(given_back)?.receipt.clone())
    }

    /// Whether the copy has finished. It does not block.
    ///
    /// # Errors
    /// If the copy has failed.
    pub fn is_done(&mut self) -> Result<bool> {
        self.in_flight(false)?.map_or(Ok(false), |flying| flying.receipt.is_done())
    }

    /// Blocks until the copy is over, and gives the buffers back.
    ///
    /// # Errors
    /// As [`Receipt::wait`].
    pub fn wait(mut self) -> Result<B> {
        let flying = self.in_flight(true)?.ok_or_else(given_back)?;
        flying.receipt.wait()?;
        flying.buffers.take().ok_or_else(given_back)
    }

    /// Gives the buffers back at once, and makes their streams and the named ones wait for the
    /// copy, as [`Ferry::copy`] would have. The host does not wait for the GPU.
    ///
    /// # Errors
    /// [`Error::Capturing`], or a failure of the driver.
    pub fn join(mut self) -> Result<B> {
        let Flying { buffers, lend, streams, receipt, .. } =
            self.in_flight(true)?.ok_or_else(given_back)?;
        if let Some((fence, buffers)) = receipt.fence.as_ref().zip(buffers.as_mut()) {
            let lender = Lender::new(&receipt.runtime);
            streams.iter().try_for_each(|named| {
                named.context.check_not_capturing(&lender.binding, named.handle)
            })?;
            let (src, dst) = lend(buffers, &lender)?;
            Gates::new(src.as_ref(), dst.as_slice(), streams).hold_streams(
                &lender.binding,
                fence,
                receipt.runtime.timeout,
            )?;
        }
        buffers.take().ok_or_else(given_back)
    }
}

fn given_back() -> Error {
    Error::invalid("this transfer has given its buffers back already; await it once")
}

impl<B: Send + 'static> Unpin for Transfer<B> {}

impl<B: Send + 'static> Future for Transfer<B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Result<B>> {
        if let Stage::Posted(queued) = &mut self.stage {
            let queued = ready!(Pin::new(queued).poll(task));
            self.arrive(queued);
        }
        let flying = self.in_flight(true)?.ok_or_else(given_back)?;
        ready!(Pin::new(&mut flying.receipt).poll(task))?;
        Poll::Ready(flying.buffers.take().ok_or_else(given_back))
    }
}

impl<B: Send + 'static> Drop for Flying<B> {
    fn drop(&mut self) {
        let Receipt { fence, runtime, .. } = &self.receipt;
        if let Some((buffers, fence)) =
            self.buffers.take().zip(fence.as_ref()).filter(|_| !self.are_tracked)
        {
            runtime.bury(&fence.context, Remains::Foreign(Box::new(buffers)), vec![fence.clone()]);
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Transfer<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}

/// Why a transfer could not start, with its buffers. `?` turns it into an [`Error`], and drops them;
/// a boxed error would keep them, so use `map_err(Error::from)` before that.
#[derive(thiserror::Error)]
#[error("a transfer could not start: {error}")]
pub struct StartError<B> {
    #[source]
    error: Error,
    buffers: Box<B>,
}

impl<B> StartError<B> {
    pub(super) fn new(error: Error, buffers: B) -> Self {
        Self { error, buffers: Box::new(buffers) }
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The buffers that were handed over.
    pub fn into_buffers(self) -> B {
        *self.buffers
    }
}

impl<B> From<StartError<B>> for Error {
    fn from(failure: StartError<B>) -> Self {
        failure.error
    }
}

impl<B> fmt::Debug for StartError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}
