//! `gpuferry bench`.

mod all_reduce;
mod cases;

use std::collections::BTreeSet;
use std::path::PathBuf;

use gpuferry::diagnostics::{self, Baseline, Measurement};
use gpuferry::{Error, Route};
use serde_json::{Value, json};

use crate::arguments::{self, Reach, show_size};
use crate::failure::Failure;
use crate::files::{check_writable, write_file};
use crate::pictures::{self, Line};
use crate::session::{Session, progress_bar};
use crate::table::table;
use cases::{Case, Method, Scope, Work};

#[derive(clap::Args)]
pub struct Args {
    /// The GPU to copy from [default: one of the most distant pair]
    #[arg(requires = "dst")]
    src: Option<String>,
    /// The GPU to copy to
    dst: Option<String>,
    /// The sizes of the sweep. The largest also caps the other work
    #[arg(long, value_parser = arguments::size, value_delimiter = ',', default_value = "4KiB,64KiB,256KiB,1MiB,4MiB,16MiB,64MiB,256MiB")]
    sizes: Vec<usize>,
    /// Time only these kinds of work
    #[arg(long, value_delimiter = ',', value_name = "WORK")]
    only: Vec<Work>,
    /// Plot one-way bandwidth against size
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    reach: Reach,
}

type Row = (Case, Measurement);

pub fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    if let Some(path) = &args.svg {
        check_writable(path)?;
    }
    if args.sizes.contains(&0) {
        return Err(Failure::usage(
            "an empty copy has no speed; take 0 out of --sizes",
        ));
    }
    if args.svg.is_some() && !args.only.is_empty() && !args.only.contains(&Work::OneWay) {
        return Err(Failure::usage(
            "--svg plots the one-way copies; add one-way to --only",
        ));
    }
    let ferry = args.reach.open(session.builder())?;
    let topology = ferry.topology();
    let (src, dst) = match args.src.as_ref().zip(args.dst.as_ref()) {
        Some((src, dst)) => (topology.find(src)?.ordinal(), topology.find(dst)?.ordinal()),
        None => topology.most_distant_pair(),
    };
    let largest = args.sizes.iter().copied().max().unwrap_or(0);
    // Large enough to defeat the CPU's caches, which a simulated one does not have.
    let pageable_bytes = if topology.is_simulated() || largest < cases::HOST_BYTES {
        largest.min(cases::HOST_BYTES)
    } else {
        1 << 30
    };
    let sizes = Vec::from_iter(BTreeSet::from_iter(args.sizes.iter().copied()));
    let is_wanted = |work| args.only.is_empty() || args.only.contains(&work);
    let mut cases = cases::all(&Scope {
        src,
        dst,
        gpu_count: topology.gpus().len(),
        sizes: sizes.clone(),
        pageable_bytes,
    });
    cases.retain(|case| is_wanted(case.work));

    let (bar, mut rows, mut skipped) = (
        progress_bar(cases.len()),
        Vec::<Row>::new(),
        Vec::<(String, String)>::new(),
    );
    for case in bar.wrap_iter(cases.into_iter()) {
        bar.set_message(format!(
            "{} {} {}",
            case.work.name(),
            show_size(case.bytes),
            case.method.name()
        ));
        let forced = if let Method::Forced(route) = case.method {
            ferry.with_route(route)
        } else {
            ferry.clone()
        };
        let outcome = match (case.work, case.method) {
            (Work::Reduce, Method::Auto) => {
                diagnostics::time_reduce_kernel(&ferry, dst, case.bytes)
            }
            (Work::Checksum, Method::Auto) => {
                diagnostics::time_checksum_kernel(&ferry, dst, case.bytes)
            }
            _ => case.trial.run(&forced),
        };
        match outcome {
            Ok(measured) => rows.push((case, measured)),
            Err(error) if is_skipped(&error) => {
                let is_news = skipped
                    .iter()
                    .all(|(method, _)| *method != case.method.name());
                skipped.extend(is_news.then(|| (case.method.name(), error.to_string())));
            }
            Err(error) => return Err(error.into()),
        }
    }
    bar.set_message(Work::AllReduce.name());
    let open = || session.builder().timeout(all_reduce::TIMEOUT).build();
    let sums = match is_wanted(Work::AllReduce).then(|| all_reduce::measure(&ferry, &sizes, open)) {
        // Two ranks on one GPU may be given one hardware queue, and then never meet.
        Some(Err(error))
            if is_skipped(&error) || (topology.gpus().len() == 1 && error.rank().is_some()) =>
        {
            skipped.push((Work::AllReduce.name(), error.to_string()));
            Vec::new()
        }
        sums => sums.transpose()?.unwrap_or_default(),
    };
    drop(bar);
    rows.sort_by_key(|(case, _)| {
        (
            case.work as u8,
            case.src.to_string(),
            case.dst.to_string(),
            case.bytes,
        )
    });

    if let Some(path) = &args.svg {
        let title = format!("GPU {src} to GPU {dst}, one way");
        write_file(
            path,
            pictures::plot(&title, &session.provenance(), &sweep(&rows))?,
        )?;
    }
    let ratios = ratios(&rows, dst);
    let json = json!({
        "build": diagnostics::BUILD,
        "rows": rows.iter().map(row_json).collect::<Value>(),
        "all_reduce": sums.iter().map(all_reduce::Row::json).collect::<Value>(),
        "ratios": ratios.iter().map(|(name, ratio)| json!({ "name": name, "ratio": ratio })).collect::<Value>(),
        "skipped": skipped.iter().map(|(route, reason)| json!({ "route": route, "reason": reason })).collect::<Value>(),
    });
    let mut text: Vec<String> = rows
        .chunk_by(|a, b| a.0.work == b.0.work)
        .map(section)
        .chain(all_reduce::section(&sums))
        .collect();
    text.push(
        ratios
            .iter()
            .map(|(name, ratio)| format!("{ratio:.2} x  {name}\n"))
            .chain(
                skipped
                    .iter()
                    .map(|(route, reason)| format!("Skipped {route}: {reason}\n")),
            )
            .collect(),
    );
    session.report(json, text.join("\n\n"))?;
    Failure::unless(
        !sums.is_empty() || rows.iter().any(|(case, _)| case.method == Method::Auto),
        "gpuferry could make none of the copies",
    )?;
    Failure::unless(
        sums.iter().all(all_reduce::Row::is_right)
            && rows.iter().all(|(_, measured)| measured.verified),
        "some copies delivered wrong bytes; run `gpuferry doctor`",
    )
}

