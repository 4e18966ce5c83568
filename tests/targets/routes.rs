//! What each route reaches.

use gpuferry::diagnostics::{Baseline, Trial};
use gpuferry::sim::{Call, Fault, Machine, Schedule};
use gpuferry::{DeviceBuffer, Ferry, Place, Route};

use crate::support::*;
use crate::table::Target::{Microseconds, Share, Times};
use crate::table::{TARGETS, Table, publish};
use crate::{EIGHT_5090S, against, by, by_the_driver, host_rate, rate, seconds};

#[test]
fn copies_are_as_published() {
    publish("copies", TARGETS, |table| {
        staged_across_sockets(table, GEFORCE);
        both_ways(table);
        broadcast(table);
        every_pair_at_once(table);
        staged_across_sockets(table, EIGHT_5090S);
        through_other_gpus(table);
        probes(table);
    });
}

#[test]
fn scattered_blocks_are_as_published() {
    publish("scattered-blocks", TARGETS, |table| {
        scattered_blocks(table);
        short_uploads(table);
    });
}

fn staged_across_sockets(table: &mut Table, preset: &str) {
    let rig = Rig::timed(preset);
    let leg = host_rate(&rig.sim, &rig, 7, false, GIB).min(host_rate(&rig.sim, &rig, 0, true, GIB));
    for (mib, least) in [(16, 0.80), (64, 0.80), (256, 0.95), (1024, 0.95)] {
        assert_eq!(rig.plan(7, 0, mib * MIB).unwrap().route(), Route::Staged);
        let staged = rate(&rig.sim, &rig, &[(7, 0)], mib * MIB).unwrap();
        let work = format!("`{preset}`, 7 to 0, {mib} MiB: `staged` against the slower host leg");
        table.target(&work, against(staged, leg), staged / leg, Share(least));
    }
}

fn both_ways(table: &mut Table) {
    let rig = Rig::timed(GEFORCE);
    let driver = by_the_driver(GEFORCE, &[(7, 0), (0, 7)], 256 * MIB);
    let staged = by(&rig, Route::Staged, &[(7, 0), (0, 7)], 256 * MIB);
    let work = format!("`{GEFORCE}`, both ways at once, 256 MiB: `staged` against `driver`");
    table.target(&work, against(staged, driver), staged / driver, Times(2.0));
    assert!(rig.stats().pinned_bytes <= 64 * MIB);
}

fn through_other_gpus(table: &mut Table) {
    let driver = by_the_driver("dgx1-v100", &[(0, 5)], GIB);
    let rig = Rig::unchecked("dgx1-v100");
    let everywhere = rig.with_via(0..8).unwrap();
    everywhere
        .with_route(Route::Nccl)
        .prepare(0, 5, GIB)
        .unwrap();
    let before = rig.sim.usage().nvlink_bytes;
    let nccl = by(&rig, Route::Nccl, &[(0, 5)], GIB);
    assert_eq!(
        rig.sim.usage().nvlink_bytes - before,
        2 * GIB as u64,
        "both of NCCL's runs go over NVLink"
    );
    let rig = Rig::timed("dgx1-v100");
    let auto = rate(&rig.sim, &rig.with_via(0..8).unwrap(), &[(0, 5)], GIB).unwrap();
    for (rival, theirs, least) in [("driver", driver, 4.0), ("nccl", nccl, 1.0)] {
        let work = format!("`dgx1-v100`, 0 to 5, 1 GiB: through all GPUs against `{rival}`");
        table.target(&work, against(auto, theirs), auto / theirs, Times(least));
    }

    let rig = Rig::timed("4xa100-mesh");
    let [direct, multipath] =
        [Route::Direct, Route::Multipath].map(|route| by(&rig, route, &[(0, 1)], GIB));
    let work = "`4xa100-mesh`, 1 GiB: `multipath` against `direct`";
    table.target(
        work,
        against(multipath, direct),
        multipath / direct,
        Times(2.8),
    );

    let rig = Rig::timed("hgx-8xh100");
    let own = host_rate(&rig.sim, &rig, 0, true, GIB);
    let lent = host_rate(&rig.sim, &rig.with_via(0..8).unwrap(), 0, true, GIB);
    let work =
        "`hgx-8xh100`, pinned memory to one GPU, 1 GiB: through all GPUs against its own link";
    table.target(work, against(lent, own), lent / own, Times(3.0));
}

