//! Work as data: commands, and the captures and graphs that hold them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread::ThreadId;

use parking_lot::Mutex;

use super::arithmetic::Reduce;
use super::checksum_kernel::ChecksumKernel;
use super::codes::{INVALID_VALUE, Status};
use super::convert::Convert;
use super::rank_kernel::RankProgram;
use crate::model::costs;
use crate::model::hazard::Clock;
use crate::model::memory::Segment;

/// `CUstreamCaptureMode`: whose captures keep a thread from calls such as queries and frees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CaptureMode {
    #[default]
    Global = 0,
    ThreadLocal = 1,
    Relaxed = 2,
}

impl TryFrom<i32> for CaptureMode {
    type Error = i32;

    fn try_from(number: i32) -> Status<Self> {
        match number {
            0 => Ok(Self::Global),
            1 => Ok(Self::ThreadLocal),
            2 => Ok(Self::Relaxed),
            _ => Err(INVALID_VALUE),
        }
    }
}

pub(super) struct Capture {
    pub graph: usize,
    pub thread: ThreadId,
    pub mode: CaptureMode,
    pub is_broken: bool,
    /// Its branches: first the stream that began it, and then those that have joined. Each has a
    /// clock, which counts every branch's copies and launches that it comes after.
    pub branches: Vec<(usize, Clock)>,
}

/// A record made during a capture. It is an edge of the graph, and never signals its event.
#[derive(Clone)]
pub(super) struct CapturedRecord {
    pub graph: usize,
    pub node: usize,
    pub clock: Clock,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Method {
    Copy,
    /// In the strict model, the only one that goes through the host when there is no mapping.
    PeerCopy,
    Batch,
    /// The 2D call.
    Rows,
    Kernel,
}

/// Work that a stream can run now, or a graph at each of its launches.
#[derive(Clone)]
pub(super) enum Command {
    Copy {
        segments: Vec<Segment>,
        method: Method,
    },
    Fill {
        address: u64,
        len: u64,
        word: [u8; 4],
    },
    Convert(Box<Convert>),
    EmptyKernel,
    Reduce(Box<Reduce>),
    Checksums(Box<ChecksumKernel>),
    /// With its number of blocks.
    Rank(Box<RankProgram>, u32),
}

#[derive(Clone)]
pub(super) enum Step {
    Run(Command),
    Record,
    /// For the node with this index.
    Wait {
        record: usize,
    },
    /// Each launch records this event of the program's.
    RecordEvent(u64),
    /// Each launch waits for what this event stood for when the launch was made.
    WaitForEvent(u64),
}

#[derive(Clone)]
pub(super) struct Node {
    pub branch: usize,
    pub step: Step,
}

#[derive(Clone)]
pub(super) struct Graph {
    /// In the order that they were captured.
    pub nodes: Vec<Node>,
    /// The GPU of each stream that was in the capture.
    pub branch_gpus: Vec<usize>,
    pub objects: Vec<Arc<UserObject>>,
}

impl Graph {
    pub fn starting_on(gpu: usize) -> Self {
        Self {
            nodes: Vec::new(),
            branch_gpus: vec![gpu],
            objects: Vec::new(),
        }
    }

    /// What a launch costs the host. An edge between two branches counts as a node.
    pub fn launch_seconds(&self) -> f64 {
        let gpus: BTreeSet<_> = self.branch_gpus.iter().collect();
        let nodes = self
            .nodes
            .iter()
            .filter(|node| !matches!(node.step, Step::Record));
        gpus.len() as f64 * costs::GRAPH_LAUNCH + nodes.count() as f64 * costs::GRAPH_NODE
    }
}

pub(super) struct Executable {
    pub graph: Graph,
    /// The driver's own stream for each branch. Sharing them is what orders its launches.
    pub streams: Vec<usize>,
}

/// Runs its destructor when the last reference goes. The machine is locked then, so a destructor
/// that calls CUDA, which is forbidden, deadlocks.
pub(super) struct UserObject {
    pub destructor: Mutex<Option<Box<dyn FnOnce() + Send>>>,
    /// The launches that have kept it alive. From the destructor, the host learns that they are over.
    pub launches: Mutex<Clock>,
    /// Where it leaves that news.
    pub released: Arc<Mutex<Vec<Clock>>>,
}

impl Drop for UserObject {
    fn drop(&mut self) {
        self.released
            .lock()
            .push(std::mem::take(self.launches.get_mut()));
        if let Some(destructor) = self.destructor.get_mut().take() {
            destructor();
        }
    }
}
