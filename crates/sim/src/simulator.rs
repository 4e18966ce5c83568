//! The handle that a test holds.

use std::time::Duration;

use crate::driver::Driver;
use crate::{Fault, Hazard, Machine, Schedule};

/// A running simulated machine. Clones are handles to the same one.
#[derive(Clone, Debug)]
pub struct Simulator {
    driver: Driver,
}

/// How a [`Simulator`] starts.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(crate) schedule: Schedule,
    pub(crate) visible_devices: Option<String>,
    pub(crate) pci_bus_order: bool,
}

impl Options {
    /// When queued work runs.
    #[must_use]
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Hides and renumbers GPUs as this value of `CUDA_VISIBLE_DEVICES` would.
    #[must_use]
    pub fn visible_devices(self, mask: &str) -> Self {
        Self { visible_devices: Some(mask.into()), ..self }
    }

    /// Numbers GPUs as `CUDA_DEVICE_ORDER=PCI_BUS_ID` would.
    #[must_use]
    pub fn pci_bus_order(self) -> Self {
        Self { pci_bus_order: true, ..self }
    }

    /// Obeys this process's `CUDA_VISIBLE_DEVICES` and `CUDA_DEVICE_ORDER`.
    #[must_use]
    pub fn obey_environment(self) -> Self {
        let variable =
            |name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned());
        Self {
            visible_devices: variable("CUDA_VISIBLE_DEVICES"),
            pci_bus_order: variable("CUDA_DEVICE_ORDER").is_some_and(|order| order == "PCI_BUS_ID"),
            ..self
        }
    }
}

/// What a program holds of a simulated machine, and what it has done there.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The ordinals of the GPUs that have a context.
    pub contexts: Vec<usize>,
    /// The ordered pairs with peer access enabled.
    pub peers: Vec<(usize, usize)>,
    /// Device memory allocated now.
    pub device_bytes: u64,
    /// Host memory pinned now.
    pub pinned_bytes: u64,
    /// Streams alive now.
    pub streams: usize,
    /// Events alive now.
    pub events: usize,
    /// NCCL communicators alive now, counting each rank.
    pub communicators: usize,
    /// Calls made to CUDA, NCCL and NVML.
    pub calls: u64,
    /// Bytes queued to cross an NVLink.
    pub nvlink_bytes: u64,
    /// For each ordinal, the bytes queued to leave that GPU.
    pub sent_bytes: Vec<u64>,
    /// How often a fault has struck.
    pub faults_fired: u64,
}

impl Simulator {
    /// Starts `machine` with every GPU visible, running work as early as it can.
    pub fn new(machine: &Machine) -> Self {
        Self::with_options(machine, &Options::default())
    }

    /// Starts `machine` as `options` say.
    pub fn with_options(machine: &Machine, options: &Options) -> Self {
        Self { driver: Driver::new(machine.wiring(), options) }
    }

    /// Adds a fault. It strikes calls made, and work queued, from now on.
    pub fn inject(&self, fault: Fault) {
        self.driver.lock().faults.add(fault);
    }

    /// Removes every fault, and lets hung copies and calls go on. A sticky error stays.
    pub fn repair(&self) {
        self.driver.repair();
    }

    /// Turns the moving of bytes off or on, for timing very large copies quickly. While it is
    /// off, queued work takes its time and is checked, but writes nothing, so probes would fail:
    /// prepare the routes first.
    pub fn set_moves_bytes(&self, moves: bool) {
        self.driver.lock().moves_bytes = moves;
    }

    /// The virtual time since the machine started.
    pub fn now(&self) -> Duration {
        self.driver.now()
    }

    /// The mistakes found so far, up to the first thousand. A correct program has none.
    pub fn hazards(&self) -> Vec<Hazard> {
        self.driver.lock().hazards.clone()
    }

    /// What is held now, and totals so far.
    pub fn usage(&self) -> Usage {
        self.driver.lock().usage()
    }

    #[doc(hidden)]
    pub fn driver(&self) -> &Driver {
        &self.driver
    }
}
