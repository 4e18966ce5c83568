//! The real CUDA, NCCL and NVML back end, and real cudarc, on the stand-in libraries.

mod support;

use std::sync::Arc;

use gpuferry::cudarc::driver::{CudaContext, CudaSlice, CudaStream, sys};
use gpuferry::diagnostics::{Outcome, Trial, selftest};
use gpuferry::{Error, Ferry, Link, Place, Route};
use gpuferry_standin::{StandIn, inside};
use support::*;

/// A test whose body runs in a process on the given stand-in.
macro_rules! on {
    ($standin:expr, fn $name:ident() $body:block) => {
        #[test]
        fn $name() {
            StandIn::test(stringify!($name), || $standin, || $body);
        }
    };
}

fn passes_selftest() -> Vec<String> {
    let mut checks = Vec::new();
    selftest(&small(), |check| checks.push(check)).unwrap();
    let failed: Vec<_> = checks
        .iter()
        .filter(|check| check.outcome == Outcome::Failed)
        .collect();
    assert!(failed.is_empty(), "{failed:#?}");
    assert_eq!(inside::hazards(), "");
    checks
        .into_iter()
        .filter(|check| check.outcome == Outcome::Passed)
        .map(|check| check.name)
        .collect()
}

fn has(passed: &[String], name: &str) -> bool {
    passed.iter().any(|passed| passed.contains(name))
}

on! { StandIn::new("dgx1-v100"), fn the_conformance_suite_passes_on_every_route() {
    let passed = passes_selftest();
    assert!(Route::ALL.iter().all(|route| passed.iter().any(|name| name.starts_with(route.name()) && name.ends_with("sizes"))));
    assert!(has(&passed, "cudarc") && has(&passed, "batch call") && has(&passed, "copy kernel"));
}}

on! { StandIn::new("1xh100"), fn the_conformance_suite_passes_on_one_gpu() {
    assert!(has(&passes_selftest(), "nccl 0->0: sizes"));
}}

on! { StandIn::new(NVLINK).fault("missing:host-pointers"), fn the_conformance_suite_passes_where_registered_memory_has_another_address() {
    assert!(has(&passes_selftest(), "caller's"));
}}

on! { StandIn::new(NVLINK).posing_as(12_020), fn the_same_binary_works_on_a_cuda_12_2_driver() {
    let passed = passes_selftest();
    assert!(has(&passed, "direct 1->0: blocks") && !has(&passed, "batch call"));
}}

on! { StandIn::new("1xh100").posing_as(12_080).fault("fail:cuModuleLoadData=222"), fn the_older_batch_call_is_used_where_it_is_the_only_one() {
    let measured = Trial::new(Place::Pinned, 0, MIB).blocks(2000).run(&small().build().unwrap()).unwrap();
    assert!(measured.verified && measured.plan.unwrap().reason().contains("batch"));
}}

on! { StandIn::new("1xh100").posing_as(11_080), fn a_driver_before_cuda_12_is_refused() {
    assert!(Ferry::new().unwrap_err().to_string().contains("11.8"));
}}

on! { StandIn::new("hgx-8xh100"), fn nvml_is_read_through_its_real_binding() {
    let ferry = Ferry::new().unwrap();
    let (topology, gpu) = (ferry.topology(), &ferry.topology().gpus()[7]);
    assert!(!topology.is_simulated());
    assert_eq!((topology.link(0, 7), topology.link_without_nvlink(0, 1)), (Some(Link::NvLink(18)), Some(Link::Node)));
    assert_eq!((gpu.smi_index(), gpu.numa_node(), gpu.cpus()[0], gpu.pcie_path()[0].generation()), (Some(7), Some(1), 96, Some(5)));
    assert_eq!(gpuferry::placement::Host::discover().unwrap().gpu_count(), 8);
}}

// Here the CPU moves a probe's bytes while the host waits, so the host's clock finds NVLink slow.
on! { StandIn::new("hgx-8xh100"), fn a_host_that_is_late_to_notice_does_not_make_a_link_slow() {
    let plan = Ferry::new().unwrap().prepare(0, 1, 64 * MIB).unwrap();
    assert_eq!((plan.route(), plan.warnings()), (Route::Direct, &[][..]));
}}

