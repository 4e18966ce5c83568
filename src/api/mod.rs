//! The handle that callers hold, and what its calls return.

mod buffers;
mod builder;
mod copies;
mod group;
mod host;
mod receipt;
mod transfer;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use builder::Builder;
pub use group::{Group, Ticket};
pub use receipt::Receipt;
pub use transfer::{StartError, Transfer};

#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;
use crate::exec::{Choices, Engine};
use crate::memory::{AsStream, CallerStream, Lender, Stream};
use crate::plan::request::{End, Request};
use crate::plan::{Place, Plan, Route};
use crate::runtime::Watches;
use crate::topology::Topology;

/// Moves data between the GPUs of one machine.
///
/// It is `Send + Sync`, and clones are cheap and share everything: buffers, rings and what has
/// been learned about each route. The `with_*` methods give a clone that copies differently. GPUs
/// are named by CUDA ordinal, and one gets a context only when it is first used.
#[derive(Clone)]
pub struct Ferry {
    pub(crate) choices: Choices,
    pub(crate) engine: Arc<Engine>,
}

/// What a [`Ferry`] holds, and what setting up has cost it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stats {
    /// The ordinals of the GPUs on which it holds a context.
    pub contexts: Vec<usize>,
    /// The host memory pinned for its rings.
    pub pinned_bytes: usize,
    /// The time spent making contexts, rings and communicators.
    pub setup_time: Duration,
    /// The time spent on probes, apart from that.
    pub probe_time: Duration,
}

impl Ferry {
    /// Opens the real GPUs with the default settings. It never falls back to a simulator.
    ///
    /// # Errors
    /// [`Error::NoDriver`] if there is no usable driver or no visible GPU.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Opens a simulated machine with the default settings.
    ///
    /// # Errors
    /// As [`Ferry::new`], if the machine has been made to fail in that way.
    #[cfg(feature = "sim")]
    pub fn simulated(simulator: &crate::sim::Simulator) -> Result<Self> {
        Self::builder().simulator(simulator).build()
    }

    /// Starts from the default settings.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// The GPUs, and how they are wired.
    pub fn topology(&self) -> &Topology {
        &self.engine.topology
    }

    fn choosing(&self, change: impl FnOnce(&mut Choices)) -> Self {
        let mut ferry = self.clone();
        change(&mut ferry.choices);
        ferry
    }

    /// A handle whose copies all take `route`, or fail with [`Error::NoRoute`]. It never falls
    /// back. Uploads and downloads of ordinary memory have one route only, and ignore it.
    #[must_use]
    pub fn with_route(&self, route: Route) -> Self {
        self.choosing(|choices| choices.route = Some(route))
    }

    /// A handle whose copies may also pass through these GPUs, which takes some of their memory
    /// and bandwidth. It replaces any earlier list; by default only a copy's own ends are touched.
    ///
    /// # Errors
    /// [`Error::UnknownGpu`] if one is not visible.
    pub fn with_via(&self, gpus: impl IntoIterator<Item = usize>) -> Result<Self> {
        let gpus = gpus
            .into_iter()
            .map(|gpu| self.topology().gpu(gpu).map(|_| gpu))
            .collect::<Result<std::collections::BTreeSet<_>>>()?;
        Ok(self.choosing(|choices| choices.via = gpus.into_iter().collect()))
    }

    /// A handle whose copies are also ordered with `stream`: after the work that is on it when
    /// they are queued, and before the work that comes later. Call it again to add more streams.
    ///
    /// # Errors
    /// [`Error::WrongInstance`] for another instance's stream, and [`Error::Capturing`].
    pub fn with_stream(&self, stream: &impl AsStream) -> Result<Self> {
        let named = CallerStream::of(stream, &self.lender())?;
        Ok(self.choosing(|choices| {
            choices.streams = choices.streams.iter().cloned().chain([named]).collect()
        }))
    }

    /// A handle whose copies, uploads, downloads and broadcasts block until they are over, and
    /// meanwhile call `report` with the bytes that have arrived and the total. It is kept by the
    /// handle, so move a clone of a progress bar into it. Transfers and groups ignore it.
    #[must_use]
    pub fn with_progress(&self, report: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        self.choosing(|choices| choices.progress = Some(Arc::new(report)))
    }

