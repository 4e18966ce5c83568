//! Times peer links all at once. On some machines each is quick alone, and together they collapse.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::probe::{SLOW_MARGIN, SLOW_MARGIN_UNDER_LOAD, SMALLEST_TIMED};
use super::rival::loses;
use super::state::Router;
use super::verdicts::{Failure, MOST_VERDICTS};
use crate::device::{MOST_HUNG_PROBES, SlowStreams};
use crate::driver::ContextScope;
use crate::error::{Error, Result};
use crate::executor::{Cursor, Job};
use crate::lifetime::Allocation;
use crate::memory::Region;
use crate::plan::knowledge::FEWEST_TO_COLLAPSE;
use crate::plan::path::Path;
use crate::plan::schedule::Schedule;
use crate::plan::speeds::host_link_rate;
use crate::program::Program;
use crate::route::Priority;
use crate::topology::Link;

/// Through the host a GPU's link carries both directions at once, which makes it about this much slower.
const COST_OF_BOTH_DIRECTIONS: f64 = 1.5;
/// Up to this share of all copies over PCIe may cross one link, of a socket or a switch. A virtual
/// machine hides such links, and a group's member may not see the other GPUs, so the wiring is not asked.
const SHARE_ON_ONE_LINK: f64 = 0.6;

/// One of the copies that are timed together. Its path has one hop.
pub(crate) struct TimedCopy<'a> {
    pub path: Path,
    pub src: Region<'a>,
    pub dst: Region<'a>,
}

/// How many copies run at once.
pub(crate) struct Load {
    /// The most that leave or reach one GPU.
    pub on_one_gpu: usize,
    pub over_pcie: usize,
}

impl Load {
    /// What one copy has taken of the whole time, if sound links are shared as badly as they can be.
    pub fn time_of_one(&self, whole: Duration) -> Duration {
        let in_a_row = f64::max(
            self.on_one_gpu as f64 * COST_OF_BOTH_DIRECTIONS,
            self.over_pcie as f64 * SHARE_ON_ONE_LINK,
        );
        whole.saturating_sub(SLOW_MARGIN).div_f64(in_a_row)
    }
}

impl Router {
    /// Whether the peer links among these GPUs are slower than the host's when all run at once. Only
    /// links that have passed their probes take part, so prove those first. It blocks the first time
    /// that it meets a set of links, and after a `true` collectives on these GPUs go through the host.
    pub fn peers_collapse(self: &Arc<Self>, gpus: &[usize]) -> Result<bool> {
        let links = self.quick_links_among(gpus);
        let joined: BTreeSet<usize> = links.iter().flat_map(|&(from, to)| [from, to]).collect();
        let can_be_timed = joined.len() >= FEWEST_TO_COLLAPSE
            && self.executor.rings.slot_bytes() >= SMALLEST_TIMED;
        let verdict = || {
            let knowledge = self.knowledge.read();
            let collapses = knowledge.has_collapse_among(|gpu| gpus.contains(&gpu));
            let is_known = collapses || !can_be_timed || knowledge.sound_together.contains(&links);
            is_known.then_some(collapses)
        };
        if let Some(collapses) = verdict() {
            return Ok(collapses);
        }
        let paths: Vec<Path> = links.iter().map(|&(a, b)| Path::peer_link(a, b)).collect();
        let _guard = self.take_pairs(&paths, self.probe_deadline())?;
        // Another thread may have timed them while this one waited.
        if let Some(collapses) = verdict() {
            return Ok(collapses);
        }
        let (owned_links, owned_gpus) = (links.clone(), joined.clone());
        let race = move |router: &Self| router.host_wins_at_once(&owned_gpus, &owned_links);
        match self.as_a_probe(joined.first().copied(), race) {
            Ok(false) => self.note_sound_together(links),
            Ok(true) | Err(Failure::Copy(Error::Timeout { .. })) => self.note_collapse(joined),
            Err(failure) if failure.error().is_fatal() => return Err(failure.into()),
            Err(failure) => {
                tracing::warn!(error = %failure.error(), "peer links could not be timed all at once");
            }
        }
        Ok((self.knowledge.read()).has_collapse_among(|gpu| gpus.contains(&gpu)))
    }

    /// The links that have passed and are not slow. Every GPU sends first to the GPU after it, then to
    /// the next and so on, so that no two send to the same one at once. One GPU's links come together, so
    /// that they overlap however quick they are.
    fn quick_links_among(&self, gpus: &[usize]) -> Vec<(usize, usize)> {
        let gpus: BTreeSet<usize> = gpus.iter().copied().collect();
        let mut links = Vec::new();
        for &from in &gpus {
            let others = gpus.range(from + 1..).chain(gpus.range(..from));
            links.extend(others.map(|&to| (from, to)));
        }
        let knowledge = self.knowledge.read();
        links.retain(|&(from, to)| {
            let path = Path::peer_link(from, to);
            knowledge.passed.contains(&path) && !knowledge.slow.contains_key(&path)
        });
        links
    }

    fn note_sound_together(&self, links: Vec<(usize, usize)>) {
        let sound = &mut self.knowledge.write().sound_together;
        if sound.len() >= MOST_VERDICTS {
            sound.clear();
        }
        sound.insert(links);
    }

