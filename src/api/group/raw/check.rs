//! Checks a list of raw calls, and does all that could block behind a kernel, before any of them is made.

use std::ops::Range;

use super::{Conversion, RawCall, RawOperation, streams_of};
use crate::api::Group;
use crate::error::{Error, Result};
use crate::memory::{Borrower, Region};
use crate::route::Runner;

/// A launch on a full stream blocks. So many calls never fill one, unless they take a launch for each piece.
const MOST_CALLS_AT_ONCE: usize = 64;
/// Copy engines and conversions take only a few launches for so many bytes.
const MOST_BYTES_IN_PIECES: u64 = 4 << 20;

fn bytes_in(addresses: &Range<u64>) -> u64 {
    addresses.end.saturating_sub(addresses.start)
}

impl RawOperation {
    fn longest_buffer(&self) -> u64 {
        match self {
            Self::Send { src: buffer, .. } | Self::Recv { dst: buffer, .. } => bytes_in(buffer),
            Self::Collective { input, output, .. } => bytes_in(input).max(bytes_in(output)),
        }
    }

    fn converts(&self) -> bool {
        matches!(self, Self::Collective { conversion, .. } if *conversion != Conversion::default())
    }
}

impl Group {
    /// Says whether making the calls could block until another rank has begun its own.
    pub(super) fn check_raw(&mut self, calls: &[RawCall]) -> Result<bool> {
        if !self.is_queued {
            self.set_queued(true)?;
        }
        let is_captured = self.check_arguments(calls)?;
        let converts = calls.iter().any(|call| call.operation.converts());
        if converts {
            self.prepare_to_convert()?;
        }
        let is_in_pieces = || converts || self.check_runner(Runner::CopyEngines).is_ok();
        let lengths = calls.iter().map(|call| call.operation.longest_buffer());
        let may_fill_a_stream = calls.len() > MOST_CALLS_AT_ONCE
            || (lengths.fold(0, u64::saturating_add) > MOST_BYTES_IN_PIECES && is_in_pieces());
        Ok(!is_captured && (may_fill_a_stream || self.kernels_if_queued().is_none()))
    }

    /// Says whether the calls' streams are being captured.
    fn check_arguments(&self, calls: &[RawCall]) -> Result<bool> {
        let borrower = self.ferry.borrower_for_captures();
        self.call(&borrower.scope, || {
            let streams = streams_of(calls);
            let Some((&first, others)) = streams.split_first() else {
                return Ok(false);
            };
            let on_stream = borrower.raw_stream(self.gpu(), first)?;
            self.kernels_for(&borrower)?;
            for &other in others {
                let theirs = self.ferry.borrower_for_captures();
                theirs.raw_stream(self.gpu(), other)?;
                if theirs.has_met_a_capture() != borrower.has_met_a_capture() {
                    let reason =
                        "another stream of the same calls is not; capture all of them, or none";
                    return Err(Error::capturing(self.gpu(), reason));
                }
            }
            for call in calls {
                self.check_operation(&borrower, &on_stream, &call.operation)?;
            }
            self.check_messages_to_itself(calls, &on_stream)?;
            Ok(borrower.has_met_a_capture())
        })
    }

    fn check_operation(
        &self,
        borrower: &Borrower,
        on_stream: &Region,
        operation: &RawOperation,
    ) -> Result<()> {
        let (rank, size, gpu) = (self.rank(), self.size(), self.gpu());
        match *operation {
            RawOperation::Send { to: peer, .. } | RawOperation::Recv { from: peer, .. }
                if peer >= size =>
            {
                Err(Error::invalid(format!(
                    "there is no rank {peer} in a group of {size}; ranks count from 0"
                )))
            }
            RawOperation::Send { ref src, .. } => borrower.check_raw(gpu, src),
            RawOperation::Recv { ref dst, .. } => borrower.check_raw(gpu, dst),
            RawOperation::Collective {
                ref collective,
                root,
                ref input,
                ref output,
                conversion,
            } => {
                let [input, output] = self.own_ends(collective, root, [input, output]);
                borrower.check_raw(gpu, &input)?;
                if output != input {
                    borrower.check_raw(gpu, &output)?;
                }
                let ends = [&on_stream.at(&input), &on_stream.at(&output)];
                if conversion != Conversion::default() {
                    self.check_conversion(borrower, (collective, conversion), ends)?;
                }
                let description = &collective.description;
                let narrow = conversion.float8.map(|_| description.of_single_bytes());
                (narrow.as_ref().unwrap_or(description)).check_own_side((rank, size), root, ends)
            }
        }
    }
}
