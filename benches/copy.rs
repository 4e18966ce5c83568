//! Every route beside the plain driver calls: on real GPUs where there are any, and otherwise in the
//! simulator's virtual time. Each benchmark's name says which.

use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput};
use gpuferry::diagnostics::{Baseline, Trial};
use gpuferry::sim::{Machine, Simulator};
use gpuferry::{Error, Ferry, Place, Route};

const MIB: usize = 1 << 20;

fn open() -> Ferry {
    let simulated = || {
        Ferry::simulated(&Simulator::new(
            &Machine::preset("dual-socket-8x3090").expect("a preset"),
        ))
    };
    Ferry::new().or_else(|_| simulated()).expect("a machine")
}

fn works(ferry: &Ferry) -> Vec<(&'static str, Trial)> {
    let (count, (from, to)) = (
        ferry.topology().gpus().len().min(8),
        ferry.topology().most_distant_pair(),
    );
    let pageable_bytes = if ferry.topology().is_simulated() {
        32 * MIB
    } else {
        1024 * MIB
    };
    let mut works = vec![
        ("latency", Trial::new(from, to, 8)),
        ("one way, 1 MiB", Trial::new(from, to, MIB)),
        ("one way, 64 MiB", Trial::new(from, to, 64 * MIB)),
        (
            "both ways, 32 MiB",
            Trial::new(from, to, 32 * MIB).alongside(to, from),
        ),
        (
            "pinned to GPU, 64 MiB",
            Trial::new(Place::Pinned, to, 64 * MIB),
        ),
        (
            "GPU to pinned, 64 MiB",
            Trial::new(to, Place::Pinned, 64 * MIB),
        ),
        (
            "pinned both ways, 32 MiB",
            Trial::new(Place::Pinned, to, 32 * MIB).alongside(to, Place::Pinned),
        ),
        (
            "pageable to GPU",
            Trial::new(Place::Pageable, to, pageable_bytes),
        ),
        (
            "8192 blocks of 8 KiB to GPU",
            Trial::new(Place::Pinned, to, 64 * MIB).blocks(8192),
        ),
    ];
    if count > 1 {
        let pairs = (0..count)
            .flat_map(|from| (0..count).map(move |to| (from, to)))
            .filter(|(from, to)| from != to);
        works.push((
            "all pairs, 1 MiB",
            pairs
                .skip(1)
                .fold(Trial::new(0, 1, MIB), |trial, (from, to)| {
                    trial.alongside(from, to)
                }),
        ));
        works.push((
            "broadcast, 8 MiB",
            Trial::broadcast(0, &(1..count).collect::<Vec<_>>(), 8 * MIB),
        ));
    }
    works
}

/// Passes over a way that cannot do this work.
fn time(criterion: &mut Criterion, ferry: &Ferry, work: &str, way: &str, trial: &Trial) {
    let is_simulated = ferry.topology().is_simulated();
    let total_bytes = match trial.clone().runs(1).run(ferry) {
        Err(Error::NoRoute { .. } | Error::Unavailable { .. }) => return,
        outcome => outcome.expect("the copy works").total_bytes,
    };
    let checked_time = || {
        let measured = trial.run(ferry).expect("the copy works");
        assert!(measured.verified, "wrong bytes");
        measured.time
    };
    let mut group = criterion.benchmark_group(format!(
        "{}/{work}",
        if is_simulated {
            "simulated"
        } else {
            "hardware"
        }
    ));
    group
        .throughput(Throughput::BytesDecimal(total_bytes as u64))
        .sampling_mode(SamplingMode::Flat)
        .bench_function(way, |bencher| {
            bencher.iter_custom(|runs| (0..runs).map(|_| checked_time()).sum());
        });
}

fn main() {
    // A trial warms up, and takes a median, by itself.
    let brief = Duration::from_nanos(1);
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(brief)
        .measurement_time(brief)
        .configure_from_args();
    let ferry = open();
    let works = works(&ferry);
    // The driver's own copy goes first: once peer access is enabled, it takes the peer link.
    let routes = [Route::Driver].into_iter().chain(
        Route::ALL
            .iter()
            .copied()
            .filter(|&route| route != Route::Driver),
    );
    for route in routes {
        works.iter().for_each(|(work, trial)| {
            time(
                &mut criterion,
                &ferry.with_route(route),
                work,
                route.name(),
                trial,
            )
        });
    }
    for baseline in [Baseline::Raw, Baseline::DownloadThenUpload, Baseline::Batch] {
        works.iter().for_each(|(work, trial)| {
            time(
                &mut criterion,
                &ferry,
                work,
                &baseline.to_string(),
                &trial.clone().baseline(baseline),
            )
        });
    }
    criterion.final_summary();
}
