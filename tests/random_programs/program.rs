//! One thread's random calls, checked against a plain model of its buffers.

use std::ops::Range;

use fastrand::Rng;
use gpuferry::sim::{Fault, Simulator, Target};
use gpuferry::{BlockMap, DeviceBuffer, Error, Ferry, Priority, Receipt, Result, Route};

use crate::support::*;

mod batches;
mod collectives;
mod graphs;

/// Rings have 4 KiB slots here, so that this is many chunks.
const LONGEST: usize = 48 * KIB;

/// What a program did.
#[derive(Default)]
pub struct Record {
    /// Only bytes that were read back and found to be what the model says.
    pub bytes_compared: u64,
    pub errors: Vec<Error>,
    /// How many transfers were cancelled before their end.
    pub cut_short: u64,
    /// How many graphs were launched: recordings, and the program's own.
    pub launches: u64,
    /// How many collectives were checked.
    pub collectives: u64,
    pub forgot_something: bool,
}

/// A buffer, and what each of its bytes must be. After an error, nothing is promised of a destination.
struct Modelled {
    buffer: DeviceBuffer<u8>,
    bytes: Vec<Option<u8>>,
}

fn expect(dst: &mut [Option<u8>], src: &[Option<u8>], succeeded: bool) {
    if succeeded {
        dst.copy_from_slice(src)
    } else {
        dst.fill(None)
    }
}

struct Program {
    ferry: Ferry,
    /// If the program may capture graphs on it. A call that fails there would leave a capture open.
    sim: Option<Simulator>,
    /// If it is to break its links. The faults have random numbers of their own, so that it is the same program without them.
    faults: Option<Rng>,
    random: Rng,
    buffers: Vec<Modelled>,
    record: Record,
}

/// With the simulator comes whether the program is to break its links now and then.
pub fn play(ferry: &Ferry, sim: Option<(&Simulator, bool)>, seed: u64) -> Record {
    play_steps(ferry, sim, seed, Program::step)
}

/// A program of nothing but graphs and the calls between their launches, over links that break.
pub fn play_graphs(ferry: &Ferry, sim: &Simulator, seed: u64) -> Record {
    play_steps(ferry, Some((sim, true)), seed, |program| {
        ferry.reprobe();
        program.graphs()
    })
}

fn play_steps(
    ferry: &Ferry,
    sim: Option<(&Simulator, bool)>,
    seed: u64,
    step: impl Fn(&mut Program) -> Result<()>,
) -> Record {
    let mut program = Program {
        ferry: ferry.clone(),
        sim: sim.map(|(sim, _)| sim.clone()),
        faults: sim
            .filter(|(_, breaks)| *breaks)
            .map(|_| Rng::with_seed(!seed)),
        random: Rng::with_seed(seed),
        buffers: Vec::new(),
        record: Record::default(),
    };
    for _ in 0..program.random.usize(3..12) {
        program.break_a_link();
        if let Err(error) = step(&mut program) {
            program.record.errors.push(error);
        }
    }
    for modelled in std::mem::take(&mut program.buffers) {
        program.check(&modelled);
    }
    program.record
}

impl Program {
    fn gpu(&mut self) -> usize {
        self.random.usize(..self.ferry.topology().gpus().len())
    }

    /// Damages a few of the next copies of one of these kinds.
    fn damage(&mut self, targets: &[Target]) {
        if let (Some(sim), Some(random)) = (&self.sim, &mut self.faults) {
            let damage = random.choice([Fault::drop, Fault::garble, Fault::truncate]);
            let fault = damage.unwrap()(*random.choice(targets).unwrap());
            sim.inject(fault.after(random.u64(..6)).times(random.u64(1..3)));
        }
    }

    fn break_a_link(&mut self) {
        self.damage(&[Target::Direct, Target::Direct, Target::Nccl]);
    }

    /// Makes a call whose ends are all on GPUs, perhaps over bad links to the host. Those are repaired
    /// afterwards, since uploads and downloads are not checked by default.
    fn between_gpus<R>(&mut self, call: impl FnOnce() -> R) -> R {
        let breaks = self.faults.as_mut().is_some_and(Rng::bool);
        if breaks {
            self.damage(&[Target::Host]);
        }
        let outcome = call();
        self.sim
            .iter()
            .filter(|_| breaks)
            .for_each(Simulator::repair);
        outcome
    }

    fn range(&mut self, within: usize, len: usize) -> Range<usize> {
        let start = self.random.usize(..=within - len);
        start..start + len
    }

    fn take(&mut self) -> Result<Modelled> {
        if self.random.usize(..4) < self.buffers.len() {
            return Ok(self
                .buffers
                .swap_remove(self.random.usize(..self.buffers.len())));
        }
        let (gpu, longest) = (
            self.gpu(),
            self.random.choice([9, 5000, LONGEST, LONGEST]).unwrap(),
        );
        let len = self.random.usize(..longest);
        self.filled(gpu, len)
    }

