//! Works out which bytes the launches of callers' graphs have left half written.
//!
//! We see no launch. We can learn that a graph has been launched since some moment, but not how often, nor in which order with
//! other graphs. So graphs that use the same memory, and of which one writes it, are a *family*, and there are three rules:
//!
//! - A failure in a launch, or in a plain write to a family's memory, *marks* all that the family's captured calls write.
//! - A later launch that reads half-written bytes, which it has not first overwritten, marks all that it writes.
//! - Any other launch *mends* all that it writes.
//!
//! They are applied in a *review*, before any call uses the family's memory. While no byte is in doubt, a review only reads a few words.

use std::sync::Arc;

use foldhash::HashMap;

use super::captured_calls::{CapturedCall, CapturedCalls, CapturedUse, News};
use super::runtime::Runtime;
use super::uses::Access;
use crate::device::Carriers;
use crate::driver::{ContextScope, Wait};
use crate::error::{Error, Result};

const OPERATION: &str = "a graph's launch, after a failure";

/// The calls of one graph, on all of its streams, in the order of their capture.
struct Launch(Vec<Arc<CapturedCall>>);

impl CapturedUse {
    fn is_half_written(&self) -> bool {
        let damage = self.allocation.half_written.damage();
        damage.check_all(&self.footprints).is_err()
    }
}

impl Launch {
    fn of<'a>(branches: impl IntoIterator<Item = &'a Arc<CapturedCalls>>) -> Self {
        let mut calls = Vec::from_iter(branches.into_iter().flat_map(|branch| branch.calls()));
        calls.sort_by_key(|call| call.number);
        Self(calls)
    }

    /// An error if it reads half-written bytes that it has not first overwritten.
    fn check_inputs(&self) -> Result<()> {
        let mut left = HashMap::default();
        for used in self.0.iter().flat_map(|call| &call.uses) {
            let allocation = &used.allocation;
            let damage =
                (left.entry(allocation.id)).or_insert_with(|| allocation.half_written.damage());
            match used.access {
                Access::Read => damage.check_all(&used.footprints)?,
                Access::Write => damage.remove(&used.footprints),
            }
        }
        Ok(())
    }

    /// Marks what it writes, or with no `cause` mends that. A caller's kernels never mark their buffers, which may be weights that they only read.
    fn note(&self, cause: Option<&Error>) {
        let calls = (self.0.iter()).filter(|call| cause.is_none() || !call.is_the_callers);
        for used in calls.flat_map(|call| &call.uses) {
            if used.access == Access::Write {
                (used.allocation.half_written).note_launch(&used.footprints, cause);
            }
        }
    }
}

/// Notes launches in which nothing new has failed, as if each had come at the worst moment for the others.
fn follow(mut good: Vec<Launch>) {
    let mut bad = Vec::new();
    while let Some((index, refusal)) = (good.iter().enumerate())
        .find_map(|(index, launch)| Some((index, launch.check_inputs().err()?)))
    {
        good[index].note(Some(refusal.origin()));
        bad.push((good.swap_remove(index), refusal));
    }
    good.iter().for_each(|launch| launch.note(None));
    (bad.iter()).for_each(|(launch, refusal)| launch.note(Some(refusal.origin())));
}

impl Runtime {
    /// Makes one family of `calls` and the graphs that conflict with these further `uses` of theirs.
    pub(super) fn relate(
        &self,
        scope: &ContextScope,
        calls: &Arc<CapturedCalls>,
        uses: &[CapturedUse],
    ) -> Result<()> {
        let mut related = vec![calls.clone()];
        for used in uses {
            let graph_uses = &used.allocation.graph_uses;
            graph_uses.find_conflicts(&used.footprints.bounds(), used.access, &mut related);
        }
        // An earlier failure has nothing to do with a graph that is not yet made, though its launches may read the bytes or mend them.
        self.review_launches(scope, &related[1..])?;
        self.graphs.unite(&related);
        if uses.iter().any(CapturedUse::is_half_written) {
            calls.launches.start_watching(scope)?;
            calls.set_in_doubt(true);
        }
        Ok(())
    }

    /// Adds all whose failure would make wrong what these graphs' launches write. To be called before a
    /// [review](Runtime::review_launches), which finds any failure that has happened meanwhile.
    pub fn pass_on_launches(&self, graphs: &[Arc<CapturedCalls>], carriers: &mut Carriers) {
        for relative in self.graphs.families_of(graphs).iter().flatten() {
            relative.pass_on_carriers(carriers);
        }
    }

    /// Brings the marks of these graphs' families up to date. After a failure it blocks, for the launches that have been made.
    #[inline]
    pub fn review_launches(
        &self,
        scope: &ContextScope,
        graphs: &[Arc<CapturedCalls>],
    ) -> Result<()> {
        if graphs.is_empty() {
            return Ok(());
        }
        let families = self.graphs.families_of(graphs);
        (families.iter())
            .filter(|family| family.iter().any(|calls| calls.needs_a_review()))
            .try_for_each(|family| self.review_family(scope, family))
    }

    #[cold]
    fn review_family(&self, scope: &ContextScope, family: &[Arc<CapturedCalls>]) -> Result<()> {
        let timed_out = || Error::timeout(None, OPERATION, self.timeout);
        for calls in family {
            if let Some(fence) = calls.launches.fence(scope)?
                && !fence.has_passed(scope, Wait::For(self.timeout))?
            {
                return Err(timed_out());
            }
        }
        let guard = self.graphs.reviewing.try_lock_for(self.timeout);
        let _guard = guard.ok_or_else(timed_out)?;

        let mut news = Vec::from_iter(family.iter().map(|calls| (calls, calls.take_news())));
        news.sort_by_key(|(calls, _)| calls.capture);
        let other_failure = news
            .iter()
            .find_map(|(_, news)| news.other_failure.as_ref());
        let failure =
            (news.iter().find_map(|(_, news)| news.own_failure.as_ref())).or(other_failure);
        if failure.is_some() {
            Launch::of(family).note(failure);
        }
        let is_launched = |branches: &&[(&Arc<CapturedCalls>, News)]| {
            let has_agreed = branches
                .iter()
                .filter_map(|(_, news)| news.has_agreed)
                .min()
                == Some(true);
            let mut all = branches.iter().map(|(calls, _)| &calls.launches);
            all.clone().all(|launches| launches.failure().is_none())
                && match failure {
                    // Only a graph's own comparisons tell that a good launch has followed a bad one.
                    Some(_) => {
                        has_agreed && other_failure.is_none() && branches.len() == family.len()
                    }
                    None => has_agreed || all.any(|launches| launches.has_been_launched(scope)),
                }
        };
        let graphs = news
            .chunk_by(|a, b| a.0.capture == b.0.capture)
            .filter(is_launched);
        follow(
            graphs
                .map(|branches| Launch::of(branches.iter().map(|branch| branch.0)))
                .collect(),
        );

        let Launch(all) = Launch::of(family);
        let is_in_doubt =
            (all.iter().flat_map(|call| &call.uses)).any(CapturedUse::is_half_written);
        for calls in family {
            calls.set_in_doubt(is_in_doubt);
        }
        (family.iter().filter(|_| is_in_doubt))
            .try_for_each(|calls| calls.launches.start_watching(scope))
    }
}
