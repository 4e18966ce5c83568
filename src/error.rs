//! What can go wrong.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use crate::driver::codes::nccl_explanation;
use crate::driver::{Code, NcclFailure};
use crate::excerpt::excerpt;
use crate::route::{Place, Rejection, Route, Runner};

/// The result of a call into gpuferry.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The message names the GPU, the operation and the remedy, and printing it
/// never calls the driver. Every size in it is in bytes, unless it says elements.
///
/// A program should decide by [`Error::gpu`], [`Error::route`], [`Error::is_retryable`] and the
/// variant. The wording of a message may change.
///
/// ```
/// # use gpuferry::{*, sim::*};
/// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dual-socket-8x3090")?))?;
/// let too_large = ferry.alloc::<u8>(1, 1 << 40).unwrap_err();
/// assert_eq!((too_large.gpu(), too_large.is_retryable()), (Some(1), true));
///
/// let no_peers = ferry.with_route(Route::Direct).plan(7, 0, 4096).unwrap_err();
/// assert_eq!((no_peers.route(), no_peers.is_retryable()), (Some(Route::Direct), false));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// CUDA is not installed, is too old, or would not start.
    #[error("cannot use CUDA: {reason}")]
    #[non_exhaustive]
    NoDriver { reason: String },

    /// A CUDA call failed. `code` is its `CUresult`.
    #[error("{}{operation} failed with CUDA error {code}: {}", on(*gpu), Code(*code).explanation())]
    #[non_exhaustive]
    Cuda {
        gpu: Option<usize>,
        operation: &'static str,
        code: i32,
        route: Option<Route>,
    },

    /// An NCCL call failed. `code` is its `ncclResult_t`.
    #[error("{}{operation} failed with NCCL error {code}: {}{}", on(*gpu), nccl_explanation(*code), as_nccl_said(detail))]
    #[non_exhaustive]
    Nccl {
        gpu: Option<usize>,
        operation: &'static str,
        code: i32,
        detail: String,
        route: Option<Route>,
    },

    /// A GPU has too little memory left, or its cap would be passed.
    #[error("GPU {gpu}: no room for {bytes} more bytes{}; free some buffers, or ask for less", under(*cap))]
    #[non_exhaustive]
    OutOfMemory {
        gpu: usize,
        bytes: usize,
        cap: Option<usize>,
    },

    /// No more host memory can be pinned.
    #[error(
        "cannot pin {bytes} more bytes of host memory; free pinned buffers, or raise the system's limit (WSL 2 has a low one)"
    )]
    #[non_exhaustive]
    OutOfPinnedMemory { bytes: usize },

    /// No visible GPU, or more than one, goes by this name.
    #[error(
        "{name:?} does not name one of the {count} visible GPUs; ordinals count from 0, any other name must fit just one GPU, and CUDA_VISIBLE_DEVICES may be hiding some"
    )]
    #[non_exhaustive]
    UnknownGpu { name: String, count: usize },

    /// The two ends differ in length. Nothing was copied.
    #[error(
        "the source has {src_bytes} bytes and the destination {dst_bytes} bytes; take a view so that they match"
    )]
    #[non_exhaustive]
    LengthMismatch { src_bytes: usize, dst_bytes: usize },

    /// A view, a block or a strided map lies outside its buffer.
    #[error(
        "elements {start}..{end} are out of range for a buffer of {len} elements; stay within it"
    )]
    #[non_exhaustive]
    OutOfRange {
        start: usize,
        end: usize,
        len: usize,
    },

    /// The same bytes would be both read and written, or written twice.
    #[error("{what} overlap; copy to memory that nothing else in this call touches")]
    #[non_exhaustive]
    Overlap { what: String },

    /// A buffer or a stream belongs to another [`Ferry`](crate::Ferry), or to a context that this
    /// one cannot use.
    #[error(
        "{what} does not belong to this Ferry; use one Ferry and its clones, and with cudarc real GPUs and their primary contexts"
    )]
    #[non_exhaustive]
    WrongInstance { what: &'static str },

    /// A stream is being captured into a graph, and this call cannot be part of that. The capture
    /// is unharmed.
    #[error("GPU {gpu}: a stream is being captured into a graph, and {reason}")]
    #[non_exhaustive]
    Capturing { gpu: usize, reason: String },

    /// The forced route, or every route, is impossible or has failed its probe. `src`, `dst` and
    /// `reasons` are for people, and `places` (the source, then each destination) and `rejected`
    /// say the same to a program. `route` is the forced one.
    #[error("no route from {src} to {dst}: {reasons}")]
    #[non_exhaustive]
    NoRoute {
        src: String,
        dst: String,
        reasons: String,
        retryable: bool,
        places: Arc<[Place]>,
        rejected: Arc<[Rejection]>,
        route: Option<Route>,
    },

    /// A deadline passed. The work may still run, so its memory is kept from reuse until it has.
    /// In a group, `rank` is the member that was late, if that is known.
    #[error("{}{operation} did not finish within {after:?}; {}", on(*gpu), after_timeout(*rank))]
    #[non_exhaustive]
    Timeout {
        gpu: Option<usize>,
        operation: &'static str,
        after: Duration,
        route: Option<Route>,
        rank: Option<usize>,
        retryable: bool,
    },

    /// A call failed after it had begun to write some bytes. Reading them gives this error until
    /// they are overwritten.
    #[error(
        "a call that failed may have left these bytes half written, so overwrite them before they are read. It failed because: {cause}"
    )]
    #[non_exhaustive]
    HalfWritten { cause: Arc<Error> },

    /// Earlier work failed after its call had returned, and no receipt has told anybody. This error
    /// comes once. The call that gives it has moved nothing, unless it is a download of cudarc's memory
    /// during which the failure came to light.
    #[error(
        "earlier work has failed, and nothing was waiting for it, so what it wrote may be wrong: {cause}"
    )]
    #[non_exhaustive]
    Unreported { cause: Arc<Error> },

    /// A copy reported success, and its bytes were wrong. Those before `offset` are right; a checksum cannot tell which are, and gives zero.
    #[error(
        "the copy from {src} to {dst} delivered wrong bytes{}; run `gpuferry doctor`",
        if *offset > 0 { format!(", first at byte {offset}") } else { String::new() }
    )]
    #[non_exhaustive]
    Corrupted {
        src: String,
        dst: String,
        offset: usize,
        gpu: Option<usize>,
        route: Option<Route>,
    },

    /// The copy of this receipt was [cancelled](crate::Transfer::cancel).
    #[error("the copy was cancelled after {done} of {total} bytes")]
    #[non_exhaustive]
    Cancelled { done: usize, total: usize },

    /// A reader or a writer failed, or a reader ended early, after `done` of `total` bytes.
    #[error("reading or writing stopped after {done} of {total} bytes: {cause}")]
    #[non_exhaustive]
    Io {
        done: usize,
        total: usize,
        #[source]
        cause: Arc<std::io::Error>,
    },

    /// A [`Group`](crate::Group) has been aborted, by this error or an earlier one.
    #[error("the group has ended, so form a new one: {cause}")]
    #[non_exhaustive]
    GroupEnded { cause: Arc<Error> },

    /// A member of a [`Group`](crate::Group) has died, has left while it was needed, or has broken
    /// the protocol. It comes as the cause of [`Error::GroupEnded`].
    #[error("rank {rank} {what}")]
    #[non_exhaustive]
    MemberLost { rank: usize, what: &'static str },

    /// A wait for a message was [cancelled](crate::Canceller).
    #[error("the wait for a message from rank {rank} was cancelled")]
    #[non_exhaustive]
    WaitCancelled { rank: usize },

    /// A call was [cancelled](crate::Canceller::during) while it blocked.
    #[error("the call was cancelled")]
    #[non_exhaustive]
    CallCancelled {},

    /// A tuning profile is damaged, or was measured on another machine.
    #[error("this profile cannot be used: {reason}; make a new one with `gpuferry tune`")]
    #[non_exhaustive]
    BadProfile { reason: String },

    /// An argument or a setting makes no sense.
    #[error("{reason}")]
    #[non_exhaustive]
    Invalid { reason: String },

    /// This machine, or this build, lacks something that the call needs.
    #[error("{reason}")]
    #[non_exhaustive]
    Unavailable { reason: String },
}

