//! Sends fresh bytes along a path, with the very calls and kinds of memory that a copy would use.

use std::sync::Arc;
use std::time::Duration;

use super::inspect::{Clock, Staging};
use super::probe_layouts::TINY;
use super::probe_layouts::scattered_layouts;
use super::rival::loses;
use super::state::Router;
use super::verdicts::Failure;
use crate::device::MOST_HUNG_PROBES;
use crate::driver::{ContextScope, PoolHandle};
use crate::error::{Error, Result};
use crate::executor::{Executable, Job};
use crate::layout::Layout;
use crate::lifetime::Allocation;
use crate::memory::Region;
use crate::pattern::Pattern;
use crate::plan::expected_seconds;
use crate::plan::path::{MOST_SLOTS, Method, Path, ScatterMethod};
use crate::plan::request::{End, Memory, Side};
use crate::program::Program;

/// A smaller probe times the calls, and not the link.
pub(crate) const SMALLEST_TIMED: usize = 1 << 20;
/// A path is slow if it takes this many times its estimate, and this much more.
const SLOW_FACTOR: f64 = 4.0;
pub(super) const SLOW_MARGIN: Duration = Duration::from_micros(200);
/// The margin while our other copies run on its GPUs, since each hop may wait for them to yield.
pub(super) const SLOW_MARGIN_UNDER_LOAD: Duration = Duration::from_millis(6);
/// One slow run may be the host's doing, or another copy's, so the best of this many counts.
const MOST_TIMINGS: usize = 3;

/// How fast a path was that delivered the right bytes.
pub(super) enum Speed {
    /// As fast as expected, or of a kind that is not timed.
    Fine,
    /// The rate that it reached and the rate that was expected, in bytes a second.
    Slow { rate: f64, expected: f64 },
    /// It was late, but our other copies may have been in its way.
    Unknown,
}

/// One path's probe, with memory for its ends.
struct Probe<'a> {
    router: &'a Router,
    scope: &'a ContextScope<'a>,
    path: &'a Path,
    /// The source's, then each destination's. A pinned end has none, and uses the staging ring.
    ends: Vec<Option<Arc<Allocation>>>,
    /// The size of each.
    bytes: usize,
}

impl Router {
    pub(super) fn probe(&self, path: &Path) -> Result<Speed, Failure> {
        let scope = &self.runtime().scope();
        for hop in path.hops.iter().filter(|hop| hop.method == Method::Peer) {
            self.check_may_hang(scope, hop.by)
                .map_err(Failure::Shortage)?;
        }
        // Loaded now, so that a failure comes before any access is opened.
        self.load_for_probe(scope, path, TINY)?;
        let mut opened = Vec::new();
        self.open_access(scope, path, &mut opened)
            .map_err(Failure::of_setup)?;
        let outcome = Probe::new(self, scope, path).and_then(|probe| probe.run());
        if matches!(outcome, Err(Failure::Copy(Error::Corrupted { .. }))) {
            for access in &opened {
                _ = self.close_access(scope, access);
            }
        }
        outcome
    }

    /// A probe that hangs keeps one of its GPU's few hardware queues, so only so many may.
    pub(super) fn check_may_hang(&self, scope: &ContextScope, gpu: usize) -> Result<()> {
        if self.runtime().device(gpu)?.hung_probes(scope) < MOST_HUNG_PROBES {
            return Ok(());
        }
        Err(Error::unavailable(format!(
            "{MOST_HUNG_PROBES} probes of GPU {gpu}'s peer links hang already, and more would block its other work"
        )))
    }

    fn load_for_probe(
        &self,
        scope: &ContextScope,
        path: &Path,
        chunk: usize,
    ) -> Result<Executable, Failure> {
        // Starting NCCL already sends bytes between the GPUs.
        let failure = if path.uses_nccl() {
            Failure::Copy
        } else {
            Failure::of_setup
        };
        self.executor
            .load(scope, Program::of_path(path, chunk))
            .map_err(failure)
    }
}

