//! What the stand-in does for programs other than gpuferry.

mod support;

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::time::Duration;

use gpuferry::Ferry;
use gpuferry::cudarc::driver::sys::CUresult::{self, *};
use gpuferry::cudarc::driver::{CudaContext, DevicePtr, result, sys};
use gpuferry_standin::{StandIn, inside};
use support::*;

/// Makes a driver call that writes its answer through its first argument.
macro_rules! ask {
    ($name:ident($($argument:expr),*)) => {{
        let mut answer = std::mem::MaybeUninit::zeroed();
        // SAFETY: the arguments are as cuda.h asks, and on success the answer has been written.
        unsafe {
            sys::$name(answer.as_mut_ptr() $(, $argument)*).result().unwrap();
            answer.assume_init()
        }
    }};
}

fn pointer_attribute(mut which: sys::CUpointer_attribute, address: u64) -> i32 {
    let mut value = 0u64;
    let mut slot = (&raw mut value).cast::<c_void>();
    // SAFETY: no attribute is wider than the slot.
    unsafe { sys::cuPointerGetAttributes(1, &mut which, &mut slot, address) }
        .result()
        .unwrap();
    value as i32
}

#[test]
fn queries_are_answered_as_a_real_driver_answers_them() {
    use sys::CUdevice_attribute::*;
    use sys::CUpointer_attribute::*;
    StandIn::new(NVLINK).run_test(|| {
        let _context = CudaContext::new(1).unwrap();
        let (pinned, device) = (
            ask!(cuMemAllocHost_v2(KIB)) as u64,
            ask!(cuMemAlloc_v2(KIB)),
        );
        assert_eq!(
            pointer_attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, pinned),
            1
        );
        assert_eq!(
            pointer_attribute(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pinned),
            1
        );
        assert_eq!(
            pointer_attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, device),
            2
        );
        assert_eq!(
            pointer_attribute(CU_POINTER_ATTRIBUTE_IS_MANAGED, device),
            0
        );
        for (attribute, value) in [
            (CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, 0),
            (CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED, 1),
            (CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES, 0),
        ] {
            assert_eq!(
                ask!(cuDeviceGetAttribute(attribute, 0)),
                value,
                "{attribute:?}"
            );
        }
        for code in [
            CUDA_SUCCESS,
            CUDA_ERROR_NOT_READY,
            CUDA_ERROR_ILLEGAL_ADDRESS,
        ] {
            let mut name = std::ptr::null();
            // SAFETY: it writes a pointer to a static string.
            let name = unsafe {
                sys::cuGetErrorName(code, &mut name).result().unwrap();
                CStr::from_ptr(name)
            };
            assert_eq!(name.to_str().unwrap(), format!("{code:?}"));
        }
    });
}

/// Makes five calls that CUDA allows and gpuferry must never make, on GPUs with no peer access.
fn calls_that_gpuferry_avoids() -> Vec<CUresult> {
    let first = CudaContext::new(0).unwrap();
    let (here, near) = (ask!(cuStreamCreate(1)), ask!(cuMemAlloc_v2(KIB)));
    let (pinned, event) = (ask!(cuMemHostAlloc(KIB, 0)) as u64, ask!(cuEventCreate(0)));
    let second = CudaContext::new(1).unwrap();
    let (there, far) = (ask!(cuStreamCreate(1)), ask!(cuMemAlloc_v2(KIB)));
    let mut codes = Vec::new();
    // SAFETY: every handle is alive, and every range is `KIB` bytes long.
    unsafe {
        let mut finish = |code, stream| {
            codes.push(code);
            sys::cuStreamSynchronize(stream).result().unwrap();
        };
        first.bind_to_thread().unwrap();
        finish(sys::cuMemsetD8Async(pinned, 1, KIB, here), here);
        second.bind_to_thread().unwrap();
        // Pinned memory that is not portable, from another context.
        finish(sys::cuMemcpyAsync(pinned, far, KIB, there), there);
        // A stream whose context is not current.
        finish(sys::cuEventRecord(event, here), here);
        finish(sys::cuMemcpyAsync(pinned, near, KIB, here), here);
        // The plain copy, between GPUs.
        finish(sys::cuMemcpyAsync(far, near, KIB, there), there);
    }
    codes
}

#[test]
fn other_programs_may_do_all_that_cuda_allows() {
    StandIn::new(GEFORCE).lenient().run_test(|| {
        assert_eq!(calls_that_gpuferry_avoids(), [CUDA_SUCCESS; 5]);
        assert_eq!(inside::hazards(), "");
    });
}

#[test]
fn our_own_tests_may_not() {
    StandIn::new(GEFORCE).run_test(|| {
        let codes = calls_that_gpuferry_avoids();
        assert!(!codes.contains(&CUDA_SUCCESS), "{codes:?}");
        assert_eq!(inside::hazards().lines().count(), codes.len());
    });
}

