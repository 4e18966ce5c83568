//! Several GPUs, the memory that they share, and their hosts' part.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::bus::{Bus, Fault};
use crate::harness::run_block;
use crate::memory::Memory;
use crate::program::Program;
use crate::rank_program::*;
use crate::support::eventually;

pub const STRIPES: usize = 3;
/// Long enough for a busy machine. A test that wants it to pass moves a GPU's clock on.
pub const DEADLINE: Duration = Duration::from_secs(20);

pub struct Gpu {
    pub state: Memory,
    /// Those that it polls.
    pub counters: Memory,
    /// Laid out like the machine's channels.
    pub staging: Memory,
    skipped_nanoseconds: AtomicU64,
}

pub struct Machine {
    pub status: Memory,
    /// Two pages of a watch list, and then some words for it to watch.
    pub watched: Memory,
    /// For each writer, a channel to each other rank, and the shared one in the place of that to itself.
    pub channels: Memory,
    pub gpus: Vec<Gpu>,
    pub stripe_bytes: usize,
    /// In a block.
    pub threads: usize,
    pub fault: Option<Fault>,
    seed: u64,
    launches: AtomicU64,
    started: Instant,
}

impl Machine {
    /// With as few threads as a program on that many ranks may need.
    pub fn new(ranks: usize, seed: u64) -> Self {
        Self::with_blocks_of(4 * (ranks - 1), 256, ranks, seed)
    }

    pub fn with_blocks_of(threads: usize, stripe_bytes: usize, ranks: usize, seed: u64) -> Self {
        let channels = || Memory::new(ranks * ranks * 2 * STRIPES * stripe_bytes);
        let gpu = |_| Gpu {
            state: Memory::new(state_bytes(STRIPES)),
            counters: Memory::new(counters_bytes(ranks, STRIPES)),
            staging: channels(),
            skipped_nanoseconds: AtomicU64::new(0),
        };
        Self {
            status: Memory::new(status_bytes(ranks)),
            watched: Memory::new(3 * watch_page::BYTES),
            channels: channels(),
            gpus: (0..ranks).map(gpu).collect(),
            stripe_bytes,
            threads,
            fault: None,
            seed,
            launches: AtomicU64::new(0),
            started: Instant::now(),
        }
    }

    pub fn ranks(&self) -> usize {
        self.gpus.len()
    }

    /// The shared channel has no one reader.
    pub fn channel_address(&self, writer: usize, reader: Option<usize>) -> u64 {
        let index = writer * self.ranks() + reader.unwrap_or(writer);
        self.channels.address + (index * 2 * STRIPES * self.stripe_bytes) as u64
    }

    /// Runs `host` for all ranks at once.
    pub fn on_each_rank(&self, host: impl Fn(usize) + Sync) {
        side_by_side(0..self.ranks(), host);
    }

    /// Returns when the kernel has ended.
    pub fn launch(&self, program: &Program) {
        self.launch_blocks(&program.argument, 0..program.blocks());
    }

    fn launch_blocks(&self, argument: &RankProgram, stripes: Range<usize>) {
        assert!(usize::from(argument.link_count) <= self.threads);
        let argument = RankProgram {
            first_stripe: stripes.start as u8,
            ..*argument
        };
        let launch = self.launches.fetch_add(1, SeqCst);
        side_by_side(stripes.clone(), |stripe| {
            let seed = self.seed << 32 | launch << 8 | stripe as u64;
            let mut bus = Bus::new(self, argument.rank.into(), stripe, seed);
            let (block, threads) = ((stripe - stripes.start) as u32, self.threads as u32);
            let order = fastrand::Rng::with_seed(seed).u32(..);
            // SAFETY: the argument is a `Program`'s, which borrows its buffers and stays within them.
            unsafe { run_block(&argument, block, threads, order, &mut bus) };
            bus.finish();
        });
    }

