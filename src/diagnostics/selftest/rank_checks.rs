//! The conformance suite's checks of the rank kernel: two ranks against each other, which one GPU is enough for.

use half::bf16;

use super::verdict::{Verdict, has_right_bits, slot_bytes};
use crate::api::{Builder, Collective, Ferry};
use crate::diagnostics::{CollectiveTrial, GroupTimer};
use crate::error::{Error, Result};
use crate::reduce::Reduction;
use crate::route::{Runner, Transport};

/// It has a ragged end.
const SMALL_BYTES: usize = 2002;
/// A call of so many rings' slots has several chunks. Through the host, copy engines carry those.
const LARGE_SLOTS: usize = 2;

/// Forms the group. It is a failure if a GPU can run the kernel and the ranks do not.
pub(super) fn join(
    settings: &Builder,
    ferry: &Ferry,
    gpus: [usize; 2],
    transport: Transport,
) -> Result<GroupTimer> {
    // Unless a timeout is set, a kernel waits ten minutes for its peer.
    let timeout = ferry.engine.runtime().timeout;
    let mut members = Vec::new();
    for gpu in gpus {
        let ferry = settings.clone().timeout(timeout).build()?;
        ferry.engine.room_for_rank_kernels(gpu)?;
        members.push((ferry.with_transport(transport), gpu));
    }
    let timer = GroupTimer::new(members)?;
    timer.members[0]
        .check_runner(Runner::Kernels)
        .map_err(|reason| Error::invalid(reason.to_string()))?;
    Ok(timer)
}

pub(super) fn collectives(
    timer: &mut GroupTimer,
    gpus: [usize; 2],
    is_in_a_graph: bool,
) -> Verdict {
    let ferry = timer.members[0].ferry.clone();
    let large = LARGE_SLOTS * slot_bytes(&ferry) + 4;
    for (collective, bytes) in [
        (Collective::<bf16>::all_reduce(Reduction::Sum), SMALL_BYTES),
        (Collective::all_reduce(Reduction::Average), large),
        (Collective::all_to_all(), SMALL_BYTES),
        (Collective::broadcast(), SMALL_BYTES),
    ] {
        // Each slot is used again within the three.
        let trial = CollectiveTrial::new(&collective, &gpus, bytes).iterations(3);
        let trial = if is_in_a_graph { trial.replay() } else { trial };
        has_right_bits(
            &collective,
            &trial.summarize(&ferry, &trial.run_in_group(timer)?)?,
        )?;
    }
    Ok("every bit is right".into())
}
