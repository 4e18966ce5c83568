//! Checks a launch of the rank kernel, and queues it.

use parking_lot::MutexGuard;

use super::program::{Operation, RankProgram, WIDE_BYTES};
use super::rounds::{RankKernel, Surroundings};
use super::transfers::Leg;
use crate::driver::codes::{INVALID_VALUE, Status};
use crate::driver::effects::Effect;
use crate::driver::entry::Driver;
use crate::driver::hosts::Host;
use crate::driver::kernels::CopyKernel;
use crate::driver::recordings::{Command, Method};
use crate::driver::state::State;
use crate::driver::traffic::Traffic;
use crate::driver::wire::REAL_TICK;
use crate::fault::Strike;
use crate::model::costs;
use crate::model::hazard::Access;
use crate::model::memory::Home;
use crate::model::scheduler::Work;

impl Driver {
    pub fn launch_rank(
        &self,
        kernel: u64,
        program: &RankProgram,
        blocks: u32,
        stream: u64,
    ) -> Status {
        let (mut state, stream) = self.begin_launch(kernel, CopyKernel::Rank, stream)?;
        let mut program = Box::new(*program);
        let ranks = usize::from(program.ranks).min(program.counters.len());
        let words = program
            .counters
            .iter()
            .chain([&program.status, &program.state]);
        if !program.is_valid(blocks) || words.fold(0, |all, word| all | word) % WIDE_BYTES != 0 {
            return state.misuse(INVALID_VALUE, "the rank kernel was given a bad program");
        }
        let places = program.places.iter_mut().map(|place| &mut place.address);
        for address in places
            .chain(&mut program.counters[..ranks])
            .chain([&mut program.status])
        {
            *address = state.resolve(stream, *address)?;
        }
        state.submit(stream, Command::Rank(program, blocks))?;
        self.keep_time_for_rank_kernels(&mut state);
        Ok(())
    }

    /// A real GPU goes on while its host does something else, and another process's kernel may need it to.
    pub(in crate::driver) fn keep_time_for_rank_kernels(&self, state: &mut MutexGuard<State>) {
        if state.hardware.kernels_among_strangers == 0 || state.keeps_time_for_kernels {
            return;
        }
        state.keeps_time_for_kernels = true;
        let mut keep_time = self.timekeeper_while(|state| {
            state.keeps_time_for_kernels =
                state.hardware.kernels_among_strangers > 0 && state.hardware.poison.is_none();
            state.keeps_time_for_kernels
        });
        std::thread::spawn(move || {
            while keep_time() {
                std::thread::sleep(REAL_TICK);
            }
        });
    }

    /// Whether each GPU has more than one hardware queue.
    pub fn has_several_hardware_queues(&self) -> bool {
        self.lock().has_several_hardware_queues
    }
}

impl State {
    /// Checks that the kernel can reach memory which counters order, and notes it as in use. The checker
    /// cannot see that order, so only the kernel's own sums find a race there.
    fn touch_between_ranks(
        &mut self,
        by: usize,
        address: u64,
        len: u64,
        access: Access,
    ) -> Status<Home> {
        let home = self.home_of(address, len)?;
        if !self.maps(by, home) {
            self.unmapped(Method::Kernel)?;
        }
        self.note_in_use(address, access);
        Ok(home)
    }