fn broadcast(table: &mut Table) {
    let rig = Rig::timed(GEFORCE);
    // The four GPUs of the far socket share one uplink, which must carry the bytes four times.
    let allowed = host_rate(&rig.sim, &rig, 7, true, GIB) * 7.0 / 4.0;
    let src = rig.alloc::<u8>(0, GIB).unwrap();
    let mut dsts: Vec<DeviceBuffer<u8>> = (1..8).map(|gpu| rig.alloc(gpu, GIB).unwrap()).collect();
    let mut heads: Vec<_> = dsts
        .iter_mut()
        .map(|dst| dst.view_mut(..64 * MIB).unwrap())
        .collect();
    rig.broadcast(&src.view(..64 * MIB).unwrap(), &mut heads)
        .unwrap()
        .wait()
        .unwrap();
    let rate = 7.0 * GIB as f64
        / seconds(&rig.sim, || vec![rig.broadcast(&src, &mut dsts).unwrap()])
        / 1e9;
    let work = format!("`{GEFORCE}`, 1 GiB: a broadcast to seven against what the uplinks allow");
    table.target(&work, against(rate, allowed), rate / allowed, Share(0.85));
}

fn scattered_blocks(table: &mut Table) {
    let rig = Rig::timed("1xh100");
    let whole = Trial::new(Place::Pinned, 0, 64 * MIB);
    let blocks = whole.clone().blocks(8192);
    let gbs = |trial: Trial| {
        let measured = trial.run(&rig).unwrap();
        measured.verified.then(|| measured.gbs()).unwrap()
    };
    let ours = gbs(blocks.clone());
    for (rival, trial, target) in [
        (
            "the batch call",
            blocks.clone().baseline(Baseline::Batch),
            Times(1.8),
        ),
        ("a loop", blocks.baseline(Baseline::Raw), Times(5.0)),
        (
            "one contiguous copy",
            whole.baseline(Baseline::Raw),
            Share(0.5),
        ),
    ] {
        let (work, theirs) = (
            format!("`1xh100`, 8,192 blocks of 8 KiB, against {rival}"),
            gbs(trial),
        );
        table.target(&work, against(ours, theirs), ours / theirs, target);
    }
}

fn short_uploads(table: &mut Table) {
    let by_the_batch_call = |rig: &Rig, trial: Trial| {
        let measured = trial.baseline(Baseline::Batch).run(rig).unwrap();
        measured.gbs()
    };
    let uploads = |kib: usize| Trial::new(Place::Pinned, 0, 2048 * kib * KIB).blocks(2048);
    let no_kernel = [Fault::fail(Call::ModuleLoad, 222)];
    let (mut gains, mut predictions) = (Vec::new(), Vec::new());
    for (name, rig) in [
        ("an H100", Rig::timed("1xh100")),
        ("an RTX 3090", Rig::timed(NVLINK)),
        (
            "an H100 with no kernel",
            Rig::with("1xh100", Schedule::Timed, Ferry::builder(), no_kernel),
        ),
    ] {
        for kib in [12, 24] {
            let batch = by_the_batch_call(&rig, uploads(kib));
            assert!((5.0..=7.0).contains(&batch), "{name}: {batch}");
            let ours = uploads(kib).run(&rig).unwrap();
            let (case, gbs) = (format!("{kib} KiB to {name}"), ours.gbs());
            gains.push((case.clone(), gbs / batch));
            predictions.push((case, gbs / ours.plan.unwrap().predicted_gbs()));
        }
        assert!(by_the_batch_call(&rig, uploads(28)) > 15.0, "{name}");
    }
    let work = "2,048 blocks of 12 or 24 KiB, against";
    table.worst_of(&format!("{work} the batch call"), gains, Times(1.1));
    table.worst_of(
        &format!("{work} the plan's prediction"),
        predictions,
        Share(0.8),
    );
}

fn probes(table: &mut Table) {
    let probe = |name: &str| {
        let rig = Rig::timed(name);
        rig.prepare(rig.topology().gpus().len() - 1, 0, 256 * MIB)
            .unwrap();
        (name.to_string(), rig.stats().probe_time.as_secs_f64() * 1e6)
    };
    let times: Vec<_> = Machine::presets().map(probe).collect();
    assert!(
        times.iter().any(|time| time.1 > 100.0),
        "nothing was probed"
    );
    table.worst_of(
        "probing a pair, on each preset",
        times,
        Microseconds(10_000.0),
    );
}

fn every_pair_at_once(table: &mut Table) {
    let rig = Rig::timed(GEFORCE);
    let pairs: Vec<_> = (0..8)
        .flat_map(|from| (0..8).map(move |to| (from, to)))
        .filter(|(from, to)| from != to)
        .collect();
    let staged = by(&rig, Route::Staged, &pairs, 64 * MIB);
    let driver = by_the_driver(GEFORCE, &pairs, 64 * MIB);
    let work = format!("`{GEFORCE}`, all 56 pairs at once, 64 MiB: `staged` against `driver`");
    let pinned = rig.stats().pinned_bytes / MIB;
    let figures = format!("{}, with {pinned} MiB pinned", against(staged, driver));
    table.target(&work, figures, staged / driver, Times(1.0));
    // Everything goes up, and comes down, one of two uplinks.
    assert!(staged < 2.0 * 26.8);
    assert!(rig.sim.usage().pinned_bytes <= 256 * MIB as u64);
}
