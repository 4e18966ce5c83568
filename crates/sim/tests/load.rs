//! What happens when work meets other work, seen through bare driver calls.

use gpuferry_sim::raw::{CaptureMode, Driver, Reduce};
use gpuferry_sim::{HazardKind, Hints, Machine, Simulator};

const MIB: u64 = 1 << 20;

/// GPUs of one model on their own root ports, all peers of each other.
struct Peers {
    sim: Simulator,
    driver: Driver,
    contexts: Vec<u64>,
}

impl Peers {
    fn new(model: &str, count: usize, more: &str) -> Self {
        let text = format!(
            "format_version = 1\npeer_access = \"all\"\n[[gpu]]\nmodel = \"{model}\"\ncount = {count}\n{more}"
        );
        let sim = Simulator::new(&Machine::parse(&text, &Hints::default()).unwrap());
        let driver = sim.driver().clone();
        driver.init().unwrap();
        let contexts: Vec<u64> = (0..count)
            .map(|gpu| driver.retain_primary(gpu).unwrap())
            .collect();
        for &own in &contexts {
            driver.set_current_context(own).unwrap();
            for &peer in contexts.iter().filter(|&&peer| peer != own) {
                driver.enable_peer_access(peer).unwrap();
            }
        }
        Self {
            sim,
            driver,
            contexts,
        }
    }

    fn with_fault(self, fault: &str) -> Self {
        self.sim.inject(fault.parse().unwrap());
        self
    }

    fn on(&self, gpu: usize) -> &Driver {
        self.driver.set_current_context(self.contexts[gpu]).unwrap();
        &self.driver
    }

    fn alloc(&self, gpu: usize, bytes: u64) -> u64 {
        self.on(gpu).allocate(bytes).unwrap()
    }

    fn stream(&self, gpu: usize) -> u64 {
        self.on(gpu).create_stream(false).unwrap()
    }

    fn kernel(&self, gpu: usize, name: &str) -> u64 {
        let module = self
            .on(gpu)
            .load_module(Some(&format!(".entry {name}(")))
            .unwrap();
        self.driver.find_kernel(module, name).unwrap()
    }

    fn copy(&self, gpu: usize, dst: u64, src: u64, bytes: u64, stream: u64) {
        // SAFETY: each end is the simulator's memory, or a test's vector of at least `bytes`.
        unsafe { self.on(gpu).copy(dst, src, bytes, stream) }.unwrap();
    }

    /// From the first call of `queue` until these streams are idle.
    fn microseconds(&self, streams: &[u64], queue: impl FnOnce()) -> f64 {
        let started = self.sim.now();
        queue();
        for &stream in streams {
            self.driver.synchronize(Some(stream)).unwrap();
        }
        (self.sim.now() - started).as_secs_f64() * 1e6
    }

    /// A kernel on GPU 0 sums `bytes` of its own and of each of the next `peers` GPUs'.
    fn microseconds_to_sum(&self, peers: usize, bytes: u64) -> f64 {
        let mut reduce = Reduce {
            dst: self.alloc(0, bytes),
            bytes,
            number: 0,
            reduction: 0,
            count: peers as u64 + 1,
            srcs: [0; 16],
            summed: bytemuck::Zeroable::zeroed(),
        };
        for gpu in 0..=peers {
            reduce.srcs[gpu] = self.alloc(gpu, bytes);
        }
        let (kernel, stream) = (self.kernel(0, "gpuferry_reduce"), self.stream(0));
        self.microseconds(&[stream], || {
            self.on(0).launch_reduce(kernel, &reduce, stream).unwrap()
        })
    }

    /// GPUs 0, 2, 4 and so on each copy so many bytes to the next GPU, all at once. Gives the time,
    /// and whether each copy's bytes arrived.
    fn pairs(&self, sizes: &[u64]) -> (f64, Vec<bool>) {
        let prepare = |(pair, &bytes): (usize, &u64)| {
            let (gpu, mut sent) = (2 * pair, vec![0; bytes as usize]);
            fastrand::fill(&mut sent);
            let (src, dst, stream) = (
                self.alloc(gpu, bytes),
                self.alloc(gpu + 1, bytes),
                self.stream(gpu),
            );
            self.copy(gpu, src, sent.as_ptr() as u64, bytes, stream);
            (gpu, src, dst, stream, sent)
        };
        let copies: Vec<_> = sizes.iter().enumerate().map(prepare).collect();
        let streams: Vec<u64> = copies.iter().map(|copy| copy.3).collect();
        let time = self.microseconds(&streams, || {
            for (gpu, src, dst, stream, sent) in &copies {
                self.copy(*gpu, *dst, *src, sent.len() as u64, *stream);
            }
        });
        let has_arrived = |(gpu, _, dst, _, sent): &(usize, u64, u64, u64, Vec<u8>)| {
            let mut found = vec![0u8; sent.len()];
            let stream = self.stream(gpu + 1);
            self.copy(
                gpu + 1,
                found.as_mut_ptr() as u64,
                *dst,
                sent.len() as u64,
                stream,
            );
            found == *sent
        };
        (time, copies.iter().map(has_arrived).collect())
    }
}

