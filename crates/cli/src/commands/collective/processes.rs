//! `gpuferry collective --processes`: a rank for each member.
//!
//! On real GPUs each rank is this command again. Simulated ranks are threads of this process, each with
//! its own time, since processes that each had a simulator would share no links.

use std::time::Duration;

use gpuferry::diagnostics::{GroupTimer, RankMeasurement};
use gpuferry::{Ferry, Route};
use serde_json::{Value, json};

use super::sweep::{Args, Findings};
use crate::arguments;
use crate::child;
use crate::failure::Failure;
use crate::pictures;
use crate::session::{Session, progress_bar};

/// The library refuses more too, but only once the ranks have been started.
const MOST_MEMBERS: usize = 16;

/// A handle for one rank, and every member's GPU.
fn open(args: &Args, session: &Session) -> Result<(Ferry, Vec<usize>), Failure> {
    if args.routing.route() == Some(Route::Nccl) && session.simulator().is_some() {
        return Err(Failure::usage(
            "NCCL's time between processes is not simulated; give --route staged, direct or auto",
        ));
    }
    let ferry = args.routing.open_for_a_group(session.builder())?;
    let gpus = arguments::gpus(ferry.topology(), &args.gpus)?;
    if !(1..=MOST_MEMBERS).contains(&gpus.len()) {
        return Err(Failure::usage(format!(
            "a collective has from 1 to {MOST_MEMBERS} members, not {}; name them with --gpus",
            gpus.len()
        )));
    }
    Ok((ferry, gpus))
}

fn to_json(measured: &RankMeasurement) -> Value {
    json!({
        "seconds": measured.time.as_secs_f64(),
        "queuing_seconds": measured.queuing_time.as_secs_f64(),
        "driver_calls": measured.driver_calls,
        "route": measured.route.map(Route::name),
        "by_kernels": measured.is_by_kernels,
        "graph": measured.is_graph,
        "wrong_elements": measured.wrong_elements,
        "digest": measured.digest,
    })
}

fn from_json(json: &Value) -> Option<RankMeasurement> {
    let time = |key: &str| Duration::try_from_secs_f64(json[key].as_f64()?).ok();
    let mut measured = RankMeasurement::default();
    measured.time = time("seconds")?;
    measured.queuing_time = time("queuing_seconds")?;
    measured.driver_calls = json["driver_calls"].as_u64();
    measured.route = json["route"].as_str().and_then(|name| name.parse().ok());
    measured.is_by_kernels = json["by_kernels"].as_bool()?;
    measured.is_graph = json["graph"].as_bool()?;
    measured.wrong_elements = json["wrong_elements"].as_u64()? as usize;
    measured.digest = json["digest"].as_u64()?;
    Some(measured)
}

/// Runs the timer's members, whose handles are `ferries`, and gives a report for each.
fn run_members(
    args: &Args,
    session: &Session,
    gpus: &[usize],
    ferries: &[Ferry],
    mut timer: GroupTimer,
) -> Result<Vec<Value>, Failure> {
    let sizes = args.sizes();
    let mut sweeps = vec![Vec::new(); ferries.len()];
    for &bytes in progress_bar(sizes.len()).wrap_iter(sizes.iter()) {
        let ranks = args.trial(gpus, bytes).run_in_group(&mut timer)?;
        for (sweep, measured) in sweeps.iter_mut().zip(&ranks) {
            sweep.push(to_json(measured));
        }
    }
    let mut reports = Vec::new();
    for (sweep, ferry) in sweeps.into_iter().zip(ferries) {
        let stats = ferry.stats();
        reports.push(json!({ "sweep": sweep, "contexts": stats.contexts, "pinned_bytes": stats.pinned_bytes }));
    }
    let largest = args.trial(gpus, sizes[sizes.len() - 1]);
    if args.steps {
        reports[0]["steps"] = largest.steps_in_group(&mut timer)?.into();
    }
    if args.trace.is_some() {
        for (report, spans) in reports
            .iter_mut()
            .zip(largest.timelines_in_group(&mut timer)?)
        {
            report["trace"] = pictures::trace(&spans, &session.provenance());
        }
    }
    Ok(reports)
}

pub fn measure(args: &Args, session: &Session) -> Result<Findings, Failure> {
    let (ferry, gpus) = open(args, session)?;
    let reports = if session.simulator().is_some() {
        let mut ferries = Vec::new();
        for _ in &gpus {
            ferries.push(open(args, session)?.0);
        }
        let timer = GroupTimer::new(ferries.iter().cloned().zip(gpus.iter().copied()))?;
        run_members(args, session, &gpus, &ferries, timer)?
    } else {
        child::run_ranks(session, &ferry.ticket()?, &args.flags_for_a_child(), &gpus)?
    };

    let mut rows = Vec::new();
    for (index, bytes) in args.sizes().into_iter().enumerate() {
        let ranks = reports
            .iter()
            .map(|report| from_json(&report["sweep"][index]));
        let ranks: Vec<RankMeasurement> = ranks
            .collect::<Option<_>>()
            .ok_or_else(|| Failure::job("a rank's report cannot be read; please report this"))?;
        rows.push((bytes, args.trial(&gpus, bytes).summarize(&ferry, &ranks)?));
    }
    let count = |value: &Value| value.as_u64().unwrap_or(0) as usize;
    let of_ranks = reports
        .iter()
        .filter_map(|report| report["contexts"].as_array());
    let mut contexts: Vec<usize> = of_ranks.flatten().map(count).collect();
    contexts.sort_unstable();
    contexts.dedup();
    let traces = reports.iter().map(|report| &report["trace"]);
    Ok(Findings {
        steps: reports[0]["steps"].as_str().map(String::from),
        gpus,
        rows,
        contexts,
        pinned_bytes: reports
            .iter()
            .map(|report| count(&report["pinned_bytes"]))
            .sum(),
        trace: args
            .trace
            .is_some()
            .then(|| pictures::trace_of_ranks(traces)),
    })
}

pub fn be_rank(args: &Args, session: &Session, rank: usize) -> Result<(), Failure> {
    let ticket = child::ticket()?;
    let (ferry, gpus) = open(args, session)?;
    let gpu = gpus[rank.min(gpus.len() - 1)];
    let timer = GroupTimer::of_rank(ferry.join_group(&ticket, rank, gpus.len(), gpu)?);
    let reports = run_members(args, session, &gpus, &[ferry], timer)?;
    child::say(&reports[0].to_string())
}
