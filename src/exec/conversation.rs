//! One rank's side of a group. NCCL does not check that two ends agree on a message's length, and
//! corrupts or hangs if they do not, so each message is preceded by a header in both directions.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use foldhash::HashMap;

use super::host::Host;
use super::{Choices, Engine, Gates, Job};
use crate::driver::{Binding, Message, UniqueId};
use crate::error::{Error, Result};
use crate::memory::pattern::{Pattern, first_difference};
use crate::memory::{Allocation, CallerStream, Layout, Region};
use crate::runtime::{Communicator, Fence, Queue};

/// In place of a length.
const NOTHING: u64 = u64::MAX;
/// The first header between two ranks is padded to this size, and so is the link's probe.
const PROBE_BYTES: usize = 256 << 10;
const HEADER_BYTES: usize = 64;
/// An exchange has two peers, and a header goes each way.
const SLOTS: usize = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    sends: u64,
    receives: u64,
    /// How many came before it, so that a lost header is not mistaken for the last one.
    number: u64,
}

impl Header {
    /// Followed by bytes that depend on all of it, which show any damage.
    fn to_bytes(self) -> Vec<u8> {
        let len = if self.number == 0 { PROBE_BYTES } else { HEADER_BYTES };
        let seed = [self.sends, self.receives].iter().fold(self.number, |seed, &field| {
            u64::from_le_bytes(Pattern::seeded(seed).word(field as usize))
        });
        let mut bytes = Pattern::seeded(seed).to_vec(0, len);
        bytes[..size_of::<Self>()].copy_from_slice(bytemuck::bytes_of(&self));
        bytes
    }

    fn agrees_with(self, theirs: Self, peer: usize) -> Result<()> {
        let lengths = [(self.sends, theirs.receives), (theirs.sends, self.receives)];
        match lengths.into_iter().find(|(sent, received)| sent != received) {
            None => Ok(()),
            Some((NOTHING, _) | (_, NOTHING)) => Err(Error::invalid(format!(
                "rank {peer} is not making the matching call; pair a send with a receive, and an exchange with an exchange"
            ))),
            Some((sent, received)) => Err(Error::LengthMismatch {
                src_bytes: sent as usize,
                dst_bytes: received as usize,
            }),
        }
    }
}

