//! A piece of memory, and the work in flight that uses it.
//!
//! The list of uses is what orders copies, and what keeps dropped memory from being freed. It
//! lives here and not in a receipt, so forgetting a receipt changes nothing.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::CallerStream;
use crate::driver::{Binding, Code, Patience, PoolHandle};
use crate::error::{Error, Result};
use crate::plan::request::{End, Memory};
use crate::runtime::{Context, Fence, Queue, Remains, Runtime, Watches};

/// Finished uses are looked for only once there are this many, since asking costs driver calls.
const FEW_USES: usize = 16;

struct Use {
    bytes: Range<u64>,
    write: bool,
    fence: Fence,
}

struct Uses {
    list: Vec<Use>,
    prune_at: usize,
    remains: Option<Remains>,
}

pub(crate) struct Allocation {
    pub address: u64,
    pub bytes: usize,
    pub end: End,
    /// The stream on which the owner of foreign memory uses it.
    pub home: Option<CallerStream>,
    uses: Mutex<Uses>,
    pub context: Arc<Context>,
    /// Last, so that if this is the last owner, everything else has let go before it shuts down.
    pub runtime: Arc<Runtime>,
}

impl Allocation {
    pub fn new(
        runtime: &Arc<Runtime>,
        context: &Arc<Context>,
        address: u64,
        bytes: usize,
        end: End,
        remains: Option<Remains>,
    ) -> Self {
        let uses = Mutex::new(Uses { list: Vec::new(), prune_at: FEW_USES, remains });
        Self {
            address,
            bytes,
            end,
            home: None,
            uses,
            context: context.clone(),
            runtime: runtime.clone(),
        }
    }

