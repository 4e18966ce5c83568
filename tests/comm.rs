//! gpuferry's buffers over cudarc's own `Comm`, on the stand-in.

mod support;

use std::sync::Arc;

use gpuferry::cudarc::driver::{CudaContext, CudaStream, result::ctx};
use gpuferry::cudarc::nccl::{Comm, Id};
use gpuferry::{CommGroup, Error};
use gpuferry_standin::{StandIn, inside};
use support::*;

fn new_stream(gpu: usize) -> Arc<CudaStream> {
    CudaContext::new(gpu).unwrap().new_stream().unwrap()
}

fn default_stream(gpu: usize) -> Arc<CudaStream> {
    CudaContext::new(gpu).unwrap().default_stream()
}

fn per_thread_stream(gpu: usize) -> Arc<CudaStream> {
    CudaContext::new(gpu).unwrap().per_thread_stream()
}

fn two_ranks() -> Vec<Comm> {
    Comm::from_devices(vec![new_stream(0), new_stream(1)]).unwrap()
}

#[test]
fn a_message_follows_earlier_copies_and_later_ones_follow_it() {
    StandIn::new(NVLINK).run_test(|| {
        let ferry = small().build().unwrap();
        for stream in [new_stream, default_stream, per_thread_stream] {
            let comms = Comm::from_devices(vec![stream(0), stream(1)]).unwrap();
            let (input, sent) = filled(&ferry, 1, MIB);
            let (mut src, _) = filled(&ferry, 0, MIB);
            let (mut dst, old) = filled(&ferry, 1, MIB);
            let mut saved = ferry.alloc(0, MIB).unwrap();

            // Nothing here waits, and the stand-in runs each step as late as it can.
            ferry.copy(&input, &mut src).unwrap();
            ferry.copy(&dst, &mut saved).unwrap();
            let group = CommGroup::new()
                .send(&comms[0], 1, &mut src)
                .recv(&comms[1], 0, &mut dst);
            group.launch().unwrap();
            ferry.fill(&mut src, 0).unwrap();

            assert!(ferry.to_vec(&dst).unwrap() == sent);
            assert!(ferry.to_vec(&saved).unwrap() == old);
        }
        assert_eq!(inside::hazards(), "");
    });
}

#[test]
fn a_source_that_is_dropped_lives_until_it_is_sent() {
    StandIn::new(NVLINK).run_test(|| {
        let (ferry, comms) = (small().build().unwrap(), two_ranks());
        let (mut src, sent) = filled(&ferry, 0, MIB);
        let mut dst = ferry.alloc::<u8>(1, MIB).unwrap();
        CommGroup::new()
            .send(&comms[0], 1, &mut src)
            .recv(&comms[1], 0, &mut dst)
            .launch()
            .unwrap();
        drop(src);
        let _would_reuse_it = filled(&ferry, 0, MIB);
        ferry.synchronize().unwrap();
        assert!(ferry.to_vec(&dst).unwrap() == sent);
        assert_eq!(inside::hazards(), "");
    });
}

#[test]
fn one_group_swaps_buffers_of_different_types_and_keeps_the_context() {
    StandIn::new(GEFORCE).run_test(|| {
        let (ferry, comms) = (small().build().unwrap(), two_ranks());
        let words: Vec<u64> = (0..1001).map(|_| fastrand::u64(..)).collect();
        let mut words_src = ferry.alloc::<u64>(1, words.len()).unwrap();
        let mut words_dst = ferry.alloc::<u64>(0, words.len()).unwrap();
        ferry.upload(&words, &mut words_src).unwrap();
        let (mut bytes_src, bytes) = filled(&ferry, 0, 77);
        let mut bytes_dst = ferry.alloc::<u8>(1, 77).unwrap();
        let callers = CudaContext::new(5).unwrap();

        CommGroup::new()
            .send(&comms[0], 1, &mut bytes_src)
            .recv(&comms[0], 1, &mut words_dst)
            .send(&comms[1], 0, &mut words_src)
            .recv(&comms[1], 0, &mut bytes_dst)
            .launch()
            .unwrap();

        assert_eq!(ctx::get_current().unwrap(), Some(callers.cu_ctx()));
        assert_eq!(ferry.to_vec(&words_dst).unwrap(), words);
        assert_eq!(ferry.to_vec(&bytes_dst).unwrap(), bytes);
        assert_eq!(inside::hazards(), "");
    });
}

