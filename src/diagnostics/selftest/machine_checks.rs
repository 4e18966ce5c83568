//! The conformance suite's checks that run once for the whole machine, by the planner's own routes.

use cudarc::driver::CudaContext;
use half::bf16;

use super::verdict::{
    Verdict, filled, has_right_bits, holds, many_chunks, random, same, slot_bytes,
};
use crate::api::{Collective, Ferry};
use crate::diagnostics::CollectiveTrial;
use crate::error::{Error, Result};
use crate::memory::DeviceBuffer;
use crate::reduce::Reduction;

/// Among up to four GPUs from all over the machine: small and large, in place and not, and replayed.
pub(super) fn collectives(ferry: &Ferry) -> Verdict {
    let count = ferry.topology().gpus().len();
    let gpus: Vec<usize> = (0..count).step_by(count.div_ceil(4)).collect();
    let all = [
        Collective::<bf16>::all_gather(),
        Collective::all_to_all(),
        Collective::reduce_scatter(Reduction::Max),
        Collective::all_reduce(Reduction::Sum),
    ];
    for collective in &all {
        let trial = |elements: usize| CollectiveTrial::new(collective, &gpus, 2 * elements);
        for trial in [
            trial(1001),
            trial(gpus.len() * 99).in_place().replay(),
            trial(gpus.len() * (slot_bytes(ferry) / 4 + 3)).in_place(),
        ] {
            has_right_bits(collective, &trial.run(ferry)?)?;
        }
    }
    Ok(format!("every bit is right, on GPUs {gpus:?}"))
}

pub(super) fn broadcast(ferry: &Ferry) -> Verdict {
    let (count, len) = (ferry.topology().gpus().len(), many_chunks(ferry));
    let mut dsts = (1..count.clamp(3, 8))
        .map(|gpu| ferry.alloc(gpu % count, len))
        .collect::<Result<Vec<DeviceBuffer<u8>>>>()?;
    let (src, sent) = filled(ferry, 0, len)?;
    ferry.broadcast(&src, &mut dsts)?;
    for dst in &dsts {
        holds(ferry, dst, &sent)?;
    }
    let sent = random(len);
    ferry.broadcast_from_host(&sent, &mut dsts)?;
    for dst in &dsts {
        holds(ferry, dst, &sent)?;
    }
    Ok("every byte is right, from a GPU and from the host".into())
}

pub(super) fn cudarc_slices(ferry: &Ferry, from: usize, to: usize) -> Verdict {
    if ferry.topology().is_simulated() {
        return Err(Error::unavailable("cudarc runs on a real driver only"));
    }
    // cudarc leaves the current context changed.
    let scope = ferry.engine.runtime().scope();
    scope.always_restore();
    let failed = |error: cudarc::driver::DriverError| Error::Cuda {
        gpu: None,
        operation: "a call of cudarc's",
        code: error.0 as i32,
        route: None,
    };
    for kind in 0..3 {
        let stream = |gpu| {
            CudaContext::new(gpu).and_then(|context| match kind {
                0 => context.new_stream(),
                1 => Ok(context.default_stream()),
                _ => Ok(context.per_thread_stream()),
            })
        };
        let (sending, receiving) = (stream(from).map_err(failed)?, stream(to).map_err(failed)?);
        let sent = random(many_chunks(ferry));
        let src = sending.clone_htod(&sent).map_err(failed)?;
        let mut dst = receiving.alloc_zeros::<u8>(sent.len()).map_err(failed)?;
        ferry.copy(&src, &mut dst)?;
        drop(src);
        // Before cudarc's own wait, which has no deadline.
        ferry.record(&receiving)?.wait()?;
        let found = receiving.clone_dtoh(&dst).map_err(failed)?;
        receiving.synchronize().map_err(failed)?;
        same(&found, &sent)?;
    }
    Ok("every byte is right, on created, default and per-thread streams".into())
}
