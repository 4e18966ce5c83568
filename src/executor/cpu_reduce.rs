//! Reduces on the threads of the CPU that a caller has granted.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::cpu_pool::CpuPool;
use crate::checksum::checksum;
use crate::driver::Driver;
use crate::driver::kernel::MOST_INPUTS;
use crate::error::{Error, Result};
use crate::plan::path::Location;
use crate::reduce::{Operator, use_default_float_settings};
use crate::sync::assert_no_lock_is_held;
use crate::topology::Topology;

/// Threads' shares are cut at multiples of a cache line.
const SHARE_ALIGNMENT: usize = 64;
/// So much of every input stays in a core's cache between its reduction and its checksum.
const CACHED_BYTES: usize = 16 << 10;

thread_local! {
    /// The node to whose cores this thread has been bound.
    static BOUND_TO: Cell<Option<Location>> = const { Cell::new(None) };
}

/// One reduction of host memory, by address.
pub(super) struct HostReduction {
    pub location: Location,
    pub inputs: SmallVec<[u64; MOST_INPUTS]>,
    pub output: u64,
    pub bytes: usize,
    pub checksums: Vec<HostChecksum>,
}

/// The checksum of an input, or of the output.
pub(super) struct HostChecksum {
    input: Option<usize>,
    position: u64,
    sum: AtomicU64,
}

impl HostChecksum {
    pub fn new(input: Option<usize>, position: u64) -> Self {
        Self {
            input,
            position,
            sum: AtomicU64::new(0),
        }
    }

    pub fn sum(self) -> u64 {
        self.sum.into_inner()
    }
}

/// They start when they are first needed.
pub(crate) struct CpuThreads {
    pool: CpuPool,
    count: usize,
    /// The cores that the process has, which a plain copy may use without a grant.
    pub(super) cores: usize,
    cpus: HashMap<Location, Vec<u32>>,
}

impl HostReduction {
    /// Reduces the share of one of so many threads.
    ///
    /// # Safety
    /// As for [`CpuThreads::run`].
    unsafe fn run(&self, operator: Operator, thread: usize, threads: usize) {
        let each = (self.bytes.div_ceil(threads)).next_multiple_of(SHARE_ALIGNMENT);
        let end = self.bytes.min((thread + 1) * each);
        let mut sums = SmallVec::<[u64; MOST_INPUTS + 1]>::from_elem(0, self.checksums.len());
        for start in (thread * each..end).step_by(CACHED_BYTES) {
            let piece_of = |address: u64| {
                let first = (address as usize + start) as *mut u8;
                std::ptr::slice_from_raw_parts_mut(first, CACHED_BYTES.min(end - start))
            };
            // SAFETY: as the caller promises.
            let input = |&address: &u64| unsafe { &*piece_of(address) };
            let inputs: SmallVec<[&[u8]; MOST_INPUTS]> = self.inputs.iter().map(input).collect();
            // SAFETY: as the caller promises.
            let output = unsafe { &mut *piece_of(self.output) };
            operator.apply(&inputs, output);
            for (sum, wanted) in sums.iter_mut().zip(&self.checksums) {
                let bytes = wanted.input.map_or(&*output, |input| inputs[input]);
                *sum = sum.wrapping_add(checksum(bytes, wanted.position + start as u64));
            }
        }
        for (sum, wanted) in sums.into_iter().zip(&self.checksums) {
            wanted.sum.fetch_add(sum, Ordering::Relaxed);
        }
    }
}

impl CpuThreads {
    pub fn new(count: usize, topology: &Topology) -> Self {
        let gpus = topology.gpus().iter().filter(|gpu| !gpu.cpus().is_empty());
        let cpus = gpus.map(|gpu| (Location::Host(gpu.numa_node()), gpu.cpus().into()));
        Self {
            pool: CpuPool::new(),
            count,
            cores: topology.cpu_count,
            cpus: cpus.collect(),
        }
    }

    pub(super) fn start(&self) -> Result<()> {
        match self.pool.grow_to(self.count) {
            0 => Err(Error::unavailable(
                "cannot start a thread to reduce on; raise the limit on threads",
            )),
            _ => Ok(()),
        }
    }

    /// Splits the threads evenly among the tasks' nodes, and returns once all are done.
    ///
    /// # Safety
    /// The tasks' addresses are host memory of their lengths, which stays allocated. Meanwhile nothing
    /// else writes any of it, or reads an output, and no output overlaps another or an input.
    pub(super) unsafe fn run(
        &self,
        driver: &dyn Driver,
        operator: Operator,
        tasks: &[HostReduction],
    ) -> Result<()> {
        assert_no_lock_is_held();
        self.start()?;
        let mut nodes: Vec<Location> = Vec::new();
        for task in tasks.iter().filter(|task| task.bytes > 0) {
            for &input in &task.inputs {
                driver.host_touches(input, task.bytes, false, 0);
            }
            driver.host_touches(task.output, task.bytes, true, 0);
            if !nodes.contains(&task.location) {
                nodes.push(task.location);
            }
        }
        let on = |node| tasks.iter().filter(move |task| task.location == node);
        let threads_a_node = (self.count / nodes.len().max(1)).max(1);
        // The caller's thread takes no part, since its cores and its float settings must stay as they are.
        self.pool
            .run(nodes.len() * threads_a_node, false, &|share| {
                let node = nodes[share / threads_a_node];
                if BOUND_TO.replace(Some(node)) != Some(node) {
                    use_default_float_settings();
                    // A container may have none of the node's cores, and then any will do.
                    _ = self
                        .cpus
                        .get(&node)
                        .map(|cpus| driver.bind_this_thread(cpus));
                }
                for task in on(node) {
                    // SAFETY: as the caller promises.
                    unsafe { task.run(operator, share % threads_a_node, threads_a_node) };
                }
            });
        // A checksum is taken to cost as much as one more input.
        let input_bytes = |&node| {
            on(node)
                .map(|task| task.bytes * (task.inputs.len() + task.checksums.len()))
                .sum::<usize>()
        };
        // With fewer threads than nodes, the nodes take turns.
        let turns = nodes.len().div_ceil(self.count);
        driver.host_reduces(
            nodes.iter().map(input_bytes).max().unwrap_or(0) * turns,
            threads_a_node,
        );
        Ok(())
    }
}
