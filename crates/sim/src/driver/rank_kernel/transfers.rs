//! The time that a round's operations take, and the bytes that they move.

use std::collections::BTreeMap;
use std::ops::Range;

use super::program::{Operation, RankProgram};
use crate::driver::arithmetic::Combination;
use crate::driver::traffic::CopyRoute;
use crate::fault::{Action, Strike};
use crate::model::costs;
use crate::model::memory::Memory;
use crate::model::sharing::Path;

/// The kernel reads this many sources before it uses any.
const READS_AT_ONCE: u8 = 4;

/// The way between a GPU and one place of an operation.
pub(super) struct Leg {
    path: Path,
    leaves_the_gpu: bool,
    /// The peer, if an NVLink of their own joins the two. Other legs share the kernel's rate in their direction.
    own_link: Option<usize>,
    pub injected: Vec<Action>,
    dormant: Vec<Strike>,
}

impl Leg {
    pub fn new(route: CopyRoute, leaves_the_gpu: bool, own_link: Option<usize>) -> Self {
        let (at_once, dormant): (Vec<_>, Vec<_>) = route
            .strikes
            .into_iter()
            .partition(|strike| strike.flows == 0);
        let injected = Vec::from_iter(at_once.iter().map(|strike| strike.action));
        Self {
            path: injected
                .iter()
                .fold(route.path, |path, &action| path.slowed_by(action)),
            leaves_the_gpu,
            own_link,
            injected,
            dormant,
        }
    }
}

/// Operations that a launch's blocks run at once, each in its task's round.
pub(super) struct Transfer<'a> {
    pub program: &'a RankProgram,
    pub stripes: Range<u32>,
    /// By place.
    pub legs: &'a [Option<Leg>],
    pub operations: &'a [(Operation, u32)],
}

/// What a transfer takes, as one flow of so many bytes.
pub(super) struct Flow {
    pub path: Path,
    pub bytes: f64,
    pub startup: f64,
    pub dormant: Vec<Strike>,
}

/// It depends on each byte's position, as the kernel's own does.
fn checksum(bytes: &[u8], position: u32) -> u32 {
    let (words, tail) = bytes.as_chunks::<8>();
    let words = words.iter().map(|&word| u64::from_le_bytes(word));
    let mix = |sum: u64, word: u64| {
        (sum ^ word)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(29)
    };
    let sum = words
        .chain(tail.iter().map(|&byte| byte.into()))
        .fold(u64::from(position) + 1, mix);
    (mix(sum, 0) >> 16) as u32
}

/// Does to bytes in flight what the faults do. Those that are left are the ones that arrive.
fn strike(bytes: &mut Vec<u8>, injected: &[Action], random: &mut fastrand::Rng) {
    for action in injected {
        match action {
            Action::Drop => bytes.clear(),
            Action::Truncate => bytes.truncate(bytes.len() / 2),
            Action::Garble if !bytes.is_empty() => {
                let index = random.usize(..bytes.len());
                bytes[index] ^= random.u8(1..);
            }
            _ => {}
        }
    }
}

