//! Whether an instance may run ranks as kernels on a GPU, and its ends of their probes.

use std::sync::Arc;

use super::copy::Engine;
use crate::device::Fence;
use crate::driver::{ContextScope, Wait};
use crate::error::{Error, Result};
use crate::executor::{KernelProbe, KernelRank};
use crate::lifetime::Allocation;
use crate::memory::Region;
use crate::pattern::first_difference;
use crate::route::Runner;

impl Engine {
    pub fn check_enabled(&self, runner: Runner) -> Result<()> {
        if self.disabled_runners.contains(&runner) {
            return Err(Error::unavailable(format!(
                "`{runner}` is disabled, by an option or by GPUFERRY_DISABLE"
            )));
        }
        Ok(())
    }

    /// How many blocks of the rank kernel a GPU runs at once. The error says why it is to run none.
    pub fn room_for_rank_kernels(&self, gpu: usize) -> Result<usize> {
        self.check_enabled(Runner::Kernels)?;
        let driver = &self.runtime().driver;
        if driver.launches_block() {
            return Err(Error::unavailable(
                "CUDA_LAUNCH_BLOCKING is set; take it out of the environment",
            ));
        }
        driver
            .room_for_spinning_blocks(gpu)
            .map_err(Error::unavailable)
    }

    pub fn input_of_a_probe(
        &self,
        scope: &ContextScope,
        probe: KernelProbe,
        rank: &KernelRank,
    ) -> Result<Arc<Allocation>> {
        let buffer = Arc::new(Allocation::on_gpu(
            self.runtime(),
            scope,
            rank.device.gpu,
            KernelProbe::BYTES,
        )?);
        self.upload(scope, &probe.input(rank.rank), &Region::of(&buffer))?;
        Ok(buffer)
    }

    /// Waits for a probe's `end`, and compares each of the `sums`. The kernels' own deadline comes first.
    pub fn check_a_probe(
        &self,
        scope: &ContextScope,
        (probe, rank): (KernelProbe, &KernelRank),
        end: &Fence,
        sums: &[Region],
    ) -> Result<()> {
        let deadline = self.router.probe_timeout;
        if !end.has_passed(scope, Wait::For(2 * deadline))? {
            let error = end.give_up("a probe of the rank kernel", deadline);
            rank.status.give_up(&error);
            return Err(error);
        }
        end.check(scope, Wait::Never)?;
        let (expected, mut found) = (
            probe.expected(rank.table.ranks()),
            vec![0; KernelProbe::BYTES],
        );
        for sum in sums {
            self.download(scope, sum, &mut found)?;
            if let Some(offset) = first_difference(&found, &expected) {
                return Err(Error::unavailable(format!(
                    "a sum on {} is wrong, first at byte {offset}; run `gpuferry doctor`",
                    sum.end
                )));
            }
        }
        Ok(())
    }
}
