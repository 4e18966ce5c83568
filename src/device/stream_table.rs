//! Decides which of a GPU's shared streams a copy gets. It never calls the driver.

use std::sync::Arc;

use smallvec::SmallVec;

use super::stream::SharedStream;
use crate::plan::path::Role;
use crate::route::Priority;

/// A GPU has eight hardware queues by default, and streams that share one take turns on it. These
/// and NCCL's stream make eight.
pub(super) const MOST_STREAMS: usize = 7;
/// So many of them may be left hanging on probes. The rest serve both priorities and both directions.
pub(crate) const MOST_HUNG_PROBES: usize = 3;
/// So that an urgent copy never has to queue behind a bulk one.
const MOST_BULK_STREAMS: usize = MOST_STREAMS - 1;
/// Each direction of the host link has one copy engine, so more streams would only take the other
/// direction's.
const MOST_BULK_STREAMS_A_DIRECTION: usize = MOST_BULK_STREAMS / 2;
/// A twin takes a place that another copy might want, so there is one for each role, and two in all.
pub(super) const MOST_TWINS: usize = 2;
/// The high half of every twin's key.
const TWIN: u64 = 0x7477_696e;
/// The same for the streams that sum what a GPU sends, and for those that sum what it receives. Bulk copies have one of each at
/// most, so that both directions of the host link can always have a stream.
const CHECKSUMS: [u64; 2] = [0x7365_6e74, 0x7263_7664];

/// What a stream is wanted for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StreamPurpose {
    /// Work with the same key may follow its own on a stream that is still busy.
    pub key: u64,
    pub priority: Priority,
    pub role: Role,
    /// The bits of the [`SlowStreams`](super::SlowStreams) that the work waits for.
    pub slow_streams: u64,
}

impl StreamPurpose {
    /// The purpose of the twin of the stream with this `id`. A twin runs a chunk now and then in that
    /// stream's place, which frees their copy engine for a moment.
    pub(super) fn for_twin_of(self, id: u64) -> Self {
        let key = TWIN << 32 | u64::from((id as u32) << 2) | self.role as u64;
        Self { key, ..self }
    }

    /// The purpose of a stream that runs a job's checksums beside its copies. One that only sums what is sent waits for no
    /// copy, so any job may follow another on it.
    pub fn for_checksums(self, receives: bool) -> Self {
        let own = if receives {
            self.key
        } else {
            self.slow_streams.wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        let key =
            CHECKSUMS[usize::from(receives)] << 32 | ((own >> 32) & !1) | self.priority as u64;
        Self { key, ..self }
    }

    fn is_for_a_twin(self) -> bool {
        self.key >> 32 == TWIN
    }
}

struct StreamEntry {
    stream: Arc<SharedStream>,
    /// Cloned by each thread that is queuing on the stream.
    users: Arc<()>,
    /// The latest. A stream that has had none yet counts as urgent.
    purpose: Option<StreamPurpose>,
    /// The slow streams that every lease has waited for, since the stream was last seen to be idle.
    common_slow_streams: u64,
    last_used: u64,
}

/// The right to queue on a stream. While it is held, the stream does not count as idle.
pub(super) struct Lease {
    pub stream: Arc<SharedStream>,
    _user: Option<Arc<()>>,
}

impl Lease {
    /// Of a stream that is not in the table.
    pub fn outside_table(stream: Arc<SharedStream>) -> Self {
        Self {
            stream,
            _user: None,
        }
    }
}

/// A stream that is worth asking the driver about, and when it was last used.
pub(super) struct CandidateStream {
    pub stream: Arc<SharedStream>,
    last_used: u64,
}

#[derive(Default)]
pub(super) struct StreamTable {
    entries: Vec<StreamEntry>,
    /// The purposes for which threads are creating streams.
    creating: Vec<Option<StreamPurpose>>,
    uses: u64,
    /// How many streams outside the table hang on probes. Each keeps its hardware queue, and a
    /// stream that came to share that queue would hang too.
    hung_probes: usize,
}

fn is_bulk(purpose: Option<StreamPurpose>) -> bool {
    purpose.is_some_and(|purpose| purpose.priority == Priority::Bulk)
}

impl StreamTable {
    pub fn streams(&self) -> impl Iterator<Item = &Arc<SharedStream>> {
        self.entries.iter().map(|entry| &entry.stream)
    }

    /// Those that may have some work without these `slow_streams`.
    pub fn streams_not_only_for(
        &self,
        slow_streams: u64,
    ) -> impl Iterator<Item = &Arc<SharedStream>> {
        let entries = self.entries.iter();
        let mixed =
            entries.filter(move |entry| entry.common_slow_streams & slow_streams != slow_streams);
        mixed.map(|entry| &entry.stream)
    }

    pub fn set_hung_probes(&mut self, count: usize) {
        self.hung_probes = count.min(MOST_HUNG_PROBES);
    }

    pub fn remove(&mut self, stream: &Arc<SharedStream>) -> bool {
        let before = self.entries.len();
        self.entries
            .retain(|entry| !Arc::ptr_eq(&entry.stream, stream));
        self.entries.len() < before
    }

    /// `earlier` has the slow streams of the work that may still be on the stream, if there may be any.
    fn lease(&mut self, index: usize, purpose: StreamPurpose, earlier: Option<u64>) -> Lease {
        self.uses += 1;
        let entry = &mut self.entries[index];
        entry.common_slow_streams =
            purpose.slow_streams & earlier.map_or(u64::MAX, |_| entry.common_slow_streams);
        let slow_streams = purpose.slow_streams | earlier.unwrap_or(0);
        entry.purpose = Some(StreamPurpose {
            slow_streams,
            ..purpose
        });
        entry.last_used = self.uses;
        Lease {
            stream: entry.stream.clone(),
            _user: Some(entry.users.clone()),
        }
    }

