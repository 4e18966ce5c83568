//! What `gpuferry bench` times.

use gpuferry::diagnostics::{Baseline, Trial};
use gpuferry::{Place, Route};
use serde_json::Value;

use crate::arguments::{name_of, place_json};

pub const HOST_BYTES: usize = 64 << 20;
const BLOCKS: usize = 8192;
const BUFFER_BYTES: usize = 64 << 10;
const ROW_BYTES: [usize; 2] = [256, 4096];
const REPLAYED_COPIES: usize = 64;
const REPLAYED_BYTES: usize = 4096;
const LATENCY_BYTES: usize = 8;
/// All pairs at once hold two buffers each, so they are kept few and small.
pub const MOST_GPUS_AT_ONCE: usize = 8;
const ALL_PAIRS_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Work {
    OneWay,
    BothWays,
    AllPairs,
    Host,
    Blocks,
    Broadcast,
    Latency,
    Buffers,
    NarrowRows,
    WideRows,
    Replay,
    Reduce,
    Checksum,
    AllReduce,
}

impl Work {
    pub fn name(self) -> String {
        name_of(&self)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    Auto,
    Forced(Route),
    Plain(Baseline),
    /// One of gpuferry's calls for each buffer.
    OneByOne,
}

impl Method {
    pub fn name(self) -> String {
        match self {
            Self::Auto => "auto".into(),
            Self::Forced(route) => route.to_string(),
            Self::Plain(baseline) => baseline.to_string(),
            Self::OneByOne => "one-by-one".into(),
        }
    }
}

pub struct Case {
    pub work: Work,
    pub src: Value,
    pub dst: Value,
    pub bytes: usize,
    pub method: Method,
    pub trial: Trial,
}

pub struct Scope {
    pub src: usize,
    pub dst: usize,
    pub gpu_count: usize,
    pub sizes: Vec<usize>,
    pub pageable_bytes: usize,
}

/// The driver's own copy comes first: once peer access is enabled, it cannot be had.
pub fn all(scope: &Scope) -> Vec<Case> {
    use Method::{Auto, Forced, OneByOne, Plain};
    let mut cases = Vec::new();
    let mut add = |work, (src, dst): (Value, Value), bytes, methods: &[Method], trial: Trial| {
        cases.extend(methods.iter().map(|&method| {
            let trial = if let Plain(baseline) = method {
                trial.clone().baseline(baseline)
            } else {
                trial.clone()
            };
            Case {
                work,
                src: src.clone(),
                dst: dst.clone(),
                bytes,
                method,
                trial,
            }
        }));
    };
    let ends = |src, dst| (place_json(src), place_json(dst));
    let (src, dst, host) = (Place::Gpu(scope.src), Place::Gpu(scope.dst), Place::Pinned);
    let largest = scope.sizes.iter().copied().max().unwrap_or(LATENCY_BYTES);
    let every: Vec<Method> = Route::ALL
        .iter()
        .copied()
        .map(Forced)
        .chain([
            Auto,
            Plain(Baseline::Raw),
            Plain(Baseline::DownloadThenUpload),
        ])
        .collect();
    let ours_and_raw = [Auto, Plain(Baseline::Raw)];

    for &bytes in &scope.sizes {
        add(
            Work::OneWay,
            ends(src, dst),
            bytes,
            &every,
            Trial::new(src, dst, bytes),
        );
    }
    let bytes = largest.min(HOST_BYTES);
    add(
        Work::BothWays,
        ends(src, dst),
        bytes,
        &every,
        Trial::new(src, dst, bytes).alongside(dst, src),
    );
    add(
        Work::Latency,
        ends(src, dst),
        LATENCY_BYTES,
        &every,
        Trial::new(src, dst, LATENCY_BYTES),
    );

    add(
        Work::Host,
        ends(host, dst),
        bytes,
        &ours_and_raw,
        Trial::new(host, dst, bytes),
    );
    add(
        Work::Host,
        ends(dst, host),
        bytes,
        &ours_and_raw,
        Trial::new(dst, host, bytes),
    );
    add(
        Work::BothWays,
        ends(host, dst),
        bytes,
        &ours_and_raw,
        Trial::new(host, dst, bytes).alongside(dst, host),
    );
    for (from, to) in [(Place::Pageable, dst), (dst, Place::Pageable)] {
        add(
            Work::Host,
            ends(from, to),
            scope.pageable_bytes,
            &ours_and_raw,
            Trial::new(from, to, scope.pageable_bytes),
        );
    }
    for from in [host, src].into_iter().filter(|_| bytes >= BLOCKS) {
        add(
            Work::Blocks,
            ends(from, dst),
            bytes,
            &[Auto, Plain(Baseline::Batch), Plain(Baseline::Raw)],
            Trial::new(from, dst, bytes).blocks(BLOCKS),
        );
    }

    let one_by_one = |count: usize, each| {
        (1..count).fold(Trial::new(src, dst, each), |trial, _| {
            trial.alongside(src, dst)
        })
    };
    let count = bytes / BUFFER_BYTES;
    if count > 0 {
        add(
            Work::Buffers,
            ends(src, dst),
            bytes,
            &[Auto],
            Trial::new(src, dst, bytes).buffers(count),
        );
        add(
            Work::Buffers,
            ends(src, dst),
            bytes,
            &[OneByOne],
            one_by_one(count, BUFFER_BYTES),
        );
    }
    for (work, row_bytes) in [Work::NarrowRows, Work::WideRows]
        .into_iter()
        .zip(ROW_BYTES)
    {
        for from in [host, src].into_iter().filter(|_| bytes >= row_bytes) {
            add(
                work,
                ends(from, dst),
                bytes,
                &[Auto],
                Trial::new(from, dst, bytes).rows(bytes / row_bytes),
            );
        }
    }
    let replayed = REPLAYED_COPIES * REPLAYED_BYTES;
    add(
        Work::Replay,
        ends(src, dst),
        replayed,
        &[Auto],
        Trial::new(src, dst, replayed)
            .buffers(REPLAYED_COPIES)
            .replay(),
    );
    add(
        Work::Replay,
        ends(src, dst),
        replayed,
        &[OneByOne],
        one_by_one(REPLAYED_COPIES, REPLAYED_BYTES),
    );

    // `auto` stands for the kernel here, and `raw` for a copy with as much traffic.
    for work in [Work::Reduce, Work::Checksum] {
        add(
            work,
            ends(dst, dst),
            largest,
            &ours_and_raw,
            Trial::new(dst, dst, largest),
        );
    }

    let crowd = scope.gpu_count.min(MOST_GPUS_AT_ONCE);
    if crowd > 1 {
        let others: Vec<usize> = (0..scope.gpu_count)
            .filter(|&gpu| gpu != scope.src)
            .take(MOST_GPUS_AT_ONCE)
            .collect();
        for from in [src, host] {
            add(
                Work::Broadcast,
                (place_json(from), "all".into()),
                bytes,
                &ours_and_raw,
                Trial::broadcast(from, &others, bytes),
            );
        }
        let bytes = largest.min(ALL_PAIRS_BYTES);
        let pairs = (0..crowd)
            .flat_map(|from| (0..crowd).map(move |to| (from, to)))
            .filter(|(from, to)| from != to)
            .skip(1);
        let trial = pairs.fold(Trial::new(0, 1, bytes), |trial, (from, to)| {
            trial.alongside(from, to)
        });
        add(
            Work::AllPairs,
            ("all".into(), "all".into()),
            bytes,
            &[
                Forced(Route::Driver),
                Forced(Route::Staged),
                Auto,
                Plain(Baseline::Raw),
            ],
            trial,
        );
    }
    cases.sort_by_key(|case| case.method != Forced(Route::Driver));
    cases
}
