//! What the members of a group must all have.

use std::fmt;
use std::sync::Arc;

use crate::api::Ferry;
use crate::driver::cuda::Cuda;
use crate::error::{Error, Result};
use crate::peers::Invitation;

/// The last byte is the version of what ranks say to each other.
const MAGIC: &[u8; 8] = b"gpuferr3";

/// What the members of a [`Group`](crate::Group) must all have. One process makes it with
/// [`Ferry::ticket`], and passes its bytes to the others by any means: MPI, a torch store, a file.
///
/// It serves one group, and is a secret: whoever has it can join. If members are on several hosts,
/// the process that made it must stay alive until the group has formed.
#[derive(Clone, PartialEq, Eq)]
pub struct Ticket(pub(crate) Invitation);

impl Ticket {
    /// How long [`Ticket::to_bytes`] is. A ticket fits in an id of NCCL's, which has 128 bytes.
    pub const BYTES: usize = MAGIC.len() + size_of::<Invitation>();

    /// As [`Ferry::ticket`] for real GPUs, but it does not start CUDA, so the process may still fork its ranks.
    /// It listens for members on other hosts even without NCCL, in order to tell them that they cannot join.
    ///
    /// ```no_run
    /// let bytes = gpuferry::Ticket::new()?.to_bytes();
    /// assert_eq!(bytes.len(), gpuferry::Ticket::BYTES);
    /// # Ok::<(), gpuferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::NoDriver`] if there is no driver to load, and otherwise as [`Ferry::ticket`].
    pub fn new() -> Result<Self> {
        let driver = Cuda::without_starting().map_err(Error::no_driver)?;
        let invitation = Invitation::for_one_host()?;
        Ok(Self(invitation.served_by(&(Arc::new(driver) as _))))
    }

    /// Its bytes. All that one release makes are equally long.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let bytes = ferry.ticket()?.to_bytes();
    /// // Another process gets the bytes, by any means.
    /// let ticket = gpuferry::Ticket::from_bytes(&bytes)?;
    /// assert_eq!(ticket.to_bytes(), bytes);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn to_bytes(&self) -> Vec<u8> {
        [MAGIC, bytemuck::bytes_of(&self.0)].concat()
    }

    /// Reads what [`Ticket::to_bytes`] gave.
    ///
    /// # Errors
    /// [`Error::Invalid`] if that is not what these bytes are.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let invitation = bytes
            .strip_prefix(MAGIC)
            .map(bytemuck::try_pod_read_unaligned);
        match invitation {
            Some(Ok(invitation)) => Ok(Self(invitation)),
            _ => Err(Error::invalid(format!(
                "these {} bytes are not a ticket of this release; pass on all that `Ticket::to_bytes` gives, unchanged, and run one release of gpuferry in every member",
                bytes.len()
            ))),
        }
    }
}

const _: () = assert!(Ticket::BYTES <= 128);

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket").finish_non_exhaustive()
    }
}

impl Ferry {
    /// A ticket for a new group. Without NCCL, or without a network, it is for a group on one host.
    ///
    /// # Errors
    /// [`Error::Unavailable`] if the system gives no random bytes.
    pub fn ticket(&self) -> Result<Ticket> {
        Invitation::new(&self.engine).map(Ticket)
    }
}
