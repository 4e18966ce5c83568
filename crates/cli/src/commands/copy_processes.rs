//! `gpuferry copy --processes`: each end is this command again, as one rank of a group.

use std::time::{Duration, Instant};

use gpuferry::diagnostics::GroupTimer;
use gpuferry::{Ferry, Place, Route, Transport};
use serde_json::{Value, json};

use crate::arguments::{self, Trip, show_size};
use crate::child::{self, Running};
use crate::failure::Failure;
use crate::session::Session;

const TRANSPORTS: [Transport; 3] = [Transport::SharedMemory, Transport::Ipc, Transport::Nccl];
/// After one message to warm up, the median of this many is reported.
const TIMED_MESSAGES: usize = 3;

fn transport_of(route: Route) -> Result<Transport, Failure> {
    let found = TRANSPORTS
        .into_iter()
        .find(|transport| transport.route() == route);
    found.ok_or_else(|| {
        Failure::usage(format!(
            "processes have no {route} route; give staged, direct, nccl or auto"
        ))
    })
}

/// A handle with the transport that `--route` forces, and the two GPUs.
fn open(trip: &Trip, session: &Session) -> Result<(Ferry, [usize; 2]), Failure> {
    let mut ferry = trip.open_without_route(session.builder())?;
    if let Some(route) = trip.route() {
        ferry = ferry.with_transport(transport_of(route)?);
    }
    match arguments::ends(ferry.topology(), &trip.src, &trip.dst)? {
        (Place::Gpu(from), Place::Gpu(to)) => Ok((ferry, [from, to])),
        _ => Err(Failure::usage(
            "--processes is for a copy between GPUs; name two",
        )),
    }
}

pub fn run(trip: &Trip, session: &Session) -> Result<(), Failure> {
    let (ferry, [from, to]) = open(trip, session)?;
    let ticket = ferry.ticket()?;
    let mut ranks = Vec::new();
    for rank in 0..2 {
        let mut command = child::this_command(session, &ticket).map_err(Failure::job)?;
        command
            .arg("copy")
            .args(trip.flags_for_a_child())
            .arg(format!("--as-rank={rank}"));
        ranks.push(Running::start_on(&mut command, session).map_err(Failure::job)?);
    }
    let mut reports: Vec<Value> = Vec::new();
    for (rank, gpu) in ranks.iter_mut().zip([from, to]) {
        let said = rank.hear().and_then(|said| rank.finish().map(|()| said));
        let said = said.map_err(|error| {
            Failure::job(format!(
                "the process on GPU {gpu} failed: {}",
                error.to_string().trim_start_matches("error: ")
            ))
        })?;
        reports.push(serde_json::from_str(&said).map_err(Failure::job)?);
    }
    let receiver = &reports[1];
    let route: Route = receiver["route"].as_str().unwrap_or_default().parse()?;
    let transport = transport_of(route)?;
    let verified = receiver["verified"] == true;

    // Each process has a simulator of its own, so the time comes from both ends on one.
    let seconds = match session.simulator() {
        None => receiver["seconds"].as_f64(),
        Some(_) if transport == Transport::Nccl => None,
        Some(_) => {
            let members = [(ferry.clone(), from), (open(trip, session)?.0, to)];
            Some(
                GroupTimer::new(members)?
                    .time_message(0, 1, trip.size)?
                    .as_secs_f64(),
            )
        }
    };
    let gbs = seconds.map(|seconds| trip.size as f64 / seconds.max(1e-9) / 1e9);
    let mut json = arguments::plan_json(&ferry.with_route(route).plan(from, to, trip.size)?);
    drop(ferry);
    json["reason"] =
        format!("two processes, by {transport}; the prediction is for the same route within one")
            .into();
    json["rejected"] = json!([]);
    json["transport"] = transport.name().into();
    json["bytes"] = trip.size.into();
    json["verified"] = verified.into();
    json["seconds"] = seconds.into();
    json["gbs"] = gbs.into();
    // A group's call blocks until its bytes have moved.
    json["queuing_seconds"] = seconds.into();
    let mut contexts = vec![from.min(to), from.max(to)];
    contexts.dedup();
    json["contexts"] = contexts.into();
    let counts = |key: &str| [0, 1].map(|rank| reports[rank][key].as_u64().unwrap_or(0));
    json["pinned_bytes"] = counts("pinned_bytes").iter().sum::<u64>().into();
    for key in ["setup_seconds", "probe_seconds"] {
        json[key] = reports
            .iter()
            .filter_map(|report| report[key].as_f64())
            .fold(0.0, f64::max)
            .into();
    }

    let speed = match seconds.zip(gbs) {
        Some((seconds, gbs)) => format!("{gbs:.2} GB/s ({:.1?})", Duration::from_secs_f64(seconds)),
        None => "its time is not modelled".into(),
    };
    let verdict = if verified {
        "every byte verified"
    } else {
        "WRONG BYTES"
    };
    let mut text = format!(
        "{} from GPU {from} to GPU {to}, between two processes by {transport}: {speed}, {verdict}",
        show_size(trip.size)
    );
    let mut is_free_of_hazards = session.add_hazards(&mut json, &mut text);
    if let Some(hazards) = json["hazards"].as_u64() {
        let in_children: u64 = counts("hazards").iter().sum();
        is_free_of_hazards &= in_children == 0;
        json["hazards"] = (hazards + in_children).into();
        json["driver_calls"] = counts("driver_calls").iter().sum::<u64>().into();
        json["streams"] = counts("streams").into_iter().max().into();
    }
    session.report(json, text)?;
    Failure::unless(
        verified,
        "the link passed its probe and then delivered wrong bytes; run `gpuferry doctor`",
    )?;
    Failure::unless(
        is_free_of_hazards,
        "the simulator found hazards; please report this",
    )
}

