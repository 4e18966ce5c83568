//! Orders a caller's own kernels, which may read and write all of a buffer, with its other users.

use std::sync::Arc;

use super::region::Borrower;
use super::stream::CallerStream;
use crate::driver::ContextScope;
use crate::error::Result;
use crate::lifetime::{Access, Allocation, Captured, CapturedUse, Footprints};

/// `queue_work` puts the kernels on `stream`.
pub(super) fn use_on<R>(
    borrower: &Borrower,
    allocation: &Arc<Allocation>,
    stream: &CallerStream,
    queue_work: impl FnOnce() -> Result<R>,
) -> Result<R> {
    let scope = &borrower.scope;
    if borrower.meets_a_capture(&[])?
        && let Some((capture, handle)) = stream.device.capture_to_join(scope, stream.handle)?
    {
        let uses = captured_use(scope, allocation)?;
        let place = (capture, &stream.device, handle);
        return borrower.runtime.capture_call(
            scope,
            place,
            vec![uses],
            ((), Captured::CallersKernels),
            queue_work,
        );
    }

    let footprint = allocation.footprint();
    let graphs = allocation.graphs_in_conflict(&footprint, Access::Write);
    borrower.runtime.review_launches(scope, &graphs)?;
    allocation.check_read(&footprint)?;
    let mut earlier = allocation.uses.fences();
    for calls in &graphs {
        earlier.extend(calls.launches.fence(scope)?);
    }
    for fence in &earlier {
        stream.wait_for(scope, fence)?;
    }
    let result = queue_work()?;

    allocation.half_written.widen_unconfirmed(&footprint);
    allocation.note_work_on(scope, &stream.device, stream.handle, &graphs)?;
    Ok(result)
}

/// A capture cannot wait for a fence from outside it, so the host does.
fn captured_use(scope: &ContextScope, allocation: &Arc<Allocation>) -> Result<CapturedUse> {
    let footprint = allocation.footprint();
    allocation.wait_for_plain_writes(scope, &footprint)?;
    for fence in allocation.uses.fences() {
        fence.wait(
            scope,
            "earlier work on a captured buffer",
            allocation.runtime.timeout,
        )?;
    }
    Ok(CapturedUse {
        allocation: allocation.clone(),
        footprints: Footprints::new([footprint].into()),
        access: Access::Write,
    })
}
