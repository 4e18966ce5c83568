//! Decides whether a collective runs as kernels.

use std::sync::Arc;

use super::Choice;
use super::setup::{LARGEST_SMALL_CALL, RankSet};
use crate::driver::rank_program::partial_width;
use crate::engine::{Engine, Options};
use crate::error::{Error, Result};
use crate::executor::{AllRanks, Job};
use crate::plan::Plan;
use crate::plan::kernels::ChannelTable;
use crate::plan::request::{End, Request};
use crate::plan::shape::Shape;

/// Calls up to this size, such as buckets of gradients, come many at a time between the caller's own launches. So
/// where queuing one would hold its caller for most of its time, that counts twice, beyond the time of a few launches.
const LARGEST_BUCKET: usize = 32 << 20;
const FREE_QUEUING_SECONDS: f64 = 25e-6;
/// Each set of GPUs has channels of its own.
const MOST_SETS: usize = 4;
const MOST_DECISIONS: usize = 4096;

/// All that the choice depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Work {
    request: Request,
    /// How many times as long as its inputs a partial result is.
    partial_width: usize,
}

/// Who runs one kind of work.
#[derive(Clone)]
pub(super) enum Decision {
    Kernels(Choice),
    Host,
    /// The host, until kernels can be probed. That would time out behind a caller's long kernels.
    HostForNow,
}

impl Decision {
    fn kernels(self) -> Option<Choice> {
        match self {
            Self::Kernels(choice) => Some(choice),
            _ => None,
        }
    }
}

impl Work {
    pub fn of(options: &Options, job: &Job) -> Self {
        let operator = job.collective.and_then(|operands| operands.operator);
        Self {
            request: options.request_for(job),
            partial_width: operator
                .map_or(1, |operator| partial_width(operator.number as u32) as usize),
        }
    }
}

/// The GPUs of a collective in which each has an input and an output, and its shape among ranks.
fn among_ranks(request: &Request) -> Option<(Vec<usize>, Shape)> {
    let shape = request.collective.as_ref()?;
    let gpus = |ends: &[End]| Vec::from_iter(ends.iter().filter_map(|end| end.gpu()));
    let ranks = Vec::from_iter((0..shape.inputs.len()).map(End::plain));
    let of_ranks = Shape {
        inputs: ranks.clone(),
        outputs: ranks,
        ..Shape::clone(shape)
    };
    (shape.inputs.len() > 1 && gpus(&shape.inputs) == gpus(&shape.outputs))
        .then(|| (gpus(&shape.inputs), of_ranks))
}

impl Engine {
    /// `None` until it has been decided. A kernel cannot report its progress, be traced, or have its outputs read back.
    fn decision_for(&self, options: &Options, work: &Work) -> Option<Decision> {
        let request = &work.request;
        let is_watched = self.verifies() || options.progress.is_some() || options.tracer.is_some();
        if request.collective.is_none() || request.route.is_some() || is_watched {
            return Some(Decision::Host);
        }
        let decision = self.own_ranks.known.lock().decisions.get(work)?.clone();
        if let Decision::Kernels(Choice { ranks, .. }) = &decision
            && let Some(failure) = ranks.ranks[0].status.failure()
        {
            self.rule_out(ranks, failure);
            return Some(Decision::Host);
        }
        Some(decision)
    }

    /// The host queues these GPUs' collectives from now on.
    fn rule_out(&self, ranks: &Arc<AllRanks>, failure: &Error) {
        tracing::warn!(error = %failure, "collectives on these GPUs no longer run as kernels");
        let mut known = self.own_ranks.known.lock();
        let is_theirs = |decision: &Decision| matches!(decision, Decision::Kernels(choice) if Arc::ptr_eq(&choice.ranks, ranks));
        known.decisions.retain(|_, decision| !is_theirs(decision));
        for set in known.sets.values_mut() {
            set.take_if(|set| Arc::ptr_eq(set, ranks));
        }
    }

    fn kernels_win(&self, work: &Work, among: (&ChannelTable, &[usize], &Shape)) -> Option<Plan> {
        let request = &work.request;
        let by_kernels =
            self.router
                .plan_kernels(request, among, (request.bytes, work.partial_width));
        let by_the_host = self.router.plan(request, request.bytes).ok()?;
        let mut to_beat = by_the_host.predicted_time().as_secs_f64();
        let queuing_seconds = by_the_host.queuing_seconds_a_byte() * request.bytes as f64;
        if request.bytes <= LARGEST_BUCKET && queuing_seconds > to_beat / 2.0 {
            to_beat += (queuing_seconds - FREE_QUEUING_SECONDS).max(0.0);
        }
        (by_kernels.predicted_time().as_secs_f64() < to_beat).then_some(by_kernels)
    }

