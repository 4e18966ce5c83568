//! The handle that callers hold: its options, and what it can say and prepare without a buffer.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::engine::{Engine, Options};
use crate::error::{Error, Result};
use crate::memory::{AsStream, Borrower, CallerStream, Stream};
use crate::plan::Plan;
use crate::plan::request::{End, Request};
use crate::route::{Place, Priority, Route};
use crate::topology::Topology;

pub(super) fn both_on_the_host() -> Error {
    Error::invalid(
        "this call needs a GPU, and was given only host memory; use the pinned buffer's slice instead",
    )
}

/// Moves data between the GPUs of one machine.
///
/// It is `Send + Sync`, and clones are cheap and share everything: buffers, rings and what has
/// been learned about each route. The `with_*` methods give a clone that copies differently. GPUs
/// are named by CUDA ordinal, and one gets a context only when it is first used.
#[derive(Clone)]
pub struct Ferry {
    pub(crate) options: Options,
    pub(crate) engine: Arc<Engine>,
}

/// What a [`Ferry`] holds, and what setting up has cost it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stats {
    /// The ordinals of the GPUs on which it holds a context.
    pub contexts: Vec<usize>,
    /// The host memory pinned for its rings, those of graphs included, and for its groups' outboxes.
    pub pinned_bytes: usize,
    /// The time spent making contexts, rings and communicators.
    pub setup_time: Duration,
    /// The time spent on probes, apart from that.
    pub probe_time: Duration,
}

impl Ferry {
    /// The GPUs, and how they are wired.
    pub fn topology(&self) -> &Topology {
        &self.engine.router.topology
    }

    pub(crate) fn with_options(&self, change: impl FnOnce(&mut Options)) -> Self {
        let mut ferry = self.clone();
        change(&mut ferry.options);
        ferry
    }

