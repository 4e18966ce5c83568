//! Random programs, on random machines with random faults, against a plain model.
//!
//! `GPUFERRY_PROGRAMS=100000` runs more of them, and `GPUFERRY_FIRST_SEED` starts elsewhere.

mod support;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fastrand::Rng;
use gpuferry::sim::raw::{Gpu, Model, Switch, Wiring};
use gpuferry::sim::{Call, Fault, Machine, Options, Part, Schedule, Simulator, Target};
use gpuferry::{BlockMap, DeviceBuffer, Ferry, Receipt, Result, Route};
use support::*;

/// Rings have 4 KiB slots here, so that this is many chunks.
const LONGEST: usize = 48 * KIB;

static SUCCEEDED: AtomicU64 = AtomicU64::new(0);
static FAILED: AtomicU64 = AtomicU64::new(0);
static BYTES_CHECKED: AtomicU64 = AtomicU64::new(0);
static QUARANTINED: AtomicU64 = AtomicU64::new(0);

fn random_machine(random: &mut Rng) -> Machine {
    let model = random.choice(Model::all()).unwrap();
    let (count, switches, has_nvswitch) =
        (random.usize(1..=5), random.usize(..3), random.u8(..6) == 0);
    let mut wiring = Wiring { name: "random".into(), cpu_count: 2, ..Wiring::default() };
    for index in 0..count {
        let group = random.usize(..3);
        let (numa_node, domain) =
            ((random.u8(..5) > 0).then_some(group as u32 / 2), group as u32 / 2);
        let (switch, nvswitch_links) =
            ((group < switches).then_some(group), if has_nvswitch { 6 } else { 0 });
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
    wiring.switches = vec![Switch { parent: None, uplink: wiring.gpus[0].pcie }; switches];
    let over_pcie = random.bool();
    wiring.set_peer_access(|wiring, from, to| over_pcie || wiring.nvlinks_between(from, to) > 0);
    wiring.peer_access.retain(|_| random.u8(..12) > 0);
    Machine::from_wiring(wiring)
}

/// A fault, and whether it may leave memory quarantined.
fn random_fault(random: &mut Rng, gpus: usize, verifies: bool) -> (Fault, bool) {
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
        // Corruption that begins after a probe is covered only when every copy is checked.
        kind @ 0..3 => {
            let fault = [Fault::drop, Fault::garble, Fault::truncate][usize::from(kind)](target);
            (if verifies && random.bool() { fault.after(late).times(times) } else { fault }, false)
        }
        3 => (Fault::hang(target).after(late * random.u64(..2)).times(times), true),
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
                    random.choice([Part::Nccl, Part::Nvml, Part::Sysfs, Part::Batch]).unwrap(),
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
    (random.choice([fault.clone(), fault.clone().on(a), fault.between(a, b)]).unwrap(), quarantines)
}

/// A buffer, and what each of its bytes must be. After an error, nothing is promised of a destination.
struct Modelled {
    buffer: DeviceBuffer<u8>,
    bytes: Vec<Option<u8>>,
}

struct Program {
    ferry: Ferry,
    random: Rng,
    buffers: Vec<Modelled>,
    forgot_something: bool,
}

impl Program {
    fn gpu(&mut self) -> usize {
        self.random.usize(..self.ferry.topology().gpus().len())
    }

    fn range(&mut self, within: usize, len: usize) -> Range<usize> {
        let start = self.random.usize(..=within - len);
        start..start + len
    }

    fn take(&mut self) -> Result<Modelled> {
        if self.random.usize(..4) < self.buffers.len() {
            return Ok(self.buffers.swap_remove(self.random.usize(..self.buffers.len())));
        }
        let (gpu, longest) = (self.gpu(), self.random.choice([9, 5000, LONGEST, LONGEST]).unwrap());
        let mut bytes = vec![0; self.random.usize(..longest)];
        self.random.fill(&mut bytes);
        let mut buffer = self.ferry.alloc(gpu, bytes.len())?;
        self.ferry.upload(&bytes, &mut buffer)?;
        Ok(Modelled { buffer, bytes: bytes.into_iter().map(Some).collect() })
    }

    fn handle(&mut self) -> Result<Ferry> {
        let (via, gpu) =
            ((0..self.random.usize(..4)).map(|_| self.gpu()).collect::<Vec<_>>(), self.gpu());
        let ferry = self.ferry.with_via(via)?;
        let ferry =
            if self.random.u8(..6) == 0 { ferry.with_stream(&ferry.stream(gpu)?)? } else { ferry };
        Ok(if self.random.bool() {
            ferry.with_route(*self.random.choice(Route::ALL).unwrap())
        } else {
            ferry
        })
    }

    /// Does one of the things that can be done with a receipt, and says whether the copy stands.
    fn settle(&mut self, receipt: Result<Receipt>) -> bool {
        let outcome = receipt.and_then(|receipt| match self.random.u8(..40) {
            0 => {
                self.forgot_something = true;
                std::mem::forget(receipt);
                Ok(())
            }
            1 => pollster::block_on(receipt),
            2..6 => receipt.is_done().map(drop),
            6..14 => receipt.wait(),
            _ => Ok(()),
        });
        (if outcome.is_ok() { &SUCCEEDED } else { &FAILED }).fetch_add(1, Ordering::Relaxed);
        outcome.is_ok()
    }

    fn check(&self, modelled: &Modelled) {
        if let Ok(found) = self.ferry.to_vec(&modelled.buffer) {
            let wrong = found
                .iter()
                .zip(&modelled.bytes)
                .position(|(found, expected)| expected.is_some_and(|expected| expected != *found));
            assert_eq!(wrong, None, "wrong bytes with no error");
            BYTES_CHECKED
                .fetch_add(modelled.bytes.iter().flatten().count() as u64, Ordering::Relaxed);
        }
    }

    fn step(&mut self) -> Result<()> {
        let (ferry, mut src, mut dst) = (self.handle()?, self.take()?, self.take()?);
        let most = src.bytes.len().min(dst.bytes.len());
        let len = if self.random.bool() { most } else { self.random.usize(..=most) };
        let (read, write) = (self.range(src.bytes.len(), len), self.range(dst.bytes.len(), len));
        let land = |dst: &mut [Option<u8>], src: &[Option<u8>], stands| {
            if stands { dst.copy_from_slice(src) } else { dst.fill(None) }
        };
        match self.random.u8(..12) {
            0 => {
                let block = self.random.usize(1..=most.clamp(1, 600));
                let mut moves: Vec<_> =
                    (0..most / block).map(|to| (self.random.usize(..most / block), to)).collect();
                moves.retain(|_| self.random.bool());
                let stands = self.settle(ferry.copy_blocks(
                    &src.buffer,
                    &mut dst.buffer,
                    &BlockMap::new(block, moves.clone()).unwrap(),
                ));
                moves.into_iter().for_each(|(from, to)| {
                    land(
                        &mut dst.bytes[to * block..][..block],
                        &src.bytes[from * block..][..block],
                        stands,
                    )
                });
            }
            1 => {
                let gpu = self.gpu();
                let mut third = Modelled { buffer: ferry.alloc(gpu, len)?, bytes: vec![None; len] };
                let stands = self.settle(ferry.broadcast(
                    &src.buffer.view(read.clone())?,
                    &mut [dst.buffer.view_mut(write.clone())?, third.buffer.view_mut(..)?],
                ));
                [&mut dst.bytes[write], &mut third.bytes]
                    .into_iter()
                    .for_each(|bytes| land(bytes, &src.bytes[read.clone()], stands));
                self.buffers.push(third);
            }
            2 => {
                let gpu = self.gpu();
                let transfer = ferry.start(src.buffer, ferry.alloc::<u8>(gpu, src.bytes.len())?)?;
                let (buffer, copy) = match self.random.u8(..12) {
                    0 => {
                        self.forgot_something = true;
                        std::mem::forget(transfer);
                        return Ok(());
                    }
                    1..4 => return Ok(()),
                    4..8 => transfer.wait()?,
                    _ => transfer.join()?,
                };
                self.buffers.push(Modelled { buffer: copy, bytes: src.bytes.clone() });
                src.buffer = buffer;
            }
            3 => {
                let byte = self.random.u8(..);
                let stands =
                    self.settle(ferry.fill(&mut dst.buffer.view_mut(write.clone())?, byte));
                dst.bytes[write].fill(stands.then_some(byte));
            }
            4 => {
                let mut pinned = ferry.alloc_pinned::<u8>(src.buffer.gpu(), len)?;
                let stands = self.settle(ferry.copy(&src.buffer.view(read.clone())?, &mut pinned))
                    && self.settle(ferry.copy(&pinned, &mut dst.buffer.view_mut(write.clone())?));
                land(&mut dst.bytes[write], &src.bytes[read], stands);
            }
            5 if self.random.u8(..4) == 0 => ferry.reprobe(),
            5 => self.check(&dst),
            _ => {
                let stands = self.settle(ferry.copy(
                    &src.buffer.view(read.clone())?,
                    &mut dst.buffer.view_mut(write.clone())?,
                ));
                land(&mut dst.bytes[write], &src.bytes[read], stands);
            }
        }
        self.buffers.extend([src, dst].into_iter().filter(|_| self.random.u8(..6) > 0));
        Ok(())
    }
}

fn run(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let machine = random_machine(&mut random);
    let schedule = random
        .choice([
            Schedule::Timed,
            Schedule::Late,
            Schedule::Late,
            Schedule::Seeded(seed),
            Schedule::SingleQueue,
        ])
        .unwrap();
    let (sim, verifies) = (
        Simulator::with_options(&machine, &Options::default().schedule(schedule)),
        random.u8(..5) == 0,
    );
    let faults: Vec<_> = (0..random.usize(..3))
        .map(|_| random_fault(&mut random, machine.wiring().gpus.len(), verifies))
        .collect();
    faults.iter().for_each(|(fault, _)| sim.inject(fault.clone()));
    let story = format!("{schedule:?}, verifying: {verifies}, {faults:?}");

    let Ok(ferry) =
        Ferry::builder().pinned_limit(64 * KIB).verify(verifies).simulator(&sim).build()
    else {
        return assert!(sim.usage().faults_fired > 0, "{story}");
    };
    let play = |seed| {
        let mut program = Program {
            ferry: ferry.clone(),
            random: Rng::with_seed(seed),
            buffers: Vec::new(),
            forgot_something: false,
        };
        for _ in 0..program.random.usize(3..12) {
            if let Err(error) = program.step() {
                assert!(
                    !faults.is_empty() || matches!(error, gpuferry::Error::NoRoute { .. }),
                    "{error}"
                );
            }
        }
        program.buffers.iter().for_each(|modelled| program.check(modelled));
        program.forgot_something
    };
    let seeds: Vec<u64> =
        (0..random.choice([1, 1, 1, 2, 3]).unwrap()).map(|_| random.u64(..)).collect();
    let forgot: Vec<bool> = std::thread::scope(|scope| {
        let threads: Vec<_> = seeds.iter().map(|&seed| scope.spawn(move || play(seed))).collect();
        threads.into_iter().map(|thread| thread.join().expect(&story)).collect()
    });
    drop(ferry);

    if forgot.contains(&true)
        || (faults.iter().any(|(_, quarantines)| *quarantines) && sim.usage().faults_fired > 0)
    {
        QUARANTINED.fetch_add(u64::from(!sim.usage().contexts.is_empty()), Ordering::Relaxed);
    } else {
        assert_holds_nothing(&sim);
    }
    assert_eq!(sim.hazards(), [], "{story}");
}

#[test]
fn every_copy_gives_the_right_bytes_or_an_error() {
    let setting =
        |name, default| std::env::var(name).map_or(default, |value| value.parse::<u64>().unwrap());
    let (first, count) = (setting("GPUFERRY_FIRST_SEED", 0), setting("GPUFERRY_PROGRAMS", 1500));
    let failed: Vec<u64> = (first..first + count)
        .filter(|&seed| std::panic::catch_unwind(|| run(seed)).is_err())
        .take(5)
        .collect();
    let [succeeded, refused, bytes, quarantined] =
        [&SUCCEEDED, &FAILED, &BYTES_CHECKED, &QUARANTINED]
            .map(|total| total.load(Ordering::Relaxed));
    println!(
        "{count} programs: {succeeded} operations succeeded and {refused} gave an error; {bytes} bytes checked; {quarantined} programs left memory forgotten or quarantined"
    );
    assert_eq!(failed, [0; 0], "these seeds failed");
    assert!(succeeded > refused && bytes > count * 1000, "the programs hardly did anything");
}
