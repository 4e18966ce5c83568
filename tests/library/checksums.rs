//! Links that go bad after their probes, with default settings.

use gpuferry::sim::{Call, Fault, Schedule, Target};
use gpuferry::{Batch, BlockMap, DeviceBuffer, Error, Ferry, Reduction, Result, Route, StridedMap};

use crate::support::*;

const DAMAGES: [fn(Target) -> Fault; 3] = [Fault::drop, Fault::garble, Fault::truncate];

/// What a caller's kernel would read, whatever gpuferry thinks of the buffer.
pub struct Peephole(DeviceBuffer<u8>);

impl Peephole {
    pub fn new<T: bytemuck::Pod>(ferry: &Ferry, buffer: &mut DeviceBuffer<T>) -> Self {
        let (gpu, bytes) = (buffer.gpu(), buffer.len() * size_of::<T>());
        let address = buffer
            .use_on(&ferry.stream(gpu).unwrap(), |address| address)
            .unwrap();
        // SAFETY: the tests keep the buffer, and look only while no work uses it.
        Self(unsafe { ferry.adopt(gpu, address, bytes, None, ()) }.unwrap())
    }

    pub fn look(&self, ferry: &Ferry) -> Vec<u8> {
        ferry.synchronize().unwrap();
        ferry.to_vec(&self.0).unwrap()
    }

    pub fn is_all_ones(&self, ferry: &Ferry) -> bool {
        self.look(ferry).iter().all(|&byte| byte == 0xff)
    }
}

#[track_caller]
pub fn assert_names<T: std::fmt::Debug>(outcome: Result<T>, link: &str) {
    let error = outcome.unwrap_err().to_string();
    assert!(
        error.contains(&format!("{link} delivered wrong bytes")),
        "{error}"
    );
}

#[test]
fn a_bad_copy_names_its_link_and_leaves_ones_and_a_retry_goes_another_way() {
    let cases = [
        (NVLINK, Target::Direct, 1, 3),
        (NVLINK, Target::Direct, 1, 9 * MIB + 1),
        (GEFORCE, Target::Host, 7, 300 * KIB),
        ("dgx1-v100", Target::Direct, 5, 2 * MIB),
        ("4xa100-mesh", Target::Direct, 1, 12 * MIB),
    ];
    for (index, (preset, target, to, len)) in cases.into_iter().enumerate() {
        let rig = Rig::new(preset).with_handle(|ferry| {
            ferry
                .with_via(0..ferry.topology().gpus().len().min(4))
                .unwrap()
        });
        let ((src, sent), mut dst) = (filled(&rig, 0, len), rig.alloc::<u8>(to, len).unwrap());
        let (peephole, route) = (
            Peephole::new(&rig, &mut dst),
            rig.prepare(0, to, len).unwrap().route(),
        );
        rig.sim.inject(DAMAGES[index % 3](target).times(1));
        let started = rig.sim.now();
        let receipt = rig.copy(&src, &mut dst).unwrap();
        assert!(
            len > MIB || rig.sim.now() - started < std::time::Duration::from_micros(200),
            "the call waited"
        );
        assert_names(receipt.wait(), &format!("GPU 0 to GPU {to}"));
        assert!(matches!(rig.to_vec(&dst), Err(Error::HalfWritten { .. })));
        assert!(peephole.is_all_ones(&rig), "{route} on {preset}");
        let retry = rig.copy(&src, &mut dst).unwrap();
        assert!(
            retry.route() != Some(route) || route == Route::Relay,
            "{route} on {preset}"
        );
        assert!(rig.to_vec(&dst).unwrap() == sent);
    }
}

#[test]
fn with_its_receipt_dropped_the_next_call_or_synchronize_tells_once() {
    for synchronizes in [true, false] {
        let rig = Rig::with(NVLINK, Schedule::Timed, small(), []);
        let ((src, _), mut dst) = (filled(&rig, 0, KIB), rig.alloc::<u8>(1, KIB).unwrap());
        rig.prepare(0, 1, KIB).unwrap();
        rig.sim.inject(Fault::garble(Target::Direct));
        drop(rig.copy(&src, &mut dst).unwrap());
        rig.let_time_pass(std::time::Duration::from_millis(1));
        let outcome = if synchronizes {
            rig.synchronize()
        } else {
            rig.copy(&src, &mut dst).map(drop)
        };
        assert_names(outcome, "GPU 0 to GPU 1");
        assert_eq!(checked_copy(&rig, 0, 1, KIB).unwrap(), Route::Staged);
    }
}

