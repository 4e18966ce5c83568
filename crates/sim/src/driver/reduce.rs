//! gpuferry's reduce kernel: its launch, and the traffic that it makes.

use super::arithmetic::Reduce;
use super::codes::{INVALID_VALUE, Status};
use super::effects::Effect;
use super::entry::Driver;
use super::kernels::CopyKernel;
use super::recordings::{Command, Method};
use super::state::State;
use super::traffic::access_efficiency;
use super::traffic::{CopyRoute, Traffic};
use crate::fault::Action;
use crate::model::costs;
use crate::model::memory::{Home, Segment};
use crate::model::sharing::fair_rates;

impl Driver {
    pub fn launch_reduce(&self, kernel: u64, reduce: &Reduce, stream: u64) -> Status {
        let (mut state, stream) = self.begin_launch(kernel, CopyKernel::Reduce, stream)?;
        if !reduce.is_valid() {
            return state.misuse(INVALID_VALUE, "the reduce kernel was given a bad count, type or alignment, or inputs that overlap its output");
        }
        let mut reduce = Box::new(*reduce);
        for src in &mut reduce.srcs[..reduce.count as usize] {
            *src = state.resolve(stream, *src)?;
        }
        state.submit(stream, Command::Reduce(reduce))
    }

    /// Lets the time pass that so many cores of one node take to combine so many bytes of input.
    pub fn host_reduces(&self, input_bytes: u64, cores: usize) {
        let mut state = self.lock();
        let rate = (cores as f64 * costs::CORE_REDUCE_RATE * state.scales.core_reduce_rate)
            .min(state.fabric.node_memory_rate() * costs::MEMORY_SHARE_FOR_REDUCING);
        state.now += costs::THREAD_WAKE * state.scales.thread_wake + input_bytes as f64 / rate;
    }
}

impl State {
    pub(super) fn reduce(&mut self, stream: usize, reduce: Box<Reduce>) -> Status {
        let Reduce { dst, bytes, .. } = *reduce;
        let by = self.streams[stream].gpu;
        let output = self.home_of(dst, bytes)?;
        if !matches!(output, Home::Device { gpu, .. } if gpu == by) {
            return self.misuse(
                INVALID_VALUE,
                "the simulator takes a reduction only into its own GPU's memory",
            );
        }
        self.make_room(stream)?;
        let Some((mut route, struck)) = self.route_of_reduction(stream, &reduce, output)? else {
            return self.unmapped(Method::Kernel);
        };
        let access = self.next_access(stream, "a kernel");
        let others = reduce.inputs().iter().filter(|&&src| src != dst);
        self.touch_all(others.map(|&src| (src, bytes)), false, access);
        self.touch(dst, bytes, true, Some(access));
        // Atomic additions do not race with each other, so they count as reads.
        let tallies = Vec::from_iter(reduce.summed.iter().flat_map(|summed| summed.tallies()));
        if !tallies.is_empty() {
            route.startup += costs::GPU_MEMORY_LATENCY;
        }
        self.touch_all(tallies.into_iter().map(|tally| (tally, 8)), false, access);
        let reduce = self.moves_bytes().then_some(reduce);
        self.queue_transit(stream, route, bytes as f64, |injected| Effect::Reduce {
            reduce,
            struck,
            injected,
        });
        Ok(())
    }

    /// Each byte of the result takes a byte over each input's way. It also gives an input whose way has a fault
    /// that the kernel's own memory has not. `None` if an input is not mapped.
    fn route_of_reduction(
        &mut self,
        stream: usize,
        reduce: &Reduce,
        output: Home,
    ) -> Status<Option<(CopyRoute, Option<usize>)>> {
        let by = self.streams[stream].gpu;
        let is_in_a_graph = self.streams[stream].is_a_graphs();
        let mut whole = self.route(
            by,
            Traffic::Local,
            [output; 2],
            reduce.bytes,
            Method::Kernel,
            is_in_a_graph,
        );
        let local_rate = fair_rates(&[&whole.path])[0];
        let (mut local_inputs, mut share, mut efficiency) = (0.0, 1.0_f64, 1.0_f64);
        let is_corrupting = |route: &CopyRoute| {
            let mut actions = route.strikes.iter().map(|strike| strike.action);
            actions.any(|action| matches!(action, Action::Drop | Action::Truncate | Action::Garble))
        };
        let (strikes_stores, mut struck) = (is_corrupting(&whole), None);
        for (input, &src) in reduce.inputs().iter().enumerate() {
            let home = self.home_of(src, reduce.bytes)?;
            efficiency = efficiency.min(access_efficiency(&[Segment {
                dst: reduce.dst,
                src,
                len: reduce.bytes,
            }]));
            match self.traffic(by, home, output, Method::Kernel)? {
                None => return Ok(None),
                Some(Traffic::Local) => local_inputs += 1.0,
                Some(traffic) => {
                    let route = self.route(
                        by,
                        traffic,
                        [home, output],
                        reduce.bytes,
                        Method::Kernel,
                        is_in_a_graph,
                    );
                    if is_corrupting(&route) && !strikes_stores {
                        struck = Some(input);
                    }
                    whole.path = whole.path.then(route.path);
                    whole.strikes.extend(route.strikes);
                    share = share.min(self.kernel_share(by, traffic));
                }
            }
        }
        // Inputs that share a link get only a kernel's share of it between them.
        let over_links = fair_rates(&[&whole.path.clone().on_links_alone()])[0] * share;
        // A copy within the GPU is one read and one write.
        let in_memory = local_rate * 2.0 / (local_inputs + 1.0);
        whole.path = whole
            .path
            .limited_to(over_links.min(in_memory))
            .at(efficiency);
        whole
            .strikes
            .extend(self.waits_for_sms([by; 2], reduce.bytes));
        Ok(Some((whole, struck)))
    }
}
