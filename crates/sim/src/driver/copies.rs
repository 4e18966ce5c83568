//! Copies, fills and the block-copy kernel: which way they go, and what they cost.

use super::effects::Effect;
use super::{Driver, INVALID_HANDLE, INVALID_VALUE, Kind, State, Status};
use crate::fault::Action;
use crate::fault::set::Victim;
use crate::model::costs::{self, GB};
use crate::model::fabric::Course;
use crate::model::memory::{Home, Segment, is_device_address};
use crate::model::scheduler::{Engine, Stuck, Transit, Work};
use crate::{Call, Target};

const NOT_FOUND: i32 = 500;
const ILLEGAL_ADDRESS: i32 = 700;

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Copy,
    /// The only one that goes through the host when there is no mapping.
    PeerCopy,
    Batch,
    Kernel,
}

/// The way that some bytes go.
pub(super) struct Way {
    pub course: Course,
    pub engine: Option<Engine>,
    pub startup: f64,
    pub struck: Vec<Action>,
}

impl Driver {
    /// Either end may be pageable host memory, which makes the call block.
    ///
    /// # Safety
    /// An end that is neither device memory nor pinned is valid for `len` bytes.
    pub unsafe fn copy(&self, dst: u64, src: u64, len: u64, stream: u64) -> Status {
        let mut state = self.cuda_for(
            Call::Memcpy,
            costs::COPY_CALL,
            Victim { bytes: len, ..Victim::default() },
        )?;
        let stream = state.stream_for_work(stream)?;
        let segments = vec![Segment { dst, src, len }];
        let pageable = [dst, src]
            .into_iter()
            .find(|&end| !is_device_address(end) && state.hardware.memory.find(end).is_none());
        let Some(host) = pageable.filter(|_| len > 0) else {
            return state.transfer(stream, segments, Method::Copy, f64::INFINITY);
        };
        state.pin(host, len, None, true)?;
        let outcome =
            state.transfer(stream, segments, Method::Copy, costs::CORE_COPY_RATE).and_then(|()| {
                // A download has landed when the call returns. An upload promises nothing of the kind.
                match host == dst {
                    true => state.finish(&[stream], "a download to pageable memory"),
                    false if state.drain(&[stream]) => Ok(()),
                    false => state.give_up("an upload from pageable memory"),
                }
            });
        state.hardware.memory.remove(host);
        outcome
    }

    pub fn copy_peer(&self, dst: (u64, u64), src: (u64, u64), len: u64, stream: u64) -> Status {
        let victim = Victim {
            from: Kind::Context.index(src.1),
            to: Kind::Context.index(dst.1),
            bytes: len,
            ..Victim::default()
        };
        let mut state = self.cuda_for(Call::MemcpyPeer, costs::COPY_CALL, victim)?;
        // This one call does not need its stream's context to be current.
        let stream = state.uncaptured_stream(stream)?;
        for (address, context) in [dst, src].into_iter().filter(|_| len > 0) {
            let named = state.context(context)?;
            if !matches!(state.home_of(address, len)?, Home::Device { gpu, .. } if gpu == named) {
                return state.misuse(
                    INVALID_VALUE,
                    "a peer copy named a context that does not own the memory",
                );
            }
        }
        state.transfer(
            stream,
            vec![Segment { dst: dst.0, src: src.0, len }],
            Method::PeerCopy,
            f64::INFINITY,
        )
    }

    /// Each copy is a destination, a source and a length.
    pub fn copy_batch(
        &self,
        copies: impl ExactSizeIterator<Item = (u64, u64, u64)>,
        stream: u64,
    ) -> Status {
        let mut state = self.cuda(
            Call::MemcpyBatch,
            costs::COPY_CALL + copies.len() as f64 * costs::BATCH_CALL_EACH,
        )?;
        if stream < 2 || copies.len() == 0 {
            return state
                .misuse(INVALID_VALUE, "a batch was empty, or was queued on the legacy stream");
        }
        let stream = state.stream_for_work(stream)?;
        state.transfer(
            stream,
            copies.map(|(dst, src, len)| Segment { dst, src, len }).collect(),
            Method::Batch,
            f64::INFINITY,
        )
    }

