//! The model's constants, in seconds and bytes a second.
//!
//! Each is *published*, *derived* from published figures, or *assumed*. `docs/simulator.md` lists
//! the sources. None may be changed to meet a target.

use crate::machine::model::Model;
use crate::machine::wiring::Pcie;

pub const GB: f64 = 1e9;
const MICROSECOND: f64 = 1e-6;

/// Published: queuing a copy takes the CPU 1.4 to 1.7 µs (RTX 6000 Ada, RTX 4090).
pub const COPY_CALL: f64 = 1.5 * MICROSECOND;
/// Published: a tiny copy takes the GPU 0.9 to 1.4 µs (the same machines).
pub const COPY_STARTUP: f64 = 1.3 * MICROSECOND;
/// Published: queuing the driver's copy through the host takes the CPU 5.4 µs (RTX 3090, 4090).
pub const BOUNCE_CALL: f64 = 5.4 * MICROSECOND;
/// Published: a tiny one takes the GPUs 10.5 µs (the same machines).
pub const BOUNCE_STARTUP: f64 = 10.5 * MICROSECOND;
/// Derived: the driver's tiny copy is two copies and one handover between GPUs.
pub const HANDOVER_BETWEEN_GPUS: f64 = BOUNCE_STARTUP - 2.0 * COPY_STARTUP;
/// Assumed: a handover between streams of one GPU takes as long as starting a copy.
pub const HANDOVER_WITHIN_GPU: f64 = COPY_STARTUP;
/// Derived: a tiny copy and a wait for it take 7 µs in all (RTX A6000).
pub const HOST_NOTICE: f64 = 7.0 * MICROSECOND - COPY_CALL - COPY_STARTUP;
/// Assumed: recording, waiting on or querying an event takes a third of queuing a copy.
pub const EVENT_CALL: f64 = COPY_CALL / 3.0;
/// Assumed: a call that only touches the driver's own tables.
pub const LIGHT_CALL: f64 = 0.05 * MICROSECOND;
/// Assumed: a launch takes twice as long as a copy, both to queue and to start.
pub const LAUNCH_FACTOR: f64 = 2.0;
/// Published: the batch call takes the CPU 0.5 µs a copy (H100).
pub const BATCH_CALL_EACH: f64 = 0.5 * MICROSECOND;
/// Derived: a batch of 8 KiB copies runs at 13.5 GB/s on a link of 55.4 (H100).
pub const BATCH_STARTUP_EACH: f64 = 8192.0 / (13.5 * GB) - 8192.0 / (55.4 * GB);
/// Published: the batch call uploads copies under 28 KiB at 6.8 GB/s, 10,000 at a time (H100). An
/// A30 falls off at the same size.
pub const BATCH_SHORT_UPLOAD: u64 = 28 << 10;
/// Derived: what each byte of such a copy takes beyond its time on that H100's link.
pub const BATCH_SHORT_UPLOAD_BYTE: f64 = 1.0 / (6.8 * GB) - 1.0 / (55.4 * GB);
/// Reported: each row of a 2D copy takes 2.5 ns. That it does not overlap the bytes is assumed.
pub const ROW: f64 = 2.5e-9;
/// Published: launching a graph of kernels takes the CPU 2.5 µs, and on older drivers 200 ns a node.
/// Assumed: copies and edges between branches cost as much, and each GPU is a launch of its own.
pub const GRAPH_LAUNCH: f64 = 2.5 * MICROSECOND;
pub const GRAPH_NODE: f64 = 0.2 * MICROSECOND;
/// Assumed: a kernel's accesses of fewer bytes than this are slower in proportion.
pub const KERNEL_FULL_ACCESS: u64 = 4;
/// Published: a GPU reads and writes memory in sectors of this many bytes.
pub const MEMORY_SECTOR: u64 = 32;
/// Published: a kernel reads host memory at 35 GB/s and writes it at 53, of 55 (H100).
const KERNEL_HOST_READ: f64 = 35.0 / 55.4;
pub const KERNEL_HOST_WRITE: f64 = 53.0 / 55.1;
/// Proven by NCCL's all-reduce through host memory among four RTX 4090s: on Gen4 a kernel reads the
/// host at 18 GB/s.
const KERNEL_HOST_READ_ON_GEN4: f64 = 18.0 / 26.8;
/// Published: kernels move 230 GB/s over NVLink, where copy engines move 274 (A100).
pub const KERNEL_PEER: f64 = 230.0 / 274.0;
/// Derived: from one kernel's store to another GPU's having polled it through host memory. The quickest published
/// all-reduce of that kind takes 6.5 µs for 8 KiB (two RTX 5070 Ti). It has no fence, and moves 16 KiB each way on Gen4.
const STORE_TO_POLL: f64 = 6.5 * MICROSECOND
    - COPY_STARTUP * LAUNCH_FACTOR
    - 16384.0 / (26.3 * GB)
    - 16384.0 / (18.0 * GB);
