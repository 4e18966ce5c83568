//! What a path needs in order to run: its streams, and perhaps a communicator.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Engine;
use crate::driver::{Binding, Patience};
use crate::error::{Error, Result};
use crate::plan::path::{Method, Mover, Path};
use crate::plan::steps::MOST_SLOTS;
use crate::runtime::{Communicator, Fence, Queue};

/// Each path has streams of its own, so that one that is slow or hung holds no other up.
pub(crate) struct Lane {
    pub path: Path,
    pub(super) communicator: Option<Arc<Communicator>>,
    /// A thread takes a crew away while it queues, and so holds no lock.
    idle: Mutex<Vec<Crew>>,
}

pub(super) struct Crew {
    /// One for each hop.
    pub hands: Vec<Hand>,
    /// Where the last copy that it queued ends.
    pub last: Option<Fence>,
}

pub(super) struct Hand {
    /// The CPU has no stream.
    pub queue: Option<Queue>,
    /// Where its latest chunks end, by slot.
    pub marks: [Option<Fence>; MOST_SLOTS],
}

impl Lane {
    /// Why its communicator is no more.
    pub fn failure(&self) -> Option<&Error> {
        self.communicator.as_ref()?.failure()
    }

    pub(super) fn take_crew(&self, engine: &Engine, binding: &Binding) -> Result<Crew> {
        let is_hung = |last: &Fence| {
            last.is_overdue() && !last.has_passed(binding, Patience::Glance).unwrap_or(false)
        };
        let idle = self.idle.lock().pop();
        if let Some(crew) = idle.filter(|crew| !crew.last.as_ref().is_some_and(is_hung)) {
            return Ok(crew);
        }
        let queue = |gpu| Queue::idle(binding, engine.runtime.context(gpu)?);
        let hands = self.path.hops.iter().map(|hop| {
            Ok(Hand {
                queue: (hop.method != Method::Cpu).then(|| queue(hop.by)).transpose()?,
                marks: Default::default(),
            })
        });
        Ok(Crew { hands: hands.collect::<Result<_>>()?, last: None })
    }

    pub(super) fn return_crew(&self, crew: Crew) {
        self.idle.lock().push(crew);
    }
}

impl Engine {
    pub(super) fn lane(&self, binding: &Binding, path: &Path) -> Result<Arc<Lane>> {
        if let Some(lane) = self.lanes.lock().get(path) {
            return Ok(lane.clone());
        }
        let mut communicator = None;
        for hop in &path.hops {
            if let Method::Nccl(bridge) = hop.method {
                let mut gpus: Vec<usize> = [path.gpu_at(hop.from), path.gpu_at(hop.to), bridge]
                    .into_iter()
                    .flatten()
                    .collect();
                gpus.sort_unstable();
                gpus.dedup();
                communicator = Some(self.runtime.communicator(binding, &gpus)?);
            } else if path.mover == Mover::Kernel {
                let context = self.runtime.context(hop.by)?;
                self.runtime.as_setup(|| context.kernel(binding))?;
            }
        }
        let lane = Arc::new(Lane { path: path.clone(), communicator, idle: Mutex::default() });
        Ok(self.lanes.lock().entry(path.clone()).or_insert(lane).clone())
    }
}
