//! Placement through the public API, on simulated machines.
#![cfg(feature = "sim")]

use std::collections::{BTreeSet, HashMap};

use gpuferry::placement::{
    Budget, Host, Placement, PlacementError, Policy, Rank, Share, Visibility,
};
use gpuferry::sim::{Call, Fault, Hints, Machine, Options, Part, Simulator};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

const EIGHT: &str = "dual-socket-8x3090";
/// CUDA puts the faster GPU first, and `nvidia-smi` the one with the lower address.
const MIXED: &str = r#"gpu = [
    { model = "h100", pci = "0000:90:00.0", smi_index = 1, numa_node = 1, cpus = "4-7" },
    { model = "l4", pci = "0000:10:00.0", smi_index = 0, numa_node = 0, cpus = "0-3" }]"#;

type Vars = HashMap<String, String>;

/// A preset, or the body of a machine file.
fn machine(text: &str) -> Machine {
    let file = || Machine::parse(&format!("format_version = 1\n{text}"), &Hints::default());
    Machine::preset(text).or_else(|_| file()).unwrap()
}

fn simulator(name: &str, mask: Option<&str>) -> Simulator {
    let options = mask
        .into_iter()
        .fold(Options::default(), Options::visible_devices);
    Simulator::with_options(&machine(name), &options)
}

fn host(name: &str) -> Host {
    Host::simulated(&simulator(name, None)).unwrap()
}

fn share(text: &str) -> Share {
    text.parse().unwrap()
}

fn sharing(gpu_share: &str) -> Policy {
    Policy::default().gpu_share(share(gpu_share))
}

fn vars(text: &str) -> Vars {
    let pairs = text
        .split_whitespace()
        .map(|pair| pair.split_once('=').unwrap());
    pairs
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// What a process with this environment is given.
fn worker(name: &str, vars: &Vars, policy: &Policy) -> Result<Placement, PlacementError> {
    let mask = vars.get("CUDA_VISIBLE_DEVICES").map(String::as_str);
    let host = Host::simulated(&simulator(name, mask))?;
    Placement::new(&host, &Rank::from_vars(vars.clone())?, policy)
}

fn plain_worker(name: &str, environment: &str) -> Result<Placement, PlacementError> {
    worker(name, &vars(environment), &Policy::default())
}

fn one_each(host: &Host) -> Vec<Placement> {
    Placement::all(host, host.gpu_count(), &Policy::default()).unwrap_or_default()
}

/// The UUIDs by ordinal, as placement finds them and as the simulated driver shows them.
fn found_and_shown(simulator: &Simulator) -> (Vec<[u8; 16]>, Vec<[u8; 16]>) {
    let workers = one_each(&Host::simulated(simulator).unwrap());
    let shown = simulator.driver().devices_of_a_child();
    (
        workers
            .iter()
            .map(|worker| worker.uuid().unwrap().to_bytes())
            .collect(),
        shown.iter().map(|gpu| gpu.uuid.into_bytes()).collect(),
    )
}

fn uuids(name: &str) -> Vec<String> {
    one_each(&host(name))
        .iter()
        .map(|worker| worker.uuid().unwrap().to_string())
        .collect()
}

fn cores(workers: &[Placement]) -> Vec<String> {
    workers
        .iter()
        .map(|worker| worker.cores().to_string())
        .collect()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, PlacementError>, words: &str) {
    let error = result.unwrap_err();
    assert!(
        matches!(error, PlacementError::DoesNotFit { .. }),
        "{error:?}"
    );
    assert!(error.to_string().contains(words), "{error}");
}

#[track_caller]
fn assert_invalid<T: std::fmt::Debug>(result: Result<T, PlacementError>, words: &str) {
    let error = result.unwrap_err();
    assert!(matches!(error, PlacementError::Invalid { .. }), "{error:?}");
    assert!(error.to_string().contains(words), "{error}");
}

fn for_all<S: Strategy>(strategy: S, check: impl Fn(S::Value)) {
    let config = Config {
        cases: 200,
        failure_persistence: None,
        ..Config::default()
    };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let test = |value| {
        check(value);
        Ok(())
    };
    runner.run(&strategy, test).unwrap();
}

#[path = "placement/identity.rs"]
mod identity;
#[path = "placement/launchers.rs"]
mod launchers;
#[path = "placement/shares.rs"]
mod shares;
