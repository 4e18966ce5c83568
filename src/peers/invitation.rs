//! What a ticket holds: a secret, and where members on other hosts can reach its maker.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::network::{self, Addresses};
use super::rendezvous::{Secret, keyed_hash};
use crate::driver::Driver;
use crate::engine::Engine;
use crate::error::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Invitation {
    pub(super) secret: Secret,
    /// There are none in a ticket that serves one host only.
    pub maker: Addresses,
}

impl Invitation {
    pub fn for_one_host() -> Result<Self> {
        let mut invitation = Self::zeroed();
        let random = rustix::rand::getrandom(
            bytemuck::bytes_of_mut(&mut invitation.secret),
            rustix::rand::GetRandomFlags::empty(),
        );
        random.map_err(Error::of_system("making a ticket"))?;
        Ok(invitation)
    }

    pub fn new(engine: &Engine) -> Result<Self> {
        Ok(Self::for_one_host()?.for_any_host(engine))
    }

    /// Makes this process its maker. A group on one host can do without NCCL, and without a network.
    pub fn for_any_host(self, engine: &Engine) -> Self {
        match network::check_nccl(engine) {
            Ok(()) => return self.served_by(&engine.runtime().driver),
            Err(error) => tracing::info!(%error, "the ticket is for one host only"),
        }
        self
    }

    /// The same whether or not there is NCCL.
    pub fn served_by(mut self, driver: &Arc<dyn Driver>) -> Self {
        match network::serve(driver, self.secret) {
            Ok(addresses) => self.maker = addresses,
            Err(error) => tracing::info!(%error, "the ticket is for one host only"),
        }
        self
    }

    /// For ranks that have met on one host with this one. The first to meet again must not find the others' old sockets.
    pub fn after_a_meeting(&self) -> Self {
        Self {
            secret: [0, 1].map(|half| keyed_hash(self.secret, "after a meeting", &[half])),
            maker: Addresses::zeroed(),
        }
    }

    /// For the group that a `leader` forms in one split of this one's. Every member can work its secret
    /// out, so that never crosses the network.
    pub fn for_split(&self, split: u64, leader: usize, maker: Addresses) -> Self {
        let half = |half| keyed_hash(self.secret, "split", &[split, leader as u64, half]);
        Self {
            secret: [0, 1].map(half),
            maker,
        }
    }
}
