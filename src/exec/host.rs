//! The CPU's part in a copy to or from ordinary memory, a reader or a writer.

use std::cell::RefCell;
use std::io::{self, Read, Write};
use std::sync::{Arc, OnceLock};

use rayon::prelude::*;

use super::{Choices, Engine, Job};
use crate::driver::Binding;
use crate::error::{Error, Result};
use crate::memory::{Allocation, Layout, Region};
use crate::plan::Route;
use crate::runtime::Fence;

/// One core copies at a fraction of a PCIe link's rate, and about this many fill the fastest link.
const MOST_CORES: usize = 8;
/// With less than this each, waking another thread costs more than it saves.
const LEAST_A_CORE: usize = 256 << 10;

/// The end of a copy that only the CPU can reach. Chunks come in order.
pub(crate) enum Host<'a> {
    From(&'a [u8]),
    To(&'a mut [u8]),
    Reader(&'a mut dyn Read),
    Writer(&'a mut dyn Write),
}

fn copy_on(cores: usize, src: &[u8], dst: &mut [u8]) {
    static POOL: OnceLock<Option<rayon::ThreadPool>> = OnceLock::new();
    let build = || {
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_CORES);
        rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .thread_name(|_| "gpuferry-copy".into())
            .build()
            .ok()
    };
    // A worker of the caller's own pool would run its other jobs while it waited for ours, with a
    // ring in hand, until nested copies had taken every ring.
    let is_parallel = cores > 1 && rayon::current_thread_index().is_none();
    match is_parallel.then(|| POOL.get_or_init(build).as_ref()).flatten() {
        Some(pool) => {
            let share = src.len().div_ceil(cores);
            pool.install(|| {
                dst.par_chunks_mut(share)
                    .zip(src.par_chunks(share))
                    .for_each(|(dst, src)| dst.copy_from_slice(src))
            });
        }
        None => dst.copy_from_slice(src),
    }
}

/// Repeats a read or a write until `len` bytes are done. An error comes with how many were.
fn repeat(
    len: usize,
    at_the_end: &str,
    mut once: impl FnMut(usize) -> io::Result<usize>,
) -> Result<(), (usize, io::Error)> {
    let mut done = 0;
    while done < len {
        match once(done) {
            Ok(0) => return Err((done, io::Error::new(io::ErrorKind::UnexpectedEof, at_the_end))),
            Ok(count) => done += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err((done, error)),
        }
    }
    Ok(())
}

impl Host<'_> {
    fn is_source(&self) -> bool {
        matches!(self, Self::From(_) | Self::Reader(_))
    }

    fn exchange(
        &mut self,
        offset: usize,
        slot: &Region,
        total: usize,
        cpu_count: usize,
    ) -> Result<()> {
        let (part, len) = (offset..offset + slot.bytes, slot.bytes);
        let cores = (len / LEAST_A_CORE).clamp(1, cpu_count.clamp(1, MOST_CORES));
        match self {
            Self::From(src) => {
                slot.write_on_host(cores, |slot| copy_on(cores, &src[part], slot));
                Ok(())
            }
            Self::To(dst) => {
                slot.read_on_host(cores, |slot| copy_on(cores, slot, &mut dst[part]));
                Ok(())
            }
            Self::Reader(reader) => slot.write_on_host(1, |slot| {
                repeat(len, "it ended early", |done| reader.read(&mut slot[done..]))
            }),
            Self::Writer(writer) => slot.read_on_host(1, |slot| {
                repeat(len, "it takes no more", |done| writer.write(&slot[done..]))
            }),
        }
        .map_err(|(done, cause)| Error::Io {
            done: offset + done,
            total,
            cause: Arc::new(cause),
        })
    }
}

impl Engine {
    /// Runs a job whose pageable end is `host`, and blocks until it is over.
    pub fn submit_with_host(
        self: &Arc<Self>,
        binding: &Binding,
        choices: &Choices,
        job: Job,
        host: Host,
    ) -> Result<Route> {
        let (total, uploads, host) = (job.layout.bytes(), host.is_source(), RefCell::new(host));
        let exchange = |offset, slot: &Region| {
            host.borrow_mut().exchange(offset, slot, total, self.topology.cpu_count)
        };
        let wait = |(route, fence): (Route, Option<Fence>)| {
            job.wait(binding, fence.as_ref()).map(|()| route)
        };
        if !self.verifies {
            return wait(self.submit(binding, choices, Job { host: Some(&exchange), ..job })?);
        }

        // A stream cannot be read twice, so each part rests in pinned memory until it is checked.
        let gpu = job.gpu();
        let step = total.min(self.rings.slot_bytes() / 4);
        let pinned = Allocation::pinned(
            &self.runtime,
            binding,
            gpu,
            self.topology.gpus()[gpu].numa_node(),
            step,
        )?;
        let mut route = Route::Local;
        for part in (0..total).step_by(step).map(|start| start..total.min(start + step)) {
            let slot = [Region::of(&pinned).part(0..part.len())];
            let on_gpus: Vec<Region> =
                if uploads { job.dsts } else { std::slice::from_ref(job.src) }
                    .iter()
                    .map(|end| end.part(part.clone()))
                    .collect();
            let (src, dsts) =
                if uploads { (&slot[0], &on_gpus[..]) } else { (&on_gpus[0], &slot[..]) };
            let copy = || {
                wait(self.submit(
                    binding,
                    choices,
                    Job {
                        src,
                        dsts,
                        layout: Layout::Contiguous(part.len()),
                        progress: None,
                        ..job
                    },
                )?)
            };
            let on_cpu = || exchange(part.start, &slot[0]).inspect(|()| binding.forget());
            route = if uploads {
                on_cpu().and_then(|()| copy())?
            } else {
                copy().and_then(|route| on_cpu().map(|()| route))?
            };
            job.progress.iter().for_each(|progress| progress(part.end as u64, total as u64));
            binding.forget();
        }
        Ok(route)
    }
}
