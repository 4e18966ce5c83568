//! Which GPU a number or a name means.

use super::*;

const SLICES: &str = r#"gpu = [
    { model = "a100", mig = true, pci = "0000:10:00.0", smi_index = 0, memory = "10GiB" },
    { model = "a100", mig = true, pci = "0000:10:00.0", smi_index = 0, memory = "20GiB" }]"#;

#[test]
fn masks_drop_what_the_driver_drops_and_say_why() {
    let all = uuids(EIGHT);
    let (full, prefix) = (&all[5], &all[2][..12]);
    let cases: [(&str, &[usize], &str); 13] = [
        ("0, 1", &[0, 1], ""),
        ("3,1x,", &[3, 1], ""),
        (&format!("{full},{prefix}"), &[5, 2], ""),
        ("", &[], "is empty"),
        ("-1", &[], "\"-1\" is not an index"),
        ("NoDevFiles", &[], "\"NoDevFiles\" is not an index"),
        ("8", &[], "out of range for 8 GPUs"),
        ("0,1,2,3,0", &[], "a duplicate hides every GPU"),
        ("0,1,8,2,3", &[0, 1], "with it the rest (\"2,3\")"),
        ("0,2,-1,1", &[0, 2], "\"-1\" is not an index"),
        (&format!("{full},GPU-,{prefix}"), &[5], "ambiguous"),
        (&format!("{full},1"), &[5], "\"1\" is not a UUID"),
        (&format!("1,{full}"), &[1], "starts with an index"),
    ];
    for (mask, expected, why) in cases {
        let host = Host::simulated(&simulator(EIGHT, Some(mask))).unwrap();
        let found: Vec<_> = one_each(&host)
            .iter()
            .map(|it| it.uuid().unwrap().to_string())
            .collect();
        assert_eq!(
            found,
            expected.iter().map(|&gpu| &*all[gpu]).collect::<Vec<_>>(),
            "{mask}"
        );
        let said = match Placement::new(&host, &Rank::new(0), &Policy::default()) {
            Ok(worker) => worker.notes().concat(),
            Err(error) => error.to_string(),
        };
        assert!(
            said.contains(why) && said.is_empty() == why.is_empty(),
            "{mask}: {said}"
        );
    }
}

#[test]
fn any_mask_gives_the_gpus_that_the_driver_shows() {
    let mut words = uuids(EIGHT);
    words.extend(uuids(MIXED));
    words.extend(words.clone().iter().map(|uuid| uuid[..5].to_owned()));
    let word = prop_oneof![
        proptest::sample::select(words),
        "[ -]?[0-9]?x?",
        "[0-7]",
        "[01]"
    ];
    let name = proptest::sample::select(vec![EIGHT, MIXED]);
    for_all(
        (name, proptest::collection::vec(word, 0..4)),
        |(name, entries)| {
            let (found, shown) = found_and_shown(&simulator(name, Some(&entries.join(","))));
            assert_eq!(found, shown);
        },
    );
}

#[test]
fn ordinals_follow_cudas_order_and_not_nvidia_smis() {
    assert_eq!(cores(&one_each(&host(MIXED))), ["4-7", "0-3"]);
    let by_address = Simulator::with_options(&machine(MIXED), &Options::default().pci_bus_order());
    assert_eq!(
        cores(&one_each(&Host::simulated(&by_address).unwrap())),
        ["0-3", "4-7"]
    );
    let (found, shown) = found_and_shown(&simulator(&MIXED.replace("h100", "l4"), Some("1")));
    assert_eq!(found, shown);
}

#[test]
fn a_mig_slice_is_a_gpu_of_its_own() {
    let slices = uuids(SLICES);
    assert!(slices.iter().all(|uuid| uuid.starts_with("MIG-")) && slices[0] != slices[1]);
    let masked = vars(&format!("CUDA_VISIBLE_DEVICES={} LOCAL_RANK=1", slices[1]));
    let me = worker(SLICES, &masked, &sharing("0.5")).unwrap();
    assert_eq!(
        (me.uuid().unwrap().to_string(), me.memory_limit()),
        (slices[1].clone(), Some(10 << 30))
    );

    // Only the driver can resolve the older form of name, and the simulated one does not.
    let older = plain_worker(SLICES, "CUDA_VISIBLE_DEVICES=MIG-GPU-1234/1/2").unwrap_err();
    assert!(
        older.to_string().contains("is not taken by the driver"),
        "{older}"
    );
}

