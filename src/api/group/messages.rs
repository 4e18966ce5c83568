//! A group's sends and receives, blocking or started.

use bytemuck::Pod;

use super::Group;
use super::exit::StartedSend;
use super::threads::GroupThread;
use crate::api::transfer::Lend;
use crate::api::{Ferry, Receipt, Transfer};
use crate::error::Result;
use crate::memory::{Borrower, Destination, Region, Source, Within};
use crate::peers::{CallContext, Caller, ElementTypes, Lane, Member};

/// One send, one receive, or a send and then a receive, about to be made on this thread.
pub(super) struct MessageCall<'a> {
    pub ferry: &'a Ferry,
    pub member: &'a Member,
    lanes: &'a [(usize, Lane)],
    types: ElementTypes,
    caller: Caller,
}

impl<'a> MessageCall<'a> {
    /// `lend` gives the memory for each lane. If it fails, the peers are told. It gives the bytes moved too.
    pub fn make<'b>(
        &self,
        lend: impl FnOnce(&Borrower<'b>) -> Result<Vec<Region<'b>>>,
    ) -> Result<(Receipt, usize)>
    where
        'a: 'b,
    {
        let borrower = self.ferry.borrower();
        let lent = lend(&borrower);
        self.make_lent(&borrower, lent)
    }

    fn make_lent(
        &self,
        borrower: &Borrower,
        lent: Result<Vec<Region>>,
    ) -> Result<(Receipt, usize)> {
        let bytes = lent.iter().flatten().map(|region| region.bytes).sum();
        let context = CallContext {
            borrower,
            options: &self.ferry.options,
            types: self.types,
            caller: self.caller,
        };
        let (route, completion) = self.member.exchange(context, self.lanes, lent)?;
        Ok((self.ferry.receipt(Some(route), completion), bytes))
    }
}

impl Group {
    /// Makes the call on the caller's thread, after the messages that were started in its lanes.
    pub(super) fn call_now<'a>(
        &'a self,
        lanes: &'a [(usize, Lane)],
        make: impl FnOnce(&MessageCall<'a>) -> Result<(Receipt, usize)>,
    ) -> Result<Receipt> {
        self.threads.finish(
            lanes
                .iter()
                .map(|&(rank, lane)| GroupThread::Lane(rank, lane)),
        );
        let call = MessageCall {
            ferry: &self.ferry,
            member: &self.member,
            lanes,
            types: self.types,
            caller: Caller::Blocked,
        };
        Ok(self
            .call(&self.ferry.engine.runtime().scope(), || make(&call))?
            .0)
    }

    /// The same in whichever form the group and the streams call for. `lend` gives the memory for each lane.
    fn move_messages<'a>(
        &'a self,
        lanes: &[(usize, Lane)],
        lend: impl FnOnce(&Borrower<'a>) -> Result<Vec<Region<'a>>>,
    ) -> Result<Receipt> {
        let borrower = self.ferry.borrower_for_captures();
        let lent = lend(&borrower);
        match self.kernels_for(&borrower)? {
            Some(kernels) => self.launch_messages(&borrower, kernels, lanes, lent),
            None => self.call_now(lanes, |call| call.make_lent(&borrower, lent)),
        }
    }