    /// A graph takes the host's plan, which a call must therefore leave prepared, whatever has run that call.
    fn prepare_to_capture(&self, request: &Request) -> Result<()> {
        if !self.router.is_proven(request)? {
            self.router.prepare(request)?;
        }
        Ok(())
    }

    fn are_idle_for_a_probe(&self, gpus: &[usize]) -> Result<bool> {
        let (runtime, scope) = (self.runtime(), &self.runtime().scope());
        for &gpu in gpus {
            if !runtime
                .device(gpu)?
                .nccl_queue(scope)?
                .stream()
                .is_idle_now(scope)
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// `None` if the set's kernels fail their probe.
    fn try_to_start(&self, set: &RankSet) -> Result<Option<Arc<AllRanks>>> {
        let made = match self.start_ranks(set) {
            Err(error) if error.is_fatal() => return Err(error),
            made => made.inspect_err(|error| tracing::info!(%error, "collectives on GPUs {:?} do not run as kernels", set.gpus)).ok(),
        };
        (self.own_ranks.known.lock().sets).insert(set.clone(), made.clone());
        Ok(made)
    }

    /// The wiring gives a first guess at the links, so that no memory is taken for kernels that would lose.
    fn decide(&self, work: &Work) -> Result<Decision> {
        let Some((gpus, shape)) = among_ranks(&work.request) else {
            return Ok(Decision::Host);
        };
        let set = RankSet::new(gpus, work.request.bytes);
        let known = self.own_ranks.known.lock();
        let (made, has_room) = (
            known.sets.get(&set).cloned(),
            known.sets.values().flatten().count() < MOST_SETS,
        );
        drop(known);
        let would_win = || {
            let guess = self.channels_among(&set, |from, to| {
                Ok(self.router.topology.peer_access(from, to))
            });
            guess.is_ok_and(|table| {
                self.kernels_win(work, (&table, &set.gpus, &shape))
                    .is_some()
            })
        };
        let ranks = match made {
            Some(made) => made,
            None if has_room && would_win() => {
                if !self.are_idle_for_a_probe(&set.gpus)? {
                    return Ok(Decision::HostForNow);
                }
                let made = self.try_to_start(&set)?;
                // Larger calls take other paths. Probing those now spares a later size the wait.
                let bytes = work.request.bytes.max(LARGEST_SMALL_CALL);
                self.prepare_to_capture(&Request {
                    bytes,
                    ..work.request.clone()
                })?;
                made
            }
            None => None,
        };
        let choice = ranks.and_then(|ranks| {
            let plan = self.kernels_win(work, (&ranks.ranks[0].table, &set.gpus, &shape))?;
            Some(Choice {
                ranks,
                shape: Arc::new(shape),
                route: plan.route(),
            })
        });
        if choice.is_some() {
            self.prepare_to_capture(&work.request)?;
        }
        Ok(choice.map_or(Decision::Host, Decision::Kernels))
    }

    /// It blocks the first time that kernels are the better way among some GPUs.
    pub(super) fn choose_kernels(&self, options: &Options, work: &Work) -> Result<Option<Choice>> {
        if let Some(decision) = self.decision_for(options, work) {
            return Ok(decision.kernels());
        }
        let (runtime, timeout) = (self.runtime(), self.runtime().timeout);
        // The ranks' streams may share hardware queues with work that hangs.
        if self.router.hung_probes() > 0 || runtime.has_hung_work(&runtime.scope()) {
            return Ok(None);
        }
        let Some(_guard) = self.own_ranks.setting_up.try_lock_for(timeout) else {
            return Err(Error::timeout(
                None,
                "another thread's probe of the rank kernel",
                timeout,
            ));
        };
        let decision = self.decide(work)?;
        if matches!(decision, Decision::HostForNow) {
            return Ok(None);
        }
        let mut known = self.own_ranks.known.lock();
        if known.decisions.len() >= MOST_DECISIONS {
            known.decisions.clear();
        }
        known.decisions.insert(work.clone(), decision);
        drop(known);
        Ok(self.decision_for(options, work).and_then(Decision::kernels))
    }

    /// The job's plan, if it runs as kernels. They are then ready.
    pub fn prepare_kernels(&self, options: &Options, job: &Job) -> Result<Option<Plan>> {
        let work = &Work::of(options, job);
        let plan = |Choice { ranks, shape, .. }| {
            let gpus = Vec::from_iter(ranks.ranks.iter().map(|rank| rank.device.gpu));
            let among = (&*ranks.ranks[0].table, &gpus[..], &*shape);
            (self.router).plan_kernels(
                &work.request,
                among,
                (job.total_bytes(), work.partial_width),
            )
        };
        Ok(self.choose_kernels(options, work)?.map(plan))
    }
}
