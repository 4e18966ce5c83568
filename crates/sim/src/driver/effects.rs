//! What queued work does when it runs.

use std::sync::Arc;

use parking_lot::Mutex;

use super::arithmetic::Reduce;
use super::checksum_kernel::ChecksumKernel;
use super::convert::Convert;
use super::rank::Rank;
use super::rank_kernel::RankKernel;
use super::recordings::UserObject;
use super::remote::Exchange;
use super::resources::Alias;
use crate::fault::Action;
use crate::model::memory::{Memory, Segment};
use crate::model::scheduler::{Next, World};

pub(super) enum Effect {
    Nothing,
    Copy {
        segments: Vec<Segment>,
        injected: Vec<Action>,
        ranks: Vec<usize>,
    },
    Convert(Box<Convert>),
    Fill {
        address: u64,
        len: u64,
        word: [u8; 4],
    },
    Reduce {
        /// `None` if bytes are not being moved.
        reduce: Option<Box<Reduce>>,
        /// The input whose link the faults are in, if they are in a link.
        struck: Option<usize>,
        injected: Vec<Action>,
    },
    Checksums(Box<ChecksumKernel>),
    Free(u64),
    /// Ends a launch, which until then keeps its graph's objects alive.
    Release(Vec<Arc<UserObject>>),
    /// Sends to, and receives from, other processes.
    Remote(Exchange),
    Rank(Box<RankKernel>),
    /// Tells a rank kernel which faults have struck its traffic under load.
    Struck(Arc<Mutex<Vec<Action>>>),
}

impl Effect {
    /// Whether aborting this NCCL rank ends it.
    pub fn belongs_to(&self, rank: usize) -> bool {
        matches!(self, Self::Copy { ranks, .. } if ranks.contains(&rank))
    }
}

/// All that running work can change.
pub(super) struct Hardware {
    pub memory: Memory,
    pub aliases: Vec<Alias>,
    pub communicators: Vec<Rank>,
    pub poison: Option<i32>,
    pub faults_fired: u64,
    /// The rank kernels whose peers keep real time: those that have been launched and are not over, and
    /// those that are spinning.
    pub kernels_among_strangers: usize,
    pub kernels_awaiting_strangers: usize,
    pub random: fastrand::Rng,
}

impl Hardware {
    pub fn new() -> Self {
        Self {
            memory: Memory::default(),
            aliases: Vec::new(),
            communicators: Vec::new(),
            poison: None,
            faults_fired: 0,
            kernels_among_strangers: 0,
            kernels_awaiting_strangers: 0,
            random: fastrand::Rng::with_seed(1),
        }
    }

    pub fn has_remote_ranks(&self) -> bool {
        self.kernels_awaiting_strangers > 0
            || self.communicators.iter().any(|rank| rank.wire.is_some())
    }

    /// Whether a rank is waiting for a peer that is elsewhere, and is not known to be gone.
    pub fn awaits_a_peer(&self) -> bool {
        self.poison.is_none()
            && (self.kernels_awaiting_strangers > 0
                || self.communicators.iter().any(Rank::awaits_a_peer))
    }

    fn copy(&mut self, segments: &[Segment], injected: &[Action]) {
        if injected.contains(&Action::Drop) {
            return;
        }
        let total: u64 = segments.iter().map(|segment| segment.len).sum();
        let mut left = if injected.contains(&Action::Truncate) {
            total / 2
        } else {
            total
        };
        for segment in segments {
            let len = segment.len.min(left);
            self.memory.copy(Segment { len, ..*segment });
            left -= len;
        }
        if injected.contains(&Action::Garble) && total > 0 {
            let segment = segments[self.random.usize(..segments.len())];
            self.garble(segment.dst, segment.len);
        }
    }

    /// For faults that have struck a kernel.
    fn is_poisoned_by(&mut self, injected: &[Action]) -> bool {
        for action in injected {
            if let Action::Fail(code) | Action::Poison(code) = *action {
                self.poison = Some(code);
                return true;
            }
        }
        false
    }

