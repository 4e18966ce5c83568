//! Writes and reads a buffer's bytes by the plainest means, to check other copies against.

use std::time::Duration;

use super::state::Router;
use super::verdicts::Failure;
use crate::checksum::checksum;
use crate::device::SlowStreams;
use crate::driver::ContextScope;
use crate::error::{Error, Result};
use crate::executor::{Executable, Job, Move};
use crate::layout::Span;
use crate::lifetime::{Access, Ring};
use crate::memory::Region;
use crate::pattern::{Pattern, first_difference};
use crate::plan::path::{Buffer, Method, Path};
use crate::plan::request::End;
use crate::program::Program;

/// Reading rows that are shorter than this one by one takes longer than reading all between them.
const SHORTEST_READ: usize = 64 << 10;

/// Which clock times a job. The GPU's takes more calls, but a busy host then adds only its delays in queuing.
#[derive(Clone, Copy)]
pub(super) enum Clock {
    /// With what a timeout calls the job.
    Host(&'static str),
    Gpu,
}

/// A host ring that no work is using. Reads and writes go through its first half.
pub(super) struct Staging<'a> {
    router: &'a Router,
    scope: &'a ContextScope<'a>,
    pub ring: Ring<'a>,
    timeout: Duration,
}

impl Router {
    /// `timeout` is for each copy through it.
    pub(super) fn staging<'a>(
        &'a self,
        scope: &'a ContextScope<'a>,
        gpu: usize,
        timeout: Duration,
    ) -> Result<Staging<'a>, Failure> {
        let purpose = self
            .executor
            .staging_purpose(gpu, self.topology.gpus()[gpu].numa_node());
        let longest = self.runtime().timeout;
        let ring = self
            .executor
            .rings
            .lend(scope, purpose, longest)
            .map_err(Failure::Shortage)?;
        let bytes = 0..ring.memory.bytes;
        ring.memory
            .wait_for_users(scope, bytes, Access::Write, longest)
            .map_err(Failure::Shortage)?;
        Ok(Staging {
            router: self,
            scope,
            ring,
            timeout,
        })
    }

    /// Runs a job on a path that need not have been proved, waits for it, and says how long it took
    /// once nothing else was in its way.
    pub(super) fn run_alone(
        &self,
        scope: &ContextScope,
        (executable, job): (&Executable, &Job),
        clock: Clock,
    ) -> Result<Duration, Failure> {
        let mut cursor = (self.executor).cursor(scope, job, executable.program.priority);
        (self
            .executor
            .bind(&mut cursor, executable, SlowStreams::PROBE, true))
        .and_then(|()| cursor.wait_for_other_work(self.runtime().timeout))
        .map_err(Failure::Shortage)?;
        let Clock::Host(operation) = clock else {
            return cursor.run_and_time().map_err(Failure::Copy);
        };
        let started = scope.driver().now();
        let fence = cursor.run().map_err(Failure::Copy)?;
        drop(cursor);
        if let Some(fence) = fence {
            (fence.wait(scope, operation, job.timeout)).map_err(Failure::Copy)?;
        }
        Ok(scope.driver().now() - started)
    }

    /// As [`Router::run_alone`], as a graph. It is launched twice, to try a later launch too.
    pub(super) fn replay_alone(
        &self,
        scope: &ContextScope,
        executable: &Executable,
        job: &Job,
    ) -> Result<(), Failure> {
        let recording = self
            .executor
            .record(scope, &[(executable, *job)], 1)
            .map_err(Failure::of_setup)?;
        for _ in 0..2 {
            let fence = self
                .executor
                .replay(scope, &recording, job.buffers(), SlowStreams::PROBE);
            fence
                .and_then(|fence| fence.wait(scope, "a probe", job.timeout))
                .map_err(Failure::Copy)?;
        }
        Ok(())
    }

    /// Compares the checksums of the ends of a copy that is over.
    pub fn verify(&self, scope: &ContextScope, job: &Job) -> Result<()> {
        let Move { src, dsts, .. } = job.moves.first;
        let sent = self.checksum_of(scope, job, Buffer::SOURCE)?;
        for (index, dst) in dsts.iter().enumerate() {
            if self.checksum_of(scope, job, Buffer::Output(index))? != sent {
                return Err(corrupted(src.end, dst.end, 0).into());
            }
        }
        Ok(())
    }

    /// A GPU sums its own end. One that cannot run the kernel has its end read back.
    fn checksum_of(&self, scope: &ContextScope, job: &Job, buffer: Buffer) -> Result<u64> {
        let mut staging = None;
        if let Some(gpu) = job.moves.first.end_in(buffer).1.end.gpu() {
            match self.executor.checksum_on_gpu(scope, job, (buffer, gpu))? {
                Some(sum) => return Ok(sum),
                None => staging = Some(self.staging(scope, gpu, job.timeout)?),
            }
        }
        let mut sum = 0_u64;
        for mv in job.moves.iter() {
            let (side, region) = mv.end_in(buffer);
            let (extent, total) = (mv.layout.extent(side), mv.layout.bytes());
            let sum_of =
                |bytes: &[u8], span: &Span| checksum(bytes, (mv.start + span.gathered) as u64);
            let sum_of_all = |bytes: &[u8]| {
                let within = |span: Span| {
                    sum_of(
                        &bytes[span.offset(side) - extent.start..][..span.bytes],
                        &span,
                    )
                };
                mv.layout
                    .spans(0..total)
                    .map(within)
                    .fold(0, u64::wrapping_add)
            };
            let has_short_rows =
                mv.layout.strided_kind().is_some() && mv.layout.unit() < SHORTEST_READ;
            if let Some(staging) = staging.as_ref().filter(|_| has_short_rows) {
                sum =
                    sum.wrapping_add(sum_of_all(&staging.read_all(&region.part(extent.clone()))?));
                continue;
            }
            let step = staging.as_ref().map_or(total, Staging::step);
            for span in (0..total)
                .step_by(step)
                .flat_map(|start| mv.layout.spans(start..total.min(start + step)))
            {
                let piece = region.part(span.offset(side)..span.offset(side) + span.bytes);
                sum = sum.wrapping_add(match &staging {
                    Some(staging) => staging.read(&piece, |bytes| sum_of(bytes, &span))?,
                    None => piece.read_on_host(1, |bytes| sum_of(bytes, &span)),
                });
            }
        }
        Ok(sum)
    }
}

