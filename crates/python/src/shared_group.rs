//! A group as Python's threads share it: they take turns, and one can end another's wait.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use gpuferry::{Canceller, Error};
use parking_lot::Mutex;

use crate::failure::{Failure, Outcome};
use crate::instance::Handle;

pub struct SharedGroup {
    /// `None` once it is closed. Calls from several threads take turns.
    group: Mutex<Option<gpuferry::Group>>,
    waits: Mutex<Waits>,
    /// A call has raised, and its peers may have gone through with it all the same.
    is_out_of_step: AtomicBool,
    pub handle: Arc<Handle>,
}

/// Lets other threads cancel waits for a message, also those that have yet to get their turn.
#[derive(Default)]
struct Waits {
    cancels: u64,
    current: Option<Canceller>,
}

impl SharedGroup {
    pub fn new(handle: Arc<Handle>, group: gpuferry::Group) -> Self {
        Self {
            group: Mutex::new(Some(group)),
            waits: Mutex::default(),
            is_out_of_step: AtomicBool::new(false),
            handle,
        }
    }

    pub fn close(&self) -> Outcome<()> {
        let group = self.group.lock().take();
        Ok(group.map_or(Ok(()), gpuferry::Group::close)?)
    }

    pub fn cancels(&self) -> u64 {
        self.waits.lock().cancels
    }

    pub fn with_group<R>(
        &self,
        call: impl FnOnce(&mut gpuferry::Group) -> Outcome<R>,
    ) -> Outcome<R> {
        match &mut *self.group.lock() {
            Some(group) => {
                if self.is_out_of_step.load(Ordering::SeqCst) {
                    group.abort();
                }
                call(group)
            }
            None => Err(Failure::argument(
                "this group has been closed; join a new one",
            )),
        }
    }

    /// Ends the group now, or before its next call if another thread is in one.
    pub fn abort(&self) {
        self.is_out_of_step.store(true, Ordering::SeqCst);
        if let Some(group) = self
            .group
            .try_lock()
            .as_deref_mut()
            .and_then(Option::as_mut)
        {
            group.abort();
        }
    }

    pub fn cancel(&self) {
        let mut waits = self.waits.lock();
        waits.cancels += 1;
        if let Some(current) = waits.current.take() {
            current.cancel();
        }
    }

    /// It is cancelled at once if `cancels` is no longer their count.
    pub fn wait_for_message(
        &self,
        from: Option<usize>,
        timeout: Option<Duration>,
        cancels: u64,
    ) -> Outcome<(usize, usize)> {
        self.with_group(|group| {
            let (canceller, wait): (_, Box<dyn FnOnce() -> _>) = match from {
                Some(rank) => {
                    let incoming = group.incoming(rank);
                    (
                        incoming.canceller(),
                        Box::new(move || Ok((rank, incoming.wait()?))),
                    )
                }
                None => {
                    let incoming = group.incoming_from_any();
                    (incoming.canceller(), Box::new(|| incoming.wait()))
                }
            };
            let mut waits = self.waits.lock();
            waits.current = Some(canceller.clone());
            if waits.cancels != cancels {
                canceller.cancel();
            }
            drop(waits);
            let (_is_waiting, has_ended) = mpsc::channel::<()>();
            if let Some(timeout) = timeout {
                let timer = std::thread::Builder::new().spawn(move || {
                    _ = has_ended.recv_timeout(timeout);
                    canceller.cancel();
                });
                timer.map_err(Failure::of_thread)?;
            }
            let sender = from.map_or("the other ranks".into(), |rank| format!("rank {rank}"));
            match (wait(), timeout) {
                (Err(Error::WaitCancelled { .. }), Some(timeout))
                    if self.waits.lock().cancels == cancels =>
                {
                    Err(Failure::TimedOut(format!(
                        "{sender} sent nothing within {timeout:?}; wait again, or give no timeout"
                    )))
                }
                (outcome, _) => Ok(outcome?),
            }
        })
    }
}

/// Leaving waits for queued calls. A destructor can answer no signal, and may hold the GIL, so it leaves that to a thread.
impl Drop for SharedGroup {
    fn drop(&mut self) {
        if let Some(group) = self.group.get_mut().take() {
            let kept = (group, Arc::clone(&self.handle));
            _ = std::thread::Builder::new()
                .name("gpuferry".into())
                .spawn(move || drop(kept));
        }
    }
}