type Leg<'a> = Option<&'a (usize, Region<'a>)>;

pub(crate) struct Conversation {
    rank: usize,
    size: usize,
    communicator: Arc<Communicator>,
    queue: Queue,
    headers: Allocation,
    /// How many headers have been swapped with each peer.
    swapped: HashMap<usize, u64>,
    last: Option<Fence>,
    engine: Arc<Engine>,
}

impl Conversation {
    pub fn open(
        engine: &Arc<Engine>,
        id: UniqueId,
        rank: usize,
        size: usize,
        gpu: usize,
    ) -> Result<Self> {
        let (runtime, binding) = (&engine.runtime, &engine.runtime.binding());
        let context = runtime.context(gpu)?;
        let (queue, headers) = (
            Queue::idle(binding, context)?,
            Allocation::device(runtime, binding, gpu, SLOTS * PROBE_BYTES)?,
        );
        let communicator = runtime.as_setup(|| {
            Communicator::join(
                binding,
                Some(id),
                size,
                vec![(context.clone(), rank)],
                runtime.timeout,
            )
        })?;
        Ok(Self {
            rank,
            size,
            communicator,
            queue,
            headers,
            swapped: HashMap::default(),
            last: None,
            engine: engine.clone(),
        })
    }

    /// Agrees with the peers, and queues the messages on which they agree.
    pub fn talk(
        &mut self,
        binding: &Binding,
        send: Leg,
        recv: Leg,
        streams: &[CallerStream],
        holds_streams: bool,
    ) -> Result<Fence> {
        let communicator = self.communicator.clone();
        let end = |error| Error::GroupEnded { cause: Arc::new(communicator.fail(error)) };
        communicator.failure().map_or(Ok(()), |error| Err(end(error.clone())))?;
        let (gpu, peer_of) = (self.queue.context.gpu, |leg: Leg| leg.map(|(peer, _)| *peer));
        for (peer, region) in send.iter().chain(&recv) {
            if *peer >= self.size || (*peer == self.rank && peer_of(send) != peer_of(recv)) {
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
        let mut peers: Vec<usize> = peer_of(send).into_iter().chain(peer_of(recv)).collect();
        peers.dedup();
        let length = |leg: Leg, peer| {
            leg.filter(|leg| leg.0 == peer).map_or(NOTHING, |leg| leg.1.bytes as u64)
        };
        let header = |&peer: &usize| {
            (
                peer,
                Header {
                    sends: length(send, peer),
                    receives: length(recv, peer),
                    number: self.swapped.get(&peer).copied().unwrap_or(0),
                },
            )
        };
        let ours: Vec<(usize, Header)> = peers.iter().map(header).collect();

        // From here on a failure leaves the ends out of step, and so ends the group.
        let theirs = self.swap(binding, &ours).map_err(end)?;
        let verdicts: Vec<Result<()>> = ours
            .iter()
            .zip(theirs)
            .map(|(&(peer, ours), theirs)| ours.agrees_with(theirs, peer))
            .collect();
        let is_agreed = |leg: &&(usize, Region)| {
            leg.1.bytes > 0
                && peers
                    .iter()
                    .zip(&verdicts)
                    .any(|(peer, verdict)| *peer == leg.0 && verdict.is_ok())
        };
        let fence = self
            .carry(binding, send.filter(is_agreed), recv.filter(is_agreed), streams)
            .map_err(end)?;
        self.last = Some(fence.clone());

        let agreed: Result<()> = verdicts.into_iter().collect();
        if holds_streams || agreed.is_err() {
            let gates = Gates::new(
                send.map(|leg| &leg.1),
                recv.map_or(&[], |leg| std::slice::from_ref(&leg.1)),
                streams,
            );
            gates.hold_streams(binding, &fence, self.engine.runtime.timeout)?;
        }
        agreed.map(|()| fence)
    }

    /// Moves the payloads, and then a trailer after each. A send that is aborted lets its receive
    /// finish with stale bytes and no error, so the sender posts the trailer only once it has seen
    /// the payload succeed, and the receiver's fence comes after that.
    fn carry(
        &mut self,
        binding: &Binding,
        send: Leg,
        recv: Leg,
        streams: &[CallerStream],
    ) -> Result<Fence> {
        let Self { engine, communicator, queue, headers, .. } = self;
        let legs = || {
            [(true, send), (false, recv)]
                .into_iter()
                .filter_map(|(sends, leg)| leg.map(|(peer, region)| (sends, *peer, region)))
        };
        let all = Region::of(headers);
        let written: Vec<Region> = recv
            .map(|leg| &leg.1)
            .into_iter()
            .chain([&all])
            .map(|region| region.part(0..region.bytes))
            .collect();
        let gates = Gates::new(send.map(|leg| &leg.1), &written, streams);
        let payloads = post(engine, communicator, queue, binding, gates, legs())?;
        let trailers = [all.part(0..1), all.part(1..2)];
        let sent = send.map_or(Ok(()), |_| {
            payloads.wait(binding, "sending to another rank", engine.runtime.timeout)
        });
        let legs = legs().map(|(sends, peer, _)| (sends, peer, &trailers[usize::from(sends)]));
        sent.and_then(|()| post(engine, communicator, queue, binding, gates, legs))
            .inspect_err(|_| _ = gates.hold_streams(binding, &payloads, engine.runtime.timeout))
    }

    fn swap(&mut self, binding: &Binding, ours: &[(usize, Header)]) -> Result<Vec<Header>> {
        let Self { engine, communicator, queue, headers, swapped, .. } = self;
        let all = Region::of(headers);
        let through_host = |src: &Region, dst: Region, host| {
            let dsts = [dst];
            engine
                .submit_with_host(
                    binding,
                    &Choices::default(),
                    Job::new(engine, src, &dsts, Layout::Contiguous(src.bytes)),
                    host,
                )
                .map(drop)
        };
        let texts: Vec<Vec<u8>> = ours.iter().map(|(_, header)| header.to_bytes()).collect();
        let slot = |index: usize, incoming: bool| {
            let start = (index + usize::from(incoming) * SLOTS / 2) * PROBE_BYTES;
            all.part(start..start + texts[index].len())
        };
        for (index, text) in texts.iter().enumerate() {
            through_host(&Region::pageable(text.len()), slot(index, false), Host::From(text))?;
        }
        let slots: Vec<(bool, usize, Region)> = ours
            .iter()
            .enumerate()
            .flat_map(|(index, (peer, _))| {
                [true, false].map(|sends| (sends, *peer, slot(index, !sends)))
            })
            .collect();
        let gates = Gates::new(None, std::slice::from_ref(&all), &[]);
        let fence = post(
            engine,
            communicator,
            queue,
            binding,
            gates,
            slots.iter().map(|(sends, peer, slot)| (*sends, *peer, slot)),
        )?;
        fence.wait(binding, "waiting for another rank", engine.runtime.timeout)?;

        let mut received = texts.clone();
        for (index, text) in received.iter_mut().enumerate() {
            through_host(&slot(index, true), Region::pageable(text.len()), Host::To(text))?;
        }
        let read = |(&(peer, ours), text): (&(usize, Header), &Vec<u8>)| {
            let theirs = Header {
                number: ours.number,
                ..bytemuck::pod_read_unaligned(&text[..size_of::<Header>()])
            };
            swapped.insert(peer, ours.number + 1);
            match first_difference(text, &theirs.to_bytes()) {
                Some(offset) => Err(Error::Corrupted {
                    src: format!("rank {peer}"),
                    dst: all.end.to_string(),
                    offset,
                }),
                None => Ok(theirs),
            }
        };
        ours.iter().zip(&received).map(read).collect()
    }
}

/// Queues messages, each a direction, a peer and some memory, to make progress together.
fn post<'a>(
    engine: &Engine,
    communicator: &Arc<Communicator>,
    queue: &mut Queue,
    binding: &Binding,
    gates: Gates,
    legs: impl Iterator<Item = (bool, usize, &'a Region<'a>)>,
) -> Result<Fence> {
    let (timeout, (_, rank)) = (engine.runtime.timeout, communicator.rank_on(queue.context.gpu));
    let _no_frees = engine.runtime.keep_frees_away();
    gates.around(binding, queue, timeout, |queue, watches| {
        let stream = queue.admit(binding, timeout)?;
        watches.push(communicator.clone());
        let messages: Vec<Message> = legs
            .map(|(sends, peer, region)| Message {
                sends,
                address: region.address,
                bytes: region.bytes,
                peer,
                rank,
                stream,
            })
            .collect();
        if messages.is_empty() { Ok(()) } else { communicator.post(binding, &messages, timeout) }
    })
}

/// What has been sent must get the chance to arrive. A wait that runs out aborts instead.
impl Drop for Conversation {
    fn drop(&mut self) {
        let runtime = &self.engine.runtime;
        _ = self.last.iter().try_for_each(|last| {
            last.wait(&runtime.binding(), "a group's last message", runtime.timeout)
        });
        self.communicator.close();
    }
}