    /// Whether `purpose` can have a stream to itself, in place of the one at `replaced` or as well.
    fn has_room_for(&self, purpose: StreamPurpose, replaced: Option<usize>) -> bool {
        if purpose.priority == Priority::Urgent {
            return true;
        }
        let others = self
            .entries
            .iter()
            .enumerate()
            .filter(|(index, _)| Some(*index) != replaced);
        let purposes = others
            .map(|(_, entry)| entry.purpose)
            .chain(self.creating.iter().copied());
        let (mut bulk, mut same_role, mut twins) = (0, 0, 0);
        for other in purposes.filter(|&other| is_bulk(other)).flatten() {
            bulk += 1;
            same_role += usize::from(other.role == purpose.role);
            if CHECKSUMS.contains(&(purpose.key >> 32)) && other.key >> 32 == purpose.key >> 32 {
                return false;
            } else if purpose.is_for_a_twin() && other.is_for_a_twin() {
                twins += 1;
                if twins == MOST_TWINS || other.role == purpose.role {
                    return false;
                }
            }
        }
        let uses_host_link = matches!(purpose.role, Role::ToHost | Role::FromHost);
        bulk < MOST_BULK_STREAMS - self.hung_probes
            && !(uses_host_link && same_role >= MOST_BULK_STREAMS_A_DIRECTION)
    }

    /// The stream that was last leased with the same key, unless that has hung.
    pub fn lease_own(&mut self, purpose: StreamPurpose) -> Option<Lease> {
        let is_own =
            |entry: &StreamEntry| entry.purpose.is_some_and(|last| last.key == purpose.key);
        let index = self
            .entries
            .iter()
            .position(|entry| is_own(entry) && entry.stream.is_sound())?;
        // Work that the stream was shared with may still be waiting on it.
        let earlier = self.entries[index].purpose.map(|last| last.slow_streams);
        Some(self.lease(index, purpose, earlier))
    }

    /// The streams that `purpose` may take over if they are idle, the least recently used first.
    pub fn candidates(&self, purpose: StreamPurpose) -> SmallVec<[CandidateStream; MOST_STREAMS]> {
        let mut candidates = SmallVec::<[CandidateStream; MOST_STREAMS]>::new();
        for (index, entry) in self.entries.iter().enumerate() {
            if Arc::strong_count(&entry.users) == 1 && self.has_room_for(purpose, Some(index)) {
                candidates.push(CandidateStream {
                    stream: entry.stream.clone(),
                    last_used: entry.last_used,
                });
            }
        }
        candidates.sort_by_key(|candidate| candidate.last_used);
        candidates
    }

    /// Takes over a candidate that was found idle, unless another thread has used it since.
    pub fn lease_idle(&mut self, purpose: StreamPurpose, idle: &CandidateStream) -> Option<Lease> {
        let is_unchanged = |entry: &StreamEntry| {
            Arc::ptr_eq(&entry.stream, &idle.stream) && entry.last_used == idle.last_used
        };
        let index = self.entries.iter().position(is_unchanged)?;
        self.has_room_for(purpose, Some(index))
            .then(|| self.lease(index, purpose, None))
    }

    /// Whether the caller may create a stream, while there are fewer than `most`. If so, it must
    /// then call [`StreamTable::finish_creating`].
    pub fn begin_creating(&mut self, purpose: Option<StreamPurpose>, most: usize) -> bool {
        let has_room = self.entries.len() + self.creating.len()
            < most.min(MOST_STREAMS - self.hung_probes)
            && purpose.is_none_or(|purpose| self.has_room_for(purpose, None));
        if has_room {
            self.creating.push(purpose);
        }
        has_room
    }

    /// Adds the stream if there is one, and leases it if `purpose` is given.
    pub fn finish_creating(
        &mut self,
        purpose: Option<StreamPurpose>,
        stream: Option<Arc<SharedStream>>,
    ) -> Option<Lease> {
        let key = |purpose: Option<StreamPurpose>| purpose.map(|purpose| purpose.key);
        let index = self
            .creating
            .iter()
            .position(|&other| key(other) == key(purpose));
        self.creating
            .swap_remove(index.expect("creating was begun"));
        self.entries.push(StreamEntry {
            stream: stream?,
            users: Arc::new(()),
            purpose: None,
            common_slow_streams: u64::MAX,
            last_used: 0,
        });
        Some(self.lease(self.entries.len() - 1, purpose?, None))
    }

    /// The busy stream that does `purpose` the least harm: one of its own priority, that waits for
    /// nothing else, and uses the same copy engine. `None` while all such are still being created.
    pub fn lease_shared(&mut self, purpose: StreamPurpose) -> Option<Lease> {
        let mut best: Option<(_, usize, u64)> = None;
        for (index, entry) in self.entries.iter().enumerate() {
            let last = entry.purpose.unwrap_or(StreamPurpose {
                priority: Priority::Urgent,
                slow_streams: 0,
                ..purpose
            });
            let is_allowed = match last.priority {
                priority if priority == purpose.priority => true,
                Priority::Urgent => self.has_room_for(purpose, Some(index)),
                _ => false,
            };
            let harm = (
                last.priority != purpose.priority,
                last.slow_streams & !purpose.slow_streams != 0,
                last.role != purpose.role,
                entry.last_used,
            );
            if is_allowed && best.is_none_or(|(least, ..)| harm < least) {
                best = Some((harm, index, last.slow_streams));
            }
        }
        let (_, index, slow_streams) = best?;
        Some(self.lease(index, purpose, Some(slow_streams)))
    }
}