on! { StandIn::new(NVLINK).without_library("libnccl.so.2").without_library("libnvidia-ml.so.1"), fn nccl_and_nvml_are_optional() {
    let ferry = small().build().unwrap();
    assert_eq!(checked_copy(&ferry, 0, 1, MIB).unwrap(), Route::Direct);
    let error = checked_copy(&ferry.with_route(Route::Nccl), 0, 1, MIB).unwrap_err().to_string();
    assert!(error.contains("NCCL is missing") && error.contains("libnccl.so.2"), "{error}");
}}

on! { StandIn::new(NVLINK).without_library("libcuda.so.1").without_library("libcuda.so"), fn no_driver_is_an_error() {
    assert!(matches!(Ferry::new(), Err(Error::NoDriver { reason, .. }) if reason.contains("install the NVIDIA driver")));
}}

on! { StandIn::new(NVLINK).fault("fail:cuInit=34"), fn the_toolkits_stub_is_named_with_its_path() {
    let error = Ferry::new().unwrap_err().to_string();
    assert!(error.contains("stub") && error.contains(&std::env::var("LD_LIBRARY_PATH").unwrap()), "{error}");
}}

on! { StandIn::new(NVLINK).fault("fail:cuMemAlloc=54321"), fn a_code_that_nobody_knows_is_reported_as_it_is() {
    assert!(matches!(Ferry::new().unwrap().alloc::<u8>(0, 1), Err(Error::Cuda { code: 54321, .. })));
}}

#[test]
fn each_missing_symbol_is_an_error_or_a_route_ruled_out() {
    const NAME: &str = "each_missing_symbol_is_an_error_or_a_route_ruled_out";
    if StandIn::is_inside() {
        let outcome = small().build().and_then(|ferry| {
            checked_copy(&ferry, 0, 1, 9).and(checked_copy(&ferry.with_route(Route::Nccl), 0, 1, 9))
        });
        return println!("{outcome:?}");
    }
    let sources = [
        include_str!("../src/driver/cuda/api.rs"),
        include_str!("../src/driver/nccl.rs"),
    ];
    let declared = sources.into_iter().flat_map(|source| {
        source
            .split("optional {")
            .nth(usize::from(source.contains("macro_rules! c_functions")))
            .unwrap()
            .lines()
    });
    let symbols: Vec<&str> = declared
        .filter_map(|line| line.trim().split_once('(').map(|(name, _)| name))
        .filter(|name| name.starts_with("cu") || name.starts_with("nccl"))
        .collect();
    assert!(symbols.len() > 50, "{symbols:?}");
    for symbol in symbols {
        let standin = StandIn::new(NVLINK).without_symbol(symbol);
        let output = standin
            .command(std::env::current_exe().unwrap())
            .args([NAME, "--exact", "--nocapture"])
            .output()
            .unwrap();
        assert!(
            output.status.success()
                && String::from_utf8_lossy(&output.stdout).contains(&format!("has no {symbol};")),
            "{symbol}: {output:?}"
        );
    }
}

/// The route of a copy whose peer link fails after its probe, and whether the bytes arrived.
fn copy_over_a_link_gone_bad(ferry: &Ferry) -> gpuferry::Result<(Route, bool)> {
    let ((src, sent), mut dst) = (filled(ferry, 0, MIB), ferry.alloc(1, MIB)?);
    ferry.prepare(0, 1, MIB)?;
    inside::inject("garble:direct");
    let route = ferry.copy(&src, &mut dst)?.route().unwrap();
    Ok((route, ferry.to_vec(&dst)? == sent))
}

#[test]
fn environment_switches_are_read_by_value() {
    const NAME: &str = "environment_switches_are_read_by_value";
    if StandIn::is_inside() {
        let outcome = small().build().and_then(|ferry| {
            if std::env::var_os("NCCL_COMM_BLOCKING").is_some() {
                ferry.with_route(Route::Nccl).prepare(0, 1, MIB)?;
            }
            copy_over_a_link_gone_bad(&ferry)
        });
        inside::repair();
        let verifying = small().verify(true).build();
        let verified = verifying.and_then(|ferry| copy_over_a_link_gone_bad(&ferry));
        return println!("{outcome:?}, and verifying {verified:?}");
    }
    let standin = StandIn::new(NVLINK);
    for (variable, value, said) in [
        (
            "GPUFERRY_DISABLE",
            "direct, NCCL",
            "Ok((Staged, true)), and",
        ),
        ("GPUFERRY_DISABLE", "", "route: Some(Direct) })"),
        ("GPUFERRY_DISABLE", "0", "Err(Corrupted"),
        ("GPUFERRY_DISABLE", "p2p", "is not a route"),
        ("NCCL_COMM_BLOCKING", "1", "with no deadline"),
        ("GPUFERRY_VERIFY", "false", "Ok((Direct, false))"),
        ("GPUFERRY_VERIFY", "0", "verifying Ok((Staged, true))"),
        ("GPUFERRY_VERIFY", "1", "Ok((Staged, true)), and"),
        ("GPUFERRY_VERIFY", "maybe", "set it to 1 or 0"),
    ] {
        let output = standin
            .command(std::env::current_exe().unwrap())
            .env(variable, value)
            .args([NAME, "--exact", "--nocapture"])
            .output()
            .unwrap();
        assert!(
            String::from_utf8_lossy(&output.stdout).contains(said),
            "{variable}={value}: {output:?}"
        );
    }
}

