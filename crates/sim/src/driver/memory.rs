//! Allocating, pinning and freeing memory, and checking each access to it.

use parking_lot::MutexGuard;

use super::codes::{INVALID_VALUE, OUT_OF_MEMORY, Status};
use super::effects::Effect;
use super::entry::Driver;
use super::resources::HostBlock;
use super::state::State;
use super::waiting::block_on_work;
use crate::fault::set::Operation;
use crate::model::costs;
use crate::model::hazard::Access;
use crate::model::memory::{Allocator, Home};
use crate::model::scheduler::Work;
use crate::{Call, HazardKind, MemoryKind, Part};

const ALREADY_REGISTERED: i32 = 712;
const NOT_REGISTERED: i32 = 713;
pub(super) const HOST_PAGE: usize = 4096;

pub(super) fn sized(bytes: u64) -> Operation<'static> {
    Operation {
        bytes,
        ..Operation::default()
    }
}

/// Waits as a free does, and reports any use of the range that the program has not ordered first.
fn block_then_check(
    state: &mut MutexGuard<State>,
    address: u64,
    len: u64,
    chosen: impl Fn(usize) -> bool,
    call: &str,
) -> Status {
    if state.lenient {
        block_on_work(state, chosen, call)?;
        state.check_unused(address, len);
        return Ok(());
    }
    state.check_unused(address, len);
    block_on_work(state, chosen, call)
}

impl Driver {
    pub fn allocate(&self, bytes: u64) -> Status<u64> {
        let mut state = self.cuda_for(Call::MemAlloc, costs::ALLOCATION, sized(bytes))?;
        let gpu = state.current_gpu()?;
        state.allocate(gpu, Allocator::Plain, bytes)
    }

    pub fn free(&self, address: u64) -> Status {
        let mut state = self.cuda(Call::MemFree, costs::ALLOCATION)?;
        state.current_gpu()?;
        if address == 0 {
            return Ok(());
        }
        let (Home::Device { gpu, allocator }, len) = state.whole_allocation(address)? else {
            return state.misuse(INVALID_VALUE, "host memory was freed as device memory");
        };
        if allocator == Allocator::Plain {
            let reached: Vec<bool> = (0..state.visible.len())
                .map(|other| other == gpu || state.are_connected(gpu, other))
                .collect();
            block_then_check(&mut state, address, len, |other| reached[other], "a free")?;
        } else {
            state.check_unused(address, len);
        }
        state.hardware.memory.remove(address);
        Ok(())
    }

    /// The stream may be another GPU's, as happens when a default stream's context is not current.
    pub fn free_async(&self, address: u64, stream: u64) -> Status {
        // It never waits for a kernel, unlike the other frees.
        let mut state = self.enter(Call::MemFree, costs::COPY_CALL, Operation::default())?;
        state.check_healthy()?;
        if address == 0 {
            return Ok(());
        }
        let stream = state.stream(stream)?;
        state.check_not_captured(stream, "a free")?;
        let (_, len) = state.whole_allocation(address)?;
        state.begin_work(stream);
        let access = state.next_access(stream, "a free");
        state.touch(address, len, true, Some(access));
        state
            .hardware
            .memory
            .find(address)
            .ok_or(INVALID_VALUE)?
            .0
            .free_is_queued = true;
        state.push(stream, Work::Attempt(Effect::Free(address)));
        Ok(())
    }

    /// Binds the calling thread to these cores, and so to their NUMA node.
    pub fn bind_this_thread(&self, cpus: &[u32]) {
        let mut state = self.lock();
        let is_near = |gpu: &&crate::raw::Gpu| cpus.iter().all(|cpu| gpu.cpus.contains(cpu));
        if let Some(node) = state
            .wiring
            .gpus
            .iter()
            .find(is_near)
            .and_then(|gpu| gpu.numa_node)
        {
            state.thread_nodes.insert(std::thread::current().id(), node);
        }
    }

