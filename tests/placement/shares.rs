//! Who gets which part of the GPUs and the cores.

use super::*;

#[test]
fn forty_fortieths_fill_one_gpu_and_one_more_does_not_fit() {
    let (host, policy) = (host("1xh100"), sharing("0.025"));
    let workers = Placement::all(&host, 40, &policy).unwrap();
    assert!(
        workers
            .iter()
            .all(|worker| worker.cuda_ordinal() == Some(0))
    );
    assert_eq!(workers[39].memory_limit(), Some(2 << 30));
    assert_refused(Placement::all(&host, 41, &policy), "41 x 0.025 = 1.025");
}

#[test]
fn a_share_never_spans_two_gpus() {
    let (host, policy) = (host(EIGHT), sharing("0.18"));
    for (rank, worker) in Placement::all(&host, 40, &policy)
        .unwrap()
        .iter()
        .enumerate()
    {
        assert_eq!(worker.cuda_ordinal(), Some(rank / 5));
    }
    assert_refused(
        Placement::all(&host, 41, &policy),
        "6 x 0.18 = 1.08 is over 1, and 8 x 5 = 40",
    );
}

#[test]
fn n_nths_fit_and_no_more() {
    let host = host("1xh100");
    for parts in 1..=200 {
        let policy = sharing(&format!("1/{parts}"));
        assert_eq!(Placement::all(&host, parts, &policy).unwrap().len(), parts);
        assert_refused(Placement::all(&host, parts + 1, &policy), "do not fit");
    }
}

#[test]
fn sharing_a_gpu_must_be_asked_for() {
    let host = host("4xa100-mesh");
    let refused = Placement::all(&host, 8, &Policy::default());
    assert_refused(
        refused,
        "8 workers with a GPU each do not fit on 4 visible GPUs",
    );
    assert_eq!(
        Placement::all(&host, 8, &sharing("0.5")).unwrap()[7].cuda_ordinal(),
        Some(3)
    );
    assert_eq!(one_each(&host)[0].memory_limit(), None);
}

#[test]
fn cores_come_from_the_gpus_node_and_cpu_only_workers_get_the_rest() {
    let host = host("4xa100-mesh");
    assert_eq!(cores(&one_each(&host)), ["0-15", "16-31", "32-47", "48-63"]);
    let workers = Placement::all(&host, 4, &Policy::default().cpu_workers(2)).unwrap();
    assert_eq!(cores(&workers), ["0-15", "16-31", "32-47", "48-63"]);
    let gpus: Vec<_> = workers.iter().map(Placement::cuda_ordinal).collect();
    assert_eq!(gpus, [Some(0), Some(1), None, None]);
    let halves = Policy::default().cpu_share(share("0.5"));
    assert_eq!(
        cores(&Placement::all(&host, 4, &halves).unwrap()),
        ["0", "0", "32", "32"]
    );
}

#[test]
fn one_core_can_serve_every_gpu_unless_more_was_asked_for() {
    let host = host(EIGHT).with_core_count(1).unwrap();
    assert_eq!(cores(&one_each(&host)), ["0"; 8]);
    let place = |each| Placement::all(&host, 8, &Policy::default().cpu_share(share(each)));
    assert_eq!(cores(&place("0.125").unwrap()), ["0"; 8]);
    assert_refused(place("0.13"), "8 workers x 0.13 = 1.04");
}

