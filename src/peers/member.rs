//! One rank's side of a group. Each message is preceded by a header in both directions, and
//! followed by a trailer.

use std::sync::Arc;

use foldhash::HashMap;

use super::header::{Header, LONGEST_HEADER};
use crate::device::{Blockers, Communicator, Fence, OwnedStream};
use crate::driver::{self, ContextScope, UniqueId};
use crate::engine::{Engine, Host, Options};
use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::lifetime::Allocation;
use crate::memory::{CallerStream, Region};
use crate::route::{Priority, Route};
use crate::submit::{Buffers, Job};

/// An exchange has up to two peers, and a header goes to and comes from each.
const HEADER_SLOTS: usize = 4;

/// Memory that goes to a rank, or comes from one.
pub(crate) struct Message<'a> {
    pub peer: usize,
    pub region: Region<'a>,
}

/// A send, a receive, or both at once.
#[derive(Clone, Copy)]
pub(crate) struct Exchange<'a> {
    pub send: Option<&'a Message<'a>>,
    pub recv: Option<&'a Message<'a>>,
}

/// When the caller's streams are made to wait for an exchange.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Streams {
    WaitNow,
    WaitFromJoin,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Send,
    Recv,
}

impl<'a> Exchange<'a> {
    fn messages(self) -> impl Iterator<Item = (Direction, &'a Message<'a>)> {
        let send = self.send.map(|message| (Direction::Send, message));
        send.into_iter()
            .chain(self.recv.map(|message| (Direction::Recv, message)))
    }

    fn buffers(self, streams: &'a [CallerStream]) -> Buffers<'a> {
        let dsts = self
            .recv
            .map_or(&[][..], |message| std::slice::from_ref(&message.region));
        Buffers::new(self.send.map(|message| &message.region), dsts, streams)
    }
}

pub(crate) struct Member {
    rank: usize,
    size: usize,
    communicator: Arc<Communicator>,
    /// It waits for other processes, so no copy may share it.
    stream: OwnedStream,
    /// Device memory for headers and trailers.
    scratch: Arc<Allocation>,
    /// How many headers have been swapped with each peer.
    headers_swapped: HashMap<usize, u64>,
    last: Option<Fence>,
    engine: Arc<Engine>,
}

impl Member {
    pub fn join(
        engine: &Arc<Engine>,
        id: UniqueId,
        rank: usize,
        size: usize,
        gpu: usize,
    ) -> Result<Self> {
        let runtime = engine.runtime();
        let scope = &runtime.scope();
        let device = runtime.device(gpu)?;
        let stream = OwnedStream::new(scope, device)?;
        let scratch = Arc::new(Allocation::on_gpu(
            runtime,
            scope,
            gpu,
            HEADER_SLOTS * LONGEST_HEADER,
        )?);
        let ranks = vec![(device.context.clone(), rank)];
        let communicator = runtime
            .as_setup(|| Communicator::join(scope, Some(id), size, ranks, runtime.timeout))?;
        Ok(Self {
            rank,
            size,
            communicator,
            stream,
            scratch,
            headers_swapped: HashMap::default(),
            last: None,
            engine: engine.clone(),
        })
    }

    /// Agrees on lengths with the peers, and queues the messages on which they agree.
    pub fn exchange(
        &mut self,
        scope: &ContextScope,
        exchange: Exchange,
        streams: &[CallerStream],
        hold: Streams,
    ) -> Result<Fence> {
        if let Some(error) = self.communicator.failure() {
            return Err(self.end(error.clone()));
        }
        self.validate(exchange)?;
        // From here on a failure leaves the ends out of step, and so ends the group.
        let answers = self
            .agree(scope, exchange)
            .map_err(|error| self.end(error))?;
        let is_agreed = |message: &&Message| {
            message.region.bytes > 0
                && answers
                    .iter()
                    .any(|(peer, answer)| *peer == message.peer && answer.is_ok())
        };
        let agreed = Exchange {
            send: exchange.send.filter(is_agreed),
            recv: exchange.recv.filter(is_agreed),
        };
        let fence = self
            .move_payloads(scope, agreed, streams)
            .map_err(|error| self.end(error))?;
        self.last = Some(fence.clone());

        let disagreement = answers.into_iter().find_map(|(_, answer)| answer.err());
        if hold == Streams::WaitNow || disagreement.is_some() {
            exchange
                .buffers(streams)
                .hold_streams(scope, &fence, self.engine.runtime().timeout)?;
        }
        match disagreement {
            Some(error) => Err(error),
            None => Ok(fence),
        }
    }

