//! What each worker asks for.

use super::share::Share;

/// What each worker asks for. By default, a GPU to itself and an even part of the cores near it.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub(super) gpu_share: Option<Share>,
    pub(super) cpu_share: Option<Share>,
    pub(super) cpu_workers: usize,
}

impl Policy {
    /// Lets workers share a GPU, each taking this much of it: at most 1.
    ///
    /// ```
    /// # use gpuferry::placement::*;
    /// # use gpuferry::sim::{Machine, Simulator};
    /// # let host = Host::simulated(&Simulator::new(&Machine::preset("4xa100-mesh")?))?;
    /// let policy = Policy::default().gpu_share("1/3".parse()?);
    /// assert_eq!(Placement::all(&host, 12, &policy)?[5].cuda_ordinal(), Some(1));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn gpu_share(self, share: Share) -> Self {
        Self {
            gpu_share: Some(share),
            ..self
        }
    }

    /// Gives each worker this many cores, and refuses workers that would need more than there are.
    ///
    /// ```
    /// # use gpuferry::placement::*;
    /// # use gpuferry::sim::{Machine, Simulator};
    /// # let host = Host::simulated(&Simulator::new(&Machine::preset("4xa100-mesh")?))?;
    /// let policy = Policy::default().cpu_share(Share::new(4.0)?);
    /// assert_eq!(Placement::all(&host, 2, &policy)?[1].cores().len(), 4);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn cpu_share(self, share: Share) -> Self {
        Self {
            cpu_share: Some(share),
            ..self
        }
    }

    /// Gives no GPU to the last `count` of the host's workers.
    ///
    /// ```
    /// # use gpuferry::placement::*;
    /// # use gpuferry::sim::{Machine, Simulator};
    /// # let host = Host::simulated(&Simulator::new(&Machine::preset("4xa100-mesh")?))?;
    /// let policy = Policy::default().cpu_workers(1);
    /// assert_eq!(Placement::all(&host, 5, &policy)?[4].cuda_ordinal(), None);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn cpu_workers(self, count: usize) -> Self {
        Self {
            cpu_workers: count,
            ..self
        }
    }
}