fn created_streams() -> [Arc<CudaStream>; 2] {
    [0, 1].map(|gpu| CudaContext::new(gpu).unwrap().new_stream().unwrap())
}

// If a later cudarc orders this copy, the checker needs another independent race to find.
on! { StandIn::new(NVLINK), fn cudarcs_own_copy_races_with_the_drop_of_its_source() {
    assert!(include_str!("../Cargo.lock").contains("name = \"cudarc\"\nversion = \"0.19.10\""), "this test is about cudarc 0.19.10");
    let [here, there] = created_streams();
    let src = here.clone_htod(&random(MIB)).unwrap();
    let _dst = there.clone_dtod(&src).unwrap();
    assert_eq!(inside::hazards(), "");
    drop(src);
    assert!(inside::hazards().contains("race on bytes 0..1048576") && inside::hazards().contains("a free"), "{}", inside::hazards());
}}

on! { StandIn::new(NVLINK), fn the_same_program_through_gpuferry_is_clean() {
    let ([here, there], sent) = (created_streams(), random(MIB));
    let (src, mut dst) = (here.clone_htod(&sent).unwrap(), there.alloc_zeros::<u8>(MIB).unwrap());
    let ferry = Ferry::new().unwrap();
    ferry.copy(&src, &mut dst).unwrap();
    drop(src);
    assert!(there.clone_dtoh(&dst).unwrap() == sent);
    assert_eq!(inside::hazards(), "");
}}

on! { StandIn::new(NVLINK), fn slices_are_ordered_on_every_kind_of_stream_with_tracking_on_or_off() {
    let ferry = small().build().unwrap();
    for (kind, tracks, route) in (0..3).flat_map(|kind| [true, false].into_iter().flat_map(move |tracks| [Route::Direct, Route::Staged, Route::Nccl].map(|route| (kind, tracks, route)))) {
        let [here, there] = [0, 1].map(|gpu| {
            let context = CudaContext::new(gpu).unwrap();
            if !tracks {
                // SAFETY: each slice is used on its own stream only.
                unsafe { context.disable_event_tracking() };
            }
            if kind == 0 { context.new_stream().unwrap() } else if kind == 1 { context.default_stream() } else { context.per_thread_stream() }
        });
        let (forced, sent) = (ferry.with_route(route), random(MIB));
        let (input, mut src, mut dst) = (here.clone_htod(&sent).unwrap(), here.alloc_zeros::<u8>(MIB).unwrap(), there.alloc_zeros::<u8>(MIB).unwrap());
        forced.copy(&src, &mut dst).unwrap();
        let crossed = inside::counts().nvlink_bytes;
        here.memcpy_dtod(&input, &mut src).unwrap();
        there.memset_zeros(&mut dst).unwrap();
        there.context().bind_to_thread().unwrap();
        forced.copy(&src.slice(1..), &mut dst.slice_mut(..MIB - 1)).unwrap();
        assert_eq!(gpuferry::cudarc::driver::result::ctx::get_current().unwrap(), Some(there.context().cu_ctx()));
        assert_eq!(inside::counts().nvlink_bytes - crossed, if route == Route::Staged { 0 } else { MIB as u64 - 1 });
        here.memset_zeros(&mut src).unwrap();
        assert!(there.clone_dtoh(&dst).unwrap()[..MIB - 1] == sent[1..]);
        // cudarc frees a default stream's slice in whichever context is current.
        drop(dst);
        here.context().bind_to_thread().unwrap();
        drop((input, src));
        assert_eq!(inside::hazards(), "", "stream kind {kind}, tracking {tracks}, {route}");
    }
}}

