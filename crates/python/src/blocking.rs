//! Runs the library's calls without the GIL, and so that Ctrl-C is answered.
//!
//! The library's waits cannot be cut short. So the main thread, which alone gets signals, hands a
//! call that may block to a worker. After Ctrl-C the worker finishes it alone, and owns all that it uses.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::failure::{Failure, Outcome};
use crate::held::release_due;
use crate::process::check_not_forked;

/// Each side spins for this long before it sleeps, since waking takes longer than a small copy.
const SPIN: Duration = Duration::from_micros(200);
const SIGNAL_INTERVAL: Duration = Duration::from_millis(20);

type Job = Box<dyn FnOnce() + Send>;

/// The worker, while it is idle. It ends when this is dropped.
static IDLE_WORKER: Mutex<Option<Sender<Job>>> = Mutex::new(None);

/// For a call that only queues work. It runs on this thread, which may be capturing a graph.
pub fn queue<R: Send>(py: Python, call: impl FnOnce() -> Outcome<R> + Send) -> Outcome<R> {
    check_not_forked()?;
    let outcome = py.detach(call);
    release_due(py);
    outcome
}

/// For a call that waits for a GPU.
pub fn wait<R: Send + 'static>(
    py: Python,
    call: impl FnOnce() -> Outcome<R> + Send + 'static,
) -> Outcome<R> {
    check_not_forked()?;
    if !is_main_thread() {
        return queue(py, call);
    }
    let idle = IDLE_WORKER.lock().take();
    let worker = match idle {
        Some(worker) => worker,
        None => start_worker()?,
    };
    let (sender, mut receiver) = mpsc::channel();
    _ = worker.send(Box::new(move || _ = sender.send(call())));
    loop {
        // A receiver is not `Sync`, so only a mutable borrow can leave the GIL.
        let receiver = &mut receiver;
        match py.detach(move || receive(receiver, SIGNAL_INTERVAL)) {
            Ok(outcome) => {
                *IDLE_WORKER.lock() = Some(worker);
                release_due(py);
                return outcome;
            }
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Failure::Other(
                    "gpuferry panicked, which is a bug; standard error says where".into(),
                ));
            }
        }
    }
}

fn is_main_thread() -> bool {
    // SAFETY: the call takes no argument.
    let thread = unsafe { libc::syscall(libc::SYS_gettid) };
    thread as u32 == std::process::id()
}

fn start_worker() -> Outcome<Sender<Job>> {
    let (sender, receiver) = mpsc::channel::<Job>();
    let run = move || {
        while let Ok(job) = receive(&receiver, Duration::MAX) {
            job();
        }
    };
    thread::Builder::new()
        .name("gpuferry".into())
        .spawn(run)
        .map_err(Failure::of_thread)?;
    Ok(sender)
}

fn receive<T>(receiver: &Receiver<T>, timeout: Duration) -> Result<T, RecvTimeoutError> {
    let started = Instant::now();
    while started.elapsed() < SPIN {
        match receiver.try_recv() {
            Ok(value) => return Ok(value),
            Err(TryRecvError::Empty) => thread::yield_now(),
            Err(TryRecvError::Disconnected) => break,
        }
    }
    receiver.recv_timeout(timeout)
}
