//! The seam on NVIDIA's driver.

mod api;
pub(super) mod child;
mod devices;
mod open;
mod pinned;

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_setfd};

use super::kernel::Launch;
use super::linux::Linux;
use super::polling::{self, PromptTimers};
use super::{
    Capture, CaptureMode, Code, ContextHandle, DeviceFacts, Driver, EventHandle, ExecutableHandle,
    GraphHandle, KernelHandle, LaunchGate, ModuleHandle, Nccl, PhysicalHandle, Piece, Pinned,
    PointerFacts, PoolHandle, Rows, Status, StreamHandle, System, Wait,
};
use api::{Access, AllocationProperties, Copy2D, CopyAttributes, Location, ask, call, check};
pub(crate) use open::Cuda;

fn poll(wait: Wait, query: impl Fn() -> Status) -> Status<bool> {
    let is_done = || match query() {
        Ok(()) => Ok(true),
        Err(Code::NOT_READY) => Ok(false),
        Err(code) => Err(code),
    };
    match wait {
        Wait::Never | Wait::Poll => is_done(),
        Wait::For(timeout) => polling::poll(Duration::ZERO, timeout, is_done),
        Wait::Resume { waited, more } => polling::poll(waited, more, is_done),
    }
}

type Release = Box<dyn FnOnce() + Send>;

/// A user object's destructor.
///
/// # Safety
/// `release` came from `Box::into_raw`, and is not used again.
unsafe extern "C" fn run_release(release: *mut c_void) {
    // SAFETY: as the caller promises.
    let release = unsafe { Box::from_raw(release.cast::<Release>()) };
    release();
}

impl Cuda {
    fn pointer_attributes<const N: usize>(
        &self,
        address: u64,
        mut attributes: [c_int; N],
    ) -> Status<[u64; N]> {
        // No answer is wider than these zeroed slots, and every platform of CUDA's is little-endian.
        let mut values = [0u64; N];
        let mut slots = values
            .each_mut()
            .map(|value| std::ptr::from_mut(value).cast::<c_void>());
        let (attributes, slots) = (attributes.as_mut_ptr(), slots.as_mut_ptr());
        call!(self.cuPointerGetAttributes(N as u32, attributes, slots, address)).map(|()| values)
    }
}

impl Driver for Cuda {
    fn system(&self) -> &dyn System {
        &Linux
    }

    fn nccl(&self) -> Result<&dyn Nccl, String> {
        Ok(super::nccl::load()?)
    }

    fn launch_gate(&self) -> &LaunchGate {
        static GATE: LaunchGate = LaunchGate::new();
        &GATE
    }

    fn launches_block(&self) -> bool {
        std::env::var("CUDA_LAUNCH_BLOCKING").is_ok_and(|value| !["", "0"].contains(&value.trim()))
    }