    fn garble(&mut self, start: u64, len: u64) {
        let (address, mut byte) = (start + self.random.u64(..len.max(1)), [0]);
        self.memory.read(address, &mut byte);
        self.memory.write(address, &[byte[0] ^ self.random.u8(1..)]);
    }

    /// Faults strike the input that is `struck`, on its way over a link, or with none the kernel's stores.
    fn reduce(&mut self, reduce: &Reduce, injected: &[Action], struck: Option<usize>) {
        let arrived = match injected {
            _ if injected.contains(&Action::Drop) => 0,
            _ if injected.contains(&Action::Truncate) => reduce.bytes / 2,
            _ => reduce.bytes,
        };
        let is_garbled = injected.contains(&Action::Garble);
        if struck.is_none() {
            reduce.run(&mut self.memory, arrived, |_, _, _| {});
            if is_garbled {
                self.garble(reduce.dst, reduce.bytes);
            }
            return;
        }
        let garbled = is_garbled.then(|| (self.random.u64(..reduce.bytes), self.random.u8(1..)));
        reduce.run(&mut self.memory, reduce.bytes, |input, start, bytes| {
            if struck != Some(input) {
                return;
            }
            let whole = bytes.len().min(arrived.saturating_sub(start) as usize);
            bytes[whole..].fill(0);
            if let Some((offset, flipped)) = garbled
                && let Some(byte) = bytes.get_mut(offset.wrapping_sub(start) as usize)
            {
                *byte ^= flipped;
            }
        });
    }

    fn fill(&mut self, address: u64, len: u64, word: [u8; 4]) {
        if word == [word[0]; 4] {
            return self.memory.fill(address, len, word[0]);
        }
        let tile = word.repeat(len.min(64 << 10).div_ceil(4) as usize);
        for offset in (0..len).step_by(tile.len()) {
            self.memory.write(
                address + offset,
                &tile[..tile.len().min((len - offset) as usize)],
            );
        }
    }
}

impl World<Effect> for Hardware {
    fn attempt(&mut self, effect: &mut Effect) -> bool {
        match effect {
            Effect::Nothing | Effect::Rank(_) => {}
            Effect::Struck(injected) => return !self.is_poisoned_by(&injected.lock()),
            Effect::Copy {
                segments,
                injected,
                ranks,
            } => {
                for action in &*injected {
                    match *action {
                        Action::Fail(code) if !ranks.is_empty() => {
                            for &rank in &*ranks {
                                self.communicators[rank].error = Some(code);
                            }
                        }
                        Action::Fail(code) | Action::Poison(code) => self.poison = Some(code),
                        _ => continue,
                    }
                    return false;
                }
                self.copy(segments, injected);
            }
            Effect::Reduce {
                reduce,
                struck,
                injected,
            } => {
                if self.is_poisoned_by(injected) {
                    return false;
                }
                if let Some(reduce) = reduce {
                    self.reduce(reduce, injected, *struck);
                }
            }
            Effect::Checksums(kernel) => {
                if let Err(code) = kernel.run(&mut self.memory) {
                    self.poison = Some(code);
                    return false;
                }
            }
            Effect::Fill { address, len, word } => self.fill(*address, *len, *word),
            Effect::Convert(convert) => convert.run(&mut self.memory),
            Effect::Release(objects) => objects.clear(),
            Effect::Free(address) => self.memory.remove(*address),
            Effect::Remote(exchange) => {
                return exchange.advance(&mut self.communicators, &mut self.memory);
            }
        }
        true
    }

    fn strike(&mut self, effect: &mut Effect, action: Action) {
        self.faults_fired += 1;
        match effect {
            Effect::Copy { injected, .. } | Effect::Reduce { injected, .. } => {
                injected.push(action)
            }
            Effect::Struck(injected) => injected.lock().push(action),
            _ => {}
        }
    }

    fn resume(&mut self, effect: &mut Effect, now: f64) -> Next<Effect> {
        match effect {
            Effect::Rank(kernel) => kernel.resume(self, now),
            _ => Next::Done,
        }
    }

    fn is_halted(&self) -> bool {
        self.poison.is_some()
    }
}
