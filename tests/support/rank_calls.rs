//! One rank's side of a random call of a group, with what its output must hold.

use fastrand::Rng;
use gpuferry::{Collective, DeviceBuffer, Ferry, Group, Receipt, Result};

use super::collectives::Case;
use super::reductions::*;

/// [`Case::new`]'s kinds, and then a message to each next rank, and an all-to-all in which each gives its own counts.
pub const KINDS: usize = 12;
const ROOTED: std::ops::Range<usize> = 6..10;
const RING: usize = 10;

enum Call<T: Element> {
    InPlace(Collective<T>),
    Collective(Collective<T>, Option<usize>),
    Ring,
}

pub struct RankCall<T: Element> {
    call: Call<T>,
    sent: Vec<T>,
    expected: Vec<T>,
    input: DeviceBuffer<T>,
    output: DeviceBuffer<T>,
}

impl<T: Element> RankCall<T> {
    /// Every rank must give a `random` in the same state. The group has at least two members.
    pub fn new(
        (ferry, group): (&Ferry, &Group),
        random: &mut Rng,
        kind: usize,
        len: usize,
    ) -> Result<Self> {
        let (rank, size) = (group.rank(), group.size());
        let (call, sent, expected) = if kind == RING {
            let mut all = Vec::from_iter((0..size).map(|_| random_elements(random, len)));
            let previous = all[(rank + size - 1) % size].clone();
            (Call::Ring, all.swap_remove(rank), previous)
        } else if kind > RING {
            let mut row = |_| {
                Vec::from_iter((0..size).map(|_| {
                    let count = random.usize(..=len / size) * random.usize(..3).min(1);
                    random_elements::<T>(random, count)
                }))
            };
            let parts = Vec::from_iter((0..size).map(&mut row));
            let received = Vec::from_iter(parts.iter().map(|row| row[rank].clone()));
            let counts = |parts: &[Vec<T>]| Vec::from_iter(parts.iter().map(Vec::len));
            let own = Collective::all_to_all_of_rank(&counts(&parts[rank]), &counts(&received));
            (
                Call::Collective(own, None),
                parts[rank].concat(),
                received.concat(),
            )
        } else {
            // A queued call with a root takes its parts to be even.
            let len = if ROOTED.contains(&kind) {
                len - len % size
            } else {
                len
            };
            let is_in_place = random.bool();
            let case = Case::<T>::new(random, &Vec::from_iter(0..size), kind, len, is_in_place);
            let ends = [&case.inputs, &case.outputs];
            let root = ends
                .iter()
                .find(|ends| ends.len() == 1)
                .map(|ends| ends[0].0);
            let [sent, expected] = ends.map(|ends| {
                let own = ends.iter().find(|(member, _)| *member == rank);
                own.map_or(Vec::new(), |(_, elements)| elements.clone())
            });
            match case.is_in_place {
                true => (Call::InPlace(case.collective), sent, expected),
                false => (Call::Collective(case.collective, root), sent, expected),
            }
        };
        let mut made = Self {
            input: ferry.alloc(group.gpu(), sent.len())?,
            output: ferry.alloc(group.gpu(), expected.len())?,
            call,
            sent,
            expected,
        };
        made.reset(ferry)?;
        Ok(made)
    }

    /// Gives the buffers what they have before the call.
    pub fn reset(&mut self, ferry: &Ferry) -> Result<()> {
        if let Call::InPlace(_) = self.call {
            return ferry.upload(&self.sent, &mut self.output).map(drop);
        }
        let stale = random_elements(&mut Rng::with_seed(0), self.expected.len());
        ferry.upload(&stale, &mut self.output)?;
        ferry.upload(&self.sent, &mut self.input).map(drop)
    }

    /// A copy of what the call sends, on another GPU. The copy from there is prepared.
    pub fn place_on(&self, ferry: &Ferry, gpu: usize) -> Result<DeviceBuffer<T>> {
        let far = ferry.alloc_from(gpu, &self.sent)?;
        ferry.prepare_for(&far, &self.input, None)?;
        Ok(far)
    }

    /// Overwrites what the call sends with that copy.
    pub fn fetch(&mut self, ferry: &Ferry, far: &DeviceBuffer<T>) -> Result<()> {
        let input = match self.call {
            Call::InPlace(_) => &mut self.output,
            _ => &mut self.input,
        };
        ferry.copy(far, input).map(drop)
    }

    pub fn make(&mut self, group: &mut Group) -> Result<Receipt> {
        let (rank, size) = (group.rank(), group.size());
        let (input, output) = (&self.input, &mut self.output);
        match &self.call {
            Call::InPlace(collective) => group.collective_in_place(collective, output),
            Call::Collective(collective, None) => group.collective(collective, input, output),
            Call::Collective(collective, Some(root)) => {
                group.collective_with_root(collective, *root, input, output)
            }
            Call::Ring => {
                group.exchange((rank + 1) % size, input, (rank + size - 1) % size, output)
            }
        }
    }

    /// Panics on wrong bits, and returns how many bytes it compared.
    pub fn check(&self, ferry: &Ferry) -> Result<usize> {
        let name = match &self.call {
            Call::InPlace(collective) => format!("{collective:?} in place"),
            Call::Collective(collective, _) => format!("{collective:?}"),
            Call::Ring => "an exchange".into(),
        };
        assert!(
            have_the_same_bits(&ferry.to_vec(&self.output)?, &self.expected),
            "{name}: wrong bits among {} of {}",
            self.expected.len(),
            std::any::type_name::<T>()
        );
        Ok(size_of_val(&self.expected[..]))
    }
}
