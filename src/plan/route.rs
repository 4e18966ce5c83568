//! The routes, by name.

use std::fmt;
use std::str::FromStr;

use crate::error::Error;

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

impl FromStr for Route {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL
            .iter()
            .copied()
            .find(|route| route.name().eq_ignore_ascii_case(name.trim()))
            .ok_or_else(|| {
                let names: Vec<_> = Self::ALL.iter().map(|route| route.name()).collect();
                Error::invalid(format!(
                    "{name:?} is not a route; the routes are {}",
                    names.join(", ")
                ))
            })
    }
}
