//! The one seam between the library and the machine, close to CUDA's own calls.
//!
//! Nothing is validated here. The layers above see to it that every address and handle is alive
//! for as long as queued work can use it, and that the right context is current.

#[cfg(test)]
mod abi;
pub(crate) mod affinity;
pub(crate) mod checksum_arguments;
pub(crate) mod codes;
mod context_scope;
pub(crate) mod cuda;
pub(crate) mod kernel;
mod kernel_arguments;
mod kernel_launch;
mod launch_gate;
pub(crate) mod linux;
mod loader;
mod nccl;
pub(crate) mod nccl_library;
mod nvml;
mod polling;
pub(crate) mod rank_program;
pub(crate) mod shared_memory;
#[cfg(feature = "sim")]
pub(crate) mod sim;
mod timer;

use std::ffi::CStr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

pub(crate) use context_scope::ContextScope;
use kernel_launch::Launch;
pub(crate) use launch_gate::LaunchGate;
pub(crate) use polling::{SPIN, comes_true};
pub(crate) use timer::Timer;

/// A CUDA result code. It stays a number, since a driver may return one newer than any list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Code(pub i32);

pub(crate) type Status<T = ()> = Result<T, Code>;

macro_rules! handles {
    ($($name:ident),*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub(crate) struct $name(pub u64);
    )*};
}
handles!(
    ContextHandle,
    StreamHandle,
    EventHandle,
    PoolHandle,
    PhysicalHandle,
    ModuleHandle,
    KernelHandle,
    GraphHandle,
    ExecutableHandle,
    RankHandle
);

impl StreamHandle {
    pub const LEGACY: Self = Self(1);
    pub const PER_THREAD: Self = Self(2);
}

/// What CUDA says of a GPU, with no context.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct DeviceFacts {
    pub name: String,
    pub uuid: [u8; 16],
    pub pci: String,
    pub memory_bytes: u64,
    pub compute_capability: (u32, u32),
}

/// What NVML says of a machine. It numbers GPUs its own way, and sees those that CUDA hides.
#[derive(Clone, Debug, Default)]
pub(crate) struct NvmlFacts {
    pub driver_version: Option<String>,
    pub gpus: Vec<NvmlGpu>,
    /// The indices of GPUs that have stopped answering.
    pub lost: Vec<u32>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct NvmlGpu {
    pub index: u32,
    pub name: Option<String>,
    pub uuid: Option<String>,
    pub pci: Option<String>,
    pub memory_bytes: Option<u64>,
    /// It is split into MIG slices, which CUDA shows in its place.
    pub mig: bool,
    pub pcie_generation: Option<u32>,
    pub pcie_width: Option<u32>,
    /// It may drop while the GPU is idle.
    pub current_pcie_width: Option<u32>,
    /// The rated MB/s, in each direction, of all its C2C links to a Grace CPU.
    pub c2c_mbs: Option<u64>,
    pub cpus: Vec<u32>,
    pub memory_nodes: Vec<u32>,
    /// For each active NVLink, the address of the GPU at its far end, or `None` for a switch.
    pub nvlinks: Vec<Option<String>>,
    /// For other GPUs by index: 10 for `PIX`, then 20, 30, 40, and 50 for `SYS`.
    pub levels: Vec<(u32, u32)>,
}

/// What CUDA says of a device pointer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PointerFacts {
    pub ordinal: usize,
    /// It came from `cuMemAlloc`, so enabling peer access covers it.
    pub plain: bool,
    pub pool: Option<PoolHandle>,
    /// Where its allocation ends, if the driver says.
    pub end: Option<u64>,
    /// The driver calls managed memory a GPU's, although its pages migrate.
    pub is_managed: bool,
}

/// Pinned, portable host memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pinned {
    pub address: u64,
    pub bytes: usize,
    pub origin: PinnedOrigin,
}

/// Who allocated pinned memory. Unless the driver did, it has only registered it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PinnedOrigin {
    Driver,
    OurMapping,
    Caller,
}

/// A `CUstreamCaptureMode`: whose captures keep a thread from querying, allocating and freeing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CaptureMode(pub i32);

impl CaptureMode {
    /// Any thread's that is in this mode too. It is the default.
    pub const GLOBAL: Self = Self(0);
    /// Nobody's.
    pub const RELAXED: Self = Self(2);
}

/// The capture that a stream is in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capture {
    /// No other capture of the process has it.
    pub id: u64,
    pub graph: GraphHandle,
    /// Some call has broken it, so it will give no graph.
    pub is_broken: bool,
}

