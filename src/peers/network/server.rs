//! The maker's side: one thread for the process, which answers for all of its tickets.

use std::collections::{BTreeMap, VecDeque};
use std::io::Write;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytemuck::Zeroable;
use foldhash::HashMap;
use parking_lot::Mutex;

use super::listener::{Addresses, Listener};
use super::questions::{Answer, FAILED, Key, MADE, NO_ID_YET, Question, key_of};
use crate::device::spawn;
use crate::driver::{Driver, UniqueId};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::peers::rendezvous::Secret;

/// Beyond this many, the oldest ticket serves one host only.
const MOST_TICKETS: usize = 1 << 16;
/// For a member that does not read its answer.
const LONGEST_WRITE: Duration = Duration::from_secs(1);

/// One for real GPUs, and one on loopback for simulated ones. A ticket may outlive its `Ferry`, so they last as long as the process.
static SERVERS: Mutex<[Option<Server>; 2]> = Mutex::new([None, None]);

struct Server {
    /// A forked child does not have the thread.
    process: u32,
    addresses: Addresses,
    tickets: Arc<Mutex<Tickets>>,
}

struct Tickets {
    by_key: HashMap<Key, Issued>,
    oldest_first: VecDeque<Key>,
    /// Makes the id of a ticket whose own driver is gone.
    latest_driver: Arc<dyn Driver>,
}

struct Issued {
    driver: Weak<dyn Driver>,
    first_rank: Option<u64>,
    /// Those that have asked, by rank.
    members: BTreeMap<u64, Addresses>,
    needs_nccl: bool,
    id: Option<Box<Result<UniqueId>>>,
}

pub(crate) fn check_nccl(engine: &Engine) -> Result<()> {
    match engine.router.nccl_failure() {
        Some(reason) => Err(Error::Unavailable { reason }),
        None => Ok(()),
    }
}

pub(crate) fn new_id(driver: &dyn Driver) -> Result<UniqueId> {
    let nccl = driver
        .nccl()
        .map_err(|reason| Error::Unavailable { reason })?;
    nccl.unique_id()
        .map_err(Error::nccl(None, "making NCCL's id"))
}

/// Makes this process answer for a new ticket, and gives the addresses on which it does.
pub(crate) fn serve(driver: &Arc<dyn Driver>, secret: Secret) -> Result<Addresses> {
    let mut servers = SERVERS.lock();
    let slot = &mut servers[usize::from(driver.system().is_simulated())];
    let server = match slot {
        Some(server) if server.process == std::process::id() => server,
        _ => slot.insert(Server::start(driver)?),
    };
    server.tickets.lock().add(key_of(secret), driver);
    Ok(server.addresses)
}

impl Server {
    fn start(driver: &Arc<dyn Driver>) -> Result<Self> {
        let listener = Listener::open(&**driver)?;
        let tickets = Arc::new(Mutex::new(Tickets {
            by_key: HashMap::default(),
            oldest_first: VecDeque::new(),
            latest_driver: driver.clone(),
        }));
        let server = Self {
            process: std::process::id(),
            addresses: listener.addresses,
            tickets: tickets.clone(),
        };
        spawn(driver, move || answer_for_ever(listener, &tickets))?;
        Ok(server)
    }
}

impl Tickets {
    fn add(&mut self, key: Key, driver: &Arc<dyn Driver>) {
        if self.oldest_first.len() == MOST_TICKETS
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.by_key.remove(&oldest);
        }
        let issued = Issued {
            driver: Arc::downgrade(driver),
            first_rank: None,
            members: BTreeMap::new(),
            needs_nccl: false,
            id: None,
        };
        self.by_key.insert(key, issued);
        self.oldest_first.push_back(key);
        self.latest_driver = driver.clone();
    }
}

/// `None` for a stranger.
fn answer(tickets: &Mutex<Tickets>, question: Question) -> Option<Vec<u8>> {
    let mut tickets = tickets.lock();
    let latest_driver = tickets.latest_driver.clone();
    let issued = tickets.by_key.get_mut(&question.key)?;
    issued.members.insert(question.rank, question.addresses);
    issued.needs_nccl |= question.needs_nccl != 0;
    let missing = (0..question.size).find(|rank| !issued.members.contains_key(rank));
    if issued.needs_nccl && missing.is_none() && issued.id.is_none() {
        let driver = issued.driver.upgrade().unwrap_or(latest_driver);
        let id = parking_lot::MutexGuard::unlocked(&mut tickets, || new_id(&*driver));
        let id = id.inspect_err(|error| tracing::warn!(%error, "a group cannot span hosts"));
        tickets.by_key.get_mut(&question.key)?.id = Some(Box::new(id));
    }
    let issued = tickets.by_key.get_mut(&question.key)?;
    let (state, id) = match issued.id.as_deref().filter(|_| missing.is_none()) {
        None => (NO_ID_YET, Zeroable::zeroed()),
        Some(Ok(id)) => (MADE, *id),
        Some(Err(_)) => (FAILED, Zeroable::zeroed()),
    };
    let answer = Answer {
        first_rank: *issued.first_rank.get_or_insert(question.rank),
        missing_rank: missing.unwrap_or(question.size),
        state,
        id,
    };
    let mut bytes = bytemuck::bytes_of(&answer).to_vec();
    if state == MADE {
        bytes.extend(issued.members.values().flat_map(bytemuck::bytes_of));
    }
    Some(bytes)
}

fn answer_for_ever(mut listener: Listener, tickets: &Mutex<Tickets>) {
    loop {
        for (question, mut socket) in listener.hear(Duration::MAX) {
            if let Some(answer) = answer(tickets, question) {
                _ = (socket.set_nonblocking(false))
                    .and_then(|()| socket.set_write_timeout(Some(LONGEST_WRITE)))
                    .and_then(|()| socket.write_all(&answer));
            }
        }
    }
}