    /// `node` is asked for with `mbind`. Without that, the memory lands on the calling thread's
    /// node, which for a thread that is not bound is the first GPU's. Only memory that is registered
    /// can be placed so.
    pub fn allocate_pinned(&self, bytes: u64, node: Option<u32>, portable: bool) -> Status<u64> {
        let mut state = self.pinning(bytes)?;
        let mut block =
            bytemuck::allocation::try_zeroed_vec::<u8>((bytes as usize).saturating_add(HOST_PAGE))
                .map_err(|()| OUT_OF_MEMORY)?;
        let address = (block.as_mut_ptr() as u64).next_multiple_of(HOST_PAGE as u64);
        state.pin(address, bytes, node, portable)?;
        state.host_blocks.insert(address, HostBlock(block));
        if node.is_some() {
            state.add_aliases(address, bytes)?;
        }
        Ok(address)
    }

    /// Notes the node that `mbind` has been asked for, for memory that is registered next.
    pub fn host_places(&self, address: u64, node: u32) {
        self.lock().bound_nodes.insert(address, node);
    }

    /// # Safety
    /// The range stays valid until it is unpinned, and the caller treats it as a GPU's to access.
    pub unsafe fn register(&self, address: u64, bytes: u64, portable: bool) -> Status {
        let mut state = self.pinning(bytes)?;
        if state.hardware.memory.has_any_of(address, bytes) {
            return Err(ALREADY_REGISTERED);
        }
        let node = state.bound_nodes.remove(&address);
        state.pin(address, bytes, node, portable)?;
        state.add_aliases(address, bytes)
    }

    fn pinning(&self, bytes: u64) -> Status<MutexGuard<'_, State>> {
        let mut state = self.cuda_for(Call::MemHostAlloc, costs::ALLOCATION, sized(bytes))?;
        let pinned = state
            .hardware
            .memory
            .bytes_where(|home| matches!(home, Home::Pinned { .. }));
        if bytes == 0 {
            return Err(INVALID_VALUE);
        } else if state
            .faults
            .pinned_limit()
            .is_some_and(|limit| pinned.saturating_add(bytes) > limit)
        {
            return Err(OUT_OF_MEMORY);
        }
        state.now += bytes as f64 / costs::PINNING_RATE;
        Ok(state)
    }

    /// Frees or unregisters pinned memory.
    pub fn unpin(&self, address: u64) -> Status {
        let mut state = self.cuda(Call::MemFree, costs::ALLOCATION)?;
        state.current_gpu()?;
        let (Home::Pinned { .. }, len) = state
            .whole_allocation(address)
            .map_err(|_| NOT_REGISTERED)?
        else {
            return state.misuse(INVALID_VALUE, "device memory was freed as host memory");
        };
        block_then_check(
            &mut state,
            address,
            len,
            |_| true,
            "a free of pinned memory",
        )?;
        state.hardware.memory.remove(address);
        state.host_blocks.remove(&address);
        state.remove_aliases(address);
        Ok(())
    }

    /// Where the current context has mapped this pinned memory, if it has.
    pub fn device_address(&self, address: u64) -> Status<Option<u64>> {
        let mut state = self.bookkeeping()?;
        let gpu = state.current_gpu()?;
        let home = state
            .hardware
            .memory
            .find(address)
            .map(|(allocation, _)| allocation.home);
        let is_mapped =
            home.is_some_and(|home| matches!(home, Home::Pinned { .. }) && state.maps(gpu, home));
        Ok(is_mapped.then(|| state.alias_of(gpu, address)))
    }

    /// Tells the checker that the CPU is reading or writing pinned memory, and the clock that it
    /// is copying so many bytes on so many cores.
    pub fn host_touches(&self, address: u64, bytes: u64, write: bool, cores: usize) {
        let mut state = self.lock();
        state.catch_up();
        state.touch(address, bytes, write, None);
        if cores > 0 {
            // A copy both reads and writes the node's memory.
            let rate =
                (cores as f64 * costs::CORE_COPY_RATE).min(state.fabric.node_memory_rate() / 2.0);
            state.now += bytes as f64 / rate;
        }
    }

    /// The free and the total bytes of the current context's GPU.
    pub fn memory_info(&self) -> Status<(u64, u64)> {
        let mut state = self.bookkeeping()?;
        let gpu = state.current_gpu()?;
        Ok((state.free_bytes(gpu)?, state.gpu(gpu)?.memory_bytes))
    }
}

