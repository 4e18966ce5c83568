//! The ends of one operation: which bytes of which allocations it touches, and the caller's streams.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::job::Job;
use crate::device::Device;
use crate::driver::StreamHandle;
use crate::layout::{Footprint, Layout};
use crate::lifetime::{Access, Allocation};
use crate::memory::{CallerStream, Region};
use crate::plan::path::Buffer;
use crate::plan::request::Side;

/// So many moves of one operation to one allocation, or from it, are tracked one by one.
const MOST_USES: usize = 64;

/// What an operation does to an allocation.
#[derive(Clone)]
pub(super) struct BufferUse<'a> {
    pub buffer: Buffer,
    pub allocation: &'a Arc<Allocation>,
    pub footprint: Footprint,
    pub access: Access,
    /// False if the footprint takes in bytes that are not touched.
    pub is_exact: bool,
}

/// The ends of one operation, and the caller's streams that it is to be ordered with.
#[derive(Clone, Copy)]
pub(crate) struct Buffers<'a> {
    ends: Regions<'a>,
    pub(super) streams: &'a [CallerStream],
}

#[derive(Clone, Copy)]
enum Regions<'a> {
    /// All of each is touched.
    Whole {
        src: Option<&'a Region<'a>>,
        dsts: &'a [Region<'a>],
    },
    /// Of a job's window, only those bytes are.
    Jobs(&'a [Job<'a>]),
}

pub(super) type CallersStreams<'a> = SmallVec<[(Option<Buffer>, &'a Arc<Device>, StreamHandle); 2]>;

impl Job<'_> {
    #[inline]
    pub fn buffers(&self) -> Buffers<'_> {
        Buffers::of_jobs(std::slice::from_ref(self))
    }
}

