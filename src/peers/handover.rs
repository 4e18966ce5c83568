//! Lets the ranks of an NCCL program agree on whether they form a group, or are handed over to NVIDIA's library.
//!
//! They meet as a group's members do, but touch no GPU.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use super::invitation::Invitation;
use super::joining::{Joining, WAIT_BEFORE_ASKING, next_question, pause, share_new_id};
use super::network::Client;
use super::rendezvous::Rendezvous;
use super::sockets::Rounds;
use crate::device::cancellation;
use crate::driver::UniqueId;
use crate::driver::rank_program::MOST_RANKS;
use crate::engine::Engine;
use crate::error::{Error, Result};

/// A maker that a rank on another host has asked in vain so many times in a row is taken to have exited.
const MOST_UNANSWERED: usize = 60;
const WAIT_BEFORE_WARNING: Duration = Duration::from_secs(60);

/// What a rank says of itself.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Facts {
    gpu_uuid: [u8; 16],
    is_on_an_nvswitch: u8,
    prefers_the_faster: u8,
}

/// Gives the id with which NCCL is to serve the ranks, if it is, and the reason for the choice.
pub(crate) fn decide_on_handover(
    engine: &Arc<Engine>,
    &Invitation { secret, maker }: &Invitation,
    (rank, size, gpu): (usize, usize, usize),
    prefers_the_faster: bool,
) -> Result<(Option<UniqueId>, String)> {
    let (own_gpu, driver) = (engine.router.topology.gpu(gpu)?, &engine.runtime().driver);
    let joining = Joining {
        engine,
        scope: &engine.runtime().scope(),
        rank,
        size,
        gpu,
        forced: None,
        lets_kernels_share_a_gpu: false,
    };
    let mut rendezvous = Rendezvous::open(secret, driver.system().host_id(), rank, size)?;
    let mut client = Client::new(secret, maker, rank, size);
    if let Some(id) = joining.find_all_or_get_an_id(&mut rendezvous, &mut client)? {
        return Ok((Some(id), "they are on several hosts".into()));
    }

    let connections = rendezvous.into_connections();
    let mut rounds = Rounds::new(&connections, engine.peer_timeout);
    let ours = Facts {
        gpu_uuid: own_gpu.uuid().to_bytes(),
        is_on_an_nvswitch: (own_gpu.nvswitch_links() > 0).into(),
        prefers_the_faster: prefers_the_faster.into(),
    };
    let mut all = rounds.swap(|_| ours)?;
    all.push(ours);
    all.sort_by_key(|facts| facts.gpu_uuid);
    // NCCL refuses two ranks on one GPU.
    let share_a_gpu = all.windows(2).any(|two| two[0].gpu_uuid == two[1].gpu_uuid);
    let reason = if size > MOST_RANKS {
        format!("they are more than {MOST_RANKS}")
    } else if size == 1 || share_a_gpu || all.iter().any(|facts| facts.is_on_an_nvswitch == 0) {
        return Ok((
            None,
            "they are on one host, with no NVSwitch between them".into(),
        ));
    } else if all.iter().any(|facts| facts.prefers_the_faster == 0) {
        return Ok((
            None,
            "they are on one host, and were asked to stay despite their NVSwitch".into(),
        ));
    } else {
        "an NVSwitch joins them, on which NCCL is faster".into()
    };

    let mut failure = driver.nccl().err();
    let role = (rank == 0, failure.is_none());
    let note = |error: Error| failure = Some(error.to_string());
    if let Some(id) = share_new_id(&mut rounds, &**driver, role, note)? {
        return Ok((Some(id), reason));
    }
    let failure = failure.unwrap_or_else(|| "another rank has no NCCL; see its own output".into());
    match size > MOST_RANKS {
        true => Err(Error::unavailable(format!(
            "{size} ranks need NVIDIA's library, since {reason}, but {failure}"
        ))),
        false => Ok((None, format!("{reason}, but {failure}"))),
    }
}

impl Joining<'_> {
    /// `None` once every rank has been found on this host. The maker gives an id only if some rank is on another.
    fn find_all_or_get_an_id(
        &self,
        rendezvous: &mut Rendezvous,
        maker: &mut Client,
    ) -> Result<Option<UniqueId>> {
        let (driver, timeout) = (&*self.engine.runtime().driver, self.engine.peer_timeout);
        let (started, mut ask_at) = (Instant::now(), WAIT_BEFORE_ASKING.min(timeout / 4));
        let mut has_warned = false;
        loop {
            let is_late = || started.elapsed() > timeout;
            let looked = rendezvous.advance(|| is_late() || cancellation::check().is_err());
            if looked.is_ok() && rendezvous.has_everyone() {
                return Ok(None);
            } else if let Err(lost) = looked.and_then(|()| rendezvous.check_nobody_is_lost()) {
                // A rank that has been given the id waits for nobody.
                return maker.ask(driver, false)?.ok_or(lost).map(Some);
            }
            cancellation::check()?;
            let is_apart = (maker.first_rank).is_some_and(|rank| !rendezvous.has_found(rank));
            if is_late() {
                return Err(self.timed_out(rendezvous, maker));
            } else if is_apart && maker.unanswered > MOST_UNANSWERED {
                return Err(Error::unavailable(
                    "the ranks are on several hosts, and the process that made their id has stopped answering; see its own output",
                ));
            } else if started.elapsed() >= ask_at {
                ask_at = next_question(started.elapsed());
                if let Some(id) = maker.ask(driver, is_apart)? {
                    return Ok(Some(id));
                }
            }
            if started.elapsed() > WAIT_BEFORE_WARNING && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!(
                    "rank {} is still waiting for the others; if some are on another host, check NCCL_SOCKET_IFNAME and the firewall",
                    self.rank
                );
            }
            pause(started.elapsed());
        }
    }
}
