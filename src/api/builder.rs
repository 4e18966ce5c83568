//! Settings that hold for a whole instance.

use std::sync::Arc;
use std::time::Duration;

use super::ferry::Ferry;
use crate::driver::Driver;
use crate::driver::cuda::Cuda;
use crate::engine::{Engine, Options};
use crate::error::{Error, Result};
use crate::executor::{CpuThreads, Executor};
use crate::lifetime::{RingPool, Runtime};
use crate::plan::Checking;
use crate::plan::Profile;
use crate::plan::knowledge::Knowledge;
use crate::route::{Route, Runner};
use crate::router::Router;
use crate::topology::Topology;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// Another process may be loading a model, or saving a checkpoint.
const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_secs(600);
/// Long enough to mean "for ever", and short enough to add to any clock.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// The settings of a [`Ferry`].
///
/// Two environment variables add to them, so that a program can be changed without rebuilding it:
/// `GPUFERRY_DISABLE`, a comma-separated list of routes and runners, and `GPUFERRY_VERIFY`, which is `1` or `0` for [`Builder::verify`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    timeout: Option<Duration>,
    probe_timeout: Duration,
    pinned_limit: usize,
    memory_limits: Vec<(usize, usize)>,
    verify: Option<bool>,
    disabled: Vec<Route>,
    disabled_runners: Vec<Runner>,
    grant_pool_access: bool,
    cpu_threads: usize,
    profile: Option<Profile>,
    #[cfg(feature = "sim")]
    simulator: Option<crate::sim::Simulator>,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            timeout: None,
            probe_timeout: Duration::from_secs(2),
            pinned_limit: 256 << 20,
            memory_limits: Vec::new(),
            verify: None,
            disabled: Vec::new(),
            disabled_runners: Vec::new(),
            grant_pool_access: false,
            cpu_threads: 0,
            profile: None,
            #[cfg(feature = "sim")]
            simulator: None,
        }
    }
}

impl Ferry {
    /// Opens the real GPUs with the default settings. It never falls back to a simulator.
    ///
    /// ```
    /// match gpuferry::Ferry::new() {
    ///     Ok(ferry) => println!("{} GPUs", ferry.topology().gpus().len()),
    ///     Err(error) => println!("{error}"),
    /// }
    /// ```
    ///
    /// # Errors
    /// [`Error::NoDriver`] if there is no usable driver or no visible GPU.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Opens a simulated machine with the default settings.
    ///
    /// ```
    /// use gpuferry::{Ferry, sim::{Machine, Simulator}};
    ///
    /// let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("dgx1-v100")?))?;
    /// assert_eq!(ferry.topology().gpus().len(), 8);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::new`], if the machine has been made to fail in that way.
    #[cfg(feature = "sim")]
    pub fn simulated(simulator: &crate::sim::Simulator) -> Result<Self> {
        Self::builder().simulator(simulator).build()
    }

