//! A collective's trial with a rank for each member.

use std::sync::Arc;

use super::arrays::Arrays;
use super::measurement::RankMeasurement;
use super::settings::CollectiveTrial;
use crate::api::{Collective, Group, Receipt};
use crate::device::Graph;
use crate::diagnostics::GroupTimer;
use crate::diagnostics::host_memory::check_host_has_room;
use crate::diagnostics::laps::{Lap, median_laps, usual_rounds};
use crate::diagnostics::timeline::{self, TimelineSpan};
use crate::engine::Completion;
use crate::error::{Error, Result};
use crate::memory::{DeviceBuffer, Stream};
use crate::route::Runner;

/// In place there is no separate output.
struct RankBuffers {
    input: DeviceBuffer<u8>,
    output: Option<DeviceBuffer<u8>>,
    /// All of a trial's iterations, if it replays them.
    graph: Option<Graph>,
}

/// Returns in every rank at nearly the same time. The first meeting wakes the ranks that have
/// slept while they waited, so that all are spinning at the second.
fn meet(group: &mut Group) -> Result<()> {
    group.barrier().and_then(|()| group.barrier())
}

impl RankBuffers {
    fn call(&mut self, group: &mut Group, trial: &CollectiveTrial) -> Result<Receipt> {
        let collective = &trial.collective;
        match (&mut self.output, trial.root()) {
            (Some(output), None) => group.collective(collective, &self.input, output),
            (Some(output), Some(root)) => {
                group.collective_with_root(collective, root, &self.input, output)
            }
            (None, None) => group.collective_in_place(collective, &mut self.input),
            (None, Some(root)) => group.broadcast(&mut self.input, root),
        }
    }

    /// Captures the iterations as a caller would, if kernels can run them.
    fn capture(&mut self, group: &mut Group, trial: &CollectiveTrial) -> Result<()> {
        if group.check_runner(Runner::Kernels).is_err() {
            return Ok(());
        }
        let (plain, gpu) = (group.ferry.clone(), group.gpu());
        let runtime = plain.engine.runtime();
        let graph = Graph::record(&runtime.scope(), runtime.device(gpu)?, |_, stream| {
            let stream = Stream::adopt(runtime, gpu, stream.0, Arc::new(()))?;
            group.ferry = plain.with_stream(&stream)?;
            (0..trial.iterations).try_for_each(|_| self.call(group, trial).map(drop))
        });
        group.ferry = plain;
        self.graph = Some(graph?);
        Ok(())
    }

    fn time(&mut self, group: &mut Group, trial: &CollectiveTrial) -> Result<Lap> {
        meet(group)?;
        let ferry = group.ferry.clone();
        let Some(graph) = &self.graph else {
            return Lap::of(&ferry, trial.iterations, |_| {
                self.call(group, trial).map(Some)
            });
        };
        let (runtime, rank) = (
            ferry.engine.runtime(),
            &group.member.check_runner(Runner::Kernels)?.rank,
        );
        let scope = &runtime.scope();
        let queue = rank.stream(scope)?.queue();
        Lap::of(&ferry, 1, |_| {
            graph.launch(scope, &queue, runtime.timeout)?;
            let launched = Completion::Queued(queue.fence(scope, &[rank.carrier()])?);
            Ok(Some(ferry.receipt(
                Some(group.member.route_of_collectives()),
                launched,
            )))
        })
    }

    fn fill(&mut self, group: &Group, arrays: &Arrays) -> Result<()> {
        let plain = group.ferry.with_options(|options| options.route = None);
        plain.fill(self.output.as_mut().unwrap_or(&mut self.input), 0)?;
        arrays.fill(&plain, group.rank(), &mut self.input)?;
        plain.synchronize()
    }
}

impl CollectiveTrial {
    fn set_up_ranks(&self, timer: &GroupTimer, arrays: &Arrays) -> Result<Vec<RankBuffers>> {
        let mut buffers = Vec::new();
        for group in &timer.members {
            if group.size() != self.gpus.len() || group.gpu() != self.gpus[group.rank()] {
                return Err(Error::invalid(format!(
                    "rank {} of {} is on GPU {}, and the trial is on GPUs {:?}; form the group on those, in order",
                    group.rank(),
                    group.size(),
                    group.gpu(),
                    self.gpus
                )));
            }
            let (input, output) = arrays.alloc(&group.ferry, group.rank())?;
            buffers.push(RankBuffers {
                input,
                output,
                graph: None,
            });
        }
        if timer.members[0].ferry.topology().is_simulated() {
            check_host_has_room(self.bytes.saturating_mul(timer.members.len()))?;
        }
        Ok(buffers)
    }

