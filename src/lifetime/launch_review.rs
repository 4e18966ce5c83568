//! Works out which bytes the launches of callers' graphs have left half written.
//!
//! We see no launch. We can learn that a graph has been launched since some moment, but not how often, nor in which order with
//! other graphs. So the streams of one graph, and graphs of which one writes memory that another uses, are a *family*, and there are three rules:
//!
//! - A failure in a launch, in a plain write to a family's memory, or of a [reservation](super::reserving) of that, *marks* all that the family's captured calls write.
//! - A later launch that reads half-written bytes, which it has not first overwritten, marks all that it writes.
//! - Any other launch *mends* all that it writes.
//!
//! They are applied in a *review*, before any call uses the family's memory. While no byte is in doubt or reserved, a review calls no driver.

use std::sync::Arc;

use foldhash::HashMap;

use super::captured_calls::{CapturedCall, CapturedCalls, CapturedUse, News};
use super::half_written::Damage;
use super::reserving::reservations_of;
use super::runtime::Runtime;
use super::uses::Access;
use super::watching::has_a_list;
use crate::device::{Carrier, Carriers, Launches};
use crate::driver::{ContextScope, Wait};
use crate::error::{Error, Result};

const OPERATION: &str = "a graph's launch, after a failure";

/// The calls of one graph, on all of its streams, in the order of their capture.
struct Launch(Vec<Arc<CapturedCall>>);

/// What is known of a graph's launches since the last review, if nothing new has failed in them.
enum Launched {
    No,
    Yes,
    /// The graph has no event that would tell, or the driver has not told.
    Perhaps,
    /// Its rank's kernels have failed for good, and so write ones.
    InVain(Error),
}

/// A copy of some allocations' half-written bytes, on which to try launches out.
#[derive(Clone, Default)]
struct Marks(HashMap<u64, Damage>);

impl Marks {
    fn of(&mut self, used: &CapturedUse) -> &mut Damage {
        let allocation = &used.allocation;
        (self.0.entry(allocation.id)).or_insert_with(|| allocation.half_written.damage())
    }
}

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

    fn uses(&self) -> impl Iterator<Item = &CapturedUse> {
        self.0.iter().flat_map(|call| &call.uses)
    }

    fn writes(&self) -> impl Iterator<Item = &CapturedUse> {
        self.uses().filter(|used| used.access == Access::Write)
    }

    /// An error if it reads half-written bytes that it has not first overwritten.
    fn check_inputs(&self, mut marks: Marks) -> Result<()> {
        for used in self.uses() {
            match used.access {
                Access::Read => marks.of(used).check_all(&used.footprints)?,
                Access::Write => marks.of(used).remove(&used.footprints),
            }
        }
        Ok(())
    }

    /// Marks what it writes, or with no `cause` mends that.
    fn note(&self, cause: Option<&Error>) {
        for used in self.writes() {
            (used.allocation.half_written).note_launch(&used.footprints, cause);
        }
    }
}

/// One stream of a graph, in a review.
type BranchNews<'a> = (&'a Arc<CapturedCalls>, News);

/// Whether a graph's own comparisons show a launch, of which the latest was good.
fn has_agreed(graph: &[BranchNews]) -> bool {
    graph.iter().filter_map(|(_, news)| news.has_agreed).min() == Some(true)
}

fn launched(scope: &ContextScope, graph: &[BranchNews]) -> Launched {
    let all = || graph.iter().map(|(calls, _)| &calls.launches);
    let timed = all().filter(|launches| launches.has_events());
    let answers = Vec::from_iter(timed.map(|launches| launches.has_been_launched(scope)));
    let is_certain = has_agreed(graph) || answers.contains(&Some(true));
    let is_unknown = answers.contains(&None);
    let has_given_up_again = graph.iter().any(|(_, news)| news.has_given_up_again);
    match all().find_map(Launches::failure) {
        Some(failure) if is_certain || is_unknown || has_given_up_again => {
            Launched::InVain(failure)
        }
        None if is_certain => Launched::Yes,
        None if is_unknown || answers.is_empty() => Launched::Perhaps,
        _ => Launched::No,
    }
}

