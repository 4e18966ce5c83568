//! Orders one operation after the earlier users of its buffers, and the later ones after it.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use crate::driver::{Binding, StreamHandle};
use crate::error::{Error, Result};
use crate::memory::{CallerStream, Region};
use crate::runtime::{Context, Fence, Queue, Watches};

/// The ends of one operation, and the caller's streams that it is to be ordered with.
#[derive(Clone, Copy)]
pub(crate) struct Gates<'a> {
    pub src: Option<&'a Region<'a>>,
    pub dsts: &'a [Region<'a>],
    pub streams: &'a [CallerStream],
    /// Parts of each destination keep their old bytes, and with them any earlier failure.
    pub writes_in_part: bool,
}

/// What must pass before an operation touches its ends.
#[derive(Default)]
pub(crate) struct Entry {
    fences: SmallVec<[(Guards, Fence); 4]>,
    pub watches: Watches,
}

#[derive(Clone, Copy, PartialEq)]
enum Guards {
    Source,
    Destination(usize),
    Everything,
}

impl Entry {
    /// For work that reads the source, or writes that destination.
    pub fn before(
        &self,
        reads_source: bool,
        destination: Option<usize>,
    ) -> impl Iterator<Item = &Fence> {
        let applies = move |guards| match guards {
            Guards::Source => reads_source,
            Guards::Destination(index) => destination == Some(index),
            Guards::Everything => reads_source || destination.is_some(),
        };
        self.fences.iter().filter(move |(guards, _)| applies(*guards)).map(|(_, fence)| fence)
    }
}

impl<'a> Gates<'a> {
    pub fn new(
        src: Option<&'a Region<'a>>,
        dsts: &'a [Region<'a>],
        streams: &'a [CallerStream],
    ) -> Self {
        Self { src, dsts, streams, writes_in_part: false }
    }

    fn ends(&self) -> impl Iterator<Item = (Guards, &'a Region<'a>)> {
        let dsts =
            self.dsts.iter().enumerate().map(|(index, dst)| (Guards::Destination(index), dst));
        self.src.map(|src| (Guards::Source, src)).into_iter().chain(dsts)
    }

    /// Each of the caller's streams once, whether it is named or is a buffer's own.
    fn callers_streams(&self) -> SmallVec<[(Guards, &'a Arc<Context>, StreamHandle); 2]> {
        let mut streams: SmallVec<[(Guards, &Arc<Context>, StreamHandle); 2]> = SmallVec::new();
        let homes = self.ends().filter_map(|(guards, region)| {
            region.home.map(|(context, stream)| (guards, context, stream))
        });
        for (guards, context, stream) in homes.chain(
            self.streams.iter().map(|named| (Guards::Everything, &named.context, named.handle)),
        ) {
            match streams.iter_mut().find(|known| (known.1.gpu, known.2) == (context.gpu, stream)) {
                Some(known) => known.0 = Guards::Everything,
                None => streams.push((guards, context, stream)),
            }
        }
        streams
    }

    /// Queues nothing but events, so an error here leaves no trace.
    pub fn enter(&self, binding: &Binding) -> Result<Entry> {
        let mut entry = Entry::default();
        for (guards, region) in self.ends() {
            let write = guards != Guards::Source;
            region.allocation.iter().for_each(|allocation| {
                allocation.conflicts(&region.range(), write, |fence, wrote| {
                    if wrote && (!write || self.writes_in_part) {
                        fence.hand_down(&mut entry.watches);
                    }
                    entry.fences.push((guards, fence.clone()));
                });
            });
        }
        entry.fences.iter().try_for_each(|(_, fence)| fence.event().map(drop))?;
        self.streams
            .iter()
            .try_for_each(|named| named.context.check_not_capturing(binding, named.handle))?;
        for (guards, context, stream) in self.callers_streams() {
            entry
                .fences
                .push((guards, Fence::record(binding, context, stream, false, Watches::new())?));
        }
        Ok(entry)
    }

    /// Notes that `fence` ends the operation, for our own later copies and for frees.
    pub fn leave(&self, binding: &Binding, fence: &Fence) {
        for (guards, region) in self.ends() {
            region.allocation.iter().for_each(|allocation| {
                allocation.note(binding, region.range(), guards != Guards::Source, fence)
            });
        }
    }

    /// Makes the caller's streams wait for `fence`. Where one cannot be made to, the host waits,
    /// since the caller may be about to free the memory on it.
    pub fn hold_streams(&self, binding: &Binding, fence: &Fence, timeout: Duration) -> Result<()> {
        let held = self
            .callers_streams()
            .into_iter()
            .try_for_each(|(_, context, stream)| fence.order_before(binding, context, stream));
        held.inspect_err(|_| _ = fence.wait(binding, "a copy", timeout))
    }

    /// After a failure halfway, keeps everything from being freed or reused while `stream` may
    /// still touch it. Returns what stands for that stream, if anything must.
    pub fn abandon(
        &self,
        binding: &Binding,
        context: &Arc<Context>,
        stream: StreamHandle,
        cause: &Error,
        timeout: Duration,
    ) -> Option<Fence> {
        let fence = Fence::salvage(binding, context, stream, cause, timeout)?;
        for (guards, region) in self.ends() {
            region.allocation.iter().for_each(|allocation| {
                allocation.note_unordered(region.range(), guards != Guards::Source, &fence)
            });
        }
        _ = self.hold_streams(binding, &fence, timeout);
        Some(fence)
    }

    /// Runs an operation that lives on one stream of ours, between the two halves above.
    pub fn around(
        &self,
        binding: &Binding,
        queue: &mut Queue,
        timeout: Duration,
        work: impl FnOnce(&mut Queue, &mut Watches) -> Result<()>,
    ) -> Result<Fence> {
        let mut entry = self.enter(binding)?;
        let queued = (|| {
            entry.fences.iter().try_for_each(|(_, fence)| queue.follow(binding, fence))?;
            work(queue, &mut entry.watches)?;
            queue.fence(binding, std::mem::take(&mut entry.watches))
        })();
        match &queued {
            Ok(fence) => self.leave(binding, fence),
            Err(error) => _ = self.abandon(binding, &queue.context, queue.stream(), error, timeout),
        }
        queued
    }
}