/// Some drivers refuse a 2D copy with a longer pitch.
pub(crate) const MAX_PITCH: usize = i32::MAX as usize;

/// A 2D copy: `count` rows like the first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub first: Piece,
    pub count: usize,
    pub dst_pitch: usize,
    pub src_pitch: usize,
}

/// Device memory that is shared between processes comes in multiples of this.
pub(crate) const MAPPING_GRANULARITY: usize = 2 << 20;

/// Drivers have crashed on batches of tens of thousands. Short ones also start moving sooner.
pub(crate) const LONGEST_BATCH: usize = 512;

/// One contiguous copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub dst: u64,
    pub src: u64,
    pub bytes: usize,
}

/// How CUDA numbers GPUs before any mask is applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeviceOrder {
    PciBusId,
    /// By the driver's own idea of speed, and equal GPUs by address.
    FastestFirst,
    Unknown,
}

/// What can be learned of a machine without initialising CUDA.
pub(crate) trait System: Send + Sync {
    fn is_simulated(&self) -> bool;
    /// The error says why NVML cannot be used.
    fn nvml(&self) -> Result<NvmlFacts, String>;
    fn read_sysfs(&self, path: &str) -> Option<String>;
    fn resolve_sysfs(&self, path: &str) -> Option<String>;
    /// The value of `CUDA_VISIBLE_DEVICES`.
    fn visible_devices(&self) -> Option<String>;
    /// The value of `NCCL_HOSTID`. Processes that differ in it count as being on different hosts.
    fn host_id(&self) -> String;
    /// How many cores this process may use.
    fn cpu_count(&self) -> usize;
    /// Which cores this process may use: at least one.
    fn allowed_cpus(&self) -> std::io::Result<Vec<u32>>;
    fn device_order(&self) -> DeviceOrder;
    /// CUDA's GPUs, if it has already been initialised in this process.
    fn started_cuda_devices(&self) -> Option<Vec<DeviceFacts>>;
    /// The GPUs that CUDA shows a child process. The error says why it shows none.
    fn cuda_devices_of_a_child(&self) -> Result<Vec<DeviceFacts>, String>;
}

/// A signal that a peer needs could lie behind the wait for that peer.
const ONE_HARDWARE_QUEUE: &str =
    "CUDA_DEVICE_MAX_CONNECTIONS is 1; raise it, or take it out of the environment";

/// An initialised CUDA driver.
pub(crate) trait Driver: Send + Sync {
    fn system(&self) -> &dyn System;
    /// The error says why NCCL cannot be used.
    fn nccl(&self) -> Result<&dyn Nccl, String>;

    fn launch_gate(&self) -> &LaunchGate;
    /// Whether `CUDA_LAUNCH_BLOCKING` makes each launch wait for its kernel.
    fn launches_block(&self) -> bool;
    /// How many blocks of the rank kernel a GPU runs at once. The error says why no kernel should wait there for
    /// another GPU's.
    fn room_for_spinning_blocks(&self, ordinal: usize) -> Result<usize, &'static str>;
    /// Lets the calling thread run on these cores only.
    fn bind_this_thread(&self, cpus: &[u32]) -> std::io::Result<()>;

    /// Time since some fixed moment. Deadlines use it, so that they are virtual when simulated.
    fn now(&self) -> Duration;
    fn sleep(&self, duration: Duration);
    /// A timer on that clock, for a background thread to sleep on.
    fn timer(&self) -> Arc<dyn Timer> {
        Arc::new(timer::WallClockTimer::new())
    }
    /// How many calls have been made, where a simulator counts them.
    fn calls_so_far(&self) -> Option<u64> {
        None
    }
    /// Runs the programs of a group's ranks at the same time, in the order of the ranks. A simulator
    /// gives each a time of its own.
    fn run_ranks(&self, programs: Vec<Box<dyn FnOnce() + Send + '_>>) {
        std::thread::scope(|threads| {
            for program in programs {
                threads.spawn(program);
            }
        });
    }
    /// Tells a simulator that the caller is about to write something that this rank reads.
    fn signals_rank(&self, _rank: usize) {}
    /// Lets a simulator wait in virtual time for another rank's signal, unless the caller `has_news`
    /// already. False if the caller must wait for real.
    fn await_signal(&self, _has_news: bool) -> bool {
        false
    }
    /// Tells a simulator that the caller is polling for a background thread's work.
    fn polls_background_work(&self) {}
    /// Tells a simulator that the CPU is accessing pinned memory, copying it on `cores` if any.
    fn host_touches(&self, _address: u64, _bytes: usize, _write: bool, _cores: usize) {}
    /// Tells a simulator that `mbind` has been asked to put the memory at this address, which is yet to be registered, on a node.
    fn host_places(&self, _address: u64, _node: u32) {}
    /// Tells a simulator that so many cores of one NUMA node have combined so many bytes.
    fn host_reduces(&self, _input_bytes: usize, _cores: usize) {}

