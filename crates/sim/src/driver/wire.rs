//! NCCL ranks that live in different simulators, joined by TCP on the loopback interface.
//!
//! Only the bytes, their order and the death of a peer are modelled here, not the time they take.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use super::nccl::{Message, Rank};
use super::waiting::REAL_TICK;
use super::{Driver, Shared};
use crate::fault::Action;
use crate::model::memory::Memory;

const SYSTEM_ERROR: i32 = 2;
const REMOTE_ERROR: i32 = 6;
/// In place of a length: the peer has taken a message.
const TAKEN: u64 = u64::MAX;

#[derive(Default)]
struct Peer {
    socket: Option<TcpStream>,
    messages: VecDeque<Vec<u8>>,
    taken: usize,
    /// Sends to it that are queued, and have not run.
    owed: usize,
    gone: bool,
}

struct Mesh {
    peers: Vec<Peer>,
    error: Option<i32>,
}

/// Dropping it closes every connection, and ends its threads.
pub(super) struct Wire(Arc<Mutex<Mesh>>);

/// Each id has a loopback address of its own, and each rank a port there.
fn address(id: u128, rank: usize) -> SocketAddr {
    let [a, b, c, port, ..] = id.to_le_bytes();
    (
        Ipv4Addr::new(127, a.max(1), b, c.clamp(1, 254)),
        10_000 + u16::from(port) * 64 + (rank % 4096) as u16,
    )
        .into()
}

fn read_number(socket: &mut TcpStream) -> io::Result<u64> {
    let mut bytes = [0; 8];
    socket.read_exact(&mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}

impl Wire {
    pub fn open(id: u128, rank: usize, size: usize, driver: &Driver) -> Self {
        let mesh = Arc::new(Mutex::new(Mesh {
            peers: (0..size).map(|_| Peer::default()).collect(),
            error: None,
        }));
        let (weak, machine) = (Arc::downgrade(&mesh), Arc::downgrade(&driver.0));
        std::thread::spawn(move || {
            if serve(id, rank, &weak, &machine).is_err()
                && let Some(mesh) = weak.upgrade()
            {
                mesh.lock().error = Some(SYSTEM_ERROR);
            }
        });
        Self(mesh)
    }

    pub fn is_connected(&self) -> bool {
        self.0.lock().peers.iter().filter(|peer| peer.socket.is_none()).count() == 1
    }

    pub fn owe(&self, peer: usize) {
        self.0.lock().peers[peer].owed += 1;
    }

    pub fn error(&self) -> Option<i32> {
        self.0.lock().error
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        for Peer { socket, owed, .. } in &mut self.0.lock().peers {
            let Some(socket) = socket else { continue };
            // An aborted send moves nothing, and yet lets its receive finish.
            _ = socket.write_all(&0u64.to_le_bytes().repeat(*owed));
            // Only the writing half, so that what was sent is still delivered.
            _ = socket.shutdown(Shutdown::Write);
        }
    }
}

/// Connects to the other ranks, and keeps the machine running in real time, as a GPU does while
/// its host is busy elsewhere.
fn serve(
    id: u128,
    rank: usize,
    mesh: &Weak<Mutex<Mesh>>,
    machine: &Weak<Shared>,
) -> io::Result<()> {
    let listener = TcpListener::bind(address(id, rank))?;
    listener.set_nonblocking(true)?;
    let (mut greeted, mut last_tick) = (0, Instant::now());
    let mut clock = None;
    while let (Some(mesh), Some(machine)) = (mesh.upgrade(), machine.upgrade()) {
        if greeted < rank
            && let Ok(mut socket) = TcpStream::connect(address(id, greeted))
        {
            socket.write_all(&(rank as u64).to_le_bytes())?;
            adopt(socket, greeted, &mesh)?;
            greeted += 1;
        }
        if let Ok((mut socket, _)) = listener.accept() {
            let peer = read_number(&mut socket)? as usize;
            adopt(socket, peer, &mesh)?;
        }
        {
            let state = &mut *machine.state.lock();
            let tick = std::mem::replace(&mut last_tick, Instant::now()).elapsed().as_secs_f64();
            // Several ranks may keep one machine's time, so each only keeps it from falling behind.
            state.now = state.now.max(clock.unwrap_or(state.now) + tick);
            clock = Some(state.now);
            for stream in &state.streams {
                state.scheduler.need(&stream.clock);
            }
            state.catch_up();
        }
        drop((mesh, machine));
        std::thread::sleep(REAL_TICK);
    }
    Ok(())
}

fn adopt(socket: TcpStream, peer: usize, mesh: &Arc<Mutex<Mesh>>) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let mut incoming = socket.try_clone()?;
    mesh.lock().peers.get_mut(peer).ok_or(io::ErrorKind::InvalidData)?.socket = Some(socket);
    let mesh = Arc::downgrade(mesh);
    std::thread::spawn(move || {
        loop {
            let frame = read_number(&mut incoming).and_then(|len| {
                let mut bytes = Vec::new();
                let complete = len == TAKEN
                    || (&mut incoming).take(len).read_to_end(&mut bytes)? as u64 == len;
                complete
                    .then(|| (len != TAKEN).then_some(bytes))
                    .ok_or(io::ErrorKind::UnexpectedEof.into())
            });
            let Some(mesh) = mesh.upgrade() else { return };
            let peer = &mut mesh.lock().peers[peer];
            match frame {
                Ok(Some(bytes)) => peer.messages.push_back(bytes),
                Ok(None) => peer.taken += 1,
                Err(_) => return peer.gone = true,
            }
        }
    });
    Ok(())
}

