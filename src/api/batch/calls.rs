//! The calls that run a batch.

use bytemuck::Pod;

use super::Batch;
use super::check::Checked;
use super::held::{BatchBuffer, BatchMessage};
use crate::api::{Ferry, Receipt, StartError, Transfer};
use crate::engine::{Completion, Jobs, Recorded};
use crate::error::{Error, Result};
use crate::executor::{Job, MOST_JOBS_AT_ONCE, Moves};
use crate::memory::{Borrower, Destination, Region, Source};
use crate::plan::Plan;
use crate::route::Route;

/// One region for each buffer.
fn lend_all<'a>(
    buffers: &'a mut [BatchBuffer],
    message: &'a BatchMessage,
    borrower: &Borrower<'a>,
) -> Result<Vec<Region<'a>>> {
    let message = message.lend(borrower)?;
    let mut regions = Vec::with_capacity(buffers.len());
    for entry in buffers {
        regions.push(entry.buffer.lend(borrower, message.as_ref())?);
    }
    Ok(regions)
}

impl Batch<'_> {
    pub(in crate::api) fn lend_buffers<'a>(
        &'a mut self,
        borrower: &Borrower<'a>,
    ) -> Result<Vec<Region<'a>>> {
        lend_all(&mut self.buffers.entries, &self.message, borrower)
    }
}

