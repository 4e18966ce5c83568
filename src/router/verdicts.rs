//! Records what probes find, and when to ask again.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::state::{Retry, Router};
use crate::device::MOST_HUNG_PROBES;
use crate::error::Error;
use crate::plan::Plan;
use crate::plan::knowledge::{Refusal, Slowness};
use crate::plan::path::{Method, Path};
use crate::plan::request::Request;
use crate::route::Route;
use crate::topology::Topology;

/// Beyond this many, the verdicts on paths of several hops are forgotten. There are only so many
/// links, but broadcasts and relays combine them in very many ways.
pub(super) const MOST_VERDICTS: usize = 4096;
/// Each delay before a retry is four times the last, up to this.
const LONGEST_DELAY: Duration = Duration::from_secs(60);
const DELAY_AFTER_A_SHORTAGE: Duration = Duration::from_millis(10);
const DELAY_AFTER_A_SLOW_PROBE: Duration = Duration::from_secs(1);

/// Why a probe did not pass.
pub(super) enum Failure {
    /// We lacked a ring, a stream or memory, which says nothing about the path.
    Shortage(Error),
    /// The driver would not enable access, or load the kernel.
    Refused(Error),
    /// The copy itself failed, hung or delivered wrong bytes.
    Copy(Error),
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error().clone()
    }
}

impl Failure {
    /// Of a call that sets the path up.
    pub fn of_setup(error: Error) -> Self {
        if error.is_retryable() {
            Self::Shortage(error)
        } else {
            Self::Refused(error)
        }
    }

    pub fn error(&self) -> &Error {
        let (Self::Shortage(error) | Self::Refused(error) | Self::Copy(error)) = self;
        error
    }

    fn is_worth_a_retry(&self) -> bool {
        match self {
            Self::Shortage(_) => true,
            Self::Refused(_) => false,
            // A call that failed once says nothing about the link.
            Self::Copy(error) => error.is_retryable() || matches!(error, Error::Cuda { .. }),
        }
    }

    /// Why the path is ruled out, and what to do about it.
    fn explain(&self, path: &Path, topology: &Topology) -> String {
        let what = name(path, topology);
        let over_peers = path
            .hops
            .iter()
            .any(|hop| hop.method == Method::Peer && path.pair(hop).is_some());
        let suspects = if over_peers {
            "; the usual causes are the IOMMU and PCIe ACS"
        } else {
            ""
        };
        match self {
            Self::Shortage(error) => format!("{what} could not be probed yet: {error}"),
            Self::Copy(Error::Corrupted { .. }) => format!(
                "{what} failed its probe or check: it reported success and delivered wrong bytes{suspects}"
            ),
            Self::Copy(Error::Timeout { after, .. }) => format!(
                "{what} is unproven: it timed out after {after:?}, so it hangs or was queued behind other work{suspects}"
            ),
            Self::Refused(error) | Self::Copy(error) => format!("{what} failed its probe: {error}"),
        }
    }
}

fn name(path: &Path, topology: &Topology) -> String {
    match &path.hops[..] {
        [hop] if *path == Path::host_link(hop.by) => {
            format!("the link between GPU {} and the host", hop.by)
        }
        _ => path.describe(topology),
    }
}

impl Router {
    pub(super) fn note_passed(&self, path: &Path) {
        let mut retries = self.retries.lock();
        retries.remove(path);
        let mut knowledge = self.knowledge.write();
        if knowledge.passed.len() + knowledge.ruled_out.len() >= MOST_VERDICTS {
            let is_a_link = |path: &Path| path.hops.len() == 1;
            knowledge.passed.retain(is_a_link);
            knowledge.ruled_out.retain(|path, _| is_a_link(path));
            knowledge.slow.retain(|path, _| is_a_link(path));
            retries.retain(|path, _| is_a_link(path));
        }
        knowledge.ruled_out.remove(path);
        knowledge.passed.insert(path.clone());
        let was_slow = knowledge.slow.remove(path).is_some();
        drop(knowledge);
        drop(retries);
        if was_slow {
            self.plan_again_around(path);
        }
    }

    /// The path has delivered the right bytes, but could not be timed. What is known of its speed
    /// stands until it can.
    pub(super) fn note_untimed(&self, path: &Path) {
        let mut knowledge = self.knowledge.write();
        knowledge.ruled_out.remove(path);
        knowledge.passed.insert(path.clone());
        drop(knowledge);
        self.schedule_retry(path, |_| DELAY_AFTER_A_SLOW_PROBE, None);
    }

