//! Timing a copy, and checking its bytes before the time is believed.

use std::time::Duration;

use super::baseline::{Baseline, Rig};
use super::flow::Flow;
use super::timeline::{self, TimelineSpan};
use crate::api::Ferry;
use crate::error::{Error, Result};
use crate::plan::request::Request;
use crate::plan::{Place, Plan};
use crate::runtime::Fence;

const MOST_BLOCKS: usize = 1 << 24;

/// A copy to time: random bytes, warmed up, from the call to completion, with every byte checked.
///
/// ```
/// # use gpuferry::sim::{Machine, Simulator};
/// use gpuferry::diagnostics::Trial;
///
/// # let ferry = gpuferry::Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
/// let both_ways = Trial::new(0, 1, 8 << 20).alongside(1, 0).run(&ferry)?;
/// assert!(both_ways.verified);
/// println!("{:.1} GB/s", both_ways.gbs());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Trial {
    flows: Vec<(Place, Vec<Place>)>,
    bytes: usize,
    blocks: Option<usize>,
    baseline: Option<Baseline>,
    runs: Option<usize>,
}

/// What a [`Trial`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Measurement {
    /// The plan of its first copy. A baseline has none.
    pub plan: Option<Plan>,
    /// The bytes of one copy to one destination.
    pub bytes: usize,
    /// The bytes that one run delivers, counting every copy and destination.
    pub total_bytes: usize,
    /// The median time of a run, queuing included. It is virtual on a simulated machine.
    pub time: Duration,
    /// The median time until a run was queued.
    pub queuing_time: Duration,
    /// Whether the timed runs left every byte right.
    pub verified: bool,
}

impl Measurement {
    /// All that was delivered, in 10⁹ bytes a second.
    pub fn gbs(&self) -> f64 {
        self.total_bytes as f64 / self.time.as_nanos().max(1) as f64
    }
}

impl Trial {
    /// One copy of `bytes`.
    pub fn new(src: impl Into<Place>, dst: impl Into<Place>, bytes: usize) -> Self {
        Self {
            flows: vec![(src.into(), vec![dst.into()])],
            bytes,
            blocks: None,
            baseline: None,
            runs: None,
        }
    }

    /// One broadcast of `bytes` to each of these GPUs.
    pub fn broadcast(src: impl Into<Place>, dsts: &[usize], bytes: usize) -> Self {
        Self {
            flows: vec![(src.into(), dsts.iter().copied().map(Place::Gpu).collect())],
            ..Self::new(0, 0, bytes)
        }
    }

    /// Adds another copy of the same size, which runs at the same time. One with a pageable end
    /// blocks the thread that queues it, so later ones start only when it is over.
    pub fn alongside(mut self, src: impl Into<Place>, dst: impl Into<Place>) -> Self {
        self.flows.push((src.into(), vec![dst.into()]));
        self
    }

    /// Copies the size as `count` equal, scattered blocks, rounding it down if need be.
    pub fn blocks(self, count: usize) -> Self {
        Self { blocks: Some(count), ..self }
    }

    /// Times plain driver calls in place of gpuferry.
    pub fn baseline(self, baseline: Baseline) -> Self {
        Self { baseline: Some(baseline), ..self }
    }

    /// How many runs to time. The default is nine, or on a simulated machine one.
    pub fn runs(self, runs: usize) -> Self {
        Self { runs: Some(runs.max(1)), ..self }
    }

    fn set_up(&self, ferry: &Ferry) -> Result<Vec<(Flow, Request)>> {
        let bytes = match self.blocks {
            Some(count) if count == 0 || count > self.bytes.min(MOST_BLOCKS) => {
                return Err(Error::invalid(format!(
                    "{} bytes cannot be cut into {count} blocks; ask for 1 to {} of them",
                    self.bytes,
                    self.bytes.min(MOST_BLOCKS)
                )));
            }
            Some(count) => self.bytes / count * count,
            None => self.bytes,
        };
        let mut flows = Vec::new();
        for (src, dsts) in &self.flows {
            let request = ferry.request(*src, dsts, bytes)?;
            if dsts.is_empty()
                || (self.blocks.is_some()
                    && (dsts.len() > 1 || [*src, dsts[0]].contains(&Place::Pageable)))
            {
                return Err(Error::invalid(
                    "blocks go to one destination, between GPUs or pinned memory, and a broadcast to at least one GPU",
                ));
            }
            // Fails now if the route is impossible, and takes the ring before the ends can use up
            // a small allowance of pinned memory.
            if self.baseline.is_none() && self.blocks.is_none() {
                ferry.engine.ready(&request)?;
            }
            let near = request
                .dsts
                .iter()
                .chain([&request.src])
                .find_map(|end| end.gpu())
                .expect("a request has a GPU");
            let flow = Flow::new(ferry, *src, dsts, near, bytes, self.blocks)?;
            let request = Request { scatter: flow.layout().scatter(), ..request };
            flows.push((flow, request));
        }
        let ends = flows
            .iter()
            .flat_map(|(flow, _)| flow.dsts.iter().chain([&flow.src]))
            .map(|held| held.region());
        check_host_has_room(
            ends.filter(|end| ferry.topology().is_simulated() || end.end.gpu().is_none())
                .map(|end| end.bytes)
                .sum(),
        )?;
        flows.iter_mut().try_for_each(|(flow, _)| flow.fill_source(ferry))?;
        Ok(flows)
    }