    /// No PTX is run. The one kernel that the simulator knows is the block copy.
    pub fn load_kernel(&self, ptx: &str, name: &str) -> Status<u64> {
        let state = self.cuda(Call::ModuleLoad, costs::ALLOCATION)?;
        let gpu = state.current_gpu()?;
        let known = name == "gpuferry_copy_blocks" && ptx.contains(&format!(".entry {name}("));
        if known { Ok(Kind::Kernel.handle(gpu)) } else { Err(NOT_FOUND) }
    }

    /// Each move is the source's block number, then the destination's.
    pub fn launch_block_copy(
        &self,
        kernel: u64,
        dst: u64,
        src: u64,
        len: u64,
        moves: &[[u32; 2]],
        stream: u64,
    ) -> Status {
        let mut state = self.cuda(Call::LaunchKernel, costs::COPY_CALL * costs::LAUNCH_FACTOR)?;
        let stream = state.stream_for_work(stream)?;
        if Kind::Kernel.index(kernel) != Some(state.streams[stream].gpu) {
            return state.misuse(
                INVALID_HANDLE,
                "a kernel was launched outside the context that loaded it",
            );
        }
        let segment = |&[from, to]: &[u32; 2]| Segment {
            dst: dst + u64::from(to) * len,
            src: src + u64::from(from) * len,
            len,
        };
        state.transfer(stream, moves.iter().map(segment).collect(), Method::Kernel, f64::INFINITY)
    }

    /// Repeats `word`, whose bytes are all the same unless the range is aligned to it.
    pub fn fill(&self, address: u64, len: u64, word: [u8; 4], stream: u64) -> Status {
        let mut state = self.cuda(Call::Memset, costs::COPY_CALL)?;
        let stream = state.stream_for_work(stream)?;
        let gpu = state.streams[stream].gpu;
        if len == 0 {
            return Ok(());
        } else if word != [word[0]; 4] && !(address | len).is_multiple_of(4) {
            return state.misuse(INVALID_VALUE, "a 32-bit fill was not aligned");
        } else if !matches!(state.home_of(address, len)?, Home::Device { gpu: owner, .. } if owner == gpu)
        {
            return state
                .misuse(INVALID_VALUE, "a fill was queued on another GPU than its memory's");
        }
        state.make_room(stream)?;
        let access = state.next_access(stream, "a fill");
        state.touch(address, len, true, Some(access));
        let effect =
            if state.moves_bytes { Effect::Fill { address, len, word } } else { Effect::Nothing };
        // A fill only writes, so it is half of a copy's traffic.
        let (course, bytes) = (state.fabric.within(state.visible[gpu]), len as f64 / 2.0);
        state.push(
            stream,
            Work::Transit(Transit {
                course,
                bytes,
                startup: costs::COPY_STARTUP,
                engine: None,
                stuck: None,
                effect,
            }),
        );
        Ok(())
    }
}

impl State {
    /// Blocks while the stream's queue is full, and then starts its next operation.
    pub(super) fn make_room(&mut self, stream: usize) -> Status {
        let has_room = |scheduler: &crate::model::scheduler::Scheduler<Effect>| {
            scheduler.pending_transits(stream) < costs::QUEUE_DEPTH
        };
        if !has_room(&self.scheduler) && !self.block_until(&[stream], has_room) {
            self.give_up("queuing on a full stream")?;
        }
        self.begin_work(stream);
        Ok(())
    }

