//! `gpuferry place`: shows each worker's GPU and cores.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::Write;

use gpuferry::placement::{Host, Placement, PlacementError, Policy, Share};
use serde_json::json;

use crate::failure::Failure;
use crate::session::Session;
use crate::table::table;

#[derive(clap::Args)]
pub struct Args {
    /// How many workers this host has, counting the CPU-only ones
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    workers: usize,

    #[command(flatten)]
    sharing: Sharing,
}

// What `place` and `run` both take. A doc comment here would replace each command's summary.
#[derive(clap::Args)]
pub struct Sharing {
    /// The part of one GPU that each worker takes, such as 0.25 or 1/3 [default: a GPU each]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    gpu_share: Option<Share>,

    /// The cores that each worker takes, such as 4 or 0.5 [default: an even part]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    cpu_share: Option<Share>,

    /// Give no GPU to the last N workers
    #[arg(
        long,
        value_name = "N",
        default_value_t = 0,
        allow_negative_numbers = true
    )]
    cpu_workers: usize,

    /// Plan with only the first N cores
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    cpus: Option<usize>,
}

impl Sharing {
    pub fn policy(&self) -> Policy {
        let mut policy = Policy::default().cpu_workers(self.cpu_workers);
        if let Some(share) = self.gpu_share {
            policy = policy.gpu_share(share);
        }
        if let Some(share) = self.cpu_share {
            policy = policy.cpu_share(share);
        }
        policy
    }

    pub fn host(&self, session: &Session) -> Result<Host, PlacementError> {
        let host = match session.simulator() {
            Some(simulator) => {
                note("planning with the simulated machine's cores, so nothing is bound");
                Host::simulated(simulator)?
            }
            None => Host::discover()?,
        };
        match self.cpus {
            Some(count) => host.with_core_count(count),
            None => Ok(host),
        }
    }
}

/// In one write, so that the lines of workers that share a terminal do not mix.
pub fn note(text: impl Display) {
    _ = std::io::stderr().write_all(format!("gpuferry: {text}\n").as_bytes());
}

pub fn failure(error: PlacementError, session: &Session) -> Failure {
    match error {
        PlacementError::Invalid { .. } => Failure::usage(error),
        PlacementError::NoGpu { .. } if session.simulator().is_none() => Failure::job(
            format_args!("{error}. To plan for a simulated machine, give --machine"),
        ),
        _ => Failure::job(error),
    }
}

pub fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let host = args
        .sharing
        .host(session)
        .map_err(|error| failure(error, session))?;
    let workers = Placement::all(&host, args.workers, &args.sharing.policy())
        .map_err(|error| failure(error, session))?;

    let mut seen = BTreeSet::new();
    let notes: Vec<&String> = workers
        .iter()
        .flat_map(Placement::notes)
        .filter(|&note| seen.insert(note))
        .collect();
    let header = ["rank", "GPU", "UUID", "NUMA node", "memory limit", "cores"];
    let mut text = table(&header, workers.iter().map(row))
        .trim_end()
        .to_owned();
    text.extend(notes.iter().map(|note| format!("\nNote: {note}.")));
    let workers: Vec<_> = workers.iter().map(object).collect();
    session.report(json!({ "workers": workers, "notes": notes }), text)
}

fn row(worker: &Placement) -> Vec<String> {
    fn cell(value: Option<impl Display>) -> String {
        value.map_or_else(|| "-".into(), |value| value.to_string())
    }
    vec![
        worker.rank().local().to_string(),
        cell(worker.cuda_ordinal()),
        cell(worker.uuid()),
        cell(worker.numa_node()),
        cell(
            worker
                .memory_limit()
                .map(|bytes| format!("{} MiB", bytes >> 20)),
        ),
        worker.cores().to_string(),
    ]
}

fn object(worker: &Placement) -> serde_json::Value {
    json!({
        "rank": worker.rank().local(),
        "gpu": worker.cuda_ordinal(),
        "uuid": worker.uuid().map(|uuid| uuid.to_string()),
        "numa_node": worker.numa_node(),
        "memory_limit": worker.memory_limit(),
        "cpus": worker.cores().as_slice(),
    })
}
