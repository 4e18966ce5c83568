//! Registered host memory that each GPU sees at an address of its own, as under WSL 2.
//!
//! Reported in sgl-project/sglang#40232: the plain copy translates a host address, and kernels and
//! the batch call fault on one. Assumed: the 2D copy faults too, and no two GPUs agree on the address.

use super::codes::{ILLEGAL_ADDRESS, OUT_OF_MEMORY, Status};
use super::effects::Hardware;
use super::memory::HOST_PAGE;
use super::resources::Alias;
use super::state::State;
use crate::Part;
use crate::model::memory::Segment;

impl Hardware {
    /// The memory that a GPU finds at an address, unless that is another's address for registered memory.
    pub fn resolve(&self, gpu: usize, address: u64) -> Option<u64> {
        for alias in &self.aliases {
            let offset = address.wrapping_sub(alias.device);
            let is_within = offset < alias.host.end - alias.host.start;
            if is_within || alias.host.contains(&address) {
                return (is_within && alias.gpu == gpu).then(|| alias.host.start + offset);
            }
        }
        Some(address)
    }
}

impl State {
    /// Gives memory that has just been registered its device addresses, on a system that has them.
    pub(super) fn add_aliases(&mut self, address: u64, bytes: u64) -> Status {
        if !self.faults.is_missing(Part::HostPointers) {
            return Ok(());
        }
        let in_page = address % HOST_PAGE as u64;
        for gpu in 0..self.visible.len() {
            let reserved = self.hardware.memory.reserve(in_page + bytes, 1);
            self.hardware.aliases.push(Alias {
                gpu,
                host: address..address + bytes,
                device: reserved.ok_or(OUT_OF_MEMORY)? + in_page,
            });
        }
        Ok(())
    }

    pub(super) fn remove_aliases(&mut self, address: u64) {
        self.hardware
            .aliases
            .retain(|alias| alias.host.start != address);
    }

    /// Where `gpu` sees the pinned memory at this host address.
    pub(super) fn alias_of(&self, gpu: usize, address: u64) -> u64 {
        let mut own = self
            .hardware
            .aliases
            .iter()
            .filter(|alias| alias.gpu == gpu);
        own.find(|alias| alias.host.contains(&address))
            .map_or(address, |alias| alias.device + (address - alias.host.start))
    }

    /// The memory that a stream's GPU finds at an address which the driver does not translate.
    pub(super) fn resolve(&mut self, stream: usize, address: u64) -> Status<u64> {
        let Some(resolved) = self.hardware.resolve(self.streams[stream].gpu, address) else {
            self.hardware.poison = Some(ILLEGAL_ADDRESS);
            return self.misuse(
                ILLEGAL_ADDRESS,
                "a GPU was given registered memory at another address than its own for it",
            );
        };
        Ok(resolved)
    }

    pub(super) fn resolve_all(&mut self, stream: usize, segments: &mut [Segment]) -> Status {
        for segment in segments {
            segment.src = self.resolve(stream, segment.src)?;
            segment.dst = self.resolve(stream, segment.dst)?;
        }
        Ok(())
    }
}
