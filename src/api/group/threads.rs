//! A group's own threads, which make the calls that must not block their caller.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::ThreadId;

use foldhash::HashMap;

use crate::device::spawn;
use crate::error::{Error, Result};
use crate::lifetime::Runtime;
use crate::peers::{Cancellation, Lane};

/// Calls on one thread run in order, and wait for no other thread's.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum GroupThread {
    /// For the messages to a rank, or for those from it.
    Lane(usize, Lane),
    /// For a wait until some rank is sending.
    Listener,
}

type Task = Box<dyn FnOnce() + Send>;

struct Thread {
    tasks: mpsc::Sender<Task>,
    /// How many tasks have not ended.
    unfinished: Arc<AtomicUsize>,
    id: Arc<OnceLock<ThreadId>>,
}

/// Each thread starts with its first task.
pub(super) struct Threads {
    runtime: Arc<Runtime>,
    gpu: usize,
    started: HashMap<GroupThread, Thread>,
    /// Ends the task that waits for a message without limit, if there is one.
    pub listening: Option<Arc<Cancellation>>,
}

impl Thread {
    fn start(runtime: &Runtime, gpu: usize) -> Result<Self> {
        let (tasks, queued) = mpsc::channel::<Task>();
        let context = runtime.device(gpu)?.handle;
        let driver = runtime.driver.clone();
        let (id, unfinished) = (Arc::new(OnceLock::new()), Arc::<AtomicUsize>::default());
        let (own_id, count) = (id.clone(), unfinished.clone());
        spawn(&runtime.driver, move || {
            _ = own_id.set(std::thread::current().id());
            // A failed message's cudarc slice is dropped here, and frees itself in this context.
            _ = driver.set_current_context(context);
            for task in queued {
                // A task ends by waking a future, which runs the executor's code.
                _ = catch_unwind(AssertUnwindSafe(task));
                count.fetch_sub(1, Ordering::SeqCst);
            }
        })?;
        Ok(Self {
            tasks,
            unfinished,
            id,
        })
    }

    fn run(&self, task: Task) {
        self.unfinished.fetch_add(1, Ordering::SeqCst);
        _ = self.tasks.send(task);
    }

    fn is_busy(&self) -> bool {
        self.unfinished.load(Ordering::SeqCst) > 0
    }

    /// A waker that runs on the thread itself cannot wait for it.
    fn finish(&self) {
        if self.is_busy() && self.id.get() != Some(&std::thread::current().id()) {
            let (reached, wait) = mpsc::channel::<()>();
            self.run(Box::new(move || drop(reached)));
            _ = wait.recv();
        }
    }
}

impl Threads {
    pub fn new(runtime: &Arc<Runtime>, gpu: usize) -> Self {
        Self {
            runtime: runtime.clone(),
            gpu,
            started: HashMap::default(),
            listening: None,
        }
    }

    /// An `Incoming` borrows its group, so it has been dropped or forgotten by the group's next call.
    pub fn stop_listening(&self) {
        if let Some(listening) = &self.listening {
            listening.cancel();
        }
    }

    /// Runs `task` after the thread's earlier ones. After an error the task has been dropped.
    pub fn run(&mut self, worker: GroupThread, task: Task) -> Result<()> {
        self.stop_listening();
        self.listening = None;
        if !self.started.contains_key(&worker) {
            self.started
                .insert(worker, Thread::start(&self.runtime, self.gpu)?);
        }
        self.started[&worker].run(task);
        Ok(())
    }

    /// Those that have a task which has not ended.
    pub fn busy(&self) -> Vec<GroupThread> {
        let busy = self.started.iter().filter(|(_, thread)| thread.is_busy());
        busy.map(|(&name, _)| name).collect()
    }

    /// Waits until these threads' messages have been queued, or have failed. Each has a deadline.
    pub fn finish(&self, workers: impl IntoIterator<Item = GroupThread>) {
        self.stop_listening();
        for thread in workers
            .into_iter()
            .filter_map(|worker| self.started.get(&worker))
        {
            thread.finish();
        }
    }
}

/// Runs calls that may block until another of them has begun: the first on this thread, and each other on its own.
/// It gives the first error, once all are over.
pub(super) fn side_by_side(
    mut calls: impl Iterator<Item = impl FnOnce() -> Result<()> + Send>,
) -> Result<()> {
    let Some(first) = calls.next() else {
        return Ok(());
    };
    std::thread::scope(|threads| {
        let start = |call| std::thread::Builder::new().spawn_scoped(threads, call);
        let others: std::io::Result<Vec<_>> = calls.map(start).collect();
        let others = others.map_err(Error::of_system("starting a thread"))?;
        let mut outcome = first();
        for other in others {
            outcome = outcome.and(other.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        outcome
    })
}