    /// Runs these stripes of a program of one task in staged launches, with the copies between them.
    pub fn launch_staged(&self, program: &Program, stripes: Range<usize>) {
        let mut argument = program.argument;
        let (task, links) = (argument.tasks[0], program.links());
        let staging = &self.gpus[usize::from(argument.rank)].staging;
        let staged = |address: u64| address - self.channels.address + staging.address;
        for place in &mut argument.places {
            if place.channel != NO_CHANNEL && place.address != 0 {
                place.address = staged(place.address);
            }
        }
        let end = u32::from(task.last_lag) + task.chunks;
        let launch = |round, posts_earlier: bool, runs: bool| {
            let mut argument = argument;
            argument.staged = Staged {
                round,
                is_staged: 1,
                posts_earlier: posts_earlier.into(),
                runs: runs.into(),
                is_last: (round == end).into(),
            };
            self.launch_blocks(&argument, stripes.clone());
        };
        let links_in = |round: u32, is_outgoing: u8| {
            links.iter().filter(move |link| {
                let rounds = link.first_lag.into()..u32::from(link.last_lag) + task.chunks;
                link.is_outgoing == is_outgoing && rounds.contains(&round)
            })
        };
        let words = |link: &Link, writers_round: u32| {
            let slot = writers_round as usize % 2 * STRIPES;
            let channel = program.channel_address(link);
            let at = |stripe| channel + ((slot + stripe) * self.stripe_bytes) as u64;
            (at(stripes.start)..at(stripes.end)).step_by(8)
        };
        for round in task.first_lag.into()..end {
            // With nothing to copy in, one launch can both wait and run.
            let copies_in = links_in(round, 0).next().is_some();
            if copies_in {
                launch(round, true, false);
            }
            for word in links_in(round, 0).flat_map(|link| words(link, round - 1)) {
                staging.store(staged(word), 8, self.channels.load(word, 8));
            }
            launch(round, !copies_in, true);
            for word in links_in(round, 1).flat_map(|link| words(link, round)) {
                self.channels.store(word, 8, staging.load(staged(word), 8));
            }
        }
        launch(end, true, false);
    }

    fn counter(&self, offset: usize) -> u32 {
        self.status.load(self.status.address + offset as u64, 4) as u32
    }

    pub fn failure(&self, rank: usize) -> Option<Failure> {
        Failure::from_word(self.counter(failure_offset(rank)))
    }

    pub fn give_ups(&self, rank: usize) -> u32 {
        self.counter(give_ups_offset(rank))
    }

    pub fn awaited(&self, rank: usize) -> Option<usize> {
        (self.counter(awaited_offset(rank)) as usize).checked_sub(1)
    }

    /// Returns once the rank's kernel has long been waiting for the peer.
    pub fn wait_until_awaited(&self, rank: usize, peer: usize) {
        assert!(eventually(|| self.awaited(rank) == Some(peer)));
    }

    /// Tells the rank's kernels not to wait for the peer.
    pub fn abort(&self, rank: usize, peer: usize) {
        let word = self.status.address + abort_offset(rank) as u64;
        let peers = self.status.load(word, 4) | 1 << peer;
        self.status.store(word, 4, peers);
    }

    pub fn nanoseconds(&self, rank: usize) -> u64 {
        // A GPU's clock counts from 1970.
        const AT_THE_START: u64 = 1 << 60;
        let skipped = self.gpus[rank].skipped_nanoseconds.load(SeqCst);
        AT_THE_START + self.started.elapsed().as_nanos() as u64 + skipped
    }

    pub fn skip_time(&self, rank: usize, time: Duration) {
        let skipped = &self.gpus[rank].skipped_nanoseconds;
        skipped.fetch_add(time.as_nanos() as u64, SeqCst);
    }

    /// Makes the machine look as if `count` slots had passed over each link.
    pub fn set_counts(&self, count: u32) {
        for Gpu {
            state, counters, ..
        } in &self.gpus
        {
            for line in (0..counters_bytes(self.ranks(), STRIPES) as u64).step_by(128) {
                for posted in [count - 1, count].map(u64::from) {
                    let flag = counters.address + line + posted % 2 * 16;
                    counters.store(flag, 8, posted << 32);
                    counters.store(flag + 8, 8, posted << 32);
                }
                counters.store(counters.address + line + 64, 4, count.into());
            }
            for offset in (state_bytes(0)..state_bytes(STRIPES)).step_by(8) {
                state.store(state.address + offset as u64, 4, count.into());
            }
        }
    }
}

/// Runs `work` for each index, on a thread of its own.
pub fn side_by_side(indices: Range<usize>, work: impl Fn(usize) + Sync) {
    std::thread::scope(|scope| {
        let work = &work;
        for index in indices.clone().skip(1) {
            scope.spawn(move || work(index));
        }
        work(indices.start);
    });
}
