//! Collectives among the members of a group.

use bytemuck::Pod;

use super::Group;
use super::queued::OwnSide;
use crate::api::{Collective, Receipt};
use crate::engine::Completion;
use crate::error::Result;
use crate::memory::{Borrower, Destination, Region, Source};
use crate::peers::RankArguments;
use crate::reduce::{Reducible, Reduction};

impl Group {
    /// `lend` gives the input, unless there is only one buffer, and the output.
    pub(super) fn run_collective<'a, T>(
        &'a mut self,
        collective: &Collective<T>,
        root: Option<usize>,
        is_in_place: bool,
        lend: impl FnOnce(&Borrower<'a>) -> Result<(Option<Region<'a>>, Region<'a>)>,
    ) -> Result<Receipt> {
        self.threads.stop_listening();
        let (this, description) = (&*self, &collective.description);
        let borrower = this.ferry.borrower_for_captures();
        let (lent, nothing) = (lend(&borrower), Region::pageable(0));
        let [has_input, has_output] = description.buffers_of(this.rank(), root);
        let is_in_place = is_in_place
            || matches!(&lent, Ok((Some(input), output)) if description.is_in_place_on(input, output));
        let ends = lent
            .as_ref()
            .map_err(Clone::clone)
            .and_then(|(input, output)| {
                let input = input.as_ref().unwrap_or(output);
                let ends = [(has_input, input), (has_output, output)]
                    .map(|(has, end)| if has { end } else { &nothing });
                Ok((
                    ends,
                    description.arguments_of_rank(this.size(), root, is_in_place, ends)?,
                ))
            });
        // A barrier has no buffer, and so nothing to do with any stream.
        let is_on_a_gpu =
            !matches!(&lent, Ok((None, output)) if output.end.gpu().is_none() && output.bytes == 0);
        if is_on_a_gpu && let Some(kernels) = this.kernels_for(&borrower)? {
            let side = |(ends, arguments)| OwnSide {
                description,
                root,
                is_in_place,
                ends,
                arguments,
            };
            return this.launch_collective(&borrower, kernels, ends.map(side));
        }
        let signature = description.signature(root, is_in_place);
        let agree = |ranks: &[RankArguments]| description.for_group(root, is_in_place, ranks);
        let run = || {
            this.member
                .collective(this.context(&borrower), signature, ends, agree)
        };
        let route = this.call(&borrower.scope, run)?;
        Ok(this.ferry.receipt(Some(route), Completion::Over))
    }

    /// For a call whose bytes are the library's own. It blocks, and names no types.
    pub(super) fn for_our_own_bytes<R>(&mut self, call: impl FnOnce(&mut Self) -> R) -> R {
        let types = std::mem::take(&mut self.types);
        let outcome = self.blocking(call);
        self.types = types;
        outcome
    }

    fn run_between<T: Pod>(
        &mut self,
        collective: &Collective<T>,
        root: Option<usize>,
        input: &impl Source<T>,
        output: &mut impl Destination<T>,
    ) -> Result<Receipt> {
        self.run_collective(collective, root, false, |borrower| {
            Ok((Some(input.lend(borrower)?), output.lend_mut(borrower)?))
        })
    }

    /// The program of a collective, given the bytes of every rank's input and output.
    pub(crate) fn steps<T>(
        &self,
        collective: &Collective<T>,
        root: Option<usize>,
        is_in_place: bool,
        lengths: &[[usize; 2]],
    ) -> Result<String> {
        let ranks = Vec::from_iter(lengths.iter().copied().map(RankArguments::of_lengths));
        let agreed = (collective.description).for_group(root, is_in_place, &ranks)?;
        if let Some(kernels) = self.kernels_if_queued() {
            let signature = collective.description.signature(root, is_in_place);
            return Ok(kernels.rank.steps(&kernels.collective(
                agreed,
                (signature, self.types),
                [&Region::pageable(0); 2],
            )));
        }
        self.member
            .steps(agreed, |bytes| self.ferry.options.priority_for(bytes))
    }

    /// This member's part in a collective, which every member must call. Their ranks are their
    /// order. The result has the same bits as that of [`Ferry::collective`](crate::Ferry::collective).
    ///
    /// It comes after earlier users of both buffers, and blocks until this member's part is over, unless it is
    /// [queued](Group::set_queued) or captured. Those forms do not learn the other ranks' lengths, and so need [even parts](Collective::part).
    ///
    /// [Adopted](crate::Ferry::adopt) buffers may overlap as NCCL's may in place: one is exactly this rank's own
    /// part of the other, or in an all-reduce or an even all-to-all both are the same in every rank.
    ///
    /// ```
    /// # use gpuferry::Collective;
    /// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
    /// # two_ranks(|ferry, group| group.collective(&Collective::all_gather(), &ferry.alloc_from(1, &[3_u32])?, &mut ferry.alloc(1, 3)?)?.wait(), |ferry, group| {
    /// let mut whole = ferry.alloc::<u32>(0, 3)?;
    /// group.collective(&Collective::all_gather(), &ferry.alloc_from(0, &[1, 2])?, &mut whole)?; // rank 1 gives 3
    /// assert_eq!(ferry.to_vec(&whole)?, [1, 2, 3]);
    /// # Ok(()) });
    /// ```
    ///
    /// # Errors
    /// If the members' collectives or lengths do not match, or one has a bad argument, all of them get
    /// [`Error::Invalid`](crate::Error::Invalid), and the group goes on. Otherwise as
    /// [`Ferry::collective`](crate::Ferry::collective) and [`Group::send`].
    pub fn collective<T: Pod>(
        &mut self,
        collective: &Collective<T>,
        input: &impl Source<T>,
        output: &mut impl Destination<T>,
    ) -> Result<Receipt> {
        self.run_between(collective, None, input, output)
    }

