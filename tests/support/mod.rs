//! A simulated machine with a `Ferry` on it, and bytes to test with.

#![allow(dead_code, reason = "each test program uses its own part of this")]

pub mod collectives;
pub mod kernels;
pub mod rank_calls;
pub mod reductions;

use std::ops::Deref;

use gpuferry::sim::raw::CaptureMode;
use gpuferry::sim::{Fault, Hints, Machine, Options, Schedule, Simulator};
use gpuferry::{Builder, DeviceBuffer, Ferry, Plan, Route, Stream, StridedMap};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// For a test that waits for a group's timeout. The group must first form within it, also on a busy machine.
pub const TIME_TO_JOIN: std::time::Duration = std::time::Duration::from_secs(8);

/// No peer access.
pub const GEFORCE: &str = "dual-socket-8x3090";
pub const NVLINK: &str = "2x3090-nvlink";
/// Peer access over PCIe on every pair.
pub const PCIE_PEERS: &str = "dual-socket-4x6000ada";

/// A preset, or the text of a description.
pub fn machine(description: &str) -> Machine {
    Machine::preset(description)
        .or_else(|_| Machine::parse(description, &Hints::default()))
        .unwrap()
}

pub fn random(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes
}

pub fn filled(ferry: &Ferry, gpu: usize, len: usize) -> (DeviceBuffer<u8>, Vec<u8>) {
    let (mut buffer, bytes) = (ferry.alloc(gpu, len).unwrap(), random(len));
    ferry.upload(&bytes, &mut buffer).unwrap();
    (buffer, bytes)
}

/// Copies random bytes, checks them if the copy says that it succeeded, and returns its route.
pub fn checked_copy(ferry: &Ferry, from: usize, to: usize, len: usize) -> gpuferry::Result<Route> {
    let (sent, mut src, mut dst) = (random(len), ferry.alloc(from, len)?, ferry.alloc(to, len)?);
    ferry.upload(&sent, &mut src)?;
    let receipt = ferry.copy(&src, &mut dst)?;
    receipt.wait()?;
    assert!(
        ferry.to_vec(&dst)? == sent,
        "a copy by {:?} succeeded with wrong bytes",
        receipt.route()
    );
    Ok(receipt.route().unwrap())
}

pub fn why_not(plan: &Plan, route: Route) -> &str {
    plan.rejected()
        .iter()
        .find(|rejection| rejection.route() == route)
        .unwrap()
        .reason()
}

/// Rings with 64 KiB slots, so that a few hundred KiB wrap them.
pub fn small() -> Builder {
    Ferry::builder().pinned_limit(MIB)
}

/// Fails its test, when dropped, if the simulator has seen any hazard.
pub struct Rig {
    ferry: Option<Ferry>,
    pub sim: Simulator,
}

impl Rig {
    /// With small rings, and work run as late as it can be.
    pub fn new(description: &str) -> Self {
        Self::faulty(description, [])
    }

    pub fn faulty(description: &str, faults: impl IntoIterator<Item = Fault>) -> Self {
        Self::with(description, Schedule::Late, small(), faults)
    }

    /// With the default settings, and times that mean something.
    pub fn timed(description: &str) -> Self {
        Self::with(description, Schedule::Timed, Ferry::builder(), [])
    }

    /// The same with checking off, for the figures of calls that a program could make without gpuferry.
    pub fn unchecked(description: &str) -> Self {
        Self::with(
            description,
            Schedule::Timed,
            Ferry::builder().verify(false),
            [],
        )
    }

    pub fn with(
        description: &str,
        schedule: Schedule,
        builder: Builder,
        faults: impl IntoIterator<Item = Fault>,
    ) -> Self {
        let sim = Simulator::with_options(
            &machine(description),
            &Options::default().schedule(schedule),
        );
        faults.into_iter().for_each(|fault| sim.inject(fault));
        Self {
            ferry: Some(builder.simulator(&sim).build().unwrap()),
            sim,
        }
    }

    /// A group takes machines with different names for different hosts.
    pub fn on_host(name: &str, description: &str, builder: Builder) -> Self {
        let options = Options::default().schedule(Schedule::Late).host_id(name);
        let sim = Simulator::with_options(&machine(description), &options);
        Self {
            ferry: Some(builder.simulator(&sim).build().unwrap()),
            sim,
        }
    }

    /// Makes every copy go through the handle that `choose` gives.
    pub fn with_handle(mut self, choose: impl FnOnce(&Ferry) -> Ferry) -> Self {
        self.ferry = Some(choose(&self));
        self
    }

    /// Moves the virtual clock on, without stopping for the library's background threads.
    pub fn let_time_pass(&self, time: std::time::Duration) {
        self.sim.driver().set_alarm(None);
        self.sim.driver().sleep(time);
    }

    /// Drops the `Ferry`, whose buffers must be gone, and checks that it left nothing behind.
    pub fn assert_nothing_leaks(mut self) {
        self.ferry = None;
        assert_holds_nothing(&self.sim);
    }
}

/// The simulator's count is `bytes`, and the few KiB on each GPU and on the host in which checksums are kept.
#[track_caller]
pub fn assert_is_with_ledgers(counted: u64, bytes: usize) {
    let more = (counted as usize).checked_sub(bytes);
    assert!(
        more.is_some_and(|more| more % (4 * KIB) == 0 && more <= 128 * KIB),
        "{counted} bytes, for {bytes}"
    );
}