impl Error {
    /// Whether the same call may succeed later in this process: after memory is freed, a capture
    /// ends, or slow work finishes. After any other error, trying again unchanged cannot help.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::OutOfMemory { .. } | Self::OutOfPinnedMemory { .. } | Self::Capturing { .. } => {
                true
            }
            Self::NoRoute { retryable, .. } | Self::Timeout { retryable, .. } => *retryable,
            Self::Cuda { code, .. } => matches!(code, 2 | 46 | 802),
            _ => false,
        }
    }

    /// Whether CUDA is unusable until the process restarts.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let machine = Simulator::new(&Machine::preset("2x3090-nvlink")?);
    /// # use gpuferry::sim::{Call, Fault};
    /// let ferry = Ferry::simulated(&machine)?;
    /// machine.inject(Fault::poison(Call::MemAlloc, 700));
    /// assert!(ferry.alloc::<u8>(0, 1).unwrap_err().is_fatal());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn is_fatal(&self) -> bool {
        match self {
            Self::Cuda { code, .. } => Code(*code).is_sticky(),
            _ => self.wrapped().is_some_and(Self::is_fatal),
        }
    }

    /// The ordinal of the GPU on which it happened. For a copy with no route or with wrong bytes,
    /// that is the destination's, or the source's if the destination is the host.
    pub fn gpu(&self) -> Option<usize> {
        match self {
            Self::Cuda { gpu, .. }
            | Self::Nccl { gpu, .. }
            | Self::Timeout { gpu, .. }
            | Self::Corrupted { gpu, .. } => *gpu,
            Self::OutOfMemory { gpu, .. } | Self::Capturing { gpu, .. } => Some(*gpu),
            Self::NoRoute { places, .. } => places[1..]
                .iter()
                .chain(&places[..1])
                .find_map(|place| place.gpu()),
            _ => self.wrapped()?.gpu(),
        }
    }

    /// The route of the copy that failed, or the forced route that could not be taken.
    pub fn route(&self) -> Option<Route> {
        match self {
            Self::Cuda { route, .. }
            | Self::Nccl { route, .. }
            | Self::Timeout { route, .. }
            | Self::Corrupted { route, .. }
            | Self::NoRoute { route, .. } => *route,
            _ => self.wrapped()?.route(),
        }
    }

    /// The member of a group that was lost, that was late, or that was being waited for.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let (other, ticket) = (ferry.clone(), ferry.ticket()?);
    /// # let same_ticket = ticket.clone();
    /// # let rank_1 = std::thread::spawn(move || other.join_group(&same_ticket, 1, 2, 1).map(drop));
    /// # let mut group = ferry.join_group(&ticket, 0, 2, 0)?;
    /// // Rank 1 has dropped its group.
    /// assert_eq!(group.recv_new::<u8>(1).unwrap_err().rank(), Some(1));
    /// # rank_1.join().unwrap()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn rank(&self) -> Option<usize> {
        match self {
            Self::MemberLost { rank, .. } | Self::WaitCancelled { rank } => Some(*rank),
            Self::Timeout { rank, .. } => *rank,
            _ => self.wrapped()?.rank(),
        }
    }

    /// The failure that this error is a consequence of.
    fn wrapped(&self) -> Option<&Self> {
        match self {
            Self::GroupEnded { cause }
            | Self::HalfWritten { cause }
            | Self::Unreported { cause } => Some(cause),
            _ => None,
        }
    }

    /// For checksums that differ.
    pub(crate) fn corrupted(src: impl ToString, dst: impl ToString, gpu: Option<usize>) -> Self {
        Self::Corrupted {
            src: src.to_string(),
            dst: dst.to_string(),
            offset: 0,
            gpu,
            route: None,
        }
    }

    /// The failure that it goes back to.
    pub(crate) fn origin(&self) -> &Self {
        self.wrapped().map_or(self, Self::origin)
    }

    /// Whether both go back to one failure.
    pub(crate) fn has_same_origin(&self, other: &Self) -> bool {
        self.origin().to_string() == other.origin().to_string()
    }

    /// Notes which member of a group a timeout was waiting for.
    pub(crate) fn blaming(mut self, late: Option<usize>) -> Self {
        if let Self::Timeout { rank, .. } = &mut self {
            *rank = rank.or(late);
        }
        self
    }

    /// For work in place, which would take its own result for its input if it were made again.
    pub(crate) fn not_retryable(mut self) -> Self {
        if let Self::Timeout { retryable, .. } = &mut self {
            *retryable = false;
        }
        self
    }

    pub(crate) fn half_written(cause: Self) -> Self {
        match cause {
            Self::HalfWritten { .. } => cause,
            _ => Self::HalfWritten {
                cause: Arc::new(cause),
            },
        }
    }

    /// Notes the route of the copy that met this error, unless one is noted already.
    pub(crate) fn on_route(mut self, taken: Option<Route>) -> Self {
        if let Self::Cuda { route, .. }
        | Self::Nccl { route, .. }
        | Self::Timeout { route, .. }
        | Self::Corrupted { route, .. } = &mut self
        {
            *route = route.or(taken);
        }
        self
    }

    pub(crate) fn is_out_of_memory(&self) -> bool {
        matches!(
            self,
            Self::OutOfMemory { .. } | Self::OutOfPinnedMemory { .. }
        )
    }

    /// Whether it is a failure of CUDA's with this code.
    pub(crate) fn has_code(&self, wanted: Code) -> bool {
        matches!(self, Self::Cuda { code, .. } if Code(*code) == wanted)
    }

    pub(crate) fn timeout(gpu: Option<usize>, operation: &'static str, after: Duration) -> Self {
        Self::Timeout {
            gpu,
            operation,
            after,
            route: None,
            rank: None,
            retryable: true,
        }
    }

    pub(crate) fn capturing(gpu: usize, reason: impl Into<String>) -> Self {
        Self::Capturing {
            gpu,
            reason: reason.into(),
        }
    }

    pub(crate) fn no_driver(reason: String) -> Self {
        Self::NoDriver { reason }
    }

    pub(crate) fn invalid(reason: impl Into<String>) -> Self {
        Self::Invalid {
            reason: reason.into(),
        }
    }

    pub(crate) fn unavailable(reason: impl ToString) -> Self {
        Self::Unavailable {
            reason: reason.to_string(),
        }
    }

    pub(crate) fn of_system<E: Into<std::io::Error>>(
        operation: &'static str,
    ) -> impl FnOnce(E) -> Self {
        move |cause| Self::Unavailable {
            reason: format!(
                "{operation} failed ({}); check this process's limits on files and memory",
                cause.into()
            ),
        }
    }

    pub(crate) fn cuda(gpu: Option<usize>, operation: &'static str) -> impl FnOnce(Code) -> Self {
        move |Code(code)| Self::Cuda {
            gpu,
            operation,
            code,
            route: None,
        }
    }

    pub(crate) fn nccl(
        gpu: Option<usize>,
        operation: &'static str,
    ) -> impl FnOnce(NcclFailure) -> Self {
        move |NcclFailure { code, detail }| Self::Nccl {
            gpu,
            operation,
            code,
            detail,
            route: Some(Route::Nccl),
        }
    }
}