    fn filled(&mut self, gpu: usize, len: usize) -> Result<Modelled> {
        let mut bytes = vec![0; len];
        self.random.fill(&mut bytes);
        let mut buffer = self.ferry.alloc(gpu, bytes.len())?;
        self.ferry.upload(&bytes, &mut buffer)?;
        Ok(Modelled {
            buffer,
            bytes: bytes.into_iter().map(Some).collect(),
        })
    }

    /// A handle with random settings. Half are forced onto one of `routes`, which gets the GPUs
    /// that may carry traffic.
    fn handle(&mut self, routes: impl FnOnce(&Ferry, &[usize]) -> Vec<Route>) -> Result<Ferry> {
        let via: Vec<usize> = (0..self.random.usize(..4)).map(|_| self.gpu()).collect();
        let mut ferry = self.ferry.with_via(via.iter().copied())?;
        if self.random.u8(..6) == 0 {
            ferry = ferry.with_stream(&ferry.stream(self.gpu())?)?;
        }
        if self.random.bool() {
            ferry = ferry.with_priority(
                self.random
                    .choice([Priority::Urgent, Priority::Bulk, Priority::Bulk])
                    .unwrap(),
            );
        }
        if self.random.u8(..6) == 0 {
            ferry = ferry.with_progress(|done, total| assert!(done <= total));
        }
        if self.random.bool() {
            ferry = ferry.with_route(self.random.choice(routes(&ferry, &via)).unwrap());
        }
        Ok(ferry)
    }

    /// A handle that can copy between these GPUs. Which routes can is worked out here, and not
    /// asked of the library, so that a refusal is an error like any other.
    fn handle_between(&mut self, from: usize, to: usize) -> Result<Ferry> {
        self.handle(|ferry, via| {
            let reaches = |a, b| ferry.topology().peer_access(a, b);
            let mut relays = via.iter().copied().filter(|&gpu| gpu != from && gpu != to);
            let has_relay = relays.any(|gpu| reaches(from, gpu) && reaches(gpu, to));
            let is_possible = |route: &Route| match route {
                _ if from == to => true,
                Route::Local => false,
                Route::Direct => reaches(from, to),
                Route::Driver => !reaches(from, to) && !reaches(to, from),
                Route::Relay | Route::Multipath => has_relay,
                _ => true,
            };
            Route::ALL.iter().copied().filter(is_possible).collect()
        })
    }

    /// Does one of the things that can be done with a receipt, and says whether all went well.
    fn settle(&mut self, receipt: Result<Receipt>) -> bool {
        let outcome = receipt.and_then(|receipt| match self.random.u8(..40) {
            0 => {
                self.record.forgot_something = true;
                std::mem::forget(receipt);
                Ok(())
            }
            1 => pollster::block_on(receipt),
            2..6 => receipt.is_done().map(drop),
            6..14 => receipt.wait(),
            _ => Ok(()),
        });
        outcome
            .map_err(|error| self.record.errors.push(error))
            .is_ok()
    }

    fn check(&mut self, modelled: &Modelled) {
        // A failure is reported once, and must make every later read fail too.
        let Some(found) = (0..3).find_map(|_| {
            let outcome = self.ferry.to_vec(&modelled.buffer);
            outcome.map_err(|error| self.record.errors.push(error)).ok()
        }) else {
            return;
        };
        for (offset, (found, expected)) in found.iter().zip(&modelled.bytes).enumerate() {
            if let Some(expected) = expected {
                assert_eq!(found, expected, "a wrong byte at {offset}, with no error");
                self.record.bytes_compared += 1;
            }
        }
    }

    fn step(&mut self) -> Result<()> {
        let (mut src, mut dst) = (self.take()?, self.take()?);
        let most = src.bytes.len().min(dst.bytes.len());
        let len = if self.random.bool() {
            most
        } else {
            self.random.usize(..=most)
        };
        let (read, write) = (
            self.range(src.bytes.len(), len),
            self.range(dst.bytes.len(), len),
        );
        match self.random.u8(..20) {
            0 => self.copy_blocks(&src, &mut dst)?,
            1 => self.broadcast(&src, read, &mut dst, write)?,
            7 => self.long_transfer()?,
            14 | 15 if self.sim.is_some() => self.graphs()?,
            12 | 13 => self.collective(&mut dst)?,
            8 => self.copy_strided(&src, &mut dst)?,
            9..=11 => return self.batch(src, dst),
            2 | 3 => match self.transfer(src)? {
                Some(returned) => src = returned,
                None => return Ok(()),
            },
            4 => {
                let (ferry, byte) = (self.handle(|_, _| vec![Route::Local])?, self.random.u8(..));
                let succeeded =
                    self.settle(ferry.fill(&mut dst.buffer.view_mut(write.clone())?, byte));
                dst.bytes[write].fill(succeeded.then_some(byte));
            }
            5 => {
                let ferry = self.handle(|_, _| vec![Route::Local])?;
                let mut pinned = ferry.alloc_pinned::<u8>(src.buffer.gpu(), len)?;
                let succeeded = self
                    .settle(ferry.copy(&src.buffer.view(read.clone())?, &mut pinned))
                    && self.settle(ferry.copy(&pinned, &mut dst.buffer.view_mut(write.clone())?));
                expect(&mut dst.bytes[write], &src.bytes[read], succeeded);
            }
            6 if self.random.u8(..4) == 0 => self.ferry.reprobe(),
            6 => self.check(&dst),
            _ => {
                let ferry = self.handle_between(src.buffer.gpu(), dst.buffer.gpu())?;
                let (from, mut to) = (
                    src.buffer.view(read.clone())?,
                    dst.buffer.view_mut(write.clone())?,
                );
                let receipt = self.between_gpus(|| ferry.copy(&from, &mut to));
                let succeeded = self.settle(receipt);
                expect(&mut dst.bytes[write], &src.bytes[read], succeeded);
            }
        }
        // Some are dropped with their work still in flight.
        self.buffers
            .extend([src, dst].into_iter().filter(|_| self.random.u8(..6) > 0));
        Ok(())
    }

