//! `gpuferry copy --processes`: each end is this command again, as one rank of a group.

use std::time::{Duration, Instant};

use gpuferry::diagnostics::GroupTimer;
use gpuferry::{Ferry, Place, Route, Transport};
use serde_json::json;

use crate::arguments::{self, Trip, show_size, transport_of};
use crate::child;
use crate::failure::Failure;
use crate::session::Session;

/// After one message to warm up, the median of this many is reported.
const TIMED_MESSAGES: usize = 3;

/// A handle with the transport that `--route` forces, and the two GPUs.
fn open(trip: &Trip, session: &Session) -> Result<(Ferry, [usize; 2]), Failure> {
    let ferry = trip.open_for_a_group(session.builder())?;
    match arguments::ends(ferry.topology(), &trip.src, &trip.dst)? {
        (Place::Gpu(from), Place::Gpu(to)) => Ok((ferry, [from, to])),
        _ => Err(Failure::usage(
            "--processes is for a copy between GPUs; name two",
        )),
    }
}

pub fn run(trip: &Trip, both_ways: bool, session: &Session) -> Result<(), Failure> {
    let (ferry, [from, to]) = open(trip, session)?;
    let mut flags = trip.flags_for_a_child();
    flags.extend(both_ways.then(|| "--both-ways".into()));
    let reports = child::run_ranks(session, &ferry.ticket()?, &flags, &[from, to])?;
    let receiver = &reports[1];
    let route: Route = receiver["route"].as_str().unwrap_or_default().parse()?;
    let transport = transport_of(route)?;
    let verified = reports.iter().all(|report| report["verified"] == true);

    // Each process has a simulator of its own, so the time comes from both ends on one.
    let seconds = match session.simulator() {
        None => reports[usize::from(!both_ways)..]
            .iter()
            .filter_map(|report| report["seconds"].as_f64())
            .reduce(f64::max),
        Some(_) if transport == Transport::Nccl => None,
        Some(_) => {
            let members = [(ferry.clone(), from), (open(trip, session)?.0, to)];
            let mut timer = GroupTimer::new(members)?;
            let time = if both_ways {
                timer.time_exchange(0, 1, trip.size)?
            } else {
                timer.time_message(0, 1, trip.size)?
            };
            Some(time.as_secs_f64())
        }
    };
    let total_bytes = trip.size * (1 + usize::from(both_ways));
    let gbs = seconds.map(|seconds| total_bytes as f64 / seconds.max(1e-9) / 1e9);
    let mut json = arguments::plan_json(&ferry.with_route(route).plan(from, to, trip.size)?);
    drop(ferry);
    json["reason"] =
        format!("two processes, by {transport}; the prediction is for the same route within one")
            .into();
    json["rejected"] = json!([]);
    json["transport"] = transport.name().into();
    json["bytes"] = trip.size.into();
    json["verified"] = verified.into();
    json["checked"] = receiver["checked"].clone();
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
        "{} from GPU {from} to GPU {to}{}, between two processes by {transport}: {speed}, {verdict}",
        show_size(trip.size),
        if both_ways {
            ", and back at the same time"
        } else {
            ""
        }
    );
    let mut is_free_of_hazards = session.add_hazards(&mut json, &mut text);
    if let Some(hazards) = json["hazards"].as_u64() {
        let in_children: u64 = counts("hazards").iter().sum();
        is_free_of_hazards &= in_children == 0;
        json["hazards"] = (hazards + in_children).into();
        json["driver_calls"] = counts("driver_calls").into_iter().max().into();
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

/// Rank 0 sends, and rank 1 receives and checks; or both do both. Each message has other bytes.
pub fn be_rank(
    trip: &Trip,
    both_ways: bool,
    session: &Session,
    rank: usize,
) -> Result<(), Failure> {
    let (ferry, gpus) = open(trip, session)?;
    let gpu = gpus[rank.min(1)];
    let mut group = ferry.join_group(&child::ticket()?, rank, 2, gpu)?;
    let (sends, receives) = (both_ways || rank == 0, both_ways || rank == 1);
    let buffer = |is_used: bool| ferry.alloc::<u8>(gpu, if is_used { trip.size } else { 0 });
    let (mut src, mut dst) = (buffer(sends)?, buffer(receives)?);
    let (nothing, mut no_room) = (ferry.alloc::<u8>(gpu, 0)?, ferry.alloc::<u8>(gpu, 0)?);
    let calls = || {
        session
            .simulator()
            .map_or(0, |simulator| simulator.usage().calls)
    };
    let mut report = json!({ "verified": true, "checked": group.is_checked() });
    let mut times = Vec::new();
    let mut bytes = vec![0; trip.size];
    let messages = if session.simulator().is_some() {
        2
    } else {
        1 + TIMED_MESSAGES
    };
    for message in 0..messages {
        let mut make_bytes = |sender: usize| {
            fastrand::Rng::with_seed((2 * message + sender) as u64).fill(&mut bytes);
            if sender == rank {
                ferry.upload(&bytes, &mut src).map(drop)
            } else {
                Ok(())
            }
        };
        if sends {
            make_bytes(rank)?;
        }
        if receives {
            make_bytes(1 - rank)?;
        }
        // Making and checking the bytes takes each end a while, which must count neither as the other's
        // timeout nor as the message's time.
        if rank == 0 {
            group.recv_new::<u8>(1)?;
        } else {
            group.send(0, &nothing)?;
        }
        group.exchange(1 - rank, &nothing, 1 - rank, &mut no_room)?;
        let (started, calls_before) = (Instant::now(), calls());
        let receipt = match (sends, receives) {
            (true, true) => group.exchange(1 - rank, &src, 1 - rank, &mut dst)?,
            (true, false) => group.send(1, &src)?,
            (false, _) => group.recv(0, &mut dst)?,
        };
        receipt.wait()?;
        times.push(started.elapsed());
        report["driver_calls"] = (calls() - calls_before).into();
        report["route"] = receipt.route().map(Route::name).into();
        if receives && ferry.to_vec(&dst)? != bytes {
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
    drop((group, src, dst, nothing, no_room, ferry));
    report["hazards"] = session
        .simulator()
        .map(|simulator| simulator.hazards().len())
        .into();
    child::say(&report.to_string())
}
