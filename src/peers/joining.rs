//! Forms a group: finds out who is on this host, and starts NCCL only if somebody needs it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::blame::Blame;
use super::fallback::Fallback;
use super::invitation::Invitation;
use super::links::Links;
use super::mesh::Mesh;
use super::nccl_rank::NcclRank;
use super::network::{Client, check_nccl, new_id};
use super::pages::{Pages, gave_up, say_last};
use super::rendezvous::Rendezvous;
use super::setup::Setup;
use super::signals::Signals;
use super::sockets::{Connection, Rounds};
use crate::device::{Communicator, cancellation};
use crate::driver::{ContextScope, Driver, UniqueId};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::plan::speeds::host_link_rate;
use crate::route::Transport;

/// A group that forms on one host within this time never touches the network.
pub(super) const WAIT_BEFORE_ASKING: Duration = Duration::from_secs(1);
/// The ticket's maker is asked again after this fraction of the time waited so far, and at least so often.
const ASKING_DIVISOR: u32 = 32;
const LONGEST_ASKING_INTERVAL: Duration = Duration::from_secs(1);
const SHORTEST_INTERVAL: Duration = Duration::from_micros(200);
const LONGEST_INTERVAL: Duration = Duration::from_millis(20);
const JOINING: &str = "waiting for every rank to join";
const JOINING_WITHOUT_NCCL: &str = "waiting for every rank to join on this host (a rank on another would need NCCL, where the ticket is made and in every member)";
const JOINING_WITHOUT_MAKER: &str = "waiting for every rank to join on this host (a rank on another would need the ticket's maker, which does not answer: keep it alive, and check NCCL_SOCKET_IFNAME there)";

pub(super) struct Joining<'a> {
    pub engine: &'a Arc<Engine>,
    pub scope: &'a ContextScope<'a>,
    pub rank: usize,
    pub size: usize,
    pub gpu: usize,
    pub forced: Option<Transport>,
    pub lets_kernels_share_a_gpu: bool,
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

/// When to ask the ticket's maker again, after a wait of so long.
pub(super) fn next_question(waited: Duration) -> Duration {
    waited + (waited / ASKING_DIVISOR).min(LONGEST_ASKING_INTERVAL)
}

/// Gives the members on one host the same new id of NCCL's, if each of them `has_nccl`. `note` is told why this member could make none.
pub(super) fn share_new_id(
    rounds: &mut Rounds,
    driver: &dyn Driver,
    (is_first, has_nccl): (bool, bool),
    note: impl FnOnce(Error),
) -> Result<Option<UniqueId>> {
    // An id that some rank does not use is never freed, so it is made only once all have NCCL.
    let id = match rounds.all(has_nccl)? {
        true if is_first => new_id(driver).map_err(note).ok(),
        true => Some([0; size_of::<UniqueId>()]),
        false => None,
    };
    let (true, Some(ours)) = (rounds.all(id.is_some())?, id) else {
        return Ok(None);
    };
    let ids = rounds.swap(|_| ours)?;
    Ok(Some(if is_first { ours } else { ids[0] }))
}

pub(super) fn pause(waited: Duration) {
    std::thread::sleep((waited / 16).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL));
}

