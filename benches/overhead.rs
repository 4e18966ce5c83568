//! What gpuferry itself costs the CPU, on a stand-in driver that does nothing; and how promptly a
//! wait returns, on one whose work takes real time.

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use gpuferry::cudarc::driver::{CudaContext, result, sys};
use gpuferry::{Batch, BlockMap, BufferKey, DeviceBuffer, Ferry, Route, StridedMap};
use gpuferry_standin::{StandIn, inside};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const MIB: usize = 1 << 20;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

struct Counting;

// SAFETY: it only passes each call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: as the caller promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as the caller promises.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Of one call.
struct Cost {
    nanoseconds: f64,
    driver_calls: f64,
    events: f64,
    allocations: f64,
}

/// The median of several batches.
fn cost(batch: u32, mut call: impl FnMut()) -> Cost {
    const BATCHES: usize = 15;
    (0..3).for_each(|_| call());
    let (before, mut times) = (inside::counts(), [0.0; BATCHES]);
    let allocated = ALLOCATIONS.load(Ordering::Relaxed);
    for time in &mut times {
        let started = Instant::now();
        (0..batch).for_each(|_| call());
        *time = started.elapsed().as_nanos() as f64 / f64::from(batch);
    }
    let (allocations, after) = (
        ALLOCATIONS.load(Ordering::Relaxed) - allocated,
        inside::counts(),
    );
    let each = |total: u64| total as f64 / f64::from(batch) / BATCHES as f64;
    Cost {
        nanoseconds: *times.select_nth_unstable_by(BATCHES / 2, f64::total_cmp).1,
        driver_calls: each(after.calls - before.calls),
        events: each(after.events_created - before.events_created),
        allocations: each(allocations),
    }
}

fn show(
    name: &str,
    Cost {
        nanoseconds,
        driver_calls,
        events,
        allocations,
    }: &Cost,
) {
    println!(
        "{name:<34}{nanoseconds:>7.0} ns {driver_calls:>6.1} driver calls {events:>4.1} events created {allocations:>6.3} allocations"
    );
}

fn warm_direct_copy(ferry: &Ferry) -> Outcome<bool> {
    const BATCH: u32 = 20_000;
    let (src, mut dst) = (ferry.alloc::<u8>(0, MIB)?, ferry.alloc::<u8>(1, MIB)?);
    let (here, there) = (
        CudaContext::new(0)?.new_stream()?,
        CudaContext::new(1)?.new_stream()?,
    );
    let (theirs, mut landing) = (here.alloc_zeros::<u8>(MIB)?, there.alloc_zeros::<u8>(MIB)?);
    let event = here.context().new_event(None)?;
    ferry.copy(&theirs, &mut landing)?.wait()?;
    assert_eq!(ferry.copy(&src, &mut dst)?.route(), Some(Route::Direct));
    ferry.synchronize()?;
    there.context().bind_to_thread()?;

    inside::do_nothing(true);
    let (from, to) = (here.context().cu_ctx(), there.context().cu_ctx());
    // SAFETY: the handles are alive, and the stand-in does not look at the addresses.
    let raw = cost(BATCH, || unsafe {
        let callers = result::ctx::get_current()
            .expect("a context")
            .expect("one is current");
        black_box((
            sys::cuCtxSetCurrent(from),
            sys::cuMemcpyPeerAsync(0, to, 0, from, MIB, here.cu_stream()),
        ));
        black_box((
            sys::cuEventRecord(event.cu_event(), here.cu_stream()),
            sys::cuCtxSetCurrent(callers),
        ));
    });
    let ours = cost(BATCH, || drop(ferry.copy(&src, &mut dst).expect("a copy")));
    show("the same raw calls", &raw);
    show("gpuferry, its own buffers", &ours);
    show(
        "gpuferry, cudarc's slices",
        &cost(BATCH, || {
            drop(ferry.copy(&theirs, &mut landing).expect("a copy"))
        }),
    );
    show(
        "cudarc's memcpy_dtod",
        &cost(BATCH, || {
            there.memcpy_dtod(&theirs, &mut landing).expect("a copy")
        }),
    );
    println!(
        "gpuferry over the raw calls: {:.0} ns (target: at most 1000)",
        ours.nanoseconds - raw.nanoseconds
    );
    Ok(ours.allocations == 0.0
        && ours.events == 0.0
        && (ours.driver_calls - raw.driver_calls).abs() < 0.1)
}

