//! Queues one copy. This is the one place where a plan's dependencies become records and waits.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::gates::{Entry, Gates};
use super::lane::{Crew, Hand, Lane};
use super::{Engine, Progress};
use crate::driver::Binding;
use crate::error::{Error, Result};
use crate::memory::{CallerStream, Layout, Region, Ring};
use crate::plan::Strand;
use crate::plan::path::{Method, Path, Site, Stop};
use crate::plan::steps::{self, Step, Timetable};
use crate::runtime::{Fence, Queue};

const OPERATION: &str = "a copy";

/// Fills or empties a slot, given where its bytes lie in the whole copy.
pub(crate) type HostSide<'a> = dyn Fn(usize, &Region) -> Result<()> + 'a;

pub(crate) type Observer<'a> = dyn Fn(Moment) -> Result<()> + 'a;

/// Just before or just after a step is queued, for those who time steps.
pub(crate) struct Moment<'a> {
    pub path: &'a Path,
    pub strand: usize,
    pub step: Step,
    pub bytes: usize,
    /// The CPU's steps have none.
    pub queue: Option<&'a Queue>,
    pub is_start: bool,
}

/// One copy, validated.
#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    pub src: &'a Region<'a>,
    pub dsts: &'a [Region<'a>],
    pub layout: Layout<'a>,
    pub streams: &'a [CallerStream],
    /// Whether the caller's streams are made to wait for it now, and not at a later join.
    pub holds_streams: bool,
    pub timeout: Duration,
    pub host: Option<&'a HostSide<'a>>,
    /// Makes the call block until the copy is over.
    pub progress: Option<&'a Progress>,
    pub observer: Option<&'a Observer<'a>>,
}

impl<'a> Job<'a> {
    pub fn new(
        engine: &Engine,
        src: &'a Region<'a>,
        dsts: &'a [Region<'a>],
        layout: Layout<'a>,
    ) -> Self {
        let timeout = engine.runtime.timeout;
        Self {
            src,
            dsts,
            layout,
            streams: &[],
            holds_streams: true,
            timeout,
            host: None,
            progress: None,
            observer: None,
        }
    }

    /// One of the GPUs at its ends.
    pub fn gpu(&self) -> usize {
        let mut ends = self.dsts.iter().chain([self.src]);
        ends.find_map(|region| region.end.gpu()).expect("a copy has a GPU at one end")
    }

    /// Waits for the fence that ends it. With none, it is over already.
    pub(super) fn wait(&self, binding: &Binding, fence: Option<&Fence>) -> Result<()> {
        fence.map_or(Ok(()), |fence| fence.wait(binding, OPERATION, self.timeout))
    }

    fn gates(&self) -> Gates<'a> {
        Gates {
            writes_in_part: matches!(self.layout, Layout::Blocks { .. }),
            ..Gates::new(Some(self.src), self.dsts, self.streams)
        }
    }
}

/// One path's part in a flight.
pub(super) struct Track<'a> {
    pub lane: &'a Lane,
    pub rings: SmallVec<[Ring<'a>; 3]>,
    pub table: Timetable,
    crew: Crew,
    round: usize,
}

impl Track<'_> {
    pub fn queue(&mut self, hop: usize) -> &mut Queue {
        self.crew.hands[hop].queue.as_mut().expect("only the CPU's hops have no stream")
    }

    fn mark(&self, step: Step) -> Option<&Fence> {
        self.crew.hands[step.hop].marks[step.chunk % self.table.slots].as_ref()
    }

    /// The last steps of a chunk, other than the CPU's, which are over once they are reached.
    fn leaves(&self, chunk: usize) -> impl Iterator<Item = Step> {
        let path = &self.lane.path;
        (0..path.hops.len())
            .filter(|&hop| steps::is_leaf(path, hop) && path.hops[hop].method != Method::Cpu)
            .map(move |hop| Step { hop, chunk })
    }
}

pub(super) struct Flight<'a> {
    pub engine: &'a Engine,
    pub binding: &'a Binding<'a>,
    pub job: Job<'a>,
    pub tracks: SmallVec<[Track<'a>; 1]>,
    entry: Entry,
    /// The step after which the whole copy's fence is recorded.
    finisher: Option<(usize, Step)>,
    delivered: usize,
    /// Why it is being dropped with work queued that no fence covers.
    failure: Option<Error>,
    has_landed: bool,
}

