//! Copies between buffers. Everything about a call is validated here, before anything is queued.

use bytemuck::Pod;
use smallvec::SmallVec;

use super::{Ferry, Receipt, StartError, Transfer};
use crate::error::{Error, Result};
use crate::exec::Job;
use crate::memory::{BlockMap, Destination, Layout, Lender, Region, Source};
use crate::plan::Plan;

type Started<B> = Result<Transfer<B>, StartError<B>>;

pub(super) fn both_on_the_host() -> Error {
    Error::invalid(
        "this call needs a GPU, and was given only host memory; use the pinned buffer's slice instead",
    )
}

pub(super) fn touch(a: &Region, b: &Region) -> bool {
    a.end.gpu().is_some() == b.end.gpu().is_some()
        && a.range().start < b.range().end
        && b.range().start < a.range().end
}

pub(super) fn validate<'a>(
    src: &Region,
    dsts: &[Region],
    blocks: Option<(&'a BlockMap, usize)>,
) -> Result<Layout<'a>> {
    let mut layout = Layout::Contiguous(if dsts.is_empty() { 0 } else { src.bytes });
    for (index, dst) in dsts.iter().enumerate() {
        if dst.end.gpu().is_none() && dsts.len() > 1 {
            return Err(Error::invalid(
                "a broadcast goes to GPUs only; copy to the host separately",
            ));
        } else if dst.end.gpu().or(src.end.gpu()).is_none() {
            return Err(both_on_the_host());
        }
        match blocks {
            Some((map, element_bytes)) => {
                layout = map.layout(element_bytes, src.bytes, dst.bytes)?
            }
            None if src.bytes != dst.bytes => {
                return Err(Error::LengthMismatch { src_bytes: src.bytes, dst_bytes: dst.bytes });
            }
            None => {}
        }
        if touch(src, dst) && layout.overlaps(src.address, dst.address) {
            return Err(Error::Overlap { what: "the source and the destination".into() });
        } else if dsts[..index].iter().any(|earlier| touch(earlier, dst)) {
            return Err(Error::Overlap { what: "two destinations".into() });
        }
    }
    Ok(layout)
}

pub(super) fn lend_all<'a, T: Pod>(
    lender: &Lender<'a>,
    dsts: &'a mut [impl Destination<T>],
) -> Result<SmallVec<[Region<'a>; 8]>> {
    dsts.iter_mut().map(|dst| dst.lend_mut(lender)).collect()
}

