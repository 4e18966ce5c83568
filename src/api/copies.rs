//! Copies between buffers. Everything about a call is validated here, before anything is queued.

use bytemuck::Pod;
use smallvec::SmallVec;

use super::ferry::{Ferry, both_on_the_host};
use super::receipt::Receipt;
use super::transfer::{Lend, StartError, Transfer};
use crate::engine::{Completion, Jobs};
use crate::error::{Error, Result};
use crate::executor::{Buffers, Job, Moves};
use crate::layout::{BlockMap, Layout, Selection, StridedMap, refuse_overlap};
use crate::memory::{Borrower, Destination, Region, Source, Within};
use crate::plan::Plan;
use crate::plan::request::Side;
use crate::route::Route;

type Started<B> = Result<Transfer<B>, StartError<B>>;

#[inline]
pub(super) fn validate<'a>(
    src: &Region,
    dsts: &[Region],
    selection: &'a Selection,
    element_bytes: usize,
) -> Result<Layout<'a>> {
    let mut layout = Layout::Contiguous(if dsts.is_empty() { 0 } else { src.bytes });
    for dst in dsts {
        if dst.end.gpu().is_none() && dsts.len() > 1 {
            return Err(Error::invalid(
                "a broadcast goes to GPUs only; copy to the host separately",
            ));
        } else if dst.end.gpu().or(src.end.gpu()).is_none() {
            return Err(both_on_the_host());
        }
        layout = selection.layout(element_bytes, src.bytes, dst.bytes)?;
    }
    let end = |number: usize| match number {
        0 => src.as_end(Side::Source, layout),
        _ => dsts[number - 1].as_end(Side::Destination, layout),
    };
    refuse_overlap(1 + dsts.len(), end, |first, _| match first {
        0 => "the source and the destination".into(),
        _ => "two destinations".into(),
    })?;
    Ok(layout)
}

/// Sorts the destinations by GPU, so that the same GPUs in any order share one plan and its probes.
pub(super) fn lend_all<'a, T: Pod>(
    borrower: &Borrower<'a>,
    dsts: &'a mut [impl Destination<T>],
) -> Result<SmallVec<[Region<'a>; 8]>> {
    let mut regions = SmallVec::<[Region; 8]>::new();
    for dst in dsts {
        regions.push(dst.lend_mut(borrower)?);
    }
    regions.sort_unstable_by_key(|region| region.end.gpu());
    Ok(regions)
}

