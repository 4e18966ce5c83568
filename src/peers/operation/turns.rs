//! Lets one receiver at a time read this member's GPU, in a large collective among PCIe peers.
//!
//! Each GPU has one engine for its PCIe peers, so two that read the same GPU together leave both of
//! their links half idle. A sender therefore tells a receiver of a chunk only once the receiver before
//! it has taken its own. Every sender goes in *rounds* of one chunk for each receiver, and a chunk can be
//! taken once all earlier rounds are over, so the sender that is furthest behind can always go on.

use super::{LOCAL_COPIES, Operation, Sending};
use crate::peers::host::HostGroup;
use crate::plan::request::Side;

/// Below this many bytes for each receiver, passing the turn on costs more than sharing the link.
const SMALLEST_PART: usize = 1 << 20;

pub(super) struct Turns {
    /// One round, as the index of a flow and that of one of its receivers.
    order: Vec<(usize, usize)>,
    /// How many turns are over, and how many there are.
    taken: usize,
    total: usize,
    /// Whether the receiver whose turn it is has been told.
    is_offered: bool,
}

impl Sending {
    pub(super) fn is_read_from_our_gpu(&self) -> bool {
        self.kind == LOCAL_COPIES
    }

    /// A sum goes a round after its inputs, which leaves time to reduce them.
    fn lag(&self) -> usize {
        usize::from(self.side == Side::Destination)
    }
}

impl Turns {
    /// `None` where receivers may all read at once.
    pub(super) fn for_collective(
        host: &HostGroup,
        sending: &[Sending],
        longest_part: usize,
    ) -> Option<Self> {
        let topology = &host.engine.routes.topology;
        let has_nvlink = topology.gpus()[host.gpu].nvswitch_links() > 0
            || (0..topology.gpus().len()).any(|other| topology.direct_nvlinks(host.gpu, other) > 0);
        if has_nvlink || host.peer_count() < 2 || longest_part < SMALLEST_PART {
            return None;
        }
        let (mut order, mut rounds) = (Vec::new(), 0);
        for (index, flow) in sending.iter().enumerate() {
            if flow.is_read_from_our_gpu() {
                order.extend((0..flow.receivers.len()).map(|receiver| (index, receiver)));
                rounds = rounds.max(flow.slots.chunks() + flow.lag());
            }
        }
        Some(Self {
            total: rounds * order.len(),
            order,
            taken: 0,
            is_offered: false,
        })
    }
}

impl Operation<'_> {
    /// Tells the next receiver of its chunk, if that is in the outbox and the last turn is over.
    pub(super) fn pass_turn(&mut self) {
        let Some(turns) = &mut self.turns else {
            return;
        };
        while turns.taken < turns.total {
            let (index, receiver) = turns.order[turns.taken % turns.order.len()];
            let flow = &self.sending[index];
            let (peer, taken) = flow.receivers[receiver];
            let round = turns.taken / turns.order.len();
            let due = flow.slots.chunks().min(round + 1 - flow.lag());
            if taken < due {
                if !turns.is_offered && flow.count.finished >= due {
                    flow.tell(self.host, peer, due);
                    turns.is_offered = true;
                }
                return;
            }
            turns.taken += 1;
            turns.is_offered = false;
        }
    }
}
