//! Writes and reads a buffer's bytes by the plainest means, to check other copies against.

use std::time::Duration;

use super::{Engine, Job};
use crate::driver::Binding;
use crate::error::{Error, Result};
use crate::memory::pattern::{Pattern, first_difference};
use crate::memory::{Allocation, Layout, Region, Ring};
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

    /// One copy, by a path that need not have been proved, and the wait for it.
    fn copy_plainly(
        &self,
        binding: &Binding,
        src: &Region,
        dst: &Region,
        timeout: Duration,
    ) -> Result<()> {
        let end = |region: &Region| region.end.gpu().map_or(End::Pinned(None), End::plain);
        let strands = [Strand {
            path: Path::straight(end(src), end(dst), Method::Copy),
            share: 1.0,
            chunk: src.bytes,
        }];
        let lane = self.lane(binding, &strands[0].path)?;
        let job = Job {
            timeout,
            ..Job::new(self, src, std::slice::from_ref(dst), Layout::Contiguous(src.bytes))
        };
        self.fly(binding, &strands, &[lane], job)?
            .iter()
            .try_for_each(|fence| fence.wait(binding, OPERATION, timeout))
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

    pub(super) fn peek<R>(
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

    /// Waits for a copy, and compares every byte of its ends.
    pub(super) fn verify(&self, binding: &Binding, job: &Job, fence: Option<&Fence>) -> Result<()> {
        fence.iter().try_for_each(|fence| fence.wait(binding, "a copy", job.timeout))?;
        let gpu = job
            .dsts
            .iter()
            .chain([job.src])
            .find_map(|region| region.end.gpu())
            .expect("a copy has a GPU at one end");
        let ring = self.staging(binding, gpu, job.timeout)?;
        let (total, step) = (job.layout.bytes(), ring.bytes / 2);
        for span in (0..total)
            .step_by(step)
            .flat_map(|start| job.layout.spans(start..total.min(start + step)))
        {
            let sent = self.peek(
                binding,
                &ring,
                &job.src.part(span.src..span.src + span.bytes),
                job.timeout,
                <[u8]>::to_vec,
            )?;
            for dst in job.dsts {
                let landed = dst.part(span.dst..span.dst + span.bytes);
                if let Some(offset) = self.peek(binding, &ring, &landed, job.timeout, |found| {
                    first_difference(found, &sent)
                })? {
                    return Err(Error::Corrupted {
                        src: job.src.end.to_string(),
                        dst: dst.end.to_string(),
                        offset: span.dst + offset,
                    });
                }
            }
        }
        Ok(())
    }
}