    /// The path delivered the right bytes at `rate`, where `expected` was due. It is timed again
    /// later, since a busy GPU can make a sound link look slow.
    pub(super) fn note_slow(&self, path: &Path, rate: f64, expected: f64) {
        let warning = format!(
            "{} is slow: its probe reached {:.2} GB/s, well below the {:.1} expected; unless the GPUs were busy, run `gpuferry doctor`",
            name(path, &self.topology),
            rate / 1e9,
            expected / 1e9,
        );
        tracing::warn!("{warning}");
        let mut knowledge = self.knowledge.write();
        knowledge.passed.insert(path.clone());
        knowledge
            .slow
            .insert(path.clone(), Slowness { rate, warning });
        drop(knowledge);
        self.schedule_retry(path, |_| DELAY_AFTER_A_SLOW_PROBE, None);
        self.plan_again_around(path);
    }

    /// Stops using a path whose copy has failed its check, or whose communicator has failed.
    pub fn rule_out_after_copy(&self, path: &Path, error: &Error) {
        self.rule_out(path, &Failure::Copy(error.clone()), None);
    }

    /// The same for each path on which a comparison of checksums has been seen to find a difference.
    #[inline]
    pub(super) fn rule_out_suspects(&self) {
        self.executor.suspects.drain(|path, error| {
            // What breaks one peer link, such as the IOMMU, often breaks the others, which a retry would take next.
            if path.has_peer_links(&self.topology) {
                self.knowledge
                    .write()
                    .passed
                    .retain(|other| !other.has_peer_links(&self.topology));
            }
            self.rule_out_after_copy(path, error);
        });
    }

    /// After a wrong result that could have come from any of a plan's paths. Their probes will tell which.
    pub fn probe_again(&self, plan: &Plan) {
        let mut knowledge = self.knowledge.write();
        for probe in plan
            .paths()
            .flat_map(|path| path.required_probes(&self.topology))
        {
            knowledge.passed.remove(&probe);
        }
        drop(knowledge);
        self.cache.invalidate(|_, _| true);
    }

    /// Records why a path cannot be trusted, and plans afresh from then on.
    pub(super) fn rule_out(&self, path: &Path, failure: &Failure, probe: Option<Weak<()>>) {
        let reason = failure.explain(path, &self.topology);
        tracing::warn!("{reason}");
        let has_hung = matches!(failure, Failure::Copy(Error::Timeout { .. }));
        let retryable = failure.is_worth_a_retry();
        let mut knowledge = self.knowledge.write();
        if has_hung {
            // A hung copy may have taken its GPUs' other streams with it.
            knowledge
                .passed
                .retain(|other| !other.gpus().any(|gpu| path.gpus().any(|hung| hung == gpu)));
        }
        knowledge.passed.remove(path);
        knowledge
            .ruled_out
            .insert(path.clone(), Refusal { reason, retryable });
        drop(knowledge);
        if has_hung {
            // Counting them also takes the streams behind them out of use, before a copy is given one.
            self.hung_probes();
            self.schedule_retry(path, |_| self.probe_timeout, probe);
        } else if retryable {
            // Most shortages have passed by the next copy.
            let delay = |attempts| {
                if attempts == 0 {
                    Duration::ZERO
                } else {
                    DELAY_AFTER_A_SHORTAGE
                }
            };
            self.schedule_retry(path, delay, None);
        }
        self.plan_again_around(path);
    }

    fn plan_again_around(&self, path: &Path) {
        self.cache
            .invalidate(|request, _| path.gpus().any(|gpu| request.names(gpu)));
    }

    /// `delay` is given the number of earlier attempts, and is then multiplied by four for each.
    fn schedule_retry(
        &self,
        path: &Path,
        delay: impl Fn(u32) -> Duration,
        blocked_probe: Option<Weak<()>>,
    ) {
        let now = self.runtime().driver.now();
        let mut retries = self.retries.lock();
        let attempts = retries.get(path).map_or(0, |retry| retry.attempts);
        let due = now
            + delay(attempts)
                .saturating_mul(4u32.saturating_pow(attempts))
                .min(LONGEST_DELAY);
        retries.insert(
            path.clone(),
            Retry {
                due: Some(due),
                attempts: attempts + 1,
                blocked_probe,
            },
        );
        self.next_retry
            .fetch_min(due.as_nanos() as u64, Ordering::Relaxed);
    }