    /// Whether `gpu` has a mapping of this memory.
    pub(super) fn maps(&self, gpu: usize, home: Home) -> bool {
        match home {
            Home::Pinned { only_for, .. } => only_for.is_none_or(|owner| owner == gpu),
            Home::Device { gpu: owner, .. } if owner == gpu => true,
            Home::Device { gpu: owner, pooled: true } => self.pool_grants.contains(&(owner, gpu)),
            Home::Device { gpu: owner, pooled: false } => self.peers.contains(&(gpu, owner)),
        }
    }

    /// Whether the driver would use the peer link. The manual leaves this open for pool memory,
    /// so the model takes the worse case: a pool at either end must be granted to the other end.
    fn uses_peer_link(&self, from: usize, src: Home, to: usize, dst: Home) -> bool {
        let (pushes, pulls) = (self.maps(from, dst), self.maps(to, src));
        let pooled = |home| matches!(home, Home::Device { pooled: true, .. });
        let is_out_of_reach = (pooled(dst) && !pushes) || (pooled(src) && !pulls);
        (pushes || pulls) && !is_out_of_reach
    }

    fn way(&mut self, by: usize, src: Home, dst: Home, bytes: u64, method: Method) -> Status<Way> {
        let wired = |gpu: usize| self.visible[gpu];
        let mut startup = costs::COPY_STARTUP;
        let mapped = self.maps(by, src) && self.maps(by, dst);
        let (target, ends, course, engine, kernel_rate) = match (src, dst) {
            (Home::Device { gpu: from, .. }, Home::Device { gpu: to, .. })
                if from != to && [from, to].contains(&by) =>
            {
                let ends = (Some(from), Some(to));
                if mapped && method != Method::PeerCopy
                    || method == Method::PeerCopy && self.uses_peer_link(from, src, to, dst)
                {
                    let engine =
                        match (self.wiring.nvlinks_between(wired(from), wired(to)) > 0, by == from)
                        {
                            (true, true) => Engine::NvLinkTo(to),
                            (true, false) => Engine::NvLinkFrom(from),
                            (false, true) => Engine::PcieOut,
                            (false, false) => Engine::PcieIn,
                        };
                    (
                        Target::Direct,
                        ends,
                        self.fabric.peer(wired(from), wired(to)),
                        Some(engine),
                        costs::KERNEL_PEER,
                    )
                } else if method == Method::PeerCopy {
                    startup = costs::BOUNCE_STARTUP;
                    (Target::Host, ends, self.fabric.bounce(wired(from), wired(to)), None, 1.0)
                } else {
                    return self.unmapped(method);
                }
            }
            _ if !mapped => return self.unmapped(method),
            (Home::Device { gpu: from, .. }, Home::Device { gpu: to, .. })
                if from == by && to == by =>
            {
                (
                    Target::Local,
                    (Some(by), Some(by)),
                    self.fabric.within(wired(by)),
                    Some(Engine::Local),
                    1.0,
                )
            }
            (Home::Device { gpu, .. }, Home::Pinned { node, .. }) if gpu == by => (
                Target::Host,
                (Some(by), None),
                self.fabric.download(wired(by), node),
                Some(Engine::PcieOut),
                costs::KERNEL_HOST_WRITE,
            ),
            (Home::Pinned { node, .. }, Home::Device { gpu, .. }) if gpu == by => (
                Target::Host,
                (None, Some(by)),
                self.fabric.upload(node, wired(by)),
                Some(Engine::PcieIn),
                costs::KERNEL_HOST_READ,
            ),
            _ => {
                return self.misuse(
                    INVALID_VALUE,
                    "a copy was queued on a GPU that holds neither of its ends",
                );
            }
        };
        if matches!(engine, Some(Engine::NvLinkTo(_) | Engine::NvLinkFrom(_))) {
            self.totals.nvlink_bytes += bytes;
        }
        if let Some(from) = ends.0.filter(|_| ends.0 != ends.1) {
            self.totals.sent_bytes[from] += bytes;
        }
        let mut targets = vec![target];
        let (course, engine) = match method {
            Method::Kernel => {
                targets.push(Target::Kernel);
                startup *= costs::LAUNCH_FACTOR;
                (course.at(kernel_rate), None)
            }
            Method::Batch => {
                targets.push(Target::Batch);
                (course, engine)
            }
            Method::Copy | Method::PeerCopy => (course, engine),
        };
        let memory = [self.memory_kind(src), self.memory_kind(dst)];
        let struck = self.faults.strike(&Victim {
            targets: &targets,
            from: ends.0,
            to: ends.1,
            bytes,
            memory,
        });
        Ok(Way { course, engine, startup, struck })
    }