impl<'a> Buffers<'a> {
    pub fn new(
        src: Option<&'a Region<'a>>,
        dsts: &'a [Region<'a>],
        streams: &'a [CallerStream],
    ) -> Self {
        Self {
            ends: Regions::Whole { src, dsts },
            streams,
        }
    }

    /// At least one, and all with the same streams.
    #[inline]
    pub fn of_jobs(jobs: &'a [Job<'a>]) -> Self {
        Self {
            ends: Regions::Jobs(jobs),
            streams: jobs[0].streams,
        }
    }

    /// Visits each end, with the layout and the gathered bytes that say which of it is touched.
    #[inline]
    fn for_each_region(&self, mut visit: impl FnMut(Buffer, &'a Region<'a>, Layout, Range<usize>)) {
        let mut contiguous = |buffer, region: &'a Region<'a>, bytes| {
            visit(buffer, region, Layout::Contiguous(region.bytes), bytes)
        };
        let jobs = match self.ends {
            Regions::Jobs(jobs) => jobs,
            Regions::Whole { src, dsts } => {
                let outputs = (0..).map(Buffer::Output).zip(dsts);
                let ends = src
                    .map(|src| (Buffer::SOURCE, src))
                    .into_iter()
                    .chain(outputs);
                return ends.for_each(|(buffer, end)| contiguous(buffer, end, 0..end.bytes));
            }
        };
        for job in jobs {
            if let Some(operands) = job.collective {
                operands.for_each_range(job.window.map(|_| job.bytes()), &mut contiguous);
            }
        }
        for job in jobs.iter().filter(|job| job.collective.is_none()) {
            for (mv, bytes) in job.moves.within(job.bytes()) {
                visit(Buffer::SOURCE, mv.src, mv.layout, bytes.clone());
                for (index, dst) in mv.dsts.iter().enumerate() {
                    visit(Buffer::Output(index), dst, mv.layout, bytes.clone());
                }
            }
        }
    }

    /// Visits each end whose uses we track, with what the operation does to it.
    #[inline]
    pub(super) fn for_each_use(&self, visit: impl FnMut(BufferUse<'a>)) {
        self.for_each_use_of(|_| true, visit);
    }

    /// The same for only some allocations. The others cost next to nothing.
    #[inline]
    pub(super) fn for_each_use_of(
        &self,
        is_wanted: impl Fn(&Allocation) -> bool,
        mut visit: impl FnMut(BufferUse<'a>),
    ) {
        self.for_each_region(|buffer, region, layout, bytes| {
            let Some(allocation) = region.allocation.filter(|allocation| is_wanted(allocation))
            else {
                return;
            };
            let (side, access) = match buffer {
                Buffer::Input(_) => (Side::Source, Access::Read),
                _ => (Side::Destination, Access::Write),
            };
            visit(BufferUse {
                buffer,
                allocation,
                footprint: Footprint::new(layout, bytes, side, region.address),
                access,
                is_exact: true,
            });
        });
    }

    /// The same for only the ends that are read, which in place are destinations too.
    #[inline]
    pub(super) fn for_each_read_of(
        &self,
        is_wanted: impl Fn(&Allocation) -> bool,
        mut visit: impl FnMut(BufferUse<'a>),
    ) {
        self.for_each_use_of(&is_wanted, |used| {
            if used.access == Access::Read {
                visit(used);
            }
        });
        for in_place in self.in_place() {
            in_place.for_each_use_of(&is_wanted, &mut visit);
        }
    }

    /// As [`Buffers::for_each_use`], but very many uses of one allocation become one that spans them all. Otherwise
    /// tracking them would take quadratic time.
    #[inline]
    pub(super) fn for_each_tracked(&self, mut visit: impl FnMut(BufferUse<'a>)) {
        let moves = match self.ends {
            Regions::Whole { .. } => 1,
            Regions::Jobs(jobs) => jobs.iter().map(|job| job.moves.count()).sum(),
        };
        if moves <= MOST_USES {
            return self.for_each_use(visit);
        }
        let mut all_uses = Vec::new();
        self.for_each_use(|used| all_uses.push(used));
        let key = |used: &BufferUse| (used.allocation.id, used.access == Access::Write);
        all_uses.sort_by_key(key);
        for alike in all_uses.chunk_by(|a, b| key(a) == key(b)) {
            if alike.len() <= MOST_USES {
                alike.iter().cloned().for_each(&mut visit);
                continue;
            }
            let mut bounds = alike[0].footprint.bounds.clone();
            for used in alike {
                bounds.start = bounds.start.min(used.footprint.bounds.start);
                bounds.end = bounds.end.max(used.footprint.bounds.end);
            }
            visit(BufferUse {
                footprint: bounds.into(),
                is_exact: false,
                ..alike[0]
            });
        }
    }

    /// The collectives in place among them, which read their destinations.
    pub(super) fn in_place(&self) -> impl Iterator<Item = Self> {
        let jobs = match self.ends {
            Regions::Jobs(jobs) => jobs,
            Regions::Whole { .. } => &[],
        };
        jobs.iter()
            .filter(|job| {
                job.collective
                    .is_some_and(|operands| operands.shape.is_in_place)
            })
            .map(Job::buffers)
    }

    #[inline]
    pub fn has_work_in_place(&self) -> bool {
        self.in_place().next().is_some()
    }

    /// See [`Job::note_writing`].
    pub(super) fn note_writing(&self) {
        if let Regions::Jobs(jobs) = self.ends {
            jobs[0].note_writing();
        }
    }

    /// Each of the caller's streams once, whether it is named or is a buffer's own.
    pub(super) fn callers_streams(&self) -> CallersStreams<'a> {
        let mut streams = CallersStreams::new();
        let mut add = |buffer, device: &'a Arc<Device>, stream| match streams
            .iter_mut()
            .find(|known| (known.1.gpu, known.2) == (device.gpu, stream))
        {
            Some(known) => known.0 = known.0.filter(|_| known.0 == buffer),
            None => streams.push((buffer, device, stream)),
        };
        self.for_each_region(|buffer, region, _, _| {
            if let Some((device, stream)) = region.owners_stream {
                add(Some(buffer), device, stream);
            }
        });
        for named in self.streams {
            add(None, &named.device, named.handle);
        }
        streams
    }

    pub(super) fn callers_streams_beside(
        &self,
        own: Option<(usize, StreamHandle)>,
    ) -> CallersStreams<'a> {
        let mut streams = self.callers_streams();
        streams.retain(|(_, device, stream)| Some((device.gpu, *stream)) != own);
        streams
    }

    /// Whether every end sees to it itself that its memory outlives the work that is queued.
    pub fn are_all_tracked(&self) -> bool {
        let mut are_all = true;
        self.for_each_region(|_, region, _, _| are_all &= region.allocation.is_some());
        are_all
    }

    pub(super) fn has_callers_streams(&self) -> bool {
        let mut has_any = !self.streams.is_empty();
        self.for_each_region(|_, region, _, _| has_any |= region.owners_stream.is_some());
        has_any
    }
}
