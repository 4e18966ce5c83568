//! Ends a job: has each member publish its tallies, and those with outputs compare them all.

use smallvec::SmallVec;

use super::launches::Launches;
use super::of_a_job::JobChecksums;
use super::sums::Marks;
use crate::device::{Fence, Queue};
use crate::driver::checksum_arguments::{Purpose, step};
use crate::error::Result;
use crate::executor::cursor::Cursor;
use crate::plan::path::Buffer;
use crate::program::Tally;

impl<'a> Cursor<'a> {
    /// Adds what a member has received and not yet summed.
    fn add_the_rest(
        &self,
        launches: &mut Launches,
        checksums: &JobChecksums,
        member: usize,
    ) -> Result<()> {
        for (bound, following) in self.pipelines.iter().zip(&checksums.following) {
            let has_followed = checksums.is_beside(member) && following.stages_left.get() == 0;
            let start = bound
                .chunking
                .bytes_of(if has_followed { following.chunks } else { 0 })
                .start;
            self.add_ends(
                launches,
                (checksums, bound),
                (member, Purpose::Received),
                start..bound.chunking.bytes().end,
            )?;
        }
        launches.then(step::PUBLISH);
        Ok(())
    }

    /// Adds the comparison, and all that the job writes to the member's outputs.
    fn add_comparison(
        &self,
        launches: &mut Launches,
        checksums: &JobChecksums,
        member: usize,
        reports: bool,
    ) -> Result<()> {
        launches.then(step::COMPARE);
        if reports {
            launches.then(step::REPORT | if checksums.insists { step::INSIST } else { 0 });
            if let Some(address) = checksums.failure_count {
                launches.count_failures_at(address)?;
            }
        }
        for &output in &checksums.crossings.members[member].outputs {
            let (buffer, tally) = (Buffer::Output(output), Tally::spoiled(member));
            let Some(operands) = self.job.collective else {
                launches.add_moves(self.job, buffer, self.job.bytes(), tally)?;
                continue;
            };
            let mut ranges = SmallVec::<[(u64, usize); 1]>::new();
            operands.for_each_range(
                self.job.window.map(|_| self.job.bytes()),
                |each, region, bytes| {
                    ranges.extend(
                        (each == buffer)
                            .then(|| (region.address + bytes.start as u64, bytes.len())),
                    );
                },
            );
            // In place, an input is listed as its output too.
            ranges.sort_unstable();
            ranges.dedup();
            ranges
                .into_iter()
                .try_for_each(|(address, bytes)| launches.add_contiguous(address, bytes, tally))?;
        }
        Ok(())
    }

    /// The ends of those streams that have recorded theirs.
    fn ends_of_streams(&self) -> Marks<'_, 'a> {
        let mut marks = Marks::new();
        for bound in &self.pipelines {
            for stage in bound.last_stages() {
                let queue = bound
                    .queue_of(stage)
                    .filter(|queue| !self.is_joining(queue));
                let end = queue.and_then(|_| bound.event(stage, bound.chunking.chunks - 1));
                marks.extend(queue.zip(end.cloned()));
            }
        }
        marks
    }

    /// Queues the last sums and the comparison, after the fences that end the job's `copies`. It gives the stream
    /// that then comes after all of that.
    pub(in crate::executor) fn compare<'c>(
        &'c self,
        checksums: &'c JobChecksums<'a>,
        copies: &[Fence],
    ) -> Result<&'c Queue<'a>> {
        let (scope, members) = (self.scope, &checksums.crossings.members);
        let wait_for = |queue: &Queue, fences: &[Fence]| {
            fences
                .iter()
                .try_for_each(|fence| queue.wait_for(scope, fence))
        };
        if !checksums.cpu_row.borrow().is_empty() {
            checksums.ledger.publish(0, &checksums.cpu_row.borrow());
        }
        let here = self.summing_members(checksums);
        let mut spoilers = here
            .clone()
            .filter(|&(member, _)| !members[member].outputs.is_empty());
        let receiver = here.clone().find(|&(member, _)| members[member].receives);
        let last = (spoilers.next().or(receiver).or(here.clone().next()))
            .expect("some member has a stream here");

        let (mut published, mut marks) = (SmallVec::<[Fence; 2]>::new(), self.ends_of_streams());
        let has_others = spoilers.clone().next().is_some();
        for (member, queue) in here.filter(|&(member, _)| member != last.0 || has_others) {
            if !members[member].receives {
                published.extend(checksums.members[member].inputs_summed.get().cloned());
                continue;
            }
            (self.pipelines.iter()).try_for_each(|bound| {
                self.wait_for_arrivals((checksums, bound), (member, queue), &mut marks)
            })?;
            let mut launches = self.launches(checksums, (member, queue));
            self.add_the_rest(&mut launches, checksums, member)?;
            launches.flush()?;
            published.push(queue.fence(scope, &[])?);
        }
        // A lone receiver takes one launch for its last sums and the comparison.
        for (member, queue) in [last].into_iter().chain(spoilers) {
            wait_for(queue, copies)?;
            wait_for(queue, &published)?;
            let mut launches = self.launches(checksums, (member, queue));
            if !has_others && members[member].receives {
                self.add_the_rest(&mut launches, checksums, member)?;
            }
            if checksums.blame.is_some() {
                self.add_comparison(&mut launches, checksums, member, member == last.0)?;
            }
            launches.flush()?;
            if member != last.0 {
                last.1.wait_for(scope, &queue.fence(scope, &[])?)?;
            }
        }
        Ok(last.1)
    }
}
