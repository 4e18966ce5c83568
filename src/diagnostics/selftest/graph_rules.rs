//! Asks the driver about the rules of capture that gpuferry relies on. One GPU can settle each.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::bench::{Bench, Experiment, contrary, inconclusive};
use super::verdict::{Verdict, filled, holds};
use crate::api::Ferry;
use crate::device::{Graph, Launches};
use crate::driver::{Capture, CaptureMode, StreamHandle, Wait};
use crate::error::{Error, Result};
use crate::memory::Stream;

/// Each fails if the driver does otherwise.
pub(super) const RULES: [(&str, Experiment); 9] = [
    (
        "a relaxed thread's queries, allocations and frees leave a capture whole",
        relaxed_calls,
    ),
    (
        "a stream that has joined a capture leaves it when it ends",
        helper_streams,
    ),
    (
        "a graph keeps its objects until its last launch is over",
        user_objects,
    ),
    ("launches of one graph run one after another", launch_order),
    (
        "an event that a graph records stands for its latest launch",
        recorded_by_a_graph,
    ),
    (
        "a graph waits for an event's latest record before the launch",
        awaited_by_a_graph,
    ),
    (
        "the time of an event that a graph records shows a new launch",
        timed_by_a_graph,
    ),
    (
        "that time also tells apart two launches that are queued together",
        timed_between_launches,
    ),
    (
        "asking about the legacy stream leaves a capture whole",
        legacy_stream,
    ),
];

/// Captures what `work` queues on a new stream, in CUDA's default mode, as a caller would.
pub(super) fn capture_as_a_caller(
    ferry: &Ferry,
    gpu: usize,
    work: impl FnOnce(&Stream) -> Result<()>,
) -> Result<(Graph, Stream)> {
    let runtime = ferry.engine.runtime();
    let stream = ferry.stream(gpu)?;
    let handle = StreamHandle(stream.as_raw() as u64);
    let graph = Graph::capture(
        &runtime.scope(),
        runtime.device(gpu)?,
        handle,
        CaptureMode::GLOBAL,
        |_| work(&stream),
    )?;
    Ok((graph, stream))
}

fn launch(bench: &Bench, graph: &Graph, stream: StreamHandle) -> Result<()> {
    bench.call("launching a graph", |driver| {
        driver.launch_graph(graph.executable, stream)
    })
}

/// A graph of one small copy.
fn small_graph(bench: &Bench, more: impl FnOnce(Capture) -> Result<()>) -> Result<Graph> {
    Graph::record(&bench.scope, bench.device, |capture, stream| {
        bench.small_copy(stream)?;
        more(capture)
    })
}