/// Assumed: a store takes a third of that, and a read the rest. A store to a peer takes as long, also over NVLink.
pub const PCIE_ONE_WAY: f64 = STORE_TO_POLL / 3.0;
pub const PCIE_ROUND_TRIP: f64 = 2.0 * PCIE_ONE_WAY;
/// Assumed: a system-wide fence waits for an answer to its thread's stores, and takes half as long with none.
pub const FENCE: f64 = PCIE_ROUND_TRIP;
pub const IDLE_FENCE: f64 = PCIE_ONE_WAY;
/// Assumed: a kernel's read of its own GPU's memory, with no help from a cache.
pub const GPU_MEMORY_LATENCY: f64 = 0.5 * MICROSECOND;
/// Assumed: the checksum kernel reads at this share of the traffic of a copy within the GPU.
pub const CHECKSUM_SHARE: f64 = 0.9;
/// Assumed: its first read, its additions to a tally, and learning which block is the last.
pub const CHECKSUM_LATENCY: f64 = 3.0 * GPU_MEMORY_LATENCY;
/// Reported: a block of 1,024 threads reads host memory at 20 GB/s (Gen5), and the rank kernel's have 512.
/// Assumed: no other memory is quicker for it.
pub const RANK_BLOCK_RATE: f64 = 10.0 * GB;
/// Published: NCCL's send and receive reach 195 GB/s, of 274 (A100).
pub const NCCL_PEER: f64 = 195.1 / 274.0;
/// Reported: kernels that write to three PCIe peers at once send 2 GB/s in all (RTX 4090).
pub const WRITING_SEVERAL_PEERS: f64 = 2.0 * GB;
/// Published: NCCL's send and receive take 11 µs for eight bytes (A100).
pub const NCCL_STARTUP: f64 = 11.0 * MICROSECOND;
/// Published: through host memory NCCL reaches 52.1 GB/s one way, and 52.6 in both directions
/// together, on a link of 56.3 (RTX 5090).
pub const NCCL_HOST_ONE_WAY: f64 = 52.1 / 56.3;
pub const NCCL_HOST_BOTH_WAYS: f64 = 52.6 / 56.3;
/// Assumed, at what starting a thread takes: NCCL starts one to launch each non-blocking group.
pub const NCCL_GROUP_THREAD: f64 = 37.0 * MICROSECOND;
/// Derived: the driver's copies both ways between RTX 3090s get 8.59 GB/s on Gen3, which is this much
/// more of the link than on Gen4. Assumed: so does one way, and so does any newer GPU on Gen3.
pub const BOUNCE_ON_AN_OLD_LINK: f64 = (8.59 / 11.8) / (16.75 / 26.3);

/// Reported: with both directions busy, each gets half of its rate over C2C (GH200).
pub const C2C_DUPLEX_SHARE: f64 = 0.5;
/// Assumed: Grace's memory carries the published C2C upload of a GH200, and no more.
pub const GRACE_MEMORY_RATE: f64 = 346.0 * GB;

/// Assumed: one core's `memcpy`, which also bounds the driver's copy of pageable memory.
pub const CORE_COPY_RATE: f64 = 10.0 * GB;
/// Measured with `cargo bench --bench reduce`: one core of a virtual 2.0 GHz Xeon sums this much
/// input, of the slowest type.
pub const CORE_REDUCE_RATE: f64 = 8.2 * GB;
/// Derived: a node's memory takes each byte that is summed from a GPU, gives it to the CPU, and
/// gives as many to the GPUs. Assumed: no cache saves any of that.
pub const MEMORY_SHARE_FOR_REDUCING: f64 = 1.0 / 3.0;
/// Assumed: waking threads and hearing back from them takes what a host callback is reported to.
pub const THREAD_WAKE: f64 = 100.0 * MICROSECOND;
/// Reported: a stream holds about this many launches before the next call blocks. Records and
/// waits are assumed to count too.
pub const QUEUE_DEPTH: usize = 1024;
/// Published: the default of `CUDA_DEVICE_MAX_CONNECTIONS`.
pub const HARDWARE_QUEUES: usize = 8;
/// Assumed: every GPU has as many SMs as a T4.
pub const MULTIPROCESSORS: usize = 40;
/// Assumed set-up costs. They show in the time to prepare, never in a copy's speed.
pub const CONTEXT_CREATION: f64 = 0.1;
pub const COMMUNICATOR_CREATION: f64 = 0.2;
pub const OBJECT_CREATION: f64 = 5.0 * MICROSECOND;
pub const ALLOCATION: f64 = 100.0 * MICROSECOND;
pub const PINNING_RATE: f64 = 4.0 * GB;

