//! Sends fresh bytes along a path, with the very calls and kinds of memory that a copy would use.

use std::sync::Arc;

use super::lane::Lane;
use super::{Engine, Job};
use crate::driver::{Binding, Code, PoolHandle};
use crate::error::{Error, Result};
use crate::memory::pattern::Pattern;
use crate::memory::{Allocation, BlockMap, Layout, Region};
use crate::plan::Route;
use crate::plan::knowledge::Verdict;
use crate::plan::path::{Method, Mover, Path};
use crate::plan::request::{End, Memory};
use crate::plan::steps::MOST_SLOTS;
use crate::topology::Topology;

const ENABLING: &str = "enabling peer access";
const GRANTING: &str = "granting access to a pool";
/// A failure of one of these is an answer, and not worth asking for again.
pub(super) const SETUP_CALLS: [&str; 3] = [ENABLING, GRANTING, "loading the copy kernel"];

/// Some links lose only the smallest copies.
const TINY: usize = 7;

/// Access that was opened for a probe, and is closed again if the bytes come out wrong.
enum Opened {
    Peer { from: usize, to: usize },
    Pool { owner: usize, pool: PoolHandle, to: usize },
}

/// Why a path is ruled out, and what to do about it.
pub(super) fn explain(path: &Path, error: &Error, topology: &Topology) -> String {
    let what = match &path.hops[..] {
        [hop] if *path == Path::host_leg(hop.by) => {
            format!("the link between GPU {} and the host", hop.by)
        }
        _ => path.describe(topology),
    };
    let over_peers =
        path.hops.iter().any(|hop| hop.method == Method::Peer && path.pair(hop).is_some());
    let suspects = if over_peers { "; the usual causes are the IOMMU and PCIe ACS" } else { "" };
    match error {
        Error::Corrupted { .. } => format!(
            "{what} failed its probe or check: it reported success and delivered wrong bytes{suspects}"
        ),
        Error::Timeout { after, .. } => format!(
            "{what} is unproven: it timed out after {after:?}, so it hangs or was queued behind other work{suspects}"
        ),
        error => format!("{what} failed its probe: {error}"),
    }
}

impl Engine {
    pub(super) fn prove(&self, path: &Path) -> Result<()> {
        let binding = &self.runtime.binding();
        let lane = self.lane(binding, path)?;
        let opened = self.open_access(binding, path)?;
        let outcome = self.climb(binding, &lane);
        if matches!(outcome, Err(Error::Corrupted { .. })) {
            opened.iter().for_each(|opened| _ = self.close(binding, opened));
        }
        outcome
    }

    fn open_access(&self, binding: &Binding, path: &Path) -> Result<Vec<Opened>> {
        let mut opened = Vec::new();
        for hop in path.hops.iter().filter(|hop| hop.method == Method::Peer) {
            let Some((from, to)) = path.pair(hop) else { continue };
            let peer = self.runtime.context(to)?.handle;
            // Noted first: a call that blocks may yet take effect.
            let mut knowledge = self.knowledge.write();
            let is_new = !knowledge.peers.contains(&(from, to));
            knowledge.peers.extend(is_new.then_some((from, to)));
            drop(knowledge);
            self.ready.write().retain(|_, ready| ready.plan.route() != Route::Driver);
            match self
                .runtime
                .context(from)?
                .blocking_call(binding, ENABLING, |driver| driver.enable_peer_access(peer))
            {
                Ok(()) => opened.push(Opened::Peer { from, to }),
                Err(Error::Cuda { code, .. })
                    if Code(code) == Code::PEER_ACCESS_ALREADY_ENABLED => {}
                Err(error) => {
                    self.knowledge.write().peers.retain(|&pair| !is_new || pair != (from, to));
                    return Err(error);
                }
            }
            for (stop, owner, to) in [(hop.from, from, to), (hop.to, to, from)] {
                let Memory::Pool(pool) = path.memory(stop) else { continue };
                let (context, handle) = (self.runtime.context(owner)?, PoolHandle(pool));
                if !context.call(binding, GRANTING, |driver| driver.has_pool_access(handle, to))? {
                    context.blocking_call(binding, GRANTING, |driver| {
                        driver.set_pool_access(handle, to, true)
                    })?;
                    opened.push(Opened::Pool { owner, pool: handle, to });
                    // What was proved of this pool was proved without the grant.
                    let uses_pool = |other: &Path| {
                        other
                            .dsts
                            .iter()
                            .chain([&other.src])
                            .any(|end| *end == End::Gpu(owner, Memory::Pool(pool)))
                    };
                    let mut knowledge = self.knowledge.write();
                    knowledge.verdicts.retain(|other, verdict| {
                        !(uses_pool(other) && matches!(verdict, Verdict::Passed))
                    });
                    self.ready.write().clear();
                }
            }
        }
        Ok(opened)
    }

