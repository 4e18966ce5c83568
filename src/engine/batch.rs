//! Several jobs as one call: queued side by side, started, or reported on.

use super::completion::Completion;
use super::copy::Engine;
use super::options::Options;
use super::progress::run_and_report;
use super::run::Planned;
use crate::device::Fence;
use crate::driver::ContextScope;
use crate::error::Result;

use crate::executor::{Buffers, Job};
use crate::plan::request::Request;
use crate::route::Route;
use crate::router::PairGuard;

/// Collectives, and moves that are sorted into jobs by the kinds of memory at their ends. None conflict.
#[derive(Clone, Copy)]
pub(crate) struct Jobs<'a> {
    /// At least one.
    pub each: &'a [Job<'a>],
}

impl<'a> Jobs<'a> {
    pub fn one(job: &'a Job<'a>) -> Self {
        Self {
            each: std::slice::from_ref(job),
        }
    }

    pub fn buffers(&self) -> Buffers<'a> {
        Buffers::of_jobs(self.each)
    }

    pub fn total_bytes(&self) -> usize {
        self.each.iter().map(Job::total_bytes).sum()
    }

    /// A job that the CPU takes part in, if there is one.
    pub fn pageable(&self) -> Option<&'a Job<'a>> {
        self.each.iter().find(|job| job.is_pageable())
    }
}

/// The route that carries the most bytes, for a receipt.
pub(super) fn main_route(planned: &[Planned]) -> Route {
    main_of(planned, planned.iter().map(|job| job.1.plan.route()))
}

/// The same of the routes that were `taken`. A job that fails its check is made again by another.
fn main_of(planned: &[Planned], taken: impl IntoIterator<Item = Route>) -> Route {
    let jobs = planned.iter().zip(taken);
    let largest = jobs.max_by_key(|((request, _), _)| request.bytes);
    largest.expect("a batch has a job").1
}

/// Makes the caller's streams wait for what has been queued, also after an error or a panic. It
/// is done last, or one job would make the next wait for it through those streams.
struct Queued<'a> {
    scope: &'a ContextScope<'a>,
    jobs: Jobs<'a>,
    fences: Vec<Fence>,
}

impl Queued<'_> {
    fn hold_streams(&mut self) -> Result<Vec<Fence>> {
        let fences = std::mem::take(&mut self.fences);
        let timeout = self.jobs.each[0].timeout;
        (self.jobs.buffers()).hold_streams_for_all(self.scope, &fences, timeout)?;
        Ok(fences)
    }
}

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        _ = self.hold_streams();
    }
}

impl Engine {
    /// Finds every job's route before any is queued.
    pub(super) fn plan_all(&self, requests: impl Iterator<Item = Request>) -> Result<Vec<Planned>> {
        let mut planned = Vec::new();
        for request in requests {
            let prepared = self.router.prepare(&request)?;
            planned.push((request, prepared));
        }
        Ok(planned)
    }

    /// This holds nothing unless the `driver` route is forced.
    pub(super) fn hold_off_peer_probes(
        &self,
        planned: &[Planned],
    ) -> Result<Option<PairGuard<'_>>> {
        let all = planned
            .iter()
            .map(|(request, prepared)| (request, &**prepared));
        self.router
            .hold_off_peer_probes(all, self.runtime().timeout)
    }

    /// Queues every job. Pageable memory is no longer touched when it returns.
    pub fn run_batch(
        &self,
        scope: &ContextScope,
        options: &Options,
        jobs: Jobs,
    ) -> Result<(Route, Completion)> {
        if let Some(queued) = self.queue_as_kernels(scope, options, jobs)? {
            return Ok(queued);
        }
        let planned = self.plan_all(jobs.each.iter().map(|job| options.request_for(job)))?;
        let route = main_route(&planned);
        if self.verifies() {
            return self
                .run_in_order(scope, options, jobs)
                .map(|taken| (main_of(&planned, taken), Completion::Over));
        }

        let mut queued = Queued {
            scope,
            jobs,
            fences: Vec::new(),
        };
        let outcome = match options.progress.as_deref() {
            None => self.submit_all(&planned, &mut queued),
            Some(progress) => {
                run_and_report(&self.router, scope, &planned, jobs.each, progress).map(drop)
            }
        };
        let fences = outcome
            .and_then(|()| queued.hold_streams())
            .map_err(|error| error.on_route(Some(route)))?;
        Ok((
            route,
            fences
                .into_iter()
                .map(Completion::Queued)
                .collect::<Vec<_>>()
                .into(),
        ))
    }

    fn submit_all(&self, planned: &[Planned], queued: &mut Queued) -> Result<()> {
        // The CPU's part blocks the thread, so the GPUs get the other jobs first.
        let (mut blocking, mut others) = (Vec::new(), Vec::new());
        for ((_, prepared), job) in planned.iter().zip(queued.jobs.each) {
            let list = if job.is_pageable() || prepared.plan.reduces_on_the_cpu() {
                &mut blocking
            } else {
                &mut others
            };
            list.push((
                &prepared.executable,
                Job {
                    makes_streams_wait: false,
                    ..*job
                },
            ));
        }
        let executor = &self.router.executor;
        let locks = self.hold_off_peer_probes(planned)?;
        executor.submit_all(queued.scope, &others, &mut queued.fences)?;
        drop(locks);
        executor.submit_all(queued.scope, &blocking, &mut queued.fences)
    }

    /// For an instance that checks every copy, and waits for each anyway. It gives their routes.
    fn run_in_order(
        &self,
        scope: &ContextScope,
        options: &Options,
        jobs: Jobs,
    ) -> Result<Vec<Route>> {
        let silent = options.without_progress();
        let (mut done, mut taken) = (0, Vec::new());
        for job in jobs.each {
            taken.push(self.copy(scope, &silent, job)?.0);
            done += job.total_bytes();
            if let Some(progress) = &options.progress {
                scope.call_out(|| progress(done as u64, jobs.total_bytes() as u64));
            }
        }
        Ok(taken)
    }

    /// [`Engine::start`] for every job. None may be pageable.
    pub fn start_batch(
        &self,
        scope: &ContextScope,
        options: &Options,
        jobs: Jobs,
    ) -> Result<(Route, Completion)> {
        let planned = self.plan_all(jobs.each.iter().map(|job| options.request_for(job)))?;
        let mut started = Vec::new();
        let mut taken: Vec<Route> = planned.iter().map(|job| job.1.plan.route()).collect();
        for (job, taken) in jobs.each.iter().zip(&mut taken) {
            match self.start(scope, options, job) {
                Ok((route, completion)) => {
                    *taken = route;
                    started.push(completion);
                }
                Err(error) => {
                    // The buffers go back at once, so what has been started must not go on.
                    let Ok(in_flight) = Completion::from(started.clone()).stop(self.runtime())
                    else {
                        // A thread is still queuing some of it, so a transfer must keep the buffers.
                        started.insert(0, Completion::Failed(Box::new(error)));
                        break;
                    };
                    drop(Queued {
                        scope,
                        jobs,
                        fences: in_flight.into_vec(),
                    });
                    return Err(error);
                }
            }
        }
        Ok((main_of(&planned, taken), started.into()))
    }
}
