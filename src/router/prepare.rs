//! From a request to a program that is ready to run: plan, probe, and plan again until one holds.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::cache::Prepared;
use super::probe::Speed;
use super::state::Router;
use super::verdicts::Failure;
use crate::device::{OLDEST_NCCL, spawn_on_a_timer, with_deadline};
use crate::driver::codes::{NCCL_REMEDY, nccl_release};
use crate::error::{Error, Result};
use crate::plan::path::Path;
use crate::plan::request::Request;
use crate::plan::{self, Plan};
use crate::program::Program;
use crate::route::Priority;

/// Other threads may keep changing the verdicts. After this many tries, a plan is used uncached.
const MOST_ATTEMPTS_TO_CACHE: usize = 3;

/// What probing a plan's paths came to.
enum Probed {
    AllPassed,
    /// One is slow, so another route may now be better.
    FoundSlow,
    RuledOut(Error),
}

impl Router {
    /// What would be chosen, as far as is known now.
    pub fn plan(&self, request: &Request, bytes: usize) -> Result<Plan> {
        self.rule_out_suspects();
        // NCCL is hundreds of megabytes, so it is loaded only where it could be the choice.
        let plan = || {
            plan::plan(
                &self.topology,
                &self.knowledge.read(),
                &self.drafts,
                request,
                bytes,
            )
            .map(|plan| plan.checked(self.executor.checking_that_works()))
        };
        match plan() {
            Ok(chosen) if chosen.paths().any(Path::uses_nccl) && self.nccl_failure().is_some() => {
                plan()
            }
            outcome => outcome,
        }
    }

    /// Loads NCCL, and says why if it cannot be used.
    pub fn nccl_failure(&self) -> Option<String> {
        let library = if cfg!(feature = "nccl") {
            self.runtime().driver.nccl()
        } else {
            Err("gpuferry was built without its `nccl` feature".into())
        };
        let failure = match library.map(|nccl| nccl.version()) {
            Ok(Ok(OLDEST_NCCL..)) => None,
            Ok(Ok(version)) => {
                let (major, minor, patch) = nccl_release(version);
                Some(format!(
                    "NCCL {major}.{minor}.{patch} is too old; {NCCL_REMEDY}"
                ))
            }
            Ok(Err(failure)) => {
                Some(Error::nccl(None, "asking for NCCL's version")(failure).to_string())
            }
            Err(reason) => Some(reason),
        };
        self.knowledge.write().nccl_failure.clone_from(&failure);
        failure
    }

    /// Gives back what NCCL holds. Only for an instance that no other thread uses, and that has no
    /// NCCL copy in flight.
    pub fn close_communicators(&self) {
        self.cache
            .invalidate(|_, prepared| prepared.plan.paths().any(Path::uses_nccl));
        for communicator in self.runtime().take_communicators() {
            communicator.close();
        }
    }

    /// Whether every path that the request would take has passed its probe.
    pub fn is_proven(&self, request: &Request) -> Result<bool> {
        self.rule_out_suspects();
        if self.cache.get(request).is_some() {
            return Ok(true);
        }
        let plan = self.plan(request, request.bytes)?;
        let knowledge = self.knowledge.read();
        let mut probes = plan
            .paths()
            .flat_map(|path| path.required_probes(&self.topology));
        Ok(probes.all(|probe| knowledge.passed.contains(&probe)))
    }

    /// Whether some route is left, counting unproven ones that are due for another probe.
    pub fn has_route(self: &Arc<Self>, request: &Request) -> bool {
        self.retry_what_is_due(request);
        !matches!(
            self.plan(request, request.bytes),
            Err(Error::NoRoute { .. })
        )
    }

    /// It blocks the first time that a kind of request is seen.
    #[inline]
    pub fn prepare(self: &Arc<Self>, request: &Request) -> Result<Arc<Prepared>> {
        self.rule_out_suspects();
        self.retry_what_is_due(request);
        if let Some(prepared) = self.cache.get(request) {
            match prepared.executable.failure() {
                None => return Ok(prepared),
                Some((path, error)) => self.rule_out_after_copy(path, error),
            }
        }
        self.prepare_anew(request)
    }

