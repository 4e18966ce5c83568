//! Keeps the schedules of the last few shapes. Building them is most of planning, and is the same for every size.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::quality::FixedState;

use super::timing::Draft;
use crate::error::Result;
use crate::plan::knowledge::Knowledge;
use crate::plan::planner::Planner;
use crate::plan::request::Request;
use crate::route::Priority;
use crate::sync::{LockRank, Mutex};

/// The drafts of an all-reduce among 16 GPUs take several megabytes.
const MOST_SHAPES: usize = 8;

/// A request with no size, and the digest of what was known.
type DraftKey = (Request, u64);

/// The least recently used come first.
pub(crate) struct Drafts(Mutex<Vec<(DraftKey, Arc<[Draft]>)>>);

impl Default for Drafts {
    fn default() -> Self {
        Self(Mutex::new(LockRank::Leaf, Vec::new()))
    }
}

impl Knowledge {
    /// Changes with all that planning reads and that is not fixed for an instance.
    fn digest(&self) -> u64 {
        let Self {
            ruled_out,
            slow,
            collapsed,
            peers,
            disabled,
            nccl_failure,
            passed: _,
            sound_together: _,
            launches_block: _,
            has_batch_copy: _,
            checking: _,
            may_grant_pools: _,
            slot_bytes: _,
            collective_host_rings: _,
            cpu_threads: _,
            measurements: _,
        } = self;
        let hasher = FixedState::default();
        let slow = slow
            .iter()
            .map(|(path, slow)| hasher.hash_one((path, slow.rate.to_bits())));
        let verdicts = ruled_out
            .keys()
            .map(|path| hasher.hash_one(path))
            .chain(slow);
        verdicts.fold(
            hasher.hash_one((collapsed, peers, disabled, nccl_failure)),
            u64::wrapping_add,
        )
    }
}

impl Planner<'_> {
    /// Those of an earlier request that differed only in size or priority, or else what `build` gives.
    pub(super) fn drafts(
        &self,
        Drafts(kept): &Drafts,
        build: impl FnOnce() -> Result<Vec<Draft>>,
    ) -> Result<Arc<[Draft]>> {
        let request = Request {
            bytes: 0,
            priority: Priority::Bulk,
            ..self.request.clone()
        };
        let key = (request, self.knowledge.digest());
        let known = kept
            .lock()
            .iter()
            .find(|entry| entry.0 == key)
            .map(|entry| entry.1.clone());
        let drafts = match known {
            Some(drafts) => drafts,
            None => build()?.into(),
        };
        let mut kept = kept.lock();
        kept.retain(|entry| entry.0.0 != key.0);
        if kept.len() == MOST_SHAPES {
            kept.remove(0);
        }
        kept.push((key, drafts.clone()));
        Ok(drafts)
    }
}

#[cfg(all(test, feature = "sim"))]
mod tests {
    use super::*;
    use crate::Ferry;
    use crate::plan::path::Path;
    use crate::plan::plan;
    use crate::plan::request::End;
    use crate::plan::shape::{Kind, Shape};
    use crate::sim::{Machine, Simulator};

    #[test]
    fn a_new_size_builds_nothing_and_gets_the_plan_that_a_first_would() {
        let machine = Machine::preset("dual-socket-4x6000ada").unwrap();
        let ferry = Ferry::simulated(&Simulator::new(&machine)).unwrap();
        let ends: Vec<End> = (0..4).map(End::plain).collect();
        let shape = Arc::new(Shape {
            kind: Kind::Reduce,
            inputs: ends.clone(),
            outputs: ends.clone(),
            is_in_place: true,
        });
        let chosen = |knowledge: &Knowledge, drafts: &Drafts, bytes| {
            let request = Request {
                src: ends[0],
                dsts: ends[..].into(),
                bytes,
                scatter: None,
                collective: Some(shape.clone()),
                is_captured: false,
                may_use_the_cpu: true,
                route: None,
                priority: Priority::Bulk,
                via: [].into(),
            };
            let plan = plan(ferry.topology(), knowledge, drafts, &request, bytes).unwrap();
            format!("{:?}", plan.schedules)
        };
        let mut knowledge = Knowledge {
            slot_bytes: 4 << 20,
            collective_host_rings: 6,
            ..Knowledge::default()
        };
        let drafts = Drafts::default();
        for broken_link in [Path::peer_link(0, 1), Path::peer_link(2, 3)] {
            chosen(&knowledge, &drafts, 64);
            let first = drafts.0.lock()[0].1.clone();
            for bytes in [1 << 30, 4 << 10, 1 << 20, 64 << 20] {
                assert!(
                    chosen(&knowledge, &drafts, bytes)
                        == chosen(&knowledge, &Drafts::default(), bytes)
                );
                assert!(Arc::ptr_eq(&drafts.0.lock()[0].1, &first));
            }
            knowledge
                .ruled_out
                .insert(broken_link, "it is broken".into());
        }
    }
}
