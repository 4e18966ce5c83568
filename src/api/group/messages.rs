//! A group's sends and receives, as one thread makes them.

use bytemuck::Pod;

use super::Group;
use super::threads::GroupThread;
use crate::api::{Ferry, Receipt};
use crate::error::Result;
use crate::memory::{Borrower, Destination, Region, Source};
use crate::peers::{CallContext, Caller, ElementTypes, Lane, Member};

/// One send, one receive, or a send and then a receive, about to be made on this thread.
pub(super) struct MessageCall<'a> {
    pub ferry: &'a Ferry,
    pub member: &'a Member,
    pub lanes: &'a [(usize, Lane)],
    pub types: ElementTypes,
    pub caller: Caller,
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

    /// For a send whose bytes were taken when it was started. It must not wait for what the named streams have been given since.
    pub fn without_streams<R>(&self, make: impl FnOnce(&MessageCall) -> R) -> R {
        let ferry = &self
            .ferry
            .with_options(|options| options.streams = Default::default());
        make(&MessageCall { ferry, ..*self })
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
}
