//! All that a machine holds. The files for each kind of call add the methods that change it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::thread::ThreadId;
use std::time::Instant;

use super::codes::{INVALID_DEVICE, NOT_INITIALIZED, Status};
use super::effects::{Effect, Hardware};
use super::rank::Calls;
use super::recordings::{Capture, CaptureMode, Executable, Graph, UserObject};
use super::resources::{Event, HostBlock, Module, Pool, Stream, VirtualMemory};
use crate::fault::Action;
use crate::fault::set::{FaultSet, Operation};
use crate::machine::wiring::{Gpu, Wiring};
use crate::model::costs;
use crate::model::fabric::Fabric;
use crate::model::hazard::{Clock, Hazard, HazardKind};
use crate::model::memory::Home;
use crate::model::scales::Scales;
use crate::model::scheduler::Scheduler;
use crate::model::write_cache::WriteCache;
use crate::{Options, Usage, visible};

const MOST_HAZARDS: usize = 1000;

/// GPUs are named by ordinal here, except toward the wiring and the fabric.
pub(crate) struct State {
    pub(super) wiring: Arc<Wiring>,
    pub(super) mask: Option<String>,
    pub(super) host_id: String,
    pub(super) pci_bus_order: bool,
    pub(super) launch_blocking: bool,
    pub(super) has_several_hardware_queues: bool,
    /// True if all that CUDA allows is allowed.
    pub(super) lenient: bool,
    pub(super) on_hazard: Option<fn(&Hazard)>,
    pub(super) scales: Scales,
    /// Each ordinal's place in the wiring.
    pub(super) visible: Vec<usize>,
    pub(super) fabric: Fabric,
    /// By NUMA node.
    pub(super) write_caches: BTreeMap<u32, WriteCache>,
    pub(super) scheduler: Scheduler<Effect>,
    pub(super) hardware: Hardware,
    pub faults: FaultSet,
    pub hazards: Vec<Hazard>,
    pub moves_bytes: bool,
    /// The thread whose work moves no bytes in any case.
    pub only_timed: Option<std::thread::ThreadId>,

    /// All of the host's threads share one time, unless they are [hosts](super::hosts), and one knowledge of what has finished.
    pub(super) now: f64,
    /// With a real clock, when `now` was last brought up to it.
    pub(super) real_time: Option<Instant>,
    /// Whether a thread moves the clock on for rank kernels.
    pub(super) keeps_time_for_kernels: bool,
    pub(super) seen: Clock,
    /// What [destructors](UserObject) have told the host since its last call.
    pub(super) released: Arc<parking_lot::Mutex<Vec<Clock>>>,
    /// No wait or sleep moves the clock past this, since a background thread is due then.
    pub(super) alarm: f64,
    /// Threads that the program can do without for a while.
    pub(super) background_threads: HashSet<ThreadId>,
    /// What faults did to the call in progress, other than fail, delay or block it.
    pub(super) injected: Vec<Action>,
    pub(super) repairs: u64,

    /// The process that called `cuInit`.
    pub(super) initialized_by: Option<u32>,
    pub(super) retains: Vec<u32>,
    pub(super) current: HashMap<ThreadId, usize>,
    /// The contexts below each thread's current one on its stack.
    pub(super) pushed_down: HashMap<ThreadId, Vec<usize>>,
    /// The NUMA node of each thread that has been bound to one.
    pub(super) thread_nodes: HashMap<ThreadId, u32>,
    /// The same for memory that is yet to be registered, by address.
    pub(super) bound_nodes: HashMap<u64, u32>,
    pub(super) peers: BTreeSet<(usize, usize)>,
    /// The owner of a pool, and a GPU that may reach it.
    pub(super) pool_grants: BTreeSet<(usize, usize)>,
    pub(super) pools: Vec<Pool>,
    pub(super) virtual_memory: VirtualMemory,
    pub(super) modules: Vec<Option<Module>>,
    pub(super) streams: Vec<Stream>,
    pub(super) default_streams: HashMap<(usize, Option<ThreadId>), usize>,
    pub(super) events: Vec<Option<Event>>,
    /// Those in progress.
    pub(super) captures: Vec<Capture>,
    pub(super) capture_modes: HashMap<ThreadId, CaptureMode>,
    pub(super) graphs: Vec<Option<Graph>>,
    pub(super) executables: Vec<Option<Executable>>,
    /// Each with how many references the program holds, apart from its graphs'.
    pub(super) user_objects: Vec<Option<(Arc<UserObject>, u32)>>,
    /// Host memory that the simulator allocated, by address.
    pub(super) host_blocks: BTreeMap<u64, HostBlock>,
    pub(super) nccl: Calls,
    pub(super) totals: Usage,
}

impl State {
    /// For work that this thread queues now.
    pub fn moves_bytes(&self) -> bool {
        self.moves_bytes
            && self
                .only_timed
                .is_none_or(|thread| thread != std::thread::current().id())
    }