    /// Starts from the default settings.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl Builder {
    /// The deadline of every wait that is not given its own. A copy's wait includes the kernels
    /// that it is ordered after. The default is 30 seconds, and ten minutes for another member of a group.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let machine = Simulator::new(&Machine::preset("2x3090-nvlink")?);
    /// # use gpuferry::sim::{Fault, Target};
    /// let timeout = std::time::Duration::from_secs(5);
    /// let ferry = Ferry::builder().timeout(timeout).simulator(&machine).build()?;
    /// # let (src, mut dst) = (ferry.alloc::<u8>(0, 4)?, ferry.alloc::<u8>(1, 4)?);
    /// # ferry.prepare(0, 1, 4)?;
    /// machine.inject(Fault::hang(Target::Direct));
    /// assert!(ferry.copy(&src, &mut dst)?.wait().is_err());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout.min(LONGEST_TIMEOUT));
        self
    }

    /// How long a probe's copy may take before its route is left unproven. The default is 2 seconds.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let machine = Simulator::new(&Machine::preset("2x3090-nvlink")?);
    /// # use gpuferry::{Route, sim::{Fault, Target}};
    /// machine.inject(Fault::hang(Target::Direct));
    /// let timeout = std::time::Duration::from_millis(100);
    /// let ferry = Ferry::builder().probe_timeout(timeout).simulator(&machine).build()?;
    /// assert_eq!(ferry.prepare(0, 1, 1 << 20)?.route(), Route::Staged);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn probe_timeout(mut self, timeout: Duration) -> Self {
        self.probe_timeout = timeout.min(LONGEST_TIMEOUT);
        self
    }

    /// The most host memory to pin for rings, those of graphs included, and for groups' outboxes: at least 64 KiB, and by default
    /// 256 MiB. Below 64 MiB the rings are smaller, and staged copies slower.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let machine = Simulator::new(&Machine::preset("2x3090-nvlink")?);
    /// let ferry = Ferry::builder().pinned_limit(8 << 20).simulator(&machine).build()?;
    /// ferry.prepare(0, 1, 1 << 30)?;
    /// assert!(ferry.stats().pinned_bytes <= 8 << 20);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn pinned_limit(mut self, bytes: usize) -> Self {
        self.pinned_limit = bytes;
        self
    }

    /// The most memory to hold on `gpu`, in buffers, rings, groups' outboxes and probes together.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let machine = Simulator::new(&Machine::preset("2x3090-nvlink")?);
    /// let ferry = Ferry::builder().memory_limit(1, 1 << 30).simulator(&machine).build()?;
    /// assert!(ferry.alloc::<u8>(1, 2 << 30).is_err());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn memory_limit(mut self, gpu: usize, bytes: usize) -> Self {
        self.memory_limits.push((gpu, bytes));
        self
    }

    /// By default, every byte that goes from one GPU to another is compared by checksum while the call goes on, and a
    /// difference is an error. `false` turns that off.
    ///
    /// With `true`, a call waits for its comparison. Copies with a host end, and those within a GPU, are compared too, and a
    /// copy that differs is made again by the next route. `GPUFERRY_VERIFY=0` does not undo that.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let machine = Simulator::new(&Machine::preset("2x3090-nvlink")?);
    /// # use gpuferry::{Route, sim::{Fault, Target}};
    /// let ferry = Ferry::builder().verify(true).simulator(&machine).build()?;
    /// # let (src, mut dst) = (ferry.alloc::<u8>(0, 4)?, ferry.alloc::<u8>(1, 4)?);
    /// ferry.prepare(0, 1, 4)?;
    /// machine.inject(Fault::garble(Target::Direct)); // after its probe
    /// assert_eq!(ferry.copy(&src, &mut dst)?.route(), Some(Route::Staged));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn verify(self, verify: bool) -> Self {
        Self {
            verify: Some(verify),
            ..self
        }
    }

    /// Rules a route out. Without [`Route::Direct`], no route of ours uses a peer link.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let machine = Simulator::new(&Machine::preset("2x3090-nvlink")?);
    /// # use gpuferry::Route;
    /// let ferry = Ferry::builder().disable(Route::Direct).disable(Route::Nccl).simulator(&machine).build()?;
    /// assert_eq!(ferry.plan(0, 1, 1 << 30)?.route(), Route::Staged);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn disable(mut self, route: Route) -> Self {
        self.disabled.push(route);
        self
    }

    /// Rules a runner out. Without [`Runner::Kernels`], no kernel of ours waits for another GPU, and the host runs every call.
    ///
    /// ```
    /// # use gpuferry::{Ferry, Runner, sim::{Machine, Simulator}};
    /// # let machine = Simulator::new(&Machine::preset("2x3090-nvlink")?);
    /// let ferry = Ferry::builder().disable_runner(Runner::Kernels).simulator(&machine).build()?;
    /// assert!(ferry.join_group(&ferry.ticket()?, 0, 1, 0)?.check_runner(Runner::Kernels).is_err());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn disable_runner(mut self, runner: Runner) -> Self {
        self.disabled_runners.push(runner);
        self
    }

    /// Lets gpuferry open the caller's memory pools to peer GPUs, which saves two hops on each
    /// peer copy of a cudarc slice. The grant is probed, and taken back if that fails. It is off
    /// by default, since it changes a pool that is not ours.
    pub fn grant_pool_access(mut self, grant: bool) -> Self {
        self.grant_pool_access = grant;
        self
    }

    /// Lets collectives reduce on up to so many threads of the CPU, where that is quicker than on the
    /// GPUs: for large ones, when several GPUs share an uplink. Such a call blocks until the CPU has
    /// done its part. The threads run near the memory, and sleep when they have no work. The default
    /// is none, and there are never more than the process has cores.
    pub fn cpu_threads(mut self, threads: usize) -> Self {
        self.cpu_threads = threads;
        self
    }

    /// Follows measured times in place of guesses.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let machine = Simulator::new(&Machine::preset("2x3090-nvlink")?);
    /// let settings = Ferry::builder().simulator(&machine);
    /// let profile = gpuferry::diagnostics::tune(&settings, &[0], &[], |_, _| {})?;
    /// let ferry = settings.profile(profile).build()?;
    /// assert!(ferry.plan(gpuferry::Place::Pinned, 0, 1 << 20)?.reason().contains("profile"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn profile(mut self, profile: Profile) -> Self {
        self.profile = Some(profile);
        self
    }

    pub(crate) fn without_profile(self) -> Self {
        Self {
            profile: None,
            ..self
        }
    }

    /// Runs on a simulated machine in place of the real GPUs. Deadlines are then in virtual time.
    #[cfg(feature = "sim")]
    pub fn simulator(mut self, simulator: &crate::sim::Simulator) -> Self {
        self.simulator = Some(simulator.clone());
        self
    }

    /// Opens the driver and discovers the machine, without creating any context.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let machine = Simulator::new(&Machine::preset("2x3090-nvlink")?);
    /// let ferry = Ferry::builder().simulator(&machine).build()?;
    /// assert!(ferry.stats().contexts.is_empty());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::NoDriver`], [`Error::BadProfile`], [`Error::UnknownGpu`], or [`Error::Invalid`]
    /// for a setting or an environment variable that makes no sense.
    pub fn build(&self) -> Result<Ferry> {
        if self.pinned_limit < RingPool::SMALLEST_LIMIT {
            return Err(Error::invalid(format!(
                "a pinned limit of {} bytes leaves no room for a ring; allow at least {} bytes",
                self.pinned_limit,
                RingPool::SMALLEST_LIMIT
            )));
        } else if self.timeout == Some(Duration::ZERO) || self.probe_timeout.is_zero() {
            return Err(Error::invalid(
                "with a timeout of zero nothing could finish; allow some time",
            ));
        }
        let variable = |name| {
            std::env::var_os(name)
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned()
        };
        let (mut disabled, mut disabled_runners) =
            (self.disabled.clone(), self.disabled_runners.clone());
        for name in variable("GPUFERRY_DISABLE").split(',') {
            match name.parse() {
                Ok(runner) => disabled_runners.push(runner),
                Err(_) if switch(name).ok() == Some(false) => {}
                Err(_) => disabled.push(route_to_disable(name)?),
            }
        }
        let wanted = Some(variable("GPUFERRY_VERIFY")).filter(|value| !value.trim().is_empty());
        let checking = match [self.verify, wanted.as_deref().map(switch).transpose()?] {
            [Some(true), _] | [_, Some(true)] => Checking::Everything,
            [None, None] => Checking::Crossings,
            _ => Checking::Off,
        };

        let driver = self.open().map_err(Error::no_driver)?;
        let topology = Topology::discover(&*driver)?;
        let mut memory_limits = vec![None; topology.gpus().len()];
        for &(gpu, bytes) in &self.memory_limits {
            memory_limits[topology.gpu(gpu)?.ordinal()] = Some(bytes);
        }
        let runtime = Runtime::new(
            driver.clone(),
            self.timeout.unwrap_or(DEFAULT_TIMEOUT),
            memory_limits,
        );
        let cpu_threads = self.cpu_threads.min(topology.cpu_count);
        let executor = Executor::new(
            runtime,
            self.pinned_limit,
            CpuThreads::new(cpu_threads, &topology),
            checking,
        );
        let knowledge = Knowledge {
            disabled,
            launches_block: driver.launches_block(),
            has_batch_copy: driver.has_batch_copy(),
            checking,
            may_grant_pools: self.grant_pool_access,
            slot_bytes: executor.rings.slot_bytes(),
            collective_host_rings: executor.rings.most_for_a_collective(),
            cpu_threads,
            measurements: self
                .profile
                .as_ref()
                .map(|profile| profile.apply_to(&topology))
                .transpose()?,
            ..Knowledge::default()
        };
        let router = Router::new(executor, topology, knowledge, self.probe_timeout);
        Ok(Ferry {
            options: Options::default(),
            engine: Engine::new(
                router,
                disabled_runners,
                self.timeout.unwrap_or(DEFAULT_PEER_TIMEOUT),
            ),
        })
    }

    /// The error says why CUDA cannot be used.
    fn open(&self) -> Result<Arc<dyn Driver>, String> {
        #[cfg(feature = "sim")]
        if let Some(simulator) = &self.simulator {
            return Ok(Arc::new(crate::driver::sim::Sim::open(simulator)?));
        }
        Ok(Arc::new(Cuda::open()?))
    }
}

fn route_to_disable(name: &str) -> Result<Route> {
    name.parse().map_err(|error| {
        Error::invalid(format!(
            "GPUFERRY_DISABLE: {error}; it also takes kernels and copy-engines"
        ))
    })
}

/// Read by value, so that `0` means off.
fn switch(value: &str) -> Result<bool> {
    match value.trim().to_lowercase().as_str() {
        "" | "0" | "false" | "no" | "off" | "none" => Ok(false),
        "1" | "true" | "yes" | "on" => Ok(true),
        _ => Err(Error::invalid(format!(
            "GPUFERRY_VERIFY is {value:?}; set it to 1 or 0"
        ))),
    }
}