    /// Runs it, by the route and through the GPUs that `ferry` allows.
    ///
    /// # Errors
    /// Whatever making the buffers or the copy gives, and [`Error::Unavailable`] for a baseline
    /// that cannot make this copy. Wrong bytes are not an error: see [`Measurement::verified`].
    pub fn run(&self, ferry: &Ferry) -> Result<Measurement> {
        let mut flows = self.set_up(ferry)?;
        let rig = |(flow, _): &(Flow, Request)| {
            self.baseline.map(|baseline| Rig::new(ferry, baseline, flow)).transpose()
        };
        let mut rigs: Vec<Option<Rig>> = flows.iter().map(rig).collect::<Result<_>>()?;
        let driver = &ferry.engine.runtime.driver;
        let mut run_once = |flows: &mut [(Flow, Request)]| -> Result<(Duration, Duration)> {
            let (started, mut fences) = (driver.now(), Vec::with_capacity(flows.len()));
            for ((flow, _), rig) in flows.iter_mut().zip(&mut rigs) {
                match rig {
                    Some(rig) => fences.extend(rig.queue(ferry, flow)?),
                    None => fences.extend(flow.queue(ferry, None)?),
                }
            }
            let queued = driver.now();
            fences.iter().try_for_each(|fence| wait(ferry, fence))?;
            Ok((driver.now() - started, queued - started))
        };

        run_once(&mut flows)?;
        flows.iter_mut().try_for_each(|(flow, _)| flow.clear_destinations(ferry))?;
        settle(ferry, &flows)?;
        let runs = self.runs.unwrap_or(if ferry.topology().is_simulated() { 1 } else { 9 });
        let (mut times, mut queuing_times): (Vec<_>, Vec<_>) =
            (0..runs).map(|_| run_once(&mut flows)).collect::<Result<_>>()?;
        let median = |times: &mut [Duration]| *times.select_nth_unstable(runs / 2).1;

        let bytes = flows[0].0.layout().bytes();
        Ok(Measurement {
            plan: self.baseline.is_none().then(|| ferry.explain(&flows[0].1, bytes)).transpose()?,
            bytes,
            total_bytes: flows.iter().map(|(flow, _)| bytes * flow.dsts.len()).sum(),
            time: median(&mut times),
            queuing_time: median(&mut queuing_times),
            verified: flows.iter().try_fold(true, |all, (flow, _)| {
                flow.has_arrived(ferry).map(|arrived| all && arrived)
            })?,
        })
    }

    /// Runs gpuferry's copy once, warm, and says when each chunk made each hop. The events that
    /// time the chunks slow it a little.
    ///
    /// # Errors
    /// As [`Trial::run`].
    pub fn timeline(&self, ferry: &Ferry) -> Result<Vec<TimelineSpan>> {
        timeline::record(
            ferry,
            &mut self.set_up(ferry)?.into_iter().map(|(flow, _)| flow).collect::<Vec<_>>(),
        )
    }
}

/// Waits until nothing is using the buffers. It leaves other streams alone, since one may be hung.
fn settle(ferry: &Ferry, flows: &[(Flow, Request)]) -> Result<()> {
    let runtime = &ferry.engine.runtime;
    let mut allocations =
        flows.iter().flat_map(|(flow, _)| &flow.dsts).filter_map(|held| held.region().allocation);
    allocations
        .try_for_each(|allocation| allocation.settle(&runtime.binding(), true, runtime.timeout))
}

/// As [`Receipt::wait`](crate::Receipt::wait), so that a time is what a caller gets.
pub(super) fn wait(ferry: &Ferry, fence: &Fence) -> Result<()> {
    ferry.receipt(None, Some(fence.clone())).wait()
}

/// Linux hands out memory that it does not have, and kills the process when it is touched.
fn check_host_has_room(bytes: usize) -> Result<()> {
    let info = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let available = info.lines().find_map(|line| {
        line.strip_prefix("MemAvailable:")?.trim().strip_suffix(" kB")?.parse::<usize>().ok()
    });
    match available.map(|kib| kib * 1024).filter(|&available| bytes > available) {
        Some(available) => Err(Error::Unavailable {
            reason: format!(
                "this copy needs {bytes} bytes of host memory (a simulated GPU's bytes live there too), and {available} are free; ask for a smaller size"
            ),
        }),
        None => Ok(()),
    }
}