#[test]
fn what_is_copied_from_bad_bytes_is_bad_and_other_copies_are_not() {
    let rig = Rig::new("hgx-8xh100");
    let (src, sent) = filled(&rig, 0, KIB);
    let [mut bad, mut second, mut other] = [1, 2, 3].map(|gpu| rig.alloc::<u8>(gpu, KIB).unwrap());
    for (from, to) in [(0, 1), (1, 2), (0, 3)] {
        rig.prepare(from, to, KIB).unwrap();
    }
    rig.sim.inject(Fault::garble(Target::Direct).between(0, 1));
    let receipts = [
        rig.copy(&src, &mut bad),
        rig.copy(&bad, &mut second),
        rig.copy(&src, &mut other),
    ]
    .map(Result::unwrap);
    assert_names(receipts[1].wait(), "GPU 0 to GPU 1");
    assert_names(rig.to_vec(&second), "GPU 0 to GPU 1");
    receipts[2].wait().unwrap();
    assert!(rig.to_vec(&other).unwrap() == sent);
    assert_eq!(rig.plan(1, 2, KIB).unwrap().route(), Route::Direct);
}

#[test]
fn blocks_views_and_batches_are_spoiled_whole_and_no_byte_between() {
    const LEN: usize = 240_000;
    let blocks = BlockMap::new(40, (0..3000).map(|block| (block * 7 % 3000, 2 * block))).unwrap();
    let rows = StridedMap::new(&[3000, 40])
        .unwrap()
        .destination(0, &[80, 1])
        .unwrap();
    for way in 0..4 {
        let rig = Rig::new(NVLINK);
        let ((src, _), mut dst) = (filled(&rig, 0, LEN), rig.alloc::<u8>(1, LEN).unwrap());
        let (peephole, mut batch) = (Peephole::new(&rig, &mut dst), Batch::new());
        let (from, to) = (batch.source(&src), batch.destination(&mut dst));
        match way {
            0 | 3 => batch.copy_blocks(from, to, &blocks).unwrap(),
            1 => batch.copy_strided(from, to, &rows).unwrap(),
            _ => (0..3000).for_each(|row| {
                let one = StridedMap::new(&[40])
                    .unwrap()
                    .destination(80 * row, &[1])
                    .unwrap();
                batch.copy_strided(from, to, &one).unwrap()
            }),
        }
        let mut run = || {
            if way == 3 {
                rig.replay_batch(&mut batch)?.wait()
            } else {
                rig.run_batch(&mut batch)?.wait()
            }
        };
        run().unwrap();
        rig.sim.inject(Fault::garble(Target::Direct));
        assert_names(run(), "GPU 0 to GPU 1");
        let spoiled = [[0xff; 40], [0; 40]].as_flattened().repeat(3000);
        assert!(peephole.look(&rig) == spoiled, "way {way}");
        run().unwrap();
        drop(batch);
        rig.to_vec(&dst).unwrap();
    }
}

#[test]
fn one_bad_input_of_a_reduction_spoils_every_output() {
    let cases = [
        ("hgx-8xh100", Target::Direct, 0),
        (GEFORCE, Target::Host, 0),
        (GEFORCE, Target::Host, 2),
    ];
    for ((preset, target, cpu_threads), len) in cases
        .into_iter()
        .flat_map(|case| [(case, 999), (case, 600_000)])
    {
        // Progress keeps the call from the rank kernel, which has tests of its own.
        let rig = Rig::with(preset, Schedule::Late, small().cpu_threads(cpu_threads), [])
            .with_handle(|ferry| ferry.with_progress(|_, _| {}));
        let numbers = bytemuck::pod_collect_to_vec::<u8, u32>(&random(4 * len));
        let mut buffers = [0, 1, 2].map(|gpu| rig.alloc_from(gpu, &numbers).unwrap());
        let peepholes = buffers.each_mut().map(|buffer| Peephole::new(&rig, buffer));
        rig.all_reduce(&mut buffers, Reduction::Max)
            .unwrap()
            .wait()
            .unwrap();
        rig.sim.inject(Fault::garble(target).on(2).times(1));
        assert_names(
            rig.all_reduce(&mut buffers, Reduction::Max)
                .and_then(|receipt| receipt.wait()),
            "",
        );
        _ = rig.synchronize();
        for (buffer, peephole) in buffers.iter().zip(&peepholes) {
            let seen = bytemuck::pod_collect_to_vec::<u8, u32>(&peephole.look(&rig));
            assert!(
                seen.contains(&u32::MAX)
                    && seen
                        .iter()
                        .zip(&numbers)
                        .all(|(seen, right)| [*right, u32::MAX].contains(seen))
            );
            assert!(rig.to_vec(buffer).is_err());
        }
    }
}

