//! Timing a collective, and checking its result before the time is believed.

mod arrays;
mod in_group;
mod measurement;
mod settings;

use std::sync::Arc;
use std::time::Duration;

use super::host_memory::check_host_has_room;
use super::laps::{Lap, median_laps, usual_rounds};
use super::timeline::{self, TimelineSpan};
use crate::api::{Batch, BufferKey, Collective, Ferry};
use crate::error::{Error, Result};
use crate::memory::DeviceBuffer;
use crate::plan::collective::least_seconds;
use crate::plan::request::{End, Request};
use crate::plan::shape::{Kind, Shape};
use crate::plan::{Checking, Plan};
use crate::reduce::Reducible;
use arrays::{Arrays, add_to_digest};
pub use measurement::{CollectiveMeasurement, RankMeasurement};
pub use settings::CollectiveTrial;

/// The collective in one process.
struct CollectiveBatch {
    batch: Batch<'static>,
    inputs: Vec<BufferKey<u8, DeviceBuffer<u8>>>,
    outputs: Vec<BufferKey<u8, DeviceBuffer<u8>>>,
    /// `None` if there is nothing to do.
    plan: Option<Plan>,
}

impl CollectiveTrial {
    /// `bytes` is the whole array on one GPU, as nccl-tests counts it: the output of an all-gather,
    /// and otherwise the input. See [`CollectiveTrial`] for an example.
    pub fn new<T: Reducible>(collective: &Collective<T>, gpus: &[usize], bytes: usize) -> Self {
        Self {
            collective: collective.of_bytes(),
            number: T::REDUCED_AS,
            gpus: gpus.to_vec(),
            bytes,
            is_in_place: false,
            replays: false,
            iterations: 1,
        }
    }

    /// Gives each member one buffer.
    pub fn in_place(self) -> Self {
        Self {
            is_in_place: true,
            ..self
        }
    }

    /// Records it as a graph, and times a replay with new inputs.
    pub fn replay(self) -> Self {
        Self {
            replays: true,
            ..self
        }
    }

    /// Times `count` calls back to back, which a replay has in one graph, and gives the figures of one.
    /// In place, each call overwrites the next one's input, so the result that is checked is a single call's.
    pub fn iterations(self, count: usize) -> Self {
        Self {
            iterations: count.max(1),
            ..self
        }
    }

    /// Replaces the results of iterations in place, which cannot be checked, with a single call's.
    fn check_a_single_call(
        &self,
        timed: &mut [RankMeasurement],
        measure: impl FnOnce(&Self) -> Result<Vec<RankMeasurement>>,
    ) -> Result<()> {
        if self.is_in_place && self.iterations > 1 {
            for (timed, checked) in timed.iter_mut().zip(measure(&self.clone().iterations(1))?) {
                (timed.wrong_elements, timed.digest) = (checked.wrong_elements, checked.digest);
            }
        }
        Ok(())
    }

    fn kind(&self) -> Result<Kind> {
        if self.gpus.is_empty() {
            return Err(Error::invalid(
                "a trial has from 1 to 16 members, and was given none; name a GPU",
            ));
        }
        let width = self.number.bytes();
        if !self.bytes.is_multiple_of(width) {
            return Err(Error::invalid(format!(
                "{} bytes are not whole elements; give a multiple of {width}",
                self.bytes
            )));
        }
        let of_a_broadcast = self.root().map(|_| Kind::Gather);
        of_a_broadcast.or(self.collective.symmetric_kind()).ok_or_else(|| {
            Error::invalid("a trial is of an all-gather, an all-to-all without counts, a reduce-scatter, an all-reduce or a broadcast")
        })
    }

    /// The member that a broadcast is from.
    fn root(&self) -> Option<usize> {
        self.collective.is_broadcast().then_some(0)
    }

