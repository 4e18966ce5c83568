//! A copy that its caller queues: prepare, submit, and perhaps verify.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use super::background::Background;
use super::options::Options;
use super::own_ranks::OwnRanks;
use super::progress::run_and_report;
use super::run::try_queue;
use super::unreported::Unreported;
use super::waker::Wakers;
use crate::device::Fence;
use crate::driver::ContextScope;
use crate::error::{Error, Result};
use crate::executor::Job;
use crate::lifetime::Runtime;
use crate::plan::Checking;
use crate::plan::request::Request;
use crate::route::{Priority, Route, Runner};
use crate::router::{Prepared, Router};

const OPERATION: &str = "a copy";

/// What a [`Ferry`](crate::Ferry) and its clones share.
pub(crate) struct Engine {
    /// How long a member of a group waits for another, unless it learns that the other has died.
    pub peer_timeout: Duration,
    /// Whether a group with peer links has delivered wrong bytes.
    pub distrusts_ipc: AtomicBool,
    pub(super) disabled_runners: Vec<Runner>,
    pub(super) own_ranks: OwnRanks,
    pub wakers: Wakers,
    pub unreported: Unreported,
    /// Before `router`, since dropping it queues what is left of its copies.
    pub background: Background,
    pub router: Arc<Router>,
}

impl Engine {
    pub fn new(router: Router, disabled_runners: Vec<Runner>, peer_timeout: Duration) -> Arc<Self> {
        let router = Arc::new(router);
        Arc::new(Self {
            peer_timeout,
            distrusts_ipc: AtomicBool::new(false),
            disabled_runners,
            own_ranks: OwnRanks::default(),
            wakers: Wakers::new(),
            unreported: Unreported::new(),
            background: Background::new(&router),
            router,
        })
    }

    #[inline]
    pub fn runtime(&self) -> &Arc<Runtime> {
        self.router.runtime()
    }

    /// Whether every call waits for its check, and takes another route if that fails.
    #[inline]
    pub fn verifies(&self) -> bool {
        self.router.executor.checking == Checking::Everything
    }

    /// Does all that `options.concurrency` such copies at once would otherwise block for.
    pub fn prepare(&self, options: &Options, request: &Request) -> Result<()> {
        self.router.retry_unproven(request);
        let prepared = self.router.prepare(request)?;
        let scope = self.runtime().scope();
        let copies = options.concurrency.max(1);
        self.router
            .executor
            .reserve(&scope, &prepared.executable, request.bytes, copies)?;
        if request.priority == Priority::Bulk {
            self.background.start_thread(&prepared)?;
        }
        Ok(())
    }

    /// Queues a whole copy. With no fence, it is over already.
    #[inline]
    pub fn copy(
        &self,
        scope: &ContextScope,
        options: &Options,
        job: &Job,
    ) -> Result<(Route, Option<Fence>)> {
        let request = options.request_for(job);
        // It goes round again only if verifying finds wrong bytes, and then takes another route.
        let mut failed: Vec<(Arc<Prepared>, Error)> = Vec::new();
        loop {
            let prepared = self.router.prepare(&request)?;
            // A path that has no alternative, such as a GPU's host link, is planned again.
            let is_the_same =
                |(earlier, _): &&(Arc<Prepared>, _)| earlier.plan.paths().eq(prepared.plan.paths());
            if let Some((_, corrupted)) = failed.iter().find(is_the_same) {
                return Err(corrupted.clone());
            }
            let route = prepared.plan.route();
            let _span = match job.collective {
                Some(_) => tracing::debug_span!("collective", %route, bytes = job.total_bytes(), why = prepared.plan.reason()),
                None => tracing::debug_span!("copy", %route, bytes = job.total_bytes(), why = prepared.plan.reason()),
            }.entered();
            let submit = || self.submit(scope, options, &request, &prepared, job);
            let outcome = if self.verifies() {
                self.verified(scope, &prepared, job, submit)
            } else {
                submit()
            };
            match outcome.map_err(|error| error.on_route(Some(route))) {
                // A collective in place has overwritten its inputs, so none is made again.
                Err(corrupted @ Error::Corrupted { .. })
                    if self.verifies() && job.collective.is_none() =>
                {
                    failed.push((prepared, corrupted))
                }
                outcome => return outcome.map(|fence| (route, fence)),
            }
        }
    }

    #[inline]
    fn submit(
        &self,
        scope: &ContextScope,
        options: &Options,
        request: &Request,
        prepared: &Arc<Prepared>,
        job: &Job,
    ) -> Result<Option<Fence>> {
        let Some(progress) = options.progress.as_deref() else {
            return try_queue(&self.router, scope, (request, prepared), job).map(Option::flatten);
        };
        let planned = [(request.clone(), prepared.clone())];
        Ok(run_and_report(&self.router, scope, &planned, &[*job], progress)?.pop())
    }

    /// Submits a job, waits for it, and compares its ends where its GPUs have not. If a copy's differ, its paths are ruled
    /// out: the copy is over, so its destination is safe to write again by another route.
    fn verified(
        &self,
        scope: &ContextScope,
        prepared: &Prepared,
        job: &Job,
        submit: impl FnOnce() -> Result<Option<Fence>>,
    ) -> Result<Option<Fence>> {
        let router = &self.router;
        let mut ends = job.moves.first.dsts.iter().chain([job.moves.first.src]);
        let has_a_host_end = job.collective.is_none() && ends.any(|end| end.end.gpu().is_none());
        if prepared.executable.checked.is_some() && !has_a_host_end {
            let fence = submit()?;
            return wait(scope, job, fence.as_ref()).map(|()| fence);
        }
        let expect =
            |operands| Result::<_>::Ok((operands, router.expected_result(scope, job, operands)?));
        let collective = job.collective.map(expect).transpose()?;
        let fence = submit()?;
        wait(scope, job, fence.as_ref())?;
        let outcome = match &collective {
            Some((operands, expected)) => router.check_result(scope, job, operands, expected),
            None => router.verify(scope, job),
        };
        match &outcome {
            Err(Error::Corrupted { .. }) if collective.is_some() => {
                router.probe_again(&prepared.plan)
            }
            Err(error @ Error::Corrupted { .. }) => {
                (prepared.plan.paths()).for_each(|path| router.rule_out_after_copy(path, error));
            }
            _ => {}
        }
        outcome.map(|()| fence)
    }
}

/// Waits for the fence that ends a job. With none, it is over already.
pub(super) fn wait(scope: &ContextScope, job: &Job, fence: Option<&Fence>) -> Result<()> {
    match fence {
        Some(fence) => fence.wait_unless_cancelled(scope, OPERATION, job.timeout),
        None => Ok(()),
    }
}