    fn copy_blocks(&mut self, src: &Modelled, dst: &mut Modelled) -> Result<()> {
        let ferry = self.handle_between(src.buffer.gpu(), dst.buffer.gpu())?;
        let most = src.bytes.len().min(dst.bytes.len());
        let block = self.random.usize(1..=most.clamp(1, 600));
        let mut moves: Vec<_> = (0..most / block)
            .map(|to| (self.random.usize(..most / block), to))
            .collect();
        moves.retain(|_| self.random.bool());
        let map = BlockMap::new(block, moves.clone())?;
        let receipt = self.between_gpus(|| ferry.copy_blocks(&src.buffer, &mut dst.buffer, &map));
        let succeeded = self.settle(receipt);
        for (from, to) in moves {
            expect(
                &mut dst.bytes[to * block..][..block],
                &src.bytes[from * block..][..block],
                succeeded,
            );
        }
        Ok(())
    }

    fn broadcast(
        &mut self,
        src: &Modelled,
        read: Range<usize>,
        dst: &mut Modelled,
        write: Range<usize>,
    ) -> Result<()> {
        let (ferry, gpu) = (
            self.handle(|_, _| vec![Route::Staged, Route::Relay])?,
            self.gpu(),
        );
        let mut third = Modelled {
            buffer: ferry.alloc(gpu, read.len())?,
            bytes: vec![None; read.len()],
        };
        let mut dsts = [
            dst.buffer.view_mut(write.clone())?,
            third.buffer.view_mut(..)?,
        ];
        let root = src.buffer.view(read.clone())?;
        let receipt = self.between_gpus(|| ferry.broadcast(&root, &mut dsts));
        let succeeded = self.settle(receipt);
        expect(&mut dst.bytes[write], &src.bytes[read.clone()], succeeded);
        expect(&mut third.bytes, &src.bytes[read], succeeded);
        self.buffers.push(third);
        Ok(())
    }

    /// Starts a transfer of several windows, overtakes it with a small copy, and may cancel it.
    fn long_transfer(&mut self) -> Result<()> {
        let (from, to) = (self.gpu(), self.gpu());
        let len = self.random.usize(LONGEST..5 * LONGEST);
        let src = self.filled(from, len)?;
        let mut dst = self.filled(to, len)?;
        let mut transfer = self
            .handle_between(from, to)?
            .start(src.buffer, dst.buffer)?;
        if self.random.bool() {
            let small = self.filled(from, 99)?;
            let mut copy = Modelled {
                buffer: self.ferry.alloc(to, 99)?,
                bytes: small.bytes,
            };
            self.handle_between(from, to)?
                .copy(&small.buffer, &mut copy.buffer)?;
            self.check(&copy);
        }
        let done;
        ((_, dst.buffer), done) = match self.random.u8(..8) {
            0 => return Ok(()),
            1 => (pollster::block_on(transfer)?, len),
            2 => (transfer.join()?, len),
            3 => {
                transfer.is_done()?;
                transfer.cancel()?
            }
            _ => transfer.cancel()?,
        };
        self.record.cut_short += u64::from(done < len);
        dst.bytes[..done].copy_from_slice(&src.bytes[..done]);
        self.check(&dst);
        Ok(())
    }

    /// Copies `src` to a new buffer, and gives it back unless the transfer is dropped or forgotten.
    fn transfer(&mut self, src: Modelled) -> Result<Option<Modelled>> {
        let gpu = self.gpu();
        let ferry = self.handle_between(src.buffer.gpu(), gpu)?;
        let transfer = ferry.start(src.buffer, ferry.alloc::<u8>(gpu, src.bytes.len())?)?;
        let expected = src.bytes.clone();
        let (buffer, copy) = match self.random.u8(..12) {
            0 => {
                self.record.forgot_something = true;
                std::mem::forget(transfer);
                return Ok(None);
            }
            1..4 => return Ok(None),
            4..8 => transfer.wait()?,
            _ => transfer.join()?,
        };
        self.buffers.push(Modelled {
            buffer: copy,
            bytes: expected,
        });
        Ok(Some(Modelled {
            buffer,
            bytes: src.bytes,
        }))
    }
}