/// One rank's sends and receives of one group, which make progress together.
pub(super) struct Exchange {
    rank: usize,
    unsent: Vec<(Message, Vec<Action>)>,
    open: Vec<Message>,
}

impl Exchange {
    pub fn new(rank: usize, parts: Vec<(Message, Vec<Action>)>) -> Self {
        let open = parts.iter().map(|(message, _)| *message).collect();
        Self {
            rank,
            unsent: parts.into_iter().filter(|(message, _)| message.sends).collect(),
            open,
        }
    }

    /// Says whether it is over: every message is taken, or its rank has been aborted.
    pub fn advance(&mut self, ranks: &mut [Rank], memory: &mut Memory) -> bool {
        for (message, struck) in
            self.unsent.drain(..).filter(|(_, struck)| !struck.contains(&Action::Hang))
        {
            let mut bytes = vec![0; message.len as usize];
            memory.read(message.address, &mut bytes);
            if struck.contains(&Action::Drop) {
                bytes.clear();
            } else if let Some(last) = bytes.last_mut().filter(|_| struck.contains(&Action::Garble))
            {
                *last = !*last;
            }
            post(&ranks[message.rank], message.peer, bytes.len() as u64, &bytes);
        }
        let mut waiting_for = Vec::new();
        let was_open = self.open.len();
        self.open.retain(|message| {
            let Some(wire) = &ranks[message.rank].wire else { return false };
            if waiting_for.contains(&(message.peer, message.sends)) {
                return true;
            }
            let mut mesh = wire.0.lock();
            let peer = &mut mesh.peers[message.peer];
            if message.sends && peer.taken > 0 {
                peer.taken -= 1;
            } else if let Some(bytes) =
                (!message.sends).then(|| peer.messages.pop_front()).flatten()
            {
                drop(mesh);
                // As with the real one, a length that differs is silently wrong.
                memory.write(message.address, &bytes[..bytes.len().min(message.len as usize)]);
                post(&ranks[message.rank], message.peer, TAKEN, &[]);
            } else {
                if peer.gone {
                    mesh.error = Some(REMOTE_ERROR);
                }
                waiting_for.push((message.peer, message.sends));
                return true;
            }
            false
        });
        ranks[self.rank].open_messages -= was_open - self.open.len();
        self.open.is_empty()
    }
}

/// A failure is left for the reading thread to notice.
fn post(rank: &Rank, peer: usize, header: u64, bytes: &[u8]) {
    if let Some(wire) = rank.wire.as_ref().filter(|_| header != TAKEN) {
        wire.0.lock().peers[peer].owed -= 1;
    }
    let socket = rank
        .wire
        .as_ref()
        .and_then(|wire| wire.0.lock().peers[peer].socket.as_ref()?.try_clone().ok());
    if let Some(mut socket) = socket {
        _ = socket.write_all(&header.to_le_bytes()).and_then(|()| socket.write_all(bytes));
    }
}