    pub(super) fn new(wiring: &Wiring, options: &Options) -> Self {
        let wiring = Arc::new(wiring.clone());
        let visible = visible::ordinals(
            &wiring,
            options.visible_devices.as_deref(),
            options.pci_bus_order,
        );
        Self {
            mask: options.visible_devices.clone(),
            host_id: options.host_id.clone(),
            pci_bus_order: options.pci_bus_order,
            launch_blocking: options.launch_blocking,
            has_several_hardware_queues: options.hardware_queues != Some(1),
            lenient: options.lenient,
            on_hazard: options.on_hazard,
            scales: options.scales,
            fabric: Fabric::new(wiring.clone(), options.scales),
            write_caches: BTreeMap::new(),
            scheduler: Scheduler::new(
                options.schedule,
                options.hardware_queues.unwrap_or(costs::HARDWARE_QUEUES),
            ),
            hardware: Hardware::new(),
            faults: FaultSet::default(),
            hazards: Vec::new(),
            moves_bytes: true,
            only_timed: None,
            now: 0.0,
            real_time: options.real_clock.then(Instant::now),
            keeps_time_for_kernels: false,
            seen: Clock::default(),
            released: Arc::default(),
            alarm: f64::INFINITY,
            background_threads: HashSet::new(),
            injected: Vec::new(),
            repairs: 0,
            initialized_by: None,
            retains: vec![0; visible.len()],
            current: HashMap::new(),
            pushed_down: HashMap::new(),
            thread_nodes: HashMap::new(),
            bound_nodes: HashMap::new(),
            peers: BTreeSet::new(),
            pool_grants: BTreeSet::new(),
            pools: vec![Pool::default(); visible.len()],
            virtual_memory: VirtualMemory::default(),
            modules: Vec::new(),
            streams: Vec::new(),
            default_streams: HashMap::new(),
            events: Vec::new(),
            captures: Vec::new(),
            capture_modes: HashMap::new(),
            graphs: Vec::new(),
            executables: Vec::new(),
            user_objects: Vec::new(),
            host_blocks: BTreeMap::new(),
            nccl: Calls::default(),
            totals: Usage {
                sent_bytes: vec![0; visible.len()],
                ..Usage::default()
            },
            wiring,
            visible,
        }
    }

    /// With a real clock, a call costs the time that it really takes.
    pub(super) fn count_call(&mut self, cost: f64) {
        self.totals.calls += 1;
        for launches in self.released.lock().drain(..) {
            self.seen.join(&launches);
        }
        if self.real_time.is_none() {
            self.now += cost * self.scales.call_time;
        }
    }

    /// A child that was forked after `cuInit` counts as not initialised, for good.
    pub(super) fn check_initialized(&self) -> Status {
        if self.initialized_by == Some(std::process::id()) {
            Ok(())
        } else {
            Err(NOT_INITIALIZED)
        }
    }

    pub(super) fn check_healthy(&self) -> Status {
        self.check_initialized()?;
        match self.hardware.poison {
            Some(code) => Err(code),
            None => Ok(()),
        }
    }

    pub(super) fn gpu(&self, ordinal: usize) -> Status<&Gpu> {
        self.visible
            .get(ordinal)
            .map(|&index| &self.wiring.gpus[index])
            .ok_or(INVALID_DEVICE)
    }

    /// The actions that strike something that happens at this instant, such as a call.
    pub(super) fn actions_now(&mut self, operation: &Operation) -> Vec<Action> {
        let mut strikes = self.faults.strikes_for(operation);
        if strikes.iter().any(|strike| strike.flows > 0) {
            self.catch_up();
            let peer_copies = self.scheduler.peer_copies();
            strikes.retain(|strike| strike.flows <= peer_copies);
        }
        self.hardware.faults_fired += strikes.len() as u64;
        strikes.iter().map(|strike| strike.action).collect()
    }

    pub(super) fn answer(&self) -> Option<u64> {
        self.injected.iter().find_map(|action| {
            if let Action::Answer(value) = action {
                Some(*value)
            } else {
                None
            }
        })
    }

    pub(super) fn report(&mut self, kind: HazardKind, bytes: Range<u64>, message: String) {
        if self.hazards.len() < MOST_HAZARDS {
            let hazard = Hazard::new(kind, bytes, message);
            if let Some(report) = self.on_hazard {
                report(&hazard);
            }
            self.hazards.push(hazard);
        }
    }

    /// Refuses a call that no correct program makes, and reports it even if the code is ignored.
    pub(super) fn misuse<T>(&mut self, code: i32, message: impl Into<String>) -> Status<T> {
        self.report(HazardKind::Misuse, 0..0, message.into());
        Err(code)
    }

    pub fn usage(&self) -> Usage {
        let memory = &self.hardware.memory;
        let mut streams_by_gpu = vec![0; self.visible.len()];
        for stream in self
            .streams
            .iter()
            .filter(|stream| stream.is_created_and_alive())
        {
            streams_by_gpu[stream.gpu] += 1;
        }
        Usage {
            contexts: (0..self.visible.len())
                .filter(|&gpu| self.retains[gpu] > 0)
                .collect(),
            peers: self.peers.iter().copied().collect(),
            device_bytes: memory.bytes_where(|home| matches!(home, Home::Device { .. })),
            pinned_bytes: memory.bytes_where(|home| matches!(home, Home::Pinned { .. })),
            pinned_bytes_by_node: memory.pinned_bytes_by_node(),
            streams: streams_by_gpu.iter().sum(),
            streams_by_gpu,
            events: self.events.iter().flatten().count(),
            graphs: self.graphs.iter().flatten().count()
                + self.executables.iter().flatten().count(),
            communicators: self
                .hardware
                .communicators
                .iter()
                .filter(|rank| !rank.ended)
                .count(),
            nccl_ids: self.nccl.ids_made,
            faults_fired: self.hardware.faults_fired,
            ..self.totals.clone()
        }
    }
}
