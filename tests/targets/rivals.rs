//! gpuferry beside the best alternative, wins and losses alike.

use std::time::Duration;

use gpuferry::diagnostics::{CollectiveMeasurement, CollectiveTrial, GroupTimer};
use gpuferry::half::bf16;
use gpuferry::sim::Fault;
use gpuferry::{Collective, Ferry, Priority, Reduction, Route};

use crate::model::HOST_B;
use crate::support::*;
use crate::table::Target::Times;
use crate::table::{Table, publish};
use crate::{EIGHT_5090S, host_rate, rate};

/// From this size an all-reduce is timed as a lone call, also from one thread.
const LARGE: usize = 32 * MIB;

/// A machine on which somebody has timed NCCL's all-reduce.
struct Host {
    name: &'static str,
    model: &'static str,
    /// Each has half of the GPUs, if there are two.
    sockets: usize,
    gpus: usize,
    has_peers: bool,
    nvswitch_links: u32,
    has_bf16_times: bool,
    source: &'static str,
    times: &'static [NcclTime],
}

struct NcclTime {
    bytes: usize,
    microseconds: f64,
    /// How many times as fast gpuferry should be.
    target: f64,
    /// The quickest published kernel for such a sum. No simulated time may be much under it.
    best_kernel: Option<f64>,
}

const fn nccl(bytes: usize, microseconds: f64, target: f64, best_kernel: Option<f64>) -> NcclTime {
    NcclTime {
        bytes,
        microseconds,
        target,
        best_kernel,
    }
}

const EIGHT_PRO_6000S: Host = Host {
    name: "8 x RTX PRO 6000",
    model: "rtxpro6000",
    sockets: 2,
    gpus: 8,
    has_peers: false,
    nvswitch_links: 0,
    has_bf16_times: true,
    source: "[sm120-kit](https://github.com/adi-suresh01/sm120-kit/blob/main/issues/pcie-tp8-allreduce/README.md)",
    times: &[nccl(10 * KIB, 33.2, 1.3, Some(7.5))],
};

const EIGHT_RTX_5090S: Host = Host {
    name: "8 x RTX 5090",
    model: "rtx5090",
    has_bf16_times: false,
    source: "[NCCL's tracker](https://github.com/NVIDIA/nccl/issues/1639), at its rate from 1 GiB",
    times: &[nccl(128 * MIB, 8388.6, 1.0, None)],
    ..EIGHT_PRO_6000S
};

const HOSTS: [Host; 6] = [
    Host {
        name: "2 x RTX 5090",
        sockets: 1,
        gpus: 2,
        source: "[lingbot](https://github.com/kaarelkaarelson/lingbot-world-v2-realtime)",
        times: &[
            nccl(4 * KIB, 22.0, 1.3, Some(6.5)),
            nccl(MIB, 54.1, 1.0, None),
            nccl(64 * MIB, 2084.1, 1.3, None),
        ],
        ..EIGHT_RTX_5090S
    },
    EIGHT_RTX_5090S,
    Host {
        name: "8 x RTX 5090, peers",
        has_peers: true,
        source: "[aikitoria](https://github.com/aikitoria/open-gpu-kernel-modules/blob/08dc34555bf8cdacdd89237da42419e6ce5efdc4/README.md)",
        times: &[
            nccl(MIB, 74.7, 1.0, None),
            nccl(32 * MIB, 1284.9, 1.0, None),
        ],
        ..EIGHT_RTX_5090S
    },
    EIGHT_PRO_6000S,
    Host {
        name: "8 x RTX PRO 6000, peers",
        has_peers: true,
        times: &[
            nccl(10 * KIB, 18.5, 1.3, Some(7.5)),
            nccl(80 * KIB, 21.8, 1.0, Some(7.5)),
        ],
        ..EIGHT_PRO_6000S
    },
    Host {
        name: "8 x H800, NVSwitch",
        model: "h800",
        has_peers: true,
        nvswitch_links: 8,
        source: "[Panlichen](https://github.com/Panlichen/nccl-tests/tree/2c51b1bec6fd7b58c973907bf66eb3e8f0d96082/test_scripts/h800_8card)",
        times: &[nccl(256 * MIB, 2896.2, 0.8, None)],
        ..EIGHT_RTX_5090S
    },
];

impl Host {
    fn description(&self) -> String {
        let peer_access = if self.has_peers { "all" } else { "none" };
        let mut text = format!("format_version = 1\npeer_access = {peer_access:?}\n");
        for node in 0..self.sockets {
            let (model, count) = (self.model, self.gpus / self.sockets);
            text += &format!("[[gpu]]\nmodel = {model:?}\ncount = {count}\nnuma_node = {node}\n");
            if self.nvswitch_links > 0 {
                text += &format!("nvswitch_links = {}\n", self.nvswitch_links);
            }
        }
        text
    }