    /// A handle whose copies all take `route`, or fail with [`Error::NoRoute`]. It never falls
    /// back. Uploads and downloads of ordinary memory have one route only, and ignore it.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let (src, mut dst) = (ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?, ferry.alloc(1, 4)?);
    /// # use gpuferry::Route;
    /// let staged = ferry.with_route(Route::Staged);
    /// assert_eq!(staged.copy(&src, &mut dst)?.route(), Some(Route::Staged));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn with_route(&self, route: Route) -> Self {
        self.with_options(|options| options.route = Some(route))
    }

    /// A handle whose copies may also pass through these GPUs, which takes some of their memory
    /// and bandwidth. It replaces any earlier list; by default only a copy's own ends are touched.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("4xa100-mesh")?))?;
    /// let plan = ferry.with_via([2, 3])?.plan(0, 1, 1 << 30)?;
    /// assert_eq!(plan.route(), gpuferry::Route::Multipath);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::UnknownGpu`] if one is not visible.
    pub fn with_via(&self, gpus: impl IntoIterator<Item = usize>) -> Result<Self> {
        let gpus: BTreeSet<usize> = gpus.into_iter().collect();
        for &gpu in &gpus {
            self.topology().gpu(gpu)?;
        }
        Ok(self.with_options(|options| options.via = gpus.into_iter().collect()))
    }

    /// A handle whose copies all have this priority, whatever their size. By default a copy of up
    /// to 1 MiB is urgent, and a larger one is bulk.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// use gpuferry::Priority;
    ///
    /// let activations = ferry.with_priority(Priority::Urgent);
    /// assert_eq!(activations.plan(0, 1, 8 << 20)?.priority(), Priority::Urgent);
    /// assert_eq!(ferry.plan(0, 1, 8 << 20)?.priority(), Priority::Bulk);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn with_priority(&self, priority: Priority) -> Self {
        self.with_options(|options| options.priority = Some(priority))
    }

    /// A handle on which [`Ferry::prepare`] and [`Ferry::prepare_for`] make the rings, streams and
    /// events for so many copies at once, within the limits on pinned memory and streams. Copies of
    /// every kind share these, so give the most that will be in flight in all. The default is one.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dual-socket-8x3090")?))?;
    /// let server = ferry.with_concurrency(3);
    /// server.prepare(7, 0, 64 << 20)?;
    /// server.prepare(6, 1, 64 << 20)?;
    /// assert!(ferry.stats().pinned_bytes >= 3 * (16 << 20));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn with_concurrency(&self, copies: usize) -> Self {
        self.with_options(|options| options.concurrency = copies)
    }

    /// A handle whose copies are also ordered with `stream`: after the work that is on it when
    /// they are queued, and before the work that comes later. Call it again to add more streams.
    /// While it is being captured, they become part of its graph.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let (src, mut dst) = (ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?, ferry.alloc(1, 4)?);
    /// let stream = ferry.stream(1)?;
    /// ferry.with_stream(&stream)?.copy(&src, &mut dst)?;
    /// ferry.record(&stream)?.wait()?; // the stream waits for the copy
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::WrongInstance`] for another instance's stream.
    pub fn with_stream(&self, stream: &impl AsStream) -> Result<Self> {
        let named = CallerStream::of(stream, &self.borrower_for_captures())?;
        Ok(self.with_options(|options| {
            options.streams = options.streams.iter().cloned().chain([named]).collect()
        }))
    }

    /// A handle whose copies, batches, uploads and downloads block until they are over, and
    /// meanwhile call `report` with the bytes that have arrived and the total. It is kept by the
    /// handle, so move a clone of a progress bar into it. Transfers and groups ignore it.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let (src, mut dst) = (ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?, ferry.alloc(1, 4)?);
    /// let watched = ferry.with_progress(|done, total| println!("{done} of {total} bytes"));
    /// assert!(watched.copy(&src, &mut dst)?.is_done()?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn with_progress(&self, report: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        self.with_options(|options| options.progress = Some(Arc::new(report)))
    }

    pub(crate) fn borrower(&self) -> Borrower<'_> {
        Borrower::new(self.engine.runtime())
    }

    #[inline]
    pub(super) fn borrower_for_captures(&self) -> Borrower<'_> {
        Borrower::joining_captures(self.engine.runtime())
    }

    pub(crate) fn request(&self, src: Place, dsts: &[Place], bytes: usize) -> Result<Request> {
        let mut gpus = dsts.iter().chain([&src]).filter_map(|place| place.gpu());
        for gpu in gpus.clone() {
            self.topology().gpu(gpu)?;
        }
        let near = gpus.next().ok_or_else(both_on_the_host)?;
        let end = |place: &Place| match *place {
            Place::Gpu(gpu) => End::plain(gpu),
            Place::Pinned => End::Pinned(self.topology().gpus()[near].numa_node()),
            Place::Pageable => End::Pageable,
        };
        Ok(self.options.request(end(&src), dsts.iter().map(end), bytes))
    }

    /// Says which route a copy would take, as far as is known now. It touches no GPU, so a route
    /// that has not been probed yet may still fail. It is for gpuferry's own buffers: cudarc's
    /// take the same route, with one more hop inside each GPU where that is a peer link.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dual-socket-8x3090")?))?;
    /// let plan = ferry.plan(7, 0, 256 << 20)?;
    /// assert_eq!(plan.route(), gpuferry::Route::Staged);
    /// println!("{plan}");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::UnknownGpu`], [`Error::NoRoute`], or [`Error::Invalid`] if neither end is a GPU.
    pub fn plan(&self, src: impl Into<Place>, dst: impl Into<Place>, bytes: usize) -> Result<Plan> {
        self.explain(&self.request(src.into(), &[dst.into()], bytes)?, bytes)
    }

    /// A plan for people to read, for which it is worth finding out whether NCCL is there.
    pub(crate) fn explain(&self, request: &Request, bytes: usize) -> Result<Plan> {
        self.engine.router.nccl_failure();
        self.engine.router.plan(request, bytes)
    }

    /// Does ahead of time what the first such copy would block for: makes contexts, rings,
    /// streams and communicators, and probes until a route holds. Routes left unproven get another
    /// chance at once. See also [`Ferry::with_concurrency`].
    /// For cudarc's slices, or for blocks, use [`Ferry::prepare_for`].
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// ferry.prepare(0, 1, 64 << 20)?;
    /// assert_eq!(ferry.stats().contexts, [0, 1]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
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

    pub(crate) fn make_ready(&self, request: &Request, bytes: usize) -> Result<Plan> {
        self.engine.prepare(&self.options, request)?;
        self.explain(request, bytes)
    }

    /// Forgets what every probe found, good or bad, so that each route is probed before its next
    /// use. A probe shows only that a route worked then.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// ferry.prepare(0, 1, 4096)?;
    /// let probing = ferry.stats().probe_time;
    /// ferry.reprobe();
    /// ferry.prepare(0, 1, 4096)?;
    /// assert!(ferry.stats().probe_time > probing);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn reprobe(&self) {
        self.engine.forget();
    }

    /// A new stream on `gpu`.
    ///
    /// # Errors
    /// [`Error::UnknownGpu`], or a failure of the driver.
    pub fn stream(&self, gpu: usize) -> Result<Stream> {
        Stream::new(self.engine.runtime(), gpu)
    }

    /// Takes a `CUstream` that somebody else made on `gpu`. `keep_alive` is dropped with the last
    /// clone of the result, and the last handle that names it. Null, 1 and 2 all give the legacy
    /// default stream.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// // SAFETY: the default stream is always valid.
    /// let default = unsafe { ferry.adopt_stream(1, std::ptr::null_mut(), ()) }?;
    /// ferry.record(&default)?.wait()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Safety
    /// The stream belongs to `gpu`'s primary context, and stays valid until `keep_alive` is dropped.
    ///
    /// # Errors
    /// [`Error::UnknownGpu`], or a failure of the driver.
    pub unsafe fn adopt_stream(
        &self,
        gpu: usize,
        stream: *mut c_void,
        keep_alive: impl Send + Sync + 'static,
    ) -> Result<Stream> {
        Stream::adopt(
            self.engine.runtime(),
            gpu,
            stream as u64,
            Arc::new(keep_alive),
        )
    }

    /// Waits for the work that is on every stream of `gpu`, other libraries' streams included. It is
    /// for a stream that cannot be named, because its owner may have destroyed it. Unlike
    /// `cuCtxSynchronize`, it has a deadline and breaks no capture.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let mut buffer = ferry.alloc::<u32>(0, 1 << 20)?;
    /// let receipt = ferry.fill(&mut buffer, 7)?;
    /// ferry.wait_for_gpu(0)?;
    /// assert!(receipt.is_done()?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::UnknownGpu`], [`Error::Timeout`], or a failure of the driver.
    pub fn wait_for_gpu(&self, gpu: usize) -> Result<()> {
        self.engine.runtime().wait_for_gpu(gpu)
    }

    /// Calls `work` with `gpu`'s primary context current, and then puts the thread's own back. It is
    /// for other libraries' calls that act on the current device.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// ferry.in_context(1, || println!("GPU 1 is the current device"))?;
    /// assert_eq!(ferry.stats().contexts, [1]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::UnknownGpu`], or a failure of the driver.
    pub fn in_context<R>(&self, gpu: usize, work: impl FnOnce() -> R) -> Result<R> {
        let runtime = self.engine.runtime();
        let scope = runtime.scope();
        runtime.device(gpu)?.make_current(&scope)?;
        Ok(scope.call_out(work))
    }

    /// Waits for every copy queued or started so far, and frees the memory of dropped buffers. That
    /// includes launched graphs that use gpuferry's buffers, and a group's started messages whose
    /// transfers have been dropped.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # let (src, mut dst) = (ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?, ferry.alloc(1, 4)?);
    /// let receipt = ferry.copy(&src, &mut dst)?;
    /// ferry.synchronize()?;
    /// assert!(receipt.is_done()?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Timeout`], a failure of the driver, or [`Error::Unreported`] for a failure that no
    /// receipt has given yet.
    pub fn synchronize(&self) -> Result<()> {
        self.engine.synchronize()
    }

    /// What it holds now, and what setting up has cost.
    pub fn stats(&self) -> Stats {
        let runtime = self.engine.runtime();
        Stats {
            contexts: runtime.devices().map(|device| device.gpu).collect(),
            pinned_bytes: self.engine.router.executor.rings.pinned_bytes(),
            setup_time: runtime.setup_time(),
            probe_time: self.engine.router.probe_time(),
        }
    }
}

impl fmt::Debug for Ferry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Options {
            route,
            priority,
            via,
            ..
        } = &self.options;
        f.debug_struct("Ferry")
            .field("gpus", &self.topology().gpus().len())
            .field("route", route)
            .field("priority", priority)
            .field("via", via)
            .finish_non_exhaustive()
    }
}