on! { StandIn::new(NVLINK), fn a_per_thread_slice_can_be_dropped_on_another_thread() {
    let ([here, there], ferry, sent) = ([0, 1].map(|gpu| CudaContext::new(gpu).unwrap().per_thread_stream()), small().build().unwrap(), random(MIB));
    let (src, mut dst) = (here.clone_htod(&sent).unwrap(), there.alloc_zeros::<u8>(MIB).unwrap());
    ferry.copy(&src, &mut dst).unwrap();
    let elsewhere = std::thread::spawn(move || {
        here.context().bind_to_thread().unwrap();
        drop(src);
        there.clone_dtoh(&dst).unwrap()
    });
    assert!(elsewhere.join().unwrap() == sent);
    assert_eq!(inside::hazards(), "");
}}

on! { StandIn::new(NVLINK), fn other_streams_are_covered_by_cudarcs_events_or_by_being_named() {
    let ferry = small().build().unwrap();
    for tracks in [true, false] {
        let [here, there] = created_streams();
        let (producer, consumer, sent) = (here.context().new_stream().unwrap(), there.context().new_stream().unwrap(), random(MIB));
        let (input, mut src, mut dst) = (here.clone_htod(&sent).unwrap(), here.alloc_zeros::<u8>(MIB).unwrap(), there.alloc_zeros::<u8>(MIB).unwrap());
        here.synchronize().and(there.synchronize()).unwrap();
        let link = if tracks { ferry.clone() } else { ferry.with_stream(&producer).unwrap().with_stream(&consumer).unwrap() };
        // SAFETY: the only uses on other streams are ordered by the copy, which names them.
        [&here, &there].into_iter().filter(|_| !tracks).for_each(|stream| unsafe { stream.context().disable_event_tracking() });
        producer.memcpy_dtod(&input, &mut src).unwrap();
        let (_src, dst) = if tracks { link.start(src, dst).unwrap().join().unwrap() } else { link.copy(&src, &mut dst).map(|_| (src, dst)).unwrap() };
        assert!(consumer.clone_dtoh(&dst).unwrap() == sent);
    }
    assert_eq!(inside::hazards(), "");
}}

on! { StandIn::new(GEFORCE), fn a_detached_transfer_frees_its_slices_after_the_copy() {
    let ([here, there], ferry) = ([7, 0].map(|gpu| CudaContext::new(gpu).unwrap().default_stream()), small().build().unwrap());
    let slice = |stream: &Arc<CudaStream>| -> CudaSlice<u8> { stream.alloc_zeros(64 * MIB).unwrap() };
    drop(ferry.start(slice(&here), slice(&there)).unwrap());
    assert!(eventually(|| here.synchronize().and(there.synchronize()).is_ok() && inside::counts().device_bytes < MIB as u64));
    assert_eq!(inside::hazards(), "");
}}

on! { StandIn::new(NVLINK), fn a_cudarc_stream_that_is_being_captured_is_refused() {
    let ferry = small().build().unwrap();
    let context = CudaContext::new(0).unwrap();
    for stream in [context.new_stream().unwrap(), context.per_thread_stream()] {
        let (src, mut dst) = (stream.alloc_zeros::<u8>(9).unwrap(), ferry.alloc::<u8>(1, 9).unwrap());
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
        let error = ferry.copy(&src, &mut dst).unwrap_err();
        assert!(matches!(error, Error::Capturing { gpu: 0, .. }) && error.to_string().contains("disable_event_tracking"));
        // SAFETY: the stream is being captured.
        unsafe { gpuferry::cudarc::driver::result::stream::end_capture(stream.cu_stream()) }.unwrap();
        ferry.copy(&src, &mut dst).unwrap();
    }
    // The graph would outlive a slice of another stream just the same.
    let (captured, own) = (context.new_stream().unwrap(), context.new_stream().unwrap());
    let (src, mut dst) = (own.alloc_zeros::<u8>(9).unwrap(), ferry.alloc::<u8>(1, 9).unwrap());
    captured.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
    let error = ferry.with_stream(&captured).unwrap().copy(&src, &mut dst).unwrap_err();
    assert!(error.to_string().contains("disable_event_tracking"));
    // SAFETY: the stream is being captured.
    unsafe { gpuferry::cudarc::driver::result::stream::end_capture(captured.cu_stream()) }.unwrap();
    assert_eq!(inside::hazards(), "");
    assert!(matches!(Rig::new(NVLINK).with_stream(&context.default_stream()), Err(Error::WrongInstance { .. })));
}}