    fn version(&self) -> Status<u32>;
    fn devices(&self) -> Status<Vec<DeviceFacts>>;
    fn can_access_peer(&self, from: usize, to: usize) -> Status<bool>;

    fn retain_primary(&self, ordinal: usize) -> Status<ContextHandle>;
    fn release_primary(&self, ordinal: usize) -> Status;
    fn current_context(&self) -> Status<ContextHandle>;
    fn set_current_context(&self, context: ContextHandle) -> Status;
    /// To be called first on each thread of ours. It keeps that thread's calls from breaking a graph
    /// capture on another.
    fn ignore_captures_on_this_thread(&self) {
        _ = self.exchange_capture_mode(CaptureMode::RELAXED);
    }
    /// Sets the calling thread's mode, and returns the one that it had.
    fn exchange_capture_mode(&self, mode: CaptureMode) -> Status<CaptureMode>;
    fn enable_peer_access(&self, peer: ContextHandle) -> Status;
    fn disable_peer_access(&self, peer: ContextHandle) -> Status;

    /// One that does not synchronise with the legacy stream. If it `has_priority`, its kernels get
    /// the next free SM ahead of other streams'. That does nothing for its copies.
    fn create_stream(&self, has_priority: bool) -> Status<StreamHandle>;
    fn destroy_stream(&self, stream: StreamHandle) -> Status;
    fn is_capturing(&self, stream: StreamHandle) -> Status<bool>;
    fn stream_wait(&self, stream: StreamHandle, event: EventHandle) -> Status;
    /// Whether the stream has finished its work, within the time allowed.
    fn stream_is_idle(&self, stream: StreamHandle, wait: Wait) -> Status<bool>;

    fn capture_of(&self, stream: StreamHandle) -> Status<Option<Capture>>;
    fn begin_capture(&self, stream: StreamHandle, mode: CaptureMode) -> Status;
    fn end_capture(&self, stream: StreamHandle) -> Status<GraphHandle>;
    /// Has `release` called once the graph, its clones and their executables are gone, and their
    /// launches are over; or, after an error, at any time. It must not call the driver, or block.
    fn release_with_graph(&self, graph: GraphHandle, release: Box<dyn FnOnce() + Send>) -> Status;
    /// On a stream in a capture: each launch waits there for the event's latest record before the launch.
    fn capture_wait(&self, stream: StreamHandle, event: EventHandle) -> Status;
    /// On a stream in a capture: each launch records the event there.
    fn capture_record(&self, event: EventHandle, stream: StreamHandle) -> Status;
    fn instantiate(&self, graph: GraphHandle) -> Status<ExecutableHandle>;
    fn destroy_graph(&self, graph: GraphHandle) -> Status;
    fn launch_graph(&self, executable: ExecutableHandle, stream: StreamHandle) -> Status;
    /// Launches that are in flight still finish.
    fn destroy_executable(&self, executable: ExecutableHandle) -> Status;

    fn create_event(&self, timing: bool) -> Status<EventHandle>;
    fn destroy_event(&self, event: EventHandle) -> Status;
    fn record(&self, event: EventHandle, stream: StreamHandle) -> Status;
    fn event_has_passed(&self, event: EventHandle, wait: Wait) -> Status<bool>;
    fn seconds_between(&self, start: EventHandle, end: EventHandle) -> Status<f64>;

    fn allocate(&self, bytes: usize) -> Status<u64>;
    /// May block until the GPU and its peers are idle.
    fn free(&self, address: u64) -> Status;
    fn default_pool(&self, ordinal: usize) -> Status<PoolHandle>;
    fn allocate_from_pool(
        &self,
        bytes: usize,
        pool: PoolHandle,
        stream: StreamHandle,
    ) -> Status<u64>;
    fn has_pool_access(&self, pool: PoolHandle, ordinal: usize) -> Status<bool>;
    fn set_pool_access(&self, pool: PoolHandle, ordinal: usize, granted: bool) -> Status;
    /// Zeroed, and on `node` where the system allows `mbind`. Otherwise it is on the calling
    /// thread's node.
    fn allocate_pinned(&self, bytes: usize, node: Option<u32>) -> Status<Pinned>;
    /// Pins a caller's memory, which must stay allocated until it is passed to `free_pinned`.
    fn register(&self, address: u64, bytes: usize) -> Status;
    fn is_pinned(&self, address: u64) -> Status<bool>;
    /// May block until every GPU is idle.
    fn free_pinned(&self, memory: Pinned) -> Status;
    /// Where the current context's GPU sees the pinned memory at this host address, if it has
    /// mapped it. Only [`Driver::copy`] takes a host address that differs from this one.
    fn device_address(&self, pinned: u64) -> Option<u64>;
    /// `None` for what is not device memory.
    fn pointer_facts(&self, address: u64) -> Status<Option<PointerFacts>>;