    /// As `gpuferry collective all-reduce` times it, with every bit checked.
    fn all_reduce(&self, bytes: usize, has_ranks: bool) -> CollectiveMeasurement {
        let (rig, gpus) = (
            Rig::timed(&self.description()),
            Vec::from_iter(0..self.gpus),
        );
        let mut trial = if self.has_bf16_times {
            CollectiveTrial::new(
                &Collective::<bf16>::all_reduce(Reduction::Sum),
                &gpus,
                bytes,
            )
        } else {
            CollectiveTrial::new(&Collective::<f32>::all_reduce(Reduction::Sum), &gpus, bytes)
        };
        if bytes < LARGE {
            trial = trial.replay().iterations(20);
        }
        let measured = if has_ranks {
            let member = |&gpu: &usize| (Ferry::simulated(&rig.sim).unwrap(), gpu);
            let mut timer = GroupTimer::new(gpus.iter().map(member)).unwrap();
            trial.summarize(&rig, &trial.run_in_group(&mut timer).unwrap())
        } else {
            trial.run(&rig)
        };
        let measured = measured.unwrap();
        assert_eq!(measured.wrong_elements, 0, "{}", self.name);
        assert!(measured.time > measured.bound, "{}", self.name);
        measured
    }
}

fn show_size(bytes: usize) -> String {
    match bytes {
        ..MIB => format!("{} KiB", bytes / KIB),
        _ => format!("{} MiB", bytes / MIB),
    }
}

/// Our time in microseconds, for a published one.
struct Timed {
    host: &'static Host,
    nccl: &'static NcclTime,
    form: &'static str,
    microseconds: f64,
}

fn all_reduces(table: &mut Table, all: &mut Vec<Timed>) {
    for host in &HOSTS {
        for nccl in host.times {
            let forms: &[bool] = if nccl.bytes < LARGE {
                &[true]
            } else {
                &[true, false]
            };
            for &has_ranks in forms {
                let measured = host.all_reduce(nccl.bytes, has_ranks);
                let microseconds = measured.time.as_secs_f64() * 1e6;
                let (form, size) = (
                    if has_ranks { "ranks" } else { "one thread" },
                    show_size(nccl.bytes),
                );
                let work = format!("{}: {size}, {form}", host.name);
                let is_credible = nccl
                    .best_kernel
                    .is_none_or(|best| microseconds >= 0.9 * best);
                assert!(is_credible, "{work} beats every published kernel");
                let target = Times(nccl.target);
                let result = table.hold([(work, nccl.microseconds / microseconds)], target);
                let graph = match measured.is_graph {
                    Some(true) => ", in a graph",
                    Some(false) => ", no graph",
                    None => "",
                };
                table.row([
                    host.name.into(),
                    size + if host.has_bf16_times {
                        " of `bf16`"
                    } else {
                        ""
                    },
                    format!("{form}{graph}"),
                    format!("{microseconds:.1}"),
                    format!("{:.1}", nccl.microseconds),
                    result,
                    target.to_string(),
                    host.source.into(),
                ]);
                all.push(Timed {
                    host,
                    nccl,
                    form,
                    microseconds,
                });
            }
        }
    }
}

/// A row of the README. Each rival is a speed in GB/s that the simulator gave, and a name.
fn headline(table: &mut Table, machine: &str, work: &str, ours: f64, mut rivals: Vec<(f64, &str)>) {
    rivals.sort_by(|a, b| b.0.total_cmp(&a.0));
    let named: Vec<_> = (rivals
        .iter()
        .map(|(gbs, name)| format!("{name}: {gbs:.1} GB/s")))
    .collect();
    let (ours, ratio) = (format!("{ours:.1} GB/s"), ours / rivals[0].0);
    let rivals = format!("{} (simulated)", named.join("; "));
    table.row([machine, work, &ours, &rivals, &verdict(ratio)]);
}

fn verdict(ratio: f64) -> String {
    format!(
        "{ratio:.2} x{}",
        if ratio < 1.0 { ", **a loss**" } else { "" }
    )
}