impl State {
    fn free_bytes(&mut self, gpu: usize) -> Status<u64> {
        self.catch_up();
        let is_here = |home| matches!(home, Home::Device { gpu: owner, .. } if owner == gpu);
        Ok(self.gpu(gpu)?.memory_bytes - self.hardware.memory.bytes_where(is_here))
    }

    pub(super) fn allocate(&mut self, gpu: usize, allocator: Allocator, bytes: u64) -> Status<u64> {
        if bytes == 0 {
            Err(INVALID_VALUE)
        } else if bytes > self.free_bytes(gpu)? {
            Err(OUT_OF_MEMORY)
        } else {
            self.hardware
                .memory
                .allocate(gpu, allocator, bytes)
                .ok_or(OUT_OF_MEMORY)
        }
    }

    fn pin(&mut self, address: u64, bytes: u64, node: Option<u32>, portable: bool) -> Status {
        let gpu = self.current_gpu()?;
        self.pin_for(gpu, address, bytes, node, portable);
        Ok(())
    }

    pub(super) fn pin_for(
        &mut self,
        gpu: usize,
        address: u64,
        bytes: u64,
        node: Option<u32>,
        portable: bool,
    ) {
        let node = (node.filter(|_| !self.faults.is_missing(Part::Mbind)))
            .or_else(|| self.thread_nodes.get(&std::thread::current().id()).copied())
            .unwrap_or_else(|| self.fabric.node(0));
        // Under unified addressing CUDA lets every context use pinned memory, portable or not.
        let only_for = (!portable && !self.lenient).then_some(gpu);
        self.hardware
            .memory
            .insert(address, bytes, Home::Pinned { node, only_for }, gpu);
    }

    fn whole_allocation(&mut self, address: u64) -> Status<(Home, u64)> {
        if self.hardware.memory.mapping(address).is_some() {
            return self.misuse(
                INVALID_VALUE,
                "mapped memory was freed; it must be unmapped",
            );
        }
        match self.hardware.memory.find(address) {
            Some((allocation, 0)) if !allocation.free_is_queued => {
                Ok((allocation.home, allocation.len))
            }
            _ => {
                self.report(
                    HazardKind::UseAfterFree,
                    0..0,
                    format!("{address:#x} was freed twice, or is not the start of an allocation"),
                );
                Err(INVALID_VALUE)
            }
        }
    }

    pub(super) fn check_unused(&mut self, address: u64, len: u64) {
        let Some((allocation, _)) = self.hardware.memory.find(address) else {
            return;
        };
        let unordered = allocation
            .shadow
            .unfinished_use(&self.seen)
            .map(|earlier| (earlier, 0..len));
        let racing = allocation
            .shadow
            .touch(0..len, true, None, &self.seen, &self.seen);
        if let Some((earlier, bytes)) = racing.or(unordered) {
            let message = format!(
                "bytes {bytes:?} at {address:#x} were freed while {} may still use them",
                self.describe(Some(earlier))
            );
            self.report(HazardKind::UseAfterFree, bytes, message);
        }
    }

