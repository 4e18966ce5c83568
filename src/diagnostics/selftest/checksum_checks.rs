//! The conformance suite's checks of checksums: the kernel's sums, and that a wrong byte is caught.

use std::sync::Arc;

use super::verdict::{Verdict, filled, many_chunks};
use crate::api::{Builder, Collective, Ferry};
use crate::checksum::checksum;
use crate::device::{Graph, OwnedStream};
use crate::diagnostics::checksum_kernel::kernel_gives;
use crate::error::{Error, Result};
use crate::executor::TraceEvent;
use crate::layout::{BlockMap, Layout, StridedMap};
use crate::memory::Stream;
use crate::plan::request::Side;
use crate::route::{Route, Runner};

/// More than one launch can list.
const BLOCKS: usize = 1500;

pub(super) fn kernel(ferry: &Ferry, gpu: usize) -> Verdict {
    let (buffer, bytes) = filled(ferry, gpu, many_chunks(ferry).max(BLOCKS * 64))?;
    let blocks = BlockMap::new(1, (0..BLOCKS).map(|block| (block * 7 % BLOCKS, block)))?;
    let rows = StridedMap::new(&[3, 17, 301])?.source(5, &[20_011, 1003, 1])?;
    let layouts = [1, 15, 4099, bytes.len() - 3]
        .map(Layout::Contiguous)
        .into_iter()
        .chain([
            Layout::Blocks {
                map: &blocks,
                block_bytes: 61,
            },
            Layout::Strided {
                map: &rows,
                element_bytes: 1,
            },
        ]);
    for (layout, start) in layouts.flat_map(|layout| [(layout, 0), (layout, 3)]) {
        let spans = layout.spans(0..layout.bytes());
        let sums = spans.map(|span| {
            checksum(
                &bytes[start + span.offset(Side::Source)..][..span.bytes],
                span.gathered as u64,
            )
        });
        if !kernel_gives(
            ferry,
            &buffer.region().part(start..bytes.len()),
            layout,
            sums.fold(0, u64::wrapping_add),
        )? {
            return Err(Error::invalid(format!(
                "its sum of {} bytes in {} runs, from offset {start}, is not the CPU's",
                layout.bytes(),
                layout.span_count()
            )));
        }
    }
    Ok("it gives the CPU's sums".into())
}

/// An instance of its own, since a wrong byte rules the route out.
fn checking_instance(settings: &Builder, (from, to): (usize, usize)) -> Result<Ferry> {
    let ferry = settings.build()?.with_route(Route::Staged);
    let plan = ferry.prepare(from, to, many_chunks(&ferry));
    if !plan.map_err(Error::unavailable)?.is_checked() || ferry.engine.verifies() {
        return Err(Error::unavailable("checking is not as it is by default"));
    }
    Ok(ferry)
}

/// A handle whose staged copies change the first byte on its way, which is to be `sent` and go to `address`.
fn tampering(ferry: &Ferry, address: u64, sent: u8) -> Ferry {
    let runtime = ferry.engine.runtime().clone();
    let change_the_first_byte = move |event: TraceEvent| match event.queue {
        Some(queue) if (event.number, event.chunk, event.is_start) == (1, 0, false) => queue
            .enqueue(&runtime.scope(), runtime.timeout, |driver, stream| {
                driver.fill(address, 1, [!sent; 4], stream)
            }),
        _ => Ok(()),
    };
    ferry.with_options(|options| options.tracer = Some(Arc::new(change_the_first_byte)))
}

pub(super) fn wrong_byte(settings: &Builder, (from, to): (usize, usize)) -> Verdict {
    let ferry = checking_instance(settings, (from, to))?;
    let len = many_chunks(&ferry);
    let ((src, sent), dst) = (filled(&ferry, from, len)?, ferry.alloc::<u8>(to, len)?);
    ferry.synchronize()?;
    let address = dst.region().address;
    let tampering = tampering(&ferry, address, sent[0]);
    // The buffer itself will be unreadable, so this stands for a caller's kernel.
    // SAFETY: `dst` outlives it, and is not used before the receipt has been waited for.
    let mut alias = unsafe { ferry.adopt::<u8>(to, address, len, None, ()) }?;
    let outcome: Result<()> = tampering.copy(&src, &mut alias)?.wait();
    _ = ferry.synchronize();
    if !matches!(outcome, Err(Error::Corrupted { .. })) {
        return Err(Error::invalid(format!(
            "a copy with a wrong byte gave {outcome:?}"
        )));
    } else if ferry.to_vec(&dst)?.iter().any(|&byte| byte != u8::MAX) {
        return Err(Error::invalid(
            "a copy with a wrong byte was not filled with ones",
        ));
    }
    Ok("it was an error, and left all ones".into())
}

/// A group of one launches its graph behind a good copy into the graph's input, and then behind a bad one.
pub(super) fn bad_input(settings: &Builder, (from, to): (usize, usize)) -> Verdict {
    let ferry = checking_instance(settings, (from, to))?;
    let (len, plain) = (
        many_chunks(&ferry),
        ferry.with_options(|options| options.route = None),
    );
    let (src, sent) = filled(&ferry, from, len)?;
    let [mut input, mut output] = [ferry.alloc::<u8>(to, len)?, ferry.alloc(to, len)?];
    let mut group = plain.join_group(&plain.ticket()?, 0, 1, to)?;
    group
        .check_runner(Runner::Kernels)
        .map_err(Error::unavailable)?;
    let runtime = ferry.engine.runtime();
    let (scope, device) = (&runtime.scope(), runtime.device(to)?);
    let graph = Graph::record(scope, device, |_, stream| {
        group.ferry = plain.with_stream(&Stream::adopt(runtime, to, stream.0, Arc::new(()))?)?;
        group
            .collective(&Collective::all_gather(), &input, &mut output)
            .map(drop)
    });
    group.ferry = plain.clone();
    let (graph, stream) = (graph?, OwnedStream::new(scope, device)?);
    let tampering = tampering(&ferry, input.region().address, sent[0]);
    let mut launch_behind = |copier: &Ferry| {
        let _receipt = copier.copy(&src, &mut input)?;
        graph.launch(scope, &stream.queue(), runtime.timeout)?;
        group.is_idle_within(runtime.timeout)
    };
    launch_behind(&ferry)?;
    if plain.to_vec(&output)? != sent {
        return Err(Error::invalid(
            "a launch behind a good copy gave wrong bytes",
        ));
    }
    let outcome = launch_behind(&tampering);
    // The copy's failure and the group's are each reported once.
    (0..2).for_each(|_| _ = ferry.synchronize());
    match outcome {
        Err(Error::GroupEnded { .. }) => Ok("it gave up, and only then".into()),
        other => Err(Error::invalid(format!(
            "a launch behind a copy with a wrong byte gave {other:?}"
        ))),
    }
}
