//! Copies, fills and the block-copy kernel: which route they take, and what they cost.

use parking_lot::MutexGuard;

use super::effects::Effect;
use super::waiting::{drain, finish};
use super::{Driver, INVALID_HANDLE, INVALID_VALUE, Kind, State, Status};
use crate::fault::Action;
use crate::fault::set::Victim;
use crate::model::costs::{self, GB};
use crate::model::memory::{Allocator, Home, Segment, is_device_address};
use crate::model::scheduler::{Engine, Stuck, Transit, Work};
use crate::model::sharing::Path;
use crate::{Call, Target};

const ILLEGAL_ADDRESS: i32 = 700;

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Copy,
    /// In the strict model, the only one that goes through the host when there is no mapping.
    PeerCopy,
    Batch,
    Kernel,
}

/// Between which kinds of memory a copy goes. GPUs are ordinals.
#[derive(Clone, Copy)]
enum Traffic {
    Local,
    Upload {
        node: u32,
    },
    Download {
        node: u32,
    },
    Peer {
        from: usize,
        to: usize,
    },
    /// The driver's own staging.
    ThroughHost {
        from: usize,
        to: usize,
    },
}

impl Traffic {
    /// The GPUs that it leaves and reaches, when GPU `by` makes it.
    fn ends(self, by: usize) -> (Option<usize>, Option<usize>) {
        match self {
            Self::Local => (Some(by), Some(by)),
            Self::Upload { .. } => (None, Some(by)),
            Self::Download { .. } => (Some(by), None),
            Self::Peer { from, to } | Self::ThroughHost { from, to } => (Some(from), Some(to)),
        }
    }

    fn targets(self) -> Vec<Target> {
        match self {
            Self::Local => vec![Target::Local],
            Self::Upload { .. } => vec![Target::Host, Target::Duplex, Target::DuplexUpload],
            Self::Download { .. } => vec![Target::Host, Target::Duplex, Target::DuplexDownload],
            Self::Peer { .. } => vec![Target::Direct],
            Self::ThroughHost { .. } => vec![Target::Host],
        }
    }

    /// The share of a copy engine's rate that a kernel reaches.
    fn kernel_share(self) -> f64 {
        match self {
            Self::Upload { .. } => costs::KERNEL_HOST_READ,
            Self::Download { .. } => costs::KERNEL_HOST_WRITE,
            Self::Peer { .. } => costs::KERNEL_PEER,
            Self::Local | Self::ThroughHost { .. } => 1.0,
        }
    }
}

/// The resources that a copy uses, its latency, and the faults that strike it.
pub(super) struct CopyRoute {
    pub path: Path,
    pub engines: Vec<(usize, Engine)>,
    pub startup: f64,
    pub struck: Vec<Action>,
}

