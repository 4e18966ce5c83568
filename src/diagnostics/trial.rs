//! Timing a copy, and checking its bytes before the time is believed.

use std::time::Duration;

use super::baseline::{Baseline, BaselineRunner};
use super::load::Load;
use super::timeline::{self, TimelineSpan};
use super::trial_copy::TrialCopy;
use super::trial_shape::{Shape, part_bytes};
use crate::api::Ferry;
use crate::error::{Error, Result};
use crate::layout::scatter_of_list;
use crate::plan::Plan;
use crate::plan::request::Request;
use crate::route::Place;

const MOST_BUFFERS: usize = 1 << 14;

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
    copies: Vec<(Place, Vec<Place>)>,
    bytes: usize,
    blocks: Option<usize>,
    rows: Option<usize>,
    buffers: Option<usize>,
    replays: bool,
    baseline: Option<Baseline>,
    runs: Option<usize>,
    behind: Option<usize>,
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
    /// With [`Trial::behind`], the median time of the transfer that it ran behind.
    pub behind_time: Option<Duration>,
    /// On a simulated machine, the calls that the last run made to the driver to queue its copies.
    pub driver_calls: Option<u64>,
    /// With [`Trial::replay`], whether each replay was the launch of a graph.
    pub is_graph: Option<bool>,
}

impl Measurement {
    /// All that was delivered, in 10⁹ bytes a second.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # use gpuferry::diagnostics::Trial;
    /// assert!(Trial::new(0, 1, 8 << 20).run(&ferry)?.gbs() > 40.0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn gbs(&self) -> f64 {
        self.total_bytes as f64 / self.time.as_nanos().max(1) as f64
    }
}

