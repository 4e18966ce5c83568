//! The simulator against published machines. `docs/simulator.md` lists the sources.

use gpuferry::sim::raw::Driver;
use gpuferry::sim::{Fault, Machine, Options, Simulator, Target};
use gpuferry::{Place, Route};

use crate::support::*;
use crate::table::Target::Within;
use crate::table::{Table, publish};
use crate::{by, host_rate};

/// A cell with a simulated rate, a published one, and the error.
fn error_cell(table: &mut Table, what: &str, simulated: f64, published: f64) -> String {
    let error = table.hold([(what.into(), simulated / published - 1.0)], Within(0.15));
    format!("{simulated:.1} / {published:.1} ({error})")
}

const ERRORS: &[&str] = &["Work", "Simulated / published, GB/s"];

fn error_row(table: &mut Table, what: &str, simulated: f64, published: f64) {
    let cell = error_cell(table, what, simulated, published);
    table.row([what, &cell]);
}

fn assert_close(what: &str, simulated: f64, published: f64) {
    let error = 100.0 * (simulated / published - 1.0);
    println!("simulated: {what}: {simulated:.1} against a published {published:.1} ({error:+.1}%)");
    assert!(error.abs() <= 15.0, "{what}");
}

/// Two GPUs of a model on their own root ports, as a machine that no preset describes.
fn pair_of(model: &str, generation: u32, link: &str, peers: bool) -> String {
    let hints = gpuferry::sim::Hints::default()
        .gpu(model)
        .pcie(generation)
        .peer_access(if peers { "all" } else { "none" }.parse().unwrap());
    Machine::parse(
        &format!("\tGPU0\tGPU1\nGPU0\tX\t{link}\nGPU1\t{link}\tX\n"),
        &hints,
    )
    .unwrap()
    .to_toml()
}

/// The published figures are p2pBandwidthLatencyTest's; `docs/simulator.md` lists their sources.
/// The model is held against single calls, and an urgent copy is not cut up in order to yield.
fn unyielding(description: &str) -> Rig {
    Rig::unchecked(description).with_handle(|ferry| ferry.with_priority(gpuferry::Priority::Urgent))
}

#[test]
fn the_simulator_is_within_15_percent_of_published_machines() {
    use Route::{Direct, Driver};
    let preset = String::from;
    #[rustfmt::skip]
    let published = [
        ("dual-socket-8x3090 7-0", preset(GEFORCE), (7, 0), Driver, Some(11.3), Some(16.8)),
        ("2x3090-nvlink", preset(NVLINK), (0, 1), Driver, Some(11.3), Some(16.8)),
        ("2x3090-nvlink", preset(NVLINK), (0, 1), Direct, Some(52.25), Some(101.6)),
        ("dual-socket-4x6000ada 0-3", preset(PCIE_PEERS), (0, 3), Driver, Some(22.2), Some(31.6)),
        ("dual-socket-4x6000ada 0-3", preset(PCIE_PEERS), (0, 3), Direct, Some(26.3), Some(52.1)),
        ("dgx1-v100 0-5", preset("dgx1-v100"), (0, 5), Driver, Some(11.3), Some(16.6)),
        ("dgx1-v100 0-1, one switch *", preset("dgx1-v100"), (0, 1), Driver, Some(9.4), None),
        ("dgx1-v100 0-1, NV2", preset("dgx1-v100"), (0, 1), Direct, Some(145.57 / 3.0), Some(271.0 / 3.0)),
        ("4xa100-mesh 0-1", preset("4xa100-mesh"), (0, 1), Driver, Some(20.2), Some(27.8)),
        ("4xa100-mesh 0-3", preset("4xa100-mesh"), (0, 3), Driver, Some(20.6), Some(21.4)),
        ("4xa100-mesh, NV4", preset("4xa100-mesh"), (0, 1), Direct, Some(274.0 / 3.0), None),
        ("hgx-8xh100 0-7", preset("hgx-8xh100"), (0, 7), Driver, Some(37.2), None),
        ("hgx-8xh100 0-7", preset("hgx-8xh100"), (0, 7), Direct, Some(376.0), None),
        ("RTX 3090, forced peers *", pair_of("rtx3090", 4, "PHB", true), (0, 1), Direct, Some(27.1), Some(54.2)),
        ("RTX 3090, Gen3", pair_of("rtx3090", 3, "NODE", false), (0, 1), Driver, None, Some(8.59)),
        ("RTX 4090", pair_of("rtx4090", 4, "NODE", false), (0, 1), Driver, Some(22.0), Some(30.9)),
        ("RTX 5090", pair_of("rtx5090", 5, "SYS", true), (0, 1), Driver, Some(43.6), Some(57.0)),
        ("RTX 5090 *", pair_of("rtx5090", 5, "SYS", true), (0, 1), Direct, Some(56.6), Some(111.4)),
        ("V100 PCIe", pair_of("v100", 3, "NODE", true), (0, 1), Driver, Some(12.2), Some(16.6)),
        ("V100 PCIe *", pair_of("v100", 3, "NODE", true), (0, 1), Direct, Some(11.35), Some(22.07)),
        ("A100, NV12", pair_of("a100", 4, "NV12", true), (0, 1), Direct, Some(274.0), Some(424.0)),
        ("H200, NV18 *", pair_of("h200", 5, "NV18", true), (0, 1), Direct, Some(396.4), Some(783.7)),
    ];
    publish(
        "error",
        &["Machine", "Route", "One way", "Both ways"],
        |table| {
            for (name, description, (a, b), route, one_way, both_ways) in published {
                let rig = unyielding(&description);
                let mut cells = vec![name.to_string(), format!("`{route}`")];
                for (pairs, published) in [(&[(a, b)][..], one_way), (&[(a, b), (b, a)], both_ways)]
                {
                    let what = format!("{name}, {route}, {} way", pairs.len());
                    cells.push(published.map_or(String::new(), |published| {
                        error_cell(table, &what, by(&rig, route, pairs, 256 * MIB), published)
                    }));
                }
                table.row(cells);
            }
        },
    );
}

