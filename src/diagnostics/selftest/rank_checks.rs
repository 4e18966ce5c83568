//! The conformance suite's checks of the rank kernel: two ranks against each other, which one GPU is enough for.

use std::sync::Arc;
use std::time::Duration;

use half::bf16;

use super::verdict::{Verdict, has_right_bits, slot_bytes};
use crate::api::{Builder, Collective, Ferry};
use crate::diagnostics::{CollectiveTrial, GroupTimer};
use crate::driver::comes_true;
use crate::error::{Error, Result};
use crate::reduce::Reduction;
use crate::route::{Runner, Transport};

/// Unless a timeout is set, a kernel waits ten minutes for its peer.
const TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_SHUTDOWN: Duration = Duration::from_secs(1);
/// It has a ragged end.
const SMALL_BYTES: usize = 2002;
const MIDDLE_BYTES: usize = 300_004;
/// Copy engines carry a call of so many rings' slots, in several chunks.
const LARGE_SLOTS: usize = 2;

/// Waits until the instances' streams are gone, which their own threads may keep for a moment. Otherwise the next
/// ranks could be given one hardware queue.
pub(super) fn shut_down<const N: usize>(handles: [Ferry; N]) {
    let runtimes = handles.map(|ferry| Arc::downgrade(ferry.engine.runtime()));
    comes_true(LONGEST_SHUTDOWN, || {
        runtimes.iter().all(|runtime| runtime.strong_count() == 0)
    });
}

/// Forms the group. It is a failure if a GPU can run the kernel and the ranks do not.
fn join(ferry: &Ferry, gpus: [usize; 2], transport: Transport) -> Result<GroupTimer> {
    for gpu in gpus {
        ferry.engine.room_for_rank_kernels(gpu)?;
    }
    let members = gpus.map(|gpu| (ferry.with_transport(transport), gpu));
    let timer = GroupTimer::new(members)?;
    match timer.members[0].check_runner(Runner::Kernels) {
        Err(reason) => Err(Error::invalid(reason.to_string())),
        Ok(()) => Ok(timer),
    }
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
    let verdict = join(&ferry, gpus, transport)
        .and_then(|mut timer| run_trials(&mut timer, gpus, is_in_a_graph));
    shut_down([ferry]);
    verdict
}

fn run_trials(timer: &mut GroupTimer, gpus: [usize; 2], is_in_a_graph: bool) -> Verdict {
    let ferry = timer.members[0].ferry.clone();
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
        let ranks = match trial.run_in_group(timer) {
            // They have met in their probe, on other streams.
            Err(late) if gpus[0] == gpus[1] && matches!(late.origin(), Error::Timeout { .. }) => {
                return Err(Error::unavailable(
                    "the ranks did not meet, as when the driver gives both one hardware queue; set CUDA_DEVICE_MAX_CONNECTIONS=32",
                ));
            }
            ranks => ranks?,
        };
        has_right_bits(&collective, &trial.summarize(&ferry, &ranks)?)?;
    }
    Ok("every bit is right".into())
}
