//! Gives a graph the memory of a call that is captured into it.

use std::ops::Range;
use std::sync::Arc;

use super::allocation::Allocation;
use super::runtime::Runtime;
use super::uses::Access;
use crate::device::{Carrier, Device, Launches};
use crate::driver::{Capture, ContextScope, StreamHandle};
use crate::error::Result;

/// What a captured call does to an allocation.
pub(crate) struct CapturedUse {
    pub allocation: Arc<Allocation>,
    pub bounds: Range<u64>,
    pub access: Access,
}

impl Runtime {
    /// Runs `add_nodes`, which adds one call to the capture that `stream` is in. The graph then keeps
    /// the call's memory alive, and its launches are ordered with our other work on that memory.
    pub fn capture_call<R>(
        self: &Arc<Self>,
        scope: &ContextScope,
        (capture, device, stream): (Capture, &Arc<Device>, StreamHandle),
        mut uses: Vec<CapturedUse>,
        (also_kept, carrier): (impl Send + 'static, Option<&Carrier>),
        add_nodes: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let memory: Vec<_> = uses.iter().map(|each| each.allocation.clone()).collect();
        // The runtime is kept for its contexts and kernels.
        let kept = (memory, also_kept, self.clone());
        // Memory that has a stream of its owner's is ordered through that, as cudarc's slices are.
        uses.retain(|each| each.allocation.owners_stream.is_none());
        if uses.is_empty() {
            self.graphs.keep(scope, device, capture, kept)?;
            return add_nodes();
        }

        let branch = (capture.id, device.gpu, stream);
        let known = self.graphs.launches(Some(branch)).pop();
        let is_first = known.is_none();
        let launches = match known {
            Some(launches) => launches,
            None => Arc::new(Launches::new(scope, device, stream)?),
        };
        self.graphs
            .keep(scope, device, capture, (launches.clone(), kept))?;
        if is_first {
            launches.capture_start(scope, stream)?;
            self.graphs.add(branch, &launches);
        }
        carrier.inspect(|carrier| launches.add_carrier(carrier));
        for used in uses {
            used.allocation
                .graph_uses
                .add(&launches, used.bounds, used.access);
        }
        // A call that fails halfway has added some nodes too.
        let added = add_nodes();
        let ended = launches.capture_end(scope, stream);
        added.and_then(|result| ended.map(|()| result))
    }
}
