//! A member's calls as kernels. The members swap no headers for those: each slot's flag has a hash of its call.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use super::blame::{Blame, had_a_bad_input, has_left, is_corrupted, is_late};
use super::calls::CallContext;
use super::collectives::Agreed;
use super::header::{ElementTypes, Signature};
use super::lane::Lane;
use super::member::Member;
use super::pages::Pages;
use crate::device::Explain;
use crate::driver::ContextScope;
use crate::driver::rank_program::Cause;
use crate::engine::Completion;
use crate::error::{Error, Result};
use crate::executor::{BoundCall, Buffers, Extent, KernelCall, KernelRank, KernelTask};
use crate::memory::Region;
use crate::plan::request::End;
use crate::plan::shape::{Kind, Shape};
use crate::route::Runner;

/// What a member's host knows of the others, once the group has formed. It knows more than a kernel does of why a rank is gone.
#[derive(Clone, Default)]
pub(super) struct LostMembers(Arc<OnceLock<Weak<Pages>>>);

impl LostMembers {
    fn why_gone(&self, rank: usize) -> Option<Error> {
        let pages = self.0.get()?.upgrade()?;
        let failure = pages.look_for_failure().cloned();
        failure.or_else(|| pages.has_left(rank).then(|| has_left(rank)))
    }

    pub fn explain(&self, own_rank: usize, deadline: Duration) -> Explain {
        let lost = self.clone();
        Box::new(move |failure, abort_cause| {
            let (peer, finder) = (failure.peer, failure.finder);
            let cause = match failure.cause {
                Cause::Aborted => (abort_cause.cloned())
                    .or_else(|| lost.why_gone(peer))
                    .unwrap_or_else(|| Blame::of(&has_left(peer), finder).told_by(finder)),
                Cause::Late if finder == own_rank => is_late(peer, deadline),
                Cause::Late => Blame::of(&is_late(peer, deadline), finder).told_by(finder),
                Cause::Mismatched => Error::invalid(format!(
                    "rank {peer} and rank {finder} have queued calls that do not match; make the same calls in the same order, with the same lengths and types"
                )),
                Cause::Corrupted => is_corrupted([peer, finder]),
                Cause::BadInput => had_a_bad_input(finder),
            };
            Error::GroupEnded {
                cause: Arc::new(cause.origin().clone()),
            }
        })
    }
}

pub(crate) struct GroupKernels {
    pub rank: Arc<KernelRank>,
    /// Why copy engines are not used, if they are not.
    engines: Result<()>,
    /// How many queued calls this member has refused, by rank and by lane. The count is part of later calls' hashes, so
    /// that a peer which has made the refused call does not take the next one for it.
    refusals: Vec<[AtomicU64; Lane::ALL.len()]>,
    lost: LostMembers,
}

/// Some bytes of a buffer that go to a rank, or come from one.
pub(crate) struct QueuedMessage {
    pub rank: usize,
    pub lane: Lane,
    pub address: u64,
    pub bytes: usize,
}

impl QueuedMessage {
    pub fn addresses(&self) -> Range<u64> {
        self.address..self.address + self.bytes as u64
    }
}

fn tag_of(call: impl Hash) -> u32 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(call) as u32
}

impl GroupKernels {
    pub(super) fn new(rank: KernelRank, engines: Result<()>, lost: LostMembers) -> Self {
        Self {
            refusals: (0..rank.table.ranks())
                .map(|_| Default::default())
                .collect(),
            rank: Arc::new(rank),
            engines,
            lost,
        }
    }

    pub(super) fn learn_from(&self, pages: &Arc<Pages>) {
        _ = self.lost.0.set(Arc::downgrade(pages));
    }

    /// Makes the streams and the memory of queued calls now. Later, that could block behind a waiting kernel.
    pub fn prepare_to_queue(&self, scope: &ContextScope) -> Result<()> {
        self.rank.stream(scope)?;
        match &self.engines {
            Ok(()) => self.rank.start_staging(scope),
            Err(_) => Ok(()),
        }
    }

    pub fn refuse(&self, calls: impl IntoIterator<Item = (usize, Lane)>) {
        for (rank, lane) in calls {
            self.refusals
                .get(rank)
                .inspect(|lanes| _ = lanes[lane as usize].fetch_add(1, Ordering::Relaxed));
        }
    }

    fn refusals(&self, rank: usize, lane: Lane) -> u64 {
        self.refusals[rank][lane as usize].load(Ordering::Relaxed)
    }

