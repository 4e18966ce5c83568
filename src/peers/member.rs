//! One rank of a group: what all of its calls share, and how the group ends.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::blame::is_corrupted;
use super::calls::{CallContext, Caller};
use super::invitation::Invitation;
use super::joining::Joining;
use super::lane::Lane;
use super::mesh::Mesh;
use super::outbox::transport_over;
use super::programs::Programs;
use crate::driver::ContextScope;
use crate::driver::kernel::MOST_INPUTS;
use crate::engine::{Engine, Options};
use crate::error::{Error, Result};
use crate::executor::{Buffers, Job};
use crate::memory::Region;
use crate::plan::Checking;
use crate::plan::collective::{RankLink, RankTable};
use crate::plan::speeds::host_link_rate;
use crate::route::{Route, Transport};

/// Several threads may be in its calls at once, but only one in each lane.
pub(crate) struct Member {
    pub mesh: Mesh,
    pub(super) programs: Mutex<Programs>,
    /// The planner's guess at this GPU's PCIe link, in bytes a second.
    pub(super) pcie_rate: f64,
    /// The rank that a wait for a message found last.
    pub(super) last_sender: AtomicUsize,
    /// Why the group has ended, if it has.
    ended: OnceLock<Error>,
}

impl Member {
    pub fn join(
        engine: &Arc<Engine>,
        invitation: &Invitation,
        (rank, size): (usize, usize),
        gpu: usize,
        options: &Options,
    ) -> Result<Self> {
        let by_route = (options.route == Some(Route::Nccl)).then_some(Transport::Nccl);
        let scope = &engine.runtime().scope();
        engine.runtime().device(gpu)?;
        // Later, that could block behind a waiting kernel. Another member may ask for it, if this one does not.
        if size > 1 {
            engine
                .router
                .executor
                .prepare_to_check_a_rank(scope, gpu, size)?;
        }
        let joining = Joining {
            engine,
            scope,
            rank,
            size,
            gpu,
            forced: options.transport.or(by_route),
            lets_kernels_share_a_gpu: options.lets_kernels_share_a_gpu,
        };
        let mesh = joining.run(invitation)?;
        let pcie_rate = host_link_rate(engine.router.topology.gpu(gpu)?);
        let members = size.min(MOST_INPUTS);
        let table = mesh.links.whole_table(size);
        if size <= MOST_INPUTS && table.is_none() && mesh.nccl.is_none() {
            let reason = "a member's links reach no other, and it has not asked for NCCL; run the same version of gpuferry in all".into();
            let error = Error::Unavailable { reason };
            mesh.pages().give_up(&error);
            return Err(error);
        }
        let links = table.unwrap_or_else(|| vec![vec![RankLink::Nccl; members]; members]);
        let programs = Programs::new(RankTable { links, pcie_rate }, mesh.links.slot_bytes);
        Ok(Self {
            mesh,
            programs: Mutex::new(programs),
            pcie_rate,
            last_sender: AtomicUsize::new(rank),
            ended: OnceLock::new(),
        })
    }

    /// What would carry a message of so many bytes to a rank, or from it, unless that falls back.
    pub fn transport(&self, rank: usize, lane: Lane, bytes: usize) -> Transport {
        transport_over(self.mesh.links.for_message(rank, lane, bytes))
    }

    /// The route of its collectives' receipts, unless those fall back.
    pub fn route_of_collectives(&self) -> Route {
        self.programs.lock().route()
    }

    /// Tells the peers and this member's other threads that the group is over, and gives the error that says so.
    pub fn end(&self, error: Error) -> Error {
        let end = || {
            // NCCL does not say which rank it has lost.
            let lost = matches!(error, Error::Nccl { .. })
                .then(|| self.mesh.pages().look_for_failure().cloned());
            let cause = lost.flatten().unwrap_or(error);
            self.mesh.pages().give_up(&cause);
            self.mesh.learn_from(&cause);
            if let Some(nccl) = &self.mesh.nccl {
                nccl.communicator.fail(cause.clone());
                nccl.communicator.wait_until_ended();
            }
            Error::GroupEnded {
                cause: Arc::new(cause),
            }
        };
        self.ended.get_or_init(end).clone()
    }