#[test]
fn planning_never_initialises_cuda_whatever_is_missing() {
    let faults = [
        None,
        Some(Fault::missing(Part::Nvml)),
        Some(Fault::missing(Part::Sysfs)),
        Some(Fault::fail(Call::NvmlQuery, 3)),
        Some(Fault::fail(Call::NvmlGetHandle, 15).on(0)),
    ];
    for name in Machine::presets().chain([MIXED, SLICES]) {
        for fault in faults.clone() {
            let simulator = simulator(name, None);
            fault.into_iter().for_each(|fault| simulator.inject(fault));
            let (found, shown) = found_and_shown(&simulator);
            assert_eq!(found, shown, "{name}");
            assert!(!simulator.driver().is_initialized(), "{name}");
        }
    }
}

#[test]
fn planning_also_works_once_cuda_has_started() {
    let simulator = simulator(EIGHT, Some("6,1"));
    simulator.driver().init().unwrap();
    assert_eq!(
        cores(&one_each(&Host::simulated(&simulator).unwrap())),
        ["32-63", "0-31"]
    );
}

#[test]
fn a_child_gets_uuids_from_its_parents_and_the_same_gpu() {
    let all = uuids(EIGHT);
    let parent = vars("CUDA_VISIBLE_DEVICES=4,5,6,7 LOCAL_RANK=3 LOCAL_WORLD_SIZE=8 RANK=11");
    let me = worker(EIGHT, &parent, &sharing("1/2")).unwrap();
    for (visibility, shown, ordinal) in [
        (Visibility::OwnFirst, &[5, 6, 7, 4][..], 0),
        (Visibility::OwnOnly, &[5], 0),
        (Visibility::KeepOrder, &[4, 5, 6, 7], 1),
    ] {
        let (mut vars, mut ancestor) = (parent.clone(), me.clone());
        for _generation in 0..2 {
            vars.extend(ancestor.child_env(visibility));
            let shown: Vec<&str> = shown.iter().map(|&gpu| &*all[gpu]).collect();
            assert_eq!(vars["CUDA_VISIBLE_DEVICES"], shown.join(","));
            assert_eq!(vars["GPUFERRY_ORDINAL"], ordinal.to_string());
            let child = worker(EIGHT, &vars, &Policy::default()).unwrap();
            assert_eq!(
                (child.uuid(), child.cuda_ordinal()),
                (me.uuid(), Some(ordinal))
            );
            assert_eq!(
                (child.cores(), child.memory_limit()),
                (me.cores(), Some(12 << 30))
            );
            assert_eq!((child.rank().local(), child.rank().global()), (3, Some(11)));
            ancestor = child;
        }
        assert_eq!(
            worker(EIGHT, &vars, &sharing("1")).unwrap().memory_limit(),
            Some(12 << 30)
        );
    }
}

#[test]
fn a_launcher_under_a_placed_parent_places_afresh_within_what_it_was_given() {
    let all = uuids(EIGHT);
    let mut child = vars("CUDA_VISIBLE_DEVICES=1,0");
    child.extend(
        worker(EIGHT, &child, &Policy::default())
            .unwrap()
            .child_env(Visibility::OwnFirst),
    );
    let place = |more: &str| {
        worker(
            EIGHT,
            &child.clone().into_iter().chain(vars(more)).collect(),
            &Policy::default(),
        )
    };
    assert_eq!(
        place("LOCAL_RANK=1").unwrap().uuid().unwrap().to_string(),
        all[0]
    );
    assert_refused(place("LOCAL_RANK=2"), "2 visible GPUs");
    assert!(matches!(
        place("CUDA_VISIBLE_DEVICES=7"),
        Err(PlacementError::NoGpu { .. })
    ));
    assert_invalid(place("GPUFERRY_CPUS=many"), "GPUFERRY_CPUS");
}

#[test]
fn a_cpu_only_workers_child_sees_no_gpu_and_needs_none() {
    let mut vars = vars("LOCAL_RANK=8 LOCAL_WORLD_SIZE=9");
    let me = worker(EIGHT, &vars, &Policy::default().cpu_workers(1)).unwrap();
    vars.extend(me.child_env(Visibility::OwnFirst));
    assert_eq!(vars["CUDA_VISIBLE_DEVICES"], "");
    let child = worker(EIGHT, &vars, &Policy::default()).unwrap();
    assert_eq!((child.cuda_ordinal(), child.cores()), (None, me.cores()));
}