    fn unmapped(&mut self, method: Method) -> Status<Way> {
        if method == Method::Kernel {
            self.hardware.poison = Some(ILLEGAL_ADDRESS);
        }
        self.misuse(INVALID_VALUE, "a GPU was asked to copy memory of which it has no mapping")
    }

    fn transfer(
        &mut self,
        stream: usize,
        mut segments: Vec<Segment>,
        method: Method,
        limit: f64,
    ) -> Status {
        segments.retain(|segment| segment.len > 0);
        let mut homes = None;
        for &Segment { dst, src, len } in &segments {
            let these = (self.home_of(src, len)?, self.home_of(dst, len)?);
            if dst.abs_diff(src) < len {
                return self.misuse(INVALID_VALUE, "a copy's source and destination overlap");
            } else if *homes.get_or_insert(these) != these {
                return self
                    .misuse(INVALID_VALUE, "the simulator takes a batch between two places only");
            }
        }
        let Some((src, dst)) = homes else { return Ok(()) };
        self.make_room(stream)?;
        let bytes = segments.iter().map(|segment| segment.len).sum();
        let mut way = self.way(self.streams[stream].gpu, src, dst, bytes, method)?;
        way.course = way.course.limited_to(limit);
        if method == Method::Batch {
            way.startup += segments.len() as f64 * costs::BATCH_STARTUP_EACH;
        }
        // A batch's copies run in any order, which the checker sees as one not following another.
        let access =
            self.next_access(stream, if method == Method::Kernel { "a kernel" } else { "a copy" });
        for segment in &segments {
            self.touch(segment.src, segment.len, false, Some(access));
            self.touch(segment.dst, segment.len, true, Some(access));
        }
        let bounces = way.startup == costs::BOUNCE_STARTUP;
        self.send(stream, way, segments, Vec::new());
        if bounces {
            // The first half is under way while the call goes on to queue the second.
            self.now += costs::BOUNCE_CALL - costs::COPY_CALL;
        }
        Ok(())
    }

    /// Queues bytes that have been checked, as the faults that struck them dictate.
    pub(super) fn send(
        &mut self,
        stream: usize,
        way: Way,
        mut segments: Vec<Segment>,
        ranks: Vec<usize>,
    ) {
        let Way { mut course, engine, startup, struck } = way;
        let (mut stuck, mut delay) = (None, 0.0);
        for action in &struck {
            match *action {
                Action::Delay(time) => delay += time.as_secs_f64(),
                Action::Rate(gbs) => course = course.limited_to((gbs * GB).max(1.0)),
                Action::Hang => stuck = stuck.or(Some(Stuck::Alone)),
                Action::Stall => stuck = Some(Stuck::WithItsGpu),
                _ => {}
            }
        }
        let bytes = segments.iter().map(|segment| segment.len as f64).sum();
        if !self.moves_bytes {
            segments.clear();
        }
        if delay > 0.0 {
            // An operation of its own, so that no copy engine is held meanwhile.
            let pause = Transit {
                course: course.clone(),
                bytes: 0.0,
                startup: delay,
                engine: None,
                stuck: None,
                effect: Effect::Nothing,
            };
            self.push(stream, Work::Transit(pause));
        }
        let effect = Effect::Copy { segments, struck, ranks };
        self.push(stream, Work::Transit(Transit { course, bytes, startup, engine, stuck, effect }));
    }
}
