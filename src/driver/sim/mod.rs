//! The seam on a simulated machine.

mod nccl;
mod system;
mod timers;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use gpuferry_sim::raw;
use gpuferry_sim::{Part, Simulator};

use super::kernel::Launch;
use super::{
    Capture, CaptureMode, Code, ContextHandle, DeviceFacts, Driver, EventHandle, ExecutableHandle,
    GraphHandle, KernelHandle, LaunchGate, ModuleHandle, Nccl, PhysicalHandle, Piece, Pinned,
    PinnedOrigin, PointerFacts, PoolHandle, Rows, Status, StreamHandle, System, Timer, Wait,
};

pub(crate) struct Sim(raw::Driver);

impl Sim {
    /// Without initialising its CUDA.
    pub fn new(simulator: &Simulator) -> Self {
        Self(simulator.driver().clone())
    }

    /// The error says why CUDA cannot be used.
    pub fn open(simulator: &Simulator) -> Result<Self, String> {
        simulator
            .driver()
            .init()
            .map_err(|code| Code(code).at_start())?;
        Ok(Self::new(simulator))
    }

    /// The simulator ends a wait early when a timer is due. This runs that timer's thread, and then
    /// calls `wait` again with the time that is left.
    fn wait_running_timers(
        &self,
        timeout: Duration,
        wait: impl Fn(Duration) -> Result<bool, i32>,
    ) -> Result<bool, i32> {
        let started = self.0.now();
        timers::run_due(&self.0, started);
        loop {
            let left = timeout.saturating_sub(self.0.now() - started);
            if wait(left)? {
                return Ok(true);
            }
            let was_cut_short = self.0.rang_alarm();
            timers::run_due(&self.0, self.0.now());
            if left.is_zero() || !was_cut_short {
                return Ok(false);
            }
        }
    }
}

fn device_facts(gpu: raw::Gpu) -> DeviceFacts {
    DeviceFacts {
        name: gpu.name,
        uuid: gpu.uuid.into_bytes(),
        pci: gpu.pci.to_string(),
        memory_bytes: gpu.memory_bytes,
        compute_capability: gpu.compute_capability,
    }
}

impl Driver for Sim {
    fn system(&self) -> &dyn System {
        self
    }

    fn nccl(&self) -> Result<&dyn Nccl, String> {
        if self.0.is_missing(Part::Nccl) {
            Err("NCCL is missing (libnccl.so.2 is not installed); install it".into())
        } else {
            Ok(self)
        }
    }

    fn launch_gate(&self) -> &LaunchGate {
        &self.0.client_state::<timers::PerMachine>().launch_gate
    }

    fn launches_block(&self) -> bool {
        self.0.launches_block()
    }