fn six(fault: &str) -> Peers {
    Peers::new("rtx6000ada", 6, "").with_fault(fault)
}

#[track_caller]
fn assert_near(found: f64, expected: f64) {
    assert!(
        (found / expected - 1.0).abs() < 0.03,
        "{found} for {expected}"
    );
}

#[test]
fn reading_seven_pcie_peers_at_once_is_never_quicker_than_published() {
    let machine = Peers::new("rtxpro6000", 8, "");
    for (kib, published) in [
        (10, 50.0),
        (20, 118.5),
        (40, 343.5),
        (80, 856.0),
        (160, 1967.6),
        (320, 4462.4),
        (640, 8431.7),
        (1280, 17032.7),
    ] {
        let simulated = machine.microseconds_to_sum(7, kib << 10);
        assert!(
            (1.0..1.4).contains(&(simulated / published)),
            "{kib} KiB: {simulated} µs"
        );
    }
}

#[test]
fn one_pcie_peer_and_many_nvlink_peers_are_read_at_full_rate() {
    assert!(Peers::new("rtxpro6000", 8, "").microseconds_to_sum(1, MIB) < 35.0);
    assert!(Peers::new("h100", 8, "nvswitch_links = 18").microseconds_to_sum(7, MIB) < 35.0);
}

#[test]
fn separate_kernels_collapse_too_but_only_while_they_reach_different_peers() {
    let machine = Peers::new("rtxpro6000", 3, "");
    let kernel = machine.kernel(0, "gpuferry_copy_pieces");
    let streams = [machine.stream(0), machine.stream(0)];
    let gbs = |ends: [(usize, usize); 2]| {
        let pieces = ends.map(|(from, to)| {
            (
                machine.alloc(to, 16 * MIB),
                machine.alloc(from, 16 * MIB),
                16 * MIB,
            )
        });
        let time = machine.microseconds(&streams, || {
            for (piece, stream) in pieces.into_iter().zip(streams) {
                machine
                    .on(0)
                    .launch_piece_copy(kernel, [piece].into_iter(), stream)
                    .unwrap();
            }
        });
        (32 * MIB) as f64 / time / 1e3
    };
    machine.sim.set_moves_bytes(false);
    assert_near(gbs([(1, 0), (2, 0)]), 0.49);
    assert_near(gbs([(0, 1), (0, 2)]), 2.0);
    assert!(gbs([(1, 0), (1, 0)]) > 45.0 && gbs([(1, 0), (0, 2)]) > 45.0);
}

#[test]
fn an_ada_link_carries_18_gbs_each_way_if_the_download_takes_no_more() {
    let upload_gbs = |model, download_gbs: f64| {
        let machine =
            Peers::new(model, 1, "").with_fault(&format!("rate:duplex-download={download_gbs}"));
        machine.sim.set_moves_bytes(false);
        let host = || machine.on(0).allocate_pinned(64 * MIB, None, true).unwrap();
        let [(from, to), (back_from, back_to)] = [
            (host(), machine.alloc(0, 64 * MIB)),
            (machine.alloc(0, 64 * MIB), host()),
        ];
        let (up, down) = (machine.stream(0), machine.stream(0));
        machine.copy(0, back_to, back_from, 64 * MIB, down);
        let time = machine.microseconds(&[up], || machine.copy(0, to, from, 16 * MIB, up));
        (16 * MIB) as f64 / time / 1e3
    };
    for (download, upload) in [(10.0, 18.0), (18.0, 18.0), (21.0, 15.0), (99.0, 11.9)] {
        assert_near(upload_gbs("rtx4090", download), upload);
    }
    assert_near(upload_gbs("a100", 18.0), 11.9);
}

#[test]
fn on_a_busy_gpu_each_kernel_waits_once_and_no_copy_does() {
    let times = |machine: Peers| {
        let (kernel, stream) = (machine.kernel(0, "gpuferry_copy_pieces"), machine.stream(0));
        let (src, dst) = (machine.alloc(0, 64), machine.alloc(1, 64));
        let launch = |len| {
            machine
                .on(0)
                .launch_piece_copy(kernel, [(dst, src, len)].into_iter(), stream)
                .unwrap()
        };
        [
            machine.microseconds(&[stream], || launch(64)),
            machine.microseconds(&[stream], || launch(0)),
            machine.microseconds(&[stream], || {
                machine.on(0).fill(src, 64, [1; 4], stream).unwrap()
            }),
            machine.microseconds_to_sum(3, 64),
            machine.pairs(&[MIB]).0,
        ]
    };
    let idle = times(six("busy:kernels:5=0.001"));
    let busy = times(six("busy:kernels=0.001"));
    let waits = [0, 1, 2, 3, 4].map(|index| (busy[index] - idle[index]).round());
    assert_eq!(waits, [1000.0, 1000.0, 1000.0, 1000.0, 0.0]);
}

