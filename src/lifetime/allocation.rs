//! A piece of memory, which outlives the work that uses it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::block_cache::{Block, BlockKind};
use super::captured_calls::CapturedCalls;
use super::deferred_frees::Owned;
use super::graph_uses::GraphUses;
use super::half_written::HalfWritten;
use super::runtime::Runtime;
use super::uses::{Access, Fences, Uses};
use crate::device::{Device, OwnedStream};
use crate::driver::{ContextScope, PoolHandle, StreamHandle, Wait};
use crate::error::Result;
use crate::layout::Footprint;
use crate::plan::path::Location;
use crate::plan::request::{End, Memory};
use crate::sync::{LockRank, Mutex};

static NEXT_ID: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Allocation {
    /// Unlike the address, it is never used again.
    pub id: u64,
    pub address: u64,
    pub bytes: usize,
    pub end: End,
    /// The stream on which the owner of foreign memory uses it.
    pub owners_stream: Option<StreamHandle>,
    pub uses: Uses,
    pub half_written: HalfWritten,
    pub graph_uses: GraphUses,
    /// What is freed or dropped after it. The lock only makes a keep-alive `Sync`.
    pub(super) owned: Mutex<Option<Owned>>,
    pub device: Arc<Device>,
    /// Last, so that if this is the last owner, everything else has let go before it shuts down.
    pub runtime: Arc<Runtime>,
}

