//! Finding out what is there, from sources that may each be missing.

use gpuferry::diagnostics::Trial;
use gpuferry::sim::{Call, Fault, Machine, Options, Part, Simulator};
use gpuferry::{Error, Ferry, Link, Place, Route, Topology};

use crate::support::*;

fn topology(sim: &Simulator) -> Topology {
    Ferry::simulated(sim).unwrap().topology().clone()
}

fn altered(preset: &str, alter: impl FnOnce(&mut gpuferry::sim::raw::Wiring)) -> String {
    let mut wiring = machine(preset).wiring().clone();
    alter(&mut wiring);
    Machine::from_wiring(wiring).to_toml()
}

#[test]
fn the_tree_nodes_and_links_are_found_without_a_context() {
    let rig = Rig::new(GEFORCE);
    let (topology, plan) = (rig.topology(), rig.plan(7, 0, GIB).unwrap());
    assert_eq!(
        (
            topology.link(0, 3),
            topology.link(0, 4),
            topology.link(2, 2)
        ),
        (Some(Link::Pix), Some(Link::Sys), None)
    );
    let (first, last) = (&topology.gpus()[0], &topology.gpus()[7]);
    assert_eq!((last.numa_node(), last.cpus()[0]), (Some(1), 32));
    assert_eq!(
        last.pcie_path()
            .iter()
            .map(|link| (link.generation(), link.width()))
            .collect::<Vec<_>>(),
        [(Some(4), Some(16)); 2]
    );
    assert_eq!(first.pcie_path()[1], topology.gpus()[3].pcie_path()[1]);
    assert_ne!(first.pcie_path()[1], last.pcie_path()[1]);
    assert_eq!(plan.rejected().len(), Route::ALL.len() - 1);
    assert_eq!(rig.sim.usage().contexts, [0; 0]);
}

#[test]
fn an_nvswitch_is_told_from_a_mesh() {
    let (switched, mesh) = (Rig::new("hgx-8xh100"), Rig::new("dgx1-v100"));
    assert_eq!(
        (
            switched.topology().link(0, 7),
            switched.topology().gpus()[0].nvswitch_links()
        ),
        (Some(Link::NvLink(18)), 18)
    );
    assert_eq!(
        [1, 3, 5].map(|to| mesh.topology().link(0, to).unwrap().to_string()),
        ["NV2", "NV1", "SYS"]
    );
    assert_eq!(mesh.topology().gpus()[0].nvswitch_links(), 0);
}

#[test]
fn each_wiring_gets_its_route() {
    for (preset, from, route) in [
        (GEFORCE, 7, Route::Staged),
        (NVLINK, 1, Route::Direct),
        ("hgx-8xh100", 7, Route::Direct),
        (PCIE_PEERS, 3, Route::Direct),
        ("1xh100", 0, Route::Local),
    ] {
        assert_eq!(
            Rig::timed(preset).plan(from, 0, 256 * MIB).unwrap().route(),
            route,
            "{preset}"
        );
    }
    // A checked copy is over sooner if its last hop is the destination's, which then compares at once.
    for (builder, route) in [
        (Ferry::builder(), Route::Staged),
        (Ferry::builder().verify(false), Route::Driver),
    ] {
        let rig = Rig::with(GEFORCE, gpuferry::sim::Schedule::Timed, builder, []);
        assert_eq!(rig.plan(7, 0, 4 * KIB).unwrap().route(), route);
    }
    // Of the routes with no ring on a third GPU, NCCL is the one that can bridge NVLink.
    let cube = Rig::with(
        "dgx1-v100",
        Default::default(),
        Ferry::builder()
            .disable(Route::Relay)
            .disable(Route::Multipath),
        [],
    );
    assert_eq!(cube.plan(0, 5, GIB).unwrap().route(), Route::Staged);
    assert_eq!(
        cube.with_via([1]).unwrap().plan(0, 5, GIB).unwrap().route(),
        Route::Nccl
    );
}

