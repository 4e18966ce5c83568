//! Forms a group: finds out who is on this host, and starts NCCL only if somebody needs it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::host::HostGroup;
use super::rendezvous::{Rendezvous, Secret};
use super::setup::{Links, Setup};
use super::signals::Signals;
use super::sockets::{Connection, Rounds};
use crate::device::Communicator;
use crate::driver::{ContextScope, UniqueId};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::route::Transport;

/// Nobody can tell a late member from one on another host. So after this long NCCL is started too,
/// and is aborted if all turn out to be here.
const WAIT_BEFORE_NCCL: Duration = Duration::from_secs(1);
const SHORTEST_INTERVAL: Duration = Duration::from_micros(200);
const LONGEST_INTERVAL: Duration = Duration::from_millis(20);
const JOINING: &str = "waiting for every rank to join";
const JOINING_WITHOUT_NCCL: &str = "waiting for every rank to join on this host (a rank on another would need NCCL, where the ticket is made and in every member)";

/// What a ticket holds. It has at least one of the two.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Invitation {
    /// For members on one host. A ticket of the first format has none.
    pub secret: Option<Secret>,
    pub nccl: Option<UniqueId>,
}

pub(super) struct Joining<'a> {
    pub engine: &'a Arc<Engine>,
    pub scope: &'a ContextScope<'a>,
    pub rank: usize,
    pub size: usize,
    pub gpu: usize,
    pub forced: Option<Transport>,
}

/// A communicator that is aborted unless it is taken.
struct Starting(Option<Arc<Communicator>>);

impl Drop for Starting {
    fn drop(&mut self) {
        if let Some(communicator) = self.0.take() {
            communicator.fail(Error::invalid("the group does not need NCCL"));
            communicator.wait_until_ended();
        }
    }
}

fn pause(waited: Duration) {
    std::thread::sleep((waited / 16).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL));
}

impl Invitation {
    pub fn for_one_host() -> Result<Self> {
        let mut secret = Secret::default();
        let random = rustix::rand::getrandom(
            bytemuck::bytes_of_mut(&mut secret),
            rustix::rand::GetRandomFlags::empty(),
        );
        random.map_err(Error::of_system("making a ticket"))?;
        Ok(Self {
            secret: Some(secret),
            nccl: None,
        })
    }

    pub fn new(engine: &Engine) -> Result<Self> {
        // NCCL gives no id without a network, which a group on one host can do without.
        let nccl = new_nccl_id(engine)
            .inspect_err(|error| tracing::info!(%error, "the ticket is for one host only"));
        Ok(Self {
            nccl: nccl.ok(),
            ..Self::for_one_host()?
        })
    }
}

fn check_nccl(engine: &Engine) -> Result<()> {
    match engine.routes.nccl_failure() {
        Some(reason) => Err(Error::Unavailable { reason }),
        None => Ok(()),
    }
}

fn new_nccl_id(engine: &Engine) -> Result<UniqueId> {
    check_nccl(engine)?;
    let nccl = engine
        .runtime()
        .driver
        .nccl()
        .map_err(|reason| Error::Unavailable { reason })?;
    nccl.unique_id()
        .map_err(Error::nccl(None, "making a ticket"))
}