    /// Device memory with anything in it.
    pub fn device(
        runtime: &Arc<Runtime>,
        binding: &Binding,
        gpu: usize,
        bytes: usize,
    ) -> Result<Self> {
        let context = runtime.context(gpu)?;
        let cap = runtime.memory_limits[gpu];
        let allocate = || -> Result<(u64, usize)> {
            let reserve = |held: usize| {
                held.checked_add(bytes).filter(|&total| cap.is_none_or(|cap| total <= cap))
            };
            context
                .allocated
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, reserve)
                .map_err(|_| Error::OutOfMemory { gpu, bytes, cap })?;
            let address = context
                .blocking_call(binding, "allocating memory", |driver| driver.allocate(bytes))
                .map_err(|error| {
                    context.allocated.fetch_sub(bytes, Ordering::Relaxed);
                    when_out_of_memory(error, Error::OutOfMemory { gpu, bytes, cap: None })
                })?;
            Ok((address, bytes))
        };
        let held = match bytes {
            0 => None,
            _ => Some(runtime.exhume(binding, gpu, bytes).map_or_else(allocate, Ok)?),
        };
        let remains =
            held.map(|(address, bytes)| Remains::Device { address, bytes, reusable: true });
        Ok(Self::new(
            runtime,
            context,
            held.map_or(0, |held| held.0),
            bytes,
            End::plain(gpu),
            remains,
        ))
    }

    /// Memory from a caller's pool, for probing with.
    pub fn pooled(
        runtime: &Arc<Runtime>,
        binding: &Binding,
        gpu: usize,
        pool: PoolHandle,
        bytes: usize,
    ) -> Result<Self> {
        let context = runtime.context(gpu)?;
        let queue = Queue::idle(binding, context)?;
        let address = context.call(binding, "allocating from a pool", |driver| {
            driver.allocate_from_pool(bytes, pool, queue.stream())
        })?;
        context.allocated.fetch_add(bytes, Ordering::Relaxed);
        let remains = Remains::Device { address, bytes, reusable: false };
        let allocation = Self::new(
            runtime,
            context,
            address,
            bytes,
            End::Gpu(gpu, Memory::Pool(pool.0)),
            Some(remains),
        );
        allocation.note_on(binding, allocation.range(), &queue, Watches::new())?;
        Ok(allocation)
    }

    /// Zeroed host memory, pinned under a context that is in use anyway.
    pub fn pinned(
        runtime: &Arc<Runtime>,
        binding: &Binding,
        gpu: usize,
        node: Option<u32>,
        bytes: usize,
    ) -> Result<Self> {
        let context = runtime.context(gpu)?;
        let pin = || super::pinning::pin(context, binding, bytes, node);
        let memory = (bytes > 0)
            .then(pin)
            .transpose()
            .map_err(|error| when_out_of_memory(error, Error::OutOfPinnedMemory { bytes }))?;
        Ok(Self::new(
            runtime,
            context,
            memory.map_or(0, |memory| memory.address),
            bytes,
            End::Pinned(node),
            memory.map(Remains::Pinned),
        ))
    }

    pub fn range(&self) -> Range<u64> {
        self.address..self.address + self.bytes as u64
    }

    /// Visits the uses that an access must come after, each with whether it was a write.
    pub fn conflicts(&self, bytes: &Range<u64>, write: bool, mut visit: impl FnMut(&Fence, bool)) {
        let uses = self.uses.lock();
        let conflicts = |earlier: &&Use| {
            (write || earlier.write)
                && earlier.bytes.start < bytes.end
                && bytes.start < earlier.bytes.end
        };
        uses.list
            .iter()
            .filter(conflicts)
            .filter(|earlier| !earlier.fence.has_succeeded())
            .for_each(|earlier| visit(&earlier.fence, earlier.write));
    }

    /// Records a use that was ordered after all of its conflicts, and forgets those that it hides.
    pub fn note(&self, binding: &Binding, bytes: Range<u64>, write: bool, fence: &Fence) {
        let mut uses = self.uses.lock();
        let is_hidden = |earlier: &Use| {
            let covered = bytes.start <= earlier.bytes.start && earlier.bytes.end <= bytes.end;
            covered && (write || (!earlier.write && fence.shares_stream_with(&earlier.fence)))
        };
        uses.list.retain(|earlier| !is_hidden(earlier) && !earlier.fence.has_succeeded());
        if uses.list.len() >= uses.prune_at {
            uses.list
                .retain(|earlier| !earlier.fence.check(binding, Patience::Glance).unwrap_or(false));
            uses.prune_at = FEW_USES.max(2 * uses.list.len());
        }
        uses.list.push(Use { bytes, write, fence: fence.clone() });
    }

    /// Records a write by what has just been queued on `queue`, or else quarantines the bytes.
    pub fn note_on(
        &self,
        binding: &Binding,
        bytes: Range<u64>,
        queue: &Queue,
        watches: Watches,
    ) -> Result<Fence> {
        let fence = queue.fence(binding, watches);
        match &fence {
            Ok(fence) => self.note(binding, bytes, true, fence),
            Err(error) => {
                Fence::salvage(binding, &queue.context, queue.stream(), error, self.runtime.timeout)
                    .iter()
                    .for_each(|fence| self.note_unordered(bytes.clone(), true, fence))
            }
        }
        fence
    }

    /// Records a use that hides no other.
    pub fn note_unordered(&self, bytes: Range<u64>, write: bool, fence: &Fence) {
        self.uses.lock().list.push(Use { bytes, write, fence: fence.clone() });
    }

    pub fn fences(&self, write: bool) -> SmallVec<[Fence; 4]> {
        let mut fences = SmallVec::new();
        self.conflicts(&self.range(), write, |fence, _| fences.push(fence.clone()));
        fences
    }

    /// Blocks until the CPU may read this memory, or also write it.
    pub fn settle(&self, binding: &Binding, write: bool, timeout: Duration) -> Result<()> {
        const OPERATION: &str = "a copy that uses this pinned memory";
        self.fences(write).iter().try_for_each(|fence| {
            match fence.wait(binding, OPERATION, timeout) {
                // What a failed copy left is of no concern to one who will overwrite it.
                Err(_) if write && fence.has_passed(binding, Patience::Poll).unwrap_or(false) => {
                    Ok(())
                }
                outcome => outcome,
            }
        })
    }
}

fn when_out_of_memory(error: Error, instead: Error) -> Error {
    if matches!(error, Error::Cuda { code, .. } if Code(code) == Code::OUT_OF_MEMORY) {
        instead
    } else {
        error
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let uses = self.uses.get_mut();
        if let Some(remains) = uses.remains.take() {
            self.runtime.bury(
                &self.context,
                remains,
                uses.list.drain(..).map(|earlier| earlier.fence).collect(),
            );
        }
    }
}