    /// The same for a broadcast, a gather, a reduce or a scatter. Rank `root` has the only output, or the only input,
    /// and what the others give in its place is ignored.
    ///
    /// ```
    /// # use gpuferry::{Collective, Reduction};
    /// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
    /// # two_ranks(|ferry, group| group.collective_with_root(&Collective::reduce(Reduction::Sum), 0, &ferry.alloc_from(1, &[10])?, &mut ferry.alloc(1, 0)?)?.wait(), |ferry, group| {
    /// let mut sum = ferry.alloc::<i32>(0, 1)?;
    /// let reduce = Collective::reduce(Reduction::Sum);
    /// group.collective_with_root(&reduce, 0, &ferry.alloc_from(0, &[1])?, &mut sum)?; // rank 1 gives 10
    /// assert_eq!(ferry.to_vec(&sum)?, [11]);
    /// # Ok(()) });
    /// ```
    ///
    /// # Errors
    /// As [`Group::collective`].
    pub fn collective_with_root<T: Pod>(
        &mut self,
        collective: &Collective<T>,
        root: usize,
        input: &impl Source<T>,
        output: &mut impl Destination<T>,
    ) -> Result<Receipt> {
        self.run_between(collective, Some(root), input, output)
    }

    /// [`Group::collective`] with one buffer, as in [`Ferry::collective_in_place`](crate::Ferry::collective_in_place).
    ///
    /// ```
    /// # use gpuferry::Collective;
    /// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
    /// # two_ranks(|ferry, group| group.collective_in_place(&Collective::all_to_all(), &mut ferry.alloc_from(1, &[3_u32, 4])?)?.wait(), |ferry, group| {
    /// let mut buffer = ferry.alloc_from(0, &[1_u32, 2])?;
    /// group.collective_in_place(&Collective::all_to_all(), &mut buffer)?; // rank 1 gives 3 and 4
    /// assert_eq!(ferry.to_vec(&buffer)?, [1, 3]);
    /// # Ok(()) });
    /// ```
    ///
    /// # Errors
    /// As [`Group::collective`].
    pub fn collective_in_place<T: Pod>(
        &mut self,
        collective: &Collective<T>,
        buffer: &mut impl Destination<T>,
    ) -> Result<Receipt> {
        self.run_collective(collective, None, true, |borrower| {
            Ok((None, buffer.lend_mut(borrower)?))
        })
    }

    /// [`Collective::all_reduce`], in place.
    ///
    /// ```
    /// # use gpuferry::Reduction;
    /// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
    /// # two_ranks(|ferry, group| group.all_reduce(&mut ferry.alloc_from(1, &[0.25_f32])?, Reduction::Sum)?.wait(), |ferry, group| {
    /// let mut partial = ferry.alloc_from(0, &[1.0_f32])?;
    /// group.all_reduce(&mut partial, Reduction::Sum)?; // rank 1 gives 0.25
    /// assert_eq!(ferry.to_vec(&partial)?, [1.25]);
    /// # Ok(()) });
    /// ```
    ///
    /// # Errors
    /// As [`Group::collective`].
    pub fn all_reduce<T: Reducible>(
        &mut self,
        buffer: &mut impl Destination<T>,
        reduction: Reduction,
    ) -> Result<Receipt> {
        self.collective_in_place(&Collective::all_reduce(reduction), buffer)
    }

    /// Gives every member's `buffer` what rank `root` has in its own.
    ///
    /// ```
    /// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
    /// # two_ranks(|ferry, group| group.broadcast(&mut ferry.alloc_from(1, &[5_u32, 6])?, 1)?.wait(), |ferry, group| {
    /// let mut weights = ferry.alloc::<u32>(0, 2)?;
    /// group.broadcast(&mut weights, 1)?; // rank 1 has 5 and 6
    /// assert_eq!(ferry.to_vec(&weights)?, [5, 6]);
    /// # Ok(()) });
    /// ```
    ///
    /// # Errors
    /// As [`Group::collective`].
    pub fn broadcast<T: Pod>(
        &mut self,
        buffer: &mut impl Destination<T>,
        root: usize,
    ) -> Result<Receipt> {
        let broadcast = Collective::<T>::broadcast_in_place();
        self.run_collective(&broadcast, Some(root), false, |borrower| {
            Ok((None, buffer.lend_mut(borrower)?))
        })
    }

    /// Returns once every member has called it. It touches no GPU, and waits for no stream and no started message.
    ///
    /// # Errors
    /// As [`Group::collective`].
    pub fn barrier(&mut self) -> Result<()> {
        let barrier = Collective::<u8>::all_gather_for("a barrier");
        self.for_our_own_bytes(|group| {
            group.run_collective(&barrier, None, false, |_| Ok((None, Region::pageable(0))))
        })
        .map(drop)
    }
}