    fn note_collapse(&self, gpus: BTreeSet<usize>) {
        tracing::warn!(
            "the peer links among GPUs {gpus:?} collapse when all run at once, so collectives on those GPUs go through the host"
        );
        self.knowledge.write().collapsed.push(gpus.clone());
        self.cache.invalidate(|request, _| {
            request.collective.is_some() && gpus.iter().all(|&gpu| request.names(gpu))
        });
    }

    /// Sends a slot's worth over every link. A shorter copy over NVLink would end before the next began.
    fn host_wins_at_once(
        &self,
        gpus: &BTreeSet<usize>,
        links: &[(usize, usize)],
    ) -> Result<bool, Failure> {
        let (runtime, bytes) = (self.runtime(), self.executor.rings.slot_bytes());
        let scope = &runtime.scope();
        let count = |is_counted: &dyn Fn(usize, usize) -> bool| {
            links
                .iter()
                .filter(|link| is_counted(link.0, link.1))
                .count()
        };
        let mut load = Load {
            on_one_gpu: 0,
            over_pcie: count(&|a, b| !matches!(self.topology.link(a, b), Some(Link::NvLink(_)))),
        };
        // A GPU sends its first piece, and has one more for each link that reaches it.
        let mut memory = vec![None; self.topology.gpus().len()];
        for &gpu in gpus {
            let (sent, received) = (count(&|from, _| from == gpu), count(&|_, to| to == gpu));
            load.on_one_gpu = load.on_one_gpu.max(sent).max(received);
            let allocation = Allocation::on_gpu(runtime, scope, gpu, (1 + received) * bytes);
            memory[gpu] = Some(Arc::new(allocation.map_err(Failure::Shortage)?));
        }
        let piece = |gpu: usize, number: usize| {
            let whole = Region::of(memory[gpu].as_ref().expect("a link's GPU has memory"));
            whole.part(number * bytes..(number + 1) * bytes)
        };
        let mut copies = Vec::new();
        for (index, &(from, to)) in links.iter().enumerate() {
            let number = links[..=index].iter().filter(|link| link.1 == to).count();
            copies.push(TimedCopy {
                path: Path::peer_link(from, to),
                src: piece(from, 0),
                dst: piece(to, number),
            });
        }

        let time_links = || {
            let taken = self.time_at_once(scope, &copies, || ());
            let mut taken = taken.map_err(Failure::Copy)?;
            let mut devices = runtime.devices();
            if devices.any(|device| gpus.contains(&device.gpu) && device.has_copies(scope)) {
                taken = taken.saturating_sub(SLOW_MARGIN_UNDER_LOAD);
            }
            Ok(load.time_of_one(taken))
        };
        let rate = |copy: &TimedCopy| host_link_rate(&self.topology.gpus()[copy.path.hops[0].by]);
        let narrowest = copies.iter().min_by(|a, b| rate(a).total_cmp(&rate(b)));
        let TimedCopy { src, dst, .. } = narrowest.expect("there is a link");
        if !self.loses_to_the_hosts_estimate(src, time_links()?) {
            return Ok(false);
        }
        let best = self.time_if_host_wins(scope, [src, dst], time_links)?;
        Ok(best.is_some())
    }

    /// Whether a copy of `region` has `taken` clearly longer than the host link of its GPU should need.
    pub fn loses_to_the_hosts_estimate(&self, region: &Region, taken: Duration) -> bool {
        let gpu = region.end.gpu().expect("a peer link ends on a GPU");
        let seconds = region.bytes as f64 / host_link_rate(&self.topology.gpus()[gpu]);
        loses(taken, Duration::from_secs_f64(seconds))
    }

    /// Runs copies that do not conflict all at once, and says how long they took by a GPU's clock. It
    /// calls `meet` before it queues them and again before it waits, even if it fails or has no copies.
    pub fn time_at_once(
        &self,
        scope: &ContextScope,
        copies: &[TimedCopy],
        mut meet: impl FnMut(),
    ) -> Result<Duration> {
        let (mut programs, first_key) = (Vec::new(), u64::from(fastrand::u32(..)));
        for (index, TimedCopy { path, src, dst }) in copies.iter().enumerate() {
            let is_by_the_same = |other: &&TimedCopy| other.path.hops[0].by == path.hops[0].by;
            let earlier = copies[..index].iter().filter(is_by_the_same).count();
            let mut schedule = Schedule::of_path(path, src.bytes);
            // A key has one stream on each GPU, and all of those may hang.
            schedule.key = first_key + (earlier % MOST_HUNG_PROBES) as u64;
            let program = Program::of_schedules(&[Arc::new(schedule)], Priority::Urgent);
            let job = Job::whole(src, dst, self.probe_timeout);
            programs.push((self.executor.load(scope, program), job));
        }
        let mut cursors = Vec::new();
        let bound = programs.iter().try_for_each(|(executable, job)| {
            let executable = executable.as_ref().map_err(Error::clone)?;
            let mut cursor = self.executor.cursor(scope, job, Priority::Urgent);
            (self.executor).bind(&mut cursor, executable, SlowStreams::PROBE, true)?;
            cursor.wait_for_other_work(self.runtime().timeout)?;
            cursors.push(cursor);
            Ok(())
        });
        meet();
        let pending = bound.and_then(|()| {
            let has_copies = !cursors.is_empty();
            (has_copies.then(|| Cursor::run_together(&mut cursors))).transpose()
        });
        drop(cursors);
        meet();
        let taken = pending?.map_or(Ok(Duration::ZERO), |it| it.wait(scope, self.probe_timeout));
        taken.inspect_err(|_| _ = self.hung_probes())
    }
}