    /// Has slow paths timed again when they are due, and lets the next copy probe unproven ones.
    #[inline]
    pub(super) fn retry_what_is_due(self: &Arc<Self>, request: &Request) {
        let next = self.next_retry.load(Ordering::Relaxed);
        // A forced route of one path gains nothing from this. If that path is unproven,
        // `prepare_anew` retries it at once.
        if next != u64::MAX && request.route.is_none_or(|route| route == Route::Multipath) {
            let now = self.runtime().driver.now();
            if next <= now.as_nanos() as u64 {
                self.retry_due_by(now);
            }
        }
    }

    #[cold]
    fn retry_due_by(self: &Arc<Self>, now: Duration) {
        let mut due = Vec::new();
        let mut retries = self.retries.lock();
        for (path, retry) in retries.iter_mut() {
            if retry.due.is_some_and(|time| time <= now) {
                retry.due = None;
                due.push((path.clone(), retry.blocked_probe.clone()));
            }
        }
        let next = retries.values().filter_map(|retry| retry.due).min();
        self.next_retry.store(
            next.map_or(u64::MAX, |time| time.as_nanos() as u64),
            Ordering::Relaxed,
        );
        drop(retries);

        for (path, probe) in due {
            // Another probe behind one that still hangs would only make the caller wait.
            if probe
                .as_ref()
                .is_some_and(|probe| self.still_hangs(&path, probe))
            {
                self.schedule_retry(&path, |_| self.probe_timeout, probe);
            } else if self.knowledge.read().passed.contains(&path) {
                self.time_again_in_background(path);
            } else {
                self.forget_verdict(&path);
            }
        }
    }

    /// How many streams hang on probes, on all GPUs.
    pub fn hung_probes(&self) -> usize {
        let scope = self.runtime().scope();
        let devices = self.runtime().devices();
        devices.map(|device| device.hung_probes(&scope)).sum()
    }

    fn still_hangs(&self, path: &Path, probe: &Weak<()>) -> bool {
        let scope = self.runtime().scope();
        let mut devices = self.runtime().devices();
        probe.strong_count() > 0
            || devices
                .any(|device| path.gpus().any(|gpu| gpu == device.gpu) && device.is_hung(&scope))
    }

    /// Lets a path be probed again, unless it has failed for good.
    fn forget_verdict(&self, path: &Path) {
        let mut knowledge = self.knowledge.write();
        knowledge.slow.remove(path);
        if knowledge
            .ruled_out
            .get(path)
            .is_some_and(|refusal| refusal.retryable)
        {
            knowledge.ruled_out.remove(path);
        }
        drop(knowledge);
        self.plan_again_around(path);
    }

    /// Gives another chance, due or not, to the request's paths that were left unproven.
    pub fn retry_unproven(&self, request: &Request) {
        let knowledge = self.knowledge.read();
        let mut unproven = Vec::new();
        for (path, refusal) in &knowledge.ruled_out {
            if refusal.retryable && path.gpus().all(|gpu| request.names(gpu)) {
                unproven.push(path.clone());
            }
        }
        drop(knowledge);
        let scope = self.runtime().scope();
        // The last probe that may hang on a GPU is kept for a link that has not been tried.
        let has_no_probe_to_spare = |path: &Path| {
            let mut devices = self.runtime().devices();
            let is_on_path = |gpu| path.hops.iter().any(|hop| hop.by == gpu);
            devices.any(|it| is_on_path(it.gpu) && it.hung_probes(&scope) + 1 >= MOST_HUNG_PROBES)
        };
        for path in unproven.iter().filter(|path| !has_no_probe_to_spare(path)) {
            self.forget_verdict(path);
        }
    }

    /// Forgets every verdict, good or bad.
    pub fn forget(&self) {
        self.executor.suspects.drain(|_, _| {});
        self.retries.lock().clear();
        let mut knowledge = self.knowledge.write();
        knowledge.passed.clear();
        knowledge.ruled_out.clear();
        knowledge.slow.clear();
        knowledge.collapsed.clear();
        knowledge.sound_together.clear();
        knowledge.nccl_failure = None;
        drop(knowledge);
        self.cache.invalidate(|_, _| true);
    }
}
