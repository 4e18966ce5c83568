//! The channels between a set of ranks, and the memory that holds each.

use crate::plan::collective::RankLink;
use crate::plan::path::Location;

/// Two slots that one rank writes, and one or more others read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Channel {
    Own {
        writer: usize,
        reader: usize,
    },
    /// Every receiver of one of the writer's outboxes in host memory reads it.
    Shared {
        writer: usize,
        outbox: u32,
    },
}

impl Channel {
    pub fn writer(self) -> usize {
        let (Self::Own { writer, .. } | Self::Shared { writer, .. }) = self;
        writer
    }
}

/// What the ranks have agreed on.
#[derive(Clone, Debug)]
pub(crate) struct ChannelTable {
    /// By writer, and then by reader. None is NCCL's. Over a peer link the channel is on the reader's GPU.
    pub links: Vec<Vec<RankLink>>,
    /// Each rank's NUMA node.
    pub nodes: Vec<Option<u32>>,
    /// A slot has a stripe for each block that a launch may have.
    pub stripes: usize,
    pub stripe_bytes: usize,
}

impl ChannelTable {
    /// More blocks would take SMs from the caller's kernels, and gain little on any link.
    pub const MOST_STRIPES: usize = 32;
    /// A stripe must hold a chunk for every part.
    const SHORTEST_STRIPE: usize = 4 << 10;

    /// Cuts slots of `slot_bytes`, a power of two, for GPUs that run so many `blocks` at once. `None` if they are too short.
    pub fn new(
        links: Vec<Vec<RankLink>>,
        nodes: Vec<Option<u32>>,
        slot_bytes: usize,
        blocks: usize,
    ) -> Option<Self> {
        let stripes = 1
            << (slot_bytes / Self::SHORTEST_STRIPE)
                .min(blocks)
                .min(Self::MOST_STRIPES)
                .checked_ilog2()?;
        Some(Self {
            links,
            nodes,
            stripes,
            stripe_bytes: slot_bytes / stripes,
        })
    }

    /// How many channels an outbox in host memory holds.
    pub fn channels_for(receivers: usize) -> usize {
        receivers + usize::from(receivers > 1)
    }

    pub fn ranks(&self) -> usize {
        self.links.len()
    }

    pub fn channel_bytes(&self) -> usize {
        2 * self.stripes * self.stripe_bytes
    }

    fn links_between_ranks(&self) -> impl Iterator<Item = RankLink> {
        let of_writer = |(writer, row): (usize, &Vec<RankLink>)| {
            Vec::from_iter(
                (0..row.len())
                    .filter(|&reader| reader != writer)
                    .map(|reader| row[reader]),
            )
        };
        self.links.iter().enumerate().flat_map(of_writer)
    }

    pub fn has_only_peer_links(&self) -> bool {
        self.links_between_ranks()
            .all(|link| matches!(link, RankLink::Ipc { .. }))
    }

    pub fn has_only_nvlinks(&self) -> bool {
        self.links_between_ranks().all(|link| {
            link == RankLink::Ipc {
                is_over_pcie: false,
            }
        })
    }

    pub(super) fn outbox_between(&self, writer: usize, reader: usize) -> Option<u32> {
        match self.links[writer][reader] {
            RankLink::Host(outbox) if writer != reader => Some(outbox),
            _ => None,
        }
    }

    fn receivers(&self, writer: usize, outbox: u32) -> impl Iterator<Item = usize> {
        (0..self.ranks()).filter(move |&reader| self.outbox_between(writer, reader) == Some(outbox))
    }

    pub fn readers(&self, channel: Channel) -> Vec<usize> {
        match channel {
            Channel::Own { reader, .. } => vec![reader],
            Channel::Shared { writer, outbox } => self.receivers(writer, outbox).collect(),
        }
    }

    /// The rank whose memory holds a channel, which of its memories, and the channel's number there. "NUMA node k"
    /// is that rank's k-th outbox in host memory.
    pub fn home(&self, channel: Channel) -> (usize, Location, usize) {
        let (writer, outbox, reader) = match channel {
            Channel::Shared { writer, outbox } => (writer, outbox, self.ranks()),
            Channel::Own { writer, reader } => match self.outbox_between(writer, reader) {
                Some(outbox) => (writer, outbox, reader),
                None => {
                    return (
                        reader,
                        Location::Gpu(reader),
                        writer - usize::from(writer > reader),
                    );
                }
            },
        };
        let earlier = self
            .receivers(writer, outbox)
            .filter(|&other| other < reader);
        (writer, Location::Host(Some(outbox)), earlier.count())
    }

    /// The channels that a rank writes or reads.
    pub fn channels_of(&self, rank: usize) -> Vec<Channel> {
        let mut channels = Vec::new();
        for other in (0..self.ranks()).filter(|&other| other != rank) {
            for (writer, reader) in [(rank, other), (other, rank)] {
                channels.push(Channel::Own { writer, reader });
                let shared = self
                    .outbox_between(writer, reader)
                    .map(|outbox| Channel::Shared { writer, outbox });
                channels.extend(shared.filter(|shared| {
                    self.readers(*shared).len() > 1 && !channels.contains(shared)
                }));
            }
        }
        channels
    }

    /// How many consecutive ranks share each NUMA node, if that is the same for all and the link between the
    /// nodes is worth sparing. Otherwise all ranks are one island.
    pub fn island_size(&self) -> usize {
        let mut sizes = self.nodes.chunk_by(|a, b| a == b).map(<[_]>::len);
        let first = sizes.next().unwrap_or(0);
        match first > 1 && sizes.all(|size| size == first) && !self.has_only_nvlinks() {
            true => first,
            false => self.ranks(),
        }
    }
}
