//! Asks the driver what its manual leaves open and gpuferry relies on. One GPU can settle each.

use super::conformance::Verdict;
use crate::api::Ferry;
use crate::driver::{Binding, Patience, Piece, StreamHandle};
use crate::error::{Error, Result};
use crate::memory::{Allocation, DeviceBuffer};
use crate::runtime::{Context, Fence, Queue, Watches};

type Experiment = fn(&Ferry) -> Verdict;

/// Each fails if the driver does otherwise.
pub(super) const RULES: [(&str, Experiment); 4] = [
    ("plain and pool memory can be told apart", memory_kinds),
    ("a stream holds 768 copies, records and waits without blocking", queue_depth),
    ("the legacy stream orders the per-thread stream", legacy_stream),
    ("a wait keeps to the record before it", event_reuse),
];

/// gpuferry works whatever these see, so they neither pass nor fail.
pub(super) const OBSERVATIONS: [(&str, Experiment); 2] = [
    ("whether a free waits for unrelated work", blocking_free),
    ("where pinned memory lands, and its address on the GPU", pinned_placement),
];

/// Filling this 600 times keeps the fastest GPU busy for tens of milliseconds.
const BALLAST: usize = 512 << 20;
const BALLAST_FILLS: usize = 600;

fn contrary(seen: impl Into<String>) -> Verdict {
    Err(Error::invalid(format!("{}; please report this", seen.into())))
}

fn inconclusive() -> Verdict {
    Err(Error::Unavailable {
        reason: "the GPU finished its work before the experiment could tell".into(),
    })
}

/// Raw calls on GPU 0. Nothing is freed until they are over, or at all if they never are.
struct Bench<'a> {
    ferry: &'a Ferry,
    context: &'a std::sync::Arc<Context>,
    binding: Binding<'a>,
    ballast: DeviceBuffer<u8>,
    streams: std::cell::RefCell<Vec<StreamHandle>>,
}

impl<'a> Bench<'a> {
    fn new(ferry: &'a Ferry) -> Result<Self> {
        let runtime = &ferry.engine.runtime;
        let ballast = ferry
            .alloc(0, BALLAST)
            .map_err(|error| Error::Unavailable { reason: error.to_string() })?;
        ferry.synchronize()?;
        Ok(Self {
            ferry,
            context: runtime.context(0)?,
            binding: runtime.binding(),
            ballast,
            streams: Vec::new().into(),
        })
    }

    fn queue(&self) -> Result<Queue> {
        Queue::idle(&self.binding, self.context)
    }

    fn fence(&self, stream: StreamHandle) -> Result<Fence> {
        Fence::record(&self.binding, self.context, stream, false, Watches::new())
    }

    /// Keeps a stream busy for a while, and marks the end of that.
    fn occupy(&self, stream: StreamHandle) -> Result<Fence> {
        self.streams.borrow_mut().push(stream);
        let address = self.ballast.region().address;
        self.context.call(&self.binding, "queuing a fill", |driver| {
            (0..BALLAST_FILLS).try_for_each(|_| driver.fill(address, BALLAST, [1; 4], stream))
        })?;
        self.fence(stream)
    }

    fn is_pending(&self, fence: &Fence) -> Result<bool> {
        fence.has_passed(&self.binding, Patience::Glance).map(|passed| !passed)
    }

    /// Whether `follower` ends only after `busy` does.
    fn outlasts(&self, follower: &Fence, busy: StreamHandle) -> Result<bool> {
        follower.wait(&self.binding, "an experiment", self.ferry.engine.runtime.timeout)?;
        self.context.call(&self.binding, "querying a stream", |driver| {
            driver.stream_is_idle(busy, Patience::Glance)
        })
    }
}

impl Drop for Bench<'_> {
    fn drop(&mut self) {
        let (cause, timeout) =
            (Error::invalid("an experiment failed"), self.ferry.engine.runtime.timeout);
        let ballast = self.ballast.region().allocation.expect("the ballast is ours");
        for fence in self.streams.take().into_iter().filter_map(|stream| {
            Fence::salvage(&self.binding, self.context, stream, &cause, timeout)
        }) {
            ballast.note_unordered(ballast.range(), true, &fence);
            _ = fence.wait(&self.binding, "an experiment", timeout);
        }
    }
}

fn memory_kinds(ferry: &Ferry) -> Verdict {
    let (runtime, binding) = (&ferry.engine.runtime, &ferry.engine.runtime.binding());
    let context = runtime.context(0)?;
    let pool = context
        .call(binding, "finding the default pool", |driver| driver.default_pool(0))
        .map_err(|error| Error::Unavailable { reason: error.to_string() })?;
    let (plain, pooled) = (
        Allocation::device(runtime, binding, 0, 4096)?,
        Allocation::pooled(runtime, binding, 0, pool, 4096)?,
    );
    let facts = |address: u64| {
        context.call(binding, "looking up a pointer", |driver| driver.pointer_facts(address + 1))
    };
    let (plain, pooled) = (facts(plain.address)?, facts(pooled.address)?);
    let kind = |facts: Option<crate::driver::PointerFacts>| {
        facts.map(|facts| {
            if facts.pool.is_some() {
                "pool"
            } else if facts.plain {
                "plain"
            } else {
                "other"
            }
        })
    };
    let seen = format!(
        "cuMemAlloc memory reads as {}, and pool memory as {}",
        kind(plain).unwrap_or("unknown"),
        kind(pooled).unwrap_or("unknown")
    );
    if plain.is_some_and(|facts| facts.pool.is_none())
        && pooled.is_some_and(|facts| facts.pool == Some(pool))
    {
        Ok(seen)
    } else {
        contrary(seen)
    }
}