/// One copy. Pageable ends count as pinned while it runs, which makes the call block.
fn copy_anywhere(state: &mut MutexGuard<State>, stream: usize, segment: Segment) -> Status {
    let Segment { dst, src, len } = segment;
    let pageable: Vec<u64> =
        [dst, src].into_iter().filter(|&end| len > 0 && state.is_pageable(end)).collect();
    if pageable.is_empty() {
        return state.transfer(stream, vec![segment], Method::Copy, f64::INFINITY);
    }
    if state.hardware.awaits_a_peer() {
        // Waiting for a peer lets other threads in, which must not find these ends pinned.
        state.begin_work(stream);
        state.mark(stream);
        if !drain(state, &[stream]) {
            return state.give_up("a copy with pageable memory");
        }
    }
    let gpu = state.streams[stream].gpu;
    for &end in &pageable {
        state.pin_for(gpu, end, len, None, true);
    }
    let mut outcome = state.transfer(stream, vec![segment], Method::Copy, costs::CORE_COPY_RATE);
    // A download has landed when the call returns. An upload promises nothing of the kind.
    if outcome.is_ok() && !is_device_address(dst) {
        outcome = finish(state, &[stream], "a download to pageable memory");
    } else if outcome.is_ok() && !drain(state, &[stream]) {
        outcome = state.give_up("an upload from pageable memory");
    }
    for end in pageable {
        state.hardware.memory.remove(end);
    }
    outcome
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
        copy_anywhere(&mut state, stream, Segment { dst, src, len })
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
            let home = state.home_of(address, len)?;
            if !state.lenient && !matches!(home, Home::Device { gpu, .. } if gpu == named) {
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

    /// Each copy is a destination, a source and a length. Only the lenient model takes pageable
    /// memory, or more than two places.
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
        let segments: Vec<_> = copies.map(|(dst, src, len)| Segment { dst, src, len }).collect();
        if state.lenient && !state.is_between_two_places(&segments) {
            for segment in segments {
                copy_anywhere(&mut state, stream, segment)?;
            }
            return Ok(());
        }
        state.transfer(stream, segments, Method::Batch, f64::INFINITY)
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
        if len == 0 {
            return state.launch_empty_kernel(stream);
        }
        let segment = |&[from, to]: &[u32; 2]| Segment {
            dst: dst + u64::from(to) * len,
            src: src + u64::from(from) * len,
            len,
        };
        state.transfer(stream, moves.iter().map(segment).collect(), Method::Kernel, f64::INFINITY)
    }

    /// Repeats `word`. The range is aligned to the shortest pattern that makes it up.
    pub fn fill(&self, address: u64, len: u64, word: [u8; 4], stream: u64) -> Status {
        let mut state = self.cuda(Call::Memset, costs::COPY_CALL)?;
        let stream = state.stream_for_work(stream)?;
        let gpu = state.streams[stream].gpu;
        let period = [1, 2].into_iter().find(|&period| word[period..] == word[..4 - period]);
        if len == 0 {
            return Ok(());
        } else if !(address | len).is_multiple_of(period.unwrap_or(4) as u64) {
            return state.misuse(INVALID_VALUE, "a 16-bit or 32-bit fill was not aligned");
        }
        let home = state.home_of(address, len)?;
        let is_local = matches!(home, Home::Device { gpu: owner, .. } if owner == gpu);
        if !is_local && !state.lenient {
            return state
                .misuse(INVALID_VALUE, "a fill was queued on another GPU than its memory's");
        } else if !state.maps(gpu, home) {
            return state.unmapped(Method::Copy);
        }
        state.make_room(stream)?;
        let access = state.next_access(stream, "a fill");
        state.touch(address, len, true, Some(access));
        let effect =
            if state.moves_bytes { Effect::Fill { address, len, word } } else { Effect::Nothing };
        // A fill only writes, so it is half of a copy's traffic.
        let (path, bytes) = (state.fabric.within(state.visible[gpu]), len as f64 / 2.0);
        let startup = costs::COPY_STARTUP * state.scales.copy_startup;
        state.push(
            stream,
            Work::Transit(Transit {
                path,
                bytes,
                startup,
                engines: Vec::new(),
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
            scheduler.pending_operations(stream) < costs::QUEUE_DEPTH
        };
        // A peer cannot be waited for here, with the machine locked, so the queue grows instead.
        if !has_room(&self.scheduler)
            && !self.block_until(&[stream], has_room)
            && !self.hardware.awaits_a_peer()
        {
            self.give_up("queuing on a full stream")?;
        }
        self.begin_work(stream);
        Ok(())
    }

    /// A kernel that touches no memory. It takes a launch's time, and holds no copy engine.
    pub(super) fn launch_empty_kernel(&mut self, stream: usize) -> Status {
        self.make_room(stream)?;
        let transit = Transit {
            path: self.fabric.within(self.visible[self.streams[stream].gpu]),
            bytes: 0.0,
            startup: costs::COPY_STARTUP * costs::LAUNCH_FACTOR * self.scales.copy_startup,
            engines: Vec::new(),
            stuck: None,
            effect: Effect::Nothing,
        };
        self.push(stream, Work::Transit(transit));
        Ok(())
    }

    /// Whether `gpu` has a mapping of this memory.
    pub(super) fn maps(&self, gpu: usize, home: Home) -> bool {
        match home {
            Home::Pinned { only_for, .. } => only_for.is_none_or(|owner| owner == gpu),
            Home::Device { allocator: Allocator::Virtual { granted }, .. } => {
                granted.checked_shr(gpu as u32).is_some_and(|bits| bits & 1 == 1)
            }
            Home::Device { gpu: owner, .. } if owner == gpu => true,
            Home::Device { gpu: owner, allocator: Allocator::Pool } => {
                self.pool_grants.contains(&(owner, gpu))
            }
            Home::Device { gpu: owner, allocator: Allocator::Plain } => {
                self.peers.contains(&(gpu, owner))
            }
        }
    }

    fn is_pageable(&mut self, address: u64) -> bool {
        !is_device_address(address) && self.hardware.memory.find(address).is_none()
    }

    fn is_between_two_places(&mut self, segments: &[Segment]) -> bool {
        let mut place = |address| Some(self.hardware.memory.find(address)?.0.home);
        let places: Vec<_> =
            segments.iter().map(|segment| [place(segment.src), place(segment.dst)]).collect();
        places.iter().all(|pair| *pair == places[0] && !pair.contains(&None))
    }

    /// The GPU that makes a copy which was queued on `queued_on`. CUDA accepts any stream, so the
    /// lenient model hands the copy to a GPU that holds one of its ends.
    fn copier(&self, queued_on: usize, homes: [Home; 2], method: Method) -> usize {
        if !self.lenient || method == Method::Kernel {
            return queued_on;
        }
        let holders = homes.map(|home| match home {
            Home::Device { gpu, .. } => Some(gpu),
            Home::Pinned { .. } => None,
        });
        if holders.contains(&Some(queued_on)) {
            return queued_on;
        }
        holders[0].or(holders[1]).unwrap_or(queued_on)
    }

    /// Whether the driver would use the peer link. The manual leaves this open for pool and
    /// virtual memory, so the model takes the worse case: it must be granted to the other end.
    fn uses_peer_link(&self, from: usize, src: Home, to: usize, dst: Home) -> bool {
        let (pushes, pulls) = (self.maps(from, dst), self.maps(to, src));
        let is_plain = |home| matches!(home, Home::Device { allocator: Allocator::Plain, .. });
        let is_out_of_reach = (!is_plain(dst) && !pushes) || (!is_plain(src) && !pulls);
        (pushes || pulls) && !is_out_of_reach
    }

    /// What kind of traffic a copy is that GPU `by` makes. `None` if it has no mapping of an end.
    fn traffic(
        &mut self,
        by: usize,
        src: Home,
        dst: Home,
        method: Method,
    ) -> Status<Option<Traffic>> {
        let mapped = self.maps(by, src) && self.maps(by, dst);
        Ok(match (src, dst) {
            (Home::Device { gpu: from, .. }, Home::Device { gpu: to, .. })
                if from != to && [from, to].contains(&by) =>
            {
                let may_stage =
                    method == Method::PeerCopy || (self.lenient && method != Method::Kernel);
                if !may_stage {
                    mapped.then_some(Traffic::Peer { from, to })
                } else if !self.maps(from, src) || !self.maps(to, dst) {
                    None
                } else if self.uses_peer_link(from, src, to, dst) {
                    Some(Traffic::Peer { from, to })
                } else {
                    Some(Traffic::ThroughHost { from, to })
                }
            }
            _ if !mapped => None,
            (Home::Device { gpu: from, .. }, Home::Device { gpu: to, .. })
                if from == by && to == by =>
            {
                Some(Traffic::Local)
            }
            (Home::Device { gpu, .. }, Home::Pinned { node, .. }) if gpu == by => {
                Some(Traffic::Download { node })
            }
            (Home::Pinned { node, .. }, Home::Device { gpu, .. }) if gpu == by => {
                Some(Traffic::Upload { node })
            }
            (Home::Pinned { .. }, Home::Pinned { .. }) if self.lenient => Some(Traffic::Local),
            _ => {
                return self.misuse(
                    INVALID_VALUE,
                    "a copy was queued on a GPU that holds neither of its ends",
                );
            }
        })
    }

    /// The resources that the traffic uses, and the copy engines that it holds.
    fn resources(&self, by: usize, traffic: Traffic) -> (Path, Vec<(usize, Engine)>) {
        let wired = |gpu: usize| self.visible[gpu];
        match traffic {
            Traffic::Local => (self.fabric.within(wired(by)), vec![(by, Engine::Local)]),
            Traffic::Upload { node } => {
                (self.fabric.upload(node, wired(by)), vec![(by, Engine::PcieIn)])
            }
            Traffic::Download { node } => {
                (self.fabric.download(wired(by), node), vec![(by, Engine::PcieOut)])
            }
            Traffic::ThroughHost { from, to } => (
                self.fabric.driver_copy(wired(from), wired(to)),
                vec![(from, Engine::PcieOut), (to, Engine::PcieIn)],
            ),
            Traffic::Peer { from, to } => {
                let engine =
                    match (self.wiring.nvlinks_between(wired(from), wired(to)) > 0, by == from) {
                        (true, true) => Engine::NvLinkTo(to),
                        (true, false) => Engine::NvLinkFrom(from),
                        (false, true) => Engine::PcieOut,
                        (false, false) => Engine::PcieIn,
                    };
                (self.fabric.peer(wired(from), wired(to)), vec![(by, engine)])
            }
        }
    }

    /// How a copy goes, with the faults that strike it. `homes` are its source's and destination's.
    fn route(
        &mut self,
        by: usize,
        traffic: Traffic,
        homes: [Home; 2],
        bytes: u64,
        method: Method,
    ) -> CopyRoute {
        let (mut path, mut engines) = self.resources(by, traffic);
        let (from, to) = traffic.ends(by);
        if matches!(engines[..], [(_, Engine::NvLinkTo(_) | Engine::NvLinkFrom(_))]) {
            self.totals.nvlink_bytes += bytes;
        }
        if let Some(from) = from.filter(|_| from != to) {
            self.totals.sent_bytes[from] += bytes;
        }
        let mut targets = traffic.targets();
        let mut startup = match traffic {
            Traffic::ThroughHost { .. } => costs::BOUNCE_STARTUP * self.scales.driver_copy_startup,
            _ => costs::COPY_STARTUP * self.scales.copy_startup,
        };
        match method {
            Method::Kernel => {
                targets.push(Target::Kernel);
                startup *= costs::LAUNCH_FACTOR;
                path = path.at(traffic.kernel_share());
                engines.clear();
            }
            Method::Batch => targets.push(Target::Batch),
            Method::Copy | Method::PeerCopy => {}
        }
        let memory = homes.map(|home| self.memory_kind(home));
        let struck = self.faults.strike(&Victim { targets: &targets, from, to, bytes, memory });
        CopyRoute { path, engines, startup, struck }
    }

    /// The most that a download to these segments can do, on a host with a write cache.
    fn download_limit(&mut self, node: u32, segments: &[Segment]) -> f64 {
        let Some(described) = self.wiring.host.write_cache else { return f64::INFINITY };
        let cache = self.write_caches.entry(node).or_default();
        let mut all_hit = true;
        for segment in segments {
            all_hit &= cache.write(segment.dst..segment.dst + segment.len, described.bytes);
        }
        if all_hit { f64::INFINITY } else { described.uncached_gbs * GB }
    }

    fn unmapped(&mut self, method: Method) -> Status {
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
        let by = self.copier(self.streams[stream].gpu, [src, dst], method);
        let Some(traffic) = self.traffic(by, src, dst, method)? else {
            return self.unmapped(method);
        };
        let mut route = self.route(by, traffic, [src, dst], bytes, method);
        route.path = route.path.limited_to(limit);
        if let Traffic::Download { node } = traffic {
            route.path = route.path.limited_to(self.download_limit(node, &segments));
        }
        if method == Method::Batch {
            route.startup += segments.len() as f64 * costs::BATCH_STARTUP_EACH;
        }
        // A batch's copies run in any order, which the checker sees as one not following another.
        let access =
            self.next_access(stream, if method == Method::Kernel { "a kernel" } else { "a copy" });
        for segment in &segments {
            self.touch(segment.src, segment.len, false, Some(access));
            self.touch(segment.dst, segment.len, true, Some(access));
        }
        self.send(stream, route, segments, Vec::new());
        if matches!(traffic, Traffic::ThroughHost { .. }) {
            // The first half is under way while the call goes on to queue the second.
            self.now += (costs::BOUNCE_CALL - costs::COPY_CALL) * self.scales.call_time;
        }
        Ok(())
    }

    /// Queues bytes that have been checked, as the faults that struck them dictate.
    pub(super) fn send(
        &mut self,
        stream: usize,
        route: CopyRoute,
        mut segments: Vec<Segment>,
        ranks: Vec<usize>,
    ) {
        let CopyRoute { mut path, engines, startup, struck } = route;
        let (mut stuck, mut delay) = (None, 0.0);
        for action in &struck {
            match *action {
                Action::Delay(time) => delay += time.as_secs_f64(),
                Action::Rate(gbs) => path = path.limited_to((gbs * GB).max(1.0)),
                Action::DuplexRate(gbs) => path = path.limited_in_duplex_to((gbs * GB).max(1.0)),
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
                path: path.clone(),
                bytes: 0.0,
                startup: delay,
                engines: Vec::new(),
                stuck: None,
                effect: Effect::Nothing,
            };
            self.push(stream, Work::Transit(pause));
        }
        let effect = Effect::Copy { segments, struck, ranks };
        self.push(stream, Work::Transit(Transit { path, bytes, startup, engines, stuck, effect }));
    }
}