#[test]
fn the_peer_may_be_plain_cudarc_on_another_thread() {
    StandIn::new(NVLINK).run_test(|| {
        let id = Id::new().unwrap();
        let echo = std::thread::spawn(move || {
            let stream = new_stream(1);
            let comm = Comm::from_rank(stream.clone(), 1, 2, id).unwrap();
            let mut slice = stream.alloc_zeros::<u8>(MIB).unwrap();
            comm.recv(&mut slice, 0).unwrap();
            comm.send(&slice, 0).unwrap();
            stream.synchronize().unwrap();
        });
        let comm = Comm::from_rank(new_stream(0), 0, 2, id).unwrap();
        let ferry = small().build().unwrap();
        let (mut src, sent) = filled(&ferry, 0, MIB);
        let mut dst = ferry.alloc::<u8>(0, MIB).unwrap();
        CommGroup::new().send(&comm, 1, &mut src).launch().unwrap();
        CommGroup::new().recv(&comm, 1, &mut dst).launch().unwrap();
        assert!(ferry.to_vec(&dst).unwrap() == sent);
        echo.join().unwrap();
        assert_eq!(inside::hazards(), "");
    });
}

#[test]
fn bad_messages_are_refused_before_nccl_sees_them() {
    StandIn::new(NVLINK).run_test(|| {
        let (ferry, comms) = (small().build().unwrap(), two_ranks());
        let (mut long, sent) = filled(&ferry, 0, 9);
        let mut short = ferry.alloc::<u8>(0, 8).unwrap();
        let refusal = |group: CommGroup| group.launch().unwrap_err().to_string();

        assert!(refusal(CommGroup::new().send(&comms[0], 2, &mut long)).contains("no rank 2"));
        assert!(refusal(CommGroup::new().recv(&comms[1], 0, &mut long)).contains("is on GPU 0"));
        let to_self = CommGroup::new()
            .send(&comms[0], 0, &mut long)
            .recv(&comms[0], 0, &mut short);
        assert!(refusal(to_self).contains("9 bytes and the destination 8"));
        let simulated = Rig::new(NVLINK);
        let mut stranger = simulated.alloc::<u8>(0, 9).unwrap();
        let outcome = CommGroup::new().send(&comms[0], 1, &mut stranger).launch();
        assert!(
            matches!(outcome, Err(Error::WrongInstance { .. })),
            "{outcome:?}"
        );

        CommGroup::new().launch().unwrap();
        let mut same = ferry.alloc::<u8>(0, 9).unwrap();
        CommGroup::new()
            .send(&comms[0], 0, &mut long)
            .recv(&comms[0], 0, &mut same)
            .launch()
            .unwrap();
        assert_eq!(ferry.to_vec(&same).unwrap(), sent);
        assert_eq!(inside::hazards(), "");
    });
}

#[test]
fn a_comm_that_may_not_block_is_refused() {
    StandIn::new(NVLINK).run_test(|| {
        // SAFETY: this process runs one test, which has started no thread yet.
        unsafe { std::env::set_var("NCCL_COMM_BLOCKING", "0") };
        let (ferry, comms) = (small().build().unwrap(), two_ranks());
        let mut src = ferry.alloc::<u8>(0, 9).unwrap();
        let error = CommGroup::new()
            .send(&comms[0], 1, &mut src)
            .launch()
            .unwrap_err();
        assert!(
            error.to_string().contains("NCCL_COMM_BLOCKING=0"),
            "{error}"
        );
    });
}

#[test]
fn a_failed_message_is_reported_and_its_group_is_ended() {
    StandIn::new(NVLINK).run_test(|| {
        let (ferry, comms) = (small().build().unwrap(), two_ranks());
        let (mut src, sent) = filled(&ferry, 0, KIB);
        let mut dst = ferry.alloc::<u8>(1, KIB).unwrap();
        let mut launch = || {
            CommGroup::new()
                .send(&comms[0], 1, &mut src)
                .recv(&comms[1], 0, &mut dst)
                .launch()
        };
        inside::inject("fail:ncclRecv=2");
        let outcome = launch();
        assert!(
            matches!(
                outcome,
                Err(Error::Nccl {
                    gpu: Some(1),
                    code: 2,
                    ..
                })
            ),
            "{outcome:?}"
        );
        inside::repair();
        launch().unwrap();
        assert_eq!(ferry.to_vec(&dst).unwrap(), sent);
        assert_eq!(inside::hazards(), "");
    });
}
