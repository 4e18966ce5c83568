//! From a request to a plan that is ready to run: plan, probe, and plan again until one holds.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Engine, Ready};
use crate::driver::codes::{NCCL_REMEDY, nccl_release};
use crate::error::{Error, Result};
use crate::plan::knowledge::Verdict;
use crate::plan::path::Path;
use crate::plan::request::Request;
use crate::plan::{self, Plan, Route};
use crate::runtime::{OLDEST_NCCL, guarded};

impl Engine {
    /// What would be chosen, as far as is known now.
    pub fn plan(&self, request: &Request, bytes: usize) -> Result<Plan> {
        // NCCL is hundreds of megabytes, so it is loaded only where it could be the choice.
        let plan = || plan::plan(&self.topology, &self.knowledge.read(), request, bytes);
        match plan() {
            Ok(chosen) if chosen.route() == Route::Nccl && self.nccl_failure().is_some() => plan(),
            outcome => outcome,
        }
    }

    /// Loads NCCL, and says why if it cannot be used.
    pub fn nccl_failure(&self) -> Option<String> {
        let library = if cfg!(feature = "nccl") {
            self.runtime.driver.nccl()
        } else {
            Err("gpuferry was built without its `nccl` feature".into())
        };
        let failure = match library.map(|nccl| nccl.version()) {
            Ok(Ok(OLDEST_NCCL..)) => None,
            Ok(Ok(version)) => {
                let (major, minor, patch) = nccl_release(version);
                Some(format!("NCCL {major}.{minor}.{patch} is too old; {NCCL_REMEDY}"))
            }
            Ok(Err(failure)) => {
                Some(Error::nccl(None, "asking for NCCL's version")(failure).to_string())
            }
            Err(reason) => Some(reason),
        };
        self.knowledge.write().nccl_failure.clone_from(&failure);
        failure
    }

    /// Blocks the first time that a kind of request is seen.
    pub fn ready(self: &Arc<Self>, request: &Request) -> Result<Arc<Ready>> {
        if let Some(ready) = self.ready.read().get(request) {
            return Ok(ready.clone());
        }
        let _setup = self.setup.lock();
        let _span = tracing::info_span!("prepare", src = %request.src, dst = request.destinations(), bytes = request.bytes).entered();
        let mut plan = match self.plan(request, request.bytes) {
            Err(error) if error.is_retryable() => {
                self.retry_unproven(request);
                self.plan(request, request.bytes)?
            }
            outcome => outcome?,
        };
        for gpu in request.end_gpus() {
            self.runtime.context(gpu)?;
        }
        while let Some(failed) = self.prove_all(plan.strands.iter().map(|strand| &strand.path))? {
            // With no pinned memory nothing can be probed, which is no fault of any route.
            plan = self.plan(request, request.bytes).map_err(|error| {
                if matches!(failed, Error::OutOfPinnedMemory { .. }) { failed } else { error }
            })?;
        }
        tracing::info!(route = %plan.route(), why = plan.reason(), "route chosen");
        let binding = self.runtime.binding();
        let lanes = plan
            .strands
            .iter()
            .map(|strand| self.lane(&binding, &strand.path))
            .collect::<Result<_>>()?;
        let ready = Arc::new(Ready { plan, lanes });
        self.ready.write().insert(request.clone(), ready.clone());
        Ok(ready)
    }

    /// Gives another chance to the request's paths that a timeout or a shortage left unproven.
    pub fn retry_unproven(&self, request: &Request) {
        let _setup = self.setup.lock();
        let is_named = |gpu| request.via.contains(&gpu) || request.end_gpus().any(|end| end == gpu);
        let mut knowledge = self.knowledge.write();
        let known = knowledge.verdicts.len();
        knowledge.verdicts.retain(|path, verdict| {
            !(matches!(verdict, Verdict::Unproven(_)) && path.gpus().all(is_named))
        });
        if knowledge.verdicts.len() < known {
            self.ready.write().clear();
        }
    }

    /// Probes what these paths rest on, up to the first failure, which it rules out and returns.
    pub fn prove_all<'a>(
        self: &Arc<Self>,
        paths: impl IntoIterator<Item = &'a Path>,
    ) -> Result<Option<Error>> {
        let _setup = self.setup.lock();
        for proof in paths.into_iter().flat_map(|path| path.proofs(&self.topology)) {
            if self.knowledge.read().has_passed(&proof) {
                continue;
            }
            match self.prove_under_deadline(&proof) {
                Ok(()) => _ = self.knowledge.write().verdicts.insert(proof, Verdict::Passed),
                Err(error) if error.is_fatal() => return Err(error),
                Err(error) => {
                    self.rule_out(&proof, &error);
                    return Ok(Some(error));
                }
            }
        }
        Ok(None)
    }

    fn prove_under_deadline(self: &Arc<Self>, path: &Path) -> Result<()> {
        let (runtime, driver) = (&self.runtime, &self.runtime.driver);
        path.gpus().try_for_each(|gpu| runtime.context(gpu).map(drop))?;
        let (started, setup_before) = (driver.now(), runtime.setup_time());
        let (engine, owned) = (self.clone(), path.clone());
        // Each wait inside has its own deadline. This one is for a call that blocks.
        let deadline = runtime.timeout.saturating_add(self.probe_timeout).saturating_mul(2);
        let outcome = guarded(
            driver,
            (path.gpus().next(), "a driver call in a probe"),
            deadline,
            move || engine.prove(&owned),
        );
        let probing = (driver.now() - started).saturating_sub(runtime.setup_time() - setup_before);
        self.probe_nanoseconds.fetch_add(probing.as_nanos() as u64, Ordering::Relaxed);
        outcome
    }
}
