//! Learning when any work is over, whether it is queued, started or captured.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use super::background_copy::BackgroundCopy;
use crate::device::{Carrier, Fence};
use crate::driver::{ContextScope, Wait};
use crate::error::{Error, Result};
use crate::lifetime::{Fences, Runtime};
use crate::router::Router;
use crate::sync::{LockRank, Mutex};

const OPERATION: &str = "a copy";

/// What stands for some work.
#[derive(Clone)]
pub(crate) enum Completion {
    /// It was over when its call returned.
    Over,
    Queued(Fence),
    InBackground(Arc<BackgroundCopy>),
    /// The jobs of a batch. Each is queued or in the background.
    All(Arc<[Completion]>),
    /// It is part of a caller's graph, on a stream of this GPU, and runs when that is launched.
    Captured(usize),
    /// Work that failed where no call could say so: a group's started message, or a job that could
    /// not be started, in a batch whose other jobs could not be stopped.
    Failed(Box<Error>),
}

impl From<Option<Fence>> for Completion {
    fn from(fence: Option<Fence>) -> Self {
        fence.map_or(Self::Over, Self::Queued)
    }
}

impl From<Vec<Completion>> for Completion {
    fn from(mut all: Vec<Completion>) -> Self {
        all.retain(|each| !matches!(each, Self::Over));
        if all.len() > 1 {
            Self::All(all.into())
        } else {
            all.pop().unwrap_or(Self::Over)
        }
    }
}

fn part_of_a_graph(gpu: usize) -> Error {
    Error::invalid(format!(
        "this copy was captured into a graph on GPU {gpu}, and runs only when that is launched; wait for the launch's stream instead"
    ))
}

/// The copy's [end](BackgroundCopy::end), or `None` after `timeout`. If it `restarts`, the timeout
/// counts from the copy's last progress, since a long copy is not a hung one.
pub(super) fn wait_until_queued(
    runtime: &Runtime,
    copy: &BackgroundCopy,
    timeout: Duration,
    restarts: bool,
) -> Option<Result<Fence>> {
    let driver = &runtime.driver;
    let mut started = driver.now();
    loop {
        if let Some(end) = copy.end() {
            return Some(end);
        } else if restarts {
            started = started.max(copy.last_progress());
        }
        let now = driver.now();
        let left = timeout.saturating_sub(now.saturating_sub(started));
        if left.is_zero() {
            return None;
        }
        driver.sleep(copy.interval(now, 64).min(left));
    }
}

impl Completion {
    /// The jobs of a batch, or else just itself.
    #[inline]
    fn jobs(&self) -> &[Self] {
        match self {
            Self::All(all) => all,
            Self::Over => &[],
            one => std::slice::from_ref(one),
        }
    }

    fn in_background(&self) -> Option<&BackgroundCopy> {
        match self {
            Self::InBackground(copy) => Some(copy),
            _ => None,
        }
    }

