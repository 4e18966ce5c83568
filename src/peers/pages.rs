//! The page of words that each member writes for the others, and how they learn that one is gone.
//!
//! Members on one host map each other's pages. A member on another host is sent each word that is
//! meant for it, and keeps a copy of the page. A member sleeps on a futex in its own page until there is
//! news. Any member can write any page, so all that is read from one is input.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Once, OnceLock, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{PidfdFlags, pidfd_open};
use rustix::thread::futex;

use super::blame::{Blame, died};
use super::network::NetworkConnection;
use super::sockets::Connection;
use crate::device::{Communicator, RankStatus, cancellation, spawn};
use crate::driver::shared_memory::{self, SharedMemory};
use crate::driver::{Driver, SPIN};
use crate::error::{Error, Result};

/// The words that begin a page.
const STATE: usize = 0;
/// How many of its threads sleep on the futex.
const SLEEPERS: usize = 1;
/// The rank that the member is waiting for, and until when that holds, on the host's monotonic clock.
const AWAITED_RANK: usize = 2;
const AWAITED_UNTIL: usize = 3;
/// The words from here on are the calls'.
pub(super) const FIRST_FREE_WORD: usize = 8;

/// A member's states. One that has given up adds its [`Blame`] to the last.
const PRESENT: u64 = 0;
const LEFT: u64 = 1;
const GAVE_UP: u64 = 2;

/// A peer could swallow a wake-up of the futex, so no sleep is longer than this.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// The groups of this process, with the process that made each.
static OPEN: parking_lot::Mutex<Vec<(u32, Weak<Pages>)>> = parking_lot::Mutex::new(Vec::new());

enum Wire {
    ToItself,
    OnThisHost(Connection),
    Network(NetworkConnection),
}

struct Page {
    memory: SharedMemory,
    wire: Wire,
    has_left: AtomicBool,
}

pub(super) struct Pages {
    driver: Arc<dyn Driver>,
    by_rank: Vec<Page>,
    pub rank: usize,
    failure: OnceLock<Error>,
    is_closed: AtomicBool,
    /// It is aborted when a member is lost, which frees its stream.
    communicator: Option<Weak<Communicator>>,
    /// The same for this member's kernels, which also stop waiting for a member that has left.
    kernels: Option<Arc<RankStatus>>,
}

fn wake_owner(page: &SharedMemory) {
    page.futex().fetch_add(1, Ordering::SeqCst);
    if page.words()[SLEEPERS].load(Ordering::SeqCst) != 0 {
        _ = futex::wake(page.futex(), futex::Flags::empty(), i32::MAX as u32);
    }
}

pub(super) fn gave_up(blame: Blame) -> u64 {
    GAVE_UP.saturating_add(blame.to_word())
}

/// Tells a member on another host the state in which this one goes.
pub(super) fn say_last(connection: &NetworkConnection, state: u64) {
    connection.send(&[(STATE, state)]);
    connection.shut_down();
}

/// In nanoseconds. Unlike an `Instant`, it means the same in every process of a host.
fn monotonic_time() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    Duration::try_from(now).unwrap_or_default().as_nanos() as u64
}

/// A process that exits with a group open has left it, and has not died.
extern "C" fn leave_at_exit() {
    let Some(open) = OPEN.try_lock_for(Duration::from_millis(10)) else {
        return;
    };
    for (process, pages) in open.iter() {
        if *process == std::process::id()
            && let Some(pages) = pages.upgrade()
        {
            pages.leave();
        }
    }
}

impl Pages {
    /// `shared` has the pages of the members on this host, in the order of their ranks. It starts a
    /// thread, which sleeps until a member is gone or another host has news.
    pub fn start(
        driver: &Arc<dyn Driver>,
        rank: usize,
        shared: Vec<SharedMemory>,
        (mut here, elsewhere): (Vec<Connection>, BTreeMap<usize, NetworkConnection>),
        (communicator, kernels): (Option<&Arc<Communicator>>, Option<Arc<RankStatus>>),
    ) -> Result<Arc<Self>> {
        let bytes = SharedMemory::bytes_for_words(shared[0].words().len());
        let position = here.partition_point(|connection| connection.rank < rank);
        let mut wires = Vec::from_iter(here.drain(..).map(Wire::OnThisHost));
        wires.insert(position, Wire::ToItself);
        let mut all: Vec<_> = shared.into_iter().zip(wires).collect();
        for (other, connection) in elsewhere {
            let copy = shared_memory::create(bytes)
                .and_then(|file| SharedMemory::map(file.as_fd(), bytes))
                .map_err(Error::of_system("making shared memory"))?;
            all.insert(other, (copy, Wire::Network(connection)));
        }
        let page = |(memory, wire)| Page {
            memory,
            wire,
            has_left: AtomicBool::new(false),
        };
        let pages = Arc::new(Self {
            driver: driver.clone(),
            by_rank: all.into_iter().map(page).collect(),
            rank,
            failure: OnceLock::new(),
            is_closed: AtomicBool::new(false),
            communicator: communicator.map(Arc::downgrade),
            kernels,
        });
        let watched = pages.clone();
        spawn(driver, move || watched.watch())?;

        static AT_EXIT: Once = Once::new();
        // SAFETY: the function stays loaded, and takes no argument.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(leave_at_exit) });
        let mut open = OPEN.lock();
        open.retain(|(_, pages)| pages.strong_count() > 0);
        open.push((std::process::id(), Arc::downgrade(&pages)));
        Ok(pages)
    }