on! { StandIn::new(GEFORCE), fn cudarc_slices_are_copied_in_cudarcs_graph() {
    let ferry = small().build().unwrap();
    let [here, there] = [0, 7].map(|gpu| CudaContext::new(gpu).unwrap());
    // SAFETY: each slice is used on its own stream, or after the host has waited.
    unsafe { (here.disable_event_tracking(), there.disable_event_tracking()) };
    for stream in [here.new_stream().unwrap(), here.per_thread_stream()] {
        let receiving = there.new_stream().unwrap();
        let (mut src, mut dst) = (stream.alloc_zeros::<u8>(300 * KIB).unwrap(), receiving.alloc_zeros::<u8>(300 * KIB).unwrap());
        ferry.prepare_for(&src, &dst, None).unwrap();
        receiving.synchronize().unwrap(); // a launch waits only for the stream that it is made on
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        assert!(matches!(ferry.copy(&src, &mut dst), Err(Error::Capturing { .. })), "the receiving stream is outside");
        receiving.join(&stream).unwrap();
        ferry.copy(&src, &mut dst).unwrap();
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = stream.end_capture(flags).unwrap().unwrap();
        for _ in 0..3 {
            let sent = random(src.len());
            stream.memcpy_htod(&sent, &mut src).unwrap();
            graph.launch().unwrap();
            stream.synchronize().unwrap();
            assert!(receiving.clone_dtoh(&dst).unwrap() == sent);
        }
    }
    assert_eq!(inside::hazards(), "");
}}

on! { StandIn::new("dgx1-v100"), fn cudarc_slices_are_all_reduced_in_order_with_their_streams() {
    use support::reductions::*;
    let (ferry, mut random) = (small().build().unwrap(), fastrand::Rng::with_seed(1));
    let streams = [0, 1, 5].map(|gpu| CudaContext::new(gpu).unwrap().new_stream().unwrap());
    for len in [7, 100_003] {
        let inputs = [(); 3].map(|()| random_elements::<f32>(&mut random, len));
        let mut slices: Vec<_> = streams.iter().zip(&inputs).map(|(stream, input)| stream.clone_htod(input).unwrap()).collect();
        ferry.all_reduce(&mut slices, gpuferry::Reduction::Sum).unwrap();
        for (stream, slice) in streams.iter().zip(&slices) {
            assert!(have_the_same_bits(&stream.clone_dtoh(slice).unwrap(), &reduced(&inputs, gpuferry::Reduction::Sum)));
        }
    }
    assert_eq!(inside::hazards(), "");
}}

on! { StandIn::new(NVLINK), fn a_checked_transfer_that_times_out_still_guards_its_slices() {
    let ([here, there], ferry) = (created_streams(), small().verify(true).timeout(std::time::Duration::from_secs(1)).build().unwrap());
    let ferry = ferry.with_route(Route::Direct);
    let (src, mut dst) = (here.alloc_zeros::<u8>(KIB).unwrap(), there.alloc_zeros::<u8>(KIB).unwrap());
    ferry.copy(&src, &mut dst).unwrap();
    inside::inject("hang:direct");
    assert!(matches!(ferry.start(src, dst).unwrap_err().error(), Error::Timeout { .. }));
    assert_eq!(inside::hazards(), "");
}}

on! { StandIn::new(NVLINK).fault("missing:nccl"), fn a_program_that_is_started_meanwhile_inherits_no_gpu_memory() {
    let descriptors_of_memory = |process: &str| {
        let listing = std::process::Command::new("ls").args(["-l", &format!("/proc/{process}/fd")]).output().unwrap();
        String::from_utf8_lossy(&listing.stdout).matches("memfd:gpuferry-sim").count()
    };
    let ticket = &Ferry::new().unwrap().ticket().unwrap();
    inside::inject("hang:cuMemImportFromShareableHandle");
    let inherited = std::thread::scope(|threads| {
        for rank in 0..2 {
            threads.spawn(move || small().build().unwrap().join_group(ticket, rank, 2, rank).unwrap());
        }
        // Each outbox has three: the driver's own, the exported one, and the peer's copy of that.
        let has_exported = eventually(|| descriptors_of_memory(&std::process::id().to_string()) == 6);
        let inherited = descriptors_of_memory("self");
        inside::repair();
        has_exported.then_some(inherited)
    });
    assert_eq!(inherited, Some(0));
}}