/// The library's own threads may hold the last reference for a moment longer.
pub fn assert_holds_nothing(sim: &Simulator) {
    let held = || {
        let usage = sim.usage();
        (
            usage.contexts.len(),
            usage.device_bytes,
            usage.pinned_bytes,
            usage.streams,
            usage.events,
            usage.communicators,
            usage.graphs,
        )
    };
    eventually(|| held() == Default::default());
    assert_eq!(
        held(),
        Default::default(),
        "contexts, device and pinned bytes, streams, events, communicators, graphs"
    );
}

/// Gives another thread ample time to make `condition` true, and says whether it did.
pub fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    (0..20_000).any(|_| {
        condition() || {
            std::thread::sleep(std::time::Duration::from_micros(500));
            false
        }
    })
}

impl Deref for Rig {
    type Target = Ferry;

    fn deref(&self) -> &Ferry {
        self.ferry.as_ref().unwrap()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.ferry = None;
        if !std::thread::panicking() {
            assert_eq!(self.sim.hazards(), []);
        }
    }
}

/// A random view of up to four dimensions that fits buffers of these lengths, and for each of its
/// elements where it is read and where it is written.
pub fn random_view(
    random: &mut fastrand::Rng,
    src_len: usize,
    dst_len: usize,
) -> (StridedMap, Vec<(usize, usize)>) {
    let mut shape = Vec::new();
    let mut room = (src_len.min(dst_len) / 2).max(src_len.min(dst_len).min(1));
    for _ in 0..random.usize(1..=4) {
        let count = random
            .usize(..=room.min(random.clone().choice([3, 40, 3000]).unwrap()))
            .max(room.min(1));
        room /= count.max(1);
        shape.push(count);
    }
    // A dense tensor that is padded, has its dimensions swapped, and has some of them reversed.
    let mut end = |len: usize, may_repeat: bool| {
        let mut order: Vec<usize> = (0..shape.len()).rev().collect();
        if random.u8(..4) == 0 {
            random.shuffle(&mut order);
        }
        let mut spare = len / shape.iter().product::<usize>().max(1);
        let (mut strides, mut offset, mut span) = (vec![0isize; shape.len()], 0, 1);
        for (rank, index) in order.into_iter().enumerate() {
            if spare >= 2 && span > 0 && (rank > 0 || random.u8(..6) == 0) && random.bool() {
                span += random.usize(1..=span);
                spare /= 2;
            }
            strides[index] = match random.u8(..10) {
                0 => -(span as isize),
                1 if may_repeat => 0,
                _ => span as isize,
            };
            offset += shape[index].saturating_sub(1) * (-strides[index]).max(0) as usize;
            span *= shape[index];
        }
        (offset + random.usize(..=len - span), strides)
    };
    let (src, dst) = (end(src_len, true), end(dst_len, false));
    let mut elements = Vec::new();
    for mut rest in 0..shape.iter().product() {
        let (mut from, mut to) = (src.0 as isize, dst.0 as isize);
        for (index, count) in shape.iter().enumerate() {
            from += (rest % count) as isize * src.1[index];
            to += (rest % count) as isize * dst.1[index];
            rest /= count;
        }
        elements.push((from as usize, to as usize));
    }
    let map = StridedMap::new(&shape)
        .and_then(|map| map.source(src.0, &src.1)?.destination(dst.0, &dst.1));
    (map.unwrap(), elements)
}

/// A graph that a test has captured on the simulator, as a caller of CUDA would.
pub struct CallersGraph {
    sim: Simulator,
    stream: Stream,
    executable: u64,
}

/// Makes a call that would otherwise break another thread's capture.
fn relaxed<R>(sim: &Simulator, call: impl FnOnce() -> R) -> R {
    let mode = sim
        .driver()
        .exchange_capture_mode(CaptureMode::Relaxed)
        .unwrap();
    let outcome = call();
    sim.driver().exchange_capture_mode(mode).unwrap();
    outcome
}

impl CallersGraph {
    /// In CUDA's default mode, which forbids the most. The capture must end well.
    pub fn capture(sim: &Simulator, stream: &Stream, work: impl FnOnce()) -> Self {
        let (driver, handle) = (sim.driver(), stream.as_raw() as u64);
        driver.begin_capture(handle, CaptureMode::Global).unwrap();
        work();
        let graph = driver.end_capture(handle).expect("the capture was harmed");
        let executable = relaxed(sim, || driver.instantiate_graph(graph)).unwrap();
        driver.destroy_graph(graph).unwrap();
        Self {
            sim: sim.clone(),
            stream: stream.clone(),
            executable,
        }
    }

    pub fn launch(&self) {
        self.launch_on(&self.stream);
    }

    pub fn launch_on(&self, stream: &Stream) {
        let (driver, handle) = (self.sim.driver(), stream.as_raw() as u64);
        driver
            .set_current_context(driver.stream_facts(handle).unwrap().context)
            .unwrap();
        driver.launch_graph(self.executable, handle).unwrap();
    }
}

impl Drop for CallersGraph {
    fn drop(&mut self) {
        let driver = self.sim.driver();
        relaxed(&self.sim, || driver.destroy_executable(self.executable)).unwrap();
    }
}
