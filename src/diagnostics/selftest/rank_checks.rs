//! The conformance suite's checks of the rank kernel: two ranks against each other, which one GPU is enough for.

use std::time::Duration;

use half::bf16;

use super::verdict::{Verdict, has_right_bits, slot_bytes};
use crate::api::{Builder, Collective, Ferry};
use crate::diagnostics::{CollectiveTrial, GroupTimer};
use crate::error::{Error, Result};
use crate::reduce::Reduction;
use crate::route::{Runner, Transport};

/// Unless a timeout is set, a kernel waits ten minutes for its peer.
const TIMEOUT: Duration = Duration::from_secs(20);
/// It has a ragged end.
const SMALL_BYTES: usize = 2002;
const MIDDLE_BYTES: usize = 300_004;
/// Copy engines carry a call of so many rings' slots, in several chunks.
const LARGE_SLOTS: usize = 2;

/// Forms the group. It is a failure if a GPU can run the kernel and the ranks do not.
fn join(ferry: &Ferry, gpus: [usize; 2], transport: Transport) -> Result<GroupTimer> {
    for gpu in gpus {
        ferry.engine.room_for_rank_kernels(gpu)?;
    }
    let members = gpus.map(|gpu| (ferry.with_transport(transport), gpu));
    let timer = GroupTimer::new(members)?;
    timer.members[0]
        .check_runner(Runner::Kernels)
        .map_err(|reason| Error::invalid(reason.to_string()))?;
    Ok(timer)
}

/// Each check has an instance of its own with few streams, since two ranks must not share a GPU's hardware queue.
pub(super) fn collectives(
    settings: &Builder,
    gpus: [usize; 2],
    transport: Transport,
    is_in_a_graph: bool,
) -> Verdict {
    let mut settings = settings.clone().timeout(TIMEOUT);
    if is_in_a_graph {
        settings = settings.disable_runner(Runner::CopyEngines);
    }
    let ferry = settings.build()?;
    let timer = &mut join(&ferry, gpus, transport)?;
    let longest = match timer.members[0].check_runner(Runner::CopyEngines) {
        Ok(()) => (LARGE_SLOTS * slot_bytes(&ferry) + 4, 1),
        Err(_) => (MIDDLE_BYTES, 1),
    };
    // Within three calls, each slot is used again.
    for (collective, (bytes, calls)) in [
        (
            Collective::<bf16>::all_reduce(Reduction::Sum),
            (SMALL_BYTES, 3),
        ),
        (Collective::all_gather(), longest),
        (Collective::all_to_all(), (SMALL_BYTES, 3)),
        (Collective::broadcast(), (SMALL_BYTES, 3)),
    ] {
        let trial = CollectiveTrial::new(&collective, &gpus, bytes).iterations(calls);
        let trial = if is_in_a_graph { trial.replay() } else { trial };
        has_right_bits(
            &collective,
            &trial.summarize(&ferry, &trial.run_in_group(timer)?)?,
        )?;
    }
    Ok("every bit is right".into())
}