    fn close(&self, binding: &Binding, opened: &Opened) -> Result<()> {
        match *opened {
            Opened::Pool { owner, pool, to } => {
                self.runtime.context(owner)?.blocking_call(binding, GRANTING, |driver| {
                    driver.set_pool_access(pool, to, false)
                })
            }
            Opened::Peer { from, to } => {
                let peer = self.runtime.context(to)?.handle;
                self.runtime.context(from)?.blocking_call(
                    binding,
                    "disabling peer access",
                    |driver| driver.disable_peer_access(peer),
                )?;
                self.knowledge.write().peers.retain(|&pair| pair != (from, to));
                Ok(())
            }
        }
    }

    /// Tries a tiny size and a large one; for blocks, each alignment that the kernel tells apart.
    fn climb(&self, binding: &Binding, lane: &Arc<Lane>) -> Result<()> {
        let path = &lane.path;
        let large = self.staging(binding, path.hops[0].by, self.probe_timeout)?.bytes / 8;
        let scratch = |end: &End| match *end {
            End::Gpu(gpu, Memory::Pool(pool)) => {
                Allocation::pooled(&self.runtime, binding, gpu, PoolHandle(pool), large).map(Some)
            }
            End::Gpu(gpu, _) => Allocation::device(&self.runtime, binding, gpu, large).map(Some),
            _ => Ok(None),
        };
        let ends: Vec<Option<Allocation>> =
            [&path.src].into_iter().chain(&path.dsts).map(scratch).collect::<Result<_>>()?;
        if path.mover == Mover::Loop {
            return [TINY, large]
                .into_iter()
                .try_for_each(|bytes| self.probe(binding, lane, &ends, Layout::Contiguous(bytes)));
        }
        [(TINY, 3), (20, 3), (large / 16, 16), (16, (large / 16).min(600))]
            .into_iter()
            .try_for_each(|(block_bytes, count)| {
                let reversal =
                    BlockMap::new(block_bytes, (0..count).map(|block| (block, count - 1 - block)))?;
                self.probe(binding, lane, &ends, reversal.layout(1, large, large)?)
            })
    }

    fn probe(
        &self,
        binding: &Binding,
        lane: &Arc<Lane>,
        ends: &[Option<Allocation>],
        layout: Layout,
    ) -> Result<()> {
        let (path, timeout, bytes) = (&lane.path, self.probe_timeout, layout.bytes());
        let sent = Pattern::fresh().to_vec(0, bytes);
        let mut expected = vec![0; bytes];
        layout.spans(0..bytes).for_each(|span| {
            expected[span.dst..][..span.bytes].copy_from_slice(&sent[span.src..][..span.bytes])
        });
        let wrong: Vec<u8> = expected.iter().map(|byte| !byte).collect();

        // The GPUs' ends are written and read through a ring. A pinned end is its second half, and
        // keeps it. Any other path may need that very ring, so it is borrowed only for each use.
        let borrow = || self.staging(binding, path.hops[0].by, timeout);
        let kept = ends.iter().any(Option::is_none).then(borrow).transpose()?;
        let with_ring = |work: &dyn Fn(&Allocation) -> Result<()>| match &kept {
            Some(ring) => work(ring),
            None => work(&*borrow()?),
        };
        let pinned = || kept.as_ref().map(|ring| Region::of(ring).part(ring.bytes / 2..ring.bytes));
        let wholes = ends.iter().filter_map(|end| end.as_ref().map(Region::of).or_else(pinned));
        let regions: Vec<Region> = wholes.map(|whole| whole.part(0..bytes)).collect();
        let (src, dsts) = (&regions[0], &regions[1..]);

        with_ring(&|ring| {
            self.poke(binding, ring, src, &sent, timeout)?;
            // The wrong bytes go last, so that the ring is not left holding the right ones.
            dsts.iter().try_for_each(|dst| self.poke(binding, ring, dst, &wrong, timeout))
        })?;
        let is_pipeline = path.hops.len() > 1 && bytes > TINY;
        let chunk = if is_pipeline { (bytes / (MOST_SLOTS + 2)).max(layout.unit()) } else { bytes };
        let job = Job { timeout, ..Job::new(self, src, dsts, layout) };
        self.run_alone(binding, lane, chunk, job, "a probe")?;
        with_ring(&|ring| {
            dsts.iter().try_for_each(|dst| self.compare(binding, ring, &job, dst, &expected, 0))
        })
    }
}