#[test]
fn a_fault_spares_the_first_uses_and_small_copies() {
    assert_eq!(
        six("garble:direct@after=2").pairs(&[64; 3]).1,
        [true, true, false]
    );
    let sizes = [4096, 4097, 1];
    assert_eq!(
        six("drop:direct@above=4KiB").pairs(&sizes).1[..2],
        [true, false]
    );
    let both = six("drop:direct@above=4KiB@after=1");
    assert_eq!(both.pairs(&[8192, 64, 8192]).1, [true, true, false]);
}

#[test]
fn a_rate_holds_only_while_enough_peer_copies_run() {
    let machine = six("rate:direct=1@flows=3");
    let at_full_rate = |bytes: u64| bytes as f64 / 26.3e3;
    assert_near(machine.pairs(&[16 * MIB; 2]).0, at_full_rate(16 * MIB));
    assert_eq!(machine.sim.usage().faults_fired, 0);
    // The two long copies began first, are slowed by the third, and recover when it ends.
    let (time, arrived) = machine.pairs(&[16 * MIB, 16 * MIB, MIB]);
    assert_near(time, MIB as f64 / 1e3 + at_full_rate(15 * MIB));
    assert_eq!(
        (arrived, machine.sim.usage().faults_fired),
        (vec![true; 3], 3)
    );
}

#[test]
fn every_other_action_waits_for_its_load_too() {
    for action in ["drop", "truncate", "garble"] {
        let machine = six(&format!("{action}:direct@flows=3"));
        assert_eq!(machine.pairs(&[MIB; 2]).1, [true; 2], "{action}");
        assert_eq!(machine.pairs(&[MIB; 3]).1, [false; 3], "{action}");
    }
    let late = six("delay:direct=0.01@flows=2");
    assert!(late.pairs(&[MIB]).0 < 100.0);
    assert_near(late.pairs(&[MIB; 2]).0, 10_040.0);

    for fault in [
        "hang:direct@flows=2",
        "stall:direct@flows=2",
        "fail:cuMemAlloc=2@flows=2",
    ] {
        let machine = six(fault);
        assert_eq!(machine.pairs(&[MIB]).1, [true]);
        let ends = [0, 2].map(|gpu| {
            (
                gpu,
                machine.alloc(gpu, 8 * MIB),
                machine.alloc(gpu + 1, 8 * MIB),
                machine.stream(gpu),
            )
        });
        for (gpu, src, dst, stream) in ends {
            machine.copy(gpu, dst, src, 8 * MIB, stream);
        }
        let refuses_calls = machine.driver.allocate(64).is_err();
        let ends_in_time = || {
            machine
                .driver
                .wait_stream(ends[0].3, std::time::Duration::from_secs(1))
                .unwrap()
        };
        assert_eq!(
            [refuses_calls, ends_in_time()],
            [fault.starts_with("fail"); 2],
            "{fault}"
        );
        machine.sim.repair();
        assert!(ends_in_time(), "{fault}");
    }
}

#[test]
fn a_new_graph_races_with_a_destroyed_one_that_the_host_has_not_waited_for() {
    for is_waited_for in [false, true] {
        let machine = Peers::new("l4", 1, "");
        let (driver, buffer) = (machine.on(0), machine.alloc(0, 64));
        for stream in [machine.stream(0), machine.stream(0)] {
            driver.begin_capture(stream, CaptureMode::Global).unwrap();
            driver.fill(buffer, 64, [1; 4], stream).unwrap();
            let executable = driver
                .instantiate_graph(driver.end_capture(stream).unwrap())
                .unwrap();
            driver.launch_graph(executable, stream).unwrap();
            if is_waited_for {
                driver.synchronize(Some(stream)).unwrap();
            } else {
                // A query of an unrelated event lets the work end, and tells the host nothing of it.
                driver.sleep(std::time::Duration::from_millis(1));
                let event = driver.create_event(true).unwrap();
                _ = driver.elapsed_milliseconds(event, event);
            }
            driver.destroy_executable(executable).unwrap();
        }
        let races = machine
            .sim
            .hazards()
            .iter()
            .any(|hazard| hazard.kind() == HazardKind::Race);
        assert_eq!(races, !is_waited_for);
    }
}