fn relaxed_calls(ferry: &Ferry) -> Verdict {
    let work = || -> Result<()> {
        let (buffer, sent) = filled(ferry, 0, 4099)?;
        holds(ferry, &buffer, &sent)?;
        let mut batch = crate::Batch::new();
        let src = batch.source(buffer);
        let dst = batch.destination(ferry.alloc_pinned::<u8>(0, 4099)?);
        batch.copy(src, dst)?;
        ferry.replay_batch(&mut batch)?.wait()?;
        drop(batch);
        ferry.synchronize()
    };
    work()?;
    capture_as_a_caller(ferry, 0, |_| {
        work()?;
        let elsewhere = std::thread::scope(|threads| threads.spawn(work).join());
        elsewhere.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;
    Ok("it ended well, after such calls on its own thread and on another".into())
}

fn helper_streams(ferry: &Ferry) -> Verdict {
    let bench = Bench::new(ferry)?;
    let (scope, device) = (&bench.scope, bench.device);
    let helper = device.capture_queue(scope, None)?;
    let mut has_joined = false;
    Graph::record(scope, device, |capture, stream| {
        helper.wait_for(scope, &bench.fence(stream)?)?;
        let theirs = device.capture_to_join(scope, helper.stream().handle)?;
        has_joined = theirs.is_some_and(|(theirs, _)| theirs.id == capture.id);
        helper
            .fence(scope, &[])?
            .order_before(scope, device, stream)
    })?;
    if !has_joined {
        return contrary("a stream that waited for a captured event did not report that capture");
    } else if device.is_capturing(scope, helper.stream().handle)? {
        return contrary("a stream was still in a capture that had ended");
    }
    // This takes an event that the capture recorded.
    bench.wait(&bench.fence(bench.stream()?.handle())?)?;
    Ok("it did, and the capture's events could be used again".into())
}

fn user_objects(ferry: &Ferry) -> Verdict {
    let bench = Bench::new(ferry)?;
    let is_released = Arc::new(AtomicBool::new(false));
    let flag = is_released.clone();
    let graph = small_graph(&bench, |capture| {
        let release = Box::new(move || flag.store(true, Ordering::SeqCst));
        bench.call("giving a graph an object", |driver| {
            driver.release_with_graph(capture.graph, release)
        })
    })?;
    let stream = bench.stream()?;
    let gate = bench.occupy(stream.handle())?;
    launch(&bench, &graph, stream.handle())?;
    drop(graph);
    let was_released = is_released.load(Ordering::SeqCst);
    if !bench.is_pending(&gate)? {
        return inconclusive();
    } else if was_released {
        return contrary("an object was released while a launch of its graph was still queued");
    }
    bench.wait(&bench.fence(stream.handle())?)?;
    let started = Instant::now();
    while !is_released.load(Ordering::SeqCst) {
        if started.elapsed() > Duration::from_secs(2) {
            // That leaks memory, but corrupts none.
            return Err(Error::unavailable(
                "the object was kept, and the driver has not released it yet",
            ));
        }
        std::thread::sleep(Duration::from_millis(1));
        stream.queue().stream().is_idle(&bench.scope, Wait::Poll)?;
    }
    Ok("an object outlived its destroyed graph's queued launch, and was then released".into())
}

fn launch_order(ferry: &Ferry) -> Verdict {
    let bench = Bench::new(ferry)?;
    let graph = small_graph(&bench, |_| Ok(()))?;
    let (busy, idle) = (bench.stream()?, bench.stream()?);
    let gate = bench.occupy(busy.handle())?;
    launch(&bench, &graph, busy.handle())?;
    launch(&bench, &graph, idle.handle())?;
    bench.expect_order(
        &gate,
        Some(bench.fence(idle.handle())?),
        "a launch on an idle stream waited for an earlier one on a busy stream",
        "a launch on an idle stream overtook an earlier one of the same graph",
    )
}

/// A graph of some `work`, between the event nodes that a caller's graph gets.
fn ordered_graph(
    bench: &Bench,
    work: impl FnOnce(StreamHandle) -> Result<()>,
) -> Result<(Graph, Launches)> {
    let mut launches = None;
    let graph = Graph::record(&bench.scope, bench.device, |_, stream| {
        let launches = launches.insert(Launches::new(bench.device, stream));
        launches.capture_start(&bench.scope, stream)?;
        work(stream)?;
        launches.capture_end(&bench.scope, stream)?;
        // Another thread may ask while the capture is still going on.
        launches.fence(&bench.scope).map(drop)
    })?;
    Ok((graph, launches.expect("the capture has made them")))
}

fn recorded_by_a_graph(ferry: &Ferry) -> Verdict {
    let bench = Bench::new(ferry)?;
    let (graph, launches) = ordered_graph(&bench, |stream| bench.small_copy(stream))?;
    let busy = bench.stream()?;
    let gate = bench.occupy(busy.handle())?;
    launch(&bench, &graph, busy.handle())?;
    bench.expect_order(
        &gate,
        launches.fence(&bench.scope)?,
        "a wait for the event followed a launch on a busy stream",
        "a wait for the event passed while the launch was still queued",
    )
}

fn awaited_by_a_graph(ferry: &Ferry) -> Verdict {
    let bench = Bench::new(ferry)?;
    let (graph, launches) = ordered_graph(&bench, |stream| bench.small_copy(stream))?;
    let (busy, idle) = (bench.stream()?, bench.stream()?);
    let gate = bench.occupy(busy.handle())?;
    launches.order_after(&bench.scope, &gate);
    launch(&bench, &graph, idle.handle())?;
    bench.expect_order(
        &gate,
        Some(bench.fence(idle.handle())?),
        "a launch on an idle stream waited for a record on a busy one",
        "a launch overtook the work that the event was recorded behind",
    )
}

fn timed_by_a_graph(ferry: &Ferry) -> Verdict {
    let bench = Bench::new(ferry)?;
    let ((graph, launches), stream) = (
        ordered_graph(&bench, |stream| bench.small_copy(stream))?,
        bench.stream()?,
    );
    for _ in 0..2 {
        launches.start_timing(&bench.scope);
        let before = launches.has_been_launched(&bench.scope);
        launch(&bench, &graph, stream.handle())?;
        bench.wait(&bench.fence(stream.handle())?)?;
        match (before, launches.has_been_launched(&bench.scope)) {
            (Some(false), Some(true)) => {}
            (Some(true), _) => {
                return contrary("a graph seemed to have been launched, and had not been");
            }
            _ => {
                return contrary("a launch left no trace, so it would not mend half-written bytes");
            }
        }
    }
    Ok("it did, for a first launch and for a second".into())
}

fn timed_between_launches(ferry: &Ferry) -> Verdict {
    let bench = Bench::new(ferry)?;
    // With no work between the events, the two times are as close as they can be.
    let ((graph, launches), stream) = (ordered_graph(&bench, |_| Ok(()))?, bench.stream()?);
    for is_launched in [false, true] {
        bench.occupy(stream.handle())?;
        launch(&bench, &graph, stream.handle())?;
        let moment = launches.now(&bench.scope, false)?;
        if is_launched {
            launch(&bench, &graph, stream.handle())?;
        }
        bench.wait(&bench.fence(stream.handle())?)?;
        let wait = Wait::For(bench.device.timeout);
        if moment.has_a_later_launch(&bench.scope, wait)? != Some(is_launched) {
            return contrary(match is_launched {
                true => {
                    "a launch left no trace, so it could race with a group's started receive unnoticed"
                }
                false => "an earlier launch seemed to be a later one",
            });
        }
    }
    Ok("it did, with a second launch and with none".into())
}

fn legacy_stream(ferry: &Ferry) -> Verdict {
    let runtime = ferry.engine.runtime();
    let (scope, device) = (&runtime.scope(), runtime.device(0)?);
    let mut found = None;
    Graph::capture(
        scope,
        device,
        StreamHandle::PER_THREAD,
        CaptureMode::GLOBAL,
        |_| {
            found = device.capture_to_join(scope, StreamHandle::LEGACY)?;
            Ok(())
        },
    )?;
    match found {
        Some((_, StreamHandle::PER_THREAD)) => {
            Ok("it showed a capture of the per-thread stream, which then ended well".into())
        }
        _ => contrary("the legacy stream did not show a capture of the per-thread stream"),
    }
}
