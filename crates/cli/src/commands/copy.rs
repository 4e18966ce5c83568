//! `gpuferry copy`.

use std::fmt::Write;
use std::path::PathBuf;

use gpuferry::diagnostics::Trial;
use gpuferry::{Place, Topology};

use super::copy_processes;
use crate::arguments::{self, Shape, Trip, show_size};
use crate::failure::Failure;
use crate::files::{check_writable, write_file};
use crate::pictures;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    trip: Trip,
    /// Copy in both directions at once, and add the two speeds
    #[arg(long)]
    both_ways: bool,
    #[command(flatten)]
    shape: Shape,
    /// Time the copy while a transfer of this size, between the same ends, is in flight
    #[arg(long, value_name = "SIZE", value_parser = arguments::size)]
    behind: Option<usize>,
    /// Write a timeline of the chunks, which ui.perfetto.dev opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Run each end in a process of its own
    #[arg(long, conflicts_with_all = ["buffers", "blocks", "rows", "replay", "behind", "trace"])]
    processes: bool,
    /// Be one of those processes
    #[arg(long, hide = true)]
    as_rank: Option<usize>,
}

/// The copy to make, and its ends in words.
fn trial(args: &Args, topology: &Topology) -> Result<(Trial, String), Failure> {
    if args.trip.is_broadcast() {
        return broadcast(args, topology);
    }
    let (src, dst) = arguments::ends(topology, &args.trip.src, &args.trip.dst)?;
    let mut trial = args.shape.apply(Trial::new(src, dst, args.trip.size));
    let mut journey = format!("from {src} to {dst}");
    if args.both_ways {
        trial = trial.alongside(dst, src);
        journey += ", and back at the same time";
    }
    if args.shape.replay {
        journey += ", replayed";
    }
    if let Some(bytes) = args.behind {
        trial = trial.behind(bytes);
        journey += &format!(", behind {}", show_size(bytes));
    }
    Ok((trial, journey))
}

fn broadcast(args: &Args, topology: &Topology) -> Result<(Trial, String), Failure> {
    let Trip { src, dst, size, .. } = &args.trip;
    if args.both_ways || !args.shape.is_plain() || args.behind.is_some() {
        return Err(Failure::usage(
            "--both-ways, --buffers, --blocks, --rows, --replay and --behind are for one destination, not a list",
        ));
    }
    let (src, mut gpus) = (
        arguments::place(topology, src)?,
        arguments::gpus(topology, dst)?,
    );
    gpus.retain(|&gpu| dst != "all" || Place::Gpu(gpu) != src);
    if gpus.is_empty() {
        return Err(Failure::usage(
            "there is no other GPU to broadcast to; copy from host instead",
        ));
    }
    Ok((
        Trial::broadcast(src, &gpus, *size),
        format!("from {src} to GPUs {gpus:?}"),
    ))
}

pub fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    if let Some(rank) = args.as_rank {
        return copy_processes::be_rank(&args.trip, args.both_ways, session, rank);
    } else if args.processes && args.trip.is_broadcast() {
        return Err(Failure::usage(
            "--processes is for one destination, not a list",
        ));
    } else if args.processes {
        return copy_processes::run(&args.trip, args.both_ways, session);
    }
    if let Some(path) = &args.trace {
        check_writable(path)?;
    }
    let ferry = args.trip.open(session.builder())?;
    let (trial, journey) = trial(args, ferry.topology())?;
    let measured = trial.run(&ferry)?;
    let stats = ferry.stats();
    let usage = session.simulator().map(|simulator| simulator.usage());
    if let Some(path) = &args.trace {
        write_file(
            path,
            pictures::trace(&trial.timeline(&ferry)?, &session.provenance()).to_string(),
        )?;
    }
    // Shutting down can have hazards of its own.
    drop(ferry);

    let plan = measured.plan.as_ref().expect("only a baseline has no plan");
    let mut json = arguments::plan_json(plan);
    json["bytes"] = measured.bytes.into();
    json["verified"] = measured.verified.into();
    json["checked"] = plan.is_checked().into();
    json["seconds"] = measured.time.as_secs_f64().into();
    json["gbs"] = measured.gbs().into();
    json["queuing_seconds"] = measured.queuing_time.as_secs_f64().into();
    if let Some(usage) = usage {
        json["driver_calls"] = measured.driver_calls.into();
        json["streams"] = usage.streams_by_gpu.into_iter().max().into();
    }
    json["contexts"] = stats.contexts.clone().into();
    json["pinned_bytes"] = stats.pinned_bytes.into();
    json["setup_seconds"] = stats.setup_time.as_secs_f64().into();
    json["probe_seconds"] = stats.probe_time.as_secs_f64().into();

    let shape = args.shape.describe(measured.bytes);
    let mut text = format!(
        "{}{shape} {journey}: {:.2} GB/s ({:.1?}), {}\n{plan}\nContexts on GPUs {:?}; {} pinned. Setting up took {:.1?}, and probing {:.1?}.",
        show_size(measured.bytes),
        measured.gbs(),
        measured.time,
        if measured.verified {
            "every byte verified"
        } else {
            "WRONG BYTES"
        },
        stats.contexts,
        show_size(stats.pinned_bytes),
        stats.setup_time,
        stats.probe_time,
    );
    if let Some(is_graph) = measured.is_graph {
        json["graph"] = is_graph.into();
        let how = if is_graph {
            "launched one graph"
        } else {
            "queued every step, since this copy cannot be a graph"
        };
        _ = write!(
            text,
            "\nEach replay {how}, and took the host {:.1?}.",
            measured.queuing_time
        );
    }
    if let Some((bytes, time)) = args.behind.zip(measured.behind_time) {
        let gbs = bytes as f64 / time.as_nanos().max(1) as f64;
        json["behind_seconds"] = time.as_secs_f64().into();
        json["behind_gbs"] = gbs.into();
        _ = write!(
            text,
            "\nThe transfer that it ran behind reached {gbs:.2} GB/s ({time:.1?})."
        );
    }
    let is_free_of_hazards = session.add_hazards(&mut json, &mut text);
    session.report(json, text)?;
    Failure::unless(
        measured.verified,
        "the route passed its probe and then delivered wrong bytes; run `gpuferry doctor`, and set GPUFERRY_VERIFY=1",
    )?;
    Failure::unless(
        is_free_of_hazards,
        "the simulator found hazards; please report this",
    )
}