impl FromStr for Route {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        for &route in Self::ALL {
            if route.name().eq_ignore_ascii_case(name.trim()) {
                return Ok(route);
            }
        }
        let names: Vec<_> = Self::ALL.iter().map(|route| route.name()).collect();
        Err(Error::invalid(format!(
            "{:?} is not a route; the routes are {}",
            excerpt(name),
            names.join(", ")
        )))
    }
}

impl FromStr for Runner {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let is_named = |runner: &Self| name.trim().eq_ignore_ascii_case(runner.name());
        Self::ALL.iter().copied().find(is_named).ok_or_else(|| {
            Error::invalid(format!(
                "{:?} is not a runner; give kernels or copy-engines",
                excerpt(name)
            ))
        })
    }
}

fn on(gpu: Option<usize>) -> String {
    gpu.map_or(String::new(), |gpu| format!("GPU {gpu}: "))
}

fn after_timeout(late_rank: Option<usize>) -> String {
    match late_rank {
        Some(rank) => format!(
            "rank {rank} is late, so see what that process is doing, or set a longer timeout"
        ),
        None => "wait again if earlier work is just slow, or run `gpuferry doctor`".into(),
    }
}

fn under(cap: Option<usize>) -> String {
    cap.map_or(String::new(), |cap| {
        format!(" under its cap of {cap} bytes")
    })
}

fn as_nccl_said(detail: &str) -> String {
    match detail {
        "" => String::new(),
        _ => format!(" (NCCL said: {detail})"),
    }
}
