//! Memory that is lent for one call by its addresses alone, and is ordered only through a stream.

use std::ops::Range;

use super::interop::fenced_through;
use super::region::{Borrower, Region};
use crate::driver::Driver;
use crate::error::{Error, Result};
use crate::plan::request::{End, Memory};

impl<'a> Borrower<'a> {
    /// No bytes yet, on a `CUstream` of `gpu`. [`Region::at`] gives it some.
    pub(crate) fn raw_stream(&self, gpu: usize, stream: u64) -> Result<Region<'a>> {
        let (device, stream) = (self.runtime.device(gpu)?, fenced_through(stream));
        self.check_stream(device, stream)?;
        Ok(Region {
            end: End::Gpu(gpu, Memory::Other),
            owners_stream: Some((device, stream)),
            ..Region::pageable(0)
        })
    }

    /// Refuses addresses on which a kernel of `gpu` would fault, as far as the driver can tell.
    pub(crate) fn check_raw(&self, gpu: usize, addresses: &Range<u64>) -> Result<()> {
        let Range { start, end } = *addresses;
        let is_reachable = |driver: &dyn Driver| match driver.pointer_facts(start)? {
            // Memory that was mapped by hand may span several of the driver's ranges.
            Some(facts) => Ok((facts.ordinal == gpu || facts.is_managed)
                && (facts.end.is_none_or(|last| end <= last)
                    || !(facts.plain || facts.pool.is_some()))),
            None => Ok(driver.is_pinned(start)?
                && driver.is_pinned(end - 1)?
                && driver.device_address(start) == Some(start)),
        };
        // What a graph allocates has no memory behind it until the graph runs.
        let may_be_a_graphs = start != 0 && self.has_met_a_capture();
        let device = self.runtime.device(gpu)?;
        if addresses.is_empty()
            || may_be_a_graphs
            || device.call(&self.scope, "looking up a pointer", is_reachable)?
        {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{} bytes at {start:#x} are neither in one allocation of GPU {gpu} nor pinned; check the pointer, the count and the device",
            end - start
        )))
    }
}

impl Region<'_> {
    /// Other memory on the same GPU and stream.
    pub(crate) fn at(&self, addresses: &Range<u64>) -> Self {
        Self {
            address: addresses.start,
            bytes: addresses.end.saturating_sub(addresses.start) as usize,
            ..self.part(0..0)
        }
    }
}
