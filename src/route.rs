//! The words in which callers describe a copy: its places, its route and its priority.

use std::fmt;

/// A way of moving bytes. It prints and parses in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Route {
    /// Within one GPU, or between it and host memory.
    Local,
    /// A peer copy, over NVLink or PCIe.
    Direct,
    /// The driver's own copy through the host, where there is no peer access.
    Driver,
    /// gpuferry's pipeline through a ring of pinned host memory.
    Staged,
    /// An NCCL send and receive.
    Nccl,
    /// The same pipeline as `Staged`, with its ring on a third GPU.
    Relay,
    /// Several paths at once, each with a share in proportion to its speed.
    Multipath,
}

impl Route {
    /// Every route. Among equally fast ones, the earlier is preferred.
    pub const ALL: &[Route] = &[
        Self::Local,
        Self::Direct,
        Self::Driver,
        Self::Staged,
        Self::Nccl,
        Self::Relay,
        Self::Multipath,
    ];

    /// Its name.
    ///
    /// ```
    /// assert_eq!(gpuferry::Route::Staged.name(), "staged");
    /// ```
    pub fn name(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Direct => "direct",
            Self::Driver => "driver",
            Self::Staged => "staged",
            Self::Nccl => "nccl",
            Self::Relay => "relay",
            Self::Multipath => "multipath",
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A route that was turned down.
///
/// ```
/// # use gpuferry::{*, sim::*};
/// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dual-socket-8x3090")?))?;
/// let plan = ferry.plan(7, 0, 256 << 20)?;
/// let direct = plan.rejected().iter().find(|other| other.route() == Route::Direct).unwrap();
/// assert!(direct.reason().contains("no peer access") && !direct.is_retryable());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rejection {
    pub(crate) route: Route,
    pub(crate) reason: String,
    pub(crate) retryable: bool,
}

impl Rejection {
    /// The route.
    pub fn route(&self) -> Route {
        self.route
    }

    /// Why it was not taken.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// Whether a timeout or a shortage left it unproven, so that it will be probed again.
    pub fn is_retryable(&self) -> bool {
        self.retryable
    }
}

/// Which copies give way to which, for [`Ferry::with_priority`](crate::Ferry::with_priority).
///
/// By default a copy of up to 1 MiB is urgent, and a larger one is bulk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// It has streams of its own, and overtakes bulk copies. It never gives way.
    Urgent,
    /// It lets urgent copies pass at least once a millisecond, which costs it about 1% of its speed.
    Bulk,
}

impl Priority {
    pub(crate) const LARGEST_URGENT: usize = 1 << 20;

    pub(crate) fn for_size(bytes: usize) -> Self {
        if bytes <= Self::LARGEST_URGENT {
            Self::Urgent
        } else {
            Self::Bulk
        }
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Urgent => "urgent",
            Self::Bulk => "bulk",
        })
    }
}

/// Where one end of a copy is, for planning without buffers. An ordinal converts into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Place {
    /// The GPU with this CUDA ordinal.
    Gpu(usize),
    /// Pinned host memory, on the NUMA node of the GPU at the other end.
    Pinned,
    /// Ordinary host memory.
    Pageable,
}

impl Place {
    pub(crate) fn gpu(self) -> Option<usize> {
        if let Self::Gpu(ordinal) = self {
            Some(ordinal)
        } else {
            None
        }
    }
}

impl From<usize> for Place {
    fn from(ordinal: usize) -> Self {
        Self::Gpu(ordinal)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gpu(ordinal) => write!(f, "GPU {ordinal}"),
            Self::Pinned => f.write_str("pinned host memory"),
            Self::Pageable => f.write_str("ordinary host memory"),
        }
    }
}

/// How messages go from one member of a [`Group`](crate::Group) to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Through pinned host memory that both processes map. Its route is [`Route::Staged`].
    SharedMemory,
    /// Through device memory of the sender's that the receiver maps. Its route is [`Route::Direct`].
    Ipc,
    /// By NCCL's send and receive.
    Nccl,
}

impl Transport {
    /// `shared-memory`, `ipc` or `nccl`.
    ///
    /// ```
    /// assert_eq!(gpuferry::Transport::SharedMemory.name(), "shared-memory");
    /// ```
    pub fn name(self) -> &'static str {
        match self {
            Self::SharedMemory => "shared-memory",
            Self::Ipc => "ipc",
            Self::Nccl => "nccl",
        }
    }

    /// The route that its receipts report.
    ///
    /// ```
    /// assert_eq!(gpuferry::Transport::Ipc.route(), gpuferry::Route::Direct);
    /// ```
    pub fn route(self) -> Route {
        match self {
            Self::SharedMemory => Route::Staged,
            Self::Ipc => Route::Direct,
            Self::Nccl => Route::Nccl,
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What can run a rank's part of a collective or a message, besides the host. Each is probed before it is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Runner {
    /// One kernel on each GPU moves the bytes, and waits for the other GPUs' kernels.
    Kernels,
    /// The same, with copy engines to carry a large call's bytes over PCIe. It needs [`Runner::Kernels`].
    CopyEngines,
}

impl Runner {
    /// Every runner.
    pub const ALL: &[Runner] = &[Self::Kernels, Self::CopyEngines];

    /// `kernels` or `copy-engines`, as `GPUFERRY_DISABLE` spells it.
    ///
    /// ```
    /// assert_eq!(gpuferry::Runner::CopyEngines.name(), "copy-engines");
    /// ```
    pub fn name(self) -> &'static str {
        match self {
            Self::Kernels => "kernels",
            Self::CopyEngines => "copy-engines",
        }
    }
}

impl fmt::Display for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