    pub(crate) fn lender(&self) -> Lender<'_> {
        Lender::new(&self.engine.runtime)
    }

    pub(crate) fn request(&self, src: Place, dsts: &[Place], bytes: usize) -> Result<Request> {
        let gpus = || {
            dsts.iter()
                .chain([&src])
                .filter_map(|place| if let Place::Gpu(gpu) = place { Some(*gpu) } else { None })
        };
        gpus().try_for_each(|gpu| self.topology().gpu(gpu).map(drop))?;
        let near = gpus().next().ok_or_else(copies::both_on_the_host)?;
        let end = |place: &Place| match *place {
            Place::Gpu(gpu) => End::plain(gpu),
            Place::Pinned => End::Pinned(self.topology().gpus()[near].numa_node()),
            Place::Pageable => End::Pageable,
        };
        Ok(self.choices.request(end(&src), dsts.iter().map(end), bytes))
    }

    /// Says which route a copy would take, as far as is known now. It touches no GPU, so a route
    /// that has not been probed yet may still fail. It is for gpuferry's own buffers: cudarc's
    /// take the same route, with one more hop inside each GPU where that is a peer link.
    ///
    /// # Errors
    /// [`Error::UnknownGpu`], [`Error::NoRoute`], or [`Error::Invalid`] if neither end is a GPU.
    pub fn plan(&self, src: impl Into<Place>, dst: impl Into<Place>, bytes: usize) -> Result<Plan> {
        self.explain(&self.request(src.into(), &[dst.into()], bytes)?, bytes)
    }

    /// A plan for people to read, for which it is worth finding out whether NCCL is there.
    pub(crate) fn explain(&self, request: &Request, bytes: usize) -> Result<Plan> {
        self.engine.nccl_failure();
        self.engine.plan(request, bytes)
    }

    /// Does ahead of time what the first such copy would block for: makes contexts, rings and
    /// communicators, and probes until a route holds. Routes left unproven get another chance.
    /// For cudarc's slices, or for blocks, use [`Ferry::prepare_for`].
    ///
    /// # Errors
    /// As [`Ferry::plan`], and any failure of the driver.
    pub fn prepare(
        &self,
        src: impl Into<Place>,
        dst: impl Into<Place>,
        bytes: usize,
    ) -> Result<Plan> {
        self.make_ready(&self.request(src.into(), &[dst.into()], bytes)?, bytes)
    }

    fn make_ready(&self, request: &Request, bytes: usize) -> Result<Plan> {
        self.engine.retry_unproven(request);
        self.engine.ready(request)?;
        self.explain(request, bytes)
    }

    /// Forgets what every probe found, good or bad, so that each route is probed before its next
    /// use. A probe shows only that a route worked then.
    pub fn reprobe(&self) {
        self.engine.forget();
    }

    /// A new stream on `gpu`.
    ///
    /// # Errors
    /// [`Error::UnknownGpu`], or a failure of the driver.
    pub fn stream(&self, gpu: usize) -> Result<Stream> {
        Stream::new(&self.engine.runtime, gpu)
    }

    /// An event: a receipt for the work that is on `stream` now.
    ///
    /// # Errors
    /// As [`Ferry::with_stream`], or a failure of the driver.
    pub fn record(&self, stream: &impl AsStream) -> Result<Receipt> {
        let lender = self.lender();
        let fence = CallerStream::of(stream, &lender)?.fence(&lender.binding, Watches::new())?;
        Ok(self.receipt(None, Some(fence)))
    }

    /// Waits for every copy queued so far, and frees the memory of dropped buffers.
    ///
    /// # Errors
    /// [`Error::Timeout`], or a failure of the driver. A copy's own outcome is on its receipt.
    pub fn synchronize(&self) -> Result<()> {
        self.engine.runtime.synchronize()
    }

    /// What it holds now, and what setting up has cost.
    pub fn stats(&self) -> Stats {
        let Engine { runtime, rings, .. } = &*self.engine;
        Stats {
            contexts: runtime.contexts().map(|context| context.gpu).collect(),
            pinned_bytes: rings.pinned_bytes(),
            setup_time: runtime.setup_time(),
            probe_time: self.engine.probe_time(),
        }
    }
}

impl fmt::Debug for Ferry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Choices { route, via, .. } = &self.choices;
        f.debug_struct("Ferry")
            .field("gpus", &self.topology().gpus().len())
            .field("route", route)
            .field("via", via)
            .finish_non_exhaustive()
    }
}
