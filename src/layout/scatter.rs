//! What the planner needs to know of layouts, in order to choose how to copy them.

use super::spans::Layout;
use crate::driver::MAX_PITCH;
use crate::plan::request::Side;
use crate::plan::request::{Pitch, Scatter, ScatterShape, StridedKind, size_class};

/// A strided copy of no more runs than this is copied as a list of them.
const FEW_RUNS: usize = 4;
/// What `cuMemAllocPitch` rounds a pitch up to.
const PITCH_ALIGNMENT: usize = 512;

/// As [`size_class`], but it tells small numbers apart too.
fn class(number: usize) -> usize {
    if number < 64 {
        number.max(1)
    } else {
        size_class(number)
    }
}

impl Layout<'_> {
    /// Layouts with the same answer can be copied by the same means.
    pub fn strided_kind(&self) -> Option<StridedKind> {
        let Self::Strided { map, element_bytes } = *self else {
            return None;
        };
        let runs = map.runs();
        if runs.count() <= FEW_RUNS {
            return None;
        }
        let row_bytes = runs.run_len * element_bytes;
        let pitches = runs.dimensions[0]
            .strides
            .map(|stride| stride.max(0) as usize * element_bytes);
        let pitch = if !pitches
            .iter()
            .all(|pitch| (row_bytes..=MAX_PITCH).contains(pitch))
        {
            Pitch::Unsuitable
        } else if (pitches[0] | pitches[1] | row_bytes).is_multiple_of(PITCH_ALIGNMENT) {
            Pitch::Aligned
        } else {
            Pitch::Unaligned
        };
        let dense_end = [Side::Source, Side::Destination]
            .into_iter()
            .find(|&side| runs.is_dense(side));
        Some(StridedKind { dense_end, pitch })
    }

    /// `None` if it is contiguous.
    #[inline]
    pub fn scatter(&self) -> Option<Scatter> {
        match *self {
            Self::Contiguous(_) => None,
            Self::Blocks { map, block_bytes } => {
                let blocks = map
                    .extent(Side::Source)
                    .end
                    .max(map.extent(Side::Destination).end);
                Some(Scatter {
                    run_bytes: size_class(self.bytes() / self.span_count().max(1)),
                    shape: ScatterShape::Blocks {
                        block_bytes,
                        fits_kernel: u32::try_from(blocks).is_ok(),
                    },
                })
            }
            Self::Strided { .. } if self.span_count() == 1 => None,
            Self::Strided { .. } => Some(scatter_of_list([*self])),
        }
    }
}

/// Of layouts that are laid end to end. There is at least one, and all have the same
/// [`Layout::strided_kind`].
pub(crate) fn scatter_of_list<'a>(layouts: impl IntoIterator<Item = Layout<'a>>) -> Scatter {
    let (mut moves, mut bytes, mut runs, mut planes) = (0, 0, 0, 0);
    let mut kind = None;
    let mut alignment = 4;
    for layout in layouts {
        moves += 1;
        bytes += layout.bytes();
        runs += layout.span_count();
        kind = layout.strided_kind();
        if let (Some(_), Layout::Strided { map, element_bytes }) = (kind, layout) {
            let view = map.runs();
            planes += view.count() / view.dimensions[0].count;
            let strides = view
                .dimensions
                .iter()
                .flat_map(|each| each.strides.map(isize::unsigned_abs));
            for elements in strides.chain(view.offsets).chain([view.run_len]) {
                alignment |= elements * element_bytes;
            }
        }
    }
    let shape = match kind {
        Some(kind) => ScatterShape::Strided {
            kind,
            move_bytes: class(bytes / moves),
            plane_bytes: class(bytes / planes),
            access_bytes: 1 << alignment.trailing_zeros(),
        },
        None => ScatterShape::Pieces,
    };
    Scatter {
        run_bytes: class(bytes / runs),
        shape,
    }
}