impl Ferry {
    #[inline]
    pub(super) fn job<'a>(
        &'a self,
        borrower: &'a Borrower,
        src: &'a Region,
        dsts: &'a [Region],
        layout: Layout<'a>,
    ) -> Job<'a> {
        self.job_of(borrower, Moves::one(src, dsts, layout))
    }

    #[inline]
    pub(super) fn job_of<'a>(&'a self, borrower: &'a Borrower, moves: Moves<'a>) -> Job<'a> {
        Job {
            streams: &self.options.streams,
            tracer: self.options.tracer.as_deref(),
            has_written: Some(&borrower.has_written),
            ..Job::of(moves, self.engine.runtime().timeout)
        }
    }

    /// Every call that moves bytes goes through this. See [`Buffers::run_call`].
    #[inline]
    pub(super) fn run_call<T>(
        &self,
        borrower: &Borrower,
        buffers: Buffers,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.engine.unreported.report_abandoned(&borrower.scope)?;
        let outcome = buffers.run_call(&borrower.has_written, call);
        if let Err(refusal @ Error::HalfWritten { .. }) = &outcome {
            self.engine.unreported.note_given(refusal);
        }
        outcome
    }

    /// [`Ferry::run_call`] for a call that gives a receipt.
    #[inline]
    pub(super) fn queue_call(
        &self,
        borrower: &Borrower,
        buffers: Buffers,
        call: impl FnOnce() -> Result<(Route, Completion)>,
    ) -> Result<Receipt> {
        let (route, completion) = self.run_call(borrower, buffers, call)?;
        let mut receipt = self.receipt(Some(route), completion);
        receipt.is_in_place = buffers.has_work_in_place();
        Ok(receipt)
    }

    /// Makes the jobs part of a graph, if a stream of theirs is being captured.
    #[inline]
    pub(super) fn capture(
        &self,
        borrower: &Borrower,
        jobs: Jobs,
    ) -> Result<Option<(Route, Completion)>> {
        if !borrower.meets_a_capture(&self.options.streams)? {
            return Ok(None);
        }
        borrower.check_slices_may_be_captured()?;
        let scope = &borrower.scope;
        let captured = jobs.buffers().captured_streams(scope)?;
        let add = |captured| self.engine.capture(scope, &self.options, jobs, &captured);
        captured.map(add).transpose()
    }

    fn queue(
        &self,
        borrower: &Borrower,
        src: &Region,
        dsts: &[Region],
        selection: &Selection,
        element_bytes: usize,
    ) -> Result<Receipt> {
        let layout = validate(src, dsts, selection, element_bytes)?;
        if layout.bytes() == 0 {
            return Ok(self.receipt(None, Completion::Over));
        }
        self.queue_job(borrower, &self.job(borrower, src, dsts, layout))
    }

    #[inline]
    pub(super) fn queue_job(&self, borrower: &Borrower, job: &Job) -> Result<Receipt> {
        self.queue_call(borrower, job.buffers(), || {
            if let Some(captured) = self.capture(borrower, Jobs::one(job))? {
                return Ok(captured);
            }
            if let Some(queued) =
                self.engine
                    .queue_as_kernels(&borrower.scope, &self.options, Jobs::one(job))?
            {
                return Ok(queued);
            }
            let (route, fence) = self.engine.copy(&borrower.scope, &self.options, job)?;
            Ok((route, fence.into()))
        })
    }

    fn queue_one<T: Pod>(
        &self,
        src: &impl Source<T>,
        dst: &mut impl Destination<T>,
        selection: &Selection,
    ) -> Result<Receipt> {
        let borrower = self.borrower_for_captures();
        let src = src.lend(&borrower)?;
        let dsts = [dst.lend_mut(&borrower)?];
        self.queue(&borrower, &src, &dsts, selection, size_of::<T>())
    }

    /// Copies `src` to `dst` by the best route, and returns once the work is queued.
    ///
    /// The copy comes after earlier users of both buffers, and their later users and frees come
    /// after it, so ordering needs no receipt. The first copy of its kind between two GPUs blocks
    /// while the route is set up and probed, unless [`Ferry::prepare`] has done that.
    ///
    /// If a [named](Ferry::with_stream) stream, or a buffer's own, is being captured, a prepared copy
    /// becomes part of that graph, and runs at each of its launches.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let (src, mut dst) = (ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?, ferry.alloc(1, 4)?);
    /// ferry.copy(&src, &mut dst)?;
    /// assert_eq!(ferry.to_vec(&dst)?, [1, 2, 3, 4]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// Before anything is queued: [`Error::LengthMismatch`], [`Error::Overlap`],
    /// [`Error::WrongInstance`], [`Error::Capturing`], [`Error::NoRoute`], [`Error::HalfWritten`]
    /// and [`Error::Unreported`]. After a failure halfway, `dst` cannot be read until it is overwritten.
    pub fn copy<T: Pod>(
        &self,
        src: &impl Source<T>,
        dst: &mut impl Destination<T>,
    ) -> Result<Receipt> {
        self.queue_one(src, dst, &Selection::All)
    }

    /// Copies the blocks that `map` lists as one operation, and is otherwise as [`Ferry::copy`].
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let (src, mut dst) = (ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?, ferry.alloc(1, 4)?);
    /// let swap = gpuferry::BlockMap::new(2, [(0, 1), (1, 0)])?;
    /// ferry.copy_blocks(&src, &mut dst, &swap)?;
    /// assert_eq!(ferry.to_vec(&dst)?, [3, 4, 1, 2]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::copy`], with [`Error::OutOfRange`] in place of a mismatch of lengths.
    pub fn copy_blocks<T: Pod>(
        &self,
        src: &impl Source<T>,
        dst: &mut impl Destination<T>,
        map: &BlockMap,
    ) -> Result<Receipt> {
        self.queue_one(src, dst, &Selection::Blocks(map.clone()))
    }

    /// Copies the elements that `map` describes, and is otherwise as [`Ferry::copy`]. The host's time
    /// does not grow with the number of rows. For ordinary host memory, or to prepare or start such a
    /// copy, put it in a [`Batch`](crate::Batch).
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let matrix = ferry.alloc_from::<u32>(0, &[1, 2, 3, 4, 5, 6])?;
    /// let mut shard = ferry.alloc(1, 4)?;
    /// // The last two columns of two rows of three.
    /// let columns = gpuferry::StridedMap::new(&[2, 2])?.source(1, &[3, 1])?;
    /// ferry.copy_strided(&matrix, &mut shard, &columns)?;
    /// assert_eq!(ferry.to_vec(&shard)?, [2, 3, 5, 6]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::copy_blocks`].
    pub fn copy_strided<T: Pod>(
        &self,
        src: &impl Source<T>,
        dst: &mut impl Destination<T>,
        map: &StridedMap,
    ) -> Result<Receipt> {
        self.queue_one(src, dst, &Selection::Strided(map.clone()))
    }

    /// As [`Ferry::copy_blocks`], within one buffer on a GPU: to compact a pool, or to copy on write.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let mut pool = ferry.alloc_from::<u32>(0, &[0, 0, 0, 0, 5, 6])?;
    /// ferry.copy_blocks_within(&mut pool, &gpuferry::BlockMap::new(2, [(2, 0)])?)?;
    /// assert_eq!(ferry.to_vec(&pool)?, [5, 6, 0, 0, 5, 6]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::copy_blocks`]. The blocks move in any order, so it is an [`Error::Overlap`] if
    /// the map both reads and writes one.
    pub fn copy_blocks_within<T: Pod>(
        &self,
        pool: &mut impl Destination<T>,
        map: &BlockMap,
    ) -> Result<Receipt> {
        let borrower = self.borrower_for_captures();
        let dsts = [pool.lend_mut(&borrower)?];
        let src = dsts[0].part(0..dsts[0].bytes);
        self.queue(
            &borrower,
            &src,
            &dsts,
            &Selection::Blocks(map.clone()),
            size_of::<T>(),
        )
    }

    /// Copies `src` to memory on several GPUs, and is otherwise as [`Ferry::copy`]. A source on a
    /// GPU is read once: the bytes are passed on from GPU to GPU, or from one ring on the host.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("4xa100-mesh")?))?;
    /// # let mut buffer = ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?;
    /// let mut copies = [ferry.alloc(1, 4)?, ferry.alloc(2, 4)?];
    /// ferry.broadcast(&buffer, &mut copies)?;
    /// assert_eq!(ferry.to_vec(&copies[1])?, [1, 2, 3, 4]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::copy`].
    pub fn broadcast<T: Pod>(
        &self,
        src: &impl Source<T>,
        dsts: &mut [impl Destination<T>],
    ) -> Result<Receipt> {
        let borrower = self.borrower_for_captures();
        let src = src.lend(&borrower)?;
        let dsts = lend_all(&borrower, dsts)?;
        self.queue(&borrower, &src, &dsts, &Selection::All, size_of::<T>())
    }

    /// [`Ferry::prepare`] for a copy between these very buffers, or of these blocks of them. Other
    /// kinds of memory than gpuferry's own, and blocks, have probes of their own.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let (src, mut dst) = (ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?, ferry.alloc(1, 4)?);
    /// let map = gpuferry::BlockMap::new(1, [(0, 3), (2, 1)])?;
    /// let plan = ferry.prepare_for(&src, &dst, Some(&map))?;
    /// assert_eq!(plan.route(), gpuferry::Route::Direct);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::copy`] and [`Ferry::prepare`].
    pub fn prepare_for<T: Pod>(
        &self,
        src: &impl Source<T>,
        dst: &impl Destination<T>,
        blocks: Option<&BlockMap>,
    ) -> Result<Plan> {
        let borrower = self.borrower();
        let src = src.lend(&borrower)?;
        let dsts = [dst.lend(&borrower)?];
        let selection = blocks.cloned().map_or(Selection::All, Selection::Blocks);
        let layout = validate(&src, &dsts, &selection, size_of::<T>())?;
        self.make_ready(
            &self
                .options
                .request_for(&self.job(&borrower, &src, &dsts, layout)),
            layout.bytes(),
        )
    }

    /// Starts a copy that owns its buffers until it is over, for overlap and for async code.
    ///
    /// Once the route is prepared, it returns within microseconds at any size: a thread of
    /// gpuferry's queues the rest as the copy goes, so it can be [cancelled](Transfer::cancel).
    /// Unlike [`Ferry::copy`], it does not hold up the buffers' streams or the named ones: they
    /// wait only from [`Transfer::join`] on.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let (src, mut dst) = (ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?, ferry.alloc(1, 4)?);
    /// let transfer = ferry.start(src, dst).map_err(gpuferry::Error::from)?;
    /// // Other work overlaps the copy here.
    /// let (_src, dst) = transfer.wait()?;
    /// assert_eq!(ferry.to_vec(&dst)?, [1, 2, 3, 4]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::copy`], and the error gives the buffers back.
    pub fn start<T: Pod, S, D>(&self, src: S, dst: D) -> Started<(S, D)>
    where
        S: Source<T> + Send + 'static,
        D: Destination<T> + Send + 'static,
    {
        self.start_one(src, dst, &Selection::All)
    }

    /// [`Ferry::copy_blocks`] in the manner of [`Ferry::start`].
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let (src, mut dst) = (ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?, ferry.alloc(1, 4)?);
    /// let map = gpuferry::BlockMap::new(2, [(1, 0)])?;
    /// let (_src, dst) = ferry.start_blocks(src, dst, &map)?.wait()?;
    /// assert_eq!(ferry.to_vec(&dst)?, [3, 4, 0, 0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::copy_blocks`], and the error gives the buffers back.
    pub fn start_blocks<T: Pod, S, D>(&self, src: S, dst: D, map: &BlockMap) -> Started<(S, D)>
    where
        S: Source<T> + Send + 'static,
        D: Destination<T> + Send + 'static,
    {
        self.start_one(src, dst, &Selection::Blocks(map.clone()))
    }

    fn start_one<T: Pod, S, D>(&self, src: S, mut dst: D, selection: &Selection) -> Started<(S, D)>
    where
        S: Source<T> + Send + 'static,
        D: Destination<T> + Send + 'static,
    {
        let mut begin = || {
            let borrower = self.borrower();
            let (src, dsts) = (src.lend(&borrower)?, [dst.lend_mut(&borrower)?]);
            let layout = validate(&src, &dsts, selection, size_of::<T>())?;
            if layout.bytes() == 0 {
                return Ok((self.receipt(None, Completion::Over), 0));
            }
            let (job, options) = (
                self.job(&borrower, &src, &dsts, layout),
                self.options.without_progress(),
            );
            let start = || self.engine.start(&borrower.scope, &options, &job);
            let receipt = self.queue_call(&borrower, job.buffers(), start)?;
            Ok((receipt, layout.bytes()))
        };
        let lend: Lend<(S, D)> =
            |(src, dst), borrower| Ok(vec![src.lend(borrower)?, dst.lend_mut(borrower)?]);
        let are_tracked = S::is_tracked(Within) && D::is_tracked(Within);
        match begin() {
            Ok(begun) => Ok(Transfer::running(
                self,
                begun,
                (src, dst),
                (lend, are_tracked),
            )),
            Err(error) => Err(StartError::new(error, (src, dst))),
        }
    }
}
