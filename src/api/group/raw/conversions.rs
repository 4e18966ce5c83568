//! Premultiplied reductions, and those of 8-bit floats. Each piece passes through a scratch buffer:
//!
//! ```text
//! input ── multiply, widen ──► scratch ── the collective ──► output
//!                                                        └─► scratch ── narrow ──► output of 8-bit floats
//! ```

use std::ops::Range;
use std::sync::Arc;

use crate::api::{Collective, Group};
use crate::driver::kernel::{ConvertArguments, Launch};
use crate::error::{Error, Result};
use crate::executor::BoundCall;
use crate::lifetime::Allocation;
use crate::memory::{Borrower, Region, fenced_through};
use crate::reduce::Number;

/// The scratch buffer has this much for a piece of the input, and as much again for its result.
const PIECE_BYTES: u64 = 16 << 20;

/// What is done to the elements of a [raw](Group::run_raw) reduction before they are reduced, and after. The default is nothing.
/// Either all ranks convert, or none does. The input is left as it is.
///
/// ```
/// # use gpuferry::{Collective, Conversion, Factor, Ferry, Float8, RawCall, RawOperation, Reduction, sim::{Machine, Simulator}};
/// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
/// # let (mut group, stream) = (ferry.join_group(&ferry.ticket()?, 0, 1, 0)?, ferry.stream(0)?);
/// let (two, three, six) = (0x40_u8, 0x44, 0x4c);
/// let mut buffer = ferry.alloc_from(0, &[three])?;
/// buffer.use_on(&stream, |start| {
///     let operation = RawOperation::Collective {
///         collective: Collective::<f32>::all_reduce(Reduction::Sum).of_bytes(),
///         root: None,
///         input: start..start + 1,
///         output: start..start + 1,
///         conversion: Conversion { factor: Some(Factor::Bits(two.into())), float8: Some(Float8::E4M3) },
///     };
///     // SAFETY: `use_on` orders the buffer's other users with the stream.
///     unsafe { group.run_raw(&[RawCall { operation, stream: stream.as_raw() as u64 }]) }
/// })??;
/// assert_eq!(ferry.to_vec(&buffer)?, [six]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Conversion {
    /// This rank's input is first multiplied by this. Each product is rounded to the collective's type, and an integer wraps.
    pub factor: Option<Factor>,
    /// The buffers hold these, and the collective is one of `f32`. The result is rounded once, to nearest even, and
    /// saturates at the largest finite number.
    pub float8: Option<Float8>,
}

/// A [`Conversion`]'s factor: one element of the type that the buffers hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factor {
    /// The element's bits. Those above its width are ignored.
    Bits(u64),
    /// The element's address. The GPU reads it when the call runs, and at each launch of a graph.
    At(u64),
}

/// The 8-bit floats that a [`Conversion`] takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Float8 {
    /// Four bits of exponent, no infinity, and at most 448.
    E4M3,
    /// Five bits of exponent, as the upper byte of an `f16`.
    E5M2,
}

/// A type of element, as the convert kernel takes it.
#[derive(Clone, Copy)]
struct Format {
    number: u32,
    bytes: u64,
}

impl Conversion {
    /// The elements in the caller's buffers, and those that are reduced.
    fn formats(self, collective: &Collective<u8>) -> Result<[Format; 2]> {
        let number = collective.operator().map(|operator| operator.number);
        let Some(number) = number.filter(|&number| self.float8.is_none() || number == Number::F32)
        else {
            return Err(Error::invalid(
                "a conversion needs a collective that reduces, and for 8-bit floats one that reduces `f32`",
            ));
        };
        let reduced = Format {
            number: number as u32,
            bytes: number.bytes() as u64,
        };
        let stored = self.float8.map_or(reduced, |float8| Format {
            number: Number::ALL.len() as u32 + float8 as u32,
            bytes: 1,
        });
        Ok([stored, reduced])
    }
}

/// For one row of `elements`, with no factor.
fn arguments_of([src, dst]: [(u64, Format); 2], elements: u64) -> ConvertArguments {
    ConvertArguments {
        dst: dst.0,
        src: src.0,
        row_elements: elements,
        rows: 1,
        from: src.1.number,
        to: dst.1.number,
        ..ConvertArguments::default()
    }
}