#[test]
fn numberings_are_joined_by_uuid() {
    let all = topology(&Simulator::new(&machine("dgx1-v100")));
    let masked = topology(&Simulator::with_options(
        &machine("dgx1-v100"),
        &Options::default().visible_devices("5,1,0"),
    ));
    let gpu = &masked.gpus()[0];
    assert_eq!(
        (gpu.smi_index(), gpu.uuid(), gpu.numa_node()),
        (Some(5), all.gpus()[5].uuid(), Some(1))
    );
    assert_eq!(
        (masked.link(0, 1), masked.link(0, 2)),
        (Some(Link::NvLink(2)), Some(Link::Sys))
    );
    let uuid = gpu.uuid().to_string();
    for name in [
        "0",
        "smi:5",
        &uuid,
        &uuid[..10],
        &uuid[4..12],
        &gpu.pci().to_string(),
        &format!("0000{}", gpu.pci()).to_uppercase(),
    ] {
        assert_eq!(masked.find(name).unwrap().ordinal(), 0, "{name}");
    }
    for name in ["3", "smi:2", "GPU-", "", "-1", "0000:ff:00.0"] {
        assert!(
            matches!(masked.find(name), Err(Error::UnknownGpu { .. })),
            "{name}"
        );
    }
}

#[test]
fn nvml_and_sysfs_are_each_optional() {
    for missing in [
        &[Part::Nvml][..],
        &[Part::Sysfs],
        &[Part::Nvml, Part::Sysfs],
    ] {
        let rig = Rig::faulty(GEFORCE, missing.iter().copied().map(Fault::missing));
        let expected = if missing.len() == 2 {
            [Link::Phb; 2]
        } else {
            [Link::Pix, Link::Sys]
        };
        assert_eq!(
            [1, 7].map(|to| rig.topology().link(0, to).unwrap()),
            expected,
            "{missing:?}"
        );
        assert_eq!(
            rig.topology().gpus()[7].numa_node(),
            (missing.len() == 1).then_some(1)
        );
        checked_copy(&rig.with_route(Route::Staged), 7, 0, MIB).unwrap();
    }
}

#[test]
fn any_one_nvml_query_may_be_refused() {
    let fired = |query| {
        let rig = Rig::faulty(
            NVLINK,
            [Fault::fail(Call::NvmlQuery, 4).after(query).times(1)],
        );
        assert_eq!(rig.plan(0, 1, MIB).unwrap().route(), Route::Direct);
        assert_eq!(rig.topology().gpus()[1].smi_index(), Some(1));
        rig.sim.usage().faults_fired > 0
    };
    assert!((0..).take_while(|&query| fired(query)).count() > 10);
}

#[test]
fn a_gpu_that_is_lost_to_nvml_leaves_the_rest() {
    let rig = Rig::faulty(GEFORCE, [Fault::fail(Call::NvmlGetHandle, 15).on(2)]);
    assert_eq!(
        [1, 2, 3].map(|gpu| rig.topology().gpus()[gpu].smi_index()),
        [Some(1), None, Some(3)]
    );
    checked_copy(&rig, 3, 1, 100).unwrap();
}

#[test]
fn a_driver_that_will_not_start_is_explained() {
    for (code, remedy) in [
        (802, "fabricmanager"),
        (34, "stub"),
        (100, "CUDA_VISIBLE_DEVICES"),
        (3, "exec"),
        (12345, "12345"),
    ] {
        let sim = Simulator::new(&machine(NVLINK));
        sim.inject(Fault::fail(Call::Init, code));
        let error = Ferry::simulated(&sim).unwrap_err();
        assert!(
            matches!(error, Error::NoDriver { .. }) && error.to_string().contains(remedy),
            "{error}"
        );
    }
}

#[test]
fn addresses_that_differ_only_by_domain_are_different_gpus() {
    let rig = Rig::new(&altered(NVLINK, |wiring| {
        wiring.gpus[1].pci = gpuferry::sim::raw::PciAddress {
            domain: 0x10000,
            ..wiring.gpus[0].pci
        };
    }));
    assert_eq!(
        rig.topology().find("00010000:10:00.0").unwrap().ordinal(),
        1
    );
    assert_eq!(rig.topology().link(0, 1), Some(Link::NvLink(4)));
}