on! { StandIn::new(NVLINK), fn a_groups_failed_message_frees_its_slice_in_the_right_context() {
    let (ferry, stream) = (small().build().unwrap(), CudaContext::new(1).unwrap().default_stream());
    let mut group = ferry.join_group(&ferry.ticket().unwrap(), 0, 1, 1).unwrap();
    assert!(matches!(group.start_recv(5, stream.alloc_zeros::<u8>(9).unwrap()).wait(), Err(Error::Invalid { .. })));
    assert!(stream.context().check_err().is_ok());
}}

on! { StandIn::new(NVLINK), fn shutting_down_is_over_when_the_last_drop_returns() {
    for _ in 0..40 {
        checked_copy(&small().build().unwrap(), 0, 1, 9).unwrap();
        assert_eq!(inside::counts().device_bytes, 0);
    }
}}

on! { StandIn::new(NVLINK).fault("hang:direct"), fn waiting_sleeps_and_keeps_a_real_deadline() {
    let ferry = small().probe_timeout(std::time::Duration::from_millis(500)).build().unwrap();
    let before = inside::counts().calls;
    assert_eq!(checked_copy(&ferry, 0, 1, MIB).unwrap(), Route::Staged);
    // Half a second of spinning would be hundreds of thousands of queries.
    assert!(inside::counts().calls - before < 20_000);
}}

on! { StandIn::new(NVLINK), fn a_child_forked_after_cuda_started_is_told_so() {
    let _parents = Ferry::new().unwrap();
    // SAFETY: no other thread is at work in this process, and the child leaves by `_exit`.
    let status = unsafe {
        match libc::fork() {
            0 => libc::_exit(i32::from(!Ferry::new().is_err_and(|error| error.to_string().contains("forked")))),
            child => {
                let mut status = -1;
                libc::waitpid(child, &mut status, 0);
                status
            }
        }
    };
    assert_eq!(status, 0);
}}

#[test]
fn blocking_launches_are_read_from_the_environment() {
    const NAME: &str = "blocking_launches_are_read_from_the_environment";
    if StandIn::is_inside() {
        let nccl = small().build().unwrap().with_route(Route::Nccl);
        return println!(
            "{:?}, hazards {:?}",
            checked_copy(&nccl, 0, 1, KIB),
            inside::hazards()
        );
    }
    let standin = StandIn::new(NVLINK);
    for (value, said) in [
        ("1", "CUDA_LAUNCH_BLOCKING makes NCCL deadlock"),
        ("0", "Ok(Nccl)"),
    ] {
        let mut command = standin.command(std::env::current_exe().unwrap());
        let output = command
            .env("CUDA_LAUNCH_BLOCKING", value)
            .args([NAME, "--exact", "--nocapture"])
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(
            text.contains(said) && text.contains("hazards \"\""),
            "{value}: {output:?}"
        );
    }
}

/// Makes `mbind` fail on this thread and those that it starts, as Docker's default profile does.
fn forbid_mbind() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    let instruction = |code: u32, jf, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut filter = [
        instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        instruction(BPF_JMP | BPF_JEQ | BPF_K, 1, libc::SYS_mbind as u32),
        instruction(
            BPF_RET | BPF_K,
            0,
            libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
        ),
        instruction(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    // SAFETY: the program and its instructions outlive the call, which copies them.
    unsafe {
        assert_eq!(
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1u64, 0u64, 0u64, 0u64),
            0
        );
        assert_eq!(
            libc::prctl(
                libc::PR_SET_SECCOMP,
                u64::from(libc::SECCOMP_MODE_FILTER),
                &program
            ),
            0
        );
    }
}

on! { StandIn::new(NVLINK), fn without_mbind_pinned_pages_are_touched_before_they_are_registered() {
    forbid_mbind();
    let cores = || std::fs::read_to_string("/proc/thread-self/status").unwrap().lines().find(|line| line.starts_with("Cpus_allowed:")).map(String::from);
    let (before, ferry) = (cores(), small().build().unwrap());
    let pinned = ferry.alloc_pinned::<u8>(0, 8 * MIB).unwrap();
    // The stand-in registers memory without touching it, so only we can have.
    let mut resident = vec![0u8; 8 * MIB / 4096];
    // SAFETY: the range is mapped, and there is a byte for each of its pages.
    assert_eq!(unsafe { libc::mincore(pinned.as_slice().unwrap().as_ptr().cast_mut().cast(), 8 * MIB, resident.as_mut_ptr()) }, 0);
    assert_eq!(resident[..MIB / (64 * KIB)], [1; 16]);
    assert_eq!(cores(), before);
}}
