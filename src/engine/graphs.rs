//! Jobs as part of a caller's graph, or as a graph of our own.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::batch::{Jobs, main_route};
use super::completion::Completion;
use super::copy::Engine;
use super::options::Options;
use super::run::Planned;
use crate::device::SlowStreams;
use crate::driver::ContextScope;
use crate::error::{Error, Result};
use crate::executor::{CapturedStreams, Executable, Job, Recording};
use crate::plan::path::Path;
use crate::plan::request::Request;
use crate::route::{Priority, Route};

/// The driver may give a graph's branch the hardware queue of an urgent stream, whose copy then waits
/// for the whole launch. This is about as long as a bulk copy holds a copy engine.
const LONGEST_LAUNCH: Duration = Duration::from_micros(650);

/// A recording, with the plans that it was made from.
pub(crate) struct Recorded {
    planned: Vec<Planned>,
    recording: Recording,
}

fn captured_requests(options: &Options, jobs: Jobs) -> impl Iterator<Item = Request> {
    jobs.each.iter().map(|job| Request {
        is_captured: true,
        ..options.request_for(job)
    })
}

fn with_programs<'a>(planned: &'a [Planned], jobs: Jobs<'a>) -> Vec<(&'a Executable, Job<'a>)> {
    let both = planned.iter().zip(jobs.each);
    both.map(|((_, prepared), job)| {
        (
            &prepared.executable,
            Job {
                tracer: None,
                // Capturing writes nothing.
                has_written: None,
                ..*job
            },
        )
    })
    .collect()
}

impl Recorded {
    /// Whether it does what these plans would. A route may have been ruled out since it was made.
    fn follows(&self, planned: &[Planned]) -> bool {
        let is_alike = |(old, new): (&Planned, &Planned)| {
            old.0 == new.0 && old.1.plan.paths().eq(new.1.plan.paths())
        };
        !self.recording.has_lost_count()
            && self.planned.len() == planned.len()
            && self.planned.iter().zip(planned).all(is_alike)
    }
}

impl Engine {
    /// Makes the jobs part of the caller's graph. A refusal adds nothing to it, and harms nothing.
    pub fn capture(
        &self,
        scope: &ContextScope,
        options: &Options,
        jobs: Jobs,
        captured: &CapturedStreams,
    ) -> Result<(Route, Completion)> {
        let refuse = |reason: String| Err(Error::capturing(captured.gpu(), reason));
        if jobs.pageable().is_some() {
            return refuse(
                "a graph cannot copy ordinary memory, which takes the CPU; pin it first".into(),
            );
        }
        // Making contexts, enabling peers and starting NCCL are not known to be safe during a capture.
        for job in jobs.each {
            let request = options.request_for(job);
            if self.router.is_proven(&request)? {
                continue;
            }
            return refuse(match request.collective {
                Some(_) => format!(
                    "this collective on {} is not prepared; before the capture, call `prepare_batch` with it, or make it once",
                    request.destinations()
                ),
                None => format!(
                    "this copy of {} bytes from {} to {} is not prepared; before the capture, call `prepare_for` or `prepare_batch`, or make it once",
                    job.total_bytes(),
                    request.src,
                    request.destinations()
                ),
            });
        }
        let planned = match self.plan_all(captured_requests(options, jobs)) {
            Err(error @ Error::NoRoute { .. }) => {
                return refuse(format!("within one there is {error}"));
            }
            planned => planned?,
        };
        let route = main_route(&planned);
        let _guard = self.hold_off_peer_probes(&planned)?;
        let added = self.router.executor.add_to_capture(
            scope,
            captured,
            &with_programs(&planned, jobs),
            jobs.buffers(),
        );
        self.unreported
            .watch_launches(added.map_err(|error| error.on_route(Some(route)))?);
        Ok((route, Completion::Captured(captured.gpu())))
    }

    /// Makes `recorded` a graph of the jobs, unless it is one already. It is left empty if they
    /// cannot be a graph, and are to be queued as usual.
    pub fn record(
        &self,
        scope: &ContextScope,
        options: &Options,
        jobs: Jobs,
        recorded: &mut Option<Recorded>,
    ) -> Result<()> {
        let earlier = recorded.take();
        // The driver may run a branch of a graph on a hardware queue that hung work blocks.
        let has_hung_work = || self.router.hung_probes() > 0 || self.runtime().has_hung_work(scope);
        if self.verifies() || jobs.pageable().is_some() || has_hung_work() {
            return Ok(());
        }
        // Preparing would probe unproven paths again at once, and so on every replay.
        if earlier.is_none()
            && !captured_requests(options, jobs).all(|request| self.router.has_route(&request))
        {
            return Ok(());
        }
        let planned = match self.plan_all(captured_requests(options, jobs)) {
            Err(Error::NoRoute { .. } | Error::OutOfPinnedMemory { .. }) => return Ok(()),
            Ok(_) if has_hung_work() => return Ok(()),
            planned => planned?,
        };
        *recorded = earlier.filter(|earlier| earlier.follows(&planned));
        if recorded.is_none() {
            let _guard = self.hold_off_peer_probes(&planned)?;
            let (jobs, runs) = (
                with_programs(&planned, jobs),
                options.recorded_runs.unwrap_or(1),
            );
            *recorded = match self.router.executor.record(scope, &jobs, runs) {
                // The rings of ordinary copies will do.
                Err(Error::OutOfPinnedMemory { .. }) => None,
                recording => Some(Recorded {
                    recording: recording?,
                    planned,
                }),
            };
        }
        Ok(())
    }

    /// Whether a launch could keep an urgent copy waiting for longer than a bulk copy may.
    fn would_hold_up_urgent_copies(&self, recorded: &Recorded) -> bool {
        let plans = recorded.planned.iter().map(|(_, prepared)| &prepared.plan);
        let bulk = plans
            .clone()
            .filter(|plan| plan.priority() == Priority::Bulk);
        let mut gpus = plans.flat_map(|plan| plan.paths()).flat_map(Path::gpus);
        let expects_urgent_copies = |gpu| {
            let device = self.runtime().device(gpu);
            device.is_ok_and(|device| device.expects_urgent_copies.load(Ordering::Relaxed))
        };
        bulk.map(|plan| plan.predicted_time()).sum::<Duration>() > LONGEST_LAUNCH
            && gpus.any(expects_urgent_copies)
    }

    /// Launches a graph of these very jobs, or queues them as usual where that would do harm.
    pub fn replay(
        &self,
        scope: &ContextScope,
        options: &Options,
        jobs: Jobs,
        recorded: &Recorded,
    ) -> Result<(Route, Completion)> {
        if options.recorded_runs.is_none() && self.would_hold_up_urgent_copies(recorded) {
            return self.run_batch(scope, options, jobs);
        }
        let route = main_route(&recorded.planned);
        let launch = || {
            let _guard = self.hold_off_peer_probes(&recorded.planned)?;
            let fence = self.router.executor.replay(
                scope,
                &recorded.recording,
                jobs.buffers(),
                SlowStreams::default(),
            )?;
            jobs.buffers()
                .hold_streams(scope, &fence, self.runtime().timeout)?;
            Ok(fence)
        };
        let fence = launch().map_err(|error: Error| error.on_route(Some(route)))?;
        Ok((route, Completion::Queued(fence)))
    }
}
