//! `gpuferry run`: becomes a command, with its own rank's GPU and cores.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use gpuferry::placement::{Host, Placement, PlacementError, Rank, Visibility};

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
    #[arg(long, group = "numbering")]
    own_only: bool,

    /// Make the worker's GPU device 0, also under a launcher whose scripts pick theirs by local rank
    #[arg(long, group = "numbering")]
    own_first: bool,

    /// Keep the GPUs' numbers
    #[arg(long, group = "numbering")]
    keep_order: bool,

    /// The program and its arguments, passed on as they are
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Args {
    fn rank(&self, host: &Host) -> Result<Rank, PlacementError> {
        let rank = match self.rank {
            Some(global) if !self.hosts.is_empty() => Rank::from_host_names(global, &self.hosts)?,
            Some(local) => Rank::new(local),
            None => Rank::from_env_on(host)?,
        };
        match self.workers {
            Some(workers) => rank.of(workers),
            None => Ok(rank),
        }
    }

    fn visibility(&self) -> Visibility {
        match (self.own_only, self.own_first, self.keep_order) {
            (true, ..) => Visibility::OwnOnly,
            (_, true, _) => Visibility::OwnFirst,
            (.., true) => Visibility::KeepOrder,
            _ => Visibility::default(),
        }
    }

    fn place_and_bind(&self, session: &Session) -> Result<Placement, PlacementError> {
        let host = self.sharing.host(session)?;
        let me = Placement::new(&host, &self.rank(&host)?, &self.sharing.policy())?;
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
    let variables = me.child_env(args.visibility());
    warn_of_local_rank(&variables);

    let error = Command::new(program).args(arguments).envs(variables).exec();
    Err(Failure::cannot_run(program, &error))
}

/// Scripts written for torchrun nearly all call `set_device(LOCAL_RANK)`. That is wrong under a flag
/// that numbers the GPUs otherwise, and for a rank that is beyond the visible GPUs.
fn warn_of_local_rank(variables: &[(String, String)]) {
    let number = |text: &str| text.parse::<usize>().ok();
    let rank = std::env::var("LOCAL_RANK").ok();
    let ordinal = variables
        .iter()
        .find(|(name, _)| name == "GPUFERRY_ORDINAL");
    if let Some(rank) = rank.as_deref().and_then(number)
        && let Some(ordinal) = ordinal.and_then(|(_, value)| number(value))
        && rank != ordinal
    {
        note(format_args!(
            "LOCAL_RANK is {rank}, but this worker's GPU is device {ordinal}; if the script picks its GPU by LOCAL_RANK, use GPUFERRY_ORDINAL instead"
        ));
    }
}
