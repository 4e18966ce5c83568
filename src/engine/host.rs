//! The CPU's part in a copy to or from ordinary memory, a reader or a writer.

use std::cell::RefCell;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::Arc;

use super::copy::{Engine, wait};
use super::options::Options;
use crate::driver::ContextScope;
use crate::error::{Error, Result};
use crate::executor::{Job, Move};
use crate::memory::Region;

/// The end of a copy that is the caller's code, and so can stall for ever. Chunks come in order.
pub(crate) enum Io<'a> {
    Reader(&'a mut dyn Read),
    Writer(&'a mut dyn Write),
}

/// Repeats a read or a write until it has done these bytes of the `total`.
fn repeat(
    bytes: Range<usize>,
    total: usize,
    at_the_end: &str,
    mut once: impl FnMut(usize) -> io::Result<usize>,
) -> Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        let cause = match once(done) {
            Ok(0) => io::Error::new(io::ErrorKind::UnexpectedEof, at_the_end),
            Ok(count) if count > bytes.len() - done => {
                io::Error::other("it claimed more bytes than it was given room for")
            }
            Ok(count) => {
                done += count;
                continue;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => error,
        };
        return Err(Error::Io {
            done: bytes.start + done,
            total,
            cause: Arc::new(cause),
        });
    }
    Ok(())
}

impl Io<'_> {
    /// Fills host memory with the bytes from `offset` on, or takes them from it.
    fn exchange(&mut self, offset: usize, total: usize, memory: &Region) -> Result<()> {
        let bytes = offset..offset + memory.bytes;
        match self {
            Self::Reader(reader) => memory.write_on_host(1, |out| {
                // A slot still holds other buffers' bytes, and a reader may look at what it is given.
                out.fill(0);
                repeat(bytes, total, "it ended early", |done| {
                    reader.read(&mut out[done..])
                })
            }),
            Self::Writer(writer) => memory.read_on_host(1, |new| {
                repeat(bytes, total, "it takes no more", |done| {
                    writer.write(&new[done..])
                })
            }),
        }
    }
}

impl Engine {
    /// For the library's own bytes. `dst` is as long, and is not empty.
    pub fn upload(&self, scope: &ContextScope, bytes: &[u8], dst: &Region) -> Result<()> {
        self.copy_own_bytes(scope, &Region::of_slice(bytes.as_ptr(), bytes.len()), dst)
    }

    /// See [`Engine::upload`].
    pub fn download(&self, scope: &ContextScope, src: &Region, bytes: &mut [u8]) -> Result<()> {
        self.copy_own_bytes(
            scope,
            src,
            &Region::of_slice(bytes.as_mut_ptr(), bytes.len()),
        )
    }

    fn copy_own_bytes(&self, scope: &ContextScope, src: &Region, dst: &Region) -> Result<()> {
        let job = Job::whole(src, dst, self.runtime().timeout);
        self.copy_and_wait(scope, &Options::default(), &job)
    }

    pub fn copy_and_wait(&self, scope: &ContextScope, options: &Options, job: &Job) -> Result<()> {
        let (route, fence) = self.copy(scope, options, job)?;
        wait(scope, job, fence.as_ref()).map_err(|error| error.on_route(Some(route)))
    }

    /// Runs a job whose pageable end is `io`, and blocks until it is over.
    pub fn copy_with_io(
        &self,
        scope: &ContextScope,
        options: &Options,
        job: &Job,
        io: Io,
    ) -> Result<()> {
        // Preparing takes a ring too, and may show that the system has only one to give.
        self.router.prepare(&options.request_for(job))?;
        // A reader cannot be read twice, nor a write taken back, so verifying needs the bytes to stay.
        let permit = self.router.executor.rings.io_permit();
        let Some(_permit) = permit.filter(|_| !self.verifies()) else {
            return self.copy_through_heap(scope, options, job, io);
        };
        let io = RefCell::new(io);
        let exchange =
            |offset, slot: &Region| io.borrow_mut().exchange(offset, job.total_bytes(), slot);
        self.copy_and_wait(
            scope,
            options,
            &Job {
                io: Some(&exchange),
                ..*job
            },
        )
    }

    /// A reader or a writer that may not hold a ring works on ordinary memory, a piece at a time.
    fn copy_through_heap(
        &self,
        scope: &ContextScope,
        options: &Options,
        job: &Job,
        mut io: Io,
    ) -> Result<()> {
        let total = job.total_bytes();
        let mut heap = vec![0_u8; total.min(self.router.executor.rings.slot_bytes())];
        let for_pieces = Options {
            progress: None,
            priority: Some(options.priority_for(total)),
            ..options.clone()
        };
        let (Move { src, dsts, .. }, uploads) = (job.moves.first, matches!(io, Io::Reader(_)));
        for start in (0..total).step_by(heap.len()) {
            let bytes = start..total.min(start + heap.len());
            let piece = Region::of_slice(heap.as_mut_ptr(), bytes.len());
            let copy = |src: &Region, dst: &Region| {
                let moves = Job::whole(src, dst, job.timeout).moves;
                self.copy_and_wait(scope, &for_pieces, &Job { moves, ..*job })
            };
            if !uploads {
                copy(&src.part(bytes.clone()), &piece)?;
            }
            scope.call_out(|| io.exchange(start, total, &piece))?;
            if uploads {
                copy(&piece, &dsts[0].part(bytes.clone()))?;
            }
            if let Some(progress) = &options.progress {
                scope.call_out(|| progress(bytes.end as u64, total as u64));
            }
        }
        Ok(())
    }
}