/// Each graph's streams.
fn graphs_of(family: &[Arc<CapturedCalls>]) -> Vec<Vec<Arc<CapturedCalls>>> {
    let mut branches = family.to_vec();
    branches.sort_by_key(|calls| calls.capture);
    let graphs = branches.chunk_by(|a, b| a.capture == b.capture);
    graphs.map(<[_]>::to_vec).collect()
}

/// The captures of those graphs whose next launch may read half-written bytes, if need be by way of others' launches.
pub(super) fn exposed_graphs(family: &[Arc<CapturedCalls>]) -> Vec<u64> {
    let graphs = graphs_of(family);
    let mut sound = Vec::from_iter(graphs.iter().map(|graph| (graph, Launch::of(graph))));
    let (mut exposed, mut marks) = (Vec::new(), Marks::default());
    while let Some((index, cause)) = (0..sound.len())
        .find_map(|index| Some((index, sound[index].1.check_inputs(marks.clone()).err()?)))
    {
        let (graph, launch) = sound.swap_remove(index);
        exposed.push(graph[0].capture);
        // A rank that has failed tells of its graph's launches by giving up, so that graph may be kept.
        if graph.iter().all(|calls| calls.launches.failure().is_none()) {
            (launch.writes()).for_each(|used| marks.of(used).add_written(&used.footprints, &cause));
        }
    }
    exposed
}

/// The captures of those graphs whose next launch would race with a started receive, or may read what such a launch has written.
/// A graph that has a watch list passes nothing on, since it gives up where the others see that.
pub(super) fn reserved_graphs(family: &[Arc<CapturedCalls>]) -> Vec<u64> {
    let (mut reserved, mut others): (Vec<_>, Vec<_>) = (graphs_of(family).into_iter())
        .partition(|graph| graph.iter().any(|calls| !calls.reservations().is_empty()));
    let (mut captures, mut marks) = (Vec::new(), Marks::default());
    while let Some(graph) = reserved.pop() {
        captures.push(graph[0].capture);
        if !has_a_list(&graph) {
            let stale = Error::invalid("stale bytes");
            (Launch::of(&graph).writes())
                .for_each(|used| marks.of(used).add_written(&used.footprints, &stale));
            reserved.extend(others.extract_if(.., |other| {
                Launch::of(&*other).check_inputs(marks.clone()).is_err()
            }));
        }
    }
    captures
}

/// Notes graphs' launches, as if each had come at the worst moment for the others.
fn follow(mut good: Vec<(Launch, Launched)>) {
    let cause_of = |(launch, launched): &(Launch, Launched)| match launched {
        Launched::No => None,
        Launched::InVain(failure) => Some(failure.clone()),
        _ => Some(
            launch
                .check_inputs(Marks::default())
                .err()?
                .origin()
                .clone(),
        ),
    };
    let mut bad = Vec::new();
    while let Some((index, cause)) =
        (0..good.len()).find_map(|index| Some((index, cause_of(&good[index])?)))
    {
        let (launch, _) = good.swap_remove(index);
        launch.note(Some(&cause));
        bad.push((launch, cause));
    }
    good.retain(|(_, launched)| matches!(launched, Launched::Yes));
    good.iter().for_each(|(launch, _)| launch.note(None));
    (bad.iter()).for_each(|(launch, cause)| launch.note(Some(cause)));
}