    fn room_for_spinning_blocks(&self, ordinal: usize) -> Result<usize, &'static str> {
        let attribute = |which| {
            let value = self
                .device(ordinal)
                .and_then(|device| ask!(self.cuDeviceGetAttribute(which, device)));
            value.map_err(|_| "the driver does not describe the GPU; run `gpuferry doctor`")
        };
        if std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").is_ok_and(|value| value.trim() == "1") {
            return Err(super::ONE_HARDWARE_QUEUE);
        } else if attribute(api::KERNEL_EXEC_TIMEOUT)? != 0 {
            return Err(
                "the GPU drives a display, whose watchdog would end a waiting kernel and its process; use a GPU without one",
            );
        }
        // A block takes all of an SM's registers.
        Ok(attribute(api::MULTIPROCESSOR_COUNT)? as usize)
    }

    fn bind_this_thread(&self, cpus: &[u32]) -> std::io::Result<()> {
        super::affinity::bind_this_thread(cpus)
    }

    fn now(&self) -> Duration {
        self.opened.elapsed()
    }

    fn sleep(&self, duration: Duration) {
        let _prompt = PromptTimers::on_this_thread();
        std::thread::sleep(duration);
    }

    fn version(&self) -> Status<u32> {
        ask!(self.cuDriverGetVersion()).map(|version| version as u32)
    }

    fn devices(&self) -> Status<Vec<DeviceFacts>> {
        self.list_devices()
    }

    fn can_access_peer(&self, from: usize, to: usize) -> Status<bool> {
        let (from, to) = (self.device(from)?, self.device(to)?);
        Ok(ask!(self.cuDeviceCanAccessPeer(from, to))? != 0)
    }

    fn retain_primary(&self, ordinal: usize) -> Status<ContextHandle> {
        let device = self.device(ordinal)?;
        ask!(self.cuDevicePrimaryCtxRetain(device))
    }

    fn release_primary(&self, ordinal: usize) -> Status {
        let device = self.device(ordinal)?;
        call!(self.cuDevicePrimaryCtxRelease_v2(device))
    }

    fn current_context(&self) -> Status<ContextHandle> {
        ask!(self.cuCtxGetCurrent())
    }

    fn set_current_context(&self, context: ContextHandle) -> Status {
        call!(self.cuCtxSetCurrent(context))
    }

    fn exchange_capture_mode(&self, mut mode: CaptureMode) -> Status<CaptureMode> {
        call!(self.cuThreadExchangeStreamCaptureMode(&mut mode.0)).map(|()| mode)
    }

    fn enable_peer_access(&self, peer: ContextHandle) -> Status {
        call!(self.cuCtxEnablePeerAccess(peer, 0))
    }

    fn disable_peer_access(&self, peer: ContextHandle) -> Status {
        call!(self.cuCtxDisablePeerAccess(peer))
    }

    fn create_stream(&self, has_priority: bool) -> Status<StreamHandle> {
        // Lower is more urgent, and the driver clamps it to the GPU's range.
        let priority = if has_priority { -1000 } else { 0 };
        ask!(self.cuStreamCreateWithPriority(api::STREAM_NON_BLOCKING, priority))
    }

    fn destroy_stream(&self, stream: StreamHandle) -> Status {
        call!(self.cuStreamDestroy_v2(stream))
    }

    fn is_capturing(&self, stream: StreamHandle) -> Status<bool> {
        let mut status = 0;
        call!(self.cuStreamIsCapturing(stream, &mut status))
            .map(|()| status != api::CAPTURE_STATUS_NONE)
    }

    fn stream_wait(&self, stream: StreamHandle, event: EventHandle) -> Status {
        call!(self.cuStreamWaitEvent(stream, event, 0))
    }

    fn stream_is_idle(&self, stream: StreamHandle, wait: Wait) -> Status<bool> {
        poll(wait, || call!(self.cuStreamQuery(stream)))
    }

    fn capture_of(&self, stream: StreamHandle) -> Status<Option<Capture>> {
        let (mut status, mut id, mut graph) = (0, 0, GraphHandle(0));
        call!(self.cuStreamGetCaptureInfo_v2(
            stream,
            &mut status,
            &mut id,
            &mut graph,
            null_mut(),
            null_mut()
        ))?;
        let is_broken = status != api::CAPTURE_STATUS_ACTIVE;
        Ok((status != api::CAPTURE_STATUS_NONE).then_some(Capture {
            id,
            graph,
            is_broken,
        }))
    }

    fn begin_capture(&self, stream: StreamHandle, mode: CaptureMode) -> Status {
        call!(self.cuStreamBeginCapture_v2(stream, mode.0))
    }

    fn end_capture(&self, stream: StreamHandle) -> Status<GraphHandle> {
        let mut graph = GraphHandle(0);
        call!(self.cuStreamEndCapture(stream, &mut graph)).map(|()| graph)
    }

    fn release_with_graph(&self, graph: GraphHandle, release: Release) -> Status {
        let release = Box::into_raw(Box::new(release)).cast::<c_void>();
        let flags = api::USER_OBJECT_NO_DESTRUCTOR_SYNC;
        let object = ask!(self.cuUserObjectCreate(release, Some(run_release), 1, flags))
            // SAFETY: the driver has refused it, so it is still ours alone.
            .inspect_err(|_| unsafe { run_release(release) })?;
        let retained = call!(self.cuGraphRetainUserObject(graph, object, 1, api::USER_OBJECT_MOVE));
        if retained.is_err() {
            _ = call!(self.cuUserObjectRelease(object, 1));
        }
        retained
    }

    fn capture_wait(&self, stream: StreamHandle, event: EventHandle) -> Status {
        call!(self.cuStreamWaitEvent(stream, event, api::EVENT_WAIT_EXTERNAL))
    }

    fn capture_record(&self, event: EventHandle, stream: StreamHandle) -> Status {
        call!(self.cuEventRecordWithFlags(event, stream, api::EVENT_RECORD_EXTERNAL))
    }

    fn instantiate(&self, graph: GraphHandle) -> Status<ExecutableHandle> {
        ask!(self.cuGraphInstantiateWithFlags(graph, 0))
    }

    fn destroy_graph(&self, graph: GraphHandle) -> Status {
        call!(self.cuGraphDestroy(graph))
    }

    fn launch_graph(&self, executable: ExecutableHandle, stream: StreamHandle) -> Status {
        call!(self.cuGraphLaunch(executable, stream))
    }

    fn destroy_executable(&self, executable: ExecutableHandle) -> Status {
        call!(self.cuGraphExecDestroy(executable))
    }

    fn create_event(&self, timing: bool) -> Status<EventHandle> {
        let flags = if timing {
            api::EVENT_DEFAULT
        } else {
            api::EVENT_DISABLE_TIMING
        };
        ask!(self.cuEventCreate(flags))
    }

    fn destroy_event(&self, event: EventHandle) -> Status {
        call!(self.cuEventDestroy_v2(event))
    }

    fn record(&self, event: EventHandle, stream: StreamHandle) -> Status {
        call!(self.cuEventRecord(event, stream))
    }

    fn event_has_passed(&self, event: EventHandle, wait: Wait) -> Status<bool> {
        poll(wait, || call!(self.cuEventQuery(event)))
    }

    fn seconds_between(&self, start: EventHandle, end: EventHandle) -> Status<f64> {
        ask!(self.cuEventElapsedTime(start, end)).map(|milliseconds| f64::from(milliseconds) / 1e3)
    }

    fn allocate(&self, bytes: usize) -> Status<u64> {
        ask!(self.cuMemAlloc_v2(bytes))
    }

    fn free(&self, address: u64) -> Status {
        call!(self.cuMemFree_v2(address))
    }

    fn default_pool(&self, ordinal: usize) -> Status<PoolHandle> {
        let device = self.device(ordinal)?;
        ask!(self.cuDeviceGetDefaultMemPool(device))
    }

    fn allocate_from_pool(
        &self,
        bytes: usize,
        pool: PoolHandle,
        stream: StreamHandle,
    ) -> Status<u64> {
        ask!(self.cuMemAllocFromPoolAsync(bytes, pool, stream))
    }

    fn has_pool_access(&self, pool: PoolHandle, ordinal: usize) -> Status<bool> {
        let mut location = Location::of_gpu(ordinal);
        Ok(ask!(self.cuMemPoolGetAccess(pool, &mut location))? == api::ACCESS_READ_WRITE)
    }

    fn set_pool_access(&self, pool: PoolHandle, ordinal: usize, granted: bool) -> Status {
        let location = Location::of_gpu(ordinal);
        let flags = if granted {
            api::ACCESS_READ_WRITE
        } else {
            api::ACCESS_NONE
        };
        call!(self.cuMemPoolSetAccess(pool, &Access { location, flags }, 1))
    }

    fn allocate_pinned(&self, bytes: usize, node: Option<u32>) -> Status<Pinned> {
        pinned::allocate(self.api, bytes, node)
    }

    fn register(&self, address: u64, bytes: usize) -> Status {
        call!(self.cuMemHostRegister_v2(address as *mut c_void, bytes, pinned::REGISTER_FLAGS))
    }

    fn is_pinned(&self, address: u64) -> Status<bool> {
        let [memory_type] = self.pointer_attributes(address, [api::POINTER_MEMORY_TYPE])?;
        Ok(memory_type == api::MEMORY_TYPE_HOST)
    }

    fn free_pinned(&self, memory: Pinned) -> Status {
        pinned::free(self.api, memory)
    }

    fn device_address(&self, pinned: u64) -> Option<u64> {
        let pinned = pinned as *mut c_void;
        ask!(self.cuMemHostGetDevicePointer_v2(pinned, 0)).ok()
    }

    fn pointer_facts(&self, address: u64) -> Status<Option<PointerFacts>> {
        let attributes = [
            api::POINTER_MEMORY_TYPE,
            api::POINTER_DEVICE_ORDINAL,
            api::POINTER_IS_IPC_CAPABLE,
            api::POINTER_POOL,
            api::POINTER_RANGE_START,
            api::POINTER_RANGE_SIZE,
            api::POINTER_IS_MANAGED,
        ];
        let [memory_type, ordinal, plain, pool, start, size, managed] =
            self.pointer_attributes(address, attributes)?;
        // Pinned memory has a GPU's ordinal too, so only the type tells it from device memory.
        Ok(
            (memory_type == api::MEMORY_TYPE_DEVICE).then(|| PointerFacts {
                ordinal: ordinal as usize,
                plain: plain != 0 && pool == 0,
                pool: (pool != 0).then_some(PoolHandle(pool)),
                end: (size != 0).then(|| start.saturating_add(size)),
                is_managed: managed != 0,
            }),
        )
    }

    fn create_exportable(&self, ordinal: usize, bytes: usize) -> Status<PhysicalHandle> {
        let properties = AllocationProperties {
            kind: api::ALLOCATION_PINNED,
            handle_types: api::HANDLE_FILE_DESCRIPTOR,
            location: Location::of_gpu(ordinal),
            ..AllocationProperties::default()
        };
        ask!(self.cuMemCreate(bytes, &properties, 0)).map(PhysicalHandle)
    }

    fn export(&self, memory: PhysicalHandle) -> Status<OwnedFd> {
        let mut descriptor: c_int = -1;
        call!(self.cuMemExportToShareableHandle(
            (&raw mut descriptor).cast(),
            memory.0,
            api::HANDLE_FILE_DESCRIPTOR,
            0
        ))?;
        // SAFETY: the call has opened it for us.
        let descriptor = unsafe { OwnedFd::from_raw_fd(descriptor) };
        // A program that inherited the descriptor could read the memory, and would keep it allocated.
        fcntl_setfd(&descriptor, FdFlags::CLOEXEC).map_err(|_| Code::OPERATING_SYSTEM)?;
        Ok(descriptor)
    }

    fn import(&self, descriptor: BorrowedFd) -> Status<PhysicalHandle> {
        // The descriptor itself stands in the pointer's place.
        let as_pointer = std::ptr::without_provenance_mut(descriptor.as_raw_fd() as usize);
        ask!(self.cuMemImportFromShareableHandle(as_pointer, api::HANDLE_FILE_DESCRIPTOR))
            .map(PhysicalHandle)
    }

    fn release(&self, memory: PhysicalHandle) -> Status {
        call!(self.cuMemRelease(memory.0))
    }

    fn reserve_addresses(&self, bytes: usize) -> Status<u64> {
        ask!(self.cuMemAddressReserve(bytes, 0, 0, 0))
    }

    fn free_addresses(&self, address: u64, bytes: usize) -> Status {
        call!(self.cuMemAddressFree(address, bytes))
    }

    fn map(&self, address: u64, bytes: usize, memory: PhysicalHandle) -> Status {
        call!(self.cuMemMap(address, bytes, 0, memory.0, 0))
    }

    fn grant_access(&self, address: u64, bytes: usize, ordinal: usize) -> Status {
        let access = Access {
            location: Location::of_gpu(ordinal),
            flags: api::ACCESS_READ_WRITE,
        };
        call!(self.cuMemSetAccess(address, bytes, &access, 1))
    }

    fn unmap(&self, address: u64, bytes: usize) -> Status {
        call!(self.cuMemUnmap(address, bytes))
    }

    fn copy(&self, piece: Piece, stream: StreamHandle) -> Status {
        call!(self.cuMemcpyAsync(piece.dst, piece.src, piece.bytes, stream))
    }

    fn copy_peer(
        &self,
        piece: Piece,
        dst: ContextHandle,
        src: ContextHandle,
        stream: StreamHandle,
    ) -> Status {
        call!(self.cuMemcpyPeerAsync(piece.dst, dst, piece.src, src, piece.bytes, stream))
    }

    fn has_batch_copy(&self) -> bool {
        self.api.cuMemcpyBatchAsync_v2.is_some() || self.api.cuMemcpyBatchAsync.is_some()
    }

    fn copy_batch(&self, pieces: &[Piece], stream: StreamHandle) -> Status {
        let columns = |piece: &Piece| (piece.dst, piece.src, piece.bytes);
        let (mut dsts, mut srcs, mut sizes): (Vec<_>, Vec<_>, Vec<_>) =
            pieces.iter().map(columns).collect();
        let (dsts, srcs, sizes, count) = (
            dsts.as_mut_ptr(),
            srcs.as_mut_ptr(),
            sizes.as_mut_ptr(),
            pieces.len(),
        );
        let mut attributes = CopyAttributes {
            source_access_order: api::SOURCE_ACCESS_IN_STREAM_ORDER,
            ..CopyAttributes::default()
        };
        let (mut applies_from, mut failed) = (0, 0);
        // SAFETY: the three lists have `count` entries, and one attribute applies to them all.
        check(unsafe {
            match (self.api.cuMemcpyBatchAsync_v2, self.api.cuMemcpyBatchAsync) {
                (Some(copy), _) => copy(
                    dsts,
                    srcs,
                    sizes,
                    count,
                    &mut attributes,
                    &mut applies_from,
                    1,
                    stream,
                ),
                (_, Some(copy)) => copy(
                    dsts,
                    srcs,
                    sizes,
                    count,
                    &mut attributes,
                    &mut applies_from,
                    1,
                    &mut failed,
                    stream,
                ),
                (None, None) => Code::NOT_SUPPORTED.0,
            }
        })
    }

    fn copy_rows(&self, rows: Rows, stream: StreamHandle) -> Status {
        // The offsets are in the pointers, since drivers have miscomputed them for pool memory.
        let copy = Copy2D {
            src_type: api::MEMORY_TYPE_UNIFIED,
            src: rows.first.src,
            src_pitch: rows.src_pitch,
            dst_type: api::MEMORY_TYPE_UNIFIED,
            dst: rows.first.dst,
            dst_pitch: rows.dst_pitch,
            width: rows.first.bytes,
            height: rows.count,
            ..Copy2D::default()
        };
        call!(self.cuMemcpy2DAsync_v2(&copy, stream))
    }

    fn load_module(&self, ptx: &str) -> Status<ModuleHandle> {
        ask!(self.cuModuleLoadData(ptx.as_ptr().cast())).map(|module| ModuleHandle(module as u64))
    }

    fn find_kernel(&self, module: ModuleHandle, name: &std::ffi::CStr) -> Status<KernelHandle> {
        ask!(self.cuModuleGetFunction(module.0 as _, name.as_ptr()))
    }

    fn launch_kernel(&self, kernel: KernelHandle, launch: Launch, stream: StreamHandle) -> Status {
        let argument: *const c_void = match launch {
            Launch::Blocks(arguments) => std::ptr::from_ref(arguments).cast(),
            Launch::Pieces(arguments) => std::ptr::from_ref(arguments).cast(),
            Launch::Strided(arguments) => std::ptr::from_ref(arguments).cast(),
            Launch::Reduce(arguments) => std::ptr::from_ref(arguments).cast(),
            Launch::Checksum(arguments) => std::ptr::from_ref(arguments).cast(),
            Launch::Convert(arguments) => std::ptr::from_ref(arguments).cast(),
            Launch::Rank(program, _) => std::ptr::from_ref(program).cast(),
        };
        let mut list = [argument.cast_mut()];
        call!(self.cuLaunchKernel(
            kernel,
            launch.thread_blocks(),
            1,
            1,
            launch.threads(),
            1,
            1,
            0,
            stream,
            list.as_mut_ptr(),
            null_mut()
        ))
    }

    fn fill(&self, address: u64, bytes: usize, word: [u8; 4], stream: StreamHandle) -> Status {
        if word == [word[0]; 4] {
            call!(self.cuMemsetD8Async(address, word[0], bytes, stream))
        } else {
            call!(self.cuMemsetD32Async(address, u32::from_le_bytes(word), bytes / 4, stream))
        }
    }
}
