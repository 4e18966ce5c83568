//! Random machines, and random faults for them.

use std::time::Duration;

use fastrand::Rng;
use gpuferry::sim::raw::{Gpu, Model, Switch, Wiring};
use gpuferry::sim::{Call, Fault, Machine, Part, Target};

pub fn random_machine(random: &mut Rng, most_gpus: usize) -> Machine {
    let model = random.choice(Model::all()).unwrap();
    let (count, switches, has_nvswitch) = (
        random.usize(1..=most_gpus),
        random.usize(..3),
        random.u8(..6) == 0,
    );
    let mut wiring = Wiring {
        name: "random".into(),
        cpu_count: 2,
        ..Wiring::default()
    };
    for index in 0..count {
        let group = random.usize(..3);
        let (numa_node, domain) = (
            (random.u8(..5) > 0).then_some(group as u32 / 2),
            group as u32 / 2,
        );
        let (switch, nvswitch_links) = (
            (group < switches).then_some(group),
            if has_nvswitch { 6 } else { 0 },
        );
        wiring.gpus.push(Gpu {
            numa_node,
            domain,
            host_bridge: group as u32,
            switch,
            nvswitch_links,
            ..Gpu::new("random", index, model)
        });
        wiring.nvlinks.extend(
            (0..index)
                .filter(|_| !has_nvswitch && random.bool())
                .map(|other| ((other, index), 1 + other as u32 % 2)),
        );
    }
    wiring.switches = vec![
        Switch {
            parent: None,
            uplink: wiring.gpus[0].pcie
        };
        switches
    ];
    let over_pcie = random.bool();
    wiring.set_peer_access(|wiring, from, to| over_pcie || wiring.nvlinks_between(from, to) > 0);
    wiring.peer_access.retain(|_| random.u8(..12) > 0);
    Machine::from_wiring(wiring)
}

/// A fault, and whether it may leave memory quarantined.
pub fn random_fault(random: &mut Rng, gpus: usize, verifies: bool) -> (Fault, bool) {
    let target = random
        .choice([
            Target::Direct,
            Target::Direct,
            Target::Direct,
            Target::Nccl,
            Target::Host,
            Target::Local,
            Target::Kernel,
            Target::Batch,
        ])
        .unwrap();
    let (late, times) = (random.u64(..60), random.choice([1, 3, u64::MAX]).unwrap());
    let (fault, quarantines) = match random.u8(..12) {
        // Only verifying covers a copy with a host end, or one within a GPU, once it has been probed.
        kind @ 0..3 => {
            let is_between_gpus = matches!(target, Target::Direct | Target::Nccl);
            let fault = [Fault::drop, Fault::garble, Fault::truncate][usize::from(kind)](target);
            (
                if (verifies || is_between_gpus) && random.bool() {
                    fault.after(late).times(times)
                } else {
                    fault
                },
                false,
            )
        }
        3 => (
            Fault::hang(target)
                .after(late * random.u64(..2))
                .times(times),
            true,
        ),
        4 => (Fault::stall(target).after(late), true),
        5 => (
            Fault::delay(
                target,
                Duration::from_millis(random.choice([1, 700, 3000, 40_000]).unwrap()),
            )
            .after(late)
            .times(times),
            true,
        ),
        6 => (
            Fault::fail(Target::AnyCall, random.choice([1, 2, 999]).unwrap())
                .after(random.u64(..1500))
                .times(times.min(3)),
            true,
        ),
        7 => (
            random
                .choice([Fault::poison(target, 700), Fault::fail(Target::Nccl, 6)])
                .unwrap()
                .after(late),
            true,
        ),
        8 => (
            Fault::fail(
                random
                    .choice([
                        Call::CtxEnablePeerAccess,
                        Call::MemAlloc,
                        Call::ModuleLoad,
                        Call::NcclCommInit,
                    ])
                    .unwrap(),
                2,
            )
            .after(late / 10)
            .times(times),
            false,
        ),
        9 => (Fault::rate(target, 0.01 + random.f64()), false),
        10 => {
            return (
                Fault::missing(
                    random
                        .choice([Part::Nccl, Part::Nvml, Part::Sysfs, Part::Batch])
                        .unwrap(),
                ),
                false,
            );
        }
        _ => {
            return (
                random
                    .choice([
                        Fault::peer_limit(1),
                        Fault::pinned_limit(20_000),
                        Fault::pinned_limit(40_000),
                    ])
                    .unwrap(),
                false,
            );
        }
    };
    let (a, b) = (random.usize(..gpus), random.usize(..gpus));
    (
        random
            .choice([fault.clone(), fault.clone().on(a), fault.between(a, b)])
            .unwrap(),
        quarantines,
    )
}