impl Joining<'_> {
    fn timeout(&self) -> Duration {
        self.engine.runtime().timeout
    }

    pub fn run(&self, invitation: &Invitation) -> Result<(HostGroup, Option<Arc<Communicator>>)> {
        let host_id = self.engine.runtime().driver.system().host_id();
        let mut rendezvous = match invitation.secret {
            Some(secret) => Some(Rendezvous::open(secret, host_id, self.rank, self.size)?),
            None => None,
        };
        let met = self.meet(rendezvous.as_mut(), invitation.nccl);
        let connections = rendezvous
            .map(Rendezvous::into_connections)
            .unwrap_or_default();
        let mut setup = Setup {
            engine: self.engine,
            scope: self.scope,
            connections: &connections,
            rounds: Rounds::new(&connections, self.timeout()),
            rank: self.rank,
            gpu: self.gpu,
            forced: self.forced,
        };
        let linked = met.and_then(|mut nccl| {
            let (mut links, pages) = setup.run()?;
            if nccl.0.is_none() && !setup.rounds.all(!links.wants_nccl())? {
                nccl = self.start_nccl_on_this_host(&mut setup, &mut links)?;
            }
            self.check_reachable(&connections, &links)?;
            setup.rounds.barrier()?;
            Ok((links, pages, nccl))
        });
        let (links, pages, mut nccl) = linked.inspect_err(|error| {
            for connection in &connections {
                connection.give_up(error.rank().unwrap_or(self.rank));
            }
        })?;
        let driver = &self.engine.runtime().driver;
        let signals = Signals::start(driver, self.rank, pages, connections, nccl.0.as_ref())?;
        Ok((
            HostGroup::new(self.engine, self.rank, self.gpu, signals, links),
            nccl.0.take(),
        ))
    }

    fn start_nccl(&self, id: UniqueId) -> Result<Starting> {
        check_nccl(self.engine)?;
        let runtime = self.engine.runtime();
        let ranks = vec![(runtime.device(self.gpu)?.context.clone(), self.rank)];
        let communicator = runtime.as_setup(|| {
            Communicator::start(self.scope, Some(id), self.size, ranks, self.timeout())
        })?;
        Ok(Starting(Some(communicator)))
    }

    fn has_started(&self, nccl: &Starting) -> Result<bool> {
        nccl.0.as_ref().map_or(Ok(false), |communicator| {
            communicator.has_started(self.scope)
        })
    }

    /// Waits until every rank is known to be here, or NCCL has reached them all.
    fn meet(
        &self,
        mut rendezvous: Option<&mut Rendezvous>,
        mut id: Option<UniqueId>,
    ) -> Result<Starting> {
        let started = Instant::now();
        let mut failure = Error::timeout(Some(self.gpu), JOINING_WITHOUT_NCCL, self.timeout());
        let mut nccl = Starting(None);
        loop {
            let is_time_for_nccl = rendezvous.is_none()
                || started.elapsed() >= WAIT_BEFORE_NCCL.min(self.timeout() / 4);
            let mut poll_nccl = || {
                if let Some(id) = id.take_if(|_| is_time_for_nccl) {
                    failure = Error::timeout(Some(self.gpu), JOINING, self.timeout());
                    nccl = self.start_nccl(id)?;
                }
                self.has_started(&nccl)
            };
            // NCCL is asked first. Once it has started, every rank that is here is listening.
            let has_nccl = match poll_nccl() {
                Err(error) if rendezvous.is_some() => {
                    (nccl, failure) = (Starting(None), error);
                    false
                }
                outcome => outcome?,
            };
            if let Some(rendezvous) = rendezvous.as_deref_mut() {
                rendezvous.advance()?;
                if rendezvous.has_everyone() {
                    return Ok(Starting(None));
                }
                rendezvous.check_nobody_is_lost()?;
            }
            if has_nccl
                && rendezvous
                    .as_ref()
                    .is_none_or(|rendezvous| rendezvous.has_all_that_listen())
            {
                return Ok(nccl);
            } else if started.elapsed() > self.timeout() {
                return Err(match failure {
                    Error::Unavailable { reason } => Error::Unavailable {
                        reason: format!(
                            "not every rank joined on this host within {:?}, and any on another needs NCCL: {reason}",
                            self.timeout()
                        ),
                    },
                    other => other,
                });
            }
            pause(started.elapsed());
        }
    }

    /// For a group that is all on this host. If NCCL does not start in every member, they do without.
    fn start_nccl_on_this_host(&self, setup: &mut Setup, links: &mut Links) -> Result<Starting> {
        let mut note = |error| links.failure = Some(error);
        let is_first = setup.position() == 0;
        let id = if is_first {
            new_nccl_id(self.engine)
        } else {
            check_nccl(self.engine).map(|()| [0; size_of::<UniqueId>()])
        };
        let id = id.map_err(&mut note).ok();
        let mut nccl = Starting(None);
        if setup.rounds.all(id.is_some())?
            && let Some(ours) = id
        {
            let ids = setup.rounds.swap(|_| ours)?;
            let outcome = self
                .start_nccl(if is_first { ours } else { ids[0] })
                .and_then(|nccl| {
                    self.wait_until_started(&nccl, setup.connections)?;
                    Ok(nccl)
                });
            let started = outcome.map_err(&mut note).ok();
            if setup.rounds.all(started.is_some())? {
                nccl = started.unwrap_or(nccl);
            }
        }
        if nccl.0.is_none() {
            links.do_without_nccl();
        }
        Ok(nccl)
    }

    fn wait_until_started(&self, nccl: &Starting, connections: &[Connection]) -> Result<()> {
        let started = Instant::now();
        while !self.has_started(nccl)? {
            // It is only looked at here, so that the next round finds out why it closed.
            if connections.iter().any(Connection::is_closed)
                || started.elapsed() > self.timeout() / 2
            {
                return Err(Error::timeout(
                    Some(self.gpu),
                    "starting NCCL",
                    started.elapsed(),
                ));
            }
            pause(started.elapsed());
        }
        Ok(())
    }

    fn check_reachable(&self, connections: &[Connection], links: &Links) -> Result<()> {
        let Some(peer) = links.unreachable_peer() else {
            return Ok(());
        };
        let why = match (&links.failure, self.forced) {
            (Some(error), _) => error.to_string(),
            (None, Some(transport)) => format!(
                "`{transport}` was forced, and cannot join their GPUs; let the group choose"
            ),
            (None, None) => {
                "each is disabled or has failed in that rank; see its own output".into()
            }
        };
        Err(Error::Unavailable {
            reason: format!(
                "no transport joins rank {} and rank {}: {why}",
                self.rank, connections[peer].rank
            ),
        })
    }
}
