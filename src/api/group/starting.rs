//! Messages that a group's thread makes, and how they keep their place among the launches of a caller's graph.
//!
//! That thread queues nothing until the peer comes, and a launch may come first. So a send takes its bytes at once, and a receive
//! [reserves](Reservation) its memory. Neither costs anything unless a graph uses that memory.

use std::sync::Arc;

use bytemuck::Pod;

use super::Group;
use super::exit::StartedSend;
use super::messages::MessageCall;
use super::threads::GroupThread;
use crate::api::transfer::Lend;
use crate::api::{Ferry, Receipt, Transfer};
use crate::device::Reservation;
use crate::engine::Options;
use crate::error::Result;
use crate::executor::{Buffers, Job};
use crate::lifetime::Reserved;
use crate::memory::{Borrower, Destination, DeviceBuffer, Source, Within};
use crate::peers::{Caller, Lane, Member};

impl Group {
    /// Gives `None`, and does not `prepare`, while no graph has any of the instance's calls.
    pub(super) fn prepare_for_launches<'a, R>(
        &'a self,
        prepare: impl FnOnce(&Borrower<'a>) -> Result<Option<R>>,
    ) -> Result<Option<R>> {
        match self.ferry.engine.runtime().has_graphs() {
            true => prepare(&self.ferry.borrower()),
            false => Ok(None),
        }
    }

    /// A copy of `src` as it is now, if a launch could overwrite that.
    fn snapshot<T>(&self, src: &impl Source<T>) -> Result<Option<DeviceBuffer<u8>>> {
        self.prepare_for_launches(|borrower| {
            let src = src.lend(borrower)?;
            if !Buffers::new(Some(&src), &[], &[]).are_used_by_a_graph() {
                return Ok(None);
            }
            self.member.check_on_our_gpu(&src)?;
            let (engine, snapshot) = (
                &self.ferry.engine,
                self.ferry.alloc_unfilled(self.gpu(), src.bytes)?,
            );
            let dst = snapshot.region();
            let job = Job {
                streams: &self.ferry.options.streams,
                makes_streams_wait: false,
                ..Job::whole(&src, &dst, engine.runtime().timeout)
            };
            engine.copy(&borrower.scope, &Options::default(), &job)?;
            drop(dst);
            Ok(Some(snapshot))
        })
    }

    /// Has the lane's thread make the call, with buffers that the transfer then owns.
    pub(super) fn start_call<B: Send + 'static>(
        &mut self,
        lane: (usize, Lane),
        mut buffers: B,
        lending: (Lend<B>, bool),
        reservation: Option<Arc<Reservation>>,
        make: impl FnOnce(&MessageCall, &mut B) -> Result<(Receipt, usize)> + Send + 'static,
    ) -> Transfer<B> {
        let (reporter, posting) = self.ferry.engine.unreported.watch_message(reservation);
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

    /// The same for a receive, whose memory is `reserved` if a graph uses it.
    pub(super) fn start_reserved<B: Send + 'static>(
        &mut self,
        from: usize,
        buffers: B,
        lending: (Lend<B>, bool),
        reserved: Result<Option<Reserved>>,
        make: impl FnOnce(&MessageCall, &mut B) -> Result<(Receipt, usize)> + Send + 'static,
    ) -> Transfer<B> {
        let reservation = match &reserved {
            Ok(Some(reserved)) => Some(reserved.reservation.clone()),
            _ => None,
        };
        let make = move |call: &MessageCall, buffers: &mut B| match reserved {
            Ok(None) => make(call, buffers),
            Ok(Some(reserved)) => reserved.end(make(call, buffers)),
            // This tells the peer.
            Err(error) => call.make(|_| Err(error)),
        };
        self.start_call((from, Lane::Recv), buffers, lending, reservation, make)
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

    /// [`Group::send`] for async code: it owns `src` and does not block. Errors come from the
    /// transfer, and `src` is then dropped. If the transfer is dropped, the message is still sent,
    /// also if the group is dropped or the process exits.
    ///
    /// If `src` is one of gpuferry's buffers and a graph of yours can write to it, the message is sent from a copy, which takes as much memory again.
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
        let snapshot = self.snapshot(&src);
        let lend: Lend<S> = |src, borrower| Ok(vec![S::lend(src, borrower)?]);
        let lending = (lend, S::is_tracked(Within));
        let make = move |call: &MessageCall, src: &mut S| match snapshot {
            Ok(None) => call.make(|borrower| lend(src, borrower)),
            Ok(Some(snapshot)) => {
                call.without_streams(|call| call.make(|_| Ok(vec![snapshot.region()])))
            }
            // This tells the peer.
            Err(error) => call.make(|_| Err(error)),
        };
        self.start_call((to, Lane::Send), src, lending, None, make)
    }

    /// [`Group::recv`] for async code: it owns `dst` and does not block. Errors come from the
    /// transfer, and `dst` is then dropped. If the transfer is dropped, the message is still taken,
    /// so later ones stay aligned.
    ///
    /// If `dst` is one of gpuferry's buffers, launching a graph that uses it before the message has arrived fails the transfer, and makes that launch's outputs unreadable.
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
        mut dst: D,
    ) -> Transfer<D> {
        let reserved = self.prepare_for_launches(|borrower| {
            let dst = [dst.lend_mut(borrower)?];
            let uses = Buffers::new(None, &dst, &[]).as_captured();
            borrower.runtime.reserve(&borrower.scope, uses)
        });
        let lend: Lend<D> = |dst, borrower| Ok(vec![dst.lend_mut(borrower)?]);
        let lending = (lend, D::is_tracked(Within));
        self.start_reserved(from, dst, lending, reserved, move |call, dst| {
            call.make(|borrower| lend(dst, borrower))
        })
    }
}