impl Ferry {
    pub(crate) fn job<'a>(
        &'a self,
        src: &'a Region,
        dsts: &'a [Region],
        layout: Layout<'a>,
    ) -> Job<'a> {
        Job {
            streams: &self.choices.streams,
            progress: self.choices.progress.as_deref(),
            ..Job::new(&self.engine, src, dsts, layout)
        }
    }

    fn queue(
        &self,
        lender: &Lender,
        src: &Region,
        dsts: &[Region],
        blocks: Option<(&BlockMap, usize)>,
        holds_streams: bool,
    ) -> Result<Receipt> {
        let layout = validate(src, dsts, blocks)?;
        if layout.bytes() == 0 {
            return Ok(self.receipt(None, None));
        }
        let (route, fence) = self.engine.submit(
            &lender.binding,
            &self.choices,
            Job { holds_streams, ..self.job(src, dsts, layout) },
        )?;
        Ok(self.receipt(Some(route), fence))
    }

    fn queue_one<T: Pod>(
        &self,
        src: &impl Source<T>,
        dst: &mut impl Destination<T>,
        map: Option<&BlockMap>,
        holds_streams: bool,
    ) -> Result<Receipt> {
        let lender = self.lender();
        let (src, dst) = (src.lend(&lender)?, dst.lend_mut(&lender)?);
        self.queue(
            &lender,
            &src,
            std::slice::from_ref(&dst),
            map.map(|map| (map, size_of::<T>())),
            holds_streams,
        )
    }

    /// Copies `src` to `dst` by the best route, and returns once the work is queued.
    ///
    /// The copy comes after earlier users of both buffers, and their later users and frees come
    /// after it, so ordering needs no receipt. The first copy of its kind between two GPUs blocks
    /// while the route is set up and probed, unless [`Ferry::prepare`] has done that.
    ///
    /// # Errors
    /// Before anything is queued: [`Error::LengthMismatch`], [`Error::Overlap`],
    /// [`Error::WrongInstance`], [`Error::Capturing`] and [`Error::NoRoute`]. After a failure of
    /// the driver, `dst` may be partly written.
    pub fn copy<T: Pod>(
        &self,
        src: &impl Source<T>,
        dst: &mut impl Destination<T>,
    ) -> Result<Receipt> {
        self.queue_one(src, dst, None, true)
    }

    /// Copies the blocks that `map` lists as one operation, and is otherwise as [`Ferry::copy`].
    ///
    /// # Errors
    /// As [`Ferry::copy`], with [`Error::OutOfRange`] in place of a mismatch of lengths.
    pub fn copy_blocks<T: Pod>(
        &self,
        src: &impl Source<T>,
        dst: &mut impl Destination<T>,
        map: &BlockMap,
    ) -> Result<Receipt> {
        self.queue_one(src, dst, Some(map), true)
    }

    /// Copies `src` to memory on several GPUs, and is otherwise as [`Ferry::copy`]. A source on a
    /// GPU is read once: the bytes are passed on from GPU to GPU, or from one ring on the host.
    ///
    /// # Errors
    /// As [`Ferry::copy`].
    pub fn broadcast<T: Pod>(
        &self,
        src: &impl Source<T>,
        dsts: &mut [impl Destination<T>],
    ) -> Result<Receipt> {
        let lender = self.lender();
        let (src, dsts) = (src.lend(&lender)?, lend_all(&lender, dsts)?);
        self.queue(&lender, &src, &dsts, None, true)
    }

    /// [`Ferry::prepare`] for a copy between these very buffers, or of these blocks of them. Other
    /// kinds of memory than gpuferry's own, and blocks, have probes of their own.
    ///
    /// # Errors
    /// As [`Ferry::copy`] and [`Ferry::prepare`].
    pub fn prepare_for<T: Pod>(
        &self,
        src: &impl Source<T>,
        dst: &impl Destination<T>,
        blocks: Option<&BlockMap>,
    ) -> Result<Plan> {
        let lender = self.lender();
        let (src, dsts) = (src.lend(&lender)?, [dst.lend(&lender)?]);
        let layout = validate(&src, &dsts, blocks.map(|map| (map, size_of::<T>())))?;
        self.make_ready(&self.choices.request_for(&self.job(&src, &dsts, layout)), layout.bytes())
    }

    /// Starts a copy that owns its buffers until it is over, for overlap and for async code.
    ///
    /// Unlike [`Ferry::copy`], it does not hold up the buffers' streams or the named ones: they
    /// wait only from [`Transfer::join`] on.
    ///
    /// # Errors
    /// As [`Ferry::copy`], and the error gives the buffers back.
    pub fn start<T: Pod, S, D>(&self, src: S, dst: D) -> Started<(S, D)>
    where
        S: Source<T> + Send + 'static,
        D: Destination<T> + Send + 'static,
    {
        self.start_one(src, dst, None)
    }

    /// [`Ferry::copy_blocks`] in the manner of [`Ferry::start`].
    ///
    /// # Errors
    /// As [`Ferry::copy_blocks`], and the error gives the buffers back.
    pub fn start_blocks<T: Pod, S, D>(&self, src: S, dst: D, map: &BlockMap) -> Started<(S, D)>
    where
        S: Source<T> + Send + 'static,
        D: Destination<T> + Send + 'static,
    {
        self.start_one(src, dst, Some(map))
    }

    fn start_one<T: Pod, S, D>(&self, src: S, mut dst: D, map: Option<&BlockMap>) -> Started<(S, D)>
    where
        S: Source<T> + Send + 'static,
        D: Destination<T> + Send + 'static,
    {
        let silent = self
            .choices
            .progress
            .as_ref()
            .map(|_| self.choosing(|choices| choices.progress = None));
        // Checking waits for the copy, and if that fails the buffers go back while it may be running.
        match silent.as_ref().unwrap_or(self).queue_one(&src, &mut dst, map, self.engine.verifies) {
            Ok(receipt) => Ok(Transfer::of_pair(self, receipt, src, dst)),
            Err(error) => Err(StartError::new(error, (src, dst))),
        }
    }
}
