//! Whether `auto` takes the fastest route, on machines whose speeds the planner cannot know.

use std::collections::BTreeSet;

use gpuferry::diagnostics::tune;
use gpuferry::sim::{Fault, Machine, Options, Part, Simulator, Target};
use gpuferry::{Ferry, Profile, Route};

use crate::model::HOST_B;
use crate::support::*;
use crate::{at_least, rate};

/// A machine, a pair of its GPUs, and the GPUs that may carry traffic.
struct Setting {
    sim: Simulator,
    pair: (usize, usize),
    via: Vec<usize>,
}

impl Setting {
    fn new(description: &str, options: &Options, pair: (usize, usize)) -> Self {
        Self {
            sim: Simulator::with_options(&machine(description), options),
            pair,
            via: Vec::new(),
        }
    }

    fn tune(&self) -> Profile {
        let gpus = [self.pair.0, self.pair.1];
        tune(
            &Ferry::builder().simulator(&self.sim),
            &gpus,
            &self.via,
            |_, _| {},
        )
        .unwrap()
    }

    fn open(&self, profile: Option<Profile>) -> Ferry {
        let builder = profile
            .into_iter()
            .fold(Ferry::builder(), gpuferry::Builder::profile);
        builder
            .simulator(&self.sim)
            .build()
            .unwrap()
            .with_via(self.via.clone())
            .unwrap()
    }

    fn rate(&self, ferry: &Ferry, bytes: usize) -> f64 {
        rate(&self.sim, ferry, &[self.pair], bytes).unwrap_or(0.0)
    }

    /// For each size from 4 KiB to 1 GiB, `auto`'s speed over that of the best route that it may take.
    fn cells(&self, profile: Option<Profile>) -> Vec<f64> {
        let ferry = self.open(profile);
        let (from, to) = self.pair;
        // Where peer access is possible, the driver's copy could stray onto the peer link.
        let may_take =
            |route: &&Route| **route != Route::Driver || !ferry.topology().peer_access(from, to);
        let cell = |bytes: usize| {
            let forced = Route::ALL
                .iter()
                .filter(may_take)
                .map(|&route| self.rate(&ferry.with_route(route), bytes));
            self.rate(&ferry, bytes) / forced.fold(0.0, f64::max)
        };
        (12..=30).map(|power| cell(1 << power)).collect()
    }
}

fn share_within_5_percent(cells: &[f64]) -> f64 {
    cells.iter().filter(|&&cell| cell >= 0.95).count() as f64 / cells.len() as f64
}

/// It tries a fifth of the settings. `GPUFERRY_MACHINES=10` tries all, with ten machines for each.
#[test]
fn a_profile_finds_the_best_route_on_machines_with_random_speeds() {
    let asked = std::env::var("GPUFERRY_MACHINES").ok();
    let machines: u64 = asked.as_ref().map_or(1, |count| count.parse().unwrap());
    let (mut guessed, mut tuned, mut seed) = (Vec::new(), Vec::new(), 0);
    for name in Machine::presets() {
        let topology = Rig::timed(name).topology().clone();
        let count = topology.gpus().len();
        let pairs = BTreeSet::from([topology.most_distant_pair(), (0, 1)]);
        for pair in pairs.into_iter().filter(|_| count > 1) {
            let has_relays = count > 2 && topology.peer_access(0, 1);
            for via in
                (0..machines).flat_map(|_| [0, count].into_iter().take(1 + usize::from(has_relays)))
            {
                seed += 1;
                if asked.is_none() && seed % 5 != 1 {
                    continue;
                }
                let setting = Setting {
                    via: (0..via).collect(),
                    ..Setting::new(name, &Options::default().random_costs(seed), pair)
                };
                guessed.extend(setting.cells(None));
                tuned.extend(setting.cells(Some(setting.tune())));
                assert_eq!(setting.sim.hazards(), []);
            }
        }
    }
    for (what, cells) in [("without", &guessed), ("with", &tuned)] {
        println!(
            "simulated: {} cells, {what} a profile: {:.3} within 5% of the best, {:.3} of it on average, {:.3} at worst",
            cells.len(),
            share_within_5_percent(cells),
            cells.iter().sum::<f64>() / cells.len() as f64,
            cells.iter().copied().fold(1.0, f64::min),
        );
    }
    at_least(
        "the share of cells within 5%, with a profile",
        share_within_5_percent(&tuned),
        0.95,
    );
}

