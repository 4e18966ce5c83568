//! Transfers between processes and hosts. The caller only has to pass a ticket round.

mod batches;
mod canceller;
mod collectives;
#[cfg(feature = "cudarc-nccl")]
mod comm;
mod exit;
mod incoming;
mod messages;
mod queued;
mod raw;
mod split;
mod starting;
mod threads;
mod ticket;
mod watchdog;

use std::fmt;
use std::sync::Arc;

use super::ferry::Ferry;
use crate::driver::ContextScope;
use crate::error::{Error, Result};
use crate::lifetime::Allocation;
use crate::memory::Borrower;
use crate::peers::{CallContext, Caller, ElementTypes, Lane, Member};
use crate::plan::Checking;
use crate::route::Transport;
pub use canceller::Canceller;
pub use incoming::{Incoming, IncomingFromAny};
pub use raw::{Conversion, Factor, Float8, RawCall, RawOperation};
use threads::{GroupThread, Threads};
pub use ticket::Ticket;
pub use watchdog::Watchdog;

/// One rank of a set of processes that send device memory to each other and run collectives, from [`Ferry::join_group`].
///
/// Members on one host reach each other through shared memory, or by CUDA IPC where their GPUs have
/// a peer link that has passed its probe. NCCL reaches other hosts, and is also taken for a message where it is
/// faster. A receipt's route says which [`Transport`] it was.
///
/// Messages from one rank to another match in order, with no tags. Those to and from
/// different ranks, and in opposite directions, go on independently. Nothing is buffered, so ranks
/// that all send first must start their sends, or use [`Group::exchange`].
///
/// The two ends agree on the length before any payload moves. If they differ, both get
/// [`Error::LengthMismatch`] and the group goes on. A dead peer or a missed deadline ends the
/// group, with [`Error::GroupEnded`]. A peer that is merely late gets ten minutes, or the
/// [`Builder::timeout`](crate::Builder::timeout) if one was set: to wait without limit, use
/// [`Group::recv_new`] or [`Group::incoming`].
///
/// Calls block until this rank's part is over, unless they are [queued](Group::set_queued) or captured.
///
/// Dropping it blocks until the calls that were queued or started are over. [`Group::close`] also says
/// whether they were delivered.
pub struct Group {
    pub(crate) ferry: Ferry,
    ticket: Ticket,
    /// For the calls from now on.
    types: ElementTypes,
    is_queued: bool,
    pub(crate) member: Arc<Member>,
    threads: Threads,
    /// For [`Conversion`]s. It is dropped after the member, which waits for the calls that use it.
    scratch: Option<Arc<Allocation>>,
}

pub(crate) fn check_rank(rank: usize, size: usize) -> Result<()> {
    const MOST_RANKS: usize = 1 << 20;
    if rank >= size || size > MOST_RANKS {
        return Err(Error::invalid(format!(
            "there is no rank {rank} in a group of {size}; ranks count from 0, and a group has at most {MOST_RANKS}"
        )));
    }
    Ok(())
}

impl Ferry {
    /// A handle whose groups send to members on this host by `transport` alone, or fail to form.
    /// Forcing the `nccl` route does the same as forcing that transport.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let through_the_host = ferry.with_transport(gpuferry::Transport::SharedMemory);
    /// let group = through_the_host.join_group(&ferry.ticket()?, 0, 1, 0)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn with_transport(&self, transport: Transport) -> Self {
        self.with_options(|options| options.transport = Some(transport))
    }

    /// Becomes rank `rank` of `size`, on `gpu`, and blocks until all have joined and the links on this
    /// host have been probed. The group's messages have this handle's priority, and are ordered with this handle's streams.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let mut buffer = ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?;
    /// let ticket = ferry.ticket()?;
    /// // A thread stands for the other process.
    /// let (other, same_ticket) = (ferry.clone(), ticket.clone());
    /// let rank_1 = std::thread::spawn(move || -> gpuferry::Result<()> {
    ///     let mut group = other.join_group(&same_ticket, 1, 2, 1)?;
    ///     let mut dst = other.alloc::<u32>(1, 4)?;
    ///     group.recv(0, &mut dst)?;
    ///     assert_eq!(other.to_vec(&dst)?, [1, 2, 3, 4]);
    ///     Ok(())
    /// });
    /// let mut group = ferry.join_group(&ticket, 0, 2, 0)?;
    /// group.send(1, &buffer)?.wait()?;
    /// rank_1.join().unwrap()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Timeout`] if some rank does not come, [`Error::MemberLost`] if one comes and goes,
    /// [`Error::Unavailable`] if no transport reaches one, [`Error::Invalid`] for a rank that is out
    /// of range or taken, or a failure of NCCL's.
    pub fn join_group(
        &self,
        ticket: &Ticket,
        rank: usize,
        size: usize,
        gpu: usize,
    ) -> Result<Group> {
        check_rank(rank, size)?;
        let member = Arc::new(Member::join(
            &self.engine,
            &ticket.0,
            (rank, size),
            gpu,
            &self.options,
        )?);
        exit::wait_at_exit_for(&member);
        Ok(Group {
            ferry: self.clone(),
            member,
            ticket: ticket.clone(),
            types: ElementTypes::default(),
            is_queued: false,
            threads: Threads::new(self.engine.runtime(), gpu),
            scratch: None,
        })
    }
}

