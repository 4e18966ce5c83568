//! What one rank keeps in order to run as a kernel: its memory, its schedules and its latest launch.

use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use bytemuck::Zeroable;
use foldhash::HashMap;
use parking_lot::Mutex;

use super::ordering::CallOrder;
use super::staged::Staging;
use crate::device::{Carrier, Device, Explain, OwnedStream, RankStatus};
use crate::driver::ContextScope;
use crate::driver::rank_program::{RankProgram, counters_bytes, state_bytes, status_bytes};
use crate::error::{Error, Result};
use crate::executor::buffers::Buffers;
use crate::lifetime::{Access, Allocation, Charge, Runtime};
use crate::memory::Region;
use crate::plan::kernels::{Channel, ChannelTable, KernelAlgorithm, KernelSchedule};
use crate::plan::path::Location;
use crate::plan::shape::Shape;
use crate::route::Priority;

/// Some memory, and where in it the channels begin. On a GPU, the counters that it polls come before those.
pub(crate) type ChannelMemory = (Arc<Allocation>, usize);

/// The host memory that every rank maps, and the host's view of it. Fences hold only the view, since they must not keep the
/// instance alive.
pub(crate) struct StatusMemory {
    pub view: Arc<RankStatus>,
    memory: Arc<Allocation>,
    _charge: Charge,
}

impl StatusMemory {
    /// `memory` is zeroed, and has [`KernelRank::status_bytes`]. See [`RankStatus`] for the rest.
    pub fn new(
        (memory, charge): (Allocation, Charge),
        ranks: (Range<usize>, usize),
        patience: Duration,
        explain: Explain,
    ) -> Arc<Self> {
        assert!(memory.end.gpu().is_none() && memory.bytes >= status_bytes(ranks.1));
        Arc::new_cyclic(|this: &Weak<Self>| {
            let place = (memory.address, this.clone() as Weak<dyn Send + Sync>);
            Self {
                // SAFETY: the memory is the host's and long enough, and the view is detached before it is dropped.
                view: Arc::new(unsafe { RankStatus::new(place, ranks, patience, explain) }),
                memory: Arc::new(memory),
                _charge: charge,
            }
        })
    }
}

impl Drop for StatusMemory {
    fn drop(&mut self) {
        self.view.detach();
    }
}

/// The memory that a rank shares with the others.
pub(crate) struct RankMemory<'a> {
    pub status: Arc<StatusMemory>,
    /// This rank's mapping of a [home](ChannelTable::home) of channels.
    pub home: &'a dyn Fn(usize, Location) -> Option<ChannelMemory>,
}

type Schedules = HashMap<(Arc<Shape>, KernelAlgorithm, usize), Arc<KernelSchedule>>;

pub(crate) struct KernelRank {
    pub table: Arc<ChannelTable>,
    pub rank: usize,
    pub status: Arc<RankStatus>,
    _status_memory: Arc<StatusMemory>,
    /// See [`should_take_turns`](crate::plan::kernels::should_take_turns).
    takes_turns: bool,
    /// A program with all but its tasks.
    pub(super) blank: RankProgram,
    /// Where its GPU sees each of its channels, and whether that is its own memory.
    pub(super) channels: HashMap<Channel, (u64, bool)>,
    /// All that its kernels touch, apart from a call's buffers.
    memory: Vec<Arc<Allocation>>,
    /// There are few kinds of call, so this needs no bound.
    schedules: Mutex<Schedules>,
    pub(super) order: Mutex<CallOrder>,
    /// For calls whose buffers have no stream.
    stream: OnceLock<OwnedStream>,
    pub(super) staging: OnceLock<Staging>,
    pub device: Arc<Device>,
    pub(super) runtime: Arc<Runtime>,
}

impl KernelRank {
    /// On a GPU with peer links, so many bytes come before the channels.
    pub fn counters_bytes(ranks: usize) -> usize {
        counters_bytes(ranks, ChannelTable::MOST_STRIPES)
    }

    /// Unless all links are peer links, the counters follow the status in host memory.
    pub fn status_bytes(table: &ChannelTable) -> usize {
        let counters = counters_bytes(table.ranks(), table.stripes);
        status_bytes(table.ranks())
            + if Self::polls_its_gpu(table) {
                0
            } else {
                counters
            }
    }

    fn polls_its_gpu(table: &ChannelTable) -> bool {
        table.ranks() > 1 && table.has_only_peer_links()
    }