/// What `auto` reaches through any GPUs, against the calls that a program could make without gpuferry.
fn copy(
    table: &mut Table,
    (description, fault): (&str, Option<Fault>),
    machine: &str,
    work: &str,
    pairs: &[(usize, usize)],
    bytes: usize,
) {
    let [rig, unchecked] = [Rig::timed, Rig::unchecked].map(|open| {
        let rig = open(description);
        fault.iter().for_each(|fault| rig.sim.inject(fault.clone()));
        rig.with_handle(|ferry| ferry.with_via(0..ferry.topology().gpus().len()).unwrap())
    });
    let plain = match rig.topology().peer_access(pairs[0].0, pairs[0].1) {
        true => (Route::Direct, "a peer copy"),
        false => (Route::Driver, "the driver's copy"),
    };
    // An urgent copy is one call, and is not cut up in order to yield.
    let rivals = [plain, (Route::Nccl, "NCCL")].map(|(route, name)| {
        let whole = unchecked.with_route(route).with_priority(Priority::Urgent);
        (rate(&unchecked.sim, &whole, pairs, bytes).unwrap(), name)
    });
    let ours = rate(&rig.sim, &rig, pairs, bytes).unwrap();
    headline(table, machine, work, ours, rivals.into());
}

fn copies(table: &mut Table) {
    const BYTES: usize = 256 * MIB;
    copy(
        table,
        (GEFORCE, None),
        "8 x RTX 3090, two sockets",
        "GPU 7 to 0, 256 MiB",
        &[(7, 0)],
        BYTES,
    );
    copy(
        table,
        (GEFORCE, None),
        "the same",
        "both ways at once",
        &[(7, 0), (0, 7)],
        BYTES,
    );
    copy(
        table,
        (GEFORCE, Some(Fault::busy_kernels(Duration::from_millis(1)))),
        "the same",
        "7 to 0, while kernels of 1 ms fill the GPUs",
        &[(7, 0)],
        BYTES,
    );
    for (description, machine, work, pair, bytes) in [
        (
            EIGHT_5090S,
            "8 x RTX 5090, two sockets",
            "GPU 7 to 0, 256 MiB",
            (7, 0),
            BYTES,
        ),
        (
            HOST_B,
            "2 x RTX 5090, slow downloads",
            "GPU 0 to 1, 256 MiB, untuned",
            (0, 1),
            BYTES,
        ),
        (
            "dgx1-v100",
            "DGX-1 V100",
            "GPU 0 to 5 through the others, 1 GiB",
            (0, 5),
            GIB,
        ),
        (
            "4xa100-mesh",
            "4 x A100, NVLink mesh",
            "GPU 0 to 1 through the others, 1 GiB",
            (0, 1),
            GIB,
        ),
    ] {
        copy(table, (description, None), machine, work, &[pair], bytes);
    }
    let rig = Rig::timed("hgx-8xh100");
    let own = vec![(host_rate(&rig.sim, &rig, 0, true, GIB), "its own link")];
    let lent = host_rate(&rig.sim, &rig.with_via(0..8).unwrap(), 0, true, GIB);
    headline(
        table,
        "8 x H100",
        "host to one GPU through the others, 1 GiB",
        lent,
        own,
    );
}

/// For each of these machines and sizes, the quicker of our forms.
fn all_reduce_headlines(table: &mut Table, all: &[Timed]) {
    for (name, bytes) in [
        ("2 x RTX 5090", 64 * MIB),
        ("8 x RTX 5090", 128 * MIB),
        ("8 x RTX PRO 6000, peers", 10 * KIB),
        ("8 x H800, NVSwitch", 256 * MIB),
    ] {
        let forms =
            (all.iter()).filter(|timed| timed.host.name == name && timed.nccl.bytes == bytes);
        let ours = forms
            .min_by(|a, b| a.microseconds.total_cmp(&b.microseconds))
            .unwrap();
        let (nccl, kernel) = (ours.nccl.microseconds, ours.nccl.best_kernel);
        let flashinfer = kernel.map_or(String::new(), |best| format!("FlashInfer: {best:.1} µs; "));
        table.row([
            name.into(),
            format!("all-reduce, {}, {}", show_size(bytes), ours.form),
            format!("{:.1} µs", ours.microseconds),
            format!("{flashinfer}NCCL: {nccl:.1} µs (measured by others)"),
            verdict(kernel.unwrap_or(nccl) / ours.microseconds),
        ]);
    }
}

#[test]
#[ignore = "it is slow"]
fn all_reduces_beside_nccls_and_the_readme_are_as_published() {
    let columns = [
        "Machine",
        "Size",
        "Run by",
        "gpuferry, µs, simulated",
        "NCCL, µs, measured",
        "Speed",
        "Target",
        "Source",
    ];
    let mut all = Vec::new();
    publish("all-reduce-nccl", &columns, |table| {
        table.tolerance = Some(crate::table::TOLERANCE_AMONG_RANKS);
        all_reduces(table, &mut all)
    });

    let columns = [
        "Machine",
        "Work",
        "gpuferry, simulated",
        "Alternatives, the best first",
        "Speed against the best",
    ];
    publish("headlines", &columns, |table| {
        copies(table);
        all_reduce_headlines(table, &all);
    });
}
