//! Runs a test in a process that has the library in NCCL's place, and calls NCCL as a C program does.

use std::ffi::{CStr, c_char};
use std::process::{Command, Output};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use gpuferry::bytemuck::{self, Pod};
use gpuferry::nccl::{LIBRARY_FILE, preload};
pub use gpuferry_standin::StandIn;
use gpuferry_standin::inside;

pub const GEFORCE: &str = "dual-socket-8x3090";
pub const NVLINK: &str = "2x3090-nvlink";

pub const SYSTEM_ERROR: i32 = 2;
pub const INVALID_ARGUMENT: i32 = 4;
pub const INVALID_USAGE: i32 = 5;
pub const REMOTE_ERROR: i32 = 6;
pub const IN_PROGRESS: i32 = 7;
pub const U8: i32 = 1;
pub const F32: i32 = 7;
pub const SUM: i32 = 0;

pub type Comm = usize;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Id(pub [u8; 128]);

/// The functions take plain numbers, since cudarc's enums cannot hold a bad one or a caller's own reduction.
macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[allow(non_snake_case, clippy::too_many_arguments)]
        #[must_use]
        pub fn $name($($argument: $type),*) -> i32 {
            // SAFETY: the signature is NCCL's, and the tests keep their buffers until they have read them.
            unsafe { LIBRARY.get::<unsafe extern "C" fn($($type),*) -> i32>(stringify!($name)).unwrap()($($argument),*) }
        }
    )*};
}

static LIBRARY: LazyLock<libloading::Library> =
    // SAFETY: it has been loaded already.
    LazyLock::new(|| unsafe { libloading::Library::new("libnccl.so") }.unwrap());

functions! {
    ncclGetUniqueId(out: &mut Id);
    ncclCommInitRank(out: &mut Comm, size: i32, id: Id, rank: i32);
    ncclCommInitRankConfig(out: &mut Comm, size: i32, id: Id, rank: i32, config: &[u32; 18]);
    ncclCommInitAll(out: *mut Comm, count: i32, devices: *const i32);
    ncclCommSplit(comm: Comm, color: i32, key: i32, out: &mut Comm, config: usize);
    ncclCommFinalize(comm: Comm);
    ncclCommDestroy(comm: Comm);
    ncclCommAbort(comm: Comm);
    ncclCommSuspend(comm: Comm, flags: i32);
    ncclCommGetAsyncError(comm: Comm, out: &mut i32);
    ncclCommCount(comm: Comm, out: Option<&mut i32>);
    ncclCommUserRank(comm: Comm, out: &mut i32);
    ncclMemAlloc(out: &mut u64, bytes: usize);
    ncclMemFree(address: u64);
    ncclGroupStart();
    ncclGroupEnd();
    ncclRedOpCreatePreMulSum(out: &mut i32, factor: u64, data_type: i32, residence: i32, comm: Comm);
    ncclRedOpDestroy(operator: i32, comm: Comm);
    ncclAllReduce(input: u64, output: u64, count: usize, data_type: i32, operator: i32, comm: Comm, stream: u64);
    ncclReduce(input: u64, output: u64, count: usize, data_type: i32, operator: i32, root: i32, comm: Comm, stream: u64);
    ncclReduceScatter(input: u64, output: u64, count: usize, data_type: i32, operator: i32, comm: Comm, stream: u64);
    ncclAllGather(input: u64, output: u64, count: usize, data_type: i32, comm: Comm, stream: u64);
    ncclAlltoAll(input: u64, output: u64, count: usize, data_type: i32, comm: Comm, stream: u64);
    ncclBroadcast(input: u64, output: u64, count: usize, data_type: i32, root: i32, comm: Comm, stream: u64);
    ncclGather(input: u64, output: u64, count: usize, data_type: i32, root: i32, comm: Comm, stream: u64);
    ncclScatter(input: u64, output: u64, count: usize, data_type: i32, root: i32, comm: Comm, stream: u64);
    ncclSend(start: u64, count: usize, data_type: i32, peer: i32, comm: Comm, stream: u64);
    ncclRecv(start: u64, count: usize, data_type: i32, peer: i32, comm: Comm, stream: u64);
}