    #[cold]
    fn prepare_anew(self: &Arc<Self>, request: &Request) -> Result<Arc<Prepared>> {
        let _span = tracing::info_span!("prepare", src = %request.src, dst = request.destinations(), bytes = request.bytes).entered();
        let (mut attempts, mut is_first) = (0, true);
        let (mut last_failure, mut has_met_a_collapse) = (None, false);
        loop {
            let generation = self.cache.generation();
            let may_retry = std::mem::take(&mut is_first);
            let plan = match (self.plan(request, request.bytes), last_failure.take()) {
                // With no route left, those that are merely unproven get another chance at once.
                (Err(error), _) if may_retry && error.is_retryable() => {
                    self.retry_unproven(request);
                    continue;
                }
                // With no pinned memory nothing can be probed, which is no fault of any route.
                (Err(_), Some(error @ Error::OutOfPinnedMemory { .. })) => return Err(error),
                (outcome, _) => outcome?,
            };
            for gpu in request.end_gpus() {
                self.runtime().device(gpu)?;
            }
            if let Some(gpu) = request
                .end_gpus()
                .next()
                .filter(|_| self.topology.gpus().len() > 1)
            {
                let node = self.topology.gpu(gpu)?.numa_node();
                self.executor
                    .pin_first_ledgers(&self.runtime().scope(), gpu, node);
            }
            match self.probe_all(plan.paths())? {
                Probed::AllPassed => {}
                Probed::FoundSlow => continue,
                Probed::RuledOut(error) => {
                    last_failure = Some(error);
                    continue;
                }
            }
            // Where the host is no way round, the next plan takes the same links.
            if !has_met_a_collapse && self.would_collapse(request, &plan)? {
                has_met_a_collapse = true;
                continue;
            }
            // A graph or a transfer cannot use the CPU, and neither has time to load kernels or enable peers for another plan.
            if plan.reduces_on_the_cpu() {
                for is_captured in [true, false] {
                    _ = self.prepare(&Request {
                        is_captured,
                        may_use_the_cpu: is_captured,
                        ..request.clone()
                    });
                }
            }
            let scope = self.runtime().scope();
            let mut executable = self.executor.load(&scope, Program::compile(&plan))?;
            self.executor
                .add_checksums(&scope, &mut executable, &plan)?;
            if request.priority == Priority::Urgent {
                for gpu in plan.paths().flat_map(Path::gpus) {
                    let device = self.runtime().device(gpu)?;
                    device.expects_urgent_copies.store(true, Ordering::Relaxed);
                }
            }
            let prepared = Arc::new(Prepared { plan, executable });
            attempts += 1;
            if self.cache.insert(request, &prepared, generation)
                || attempts == MOST_ATTEMPTS_TO_CACHE
            {
                tracing::info!(route = %prepared.plan.route(), why = prepared.plan.reason(), "route chosen");
                return Ok(prepared);
            }
        }
    }

    /// Whether a plan that has passed its probes takes peer links which it had better avoid.
    fn would_collapse(self: &Arc<Self>, request: &Request, plan: &Plan) -> Result<bool> {
        if !request.may_avoid_peers() || !plan.paths().any(|it| it.has_peer_links(&self.topology)) {
            return Ok(false);
        }
        self.peers_collapse(&plan.paths().flat_map(Path::gpus).collect::<Vec<_>>())
    }

