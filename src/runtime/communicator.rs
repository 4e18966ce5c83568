//! This process's ranks of one NCCL communicator. Nothing here blocks past a deadline.

use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Context;
use crate::driver::{Binding, Driver, Message, Nccl, NcclStatus, RankHandle, UniqueId};
use crate::error::{Error, Result};

/// Before 2.27.3 a non-blocking group's state lived in the thread that ended it, so a communicator
/// could not safely be used, or aborted, from another.
pub(crate) const OLDEST_NCCL: u32 = 22_703;

/// How long to wait for NCCL to let go of a communicator before leaving it to its threads.
const PARTING: Duration = Duration::from_secs(3);

pub(crate) struct Communicator {
    driver: Arc<dyn Driver>,
    ranks: Vec<(Arc<Context>, RankHandle)>,
    /// Whether the ranks have yet to be ended. A communicator takes one thread at a time.
    alive: Mutex<bool>,
    failure: OnceLock<Error>,
}

fn library(driver: &dyn Driver) -> Result<&dyn Nccl> {
    driver.nccl().map_err(|reason| Error::Unavailable { reason })
}

/// A group must be ended even after an error, and puts nothing on a stream until it is.
fn grouped(
    nccl: &dyn Nccl,
    binding: &Binding,
    operation: &'static str,
    calls: impl FnOnce() -> Result<()>,
) -> Result<()> {
    nccl.group_start().map_err(Error::nccl(None, operation))?;
    let (called, ended) = (calls(), nccl.group_end());
    binding.forget();
    called.and(ended.map_err(Error::nccl(None, operation)))
}

impl Communicator {
    /// Starts the given ranks of `size`. Without an id, they are all the ranks that there are.
    pub fn join(
        binding: &Binding,
        id: Option<UniqueId>,
        size: usize,
        members: Vec<(Arc<Context>, usize)>,
        timeout: Duration,
    ) -> Result<Arc<Self>> {
        const OPERATION: &str = "starting NCCL";
        let driver = members[0].0.driver.clone();
        let nccl = library(&*driver)?;
        let id = id.map_or_else(|| nccl.unique_id(), Ok).map_err(Error::nccl(None, OPERATION))?;
        // NCCL allocates as it starts.
        let gate = driver.launch_gate().for_blocking_call(timeout);
        let no_launch =
            gate.ok_or(Error::Timeout { gpu: None, operation: OPERATION, after: timeout })?;
        let mut ranks = Vec::new();
        let started = grouped(nccl, binding, OPERATION, || {
            for (context, rank) in members {
                binding.forget();
                context.call(binding, OPERATION, |_| Ok(()))?;
                let handle = nccl
                    .init_rank(&id, size, rank)
                    .map_err(Error::nccl(Some(context.gpu), OPERATION))?;
                ranks.push((context, handle));
            }
            Ok(())
        });
        let communicator = Arc::new(Self {
            driver: driver.clone(),
            ranks,
            alive: Mutex::new(true),
            failure: OnceLock::new(),
        });
        // Ranks elsewhere may take until the deadline to come, and may first need a launch of ours.
        let _no_launch = (communicator.ranks.len() == size).then_some(no_launch);
        match started.and_then(|()| communicator.settle(binding, OPERATION, timeout)) {
            Ok(()) => Ok(communicator),
            Err(error) => Err(communicator.fail(error)),
        }
    }

    pub fn gpus(&self) -> impl Iterator<Item = usize> {
        self.ranks.iter().map(|(context, _)| context.gpu)
    }