/// The driver's copy is our baseline, so an error that slows it flatters us.
#[test]
fn the_drivers_copy_both_ways_is_no_slower_than_published() {
    let gen3 = gpuferry::sim::Hints::default().pcie(3);
    let switches = machine(GEFORCE).with_hints(&gen3).unwrap().to_toml();
    for (what, description, (a, b), published) in [
        ("RTX 3090, Gen3, two switches", &switches[..], (0, 7), 8.59),
        ("RTX 3090, Gen3, one switch", &switches, (0, 1), 6.12),
        ("A100, one socket", "4xa100-mesh", (0, 1), 27.8),
        ("A100, two sockets", "4xa100-mesh", (0, 3), 21.4),
    ] {
        let simulated = by(
            &unyielding(description),
            Route::Driver,
            &[(a, b), (b, a)],
            256 * MIB,
        );
        assert_close(what, simulated, published);
        assert!(simulated > 0.99 * published, "{what}");
    }
}

/// The GB/s of an upload and of a download on GPU 0, each while the other direction stays busy.
fn duplex_rates(rig: &Rig) -> (f64, f64) {
    const BYTES: usize = 64 * MIB;
    for (src, dst) in [
        (Place::Pinned, Place::Gpu(0)),
        (Place::Gpu(0), Place::Pinned),
    ] {
        for bytes in [BYTES, 4 * BYTES] {
            rig.prepare(src, dst, bytes).unwrap();
        }
    }
    rig.sim.set_moves_bytes(false);
    let timed = |times_the_upload: bool| {
        let (up, down) = if times_the_upload {
            (BYTES, 4 * BYTES)
        } else {
            (4 * BYTES, BYTES)
        };
        let (from_host, mut to_host) = (
            rig.alloc_pinned::<u8>(0, up).unwrap(),
            rig.alloc_pinned::<u8>(0, down).unwrap(),
        );
        let (mut to_gpu, from_gpu) = (
            rig.alloc::<u8>(0, up).unwrap(),
            rig.alloc::<u8>(0, down).unwrap(),
        );
        rig.synchronize().unwrap();
        let started = rig.sim.now();
        let upload = rig.copy(&from_host, &mut to_gpu).unwrap();
        let download = rig.copy(&from_gpu, &mut to_host).unwrap();
        (if times_the_upload { upload } else { download })
            .wait()
            .unwrap();
        BYTES as f64 / (rig.sim.now() - started).as_secs_f64() / 1e9
    };
    (timed(true), timed(false))
}

