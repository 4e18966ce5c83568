//! Copies and fills: checks them, and queues or captures them.

use parking_lot::MutexGuard;

use super::capture::CAPTURE_UNSUPPORTED;
use super::codes::{ILLEGAL_ADDRESS, INVALID_VALUE, Status};
use super::effects::Effect;
use super::entry::Driver;
use super::handles::Kind;
use super::recordings::Command;
use super::recordings::{Method, Step};
use super::state::State;
use super::traffic::access_efficiency;
use super::traffic::{CopyRoute, Traffic};
use super::waiting::{drain, finish};
use crate::Call;
use crate::fault::Action;
use crate::fault::set::Operation;
use crate::model::costs;
use crate::model::memory::{Allocator, Home, Segment, is_device_address};
use crate::model::pages::PAGE;
use crate::model::scheduler::{Scheduler, Stuck, Transit, Work};
use crate::model::sharing::Path;

/// The most that a 2D copy's pitch may be.
const MAX_PITCH: u64 = i32::MAX as u64;
/// What `cuMemAllocPitch` rounds a pitch up to.
const PITCH_ALIGNMENT: u64 = 512;

/// A 2D copy: `rows` of `width` bytes.
#[derive(Clone, Copy, Debug)]
pub struct Rectangle {
    pub dst: u64,
    pub dst_pitch: u64,
    pub src: u64,
    pub src_pitch: u64,
    pub width: u64,
    pub rows: u64,
}

/// One copy. Pageable ends count as pinned while it runs, which makes the call block.
fn copy_anywhere(state: &mut MutexGuard<State>, stream: usize, segment: Segment) -> Status {
    let Segment { dst, src, len } = segment;
    let pageable: Vec<u64> = [dst, src]
        .into_iter()
        .filter(|&end| len > 0 && state.is_pageable(end))
        .collect();
    if pageable.is_empty() {
        // In a graph, a plain copy between GPUs goes through the host if it must.
        let is_peer_copy =
            state.branch_of(stream).is_some() && state.is_plain(dst) && state.is_plain(src);
        let method = if is_peer_copy {
            Method::PeerCopy
        } else {
            Method::Copy
        };
        return state.submit(
            stream,
            Command::Copy {
                segments: vec![segment],
                method,
            },
        );
    }
    state.check_not_captured(stream, "a copy with pageable memory")?;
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

/// What a batch's copies take beyond their time on the link.
fn batch_seconds(traffic: Traffic, segments: &[Segment]) -> f64 {
    let each = |segment: &Segment| match traffic {
        Traffic::Upload { .. } if segment.len < costs::BATCH_SHORT_UPLOAD => {
            costs::BATCH_STARTUP_EACH.max(segment.len as f64 * costs::BATCH_SHORT_UPLOAD_BYTE)
        }
        _ => costs::BATCH_STARTUP_EACH,
    };
    segments.iter().map(each).sum()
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
            Operation {
                bytes: len,
                ..Operation::default()
            },
        )?;
        let stream = state.stream_for_work(stream)?;
        copy_anywhere(&mut state, stream, Segment { dst, src, len })
    }

    pub fn copy_peer(&self, dst: (u64, u64), src: (u64, u64), len: u64, stream: u64) -> Status {
        let operation = Operation {
            from: Kind::Context.index(src.1),
            to: Kind::Context.index(dst.1),
            bytes: len,
            ..Operation::default()
        };
        let mut state = self.cuda_for(Call::MemcpyPeer, costs::COPY_CALL, operation)?;
        // This one call does not need its stream's context to be current.
        let stream = state.stream(stream)?;
        state.check_not_captured(stream, "a peer copy")?;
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
            vec![Segment {
                dst: dst.0,
                src: src.0,
                len,
            }],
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
            return state.misuse(
                INVALID_VALUE,
                "a batch was empty, or was queued on the legacy stream",
            );
        }
        let stream = state.stream_for_work(stream)?;
        // The real call leaves the capture valid, and so the graph without these copies.
        if state.branch_of(stream).is_some() {
            return state.misuse(
                CAPTURE_UNSUPPORTED,
                "a batch was queued on a stream that is being captured",
            );
        }
        let mut segments: Vec<_> = copies
            .map(|(dst, src, len)| Segment { dst, src, len })
            .collect();
        state.resolve_all(stream, &mut segments)?;
        if state.lenient && !state.is_between_two_places(&segments) {
            for segment in segments {
                copy_anywhere(&mut state, stream, segment)?;
            }
            return Ok(());
        }
        state.transfer(stream, segments, Method::Batch, f64::INFINITY)
    }

    /// Only the lenient model takes pageable memory, or any pitch within one GPU.
    ///
    /// # Safety
    /// An end that is neither device memory nor pinned is valid for all of its rows.
    pub unsafe fn copy_2d(&self, rectangle: Rectangle, stream: u64) -> Status {
        let Rectangle {
            dst,
            dst_pitch,
            src,
            src_pitch,
            width,
            rows,
        } = rectangle;
        let mut state = self.cuda_for(
            Call::Memcpy2D,
            costs::COPY_CALL,
            super::memory::sized(width.saturating_mul(rows)),
        )?;
        let stream = state.stream_for_work(stream)?;
        if width == 0 || rows == 0 {
            return Ok(());
        } else if width > dst_pitch.min(src_pitch) || dst_pitch.max(src_pitch) > MAX_PITCH {
            return state.misuse(
                INVALID_VALUE,
                "a 2D copy's pitch was less than its width, or more than MAX_PITCH",
            );
        }
        let (dst, src) = (state.resolve(stream, dst)?, state.resolve(stream, src)?);
        let row = |row| Segment {
            dst: dst + row * dst_pitch,
            src: src + row * src_pitch,
            len: width,
        };
        if state.lenient && (state.is_pageable(dst) || state.is_pageable(src)) {
            for index in 0..rows {
                copy_anywhere(&mut state, stream, row(index))?;
            }
            return Ok(());
        }
        let extent = |pitch: u64| pitch.saturating_mul(rows - 1).saturating_add(width);
        let homes = (
            state.home_of(src, extent(src_pitch))?,
            state.home_of(dst, extent(dst_pitch))?,
        );
        if let (Home::Device { gpu: from, .. }, Home::Device { gpu: to, .. }) = homes
            && from == to
            && !state.lenient
            && !(src_pitch | dst_pitch).is_multiple_of(PITCH_ALIGNMENT)
        {
            return state.misuse(
                INVALID_VALUE,
                "a 2D copy within a GPU had a pitch that cuMemAllocPitch would not give",
            );
        }
        state.submit(
            stream,
            Command::Copy {
                segments: (0..rows).map(row).collect(),
                method: Method::Rows,
            },
        )
    }

    /// Repeats `word`. The range is aligned to the shortest pattern that makes it up.
    pub fn fill(&self, address: u64, len: u64, word: [u8; 4], stream: u64) -> Status {
        let mut state = self.cuda(Call::Memset, costs::COPY_CALL)?;
        let stream = state.stream_for_work(stream)?;
        state.submit(stream, Command::Fill { address, len, word })
    }
}

