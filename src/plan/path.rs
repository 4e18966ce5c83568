//! A path: hops that copy chunks from the source, through rings, to the destinations.

use smallvec::{SmallVec, smallvec};

use super::request::{End, Memory, Side};
use crate::topology::{Link, Topology};

/// A ring always has room for this many chunks.
pub(crate) const FEWEST_SLOTS: usize = 4;
/// The most chunks that a path has under way.
pub(crate) const MOST_SLOTS: usize = 8;
/// Rings on a GPU are this much larger than the host's, since NVLink is that much faster.
const GPU_RING_FACTOR: usize = 2;
const GPU_RINGS_FOR_A_SCHEDULE: usize = 2;

/// Where a hop or an operation reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Buffer {
    Input(usize),
    Output(usize),
    /// The slots of a ring that one operation writes, a slot for each chunk in turn.
    Channel(usize),
}

impl Buffer {
    /// A copy's only input.
    pub const SOURCE: Self = Self::Input(0);
}

/// Where some memory is: on a GPU, or on a NUMA node of the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Location {
    Gpu(usize),
    Host(Option<u32>),
}

impl Location {
    pub fn of(end: End) -> Self {
        match end {
            End::Gpu(gpu, _) => Self::Gpu(gpu),
            End::Pinned(node) => Self::Host(node),
            End::Pageable => Self::Host(None),
        }
    }

    /// The size of a ring here, given the largest chunk that a host ring takes.
    pub fn ring_bytes(self, slot_bytes: usize) -> usize {
        match self {
            Self::Gpu(_) => slot_bytes * FEWEST_SLOTS * GPU_RING_FACTOR,
            Self::Host(_) => slot_bytes * FEWEST_SLOTS,
        }
    }

    /// How many rings one schedule may take here, if it may take `host_rings` over so many `nodes`.
    pub fn rings_for_a_schedule(self, host_rings: usize, nodes: usize) -> usize {
        match self {
            Self::Gpu(_) => GPU_RINGS_FOR_A_SCHEDULE,
            Self::Host(_) => (host_rings / nodes).max(1),
        }
    }

