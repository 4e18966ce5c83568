//! `gpuferry collective`.

mod processes;
mod sweep;

use std::fmt::Write;

use gpuferry::Plan;
use gpuferry::diagnostics::CollectiveMeasurement;
use serde_json::{Value, json};

use crate::arguments::{self, name_of, show_size};
use crate::failure::Failure;
use crate::files::{check_writable, write_file};
use crate::pictures;
use crate::session::{Session, progress_bar};
pub use sweep::Args;
use sweep::{Findings, Row, route_names};

/// A group has a route, and no plan.
fn reason(measured: &CollectiveMeasurement) -> Option<String> {
    if let Some(plan) = &measured.plan {
        return Some(plan.reason().into());
    }
    let transport = arguments::transport_of(*measured.routes.first()?).ok()?;
    let runner = if measured.is_by_kernels {
        "a kernel"
    } else {
        "a rank"
    };
    Some(format!("{runner} for each GPU, by {transport}"))
}

fn row_json((bytes, measured): &Row) -> Value {
    let mut json = json!({
        "bytes": bytes,
        "verified": measured.wrong_elements == 0,
        "checked": measured.is_checked,
        "identical": measured.is_identical,
        "seconds": measured.time.as_secs_f64(),
        "queuing_seconds": measured.queuing_time.as_secs_f64(),
        "algbw": measured.gbs,
        "busbw": measured.bus_gbs,
        "bound_seconds": measured.bound.as_secs_f64(),
        "digest": format!("{:016x}", measured.digest),
        "routes": route_names(measured),
        "reason": reason(measured),
    });
    if let Some(calls) = measured.driver_calls {
        json["driver_calls"] = calls.into();
    }
    if let Some(is_graph) = measured.is_graph {
        json["graph"] = is_graph.into();
    }
    json
}

/// The handle is gone on return, since shutting down can have hazards of its own.
fn measure(args: &Args, session: &Session) -> Result<Findings, Failure> {
    let ferry = args
        .routing
        .open(session.builder().cpu_threads(args.cpu_threads))?;
    let gpus = arguments::gpus(ferry.topology(), &args.gpus)?;
    let sizes = args.sizes();
    let mut rows: Vec<Row> = Vec::new();
    for &bytes in progress_bar(sizes.len()).wrap_iter(sizes.iter()) {
        rows.push((bytes, args.trial(&gpus, bytes).run(&ferry)?));
    }
    let stats = ferry.stats();
    let mut trace = None;
    if args.trace.is_some() {
        let timeline = args.trial(&gpus, sizes[sizes.len() - 1]).timeline(&ferry)?;
        trace = Some(pictures::trace(&timeline, &session.provenance()));
    }
    let plan = rows.last().and_then(|(_, largest)| largest.plan.as_ref());
    Ok(Findings {
        steps: (args.steps).then(|| plan.map(Plan::steps).unwrap_or_default()),
        gpus,
        rows,
        contexts: stats.contexts,
        pinned_bytes: stats.pinned_bytes,
        trace,
    })
}

pub fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    if let Some(rank) = args.as_rank {
        return processes::be_rank(args, session, rank);
    }
    if let Some(path) = &args.trace {
        check_writable(path)?;
    }
    let Findings {
        gpus,
        rows,
        contexts,
        pinned_bytes,
        trace,
        steps,
    } = if args.processes {
        processes::measure(args, session)?
    } else {
        measure(args, session)?
    };
    if let Some((path, trace)) = args.trace.as_ref().zip(trace) {
        write_file(path, trace.to_string())?;
    }

    let largest = rows.last().expect("there is at least one size");
    let is_right = rows
        .iter()
        .all(|(_, measured)| measured.wrong_elements == 0);
    let mut json = row_json(largest);
    json["verified"] = is_right.into();
    json["identical"] = rows
        .iter()
        .all(|(_, measured)| measured.is_identical)
        .into();
    json["gpus"] = gpus.clone().into();
    json["contexts"] = contexts.into();
    json["pinned_bytes"] = pinned_bytes.into();
    json["sweep"] = rows.iter().map(row_json).collect();

    let mut text = format!(
        "{} on GPUs {gpus:?}, {}{}{}. Each time is of one call, {}.\n\n{}\n\n{}; {} pinned.",
        name_of(&args.operation),
        if args.in_place {
            "in place"
        } else {
            "out of place"
        },
        if args.processes {
            ", with a rank for each"
        } else {
            ""
        },
        match largest.1.is_graph {
            Some(true) => ", replayed as a graph",
            Some(false) => ", queued as usual since it cannot be a graph",
            None => "",
        },
        match args.iterations {
            1 => "from the call to its completion".into(),
            count => format!("the mean of {count} back to back"),
        },
        args.table(gpus.len(), &rows),
        if is_right {
            "Every bit verified"
        } else {
            "WRONG RESULTS"
        },
        show_size(pinned_bytes),
    );
    if let Some(plan) = &largest.1.plan {
        _ = write!(text, "\nAt {}: {plan}", show_size(largest.0));
    }
    if let Some(steps) = steps {
        json["steps"] = steps.lines().collect();
        _ = write!(text, "\n\n{steps}");
    }
    let is_free_of_hazards = session.add_hazards(&mut json, &mut text);
    session.report(json, text)?;
    Failure::unless(
        is_right,
        "the routes passed their probes and then gave a wrong result; run `gpuferry doctor`, and set GPUFERRY_VERIFY=1",
    )?;
    Failure::unless(
        is_free_of_hazards,
        "the simulator found hazards; please report this",
    )
}