impl State {
    /// Runs a command, or adds it to the graph if the stream is being captured.
    pub(super) fn submit(&mut self, stream: usize, command: Command) -> Status {
        if self.branch_of(stream).is_some() {
            self.capture_step(stream, Step::Run(command)).map(drop)
        } else {
            self.run(stream, command)
        }
    }

    pub(super) fn run(&mut self, stream: usize, command: Command) -> Status {
        match command {
            Command::Copy { segments, method } => {
                self.transfer(stream, segments, method, f64::INFINITY)
            }
            Command::Fill { address, len, word } => self.fill(stream, address, len, word),
            Command::Convert(convert) => self.convert(stream, convert),
            Command::EmptyKernel => self.launch_empty_kernel(stream),
            Command::Reduce(reduce) => self.reduce(stream, reduce),
            Command::Checksums(kernel) => self.run_checksum_kernel(stream, kernel),
            Command::Rank(program, blocks) => self.run_rank_kernel(stream, program, blocks),
        }
    }

    fn fill(&mut self, stream: usize, address: u64, len: u64, word: [u8; 4]) -> Status {
        let gpu = self.streams[stream].gpu;
        let period = [1, 2]
            .into_iter()
            .find(|&period| word[period..] == word[..4 - period]);
        if len == 0 {
            return Ok(());
        } else if !(address | len).is_multiple_of(period.unwrap_or(4) as u64) {
            return self.misuse(INVALID_VALUE, "a 16-bit or 32-bit fill was not aligned");
        }
        let home = self.home_of(address, len)?;
        let is_local = matches!(home, Home::Device { gpu: owner, .. } if owner == gpu);
        if !is_local && !self.lenient {
            return self.misuse(
                INVALID_VALUE,
                "a fill was queued on another GPU than its memory's",
            );
        } else if !self.maps(gpu, home) {
            return self.unmapped(Method::Copy);
        }
        self.make_room(stream)?;
        let access = self.next_access(stream, "a fill");
        self.touch(address, len, true, Some(access));
        // A short fill may be of a kernel's counters, which count also while no bytes move.
        let effect = if self.moves_bytes() || len <= PAGE as u64 {
            Effect::Fill { address, len, word }
        } else {
            Effect::Nothing
        };
        let route = self.route_within(gpu, len, costs::COPY_STARTUP);
        // A fill only writes, so it is half of a copy's traffic.
        self.queue_transit(stream, route, len as f64 / 2.0, |_| effect);
        Ok(())
    }

    /// Blocks while the stream's queue is full, and then starts its next operation.
    pub(super) fn make_room(&mut self, stream: usize) -> Status {
        let has_room = |scheduler: &Scheduler<Effect>| {
            scheduler.pending_operations(stream) < costs::QUEUE_DEPTH
        };
        // A peer cannot be waited for here, with the machine locked, so the queue grows instead.
        if !has_room(&self.scheduler)
            && !self.streams[stream].is_a_graphs()
            && !self.block_until(&[stream], has_room)
            && !self.hardware.awaits_a_peer()
        {
            self.give_up("queuing on a full stream")?;
        }
        self.begin_work(stream);
        Ok(())
    }