pub fn last_error() -> String {
    type Function = unsafe extern "C" fn(Comm) -> *const c_char;
    // SAFETY: the signature is NCCL's, and the text lasts until this thread asks again.
    let text = unsafe { CStr::from_ptr(LIBRARY.get::<Function>("ncclGetLastError").unwrap()(0)) };
    text.to_string_lossy().into()
}

#[track_caller]
pub fn ok(code: i32) {
    assert_eq!(code, 0, "{}", last_error());
}

#[track_caller]
pub fn fails(code: i32, wanted: i32, cause: &str) {
    let message = last_error();
    assert!(
        code == wanted && message.contains(cause),
        "{code}: {message}"
    );
}

pub fn async_error(comm: Comm) -> i32 {
    let mut code = -1;
    ok(ncclCommGetAsyncError(comm, &mut code));
    code
}

#[track_caller]
pub fn wait_until(condition: impl Fn() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < Duration::from_secs(30));
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub fn new_id() -> Id {
    let mut id = Id([0; 128]);
    ok(ncclGetUniqueId(&mut id));
    id
}

pub fn library() -> std::path::PathBuf {
    std::env::current_exe()
        .unwrap()
        .with_file_name(LIBRARY_FILE)
}

/// Makes a command run the calling test, whose thread bears its name.
fn for_this_test(mut command: Command) -> Command {
    let thread = std::thread::current();
    command.args([
        thread.name().unwrap(),
        "--exact",
        "--nocapture",
        "--include-ignored",
    ]);
    command
}

#[track_caller]
pub fn assert_passed(output: std::io::Result<Output>) -> String {
    let Output {
        status,
        stdout,
        stderr,
    } = output.unwrap();
    let said = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
    assert!(status.success() && said.contains("1 passed"), "{said}");
    said
}

/// Runs `body` in a process on the stand-in, which must find no hazard. Outside that process, it gives the log.
pub fn run_with(
    standin: StandIn,
    variables: &[(&str, &str)],
    body: impl FnOnce(),
) -> Option<String> {
    if StandIn::is_inside() {
        body();
        assert_eq!(inside::hazards(), "");
        return None;
    }
    let mut command = for_this_test(standin.command(std::env::current_exe().unwrap()));
    preload(&mut command, &library()).unwrap();
    command.env("GPUFERRY_NCCL_TIMEOUT", "60");
    Some(assert_passed(
        command.envs(variables.iter().copied()).output(),
    ))
}

pub fn run_on(machine: &str, body: impl FnOnce()) -> Option<String> {
    run_with(StandIn::new(machine), &[], body)
}

const ID_VARIABLE: &str = "ID_OF_THE_FIRST_PROCESS";

/// A command for another process of the running test, in which [`id_of_the_first_process`] gives `id`.
pub fn second_process(id: Id) -> Command {
    let mut command = for_this_test(Command::new(std::env::current_exe().unwrap()));
    command.env(ID_VARIABLE, id.0.map(|byte| byte.to_string()).join(","));
    command
}

pub fn id_of_the_first_process() -> Option<Id> {
    let text = std::env::var(ID_VARIABLE).ok()?;
    let bytes = Vec::from_iter(text.split(',').map(|byte| byte.parse::<u8>().unwrap()));
    Some(Id(bytes.try_into().unwrap()))
}

pub fn random(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes
}

pub struct Rank {
    pub number: usize,
    pub comm: Comm,
    pub stream: Arc<CudaStream>,
}

/// Device memory that begins one element into its allocation, and so is not aligned for wide accesses.
pub struct Buffer {
    allocation: CudaSlice<u8>,
    offset: usize,
    pub start: u64,
}

impl Buffer {
    pub fn read<T: Pod>(&self) -> Vec<T> {
        let stream = self.allocation.stream();
        let bytes = stream.clone_dtoh(&self.allocation).unwrap();
        stream.synchronize().unwrap();
        bytemuck::pod_collect_to_vec(&bytes[self.offset..])
    }

    pub fn write<T: Pod>(&mut self, elements: &[T]) {
        let stream = self.allocation.stream().clone();
        let mut own = self.allocation.slice_mut(self.offset..);
        let bytes: &[u8] = bytemuck::cast_slice(elements);
        stream.memcpy_htod(bytes, &mut own).unwrap();
    }
}