/// Rank 0 sends, and rank 1 receives and checks. Each message has other bytes.
pub fn be_rank(trip: &Trip, session: &Session, rank: usize) -> Result<(), Failure> {
    let (ferry, gpus) = open(trip, session)?;
    let gpu = gpus[rank.min(1)];
    let mut group = ferry.join_group(&child::ticket()?, rank, 2, gpu)?;
    let mut buffer = ferry.alloc::<u8>(gpu, trip.size)?;
    let (nothing, mut no_room) = (ferry.alloc::<u8>(gpu, 0)?, ferry.alloc::<u8>(gpu, 0)?);
    let calls = || {
        session
            .simulator()
            .map_or(0, |simulator| simulator.usage().calls)
    };
    let mut report = json!({ "verified": true });
    let mut times = Vec::new();
    let mut bytes = vec![0; trip.size];
    let messages = if session.simulator().is_some() {
        2
    } else {
        1 + TIMED_MESSAGES
    };
    for message in 0..messages {
        fastrand::Rng::with_seed(message as u64).fill(&mut bytes);
        // Making and checking the bytes takes each end a while, which must count neither as the other's
        // timeout nor as the message's time.
        if rank == 0 {
            ferry.upload(&bytes, &mut buffer)?;
            group.recv_new::<u8>(1)?;
        } else {
            group.send(0, &nothing)?;
        }
        group.exchange(1 - rank, &nothing, 1 - rank, &mut no_room)?;
        let (started, calls_before) = (Instant::now(), calls());
        let receipt = if rank == 0 {
            group.send(1, &buffer)?
        } else {
            group.recv(0, &mut buffer)?
        };
        receipt.wait()?;
        times.push(started.elapsed());
        report["driver_calls"] = (calls() - calls_before).into();
        report["route"] = receipt.route().map(Route::name).into();
        if rank == 1 && ferry.to_vec(&buffer)? != bytes {
            report["verified"] = false.into();
        }
    }
    times[1..].sort();
    report["seconds"] = times[times.len() / 2].as_secs_f64().into();
    let stats = ferry.stats();
    report["pinned_bytes"] = stats.pinned_bytes.into();
    report["setup_seconds"] = stats.setup_time.as_secs_f64().into();
    report["probe_seconds"] = stats.probe_time.as_secs_f64().into();
    report["streams"] = session
        .simulator()
        .and_then(|simulator| simulator.usage().streams_by_gpu.into_iter().max())
        .into();
    // Shutting down can have hazards of its own.
    drop((group, buffer, nothing, no_room, ferry));
    report["hazards"] = session
        .simulator()
        .map(|simulator| simulator.hazards().len())
        .into();
    child::say(&report.to_string())
}
