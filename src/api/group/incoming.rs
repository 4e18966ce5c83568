//! Waiting for a message whose length is not known, for as long as it takes.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytemuck::Pod;

use super::threads::GroupThread;
use super::{Canceller, Group};
use crate::error::{Error, Result};
use crate::memory::DeviceBuffer;
use crate::peers::{Announcement, Cancellation, Member};

/// A wait, without limit, for one rank's next message. It gives the length in bytes, and leaves the
/// message to be received. So cancelling it, or dropping it as a future, loses nothing.
/// It takes no CPU meanwhile.
#[must_use = "it does nothing until it is waited for"]
pub struct Incoming<'a> {
    group: &'a mut Group,
    /// `None` for any rank.
    from: Option<usize>,
    cancellation: Arc<Cancellation>,
    /// Once it has been polled as a future, the group's thread does the waiting.
    posted: Option<oneshot::Receiver<Result<Announcement>>>,
}

/// [`Incoming`] for the next message of any rank. It gives that rank, and the length in bytes.
#[must_use = "it does nothing until it is waited for"]
#[derive(Debug)]
pub struct IncomingFromAny<'a>(Incoming<'a>);

impl Group {
    /// The next message from rank `from`, to wait for or to `.await`. The sender's own deadline runs
    /// until that is received.
    ///
    /// ```
    /// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
    /// # two_ranks(|ferry, group| group.send(0, &ferry.alloc_from(1, &[5_u32, 6, 7])?)?.wait(), |ferry, group| {
    /// let mut pool = ferry.alloc::<u32>(0, 100)?;
    /// let len = group.incoming(1).wait()? / size_of::<u32>();
    /// group.recv(1, &mut pool.view_mut(..len)?)?;
    /// assert_eq!(ferry.to_vec(&pool.view(..4)?)?, [5, 6, 7, 0]);
    /// # Ok(()) });
    /// ```
    pub fn incoming(&mut self, from: usize) -> Incoming<'_> {
        Incoming::new(self, Some(from))
    }

    /// The next message from whichever rank sends first. Ranks that are all
    /// sending are found in turn. One that has left is passed over, unless all have.
    ///
    /// ```
    /// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
    /// # two_ranks(|ferry, group| group.send(0, &ferry.alloc_from(1, &[5_u32, 6, 7])?)?.wait(), |ferry, group| {
    /// let (rank, bytes) = group.incoming_from_any().wait()?;
    /// assert_eq!((rank, bytes), (1, 12));
    /// let request = group.recv_new::<u32>(rank)?;
    /// # Ok(()) });
    /// ```
    pub fn incoming_from_any(&mut self) -> IncomingFromAny<'_> {
        IncomingFromAny(Incoming::new(self, None))
    }

    /// Receives the next message from rank `from` into a new buffer of its length. It waits without limit.
    ///
    /// ```
    /// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
    /// # two_ranks(|ferry, group| group.send(0, &ferry.alloc_from(1, &[5_u32, 6, 7])?)?.wait(), |ferry, group| {
    /// assert_eq!(ferry.to_vec(&group.recv_new::<u32>(1)?)?, [5, 6, 7]);
    /// # Ok(()) });
    /// ```
    ///
    /// # Errors
    /// As [`Incoming::recv`].
    pub fn recv_new<T: Pod>(&mut self, from: usize) -> Result<DeviceBuffer<T>> {
        self.incoming(from).recv()
    }
}

fn answer(received: Result<Result<Announcement>, oneshot::RecvError>) -> Result<Announcement> {
    received.unwrap_or_else(|_| {
        Err(Error::unavailable(
            "the group's thread has stopped; form a new group",
        ))
    })
}

impl<'a> Incoming<'a> {
    fn new(group: &'a mut Group, from: Option<usize>) -> Self {
        Self {
            group,
            from,
            cancellation: Arc::default(),
            posted: None,
        }
    }
}

