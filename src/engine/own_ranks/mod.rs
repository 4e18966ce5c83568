//! An instance's own collectives as a kernel on each GPU, where that is quicker than queuing each copy and reduction.

mod choice;
mod setup;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use foldhash::HashMap;

use super::batch::Jobs;
use super::completion::Completion;
use super::copy::Engine;
use super::options::Options;
use crate::driver::ContextScope;
use crate::error::Result;
use crate::executor::{AllRanks, BoundCall, KernelCall, KernelRank, KernelTask, Operands};
use crate::memory::Region;
use crate::plan::shape::Shape;
use crate::route::Route;
use choice::{Decision, Work};
use setup::RankSet;

/// The ranks that run one kind of request.
#[derive(Clone)]
struct Choice {
    ranks: Arc<AllRanks>,
    /// The request's, with ranks in place of GPUs.
    shape: Arc<Shape>,
    route: Route,
}

#[derive(Default)]
struct Known {
    decisions: HashMap<Work, Decision>,
    /// `None` for a set whose kernels have failed.
    sets: HashMap<RankSet, Option<Arc<AllRanks>>>,
}

#[derive(Default)]
pub(super) struct OwnRanks {
    known: parking_lot::Mutex<Known>,
    /// Held while a set is made and probed.
    setting_up: parking_lot::Mutex<()>,
}

impl OwnRanks {
    /// Forgets every verdict. It waits for the ranks' kernels.
    pub fn forget(&self) {
        let known = std::mem::take(&mut *self.known.lock());
        drop(known);
    }
}

impl Choice {
    fn bind(&self, operands: &Operands) -> Vec<BoundCall> {
        let ends = operands.inputs.iter().zip(&operands.outputs);
        let bind = |(rank, (input, output)): (&KernelRank, (&&Region, &&Region))| {
            let task = KernelTask {
                shape: self.shape.clone(),
                extents: operands.extents.clone(),
                ends: [input.address, output.address],
                // One thread launches all ranks, so they cannot disagree.
                tag: 0,
            };
            rank.bind(&KernelCall {
                tasks: vec![task],
                operator: operands.operator,
                algorithm: None,
            })
        };
        self.ranks.ranks.iter().zip(ends).map(bind).collect()
    }
}

/// Only a call that is one collective runs as kernels. Several jobs overlap better when the host queues them.
fn lone_collective<'a>(jobs: Jobs<'a>) -> Option<&'a Operands<'a>> {
    match jobs.each {
        [job] => job.collective,
        _ => None,
    }
}

impl Engine {
    /// `None` if the host is to queue the jobs.
    #[inline]
    pub fn queue_as_kernels(
        &self,
        scope: &ContextScope,
        options: &Options,
        jobs: Jobs,
    ) -> Result<Option<(Route, Completion)>> {
        let Some(operands) = lone_collective(jobs) else {
            return Ok(None);
        };
        let Some(choice) = self.choose_kernels(options, &Work::of(options, &jobs.each[0]))? else {
            return Ok(None);
        };
        if choice.ranks.are_behind_hung_work(scope) {
            return Ok(None);
        }
        let (buffers, route) = (jobs.buffers(), choice.route);
        let _span = tracing::debug_span!("collective", %route, bytes = jobs.total_bytes(), why = "one kernel on each GPU").entered();
        let queue = || {
            let fence = choice.ranks.queue(scope, buffers, &choice.bind(operands))?;
            buffers
                .hold_streams(scope, &fence, self.runtime().timeout)
                .map(|()| fence)
        };
        let fence = queue().map_err(|error| error.on_route(Some(route)))?;
        Ok(Some((route, Completion::Queued(fence))))
    }

    /// Forgets every verdict, good or bad.
    pub fn forget(&self) {
        self.distrusts_ipc.store(false, Ordering::Relaxed);
        self.own_ranks.forget();
        self.router.forget();
    }
}
