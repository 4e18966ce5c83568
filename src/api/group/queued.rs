//! A group's queued form, in which a call is a kernel on the caller's stream or in the caller's graph.

use std::time::Duration;

use super::Group;
use crate::api::Receipt;
use crate::api::collective::Description;
use crate::engine::Completion;
use crate::error::{Error, Result};
use crate::executor::KernelCall;
use crate::memory::{Borrower, Region};
use crate::peers::{GroupKernels, Lane, QueuedMessage, RankArguments};
use crate::route::{Route, Runner};

/// One rank's side of a collective, as far as that rank alone has checked it.
pub(super) struct OwnSide<'a> {
    pub description: &'a Description,
    pub root: Option<usize>,
    pub is_in_place: bool,
    pub ends: [&'a Region<'a>; 2],
    pub arguments: RankArguments,
}

impl Group {
    /// Switches the queued form on or off. In that form a collective, `send`, `recv` or `exchange` returns once it is on
    /// the buffers' stream, or a named one, and waits for no other member. Both ends of a call must use the same form.
    ///
    /// The members no longer agree on a call beforehand, so calls that do not match end the group. A failure comes
    /// from the receipt, or else from the next call, and leaves all ones in the output.
    /// Where [no kernel can run](Group::check_runner) a group's calls, they block as before.
    ///
    /// On a stream that is being captured, those calls join the graph whatever this switch says.
    ///
    /// ```
    /// # use gpuferry::{Ferry, Group, Reduction};
    /// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
    /// fn step(ferry: &Ferry, group: &mut Group) -> gpuferry::Result<()> {
    ///     group.set_queued(true)?;
    ///     let mut gradient = ferry.alloc_from(group.gpu(), &[1.0_f32, 2.0])?;
    ///     let receipt = group.all_reduce(&mut gradient, Reduction::Sum)?; // does not wait for the other rank
    ///     receipt.wait()?;
    ///     assert_eq!(ferry.to_vec(&gradient)?, [2.0, 4.0]);
    ///     Ok(())
    /// }
    /// # two_ranks(step, step);
    /// ```
    ///
    /// # Errors
    /// If the streams or the memory of queued calls cannot be made. The form is then as it was.
    pub fn set_queued(&mut self, is_queued: bool) -> Result<()> {
        if is_queued && let Ok(kernels) = self.member.check_runner(Runner::Kernels) {
            kernels.prepare_to_queue(&self.ferry.engine.runtime().scope())?;
        }
        self.is_queued = is_queued;
        Ok(())
    }

    /// Whether the [queued form](Group::set_queued) is on.
    pub fn is_queued(&self) -> bool {
        self.is_queued
    }

    /// Whether a runner has passed its probe in every member, and so takes this group's queued and captured calls.
    /// All members get the same answer. See [`Builder::disable_runner`](crate::Builder::disable_runner) for an example.
    ///
    /// # Errors
    /// The reason why the group does without it.
    pub fn check_runner(&self, runner: Runner) -> Result<()> {
        self.member.check_runner(runner).map(drop)
    }

    /// Waits up to `timeout` for this member's queued calls, and as long again for its graphs' launches, and says whether
    /// they are over. Running out of time harms nothing.
    ///
    /// ```
    /// # use gpuferry::{Collective, Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let mut group = ferry.join_group(&ferry.ticket()?, 0, 1, 0)?;
    /// group.set_queued(true)?;
    /// let receipt = group.collective(&Collective::all_gather(), &ferry.alloc::<u8>(0, 4)?, &mut ferry.alloc(0, 4)?)?;
    /// assert!(group.is_idle_within(std::time::Duration::from_secs(1))? && receipt.is_done()?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::GroupEnded`] if one of them has failed, or a failure of the driver.
    pub fn is_idle_within(&self, timeout: Duration) -> Result<bool> {
        let Ok(GroupKernels { rank, .. }) = self.member.check_runner(Runner::Kernels) else {
            return Ok(true);
        };
        let is_idle = rank.is_idle_within(&self.ferry.engine.runtime().scope(), timeout)?;
        rank.status.check().map(|()| is_idle)
    }

    pub(super) fn kernels_if_queued(&self) -> Option<&GroupKernels> {
        self.member
            .check_runner(Runner::Kernels)
            .ok()
            .filter(|_| self.is_queued)
    }

    /// For a call that is one step of another, which the host must see through.
    pub(super) fn blocking<R>(&mut self, call: impl FnOnce(&mut Self) -> R) -> R {
        let is_queued = std::mem::take(&mut self.is_queued);
        let outcome = call(self);
        self.is_queued = is_queued;
        outcome
    }

    pub(super) fn lanes_of_a_collective(&self) -> impl Iterator<Item = (usize, Lane)> + use<> {
        self.member
            .mesh
            .others()
            .map(|rank| (rank, Lane::Collective))
    }

    pub(super) fn refuse(&self, lanes: impl IntoIterator<Item = (usize, Lane)>) {
        match self.kernels_if_queued() {
            Some(kernels) => kernels.refuse(lanes),
            None => self.member.refuse(lanes),
        }
    }