    fn room_for_spinning_blocks(&self, _: usize) -> Result<usize, &'static str> {
        let room = self
            .0
            .has_several_hardware_queues()
            .then_some(raw::MULTIPROCESSORS);
        room.ok_or(super::ONE_HARDWARE_QUEUE)
    }

    fn bind_this_thread(&self, cpus: &[u32]) -> std::io::Result<()> {
        self.0.bind_this_thread(cpus);
        Ok(())
    }

    fn now(&self) -> Duration {
        self.0.now()
    }

    fn sleep(&self, duration: Duration) {
        let started = self.0.now();
        let sleep = |left| {
            self.0.sleep(left);
            Ok(false)
        };
        _ = self.wait_running_timers(duration, sleep);
        // With ranks in other processes a sleep takes real time, and leaves the clock where it was.
        if self.0.now() == started
            && let Some(due) = timers::next_due(&self.0)
        {
            timers::run_due(&self.0, due);
        }
    }

    fn timer(&self) -> Arc<dyn Timer> {
        Arc::new(timers::VirtualTimer::new(&self.0))
    }

    fn calls_so_far(&self) -> Option<u64> {
        Some(self.0.own_calls_so_far())
    }

    fn run_ranks(&self, programs: Vec<Box<dyn FnOnce() + Send + '_>>) {
        self.0.run_on_hosts(programs);
    }

    fn signals_rank(&self, rank: usize) {
        self.0.signal_host(rank);
    }

    fn await_signal(&self, has_news: bool) -> bool {
        self.0.await_signal(has_news, super::SPIN.as_secs_f64())
    }

    fn polls_background_work(&self) {
        let due = timers::next_due(&self.0).unwrap_or_default();
        self.sleep(due.saturating_sub(self.0.now()));
    }

    fn ignore_captures_on_this_thread(&self) {
        self.0.set_background_thread();
        timers::IS_OUR_THREAD.set(true);
        _ = self.exchange_capture_mode(CaptureMode::RELAXED);
    }

    fn exchange_capture_mode(&self, mode: CaptureMode) -> Status<CaptureMode> {
        let earlier = mode
            .0
            .try_into()
            .and_then(|mode| self.0.exchange_capture_mode(mode));
        earlier.map(|mode| CaptureMode(mode as i32)).map_err(Code)
    }

    fn host_touches(&self, address: u64, bytes: usize, write: bool, cores: usize) {
        self.0.host_touches(address, bytes as u64, write, cores);
    }

    fn host_places(&self, address: u64, node: u32) {
        self.0.host_places(address, node);
    }

    fn host_reduces(&self, input_bytes: usize, cores: usize) {
        self.0.host_reduces(input_bytes as u64, cores);
    }

    fn version(&self) -> Status<u32> {
        self.0.driver_version().map_err(Code)
    }

    fn devices(&self) -> Status<Vec<DeviceFacts>> {
        (0..self.0.device_count().map_err(Code)?)
            .map(|ordinal| self.0.device(ordinal).map(device_facts).map_err(Code))
            .collect()
    }

    fn can_access_peer(&self, from: usize, to: usize) -> Status<bool> {
        self.0.can_access_peer(from, to).map_err(Code)
    }

    fn retain_primary(&self, ordinal: usize) -> Status<ContextHandle> {
        self.0
            .retain_primary(ordinal)
            .map(ContextHandle)
            .map_err(Code)
    }

    fn release_primary(&self, ordinal: usize) -> Status {
        self.0.release_primary(ordinal).map_err(Code)
    }

    fn current_context(&self) -> Status<ContextHandle> {
        self.0.current_context().map(ContextHandle).map_err(Code)
    }

    fn set_current_context(&self, context: ContextHandle) -> Status {
        self.0.set_current_context(context.0).map_err(Code)
    }

    fn enable_peer_access(&self, peer: ContextHandle) -> Status {
        self.0.enable_peer_access(peer.0).map_err(Code)
    }

    fn disable_peer_access(&self, peer: ContextHandle) -> Status {
        self.0.disable_peer_access(peer.0).map_err(Code)
    }

    fn create_stream(&self, _has_priority: bool) -> Status<StreamHandle> {
        self.0.create_stream(false).map(StreamHandle).map_err(Code)
    }

    fn destroy_stream(&self, stream: StreamHandle) -> Status {
        self.0.destroy_stream(stream.0).map_err(Code)
    }

    fn is_capturing(&self, stream: StreamHandle) -> Status<bool> {
        Ok(self.capture_of(stream)?.is_some())
    }

    fn stream_wait(&self, stream: StreamHandle, event: EventHandle) -> Status {
        self.0.stream_wait_event(stream.0, event.0).map_err(Code)
    }

    fn stream_is_idle(&self, stream: StreamHandle, wait: Wait) -> Status<bool> {
        match wait {
            Wait::Never => self.0.peek_stream(stream.0),
            Wait::Poll => {
                self.wait_running_timers(Duration::ZERO, |_| self.0.poll_stream(stream.0))
            }
            Wait::For(timeout) | Wait::Resume { more: timeout, .. } => {
                self.wait_running_timers(timeout, |left| self.0.wait_stream(stream.0, left))
            }
        }
        .map_err(Code)
    }

    fn capture_of(&self, stream: StreamHandle) -> Status<Option<Capture>> {
        let facts = self.0.capture_facts(stream.0).map_err(Code)?;
        Ok(facts.map(|facts| Capture {
            id: facts.graph,
            graph: GraphHandle(facts.graph),
            is_broken: facts.is_broken,
        }))
    }

    fn begin_capture(&self, stream: StreamHandle, mode: CaptureMode) -> Status {
        self.0
            .begin_capture(stream.0, mode.0.try_into().map_err(Code)?)
            .map_err(Code)
    }

    fn end_capture(&self, stream: StreamHandle) -> Status<GraphHandle> {
        self.0.end_capture(stream.0).map(GraphHandle).map_err(Code)
    }

    fn release_with_graph(&self, graph: GraphHandle, release: Box<dyn FnOnce() + Send>) -> Status {
        let object = self.0.create_user_object(release, 1).map_err(Code)?;
        let retained = self.0.retain_user_object(graph.0, object, 1);
        if retained.is_err() {
            _ = self.0.release_user_object(object, 1);
        }
        retained.map_err(Code)
    }

    fn capture_wait(&self, stream: StreamHandle, event: EventHandle) -> Status {
        self.0
            .stream_wait_external_event(stream.0, event.0)
            .map_err(Code)
    }

    fn capture_record(&self, event: EventHandle, stream: StreamHandle) -> Status {
        self.0
            .record_external_event(event.0, stream.0)
            .map_err(Code)
    }

    fn instantiate(&self, graph: GraphHandle) -> Status<ExecutableHandle> {
        self.0
            .instantiate_graph(graph.0)
            .map(ExecutableHandle)
            .map_err(Code)
    }

    fn destroy_graph(&self, graph: GraphHandle) -> Status {
        self.0.destroy_graph(graph.0).map_err(Code)
    }

    fn launch_graph(&self, executable: ExecutableHandle, stream: StreamHandle) -> Status {
        self.0.launch_graph(executable.0, stream.0).map_err(Code)
    }

    fn destroy_executable(&self, executable: ExecutableHandle) -> Status {
        self.0.destroy_executable(executable.0).map_err(Code)
    }

    fn create_event(&self, timing: bool) -> Status<EventHandle> {
        self.0.create_event(timing).map(EventHandle).map_err(Code)
    }

    fn destroy_event(&self, event: EventHandle) -> Status {
        self.0.destroy_event(event.0).map_err(Code)
    }

    fn record(&self, event: EventHandle, stream: StreamHandle) -> Status {
        self.0.record_event(event.0, stream.0).map_err(Code)
    }

    fn event_has_passed(&self, event: EventHandle, wait: Wait) -> Status<bool> {
        match wait {
            Wait::Never => self.0.peek_event(event.0),
            Wait::Poll => self.wait_running_timers(Duration::ZERO, |_| self.0.poll_event(event.0)),
            Wait::For(timeout) | Wait::Resume { more: timeout, .. } => {
                self.wait_running_timers(timeout, |left| self.0.wait_event(event.0, left))
            }
        }
        .map_err(Code)
    }

    fn seconds_between(&self, start: EventHandle, end: EventHandle) -> Status<f64> {
        self.0
            .elapsed_milliseconds(start.0, end.0)
            .map(|milliseconds| f64::from(milliseconds) / 1e3)
            .map_err(Code)
    }

    fn allocate(&self, bytes: usize) -> Status<u64> {
        self.0.allocate(bytes as u64).map_err(Code)
    }

    fn free(&self, address: u64) -> Status {
        self.0.free(address).map_err(Code)
    }

    fn default_pool(&self, ordinal: usize) -> Status<PoolHandle> {
        self.0.default_pool(ordinal).map(PoolHandle).map_err(Code)
    }

    fn allocate_from_pool(&self, bytes: usize, _: PoolHandle, stream: StreamHandle) -> Status<u64> {
        self.0.allocate_async(bytes as u64, stream.0).map_err(Code)
    }

    fn has_pool_access(&self, pool: PoolHandle, ordinal: usize) -> Status<bool> {
        self.0.has_pool_access(pool.0, ordinal).map_err(Code)
    }

    fn set_pool_access(&self, pool: PoolHandle, ordinal: usize, granted: bool) -> Status {
        self.0
            .set_pool_access(pool.0, ordinal, granted)
            .map_err(Code)
    }

    fn allocate_pinned(&self, bytes: usize, node: Option<u32>) -> Status<Pinned> {
        let address = self
            .0
            .allocate_pinned(bytes as u64, node, true)
            .map_err(Code)?;
        Ok(Pinned {
            address,
            bytes,
            origin: PinnedOrigin::Driver,
        })
    }

    fn register(&self, address: u64, bytes: usize) -> Status {
        // SAFETY: the layers above the seam keep it allocated, as they must for a real GPU.
        unsafe { self.0.register(address, bytes as u64, true) }.map_err(Code)
    }

    fn is_pinned(&self, address: u64) -> Status<bool> {
        let facts = self.0.describe_pointer(address).map_err(Code)?;
        Ok(facts.is_some_and(|facts| facts.kind == raw::PointerKind::Pinned))
    }

    fn free_pinned(&self, memory: Pinned) -> Status {
        self.0.unpin(memory.address).map_err(Code)
    }

    fn device_address(&self, pinned: u64) -> Option<u64> {
        self.0.device_address(pinned).ok()?
    }

    fn pointer_facts(&self, address: u64) -> Status<Option<PointerFacts>> {
        Ok(self
            .0
            .pointer_facts(address)
            .map_err(Code)?
            .map(|facts| PointerFacts {
                ordinal: facts.ordinal,
                plain: facts.pool.is_none(),
                pool: facts.pool.map(PoolHandle),
                end: Some(facts.base + facts.len),
                is_managed: false,
            }))
    }

    fn create_exportable(&self, ordinal: usize, bytes: usize) -> Status<PhysicalHandle> {
        self.0
            .create_exportable(ordinal, bytes as u64)
            .map(PhysicalHandle)
            .map_err(Code)
    }

    fn export(&self, memory: PhysicalHandle) -> Status<OwnedFd> {
        self.0.export_physical(memory.0).map_err(Code)
    }

    fn import(&self, descriptor: BorrowedFd) -> Status<PhysicalHandle> {
        self.0
            .import_physical(descriptor)
            .map(PhysicalHandle)
            .map_err(Code)
    }

    fn release(&self, memory: PhysicalHandle) -> Status {
        self.0.release_physical(memory.0).map_err(Code)
    }

    fn reserve_addresses(&self, bytes: usize) -> Status<u64> {
        self.0.reserve_addresses(bytes as u64, 0).map_err(Code)
    }

    fn free_addresses(&self, address: u64, bytes: usize) -> Status {
        self.0.free_addresses(address, bytes as u64).map_err(Code)
    }

    fn map(&self, address: u64, bytes: usize, memory: PhysicalHandle) -> Status {
        self.0.map(address, bytes as u64, 0, memory.0).map_err(Code)
    }

    fn grant_access(&self, address: u64, bytes: usize, ordinal: usize) -> Status {
        self.0
            .set_access(address, bytes as u64, ordinal, true)
            .map_err(Code)
    }

    fn unmap(&self, address: u64, bytes: usize) -> Status {
        self.0.unmap(address, bytes as u64).map_err(Code)
    }

    fn copy(&self, piece: Piece, stream: StreamHandle) -> Status {
        // SAFETY: the layers above the seam keep both ends alive, as they must for a real GPU.
        unsafe {
            self.0
                .copy(piece.dst, piece.src, piece.bytes as u64, stream.0)
        }
        .map_err(Code)
    }

    fn copy_peer(
        &self,
        piece: Piece,
        dst: ContextHandle,
        src: ContextHandle,
        stream: StreamHandle,
    ) -> Status {
        self.0
            .copy_peer(
                (piece.dst, dst.0),
                (piece.src, src.0),
                piece.bytes as u64,
                stream.0,
            )
            .map_err(Code)
    }

    fn has_batch_copy(&self) -> bool {
        !self.0.is_missing(Part::Batch)
    }

    fn copy_batch(&self, pieces: &[Piece], stream: StreamHandle) -> Status {
        self.0
            .copy_batch(
                pieces
                    .iter()
                    .map(|piece| (piece.dst, piece.src, piece.bytes as u64)),
                stream.0,
            )
            .map_err(Code)
    }

    fn copy_rows(&self, rows: Rows, stream: StreamHandle) -> Status {
        let rectangle = raw::Rectangle {
            dst: rows.first.dst,
            dst_pitch: rows.dst_pitch as u64,
            src: rows.first.src,
            src_pitch: rows.src_pitch as u64,
            width: rows.first.bytes as u64,
            rows: rows.count as u64,
        };
        // SAFETY: the layers above the seam keep both ends alive, as they must for a real GPU.
        unsafe { self.0.copy_2d(rectangle, stream.0) }.map_err(Code)
    }

    fn load_module(&self, ptx: &str) -> Status<ModuleHandle> {
        self.0
            .load_module(Some(ptx))
            .map(ModuleHandle)
            .map_err(Code)
    }

    fn find_kernel(&self, module: ModuleHandle, name: &std::ffi::CStr) -> Status<KernelHandle> {
        self.0
            .find_kernel(module.0, &name.to_string_lossy())
            .map(KernelHandle)
            .map_err(Code)
    }

    fn launch_kernel(
        &self,
        KernelHandle(kernel): KernelHandle,
        launch: Launch,
        stream: StreamHandle,
    ) -> Status {
        match launch {
            Launch::Blocks(copy) => {
                let moves = &copy.moves[..copy.count as usize];
                self.0.launch_block_copy(
                    kernel,
                    copy.dst,
                    copy.src,
                    copy.block_bytes,
                    moves,
                    stream.0,
                )
            }
            Launch::Pieces(copy) => {
                let piece =
                    |index: usize| (copy.dsts[index], copy.srcs[index], copy.sizes[index].into());
                self.0
                    .launch_piece_copy(kernel, (0..copy.count as usize).map(piece), stream.0)
            }
            Launch::Reduce(reduce) => {
                self.0
                    .launch_reduce(kernel, bytemuck::cast_ref(reduce), stream.0)
            }
            Launch::Checksum(arguments) => self.0.launch_checksums(
                kernel,
                bytemuck::cast_ref(arguments),
                launch.thread_blocks(),
                stream.0,
            ),
            Launch::Rank(program, blocks) => {
                self.0
                    .launch_rank(kernel, bytemuck::cast_ref(program), blocks, stream.0)
            }
            Launch::Convert(convert) => {
                self.0
                    .launch_convert(kernel, bytemuck::cast_ref(convert), stream.0)
            }
            Launch::Strided(copy) => {
                let copy = raw::StridedCopy {
                    dst: copy.dst,
                    src: copy.src,
                    start: copy.start,
                    end: copy.end,
                    run_bytes: copy.run_bytes,
                    counts: copy.counts,
                    dst_strides: copy.dst_strides,
                    src_strides: copy.src_strides,
                    threads_a_segment: copy.threads_a_segment,
                };
                self.0.launch_strided_copy(kernel, &copy, stream.0)
            }
        }
        .map_err(Code)
    }

    fn fill(&self, address: u64, bytes: usize, word: [u8; 4], stream: StreamHandle) -> Status {
        self.0
            .fill(address, bytes as u64, word, stream.0)
            .map_err(Code)
    }
}
