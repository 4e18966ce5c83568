//! Makes a program ready to be checked, and keeps the paths on which its comparisons find differences.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::device::{Blame, Context};
use crate::driver::ContextScope;
use crate::driver::checksum_arguments::MOST_MEMBERS;
use crate::error::{Error, Result};
use crate::executor::bind::{Executable, Executor};
use crate::lifetime::MemberGpus;
use crate::plan::path::{Location, Method, Path};
use crate::plan::schedule::Schedule;
use crate::plan::{Checking, Plan};
use crate::program::Crossings;
use crate::route::Route;
use crate::sync::{LockRank, Mutex};

/// What it takes to compare a program's checksums.
pub(crate) struct Checked {
    pub(in crate::executor) crossings: Arc<Crossings>,
    pub(in crate::executor) blame: Blame,
    /// See [`Plan::unchecked_seconds_a_byte`].
    pub(super) seconds_a_byte: f64,
}

/// The paths that have delivered wrong bytes, until the router rules them out. Whoever notices may be holding any lock.
pub(crate) struct Suspects {
    paths: Mutex<Vec<(Path, Error)>>,
    has_any: AtomicBool,
}

impl Suspects {
    pub(in crate::executor) fn new() -> Arc<Self> {
        Arc::new(Self {
            paths: Mutex::new(LockRank::Leaf, Vec::new()),
            has_any: AtomicBool::new(false),
        })
    }

    /// Adds the path's peer links too, since another plan would take those in another way.
    pub fn add(&self, path: &Path, error: &Error) {
        let over_peers = path
            .hops
            .iter()
            .filter(|hop| matches!(hop.method, Method::Peer | Method::Reduce));
        let links = over_peers
            .filter_map(|hop| path.pair(hop))
            .map(|(from, to)| Path::peer_link(from, to));
        let mut paths = self.paths.lock();
        for path in links.chain([path.clone()]) {
            if !paths.iter().any(|known| known.0 == path) {
                paths.push((path, error.clone()));
            }
        }
        self.has_any.store(true, Ordering::Release);
    }

    /// Another thread may still be ruling the last ones out, so they stay until `rule_out` has been given them.
    #[inline]
    pub fn drain(&self, mut rule_out: impl FnMut(&Path, &Error)) {
        while self.has_any.load(Ordering::Acquire) {
            let first = self.paths.lock().first().cloned();
            first
                .as_ref()
                .inspect(|(path, error)| rule_out(path, error));
            let mut paths = self.paths.lock();
            paths.retain(|known| first.as_ref().is_none_or(|first| first.0 != known.0));
            self.has_any.store(!paths.is_empty(), Ordering::Release);
        }
    }
}

fn blame(
    crossings: Arc<Crossings>,
    route: Route,
    schedules: Vec<Arc<Schedule>>,
    suspects: Arc<Suspects>,
) -> Blame {
    Arc::new(move |links| {
        let gpus_of = |link: [usize; 2]| link.map(|member| crossings.members[member].gpu);
        let [src, dst] = gpus_of(links[0]);
        let name = |gpu: Option<usize>| gpu.map_or("the CPU".into(), |gpu| format!("GPU {gpu}"));
        let error = Error::corrupted(name(src), name(dst), dst.or(src)).on_route(Some(route));
        for (summed, schedule) in crossings.pipelines.iter().zip(&schedules) {
            let taken = summed.paths.iter().filter(|(link, _)| links.contains(link));
            taken.for_each(|&(_, path)| suspects.add(&schedule.paths[path], &error));
            // A kernel that reads a peer's memory takes a path that is no copy's.
            let is_bad = |(from, to)| {
                links
                    .iter()
                    .any(|&link| gpus_of(link) == [Some(from), Some(to)])
            };
            for path in &schedule.paths {
                if path
                    .hops
                    .iter()
                    .any(|hop| hop.method == Method::Reduce && path.pair(hop).is_some_and(is_bad))
                {
                    suspects.add(path, &error);
                }
            }
        }
        error
    })
}

impl Crossings {
    pub(in crate::executor) fn gpus(&self) -> MemberGpus {
        self.members.iter().map(|member| member.gpu).collect()
    }
}

impl Executor {
    /// What was asked for, less what takes a kernel once one could not be loaded.
    pub fn checking_that_works(&self) -> Checking {
        match self.checking {
            Checking::Crossings if self.says_it_cannot_check.is_completed() => Checking::Off,
            checking => checking,
        }
    }

    /// Says whether the GPU can run the kernel. The first time that one cannot, the log says so.
    pub(in crate::executor) fn load_checksum_kernel(&self, gpu: usize) -> Result<bool> {
        if self.runtime.device(gpu)?.has_checksum_kernel() {
            return Ok(true);
        }
        let load =
            |context: &Context, scope: &ContextScope| context.checksum_kernel(scope).map(drop);
        match self.load_with_deadline(gpu, "loading the checksum kernel", load) {
            Ok(()) => Ok(true),
            Err(error @ Error::Timeout { .. }) => Err(error),
            Err(error) if error.is_retryable() || error.is_fatal() => Err(error),
            Err(error) => {
                self.says_it_cannot_check.call_once(|| {
                    tracing::warn!(%error, "bytes that cross between GPUs are not checked, since no kernel can be loaded; `verify(true)` reads them back instead");
                });
                Ok(false)
            }
        }
    }

    /// To be called before a probe, whose rings may take all the memory that the system will pin.
    pub fn pin_first_ledgers(&self, scope: &ContextScope, gpu: usize, node: Option<u32>) {
        if self.checking != Checking::Off {
            _ = self.ledgers.start(scope, (Location::Host(node), gpu));
        }
    }

    /// Does all that checking the calls of one rank among `size` would otherwise block for, and says whether they can be checked.
    pub fn prepare_to_check_a_rank(
        &self,
        scope: &ContextScope,
        gpu: usize,
        size: usize,
    ) -> Result<bool> {
        let can_check = self.load_checksum_kernel(gpu)?;
        if can_check {
            let gpus = (0..size.min(MOST_MEMBERS)).map(|member| (member == 0).then_some(gpu));
            self.ledgers.reserve(scope, gpus.collect(), 1)?;
        }
        Ok(can_check)
    }

    /// From now on, jobs that run the program compare their checksums, if this instance does and its GPUs can.
    pub fn add_checksums(
        &self,
        scope: &ContextScope,
        executable: &mut Executable,
        plan: &Plan,
    ) -> Result<()> {
        let pipelines = &executable.program.pipelines;
        if self.checking != Checking::Off
            && pipelines
                .iter()
                .any(|each| each.schedule.shape.gpus().len() >= MOST_MEMBERS)
        {
            return Err(Error::invalid(format!(
                "one call reaches up to {} GPUs; make several",
                MOST_MEMBERS - 1
            )));
        }
        let Some(crossings) = Crossings::of(pipelines, self.checking).map(Arc::new) else {
            return Ok(());
        };
        for gpu in crossings.gpus().into_iter().flatten() {
            if !self.load_checksum_kernel(gpu)? {
                return Ok(());
            }
        }
        self.ledgers.reserve(scope, crossings.gpus(), 1)?;
        let schedules = pipelines.iter().map(|pipeline| pipeline.schedule.clone());
        executable.checked = Some(Checked {
            blame: blame(
                crossings.clone(),
                plan.route(),
                schedules.collect(),
                self.suspects.clone(),
            ),
            crossings,
            seconds_a_byte: plan.unchecked_seconds_a_byte(),
        });
        Ok(())
    }
}
