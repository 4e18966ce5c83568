//! What is asked in order to choose how ranks on one host reach each other.

use std::sync::Arc;
use std::time::Duration;

use super::inspect::Clock;
use super::state::Router;
use super::verdicts::Failure;
use crate::driver::ContextScope;
use crate::error::{Error, Result};
use crate::executor::Job;
use crate::memory::Region;
use crate::plan::Plan;
use crate::plan::kernels::ChannelTable;
use crate::plan::request::{End, Memory, Request};
use crate::plan::shape::Shape;
use crate::route::Route;

impl Router {
    pub fn is_disabled(&self, route: Route) -> bool {
        self.knowledge.read().disabled.contains(&route)
    }

    /// How long a request is expected to take, if it can be met. It does not load NCCL.
    pub fn predict(&self, request: &Request) -> Option<Duration> {
        let plan = crate::plan::plan(
            &self.topology,
            &self.knowledge.read(),
            &self.drafts,
            request,
            request.bytes,
        );
        plan.ok().map(|plan| plan.predicted_time())
    }

    /// The plan of a request's collective as kernels, with these channels among these GPUs. The shape names ranks,
    /// and `size` is the bytes, and the width of a partial result.
    pub fn plan_kernels(
        &self,
        request: &Request,
        among: (&ChannelTable, &[usize], &Shape),
        size: (usize, usize),
    ) -> Plan {
        crate::plan::plan_kernels(&self.topology, &self.knowledge.read(), request, among, size)
            .checked(self.executor.checking_that_works())
    }

    /// Whether a link from another process, which `time_link` times on as many bytes as `scratch`
    /// has, is clearly slower than this GPU's link to the host. It overwrites `scratch`.
    pub fn is_slower_than_the_host(
        &self,
        scope: &ContextScope,
        scratch: &Region,
        time_link: impl Fn() -> Result<Duration>,
    ) -> Result<bool> {
        let time_link = || time_link().map_err(Failure::Copy);
        let best = self.time_if_host_wins(scope, [scratch; 2], time_link);
        Ok(best?.is_some())
    }

    /// Runs a copy over a link that may hang, as a probe would, and says how long it took.
    pub fn time_as_a_probe(
        self: &Arc<Self>,
        scope: &ContextScope,
        request: &Request,
        job: &Job,
    ) -> Result<Duration> {
        // Memory of this kind may be another GPU's, which a peer has exported.
        if let End::Gpu(gpu, Memory::Other) = request.src {
            self.check_may_hang(scope, gpu)?;
        }
        let prepared = self.prepare(request)?;
        let job = Job {
            timeout: self.probe_timeout,
            ..*job
        };
        self.run_alone(scope, (&prepared.executable, &job), Clock::Gpu)
            .inspect_err(|_| _ = self.hung_probes())
            .map_err(Error::from)
    }
}
