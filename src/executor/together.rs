//! Times several copies that run at once.

use super::cursor::Cursor;
use crate::device::{Fence, PendingTime, Queue, Stopwatch};
use crate::error::Result;

impl Cursor<'_> {
    /// Queues jobs that are bound and do not conflict, and waits for nothing. The time is from the start
    /// of the first to the end of them all. There is at least one.
    pub fn run_together(cursors: &mut [Self]) -> Result<PendingTime> {
        let scope = cursors[0].scope;
        let first = cursors[0].queues().next();
        let stopwatch = Stopwatch::start(scope, first.expect("a job has a GPU at one end"))?;
        let ends = Self::queue_all(cursors).inspect_err(|error| {
            (cursors.iter_mut()).for_each(|cursor| cursor.note_failure(error));
        })?;
        let queues: Vec<&Queue> = cursors.iter().flat_map(Self::queues).collect();
        stopwatch.stop_after(scope, &queues, &ends)
    }

    /// The fences come after all of the copies. Making one can take longer than a copy over NVLink,
    /// which would then end before the next began.
    fn queue_all(cursors: &mut [Self]) -> Result<Vec<Fence>> {
        for cursor in cursors.iter_mut() {
            cursor.begin()?;
            while cursor.queue_round()? {}
        }
        let ends = cursors.iter_mut().map(Self::finish);
        ends.filter_map(Result::transpose).collect()
    }
}