    /// Where a range lives. It must lie within one live allocation, or in adjacent mappings.
    pub(super) fn home_of(&mut self, address: u64, len: u64) -> Status<Home> {
        if self.hardware.memory.mapping(address).is_some() {
            return self.home_of_mapped(address, len);
        }
        match self.hardware.memory.find(address) {
            Some((allocation, offset)) if allocation.free_is_queued => {
                self.report(
                    HazardKind::UseAfterFree,
                    offset..offset + len,
                    format!("{address:#x} was used after its free was queued"),
                );
                Err(INVALID_VALUE)
            }
            Some((allocation, offset)) if len <= allocation.len - offset => Ok(allocation.home),
            Some(_) => self.misuse(
                INVALID_VALUE,
                format!("{len} bytes at {address:#x} overrun their allocation"),
            ),
            None => {
                self.report(
                    HazardKind::UseAfterFree,
                    0..len,
                    format!("{address:#x} was used after it was freed, or was never allocated"),
                );
                Err(INVALID_VALUE)
            }
        }
    }

    pub(super) fn memory_kind(&self, home: Home) -> Option<MemoryKind> {
        match home {
            Home::Pinned { .. }
            | Home::Device {
                allocator: Allocator::Virtual { .. },
                ..
            } => None,
            Home::Device {
                allocator: Allocator::Plain,
                ..
            } => Some(MemoryKind::Plain),
            Home::Device { gpu, .. } if self.pool_grants.iter().any(|&(owner, _)| owner == gpu) => {
                Some(MemoryKind::GrantedPool)
            }
            Home::Device { .. } => Some(MemoryKind::Pool),
        }
    }

    /// Checks an access, by a stream or else by the host, against the earlier ones.
    pub(super) fn touch(
        &mut self,
        mut address: u64,
        mut len: u64,
        write: bool,
        access: Option<Access>,
    ) {
        while let Some((mapping, offset)) = self.hardware.memory.mapping(address)
            && len > mapping.len - offset
        {
            let within = mapping.len - offset;
            self.touch_allocation(address, within, write, access);
            address += within;
            len -= within;
        }
        self.touch_allocation(address, len, write, access);
    }

    /// Checks accesses to these addresses and lengths. Neighbours in one allocation are checked as
    /// one, which is much quicker for short rows.
    pub(super) fn touch_all(
        &mut self,
        ranges: impl Iterator<Item = (u64, u64)>,
        write: bool,
        access: Access,
    ) {
        let mut ranges: Vec<_> = ranges.collect();
        ranges.sort_unstable();
        if !write {
            ranges.dedup();
        }
        let mut ranges = ranges.into_iter().peekable();
        while let Some((address, mut len)) = ranges.next() {
            let found = self.hardware.memory.find(address);
            let room = found.map_or(0, |(allocation, offset)| allocation.len - offset);
            while let Some((_, more)) =
                ranges.next_if(|next| next.0 == address + len && len + next.1 <= room)
            {
                len += more;
            }
            self.touch(address, len, write, Some(access));
        }
    }

    /// Notes a use of an allocation that only a free can conflict with.
    pub(super) fn note_in_use(&mut self, address: u64, access: Access) {
        if let Some((allocation, _)) = self.hardware.memory.find(address) {
            allocation.shadow.note_in_use(access);
        }
    }

    fn touch_allocation(&mut self, address: u64, len: u64, write: bool, access: Option<Access>) {
        let Some((allocation, offset)) = self.hardware.memory.find(address) else {
            return;
        };
        let clock = access.map_or(&self.seen, |access| &self.streams[access.stream].clock);
        if let Some((earlier, bytes)) =
            allocation
                .shadow
                .touch(offset..offset + len, write, access, clock, &self.seen)
        {
            let message = format!(
                "race on bytes {bytes:?} of the allocation at {:#x}: {} is not ordered after {}",
                address - offset,
                self.describe(access),
                self.describe(Some(earlier))
            );
            self.report(HazardKind::Race, bytes, message);
        }
    }

    fn describe(&self, access: Option<Access>) -> String {
        match access {
            Some(Access { stream, what, .. }) => {
                format!(
                    "{what} on stream {stream} of GPU {}",
                    self.streams[stream].gpu
                )
            }
            None => "the CPU's access".into(),
        }
    }
}
