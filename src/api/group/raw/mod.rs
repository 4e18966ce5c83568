//! A group's calls on raw addresses and streams, several at a time, as NCCL's C API makes them.
//!
//! All of the calls are checked first (`check`), so a bad argument leaves no trace. The collectives then run in
//! their order, some between `conversions`, and last the `messages` run side by side.

mod check;
mod conversions;
mod messages;

use std::ops::Range;

use smallvec::SmallVec;

use super::Group;
use super::threads::side_by_side;
use crate::api::Collective;
use crate::driver::Piece;
use crate::error::{Error, Result};
use crate::executor::BoundCall;
use crate::memory::fenced_through;
use crate::peers::GroupKernels;
pub use conversions::{Conversion, Factor, Float8};

/// One call for [`Group::run_raw`], which has an example.
#[derive(Clone, Debug)]
pub struct RawCall {
    /// What it does.
    pub operation: RawOperation,
    /// The `CUstream` that it is ordered with. Null, 1 and 2 all give the legacy default stream.
    pub stream: u64,
}

/// What a [`RawCall`] does. Each buffer is a range of addresses: in the GPU's memory, managed or pinned.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are the named method's arguments")]
pub enum RawOperation {
    /// As [`Group::send`]. A rank may send to itself, if it receives that in the same list of calls.
    Send { to: usize, src: Range<u64> },
    /// As [`Group::recv`].
    Recv { from: usize, dst: Range<u64> },
    /// As [`Group::collective`], or with a `root` as [`Group::collective_with_root`]. The buffers may overlap as they may there, and
    /// each rank of an all-reduce chooses for itself whether they are one.
    Collective {
        collective: Collective<u8>,
        root: Option<usize>,
        input: Range<u64>,
        output: Range<u64>,
        conversion: Conversion,
    },
}

/// Each of the calls' streams once. All of the calls run on the first.
fn streams_of(calls: &[RawCall]) -> SmallVec<[u64; 2]> {
    let mut streams = SmallVec::new();
    for call in calls {
        if !streams.contains(&call.stream) {
            streams.push(call.stream);
        }
    }
    streams
}

impl Group {
    /// Makes several calls as one, on memory and streams that are given as numbers. It is for bindings with NCCL's rules,
    /// and switches the [queued form](Group::set_queued) on.
    ///
    /// The calls come after the work on all of their streams, and before the later work on those. The collectives run
    /// first, in order. The messages then run side by side: those to one rank, or from one, keep their order, and wait for no other.
    /// Each matches one send or receive of the peer's, however the peer has listed its own. One kernel takes
    /// 32 messages. Beyond that they go in turns, the first of each peer and direction before the second of any.
    ///
    /// A call with no bytes does nothing, and matches no call of a peer's.
    ///
    /// ```
    /// # use gpuferry::{Ferry, Group, RawCall, RawOperation};
    /// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
    /// fn swap(ferry: &Ferry, group: &mut Group) -> gpuferry::Result<()> {
    ///     let (peer, stream) = (1 - group.rank(), ferry.stream(group.gpu())?);
    ///     let mut buffer = ferry.alloc_from(group.gpu(), &[group.rank() as u8, 9])?;
    ///     buffer.use_on(&stream, |start| {
    ///         let calls = [
    ///             RawOperation::Recv { from: peer, dst: start + 1..start + 2 },
    ///             RawOperation::Send { to: peer, src: start..start + 1 },
    ///         ];
    ///         let stream = stream.as_raw() as u64;
    ///         // SAFETY: `use_on` orders the buffer's other users with the stream.
    ///         unsafe { group.run_raw(&calls.map(|operation| RawCall { operation, stream })) }
    ///     })??;
    ///     assert_eq!(ferry.to_vec(&buffer)?[1], peer as u8);
    ///     Ok(())
    /// }
    /// # two_ranks(swap, swap);
    /// ```
    ///
    /// # Safety
    /// - Each stream is a live one of the primary context of the group's GPU.
    /// - Until the streams have passed the calls, or the last launch of a graph that has them, the buffers and the factors
    ///   stay allocated. Nothing else writes them meanwhile, or reads those that are written.
    ///
    /// # Errors
    /// After [`Error::Invalid`] for a bad argument, or [`Error::Capturing`] where the host must run the calls, no call
    /// has been made and no peer has been told. A call that fails ends the group, and a later failure shows in a [`Watchdog`](crate::Watchdog).
    pub unsafe fn run_raw(&mut self, calls: &[RawCall]) -> Result<()> {
        self.check_raw(calls)?;
        self.run_checked(calls)
    }