impl Joining<'_> {
    fn timeout(&self) -> Duration {
        self.engine.runtime().timeout
    }

    pub fn run(&self, &Invitation { secret, maker }: &Invitation) -> Result<Mesh> {
        let (rank, size, driver) = (self.rank, self.size, &self.engine.runtime().driver);
        let mut rendezvous = Rendezvous::open(secret, driver.system().host_id(), rank, size)?;
        let mut client = Client::new(secret, maker, rank, size);
        let met = self.meet(&mut rendezvous, &mut client);
        let elsewhere = Vec::from_iter((0..size).filter(|&other| !rendezvous.has_found(other)));
        let connections = rendezvous.into_connections();
        let mut setup = Setup {
            engine: self.engine,
            scope: self.scope,
            rank,
            gpu: self.gpu,
            forced: self.forced,
            connections: &connections,
            rounds: Rounds::new(&connections, self.engine.peer_timeout),
        };
        let mut network = BTreeMap::new();
        let linked = met.and_then(|mut nccl| {
            network = client.connect(&**driver, &elsewhere, self.timeout())?;
            let (mut links, shared) = setup.run(Signals::page_bytes(size))?;
            if nccl.0.is_none() && !setup.rounds.all(!links.wants_nccl())? {
                nccl = self.start_nccl_on_this_host(&mut setup, &mut links)?;
            }
            self.check_reachable(&links)?;
            let place = (rank, size, self.gpu);
            let start = |communicator| NcclRank::new(self.engine, self.scope, communicator, place);
            let nccl = nccl.0.take().map(start).transpose()?;
            let kernels = setup.start_kernels(&links, size, self.lets_kernels_share_a_gpu)?;
            let fallback = setup.link_as_a_fallback(&links)?;
            setup.rounds.barrier()?;
            let pcie_rate = host_link_rate(self.engine.router.topology.gpu(self.gpu)?);
            let links = (links, Fallback::new(fallback, size, pcie_rate));
            Ok((links, shared, nccl, kernels))
        });
        let (links, shared, nccl, kernels) = linked.inspect_err(|error| {
            let blame = Blame::of(error, rank);
            connections.iter().for_each(|here| here.give_up(blame));
            network
                .values()
                .for_each(|elsewhere| say_last(elsewhere, gave_up(blame)));
        })?;
        let communicator = nccl.as_ref().map(|nccl| &nccl.communicator);
        let status = kernels
            .as_ref()
            .ok()
            .map(|kernels| kernels.rank.status.clone());
        status
            .iter()
            .for_each(|status| self.engine.unreported.watch_rank(status));
        let pages = Pages::start(
            driver,
            rank,
            shared,
            (connections, network),
            (communicator, status),
        )?;
        kernels
            .iter()
            .for_each(|kernels| kernels.learn_from(&pages));
        let signals = Signals::new(pages);
        Ok(Mesh::new(
            self.engine,
            self.gpu,
            signals,
            links,
            (nccl, kernels),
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
    fn meet(&self, rendezvous: &mut Rendezvous, maker: &mut Client) -> Result<Starting> {
        let timeout = self.engine.peer_timeout;
        let started = Instant::now();
        let mut ask_at = WAIT_BEFORE_ASKING.min(timeout / 4);
        let mut nccl = Starting(None);
        let mut nccl_failure = None;
        loop {
            let mut poll_nccl = || {
                let waited = started.elapsed();
                if nccl.0.is_none() && waited >= ask_at {
                    ask_at = next_question(waited);
                    // The first rank was listening before it asked, and has been looked for since.
                    let needs_nccl =
                        (maker.first_rank).is_some_and(|rank| !rendezvous.has_found(rank));
                    if let Some(id) = maker.ask(&*self.engine.runtime().driver, needs_nccl)? {
                        nccl = self.start_nccl(id)?;
                    }
                }
                self.has_started(&nccl)
            };
            // NCCL is asked first. Once it has started, every rank that is here is listening.
            let has_nccl = poll_nccl().unwrap_or_else(|error| {
                (nccl, nccl_failure) = (Starting(None), Some(error));
                false
            });
            rendezvous.advance(|| started.elapsed() > timeout || cancellation::check().is_err())?;
            if rendezvous.has_everyone() {
                return Ok(Starting(None));
            }
            rendezvous.check_nobody_is_lost()?;
            if has_nccl && rendezvous.has_all_that_listen() {
                return Ok(nccl);
            } else if let Some(error) = nccl_failure {
                return Err(match error {
                    Error::Unavailable { reason } => Error::unavailable(format!(
                        "a rank is on another host, and so needs NCCL: {reason}"
                    )),
                    other => other,
                });
            } else if started.elapsed() > timeout {
                return Err(self.timed_out(rendezvous, maker));
            }
            cancellation::check()?;
            pause(started.elapsed());
        }
    }

    pub(super) fn timed_out(&self, rendezvous: &Rendezvous, maker: &Client) -> Error {
        let missing = (0..self.size).find(|&rank| !rendezvous.has_found(rank));
        let (operation, late) = match maker.first_rank {
            // Ranks that are not here may be on another host, which only the maker can tell.
            Some(_) => (JOINING, maker.missing_rank),
            None if maker.has_a_maker() => (JOINING_WITHOUT_MAKER, missing),
            None => (JOINING_WITHOUT_NCCL, missing),
        };
        Error::timeout(Some(self.gpu), operation, self.engine.peer_timeout).blaming(late)
    }

    /// For a group that is all on this host. If NCCL does not start in every member, they do without.
    fn start_nccl_on_this_host(&self, setup: &mut Setup, links: &mut Links) -> Result<Starting> {
        let mut note = |error| links.failure = Some(error);
        let is_first = setup.position() == 0;
        let has_nccl = check_nccl(self.engine).map_err(&mut note).is_ok();
        let (driver, mut nccl) = (&*self.engine.runtime().driver, Starting(None));
        if let Some(id) = share_new_id(&mut setup.rounds, driver, (is_first, has_nccl), &mut note)?
        {
            let outcome = self.start_nccl(id).and_then(|nccl| {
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

    fn check_reachable(&self, links: &Links) -> Result<()> {
        let Some(other) = links.unreachable_rank() else {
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
        Err(Error::unavailable(format!(
            "no transport joins rank {} and rank {other}: {why}",
            self.rank
        )))
    }
}