    /// As [`CollectiveTrial::run`], with a rank for each GPU, in the group's [queued form](Group::set_queued). It gives a measurement for each of the timer's members.
    ///
    /// ```
    /// use gpuferry::diagnostics::{CollectiveTrial, GroupTimer};
    /// use gpuferry::{Collective, Ferry, Reduction, sim::{Machine, Simulator}};
    ///
    /// let machine = Simulator::new(&Machine::preset("2x3090-nvlink")?);
    /// let ferry = Ferry::simulated(&machine)?;
    /// let mut timer = GroupTimer::new([(ferry.clone(), 0), (Ferry::simulated(&machine)?, 1)])?;
    /// let trial = CollectiveTrial::new(&Collective::<f32>::all_reduce(Reduction::Sum), &[0, 1], 4096);
    /// let ranks = trial.run_in_group(&mut timer)?;
    /// assert_eq!(trial.summarize(&ferry, &ranks)?.wrong_elements, 0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As [`Group::collective`], if the group is on other GPUs, or if the memory is not to be had.
    pub fn run_in_group(&self, timer: &mut GroupTimer) -> Result<Vec<RankMeasurement>> {
        timer.queued(|timer| self.measure_ranks(timer))
    }

    fn measure_ranks(&self, timer: &mut GroupTimer) -> Result<Vec<RankMeasurement>> {
        let mut arrays = Arrays::of(self)?;
        let mut buffers = self.set_up_ranks(timer, &arrays)?;
        for (group, buffers) in timer
            .members
            .iter_mut()
            .zip(&mut buffers)
            .filter(|_| self.replays)
        {
            buffers.capture(group, self)?;
        }
        let laps = median_laps(usual_rounds(&timer.members[0].ferry), |round| {
            if arrays.choose(round) {
                for (group, buffers) in timer.members.iter().zip(&mut buffers) {
                    buffers.fill(group, &arrays)?;
                }
            }
            timer.on_each(&mut buffers, |group, buffers| buffers.time(group, self))
        })?;
        let mut ranks = Vec::new();
        for ((group, buffers), lap) in timer.members.iter().zip(buffers).zip(laps) {
            let output = buffers.output.as_ref().unwrap_or(&buffers.input);
            ranks.push(RankMeasurement {
                is_graph: buffers.graph.is_some(),
                is_by_kernels: group.check_runner(Runner::Kernels).is_ok(),
                ..arrays.check(&group.ferry, group.rank(), output, lap)?
            });
        }
        self.check_a_single_call(&mut ranks, |single| single.measure_ranks(timer))?;
        Ok(ranks)
    }

    /// As [`CollectiveTrial::timeline`], for each of the timer's members. A member's times count from its own first span.
    /// The call blocks, since the host cannot see into a kernel.
    ///
    /// # Errors
    /// As [`CollectiveTrial::run_in_group`].
    pub fn timelines_in_group(&self, timer: &mut GroupTimer) -> Result<Vec<Vec<TimelineSpan>>> {
        let mut buffers = self.set_up_ranks(timer, &Arrays::of(self)?)?;
        timer.on_each(&mut buffers, |group, buffers| {
            let plain = group.ferry.clone();
            timeline::record(&plain, 1, |traced, _| {
                meet(group)?;
                group.ferry = traced.clone();
                let receipt = buffers.call(group, self);
                group.ferry = plain.clone();
                receipt.map(Some)
            })
        })
    }

    /// The program of all the timer's ranks, in the form of [`Plan::steps`](crate::Plan::steps).
    ///
    /// # Errors
    /// As [`CollectiveTrial::run_in_group`].
    pub fn steps_in_group(&self, timer: &mut GroupTimer) -> Result<String> {
        timer.queued(|timer| self.steps_of(&timer.members[0]))
    }

    fn steps_of(&self, group: &Group) -> Result<String> {
        let arrays = Arrays::of(self)?;
        let lengths: Vec<_> = (0..self.gpus.len())
            .map(|member| arrays.lengths(member))
            .collect();
        let root = self.root();
        if self.is_in_place && root.is_some() {
            return group.steps(
                &Collective::<u8>::broadcast_in_place(),
                root,
                false,
                &lengths,
            );
        }
        group.steps(&self.collective, root, self.is_in_place, &lengths)
    }
}