    /// The fence of one of its [jobs](Completion::jobs), or why there is none. `None` until all of it is queued.
    #[inline]
    fn end(&self) -> Option<Result<Cow<'_, Fence>>> {
        Some(match self {
            Self::Queued(fence) => Ok(Cow::Borrowed(fence)),
            Self::InBackground(copy) => copy.end()?.map(Cow::Owned),
            Self::Captured(gpu) => Err(part_of_a_graph(*gpu)),
            Self::Failed(error) => Err(Error::clone(error)),
            Self::Over | Self::All(_) => unreachable!("a job is one piece of work"),
        })
    }

    /// Those ends, without the jobs that were cancelled or captured, of which nothing more can be learned.
    #[inline]
    fn ends_to_watch(&self) -> impl Iterator<Item = Option<Result<Cow<'_, Fence>>>> {
        let running = (self.jobs().iter()).filter(|job| !matches!(job, Self::Captured(_)));
        (running.map(Self::end)).filter(|end| !matches!(end, Some(Err(Error::Cancelled { .. }))))
    }

    pub fn gpu(&self) -> Option<usize> {
        self.jobs().iter().find_map(|job| match job {
            Self::Queued(fence) => Some(fence.context().gpu),
            Self::Captured(gpu) => Some(*gpu),
            _ => job.in_background().map(|copy| copy.gpu),
        })
    }

    /// See [`Fence::with_patience`].
    pub fn with_patience(&self, timeout: Duration) -> Duration {
        match self {
            Self::Queued(fence) => fence.with_patience(timeout),
            _ => timeout,
        }
    }

    /// When some of the work was last seen to finish, if that is tracked.
    pub fn last_progress(&self) -> Duration {
        let copies = self.jobs().iter().filter_map(Self::in_background);
        copies
            .map(BackgroundCopy::last_progress)
            .max()
            .unwrap_or_default()
    }

    /// Whether the work may yet turn out to have failed, or has, while CUDA is still usable.
    #[inline]
    pub fn is_unconfirmed(&self) -> bool {
        (self.ends_to_watch()).any(|end| !matches!(end, Some(Ok(fence)) if !fence.is_unconfirmed()))
    }

    #[inline]
    pub(super) fn is_carried_only_by_kernels(&self) -> bool {
        matches!(self, Self::Queued(fence) if fence.is_carried_only_by(|carrier| matches!(carrier, Carrier::Kernels(_))))
    }

    /// Whether only a comparison of checksums can make it fail, and none of the instance's has yet found a difference.
    pub(super) fn fails_only_after_an_alarm(&self) -> bool {
        matches!(self, Self::Queued(fence) if fence.is_unconfirmed() && fence.is_carried_only_by(Carrier::fails_only_after_an_alarm))
    }

    /// Why the work has failed, as far as is known without asking the driver.
    pub fn failure(&self) -> Option<Error> {
        let mut ends = self.ends_to_watch().flatten();
        ends.find_map(|end| end.map_or_else(Some, |fence| fence.failure().cloned()))
    }

    /// Asks the driver about the unconfirmed fences once, which the two methods above then know of.
    pub(super) fn refresh(&self, scope: &ContextScope) {
        let fences = self.ends_to_watch().flatten().flatten();
        for fence in fences.filter(|fence| fence.is_unconfirmed()) {
            _ = fence.check(scope, Wait::Never);
        }
    }

    /// Whether the work has succeeded yet. It does not block.
    pub fn poll(&self, scope: &ContextScope) -> Result<bool> {
        let mut is_done = true;
        for job in self.jobs() {
            let Some(end) = job.end() else {
                scope.driver().polls_background_work();
                is_done = false;
                continue;
            };
            is_done &= end?.check(scope, Wait::Poll)?;
        }
        Ok(is_done)
    }

    /// Whether the work succeeds within `timeout`. Running out of time changes nothing.
    pub fn check_for(&self, runtime: &Runtime, timeout: Duration) -> Result<bool> {
        let started = runtime.driver.now();
        let left = || timeout.saturating_sub(runtime.driver.now() - started);
        for job in self.jobs() {
            if let Some(copy) = job.in_background() {
                wait_until_queued(runtime, copy, left(), false);
            }
            let has_passed = job
                .end()
                .map(|end| end?.check_for(&runtime.scope(), left()));
            if has_passed.transpose()? != Some(true) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Waits, and [gives up](Completion::give_up) if the work stands still for the timeout.
    pub fn wait(&self, runtime: &Runtime) -> Result<()> {
        let timeout = runtime.timeout;
        for job in self.jobs() {
            if let Some(copy) = job.in_background() {
                let end = wait_until_queued(runtime, copy, timeout, true);
                let fence = end.ok_or_else(|| copy.give_up(timeout))??;
                fence.wait(&runtime.scope(), OPERATION, timeout)?;
            } else if let Some(end) = job.end() {
                end?.wait_unless_cancelled(&runtime.scope(), OPERATION, timeout)?;
            }
        }
        Ok(())
    }

    /// Takes the work for hung, without blocking.
    pub fn give_up(&self, after: Duration) -> Error {
        let mut error = Error::timeout(self.gpu(), OPERATION, after);
        for job in self.jobs() {
            error = match job {
                _ if matches!(job.end(), Some(Ok(fence)) if fence.is_known_to_have_passed()) => {
                    error
                }
                Self::Queued(fence) => fence.give_up(OPERATION, after),
                Self::InBackground(copy) => copy.give_up(after),
                _ => job.failure().unwrap_or(error),
            };
        }
        error
    }

    /// The fences that a stream can wait for, which takes all of the work to be queued.
    pub fn fences(&self, router: &Router, scope: &ContextScope) -> Result<Fences> {
        let fence = |job: &Self| match job.in_background() {
            Some(copy) => Some(copy.queue_the_rest(router, scope)),
            None => Some(job.end()?.map(Cow::into_owned)),
        };
        self.jobs().iter().filter_map(fence).collect()
    }

    /// Queues no more of the work, and returns the fences of what is in flight.
    pub(super) fn stop(&self, runtime: &Runtime) -> Result<Fences> {
        let mut fences = Fences::new();
        for job in self.jobs() {
            if let Some(copy) = job.in_background() {
                copy.stop(runtime)?;
                fences.extend(copy.in_flight());
            } else if let Self::Queued(fence) = job {
                fences.push(fence.clone());
            }
        }
        Ok(fences)
    }

    /// Stops what has not been queued, and waits for the rest. Returns how many bytes are left out.
    pub fn cancel(&self, runtime: &Runtime) -> Result<usize> {
        let in_flight = self.stop(runtime)?;
        if let Self::All(all) = self {
            return all.iter().map(|each| each.cancel(runtime)).sum();
        } else if let Self::InBackground(copy) = self
            && let Some(Err(Error::Cancelled { done, total })) = copy.end()
        {
            for fence in in_flight {
                fence.wait(&runtime.scope(), OPERATION, runtime.timeout)?;
            }
            return Ok(total - done);
        }
        self.wait(runtime).map(|()| 0)
    }

    /// Drops a transfer's buffers once that is safe. They `are_tracked` if they see to it
    /// themselves that their memory outlives the work that is queued.
    pub fn drop_after(&self, runtime: &Runtime, buffers: Box<dyn Send>, are_tracked: bool) {
        match self {
            Self::Queued(fence) if !are_tracked => {
                runtime.drop_after(
                    fence.context().gpu,
                    buffers,
                    [fence.clone()].into_iter().collect(),
                );
            }
            Self::InBackground(copy) => copy.detach(runtime, buffers, are_tracked),
            Self::All(all) => {
                // The last job to be over drops them. The lock only makes them `Sync`.
                let shared = Arc::new(Mutex::new(LockRank::Leaf, buffers));
                for each in all.iter() {
                    each.drop_after(runtime, Box::new(shared.clone()), are_tracked);
                }
            }
            Self::Over | Self::Queued(_) | Self::Captured(_) | Self::Failed(_) => {}
        }
    }
}