impl Allocation {
    /// Tracks the uses of memory that something else keeps alive.
    pub fn borrowed(
        runtime: &Arc<Runtime>,
        device: &Arc<Device>,
        address: u64,
        bytes: usize,
        end: End,
    ) -> Self {
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            address,
            bytes,
            end,
            owners_stream: None,
            uses: Uses::new(),
            half_written: HalfWritten::new(),
            graph_uses: GraphUses::new(),
            owned: Mutex::new(LockRank::Leaf, None),
            device: device.clone(),
            runtime: runtime.clone(),
        }
    }

    /// Makes it drop `keep_alive` once it has been dropped itself, and its uses have passed.
    pub fn keeping_alive(mut self, keep_alive: Box<dyn Send>) -> Self {
        *self.owned.get_mut() = Some(Owned::KeepAlive(self.device.clone(), keep_alive));
        self
    }

    pub(super) fn take_block(&mut self, block: Block) {
        self.address = block.address;
        *self.owned.get_mut() = Some(Owned::Block(block));
    }

    /// New memory. `gpu` has a context that is in use anyway, to pin host memory under.
    pub(super) fn new(
        runtime: &Arc<Runtime>,
        scope: &ContextScope,
        (location, gpu): (Location, usize),
        bytes: usize,
    ) -> Result<Self> {
        let (gpu, end, kind) = match location {
            Location::Gpu(gpu) => (gpu, End::plain(gpu), BlockKind::Device),
            Location::Host(node) => (gpu, End::Pinned(node), BlockKind::Pinned(node)),
        };
        let device = runtime.device(gpu)?;
        let mut allocation = Self::borrowed(runtime, device, 0, bytes, end);
        if bytes > 0 {
            allocation.take_block(runtime.obtain(scope, device, kind, bytes)?);
        }
        Ok(allocation)
    }

    /// Device memory with anything in it.
    pub fn on_gpu(
        runtime: &Arc<Runtime>,
        scope: &ContextScope,
        gpu: usize,
        bytes: usize,
    ) -> Result<Self> {
        Self::new(runtime, scope, (Location::Gpu(gpu), gpu), bytes)
    }

    /// As [`Allocation::on_gpu`] for each of these sizes, with fewer calls to the driver.
    pub fn many_on_gpu(
        runtime: &Arc<Runtime>,
        scope: &ContextScope,
        gpu: usize,
        sizes: &[usize],
    ) -> Result<Vec<Self>> {
        let device = runtime.device(gpu)?;
        let new = |&bytes| Self::borrowed(runtime, device, 0, bytes, End::plain(gpu));
        let mut allocations: Vec<Self> = sizes.iter().map(new).collect();
        runtime.obtain_many(scope, device, sizes, |index, block| {
            allocations[index].take_block(block)
        })?;
        Ok(allocations)
    }

    /// Zeroed host memory, pinned under a context that is in use anyway.
    pub fn pinned(
        runtime: &Arc<Runtime>,
        scope: &ContextScope,
        gpu: usize,
        node: Option<u32>,
        bytes: usize,
    ) -> Result<Self> {
        Self::new(runtime, scope, (Location::Host(node), gpu), bytes)
    }

    /// Memory from a caller's pool, for probing with.
    pub fn pooled(
        runtime: &Arc<Runtime>,
        scope: &ContextScope,
        gpu: usize,
        pool: PoolHandle,
        bytes: usize,
    ) -> Result<Self> {
        let device = runtime.device(gpu)?;
        let stream = OwnedStream::new(scope, device)?;
        let address = device.call(scope, "allocating from a pool", |driver| {
            driver.allocate_from_pool(bytes, pool, stream.handle())
        })?;
        // A probe's memory counts against the GPU's limit, and is not refused for that.
        let charge = runtime.accounts[gpu].charge(bytes, usize::MAX);
        let block = Block::on_gpu(device, BlockKind::Pool, address, bytes, charge);
        let end = End::Gpu(gpu, Memory::Pool(pool.0));
        let mut allocation = Self::borrowed(runtime, device, 0, bytes, end);
        allocation.take_block(block);
        // The memory exists only once the stream has reached the allocation.
        allocation.note_work_on(scope, device, stream.handle(), &[])?;
        Ok(allocation)
    }

    /// Takes all that is on `stream` for a write of every byte, and orders these `graphs`' later launches after it.
    /// An error leaves the memory guarded against that work all the same.
    pub fn note_work_on(
        &self,
        scope: &ContextScope,
        device: &Device,
        stream: StreamHandle,
        graphs: &[Arc<CapturedCalls>],
    ) -> Result<()> {
        let (fence, outcome) = match device.record(scope, stream) {
            Ok(fence) => {
                self.uses
                    .add(scope, self.footprint(), Access::Write, &fence);
                (fence, Ok(()))
            }
            Err(error) => {
                let Some(fence) = device.fence_after_failure(scope, stream, &error, device.timeout)
                else {
                    return Err(error);
                };
                self.uses
                    .add_unordered(self.footprint(), Access::Write, &fence);
                (fence, Err(error))
            }
        };
        for calls in graphs {
            calls.launches.order_after(scope, &fence);
        }
        outcome
    }

    pub fn footprint(&self) -> Footprint {
        self.footprint_of(0..self.bytes)
    }

    pub fn footprint_of(&self, bytes: Range<usize>) -> Footprint {
        (self.address + bytes.start as u64..self.address + bytes.end as u64).into()
    }

    /// Whether no work uses it any more.
    pub fn is_idle(&self, scope: &ContextScope, wait: Wait) -> bool {
        self.uses
            .fences()
            .iter()
            .all(|fence| fence.has_passed(scope, wait).unwrap_or(false))
    }

    /// Blocks until the CPU may make this access to these bytes.
    pub fn wait_for_users(
        &self,
        scope: &ContextScope,
        bytes: Range<usize>,
        access: Access,
        timeout: Duration,
    ) -> Result<()> {
        for fence in self
            .uses
            .conflicting_fences(&self.footprint_of(bytes), access)
        {
            let waited =
                fence.wait_unless_cancelled(scope, "a copy that uses this pinned memory", timeout);
            // Whether a failed copy has left the bytes readable is for `half_written` to say.
            if waited.is_err() && !fence.has_passed(scope, Wait::Poll).unwrap_or(false) {
                return waited;
            }
        }
        Ok(())
    }

    /// The callers' graphs that an access to these bytes must be ordered with.
    pub fn graphs_in_conflict(
        &self,
        footprint: &Footprint,
        access: Access,
    ) -> Vec<Arc<CapturedCalls>> {
        let mut graphs = Vec::new();
        (self.graph_uses).find_conflicts(&footprint.bounds, access, &mut graphs);
        graphs
    }

    /// Refuses a read of half-written bytes. Otherwise it gives the fences of the unconfirmed writes that the read depends on.
    /// The graphs that write the bytes have just been [reviewed](Runtime::review_launches).
    pub fn check_read(&self, footprint: &Footprint) -> Result<Fences> {
        self.half_written.check_launches(footprint)?;
        self.half_written.check_read(footprint)
    }

    /// Blocks until no failure can turn out to have half written these bytes, and refuses them if one has.
    pub fn wait_until_readable(&self, scope: &ContextScope, footprint: &Footprint) -> Result<()> {
        let writers = self.graphs_in_conflict(footprint, Access::Read);
        if !writers.is_empty() {
            // The owner orders the launches with this stream.
            if let Some(stream) = self.owners_stream {
                (self.device.record(scope, stream)?).wait(
                    scope,
                    "a graph's launch",
                    self.runtime.timeout,
                )?;
            }
            self.runtime.wait_for_launches(scope, &writers)?;
        }
        self.half_written.check_launches(footprint)?;
        self.wait_for_plain_writes(scope, footprint)
    }

    /// The same, except that it leaves out what callers' graphs write.
    pub fn wait_for_plain_writes(&self, scope: &ContextScope, footprint: &Footprint) -> Result<()> {
        for fence in self.half_written.check_read(footprint)? {
            if let Err(error) = fence.wait(scope, "an earlier copy", self.runtime.timeout) {
                self.half_written.check_read(footprint)?;
                return Err(error);
            }
        }
        Ok(())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(owned) = self.owned.get_mut().take() {
            self.runtime.defer(owned, self.uses.fences());
        }
    }
}
