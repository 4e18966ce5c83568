//! The ways in which a simulated machine can misbehave.

mod call;
mod parse;
pub(crate) mod set;

use std::ops::{Bound, RangeBounds};
use std::time::Duration;

pub use call::Call;
pub use parse::ParseFaultError;

/// One misbehaviour: an action, a [`Target`], and optionally a filter on the calls or copies.
///
/// It also parses from the text that the command's `--fault` takes, `ACTION:TARGET[:A-B][=VALUE]`.
/// An action is a constructor's name, and a target is a [`Target`] in lower case or a [`Call`]'s C
/// name: `stall:direct`, `delay:host:3=0.5` (seconds), `fail:cuMemAlloc=2`, `poison:nccl=700`,
/// `answer:cuDeviceCanAccessPeer:0-1=1`, `missing:sysfs`, `limit:pinned=4MiB`, `limit:peers=3`,
/// `busy:kernels=0.001`. Conditions follow, in any order: `@after=2` is [`Fault::after`], `@above=4MiB`
/// is [`Fault::sizes`] over that size, and `@flows=3` is [`Fault::flows`].
///
/// ```
/// use gpuferry_sim::{Call, Fault, Target};
///
/// // Tiny peer copies from GPU 0 to GPU 1 vanish, from the third one on.
/// let lossy = Fault::drop(Target::Direct).between(0, 1).sizes(..=8).after(2);
/// // GPU 2 is out of peer slots.
/// let full = Fault::fail(Call::CtxEnablePeerAccess, 711).on(2);
/// assert_eq!("rate:direct:0-1=9.9".parse(), Ok(Fault::rate(Target::Direct, 9.9).between(0, 1)));
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    action: Action,
    target: Option<Target>,
    from: Option<usize>,
    to: Option<usize>,
    on: Option<usize>,
    sizes: (Bound<u64>, Bound<u64>),
    memory: Option<MemoryKind>,
    spared: u64,
    times: u64,
    flows: usize,
}

/// An action that strikes an operation, while at least `flows` peer copies run.
#[derive(Clone, Copy)]
pub(crate) struct Strike {
    pub action: Action,
    pub flows: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Action {
    Fail(i32),
    Poison(i32),
    Answer(u64),
    Drop,
    Truncate,
    Garble,
    Delay(Duration),
    Rate(f64),
    DuplexRate(f64),
    Hang,
    Stall,
    Missing(Part),
    PinnedLimit(u64),
    PeerLimit(usize),
}

/// What a [`Fault`] strikes: a kind of traffic, or a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// Whatever crosses a peer link, NCCL's traffic included.
    Direct,
    /// NCCL's traffic, whichever way it goes.
    Nccl,
    /// Whatever moves between a GPU and host memory, the driver's own staging included.
    Host,
    /// Copies within one GPU.
    Local,
    /// Copies made by gpuferry's kernels.
    Kernel,
    /// Copies made by the batch call.
    Batch,
    /// One entry point.
    Call(Call),
    /// Every entry point.
    AnyCall,
    /// Copies to or from host memory, while the link's other direction is busy too. Only
    /// [`Fault::rate`] applies to this and the next two.
    Duplex,
    /// Only the uploads among those.
    DuplexUpload,
    /// Only the downloads.
    DuplexDownload,
    /// Copies made by the 2D call.
    Rows,
    /// Copies made by a graph's launch.
    Graph,
    /// The start of anything that needs SMs: a kernel, even an empty one or NCCL's, or a fill. Only
    /// [`Fault::delay`] applies to this, as [`Fault::busy_kernels`].
    KernelStart,
}

impl Target {
    fn is_duplex(self) -> bool {
        matches!(
            self,
            Self::Duplex | Self::DuplexUpload | Self::DuplexDownload
        )
    }
}

impl From<Call> for Target {
    fn from(call: Call) -> Self {
        Self::Call(call)
    }
}

/// An optional part of a machine's software.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Part {
    /// The NCCL library.
    Nccl,
    /// The NVML library.
    Nvml,
    /// The PCI tree in `/sys`.
    Sysfs,
    /// `cuMemcpyBatchAsync`, as on drivers before CUDA 12.8.
    Batch,
    /// `mbind`, as under Docker's default profile. Memory then lands on the node of the thread
    /// that first touches it.
    Mbind,
    /// A GPU's use of registered memory at its host address, as under WSL 2. Memory that is
    /// registered from then on has another address on each GPU.
    HostPointers,
}

/// How device memory was allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryKind {
    /// By `cuMemAlloc`.
    Plain,
    /// From a pool that only its own GPU can reach.
    Pool,
    /// From a pool to which another GPU has been granted access.
    GrantedPool,
}

impl Fault {
    fn new(action: Action, target: Option<Target>) -> Self {
        let sizes = (Bound::Unbounded, Bound::Unbounded);
        Self {
            action,
            target,
            from: None,
            to: None,
            on: None,
            sizes,
            memory: None,
            spared: 0,
            times: u64::MAX,
            flows: 0,
        }
    }