impl Rank {
    /// It leaves the GPU as the thread's current device.
    pub fn on(gpu: usize, number: usize, comm: Comm) -> Self {
        let context = CudaContext::new(gpu).unwrap();
        // SAFETY: the tests order their streams themselves.
        unsafe { context.disable_event_tracking() };
        Self {
            number,
            comm,
            stream: context.new_stream().unwrap(),
        }
    }

    /// On the GPU of the same number.
    pub fn join(id: Id, number: usize, size: usize) -> Self {
        let mut rank = Self::on(number, number, 0);
        ok(ncclCommInitRank(
            &mut rank.comm,
            size as i32,
            id,
            number as i32,
        ));
        rank
    }

    /// The same for one of two ranks, with a configuration that does not block. As PyTorch's, that is shorter than the newest header's.
    pub fn start(id: Id, number: usize) -> Self {
        let (mut rank, mut config) = (Self::on(number, number, 0), [0; 18]);
        config[..5].copy_from_slice(&[72, 0, 0xcafe_beef, 22_705, 0]);
        let code = ncclCommInitRankConfig(&mut rank.comm, 2, id, number as i32, &config);
        assert_eq!(code, IN_PROGRESS);
        rank
    }

    pub fn raw_stream(&self) -> u64 {
        self.stream.cu_stream() as u64
    }

    pub fn buffer<T: Pod>(&self, elements: &[T]) -> Buffer {
        let (offset, bytes) = (size_of::<T>(), bytemuck::cast_slice(elements));
        let allocation = (self.stream.clone_htod(&[&random(offset), bytes].concat())).unwrap();
        let start = allocation.device_ptr(&self.stream).0 + offset as u64;
        Buffer {
            allocation,
            offset,
            start,
        }
    }

    pub fn send(&self, buffer: &Buffer, bytes: usize, to: usize) -> i32 {
        ncclSend(
            buffer.start,
            bytes,
            U8,
            to as i32,
            self.comm,
            self.raw_stream(),
        )
    }

    pub fn recv(&self, buffer: &Buffer, bytes: usize, from: usize) -> i32 {
        ncclRecv(
            buffer.start,
            bytes,
            U8,
            from as i32,
            self.comm,
            self.raw_stream(),
        )
    }

    /// In place.
    pub fn sum(&self, buffer: &Buffer, count: usize, data_type: i32) -> i32 {
        let (start, stream) = (buffer.start, self.raw_stream());
        ncclAllReduce(start, start, count, data_type, SUM, self.comm, stream)
    }
}

/// All the ranks of a communicator, for one thread to drive.
pub fn ranks_on(gpus: &[i32]) -> Vec<Rank> {
    let mut comms = vec![0; gpus.len()];
    ok(ncclCommInitAll(
        comms.as_mut_ptr(),
        gpus.len() as i32,
        gpus.as_ptr(),
    ));
    let rank = |number| Rank::on(gpus[number] as usize, number, comms[number]);
    (0..gpus.len()).map(rank).collect()
}

/// Makes each rank's call in one group.
#[track_caller]
pub fn together(ranks: &[Rank], mut call: impl FnMut(&Rank) -> i32) {
    ok(ncclGroupStart());
    for rank in ranks {
        ok(call(rank));
    }
    ok(ncclGroupEnd());
}

pub fn destroy(ranks: Vec<Rank>) {
    together(&ranks, |rank| ncclCommFinalize(rank.comm));
    ranks.iter().for_each(|rank| ok(ncclCommDestroy(rank.comm)));
}

/// Checks that the ranks can sum random bytes.
#[track_caller]
pub fn check_a_sum(ranks: &[Rank]) {
    let inputs = Vec::from_iter(ranks.iter().map(|_| random(1001)));
    let buffers = Vec::from_iter(
        ranks
            .iter()
            .zip(&inputs)
            .map(|(rank, own)| rank.buffer(own)),
    );
    let mut next = buffers.iter();
    together(ranks, |rank| rank.sum(next.next().unwrap(), 1001, U8));
    let wanted = crate::reductions::reduced(&inputs, gpuferry::Reduction::Sum);
    assert!(buffers.iter().all(|buffer| buffer.read::<u8>() == wanted));
}
