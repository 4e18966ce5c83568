//! Keeps a process that exits from losing the sends that it has started, or the calls that it has queued. `exit` drops no group.

use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::peers::Member;

/// A process may be exiting after an error, with a call that its peers will never match. Its launcher is waiting to learn of that.
const LONGEST_DRAIN: Duration = Duration::from_secs(60);

/// What one process has yet to finish.
struct Unfinished {
    process: u32,
    started_sends: usize,
    /// Those whose calls may be kernels.
    members: Vec<Weak<Member>>,
}

static UNFINISHED: Mutex<Unfinished> = Mutex::new(Unfinished::of(0));
static SEND_ENDED: Condvar = Condvar::new();

impl Unfinished {
    const fn of(process: u32) -> Self {
        Self {
            process,
            started_sends: 0,
            members: Vec::new(),
        }
    }
}

extern "C" fn finish_at_exit() {
    // A forked child has none of the threads, and may have been given the lock while it was held.
    let unfinished = UNFINISHED.try_lock_for(Duration::from_millis(100));
    let Some(mut unfinished) = unfinished.filter(|it| it.process == std::process::id()) else {
        return;
    };
    SEND_ENDED.wait_while(&mut unfinished, |it| it.started_sends > 0);
    let members = Vec::from_iter(unfinished.members.iter().filter_map(Weak::upgrade));
    drop(unfinished);
    if !members.is_empty() {
        // This thread's own thread-locals are gone by now.
        let drain = move || {
            members
                .iter()
                .for_each(|member| member.mesh.drain_kernels(LONGEST_DRAIN))
        };
        _ = std::thread::Builder::new()
            .spawn(drain)
            .map(|thread| thread.join());
    }
}

/// To be called only once a group has been joined.
fn unfinished() -> MutexGuard<'static, Unfinished> {
    // Handlers run in reverse order, so this one runs before the group is left and CUDA shuts down.
    static AT_EXIT: Once = Once::new();
    // SAFETY: the function stays loaded, and takes no argument.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(finish_at_exit) });
    let mut unfinished = UNFINISHED.lock();
    if unfinished.process != std::process::id() {
        *unfinished = Unfinished::of(std::process::id());
    }
    unfinished
}

/// Keeps the process from exiting until the member's queued calls, and its graphs' launches, are over.
pub(super) fn wait_at_exit_for(member: &Arc<Member>) {
    let mut unfinished = unfinished();
    unfinished.members.retain(|other| other.strong_count() > 0);
    unfinished.members.push(Arc::downgrade(member));
}

/// Keeps the process from exiting while it lasts.
pub(super) struct StartedSend(());

impl StartedSend {
    pub fn new() -> Self {
        unfinished().started_sends += 1;
        Self(())
    }
}

impl Drop for StartedSend {
    fn drop(&mut self) {
        UNFINISHED.lock().started_sends -= 1;
        SEND_ENDED.notify_all();
    }
}