#[test]
fn a_profile_steers_auto_off_a_slow_link() {
    let mut cells = Vec::new();
    for (name, gbs) in [(PCIE_PEERS, 9.9), (NVLINK, 5.0), ("cloud-4xl4", 15.0)] {
        let setting = Setting::new(name, &Options::default(), (1, 0));
        setting.sim.inject(Fault::rate(Target::Direct, gbs));
        assert_eq!(
            setting.open(None).plan(1, 0, GIB).unwrap().route(),
            Route::Direct
        );
        let profile = setting.tune();
        assert_eq!(
            setting
                .open(Some(profile.clone()))
                .plan(1, 0, GIB)
                .unwrap()
                .route(),
            Route::Staged
        );
        cells.extend(setting.cells(Some(profile)));
    }
    at_least(
        "slow peer links, the share of cells within 5%",
        share_within_5_percent(&cells),
        0.95,
    );
}

#[test]
fn tune_finds_the_small_ring_that_a_host_wants() {
    let setting = Setting::new(HOST_B, &Options::default(), (0, 1));
    let (untuned, profile) = (setting.open(None), setting.tune());
    let [usual, driver] = [Route::Staged, Route::Driver]
        .map(|route| setting.rate(&untuned.with_route(route), 256 * MIB));
    assert!(usual < driver, "{usual} {driver}");
    let tuned = setting.rate(
        &setting.open(Some(profile)).with_route(Route::Staged),
        256 * MIB,
    );
    at_least(
        &format!(
            "a host with a write cache: staged {usual:.1} GB/s, tuned {tuned:.1}, against the driver's {driver:.1}"
        ),
        tuned / driver,
        1.1,
    );

    let usual_host = Setting::new(GEFORCE, &Options::default(), (7, 0));
    assert!(!usual_host.tune().to_json().contains("rings"));
}

/// Two L40S on different sockets, with this `[host]` table and no NCCL.
fn two_sockets(peer_access: bool, host: &str) -> Setting {
    let gpu = |node| format!("[[gpu]]\nmodel = \"l40s\"\nnuma_node = {node}\n");
    let p2p = if peer_access { "all" } else { "none" };
    let text = format!(
        "format_version = 2\npeer_access = \"{p2p}\"\n[host]\n{host}\n{}{}",
        gpu(0),
        gpu(1)
    );
    let setting = Setting::new(&text, &Options::default(), (0, 1));
    setting.sim.inject(Fault::missing(Part::Nccl));
    setting
}

#[test]
fn tune_picks_the_drivers_copy_where_it_beats_the_pipeline() {
    let setting = two_sockets(
        false,
        "cross_socket_host_gbs = 12.0\ncross_socket_driver_gbs = 22.0",
    );
    assert_eq!(
        setting.open(None).plan(0, 1, GIB).unwrap().route(),
        Route::Staged
    );
    let tuned = setting.open(Some(setting.tune()));
    assert_eq!(tuned.plan(0, 1, GIB).unwrap().route(), Route::Driver);
    let [auto, staged] =
        [&tuned, &tuned.with_route(Route::Staged)].map(|ferry| setting.rate(ferry, GIB));
    at_least(
        &format!("a slow socket link: {auto:.1} GB/s against staged's {staged:.1}"),
        auto / staged,
        1.5,
    );
}

#[test]
fn tune_says_why_the_drivers_copy_is_not_chosen_over_a_slow_peer_link() {
    let host =
        "cross_socket_peer_gbs = 9.9\ncross_socket_host_gbs = 12.0\ncross_socket_driver_gbs = 22.0";
    let setting = two_sockets(true, host);
    let plan = setting.open(Some(setting.tune())).plan(0, 1, GIB).unwrap();
    assert_eq!(plan.route(), Route::Staged);
    let [warning] = plan.warnings() else {
        panic!("{plan}")
    };
    assert!(
        warning.contains("`driver` at 2") && warning.contains("force it"),
        "{warning}"
    );

    let sound = two_sockets(true, "");
    let plan = sound.open(Some(sound.tune())).plan(0, 1, GIB).unwrap();
    assert_eq!((plan.route(), plan.warnings()), (Route::Direct, &[][..]));
}
