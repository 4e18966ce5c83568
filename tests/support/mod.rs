//! A simulated machine with a `Ferry` on it, and bytes to test with.

#![allow(dead_code, reason = "each test program uses its own part of this")]

use std::ops::Deref;

use gpuferry::sim::{Fault, Hints, Machine, Options, Schedule, Simulator};
use gpuferry::{Builder, DeviceBuffer, Ferry, Plan, Route};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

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
        )
    };
    eventually(|| held() == Default::default());
    assert_eq!(
        held(),
        Default::default(),
        "contexts, device and pinned bytes, streams, events, communicators"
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
