//! Writes and reads a buffer's bytes by the plainest means, to check other copies against.

use std::sync::Arc;
use std::time::Duration;

use super::lane::Lane;
use super::{Engine, Job};
use crate::driver::Binding;
use crate::error::{Error, Result};
use crate::memory::pattern::{Pattern, first_difference};
use crate::memory::{Allocation, Layout, Region, Ring, Span};
use crate::plan::Strand;
use crate::plan::path::{Method, Path, Site};
use crate::plan::request::End;
use crate::runtime::Fence;

const OPERATION: &str = "a copy between the GPU and the host";

impl Engine {
    /// A host ring at rest. Its first half is what `poke` and `peek` go through.
    pub(super) fn staging(
        &self,
        binding: &Binding,
        gpu: usize,
        timeout: Duration,
    ) -> Result<Ring<'_>> {
        let ring = self.rings.lend(
            &self.runtime,
            binding,
            Site::Host(self.topology.gpus()[gpu].numa_node()),
            gpu,
            None,
        )?;
        ring.settle(binding, true, timeout).map(|()| ring)
    }

    /// Runs a job on one lane, which need not have been proved, and waits for it.
    pub(super) fn run_alone(
        &self,
        binding: &Binding,
        lane: &Arc<Lane>,
        chunk: usize,
        job: Job,
        operation: &'static str,
    ) -> Result<()> {
        let strand = Strand { path: lane.path.clone(), share: 1.0, chunk, ring_limit: usize::MAX };
        let fence = self.fly(binding, &[strand], std::slice::from_ref(lane), job)?;
        fence.iter().try_for_each(|fence| fence.wait(binding, operation, job.timeout))
    }

    fn copy_plainly(
        &self,
        binding: &Binding,
        src: &Region,
        dst: &Region,
        timeout: Duration,
    ) -> Result<()> {
        let end = |region: &Region| region.end.gpu().map_or(End::Pinned(None), End::plain);
        let lane = self.lane(binding, &Path::straight(end(src), end(dst), Method::Copy))?;
        let job = Job::new(self, src, std::slice::from_ref(dst), Layout::Contiguous(src.bytes));
        self.run_alone(binding, &lane, src.bytes, Job { timeout, ..job }, OPERATION)
    }

    pub(super) fn poke(
        &self,
        binding: &Binding,
        staging: &Allocation,
        dst: &Region,
        bytes: &[u8],
        timeout: Duration,
    ) -> Result<()> {
        if dst.end.gpu().is_none() {
            dst.write_on_host(1, |out| out.copy_from_slice(bytes));
            return Ok(());
        }
        let slot = Region::of(staging).part(0..bytes.len());
        slot.write_on_host(1, |out| out.copy_from_slice(bytes));
        self.copy_plainly(binding, &slot, dst, timeout)
    }

    fn peek<R>(
        &self,
        binding: &Binding,
        staging: &Allocation,
        src: &Region,
        timeout: Duration,
        read: impl FnOnce(&[u8]) -> R,
    ) -> Result<R> {
        if src.end.gpu().is_none() {
            return Ok(src.read_on_host(1, read));
        }
        // If the download is lost, what is read must not be the right answer from last time.
        let slot = Region::of(staging).part(0..src.bytes);
        slot.write_on_host(1, |out| Pattern::fresh().write(0, out));
        self.copy_plainly(binding, src, &slot, timeout)?;
        Ok(slot.read_on_host(1, read))
    }

    /// Checks a part of one of the job's destinations, which starts `at` that offset of the whole.
    pub(super) fn compare(
        &self,
        binding: &Binding,
        staging: &Allocation,
        job: &Job,
        part: &Region,
        expected: &[u8],
        at: usize,
    ) -> Result<()> {
        match self
            .peek(binding, staging, part, job.timeout, |found| first_difference(found, expected))?
        {
            Some(offset) => Err(Error::Corrupted {
                src: job.src.end.to_string(),
                dst: part.end.to_string(),
                offset: at + offset,
            }),
            None => Ok(()),
        }
    }

    /// Waits for a copy, and compares every byte of its ends.
    pub(super) fn verify(&self, binding: &Binding, job: &Job, fence: Option<&Fence>) -> Result<()> {
        job.wait(binding, fence)?;
        let ring = self.staging(binding, job.gpu(), job.timeout)?;
        let (total, step) = (job.layout.bytes(), ring.bytes / 2);
        let parts = (0..total).step_by(step).map(|start| start..total.min(start + step));
        for Span { src, dst, bytes, .. } in parts.flat_map(|part| job.layout.spans(part)) {
            let source = job.src.part(src..src + bytes);
            let sent = self.peek(binding, &ring, &source, job.timeout, <[u8]>::to_vec)?;
            for whole in job.dsts {
                self.compare(binding, &ring, job, &whole.part(dst..dst + bytes), &sent, dst)?;
            }
        }
        Ok(())
    }
}