#[test]
fn a_host_link_loses_what_published_ones_do_when_both_directions_are_busy() {
    publish("error-duplex", ERRORS, duplex_errors);
}

fn duplex_errors(table: &mut Table) {
    for (model, generation, upload, download) in [
        ("a100", 4, 11.0, Some(24.0)),
        ("rtx4090", 4, 11.24, None),
        ("h800", 5, 52.75, Some(34.47)),
        ("rtx5090", 5, 50.94, None),
        ("v100", 3, 11.5, Some(11.33)),
    ] {
        let simulated = duplex_rates(&unyielding(&pair_of(model, generation, "PHB", false)));
        error_row(
            table,
            &format!("{model}, upload beside a download"),
            simulated.0,
            upload,
        );
        if let Some(download) = download {
            error_row(
                table,
                &format!("{model}, download beside an upload"),
                simulated.1,
                download,
            );
        }
    }
}

#[test]
fn a_fault_or_a_machine_file_sets_the_duplex_rates() {
    let rig = unyielding("1xh100");
    rig.sim.inject(Fault::rate(Target::DuplexUpload, 20.0));
    let (upload, download) = duplex_rates(&rig);
    assert!(
        (19.0..21.0).contains(&upload) && (33.0..36.0).contains(&download),
        "{upload} {download}"
    );
    assert!(host_rate(&rig.sim, &rig, 0, true, 64 * MIB) > 54.0);

    let described = "format_version = 2\n[host]\nduplex_upload = 0.5\nduplex_download = 1.0\n[[gpu]]\nmodel = \"h100\"";
    let (upload, download) = duplex_rates(&unyielding(described));
    assert!(
        (27.0..28.5).contains(&upload) && download > 54.0,
        "{upload} {download}"
    );
}

/// Two RTX 5090s on one NUMA node, without peer access.
pub const HOST_A: &str = r#"
format_version = 2
peer_access = "none"
[[gpu]]
model = "rtx5090"
count = 2
numa_node = 0
"#;

/// The same on two sockets, of a host that takes writes at full rate only into about 5 MB.
pub const HOST_B: &str = include_str!("../fixtures/write-cache.toml");

#[test]
fn two_rtx_5090s_match_their_published_table() {
    publish("error-5090", ERRORS, errors_on_two_5090s);
}

fn errors_on_two_5090s(table: &mut Table) {
    const ONE_WAY: &[(usize, usize)] = &[(0, 1)];
    const BOTH_WAYS: &[(usize, usize)] = &[(0, 1), (1, 0)];
    let (a, b) = (unyielding(HOST_A), unyielding(HOST_B));
    // The published pipeline has 4 MB pieces, as ours has at these sizes. Each row is for 64 and 256 MiB.
    for (what, rig, route, pairs, published) in [
        (
            "host A, the driver's copy",
            &a,
            Route::Driver,
            ONE_WAY,
            [44.6, 45.8],
        ),
        (
            "host B, the driver's copy",
            &b,
            Route::Driver,
            ONE_WAY,
            [44.8, 44.4],
        ),
        (
            "host A, the driver's copy both ways",
            &a,
            Route::Driver,
            BOTH_WAYS,
            [65.4, 65.9],
        ),
        (
            "host A, a pipeline",
            &a,
            Route::Staged,
            ONE_WAY,
            [55.5, 55.2],
        ),
        (
            "host B, a pipeline",
            &b,
            Route::Staged,
            ONE_WAY,
            [39.7, 37.5],
        ),
        ("host A, NCCL", &a, Route::Nccl, ONE_WAY, [51.4, 52.1]),
        (
            "host A, NCCL both ways",
            &a,
            Route::Nccl,
            BOTH_WAYS,
            [52.6, 52.6],
        ),
    ] {
        for (mib, published) in [64, 256].into_iter().zip(published) {
            error_row(
                table,
                &format!("{what}, {mib} MiB"),
                by(rig, route, pairs, mib * MIB),
                published,
            );
        }
    }
    for (what, rig, uploads, bytes, published) in [
        ("host A, upload of 256 MiB", &a, true, 256 * MIB, 56.3),
        ("host A, download of 256 MiB", &a, false, 256 * MIB, 56.9),
        ("host B, download of 4.6 MiB", &b, false, 4710 * KIB, 55.7),
        ("host B, download of 9.3 MiB", &b, false, 9523 * KIB, 43.9),
        ("host B, download of 256 MiB", &b, false, 256 * MIB, 42.9),
    ] {
        error_row(
            table,
            what,
            host_rate(&rig.sim, rig, 0, uploads, bytes),
            published,
        );
    }
    for (what, rig, published) in [("host A", &a, 101.5), ("host B", &b, 71.1)] {
        let (upload, download) = duplex_rates(rig);
        error_row(
            table,
            &format!("{what}, one link both ways"),
            upload + download,
            published,
        );
    }
}