#[test]
fn a_relay_to_the_host_or_from_it_is_checked_between_its_gpus() {
    for uploads in [true, false] {
        let rig = Rig::new("hgx-8xh100")
            .with_handle(|ferry| ferry.with_via([1]).unwrap().with_route(Route::Relay));
        let (mut device, sent) = filled(&rig.with_route(Route::Local), 0, 200 * KIB);
        let mut pinned = rig.alloc_pinned::<u8>(0, sent.len()).unwrap();
        rig.copy(&device, &mut pinned).unwrap();
        rig.copy(&pinned, &mut device).unwrap().wait().unwrap();
        assert!(pinned.as_slice().unwrap() == sent);
        rig.sim.inject(Fault::garble(Target::Direct).times(1));
        match uploads {
            true => assert_names(
                rig.copy(&pinned, &mut device).unwrap().wait(),
                "GPU 1 to GPU 0",
            ),
            false => assert_names(
                rig.copy(&device, &mut pinned).unwrap().wait(),
                "GPU 0 to GPU 1",
            ),
        }
    }
}

#[test]
fn a_started_copy_fails_at_a_bad_window() {
    let rig = Rig::new(GEFORCE).with_handle(|ferry| ferry.with_route(Route::Staged));
    let ((src, _), dst) = (
        filled(&rig, 0, 2 * MIB),
        rig.alloc::<u8>(7, 2 * MIB).unwrap(),
    );
    rig.prepare(0, 7, 2 * MIB).unwrap();
    rig.sim.inject(Fault::drop(Target::Host).after(5).times(1));
    assert_names(rig.start(src, dst).unwrap().wait(), "GPU 0 to GPU 7");
}

#[test]
fn a_batch_that_downloads_bad_bytes_from_memory_that_nothing_marks_fails() {
    let rig = Rig::with(NVLINK, Schedule::Late, Ferry::builder(), []);
    let ((src, _), mut dst) = (filled(&rig, 0, MIB), rig.alloc::<u8>(1, MIB).unwrap());
    let (stream, mut seen) = (rig.stream(1).unwrap(), vec![0u8; MIB]);
    let ferry = rig.with_stream(&stream).unwrap();
    let peephole = Peephole::new(&rig, &mut dst);
    rig.synchronize().unwrap();
    let mut batch = Batch::new();
    let (from, to) = (batch.source(&peephole.0), batch.host_destination(&mut seen));
    batch.copy(from, to).unwrap();
    ferry.run_batch(&mut batch).unwrap().wait().unwrap();
    rig.prepare(0, 1, MIB).unwrap();

    rig.sim.inject(Fault::garble(Target::Direct).times(1));
    drop(ferry.copy(&src, &mut dst).unwrap());
    assert_names(ferry.run_batch(&mut batch), "GPU 0 to GPU 1");
}

#[test]
fn a_prepared_collective_pins_no_more_memory_for_its_checksums() {
    let (rig, mut batch) = (Rig::new("4xa100-mesh"), Batch::new());
    let mut buffers = |len| {
        Vec::from_iter((0..4).map(|gpu| batch.destination(rig.alloc::<u8>(gpu, len).unwrap())))
    };
    let (inputs, outputs) = (buffers(256 * MIB), buffers(1024 * MIB));
    batch
        .collective(&gpuferry::Collective::<u8>::all_gather(), &inputs, &outputs)
        .unwrap();
    rig.prepare_batch(&mut batch).unwrap();
    rig.sim.inject(Fault::fail(Call::MemHostAlloc, 999));
    for _ in 0..8 {
        rig.run_batch(&mut batch).unwrap();
    }
    rig.synchronize().unwrap();
}