impl Trial {
    /// One copy of `bytes`.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # use gpuferry::diagnostics::Trial;
    /// assert!(Trial::new(gpuferry::Place::Pinned, 0, 1 << 20).run(&ferry)?.verified);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn new(src: impl Into<Place>, dst: impl Into<Place>, bytes: usize) -> Self {
        Self {
            copies: vec![(src.into(), vec![dst.into()])],
            bytes,
            blocks: None,
            rows: None,
            buffers: None,
            replays: false,
            baseline: None,
            runs: None,
            behind: None,
        }
    }

    /// One broadcast of `bytes` to each of these GPUs.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("4xa100-mesh")?))?;
    /// # use gpuferry::diagnostics::Trial;
    /// assert_eq!(Trial::broadcast(0, &[1, 2], 4096).run(&ferry)?.total_bytes, 8192);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn broadcast(src: impl Into<Place>, dsts: &[usize], bytes: usize) -> Self {
        Self {
            copies: vec![(src.into(), dsts.iter().copied().map(Place::Gpu).collect())],
            ..Self::new(0, 0, bytes)
        }
    }

    /// Adds another copy of the same size, which runs at the same time. One with a pageable end
    /// blocks the thread that queues it, so later ones start only when it is over.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # use gpuferry::diagnostics::Trial;
    /// assert_eq!(Trial::new(0, 1, 4096).alongside(1, 0).run(&ferry)?.total_bytes, 8192);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn alongside(mut self, src: impl Into<Place>, dst: impl Into<Place>) -> Self {
        self.copies.push((src.into(), vec![dst.into()]));
        self
    }

    /// Copies the size as `count` equal, scattered blocks, rounding it down if need be.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # use gpuferry::diagnostics::Trial;
    /// assert_eq!(Trial::new(0, 1, 4099).blocks(16).run(&ferry)?.bytes, 4096);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn blocks(self, count: usize) -> Self {
        Self {
            blocks: Some(count),
            ..self
        }
    }

    /// Copies the size as `count` equal rows, rounding it down if need be, from a source whose pitch
    /// is twice the row into a dense destination.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # use gpuferry::diagnostics::Trial;
    /// assert_eq!(Trial::new(0, 1, 4099).rows(16).run(&ferry)?.bytes, 4096);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn rows(self, count: usize) -> Self {
        Self {
            rows: Some(count),
            ..self
        }
    }

    /// Splits the size over `count` pairs of buffers, up to 16,384, and moves them as one batch. With
    /// [`Trial::blocks`] or [`Trial::rows`], each pair has that many.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # use gpuferry::diagnostics::Trial;
    /// assert!(Trial::new(0, 1, 1 << 20).buffers(16).run(&ferry)?.verified);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn buffers(self, count: usize) -> Self {
        Self {
            buffers: Some(count),
            ..self
        }
    }

    /// Records the copy once, and times its replays, of which it makes at least three. The source
    /// changes before each, and each is checked.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # use gpuferry::diagnostics::Trial;
    /// assert_eq!(Trial::new(0, 1, 4096).replay().run(&ferry)?.is_graph, Some(true));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn replay(self) -> Self {
        Self {
            replays: true,
            ..self
        }
    }

    /// Times each run while a transfer of `bytes` between the same ends, on other buffers, is in
    /// flight. That transfer's bytes are not checked.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # use gpuferry::diagnostics::Trial;
    /// let measured = Trial::new(0, 1, 64 << 10).behind(1 << 30).run(&ferry)?;
    /// assert!(measured.time < std::time::Duration::from_millis(1));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn behind(self, bytes: usize) -> Self {
        Self {
            behind: Some(bytes),
            ..self
        }
    }

    /// Times plain driver calls in place of gpuferry.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # use gpuferry::diagnostics::Trial;
    /// let raw = Trial::new(0, 1, 4096).baseline(gpuferry::diagnostics::Baseline::Raw);
    /// assert!(raw.run(&ferry)?.plan.is_none());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn baseline(self, baseline: Baseline) -> Self {
        Self {
            baseline: Some(baseline),
            ..self
        }
    }

    /// How many runs to time. The default is nine, or on a simulated machine one.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # use gpuferry::diagnostics::Trial;
    /// println!("{:?}", Trial::new(0, 1, 4096).runs(21).run(&ferry)?.time);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn runs(self, runs: usize) -> Self {
        Self {
            runs: Some(runs.max(1)),
            ..self
        }
    }

    /// The shape of each pair of buffers.
    fn shape(&self) -> Result<Shape> {
        let bytes = match self.buffers {
            Some(count) => part_bytes(self.bytes, count, MOST_BUFFERS, "buffers")?,
            None => self.bytes,
        };
        match (self.blocks, self.rows) {
            (None, None) => Ok(Shape::contiguous(bytes)),
            (Some(count), None) => Shape::blocks(bytes, count),
            (None, Some(count)) => Shape::rows(bytes, count),
            (Some(_), Some(_)) => Err(Error::invalid(
                "a copy has either blocks or rows; ask for one of the two",
            )),
        }
    }

    fn pairs(&self) -> usize {
        self.buffers.unwrap_or(1)
    }

    /// What one of its copies asks for, and the bytes that it delivers to each destination.
    fn request(
        &self,
        ferry: &Ferry,
        (src, dsts): &(Place, Vec<Place>),
        shape: &Shape,
    ) -> Result<(Request, usize)> {
        let is_plain = self.blocks.or(self.rows).or(self.buffers).is_none() && !self.replays;
        if dsts.is_empty() || (dsts.len() > 1 && !is_plain) {
            return Err(Error::invalid(
                "a broadcast goes to at least one GPU, and blocks, rows, buffers and replays to just one destination",
            ));
        }
        let layout = shape.layout();
        let bytes = layout.bytes() * self.pairs();
        // As a broadcast sorts them.
        let mut sorted = dsts.clone();
        sorted.sort_by_key(|dst| dst.gpu());
        let mut request = ferry.request(*src, &sorted, bytes)?;
        request.scatter = match self.pairs() {
            1 => layout.scatter(),
            pairs => Some(scatter_of_list(std::iter::repeat_n(layout, pairs))),
        };
        let captured = Request {
            is_captured: true,
            ..request.clone()
        };
        let is_pageable = [*src, dsts[0]].contains(&Place::Pageable);
        if self.replays && !is_pageable && ferry.engine.routes.plan(&captured, bytes).is_ok() {
            request = captured;
        }
        Ok((request, bytes))
    }

    fn make_ready(&self, ferry: &Ferry, ends: &(Place, Vec<Place>), shape: &Shape) -> Result<Plan> {
        let (request, bytes) = self.request(ferry, ends, shape)?;
        match ferry.make_ready(&request, bytes) {
            // Graphs have failed their probe, so it will be queued as usual.
            Err(Error::NoRoute { .. }) if request.is_captured => ferry.make_ready(
                &Request {
                    is_captured: false,
                    ..request
                },
                bytes,
            ),
            outcome => outcome,
        }
    }

    fn set_up<'a>(&self, ferry: &Ferry, shape: &'a Shape) -> Result<Vec<TrialCopy<'a>>> {
        let mut copies = Vec::new();
        let mut host_bytes: usize = 0;
        for ends @ (src, dsts) in &self.copies {
            let (request, _) = self.request(ferry, ends, shape)?;
            // Fails now if the route is impossible, and takes the ring before the ends can use up
            // a small allowance of pinned memory.
            if self.baseline.is_none() {
                self.make_ready(ferry, ends, shape)?;
            }
            let near = request.end_gpus().next().expect("a request has a GPU");

            let is_pageable = [*src, dsts[0]].contains(&Place::Pageable);
            copies.push(
                if self.buffers.is_some()
                    || self.replays
                    || (is_pageable && self.blocks.or(self.rows).is_some())
                {
                    TrialCopy::batched(
                        ferry,
                        (*src, dsts[0]),
                        near,
                        shape,
                        self.pairs(),
                        self.replays,
                    )?
                } else {
                    TrialCopy::alone(ferry, *src, dsts, near, shape)?
                },
            );
            for (place, bytes) in dsts
                .iter()
                .map(|dst| (dst, shape.dst_bytes))
                .chain([(src, shape.src_bytes)])
            {
                if ferry.topology().is_simulated() || place.gpu().is_none() {
                    host_bytes = host_bytes.saturating_add(bytes * self.pairs());
                }
            }
        }
        // The transfer's bytes are all zero, which a simulated GPU keeps in no room.
        if [self.copies[0].0, self.copies[0].1[0]]
            .iter()
            .any(|end| end.gpu().is_none())
        {
            host_bytes = host_bytes.saturating_add(self.behind.unwrap_or(0));
        }
        check_host_has_room(host_bytes)?;
        for copy in &mut copies {
            copy.fill_sources(ferry)?;
        }
        Ok(copies)
    }

    /// [`Ferry::plan`] for its first copy. It touches no GPU.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # use gpuferry::diagnostics::Trial;
    /// assert!(Trial::new(0, 1, 1 << 20).rows(4096).plan(&ferry)?.reason().contains("kernel"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Ferry::plan`], and [`Error::Invalid`] if the size cannot be cut as was asked.
    pub fn plan(&self, ferry: &Ferry) -> Result<Plan> {
        let (request, bytes) = self.request(ferry, &self.copies[0], &self.shape()?)?;
        ferry.explain(&request, bytes)
    }

    /// [`Ferry::prepare`] for its first copy.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # use gpuferry::diagnostics::Trial;
    /// assert_eq!(Trial::new(0, 1, 4096).prepare(&ferry)?.route(), gpuferry::Route::Direct);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Trial::plan`] and [`Ferry::prepare`].
    pub fn prepare(&self, ferry: &Ferry) -> Result<Plan> {
        self.make_ready(ferry, &self.copies[0], &self.shape()?)
    }

    /// Runs it, by the route and through the GPUs that `ferry` allows.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # use gpuferry::diagnostics::Trial;
    /// let measured = Trial::new(0, 1, 1 << 20).run(&ferry)?;
    /// assert!(measured.verified && measured.queuing_time < measured.time);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// Whatever making the buffers or the copy gives, and [`Error::Unavailable`] for a baseline
    /// that cannot make this copy. Wrong bytes are not an error: see [`Measurement::verified`].
    pub fn run(&self, ferry: &Ferry) -> Result<Measurement> {
        let shape = self.shape()?;
        let mut copies = self.set_up(ferry, &shape)?;
        let mut runners = Vec::new();
        for copy in &copies {
            runners.push(
                self.baseline
                    .map(|baseline| BaselineRunner::new(ferry, baseline, copy))
                    .transpose()?,
            );
        }
        let (src, dsts) = &self.copies[0];
        let mut load = self
            .behind
            .map(|bytes| Load::new(ferry, *src, dsts, bytes))
            .transpose()?;

        let mut is_graph = None;
        for copy in copies.iter_mut().rev() {
            is_graph = copy.record(ferry)?;
        }
        run_once(ferry, &mut copies, &mut runners)?;
        for copy in &mut copies {
            copy.clear_destinations(ferry)?;
        }
        let usual = if ferry.topology().is_simulated() {
            1
        } else {
            9
        };
        let count = self
            .runs
            .unwrap_or(usual)
            .max(if self.replays { 3 } else { 1 });
        let mut runs = Vec::new();
        let mut load_times = Vec::new();
        let mut verified = true;
        for run in 1..=count {
            for copy in copies.iter_mut().filter(|_| self.replays) {
                copy.fill_sources(ferry)?;
            }
            let mut timed_run =
                || run_once(ferry, &mut copies, &mut runners).map(|run| runs.push(run));
            match &mut load {
                Some(load) => load_times.push(load.run_with(ferry, timed_run)?),
                None => timed_run()?,
            }
            for copy in copies.iter().filter(|_| self.replays || run == count) {
                verified &= copy.has_arrived(ferry)?;
            }
        }

        let bytes = shape.layout().bytes() * self.pairs();
        Ok(Measurement {
            plan: self
                .baseline
                .is_none()
                .then(|| self.plan(ferry))
                .transpose()?,
            bytes,
            total_bytes: self.copies.iter().map(|(_, dsts)| bytes * dsts.len()).sum(),
            is_graph,
            time: median(runs.iter().map(|run| run.time)),
            queuing_time: median(runs.iter().map(|run| run.queuing_time)),
            verified,
            behind_time: load.map(|_| median(load_times.into_iter())),
            driver_calls: runs.last().and_then(|run| run.driver_calls),
        })
    }

    /// Runs gpuferry's copy once, warm, and says when each chunk made each hop. The events that
    /// time the chunks slow it a little.
    ///
    /// ```
    /// # use gpuferry::{Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// # use gpuferry::diagnostics::Trial;
    /// for span in Trial::new(0, 1, 1 << 20).timeline(&ferry)? {
    ///     println!("{}: chunk {} took {:?}", span.hop, span.chunk, span.duration);
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Trial::run`].
    pub fn timeline(&self, ferry: &Ferry) -> Result<Vec<TimelineSpan>> {
        let shape = self.shape()?;
        let mut copies = self.set_up(ferry, &shape)?;
        timeline::record(ferry, copies.len(), |traced, index| {
            copies[index].queue(traced)
        })
    }
}

struct Run {
    time: Duration,
    queuing_time: Duration,
    driver_calls: Option<u64>,
}

/// Queues every copy, and then waits for them all as a caller would.
fn run_once(
    ferry: &Ferry,
    copies: &mut [TrialCopy],
    runners: &mut [Option<BaselineRunner>],
) -> Result<Run> {
    let driver = &ferry.engine.runtime().driver;
    let mut receipts = Vec::with_capacity(copies.len());
    let calls_before = driver.calls_so_far();
    let started = driver.now();
    for (copy, runner) in copies.iter_mut().zip(runners) {
        match runner {
            Some(runner) => receipts.extend(runner.queue(ferry, copy)?),
            None => receipts.extend(copy.queue(ferry)?),
        }
    }
    let queuing_time = driver.now() - started;
    let driver_calls = driver
        .calls_so_far()
        .zip(calls_before)
        .map(|(after, before)| after - before);
    for receipt in &receipts {
        receipt.wait()?;
    }
    Ok(Run {
        time: driver.now() - started,
        queuing_time,
        driver_calls,
    })
}

pub(super) fn median(times: impl Iterator<Item = Duration>) -> Duration {
    let mut times: Vec<Duration> = times.collect();
    times.sort_unstable();
    times[times.len() / 2]
}

/// Linux hands out memory that it does not have, and kills the process when it is touched.
pub(super) fn check_host_has_room(bytes: usize) -> Result<()> {
    let info = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let available = info.lines().find_map(|line| {
        line.strip_prefix("MemAvailable:")?
            .trim()
            .strip_suffix(" kB")?
            .parse::<usize>()
            .ok()
    });
    match available
        .map(|kib| kib * 1024)
        .filter(|&available| bytes > available)
    {
        Some(available) => Err(Error::Unavailable {
            reason: format!(
                "this copy needs {bytes} bytes of host memory (a simulated GPU's bytes live there too), and {available} are free; ask for a smaller size"
            ),
        }),
        None => Ok(()),
    }
}