#[test]
fn mig_slices_share_an_address_and_go_through_the_host() {
    let rig = Rig::new(&altered(PCIE_PEERS, |wiring| {
        wiring.gpus[1] = gpuferry::sim::raw::Gpu {
            uuid: wiring.gpus[1].uuid,
            ..wiring.gpus[0].clone()
        };
        wiring.gpus[..2]
            .iter_mut()
            .for_each(|slice| slice.mig = true);
        wiring.peer_access.clear();
    }));
    assert!(
        rig.topology().gpus()[1]
            .uuid()
            .to_string()
            .starts_with("MIG-")
    );
    assert!(
        rig.topology()
            .find(&rig.topology().gpus()[0].pci().to_string())
            .is_err()
    );
    assert!(matches!(
        checked_copy(&rig, 0, 1, MIB).unwrap(),
        Route::Staged | Route::Driver
    ));
    assert!(
        checked_copy(&rig.with_route(Route::Nccl), 0, 1, 9)
            .unwrap_err()
            .to_string()
            .contains("two ranks on one GPU")
    );
}

#[test]
fn speeds_come_from_the_narrowest_link_and_not_from_a_name() {
    let narrow = Rig::timed(&altered(GEFORCE, |wiring| {
        wiring.switches[1].uplink.width = 4
    }));
    assert!((5.0..7.0).contains(&narrow.plan(7, 0, GIB).unwrap().predicted_gbs()));
    let unheard_of = Rig::timed(&altered(PCIE_PEERS, |wiring| {
        for gpu in &mut wiring.gpus {
            (gpu.name, gpu.compute_capability, gpu.pcie.generation) = ("Future".into(), (15, 0), 6);
        }
    }));
    assert!(unheard_of.plan(0, 1, GIB).unwrap().predicted_gbs() > 100.0);
}

#[test]
fn a_saved_machine_has_the_same_topology_and_plans() {
    for preset in Machine::presets() {
        let original = Rig::timed(preset);
        let replayed = Rig::timed(&original.topology().to_machine("saved").to_toml());
        assert_eq!(replayed.topology(), original.topology(), "{preset}");
        let plan = |ferry: &Ferry| {
            ferry
                .with_via(0..ferry.topology().gpus().len())
                .unwrap()
                .plan(ferry.topology().gpus().len() - 1, 0, GIB)
                .unwrap()
                .to_string()
        };
        assert_eq!(plan(&replayed), plan(&original));
    }
}

#[test]
fn emulated_bridges_and_idle_links_do_not_slow_the_plan() {
    let predicted = |rig: &Rig| rig.plan(Place::Pinned, 7, GIB).unwrap().predicted_gbs();
    let sound = predicted(&Rig::timed(GEFORCE));
    for (emulated, missing) in [
        (true, None),
        (false, None),
        (true, Some(Part::Sysfs)),
        (false, Some(Part::Sysfs)),
        (true, Some(Part::Nvml)),
        (false, Some(Part::Nvml)),
    ] {
        let machine = altered(GEFORCE, |wiring| {
            wiring.host.emulated_bridges = emulated;
            wiring.host.idle_links = !emulated;
        });
        let rig = Rig::faulty(&machine, missing.map(Fault::missing));
        assert_eq!(predicted(&rig), sound, "{emulated} {missing:?}");
        assert!(rig.topology().gpus()[7].pcie_path()[0].is_assumed());
    }
}

#[test]
fn a_real_gen1_riser_is_believed() {
    let riser = gpuferry::sim::raw::Pcie {
        generation: 1,
        width: 1,
    };
    let rig = Rig::timed(&altered(NVLINK, |wiring| wiring.gpus[1].pcie = riser));
    assert!(rig.plan(Place::Pinned, 1, GIB).unwrap().predicted_gbs() < 0.2);
    assert!(!rig.topology().gpus()[1].pcie_path()[0].is_assumed());
}

#[test]
fn host_copies_of_a_superchip_run_over_c2c() {
    let file = "format_version = 1\n[[gpu]]\nmodel = 'gh200'\nname = 'Superchip'\nwidth = 1";
    let original = Rig::timed(file);
    let saved = Rig::timed(&original.topology().to_machine("saved").to_toml());
    for rig in [original, saved] {
        let predicted = rig
            .plan(0, Place::Pinned, 64 * MIB)
            .unwrap()
            .predicted_gbs();
        let measured = Trial::new(0, Place::Pinned, 64 * MIB)
            .run(&rig)
            .unwrap()
            .gbs();
        assert!(
            measured > 250.0 && (predicted / measured - 1.0).abs() < 0.1,
            "{predicted} {measured}"
        );
    }
}

#[test]
fn a_long_name_gets_a_short_error() {
    let error = Rig::new(NVLINK)
        .topology()
        .find(&"f".repeat(MIB))
        .unwrap_err();
    assert!(error.to_string().len() < 400);
}