    /// [`Group::run_raw`] for several groups at once. They may be ranks of each other, so that one thread drives
    /// all of its GPUs. If a rank could block until another has begun, each gets a thread for the call.
    ///
    /// ```
    /// # use gpuferry::{Collective, Conversion, Ferry, Group, RawCall, RawOperation, Reduction, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let (ticket, streams) = (ferry.ticket()?, [ferry.stream(0)?, ferry.stream(1)?]);
    /// # let join = |rank| ferry.join_group(&ticket, rank, 2, rank).unwrap();
    /// # let (mut first, mut second) = std::thread::scope(|threads| { let other = threads.spawn(|| join(1)); (join(0), other.join().unwrap()) });
    /// let mut buffers = [ferry.alloc_from(0, &[3_u8])?, ferry.alloc_from(1, &[4_u8])?];
    /// let calls = [0, 1].map(|gpu| {
    ///     let start = buffers[gpu].use_on(&streams[gpu], |start| start).unwrap();
    ///     let (input, output, conversion) = (start..start + 1, start..start + 1, Conversion::default());
    ///     let collective = Collective::all_reduce(Reduction::Sum);
    ///     let operation = RawOperation::Collective { collective, root: None, input, output, conversion };
    ///     [RawCall { operation, stream: streams[gpu].as_raw() as u64 }]
    /// });
    /// // SAFETY: nothing else uses the buffers until both streams have been waited for.
    /// unsafe { Group::run_raw_together(&mut [(&mut first, &calls[0]), (&mut second, &calls[1])]) }?;
    /// streams.iter().try_for_each(|stream| ferry.record(stream)?.wait())?;
    /// assert_eq!(ferry.to_vec(&buffers[1])?, [7]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Safety
    /// As [`Group::run_raw`].
    ///
    /// # Errors
    /// The first group's that has one. After a bad argument, no group has made any call.
    pub unsafe fn run_raw_together(lists: &mut [(&mut Self, &[RawCall])]) -> Result<()> {
        let mut may_block = false;
        for (group, calls) in &mut *lists {
            may_block |= group.check_raw(calls)?;
        }
        let engine = match lists {
            [] => return Ok(()),
            [(group, calls)] => return group.run_checked(calls),
            [(group, _), ..] => group.ferry.engine.clone(),
        };
        let runs = (lists.iter_mut()).map(|(group, calls)| || group.run_checked(calls));
        if may_block {
            return side_by_side(runs);
        }
        let (runtime, operation) = (engine.runtime(), "a call that waits for kernels");
        let _gate = (runtime.driver.launch_gate().for_launch(runtime.timeout))
            .ok_or_else(|| Error::timeout(None, operation, runtime.timeout))?;
        // The ranks that have begun are not left waiting for those behind one that fails.
        let outcomes = Vec::from_iter(runs.map(|mut run| run()));
        outcomes.into_iter().collect()
    }

    fn run_checked(&mut self, calls: &[RawCall]) -> Result<()> {
        let streams = streams_of(calls);
        let Some((&stream, others)) = streams.split_first() else {
            return Ok(());
        };
        (others.iter()).try_for_each(|&other| self.order_streams([other, stream]))?;
        let outcome = (calls.iter())
            .try_for_each(|call| self.run_if_a_collective(&call.operation, stream))
            .and_then(|()| self.run_raw_messages(calls, stream))
            .map_err(|error| match error {
                Error::Capturing { .. } => error,
                // The peers go on to the calls behind the one that has failed.
                _ => self.member.end(error),
            });
        // Also after a failure, since a capture cannot end while a stream of it is not joined back.
        outcome.and((others.iter()).try_for_each(|&other| self.order_streams([stream, other])))
    }

    /// Makes the second stream wait for the first.
    fn order_streams(&self, streams: [u64; 2]) -> Result<()> {
        let runtime = self.ferry.engine.runtime();
        let (scope, device) = (runtime.scope(), runtime.device(self.gpu())?);
        let [earlier, later] = streams.map(fenced_through);
        (device.record(&scope, earlier)?).order_before(&scope, device, later)
    }

    /// The input and the output, each empty unless this rank has it.
    fn own_ends(
        &self,
        collective: &Collective<u8>,
        root: Option<usize>,
        ends: [&Range<u64>; 2],
    ) -> [Range<u64>; 2] {
        let has = collective.description.buffers_of(self.rank(), root);
        [0, 1].map(|side| if has[side] { ends[side].clone() } else { 0..0 })
    }

    fn run_if_a_collective(&mut self, operation: &RawOperation, stream: u64) -> Result<()> {
        let RawOperation::Collective {
            ref collective,
            root,
            ref input,
            ref output,
            conversion,
        } = *operation
        else {
            return Ok(());
        };
        let ends = self.own_ends(collective, root, [input, output]);
        if ends.iter().all(Range::is_empty) && collective.description.has_even_parts() {
            Ok(())
        } else if conversion == Conversion::default() {
            self.run_raw_collective((collective, root), ends, stream)
        } else {
            self.run_converted((collective, root, conversion), ends, stream)
        }
    }

    fn run_raw_collective(
        &mut self,
        (collective, root): (&Collective<u8>, Option<usize>),
        [mut input, output]: [Range<u64>; 2],
        stream: u64,
    ) -> Result<()> {
        // Where the host runs an all-reduce, it is in place in every rank or in none.
        let is_by_host = self.kernels_if_queued().is_none();
        if is_by_host && collective.description.is_an_all_reduce() {
            self.copy_on(stream, &input, output.start)?;
            input = output.clone();
        }
        let gpu = self.gpu();
        let made = self.run_collective(collective, root, false, |borrower| {
            let on_stream = borrower.raw_stream(gpu, stream)?;
            Ok((Some(on_stream.at(&input)), on_stream.at(&output)))
        });
        made.map(drop)
    }

    /// For a launch whose buffers are ordered through `stream` alone.
    fn launch_on(&self, stream: u64, kernels: &GroupKernels, call: &BoundCall) -> Result<()> {
        let borrower = self.ferry.borrower_for_captures();
        let (on_stream, context) = (
            borrower.raw_stream(self.gpu(), stream)?,
            self.context(&borrower),
        );
        let launch = || self.member.launch(context, kernels, call, [&on_stream; 2]);
        self.call(&borrower.scope, launch).map(drop)
    }

    /// A plain copy within the GPU, unless both ends are one.
    fn copy_on(&self, stream: u64, src: &Range<u64>, dst: u64) -> Result<()> {
        let runtime = self.ferry.engine.runtime();
        let piece = Piece {
            dst,
            src: src.start,
            bytes: (src.end - src.start) as usize,
        };
        if piece.src == piece.dst {
            return Ok(());
        }
        let device = runtime.device(self.gpu())?;
        device.call(&runtime.scope(), "queuing a copy", |driver| {
            driver.copy(piece, fenced_through(stream))
        })
    }
}
