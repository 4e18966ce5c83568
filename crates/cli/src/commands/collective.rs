//! `gpuferry collective`.

use std::fmt::Write;
use std::path::PathBuf;

use gpuferry::diagnostics::{CollectiveMeasurement, CollectiveTrial};
use gpuferry::half::{bf16, f16};
use gpuferry::{Collective, Reducible, Reduction};
use serde_json::{Value, json};

use crate::arguments::{self, Routing, name_of, show_size};
use crate::failure::Failure;
use crate::files::{check_writable, write_file};
use crate::pictures;
use crate::session::{Session, progress_bar};
use crate::table::table;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Operation {
    AllGather,
    AllToAll,
    ReduceScatter,
    AllReduce,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Type {
    F32,
    F16,
    Bf16,
    I32,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Op {
    Sum,
    Min,
    Max,
}

#[derive(clap::Args)]
pub struct Args {
    /// Which collective
    #[arg(value_name = "OP")]
    operation: Operation,
    /// The members, in order: all, or a list such as 1,4
    #[arg(long, value_name = "GPUS", default_value = "all")]
    gpus: String,
    /// The whole array on one GPU, as nccl-tests counts it; or several sizes, for a sweep
    #[arg(long, value_parser = arguments::size, value_delimiter = ',', default_value = "4KiB,16KiB,64KiB,256KiB,1MiB,4MiB,16MiB,64MiB,256MiB")]
    size: Vec<usize>,
    /// The type of the elements
    #[arg(long = "type", value_name = "T", default_value = "f32")]
    element: Type,
    /// How elements are combined
    #[arg(long, value_name = "O", default_value = "sum")]
    op: Op,
    /// Let this many threads reduce on the CPU, where that is quicker
    #[arg(long, value_name = "N", default_value_t = 0)]
    cpu_threads: usize,
    /// Give each member one buffer, as both its input and its output
    #[arg(long)]
    in_place: bool,
    /// Record it once as a graph, and replay it
    #[arg(long)]
    replay: bool,
    #[command(flatten)]
    routing: Routing,
    /// Write a timeline of the largest size's chunks, which ui.perfetto.dev opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

type Row = (usize, CollectiveMeasurement);

impl Args {
    fn trial_of<T: Reducible>(&self, gpus: &[usize], bytes: usize) -> CollectiveTrial {
        let reduction = match self.op {
            Op::Sum => Reduction::Sum,
            Op::Min => Reduction::Min,
            Op::Max => Reduction::Max,
        };
        let collective = match self.operation {
            Operation::AllGather => Collective::<T>::all_gather(),
            Operation::AllToAll => Collective::all_to_all(),
            Operation::ReduceScatter => Collective::reduce_scatter(reduction),
            Operation::AllReduce => Collective::all_reduce(reduction),
        };
        CollectiveTrial::new(&collective, gpus, bytes)
    }

    fn trial(&self, gpus: &[usize], bytes: usize) -> CollectiveTrial {
        let mut trial = match self.element {
            Type::F32 => self.trial_of::<f32>(gpus, bytes),
            Type::F16 => self.trial_of::<f16>(gpus, bytes),
            Type::Bf16 => self.trial_of::<bf16>(gpus, bytes),
            Type::I32 => self.trial_of::<i32>(gpus, bytes),
        };
        if self.in_place {
            trial = trial.in_place();
        }
        if self.replay { trial.replay() } else { trial }
    }

    /// In nccl-tests' columns, and then two of our own.
    fn table(&self, members: usize, rows: &[Row]) -> String {
        let reduces = matches!(
            self.operation,
            Operation::ReduceScatter | Operation::AllReduce
        );
        let element_bytes = if matches!(self.element, Type::F16 | Type::Bf16) {
            2
        } else {
            4
        };
        // nccl-tests counts one member's part, except for an all-reduce.
        let parts = if self.operation == Operation::AllReduce {
            1
        } else {
            members
        };
        let line = |(bytes, measured): &Row| {
            vec![
                bytes.to_string(),
                (bytes / element_bytes).div_ceil(parts).to_string(),
                name_of(&self.element),
                if reduces {
                    name_of(&self.op)
                } else {
                    "none".into()
                },
                "-1".into(),
                format!("{:.2}", measured.time.as_secs_f64() * 1e6),
                format!("{:.2}", measured.gbs),
                format!("{:.2}", measured.bus_gbs),
                measured.wrong_elements.to_string(),
                format!("{:.2}", measured.bound.as_secs_f64() * 1e6),
                route_names(measured).join(","),
            ]
        };
        let header = [
            "size (B)",
            "count",
            "type",
            "redop",
            "root",
            "time (us)",
            "algbw (GB/s)",
            "busbw (GB/s)",
            "#wrong",
            "bound (us)",
            "routes",
        ];
        table(&header, rows.iter().map(line))
    }
}

fn route_names(measured: &CollectiveMeasurement) -> Vec<&'static str> {
    measured.routes.iter().map(|route| route.name()).collect()
}

fn row_json((bytes, measured): &Row) -> Value {
    let mut json = json!({
        "bytes": bytes,
        "verified": measured.wrong_elements == 0,
        "identical": measured.is_identical,
        "seconds": measured.time.as_secs_f64(),
        "queuing_seconds": measured.queuing_time.as_secs_f64(),
        "algbw": measured.gbs,
        "busbw": measured.bus_gbs,
        "bound_seconds": measured.bound.as_secs_f64(),
        "digest": format!("{:016x}", measured.digest),
        "routes": route_names(measured),
        "reason": measured.plan.as_ref().map(|plan| plan.reason()),
    });
    if let Some(is_graph) = measured.is_graph {
        json["graph"] = is_graph.into();
    }
    json
}

pub fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    if let Some(path) = &args.trace {
        check_writable(path)?;
    }
    let ferry = args
        .routing
        .open(session.builder().cpu_threads(args.cpu_threads))?;
    let gpus = arguments::gpus(ferry.topology(), &args.gpus)?;
    let mut sizes = args.size.clone();
    sizes.sort_unstable();
    sizes.dedup();
    let mut rows: Vec<Row> = Vec::new();
    for bytes in progress_bar(sizes.len()).wrap_iter(sizes.into_iter()) {
        rows.push((bytes, args.trial(&gpus, bytes).run(&ferry)?));
    }
    let largest = rows.last().expect("there is at least one size");
    let stats = ferry.stats();
    if let Some(path) = &args.trace {
        let timeline = args.trial(&gpus, largest.0).timeline(&ferry)?;
        write_file(
            path,
            pictures::trace(&timeline, &session.provenance()).to_string(),
        )?;
    }
    // Shutting down can have hazards of its own.
    drop(ferry);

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
    json["contexts"] = stats.contexts.into();
    json["pinned_bytes"] = stats.pinned_bytes.into();
    json["sweep"] = rows.iter().map(row_json).collect();

    let mut text = format!(
        "{} on GPUs {gpus:?}, {}{}. Each time is of one call, from the call to its completion.\n\n{}\n\n{}; {} pinned.",
        name_of(&args.operation),
        if args.in_place {
            "in place"
        } else {
            "out of place"
        },
        match largest.1.is_graph {
            Some(true) => ", replayed as a graph",
            Some(false) => ", queued as usual since it cannot be a graph",
            None => "",
        },
        args.table(gpus.len(), &rows),
        if is_right {
            "Every bit verified"
        } else {
            "WRONG RESULTS"
        },
        show_size(stats.pinned_bytes),
    );
    if let Some(plan) = &largest.1.plan {
        _ = write!(text, "\nAt {}: {plan}", show_size(largest.0));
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
