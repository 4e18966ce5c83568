//! What a check concludes, and the test bytes from which it concludes that.

use crate::api::{Collective, Ferry};
use crate::diagnostics::CollectiveMeasurement;
use crate::error::{Error, Result};
use crate::memory::{DeviceBuffer, Source};
use crate::pattern::{Pattern, first_difference};
use crate::plan::path::MOST_SLOTS;

/// What was seen. [`Error::Unavailable`] means that the check is skipped.
pub(super) type Verdict = Result<String>;

pub(super) fn filled(ferry: &Ferry, gpu: usize, len: usize) -> Result<(DeviceBuffer<u8>, Vec<u8>)> {
    let (mut buffer, bytes) = (ferry.alloc(gpu, len)?, random(len));
    ferry.upload(&bytes, &mut buffer).map(|()| (buffer, bytes))
}

pub(super) fn holds(ferry: &Ferry, buffer: &impl Source<u8>, expected: &[u8]) -> Verdict {
    same(&ferry.to_vec(buffer)?, expected)
}

/// More chunks than any ring has slots, and a ragged end.
pub(super) fn many_chunks(ferry: &Ferry) -> usize {
    (MOST_SLOTS + 1) * slot_bytes(ferry) + 5
}

pub(super) fn random(len: usize) -> Vec<u8> {
    Pattern::fresh().to_vec(0, len)
}

pub(super) fn same(found: &[u8], expected: &[u8]) -> Verdict {
    match first_difference(found, expected) {
        Some(offset) => Err(Error::Corrupted {
            src: "the source".into(),
            dst: format!("a destination of {} bytes", expected.len()),
            offset,
            gpu: None,
            route: None,
        }),
        None => Ok("every byte is right".into()),
    }
}

pub(super) fn has_right_bits(
    collective: &Collective<half::bf16>,
    measured: &CollectiveMeasurement,
) -> Result<()> {
    match measured.wrong_elements {
        0 => Ok(()),
        wrong => Err(Error::Corrupted {
            src: format!("the inputs of {collective:?}"),
            dst: format!("outputs with {wrong} wrong elements"),
            offset: 0,
            gpu: None,
            route: measured.routes.first().copied(),
        }),
    }
}

pub(super) fn slot_bytes(ferry: &Ferry) -> usize {
    ferry.engine.router.executor.rings.slot_bytes()
}
