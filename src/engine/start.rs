//! Starting a job without waiting to queue it, and the calls that must then wait for started jobs.

use std::sync::Arc;

use super::background_copy::{BackgroundCopy, first_window_bytes};
use super::completion::{Completion, wait_until_queued};
use super::copy::Engine;
use super::options::Options;
use super::run::try_queue;
use crate::device::cancellation;
use crate::driver::ContextScope;
use crate::error::{Error, Result};
use crate::executor::Job;
use crate::route::Route;

impl Engine {
    /// Queues the start of a copy, and leaves the rest to a thread. The caller must keep both
    /// buffers from other writers until it has ended, and then order the caller's streams with it.
    pub fn start(
        &self,
        scope: &ContextScope,
        options: &Options,
        job: &Job,
    ) -> Result<(Route, Completion)> {
        let mut request = options.request_for(job);
        let mut prepared = self.router.prepare(&request)?;
        // A caller's graph may be launched at any time, and can wait only for what has been queued.
        if self.verifies() || job.buffers().are_used_by_a_graph() {
            // Verifying waits, and if that fails the buffers go back while the copy may be running.
            let whole = Job {
                makes_streams_wait: self.verifies(),
                ..*job
            };
            let (route, fence) = self.copy(scope, options, &whole)?;
            return Ok((route, fence.into()));
        } else if prepared.plan.reduces_on_the_cpu() {
            request.may_use_the_cpu = false;
            prepared = self.router.prepare(&request)?;
        }
        let route = prepared.plan.route();
        if job.total_bytes() <= first_window_bytes(&prepared) {
            let whole = Job {
                makes_streams_wait: false,
                may_wait: false,
                ..*job
            };
            let queued = try_queue(&self.router, scope, (&request, &prepared), &whole);
            if let Some(fence) = queued.map_err(|error| error.on_route(Some(route)))? {
                return Ok((route, fence.into()));
            }
        }
        let thread = self.background.start_thread(&prepared)?;
        let copy = BackgroundCopy::new(&self.router, scope, (request, prepared), job);
        let copy = Arc::new(copy.map_err(|error| error.on_route(Some(route)))?);
        self.background.add(scope, &copy, job, thread);
        // The first window has failed, so the buffers go back at once.
        if let Some(Err(error)) = copy.end() {
            _ = job
                .buffers()
                .hold_streams_for_all(scope, &copy.in_flight(), job.timeout);
            return Err(error);
        }
        Ok((route, Completion::InBackground(copy)))
    }

    /// Runs `allocate`. A dropped transfer lets go of its buffers only once all of it is queued, so
    /// if memory is out, this waits for such transfers and tries again.
    pub fn allocate<T>(&self, allocate: impl Fn() -> Result<T>) -> Result<T> {
        let outcome = allocate();
        if !outcome.as_ref().is_err_and(Error::is_out_of_memory) {
            return outcome;
        }
        let runtime = self.runtime();
        for copy in self.background.copies() {
            if copy.is_detached()
                && !copy.is_overdue()
                && wait_until_queued(runtime, &copy, runtime.timeout, true).is_none()
            {
                copy.give_up(runtime.timeout);
            }
        }
        allocate()
    }

    /// Waits for every copy that has been queued or started, frees what has been dropped, and reports
    /// a failure that nobody has been told of.
    pub fn synchronize(&self) -> Result<()> {
        let runtime = self.runtime();
        self.unreported.wait_for_abandoned_messages();
        let mut outcome = Ok(());
        for copy in self.background.copies() {
            if outcome.is_ok() && wait_until_queued(runtime, &copy, runtime.timeout, true).is_none()
            {
                outcome = Err(copy.give_up(runtime.timeout));
            }
        }
        let outcome = outcome.and(runtime.synchronize());
        // Nobody may be listening to a call that was cancelled, so it leaves failures to the next.
        cancellation::check()?;
        // A failure says more than the timeout that it may have caused.
        self.unreported.report_all(&runtime.scope()).and(outcome)
    }
}