    /// The kernels, if they are to run a call whose buffers `borrower` has been lent.
    pub(super) fn kernels_for(&self, borrower: &Borrower) -> Result<Option<&GroupKernels>> {
        if !borrower.meets_a_capture(&self.ferry.options.streams)? {
            return Ok(self.kernels_if_queued());
        }
        let refusal = |reason| {
            Error::capturing(
                self.gpu(),
                format!("the host must run this group's calls, and no kernel: {reason}"),
            )
        };
        self.member
            .check_runner(Runner::Kernels)
            .map(Some)
            .map_err(refusal)
    }

    /// `bind` gives the call with its input and its output, or `None` if there is nothing to do. If it fails, the
    /// call takes its place in these `lanes` all the same.
    fn launch<'a>(
        &self,
        (borrower, kernels): (&Borrower, &GroupKernels),
        (route, lanes): (Route, impl IntoIterator<Item = (usize, Lane)>),
        bind: impl FnOnce() -> Result<Option<(KernelCall, [&'a Region<'a>; 2])>>,
    ) -> Result<Receipt> {
        let mut is_in_place = false;
        let launch = || {
            let launched = bind().and_then(|bound| {
                let Some((call, ends)) = bound else {
                    return Ok(Completion::Over);
                };
                is_in_place = ends[0].range() == ends[1].range();
                let call = kernels.rank.bind(&call);
                self.member
                    .launch(self.context(borrower), kernels, &call, ends)
            });
            if launched
                .as_ref()
                .is_err_and(|error| !error.is_retryable() && !borrower.has_met_a_capture())
            {
                kernels.refuse(lanes);
            }
            launched
        };
        let completion = self.call(&borrower.scope, launch)?;
        let mut receipt = self.ferry.receipt(Some(route), completion);
        receipt.is_in_place = is_in_place;
        Ok(receipt)
    }

    fn kernel_call_of(&self, kernels: &GroupKernels, side: &OwnSide) -> Result<Option<KernelCall>> {
        let OwnSide {
            description,
            root,
            is_in_place,
            ends,
            arguments,
        } = *side;
        // An all-reduce's kernel is the same in place, so each rank may choose for itself.
        let signature = description.signature(root, is_in_place && !description.is_an_all_reduce());
        if let Some(messages) = description.messages_of_own_counts(self.rank(), ends)? {
            return Ok(Some(kernels.messages(
                &messages,
                Some(signature),
                self.types,
            )));
        }
        let agreed = description.for_queued_rank(
            (self.rank(), self.size()),
            root,
            is_in_place,
            arguments,
        )?;
        let is_alone_in_place = is_in_place && self.size() == 1;
        let has_work = !agreed.shape.outputs.is_empty() && !is_alone_in_place;
        Ok(has_work.then(|| kernels.collective(agreed, (signature, self.types), ends)))
    }

    pub(super) fn launch_collective(
        &self,
        borrower: &Borrower,
        kernels: &GroupKernels,
        side: Result<OwnSide>,
    ) -> Result<Receipt> {
        let bind = || {
            let side = side?;
            side.ends
                .iter()
                .filter(|end| end.bytes > 0)
                .try_for_each(|end| self.member.check_on_our_gpu(end))?;
            Ok(self
                .kernel_call_of(kernels, &side)?
                .map(|call| (call, side.ends)))
        };
        self.launch(
            (borrower, kernels),
            (
                self.member.route_of_collectives(),
                self.lanes_of_a_collective(),
            ),
            bind,
        )
    }

    /// A send, a receive, or a send and a receive, with the memory that has been `lent` for each.
    pub(super) fn launch_messages(
        &self,
        borrower: &Borrower,
        kernels: &GroupKernels,
        lanes: &[(usize, Lane)],
        lent: Result<Vec<Region>>,
    ) -> Result<Receipt> {
        let nothing = Region::pageable(0);
        let bind = || {
            let regions = lent.as_ref().map_err(Error::clone)?;
            self.member.check_messages(lanes, regions)?;
            let end = |wanted| {
                lanes
                    .iter()
                    .position(|&(_, lane)| lane == wanted)
                    .map_or(&nothing, |index| &regions[index])
            };
            let ends = [Lane::Send, Lane::Recv].map(end);
            if lanes[0].0 == self.rank() {
                self.member.check_to_itself(self.types, ends[0], ends[1])?;
            }
            let message = |(&(rank, lane), region): (_, &Region)| QueuedMessage {
                rank,
                lane,
                address: region.address,
                bytes: region.bytes,
            };
            let messages = Vec::from_iter(lanes.iter().zip(regions).map(message));
            Ok(Some((kernels.messages(&messages, None, self.types), ends)))
        };
        let (rank, lane) = lanes[lanes.len() - 1];
        let route = if rank == self.rank() {
            Route::Local
        } else {
            self.member.transport(rank, lane, 0).route()
        };
        self.launch((borrower, kernels), (route, lanes.iter().copied()), bind)
    }
}
