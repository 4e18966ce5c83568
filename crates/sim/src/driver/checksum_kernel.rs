//! gpuferry's checksum kernel: what it reads and writes, and how long that takes.
//!
//! No fault changes its sums. One that did would only make it find a difference.

use bytemuck::{Pod, Zeroable};

use super::checksum::{Summed, checksum, read_word, write_word};
use super::codes::{INVALID_VALUE, LAUNCH_FAILED, Status};
use super::effects::Effect;
use super::entry::Driver;
use super::kernels::CopyKernel;
use super::recordings::{Command, Method};
use super::state::State;
use crate::fault::Action;
use crate::model::costs;
use crate::model::memory::{Home, Memory};
use crate::model::pages::PAGE;

const LISTED: u8 = 255;
const SPOILED: u8 = 2;

const PUBLISH: u8 = 1;
const COMPARE: u8 = 2;
const REPORT: u8 = 4;
const SPOIL: u8 = 8;
const INSIST: u8 = 16;

/// Offsets in a GPU's tallies, and in the ledger.
const IS_BAD: u64 = 8;
const FIRST_TALLY: u64 = 16;
const COMPARISONS: u64 = 0;
const FIRST_BAD: u64 = 8;
const LAST_BAD: u64 = 16;
const BAD_LINK: u64 = 24;
const FIRST_ROW: u64 = 32;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Area {
    address: u64,
    position: u64,
    run_bytes: u64,
    start: u64,
    end: u64,
    peers: u64,
    first_block: u16,
    first_word: u16,
    dimensions: u8,
    purpose: u8,
    shifts: [u8; 2],
}

/// The kernel's one argument.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Checksums {
    tallies: u64,
    ledger: u64,
    alarm: u64,
    failure_count: u64,
    area_count: u16,
    summing_blocks: u16,
    member: u8,
    members: u8,
    steps: u8,
    unused: u8,
    /// The areas, and after them their lists and strides.
    words: [[u64; 7]; 72],
}

/// Contiguous bytes of an area.
#[derive(Clone, Copy)]
struct Run {
    address: u64,
    len: u64,
    /// `None` if they are to be spoiled.
    summed: Option<Summed>,
}

/// A launch, with its areas cut into runs.
#[derive(Clone)]
pub(super) struct ChecksumKernel {
    runs: Vec<Run>,
    tallies: u64,
    ledger: u64,
    alarm: u64,
    failure_count: u64,
    member: u64,
    members: u64,
    steps: u8,
    moves_bytes: bool,
}

impl Checksums {
    /// The address of the count of comparisons, if the launch adds one to that.
    pub fn counts_at(&self) -> Option<u64> {
        (self.steps & REPORT != 0).then_some(self.ledger + COMPARISONS)
    }

    fn address_of_run(&self, area: &Area, mut run: u64) -> Option<u64> {
        let words: &[u32] = bytemuck::cast_slice(&self.words);
        let own = words.get(area.first_word.into()..)?;
        if area.dimensions == LISTED {
            return Some(area.address + u64::from(*own.get(run as usize)?) * area.run_bytes);
        }
        let mut address = area.address;
        for dimension in own.get(..4 * usize::from(area.dimensions))?.chunks(4) {
            let [count, stride]: [u64; 2] =
                bytemuck::pod_read_unaligned(bytemuck::cast_slice(dimension));
            address = address.wrapping_add(run.checked_rem(count)?.wrapping_mul(stride));
            run /= count;
        }
        Some(address)
    }