    /// Has the lane's thread make the call, with buffers that the transfer then owns.
    pub(super) fn start_call<B: Send + 'static>(
        &mut self,
        lane: (usize, Lane),
        mut buffers: B,
        lending: (Lend<B>, bool),
        make: impl FnOnce(&MessageCall, &mut B) -> Result<(Receipt, usize)> + Send + 'static,
    ) -> Transfer<B> {
        let (reporter, posting) = self.ferry.engine.unreported.watch_message();
        let (worker, types) = (GroupThread::Lane(lane.0, lane.1), self.types);
        let started = self.member.mesh.note_started(lane.0, lane.1);
        let holds_exit = (lane.1 == Lane::Send).then(StartedSend::new);
        let queue = move |ferry: &Ferry, member: &Member| {
            let call = MessageCall {
                ferry,
                member,
                lanes: &[lane],
                types,
                caller: Caller::Free,
            };
            let made = make(&call, &mut buffers)?;
            drop((started, holds_exit));
            Ok(Transfer::running(ferry, made, buffers, lending))
        };
        let queued = self.on_thread(worker, move |ferry, member| {
            queue(ferry, member).inspect_err(|error| posting.fail(error))
        });
        Transfer::posted(queued, reporter)
    }

    fn start<B: Send + 'static>(
        &mut self,
        lane: (usize, Lane),
        buffer: B,
        lend: Lend<B>,
        is_tracked: bool,
    ) -> Transfer<B> {
        self.start_call(lane, buffer, (lend, is_tracked), move |call, buffer| {
            call.make(|borrower| lend(buffer, borrower))
        })
    }

    pub(super) fn on_thread<R: Send + 'static>(
        &mut self,
        worker: GroupThread,
        work: impl FnOnce(&Ferry, &Member) -> Result<R> + Send + 'static,
    ) -> oneshot::Receiver<Result<R>> {
        let (ferry, member) = (self.ferry.clone(), self.member.clone());
        let (sender, receiver) = oneshot::channel();
        let task = Box::new(move || {
            let outcome = work(&ferry, &member);
            // Let go first, so that whoever drops the group after this is its last owner.
            drop((member, ferry));
            _ = sender.send(outcome);
        });
        // The peer would wait for a call that no thread is there to make.
        if let Err(error) = self.threads.run(worker, task) {
            self.member.end(error);
        }
        receiver
    }

    /// Sends `src` to rank `to`. It is ordered as [`Ferry::copy`] is, and blocks until that rank
    /// is receiving and the bytes have left.
    ///
    /// ```
    /// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
    /// # two_ranks(|ferry, group| Ok(assert_eq!(ferry.to_vec(&group.recv_new::<u32>(0)?)?, [1, 2])), |ferry, group| {
    /// let buffer = ferry.alloc_from::<u32>(0, &[1, 2])?;
    /// group.send(1, &buffer)?; // rank 1 calls `recv`
    /// # Ok(()) });
    /// ```
    ///
    /// # Errors
    /// [`Error::LengthMismatch`](crate::Error::LengthMismatch); [`Error::Invalid`](crate::Error::Invalid) for a bad rank, memory that is not on the
    /// group's GPU, or a peer that is not receiving or has a bad argument itself; and whatever has ended the group.
    pub fn send<T: Pod>(&mut self, to: usize, src: &impl Source<T>) -> Result<Receipt> {
        self.move_messages(&[(to, Lane::Send)], |borrower| {
            Ok(vec![src.lend(borrower)?])
        })
    }

    /// Receives into `dst` from rank `from`. It is ordered as [`Ferry::copy`] is, and blocks until that
    /// rank is sending. It returns once the bytes have arrived.
    ///
    /// ```
    /// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
    /// # two_ranks(|ferry, group| group.send(0, &ferry.alloc_from(1, &[5_u32, 6, 7])?)?.wait(), |ferry, group| {
    /// let mut buffer = ferry.alloc::<u32>(0, 3)?;
    /// group.recv(1, &mut buffer)?; // rank 1 calls `send`
    /// assert_eq!(ferry.to_vec(&buffer)?, [5, 6, 7]);
    /// # Ok(()) });
    /// ```
    ///
    /// # Errors
    /// As [`Group::send`].
    pub fn recv<T: Pod>(&mut self, from: usize, dst: &mut impl Destination<T>) -> Result<Receipt> {
        self.move_messages(&[(from, Lane::Recv)], |borrower| {
            Ok(vec![dst.lend_mut(borrower)?])
        })
    }

    /// Sends and receives at once, so that a pair or a ring of ranks can all do so together.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let mut buffer = ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?;
    /// # let mut group = ferry.join_group(&ferry.ticket()?, 0, 1, 0)?;
    /// let next = (group.rank() + 1) % group.size();
    /// let previous = (group.rank() + group.size() - 1) % group.size();
    /// let mut received = ferry.alloc::<u32>(0, 4)?;
    /// group.exchange(next, &buffer, previous, &mut received)?;
    /// assert_eq!(ferry.to_vec(&received)?, [1, 2, 3, 4]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Group::send`]. If only one of two peers disagrees, the other's message still moves.
    pub fn exchange<T: Pod>(
        &mut self,
        to: usize,
        src: &impl Source<T>,
        from: usize,
        dst: &mut impl Destination<T>,
    ) -> Result<Receipt> {
        self.move_messages(&[(to, Lane::Send), (from, Lane::Recv)], |borrower| {
            Ok(vec![src.lend(borrower)?, dst.lend_mut(borrower)?])
        })
    }

    /// [`Group::send`] for async code: it owns `src` and does not block. Errors come from the
    /// transfer, and `src` is then dropped. If the transfer is dropped, the message is still sent,
    /// also if the group is dropped or the process exits.
    ///
    /// ```
    /// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
    /// # two_ranks(|ferry, group| Ok(assert_eq!(ferry.to_vec(&group.recv_new::<u32>(0)?)?, [1, 2])), |ferry, group| {
    /// let transfer = group.start_send(1, ferry.alloc_from::<u32>(0, &[1, 2])?);
    /// let buffer = transfer.wait()?; // or `.await`
    /// # Ok(()) });
    /// ```
    pub fn start_send<T: Pod, S: Source<T> + Send + 'static>(
        &mut self,
        to: usize,
        src: S,
    ) -> Transfer<S> {
        self.start(
            (to, Lane::Send),
            src,
            |src, borrower| Ok(vec![S::lend(src, borrower)?]),
            S::is_tracked(Within),
        )
    }

    /// [`Group::recv`] for async code: it owns `dst` and does not block. Errors come from the
    /// transfer, and `dst` is then dropped. If the transfer is dropped, the message is still taken,
    /// so later ones stay aligned.
    ///
    /// ```
    /// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
    /// # two_ranks(|ferry, group| group.send(0, &ferry.alloc_from(1, &[5_u32, 6, 7])?)?.wait(), |ferry, group| {
    /// let buffer = group.start_recv(1, ferry.alloc::<u32>(0, 3)?).wait()?; // or `.await`
    /// assert_eq!(ferry.to_vec(&buffer)?, [5, 6, 7]);
    /// # Ok(()) });
    /// ```
    pub fn start_recv<T: Pod, D: Destination<T> + Send + 'static>(
        &mut self,
        from: usize,
        dst: D,
    ) -> Transfer<D> {
        self.start(
            (from, Lane::Recv),
            dst,
            |dst, borrower| Ok(vec![dst.lend_mut(borrower)?]),
            D::is_tracked(Within),
        )
    }
}