    pub fn ring_name(self) -> String {
        match self {
            Self::Gpu(gpu) => format!("a ring on GPU {gpu}"),
            Self::Host(Some(node)) => format!("a pinned ring on NUMA node {node}"),
            Self::Host(None) => "a pinned ring".into(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Method {
    /// Within a GPU, or between it and pinned memory.
    Copy,
    /// The peer call, with access enabled.
    Peer,
    /// The peer call, without.
    Driver,
    /// With a third rank, if NCCL is to bridge through it.
    Nccl(Option<usize>),
    /// The CPU fills or empties a ring.
    Cpu,
    /// The reduce kernel of the destination's GPU reads the source as its one input. Only probes do this.
    Reduce,
}

/// Which of a GPU's copy engines a stream keeps busy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    ToHost,
    FromHost,
    ToPeer,
    Local,
}

/// How a hop copies bytes that are scattered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ScatterMethod {
    /// A copy for each run.
    Loop,
    /// The driver's batch call.
    DriverBatch,
    /// The driver's 2D copy.
    Rows,
    BlockKernel,
    PieceKernel,
    StridedKernel,
}

impl ScatterMethod {
    pub fn is_a_kernel(self) -> bool {
        matches!(
            self,
            Self::BlockKernel | Self::PieceKernel | Self::StridedKernel
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Hop {
    pub from: Buffer,
    pub to: Buffer,
    pub method: Method,
    /// The GPU whose stream runs it. The CPU's hops name the GPU that they serve.
    pub by: usize,
}

impl Hop {
    /// Whether it meets a scattered copy's bytes scattered. In a ring they are contiguous, and so
    /// they are at the `dense_end`.
    #[inline]
    pub fn is_scattered(&self, dense_end: Option<Side>) -> bool {
        (self.from == Buffer::SOURCE && dense_end != Some(Side::Source))
            || (matches!(self.to, Buffer::Output(_)) && dense_end != Some(Side::Destination))
    }
}

/// A chain of hops, or for a broadcast a tree. A hop comes after the one that feeds it.
///
/// It says nothing of sizes, so it is also the key under which a probe's verdict is kept.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Path {
    pub src: End,
    pub dsts: SmallVec<[End; 1]>,
    pub channels: Vec<Location>,
    pub hops: Vec<Hop>,
    pub scatter_method: ScatterMethod,
    /// The end that a strided copy reaches with plain copies. `None` with [`ScatterMethod::Loop`].
    pub dense_end: Option<Side>,
    /// Whether it runs as part of a graph, for which the driver makes its copies in another way.
    pub is_captured: bool,
}

impl Path {
    pub fn new(src: End, dsts: &[End]) -> Self {
        Self {
            src,
            dsts: dsts.into(),
            channels: Vec::new(),
            hops: Vec::new(),
            scatter_method: ScatterMethod::Loop,
            dense_end: None,
            is_captured: false,
        }
    }

    /// One hop, straight from end to end.
    pub fn straight(src: End, dst: End, method: Method) -> Self {
        let mut path = Self::new(src, &[dst]);
        path.hop(Buffer::SOURCE, method, Buffer::Output(0));
        path
    }

    /// The path whose probe proves a GPU's host link, since a probe also reads its bytes back.
    pub fn host_link(gpu: usize) -> Self {
        Self::straight(End::Pinned(None), End::plain(gpu), Method::Copy)
    }

    /// The path whose probe proves a peer link.
    pub fn peer_link(from: usize, to: usize) -> Self {
        Self::straight(End::plain(from), End::plain(to), Method::Peer)
    }

    /// The path whose probe proves that the reduce kernel of `gpu` can read `src`.
    pub fn read_by_kernel(src: End, gpu: usize) -> Self {
        let mut path = Self::straight(src, End::plain(gpu), Method::Reduce);
        path.hops[0].by = gpu;
        path
    }

    pub fn ring(&mut self, location: Location) -> Buffer {
        self.channels.push(location);
        Buffer::Channel(self.channels.len() - 1)
    }

    /// Adds a hop, and returns where it leads. A GPU pushes, since writes cross a link faster
    /// than reads.
    pub fn hop(&mut self, from: Buffer, method: Method, to: Buffer) -> Buffer {
        let ends = self.dsts.iter().chain([&self.src]).map(|end| end.gpu());
        let by = [self.gpu_at(from), self.gpu_at(to)]
            .into_iter()
            .chain(ends)
            .flatten()
            .next();
        self.hops.push(Hop {
            from,
            to,
            method,
            by: by.expect("a request has a GPU at one end"),
        });
        to
    }

    /// Adds a hop to a new ring.
    pub fn hop_to_ring(&mut self, from: Buffer, method: Method, location: Location) -> Buffer {
        let ring = self.ring(location);
        self.hop(from, method, ring)
    }

    pub fn end(&self, buffer: Buffer) -> Option<End> {
        match buffer {
            Buffer::Input(_) => Some(self.src),
            Buffer::Output(index) => Some(self.dsts[index]),
            Buffer::Channel(_) => None,
        }
    }

    pub fn location(&self, buffer: Buffer) -> Location {
        match buffer {
            Buffer::Input(_) => Location::of(self.src),
            Buffer::Output(index) => Location::of(self.dsts[index]),
            Buffer::Channel(index) => self.channels[index],
        }
    }

    pub fn gpu_at(&self, buffer: Buffer) -> Option<usize> {
        if let Location::Gpu(gpu) = self.location(buffer) {
            Some(gpu)
        } else {
            None
        }
    }

    pub fn memory(&self, buffer: Buffer) -> Memory {
        if let Some(End::Gpu(_, memory)) = self.end(buffer) {
            memory
        } else {
            Memory::Plain
        }
    }

    /// `None` if the CPU runs the hop.
    pub fn role(&self, hop: Hop) -> Option<Role> {
        Some(
            match (hop.method, self.location(hop.from), self.location(hop.to)) {
                (Method::Cpu, ..) => return None,
                (_, Location::Host(_), _) => Role::FromHost,
                (Method::Driver, ..) | (_, _, Location::Host(_)) => Role::ToHost,
                (_, from, to) if from == to => Role::Local,
                _ => Role::ToPeer,
            },
        )
    }

    pub fn uses_nccl(&self) -> bool {
        self.hops
            .iter()
            .any(|hop| matches!(hop.method, Method::Nccl(_)))
    }

    /// The two different GPUs that a hop joins.
    pub fn pair(&self, hop: &Hop) -> Option<(usize, usize)> {
        self.gpu_at(hop.from)
            .zip(self.gpu_at(hop.to))
            .filter(|(from, to)| from != to)
    }

    /// The peer links that a hop may send bytes over. NCCL also signals in the other direction,
    /// and a kernel that reads a peer needs access in that direction.
    pub fn peer_links(&self, hop: &Hop, topology: &Topology) -> SmallVec<[(usize, usize); 4]> {
        let Some((from, to)) = self.pair(hop) else {
            return smallvec![];
        };
        let mut links: SmallVec<[(usize, usize); 4]> = match hop.method {
            Method::Peer => return smallvec![(from, to)],
            Method::Nccl(Some(bridge)) => {
                smallvec![(from, bridge), (bridge, to), (to, bridge), (bridge, from)]
            }
            Method::Nccl(None) | Method::Reduce => smallvec![],
            _ => return smallvec![],
        };
        links.extend([(from, to), (to, from)]);
        links.retain(|(from, to)| topology.peer_access(*from, *to));
        links
    }

    pub fn has_peer_links(&self, topology: &Topology) -> bool {
        let mut hops = self.hops.iter();
        hops.any(|hop| !self.peer_links(hop, topology).is_empty())
    }

    /// Every GPU that gets a context for this path.
    pub fn gpus(&self) -> impl Iterator<Item = usize> {
        let bridge = |hop: &Hop| {
            if let Method::Nccl(bridge) = hop.method {
                bridge
            } else {
                None
            }
        };
        self.hops
            .iter()
            .flat_map(move |hop| [self.gpu_at(hop.from), self.gpu_at(hop.to), bridge(hop)])
            .flatten()
    }

    /// What must pass a probe before this path is trusted, in the order to probe it. The parts
    /// come before the whole, so that a failure names the link at fault and rules out every other
    /// path over it.
    pub fn required_probes(&self, topology: &Topology) -> Vec<Path> {
        let links = self
            .hops
            .iter()
            .flat_map(|hop| self.peer_links(hop, topology))
            .map(|(from, to)| Self::peer_link(from, to));
        let mut probes: Vec<Path> = Vec::new();
        let whole = self.without_cpu();
        for probe in self.gpus().map(Self::host_link).chain(links).chain(whole) {
            if !probes.contains(&probe) {
                probes.push(probe);
            }
        }
        probes
    }

    /// What is left to probe of it, once its links have passed. The CPU's own copying needs no
    /// probe, and a plain copy beside that is a host link.
    fn without_cpu(&self) -> Option<Path> {
        if self.hops.iter().all(|hop| hop.method != Method::Cpu) {
            return Some(self.clone());
        }
        let pinned = |end| {
            if end == End::Pageable {
                End::Pinned(None)
            } else {
                end
            }
        };
        (self.scatter_method != ScatterMethod::Loop).then(|| Path {
            scatter_method: self.scatter_method,
            ..Self::straight(pinned(self.src), pinned(self.dsts[0]), Method::Copy)
        })
    }

    pub fn name(&self, buffer: Buffer) -> String {
        match self.end(buffer) {
            Some(end) => end.to_string(),
            None => self.location(buffer).ring_name(),
        }
    }

    pub fn describe(&self, topology: &Topology) -> String {
        let mut text = String::new();
        let mut at = None;
        for hop in &self.hops {
            if at != Some(hop.from) {
                text += &format!(
                    "{}{}",
                    if at.is_some() { ", " } else { "" },
                    self.name(hop.from)
                );
            }
            let how = match (
                hop.method,
                self.pair(hop)
                    .and_then(|(from, to)| topology.link(from, to)),
            ) {
                (Method::Peer, Some(Link::NvLink(_))) => " over NVLink".into(),
                (Method::Peer, Some(_)) => " over PCIe".into(),
                (Method::Driver, _) => " by the driver's own copy through the host".into(),
                (Method::Nccl(Some(bridge)), _) => {
                    format!(" by NCCL, over NVLink through GPU {bridge}")
                }
                (Method::Nccl(None), _) => " by NCCL".into(),
                (Method::Reduce, _) => " by the reduce kernel".into(),
                _ => String::new(),
            };
            text += &format!(" -> {}{how}", self.name(hop.to));
            at = Some(hop.to);
        }
        text + match self.scatter_method {
            ScatterMethod::Loop => "",
            ScatterMethod::DriverBatch => ", with the batch call",
            ScatterMethod::Rows => ", with 2D copies",
            ScatterMethod::BlockKernel | ScatterMethod::PieceKernel => ", with the copy kernel",
            ScatterMethod::StridedKernel => ", with the strided kernel",
        } + if self.is_captured { ", in a graph" } else { "" }
    }
}