impl<'a> Probe<'a> {
    fn new(
        router: &'a Router,
        scope: &'a ContextScope<'a>,
        path: &'a Path,
    ) -> Result<Self, Failure> {
        let mut probe = Self {
            router,
            scope,
            path,
            ends: Vec::new(),
            bytes: 0,
        };
        probe.bytes = probe.staging()?.ring.memory.bytes / 8;
        let runtime = router.runtime();
        for end in [&path.src].into_iter().chain(&path.dsts) {
            let allocation = match *end {
                End::Gpu(gpu, Memory::Pool(pool)) => Some(Allocation::pooled(
                    runtime,
                    scope,
                    gpu,
                    PoolHandle(pool),
                    probe.bytes,
                )),
                End::Gpu(gpu, _) => Some(Allocation::on_gpu(runtime, scope, gpu, probe.bytes)),
                End::Pinned(_) | End::Pageable => None,
            };
            probe.ends.push(
                allocation
                    .transpose()
                    .map_err(Failure::Shortage)?
                    .map(Arc::new),
            );
        }
        Ok(probe)
    }

    fn staging(&self) -> Result<Staging<'a>, Failure> {
        self.router
            .staging(self.scope, self.path.hops[0].by, self.router.probe_timeout)
    }

    /// Tries a tiny size and a large one, or for scattered bytes the layouts that its method tells
    /// apart. Only plain copies outside a graph are timed.
    fn run(&self) -> Result<Speed, Failure> {
        if self.path.scatter_method == ScatterMethod::Loop {
            let is_reduced = self.path.hops[0].method == Method::Reduce;
            self.send(Layout::Contiguous(if is_reduced {
                TINY * size_of::<i32>()
            } else {
                TINY
            }))?;
            let taken = self.send(Layout::Contiguous(self.bytes))?;
            return if self.path.is_captured {
                Ok(Speed::Fine)
            } else {
                self.judge_speed(taken)
            };
        }
        for selection in scattered_layouts(self.path, self.bytes).map_err(Failure::Refused)? {
            self.send(
                selection
                    .layout(1, self.bytes, self.bytes)
                    .map_err(Failure::Refused)?,
            )?;
        }
        Ok(Speed::Fine)
    }

    /// The estimate comes from the links' own generation and width, so a narrow link is not slow.
    /// Any path is slow at a fraction of that, and a peer link also when the host's links beat it.
    fn judge_speed(&self, mut taken: Duration) -> Result<Speed, Failure> {
        let Router {
            topology,
            knowledge,
            ..
        } = self.router;
        // Every path over a host link is timed itself, with its memory on the right node.
        if self.bytes < SMALLEST_TIMED || *self.path == Path::host_link(self.path.hops[0].by) {
            return Ok(Speed::Fine);
        }
        let expected = expected_seconds(topology, &knowledge.read(), self.path, self.bytes);
        let is_slow = |taken: Duration, margin: Duration| {
            taken.saturating_sub(margin).as_secs_f64() > SLOW_FACTOR * expected
        };
        let mut is_under_load = false;
        for _ in 1..MOST_TIMINGS {
            if is_slow(taken, SLOW_MARGIN) {
                is_under_load |= self.has_other_copies();
                taken = taken.min(self.send_timed(Layout::Contiguous(self.bytes), Clock::Gpu)?);
            }
        }
        if !is_slow(taken, SLOW_MARGIN) {
            if !loses(taken, Duration::from_secs_f64(expected)) {
                return Ok(Speed::Fine);
            }
            is_under_load |= self.has_other_copies();
            match self.time_if_host_wins()? {
                Some(best) if loses(best, Duration::from_secs_f64(expected)) => taken = best,
                _ => return Ok(Speed::Fine),
            }
        }
        if is_under_load && !is_slow(taken, SLOW_MARGIN_UNDER_LOAD) {
            return Ok(Speed::Unknown);
        }
        let bytes = self.bytes as f64;
        Ok(Speed::Slow {
            rate: bytes / taken.as_secs_f64(),
            expected: bytes / expected,
        })
    }

    /// [`Router::time_if_host_wins`] for the probe of a peer link. Every path over the link then
    /// shares its verdict.
    fn time_if_host_wins(&self) -> Result<Option<Duration>, Failure> {
        let is_a_link = |(from, to)| *self.path == Path::peer_link(from, to);
        let [Some(src), Some(dst)] = &self.ends[..] else {
            return Ok(None);
        };
        if !self.path.pair(&self.path.hops[0]).is_some_and(is_a_link) {
            return Ok(None);
        }
        let (src, dst) = (Region::of(src), Region::of(dst));
        let executable = (self.router).load_for_probe(self.scope, self.path, self.bytes)?;
        let job = Job::whole(&src, &dst, self.router.probe_timeout);
        let time_link = || (self.router).run_alone(self.scope, (&executable, &job), Clock::Gpu);
        (self.router).time_if_host_wins(self.scope, [&src, &dst], time_link)
    }

    fn has_other_copies(&self) -> bool {
        let mut devices = self.router.runtime().devices();
        devices.any(|device| {
            self.path.gpus().any(|gpu| gpu == device.gpu) && device.has_copies(self.scope)
        })
    }

    fn send(&self, layout: Layout) -> Result<Duration, Failure> {
        self.send_timed(layout, Clock::Host("a probe"))
    }

    /// Copies fresh bytes over wrong ones, checks them, and says how long the copy took.
    fn send_timed(&self, layout: Layout, clock: Clock) -> Result<Duration, Failure> {
        let bytes = layout
            .extent(Side::Source)
            .end
            .max(layout.extent(Side::Destination).end);
        let sent = Pattern::fresh().to_vec(0, bytes);
        // What lies between the spans must stay as it is.
        let mut expected: Vec<u8> = sent.iter().map(|byte| !byte).collect();
        let mut wrong = expected.clone();
        for span in layout.spans(0..layout.bytes()) {
            let moved = &sent[span.src..][..span.bytes];
            expected[span.dst..][..span.bytes].copy_from_slice(moved);
            for (wrong, right) in wrong[span.dst..].iter_mut().zip(moved) {
                *wrong = !right;
            }
        }

        // A pinned end is the second half of the staging ring, and keeps it. Any other path may
        // need that very ring, so it is borrowed only for each use.
        let kept = if self.ends.iter().any(Option::is_none) {
            Some(self.staging()?)
        } else {
            None
        };
        let with_staging = |work: &dyn Fn(&Staging) -> Result<(), Failure>| match &kept {
            Some(staging) => work(staging),
            None => work(&self.staging()?),
        };
        let mut regions = Vec::new();
        for end in &self.ends {
            let (memory, start) = match (end, &kept) {
                (Some(allocation), _) => (allocation, 0),
                (None, Some(staging)) => (&staging.ring.memory, staging.ring.memory.bytes / 2),
                (None, None) => unreachable!("a pinned end keeps the ring"),
            };
            regions.push(Region::of(memory).part(start..start + bytes));
        }
        let (src, dsts) = (&regions[0], &regions[1..]);

        with_staging(&|staging| {
            staging.write(src, &sent)?;
            // The wrong bytes go last, so that the ring is not left holding the right ones.
            dsts.iter().try_for_each(|dst| staging.write(dst, &wrong))
        })?;
        // More chunks than slots, so that a pipeline's slots are used again.
        let total = layout.bytes();
        let is_pipeline = self.path.hops.len() > 1 && total > TINY;
        let chunk = if is_pipeline {
            (total / (MOST_SLOTS + 2)).max(layout.unit())
        } else {
            total
        };
        let executable = self.router.load_for_probe(self.scope, self.path, chunk)?;
        let job = Job::new(src, dsts, layout, self.router.probe_timeout);
        let mut taken = Duration::ZERO;
        if self.path.is_captured {
            self.router.replay_alone(self.scope, &executable, &job)?;
        } else {
            taken = (self.router).run_alone(self.scope, (&executable, &job), clock)?;
        }
        with_staging(&|staging| {
            dsts.iter()
                .try_for_each(|dst| staging.compare(src.end, dst, &expected, 0))
        })?;
        Ok(taken)
    }
}
