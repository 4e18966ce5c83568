//! NCCL's types of element.

use std::ffi::c_int;
use std::ops::Range;

use gpuferry::half::{bf16, f16};
use gpuferry::{Collective, Float8, Reducible, Reduction};

use crate::failure::{Failure, Result};

/// The collectives that reduce.
#[derive(Clone, Copy)]
pub enum Reducing {
    ToAll,
    ToRoot,
    Scattering,
}

/// What an `ncclDataType_t` stands for.
pub struct DataType {
    pub bytes: usize,
    pub float8: Option<Float8>,
    /// Makes a collective that reduces it, on buffers of bytes.
    pub collective: fn(Reducing, Reduction) -> Collective<u8>,
}

/// In the order of NCCL's numbers.
static ALL: [DataType; 12] = [
    DataType::of::<i8>(),
    DataType::of::<u8>(),
    DataType::of::<i32>(),
    DataType::of::<u32>(),
    DataType::of::<i64>(),
    DataType::of::<u64>(),
    DataType::of::<f16>(),
    DataType::of::<f32>(),
    DataType::of::<f64>(),
    DataType::of::<bf16>(),
    DataType::of_float8(Float8::E4M3),
    DataType::of_float8(Float8::E5M2),
];

fn collective_of<T: Reducible>(reducing: Reducing, reduction: Reduction) -> Collective<u8> {
    let collective = match reducing {
        Reducing::ToAll => Collective::<T>::all_reduce(reduction),
        Reducing::ToRoot => Collective::reduce(reduction),
        Reducing::Scattering => Collective::reduce_scatter(reduction),
    };
    collective.of_bytes()
}

impl DataType {
    const fn of<T: Reducible>() -> Self {
        Self {
            bytes: size_of::<T>(),
            float8: None,
            collective: collective_of::<T>,
        }
    }

    const fn of_float8(float8: Float8) -> Self {
        Self {
            bytes: 1,
            float8: Some(float8),
            ..Self::of::<f32>()
        }
    }

    pub fn numbered(number: c_int) -> Result<&'static Self> {
        let known = usize::try_from(number)
            .ok()
            .and_then(|index| ALL.get(index));
        known.ok_or_else(|| {
            let last = ALL.len() - 1;
            Failure::argument(format!(
                "{number} is not a data type; give one from 0 to {last}"
            ))
        })
    }

    /// The addresses of so many `parts` of `count` elements each.
    pub fn buffer(&self, start: u64, count: usize, parts: usize) -> Result<Range<u64>> {
        let bytes = count.checked_mul(self.bytes * parts);
        let bytes = bytes.and_then(|bytes| i64::try_from(bytes).ok());
        let end = bytes.and_then(|bytes| start.checked_add_signed(bytes));
        end.map(|end| start..end).ok_or_else(|| {
            Failure::argument(format!(
                "{count} elements are more than any memory holds; check the count"
            ))
        })
    }
}