    pub(in crate::driver) fn run_rank_kernel(
        &mut self,
        stream: usize,
        program: Box<RankProgram>,
        blocks: u32,
    ) -> Status {
        let by = self.streams[stream].gpu;
        let stripes = u32::from(program.first_stripe)..u32::from(program.first_stripe) + blocks;
        self.make_room(stream)?;
        let access = self.next_access(stream, "a rank's kernel");

        let [start, end] =
            [stripes.start, stripes.end].map(|stripe| program.state_of_stripe(stripe));
        let own = self.home_of(program.state, end - program.state)?;
        self.touch(start, end - start, true, Some(access));
        self.touch_between_ranks(by, program.status, program.status_bytes(), access)?;
        for link in program.links() {
            let counters = program.counters[usize::from(link.peer)];
            self.touch_between_ranks(by, counters, program.counters_bytes(), access)?;
        }
        let counters = program.counters[usize::from(program.rank)];
        let counters = self.touch_between_ranks(by, counters, program.counters_bytes(), access)?;

        let startup = costs::COPY_STARTUP * costs::LAUNCH_FACTOR * self.scales.launch;
        let mut start = self.route_within(by, 0, startup);
        let (mut legs, mut touched) = (Vec::<Option<Leg>>::new(), [Vec::new(), Vec::new()]);
        for operation in program.operations() {
            let chunks: Vec<_> = match program.staged {
                _ if !program.is_staged() => std::iter::once(0..operation.bytes).collect(),
                staged if staged.runs == 0 => Vec::new(),
                staged => stripes
                    .clone()
                    .map(|stripe| program.chunk(operation, stripe, staged.round))
                    .collect(),
            };
            let bytes: u64 = chunks.iter().map(|chunk| chunk.end - chunk.start).sum();
            for index in operation.places().filter(|_| bytes > 0) {
                let place = program.places[index];
                let is_written = index >= operation.first_destination();
                let home = if place.is_a_channel() {
                    let slots = 2 * u64::from(program.stripes) * u64::from(program.stripe_bytes);
                    self.touch_between_ranks(by, place.address, slots, access)?
                } else {
                    let ranges = chunks
                        .iter()
                        .map(|chunk| (place.address + chunk.start, chunk.end - chunk.start));
                    touched[usize::from(is_written)].extend(ranges.filter(|range| range.1 > 0));
                    self.home_of(place.address, operation.bytes)?
                };
                let homes = if is_written { [own, home] } else { [home, own] };
                let bytes = bytes * program.width_at(operation, index);
                legs.resize_with(legs.len().max(index + 1), || None);
                legs[index] =
                    self.leg(stream, (operation, index), homes, bytes, &mut start.strikes)?;
            }
        }
        self.touch_in_order(touched, access);

        // Memory that the simulator allocated itself is in no other process.
        let is_shared = self
            .host_blocks
            .range(..=program.status)
            .next_back()
            .is_none_or(|(start, block)| program.status - start >= block.0.len() as u64);
        let surroundings = Surroundings {
            gpu: by,
            local: self.fabric.within(self.visible[by]),
            polls_the_host: matches!(counters, Home::Pinned { .. }),
            is_among_strangers: is_shared && Host::current().is_none(),
            moves_bytes: self.moves_bytes(),
        };
        self.hardware.kernels_among_strangers += usize::from(surroundings.is_among_strangers);
        self.queue_transit(stream, start, 0.0, |injected| Effect::Copy {
            segments: Vec::new(),
            injected,
            ranks: Vec::new(),
        });
        let kernel = RankKernel::new(program, stripes, legs, surroundings);
        self.push(stream, Work::Program(Effect::Rank(Box::new(kernel))));
        // Other ranks' kernels wait for this one, whether or not the host does.
        self.scheduler.need(&self.streams[stream].clock);
        Ok(())
    }

    /// The kernel orders its own reads and writes, so what it both reads and writes counts as written.
    fn touch_in_order(&mut self, [mut read, mut written]: [Vec<(u64, u64)>; 2], access: Access) {
        written.sort_unstable();
        written.dedup();
        read.retain(|&(start, len)| {
            !written
                .iter()
                .any(|&(other, other_len)| start < other + other_len && other < start + len)
        });
        self.touch_all(read.into_iter(), false, access);
        self.touch_all(written.into_iter(), true, access);
    }

    /// `None` for a place in the GPU's own memory that no fault strikes. Faults that act at once are added to `at_start`.
    fn leg(
        &mut self,
        stream: usize,
        (operation, place): (&Operation, usize),
        homes: [Home; 2],
        bytes: u64,
        at_start: &mut Vec<Strike>,
    ) -> Status<Option<Leg>> {
        let by = self.streams[stream].gpu;
        let Some(traffic) = self.traffic(by, homes[0], homes[1], Method::Kernel)? else {
            return self.unmapped(Method::Kernel).map(|()| None);
        };
        // An operation is one use for a fault on work within the GPU.
        if matches!(traffic, Traffic::Local) && place != operation.first_destination() {
            return Ok(None);
        }
        let route = self.route(
            by,
            traffic,
            homes,
            bytes,
            Method::Kernel,
            self.streams[stream].is_a_graphs(),
        );
        at_start.extend(route.strikes.iter().filter(|strike| strike.flows == 0));
        let own_link = match traffic {
            Traffic::Peer { from, to }
                if self
                    .wiring
                    .direct_nvlinks(self.visible[from], self.visible[to])
                    > 0 =>
            {
                Some(from + to - by)
            }
            _ => None,
        };
        Ok(Some(Leg::new(
            route,
            !matches!(traffic, Traffic::Local),
            own_link,
        )))
    }
}