fn compare(what: &str, [small, large]: [Cost; 2]) {
    let [small, large] = [small, large].map(|cost| cost.nanoseconds / 1e3);
    println!(
        "{what}: {small:.0} µs and {large:.0} µs, {:.1} times",
        large / small
    );
}

/// Batches whose moves all interleave within one pool, and batches with a buffer for each move.
fn batches(ferry: &Ferry) -> Outcome {
    const COUNTS: [usize; 2] = [10_000, 100_000];
    const BLOCK: usize = 64;
    const ROWS: usize = 8;
    type Key = BufferKey<u8, ()>;
    fn blocks(batch: &mut Batch, [src, dst]: [Key; 2], each: usize, count: usize) -> Outcome {
        let map = BlockMap::new(BLOCK, [(0, each), (2, count + each)])?;
        Ok(batch.copy_blocks(src, dst, &map)?)
    }
    fn column(batch: &mut Batch, [src, dst]: [Key; 2], each: usize, count: usize) -> Outcome {
        let strides = [(count * BLOCK) as isize, 1];
        let map = StridedMap::new(&[ROWS, BLOCK])?.destination(each * BLOCK, &strides)?;
        Ok(batch.copy_strided(src, dst, &map)?)
    }
    /// The pool's first block is read by every move, and the others are written.
    fn mixed(batch: &mut Batch, [_, pool]: [Key; 2], each: usize, count: usize) -> Outcome {
        if each.is_multiple_of(2) {
            let map = BlockMap::new(BLOCK, [(0, each + 1), (0, count + each + 1)])?;
            return Ok(batch.copy_blocks(pool, pool, &map)?);
        }
        let strides = [(count * BLOCK) as isize, 1];
        let map = StridedMap::new(&[ROWS - 1, BLOCK])?.source(0, &[0, 1])?;
        Ok(batch.copy_strided(pool, pool, &map.destination((each + 1) * BLOCK, &strides)?)?)
    }

    let src = ferry.alloc::<u8>(0, ROWS * BLOCK)?;
    let mut pool = ferry.alloc::<u8>(1, COUNTS[1] * ROWS * BLOCK)?;
    for (what, add) in [
        ("block moves", blocks as fn(&mut Batch, _, _, _) -> _),
        ("columns", column),
        ("of both, within the pool", mixed),
    ] {
        let mut make = |count: usize, runs: bool| {
            let mut batch = Batch::new();
            let keys = [
                batch.source(&src).untyped(),
                batch.destination(&mut pool).untyped(),
            ];
            (0..count).for_each(|each| add(&mut batch, keys, each, count).expect("a move"));
            ferry.prepare_batch(&mut batch).expect("no conflict");
            if runs {
                inside::do_nothing(true);
                drop(ferry.run_batch(&mut batch).expect("a run"));
                inside::do_nothing(false);
            }
        };
        for (runs, doing) in [(false, "making and checking"), (true, "also queuing")] {
            compare(
                &format!("{doing} a batch of 10,000 and 100,000 {what}"),
                COUNTS.map(|count| cost(1, || make(count, runs))),
            );
        }
    }
    let add_and_take = |count: usize| {
        let mut batch = Batch::new();
        let dst = batch.host_destination([0_u8]);
        let keys: Vec<_> = (0..count).map(|_| batch.host_source([0_u8])).collect();
        keys.iter()
            .for_each(|&src| batch.copy(src, dst).expect("a move"));
        keys.iter()
            .for_each(|&src| _ = batch.take(src).expect("a buffer"));
    };
    compare(
        "adding as many buffers with a move each, and taking them out",
        COUNTS.map(|count| cost(1, || add_and_take(count))),
    );
    Ok(())
}