/// Payload rates of a PCIe link: away from the host, and toward it.
///
/// Published for x16: Gen3 (GTX 1080 Ti), Gen4 (RTX 6000 Ada) and Gen5 (H200). Other generations
/// and widths are scaled.
pub fn pcie_rates(link: Pcie) -> (f64, f64) {
    let (base, down, up) = match link.generation {
        ..=3 => (3, 11.8, 12.8),
        4 => (4, 26.8, 26.3),
        _ => (5, 55.4, 55.1),
    };
    let scale = 2f64.powi(link.generation as i32 - base) * f64::from(link.width) / 16.0 * GB;
    (down * scale, up * scale)
}

/// The share of its rate that an upload keeps, and a download, while the link carries both.
///
/// Published for Gen3 (an unnamed GPU), Gen4 (A100; an RTX 4090's upload agrees) and Gen5 (H800 and
/// RTX 5090, which differ). Published peer copies lose nothing.
pub fn duplex_shares(link: Pcie, model: &Model) -> (f64, f64) {
    match link.generation {
        ..=3 => (11.5 / 12.4, 11.33 / 13.2),
        4 => (11.0 / 24.8, 24.0 / 25.0),
        // The download is what one machine's upload leaves of another's 101.5 GB/s in all.
        _ if model.compute_capability.0 >= 12 => (50.94 / 56.3, (101.5 - 50.94) / 56.9),
        _ => (52.75 / 55.28, 34.47 / 55.15),
    }
}

/// The share of its download rate that a link carries each way at once, when the download takes no
/// more. It is 0 where nothing is proven beyond [`duplex_shares`].
///
/// Proven by NCCL's all-reduce and all-to-all through host memory: 18 GB/s among four RTX 4090s.
pub fn even_duplex_share(link: Pcie, model: &Model) -> f64 {
    if link.generation == 4 && model.compute_capability == (8, 9) {
        18.0 / 26.3
    } else {
        0.0
    }
}

/// The share of a copy engine's rate at which a kernel reads host memory.
pub fn kernel_host_read(link: Pcie) -> f64 {
    if link.generation == 4 {
        KERNEL_HOST_READ_ON_GEN4
    } else {
        KERNEL_HOST_READ
    }
}

/// The share of a PCIe peer link that NCCL reaches. Proven by its all-reduce: 22 GB/s among four
/// RTX 4090s, and 45.7 among eight RTX 5090s.
pub fn nccl_pcie_peer(link: Pcie) -> f64 {
    if link.generation <= 4 {
        22.0 / 26.3
    } else {
        45.7 / 55.1
    }
}

/// What a GPU's kernels read in all while they read several PCIe peers at once, `bytes` from each.
///
/// Fitted to vLLM's all-reduce on eight RTX PRO 6000s, from 10 KiB to 1.25 MiB, so that no published
/// time is beaten. Assumed: two peers are as bad as those seven, and smaller sizes no better.
pub fn reading_several_peers(bytes: u64) -> f64 {
    0.485 * GB * (1.0 + 19_000.0 / bytes.max(10 << 10) as f64)
}

/// Assumed: the link between NUMA nodes carries one full x16 link each way, which published
/// machines are known to do, and no more.
pub fn socket_rate(generation: u32) -> f64 {
    let (down, up) = pcie_rates(Pcie {
        generation,
        width: 16,
    });
    down.max(up)
}

/// Assumed up to Gen4: three quarters of the peak of a server socket of the generation (six channels
/// of DDR4-2666, eight of DDR4-3200).
///
/// Proven for Gen5 by NCCL's all-reduce through host memory: at 32.6 GB/s among eight RTX PRO 6000s,
/// each socket's memory takes four such flows and gives four.
pub fn node_memory_rate(generation: u32) -> f64 {
    GB * match generation {
        ..=3 => 0.75 * 128.0,
        4 => 0.75 * 204.8,
        _ => 8.0 * 32.6,
    }
}