/// Whether it only says that this machine cannot do the work.
fn is_skipped(error: &Error) -> bool {
    matches!(
        error,
        Error::NoRoute { .. }
            | Error::Unavailable { .. }
            | Error::OutOfMemory { .. }
            | Error::OutOfPinnedMemory { .. }
    )
}

/// A line for each way of making the one-way copies.
fn sweep(rows: &[Row]) -> Vec<Line> {
    let rows = || {
        rows.iter()
            .filter(|(case, measured)| case.work == Work::OneWay && measured.verified)
    };
    let line = |method: Method| Line {
        name: method.name(),
        stands_out: method == Method::Auto,
        points: (rows().filter(|(case, _)| case.method == method))
            .map(|(case, measured)| (case.bytes, measured.gbs()))
            .collect(),
    };
    methods(rows()).into_iter().map(line).collect()
}

/// Each once: the routes, `auto`, and then the baselines.
fn methods<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Vec<Method> {
    let mut methods = Vec::new();
    for (case, _) in rows {
        methods.extend((!methods.contains(&case.method)).then_some(case.method));
    }
    methods.sort_by_key(|method| match method {
        Method::Forced(_) => 0,
        Method::Auto => 1,
        Method::Plain(_) | Method::OneByOne => 2,
    });
    methods
}

fn row_json((case, measured): &Row) -> Value {
    json!({
        "work": case.work.name(),
        "src": case.src,
        "dst": case.dst,
        "bytes": measured.bytes,
        "route": case.method.name(),
        "chosen": measured.plan.as_ref().map(|plan| plan.route().name()),
        "gbs": measured.gbs(),
        "seconds": measured.time.as_secs_f64(),
        "queuing_seconds": measured.queuing_time.as_secs_f64(),
        "verified": measured.verified,
    })
}

