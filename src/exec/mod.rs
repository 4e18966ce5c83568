//! Runs plans on streams, and proves each path before it carries a caller's bytes.

mod conversation;
mod flight;
mod gates;
pub(crate) mod host;
mod inspect;
mod issue;
mod lane;
mod prepare;
mod probe;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::{Mutex, ReentrantMutex, RwLock};

pub(crate) use conversation::Conversation;
pub(crate) use flight::{Job, Moment, Observer};
pub(crate) use gates::Gates;
use lane::Lane;

use crate::driver::Binding;
use crate::error::{Error, Result};
use crate::memory::{CallerStream, RingPool};
use crate::plan::knowledge::{Knowledge, Verdict};
use crate::plan::path::Path;
use crate::plan::request::{End, Request, size_class};
use crate::plan::{Plan, Route};
use crate::runtime::{Fence, Runtime};
use crate::topology::Topology;

pub(crate) type Progress = dyn Fn(u64, u64) + Send + Sync;

/// What one handle has chosen for its copies.
#[derive(Clone, Default)]
pub(crate) struct Choices {
    pub route: Option<Route>,
    pub via: Arc<[usize]>,
    pub streams: Arc<[CallerStream]>,
    pub progress: Option<Arc<Progress>>,
}

impl Choices {
    pub fn request(&self, src: End, dsts: impl IntoIterator<Item = End>, bytes: usize) -> Request {
        Request {
            src,
            dsts: dsts.into_iter().collect(),
            bytes: size_class(bytes),
            scatter: None,
            route: self.route,
            via: self.via.clone(),
        }
    }

    pub fn request_for(&self, job: &Job) -> Request {
        Request {
            scatter: job.layout.scatter(),
            ..self.request(job.src.end, job.dsts.iter().map(|dst| dst.end), job.layout.bytes())
        }
    }
}

/// A plan whose paths have all passed their probes, with a lane for each.
pub(crate) struct Ready {
    pub plan: Plan,
    lanes: Vec<Arc<Lane>>,
}

pub(crate) struct Engine {
    pub topology: Topology,
    pub knowledge: RwLock<Knowledge>,
    /// Whether every copy is read back and compared.
    pub verifies: bool,
    pub probe_timeout: Duration,
    ready: RwLock<HashMap<Request, Arc<Ready>>>,
    lanes: Mutex<HashMap<Path, Arc<Lane>>>,
    /// Held while a path is set up, and whenever verdicts change.
    setup: ReentrantMutex<()>,
    probe_nanoseconds: AtomicU64,
    pub rings: RingPool,
    /// Last, since everything above leaves memory for it to free.
    pub runtime: Arc<Runtime>,
}

impl Engine {
    pub fn new(
        runtime: Arc<Runtime>,
        topology: Topology,
        knowledge: Knowledge,
        rings: RingPool,
        verifies: bool,
        probe_timeout: Duration,
    ) -> Arc<Self> {
        Arc::new(Self {
            topology,
            knowledge: RwLock::new(knowledge),
            verifies,
            probe_timeout,
            ready: RwLock::default(),
            lanes: Mutex::default(),
            setup: ReentrantMutex::new(()),
            probe_nanoseconds: AtomicU64::new(0),
            rings,
            runtime,
        })
    }

    pub fn probe_time(&self) -> Duration {
        Duration::from_nanos(self.probe_nanoseconds.load(Ordering::Relaxed))
    }

    /// Queues a copy that has been validated and is not empty. With no fence, it is over already.
    pub fn submit(
        self: &Arc<Self>,
        binding: &Binding,
        choices: &Choices,
        job: Job,
    ) -> Result<(Route, Option<Fence>)> {
        let request = choices.request_for(&job);
        // Nobody may try out the peer link while the driver's copy could stray onto it.
        let _no_setup = (choices.route == Some(Route::Driver)).then(|| self.setup.lock());
        loop {
            let ready = self.ready(&request)?;
            let Plan { strands, .. } = &ready.plan;
            if let Some((lane, error)) =
                ready.lanes.iter().find_map(|lane| Some((lane, lane.failure()?)))
            {
                self.rule_out(&lane.path, error);
                continue;
            }
            let _span = tracing::debug_span!("copy", route = %ready.plan.route(), bytes = job.layout.bytes(), why = ready.plan.reason()).entered();
            let fence = self.fly(binding, strands, &ready.lanes, job)?;
            if self.verifies {
                match self.verify(binding, &job, fence.as_ref()) {
                    // The copy is over, so its destination is safe to write again by another route.
                    Err(error @ Error::Corrupted { .. }) => {
                        strands.iter().for_each(|strand| self.rule_out(&strand.path, &error));
                        continue;
                    }
                    outcome => outcome?,
                }
            }
            return Ok((ready.plan.route(), fence));
        }
    }

    /// Records why a path cannot be trusted, and plans afresh from then on.
    fn rule_out(&self, path: &Path, error: &Error) {
        let _setup = self.setup.lock();
        let reason = probe::explain(path, error, &self.topology);
        tracing::warn!("{reason}");
        // A call that failed once says nothing about the wire.
        let passing = error.is_retryable()
            || matches!(error, Error::Cuda { operation, .. } if !probe::SETUP_CALLS.contains(operation));
        let mut knowledge = self.knowledge.write();
        if matches!(error, Error::Timeout { .. }) {
            // A hung copy may have taken its GPUs' other streams with it.
            let is_suspect =
                |other: &Path| other.gpus().any(|gpu| path.gpus().any(|hung| hung == gpu));
            knowledge.verdicts.retain(|other, verdict| {
                !(matches!(verdict, Verdict::Passed) && is_suspect(other))
            });
        }
        knowledge.verdicts.insert(
            path.clone(),
            if passing { Verdict::Unproven(reason) } else { Verdict::Failed(reason) },
        );
        drop(knowledge);
        self.ready.write().clear();
        self.lanes.lock().remove(path);
    }

    /// Gives back what NCCL holds. Only for an engine that no other thread uses, and that has no
    /// NCCL copy in flight.
    pub fn close_communicators(&self) -> Result<()> {
        self.ready.write().clear();
        self.lanes.lock().retain(|_, lane| lane.communicator.is_none());
        self.runtime.nccl_turn()?.drain(..).for_each(|communicator| communicator.close());
        Ok(())
    }

    /// Forgets every verdict, and every stream that a hung copy may be blocking.
    pub fn forget(&self) {
        let _setup = self.setup.lock();
        let mut knowledge = self.knowledge.write();
        knowledge.verdicts.clear();
        knowledge.nccl_failure = None;
        drop(knowledge);
        self.ready.write().clear();
        self.lanes.lock().clear();
    }
}
