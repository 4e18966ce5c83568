//! Where a GPU sees pinned memory.
//!
//! On some systems, such as WSL 2, registered memory has another address on each GPU than on the
//! host. The plain copy translates a host address. A kernel or the batch call does not, and the
//! fault ends the context, so the 2D copy is not trusted with a host address either.

use super::context::Context;
use crate::driver::ContextScope;
use crate::error::{Error, Result};

impl Context {
    /// Where its GPU sees these pinned bytes. `None` if it has not mapped them as one range, as when
    /// their owner registered them in several.
    pub fn address_of(
        &self,
        scope: &ContextScope,
        host_address: u64,
        bytes: usize,
    ) -> Result<Option<u64>> {
        let last = bytes.saturating_sub(1) as u64;
        self.call(scope, "looking up a pointer", |driver| {
            Ok(driver.device_address(host_address).filter(|&start| {
                start == host_address
                    || driver.device_address(host_address + last) == Some(start + last)
            }))
        })
    }

    /// The same for memory that gpuferry pinned itself, and so asked to have mapped.
    pub fn address_of_ours(&self, scope: &ContextScope, host_address: u64) -> Result<u64> {
        self.address_of(scope, host_address, 1)?.ok_or_else(|| {
            Error::unavailable(format!(
                "GPU {} has no address for pinned memory; run `gpuferry doctor`",
                self.gpu
            ))
        })
    }
}