    /// Picks the collective's inputs and outputs from one of each for every member. In place, a
    /// broadcast's root has its result already.
    fn operands<'a, T>(&self, inputs: &'a [T], outputs: &'a [T]) -> (&'a [T], &'a [T]) {
        match inputs.get(..1).filter(|_| self.root().is_some()) {
            Some(of_root) => (of_root, &outputs[usize::from(self.is_in_place)..]),
            None => (inputs, outputs),
        }
    }

    fn is_alone_in_place(&self) -> bool {
        self.is_in_place && self.gpus.len() == 1
    }

    fn request(&self, ferry: &Ferry, is_captured: bool) -> Result<Request> {
        let ends: Vec<End> = self.gpus.iter().copied().map(End::plain).collect();
        let (inputs, outputs) = self.operands(&ends, &ends);
        let shape = Shape {
            kind: self.kind()?,
            inputs: inputs.to_vec(),
            outputs: outputs.to_vec(),
            is_in_place: self.is_in_place && self.root().is_none(),
        };
        Ok(Request {
            is_captured,
            ..ferry
                .options
                .request_of_collective(&Arc::new(shape), self.bytes)
        })
    }

    /// The inputs are still to be filled.
    fn set_up(&self, ferry: &Ferry, arrays: &Arrays) -> Result<CollectiveBatch> {
        let (mut batch, mut inputs, mut outputs) = (Batch::new(), Vec::new(), Vec::new());
        for member in 0..self.gpus.len() {
            let (input, output) = arrays.alloc(ferry, member)?;
            let input = batch.destination(input);
            inputs.push(input);
            outputs.push(output.map_or(input, |output| batch.destination(output)));
        }
        if !self.is_alone_in_place() {
            let (inputs, outputs) = self.operands(&inputs, &outputs);
            batch.collective(&self.collective, inputs, outputs)?;
        }
        let plan = ferry.prepare_batch(&mut batch)?.pop();
        if ferry.topology().is_simulated() {
            // Simulated GPUs share the pages that they copy straight to each other.
            let is_direct = plan.as_ref().is_some_and(|plan| {
                plan.kernels.is_none() && plan.paths().all(|path| path.channels.is_empty())
            });
            let is_whole = self.kind()? != Kind::ReduceScatter && !is_direct;
            let arrays_held = if is_whole { self.gpus.len() } else { 1 };
            check_host_has_room(self.bytes.saturating_mul(arrays_held))?;
        }
        Ok(CollectiveBatch {
            batch,
            inputs,
            outputs,
            plan,
        })
    }

    /// Runs it once to warm up, and then times it: once when simulated, and otherwise the median of
    /// nine. See [`CollectiveTrial`] for an example.
    ///
    /// # Errors
    /// As [`Ferry::collective`], or if the memory is not to be had. A wrong result is no error.
    pub fn run(&self, ferry: &Ferry) -> Result<CollectiveMeasurement> {
        let (mut members, plan, is_graph) = self.measure(ferry)?;
        self.check_a_single_call(&mut members, |single| Ok(single.measure(ferry)?.0))?;
        Ok(CollectiveMeasurement {
            is_checked: plan.as_ref().is_some_and(Plan::is_checked),
            routes: match &plan {
                Some(plan) if plan.kernels.is_some() => vec![plan.route()],
                plan => plan
                    .iter()
                    .flat_map(|plan| &plan.schedules)
                    .flat_map(|schedule| schedule.routes.clone())
                    .collect(),
            },
            is_by_kernels: plan.as_ref().is_some_and(|plan| plan.kernels.is_some()),
            plan,
            is_graph,
            ..self.summarize(ferry, &members)?
        })
    }

    /// Also gives the plan, and for replays whether they launched a graph.
    fn measure(&self, ferry: &Ferry) -> Result<(Vec<RankMeasurement>, Option<Plan>, Option<bool>)> {
        let ferry = &ferry.with_options(|options| options.recorded_runs = Some(self.iterations));
        let mut arrays = Arrays::of(self)?;
        let CollectiveBatch {
            mut batch,
            inputs,
            outputs,
            mut plan,
        } = self.set_up(ferry, &arrays)?;
        let is_graph = self
            .replays
            .then(|| ferry.record_batch(&mut batch))
            .transpose()?;
        let mut calls = self.iterations;
        if is_graph == Some(true) {
            calls = 1;
            let captured = |_| ferry.explain(&self.request(ferry, true)?, self.bytes);
            plan = plan.map(captured).transpose()?;
        }
        let call = if self.replays {
            Ferry::replay_batch
        } else {
            Ferry::run_batch
        };
        let plain = ferry.with_options(|options| options.route = None);
        let laps = median_laps(usual_rounds(ferry), |round| {
            if arrays.choose(round) {
                for (member, (&input, &output)) in inputs.iter().zip(&outputs).enumerate() {
                    plain.fill(batch.get_mut(output)?, 0)?;
                    arrays.fill(&plain, member, batch.get_mut(input)?)?;
                }
                plain.synchronize()?;
            }
            Ok(vec![Lap::of(ferry, calls, |_| {
                call(ferry, &mut batch).map(Some)
            })?])
        })?;
        let mut members = Vec::new();
        for (member, &output) in outputs.iter().enumerate() {
            members.push(arrays.check(ferry, member, batch.get(output)?, laps[0])?);
        }
        Ok((members, plan, is_graph))
    }

    /// Joins what every rank of a group found, in the order of the ranks. See
    /// [`CollectiveTrial::run_in_group`] for an example.
    ///
    /// # Errors
    /// [`Error::Invalid`] unless there is one measurement for each of the trial's GPUs.
    pub fn summarize(
        &self,
        ferry: &Ferry,
        ranks: &[RankMeasurement],
    ) -> Result<CollectiveMeasurement> {
        if ranks.len() != self.gpus.len() || ranks.is_empty() {
            return Err(Error::invalid(format!(
                "the trial has {} members, and {} were measured; give one measurement for each",
                self.gpus.len(),
                ranks.len()
            )));
        }
        let kind = self.kind()?;
        let digests: Vec<u64> = ranks.iter().map(|rank| rank.digest).collect();
        let are_alike = matches!(kind, Kind::Gather | Kind::Reduce);
        let digest = |digest, next: &u64| add_to_digest(digest, &next.to_le_bytes());
        let longest = |time: fn(&RankMeasurement) -> Duration| {
            ranks.iter().map(time).max().unwrap_or_default()
        };
        let time = longest(|rank| rank.time);
        let has_work = self.bytes > 0 && !self.is_alone_in_place();
        let gbs = if has_work {
            self.bytes as f64 / time.as_nanos().max(1) as f64
        } else {
            0.0
        };
        let others = (self.gpus.len() - 1) as f64 / self.gpus.len() as f64;
        let bus_factor = match kind {
            _ if self.root().is_some() => 1.0,
            Kind::Reduce => 2.0 * others,
            _ => others,
        };
        let cpu_reduces = ferry.engine.router.cpu_threads() > 0 && !self.replays;
        let bound = least_seconds(
            ferry.topology(),
            &self.request(ferry, false)?,
            (self.bytes, self.number.bytes()),
            cpu_reduces,
        );
        Ok(CollectiveMeasurement {
            is_checked: ranks.len() > 1
                && ferry.engine.router.executor.checking_that_works() != Checking::Off,
            routes: ranks[0]
                .route
                .into_iter()
                .filter(|_| ranks.len() > 1)
                .collect(),
            plan: None,
            time,
            queuing_time: longest(|rank| rank.queuing_time),
            driver_calls: ranks.iter().filter_map(|rank| rank.driver_calls).max(),
            bound: Duration::from_secs_f64(bound),
            gbs,
            bus_gbs: gbs * bus_factor,
            wrong_elements: ranks.iter().map(|rank| rank.wrong_elements).sum(),
            is_identical: !are_alike || digests.iter().all(|digest| *digest == digests[0]),
            digest: if are_alike {
                digests[0]
            } else {
                digests.iter().fold(0, digest)
            },
            is_by_kernels: ranks[0].is_by_kernels,
            is_graph: self.replays.then_some(ranks[0].is_graph),
        })
    }

    /// When each chunk was copied or reduced, in a run of its own that is not a replay.
    ///
    /// ```
    /// # use gpuferry::{Collective, Ferry, diagnostics::CollectiveTrial, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let trial = CollectiveTrial::new(&Collective::<i32>::all_gather(), &[0, 1], 4096).in_place();
    /// assert_eq!(trial.timeline(&ferry)?.len(), 2);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`CollectiveTrial::run`].
    pub fn timeline(&self, ferry: &Ferry) -> Result<Vec<TimelineSpan>> {
        let mut batch = self.set_up(ferry, &Arrays::of(self)?)?.batch;
        timeline::record(ferry, 1, |traced, _| traced.run_batch(&mut batch).map(Some))
    }
}