    /// Aborts the group, and gives the error that says so.
    fn end(&self, error: Error) -> Error {
        let cause = self.communicator.fail(error).on_route(Some(Route::Nccl));
        self.communicator.wait_until_ended();
        Error::GroupEnded {
            cause: Arc::new(cause),
        }
    }

    fn validate(&self, exchange: Exchange) -> Result<()> {
        let gpu = self.stream.device.gpu;
        let is_with_one_peer =
            exchange.send.map(|send| send.peer) == exchange.recv.map(|recv| recv.peer);
        for (_, Message { peer, region }) in exchange.messages() {
            if *peer >= self.size || (*peer == self.rank && !is_with_one_peer) {
                return Err(Error::invalid(format!(
                    "rank {} of {} cannot reach rank {peer}; name another rank of the group",
                    self.rank, self.size
                )));
            } else if region.end.gpu() != Some(gpu) {
                return Err(Error::invalid(format!(
                    "the buffer is in {}, and the group on GPU {gpu}; copy it there first",
                    region.end
                )));
            }
        }
        Ok(())
    }

    /// Swaps a header with each peer, and says for each whether its lengths match ours.
    fn agree(
        &mut self,
        scope: &ContextScope,
        exchange: Exchange,
    ) -> Result<Vec<(usize, Result<()>)>> {
        let mut peers: Vec<usize> = exchange
            .messages()
            .map(|(_, message)| message.peer)
            .collect();
        peers.dedup();
        let mut headers = Vec::new();
        for &peer in &peers {
            let length = |message: Option<&Message>| {
                message
                    .filter(|message| message.peer == peer)
                    .map(|message| message.region.bytes)
            };
            let number = self.headers_swapped.entry(peer).or_default();
            headers.push(Header::new(
                length(exchange.send),
                length(exchange.recv),
                *number,
            ));
            *number += 1;
        }
        let texts = self.swap(
            scope,
            &peers,
            headers.iter().map(|header| header.to_bytes()).collect(),
        )?;

        let mut answers = Vec::new();
        for ((peer, ours), text) in peers.into_iter().zip(headers).zip(texts) {
            let theirs = ours.read_answer(&text).map_err(|offset| Error::Corrupted {
                src: format!("rank {peer}"),
                dst: self.scratch.end.to_string(),
                offset,
                gpu: self.scratch.end.gpu(),
                route: Some(Route::Nccl),
            })?;
            answers.push((peer, ours.agrees_with(theirs, peer)));
        }
        Ok(answers)
    }