    /// For an outcome after which a failure leaves the members out of step.
    pub fn or_end<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| self.end(error))
    }

    pub fn check_not_ended(&self) -> Result<()> {
        let in_nccl = (self.mesh.nccl.as_ref()).and_then(|nccl| nccl.communicator.failure());
        let in_kernels = self
            .mesh
            .kernels
            .as_ref()
            .ok()
            .and_then(|kernels| kernels.rank.status.failure());
        match in_kernels
            .map(Error::origin)
            .or(self.mesh.pages().failure())
            .or(in_nccl)
        {
            Some(failure) => Err(self.end(failure.clone())),
            None => Ok(()),
        }
    }

    /// What may keep a call from beginning. No peer has been told of the call yet.
    pub(super) fn check_may_begin(
        &self,
        scope: &ContextScope,
        read: Option<&Region>,
    ) -> Result<()> {
        self.check_not_ended()?;
        // Another process cannot be told later that these bytes have turned out to be wrong.
        Buffers::new(read, &[], &[]).wait_until_readable(scope)
    }

    pub(super) fn check_peer(&self, rank: usize) -> Result<()> {
        if self.mesh.is_a_peer(rank) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "rank {} of {} cannot reach rank {rank}; name another rank of the group",
            self.mesh.rank, self.mesh.size
        )))
    }

    pub fn check_on_our_gpu(&self, region: &Region) -> Result<()> {
        if region.end.gpu() != Some(self.mesh.gpu) {
            return Err(Error::invalid(format!(
                "the buffer is in {}, and the group on GPU {}; copy it there first",
                region.end, self.mesh.gpu
            )));
        }
        Ok(())
    }

    /// Takes a call's place with each of these ranks, so that their matching calls fail and do not wait.
    pub fn refuse(&self, calls: impl IntoIterator<Item = (usize, Lane)>) {
        let with_peers = calls.into_iter().filter(|call| self.mesh.is_a_peer(call.0));
        with_peers.for_each(|(rank, lane)| self.mesh.signals.refuse(rank, lane));
    }

    /// For a call that has failed before it began. A blocking call that can simply be made again tells
    /// nobody, but a started one may have later messages behind it.
    pub(super) fn refuse_after(
        &self,
        error: &Error,
        caller: Caller,
        calls: impl IntoIterator<Item = (usize, Lane)>,
    ) {
        let may_be_made_again = error.is_retryable() && caller == Caller::Blocked;
        if !may_be_made_again && self.check_not_ended().is_ok() {
            self.refuse(calls);
        }
    }

    pub(super) fn checking(&self) -> Checking {
        self.mesh.engine.router.executor.checking
    }

    /// What this member sums in a call that is checked, which another member alone may have asked for.
    pub(super) fn checking_of_a_checked_call(&self) -> Checking {
        self.checking().max(Checking::Crossings)
    }

    /// Gives the error for a blocking call whose checksums differ on a link. What it has `written` is all ones by then, and
    /// unreadable. The members are still in step, so the group goes on.
    pub(super) fn spoil(
        &self,
        context: CallContext,
        link: [usize; 2],
        written: Option<&Region>,
    ) -> Error {
        let (engine, scope, error) = (
            &self.mesh.engine,
            &context.borrower.scope,
            is_corrupted(link),
        );
        self.mesh.learn_from(&error);
        if let Some(written) = written.filter(|written| written.bytes > 0) {
            let filled = engine.fill(
                scope,
                context.options,
                written,
                &[u8::MAX],
                &context.borrower.has_written,
            );
            let timeout = engine.runtime().timeout;
            let waited = filled.and_then(|fence| {
                fence.map_or(Ok(()), |fence| {
                    fence.wait(scope, "spoiling an output", timeout)
                })
            });
            _ = waited.inspect_err(|error| tracing::error!(%error, "an output with wrong bytes could not be filled with ones"));
            Buffers::new(None, std::slice::from_ref(written), &[]).note_half_written(&error);
        }
        error
    }

    pub(super) fn job<'a>(
        &self,
        context: CallContext<'a>,
        src: &'a Region,
        dst: &'a Region,
    ) -> Job<'a> {
        Job {
            streams: &context.options.streams,
            tracer: context.options.tracer.as_deref(),
            has_written: Some(&context.borrower.has_written),
            ..Job::whole(src, dst, self.mesh.engine.runtime().timeout)
        }
    }
}