    pub fn size(&self) -> usize {
        self.by_rank.len()
    }

    pub fn words_of(&self, rank: usize) -> &[AtomicU64] {
        self.by_rank[rank].memory.words()
    }

    fn own(&self) -> &SharedMemory {
        &self.by_rank[self.rank].memory
    }

    /// Stores words for a peer, each at its place and after all that was stored before, and wakes the peer.
    pub fn tell(&self, rank: usize, words: &[(usize, u64)]) {
        self.driver.signals_rank(rank);
        for &(place, word) in words {
            self.own().words()[place].store(word, Ordering::Release);
        }
        match &self.by_rank[rank].wire {
            Wire::Network(connection) => connection.send(words),
            _ => wake_owner(&self.by_rank[rank].memory),
        }
    }

    fn watch(&self) {
        // A dead member's forked children keep its sockets open, so its process is watched too, where
        // the system allows.
        let open_process = |page: &Page| {
            let Wire::OnThisHost(connection) = &page.wire else {
                return None;
            };
            let peer = rustix::net::sockopt::socket_peercred(&connection.reader).ok()?;
            pidfd_open(peer.pid, PidfdFlags::empty()).ok()
        };
        let processes: Vec<Option<OwnedFd>> = self.by_rank.iter().map(open_process).collect();
        while !self.is_closed.load(Ordering::Acquire) && self.failure().is_none() {
            let (mut watched, mut ranks) = (Vec::new(), Vec::new());
            for rank in (0..self.size()).filter(|&rank| !self.has_left(rank)) {
                watched.extend(match &self.by_rank[rank].wire {
                    Wire::ToItself => None,
                    Wire::OnThisHost(local) => Some(PollFd::new(&local.reader, PollFlags::RDHUP)),
                    Wire::Network(remote) => Some(PollFd::new(&remote.socket, PollFlags::IN)),
                });
                watched.extend(
                    processes[rank]
                        .iter()
                        .map(|process| PollFd::new(process, PollFlags::IN)),
                );
                ranks.resize(watched.len(), rank);
            }
            if watched.is_empty() {
                return;
            }
            _ = rustix::event::poll(&mut watched, None);
            for (event, &rank) in watched.iter().zip(&ranks) {
                if !event.revents().is_empty() && !self.receive_from(rank) {
                    self.note_gone(rank);
                }
            }
        }
    }

    /// Stores what a member on another host has sent. True only for such a member, while it is connected.
    fn receive_from(&self, rank: usize) -> bool {
        let Wire::Network(connection) = &self.by_rank[rank].wire else {
            return false;
        };
        let is_open = connection.receive(|place, word| {
            if let Some(place) = self.words_of(rank).get(place) {
                place.store(word, Ordering::Release);
            }
        });
        self.wake();
        is_open
    }

    fn note_gone(&self, rank: usize) {
        let failure = match self.words_of(rank)[STATE].load(Ordering::Acquire) {
            // This member has closed the socket itself.
            _ if self.is_closed.load(Ordering::Acquire) => return,
            LEFT => None,
            PRESENT => Some(died(rank)),
            state => (self.kernels.as_ref())
                .and_then(|kernels| kernels.finding())
                .or_else(|| Some(Blame::from_word(state - GAVE_UP).told_by(rank))),
        };
        match failure {
            None => {
                self.by_rank[rank].has_left.store(true, Ordering::Release);
                self.kernels
                    .iter()
                    .for_each(|kernels| kernels.stop_waiting_for(rank));
            }
            Some(failure) => {
                let first = self.failure.get_or_init(|| failure);
                self.kernels.iter().for_each(|kernels| kernels.abort(first));
                if let Some(communicator) = self.communicator.as_ref().and_then(Weak::upgrade) {
                    communicator.fail(first.clone());
                }
            }
        }
        self.wake();
    }

