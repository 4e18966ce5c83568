//! Which GPU and which cores each worker on a host gets.
//!
//! Nothing here initialises CUDA in the calling process, so it may still fork or set
//! `CUDA_VISIBLE_DEVICES`. Workers do not talk to each other: each works out the same plan from
//! the same [`Host`] and [`Policy`], and takes the part for its [`Rank`].
//!
//! ```no_run
//! use gpuferry::placement::Placement;
//!
//! let me = Placement::from_env()?;
//! me.cores().bind_this_thread()?;
//! println!("GPU {:?}, cores {}", me.cuda_ordinal(), me.cores());
//! # Ok::<(), gpuferry::placement::PlacementError>(())
//! ```
//!
//! Where workers come and go, or differ in size, use a [`Budget`].

mod assign;
mod budget;
mod cores;
mod error;
mod handover;
mod host;
mod launcher;
mod mask;
mod numa;
mod policy;
mod rank;
mod share;
mod split;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use budget::{Budget, Grant};
pub use cores::Cores;
pub use error::PlacementError;
pub use handover::Visibility;
pub use host::Host;
pub use policy::Policy;
pub use rank::Rank;
pub use share::Share;

use crate::GpuUuid;
use host::Device;

type Result<T> = std::result::Result<T, PlacementError>;

/// One worker's GPU and cores.
#[derive(Clone, Debug)]
pub struct Placement {
    rank: Rank,
    gpu: Option<Device>,
    gpu_share: Option<Share>,
    cores: Cores,
    /// Every GPU that the worker sees, by ordinal.
    visible: Arc<[GpuUuid]>,
    notes: Vec<String>,
}

impl Placement {
    /// This process's placement on the real machine, with a GPU to itself. Under `gpuferry run`
    /// it is the placement that the command chose.
    ///
    /// # Errors
    /// As [`Rank::from_env`], [`Host::discover`] and [`Placement::new`].
    pub fn from_env() -> Result<Self> {
        let rank = Rank::from_env()?;
        Self::new(&Host::discover()?, &rank, &Policy::default())
    }

    /// The placement of one worker.
    ///
    /// A worker that was shown one GPU of a host that has enough for all takes that GPU, whatever
    /// its rank. If the number of workers is unknown, it is taken to be as many as the GPUs hold.
    ///
    /// # Errors
    /// As [`Placement::all`], and [`PlacementError::NoGpu`] if a GPU that a parent chose for this
    /// worker has since been hidden.
    pub fn new(host: &Host, rank: &Rank, policy: &Policy) -> Result<Self> {
        assign::one(host, rank, policy)
    }

    /// The placements of so many workers, by rank. Each GPU is filled before the next is used.
    ///
    /// # Errors
    /// [`PlacementError::DoesNotFit`] if the GPUs or the cores are too few,
    /// [`PlacementError::NoGpu`] if a GPU is needed and none is visible, and
    /// [`PlacementError::Invalid`] unless there are 1 to 65,536 workers, no fewer than the
    /// CPU-only ones, with at most one GPU each.
    pub fn all(host: &Host, workers: usize, policy: &Policy) -> Result<Vec<Self>> {
        assign::all(host, workers, policy)
    }

    /// Which worker this is.
    pub fn rank(&self) -> &Rank {
        &self.rank
    }

    /// Its GPU's number in this process, or `None` for a CPU-only worker.
    pub fn cuda_ordinal(&self) -> Option<usize> {
        Some(self.gpu.as_ref()?.ordinal)
    }

    /// Its GPU's name in every process, or `None` for a CPU-only worker.
    pub fn uuid(&self) -> Option<GpuUuid> {
        Some(self.gpu.as_ref()?.uuid)
    }

    /// Its GPU's NUMA node, if the system says.
    pub fn numa_node(&self) -> Option<u32> {
        self.gpu.as_ref()?.numa_node
    }

    /// The bytes of GPU memory that its share allows, or `None` if it was given no share.
    pub fn memory_limit(&self) -> Option<usize> {
        Some(self.gpu_share?.of_bytes(self.gpu.as_ref()?.memory_bytes))
    }

    /// Its cores. Nothing is bound to them until [`Cores::bind_this_thread`] is called.
    pub fn cores(&self) -> &Cores {
        &self.cores
    }

    /// What was dropped, guessed or made do with on the way, a sentence each.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }
}