impl Ferry {
    /// Checks the batch, and gives `run` its jobs and its recording. `None` if it moves nothing.
    pub(super) fn with_jobs<'a, R>(
        &self,
        borrower: &Borrower<'a>,
        batch: &'a mut Batch,
        run: impl FnOnce(Jobs, &mut Option<Recorded>) -> Result<R>,
    ) -> Result<Option<R>> {
        let regions = lend_all(&mut batch.buffers.entries, &batch.message, borrower)?;
        let positions = &batch.buffers.positions;
        let mut collectives = Vec::new();
        for collective in batch.moves.collectives() {
            collectives.extend(collective.operands(positions, &regions)?);
        }
        let checked = match batch.checked.take() {
            Some(checked) if checked.holds_for(&self.engine, &regions) => checked,
            _ => Checked::new(&self.engine, &batch.moves, positions, &regions)?,
        };
        let checked = batch.checked.insert(checked);
        let moves = checked.moves.end_to_end(&regions)?;
        let mut each = Vec::new();
        for job in &checked.jobs {
            each.push(self.job_of(borrower, Moves::of(&moves[job.clone()])));
        }
        for operands in &collectives {
            each.push(self.job_of_collective(borrower, operands));
        }
        if each.is_empty() {
            return Ok(None);
        }
        run(Jobs { each: &each }, &mut checked.recorded).map(Some)
    }

    /// The same for a call that makes the batch's moves.
    fn run_jobs<'a>(
        &self,
        borrower: &Borrower<'a>,
        batch: &'a mut Batch,
        run: impl FnOnce(Jobs, &mut Option<Recorded>) -> Result<(Route, Completion)>,
    ) -> Result<Receipt> {
        let queued = self.with_jobs(borrower, batch, |jobs, recorded| {
            let receipt = self.queue_call(borrower, jobs.buffers(), || run(jobs, recorded))?;
            self.report_spoiled_downloads(borrower, jobs)?;
            Ok(receipt)
        })?;
        Ok(queued.unwrap_or_else(|| self.receipt(None, Completion::Over)))
    }

    /// Makes every move of the batch, and is otherwise as [`Ferry::copy`]. Moves between the same
    /// kinds of memory on the same GPUs share their chunks and launches, and the others run beside
    /// them. The receipt's route is the one that carries the most bytes.
    ///
    /// With ordinary host memory in the batch, it blocks until the CPU has done its part.
    ///
    /// ```
    /// # use gpuferry::{Batch, Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let weights = ferry.alloc_from::<f32>(0, &[0.5, 1.5])?;
    /// let tokens = ferry.alloc_from::<u32>(1, &[7, 8, 9])?;
    /// let (mut on_1, mut on_host) = (ferry.alloc(1, 2)?, [0; 3]);
    ///
    /// let mut batch = Batch::new();
    /// let (src, dst) = (batch.source(&weights), batch.destination(&mut on_1));
    /// batch.copy(src, dst)?;
    /// let (src, dst) = (batch.source(&tokens), batch.host_destination(&mut on_host));
    /// batch.copy(src, dst)?;
    /// ferry.run_batch(&mut batch)?.wait()?;
    /// drop(batch);
    /// assert_eq!((ferry.to_vec(&on_1)?, on_host), (vec![0.5, 1.5], [7, 8, 9]));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::copy`]. An [`Error::Overlap`] names the two moves, counting from 0.
    pub fn run_batch(&self, batch: &mut Batch) -> Result<Receipt> {
        let borrower = self.borrower_for_captures();
        self.run_jobs(&borrower, batch, |jobs, _| {
            match self.capture(&borrower, jobs)? {
                Some(captured) => Ok(captured),
                None => self.engine.run_batch(&borrower.scope, &self.options, jobs),
            }
        })
    }

    /// Copies each source to its destination, as one batch.
    ///
    /// ```
    /// # use gpuferry::{Batch, Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let layers = [ferry.alloc_from::<u32>(0, &[1])?, ferry.alloc_from(0, &[2, 3])?];
    /// let mut copies = [ferry.alloc(1, 1)?, ferry.alloc(1, 2)?];
    /// ferry.copy_many(layers.iter().zip(&mut copies))?;
    /// assert_eq!(ferry.to_vec(&copies[1])?, [2, 3]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::run_batch`].
    pub fn copy_many<T: Pod, S, D>(
        &self,
        pairs: impl IntoIterator<Item = (S, D)>,
    ) -> Result<Receipt>
    where
        S: Source<T> + Send,
        D: Destination<T> + Send,
    {
        let mut batch = Batch::new();
        for (src, dst) in pairs {
            let (src, dst) = (batch.source(src), batch.destination(dst));
            batch.copy(src, dst)?;
        }
        self.run_batch(&mut batch)
    }

    /// [`Ferry::run_batch`] in the manner of [`Ferry::start`]. If it is cancelled, the count is of
    /// all its moves together, and any of them may be incomplete.
    ///
    /// ```
    /// # use gpuferry::{Batch, Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let mut batch = Batch::new();
    /// let src = batch.source(ferry.alloc_from::<u32>(0, &[1, 2])?);
    /// let dst = batch.destination(ferry.alloc(1, 2)?);
    /// batch.copy(src, dst)?;
    /// let mut batch = ferry.start_batch(batch).map_err(gpuferry::Error::from)?.wait()?; // or `.await`
    /// assert_eq!(ferry.to_vec(&batch.take(dst)?)?, [1, 2]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::run_batch`], and [`Error::Invalid`] for ordinary host memory.
    /// The error gives the batch back.
    pub fn start_batch(
        &self,
        mut batch: Batch<'static>,
    ) -> Result<Transfer<Batch<'static>>, StartError<Batch<'static>>> {
        let borrower = self.borrower();
        let mut bytes = 0;
        let mut are_tracked = true;
        let started = self.run_jobs(&borrower, &mut batch, |jobs, _| {
            if jobs.pageable().is_some() {
                return Err(Error::invalid(
                    "a batch with ordinary host memory cannot be started, since the CPU must copy that; pin the memory, or use `run_batch`",
                ));
            }
            bytes = jobs.total_bytes();
            are_tracked = jobs.buffers().are_all_tracked();
            self.engine.start_batch(&borrower.scope, &self.options.without_progress(), jobs)
        });
        drop(borrower);
        match started {
            Ok(receipt) => Ok(Transfer::running(
                self,
                (receipt, bytes),
                batch,
                (Batch::lend_buffers, are_tracked),
            )),
            Err(error) => Err(StartError::new(error, batch)),
        }
    }

    /// [`Ferry::prepare`] for this batch. It returns a plan for each set of moves that share their ends.
    ///
    /// ```
    /// # use gpuferry::{Batch, Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let mut batch = Batch::new();
    /// let (src, dst) = (batch.source(ferry.alloc::<u8>(0, 4)?), batch.destination(ferry.alloc(1, 4)?));
    /// batch.copy(src, dst)?;
    /// assert_eq!(ferry.prepare_batch(&mut batch)?[0].route(), gpuferry::Route::Direct);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::run_batch`] and [`Ferry::prepare`].
    pub fn prepare_batch(&self, batch: &mut Batch) -> Result<Vec<Plan>> {
        let plans = self.with_jobs(&self.borrower(), batch, |jobs, _| {
            let at_once = jobs.each.len().min(MOST_JOBS_AT_ONCE);
            let ferry =
                self.with_concurrency(self.options.concurrency.max(1).saturating_mul(at_once));
            let make_ready =
                |job: &Job| ferry.make_ready(&self.options.request_for(job), job.total_bytes());
            // The host's plan is made ready too, since it is the one that starts and replays the batch.
            let mut plans = jobs
                .each
                .iter()
                .map(make_ready)
                .collect::<Result<Vec<_>>>()?;
            if let [job] = jobs.each
                && let Some(plan) = self.engine.prepare_kernels(&self.options, job)?
            {
                plans = vec![plan];
            }
            Ok(plans)
        })?;
        Ok(plans.unwrap_or_default())
    }

    /// Records the batch as a CUDA graph ahead of its first [replay](Ferry::replay_batch), and runs
    /// nothing. The batch keeps the graph, whose rings it shares with batches like it.
    ///
    /// It returns `false` if the batch cannot be a graph, and replays will queue it as
    /// [`Ferry::run_batch`] does: with ordinary host memory, with the `nccl` route forced, where
    /// copies are verified, where graphs have failed their probe, at the pinned limit, or while any
    /// work hangs.
    ///
    /// ```
    /// # use gpuferry::{Batch, Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let mut batch = Batch::new();
    /// let (src, dst) = (batch.source(ferry.alloc::<u8>(0, 4)?), batch.destination(ferry.alloc(1, 4)?));
    /// batch.copy(src, dst)?;
    /// assert!(ferry.record_batch(&mut batch)?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::prepare_batch`].
    pub fn record_batch(&self, batch: &mut Batch) -> Result<bool> {
        let borrower = self.borrower();
        let is_a_graph = self.with_jobs(&borrower, batch, |jobs, recorded| {
            self.engine
                .record(&borrower.scope, &self.options, jobs, recorded)?;
            Ok(recorded.is_some())
        })?;
        Ok(is_a_graph.unwrap_or(true))
    }

    /// [`Ferry::run_batch`] with one launch, and ordered in just the same way. The batch is
    /// [recorded](Ferry::record_batch) first if it has not been, or if its moves, its buffers or
    /// their routes have changed since. A handle that reports progress runs it as usual. So does any
    /// other if the batch is long bulk work, and urgent copies use its GPUs, since those could not
    /// overtake a graph.
    ///
    /// ```
    /// # use gpuferry::{Batch, Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let mut batch = Batch::new();
    /// let (src, dst) = (batch.source(ferry.alloc::<u32>(0, 1)?), batch.destination(ferry.alloc(1, 1)?));
    /// batch.copy(src, dst)?;
    /// for token in 0..3 {
    ///     ferry.upload(&[token], batch.get_mut(src)?)?;
    ///     ferry.replay_batch(&mut batch)?;
    ///     assert_eq!(ferry.to_vec(batch.get(dst)?)?, [token]);
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::run_batch`].
    pub fn replay_batch(&self, batch: &mut Batch) -> Result<Receipt> {
        if self.options.progress.is_some() {
            return self.run_batch(batch);
        }
        let borrower = self.borrower_for_captures();
        self.run_jobs(&borrower, batch, |jobs, recorded| {
            if let Some(captured) = self.capture(&borrower, jobs)? {
                return Ok(captured);
            }
            self.engine
                .record(&borrower.scope, &self.options, jobs, recorded)?;
            match recorded {
                Some(recorded) => {
                    self.engine
                        .replay(&borrower.scope, &self.options, jobs, recorded)
                }
                None => self.engine.run_batch(&borrower.scope, &self.options, jobs),
            }
        })
    }
}