impl Engine {
    /// With no fence, the copy is over already.
    pub(super) fn fly(
        &self,
        binding: &Binding,
        strands: &[Strand],
        lanes: &[Arc<Lane>],
        job: Job,
    ) -> Result<Option<Fence>> {
        let mut tracks = SmallVec::new();
        let shares = steps::shares(strands, job.layout.bytes(), job.layout.unit());
        for ((strand, lane), bytes) in
            strands.iter().zip(lanes).zip(shares).filter(|(_, bytes)| !bytes.is_empty())
        {
            let lend = |site: &Site| {
                self.rings.lend(
                    &self.runtime,
                    binding,
                    *site,
                    lane.path.hops[0].by,
                    Some(Arc::as_ptr(lane).addr()),
                )
            };
            let rings: SmallVec<[Ring; 3]> =
                lane.path.rings.iter().map(lend).collect::<Result<_>>()?;
            let table = Timetable::new(
                bytes,
                strand.chunk,
                rings.iter().map(|ring| ring.bytes.min(strand.ring_limit)).min(),
                job.layout.unit(),
            );
            tracks.push(Track {
                lane,
                rings,
                table,
                crew: lane.take_crew(self, binding)?,
                round: 0,
            });
        }
        let _no_frees = self.runtime.keep_frees_away();
        let mut entry = job.gates().enter(binding)?;
        entry
            .watches
            .extend(tracks.iter().filter_map(|track: &Track| track.lane.communicator.clone()));
        let finisher = tracks.iter().enumerate().find_map(|(index, track)| {
            Some((index, track.leaves(track.table.chunks() - 1).last()?))
        });
        let mut flight = Flight {
            engine: self,
            binding,
            job,
            tracks,
            entry,
            finisher,
            delivered: 0,
            failure: None,
            has_landed: false,
        };
        let fence = flight.run().inspect_err(|error| flight.failure = Some(error.clone()))?;
        flight.land(fence.as_ref());

        if let Some(fence) = fence.as_ref().filter(|_| job.holds_streams) {
            job.gates().hold_streams(binding, fence, job.timeout)?;
        }
        if let Some(progress) = job.progress {
            job.wait(binding, fence.as_ref())?;
            progress(job.layout.bytes() as u64, job.layout.bytes() as u64);
            binding.forget();
        }
        Ok(fence)
    }
}

