//! The checks that need processes of their own, which are this command again.

use std::io::{self, Write};
use std::process::Command;

use gpuferry::diagnostics::Outcome;
use gpuferry::placement::Host;
use gpuferry::sim::Machine;
use gpuferry::{Error, Ticket, Topology};

use super::Check;
use super::process::{MARK, Running};
use crate::failure::Failure;
use crate::session::Session;

const MESSAGE_BYTES: usize = (8 << 20) + 1;

fn start(session: &Session, part: &[&str], environment: &[(&str, &str)]) -> io::Result<Running> {
    let mut command = Command::new(std::env::current_exe()?);
    // A fault may name a GPU that the child's own mask hides.
    let is_masked = environment
        .iter()
        .any(|(name, _)| *name == "CUDA_VISIBLE_DEVICES");
    command
        .arg("selftest")
        .args(session.flags_for_a_child().filter(|_| !is_masked))
        .args(session.machine().map(|_| "--machine=-"))
        .arg("--as-child")
        .args(part);
    command.envs(environment.iter().copied());
    Running::start(
        &mut command,
        &session.machine().map(Machine::to_toml).unwrap_or_default(),
    )
}

pub fn two_ranks(session: &Session, topology: &Topology) -> Check {
    let name = "two ranks in two processes".to_owned();
    if let Err(error @ Error::Unavailable { .. }) =
        session.builder().build().and_then(|ferry| ferry.ticket())
    {
        return (name, Outcome::Skipped, error.to_string());
    }
    let (far, near) = topology.most_distant_pair();
    // NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
    let apart = |host| {
        if far == near {
            vec![
                ("NCCL_HOSTID", host),
                ("NCCL_NET", "Socket"),
                ("NCCL_SOCKET_IFNAME", "lo"),
                ("NCCL_P2P_DISABLE", "1"),
                ("NCCL_SHM_DISABLE", "1"),
            ]
        } else {
            Vec::new()
        }
    };
    let exchange = || {
        let mut first = start(session, &["rank", &far.to_string()], &apart("gpuferry-0"))?;
        let mut second = start(
            session,
            &["rank", &near.to_string(), &first.hear()?],
            &apart("gpuferry-1"),
        )?;
        second.finish().and_then(|()| first.finish())
    };
    match exchange() {
        Ok(()) => (
            name,
            Outcome::Passed,
            format!("GPUs {far} and {near} exchanged every byte, and refused lengths that differ"),
        ),
        Err(error) => (name, Outcome::Failed, error.to_string()),
    }
}

/// Placement reads the mask without asking the driver, so the two must agree on odd ones.
pub fn masks(session: &Session) -> Check {
    let name = "driver rule: how CUDA_VISIBLE_DEVICES is read".to_owned();
    let counts = |mask: &str| {
        start(session, &["count"], &[("CUDA_VISIBLE_DEVICES", mask)])?
            .hear()
            .map(|counts| (mask.to_owned(), counts))
    };
    match ["0", " 0", "0x", "0,0", "0,999,0", "-1,0", ""]
        .into_iter()
        .map(counts)
        .collect::<io::Result<Vec<_>>>()
    {
        Err(error) => (name, Outcome::Failed, error.to_string()),
        Ok(seen) => {
            let agree = seen.iter().all(|(_, counts)| {
                counts
                    .split_once('/')
                    .is_some_and(|(driver, ours)| driver == ours)
            });
            let seen: Vec<String> = seen
                .iter()
                .map(|(mask, counts)| format!("{mask:?} {counts}"))
                .collect();
            (
                name,
                if agree {
                    Outcome::Passed
                } else {
                    Outcome::Failed
                },
                format!("GPUs shown by the driver/expected: {}", seen.join(", ")),
            )
        }
    }
}

fn say(text: &str) -> Result<(), Failure> {
    writeln!(io::stdout(), "{MARK}{text}").map_err(Failure::job)
}

/// The child's side.
pub fn play(part: &[String], session: &Session) -> Result<(), Failure> {
    let unknown = || Failure::usage("--as-child is for selftest's own use");
    match part {
        [_count] => {
            // Ours first, since it would ask a driver that has already started.
            let expected = session
                .simulator()
                .map_or_else(Host::discover, Host::simulated)
                .map_or(0, |host| host.gpu_count());
            say(&format!(
                "{}/{expected}",
                session
                    .builder()
                    .build()
                    .map_or(0, |ferry| ferry.topology().gpus().len())
            ))
        }
        [_rank, gpu, ticket @ ..] => {
            let ticket = ticket
                .first()
                .map(|text| serde_json::from_str::<Vec<u8>>(text))
                .transpose()
                .map_err(|_| unknown())?;
            be_rank(session, gpu.parse().map_err(|_| unknown())?, ticket)
        }
        [] => Err(unknown()),
    }
}

/// Rank 0 is the one that is given no ticket.
fn be_rank(session: &Session, gpu: usize, ticket: Option<Vec<u8>>) -> Result<(), Failure> {
    let (ferry, rank) = (session.builder().build()?, usize::from(ticket.is_some()));
    let ticket = ticket.map_or_else(|| ferry.ticket(), |bytes| Ticket::from_bytes(&bytes))?;
    say(&serde_json::Value::from(ticket.to_bytes()).to_string())?;
    let (mut group, peer) = (ferry.join_group(&ticket, rank, 2, gpu)?, 1 - rank);
    let message = |rank: usize| {
        let mut bytes = vec![0u8; MESSAGE_BYTES];
        fastrand::Rng::with_seed(rank as u64).fill(&mut bytes);
        bytes
    };
    let (mut src, mut dst) = (
        ferry.alloc(gpu, MESSAGE_BYTES)?,
        ferry.alloc(gpu, MESSAGE_BYTES)?,
    );
    ferry.upload(&message(rank), &mut src)?;
    match group.exchange(peer, &src.view(rank..)?, peer, &mut dst) {
        Err(Error::LengthMismatch { .. }) => {}
        outcome => {
            return Err(Failure::job(format!(
                "lengths that differ gave {outcome:?}"
            )));
        }
    }
    group.exchange(peer, &src, peer, &mut dst)?;
    if ferry.to_vec(&dst)? == message(peer) {
        Ok(())
    } else {
        Err(Failure::job("the other rank's bytes arrived wrong"))
    }
}
