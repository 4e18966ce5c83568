//! Turns candle's layouts into gpuferry's strided maps.

use candle_core::{DType, Layout, Result, bail};
use gpuferry::StridedMap;

use crate::error::into_candle;

/// The width of a dtype that is narrower than a byte. Its storage is a list of bytes.
pub fn packed_bits(dtype: DType) -> Option<usize> {
    match dtype {
        DType::F4 => Some(4),
        DType::F6E2M3 | DType::F6E3M2 => Some(6),
        _ => None,
    }
}

/// The maps that copy one layout to another of the same shape. They count the storage's elements.
pub fn between(dtype: DType, from: &Layout, to: &Layout) -> Result<Vec<StridedMap>> {
    let Some(bits) = packed_bits(dtype) else {
        return covering(from, to);
    };
    let count = from.shape().elem_count();
    if count == 0 {
        return Ok(Vec::new());
    }
    let is_one_row = from.is_contiguous() && to.is_contiguous();
    let [from, to] = [from, to].map(|layout| {
        if is_one_row {
            let row = Layout::contiguous_with_offset(count, layout.start_offset());
            in_bytes(&row, bits)
        } else {
            in_bytes(layout, bits)
        }
    });
    let (Some(from), Some(to)) = (from, to) else {
        bail!(
            "{dtype:?} has {bits} bits to an element, and this view cuts through its bytes; keep the last dimension contiguous, with each row starting and ending on a byte"
        );
    };
    covering(&from, &to)
}

/// `None` unless each row is a run of whole bytes.
fn in_bytes(layout: &Layout, bits: usize) -> Option<Layout> {
    let bytes = |elements: usize| {
        let total = elements.checked_mul(bits)?;
        total.is_multiple_of(8).then_some(total / 8)
    };
    let (mut dims, mut strides) = (layout.dims().to_vec(), layout.stride().to_vec());
    let row = dims.last_mut()?;
    *row = bytes(*row)?;
    let (last, outer) = strides.split_last_mut()?;
    if *last != 1 {
        return None;
    }
    for stride in outer {
        *stride = bytes(*stride)?;
    }
    Some(Layout::new(
        dims.into(),
        strides,
        bytes(layout.start_offset())?,
    ))
}

fn covering(from: &Layout, to: &Layout) -> Result<Vec<StridedMap>> {
    let signed = |layout: &Layout| -> Vec<isize> {
        layout.stride().iter().map(|&each| each as isize).collect()
    };
    StridedMap::covering(
        from.dims(),
        (from.start_offset(), &signed(from)),
        (to.start_offset(), &signed(to)),
    )
    .map_err(into_candle)
}