    /// Probes these paths and the links that they use, and returns the first failure.
    pub fn require_sound<'a>(
        self: &Arc<Self>,
        paths: impl IntoIterator<Item = &'a Path> + Clone,
    ) -> Result<()> {
        loop {
            match self.probe_all(paths.clone())? {
                Probed::AllPassed => return Ok(()),
                Probed::FoundSlow => {}
                Probed::RuledOut(error) => return Err(error),
            }
        }
    }

    /// Probes these paths and the links that they use, up to the first that fails or is slow. Those
    /// that have passed are skipped before their pair is locked, so they never wait for a probe.
    fn probe_all<'a>(
        self: &Arc<Self>,
        paths: impl IntoIterator<Item = &'a Path>,
    ) -> Result<Probed> {
        let has_passed = |path: &Path| self.knowledge.read().passed.contains(path);
        for path in paths
            .into_iter()
            .flat_map(|path| path.required_probes(&self.topology))
        {
            if has_passed(&path) {
                continue;
            }
            let was_ruled_out = self.knowledge.read().ruled_out.contains_key(&path);
            let _guard = self.take_pairs([&path], self.probe_deadline())?;
            // Another thread may have probed it while this one waited.
            let refusal = self.knowledge.read().ruled_out.get(&path).cloned();
            if let Some(refusal) = refusal.filter(|_| !was_ruled_out) {
                return Ok(Probed::RuledOut(Error::unavailable(refusal.reason)));
            } else if has_passed(&path) {
                continue;
            }
            match self.probe_and_note(&path)? {
                Probed::AllPassed => {}
                other => return Ok(other),
            }
        }
        Ok(Probed::AllPassed)
    }

    /// For a whole probe, in case a driver call in it never returns. Its waits have shorter ones.
    pub(super) fn probe_deadline(&self) -> std::time::Duration {
        self.runtime()
            .timeout
            .saturating_add(self.probe_timeout)
            .saturating_mul(2)
    }

    /// Probes a path that has passed, for its speed. Copies keep their plans meanwhile.
    pub(super) fn time_again_in_background(self: &Arc<Self>, path: Path) {
        let router = self.clone();
        let time_again = move || {
            let guard = router.take_pairs([&path], router.probe_deadline());
            if let Err(error) = guard.and_then(|_guard| router.probe_and_note(&path)) {
                tracing::warn!(%error, "a slow path could not be timed again");
            }
        };
        if let Err(error) = spawn_on_a_timer(&self.runtime().driver, time_again) {
            tracing::warn!(%error, "a slow path could not be timed again");
        }
    }

    /// Runs `work` within a probe's deadline, and counts its time as probing.
    pub(super) fn as_a_probe<T: Send + 'static>(
        self: &Arc<Self>,
        gpu: Option<usize>,
        work: impl FnOnce(&Self) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let (runtime, router) = (self.runtime(), self.clone());
        let (started, setup_before) = (runtime.driver.now(), runtime.setup_time());
        let (operation, work) = ("a driver call in a probe", move || work(&router));
        let outcome = with_deadline(&runtime.driver, gpu, operation, self.probe_deadline(), work);
        let taken =
            (runtime.driver.now() - started).saturating_sub(runtime.setup_time() - setup_before);
        self.probe_nanoseconds
            .fetch_add(taken.as_nanos() as u64, Ordering::Relaxed);
        outcome.unwrap_or_else(|error| Err(Failure::Copy(error)))
    }

    fn probe_and_note(self: &Arc<Self>, path: &Path) -> Result<Probed> {
        let runtime = self.runtime();
        let is_running = Arc::new(());
        let probe = Arc::downgrade(&is_running);
        let mut outcome = Ok(Speed::Fine);
        for gpu in path.gpus() {
            if outcome.is_ok()
                && let Err(error) = runtime.device(gpu)
            {
                outcome = Err(Failure::Copy(error));
            }
        }
        if outcome.is_ok() {
            let owned = path.clone();
            outcome = self.as_a_probe(path.gpus().next(), move |router| {
                let _is_running = is_running;
                router.probe(&owned)
            });
        }
        match outcome {
            Ok(Speed::Fine) => {
                self.note_passed(path);
                Ok(Probed::AllPassed)
            }
            Ok(Speed::Unknown) => {
                self.note_untimed(path);
                Ok(Probed::AllPassed)
            }
            // It was only being timed again, and a shortage takes nothing from its earlier probe.
            Err(Failure::Shortage(_)) if self.knowledge.read().passed.contains(path) => {
                self.note_untimed(path);
                Ok(Probed::AllPassed)
            }
            Ok(Speed::Slow { rate, expected }) => {
                self.note_slow(path, rate, expected);
                Ok(Probed::FoundSlow)
            }
            Err(failure) if failure.error().is_fatal() => Err(failure.error().clone()),
            Err(failure) => {
                self.rule_out(path, &failure, Some(probe));
                Ok(Probed::RuledOut(failure.error().clone()))
            }
        }
    }
}
