//! `gpuferry bench`'s all-reduces: from one thread, and with a rank for each GPU.

use std::time::Duration;

use gpuferry::diagnostics::{CollectiveMeasurement, CollectiveTrial, GroupTimer};
use gpuferry::half::bf16;
use gpuferry::{Collective, Ferry, Reduction};
use serde_json::{Value, json};

use super::cases::{HOST_BYTES, MOST_GPUS_AT_ONCE};
use crate::arguments::show_size;
use crate::table::table;

/// For one rank to wait for another.
pub const TIMEOUT: Duration = Duration::from_secs(10);
const FORMS: [&str; 3] = ["one-thread", "queued", "graph"];
/// So many small calls are timed back to back, as an engine makes them.
const SMALL_CALLS: usize = 20;
const LARGEST_SMALL_CALL: usize = 256 << 10;

pub struct Row {
    gpus: Vec<usize>,
    bytes: usize,
    form: &'static str,
    measured: CollectiveMeasurement,
}

/// With one GPU, two ranks share it. `open` makes each rank's instance.
pub fn measure(
    ferry: &Ferry,
    sizes: &[usize],
    open: impl Fn() -> gpuferry::Result<Ferry>,
) -> gpuferry::Result<Vec<Row>> {
    let count = ferry.topology().gpus().len().min(MOST_GPUS_AT_ONCE);
    let gpus = Vec::from_iter((0..count.max(2)).map(|rank| rank % count));
    let members = gpus.iter().map(|&gpu| Ok((open()?, gpu)));
    let mut timer = GroupTimer::new(members.collect::<gpuferry::Result<Vec<_>>>()?)?;
    let mut rows = Vec::new();
    for &size in sizes.iter().filter(|&&size| size <= HOST_BYTES) {
        let bytes = size.next_multiple_of(size_of::<bf16>());
        let calls = if bytes <= LARGEST_SMALL_CALL {
            SMALL_CALLS
        } else {
            1
        };
        let sum = Collective::<bf16>::all_reduce(Reduction::Sum);
        let trial = CollectiveTrial::new(&sum, &gpus, bytes).iterations(calls);
        let mut in_group =
            |trial: &CollectiveTrial| trial.summarize(ferry, &trial.run_in_group(&mut timer)?);
        let (queued, graph) = (in_group(&trial)?, in_group(&trial.clone().replay())?);
        let measurements = [
            (count > 1).then(|| trial.run(ferry)).transpose()?,
            Some(queued),
            Some(graph).filter(|graph| graph.is_graph == Some(true)),
        ];
        for (form, measured) in FORMS.into_iter().zip(measurements) {
            rows.extend(measured.map(|measured| Row {
                gpus: gpus.clone(),
                bytes,
                form,
                measured,
            }));
        }
    }
    Ok(rows)
}

impl Row {
    pub fn is_right(&self) -> bool {
        self.measured.wrong_elements == 0
    }

    pub fn json(&self) -> Value {
        json!({
            "gpus": self.gpus,
            "bytes": self.bytes,
            "form": self.form,
            "by_kernels": self.measured.is_by_kernels,
            "seconds": self.measured.time.as_secs_f64(),
            "queuing_seconds": self.measured.queuing_time.as_secs_f64(),
            "busbw": self.measured.bus_gbs,
            "verified": self.is_right(),
        })
    }
}

/// A line for each size, and a column for each form.
pub fn section(rows: &[Row]) -> Option<String> {
    let cell = |row: &Row| match row.is_right() {
        true => format!("{:.1}", row.measured.time.as_secs_f64() * 1e6),
        false => "WRONG".into(),
    };
    let line = |same: &[Row]| {
        let cells = FORMS.map(|form| {
            same.iter()
                .find(|row| row.form == form)
                .map_or("-".into(), cell)
        });
        [format!("GPUs {:?}", same[0].gpus), show_size(same[0].bytes)]
            .into_iter()
            .chain(cells)
            .collect()
    };
    let header = Vec::from_iter(["all-reduce, µs", "size"].into_iter().chain(FORMS));
    let lines = rows.chunk_by(|a, b| a.bytes == b.bytes).map(line);
    (!rows.is_empty()).then(|| table(&header, lines))
}