    /// `None` if the kernel would misread them, or leave some bytes out.
    fn runs(&self, blocks: u32) -> Option<Vec<Run>> {
        let areas: &[Area] = bytemuck::cast_slice(self.words.get(..self.area_count.into())?);
        let ends = areas.iter().skip(1).map(|next| next.first_block);
        let mut runs = Vec::new();
        for (area, end_block) in areas.iter().zip(ends.chain([self.summing_blocks])) {
            let is_summed = area.purpose != SPOILED;
            if is_summed != (area.first_block < end_block) || !is_summed && self.steps & SPOIL == 0
            {
                return None;
            }
            let mut start = area.start;
            while start < area.end {
                let within = start.checked_rem(area.run_bytes)?;
                let len = (area.run_bytes - within).min(area.end - start);
                runs.push(Run {
                    address: self.address_of_run(area, start / area.run_bytes)? + within,
                    len,
                    summed: is_summed.then_some(Summed {
                        row: self.tallies
                            + FIRST_TALLY
                            + 8 * u64::from(area.purpose) * u64::from(self.members),
                        peers: area.peers,
                        position: area.position.wrapping_add(start),
                    }),
                });
                start += len;
            }
        }
        (blocks == u32::from(self.summing_blocks.max(1)) && self.member < self.members)
            .then_some(runs)
    }
}

impl Driver {
    pub fn launch_checksums(
        &self,
        kernel: u64,
        arguments: &Checksums,
        blocks: u32,
        stream: u64,
    ) -> Status {
        let (mut state, stream) = self.begin_launch(kernel, CopyKernel::Checksum, stream)?;
        let Some(runs) = arguments.runs(blocks) else {
            return state.misuse(
                INVALID_VALUE,
                "the checksum kernel was given a bad area, or too few blocks",
            );
        };
        let is_dropped = state.injected.contains(&Action::Drop);
        let kernel = ChecksumKernel {
            runs,
            tallies: arguments.tallies,
            ledger: state.resolve(stream, arguments.ledger)?,
            alarm: state.resolve(stream, arguments.alarm)?,
            failure_count: state.resolve(stream, arguments.failure_count)?,
            member: arguments.member.into(),
            members: arguments.members.into(),
            steps: arguments.steps & if is_dropped { !REPORT } else { u8::MAX },
            moves_bytes: true,
        };
        state.submit(stream, Command::Checksums(Box::new(kernel)))
    }
}

impl State {
    pub(super) fn run_checksum_kernel(
        &mut self,
        stream: usize,
        mut kernel: Box<ChecksumKernel>,
    ) -> Status {
        let (gpu, row_bytes) = (self.streams[stream].gpu, kernel.row_bytes());
        let runs = kernel.runs.iter().map(|run| (run.address, run.len));
        for (address, len) in runs.chain([(kernel.tallies, FIRST_TALLY + row_bytes)]) {
            if !matches!(self.home_of(address, len)?, Home::Device { gpu: owner, .. } if owner == gpu)
            {
                return self.misuse(
                    INVALID_VALUE,
                    "the simulator takes checksums only of a GPU's own memory",
                );
            }
        }
        let ledger = self.home_of(kernel.ledger, FIRST_ROW + kernel.members * row_bytes)?;
        if !self.maps(gpu, ledger) {
            return self.unmapped(Method::Kernel);
        }
        if kernel.failure_count != 0 {
            self.home_of(kernel.failure_count, 8)?;
        }
        self.make_room(stream)?;
        let runs = |are_spoiled: bool| {
            let runs = kernel
                .runs
                .iter()
                .filter(move |run| run.summed.is_none() == are_spoiled);
            runs.map(|run| (run.address, run.len))
        };
        // Atomic additions do not race with each other, so they count as reads.
        let tallies = (kernel.tallies, FIRST_TALLY + row_bytes);
        let all_rows = kernel
            .takes(COMPARE)
            .then(|| (kernel.row_of(0), kernel.members * row_bytes));
        let reading = self.next_access(stream, "a checksum kernel");
        self.touch_all(runs(false).chain([tallies]).chain(all_rows), false, reading);
        // Its last block writes after all of that.
        self.tick(stream);
        let own_row = kernel
            .takes(PUBLISH)
            .then(|| (kernel.row_of(kernel.member), row_bytes));
        let written = runs(true)
            .chain((kernel.steps != 0).then_some(tallies))
            .chain(own_row);
        self.touch_all(written, true, self.next_access(stream, "a checksum kernel"));

        let summed = kernel.runs.iter().filter(|run| run.summed.is_some());
        let bytes: u64 = summed.map(|run| run.len.max(costs::MEMORY_SECTOR)).sum();
        let mut route = self.route_within(gpu, bytes, costs::COPY_STARTUP * costs::LAUNCH_FACTOR);
        route.startup += kernel.latency(bytes);
        kernel.moves_bytes = self.moves_bytes();
        // A copy within the GPU is one read and one write.
        let as_a_copy = bytes as f64 / 2.0 / costs::CHECKSUM_SHARE;
        self.queue_transit(stream, route, as_a_copy, |_| Effect::Checksums(kernel));
        Ok(())
    }
}

