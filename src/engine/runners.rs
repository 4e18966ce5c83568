//! Whether an instance may run ranks as kernels on a GPU.

use super::copy::Engine;
use crate::error::{Error, Result};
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
}
