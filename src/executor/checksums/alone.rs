//! The checksum of one end of a job that is over, for the host to compare.

use smallvec::smallvec;

use super::launches::Launches;
use crate::device::StreamPurpose;
use crate::driver::ContextScope;
use crate::driver::checksum_arguments::{Purpose, step};
use crate::error::Result;
use crate::executor::bind::Executor;
use crate::executor::job::Job;
use crate::executor::ordering::EarlierUsers;
use crate::plan::path::{Buffer, Role};
use crate::program::Tally;
use crate::route::Priority;

impl Executor {
    /// Blocks while `gpu`, which holds that end, sums it. Positions count from zero. `None` if the GPU cannot run the kernel.
    pub fn checksum_on_gpu(
        &self,
        scope: &ContextScope,
        job: &Job,
        (buffer, gpu): (Buffer, usize),
    ) -> Result<Option<u64>> {
        if !self.load_checksum_kernel(gpu)? {
            return Ok(None);
        }
        let ledger = self.ledgers.lend(scope, smallvec![Some(gpu)])?;
        let purpose = StreamPurpose {
            key: 0,
            priority: Priority::Urgent,
            role: Role::Local,
            slow_streams: 0,
        };
        let queue = self
            .runtime
            .device(gpu)?
            .shared_queue(scope, purpose.for_checksums(false))?;
        let tally = Tally {
            member: 0,
            purpose: Purpose::Sent,
            peers: 1,
            position: 0,
        };
        let sum = || {
            let mut launches = Launches::new(scope, &queue, (&ledger, 0), job.timeout);
            launches.add_moves(job, buffer, job.bytes(), tally)?;
            launches.then(step::PUBLISH);
            launches.flush()
        };
        ledger.begin();
        let queued = job
            .buffers()
            .run_on(scope, &queue, EarlierUsers::default(), sum);
        let fence = queued.inspect_err(|error| {
            queue
                .fence_after_failure(scope, error, job.timeout)
                .inspect(|fence| ledger.guard_until(fence));
        })?;
        ledger.finish(Some(&fence));
        fence.wait_unless_cancelled(scope, "a checksum", job.timeout)?;
        Ok(Some(ledger.row(0)[0]))
    }
}