impl Group {
    pub(super) fn check_conversion(
        &self,
        borrower: &Borrower,
        (collective, conversion): (&Collective<u8>, Conversion),
        [input, output]: [&Region; 2],
    ) -> Result<()> {
        let [stored, _] = conversion.formats(collective)?;
        let rows = collective.description.rows_of_an_input(self.size());
        if rows > 1 && input.bytes != output.bytes.saturating_mul(rows) {
            return Err(Error::invalid(format!(
                "a reduce-scatter that converts needs an input {rows} times as long as its output"
            )));
        }
        match conversion.factor {
            Some(Factor::At(address)) if !address.is_multiple_of(stored.bytes) => {
                Err(Error::invalid(format!(
                    "the factor at {address:#x} is not aligned to its type; check the pointer"
                )))
            }
            Some(Factor::At(address)) => {
                borrower.check_raw(self.gpu(), &(address..address.saturating_add(stored.bytes)))
            }
            _ => Ok(()),
        }
    }

    /// Few programs convert, so the kernel is loaded and the scratch buffer is made when one first does.
    pub(super) fn prepare_to_convert(&mut self) -> Result<Arc<Allocation>> {
        if let Some(scratch) = &self.scratch {
            return Ok(scratch.clone());
        }
        let runtime = self.ferry.engine.runtime();
        let (scope, bytes) = (runtime.scope(), 2 * PIECE_BYTES as usize);
        runtime.device(self.gpu())?.convert_kernel(&scope)?;
        let scratch = Allocation::on_gpu(runtime, &scope, self.gpu(), bytes)?;
        Ok(self.scratch.insert(Arc::new(scratch)).clone())
    }

    pub(super) fn run_converted(
        &mut self,
        (collective, root, conversion): (&Collective<u8>, Option<usize>, Conversion),
        [input, output]: [Range<u64>; 2],
        stream: u64,
    ) -> Result<()> {
        let ([stored, reduced], scratch) =
            (conversion.formats(collective)?, self.prepare_to_convert()?);
        let rows = collective.description.rows_of_an_input(self.size()) as u64;
        let row_elements = (input.end - input.start) / stored.bytes / rows;
        let (factor_kind, factor) = match conversion.factor {
            None => (0, 0),
            Some(Factor::Bits(bits)) => (1, bits & u64::MAX >> (64 - 8 * stored.bytes)),
            Some(Factor::At(address)) => (2, address),
        };
        // A multiple of 16 keeps each piece aligned for the widest accesses, if the first is.
        let longest = PIECE_BYTES / reduced.bytes / rows / 16 * 16;
        for first in (0..row_elements).step_by(longest as usize) {
            let elements = longest.min(row_elements - first);
            let [src, dst] = [&input, &output].map(|end| end.start + first * stored.bytes);
            let before = ConvertArguments {
                rows,
                src_pitch: row_elements * stored.bytes,
                factor,
                factor_kind,
                ..arguments_of([(src, stored), (scratch.address, reduced)], elements)
            };
            self.convert(before, &scratch, stream)?;
            let (narrows, bytes) = (conversion.float8.is_some(), elements * reduced.bytes);
            let result = match narrows {
                true => scratch.address + PIECE_BYTES,
                false => dst,
            };
            let piece = scratch.address..scratch.address + rows * bytes;
            self.run_raw_collective((collective, root), [piece, result..result + bytes], stream)?;
            if narrows && !output.is_empty() {
                let after = arguments_of([(result, reduced), (dst, stored)], elements);
                self.convert(after, &scratch, stream)?;
            }
        }
        Ok(())
    }

    /// The next call may be on another stream, and uses the same scratch buffer. So a conversion takes its place in the
    /// order of the rank's kernels, and where there are none the host waits for it.
    fn convert(
        &self,
        arguments: ConvertArguments,
        scratch: &Arc<Allocation>,
        stream: u64,
    ) -> Result<()> {
        if let Some(kernels) = self.kernels_if_queued() {
            return self.launch_on(stream, kernels, &BoundCall::converting(arguments, scratch));
        }
        let (runtime, stream) = (self.ferry.engine.runtime(), fenced_through(stream));
        let (scope, device) = (runtime.scope(), runtime.device(self.gpu())?);
        device.launch_on(&scope, stream, Launch::Convert(&arguments))?;
        (device.record(&scope, stream)?).wait(&scope, "converting elements", runtime.timeout)
    }
}
