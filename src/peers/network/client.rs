//! A member's side: it asks the ticket's maker again and again while it waits for the others, and then
//! connects to those on other hosts.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use bytemuck::Zeroable;

use super::connection::NetworkConnection;
use super::listener::{Addresses, Listener};
use super::questions::{Answer, FAILED, MADE, Question, key_of};
use crate::device::cancellation;
use crate::driver::{Driver, UniqueId};
use crate::error::{Error, Result};
use crate::peers::blame::is_late;
use crate::peers::rendezvous::{Secret, keyed_hash};

/// For each of connecting and hearing the answer.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// A rank, and its proof of having the ticket.
type Greeting = [u64; 2];

pub(crate) struct Client {
    secret: Secret,
    rank: usize,
    size: usize,
    /// The first is the next to try.
    maker: Vec<SocketAddr>,
    /// Opened for the first question.
    listener: Option<Result<Listener>>,
    /// Once the maker has answered: the member that asked first, and the lowest that has yet to ask.
    pub first_rank: Option<usize>,
    pub missing_rank: Option<usize>,
    /// How many questions in a row the maker has not answered.
    pub unanswered: usize,
    /// Where each rank listens, once the maker has given the id.
    members: Vec<Addresses>,
}

fn converse(address: SocketAddr, question: Question) -> io::Result<(Answer, Vec<Addresses>)> {
    let mut socket = TcpStream::connect_timeout(&address, LONGEST_WAIT)?;
    socket.set_read_timeout(Some(LONGEST_WAIT))?;
    socket.write_all(bytemuck::bytes_of(&question))?;
    let mut answer = Answer::zeroed();
    socket.read_exact(bytemuck::bytes_of_mut(&mut answer))?;
    let count = if answer.state == MADE {
        question.size
    } else {
        0
    };
    let mut members = vec![Addresses::zeroed(); count as usize];
    socket.read_exact(bytemuck::cast_slice_mut(&mut members))?;
    Ok((answer, members))
}

impl Client {
    pub fn new(secret: Secret, maker: Addresses, rank: usize, size: usize) -> Self {
        Self {
            secret,
            rank,
            size,
            maker: maker.to_vec(),
            listener: None,
            first_rank: None,
            missing_rank: None,
            unanswered: 0,
            members: Vec::new(),
        }
    }

    /// False for a ticket that serves one host only.
    pub fn has_a_maker(&self) -> bool {
        !self.maker.is_empty()
    }

    /// Asks once, and gives the id if all have asked and some member has said that it `needs_nccl`.
    pub fn ask(&mut self, driver: &dyn Driver, needs_nccl: bool) -> Result<Option<UniqueId>> {
        let Some(&address) = self.maker.first() else {
            return Ok(None);
        };
        // A member that cannot listen may still find all the others on its own host.
        let listener = self.listener.get_or_insert_with(|| Listener::open(driver));
        let question = Question {
            key: key_of(self.secret),
            rank: self.rank as u64,
            size: self.size as u64,
            needs_nccl: needs_nccl.into(),
            addresses: (listener.as_ref()).map_or(Addresses::zeroed(), |open| open.addresses),
        };
        let answer;
        (answer, self.members) = match converse(address, question) {
            Ok(answered) => answered,
            Err(error) => {
                tracing::debug!(%error, %address, "the ticket's maker does not answer");
                self.maker.rotate_left(1);
                self.unanswered += 1;
                return Ok(None);
            }
        };
        self.unanswered = 0;
        self.first_rank = Some(answer.first_rank as usize);
        self.missing_rank = Some(answer.missing_rank as usize).filter(|&rank| rank < self.size);
        match answer.state {
            MADE => Ok(Some(answer.id)),
            FAILED => Err(Error::unavailable(
                "NCCL gave the ticket's maker no id; see that process's own output for why",
            )),
            _ => Ok(None),
        }
    }

    fn greeting(&self, from: usize, to: usize) -> Greeting {
        let numbers = [from, to, self.size].map(|number| number as u64);
        [from as u64, keyed_hash(self.secret, "greeting", &numbers)]
    }

    /// Hosts tend to be wired alike, so it begins with the `interface` that reached the rank before.
    fn call(&self, rank: usize, interface: &mut usize) -> Result<TcpStream> {
        let mut error = io::Error::other("it listens on no interface");
        let addresses = self.members[rank].to_vec();
        for _ in &addresses {
            cancellation::check()?;
            let address = addresses[*interface % addresses.len()];
            // A listener that many ranks call at once drops some calls, which TCP repeats after seconds.
            let socket = TcpStream::connect_timeout(&address, 10 * LONGEST_WAIT);
            let greeting = self.greeting(self.rank, rank);
            let greet = |mut socket: TcpStream| {
                (socket.write_all(bytemuck::bytes_of(&greeting))).map(|()| socket)
            };
            match socket.and_then(greet) {
                Ok(socket) => return Ok(socket),
                Err(failure) => (error, *interface) = (failure, *interface + 1),
            }
        }
        Err(Error::unavailable(format!(
            "rank {rank} cannot be reached ({error}); let the members reach each other on any TCP port, and check NCCL_SOCKET_IFNAME"
        )))
    }

    /// Calls the lower of the ranks that are `elsewhere`, and waits for the higher ones to call.
    pub fn connect(
        mut self,
        driver: &dyn Driver,
        elsewhere: &[usize],
        timeout: Duration,
    ) -> Result<BTreeMap<usize, NetworkConnection>> {
        let mut connections = BTreeMap::new();
        if !elsewhere.is_empty() {
            // A rank whose first join was cancelled has listened on another port since.
            self.ask(driver, true)?;
        }
        let Some(listener) = self.listener.take().filter(|_| !elsewhere.is_empty()) else {
            return Ok(connections);
        };
        let (mut listener, started, mut interface) = (listener?, Instant::now(), 0);
        for &rank in elsewhere {
            if rank < self.rank {
                let socket = self.call(rank, &mut interface)?;
                connections.insert(rank, NetworkConnection::new(socket)?);
            }
            while !connections.contains_key(&rank) {
                cancellation::check()?;
                let left = timeout.checked_sub(started.elapsed());
                let left = left.ok_or(is_late(rank, timeout))?;
                for (greeting, socket) in listener.hear::<Greeting>(cancellation::shorten(left)) {
                    let from = greeting[0] as usize;
                    if elsewhere.contains(&from) && greeting == self.greeting(from, self.rank) {
                        connections.insert(from, NetworkConnection::new(socket)?);
                    }
                }
            }
        }
        Ok(connections)
    }
}