impl Staging<'_> {
    fn slot(&self, bytes: usize) -> Region<'_> {
        Region::of(&self.ring.memory).part(0..bytes)
    }

    fn time_copy(&self, src: &Region, dst: &Region, clock: Clock) -> Result<Duration, Failure> {
        let end = |region: &Region| region.end.gpu().map_or(End::Pinned(None), End::plain);
        let program =
            Program::of_path(&Path::straight(end(src), end(dst), Method::Copy), src.bytes);
        let executable =
            (self.router.executor.load(self.scope, program)).map_err(Failure::of_setup)?;
        let job = Job::whole(src, dst, self.timeout);
        self.router
            .run_alone(self.scope, (&executable, &job), clock)
    }

    fn copy(&self, src: &Region, dst: &Region) -> Result<(), Failure> {
        let clock = Clock::Host("a copy between the GPU and the host");
        self.time_copy(src, dst, clock).map(drop)
    }

    /// Downloads `src`, uploads that to `dst`, and says how long the slower of the two took by the
    /// GPUs' clocks. A small ring takes only their first bytes, and the time is scaled up.
    pub fn time_slower_leg(&self, src: &Region, dst: &Region) -> Result<Duration, Failure> {
        let slot = self.slot(src.bytes.min(self.ring.memory.bytes));
        let download = self.time_copy(&src.part(0..slot.bytes), &slot, Clock::Gpu)?;
        let upload = self.time_copy(&slot, &dst.part(0..slot.bytes), Clock::Gpu)?;
        Ok((download.max(upload)).mul_f64(src.bytes as f64 / slot.bytes as f64))
    }

    pub fn write(&self, dst: &Region, bytes: &[u8]) -> Result<(), Failure> {
        if dst.end.gpu().is_none() {
            dst.write_on_host(1, |out| out.copy_from_slice(bytes));
            return Ok(());
        }
        let slot = self.slot(bytes.len());
        slot.write_on_host(1, |out| out.copy_from_slice(bytes));
        self.copy(&slot, dst)
    }

    fn read<R>(&self, src: &Region, read: impl FnOnce(&[u8]) -> R) -> Result<R, Failure> {
        if src.end.gpu().is_none() {
            return Ok(src.read_on_host(1, read));
        }
        // If the download is lost, what is read must not be the right answer from last time.
        let slot = self.slot(src.bytes);
        slot.write_on_host(1, |out| Pattern::fresh().write(0, out));
        self.copy(src, &slot)?;
        Ok(slot.read_on_host(1, read))
    }

    /// The most that one read can take.
    fn step(&self) -> usize {
        self.ring.memory.bytes / 2
    }

    pub fn read_all(&self, region: &Region) -> Result<Vec<u8>, Failure> {
        let mut bytes = Vec::with_capacity(region.bytes);
        for start in (0..region.bytes).step_by(self.step()) {
            let piece = region.part(start..region.bytes.min(start + self.step()));
            self.read(&piece, |found| bytes.extend_from_slice(found))?;
        }
        Ok(bytes)
    }

    /// Checks some of a destination, which starts `at` that offset of the whole.
    pub fn compare(
        &self,
        src: End,
        found_at: &Region,
        expected: &[u8],
        at: usize,
    ) -> Result<(), Failure> {
        match self.read(found_at, |found| first_difference(found, expected))? {
            Some(offset) => Err(corrupted(src, found_at.end, at + offset)),
            None => Ok(()),
        }
    }
}

fn corrupted(src: End, dst: End, offset: usize) -> Failure {
    Failure::Copy(Error::Corrupted {
        src: src.to_string(),
        dst: dst.to_string(),
        offset,
        gpu: dst.gpu().or(src.gpu()),
        route: None,
    })
}