/// One kind of work: a line for each copy, and a column for each way of making it.
fn section(rows: &[Row]) -> String {
    let (work, methods) = (rows[0].0.work, methods(rows));
    let cell = |(case, measured): &Row| {
        let figure = match work {
            Work::Latency => measured.time.as_secs_f64() * 1e6,
            Work::Replay => measured.queuing_time.as_secs_f64() * 1e6,
            _ => measured.gbs(),
        };
        match measured
            .plan
            .as_ref()
            .filter(|_| case.method == Method::Auto)
        {
            _ if !measured.verified => "WRONG".into(),
            Some(plan) => format!("{figure:.1} {}", plan.route()),
            None => format!("{figure:.1}"),
        }
    };
    let line = |same: &[Row]| {
        let (
            Case {
                src, dst, bytes, ..
            },
            _,
        ) = &same[0];
        let cells = methods.iter().map(|method| {
            same.iter()
                .find(|row| row.0.method == *method)
                .map_or("-".into(), cell)
        });
        [
            format!("{src} -> {dst}").replace('"', ""),
            show_size(*bytes),
        ]
        .into_iter()
        .chain(cells)
        .collect()
    };
    let names: Vec<String> = methods.iter().map(|method| method.name()).collect();
    let title = format!(
        "{}, {}",
        work.name(),
        match work {
            Work::Latency => "µs",
            Work::Replay => "µs of queuing",
            _ => "GB/s",
        }
    );
    let header: Vec<&str> = [title.as_str(), "size"]
        .into_iter()
        .chain(names.iter().map(String::as_str))
        .collect();
    table(
        &header,
        rows.chunk_by(|a, b| (&a.0.src, &a.0.dst, a.0.bytes) == (&b.0.src, &b.0.dst, b.0.bytes))
            .map(line),
    )
}

/// The comparisons that one GPU can make, each between two figures of this run.
fn ratios(rows: &[Row], gpu: usize) -> Vec<(&'static str, f64)> {
    let (gpu, host, pageable) = (
        Value::from(gpu),
        Value::from("host"),
        Value::from("pageable"),
    );
    let rate = |work, src: &Value, dst: &Value, method| {
        let mut found = rows.iter().filter(|(case, measured)| {
            (case.work, &case.src, &case.dst, case.method) == (work, src, dst, method)
                && measured.verified
        });
        found.next_back().map(|(_, measured)| measured.gbs())
    };
    let (auto, raw) = (Method::Auto, Method::Plain(Baseline::Raw));
    let against_raw = |work, src, dst| (rate(work, src, dst, auto), rate(work, src, dst, raw));
    let queuing = |method| {
        let mut found = rows.iter().filter(|(case, measured)| {
            (case.work, case.method) == (Work::Replay, method) && measured.verified
        });
        found
            .next()
            .map(|(_, measured)| measured.queuing_time.as_secs_f64())
    };
    let contiguous = rate(Work::Host, &host, &gpu, raw);
    let blocks = rate(Work::Blocks, &host, &gpu, auto);
    let each_way = rate(Work::BothWays, &host, &gpu, raw).map(|both| both / 2.0);
    [
        (
            "pinned memory to the GPU, against the raw call",
            against_raw(Work::Host, &host, &gpu),
        ),
        (
            "the GPU to pinned memory, against the raw call",
            against_raw(Work::Host, &gpu, &host),
        ),
        (
            "staged with both ends on one GPU, against its link with both directions busy",
            (
                rate(Work::OneWay, &gpu, &gpu, Method::Forced(Route::Staged)),
                each_way,
            ),
        ),
        (
            "ordinary memory to the GPU, against the driver's pageable copy",
            against_raw(Work::Host, &pageable, &gpu),
        ),
        (
            "scattered blocks to the GPU, against the batch call",
            (
                blocks,
                rate(Work::Blocks, &host, &gpu, Method::Plain(Baseline::Batch)),
            ),
        ),
        (
            "scattered blocks to the GPU, against a loop",
            against_raw(Work::Blocks, &host, &gpu),
        ),
        (
            "scattered blocks to the GPU, against one contiguous copy",
            (blocks, contiguous),
        ),
        (
            "rows of 256 bytes to the GPU, against one contiguous copy",
            (rate(Work::NarrowRows, &host, &gpu, auto), contiguous),
        ),
        (
            "rows of 4 KiB to the GPU, against one contiguous copy",
            (rate(Work::WideRows, &host, &gpu, auto), contiguous),
        ),
        (
            "queuing 64 small copies one by one, against queuing their replay",
            (queuing(Method::OneByOne), queuing(auto)),
        ),
        (
            "the reduce kernel, against a copy that reads and writes as much",
            against_raw(Work::Reduce, &gpu, &gpu),
        ),
        (
            "the checksum kernel, against the same",
            against_raw(Work::Checksum, &gpu, &gpu),
        ),
    ]
    .into_iter()
    .filter_map(|(name, (ours, theirs))| Some((name, ours? / theirs?)))
    .collect()
}
