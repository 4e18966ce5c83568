//! Finalizing, destroying and aborting communicators.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use crate::communicator::{Communicator, Handle, Rank, Server};
use crate::export::exports;
use crate::failure::{Failure, IN_PROGRESS, Result, SYSTEM_ERROR};
use crate::forming::spawn;
use crate::{grouping, nvidia, settings};

/// An abort gives the rank's own calls so long to end by themselves.
const GRACE: Duration = Duration::from_millis(100);
/// An abort waits so long for the rank's memory to be freed. A free waits for all of the GPU's work, which may never end.
const LONGEST_RELEASE: Duration = Duration::from_secs(5);

fn finalize(rank: &Rank) -> Result {
    let timeout = settings::timeout()?;
    if rank.lock()?.is_idle_within(timeout)? {
        return Ok(());
    }
    Err(Failure::new(
        SYSTEM_ERROR,
        format!("its calls did not finish within {timeout:?}; abort the communicator"),
    ))
}

/// cudarc aborts every communicator that it drops. So a rank whose calls are over only leaves, and its peers finish theirs.
fn abort(rank: Arc<Rank>) -> Result {
    let idle = (rank.group.try_lock()).and_then(|mut group| {
        group.take_if(|group| matches!(group.is_idle_within(GRACE), Ok(true)))
    });
    if idle.is_none() {
        rank.watchdog.abort();
    }
    grouping::finish(move || {
        let (released, wait) = mpsc::channel::<()>();
        spawn(move || {
            let busy = rank.group.lock().take();
            drop((idle, busy, released));
        })?;
        _ = wait.recv_timeout(LONGEST_RELEASE);
        Ok(())
    })
}

/// Lets the handle go, unless the caller is to poll NVIDIA's library with it.
fn unregister_after(communicator: &Communicator, outcome: Result) -> Result {
    if !matches!(&outcome, Err(failure) if failure.code == IN_PROGRESS) {
        communicator.unregister();
    }
    outcome
}

exports! {
    fn ncclCommFinalize(comm: Handle) {
        if comm == Handle::NULL {
            return Ok(());
        }
        match Communicator::of(comm)?.server()? {
            Server::Gpuferry(rank) => {
                let rank = rank.clone();
                grouping::finish(move || finalize(&rank))
            }
            &Server::Nvidia(comm) => nvidia::forward!(ncclCommFinalize(comm: Handle)),
        }
    }

    fn ncclCommDestroy(comm: Handle) {
        if comm == Handle::NULL {
            return Ok(());
        }
        let communicator = Communicator::of(comm)?;
        if let Ok(&Server::Nvidia(comm)) = communicator.server() {
            return unregister_after(&communicator, nvidia::forward!(ncclCommDestroy(comm: Handle)));
        }
        grouping::finish(move || {
            if let Ok(Server::Gpuferry(rank)) = communicator.server() {
                // Another thread can abort this wait, and not the one in the drop. A failure does not keep the rank alive.
                _ = finalize(rank).inspect_err(|failure| failure.report("ncclCommDestroy"));
                let group = rank.group.lock().take();
                drop(group);
            }
            unregister_after(&communicator, Ok(()))
        })
    }

    fn ncclCommAbort(comm: Handle) {
        if comm == Handle::NULL {
            return Ok(());
        }
        let communicator = Communicator::of(comm)?;
        communicator.canceller.cancel();
        let outcome = match communicator.server() {
            Ok(Server::Gpuferry(rank)) => abort(rank.clone()),
            Ok(&Server::Nvidia(comm)) => nvidia::forward!(ncclCommAbort(comm: Handle)),
            Err(_) => Ok(()),
        };
        unregister_after(&communicator, outcome)
    }
}