impl Runtime {
    pub(super) fn lock_reviews(&self) -> Result<parking_lot::MutexGuard<'_, ()>> {
        let guard = self.graphs.reviewing.try_lock_for(self.timeout);
        guard.ok_or_else(|| Error::timeout(None, OPERATION, self.timeout))
    }

    /// Makes one family of these graphs, one of which has just been given these further `uses`.
    pub(super) fn relate(
        &self,
        scope: &ContextScope,
        graphs: &[Arc<CapturedCalls>],
        uses: &[CapturedUse],
    ) -> Result<()> {
        let _guard = self.lock_reviews()?;
        let (family, has_grown) = self.graphs.unite(graphs);
        let is_in_doubt = family.iter().any(|calls| calls.is_in_doubt())
            || uses.iter().any(CapturedUse::is_half_written);
        if is_in_doubt {
            for calls in family.iter().filter(|calls| !calls.is_in_doubt()) {
                calls.launches.start_timing(scope);
                calls.set_in_doubt(true);
            }
        }
        if has_grown || is_in_doubt || !reservations_of(&family).is_empty() {
            self.rewrite_watch_lists(scope, &family);
        }
        Ok(())
    }

    /// For a graph that is going, and whose last review has failed.
    pub(super) fn assume_bad_launch(&self, calls: &Arc<CapturedCalls>, cause: &Error) {
        let graph = std::slice::from_ref(calls);
        Launch::of(graph).note(Some(cause));
        for relative in self.graphs.families_of(graph).iter().flatten() {
            relative.note_failed_call(cause);
        }
        self.update_watch_lists(graph, None);
    }

    /// Waits for these graphs' launches, and learns how the plain writes that those may have read have ended.
    pub(super) fn wait_for_launches(
        &self,
        scope: &ContextScope,
        graphs: &[Arc<CapturedCalls>],
    ) -> Result<()> {
        for calls in graphs {
            if let Some(fence) = calls.launches.fence(scope)? {
                fence.wait(scope, "a graph's launch", self.timeout)?;
            }
        }
        for relative in self.graphs.families_of(graphs).iter().flatten() {
            relative.poll_suppliers(scope);
        }
        self.review_launches(scope, graphs)
    }

    /// Adds all whose failure would make wrong what these graphs' launches write. To be called before a
    /// [review](Runtime::review_launches), which finds any failure that has happened meanwhile.
    pub fn pass_on_launches(&self, graphs: &[Arc<CapturedCalls>], carriers: &mut Carriers) {
        for family in self.graphs.families_of(graphs) {
            (family.iter()).for_each(|relative| relative.pass_on_carriers(carriers));
            for reservation in reservations_of(&family) {
                Carrier::Reservation(reservation).add_to(carriers);
            }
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
        for reservation in families.iter().flat_map(|family| reservations_of(family)) {
            reservation.poll(scope);
        }
        (families.iter())
            .filter(|family| family.iter().any(|calls| calls.needs_a_review()))
            .try_for_each(|family| self.review_family(scope, family))
    }

    #[cold]
    fn review_family(&self, scope: &ContextScope, family: &[Arc<CapturedCalls>]) -> Result<()> {
        for calls in family {
            if let Some(fence) = calls.launches.fence(scope)?
                && !fence.has_passed(scope, Wait::For(self.timeout))?
            {
                return Err(Error::timeout(None, OPERATION, self.timeout));
            }
        }
        let _guard = self.lock_reviews()?;

        let mut branches = Vec::from_iter(family.iter().map(|calls| (calls, calls.take_news())));
        branches.sort_by_key(|(calls, _)| calls.capture);
        let news = || branches.iter().map(|(_, news)| news);
        let other_failure = news().find_map(|news| news.other_failure.as_ref());
        let failure = (news().find_map(|news| news.own_failure.as_ref())).or(other_failure);
        if failure.is_some() {
            Launch::of(family).note(failure);
        }
        let mut graphs = Vec::new();
        for graph in branches.chunk_by(|a, b| a.0.capture == b.0.capture) {
            // Only a graph's own comparisons tell that a good launch has followed a bad one.
            let has_recovered =
                has_agreed(graph) && other_failure.is_none() && graph.len() == family.len();
            if failure.is_none() || has_recovered {
                graphs.push((
                    Launch::of(graph.iter().map(|branch| branch.0)),
                    launched(scope, graph),
                ));
            }
        }
        let has_news =
            failure.is_some() || graphs.iter().any(|graph| !matches!(graph.1, Launched::No));
        follow(graphs);

        let is_in_doubt = Launch::of(family).uses().any(CapturedUse::is_half_written)
            || family
                .iter()
                .any(|calls| calls.launches.failure().is_some());
        for calls in family {
            if is_in_doubt && has_news {
                calls.launches.start_timing(scope);
            }
            calls.set_in_doubt(is_in_doubt);
        }
        self.rewrite_watch_lists(scope, family);
        Ok(())
    }
}