fn scaling(ferry: &Ferry) -> Outcome {
    const BLOCK: usize = 4096;
    let staged = ferry.with_route(Route::Staged);
    let (src, mut dst): (DeviceBuffer<u8>, _) =
        (ferry.alloc(0, 4000 * MIB)?, ferry.alloc(1, 4000 * MIB)?);
    let map = |count: usize| {
        BlockMap::new(
            BLOCK,
            (0..count).map(|block| (2 * block, block * 7919 % count)),
        )
        .expect("a permutation")
    };
    let blocks = |dst: &mut DeviceBuffer<u8>, map: &BlockMap| {
        drop(ferry.copy_blocks(&src, dst, map).expect("a copy"))
    };
    let bytes = |dst: &mut DeviceBuffer<u8>, len: usize| {
        drop(
            staged
                .copy(
                    &src.view(..len).expect("in range"),
                    &mut dst.view_mut(..len).expect("in range"),
                )
                .expect("a copy"),
        )
    };
    blocks(&mut dst, &map(10_000));
    bytes(&mut dst, 400 * MIB);
    ferry.synchronize()?;

    inside::do_nothing(true);
    let pinned = ferry.stats().pinned_bytes;
    let counts = [10_000, 100_000];
    compare(
        "making a map of 10,000 and 100,000 blocks",
        counts.map(|count| cost(5, || drop(black_box(map(count))))),
    );
    compare(
        "queuing them",
        counts
            .map(map)
            .map(|map| cost(5, || blocks(&mut dst, &map))),
    );
    compare(
        "queuing 400 and 4,000 MiB, staged",
        [400 * MIB, 4000 * MIB].map(|len| cost(20, || bytes(&mut dst, len))),
    );
    println!(
        "pinned memory: {} MiB before, {} MiB after",
        pinned / MIB,
        ferry.stats().pinned_bytes / MIB
    );
    Ok(())
}

fn thread_cpu_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the call writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// How long after its work is over a wait returns, and how much of a core it takes.
fn promptness(ferry: &Ferry) -> Outcome {
    const RUNS: usize = 21;
    let (src, mut dst) = (ferry.alloc::<u8>(0, 64)?, ferry.alloc::<u8>(1, 64)?);
    ferry.copy(&src, &mut dst)?.wait()?;
    for microseconds in [5, 20, 70, 200, 500, 1000, 2000, 5000, 20_000, 100_000] {
        let work = Duration::from_micros(microseconds);
        inside::repair();
        inside::inject(&format!("delay:direct={}", work.as_secs_f64()));
        let (mut lateness, cpu_before, started) = (Vec::new(), thread_cpu_time(), Instant::now());
        for _ in 0..RUNS {
            ferry.copy(&src, &mut dst)?.wait()?;
            lateness.push(inside::since_last_finish());
        }
        let busy = (thread_cpu_time() - cpu_before).as_secs_f64() / started.elapsed().as_secs_f64();
        let median = *lateness.select_nth_unstable(RUNS / 2).1;
        let target = work.mul_f64(0.03).max(Duration::from_micros(10));
        println!(
            "{work:>8.0?} of work: {median:>8.1?} late (target: {target:.0?}), {:.0}% of a core",
            100.0 * busy
        );
    }
    Ok(())
}

fn main() -> Outcome {
    const WAITS: &str = "waits";
    if !StandIn::is_inside() {
        let standin = || StandIn::new("2x3090-nvlink");
        for (standin, part) in [(standin(), "calls"), (standin().real_clock(), WAITS)] {
            if !standin
                .command(std::env::current_exe()?)
                .arg(part)
                .status()?
                .success()
            {
                return Err("the benchmark failed on the stand-in".into());
            }
        }
        return Ok(());
    } else if std::env::args().any(|argument| argument == WAITS) {
        println!("\nThis CPU, on a stand-in driver with a real clock:");
        return promptness(&Ferry::new()?);
    }
    println!("This CPU, on a stand-in driver that does nothing:");
    let warm_copy = |title: &str, ferry: Ferry| {
        println!("{title}");
        let is_lean = warm_direct_copy(&ferry);
        // What was queued meanwhile never reached the simulator, which must not judge it.
        std::mem::forget(ferry);
        inside::do_nothing(false);
        is_lean
    };
    let is_lean = warm_copy("Unchecked:", Ferry::builder().verify(false).build()?)?;
    warm_copy("Checked, as by default:", Ferry::new()?)?;
    let ferry = Ferry::new()?;
    batches(&ferry)?;
    std::mem::forget(ferry);
    scaling(&Ferry::new()?)?;
    if is_lean {
        Ok(())
    } else {
        Err("a warm, unchecked copy allocated, created an event, or made more calls than the raw ones".into())
    }
}