fn queue_depth(ferry: &Ferry) -> Verdict {
    // Each comes with a record and a wait.
    const COPIES: usize = 768 / 3;
    let bench = Bench::new(ferry)?;
    let (busy, waiting) = (bench.queue()?, bench.queue()?);
    let gate = bench.occupy(busy.stream())?;
    waiting.follow(&bench.binding, &gate)?;
    bench.streams.borrow_mut().push(waiting.stream());
    let (address, driver) = (bench.ballast.region().address, &bench.context.driver);
    let mut slowest = std::time::Duration::ZERO;
    for queued in 0..COPIES {
        let started = driver.now();
        bench.context.call(&bench.binding, "queuing a copy", |driver| {
            driver.copy(Piece { dst: address + 8, src: address, bytes: 8 }, waiting.stream())
        })?;
        drop(bench.fence(waiting.stream())?);
        gate.order_before(&bench.binding, bench.context, waiting.stream())?;
        slowest = slowest.max(driver.now() - started);
        if !bench.is_pending(&gate)? {
            return if slowest.as_millis() < 5 {
                inconclusive()
            } else {
                contrary(format!("a call blocked for {slowest:?} after {queued} copies"))
            };
        }
    }
    Ok(format!("all were queued behind a busy stream; the slowest call took {slowest:?}"))
}

fn legacy_stream(ferry: &Ferry) -> Verdict {
    let bench = Bench::new(ferry)?;
    let gate = bench.occupy(StreamHandle::PER_THREAD)?;
    let follower = bench.fence(StreamHandle::LEGACY)?;
    match (bench.is_pending(&gate)?, bench.outlasts(&follower, StreamHandle::PER_THREAD)?) {
        (false, _) => inconclusive(),
        (_, true) => {
            Ok("an event on the legacy stream passed only after the per-thread stream's work"
                .into())
        }
        (_, false) => {
            contrary("an event on the legacy stream passed before the per-thread stream's work")
        }
    }
}

fn event_reuse(ferry: &Ferry) -> Verdict {
    let bench = Bench::new(ferry)?;
    let (busy, waiting, idle) = (bench.queue()?, bench.queue()?, bench.queue()?);
    let gate = bench.occupy(busy.stream())?;
    waiting.follow(&bench.binding, &gate)?;
    let (event, was_pending) = (gate.event()?, bench.is_pending(&gate)?);
    bench
        .context
        .call(&bench.binding, "recording an event", |driver| driver.record(event, idle.stream()))?;
    match (was_pending, bench.outlasts(&bench.fence(waiting.stream())?, busy.stream())?) {
        (false, _) => inconclusive(),
        (_, true) => {
            Ok("recording the event again did not release the stream that waited on it".into())
        }
        (_, false) => contrary("recording the event again released the stream that waited on it"),
    }
}

fn blocking_free(ferry: &Ferry) -> Verdict {
    let bench = Bench::new(ferry)?;
    let (busy, address) = (
        bench.queue()?,
        bench
            .context
            .call(&bench.binding, "allocating memory", |driver| driver.allocate(64 << 20))?,
    );
    let gate = bench.occupy(busy.stream())?;
    let was_pending = bench.is_pending(&gate);
    bench.context.call(&bench.binding, "freeing memory", |driver| driver.free(address))?;
    match (was_pending?, bench.is_pending(&gate)?) {
        (false, _) => inconclusive(),
        (_, true) => Ok("cuMemFree returned while another stream was busy".into()),
        (_, false) => Ok("cuMemFree waited for another stream's work".into()),
    }
}

fn pinned_placement(ferry: &Ferry) -> Verdict {
    let (runtime, node) = (&ferry.engine.runtime, ferry.topology().gpus()[0].numa_node());
    let memory = Allocation::pinned(runtime, &runtime.binding(), 0, node, 64 << 10)?;
    let same_address =
        memory.context.call(&runtime.binding(), "looking up a pointer", |driver| {
            Ok(driver.kernels_can_address(memory.address))
        })?;
    let maps = runtime.driver.system().read_sysfs("/proc/self/numa_maps").unwrap_or_default();
    let start = |line: &str| u64::from_str_radix(line.split(' ').next()?, 16).ok();
    let mapping = maps
        .lines()
        .take_while(|line| start(line).is_some_and(|start| start <= memory.address))
        .last()
        .unwrap_or_default();
    let pages: Vec<&str> = mapping.split(' ').filter(|word| word.starts_with('N')).collect();
    Ok(format!(
        "asked for node {}, and the pages by node are {}; the GPU sees it at {} address",
        node.map_or("unknown".into(), |node| node.to_string()),
        if pages.is_empty() { "not shown".into() } else { pages.join(" ") },
        if same_address { "the host's" } else { "another" },
    ))
}