/// Bare driver calls on one GPU.
struct Bare {
    sim: Simulator,
    driver: Driver,
}

impl Bare {
    fn new(options: &Options) -> Self {
        let sim = Simulator::with_options(&machine(NVLINK), options);
        let driver = sim.driver().clone();
        driver.init().unwrap();
        driver
            .set_current_context(driver.retain_primary(0).unwrap())
            .unwrap();
        sim.set_moves_bytes(false);
        Self { sim, driver }
    }

    fn stream(&self) -> u64 {
        self.driver.create_stream(false).unwrap()
    }

    /// A device address and a pinned one, for an upload.
    fn ends(&self) -> (u64, u64) {
        let bytes = 4 * MIB as u64;
        (
            self.driver.allocate(bytes).unwrap(),
            self.driver.allocate_pinned(bytes, None, true).unwrap(),
        )
    }

    fn copy(&self, (dst, src): (u64, u64), bytes: usize, stream: u64) {
        // SAFETY: both ends are the simulator's own memory.
        unsafe { self.driver.copy(dst, src, bytes as u64, stream) }.unwrap();
    }

    fn microseconds_until_idle(&self, stream: u64) -> u128 {
        let started = self.sim.now();
        self.driver.synchronize(Some(stream)).unwrap();
        (self.sim.now() - started).as_micros()
    }
}

#[test]
fn streams_beyond_the_hardware_queues_take_turns() {
    for (queues, streams_between, is_held_up) in
        [(8, 6, false), (8, 7, true), (1, 0, true), (32, 7, false)]
    {
        let bare = Bare::new(&Options::default().hardware_queues(queues));
        let (long, short) = (bare.ends(), bare.ends());
        let busy = bare.stream();
        for _ in 0..streams_between {
            bare.stream();
        }
        let other = bare.stream();
        bare.copy(long, 4 * MIB, busy);
        // The other direction, so that it needs another engine.
        bare.copy((short.1, short.0), 64, other);
        assert_eq!(
            bare.microseconds_until_idle(other) > 100,
            is_held_up,
            "{queues} queues"
        );
    }
}

#[test]
fn a_copy_engine_stays_with_a_stream_until_a_kernel_comes_between_its_copies() {
    for has_kernels in [false, true] {
        let bare = Bare::new(&Options::default());
        let kernel = bare
            .driver
            .load_module(Some(".entry gpuferry_copy_blocks("))
            .and_then(|module| bare.driver.find_kernel(module, "gpuferry_copy_blocks"))
            .unwrap();
        let (long, short, busy, other) = (bare.ends(), bare.ends(), bare.stream(), bare.stream());
        bare.copy(long, 4 * MIB, busy);
        // It is queued before the rest, and still has to wait for them.
        bare.copy(short, 64, other);
        for _ in 0..9 {
            if has_kernels {
                bare.driver
                    .launch_block_copy(kernel, 0, 0, 0, &[[0, 0]], busy)
                    .unwrap();
            }
            bare.copy(long, 4 * MIB, busy);
        }
        let waited = bare.microseconds_until_idle(other);
        assert!(
            if has_kernels {
                waited < 200
            } else {
                waited > 1400
            },
            "{waited} µs"
        );
    }
}