    /// A call returns `code`. NCCL's traffic fails its communicator with `code`; other traffic
    /// has nothing to return a code from, and fails as in [`Fault::poison`].
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::fail(Call::MemAlloc, 2));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn fail(target: impl Into<Target>, code: i32) -> Self {
        Self::new(Action::Fail(code), Some(target.into()))
    }

    /// A sticky error, or a lost GPU: from that call, or from when that traffic runs, nothing
    /// finishes and every CUDA call returns `code`.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::poison(Target::Direct, 700));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn poison(target: impl Into<Target>, code: i32) -> Self {
        Self::new(Action::Poison(code), Some(target.into()))
    }

    /// A query lies. [`Call`] says which ones can.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::answer(Call::DeviceCanAccessPeer, 0));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn answer(call: Call, value: u64) -> Self {
        Self::new(Action::Answer(value), Some(call.into()))
    }

    /// A copy reports success and writes nothing. [`Call::StreamWaitEvent`] can be dropped too. Dropping
    /// [`Call::LaunchKernel`] loses only the verdict that a comparison of checksums writes to the host.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::drop(Target::Direct));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn drop(target: impl Into<Target>) -> Self {
        Self::new(Action::Drop, Some(target.into()))
    }

    /// A copy reports success and writes only its first half.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::truncate(Target::Host));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn truncate(target: Target) -> Self {
        Self::new(Action::Truncate, Some(target))
    }

    /// A copy reports success and gets one byte wrong.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::garble(Target::Nccl));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn garble(target: Target) -> Self {
        Self::new(Action::Garble, Some(target))
    }

    /// A copy starts, or a call returns, this much later in virtual time.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::delay(Target::Host, std::time::Duration::from_millis(5)));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn delay(target: impl Into<Target>, delay: Duration) -> Self {
        Self::new(Action::Delay(delay), Some(target.into()))
    }

    /// The caller's kernels fill every GPU, with blocks that last this long. No priority preempts a
    /// block, so each kernel waits that long before it starts. Copy engines are not affected.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::busy_kernels(std::time::Duration::from_millis(1)));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn busy_kernels(block: Duration) -> Self {
        Self::delay(Target::KernelStart, block)
    }

    /// A copy runs no faster than `gbs` GB/s.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::rate(Target::Direct, 9.9));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn rate(target: Target, gbs: f64) -> Self {
        let action = if target.is_duplex() {
            Action::DuplexRate(gbs)
        } else {
            Action::Rate(gbs)
        };
        Self::new(action, Some(target))
    }

    /// A copy never finishes, though the GPU's other streams go on; or a call blocks its thread.
    /// [`Simulator::repair`](crate::Simulator::repair) ends both.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::hang(Call::NcclCommInit));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn hang(target: impl Into<Target>) -> Self {
        Self::new(Action::Hang, Some(target.into()))
    }

    /// A copy never finishes, and no other work starts on the GPU that ran it.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::stall(Target::Direct));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn stall(target: Target) -> Self {
        Self::new(Action::Stall, Some(target))
    }

    /// A part is not installed.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::missing(Part::Nccl));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn missing(part: Part) -> Self {
        Self::new(Action::Missing(part), None)
    }

    /// No more than `bytes` of host memory can be pinned at a time.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::pinned_limit(4 << 20));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn pinned_limit(bytes: u64) -> Self {
        Self::new(Action::PinnedLimit(bytes), None)
    }

    /// A GPU can have no more than `peers` peers, in place of the usual eight.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::peer_limit(1));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn peer_limit(peers: usize) -> Self {
        Self::new(Action::PeerLimit(peers), None)
    }

    /// Strikes only from GPU `from` to GPU `to`, by CUDA ordinal.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::drop(Target::Direct).between(0, 1));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn between(self, from: usize, to: usize) -> Self {
        Self {
            from: Some(from),
            to: Some(to),
            ..self
        }
    }

    /// Strikes only what involves this GPU.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::garble(Target::Host).on(3));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn on(self, gpu: usize) -> Self {
        Self {
            on: Some(gpu),
            ..self
        }
    }

    /// Strikes only copies and allocations of so many bytes.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::drop(Target::Direct).sizes(..=8));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn sizes(self, bytes: impl RangeBounds<u64>) -> Self {
        Self {
            sizes: (bytes.start_bound().cloned(), bytes.end_bound().cloned()),
            ..self
        }
    }

    /// Strikes only copies from or to this kind of memory.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::drop(Target::Direct).memory(MemoryKind::GrantedPool));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn memory(self, kind: MemoryKind) -> Self {
        Self {
            memory: Some(kind),
            ..self
        }
    }

    /// Spares the first `uses` that it would strike.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::garble(Target::Direct).after(100));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn after(self, uses: u64) -> Self {
        Self {
            spared: uses,
            ..self
        }
    }

    /// Stops after striking so many times.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::fail(Call::EventRecord, 999).times(1));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn times(self, times: u64) -> Self {
        Self { times, ..self }
    }

    /// Strikes only while this many peer copies or more run at once, anywhere on the machine.
    ///
    /// A rate holds for as long as they do. Any other action strikes a copy at the first such moment
    /// of its run. [`Fault::after`] and [`Fault::times`] count uses whatever the load.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// simulator.inject(Fault::rate(Target::Direct, 1.0).flows(3));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn flows(self, flows: usize) -> Self {
        Self { flows, ..self }
    }

    /// The ordinals that this fault names.
    ///
    /// ```
    /// # use gpuferry_sim::*;
    /// # let simulator = Simulator::new(&Machine::preset("4xa100-mesh")?);
    /// assert!(Fault::drop(Target::Direct).between(0, 3).gpus().eq([0, 3]));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn gpus(&self) -> impl Iterator<Item = usize> {
        [self.from, self.to, self.on].into_iter().flatten()
    }
}
