//! Packs the areas that one member is to sum or to spoil into as few launches as hold them.

use std::ops::Range;
use std::time::Duration;

use bytemuck::Zeroable;
use smallvec::SmallVec;

use crate::device::Queue;
use crate::driver::ContextScope;
use crate::driver::checksum_arguments::{Area, ChecksumArguments, MOST_LISTED, Purpose, Runs};
use crate::driver::kernel::{DIMENSIONS, Launch};
use crate::error::Result;
use crate::executor::job::Job;
use crate::layout::Layout;
use crate::lifetime::Ledger;
use crate::plan::path::Buffer;
use crate::plan::request::Side;
use crate::program::Tally;

/// A listed block takes a word of the argument, and an area of its own takes fourteen.
const BLOCKS_WORTH_AN_AREA: usize = 14;

pub(super) struct Launches<'c, 'a> {
    scope: &'c ContextScope<'a>,
    queue: &'c Queue<'a>,
    timeout: Duration,
    arguments: ChecksumArguments,
}

fn area_of(tally: Tally, address: u64, run_bytes: usize, bytes: Range<usize>) -> Area {
    Area {
        address,
        position: tally.position,
        run_bytes: run_bytes as u64,
        start: bytes.start as u64,
        end: bytes.end as u64,
        peers: tally.peers,
        placement: Default::default(),
    }
}

impl Tally {
    /// For the bytes that begin so far after its first.
    pub(super) fn after(self, bytes: usize) -> Self {
        Self {
            position: self.position + bytes as u64,
            ..self
        }
    }

    pub(super) fn spoiled(member: usize) -> Self {
        Self {
            member,
            purpose: Purpose::Spoiled,
            peers: 0,
            position: 0,
        }
    }
}

impl<'c, 'a> Launches<'c, 'a> {
    /// `queue` is on the member's GPU.
    pub fn new(
        scope: &'c ContextScope<'a>,
        queue: &'c Queue<'a>,
        (ledger, member): (&Ledger, usize),
        timeout: Duration,
    ) -> Self {
        let addresses = ledger
            .addresses_of(member)
            .expect("a member with a stream has tallies");
        let mut arguments = ChecksumArguments::zeroed();
        (arguments.tallies, arguments.ledger, arguments.alarm) =
            (addresses.tallies, addresses.ledger, addresses.alarm);
        (arguments.member, arguments.members) = (member as u8, ledger.members() as u8);
        Self {
            scope,
            queue,
            timeout,
            arguments,
        }
    }

    /// Launches what has been added, if anything has.
    pub fn flush(&mut self) -> Result<()> {
        let Self {
            scope,
            queue,
            timeout,
            ..
        } = *self;
        if self.arguments.is_empty() {
            return Ok(());
        }
        // Such a launch would wait for the copies before it, with no deadline.
        if scope.driver().launches_block()
            && !queue.device.is_capturing(scope, queue.stream().handle)?
        {
            let earlier = queue.last_fence(scope, [queue], &[], Default::default())?;
            earlier.wait(scope, "a copy", timeout)?;
        }
        queue.launch(scope, timeout, Launch::Checksum(&self.arguments))?;
        self.arguments.clear();
        Ok(())
    }

    /// Has these [steps](crate::driver::checksum_arguments::step) taken after all the sums. Only spoiled areas may follow.
    pub fn then(&mut self, steps: u8) {
        self.arguments.steps |= steps;
    }

    /// Has a report of a difference raise the count at this host address.
    pub fn count_failures_at(&mut self, address: u64) -> Result<()> {
        self.arguments.failure_count = self.queue.device.address_of_ours(self.scope, address)?;
        Ok(())
    }

    fn add(&mut self, area: Area, runs: Runs, purpose: Purpose) -> Result<()> {
        while !self.arguments.add(area, runs, purpose) {
            self.flush()?;
        }
        Ok(())
    }

    pub fn add_contiguous(&mut self, address: u64, bytes: usize, tally: Tally) -> Result<()> {
        match bytes {
            0 => Ok(()),
            _ => self.add(
                area_of(tally, address, bytes, 0..bytes),
                Runs::Strided(&[]),
                tally.purpose,
            ),
        }
    }

    /// Adds these gathered `bytes` of one end of a job that is no collective.
    pub fn add_moves(
        &mut self,
        job: &Job,
        buffer: Buffer,
        bytes: Range<usize>,
        tally: Tally,
    ) -> Result<()> {
        for (mv, bytes) in job.moves.within(bytes) {
            let (side, region) = mv.end_in(buffer);
            self.add_layout(
                mv.layout,
                (side, region.address),
                bytes,
                tally.after(mv.start),
            )?;
        }
        Ok(())
    }

    fn add_layout(
        &mut self,
        layout: Layout,
        (side, base): (Side, u64),
        bytes: Range<usize>,
        tally: Tally,
    ) -> Result<()> {
        match layout {
            _ if bytes.is_empty() => Ok(()),
            Layout::Strided { map, element_bytes } if !map.runs().is_dense(side) => {
                let runs = map.runs();
                let dimensions = runs.dimensions.iter().map(|each| {
                    [
                        each.count as i64,
                        (each.strides[side as usize] * element_bytes as isize) as i64,
                    ]
                });
                let first = base + (runs.offsets[side as usize] * element_bytes) as u64;
                let area = area_of(tally, first, runs.run_len * element_bytes, bytes);
                self.add(
                    area,
                    Runs::Strided(&SmallVec::<[_; DIMENSIONS]>::from_iter(dimensions)),
                    tally.purpose,
                )
            }
            Layout::Blocks { map, block_bytes }
                if map.len() < BLOCKS_WORTH_AN_AREA * layout.span_count()
                    && layout.extent(side).end / block_bytes < u32::MAX as usize =>
            {
                let whole = bytes.start / block_bytes * block_bytes
                    ..bytes.end.next_multiple_of(block_bytes);
                let mut blocks = layout.spans(whole.clone()).flat_map(|span| {
                    let first = (span.offset(side) / block_bytes) as u32;
                    first..first + (span.bytes / block_bytes) as u32
                });
                for start in whole.step_by(MOST_LISTED * block_bytes) {
                    let list = Vec::from_iter(blocks.by_ref().take(MOST_LISTED));
                    let within = bytes.start.saturating_sub(start)
                        ..(bytes.end - start).min(list.len() * block_bytes);
                    self.add(
                        area_of(tally.after(start), base, block_bytes, within),
                        Runs::Listed(&list),
                        tally.purpose,
                    )?;
                }
                Ok(())
            }
            Layout::Strided { .. } => {
                let address = base + layout.first_span(bytes.clone()).offset(side) as u64;
                self.add_contiguous(address, bytes.len(), tally.after(bytes.start))
            }
            _ => layout.spans(bytes).try_for_each(|span| {
                self.add_contiguous(
                    base + span.offset(side) as u64,
                    span.bytes,
                    tally.after(span.gathered),
                )
            }),
        }
    }
}
