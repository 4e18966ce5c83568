//! The simulator holds its caller to CUDA's rules for captures and 2D copies.

use gpuferry::sim::raw::{CaptureMode, Driver, Rectangle, Status};
use gpuferry::sim::{HazardKind, Simulator};

use crate::support::*;

/// GPU 0 is current, and `stream` is being captured in the default mode.
struct Capturing {
    sim: Simulator,
    driver: Driver,
    contexts: [u64; 2],
    memory: [u64; 2],
    stream: u64,
    other: u64,
    /// It was recorded before the capture.
    event: u64,
}

impl Capturing {
    fn new() -> Self {
        let sim = Simulator::new(&machine(GEFORCE));
        let driver = sim.driver().clone();
        driver.init().unwrap();
        let contexts = [0, 1].map(|gpu| driver.retain_primary(gpu).unwrap());
        let mut memory = [0; 2];
        for gpu in [1, 0] {
            driver.set_current_context(contexts[gpu]).unwrap();
            memory[gpu] = driver.allocate(4096).unwrap();
        }
        let (stream, other) = (
            driver.create_stream(true).unwrap(),
            driver.create_stream(false).unwrap(),
        );
        let event = driver.create_event(false).unwrap();
        driver.record_event(event, other).unwrap();
        driver.begin_capture(stream, CaptureMode::Global).unwrap();
        Self {
            sim,
            driver,
            contexts,
            memory,
            stream,
            other,
            event,
        }
    }

    fn fill(&self, stream: u64) -> Status {
        self.driver.fill(self.memory[0], 8, [1; 4], stream)
    }

    fn query_on_another_thread(&self, mode: CaptureMode) -> Status {
        let query = || {
            self.driver.exchange_capture_mode(mode)?;
            self.driver.peek_event(self.event).map(drop)
        };
        std::thread::scope(|threads| threads.spawn(query).join().unwrap())
    }

    fn fork(&self) -> Status {
        self.driver.record_event(self.event, self.stream)?;
        self.driver.stream_wait_event(self.other, self.event)
    }
}

#[test]
fn each_call_has_its_code_and_its_effect_on_the_capture() {
    // The call, its code, and the code with which the capture then ends.
    type Case = (fn(&Capturing) -> Status, i32, i32);
    let cases: [Case; 13] = [
        (|c| c.query_on_another_thread(CaptureMode::Global), 900, 901),
        (
            |c| c.query_on_another_thread(CaptureMode::ThreadLocal),
            0,
            0,
        ),
        (|c| c.driver.allocate(8).map(drop), 900, 901),
        (
            |c| {
                c.driver
                    .exchange_capture_mode(CaptureMode::Relaxed)
                    .and(c.driver.allocate(8))
                    .map(drop)
            },
            0,
            0,
        ),
        (
            |c| {
                c.driver
                    .exchange_capture_mode(CaptureMode::Relaxed)
                    .and(c.driver.peek_stream(c.stream))
                    .map(drop)
            },
            900,
            901,
        ),
        (
            |c| {
                c.driver
                    .exchange_capture_mode(CaptureMode::Relaxed)
                    .and(c.driver.synchronize(None))
            },
            900,
            901,
        ),
        (
            |c| {
                c.driver
                    .exchange_capture_mode(CaptureMode::Relaxed)
                    .and(c.fork())
                    .and(c.driver.peek_event(c.event))
                    .map(drop)
            },
            907,
            901,
        ),
        (
            |c| {
                c.driver.copy_peer(
                    (c.memory[1], c.contexts[1]),
                    (c.memory[0], c.contexts[0]),
                    8,
                    c.stream,
                )
            },
            900,
            901,
        ),
        (
            |c| {
                c.driver
                    .copy_batch([(c.memory[0] + 8, c.memory[0], 8)].into_iter(), c.stream)
            },
            900,
            0,
        ),
        (|c| c.driver.stream_wait_event(c.stream, c.event), 905, 901),
        (|c| c.fill(0), 906, 901),
        (|c| c.driver.capture_facts(0).map(drop), 906, 0),
        (|c| c.fork().and(c.fill(c.other)), 0, 904),
    ];
    for (index, (call, code, at_the_end)) in cases.into_iter().enumerate() {
        let capturing = Capturing::new();
        let codes = (
            call(&capturing).err(),
            capturing.driver.end_capture(capturing.stream).err(),
        );
        assert_eq!(
            (codes.0.unwrap_or(0), codes.1.unwrap_or(0)),
            (code, at_the_end),
            "case {index}"
        );
    }
}

#[test]
fn launches_are_checked_as_any_work_is() {
    let capturing = Capturing::new();
    let Capturing {
        sim,
        driver,
        memory,
        stream,
        other,
        ..
    } = &capturing;
    // SAFETY: both ends are device memory.
    unsafe { driver.copy(memory[1], memory[0], 8, *stream) }.unwrap();
    let graph = driver
        .instantiate_graph(driver.end_capture(*stream).unwrap())
        .unwrap();
    driver.launch_graph(graph, *stream).unwrap();
    driver.launch_graph(graph, *other).unwrap();
    assert_eq!(sim.hazards(), []);
    capturing
        .fill(driver.create_stream(false).unwrap())
        .unwrap();
    driver.synchronize(None).unwrap();
    driver.free(memory[1]).unwrap();
    assert!(driver.launch_graph(graph, *stream).is_err());
    let kinds: Vec<_> = sim.hazards().iter().map(|hazard| hazard.kind()).collect();
    assert_eq!(kinds, [HazardKind::Race, HazardKind::UseAfterFree]);
}

#[test]
fn a_2d_copy_keeps_to_its_pitches_and_its_mappings() {
    let Capturing {
        driver,
        memory,
        other,
        ..
    } = Capturing::new();
    for (dst, pitch, width, rows, is_taken) in [
        (memory[0] + 2048, 512, 100, 4, true),
        (memory[0] + 2048, 500, 100, 4, false),
        (memory[0] + 2048, 512, 513, 2, false),
        (memory[0] + 2048, 512, 100, 5, false),
        (memory[1], 512, 100, 4, false),
    ] {
        let rectangle = Rectangle {
            dst,
            dst_pitch: pitch,
            src: memory[0],
            src_pitch: pitch,
            width,
            rows,
        };
        // SAFETY: both ends are device memory.
        let outcome = unsafe { driver.copy_2d(rectangle, other) };
        assert_eq!(outcome.is_ok(), is_taken, "{rectangle:?}");
    }
}
