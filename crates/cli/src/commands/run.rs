//! `gpuferry run`: becomes a command, with its own rank's GPU and cores.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use gpuferry::placement::{Placement, PlacementError, Rank, Visibility};

use super::place::{Sharing, failure, note};
use crate::failure::Failure;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// This worker's rank within its host, or with --hosts within the job [default: the launcher's]
    #[arg(long, value_name = "R", allow_negative_numbers = true)]
    rank: Option<usize>,

    /// How many workers this host has, counting the CPU-only ones [default: the launcher's]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    workers: Option<usize>,

    /// Each rank's host name, from rank 0, with commas between
    #[arg(long, value_name = "LIST", value_delimiter = ',', requires = "rank")]
    #[arg(conflicts_with = "workers")]
    hosts: Vec<String>,

    #[command(flatten)]
    sharing: Sharing,

    /// Hide every GPU but the worker's own
    #[arg(long, conflicts_with = "keep_order")]
    own_only: bool,

    /// Keep the GPUs' numbers, for a script that picks its GPU by local rank
    #[arg(long)]
    keep_order: bool,

    /// The program and its arguments, passed on as they are
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Args {
    fn rank(&self) -> Result<Rank, PlacementError> {
        let rank = match self.rank {
            Some(global) if !self.hosts.is_empty() => Rank::from_host_names(global, &self.hosts)?,
            Some(local) => Rank::new(local),
            None => Rank::from_env()?,
        };
        match self.workers {
            Some(workers) => rank.of(workers),
            None => Ok(rank),
        }
    }

    fn visibility(&self) -> Visibility {
        match (self.own_only, self.keep_order) {
            (true, _) => Visibility::OwnOnly,
            (_, true) => Visibility::KeepOrder,
            _ => Visibility::OwnFirst,
        }
    }

    fn place_and_bind(&self, session: &Session) -> Result<Placement, PlacementError> {
        let rank = self.rank()?;
        let me = Placement::new(&self.sharing.host(session)?, &rank, &self.sharing.policy())?;
        me.cores().bind_this_thread()?;
        Ok(me)
    }
}

/// Returns only if it fails.
pub fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let (program, arguments) = args
        .command
        .split_first()
        .ok_or_else(|| Failure::usage("give a command after --"))?;
    let me = args
        .place_and_bind(session)
        .map_err(|error| failure(error, session))?;
    for text in me.notes() {
        note(text);
    }
    warn_of_local_rank(&me, args.keep_order);

    let error = Command::new(program)
        .args(arguments)
        .envs(me.child_env(args.visibility()))
        .exec();
    Err(Failure::job(format_args!(
        "cannot run {program:?}: {error}; check its name, its permissions and PATH"
    )))
}

/// Scripts written for torchrun nearly all call `set_device(LOCAL_RANK)`.
fn warn_of_local_rank(me: &Placement, keep_order: bool) {
    let local_rank = std::env::var("LOCAL_RANK")
        .ok()
        .and_then(|rank| rank.parse::<usize>().ok());
    let (Some(rank), Some(own)) = (local_rank, me.cuda_ordinal()) else {
        return;
    };
    let ordinal = if keep_order { own } else { 0 };
    if rank != ordinal {
        let or_else = if own == rank {
            ", or give --keep-order"
        } else {
            ""
        };
        note(format_args!(
            "LOCAL_RANK is {rank}, but this worker's GPU is device {ordinal}; if the script picks its GPU by LOCAL_RANK, use GPUFERRY_ORDINAL instead{or_else}"
        ));
    }
}