#[test]
fn unknown_or_empty_nodes_still_give_cores() {
    let cloud = one_each(&host("cloud-4xl4"));
    assert_eq!((cloud[3].numa_node(), cloud[3].cores().len()), (None, 12));

    let silent = one_each(&host(r#"gpu = [{ model = "l4", count = 2 }]"#));
    assert_eq!(cores(&silent), ["0-7", "8-15"]);
    assert!(silent[0].notes()[0].contains("does not say which cores are near"));

    let sparse = r#"gpu = [
        { model = "l4", numa_node = 2, domain = 1 },
        { model = "l4", numa_node = 0, cpus = "0-3" },
        { model = "l4", numa_node = 1, cpus = "4-7" }]"#;
    assert_eq!(cores(&one_each(&host(sparse))), ["4-5", "0-3", "6-7"]);
}

#[test]
fn a_budget_takes_mixed_requests_in_any_order() {
    let host = host("1xh100").with_core_count(40).unwrap();
    for small_ones_at in [0, 17, 40] {
        let mut requests = vec![share("0.95"); 40];
        requests.splice(small_ones_at..small_ones_at, [share("0.0125"); 2]);
        let mut budget = Budget::new(&host);
        for cpu_share in requests {
            assert_eq!(budget.take(None, cpu_share).unwrap().cores().len(), 1);
        }
        assert_refused(
            budget.take(None, share("2")),
            "38.025 + 2 = 40.025, with 40 cores",
        );
    }
}

#[test]
fn a_refusal_takes_nothing_and_a_grant_goes_back_only_to_its_budget() {
    let host = host("1xh100");
    let mut budget = Budget::new(&host);
    assert_refused(budget.take(Some(Share::ONE), share("17")), "CPU share");
    let most = budget.take(Some(share("0.75")), Share::ONE).unwrap();
    assert_eq!(
        (most.cuda_ordinal(), most.memory_limit()),
        (Some(0), Some(60 << 30))
    );
    assert_refused(
        budget.take(Some(share("0.5")), share("15")),
        "0.75 + 0.5 = 1.25",
    );
    let rest = budget.take(Some(share("0.25")), share("15")).unwrap();
    assert_invalid(Budget::new(&host).give_back(rest), "another budget");
}

#[test]
fn nonsense_is_an_error() {
    for text in [
        "", "0", "-0.5", "NaN", "inf", "1e30", "1e-30", "1/0", "0/0", "-1/-2", "half",
    ] {
        assert_invalid(text.parse::<Share>(), "is not a share");
    }
    for amount in [
        0.0,
        -1.0,
        f64::NAN,
        f64::INFINITY,
        f64::MAX,
        f64::MIN_POSITIVE,
    ] {
        assert_invalid(Share::new(amount), "is not a share");
    }
    let (host, plain) = (host(EIGHT), Policy::default());
    assert_invalid(Placement::all(&host, 1, &sharing("1.5")), "at most 1");
    assert_invalid(
        Budget::new(&host).take(Some(share("2")), Share::ONE),
        "at most 1",
    );
    assert_invalid(
        Placement::all(&host, 2, &plain.clone().cpu_workers(3)),
        "CPU-only",
    );
    assert_invalid(
        Placement::new(&host, &Rank::new(usize::MAX), &plain),
        "from 1 to 65536",
    );
    for count in [0, usize::MAX] {
        assert_invalid(Placement::all(&host, count, &plain), "from 1 to 65536");
        assert_invalid(host.clone().with_core_count(count), "from 1 to 8192");
    }
}

#[test]
fn whatever_is_taken_and_given_back_the_whole_returns_exactly() {
    let host = host("2x3090-nvlink").with_core_count(3).unwrap();
    let amount = || proptest::sample::select(vec![0.1, 0.3, 1.0 / 3.0, 1.0 / 17.0]);
    let step = (amount(), amount(), proptest::option::of(0..64usize));
    for_all(proptest::collection::vec(step, 0..80), |steps| {
        let (mut budget, mut held) = (Budget::new(&host), Vec::new());
        for (gpu, cpu, release) in steps {
            held.extend(budget.take(Share::new(gpu).ok(), Share::new(cpu).unwrap()));
            if let Some(index) = release.filter(|&index| index < held.len()) {
                budget.give_back(held.swap_remove(index)).unwrap();
            }
        }
        held.into_iter()
            .for_each(|grant| budget.give_back(grant).unwrap());
        assert!((0..2).all(|_| budget.take(Some(Share::ONE), Share::ONE).is_ok()));
        let least = share("0.000001");
        assert_refused(budget.take(Some(least), least), "GPU share");
        assert_eq!(budget.take(None, Share::ONE).unwrap().cores().len(), 1);
        assert_refused(budget.take(None, least), "CPU share");
    });
}

#[test]
fn workers_that_plan_apart_agree_and_do_not_overlap() {
    let host = host(EIGHT);
    let cpu_share = proptest::option::of(1..=2u8);
    for_all(
        (1..=3usize, 1..=8usize, 0..5usize, cpu_share),
        |(per_gpu, gpus, cpu_only, each)| {
            let count = per_gpu * gpus + cpu_only;
            let policy = sharing(&format!("1/{per_gpu}")).cpu_workers(cpu_only);
            let policy = each
                .into_iter()
                .fold(policy, |it, n| it.cpu_share(share(&n.to_string())));
            let mut used = BTreeSet::new();
            for planned in Placement::all(&host, count, &policy).unwrap() {
                let alone = Placement::new(&host, planned.rank(), &policy).unwrap();
                assert_eq!(
                    (alone.uuid(), alone.cores()),
                    (planned.uuid(), planned.cores())
                );
                assert!(
                    alone
                        .cores()
                        .as_slice()
                        .iter()
                        .all(|&core| core < 64 && used.insert(core))
                );
                assert!(alone.numa_node().is_none_or(|node| {
                    alone
                        .cores()
                        .as_slice()
                        .iter()
                        .all(|core| core / 32 == node)
                }));
            }
        },
    );
}

#[test]
fn real_cores_bind_and_simulated_ones_do_not() {
    let allowed = || {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix("Cpus_allowed_list:"))
            .unwrap()
            .trim()
            .to_owned()
    };
    let real = Host::discover().unwrap();
    assert_refused(real.clone().with_core_count(1 << 20), "cannot plan with");
    let one = real.with_core_count(1).unwrap().cores();
    let bind = move || {
        let before = allowed();
        host(EIGHT)
            .with_core_count(1)
            .unwrap()
            .cores()
            .bind_this_thread()
            .unwrap();
        assert_eq!(allowed(), before);
        one.bind_this_thread().unwrap();
        assert_eq!(allowed(), one.to_string());
    };
    std::thread::spawn(bind).join().unwrap();
}