    /// Sends each peer its text, and returns the text of the same length that each sent back.
    fn swap(
        &self,
        scope: &ContextScope,
        peers: &[usize],
        mut texts: Vec<Vec<u8>>,
    ) -> Result<Vec<Vec<u8>>> {
        let timeout = self.engine.runtime().timeout;
        let scratch = Region::of(&self.scratch);
        let through_host = |src: &Region, dst: &Region, host| {
            let job = Job::new(
                src,
                std::slice::from_ref(dst),
                Layout::Contiguous(src.bytes),
                timeout,
            );
            self.engine
                .copy_with_host(scope, &Options::default(), &job, host)
        };
        let mut messages = Vec::new();
        for (&peer, text) in peers.iter().zip(&texts) {
            for direction in [Direction::Send, Direction::Recv] {
                let start = messages.len() * LONGEST_HEADER;
                let region = scratch.part(start..start + text.len());
                if direction == Direction::Send {
                    through_host(&Region::pageable(text.len()), &region, Host::From(text))?;
                }
                messages.push((direction, Message { peer, region }));
            }
        }
        let buffers = Buffers::new(None, std::slice::from_ref(&scratch), &[]);
        let all = messages
            .iter()
            .map(|(direction, message)| (*direction, message));
        self.post(scope, buffers, all)?
            .wait(scope, "waiting for another rank", timeout)?;

        let received = messages
            .iter()
            .filter(|(direction, _)| *direction == Direction::Recv);
        for ((_, message), text) in received.zip(&mut texts) {
            let pageable = [Region::pageable(text.len())];
            let job = Job::new(
                &message.region,
                &pageable,
                Layout::Contiguous(text.len()),
                timeout,
            );
            self.engine
                .copy_with_host(scope, &Options::default(), &job, Host::To(text))?;
        }
        Ok(texts)
    }

    /// Moves the payloads, and then a trailer after each. A send that is aborted lets its receive
    /// finish with stale bytes and no error. So the sender posts the trailer only once it has seen
    /// the payload succeed, and the receiver's fence comes after that.
    fn move_payloads(
        &self,
        scope: &ContextScope,
        exchange: Exchange,
        streams: &[CallerStream],
    ) -> Result<Fence> {
        let timeout = self.engine.runtime().timeout;
        let scratch = Region::of(&self.scratch);
        let written = exchange
            .recv
            .map(|message| &message.region)
            .into_iter()
            .chain([&scratch]);
        let written: Vec<Region> = written.map(|region| region.part(0..region.bytes)).collect();
        let buffers = Buffers::new(
            exchange.send.map(|message| &message.region),
            &written,
            streams,
        );
        let payloads = self.post(scope, buffers, exchange.messages())?;

        let trailer = |message: &Message, byte| Message {
            peer: message.peer,
            region: scratch.part(byte..byte + 1),
        };
        let send = exchange.send.map(|message| trailer(message, 0));
        let recv = exchange.recv.map(|message| trailer(message, 1));
        let post_trailers = || {
            if send.is_some() {
                payloads.wait(scope, "sending to another rank", timeout)?;
            }
            self.post(
                scope,
                buffers,
                Exchange {
                    send: send.as_ref(),
                    recv: recv.as_ref(),
                }
                .messages(),
            )
        };
        post_trailers().inspect_err(|_| _ = buffers.hold_streams(scope, &payloads, timeout))
    }

    /// Queues messages that must make progress together.
    fn post<'a>(
        &self,
        scope: &ContextScope,
        buffers: Buffers,
        messages: impl Iterator<Item = (Direction, &'a Message<'a>)>,
    ) -> Result<Fence> {
        let timeout = self.engine.runtime().timeout;
        let gpu = self.stream.device.gpu;
        let stream = self.stream.handle();
        let mut calls = Vec::new();
        for (direction, Message { peer, region }) in messages {
            calls.push(driver::Message {
                sends: direction == Direction::Send,
                address: region.address,
                bytes: region.bytes,
                peer: *peer,
                rank: self.communicator.rank_on(gpu).1,
                stream,
            });
        }
        let mut users = buffers.earlier_users(scope, Priority::Bulk)?;
        users.communicators.push(self.communicator.clone());
        users.blockers |= Blockers::callers_stream(gpu, stream);
        let queue = self.stream.queue();
        buffers.run_on(scope, &queue, users, || {
            if calls.is_empty() {
                return Ok(());
            }
            queue.stream().make_room(scope, 1, timeout)?;
            self.communicator.post(scope, &calls, timeout)
        })
    }
}

/// What has been sent must get the chance to arrive. A wait that runs out aborts instead.
impl Drop for Member {
    fn drop(&mut self) {
        let runtime = self.engine.runtime();
        if let Some(last) = &self.last {
            _ = last.wait(&runtime.scope(), "a group's last message", runtime.timeout);
        }
        self.communicator.close();
    }
}