#[test]
fn a_copy_whose_verdict_is_lost_has_failed() {
    for way in 0..4 {
        let rig = Rig::new(NVLINK);
        let ((src, sent), mut dst) = (filled(&rig, 0, KIB), rig.alloc::<u8>(1, KIB).unwrap());
        let mut onward = rig.alloc::<u8>(1, KIB).unwrap();
        rig.prepare(0, 1, KIB).unwrap();
        rig.copy(&dst, &mut onward).unwrap();
        rig.sim.inject(Fault::drop(Call::LaunchKernel).times(2));
        rig.sim
            .inject(Fault::garble(Target::Direct).times(way.min(1)));
        let receipt = rig.copy(&src, &mut dst).unwrap();
        let outcome = match way {
            0 | 1 => receipt.wait(),
            2 => rig.to_vec(&dst).map(drop),
            _ => {
                rig.copy(&dst, &mut onward).unwrap().wait().unwrap();
                rig.to_vec(&onward).map(drop)
            }
        };
        assert_names(outcome, "checksums to the host");
        assert!(matches!(rig.to_vec(&dst), Err(Error::HalfWritten { .. })));
        rig.copy(&src, &mut dst).unwrap();
        assert!(rig.to_vec(&dst).unwrap() == sent);
    }
}

#[test]
fn a_recording_whose_verdict_is_lost_is_made_again() {
    let (rig, mut batch) = (Rig::new(NVLINK), Batch::new());
    let src = batch.source(filled(&rig, 0, KIB).0);
    let dst = batch.destination(rig.alloc::<u8>(1, KIB).unwrap());
    batch.copy(src, dst).unwrap();
    rig.prepare_batch(&mut batch).unwrap();
    checked_copy(&rig, 0, 1, KIB).unwrap();
    rig.sim.inject(Fault::drop(Call::LaunchKernel));
    assert!(rig.record_batch(&mut batch).unwrap());
    rig.sim.repair();
    assert_names(
        rig.replay_batch(&mut batch).unwrap().wait(),
        "checksums to the host",
    );
    rig.replay_batch(&mut batch).unwrap().wait().unwrap();
}

#[test]
fn checking_can_be_turned_off_and_then_launches_nothing() {
    let rig = Rig::with(NVLINK, Schedule::Late, small().verify(false), []);
    let ((src, sent), mut dst) = (filled(&rig, 0, KIB), rig.alloc::<u8>(1, KIB).unwrap());
    assert!(!rig.prepare(0, 1, KIB).unwrap().is_checked());
    rig.sim.inject(Fault::fail(Call::LaunchKernel, 999));
    rig.sim.inject(Fault::garble(Target::Direct));
    rig.copy(&src, &mut dst).unwrap().wait().unwrap();
    assert!(rig.to_vec(&dst).unwrap() != sent);
}

#[test]
fn with_no_kernel_copies_go_unchecked_and_verifying_reads_them_back() {
    let no_jit = || [Fault::fail(Call::ModuleLoad, 221)];
    let rig = Rig::faulty(NVLINK, no_jit());
    assert_eq!(checked_copy(&rig, 0, 1, KIB).unwrap(), Route::Direct);
    assert!(!rig.plan(0, 1, KIB).unwrap().is_checked());

    let rig = Rig::with(NVLINK, Schedule::Late, small().verify(true), no_jit());
    assert!(rig.prepare(0, 1, KIB).unwrap().is_checked());
    rig.sim.inject(Fault::garble(Target::Direct));
    assert_eq!(checked_copy(&rig, 0, 1, KIB).unwrap(), Route::Staged);
}

#[test]
fn a_verified_upload_over_a_bad_host_link_ends() {
    let rig = Rig::with(NVLINK, Schedule::Late, small().verify(true), []);
    let (mut device, sent) = filled(&rig, 0, 300 * KIB);
    rig.sim.inject(Fault::garble(Target::Host));
    let error = rig.upload(&sent, &mut device).unwrap_err().to_string();
    assert!(error.contains("wrong bytes"), "{error}");
}
