//! What lies between one block and memory. It checks addresses, delays the block, and can damage its chunks.
//!
//! A thread's stores to slots are held back until that thread fences, or the block ends. So flags overtake any
//! bytes that the kernel has not fenced.

use std::mem::take;
use std::time::Duration;

use crate::machine::Machine;
use crate::memory::Memory;
use crate::rank_program::WIDE_BYTES;

pub type Wide = [u64; 2];
type Stores = Vec<(u64, Wide)>;

/// What happens to the bytes that a block writes to its channels in one round.
#[derive(Clone, Copy, Debug)]
pub enum Damage {
    /// The bytes arrive so many barriers after their fence.
    Overtaken(usize),
    Dropped,
    /// The last 16 bytes are lost.
    Cut,
    /// The first 16 bytes and the last change places.
    Swapped,
    /// The first 16 bytes also take the place of the last.
    Repeated,
    /// The bytes of the round before come again.
    Stale,
    WrongBit,
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub rank: usize,
    pub stripe: usize,
    /// Among the rounds in which the block writes to a channel, from zero.
    pub round: usize,
    pub damage: Damage,
}

pub struct Bus<'a> {
    machine: &'a Machine,
    rank: usize,
    fault: Option<Fault>,
    random: fastrand::Rng,
    /// For each thread.
    unfenced: Vec<Stores>,
    fenced: Stores,
    /// What was fenced in each earlier round.
    rounds: Vec<Stores>,
    overtaken: Stores,
    barriers_until_overtaken_arrive: usize,
    barriers_since_a_post: usize,
    /// A callback cannot panic, since C has called it.
    stray_address: Option<u64>,
}

impl<'a> Bus<'a> {
    pub fn new(machine: &'a Machine, rank: usize, stripe: usize, seed: u64) -> Self {
        let is_here = |fault: &Fault| (fault.rank, fault.stripe) == (rank, stripe);
        Self {
            machine,
            rank,
            fault: machine.fault.filter(is_here),
            random: fastrand::Rng::with_seed(seed),
            unfenced: vec![Vec::new(); machine.threads],
            fenced: Vec::new(),
            rounds: Vec::new(),
            overtaken: Vec::new(),
            barriers_until_overtaken_arrive: 0,
            barriers_since_a_post: 0,
            stray_address: None,
        }
    }

    fn find(&mut self, allowed: [&'a Memory; 2], address: u64, bytes: u32) -> Option<&'a Memory> {
        let mut allowed = allowed.into_iter();
        let found = allowed.find(|memory| memory.allows(address, bytes));
        if found.is_none() {
            self.stray_address = Some(address);
        }
        found
    }

    fn find_word(&mut self, address: u64, bytes: u32) -> Option<&'a Memory> {
        let Machine {
            status,
            gpus,
            watched,
            ..
        } = self.machine;
        if watched.allows(address, bytes) {
            return Some(watched);
        }
        let counters = self.counters_at(address, bytes).unwrap_or(status);
        self.find([counters, &gpus[self.rank].state], address, bytes)
    }

    fn counters_at(&self, address: u64, bytes: u32) -> Option<&'a Memory> {
        let mut all = self.machine.gpus.iter().map(|gpu| &gpu.counters);
        all.find(|counters| counters.allows(address, bytes))
    }

    fn find_slot(&mut self, address: u64) -> Option<&'a Memory> {
        let Machine { channels, gpus, .. } = self.machine;
        let allowed = [channels, &gpus[self.rank].staging];
        self.find(allowed, address, WIDE_BYTES as u32)
    }

    pub extern "C" fn load(&mut self, address: u64, bytes: u32) -> u64 {
        let memory = self.find_word(address, bytes);
        memory.map_or(0, |memory| memory.load(address, bytes))
    }

    pub extern "C" fn store(&mut self, address: u64, bytes: u32, value: u64) {
        if let Some(memory) = self.find_word(address, bytes) {
            memory.store(address, bytes, value);
        }
        if self.counters_at(address, bytes).is_some() {
            self.barriers_since_a_post = 0;
        }
    }

    pub extern "C" fn load_slot(&mut self, address: u64, wide: &mut Wide) {
        if let Some(memory) = self.find_slot(address) {
            *wide = [address, address + 8].map(|half| memory.load(half, 8));
        }
    }

    pub extern "C" fn store_slot(&mut self, thread: u32, address: u64, wide: &Wide) {
        self.unfenced[thread as usize].push((address, *wide));
    }

    pub extern "C" fn fence(&mut self, thread: u32) {
        self.fenced.append(&mut self.unfenced[thread as usize]);
    }

    pub extern "C" fn nanoseconds(&mut self) -> u64 {
        self.machine.nanoseconds(self.rank)
    }

    pub extern "C" fn barrier(&mut self) {
        if !self.fenced.is_empty() {
            let mut stores = take(&mut self.fenced);
            if let Some(fault) = self.fault {
                stores.sort_unstable();
                let intact = stores.clone();
                if fault.round == self.rounds.len() {
                    self.damage(&mut stores, fault.damage);
                }
                self.rounds.push(intact);
            }
            self.deliver(stores);
        }
        match self.barriers_until_overtaken_arrive.checked_sub(1) {
            Some(barriers) => self.barriers_until_overtaken_arrive = barriers,
            None => self.deliver_overtaken(),
        }
        // A block that only polls leaves the CPU to those that it waits for.
        self.barriers_since_a_post += 1;
        let idle = self.barriers_since_a_post;
        let is_polling = idle >= 8 && (idle.is_power_of_two() || idle.is_multiple_of(64));
        if is_polling || self.random.u8(..64) == 0 {
            std::thread::sleep(Duration::from_micros(self.random.u64(1..200)));
        }
    }

    fn damage(&mut self, stores: &mut Stores, damage: Damage) {
        let last = stores.len() - 1;
        match damage {
            Damage::Overtaken(barriers) => {
                self.overtaken = take(stores);
                self.barriers_until_overtaken_arrive = barriers;
            }
            Damage::Dropped => stores.clear(),
            Damage::Cut => stores.truncate(last),
            Damage::Swapped => (stores[0].1, stores[last].1) = (stores[last].1, stores[0].1),
            Damage::Repeated => stores[last].1 = stores[0].1,
            Damage::Stale => {
                for (store, earlier) in stores.iter_mut().zip(self.rounds.last().unwrap()) {
                    store.1 = earlier.1;
                }
            }
            Damage::WrongBit => {
                let wide = &mut stores[self.random.usize(..=last)].1;
                wide[self.random.usize(..2)] ^= 1 << self.random.u32(..64);
            }
        }
    }

    fn deliver(&mut self, stores: Stores) {
        for (address, wide) in stores {
            if let Some(memory) = self.find_slot(address) {
                memory.store(address, 8, wide[0]);
                memory.store(address + 8, 8, wide[1]);
            }
        }
    }

    fn deliver_overtaken(&mut self) {
        let stores = take(&mut self.overtaken);
        self.deliver(stores);
    }

    /// The end of a launch orders all of its stores.
    pub fn finish(mut self) {
        self.deliver_overtaken();
        let stores = self.unfenced.concat();
        self.deliver(stores);
        assert_eq!(self.stray_address, None, "out of bounds, or misaligned");
    }
}
