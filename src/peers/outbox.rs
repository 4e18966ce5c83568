//! The rings that a sender fills and its receivers empty, and the chunks that go round them.

use std::sync::Arc;

use crate::driver::MAPPING_GRANULARITY;
use crate::driver::affinity::SMALLEST_PAGE;
use crate::driver::rank_program::MOST_RANKS;
use crate::executor::KernelRank;
use crate::lifetime::Allocation;
use crate::plan::collective::RankLink;
use crate::plan::kernels::ChannelTable;
use crate::plan::path::FEWEST_SLOTS;
use crate::route::Transport;

/// An outbox on a GPU has this many of a host ring's slots for each member. Its links are so fast that
/// the host could not queue smaller chunks in time.
const GPU_SLOTS_A_MEMBER: usize = 8;
const HOST_SLOTS_A_RECEIVER: usize = 2;
/// The bytes that the first hop could carry in the time that it takes to start a copy: for an
/// outbox on the host, and for one on the GPU.
const HOST_STARTUP_BYTES: usize = 32 << 10;
const GPU_STARTUP_BYTES: usize = 1 << 20;
const SMALLEST_CHUNK: usize = 64 << 10;

/// One direction between two members. Each of the two has one of these, with its own mapping.
#[derive(Clone)]
pub(super) struct OutboxLink {
    pub kind: RankLink,
    pub outbox: Arc<Allocation>,
    /// How much of it the host's calls use. The rest holds the channels of the ranks' kernels.
    pub bytes: usize,
    /// For messages the outbox is cut evenly among its receivers, so that none waits for another.
    pub receivers: usize,
    /// This receiver's place among those.
    pub receiver: usize,
}

impl OutboxLink {
    pub fn transport(&self) -> Transport {
        transport_of(self.kind)
    }
}

/// NCCL carries a message that has no link.
pub(super) fn transport_over(link: Option<&OutboxLink>) -> Transport {
    link.map_or(Transport::Nccl, OutboxLink::transport)
}

pub(super) fn transport_of(link: RankLink) -> Transport {
    match link {
        RankLink::Ipc { .. } => Transport::Ipc,
        RankLink::Host(_) => Transport::SharedMemory,
        RankLink::Nccl => Transport::Nccl,
    }
}

/// The slots that set the size of a group's outboxes. All of its members on a host have the same.
#[derive(Clone, Copy)]
pub(super) struct SlotBytes {
    pub on_gpu: usize,
    pub on_host: usize,
    /// Whether the ranks' kernels have channels behind the outboxes in host memory.
    pub has_host_channels: bool,
}

impl SlotBytes {
    pub fn gpu_outbox_bytes(self, members: usize) -> usize {
        (members * GPU_SLOTS_A_MEMBER * self.on_gpu).next_multiple_of(MAPPING_GRANULARITY)
    }

    /// What follows a GPU's outbox: the counters and the channels that its peers' kernels write.
    pub fn gpu_channels_bytes(self, members: usize) -> usize {
        let bytes = KernelRank::counters_bytes(members) + (members - 1) * 2 * self.on_gpu;
        if members > MOST_RANKS {
            0
        } else {
            bytes.next_multiple_of(MAPPING_GRANULARITY)
        }
    }

    /// The slot of a kernel's channel, unless all links are peer links. With one peer a rank has few channels, and can
    /// afford slots that copy engines are quick on.
    pub fn of_host_channels(self, members: usize) -> usize {
        if members == 2 {
            self.on_host
        } else {
            self.on_host / 4
        }
    }

    /// What follows an outbox in host memory.
    pub fn host_channels_bytes(self, receivers: usize, members: usize) -> usize {
        let bytes = ChannelTable::channels_for(receivers) * 2 * self.of_host_channels(members);
        if members > MOST_RANKS || !self.has_host_channels {
            0
        } else {
            bytes.next_multiple_of(SMALLEST_PAGE)
        }
    }

    pub fn host_outbox_bytes(self, receivers: usize) -> usize {
        (receivers * HOST_SLOTS_A_RECEIVER).max(FEWEST_SLOTS) * self.on_host
    }
}

/// A longer chunk leaves the second hop idle for longer at the start, and a shorter one takes more
/// copies. The sum of the two is least at this size. Each channel has `capacity` bytes.
pub(super) fn chunk_bytes(transport: Transport, bytes: usize, capacity: usize) -> usize {
    let startup = match transport {
        Transport::SharedMemory => HOST_STARTUP_BYTES,
        _ => GPU_STARTUP_BYTES,
    };
    let best = bytes.saturating_mul(startup).isqrt().max(SMALLEST_CHUNK);
    best.next_power_of_two()
        .min(1 << (capacity / FEWEST_SLOTS).max(1).ilog2())
}