impl Transfer<'_> {
    fn leg(&self, place: usize) -> Option<&Leg> {
        self.legs.get(place)?.as_ref()
    }

    fn chunks(&self, operation: &Operation, round: u32) -> impl Iterator<Item = (u32, Range<u64>)> {
        let chunk = move |stripe| (stripe, self.program.chunk(operation, stripe, round));
        self.stripes
            .clone()
            .map(chunk)
            .filter(|(_, chunk)| !chunk.is_empty())
    }

    /// `local` is the path of a copy within the GPU.
    pub fn flow(&self, local: &Path) -> Flow {
        let lengths = |(operation, round): &(Operation, u32)| {
            Vec::from_iter(
                self.chunks(operation, *round)
                    .map(|(_, chunk)| (chunk.end - chunk.start) as f64),
            )
        };
        let lengths = Vec::from_iter(self.operations.iter().map(lengths));
        let mut flow = Flow {
            path: Path::new(),
            bytes: lengths.iter().flatten().sum(),
            startup: 0.0,
            dormant: Vec::new(),
        };
        let (mut of_threads, mut of_reads, mut local_bytes) = (0.0, 0.0_f64, 0.0);
        let mut of_links: BTreeMap<_, f64> = BTreeMap::new();
        for ((operation, _), lengths) in self.operations.iter().zip(&lengths) {
            let (bytes, longest) = (
                lengths.iter().sum::<f64>(),
                lengths.iter().copied().fold(0.0, f64::max),
            );
            let reads = f64::from(
                (operation.sources - operation.takes_partial).div_ceil(READS_AT_ONCE)
                    + operation.takes_partial,
            );
            let mut is_aligned = true;
            for place in operation.places() {
                let is_read = place < operation.first_destination();
                let bytes = bytes * self.program.width_at(operation, place) as f64;
                is_aligned &= self.program.places[place].address.is_multiple_of(16);
                let leg = self.leg(place);
                flow.dormant.extend(leg.iter().flat_map(|leg| &leg.dormant));
                if let Some(leg) = leg {
                    *of_links
                        .entry((is_read, leg.leaves_the_gpu, leg.own_link))
                        .or_default() += bytes / leg.path.limit();
                }
                match leg.filter(|leg| leg.leaves_the_gpu) {
                    Some(leg) => {
                        flow.path = flow.path.alongside(&leg.path, bytes / flow.bytes);
                        flow.startup = flow.startup.max(if is_read {
                            reads * costs::PCIE_ROUND_TRIP
                        } else {
                            0.0
                        });
                    }
                    None => local_bytes += bytes,
                }
            }
            // At an odd address a thread takes its 16 bytes one by one.
            let accesses = if is_aligned { reads } else { 16.0 * reads };
            of_threads += longest * accesses / costs::RANK_BLOCK_RATE;
            of_reads = of_reads.max(accesses * costs::GPU_MEMORY_LATENCY);
        }
        let seconds = of_links
            .into_values()
            .fold(f64::max(of_threads, of_reads), f64::max);
        // A copy within the GPU is one read and one write.
        flow.path = flow
            .path
            .alongside(local, local_bytes / 2.0 / flow.bytes)
            .limited_to(flow.bytes / seconds);
        flow
    }

    /// Adds to `sums`, which are by stripe and then by channel. `under_load` has struck every leg that leaves the GPU.
    pub fn run(
        &self,
        memory: &mut Memory,
        random: &mut fastrand::Rng,
        under_load: &[Action],
        sums: &mut [Vec<u32>],
    ) {
        let program = self.program;
        let faults = |place| match self.leg(place) {
            Some(leg) if leg.leaves_the_gpu => [&leg.injected, under_load].concat(),
            Some(leg) => leg.injected.clone(),
            None => Vec::new(),
        };
        for (operation, round) in self.operations {
            for (stripe, chunk) in self.chunks(operation, *round) {
                let address = |index: usize, writers_round: u32| match program.places[index] {
                    place if place.is_a_channel() => {
                        let stripe = writers_round % 2 * program.stripes + stripe;
                        place.address
                            + u64::from(stripe) * u64::from(program.stripe_bytes)
                            + u64::from(place.offset)
                    }
                    place => place.address + chunk.start,
                };
                let mut add = |index: usize, bytes: &[u8]| {
                    let place = program.places[index];
                    if place.is_a_channel() {
                        let sum = &mut sums[(stripe - self.stripes.start) as usize]
                            [place.channel as usize];
                        *sum = sum.wrapping_add(checksum(bytes, place.offset));
                    }
                };
                let mut sources = Vec::new();
                for place in operation.places().take(operation.sources.into()) {
                    let len =
                        ((chunk.end - chunk.start) * program.width_at(operation, place)) as usize;
                    let mut bytes = vec![0; len];
                    memory.read(address(place, round.wrapping_sub(1)), &mut bytes);
                    strike(&mut bytes, &faults(place), random);
                    bytes.resize(len, 0);
                    add(place, &bytes);
                    sources.push(bytes);
                }
                let result = match sources.len() {
                    1 if operation.takes_partial | operation.gives_partial == 0 => {
                        sources.remove(0)
                    }
                    _ => Combination {
                        number: program.number,
                        reduction: program.reduction,
                        divisor: program.ranks.into(),
                        takes_partial: operation.takes_partial != 0,
                        gives_partial: operation.gives_partial != 0,
                    }
                    .of(&sources),
                };
                for place in operation.places().skip(operation.sources.into()) {
                    add(place, &result);
                    let mut bytes = result.clone();
                    strike(&mut bytes, &faults(place), random);
                    memory.write(address(place, *round), &bytes);
                }
            }
        }
    }
}