    /// A collective is refused with every other rank at once.
    fn refused_collectives(&self) -> u64 {
        self.refusals((self.rank.rank + 1) % self.refusals.len(), Lane::Collective)
    }

    /// `ends` are this rank's input and output.
    pub fn collective(
        &self,
        agreed: Agreed,
        (signature, types): (Signature, ElementTypes),
        ends: [&Region; 2],
    ) -> KernelCall {
        let Agreed {
            shape,
            extents,
            operator,
        } = agreed;
        let tag = tag_of((
            signature,
            types.of(Lane::Send),
            &extents,
            self.refused_collectives(),
        ));
        KernelCall {
            operator: operator.filter(|_| shape.reduces()),
            tasks: vec![KernelTask {
                shape: Arc::new(shape),
                extents,
                ends: ends.map(|end| end.address),
                tag,
            }],
            algorithm: None,
        }
    }

    /// Those of one rank and lane run in this order. What a rank sends to itself it also receives. They are the parts of
    /// a collective if that has a `signature`.
    pub fn messages(
        &self,
        messages: &[QueuedMessage],
        signature: Option<Signature>,
        types: ElementTypes,
    ) -> KernelCall {
        let own = self.rank.rank;
        let is_from_itself =
            |message: &&QueuedMessage| (message.rank, message.lane) == (own, Lane::Recv);
        let mut from_itself = messages.iter().filter(is_from_itself);
        let task = |message: &QueuedMessage| {
            let QueuedMessage {
                rank,
                lane,
                address,
                bytes,
            } = *message;
            let (from, to) = if lane == Lane::Send {
                (own, rank)
            } else {
                (rank, own)
            };
            let received = (rank == own).then(|| from_itself.next()).flatten();
            let refusals =
                signature.map_or_else(|| self.refusals(rank, lane), |_| self.refused_collectives());
            KernelTask {
                shape: Arc::new(Shape {
                    kind: Kind::Gather,
                    inputs: vec![End::plain(from)],
                    outputs: vec![End::plain(to)],
                    is_in_place: false,
                }),
                extents: vec![Extent::new(0, 0, bytes)],
                ends: [
                    address,
                    received.map_or(address, |received| received.address),
                ],
                tag: tag_of((signature, types.of(lane), bytes, refusals)),
            }
        };
        let tasks = messages.iter().filter(|message| !is_from_itself(message));
        KernelCall {
            tasks: tasks.map(task).collect(),
            operator: None,
            algorithm: None,
        }
    }
}

impl Member {
    /// The error says why this group does without the runner.
    pub fn check_runner(&self, runner: Runner) -> Result<&GroupKernels> {
        let kernels = self.mesh.kernels.as_ref().map_err(Error::clone)?;
        match runner {
            Runner::Kernels => Ok(kernels),
            Runner::CopyEngines => kernels.engines.clone().map(|()| kernels),
        }
    }

    /// Puts a call on a stream, or in the graph that its streams are being captured into. `read` is its input, which in
    /// place is `written` too. An error once the kernel may have been launched ends the group.
    pub fn launch(
        &self,
        context: CallContext,
        kernels: &GroupKernels,
        call: &BoundCall,
        [read, written]: [&Region; 2],
    ) -> Result<Completion> {
        let (borrower, streams) = (context.borrower, &context.options.streams);
        let written = std::slice::from_ref(written);
        let buffers = Buffers::new(Some(read), written, streams);
        if borrower.has_met_a_capture()
            && let Some(captured) = buffers.captured_streams(&borrower.scope)?
        {
            borrower.check_slices_may_be_captured()?;
            kernels.rank.capture(
                (&self.mesh.engine.router.executor, &borrower.scope),
                &captured,
                buffers,
                call,
            )?;
            return Ok(Completion::Captured(self.mesh.gpu));
        }
        // Another process cannot be told later that these bytes have turned out to be wrong.
        Buffers::new(Some(read), &[], &[])
            .wait_unless_carried_by(&borrower.scope, &kernels.rank.carrier())?;
        let is_only_written = read.range() == written[0].range();
        let buffers = Buffers::new((!is_only_written).then_some(read), written, streams);
        let queue = || {
            borrower.has_written.set(true);
            self.or_end(kernels.rank.queue(&borrower.scope, buffers, call))
        };
        buffers
            .run_call(&borrower.has_written, queue)
            .map(Completion::Queued)
    }
}