    /// The place of `gpu` among this process's ranks, and its handle.
    pub fn rank_on(&self, gpu: usize) -> (usize, RankHandle) {
        let index = self
            .gpus()
            .position(|other| other == gpu)
            .expect("a communicator is made for the GPUs that use it");
        (index, self.ranks[index].1)
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    fn are_ready(&self, binding: &Binding, operation: &'static str) -> Result<bool> {
        let nccl = library(&*self.driver)?;
        binding.forget();
        self.ranks.iter().try_fold(true, |all, (context, rank)| {
            Ok(nccl.is_ready(*rank).map_err(Error::nccl(Some(context.gpu), operation))? && all)
        })
    }

    fn settle(&self, binding: &Binding, operation: &'static str, timeout: Duration) -> Result<()> {
        let started = self.driver.now();
        while !self.are_ready(binding, operation)? {
            match self.driver.now() - started {
                waited if waited > timeout => {
                    return Err(Error::Timeout {
                        gpu: self.gpus().next(),
                        operation,
                        after: timeout,
                    });
                }
                waited if waited < Duration::from_micros(100) => std::thread::yield_now(),
                waited => self.driver.sleep((waited / 16).min(Duration::from_millis(10))),
            }
        }
        Ok(())
    }

    /// Queues messages that must make progress together. On return they are on their streams.
    pub fn post(&self, binding: &Binding, messages: &[Message], timeout: Duration) -> Result<()> {
        const OPERATION: &str = "queuing an NCCL message";
        let outcome = {
            // With one rank here, there is no moment at which only some have been launched.
            let _launching = match self.ranks.len() {
                1 => None,
                _ => Some(self.driver.launch_gate().for_launch(timeout).ok_or(Error::Timeout {
                    gpu: self.gpus().next(),
                    operation: "another thread's allocation, free or NCCL launch",
                    after: timeout,
                })?),
            };
            let alive = self.alive.lock();
            self.failure().cloned().map_or(Ok(()), Err)?;
            debug_assert!(*alive, "only the last owner closes a communicator");
            let nccl = library(&*self.driver)?;
            let post_all = || {
                messages
                    .iter()
                    .try_for_each(|&message| nccl.post(message))
                    .map_err(Error::nccl(self.gpus().next(), OPERATION))
            };
            grouped(nccl, binding, OPERATION, post_all)
                .and_then(|()| self.settle(binding, OPERATION, timeout))
        };
        outcome.map_err(|error| self.fail(error))
    }

    /// Looks for an error that NCCL has met in the background.
    pub fn check(&self, binding: &Binding) -> Result<()> {
        // Whoever holds the lock is polling for errors already.
        let polled = self
            .alive
            .try_lock()
            .filter(|alive| **alive)
            .map(|_alive| self.are_ready(binding, "an NCCL message"));
        match polled {
            Some(Err(error)) => Err(self.fail(error)),
            _ => self.failure().cloned().map_or(Ok(()), Err),
        }
    }

    /// Aborts every rank, which frees their streams, and returns the first error that befell them.
    pub fn fail(&self, error: Error) -> Error {
        let first = self.failure.get_or_init(|| error).clone();
        self.end(|nccl, _, rank| nccl.abort(rank));
        first
    }

    /// Ends the ranks in good order, so that what was sent still arrives. Their work must be over.
    pub fn close(&self) {
        self.end(|nccl, driver, rank| {
            let started = Instant::now();
            nccl.finalize(rank)?;
            while !nccl.is_ready(rank)? {
                if started.elapsed() > PARTING {
                    return nccl.abort(rank);
                }
                driver.sleep(Duration::from_micros(200));
            }
            nccl.destroy(rank)
        });
    }

    /// Each rank gets a thread: ending one can block until all of them are being ended, or for ever.
    fn end(&self, end_rank: fn(&dyn Nccl, &dyn Driver, RankHandle) -> NcclStatus) {
        if !self.alive.try_lock_for(PARTING).is_some_and(|mut alive| std::mem::take(&mut *alive)) {
            return;
        }
        let (running, all_ended) = mpsc::channel::<()>();
        for (context, rank) in self.ranks.iter().cloned() {
            let running = running.clone();
            _ = super::spawn(&self.driver, move || {
                // Ending a rank frees memory. It must go ahead even if a launch is stuck.
                let no_launch = context.driver.launch_gate().for_blocking_call(PARTING);
                _ = context.driver.set_current_context(context.handle);
                _ = context.driver.nccl().map(|nccl| end_rank(nccl, &*context.driver, rank));
                drop(no_launch);
                drop((context, running));
            });
        }
        drop(running);
        _ = all_ended.recv_timeout(PARTING);
    }
}