impl Incoming<'_> {
    /// What another thread can cancel it with.
    ///
    /// ```
    /// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
    /// # two_ranks(|ferry, group| Ok(assert_eq!(ferry.to_vec(&group.recv_new::<u32>(0)?)?, [1])), |ferry, group| {
    /// let incoming = group.incoming(1);
    /// let canceller = incoming.canceller();
    /// std::thread::spawn(move || canceller.cancel());
    /// assert!(matches!(incoming.wait(), Err(gpuferry::Error::WaitCancelled { .. })));
    /// # group.send(1, &ferry.alloc_from::<u32>(0, &[1])?)?;
    /// # Ok(()) });
    /// ```
    pub fn canceller(&self) -> Canceller {
        Canceller(self.cancellation.clone())
    }

    /// Gives the sender's rank, and the length.
    fn wait_in_place(&mut self) -> Result<(usize, usize)> {
        let announcement = match self.posted.take() {
            Some(posted) => answer(pollster::block_on(posted)),
            None => {
                self.group.threads.finish([GroupThread::Listener]);
                let Group { ferry, member, .. } = &*self.group;
                let listen = || member.listen(self.from, &self.cancellation);
                self.group.call(&ferry.engine.runtime().scope(), listen)
            }
        };
        self.group.member.accept(announcement?)
    }

    fn poll_in_place(&mut self, task: &mut Context<'_>) -> Poll<Result<(usize, usize)>> {
        let from = self.from;
        let Self {
            group,
            cancellation,
            posted,
            ..
        } = self;
        let receiver = posted.get_or_insert_with(|| {
            let for_task = cancellation.clone();
            let listen = move |_: &_, member: &Member| member.listen(from, &for_task);
            let receiver = group.on_thread(GroupThread::Listener, listen);
            group.threads.listening = Some(cancellation.clone());
            receiver
        });
        let received = ready!(Pin::new(receiver).poll(task));
        *posted = None;
        Poll::Ready(group.member.accept(answer(received)?))
    }

    /// Blocks until the rank is sending, and gives the message's length in bytes.
    ///
    /// # Errors
    /// [`Error::WaitCancelled`]; [`Error::Invalid`] for a bad rank, or one that is making another call
    /// than a send; and whatever has ended the group.
    pub fn wait(mut self) -> Result<usize> {
        Ok(self.wait_in_place()?.1)
    }

    /// Waits, and then receives the message into a new buffer. Only the wait can be cancelled.
    ///
    /// # Errors
    /// As [`Incoming::wait`] and [`Group::recv`]. If the message is not whole elements, or there is no
    /// room for it, it stays to be received.
    pub fn recv<T: Pod>(mut self) -> Result<DeviceBuffer<T>> {
        let (from, bytes) = self.wait_in_place()?;
        if !bytes.is_multiple_of(size_of::<T>()) {
            return Err(Error::invalid(format!(
                "rank {from} is sending {bytes} bytes, which are not whole elements of {}; receive them as another type",
                size_of::<T>()
            )));
        }
        let mut buffer = self
            .group
            .ferry
            .alloc_unfilled(self.group.gpu(), bytes / size_of::<T>().max(1))?;
        self.group
            .blocking(|group| group.recv(from, &mut buffer))?
            .wait()?;
        Ok(buffer)
    }
}

/// Has the outcome of [`Incoming::wait`].
impl Future for Incoming<'_> {
    type Output = Result<usize>;

    fn poll(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Result<usize>> {
        self.get_mut()
            .poll_in_place(task)
            .map_ok(|(_, bytes)| bytes)
    }
}

impl IncomingFromAny<'_> {
    /// As [`Incoming::canceller`].
    pub fn canceller(&self) -> Canceller {
        self.0.canceller()
    }

    /// Blocks until some rank is sending. See [`Group::incoming_from_any`] for an example.
    ///
    /// # Errors
    /// As [`Incoming::wait`], and [`Error::Invalid`] in a group of one.
    pub fn wait(mut self) -> Result<(usize, usize)> {
        self.0.wait_in_place()
    }
}

/// Has the outcome of [`IncomingFromAny::wait`].
impl Future for IncomingFromAny<'_> {
    type Output = Result<(usize, usize)>;

    fn poll(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().0.poll_in_place(task)
    }
}

impl Drop for Incoming<'_> {
    fn drop(&mut self) {
        self.cancellation.cancel();
    }
}

impl fmt::Debug for Incoming<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming")
            .field("from", &self.from)
            .finish_non_exhaustive()
    }
}