    /// A kernel that touches no memory. It takes a launch's time, and holds no copy engine.
    fn launch_empty_kernel(&mut self, stream: usize) -> Status {
        self.make_room(stream)?;
        let startup = costs::COPY_STARTUP * costs::LAUNCH_FACTOR;
        let route = self.route_within(self.streams[stream].gpu, 0, startup);
        self.queue_transit(stream, route, 0.0, |_| Effect::Nothing);
        Ok(())
    }

    fn is_pageable(&mut self, address: u64) -> bool {
        !is_device_address(address) && self.hardware.memory.find(address).is_none()
    }

    fn is_plain(&mut self, address: u64) -> bool {
        let home = self
            .hardware
            .memory
            .find(address)
            .map(|(allocation, _)| allocation.home);
        matches!(
            home,
            Some(Home::Device {
                allocator: Allocator::Plain,
                ..
            })
        )
    }

    fn is_between_two_places(&mut self, segments: &[Segment]) -> bool {
        let mut place = |address| Some(self.hardware.memory.find(address)?.0.home);
        let places: Vec<_> = segments
            .iter()
            .map(|segment| [place(segment.src), place(segment.dst)])
            .collect();
        places
            .iter()
            .all(|pair| *pair == places[0] && !pair.contains(&None))
    }

    pub(super) fn unmapped(&mut self, method: Method) -> Status {
        if method == Method::Kernel {
            self.hardware.poison = Some(ILLEGAL_ADDRESS);
        }
        self.misuse(
            INVALID_VALUE,
            "a GPU was asked to copy memory of which it has no mapping",
        )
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
                return self.misuse(
                    INVALID_VALUE,
                    "the simulator takes a batch between two places only",
                );
            }
        }
        let Some((src, dst)) = homes else {
            return Ok(());
        };
        self.make_room(stream)?;
        let bytes = segments.iter().map(|segment| segment.len).sum();
        let by = self.copier(self.streams[stream].gpu, [src, dst], method);
        let Some(traffic) = self.traffic(by, src, dst, method)? else {
            return self.unmapped(method);
        };
        let mut route = self.route(
            by,
            traffic,
            [src, dst],
            bytes,
            method,
            self.streams[stream].is_a_graphs(),
        );
        route.path = route.path.limited_to(limit);
        if let Traffic::Download { node } = traffic {
            route.path = route.path.limited_to(self.download_limit(node, &segments));
        }
        match method {
            Method::Batch => {
                route.startup += batch_seconds(traffic, &segments) * self.scales.batch_entry
            }
            Method::Rows => route.startup += segments.len() as f64 * costs::ROW * self.scales.row,
            Method::Kernel => {
                route.path = route.path.at(access_efficiency(&segments));
                route.strikes.extend(self.waits_for_sms([by; 2], bytes));
            }
            Method::Copy | Method::PeerCopy => {}
        }
        // A batch's copies run in any order, which the checker sees as one not following another.
        let access = self.next_access(
            stream,
            if method == Method::Kernel {
                "a kernel"
            } else {
                "a copy"
            },
        );
        self.touch_all(
            segments.iter().map(|segment| (segment.src, segment.len)),
            false,
            access,
        );
        self.touch_all(
            segments.iter().map(|segment| (segment.dst, segment.len)),
            true,
            access,
        );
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
        let bytes = segments.iter().map(|segment| segment.len as f64).sum();
        if !self.moves_bytes() {
            segments.clear();
        }
        self.queue_transit(stream, route, bytes, |injected| Effect::Copy {
            segments,
            injected,
            ranks,
        });
    }

    /// `effect` is given the faults that struck the work.
    pub(super) fn queue_transit(
        &mut self,
        stream: usize,
        route: CopyRoute,
        bytes: f64,
        effect: impl FnOnce(Vec<Action>) -> Effect,
    ) {
        let CopyRoute {
            mut path,
            engines,
            startup,
            strikes,
        } = route;
        let (at_once, dormant): (Vec<_>, Vec<_>) =
            strikes.into_iter().partition(|strike| strike.flows == 0);
        let injected: Vec<Action> = at_once.iter().map(|strike| strike.action).collect();
        self.hardware.faults_fired += injected.len() as u64;
        let (mut stuck, mut delay) = (None, 0.0);
        for &action in &injected {
            path = path.slowed_by(action);
            stuck = Stuck::after(action, stuck);
            if let Action::Delay(time) = action {
                delay += time.as_secs_f64();
            }
        }
        if delay > 0.0 {
            // An operation of its own, so that it holds no copy engine and is no load meanwhile.
            let pause = Transit::new(Path::new(), 0.0, delay, Effect::Nothing);
            self.push(stream, Work::Transit(pause));
        }
        let transit = Transit {
            engines,
            stuck,
            dormant,
            ..Transit::new(path, bytes, startup, effect(injected))
        };
        self.push(stream, Work::Transit(transit));
    }
}