impl ChecksumKernel {
    fn takes(&self, step: u8) -> bool {
        self.steps & step != 0
    }

    fn row_bytes(&self) -> u64 {
        16 * self.members
    }

    fn row_of(&self, member: u64) -> u64 {
        self.ledger + FIRST_ROW + member * self.row_bytes()
    }

    /// Of the accesses that follow each other, however few its bytes.
    fn latency(&self, bytes: u64) -> f64 {
        let of = |is_made: bool, seconds: f64| if is_made { seconds } else { 0.0 };
        of(bytes > 0, costs::CHECKSUM_LATENCY)
            + of(self.steps != 0, costs::GPU_MEMORY_LATENCY)
            + of(self.takes(COMPARE), costs::PCIE_ROUND_TRIP)
            + of(self.takes(PUBLISH | REPORT), costs::PCIE_ONE_WAY)
    }

    fn sum(&self, memory: &mut Memory) {
        let mut buffer = Vec::new();
        for run in &self.runs {
            let Some(summed) = run.summed else { continue };
            let mut sum = 0_u64;
            for offset in (0..run.len).step_by(PAGE) {
                buffer.resize((run.len - offset).min(PAGE as u64) as usize, 0);
                memory.read(run.address + offset, &mut buffer);
                sum = sum.wrapping_add(checksum(&buffer, summed.position.wrapping_add(offset)));
            }
            summed.add_sum(memory, sum);
        }
    }

    fn find_bad_link(&self, memory: &mut Memory) -> Option<u64> {
        (0..self.members * self.members).find(|link| {
            let (from, to) = (link / self.members, link % self.members);
            read_word(memory, self.row_of(from) + 8 * to)
                != read_word(memory, self.row_of(to) + 8 * (self.members + from))
        })
    }

    fn report(&self, memory: &mut Memory, bad_link: Option<u64>) {
        let number = read_word(memory, self.ledger + COMPARISONS) + 1;
        if let Some(link) = bad_link {
            write_word(memory, self.alarm, 1);
            write_word(memory, self.ledger + BAD_LINK, link);
            if read_word(memory, self.ledger + FIRST_BAD) == 0 {
                write_word(memory, self.ledger + FIRST_BAD, number);
            }
            write_word(memory, self.ledger + LAST_BAD, number);
            if self.failure_count != 0 {
                let count = read_word(memory, self.failure_count);
                write_word(memory, self.failure_count, count + 1);
            }
        }
        write_word(memory, self.ledger + COMPARISONS, number);
    }

    /// The error is that of a trap.
    pub(super) fn run(&self, memory: &mut Memory) -> Status {
        if self.moves_bytes {
            self.sum(memory);
        }
        if self.takes(PUBLISH) {
            let mut row = vec![0; self.row_bytes() as usize];
            memory.read(self.tallies + FIRST_TALLY, &mut row);
            memory.write(self.row_of(self.member), &row);
            memory.fill(self.tallies + FIRST_TALLY, self.row_bytes(), 0);
        }
        if self.takes(COMPARE) {
            let bad_link = self.find_bad_link(memory).filter(|_| self.moves_bytes);
            write_word(memory, self.tallies + IS_BAD, bad_link.is_some().into());
            if self.takes(REPORT) {
                self.report(memory, bad_link);
            } else if self.takes(INSIST) && bad_link.is_some() {
                return Err(LAUNCH_FAILED);
            }
        }
        if self.takes(SPOIL) && read_word(memory, self.tallies + IS_BAD) != 0 {
            for run in self.runs.iter().filter(|run| run.summed.is_none()) {
                memory.fill(run.address, run.len, 0xff);
            }
        }
        Ok(())
    }
}
