//! Copies to and from ordinary memory, readers and writers. They borrow, so they block.

use std::io::{Read, Write};
use std::sync::Arc;

use bytemuck::Pod;

use super::copies::{lend_all, validate};
use super::ferry::Ferry;
use crate::engine::{Io, Jobs};
use crate::error::{Error, Result};
use crate::executor::Job;
use crate::layout::Selection;
use crate::memory::{Borrower, Destination, Region, Source, Within};
use crate::plan::request::End;

impl Ferry {
    fn with_host(
        &self,
        borrower: &Borrower,
        src: &Region,
        dsts: &[Region],
        io: Option<Io>,
    ) -> Result<()> {
        let layout = validate(src, dsts, &Selection::All, 1)?;
        if layout.bytes() > 0 {
            let job = self.job(borrower, src, dsts, layout);
            self.run_call(borrower, job.buffers(), || {
                let (engine, scope) = (&self.engine, &borrower.scope);
                let copied = match io {
                    Some(io) => engine.copy_with_io(scope, &self.options, &job, io),
                    None => engine.copy_and_wait(scope, &self.options, &job),
                };
                copied.inspect_err(|error| engine.unreported.note_given(error))
            })?;
            self.report_spoiled_downloads(borrower, Jobs::one(&job))?;
        }
        Ok(())
    }

    /// To be called once the jobs have filled their ordinary memory, and so have outlasted the writers of their sources. Nothing
    /// marks as half written the memory that is not ours, and only a writer's own fence shows that its verdict is missing.
    pub(super) fn report_spoiled_downloads(&self, borrower: &Borrower, jobs: Jobs) -> Result<()> {
        let is_a_download = |job: &&Job| job.moves.first.dsts[0].end == End::Pageable;
        let mut downloads = jobs.each.iter().filter(is_a_download).peekable();
        if downloads.peek().is_some() {
            self.engine
                .unreported
                .report_all_abandoned(&borrower.scope)?;
        }
        (downloads.try_for_each(|job| job.buffers().wait_for_plain_writes(&borrower.scope)))
            .inspect_err(|error| self.engine.unreported.note_given(error))
    }

    /// Copies ordinary memory to a GPU, and blocks until it is there. The CPU fills a pinned ring,
    /// on several threads, while the GPU empties it.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let mut buffer = ferry.alloc::<f32>(0, 2)?;
    /// ferry.upload(&[0.5, 1.5], &mut buffer)?;
    /// assert_eq!(ferry.to_vec(&buffer)?, [0.5, 1.5]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::copy`], and [`Error::Timeout`].
    pub fn upload<T: Pod>(&self, src: &[T], dst: &mut impl Destination<T>) -> Result<()> {
        self.broadcast_from_host(src, std::slice::from_mut(dst))
    }

    /// As [`Ferry::upload`], to several GPUs. The CPU reads `src` once, and pins none of it.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let mut copies = [ferry.alloc(0, 2)?, ferry.alloc(1, 2)?];
    /// ferry.broadcast_from_host(&[0.5f32, 1.5], &mut copies)?;
    /// assert_eq!(ferry.to_vec(&copies[1])?, [0.5, 1.5]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::upload`].
    pub fn broadcast_from_host<T: Pod>(
        &self,
        src: &[T],
        dsts: &mut [impl Destination<T>],
    ) -> Result<()> {
        let borrower = self.borrower();
        let src = Region::of_slice(src.as_ptr().cast(), size_of_val(src));
        self.with_host(&borrower, &src, &lend_all(&borrower, dsts)?, None)
    }

    /// Fills `dst` from a reader, in constant memory, reading while the GPU takes what was read.
    /// It reads exactly as many bytes as `dst` has. Deadlines do not cover the reader itself, and
    /// one that stalls delays no other call.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let mut buffer = ferry.alloc::<u8>(0, 7)?;
    /// ferry.upload_from(&b"weights, and more"[..], &mut buffer)?;
    /// assert_eq!(ferry.to_vec(&buffer)?, b"weights");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Io`], which says how far it got, if the reader fails or ends early; otherwise as
    /// [`Ferry::upload`]. Not all that was read has then arrived, so upload the whole again.
    pub fn upload_from<T: Pod>(
        &self,
        mut src: impl Read,
        dst: &mut impl Destination<T>,
    ) -> Result<()> {
        let borrower = self.borrower();
        let dsts = [dst.lend_mut(&borrower)?];
        let reader = Region::pageable(dsts[0].bytes);
        self.with_host(&borrower, &reader, &dsts, Some(Io::Reader(&mut src)))
    }

    /// Copies from a GPU to ordinary memory, and blocks until it is there.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let mut buffer = ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?;
    /// let mut last = [0; 2];
    /// ferry.download(&buffer.view(2..)?, &mut last)?;
    /// assert_eq!(last, [3, 4]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::upload`]. After an error, `dst` may be partly written.
    pub fn download<T: Pod>(&self, src: &impl Source<T>, dst: &mut [T]) -> Result<()> {
        let borrower = self.borrower();
        let dsts = [Region::of_slice(dst.as_mut_ptr().cast(), size_of_val(dst))];
        self.with_host(&borrower, &src.lend(&borrower)?, &dsts, None)
    }

    /// Writes all of `src` to a writer, in constant memory, and flushes it.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let mut buffer = ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?;
    /// let mut file = Vec::new();
    /// ferry.download_to(&buffer.view(..1)?, &mut file)?;
    /// assert_eq!(file, 1u32.to_ne_bytes());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Io`], which says how far it got, if the writer fails; otherwise as
    /// [`Ferry::download`].
    pub fn download_to<T: Pod>(&self, src: &impl Source<T>, mut dst: impl Write) -> Result<()> {
        let total = {
            let borrower = self.borrower();
            let src = src.lend(&borrower)?;
            let writer = [Region::pageable(src.bytes)];
            self.with_host(&borrower, &src, &writer, Some(Io::Writer(&mut dst)))?;
            src.bytes
        };
        dst.flush().map_err(|cause| Error::Io {
            done: total,
            total,
            cause: Arc::new(cause),
        })
    }

    /// As [`Ferry::download`], into a new vector.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let mut buffer = ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?;
    /// assert_eq!(ferry.to_vec(&buffer.view(1..3)?)?, [2, 3]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::download`].
    pub fn to_vec<T: Pod>(&self, src: &impl Source<T>) -> Result<Vec<T>> {
        let mut elements = bytemuck::zeroed_vec(src.element_count(Within));
        self.download(src, &mut elements).map(|()| elements)
    }
}