impl Flight<'_> {
    fn run(&mut self) -> Result<Option<Fence>> {
        // The path that is furthest behind goes next, so that all of them stay fed.
        let behind = |track: &Track| {
            Some(track.round as f64 / track.table.rounds(&track.lane.path) as f64)
                .filter(|&done| done < 1.0)
        };
        while let Some((index, _)) = self
            .tracks
            .iter()
            .enumerate()
            .filter_map(|(index, track)| Some((index, behind(track)?)))
            .min_by(|a, b| a.1.total_cmp(&b.1))
        {
            let Track { lane, ref table, round, .. } = self.tracks[index];
            table.clone().round(&lane.path, round).try_for_each(|step| self.step(index, step))?;
            self.report_progress(index)?;
            self.tracks[index].round += 1;
        }
        let Some((index, last)) = self.finisher else { return Ok(None) };
        let queue = self.tracks[index].crew.hands[last.hop]
            .queue
            .as_ref()
            .expect("the finisher is not the CPU");
        for track in &self.tracks {
            let marks = track.leaves(track.table.chunks() - 1).filter_map(|leaf| track.mark(leaf));
            marks.into_iter().try_for_each(|mark| queue.follow(self.binding, mark))?;
        }
        queue.fence(self.binding, std::mem::take(&mut self.entry.watches)).map(Some)
    }

    fn step(&mut self, index: usize, step: Step) -> Result<()> {
        let (binding, timeout) = (self.binding, self.job.timeout);
        let track = &self.tracks[index];
        let (path, queue) = (&track.lane.path, track.crew.hands[step.hop].queue.as_ref());
        let hop = path.hops[step.hop];
        let wait = |fence: &Fence| {
            queue.map_or_else(
                || fence.wait(binding, OPERATION, timeout),
                |queue| queue.follow(binding, fence),
            )
        };
        if step.chunk == 0 {
            match (queue, hop.to) {
                (Some(_), Stop::Ring(ring)) => {
                    track.rings[ring].fences(true).iter().try_for_each(wait)?
                }
                (None, Stop::Ring(ring)) => track.rings[ring].settle(binding, true, timeout)?,
                _ => {}
            }
            let destination =
                if let Stop::Destination(index) = hop.to { Some(index) } else { None };
            self.entry
                .before(hop.from == Stop::Source, destination)
                .filter(|_| queue.is_some())
                .try_for_each(wait)?;
        }
        track
            .table
            .waits(path, step)
            .filter_map(|earlier| track.mark(earlier))
            .try_for_each(wait)?;

        self.observe(index, step, true)?;
        self.issue(index, step)?;
        self.observe(index, step, false)?;

        let track = &mut self.tracks[index];
        let is_joined =
            step.chunk + 1 == track.table.chunks() && self.finisher != Some((index, step));
        let is_wanted = track.table.is_awaited(&track.lane.path, step)
            || is_joined
            || self.job.progress.is_some();
        let Hand { queue, marks } = &mut track.crew.hands[step.hop];
        let mark = &mut marks[step.chunk % track.table.slots];
        // Dropped first, so that its event is the one that is recorded again.
        *mark = None;
        *mark = queue
            .as_ref()
            .filter(|_| is_wanted)
            .map(|queue| queue.fence(binding, self.entry.watches.clone()))
            .transpose()?;
        Ok(())
    }

    fn observe(&self, strand: usize, step: Step, is_start: bool) -> Result<()> {
        let Some(observer) = self.job.observer else { return Ok(()) };
        let track = &self.tracks[strand];
        let (bytes, queue) =
            (track.table.bytes_of(step.chunk).len(), track.crew.hands[step.hop].queue.as_ref());
        observer(Moment { path: &track.lane.path, strand, step, bytes, queue, is_start })
    }

    /// Waits for the oldest chunk that is under way. The last report is made once all is over.
    fn report_progress(&mut self, index: usize) -> Result<()> {
        let track = &self.tracks[index];
        let oldest = (track.round + 1)
            .checked_sub(track.table.slots)
            .filter(|&chunk| chunk + 1 < track.table.chunks());
        let Some((progress, chunk)) = self.job.progress.zip(oldest) else { return Ok(()) };
        track
            .leaves(chunk)
            .filter_map(|leaf| track.mark(leaf))
            .try_for_each(|mark| mark.wait(self.binding, OPERATION, self.job.timeout))?;
        self.delivered += track.table.bytes_of(chunk).len();
        progress(self.delivered as u64, self.job.layout.bytes() as u64);
        self.binding.forget();
        Ok(())
    }

    fn land(mut self, fence: Option<&Fence>) {
        self.has_landed = true;
        if let Some(fence) = fence {
            self.job.gates().leave(self.binding, fence);
            self.tracks
                .iter()
                .flat_map(|track| &track.rings)
                .for_each(|ring| ring.note(self.binding, ring.range(), true, fence));
        }
        for Track { lane, mut crew, .. } in self.tracks.drain(..) {
            crew.hands.iter_mut().flat_map(|hand| &mut hand.marks).for_each(|mark| *mark = None);
            crew.last = fence.cloned();
            lane.return_crew(crew);
        }
    }
}

/// A flight that fails halfway, or that a caller's reader panics out of, has work on its streams
/// that no fence covers. Those streams are not used again, and nothing that they may touch is
/// freed or reused before they finish.
impl Drop for Flight<'_> {
    fn drop(&mut self) {
        if self.has_landed {
            return;
        }
        let cause = self.failure.take().unwrap_or_else(|| {
            Error::invalid("a callback panicked during an earlier copy of this memory")
        });
        let (binding, gates) = (self.binding, self.job.gates());
        binding.forget();
        for track in &self.tracks {
            let own = track
                .crew
                .hands
                .iter()
                .filter_map(|hand| hand.queue.as_ref())
                .map(|queue| (&queue.context, queue.stream()));
            let ranks = track
                .lane
                .communicator
                .iter()
                .flat_map(|communicator| communicator.gpus())
                .filter_map(|gpu| self.engine.runtime.context(gpu).ok());
            for (context, stream) in own.chain(
                ranks.filter_map(|context| Some((context, context.nccl_stream(binding).ok()?))),
            ) {
                let Some(fence) = gates.abandon(binding, context, stream, &cause, self.job.timeout)
                else {
                    continue;
                };
                if matches!(cause, Error::Timeout { .. }) {
                    fence.give_up(OPERATION, self.job.timeout);
                }
                track.rings.iter().for_each(|ring| ring.note_unordered(ring.range(), true, &fence));
            }
        }
    }
}