    /// Device memory that can be exported. It lives until every process has released and unmapped it.
    fn create_exportable(&self, ordinal: usize, bytes: usize) -> Status<PhysicalHandle>;
    fn export(&self, memory: PhysicalHandle) -> Status<OwnedFd>;
    fn import(&self, descriptor: BorrowedFd) -> Status<PhysicalHandle>;
    fn release(&self, memory: PhysicalHandle) -> Status;
    fn reserve_addresses(&self, bytes: usize) -> Status<u64>;
    fn free_addresses(&self, address: u64, bytes: usize) -> Status;
    fn map(&self, address: u64, bytes: usize, memory: PhysicalHandle) -> Status;
    /// Lets a GPU read and write a mapping.
    fn grant_access(&self, address: u64, bytes: usize, ordinal: usize) -> Status;
    fn unmap(&self, address: u64, bytes: usize) -> Status;

    /// Within one GPU, or between it and the host. In a capture, also between two GPUs.
    fn copy(&self, piece: Piece, stream: StreamHandle) -> Status;
    fn copy_peer(
        &self,
        piece: Piece,
        dst: ContextHandle,
        src: ContextHandle,
        stream: StreamHandle,
    ) -> Status;
    fn has_batch_copy(&self) -> bool;
    fn copy_batch(&self, pieces: &[Piece], stream: StreamHandle) -> Status;
    /// Both ends are mapped on the stream's GPU.
    fn copy_rows(&self, rows: Rows, stream: StreamHandle) -> Status;
    /// Loads PTX that ends in a NUL into the current context, for as long as that lives.
    fn load_module(&self, ptx: &str) -> Status<ModuleHandle>;
    fn find_kernel(&self, module: ModuleHandle, name: &CStr) -> Status<KernelHandle>;
    /// `launch` has that kernel's argument.
    fn launch_kernel(&self, kernel: KernelHandle, launch: Launch, stream: StreamHandle) -> Status;
    /// Repeats `word`. Unless its bytes are all the same, the range must be aligned to it.
    fn fill(&self, address: u64, bytes: usize, word: [u8; 4], stream: StreamHandle) -> Status;
}

/// How long to give the GPU before answering "not yet".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// One query, for housekeeping.
    Never,
    /// One query, which the caller will repeat. A simulator must therefore let time pass.
    Poll,
    For(Duration),
    /// Goes on with a wait that has lasted `waited`, for `more`.
    Resume {
        waited: Duration,
        more: Duration,
    },
}

/// An NCCL result code, and what NCCL last logged about it.
#[derive(Clone, Debug)]
pub(crate) struct NcclFailure {
    pub code: i32,
    pub detail: String,
}

pub(crate) type NcclStatus<T = ()> = Result<T, NcclFailure>;
pub(crate) type UniqueId = [u8; 128];

/// One end of an NCCL message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Message {
    pub sends: bool,
    pub address: u64,
    pub bytes: usize,
    pub peer: usize,
    pub rank: RankHandle,
    pub stream: StreamHandle,
}

/// NCCL, with non-blocking communicators. "In progress" counts as success: after a group, poll
/// [`Nccl::is_ready`] on each rank before using it or its stream. Any call may change the current
/// context.
pub(crate) trait Nccl: Send + Sync {
    fn version(&self) -> NcclStatus<u32>;
    fn unique_id(&self) -> NcclStatus<UniqueId>;
    fn group_start(&self) -> NcclStatus;
    fn group_end(&self) -> NcclStatus;
    /// On the current context's GPU.
    fn init_rank(&self, id: &UniqueId, size: usize, rank: usize) -> NcclStatus<RankHandle>;
    fn post(&self, message: Message) -> NcclStatus;
    fn is_ready(&self, rank: RankHandle) -> NcclStatus<bool>;
    /// Starts to flush what is outstanding. Once the rank is ready again, it can be destroyed.
    fn finalize(&self, rank: RankHandle) -> NcclStatus;
    /// May block.
    fn destroy(&self, rank: RankHandle) -> NcclStatus;
    /// May block.
    fn abort(&self, rank: RankHandle) -> NcclStatus;
}