    /// Loads the kernel, and zeroes this rank's counters. No rank may launch before all have done so. Each of a
    /// kernel's waits has the `deadline`.
    pub fn new(
        (runtime, scope): (&Arc<Runtime>, &ContextScope),
        table: Arc<ChannelTable>,
        (rank, gpu, takes_turns): (usize, usize, bool),
        shared: RankMemory,
        deadline: Duration,
    ) -> Result<Self> {
        let device = runtime.device(gpu)?.clone();
        runtime.as_setup(|| device.rank_kernel(scope))?;
        let address_of = |memory: &Allocation| match memory.end.gpu() {
            Some(_) => Ok(memory.address),
            None => device.address_of_ours(scope, memory.address),
        };
        let state = Arc::new(Allocation::on_gpu(
            runtime,
            scope,
            gpu,
            state_bytes(table.stripes),
        )?);
        let mut memory = vec![state.clone(), shared.status.memory.clone()];
        let mut find = |owner: usize, at: Location, bytes: Range<usize>| {
            let home =
                (shared.home)(owner, at).filter(|(home, start)| start + bytes.end <= home.bytes);
            let (home, start) = home.ok_or_else(|| {
                Error::unavailable(format!(
                    "rank {rank} has not mapped rank {owner}'s channels"
                ))
            })?;
            if !memory.iter().any(|known| Arc::ptr_eq(known, &home)) {
                memory.push(home.clone());
            }
            Result::<_>::Ok((
                address_of(&home)? + (start + bytes.start) as u64,
                home,
                start,
            ))
        };

        let (ranks, polled_bytes) = (table.ranks(), Self::counters_bytes(table.ranks()));
        let status_address = address_of(&shared.status.memory)?;
        let mut blank = RankProgram {
            status: status_address,
            state: state.address,
            deadline_nanoseconds: deadline.as_nanos() as u64,
            stripe_bytes: table.stripe_bytes as u32,
            stripes: table.stripes as u32,
            rank: rank as u8,
            ranks: ranks as u8,
            takes_turns: takes_turns.into(),
            ..RankProgram::zeroed()
        };
        blank.counters[..ranks].fill(status_address + status_bytes(ranks) as u64);
        let mut zeroed = vec![(state, 0..state_bytes(table.stripes))];
        for owner in (0..ranks).filter(|_| Self::polls_its_gpu(&table)) {
            let (address, home, start) = find(owner, Location::Gpu(owner), 0..polled_bytes)?;
            blank.counters[owner] = address;
            zeroed.extend((owner == rank).then_some((home, start..start + polled_bytes)));
        }
        let mut channels = HashMap::default();
        for channel in table.channels_of(rank) {
            let (owner, at, number) = table.home(channel);
            let start = number * table.channel_bytes()
                + if at == Location::Gpu(owner) {
                    polled_bytes
                } else {
                    0
                };
            let (address, ..) = find(owner, at, start..start + table.channel_bytes())?;
            channels.insert(channel, (address, at == Location::Gpu(rank)));
        }

        let stream = OwnedStream::new(scope, &device)?;
        for (allocation, bytes) in zeroed {
            let region = [Region::of(&allocation).part(bytes)];
            let (buffers, queue) = (Buffers::new(None, &region, &[]), stream.queue());
            let fill = || {
                device.blocking_call(scope, "queuing a fill", |driver| {
                    driver.fill(region[0].address, region[0].bytes, [0; 4], stream.handle())
                })
            };
            let fence = buffers.run_on(
                scope,
                &queue,
                buffers.earlier_users(scope, Priority::Bulk)?,
                fill,
            )?;
            fence.wait(scope, "zeroing a rank's counters", runtime.timeout)?;
        }
        Ok(Self {
            order: Mutex::new(CallOrder::new(scope, &stream)?),
            status: shared.status.view.clone(),
            _status_memory: shared.status,
            table,
            rank,
            takes_turns,
            blank,
            channels,
            memory,
            schedules: Mutex::default(),
            stream: OnceLock::new(),
            staging: OnceLock::new(),
            device,
            runtime: runtime.clone(),
        })
    }

    pub fn carrier(&self) -> Carrier {
        Carrier::Kernels(self.status.clone())
    }

    /// It is made when it is first asked for, since each stream takes one of the GPU's few hardware queues.
    pub fn stream(&self, scope: &ContextScope) -> Result<&OwnedStream> {
        if let Some(stream) = self.stream.get() {
            return Ok(stream);
        }
        let stream = OwnedStream::new(scope, &self.device)?;
        Ok(self.stream.get_or_init(|| stream))
    }

    /// This rank's operations. See [`ChannelTable::schedule`].
    pub(super) fn schedule(
        &self,
        shape: &Arc<Shape>,
        algorithm: KernelAlgorithm,
        partial_width: usize,
    ) -> Arc<KernelSchedule> {
        let build = || {
            Arc::new(
                self.table
                    .schedule(shape, algorithm, partial_width)
                    .of_rank(self.rank, self.takes_turns),
            )
        };
        let key = (shape.clone(), algorithm, partial_width);
        self.schedules
            .lock()
            .entry(key)
            .or_insert_with(build)
            .clone()
    }
}

/// A graph keeps its ranks until its launches are over, so only a plain call can still be running.
impl Drop for KernelRank {
    fn drop(&mut self) {
        self.status.abort(&Error::CallCancelled {});
        let staging = self.staging.get().map(|staging| &staging.memory);
        for fence in self.order.get_mut().in_flight() {
            for allocation in self.memory.iter().chain(staging) {
                allocation
                    .uses
                    .add_unordered(allocation.footprint(), Access::Write, fence);
            }
        }
    }
}