#[test]
fn a_kernel_is_launched_and_changes_nothing() {
    const PTX: &CStr = c".version 8.0\n.target sm_50\n.visible .entry scale(.param .u64 data) {}";
    StandIn::new(NVLINK).lenient().run_test(|| {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let sent = random(KIB);
        let slice = stream.clone_htod(&sent).unwrap();
        let module = ask!(cuModuleLoadData(PTX.as_ptr().cast()));
        let kernel = ask!(cuModuleGetFunction(module, c"scale".as_ptr()));
        let most_threads = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK;
        assert_eq!(ask!(cuFuncGetAttribute(most_threads, kernel)), 1024);
        // SAFETY: the name is terminated.
        let missing = unsafe { sys::cuModuleGetFunction(&mut null_mut(), module, c"x".as_ptr()) };
        assert_eq!(missing, CUDA_ERROR_NOT_FOUND);

        let mut address = slice.device_ptr(&stream).0;
        let mut launch = |threads| {
            let arguments = &mut [(&raw mut address).cast()];
            let (grid, block) = ((4, 1, 1), (threads, 1, 1));
            // SAFETY: the kernel takes one pointer.
            unsafe { result::launch_kernel(kernel, grid, block, 0, stream.cu_stream(), arguments) }
        };
        launch(256).unwrap();
        assert_eq!(launch(2048).unwrap_err().0, CUDA_ERROR_INVALID_VALUE);
        assert_eq!(stream.clone_dtoh(&slice).unwrap(), sent);
        assert_eq!(inside::hazards(), "");

        // SAFETY: the module is loaded.
        unsafe { sys::cuModuleUnload(module) }.result().unwrap();
        assert_eq!(launch(256).unwrap_err().0, CUDA_ERROR_INVALID_HANDLE);
    });
}

#[test]
fn a_lookup_gives_the_version_asked_for_or_a_function_that_refuses() {
    StandIn::new(NVLINK).lenient().run_test(|| {
        let look_up = |name: &CStr, version| {
            let mut function = null_mut();
            // SAFETY: the name is terminated, and the status may be null.
            unsafe {
                sys::cuGetProcAddress_v2(name.as_ptr(), &mut function, version, 0, null_mut())
            }
            .result()
            .unwrap();
            function
        };
        let exported = |name: &str| {
            // SAFETY: only the symbol's address is taken.
            unsafe { *sys::culib().get::<*mut c_void>(name).unwrap() }
        };
        assert_eq!(look_up(c"cuMemAlloc", 12_000), exported("cuMemAlloc_v2"));
        assert_eq!(
            look_up(c"cuMemcpyBatchAsync", 12_080),
            exported("cuMemcpyBatchAsync")
        );
        assert_eq!(
            look_up(c"cuMemcpyBatchAsync", 13_000),
            exported("cuMemcpyBatchAsync_v2")
        );
        assert_eq!(look_up(c"malloc", 12_000), null_mut());

        // SAFETY: that is the signature of `cuArrayDestroy`.
        let code = unsafe {
            let destroy: unsafe extern "C" fn(sys::CUarray) -> CUresult =
                std::mem::transmute(look_up(c"cuArrayDestroy", 12_000));
            destroy(null_mut())
        };
        assert_eq!(code, CUDA_ERROR_NOT_SUPPORTED);
    });
}

#[test]
fn a_blocking_download_waits_for_a_message_from_another_rank() {
    StandIn::new(NVLINK).run_test(|| {
        let ticket = Ferry::new().unwrap().ticket().unwrap();
        let sent = [random(8 * MIB), random(8 * MIB)];
        let run_rank = |rank: usize| {
            let peer = 1 - rank;
            let ferry = small().timeout(Duration::from_secs(60)).build().unwrap();
            let stream = CudaContext::new(rank).unwrap().new_stream().unwrap();
            let mut group = ferry
                .with_route(gpuferry::Route::Nccl)
                .join_group(&ticket, rank, 2, rank)
                .unwrap();
            let src = stream.clone_htod(&sent[rank]).unwrap();
            let mut dst = stream.alloc_zeros::<u8>(src.len()).unwrap();
            for _ in 0..5 {
                stream.memset_zeros(&mut dst).unwrap();
                group.exchange(peer, &src, peer, &mut dst).unwrap();
                assert!(stream.clone_dtoh(&dst).unwrap() == sent[peer]);
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(|| run_rank(0));
            scope.spawn(|| run_rank(1));
        });
        assert_eq!(inside::hazards(), "");
    });
}

#[test]
fn a_wait_that_can_never_end_is_still_a_deadlock() {
    StandIn::new(NVLINK).fault("hang:host").run_test(|| {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let slice = stream.alloc_zeros::<u8>(KIB).unwrap();
        assert!(stream.clone_dtoh(&slice).is_err());
        assert!(
            inside::hazards().contains("would block for ever"),
            "{}",
            inside::hazards()
        );
    });
}

#[test]
fn the_harness_says_when_it_has_no_library() {
    // A folder of cargo's, since a link cannot leave its file system.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let alone = folder.path().join("test");
    std::fs::hard_link(std::env::current_exe().unwrap(), &alone).unwrap();
    let output = std::process::Command::new(alone)
        .arg("our_own_tests_may_not")
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(
        !output.status.success() && said.contains("cargo build -p gpuferry-standin"),
        "{said}"
    );
}