    /// Why the group cannot go on, if a member has died or given up.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// The same, without waiting for the thread to notice.
    pub fn look_for_failure(&self) -> Option<&Error> {
        for (rank, page) in self.by_rank.iter().enumerate() {
            let is_gone = match &page.wire {
                Wire::ToItself => false,
                Wire::OnThisHost(connection) => connection.is_closed(),
                Wire::Network(_) => !self.receive_from(rank),
            };
            if is_gone {
                self.note_gone(rank);
            }
        }
        self.failure()
    }

    /// Whether it has dropped its group in good order.
    pub fn has_left(&self, rank: usize) -> bool {
        self.by_rank[rank].has_left.load(Ordering::Acquire)
    }

    pub fn leave(&self) {
        self.close(LEFT);
        // A graph may outlive the group, and nobody would tell its kernels of a death.
        let left = Error::invalid(
            "a graph was launched after its group had been dropped; keep the group for as long as the graph",
        );
        self.kernels.iter().for_each(|kernels| kernels.abort(&left));
    }

    pub fn give_up(&self, cause: &Error) {
        self.close(gave_up(Blame::of(cause, self.rank)));
        // The member's other threads may be waiting too.
        let first = self.failure.get_or_init(|| cause.clone());
        self.kernels.iter().for_each(|kernels| kernels.abort(first));
        self.wake();
    }

    fn close(&self, state: u64) {
        if self.is_closed.swap(true, Ordering::AcqRel) {
            return;
        }
        self.own().words()[STATE].store(state, Ordering::Release);
        for page in &self.by_rank {
            match &page.wire {
                Wire::ToItself => {}
                Wire::OnThisHost(connection) => connection.shut_down(),
                Wire::Network(connection) => say_last(connection, state),
            }
        }
    }

    /// Tells the peers on this host that we are about to sleep until `rank` has news. The note then
    /// lapses, so that a process which has been stopped does not seem to be waiting.
    pub fn note_waiting(&self, rank: usize) {
        let until = monotonic_time() + 2 * LONGEST_SLEEP.as_nanos() as u64;
        self.own().words()[AWAITED_RANK].store(rank as u64, Ordering::Relaxed);
        self.own().words()[AWAITED_UNTIL].store(until, Ordering::Release);
    }

    /// For a wait that has succeeded. After a failure the note stays, for those that are waiting for us.
    pub fn note_wait_over(&self) {
        self.own().words()[AWAITED_UNTIL].store(0, Ordering::Release);
    }

    /// The rank that `rank` is waiting for, if it is on this host and is waiting.
    fn awaited_by(&self, rank: usize) -> Option<usize> {
        let words = self.by_rank.get(rank)?.memory.words();
        let is_waiting = words[AWAITED_UNTIL].load(Ordering::Acquire) > monotonic_time();
        is_waiting.then(|| words[AWAITED_RANK].load(Ordering::Relaxed) as usize)
    }

    /// Follows the waits from `rank` to a member that is waiting for nobody, and so is the late one.
    /// `None` if they go round in a circle.
    pub fn find_late_rank(&self, mut rank: usize) -> Option<usize> {
        for _ in 0..self.size() {
            match self.awaited_by(rank) {
                Some(next) if next != self.rank => rank = next,
                Some(_) => break,
                None => return Some(rank),
            }
        }
        None
    }

    /// To be read before looking for news, and then given to [`Pages::sleep`].
    pub fn wakeups(&self) -> u32 {
        self.own().futex().load(Ordering::SeqCst)
    }

    /// Ends this member's own sleep.
    pub fn wake(&self) {
        wake_owner(self.own());
    }

    /// Returns once there may be news, or after `timeout`. `waited` is how long the caller has
    /// waited already. It spins at first, as a wait for a GPU does.
    pub fn sleep(&self, wakeups: u32, waited: Duration, timeout: Duration) {
        let started = Instant::now();
        while waited + started.elapsed() < SPIN {
            if self.wakeups() != wakeups {
                return;
            }
            std::thread::yield_now();
        }
        // The caller may have something to do before it sleeps.
        if waited < SPIN {
            return;
        }
        let timeout = Timespec::try_from(cancellation::shorten(timeout.min(LONGEST_SLEEP))).ok();
        self.own().words()[SLEEPERS].fetch_add(1, Ordering::SeqCst);
        _ = futex::wait(
            self.own().futex(),
            futex::Flags::empty(),
            wakeups,
            timeout.as_ref(),
        );
        self.own().words()[SLEEPERS].fetch_sub(1, Ordering::SeqCst);
    }
}