impl Group {
    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.member.mesh.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.member.mesh.size
    }

    /// The ordinal of this member's GPU, on which its buffers must be.
    pub fn gpu(&self) -> usize {
        self.member.mesh.gpu
    }

    /// Whether this member has the bytes of its blocking calls compared by checksum. See [`Builder::verify`](crate::Builder::verify).
    pub fn is_checked(&self) -> bool {
        self.ferry.engine.router.executor.checking_that_works() != Checking::Off
    }

    /// Names the type of the elements that this member's calls send, and of those that they receive,
    /// from now on. A call for which two members name different types is refused in both, and the group
    /// goes on. `None`, the default, goes with any type. It is for bindings, whose buffers are all bytes.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let mut group = ferry.join_group(&ferry.ticket()?, 0, 1, 0)?;
    /// let (src, mut dst) = (ferry.alloc::<u8>(0, 4)?, ferry.alloc(0, 4)?);
    /// group.set_element_types(Some("float32"), Some("int32"));
    /// assert!(group.exchange(0, &src, 0, &mut dst).is_err());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn set_element_types(&mut self, sent: Option<&str>, received: Option<&str>) {
        self.types = ElementTypes::new(sent, received);
    }

    /// Takes the place of a send `to` one rank, a receive `from` one, or an exchange. Their matching calls
    /// fail and do not wait, and the group goes on. It is for bindings, which find some bad arguments themselves.
    pub fn refuse_messages(&mut self, to: Option<usize>, from: Option<usize>) {
        for (rank, lane) in [(to, Lane::Send), (from, Lane::Recv)] {
            self.threads
                .finish(rank.map(|rank| GroupThread::Lane(rank, lane)));
            self.refuse(rank.map(|rank| (rank, lane)));
        }
    }

    /// The same for a collective.
    pub fn refuse_collective(&mut self) {
        self.refuse(self.lanes_of_a_collective());
    }

    /// Ends the group in every member, as a failure would. Later calls give [`Error::GroupEnded`].
    /// It is for a member that can no longer tell whether it is in step with the others.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let mut group = ferry.join_group(&ferry.ticket()?, 0, 1, 0)?;
    /// group.abort();
    /// let error = group.all_reduce(&mut ferry.alloc::<f32>(0, 1)?, gpuferry::Reduction::Sum).unwrap_err();
    /// assert!(matches!(error, gpuferry::Error::GroupEnded { .. }));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn abort(&mut self) {
        self.member.end(Error::CallCancelled {});
        self.threads.finish(self.threads.busy());
    }

    /// Waits for the messages that were started, and leaves the group, as dropping it does.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let mut group = ferry.join_group(&ferry.ticket()?, 0, 1, 0)?;
    /// drop(group.start_send(1, ferry.alloc::<u8>(0, 4)?)); // there is no rank 1
    /// assert!(group.close().is_err());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Unreported`] if work has failed whose receipt or transfer was dropped.
    pub fn close(self) -> Result<()> {
        let engine = self.ferry.engine.clone();
        drop(self);
        engine
            .unreported
            .report_abandoned(&engine.runtime().scope())
    }

    /// Makes a call on the caller's thread, which can therefore be told of earlier failures.
    fn call<T>(&self, scope: &ContextScope, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let unreported = &self.ferry.engine.unreported;
        let outcome = (self.member.check_not_ended())
            .and_then(|()| unreported.report_abandoned(scope))
            .and_then(|()| call());
        if let Err(ended @ Error::GroupEnded { .. }) = &outcome {
            unreported.note_given(ended);
        }
        outcome
    }

    /// For a call on the caller's thread.
    fn context<'a>(&'a self, borrower: &'a Borrower<'a>) -> CallContext<'a> {
        CallContext {
            borrower,
            options: &self.ferry.options,
            types: self.types,
            caller: Caller::Blocked,
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let busy = self.threads.busy();
        // A panic should not wait for peers.
        if std::thread::panicking() && !busy.is_empty() {
            self.member.end(Error::CallCancelled {});
        }
        self.threads.finish(busy);
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
